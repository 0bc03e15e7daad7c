import os
import re
import socket
import subprocess
import sys
from functools import partial

import lightning
import pytest

from .running import ROOT, run_here


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_every_example_has_help_a_seed_and_a_quick_mode_and_is_in_the_manual(script):
    printed = run_here(script, "--help")
    assert "--seed" in printed
    assert "--quick" in printed
    assert f"(../../examples/{script})" in (ROOT / "docs" / "guide" / "examples.md").read_text()


def test_the_demo_halves_the_flops_within_a_point_of_accuracy():
    printed = run_here("digits.py")
    rows = re.findall(r"([\d.]+)% +(\d+) +(\d+) +([\d.]+) +[\d.]+ ms", printed)
    (accuracy, cheap, costly, flops), baseline = ([float(cell) for cell in row] for row in rows)
    assert baseline[0] > 97
    assert accuracy >= baseline[0] - 1
    assert flops <= baseline[3] / 2
    assert cheap > costly > 0
    assert baseline[1:3] == [0, cheap + costly]


def test_the_quick_demo_learns_and_uses_both_branches():
    printed = run_here("digits.py", "--quick")
    accuracy, cheap, costly = re.search(r"routed +([\d.]+)% +(\d+) +(\d+)", printed).groups()
    assert float(accuracy) > 90
    assert min(int(cheap), int(costly)) > 0


def test_the_plain_loop_and_lightning_train_the_same_model(tmp_path, monkeypatch):
    def figures(printed):
        found = re.findall(r"^\S*(accuracy|imbalance|entropy): ([\d.]+)", printed, re.MULTILINE)
        return {name: float(value) for name, value in found}

    # Lightning would take a GPU, whose sums round in another way.
    monkeypatch.setattr("lightning.Trainer", partial(lightning.Trainer, accelerator="cpu"))
    plain = figures(run_here("train_plain.py", "--quick", "--seed=1"))
    in_lightning = run_here("train_lightning.py", "--quick", "--seed=1", f"--output={tmp_path}")
    assert plain.keys() == {"accuracy", "imbalance", "entropy"}
    assert plain["accuracy"] > 0.8
    assert figures(in_lightning) == plain


def torchrun(script, *arguments, nodes):
    """What the first rank prints, with one launcher and one process for each "machine"."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nnodes {nodes} --master-addr 127.0.0.1 --master-port {port}"
    )
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    launchers = [
        subprocess.Popen(
            [
                sys.executable,
                *launch.split(),
                f"--node-rank={n}",
                ROOT / "examples" / script,
                *arguments,
            ],
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        )
        for n in range(nodes)
    ]
    try:
        printed = [launcher.communicate(timeout=200)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    assert [launcher.returncode for launcher in launchers] == [0] * nodes
    return printed[0]


def test_the_torchrun_example_learns_and_its_checkpoint_loads_on_fewer_ranks(tmp_path):
    def losses(*arguments, nodes):
        options = ["--batch=101", f"--checkpoint={tmp_path}", *arguments]
        printed = torchrun("train_distributed.py", *options, nodes=nodes)
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]

    first, last = losses("--quick", nodes=2)
    (resumed,) = losses("--steps=1", "--parallel=ddp", nodes=1)
    assert first > 5 > 4 > max(last, resumed)


def test_the_lightning_example_learns_with_sharded_experts(tmp_path):
    options = ["--nodes=2", "--parallel=experts", "--quick", f"--output={tmp_path}"]
    printed = torchrun("train_lightning.py", *options, nodes=2)
    assert float(re.findall(r"^accuracy: ([\d.]+)", printed, re.MULTILINE)[-1]) > 0.8
    assert "routing/flow.moe/train/load/7" in next(tmp_path.rglob("metrics.csv")).read_text()
