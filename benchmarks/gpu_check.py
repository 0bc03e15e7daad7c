"""Every CUDA test and then the CUDA benchmark, within 9 minutes, in one table.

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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import torch

from .timing import describe

ROOT = Path(__file__).parent.parent
NO_GPU = "torch finds no CUDA GPU, so nothing was checked. Run this on a machine that has one."
COLUMNS = ("check", "result", "ms", "TFLOP/s", "speed-up", "MiB saved", "MiB at peak")
# Seconds from the start, by which each step is stopped.
COLLECTED_BY, TESTED_BY, MEASURED_BY = 90, 330, {"torch": 420, "triton": 530}
PYTEST = ("pytest", "-p", "no:cacheprovider", "--color=no", "--tb=short")
LARGE_TESTS = "tests/test_cuda.py"  # these take turns, since each may need most of the memory
GOOD = ("passed", "skipped", "xfail", "xpass")
OUTCOME = re.compile(r"^(\S+::.*?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)


def table_row(*cells: str) -> str:
    return f"| {' | '.join([*cells, *[''] * (len(COLUMNS) - len(cells))])} |"


HEADER = f"{table_row(*COLUMNS)}\n{table_row(*['---'] * len(COLUMNS))}"


class Job:
    """`python -m`, in a process group of its own, so that its children stop with it."""

    started: ClassVar[list["Job"]] = []

    def __init__(self, *arguments: str) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (see `finish`)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=ROOT,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.started.append(self)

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


def stop_everything(*_: object) -> None:
    """Ctrl-C reaches neither the jobs nor the threads that would start the next ones."""
    for job in Job.started:
        job.stop()
    os._exit(130)


def run_in_turn(tests: list[str], deadline: float) -> dict[str, str]:
    """Each test's verdict. After a failed kernel, a process can't use CUDA, so another goes on."""
    verdicts: dict[str, str] = {}
    while tests and time.monotonic() < deadline:
        passed, output = Job(*PYTEST, "-v", "--exitfirst", *tests).finish(deadline)
        found = {test: outcome.lower() for test, outcome in OUTCOME.findall(output)}
        if not passed and all(outcome in GOOD for outcome in found.values()):
            last = max(tests, key=lambda test: output.rfind(f"\n{test} "))
            found[last] = "crashed" if time.monotonic() < deadline else "unfinished"
        verdicts |= found
        tests = [test for test in tests if test not in found and found]
    return verdicts


def run_tests(paths: list[str], start: float) -> tuple[bool, list[str]]:
    """Whether all passed, and a row for each file and for each test that did not."""
    collect = Job(*PYTEST, "--collect-only", "-q", "-k", "cuda or nccl", *paths)
    collected, listing = collect.finish(start + COLLECTED_BY)
    tests = re.findall(r"^\S+\.py::.*$", listing, re.MULTILINE)
    large = [test for test in tests if test.startswith(LARGE_TESTS)]
    others = [test for test in tests if test not in large]
    # Most of the time goes on compiling kernels, which takes one core for each process.
    n = max(1, min((os.cpu_count() or 1) - 2, 10))
    shares = [large, *(others[i::n] for i in range(n))]
    verdicts = dict.fromkeys(tests, "unfinished")
    with ThreadPoolExecutor(len(shares)) as pool:
        for found in pool.map(lambda share: run_in_turn(share, start + TESTED_BY), shares):
            verdicts |= found

    files: dict[str, Counter[str]] = defaultdict(Counter)
    for test, verdict in verdicts.items():
        files[test.partition("::")[0]][verdict] += 1
    rows = [
        table_row(file, ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
        for file, counts in files.items()
    ]
    rows += [table_row(test, verdict) for test, verdict in verdicts.items() if verdict != "passed"]
    if not collected:
        rows.append(table_row("collecting the tests", "failed"))
    return collected and all(verdict in GOOD for verdict in verdicts.values()), rows


def run_benchmark(options: list[str], start: float) -> tuple[bool, list[str]]:
    """One process for each backend, so that a failure in one leaves the other's figures."""
    all_measured, rows = True, []
    for backend, deadline in MEASURED_BY.items():
        job = Job("benchmarks.cuda", "--backends", backend, *options)
        measured, output = job.finish(start + deadline)
        rows += [line for line in output.splitlines() if line.startswith("| (")]
        if not measured:
            rows.append(table_row(f"the benchmark of backend {backend}", "failed"))
        all_measured &= measured
    return all_measured, rows


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny and on the CPU")
    rehearse = parser.parse_args().rehearse
    if not (rehearse or torch.cuda.is_available()):
        raise SystemExit(NO_GPU)
    signal.signal(signal.SIGINT, stop_everything)
    flag = str(int(rehearse))
    os.environ.update(TRITON_INTERPRET=flag, FLOWROUTE_REHEARSAL=flag, OMP_NUM_THREADS="1")

    passed, rows = run_tests([LARGE_TESTS if rehearse else "tests"], start)
    measured, figures = run_benchmark(["--rehearse"] * rehearse, start)

    where = "A rehearsal on the CPU" if rehearse else describe(torch.device("cuda"))
    print(f"{where}, {time.monotonic() - start:.0f} s\n", HEADER, *rows, *figures, sep="\n")
    raise SystemExit(not (passed and measured))


if __name__ == "__main__":
    main()
