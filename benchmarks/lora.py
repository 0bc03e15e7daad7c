"""A training step of LoRA on both projections of stock experts: `route_lora` beside peft alone."""

import argparse
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from flowroute import GroupedMLP, hf

from .experts import peer, routes
from .timing import describe, interleave, ratio

# tokens, dim, hidden, experts, k
CASES = [(512, 1024, 512, 32, 8), (2048, 512, 1024, 8, 2)]


def with_lora(model: nn.Module) -> Any:
    """It has rank 8, and changes `model` in place."""
    stacks = ["gate_up_proj", "down_proj"]
    get_peft_model(model, LoraConfig(r=8, target_modules=[], target_parameters=stacks))
    return model


def measure(case: tuple[int, ...], dtype: torch.dtype, seconds: float) -> float:
    tokens, dim, hidden, n, k = case
    experts = peer("grouped_mm", GroupedMLP(dim, hidden, n, dtype=dtype))
    theirs = with_lora(nn.ModuleDict({"experts": experts}))
    ours = hf.route_lora(copy.deepcopy(theirs))
    x = torch.randn(tokens, dim, dtype=dtype, requires_grad=True)
    indices = [routes(tokens, n, k, False)[0] for _ in range(100)]
    weight = torch.rand(tokens, k, dtype=dtype, requires_grad=True)

    def step(model: Any) -> Callable[[], object]:
        turns, trained = (
            itertools.cycle(indices),
            [p for p in model.parameters() if p.requires_grad],
        )
        return lambda: torch.autograd.grad(
            model.experts(x, next(turns), weight), [x, weight, *trained], x
        )

    times = interleave({"peft": step(theirs), "ours": step(ours)}, seconds, x.device)
    return ratio(times, "peft", "ours")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="per cell, at least")
    seconds = parser.parse_args().seconds
    print(f"{describe(torch.device('cpu'))}\n")
    print("| tokens, dim, hidden, experts, k | float32 | bfloat16 |\n| --- | --- | --- |")
    for case in CASES:
        found = [f"{measure(case, x, seconds):.2f}" for x in (torch.float32, torch.bfloat16)]
        print(f"| {', '.join(map(str, case))} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
