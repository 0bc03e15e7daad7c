"""SwiGLU experts beside transformers' `eager` and `grouped_mm`, on the same weights and routes.

"Speed-up" is the time of the faster of those two, divided by ours.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from flowroute import GroupedMLP

from .timing import describe, interleave, ratio

PEERS = ("eager", "grouped_mm")
# tokens, dim, hidden, experts, k
CASES = [
    (256, 64, 32, 32, 4),
    (1024, 128, 64, 64, 4),
    (64, 1024, 512, 32, 8),
    (512, 1024, 512, 32, 8),
    (2048, 512, 1024, 8, 2),
    (2048, 512, 128, 64, 8),
    (1, 1024, 512, 32, 8),
    (8, 1024, 512, 32, 8),
]


def peer(name: str, ours: GroupedMLP) -> Any:
    options: Any = {"hidden_size": ours.dim, "experts_implementation": name}
    config = MixtralConfig(**options, intermediate_size=ours.hidden, num_local_experts=len(ours))
    with torch.device("meta"):
        experts = MixtralExperts(config)
    experts.load_state_dict(ours.state_dict(keep_vars=True), assign=True)
    return experts


def routes(tokens: int, n: int, k: int, skewed: bool) -> tuple[Tensor, Tensor]:
    """Skewed routes pick the i-th expert of a random order in proportion to 1 / i."""
    popularity = 1 / (torch.randperm(n) + 1) if skewed else torch.ones(n)
    return popularity.expand(tokens, n).multinomial(k), torch.rand(tokens, k).softmax(-1)


def saved_mib(forward: Callable[[], Tensor], ours: GroupedMLP) -> float:
    """The memory that a forward pass keeps for the backward pass, besides the weights."""
    sizes: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for parameter in ours.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values()) / 2**20


def measure(
    case: tuple[int, ...], skewed: bool, train: bool, args: argparse.Namespace
) -> list[str]:
    tokens, dim, hidden, n, k = case
    torch.manual_seed(0)
    place = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    ours = GroupedMLP(dim, hidden, n, **place)
    x = torch.randn(tokens, dim, **place, requires_grad=train)
    index, weight = routes(tokens, n, k, skewed)
    index, weight = index.to(args.device), weight.to(**place).requires_grad_(train)
    modules = {"ours": ours} | {name: peer(name, ours) for name in PEERS}
    forwards = {name: functools.partial(m, x, index, weight) for name, m in modules.items()}
    grad, square = torch.randn_like(x), torch.randn(1024, 1024, device=args.device)

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return (lambda: forward().backward(grad)) if train else forward

    def clear_gradients() -> None:
        for leaf in (x, weight, *ours.parameters()):
            leaf.grad = None

    with torch.no_grad():
        tolerance = 1e-4 if args.dtype == "float32" else 2e-2
        torch.testing.assert_close(forwards["ours"](), forwards["eager"](), rtol=0, atol=tolerance)
    contenders = {name: step(forward) for name, forward in forwards.items()}
    contenders["dense"] = lambda: square @ square
    with torch.set_grad_enabled(train):
        times = interleave(contenders, args.seconds, args.device, clear_gradients, args.rounds)
    best = min(PEERS, key=lambda name: statistics.median(times[name]))
    flops = 6 * tokens * k * dim * hidden * (3 if train else 1)
    saved = [f"{saved_mib(forwards[name], ours):.0f}" for name in (best, "ours")] if train else []
    return [
        f"{statistics.median(times['ours']) * 1e3:.4g} ms",
        best,
        f"{ratio(times, best, 'ours'):.2f}",
        f"{flops / (2 * 1024**3) / ratio(times, 'ours', 'dense'):.0%}",
        " / ".join(saved),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--routes", nargs="+", choices=["uniform", "skewed"])
    parser.add_argument("--passes", nargs="+", choices=["train", "infer"])
    parser.add_argument("--seconds", type=float, default=3, help="per line of the table, at least")
    parser.add_argument("--rounds", type=int, default=9, help="per line of the table, at least")
    args = parser.parse_args()

    print(f"{describe(args.device)}, {args.dtype}\n")
    print(
        "| tokens, dim, hidden, experts, k | routes | pass | ours | faster peer | speed-up "
        "| of dense float32 rate | MiB saved, peer / ours |\n" + "| --- " * 8 + "|"
    )
    for case in CASES:
        for kind in args.routes or ["uniform", "skewed"]:
            for mode in args.passes or ["train", "infer"]:
                cells = measure(case, kind == "skewed", mode == "train", args)
                print(
                    f"| {' | '.join([', '.join(map(str, case)), kind, mode, *cells])} |", flush=True
                )


if __name__ == "__main__":
    main()
