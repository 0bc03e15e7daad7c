"""SwiGLU experts beside transformers' `eager` and `grouped_mm`, on the same weights and routes.

"Speed-up" is the time of the faster of those two, divided by ours. Every call has new routes, as in
training, so no kernel that was built for the last call's sizes is sure to fit.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Result(NamedTuple):
    seconds: float
    faster_peer: str
    speed_up: float
    share_of_dense: float | None
    saved: list[float]  # MiB, by the peer and by us


def measure(
    case: tuple[int, ...], skewed: bool, train: bool, args: argparse.Namespace, in_full: bool = True
) -> Result:
    """Unless `in_full`, leave out the dense rate and the memory."""
    tokens, dim, hidden, n, k = case
    torch.manual_seed(0)
    place = {"device": args.device, "dtype": getattr(torch, args.dtype)}
    ours = GroupedMLP(dim, hidden, n, **place)
    x = torch.randn(tokens, dim, **place, requires_grad=train)
    indices = [routes(tokens, n, k, skewed)[0].to(args.device) for _ in range(200)]
    weight = routes(tokens, n, k, skewed)[1].to(**place).requires_grad_(train)
    # For each expert, `eager` fills a gradient of the whole stack. That is hopeless with many.
    peers = PEERS if n <= 8 or not train else ("grouped_mm",)
    modules = {"ours": ours} | {name: peer(name, ours) for name in peers}

    def on_new_routes(module: Any) -> Callable[[], Tensor]:
        turns = itertools.cycle(indices)
        return lambda: module(x, next(turns), weight)

    forwards = {name: on_new_routes(module) for name, module in modules.items()}
    grad, square = torch.randn_like(x), torch.randn(1024, 1024, device=args.device)

    def step(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return (lambda: forward().backward(grad)) if train else forward

    def clear_gradients() -> None:
        for leaf in (x, weight, *ours.parameters()):
            leaf.grad = None

    with torch.no_grad():
        tolerance = 1e-4 if args.dtype == "float32" else 2e-2
        outputs = [forward() for forward in forwards.values()]
        torch.testing.assert_close(outputs[0], outputs[1], rtol=0, atol=tolerance)
    contenders = {name: step(forward) for name, forward in forwards.items()}
    if in_full:
        contenders["dense"] = lambda: square @ square
    with torch.set_grad_enabled(train):
        times = interleave(contenders, args.seconds, args.device, clear_gradients, args.rounds)
    best = min(peers, key=lambda name: statistics.median(times[name]))
    flops = 6 * tokens * k * dim * hidden * (3 if train else 1)
    share = flops / (2 * 1024**3) / ratio(times, "ours", "dense") if in_full else None
    saved = [saved_mib(forwards[name], ours) for name in (best, "ours") if train and in_full]
    return Result(statistics.median(times["ours"]), best, ratio(times, best, "ours"), share, saved)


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
                result = measure(case, kind == "skewed", mode == "train", args)
                line = [", ".join(map(str, case)), kind, mode, f"{result.seconds * 1e3:.4g} ms"]
                line += [result.faster_peer, f"{result.speed_up:.2f}"]
                line += [
                    f"{result.share_of_dense:.0%}",
                    " / ".join(f"{x:.3g}" for x in result.saved),
                ]
                print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
