"""Timing that survives a noisy machine: contenders take turns, and only ratios are reported."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Times = dict[str, list[float]]  # seconds, by contender and round


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    seconds: float,
    device: torch.device,
    reset: Callable[[], object] = lambda: None,
    fewest: int = 9,
) -> Times:
    """Time each contender once a round, in a new order every round, for `seconds` or more."""
    warm_up = 1
    shuffle = random.Random(0)
    times: Times = {name: [] for name in contenders}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < warm_up + fewest or time.perf_counter() < deadline:
        for name in shuffle.sample(list(contenders), len(contenders)):
            reset()
            start = now(device)
            result = contenders[name]()
            times[name].append(now(device) - start)
            del result
        rounds += 1
    return {name: taken[warm_up:] for name, taken in times.items()}


def ratio(times: Times, name: str, base: str) -> float:
    """The median over the rounds of one contender's time divided by another's."""
    return statistics.median(a / b for a, b in zip(times[name], times[base], strict=True))


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"torch {torch.__version__}, {torch.cuda.get_device_name(device)}"
    name, kernels = (
        torch.cpu.get_capabilities()["cpu_name"],
        torch.backends.cpu.get_cpu_capability(),
    )
    return f"torch {torch.__version__}, {name} with {kernels}, {torch.get_num_threads()} threads"


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
