"""`make gpu-check` can't pass without having checked everything."""

import sys
import time

import pytest
import torch

from benchmarks import gpu_check

TESTS = """
import os, pytest

@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("end", ["1 pass", "2 skip", "3 fail", "4 crash"])
def test_it(device, end):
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


def test_failures_and_crashes_of_gpu_tests_are_counted(monkeypatch, tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: 4)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    row = gpu_check.table_row("test_some.py", "1 passed, 1 skipped, 1 failed, 1 unfinished")
    assert gpu_check.run_tests(["."], time.monotonic()) == (False, [row])


def test_a_job_past_its_deadline_is_stopped_and_fails(capsys):
    job = gpu_check.Job("timeit", "import time; time.sleep(600)")
    assert job.finish(deadline=0) == (False, "")
    assert "Stopped at its time limit" in capsys.readouterr().err
