"""The whole of Granite 3.1 1B-A400M: speed, perplexity and memory, in bfloat16 and quantized.

It downloads 2.5 GB, and needs about 9 GB of memory. Compiling takes a minute for each model.
"""

import argparse
import functools
import math
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

from flowroute import hf

from .timing import describe, interleave, ratio

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, NEW, ROOM = 256, 8, 96  # tokens


def text(n_rows: int) -> Tensor:
    """[rows, PROMPT]: pieces of Python's manual, in a fixed random order."""
    manual = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    ids = AutoTokenizer.from_pretrained(MODEL)(manual, return_tensors="pt").input_ids[0]
    rows: Tensor = ids.unfold(0, PROMPT, PROMPT)
    return rows[torch.randperm(len(rows), generator=torch.manual_seed(0))[:n_rows]]


def load() -> dict[str, Any]:
    hf.register()
    new = functools.partial(AutoModelForCausalLM.from_pretrained, MODEL, dtype=torch.bfloat16)
    models = {"transformers": new(), "hf.register": new(experts_implementation="flowroute")}
    for bits in (8, 4):
        models[f"{bits} bits"] = new(quantization_config=hf.QuantizationConfig(bits, linear=True))
    return models


def gigabytes(model: Any) -> float:
    return float(sum({x.data_ptr(): x.nbytes for x in model.state_dict().values()}.values()) / 1e9)


class Decoder:
    """Each `decode` takes the same tokens, after what the cache has so far."""

    def __init__(self, model: Any, rows: Tensor, is_compiled: bool) -> None:
        self.model, self.prompt, self.tokens = model, rows[:1], rows[1, :NEW].view(NEW, 1, 1)
        self.step = torch.compile(model.forward, fullgraph=True) if is_compiled else model
        self.static = StaticCache(model.config, PROMPT + ROOM) if is_compiled else None
        self.cache: Any = None

    def prefill(self) -> None:
        if self.static is not None:
            self.static.reset()
        out = self.model(self.prompt, past_key_values=self.static, logits_to_keep=1)
        self.cache = out.past_key_values

    def decode(self) -> None:
        # Compiled, this attention is a few fused loops, which beat the library's kernel on one row.
        self.model.set_attn_implementation("sdpa" if self.static is None else "eager")
        for token in self.tokens:
            self.step(token.clone(), past_key_values=self.cache)
        self.model.set_attn_implementation("sdpa")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64, help="of text, for the perplexity")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    models, rows, cpu = load(), text(args.rows), torch.device("cpu")
    print(f"{describe(cpu)}\n")
    for name, model in models.items():
        loss = statistics.mean(float(model(row, labels=row).loss) for row in rows.split(1))
        print(f"{name}: perplexity {math.exp(loss):.3f}, {gigabytes(model):.2f} GB", flush=True)

    decoders = {name: Decoder(model, rows, False) for name, model in models.items()}
    prefills = interleave({k: x.prefill for k, x in decoders.items()}, 0, cpu, fewest=args.rounds)
    if not args.no_compile:
        decoders |= {f"{k}, compiled": Decoder(model, rows, True) for k, model in models.items()}
    for decoder in decoders.values():
        decoder.prefill()
    rounds = min(args.rounds, ROOM // NEW - 1)  # as many as a static cache has room for
    decodings = interleave({k: x.decode for k, x in decoders.items()}, 0, cpu, fewest=rounds)
    for stage, times, tokens in (("prefill", prefills, PROMPT), ("decoding", decodings, NEW)):
        for name in times:
            rate, gain = tokens / statistics.median(times[name]), ratio(times, "transformers", name)
            print(f"{stage}, {name}: {rate:.1f} tokens/s, {gain:.2f} times")


if __name__ == "__main__":
    main()
