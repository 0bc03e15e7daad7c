"""Give a pretrained text classifier early exits, and plot its speed against its agreement.

The agreement is the fraction of predictions that equal the original model's. The text file has one
sentence per line, and needs no labels. A fifth of the sentences is held out for the measurements.
The script downloads 270 MB.
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    ByT5Tokenizer,
    DistilBertConfig,
)

import flowroute.hf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass
class Result:
    """What the model with early exits did at one target agreement."""

    same: list[bool] = field(default_factory=list)  # by row: whether the prediction is the model's
    depths: list[int] = field(default_factory=list)  # by row
    seconds: float = 0.0
    speed: float = 0.0  # the model's time divided by `seconds`


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModelForSequenceClassification.from_pretrained(name)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random DistilBERT that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"dim": 32, "hidden_dim": 32, "n_heads": 2, "n_layers": 3}
    config = DistilBertConfig(vocab_size=384, initializer_range=0.1, **sizes)
    return ByT5Tokenizer(), AutoModelForSequenceClassification.from_config(config)


def read_sentences(path: Path | None) -> list[str]:
    """The distinct lines, so that no test sentence is also a training sentence."""
    if path is None:
        return [f"{number:x}" for number in random.sample(range(16**6), 1000)]
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").split("\n"))
    return list(dict.fromkeys(filter(None, lines)))


def as_batches(tokenizer: Any, sentences: list[str], size: int, device: str) -> list[Any]:
    """Each batch is padded to its longest sentence."""
    options = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "pt"}
    starts = range(0, len(sentences), size)
    return [tokenizer(sentences[n : n + size], **options).to(device) for n in starts]


@torch.no_grad()
def measure(fast: Any, batches: list[Any], targets: list[float]) -> dict[float, Result]:
    """Each batch goes through the model and through every target, in a shuffled order."""
    results, model_seconds = {target: Result() for target in targets}, 0.0
    depths = torch.tensor(fast.report.depths)
    fast.model(**batches[0]), fast(**batches[0])  # to warm up
    for batch in tqdm(batches, "timing", unit="batch"):
        classes: dict[float | None, torch.Tensor] = {}  # None stands for the model
        for target in random.sample([None, *targets], len(targets) + 1):
            if target is None:
                classes[target], seconds = timed(fast.model, batch)
                model_seconds += seconds
                continue
            fast.set_agreement(target)
            with flowroute.record(fast) as rec:
                classes[target], seconds = timed(fast, batch)
            results[target].seconds += seconds
            results[target].depths += depths[rec["cascade"].steps.cpu()].tolist()
        for target, result in results.items():
            result.same += (classes[target] == classes[None]).tolist()
    for result in results.values():
        result.speed = model_seconds / result.seconds
    return results


def timed(model: Any, batch: Any) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    classes = model(**batch).logits.argmax(-1).cpu()  # the copy waits for the device
    return classes, time.perf_counter() - start


def plot(results: dict[float, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    ax = figure.subplots()
    points = {"the model": (100.0, 1.0)}
    for target, result in sorted(results.items(), reverse=True):
        points[f"asked for {100 * target:g}%"] = 100 * statistics.mean(result.same), result.speed
    ax.plot(*zip(*points.values(), strict=True), "o-")
    for label, point in points.items():
        ax.annotate(label, point, (8, -11), textcoords="offset points", fontsize=9)
    ax.set(xlabel="test sentences that keep the model's prediction (%)", ylabel="times as fast")
    ax.set_title(title, fontsize=10)
    ax.margins(0.05, 0.12)
    left, right = ax.get_xlim()
    ax.set_xlim(right, left - 0.2 * (right - left))  # reversed, with room for the last label
    ax.grid(alpha=0.3)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a file with one sentence per line")
    parser.add_argument("--model", default=MODEL, help="a classifier on the hub, or a folder")
    parser.add_argument("--agreement", type=float, nargs="+", default=[0.99, 0.98, 0.95])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--sort", action="store_true", help="batch the test sentences by length")
    parser.add_argument("--picture", type=Path, default=Path("early_exit.png"))
    parser.add_argument("--save", type=Path, help="a folder for the model at the first --agreement")
    parser.add_argument("--load", type=Path, help="a --save folder for the same text and seed")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.text is None and not args.quick:
        parser.error("pass a text file with one sentence per line, or --quick")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    try:
        sentences = read_sentences(args.text)
    except UnicodeDecodeError:
        parser.error(f"{args.text} is not UTF-8 text. Save it as UTF-8.")
    except OSError as error:
        parser.error(str(error))
    tokenizer, model = load(args.model, args.quick)
    random.shuffle(sentences)
    test, others = sentences[: len(sentences) // 5], sentences[len(sentences) // 5 :]

    if args.load:
        fast = flowroute.hf.from_pretrained(args.load).to(args.device)
    else:
        # Sorted sentences need less padding, and early_exit shuffles the rows by itself.
        batches = as_batches(tokenizer, sorted(others, key=len), args.batch_size, args.device)
        fast = flowroute.hf.early_exit(
            model.to(args.device), batches, agreement=args.agreement[0], seed=args.seed
        )
    if args.save:
        fast.save_pretrained(args.save)

    targets = []
    for target in args.agreement:
        try:
            targets.append(fast.report.at(target).target)
        except flowroute.FlowError as error:
            print(f"Left out: {error}")
    test = sorted(test, key=len) if args.sort else test
    results = measure(fast, as_batches(tokenizer, test, args.batch_size, args.device), targets)

    print(f"\nOn {len(test):,} test sentences, in batches of {args.batch_size}:")
    print(f"{'asked for':>9}{'agreement':>11}{'mean depth':>12}{'times as fast':>15}")
    for target, result in sorted(results.items(), reverse=True):
        same, depth = statistics.mean(result.same), statistics.mean(result.depths)
        print(f"{target:>9.1%}{same:>11.1%}{depth:>12.2f}{result.speed:>15.2f}")
    title = f"{type(model).__name__}, {len(test):,} sentences in batches of {args.batch_size}"
    plot(results, title, args.picture)
    print(f"The picture is in {args.picture}.")


if __name__ == "__main__":
    main()
