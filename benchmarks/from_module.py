"""What `from_module` costs on models of real sizes, and what a call of the flow costs."""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from flowroute import from_module

from .timing import describe, interleave, ratio


def text(batch: int) -> dict[str, Tensor]:
    ids = torch.randint(1000, (batch, 8 * batch))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def images(batch: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
MODELS: dict[str, tuple[str, dict[str, Any], Callable[[int], dict[str, Tensor]]]] = {
    "BERT-base": ("bert", {}, text),
    "GPT-2": ("gpt2", {}, text),
    "Llama, 135M": ("llama", SMOL | {"num_attention_heads": 9, "num_key_value_heads": 3}, text),
    "ViT-base": ("vit", {}, images),
    "ResNet-50": ("resnet", {}, images),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="per ratio")
    args = parser.parse_args()
    cpu = torch.device("cpu")
    torch.manual_seed(0)

    print(f"{describe(cpu)}\n")
    print("| model | time to convert | nodes | flow / model, batch of 1 | batch of 4 |")
    print("| --- " * 5 + "|")
    for name, (family, options, make_batch) in MODELS.items():
        config = transformers.AutoConfig.for_model(family, **options)
        model = transformers.AutoModel.from_config(config).eval()
        start = time.perf_counter()
        flow = from_module(model, example=make_batch(1))
        cells = [name, f"{time.perf_counter() - start:.0f} s", f"{len(flow.graph.nodes):,}"]
        for batch in map(make_batch, (1, 4)):
            pair = {"model": model, "flow": flow}
            calls = {key: functools.partial(x, **batch) for key, x in pair.items()}
            with torch.no_grad():
                torch.testing.assert_close(calls["flow"]()[0], calls["model"]()[0])
                cells.append(f"{ratio(interleave(calls, args.seconds, cpu), 'flow', 'model'):.2f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
