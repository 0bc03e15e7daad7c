"""The fixed cost of a call: inference at sizes where routing costs more than the layers do.

The lean version sorts, gathers, runs and restores, and checks nothing.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from flowroute import MoE, Switch
from flowroute.routers import InputRouter, TopKRouter

from .switch import mask_loop
from .timing import Times, describe, interleave, ratio

WIDTH, BRANCHES = 64, 4
ROWS = (1, 32, 128)
WHOLE_BATCH = 128  # rows
DIM, HIDDEN, EXPERTS, K = 64, 32, 32, 4
TOKENS = (1, 256)
PEERS = ("eager", "grouped_mm")
ROUTERS = ("InputRouter", "function")

Contenders = dict[str, Callable[[], Tensor]]


def lean(branches: Sequence[nn.Module], x: Tensor, index: Tensor) -> Tensor:
    order = index.argsort(stable=True)
    counts = index.bincount(minlength=len(branches)).tolist()
    parts = x.index_select(0, order).split_with_sizes(counts)
    joined = torch.cat([b(part) for b, part, n in zip(branches, parts, counts, strict=True) if n])
    return torch.empty_like(joined).index_copy_(0, order, joined)


def switches(branches: Sequence[nn.Module], x: Tensor, index: Tensor | int) -> Contenders:
    by_keyword = Switch(InputRouter("index"), branches).to(x.device)
    by_function = Switch(lambda _: index, branches).to(x.device)
    return {"InputRouter": lambda: by_keyword(x, index=index), "function": lambda: by_function(x)}


def by_row(rows: int, device: torch.device) -> Contenders:
    branches = [nn.Linear(WIDTH, WIDTH) for _ in range(BRANCHES)]
    x = torch.randn(rows, WIDTH, device=device)
    index = torch.randint(BRANCHES, (rows,), device=device)
    return switches(branches, x, index) | {
        "mask loop": lambda: mask_loop(branches, x, index),
        "lean": lambda: lean(branches, x, index),
    }


def whole_batch(device: torch.device) -> Contenders:
    branches = [nn.Linear(WIDTH, WIDTH) for _ in range(BRANCHES)]
    x = torch.randn(WHOLE_BATCH, WIDTH, device=device)
    return switches(branches, x, 1) | {"bare branch": lambda: branches[1](x)}


def learned(rows: int, device: torch.device) -> Contenders:
    branches = [nn.Linear(WIDTH, WIDTH) for _ in range(BRANCHES)]
    router = TopKRouter(WIDTH, BRANCHES)
    switch, x = Switch(router, branches).to(device).eval(), torch.randn(rows, WIDTH, device=device)

    def by_hand(run: Callable[..., Tensor]) -> Tensor:
        weight, index = nn.functional.linear(x, router.weight).softmax(-1).max(-1)
        return run(branches, x, index) * weight[:, None]

    return {
        "TopKRouter": lambda: switch(x),
        "mask loop": lambda: by_hand(mask_loop),
        "lean": lambda: by_hand(lean),
    }


def mixtral(name: str, ours: MoE) -> Any:
    options: Any = {"hidden_size": DIM, "intermediate_size": HIDDEN, "experts_implementation": name}
    config = MixtralConfig(**options, num_local_experts=EXPERTS, num_experts_per_tok=K)
    block: Any = MixtralSparseMoeBlock(config)
    block.gate.load_state_dict(ours.router.state_dict(keep_vars=True), assign=True)
    block.experts.load_state_dict(ours.branches.state_dict(keep_vars=True), assign=True)
    return block.eval()


def mixtures(tokens: int, device: torch.device) -> Contenders:
    ours = MoE(DIM, HIDDEN, EXPERTS, k=K, device=device).eval()
    layers = {"MoE": ours} | {name: mixtral(name, ours) for name in PEERS}
    x = torch.randn(1, tokens, DIM, device=device)
    return {name: functools.partial(layer, x) for name, layer in layers.items()}


@torch.no_grad()
def measure(contenders: Contenders, args: argparse.Namespace) -> Times:
    first, *others = (call() for call in contenders.values())
    for other in others:
        torch.testing.assert_close(other, first)
    return interleave(contenders, args.seconds, args.device)


def cells(times: Times, base: str, names: Sequence[str]) -> list[str]:
    """The time of `base`, and the others as multiples of it."""
    ratios = [f"{ratio(times, name, base):.2f}" if name in times else "" for name in names]
    return [base, f"{statistics.median(times[base]) * 1e6:.1f} µs", *ratios]


def show(*line: object) -> None:
    print(f"| {' | '.join(map(str, line))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=3, help="per line of the tables")
    args = parser.parse_args()
    torch.manual_seed(0)

    print(f"{describe(args.device)}\n\n{BRANCHES} branches of Linear({WIDTH}, {WIDTH})\n")
    show("rows", "baseline", "its time", "lean", *(f"Switch, {name}" for name in ROUTERS))
    show(*["---"] * 6)
    for rows in ROWS:
        times = measure(by_row(rows, args.device), args)
        show(rows, *cells(times, "mask loop", ["lean", *ROUTERS]))
    times = measure(whole_batch(args.device), args)
    show(f"{WHOLE_BATCH}, as a whole batch", *cells(times, "bare branch", ["lean", *ROUTERS]))

    print("\nThe same with a learned router, which the baselines compute too\n")
    show("rows", "baseline", "its time", "lean", "Switch, TopKRouter")
    show(*["---"] * 5)
    for rows in ROWS:
        times = measure(learned(rows, args.device), args)
        show(rows, *cells(times, "mask loop", ["lean", "TopKRouter"]))

    print(f"\nMoE({DIM}, {HIDDEN}, {EXPERTS}, k={K}) beside Mixtral's block, routers included\n")
    show("tokens", "MoE", "faster peer", "speed-up")
    show(*["---"] * 4)
    for tokens in TOKENS:
        times = measure(mixtures(tokens, args.device), args)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        best = min(PEERS, key=medians.__getitem__)
        show(tokens, f"{medians['MoE'] * 1e6:.1f} µs", best, f"{ratio(times, best, 'MoE'):.2f}")


if __name__ == "__main__":
    main()
