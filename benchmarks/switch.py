"""A Switch and the usual mask loop, as multiples of the floor.

The floor is the same branches on rows that were split beforehand, with no routing at all.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from flowroute import Switch
from flowroute.routers import InputRouter

from .timing import Times, describe, interleave, ratio

# (rows, width, hidden, branches)
CASES = [(128, 64, 128, 4), (4096, 256, 1024, 8), (8192, 256, 256, 64), (65536, 64, 64, 16)]


def mask_loop(branches: Sequence[nn.Module], x: Tensor, index: Tensor) -> Tensor:
    out = torch.empty_like(x)
    for number, branch in enumerate(branches):
        mask = index == number
        out[mask] = branch(x[mask])
    return out


def measure(case: tuple[int, ...], train: bool, seconds: float, device: torch.device) -> Times:
    rows, width, hidden, n = case
    torch.manual_seed(0)
    branches = [
        nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        for _ in range(n)
    ]
    switch = Switch(InputRouter("index"), branches).to(device)
    x = torch.randn(rows, width, device=device, requires_grad=train)
    grad = torch.randn_like(x)
    index = torch.randint(n, (rows,), device=device)
    parts = [x.detach()[index == number].requires_grad_(train) for number in range(n)]
    part_grads = [grad[index == number] for number in range(n)]
    leaves = [x, *parts, *switch.parameters()]
    torch.testing.assert_close(switch(x, index=index), mask_loop(branches, x, index))

    def step(forward: Callable[[], list[Tensor]], grads: list[Tensor]) -> Callable[[], object]:
        return (lambda: torch.autograd.backward(forward(), grads)) if train else forward

    def clear_gradients() -> None:
        for leaf in leaves:
            leaf.grad = None

    contenders = {
        "floor": step(lambda: [b(p) for b, p in zip(branches, parts, strict=True)], part_grads),
        "mask loop": step(lambda: [mask_loop(branches, x, index)], [grad]),
        "switch": step(lambda: [switch(x, index=index)], [grad]),
    }
    with torch.set_grad_enabled(train):
        return interleave(contenders, seconds, device, clear_gradients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=15, help="per line of the table")
    args = parser.parse_args()

    print(describe(args.device), end="\n\n")
    print("| rows, width, hidden, branches | pass | floor | mask loop | Switch |")
    print("| --- | --- | --- | --- | --- |")
    for case in CASES:
        for mode in ("train", "infer"):
            times = measure(case, mode == "train", args.seconds, args.device)
            print(
                f"| {', '.join(map(str, case))} | {mode} "
                f"| {statistics.median(times['floor']) * 1e3:.3g} ms "
                f"| {ratio(times, 'mask loop', 'floor'):.2f} "
                f"| {ratio(times, 'switch', 'floor'):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
