"""Every CUDA test and then the CUDA benchmark, within 8 minutes, in one table.

It fails if a test does, or if anything does not finish. A missed speed target is only reported.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

from .timing import describe

ROOT = Path(__file__).parent.parent
NO_GPU = "torch finds no CUDA GPU, so nothing was checked. Run this on a machine that has one."
COLUMNS = ("check", "result", "ms", "TFLOP/s", "speed-up", "MiB saved", "MiB at peak")
# Seconds from the start, by which each step is stopped.
COLLECTED_BY, TESTED_BY, MEASURED_BY = 90, 330, 460
PYTEST = ("pytest", "-p", "no:cacheprovider", "--color=no", "--tb=short")
LARGE_TESTS = "tests/test_cuda.py"  # these take turns, since each may need most of the memory
OUTCOME = re.compile(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)


def table_row(*cells: str) -> str:
    return f"| {' | '.join([*cells, *[''] * (len(COLUMNS) - len(cells))])} |"


HEADER = f"{table_row(*COLUMNS)}\n{table_row(*['---'] * len(COLUMNS))}"


class Job:
    """`python -m`, in a process group of its own, so that its children stop with it."""

    def __init__(self, *arguments: str) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (see `finish`)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=ROOT,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self, deadline: float) -> tuple[bool, str]:
        """Whether it succeeded in time, and its output, which goes to stderr too if it did not."""
        note = ""
        try:
            self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            note = "\nStopped at its time limit."
        finally:
            self.stop()
        with self.log:
            self.log.seek(0)
            output = self.log.read()
        if self.process.returncode:
            print(output + note, file=sys.stderr, flush=True)
        return self.process.returncode == 0, output

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def run_tests(paths: list[str], start: float) -> tuple[bool, list[str]]:
    """Whether all passed, and a row for each file."""
    collect = Job(*PYTEST, "--collect-only", "-q", "-k", "cuda or nccl", *paths)
    collected, listing = collect.finish(start + COLLECTED_BY)
    tests = re.findall(r"^\S+\.py::.*$", listing, re.MULTILINE)
    large = [test for test in tests if test.startswith(LARGE_TESTS)]
    others = [test for test in tests if test not in large]
    # Most of the time goes on compiling kernels, which takes one core for each process.
    n = max(1, min((os.cpu_count() or 1) - 2, 10))
    shares = [large, *(others[i::n] for i in range(n))]
    jobs = [Job(*PYTEST, "-v", *share) for share in shares if share]
    try:
        finished = [job.finish(start + TESTED_BY) for job in jobs]
    finally:
        for job in jobs:
            job.stop()

    outcomes = dict(OUTCOME.findall("\n".join(output for _, output in finished)))
    files: dict[str, Counter[str]] = defaultdict(Counter)
    for test in tests:
        files[test.partition("::")[0]][outcomes.get(test, "unfinished").lower()] += 1
    rows = [
        table_row(file, ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
        for file, counts in files.items()
    ]
    if not collected:
        rows.append(table_row("collecting the tests", "failed"))
    return collected and all(passed for passed, _ in finished), rows


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny and on the CPU")
    rehearse = parser.parse_args().rehearse
    if not (rehearse or torch.cuda.is_available()):
        raise SystemExit(NO_GPU)
    flag = str(int(rehearse))
    os.environ.update(TRITON_INTERPRET=flag, FLOWROUTE_REHEARSAL=flag, OMP_NUM_THREADS="1")

    passed, rows = run_tests([LARGE_TESTS if rehearse else "tests"], start)
    benchmark = Job("benchmarks.cuda", *["--rehearse"] * rehearse)
    measured, output = benchmark.finish(start + MEASURED_BY)
    rows += [line for line in output.splitlines() if line.startswith("| (")]
    if not measured:
        rows.append(table_row("benchmarks/cuda.py", "failed"))

    where = "A rehearsal on the CPU" if rehearse else describe(torch.device("cuda"))
    print(f"{where}, {time.monotonic() - start:.0f} s\n", HEADER, *rows, sep="\n")
    raise SystemExit(not (passed and measured))


if __name__ == "__main__":
    main()
