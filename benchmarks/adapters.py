"""A training step of a mixture of LoRA adapters: stacked, against a `Switch` over separate ones.

All contenders have the same router and weights. The masked one runs every adapter on every token.
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from flowroute import GroupedMLP, Switch
from flowroute.routers import TopKRouter

from .timing import describe, interleave, ratio

DIM, RANK, ADAPTERS, TOKENS, K = 512, 8, 16, 1024, 2

Layer = Callable[[Tensor], Tensor]


def masked(router: TopKRouter, down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    """`down` is [adapters * rank, dim], and `up` is [dim, adapters * rank]."""
    routing = router(x)
    shares = x.new_zeros(TOKENS, ADAPTERS).scatter(1, routing.index, routing.weight)
    hidden = (x @ down.T).view(TOKENS, ADAPTERS, RANK) * shares[..., None]
    return hidden.flatten(1) @ up.T


def contenders() -> tuple[dict[str, Layer], list[Tensor]]:
    """The layers, and their parameters."""
    router = TopKRouter(DIM, ADAPTERS, K)
    stack = GroupedMLP(DIM, RANK, ADAPTERS, activation="identity", gated=False)
    stacked, separate = Switch(router, stack), Switch(router, stack.to_modules())
    weights = stack.state_dict()
    down = nn.Parameter(weights["up_proj"].flatten(0, 1).clone())
    up = nn.Parameter(weights["down_proj"].transpose(0, 1).flatten(1).clone())
    layers: dict[str, Layer] = {"stacked": stacked, "separate": separate}
    layers["masked"] = functools.partial(masked, router, down, up)
    return layers, [*stack.parameters(), *separate.parameters(), down, up]


def step(layer: Layer, base: nn.Module | None, x: Tensor, grad: Tensor) -> None:
    torch.autograd.backward(layer(x) if base is None else base(x) + layer(x), grad)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each line")
    seconds, device = parser.parse_args().seconds, torch.device("cpu")
    torch.manual_seed(0)
    layers, parameters = contenders()
    frozen = nn.Linear(DIM, DIM).requires_grad_(False)
    x, grad = torch.randn(TOKENS, DIM), torch.randn(TOKENS, DIM)
    for layer in layers.values():
        torch.testing.assert_close(layer(x), layers["separate"](x))

    def reset() -> None:
        for tensor in (x, *parameters):
            tensor.grad = None

    print(describe(device))
    print("| timed | the input needs a gradient | stacked | masked |\n| --- | --- | --- | --- |")
    for name, base in (("The adapters and their router", None), ("With the frozen layer", frozen)):
        for needs_grad in (True, False):
            x.requires_grad_(needs_grad)
            steps = {key: functools.partial(step, f, base, x, grad) for key, f in layers.items()}
            times = interleave(steps, seconds, device, reset)
            gains = [f"{ratio(times, 'separate', key):.2f}" for key in ("stacked", "masked")]
            print(f"| {name} | {'yes' if needs_grad else 'no'} | {' | '.join(gains)} |")


if __name__ == "__main__":
    main()
