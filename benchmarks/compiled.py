"""A compiled `MoE` against the eager one, on the CPU.

"Speed-up" is the eager time divided by the compiled one. It takes about two minutes.
"""

import argparse
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from flowroute import MoE

from .timing import describe, interleave, ratio

CPU = torch.device("cpu")
CASES = [  # tokens, dim, hidden, experts, k
    (1, 512, 1024, 8, 2),
    (32, 64, 128, 8, 2),
    (256, 512, 1024, 8, 2),
    (2048, 256, 512, 8, 2),
    (2048, 256, 128, 64, 8),
]


def measure(case: tuple[int, ...], train: bool, args: argparse.Namespace) -> list[str]:
    tokens, dim, hidden, n_experts, k = case
    torch.manual_seed(0)
    torch.compiler.reset()  # or the earlier cases would make this one's shapes dynamic
    eager = MoE(dim, hidden, n_experts, k).train(train)
    compiled = torch.compile(eager, fullgraph=True)
    x = torch.randn(tokens, dim, requires_grad=train)
    grad = torch.randn_like(x)

    def step(layer: Callable[[Tensor], Tensor]) -> Callable[[], object]:
        return lambda: layer(x).backward(grad) if train else layer(x)

    def clear_gradients() -> None:
        for leaf in (x, *eager.parameters()):
            leaf.grad = None

    contenders = {"eager": step(eager), "compiled": step(compiled)}
    with torch.set_grad_enabled(train):
        torch.testing.assert_close(compiled(x), eager(x))
        contenders["compiled"]()  # the backward pass compiles when it first runs
        times = interleave(contenders, args.seconds, CPU, clear_gradients, args.rounds)
    medians = [f"{statistics.median(times[name]) * 1e3:.3g} ms" for name in contenders]
    return [*medians, f"{ratio(times, 'eager', 'compiled'):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="per line of the table, at least")
    parser.add_argument("--rounds", type=int, default=9, help="per line of the table, at least")
    args = parser.parse_args()

    print(f"{describe(CPU)}, float32, inductor\n")
    print("| tokens, dim, hidden, experts, k | pass | eager | compiled | speed-up |")
    print("| --- " * 5 + "|")
    for case in CASES:
        for mode in ("train", "infer"):
            line = [", ".join(map(str, case)), mode, *measure(case, mode == "train", args)]
            print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
