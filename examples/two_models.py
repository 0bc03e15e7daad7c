"""Put a bag-of-words model in front of DistilBERT, which then gets only the hard sentences.

Each line of the text file has a rating, a tab and a sentence. A rating above 0 is positive, and any
other is negative. Two fifths of the sentences train the small model, two fifths calibrate the
cascade, and one fifth is held out for the measurements. The script downloads 270 MB.
"""

import argparse
import random
import time
from pathlib import Path
from typing import Any

import torch
from early_exit import MODEL, load
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from flowroute import Cascade, FlowError, calibrate
from flowroute.routers import ThresholdHalting

Rated = list[tuple[str, int]]  # sentences with their classes


class BagOfWords:
    """Any callable can be a part of a cascade. This one returns logits, as the other does."""

    def __init__(self, rated: Rated) -> None:
        features = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        self.model = make_pipeline(features, LogisticRegression(C=10))
        self.model.fit(*zip(*rated, strict=True))

    def __call__(self, sentences: list[str]) -> Tensor:
        return torch.tensor(self.model.predict_log_proba(sentences), dtype=torch.float32)


class Transformer(nn.Module):
    """It tokenizes, and so pads, only the sentences that reach it."""

    def __init__(self, tokenizer: Any, model: Any) -> None:
        super().__init__()
        self.tokenizer, self.model = tokenizer, model

    def forward(self, sentences: list[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "pt"}
        inputs = self.tokenizer(list(sentences), **options).to(self.model.device)
        logits: Tensor = self.model(**inputs).logits
        return logits.float().cpu()


def read_rated(path: Path | None) -> Rated:
    """Each sentence once, so that no test sentence is also a training sentence."""
    if path is None:
        words = ["bad", "good"]
        return [(f"{words[n % 2] * (n % 7 > 0)} {n:x}", n % 2) for n in range(1000)]
    classes = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        rating, tab, sentence = line.strip().partition("\t")
        if rating and not tab:
            raise ValueError(f"Line {number} has no tab between a rating and a sentence.")
        if rating:
            classes[sentence] = int(float(rating) > 0)
    return list(classes.items())


@torch.no_grad()
def compare(models: dict[str, Any], loader: DataLoader[Any]) -> dict[str, tuple[float, float]]:
    """Each model's accuracy and seconds. Each batch goes through all, in a shuffled order."""
    right: dict[str, list[Tensor]] = {name: [] for name in models}
    seconds = dict.fromkeys(models, 0.0)
    for sentences, labels in tqdm(loader, "timing", unit="batch"):
        for name in random.sample(list(models), len(models)):
            start = time.perf_counter()
            right[name].append(models[name](sentences).argmax(1) == labels)
            seconds[name] += time.perf_counter() - start
    return {name: (torch.cat(right[name]).float().mean().item(), seconds[name]) for name in models}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="a rating and a sentence on each line")
    parser.add_argument("--model", default=MODEL, help="a classifier on the hub, or a folder")
    parser.add_argument("--budget", type=float, default=0.35, help="of the large model's FLOPs")
    parser.add_argument("--accuracy", type=float, help="ask for this, in place of the budget")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--picture", type=Path, default=Path("two_models.png"))
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.text is None and not args.quick:
        parser.error("pass a text file with a rating and a sentence on each line, or --quick")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    try:
        rated = read_rated(args.text)
    except UnicodeDecodeError:
        parser.error(f"{args.text} is not UTF-8 text. Save it as UTF-8.")
    except (OSError, ValueError) as error:
        parser.error(f"Can't read {args.text}: {error}")
    random.shuffle(rated)
    fifth = len(rated) // 5
    test: Any = rated[:fifth]
    known: Any = rated[fifth : 3 * fifth]

    small = BagOfWords(rated[3 * fifth :])
    large = Transformer(*load(args.model, args.quick)).to(args.device).eval()
    # The stages pass the sentences on as they are, and each head is a whole model.
    cascade = Cascade([nn.Identity()] * 2, [small, large], ThresholdHalting(0.9))
    goal = {"budget": args.budget} if args.accuracy is None else {"accuracy": args.accuracy}
    try:
        batches = tqdm(DataLoader(known, args.batch_size), "calibrating", unit="batch")
        report = calibrate(cascade, batches, seed=args.seed, **goal)
    except FlowError as error:
        parser.error(str(error))
    print(report)
    report.plot().savefig(args.picture, dpi=130)

    models = {"large model": large, "small model": small, "cascade": cascade}
    results = compare(models, DataLoader(test, args.batch_size))
    print(f"\nOn {len(test):,} test sentences, in batches of {args.batch_size}:")
    print(f"{'':12}{'accuracy':>10}{'times as fast':>15}")
    for name, (accuracy, seconds) in results.items():
        print(f"{name:12}{accuracy:>10.1%}{results['large model'][1] / seconds:>15.2f}")
    print(f"The picture is in {args.picture}.")


if __name__ == "__main__":
    main()
