"""The package as a user installs it, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from .test_docs import ROOT, python_blocks

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that a build leaves nothing in it."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*env")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=left_out)


def as_wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "wheels", source)
    (wheel,) = (source / "wheels").glob("*.whl")
    return wheel


def as_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_readmes_first_example(source, tmp_path, package):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, package(source))
    shutil.rmtree(source)
    script = python_blocks(ROOT / "README.md")[0] + "import flowroute; print(flowroute.__file__)"
    printed = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": site})
    assert printed.splitlines()[-1] == str(site / "flowroute" / "__init__.py")
    assert (site / "flowroute" / "py.typed").exists()
    assert not (site / "tests").exists()


def test_importing_loads_nothing_of_torch_or_any_package_that_torch_does_not():
    script = (
        "import sys, torch; before = set(sys.modules); import flowroute\n"
        "new = {name.partition('.')[0] for name in set(sys.modules) - before}\n"
        "print(*new - sys.stdlib_module_names)"
    )
    assert run(sys.executable, "-c", script).split() == ["flowroute"]


WITHOUT_PRIVATE_NAMES = """
import torch
from torch._C._dynamo import eval_frame
from torch.utils import _python_dispatch

names = {
    torch: "_check _assert",
    torch._C: "DisableTorchFunction",
    torch._compile: "_disable_dynamo",
    torch._subclasses: "FakeTensorMode FakeTensor",
    torch.compiler: "_is_exporting_flag",
    _python_dispatch: "TorchDispatchMode _disable_current_modes",
    eval_frame: "get_eval_frame_callback set_eval_frame set_code_exec_strategy _FrameAction",
}
for owner, listed in names.items():
    for name in listed.split():
        delattr(owner, name)
eager = "_set_grad_enabled _is_tracing _are_functorch_transforms_active"  # torch calls these too
removed = {name: vars(torch._C).pop(name) for name in eager.split()}

import flowroute

vars(torch._C).update(removed)
layers = [torch.nn.Linear(4, 4) for _ in range(3)]
switch = flowroute.Switch(flowroute.routers.TopKRouter(4, 3, k=2), layers)
with flowroute.record(switch) as rec:
    out = flowroute.MoE(4, 4, 2)(switch(torch.randn(8, 4)))
(out.sum() + rec.aux_loss).backward()
print(int(rec[""].counts.sum()))
"""


def test_importing_and_an_eager_switch_need_no_private_name_of_the_compiler():
    assert run(sys.executable, "-c", WITHOUT_PRIVATE_NAMES).split() == ["16"]
