"""`early_exit`: run the model once, fit the heads on half of the rows, calibrate on the others.

A head is fitted by ridge regression, in one step and with no learning rate. That also tells, at no
extra cost, what the fit would predict for each row had it not seen that row.
"""

import sys
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._modules import evaluating
from ...calibration.answers import answers_of, fingerprints_of, require_batches, split
from ...calibration.candidates import propose, try_out
from ...calibration.report import choose, fewest_rows, require_levels, require_rows, warn_if_useless
from ...errors import FlowError, kind_of, locate, require_size
from . import folders
from .classifier import EarlyExitClassifier, adopt, embed, require_one_class
from .families import family_of, layers_of, require_served
from .parts import ExitHead

_PENALTIES = [10 ** (power / 2) for power in range(-4, 13)]


_FEWEST_TO_FIT = 2  # rows, however low the agreement


class Fit(NamedTuple):
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    left_out: Tensor  # [rows, targets]: each row's prediction by a fit on all other rows


def ridge_fit(features: Tensor, targets: Tensor) -> Fit:
    """With the penalty that predicts the rows that were left out best."""
    x, y = features.double(), targets.double()
    x_mean, y_mean, spread = x.mean(0), y.mean(0), x.std(0)
    # A feature that hardly varies is mostly rounding error, and must not be magnified.
    spread = spread.clamp(min=max(0.01 * float(spread.mean()), 1e-12))
    x, y = (x - x_mean) / spread, y - y_mean

    basis, variances = _principal_components(x)  # [rows, rank], [rank]
    projected, squares = basis.T @ y, basis.square()

    def errors(penalty: float) -> Tensor:
        kept = variances / (variances + penalty)
        leverage = squares @ kept + 1 / len(x)
        return (y - basis @ (kept[:, None] * projected)) / (1 - leverage[:, None])

    penalty = min(_PENALTIES, key=lambda penalty: float(errors(penalty).square().sum()))
    weight = (x.T @ (basis @ (projected / (variances[:, None] + penalty)))).T / spread
    return Fit(weight, y_mean - weight @ x_mean, y_mean + y - errors(penalty))


def _principal_components(x: Tensor) -> tuple[Tensor, Tensor]:
    """The left singular vectors and the squared singular values, from the smaller Gram matrix."""
    is_wide = x.shape[0] <= x.shape[1]
    variances, vectors = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    real = variances > 1e-10 * variances[-1]
    variances, vectors = variances[real], vectors[:, real]
    return vectors if is_wide else x @ vectors / variances.sqrt(), variances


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
            fit = ridge_fit(x[seen], logits[seen])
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


def collect(
    fast: EarlyExitClassifier, batches: Iterable[Any]
) -> tuple[list[Tensor], Tensor, list[bytes]]:
    """Each head's features [rows, 2 * dim], the logits [rows, classes], and fingerprints."""
    found: list[list[Tensor]] = []
    fingerprints: list[bytes] = []
    for number, batch in enumerate(batches):
        try:
            inputs = _inputs_of(fast, batch)
            found.append(_run_batch(fast, inputs))
            if number == 0:
                _require_same_logits(fast.model, inputs, found[0][-1])
        except Exception as error:
            locate(error, f"batch {number}")
            raise
        mask, n_rows = inputs.pop("attention_mask", None), len(found[-1][-1])
        fingerprints += fingerprints_of(dict(sorted(inputs.items())), n_rows, mask) or []
    if not found:
        raise FlowError("`batches` is empty, or a generator that is used up. Pass some batches.")
    *features, logits = (torch.cat(parts) for parts in zip(*found, strict=True))
    return features, logits, fingerprints


def _inputs_of(fast: EarlyExitClassifier, batch: Any) -> dict[str, Any]:
    if isinstance(batch, Tensor):
        batch = {family_of(fast.model).inputs[0]: batch}
    if not isinstance(batch, Mapping):
        raise FlowError(
            f"It is {kind_of(batch)}. Pass a dict of the model's inputs, as a tokenizer or an "
            "image processor returns it with return_tensors='pt'."
        )
    require_one_class(batch.get("labels"))
    inputs = {name: x for name, x in batch.items() if name != "labels"}
    return {name: x.to(fast.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _run_batch(fast: EarlyExitClassifier, inputs: dict[str, Any]) -> list[Tensor]:
    stream, found = embed(fast, None, inputs), []
    for stage, head in zip(fast.cascade.stages, fast.cascade.heads, strict=True):
        stream = stage(stream)
        if head is not None:
            found.append(head.features(stream) if isinstance(head, ExitHead) else head(stream))
    if not all(x.isfinite().all() for x in found):
        raise FlowError("The model gave NaN or infinity. Check the batch and the weights.")
    return [x.cpu() for x in found]


def _require_same_logits(model: Any, inputs: dict[str, Any], ours: Tensor) -> None:
    """The cascade calls the model's parts and not the model, and so would miss a hook on it."""
    own = model(**inputs, return_dict=True).logits.cpu()
    tolerance = max(1e-3, 8 * torch.finfo(own.dtype).eps)
    if own.shape != ours.shape or (own - ours).norm() > tolerance * own.norm():
        raise FlowError(
            f"This {type(model).__name__} gives other logits than its embeddings, layers and head "
            "give in turn, so early exit would not follow it. Remove any hook or patch from it."
        )
