"""A flow beside nn.Sequential: the time of a call, of building a long one, and of the import."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile

import torch
from torch import nn

from flowroute import Flow, FlowBuilder

from .timing import describe, interleave, ratio

CPU = torch.device("cpu")


def chain(layers: list[nn.Module]) -> Flow:
    builder = FlowBuilder()
    for layer in layers:
        builder.through(layer)
    return builder.build()


def time_calls(name: str, layers: list[nn.Module], seconds: float) -> None:
    x = torch.randn(2, 8)
    models = {"sequential": nn.Sequential(*layers), "flow": chain(layers)}
    with torch.no_grad():
        times = interleave({k: functools.partial(m, x) for k, m in models.items()}, seconds, CPU)
    base = statistics.median(times["sequential"]) * 1e6
    print(f"| {name} | {base:.0f} µs | {ratio(times, 'flow', 'sequential'):.3f} |", flush=True)


def time_builds(seconds: float) -> None:
    layers: list[nn.Module] = [nn.Tanh() for _ in range(10_000)]
    builds = {str(n): functools.partial(chain, layers[:n]) for n in (1_000, 10_000)}
    for n, times in interleave(builds, seconds, CPU).items():
        taken = statistics.median(times)
        print(f"| {n} | {taken * 1e3:.0f} ms | {taken / int(n) * 1e6:.0f} µs |")


def time_import() -> None:
    """In new processes, with cached bytecode, as pip leaves an installed package."""
    script = "import time, torch; t = time.time(); import flowroute; print(time.time() - t)"
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", script]
        cold, *warm = (float(subprocess.check_output(command, env=env)) for _ in range(8))
    print(
        f"\nimport after torch: {statistics.median(warm):.3f} s, or {cold:.3f} s with no bytecode"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="per measurement")
    seconds = parser.parse_args().seconds

    print(describe(CPU), end="\n\n")
    print("| 20 layers | nn.Sequential | flow / nn.Sequential |\n| --- | --- | --- |")
    time_calls("Linear(8, 8)", [nn.Linear(8, 8) for _ in range(20)], seconds)
    time_calls("ReLU", [nn.ReLU() for _ in range(20)], seconds)
    time_calls("Identity", [nn.Identity() for _ in range(20)], seconds)
    print("\n| nodes | time to build | per node |\n| --- | --- | --- |")
    time_builds(seconds)
    time_import()


if __name__ == "__main__":
    main()
