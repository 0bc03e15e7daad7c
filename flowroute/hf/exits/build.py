"""`early_exit`: run the model once, fit the heads on half of the rows, calibrate on the others."""

import sys
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import torch
from tqdm.auto import tqdm

from ...calibration.answers import answers_of, require_batches
from ...calibration.binomial import fewest_rows, require_levels, require_rows
from ...calibration.candidates import propose, try_out
from ...calibration.repeats import split
from ...calibration.report import choose, warn_if_useless
from ...errors import FlowError, require_size
from ...patterns.contributions import evaluating
from . import folders, ridge
from .classifier import EarlyExitClassifier, adopt
from .families import layers_of, require_served
from .features import collect
from .parts import ExitHead

_FEWEST_TO_FIT = 2  # rows, however low the agreement


def early_exit(
    model: Any,
    batches: Iterable[Any],
    *,
    agreement: float = 0.99,
    confidence: float = 0.95,
    after: Iterable[int] | None = None,
    progress: bool = True,
    seed: int = 0,
) -> EarlyExitClassifier:
    """Return a classifier whose easy rows leave early, and that mostly predicts as `model` does.

    It puts a head after each layer, and trains the heads on the model's own logits for a random
    half of the rows. The other half is held out to set each exit's threshold. If there are too few
    rows to show the agreement, it raises an error.

    The result shares the model's weights, which don't change. Both are left in evaluation mode.

    Args:
        model: A `BertForSequenceClassification`, `DistilBertForSequenceClassification`,
            `RobertaForSequenceClassification` or `ViTForImageClassification`.
        batches: Each is a dict of the model's inputs, or its main input alone. They are read once,
            and moved to the model's device. They need no labels, and any `labels` are not used.
        agreement: The share of new rows that must get the model's own prediction.
        confidence: How sure that must be. The rest is the chance that the rows were misleading.
        after: The layers that get an exit, counted from 1. By default all but the last.
        progress: Whether to show progress bars, and then the report, on standard error.
        seed: For the choice of the rows that are held out.
    """
    require_served(model)
    agreement, confidence = require_levels(agreement, confidence)
    seed = require_size(seed, "seed", at_least=0)
    require_batches(batches)
    n_layers = len(layers_of(model))
    after = _checked_layers(range(1, n_layers) if after is None else after, n_layers)
    with torch.inference_mode(False):  # or the heads would fail wherever gradients are on
        fast = EarlyExitClassifier(model, after)
    heads = [head for head in fast.cascade.heads if isinstance(head, ExitHead)]

    with evaluating(model), torch.no_grad():
        with tqdm(batches, "running the model", unit="batch", disable=not progress) as bar:
            features, logits, fingerprints = collect(fast, bar)
        n_rows = len(set(fingerprints))
        needed = 2 * max(fewest_rows(agreement, confidence), _FEWEST_TO_FIT)
        require_rows(n_rows, needed, agreement, confidence, n_rows // 2)
        seen, held, unseen = split(fingerprints, Fraction(1, 2), seed)

        left_out, on_all = [], []
        bar = tqdm(heads, "training the heads", unit="head", disable=not progress)
        for head, x in zip(bar, features, strict=True):
            fit = ridge.fit(x[seen], logits[seen])
            head.weight.copy_(fit.weight)
            head.bias.copy_(fit.bias)
            left_out.append(fit.left_out.float())
            on_all.append(head.logits(x.to(model.device)).to(model.dtype).cpu())

    depths = (*after, n_layers)
    candidates = propose(answers_of([*left_out, logits[seen]]), depths)
    answers = answers_of([*on_all, logits])
    trials = try_out(candidates, answers.of_rows(held), answers.of_rows(unseen))
    report = choose(trials, depths, agreement, confidence)
    adopt(fast, report)
    if progress:
        print(report, file=sys.stderr)
    warn_if_useless(report)
    return fast.eval()


def with_saved_exits(
    model: Any, folder: Any, entry: Any, hub: dict[str, Any]
) -> EarlyExitClassifier:
    """`model` has been loaded from a folder whose `config.json` has this entry for its exits."""
    require_served(model)
    after = _checked_layers(folders.layers_with_exits(entry), len(layers_of(model)))
    fast = EarlyExitClassifier(model, after)
    if (report := folders.load(fast, folder, entry, hub)) is not None:
        adopt(fast, report)
    return fast.eval()


def _checked_layers(after: Any, n_layers: int) -> list[int]:
    numbers = list(after) if isinstance(after, Iterable) else []
    if not numbers or not all(type(n) is int and 0 < n < n_layers for n in numbers):
        raise FlowError(
            f"`after` is {after!r}. Pass a list of layers from 1 to {n_layers - 1}. The last "
            "layer keeps the model's own head."
        )
    return sorted(set(numbers))
