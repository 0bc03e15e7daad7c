"""SwiGLU experts on a GPU, forward plus backward in bfloat16, beside transformers' two ways.

The last three columns are the speed-up over transformers' `grouped_mm`, the memory that is kept
for the backward pass, and the most that both passes add, the gradients included.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from flowroute import GroupedMLP

from .experts import PEERS, peer, routes, saved_mib
from .gpu_check import HEADER, NO_GPU, table_row
from .timing import describe, interleave, ratio

# tokens, dim, hidden, experts, k
CASES = [(32768, 2048, 768, 128, 8), (24576, 1536, 256, 128, 8)]
BACKENDS = ["triton", "torch"]
TINY = [(4, 16, 8, 3, 2)]
TARGET_TFLOPS, TARGET_SPEED_UP, TARGET_MEMORY_SHARE = 400, 1.5, 0.5  # for Triton, on an H100


def peak_mib(step: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        return float("nan")
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return (torch.cuda.max_memory_allocated(device) - before) / 2**20


def measure(
    case: tuple[int, ...],
    backends: list[Any],
    device: torch.device,
    dtype: torch.dtype,
    seconds: float,
    rounds: int,
) -> Iterator[str]:
    tokens, dim, hidden, n, k = case
    torch.manual_seed(0)
    ours = GroupedMLP(dim, hidden, n, device=device, dtype=dtype)
    modules = {name: GroupedMLP(dim, hidden, n, backend=name, device="meta") for name in backends}
    for module in modules.values():
        module.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    modules |= {name: peer(name, ours) for name in PEERS}
    x = torch.randn(tokens, dim, device=device, dtype=dtype, requires_grad=True)
    index, weight = routes(tokens, n, k, skewed=False)
    index, weight, grad = index.to(device), weight.to(x).detach(), torch.randn_like(x)
    sources = [x, weight.requires_grad_(), *ours.parameters()]

    def step(name: str) -> tuple[Tensor, ...]:
        out = modules[name](x, index, weight)
        return out.detach(), *torch.autograd.grad(out, sources, grad)

    expected = step("eager")
    for name in backends:  # a fast wrong answer is no result
        for a, b in zip(step(name), expected, strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=0.05 * b.abs().max().item())
    del expected, a, b

    steps = {name: functools.partial(step, name) for name in modules}
    times = interleave(steps, seconds, device, fewest=rounds)
    saved = {
        name: saved_mib(functools.partial(module, x, index, weight), ours)
        for name, module in modules.items()
    }
    for name in modules:
        taken, speed_up = statistics.median(times[name]), ratio(times, "grouped_mm", name)
        tflops = 18 * tokens * k * dim * hidden / taken / 1e12
        targets = {
            "TFLOP/s": tflops >= TARGET_TFLOPS,
            "speed-up": speed_up >= TARGET_SPEED_UP,
            "memory": saved[name] < TARGET_MEMORY_SHARE * saved["grouped_mm"],
        }
        missed = ", ".join(target for target, met in targets.items() if not met)
        outcome = f"missed {missed}" if missed else "met its targets"
        yield table_row(
            f"{case}: {'transformers' if name in PEERS else 'flowroute'} {name}",
            outcome if name == "triton" else "",
            *(f"{taken * 1e3:.2f}", f"{tflops:.0f}", f"{speed_up:.2f}"),
            *(f"{saved[name]:.0f}", f"{peak_mib(steps[name], device):.0f}"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--seconds", type=float, default=10, help="per shape, at least")
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny and on the CPU; needs TRITON_INTERPRET=1"
    )
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit(NO_GPU)
    device = torch.device("cpu" if args.rehearse else "cuda")
    settings = (torch.float32, 0, 1) if args.rehearse else (torch.bfloat16, args.seconds, 9)

    print(f"{describe(device)}\n\n{HEADER}")
    for case in TINY if args.rehearse else CASES:
        for row in measure(case, args.backends, device, *settings):
            print(row, flush=True)


if __name__ == "__main__":
    main()
