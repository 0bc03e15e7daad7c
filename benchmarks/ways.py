"""Each way to speed up experts, through each way in, on a small layer and a large one.

A cell is the speed-up over a stock block of Qwen3-MoE with `grouped_mm`, router included. For the
quantized rows that block is in bfloat16, and for LoRA it has peft's adapter.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from flowroute import MoE, hf, patterns

from .lora import with_lora
from .timing import describe, interleave, ratio

SIZES = [(192, 96, 16, 2), (1536, 640, 24, 4)]  # dim, hidden, experts, k
TOKENS = (1, 24, 700)
WAYS = ("MoE", "register", "converted", "compiled")
# The type, the bits, and whether it trains
FEATURES = {
    "float32, train": (torch.float32, None, True),
    "float32, infer": (torch.float32, None, False),
    "bfloat16, train": (torch.bfloat16, None, True),
    "bfloat16, infer": (torch.bfloat16, None, False),
    "8 bits, infer": (torch.bfloat16, 8, False),
    "4 bits, infer": (torch.bfloat16, 4, False),
    "LoRA, bfloat16": (torch.bfloat16, None, True),
    "LoRA, 4 bits": (torch.bfloat16, 4, True),
}


def layers(size: tuple[int, ...], feature: str) -> dict[str, Any]:
    (dim, hidden, n, k), (dtype, bits, _) = size, FEATURES[feature]
    sizes: Any = {"hidden_size": dim, "moe_intermediate_size": hidden, "num_experts": n}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=k, norm_topk_prob=True)
    config._experts_implementation = "grouped_mm"
    stock: Any = Qwen3MoeSparseMoeBlock(config).to(dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=dim**-0.5)
    registered = copy.deepcopy(stock)
    registered.experts.config._experts_implementation = "flowroute"
    ours = {"MoE": MoE(dim, hidden, n, k, dtype=dtype), "register": registered}
    ours["converted"] = hf.from_block(copy.deepcopy(stock))
    for layer in ours.values():
        if bits:
            patterns.quantize_experts(layer, bits)
        if "LoRA" in feature:
            hf.route_lora(with_lora(layer))
    return {"stock": with_lora(stock) if "LoRA" in feature else stock} | ours


def measure(models: dict[str, Any], like: Tensor, train: bool, seconds: float) -> list[float]:
    """`like` has the shape and the type of an input."""
    torch.compiler.reset()
    models = models | {"compiled": torch.compile(models["register"], fullgraph=True)}
    inputs = [torch.randn_like(like, requires_grad=train) for _ in range(30)]

    def step(model: Any) -> Callable[[], object]:
        turns, trained = itertools.cycle(inputs), [p for p in model.parameters() if p.requires_grad]

        def run() -> object:
            out = model(x := next(turns))
            return torch.autograd.grad(out, [x, *trained], x) if train else out

        return run

    with torch.set_grad_enabled(train):
        steps = {name: step(model) for name, model in models.items()}
        interleave(steps, 0, like.device, fewest=2)  # it compiles
        times = interleave(steps, seconds, like.device, fewest=5)
    return [ratio(times, "stock", way) for way in WAYS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="per cell, at least")
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    args = parser.parse_args()
    hf.register()
    print(f"{describe(torch.device('cpu'))}\n")
    print(f"| | dim, hidden, experts, k | tokens | {' | '.join(WAYS)} |\n" + "| --- " * 7 + "|")
    for feature, size in itertools.product(args.only, SIZES):
        models, (dtype, _, train) = layers(size, feature), FEATURES[feature]
        for tokens in TOKENS:
            like = torch.empty(1, tokens, size[0], dtype=dtype)
            cells = " | ".join(f"{x:.2f}" for x in measure(models, like, train, args.seconds))
            print(f"| {feature} | {', '.join(map(str, size))} | {tokens} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
