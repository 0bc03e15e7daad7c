"""`make gpu-check` can't pass without having checked everything."""

import sys
import time

import pytest
import torch

from benchmarks import gpu_check

TESTS = """
import os, pytest

@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("end", ["skip", "fail", "crash", "pass"])
def test_it(device, end):
    assert "BROKEN" not in os.environ
    if "fail" in end:
        os.environ["BROKEN"] = "as CUDA is after an illegal address"
    if "skip" in end:
        pytest.skip()
    if "crash" in end:
        os._exit(1)
    assert "pass" in end
"""


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="no CUDA GPU, so nothing was checked"):
        gpu_check.main()


def test_the_tests_after_a_failure_or_a_crash_get_their_own_verdicts(monkeypatch, tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: 1)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    rows = [
        gpu_check.table_row("test_some.py", "1 skipped, 1 failed, 1 crashed, 1 passed"),
        gpu_check.table_row("test_some.py::test_it[skip-cuda]", "skipped"),
        gpu_check.table_row("test_some.py::test_it[fail-cuda]", "failed"),
        gpu_check.table_row("test_some.py::test_it[crash-cuda]", "crashed"),
    ]
    assert gpu_check.run_tests(["."], time.monotonic()) == (False, rows)


def test_a_backend_that_crashes_leaves_the_figures_of_the_other(monkeypatch, tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    script = "import sys; assert 'triton' in sys.argv; print('| (4, 16): 1.0 |')"
    (tmp_path / "benchmarks/cuda.py").write_text(script)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    rows = [gpu_check.table_row("the benchmark of backend torch", "failed"), "| (4, 16): 1.0 |"]
    assert gpu_check.run_benchmark([], time.monotonic()) == (False, rows)


def test_a_job_past_its_deadline_is_stopped_and_fails(capsys):
    job = gpu_check.Job("timeit", "import time; time.sleep(600)")
    assert job.finish(deadline=0) == (False, "")
    assert "Stopped at its time limit" in capsys.readouterr().err
