"""The examples that use `transformers`. Those given an empty folder as --model can't download."""

import json
import math
import re
import runpy

import pytest
import torch
from matplotlib.image import imread

import flowroute.hf

from .running import ROOT, run_here


def names_in(script):
    return runpy.run_path(str(ROOT / "examples" / script))


def table(printed):
    """The rows of the form `label  1.5  2.5`, by label."""
    rows = re.findall(r"^ *(\S.*?)((?: {2,}[\d.]+%?)+)$", printed, re.MULTILINE)
    return {label: [float(cell.rstrip("%")) for cell in cells.split()] for label, cells in rows}


def test_each_adapter_learns_its_own_domain():
    printed = run_here("adapters.py", "--quick")
    rows = table(printed)
    baselines = ["frequencies", "no adapter", "shared", "shared, wide"]
    assert list(rows) == [*baselines, "per domain", "wrong domain"]
    chance = math.log(names_in("adapters.py")["N_CLASSES"])
    for domain in range(3):
        assert rows["per domain"][domain] < min(chance, rows["wrong domain"][domain])
    held_out = int(re.search(r"(\d+) held-out rows", printed)[1])
    counts = [int(n) for n in re.search(r"adapter: \[(\d+), (\d+), (\d+)\]", printed).groups()]
    assert sum(counts) == held_out
    assert min(counts) > 0


def test_the_wide_baseline_has_as_many_parameters_as_the_adapters_together():
    def size(variant):
        return sum(p.numel() for p in make_flow(16, variant).parameters())

    make_flow = names_in("adapters.py")["make_flow"]
    assert size("shared, wide") == size("per domain") > size("shared") > size("no adapter")


def test_granite_gives_the_same_tokens_with_our_experts(tmp_path):
    printed = run_here("granite.py", "--quick", "--rounds=1", f"--model={tmp_path}")
    assert "tiny random" in printed
    assert list(table(printed)) == ["eager", "grouped_mm", "flowroute", "speed-up"]
    assert "All gave the same tokens" in printed


def test_the_granite_example_notices_wrong_experts(monkeypatch):
    monkeypatch.setattr(flowroute.experts.stock, "run_experts", lambda x, *_: torch.zeros_like(x))
    with pytest.raises(SystemExit, match="different tokens"):
        run_here("granite.py", "--quick", "--rounds=1")


def test_granite_usage_compares_every_layer_and_draws_a_picture(tmp_path):
    picture = tmp_path / "usage.png"
    printed = run_here("granite_usage.py", "--quick", f"--model={tmp_path}", f"--output={picture}")
    assert "tiny random" in printed
    assert "2 of 8 experts" in printed
    rows = table(printed)
    assert list(rows) == ["0", "1", "2"]
    assert all(0 < moved < 100 for row in rows.values() for moved in row)
    assert (imread(picture)[..., :3].min(-1) < 0.9).mean() > 0.2  # not blank


def test_granite_usage_counts_the_choices_of_the_stock_routers():
    example = names_in("granite_usage.py")
    torch.manual_seed(0)
    tokenizer, model = example["load"]("", quick=True)
    text, inputs = "for row in rows: print(row)", []
    blocks = [layer.block_sparse_moe for layer in model.eval().layers]
    for block in blocks:
        block.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    model(torch.tensor([tokenizer(text)["input_ids"][:20]]))
    chosen = [(x @ b.router.weight.T).topk(2).indices for x, b in zip(inputs, blocks, strict=True)]
    expected = torch.stack([index.flatten().bincount(minlength=8) for index in chosen])

    (usage,) = example["usage"](model, tokenizer, [text], n_rows=1, length=20)
    torch.testing.assert_close(usage, 100 * expected / 20)
    assert example["moved"](torch.tensor([[3.0, 1.0]]), torch.tensor([[1.0, 3.0]])) == 50


def test_the_whole_job_ends_in_a_process_without_flowroute(tmp_path):
    printed = run_here("upcycle.py", "--quick", f"--model={tmp_path}", f"--output={tmp_path}")
    assert "tiny random" in printed
    assert "1 MLPs upcycled" in printed
    upcycled, reloaded, shared = map(float, re.findall(r"differ by (\S+)\.\n", printed))
    assert (upcycled < 1e-5, reloaded, shared < 1e-5) == (True, 0, True)
    assert "without flowroute, Qwen2MoeForCausalLM" in printed
    dense, trained, pruned = map(float, re.findall(r"held-out loss ([\d.]+)", printed))
    assert max(trained, pruned) < dense
    assert json.loads((tmp_path / "shared" / "config.json").read_text())["num_experts"] == 6
