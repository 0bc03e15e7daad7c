"""What early exit costs and saves, on models of their usual size with random weights.

Each gets one exit in its middle. Its threshold is set so that no row, or half of the rows, leave.
"""

import argparse
import functools
import math
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import flowroute.hf

from .timing import describe, interleave, ratio

CPU = torch.device("cpu")


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(999, 256), nn.Linear(256, 4)
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)]
        self.layers = nn.ModuleList(layers)

    def forward(self, ids: Tensor) -> Any:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


def tokens(n_rows: int) -> Tensor:
    return torch.randint(3, 999, (n_rows, 32))


def images(n_rows: int) -> Tensor:
    return torch.randn(n_rows, 3, 128, 128)


def classifier(family: str, task: str) -> Any:
    config = transformers.AutoConfig.for_model(family, num_labels=4)
    return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config)


@torch.no_grad()
def time_exits(
    name: str, model: Any, after: Any, inputs: Callable[[int], Tensor], seconds: float
) -> None:
    early_exit: Any = flowroute.early_exit if isinstance(after, str) else flowroute.hf.early_exit
    with warnings.catch_warnings(action="ignore"):  # that random weights save nothing
        fast = early_exit(model, [inputs(24)], after=[after], agreement=0.5, progress=False)

    def at(threshold: float, x: Tensor) -> Any:
        fast.cascade.until.threshold = [threshold]
        return fast(x)

    cells = []
    for x in (inputs(1), inputs(32)):
        calls = {"model": functools.partial(model, x), "none": functools.partial(at, math.inf, x)}
        if len(x) > 1:
            early = at(0, x)
            scores = getattr(early, "logits", early).softmax(1).amax(1)
            calls["half"] = functools.partial(at, float(scores.sort().values[len(x) // 2]), x)
        times = interleave(calls, seconds, CPU, fewest=5)
        cells += [f"{1e3 * statistics.median(times['model']):.0f} ms"]
        cells += [f"{ratio(times, key, 'model'):.2f}" for key in calls if key != "model"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="per measurement")
    seconds = parser.parse_args().seconds
    torch.manual_seed(0)

    print(describe(CPU), end="\n\n")
    print("| Model | 1 row | it stays | 32 rows | all stay | half leave |")
    print("| --- | --- | --- | --- | --- | --- |")
    for family, after in (("distilbert", 3), ("xlm-roberta", 6), ("modernbert", 11)):
        time_exits(family, classifier(family, "Sequence"), after, tokens, seconds)
    time_exits("resnet", classifier("resnet", "Image"), 2, images, seconds)
    time_exits("a plain encoder", Encoder(), "layers.2", tokens, seconds)


if __name__ == "__main__":
    main()
