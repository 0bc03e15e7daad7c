"""`early_exit` for a classifier of `transformers`, which is cut between its layers."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._modules import evaluating
from ...calibration.batches import Batches, located, select, without_labels
from ...calibration.exits import Options, fit_exits, gives, set_report
from ...calibration.heads import Form
from ...errors import FlowError, kind_of, shape_or_kind
from . import folders
from .classifier import EarlyExitClassifier, require_one_class, stream_of
from .families import family_of, layers_of, require_served
from .reruns import PLANS, only_logits

_ROWS_TRIED = 4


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
        model: An encoder that classifies texts or images, such as an
            `XLMRobertaForSequenceClassification` or a `ResNetForImageClassification`.
        batches: Each is a dict of the model's inputs, or its main input alone. They are read once,
            and moved to the model's device. They need no labels, and any `labels` are not used.
        agreement: The share of new rows that must get the model's own prediction.
        confidence: How sure that must be. The rest is the chance that the rows were misleading.
        after: The layers that get an exit, counted from 1. By default all but the last.
        progress: Whether to show the progress, and then the report, on standard error.
        seed: For the choice of the rows that are held out.
    """
    require_served(model)
    options = Options(agreement, confidence, seed, progress).checked()
    n_layers = len(layers_of(model))
    after = _checked_layers(range(1, n_layers) if after is None else after, n_layers)
    plans = [None] if family_of(model) else PLANS
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        candidates = [EarlyExitClassifier(model, after, plan).eval() for plan in plans]
        read = Batches(model, batches, prepare=functools.partial(_inputs_of, model))
        with located(0, read.first.given):
            fast = _first_that_follows(candidates, read.first.call[1])
        fit_exits(fast, read, options, Form())
    return fast.eval()


def with_saved_exits(
    model: Any, folder: Any, entry: Any, hub: dict[str, Any]
) -> EarlyExitClassifier:
    """`model` has been loaded from a folder whose `config.json` has this entry for its exits."""
    require_served(model)
    after = _checked_layers(folders.layers_with_exits(entry), len(layers_of(model)))
    plan = None if family_of(model) else folders.plan_in(entry)
    fast = EarlyExitClassifier(model, after, plan)
    if (report := folders.load(fast, folder, entry, hub)) is not None:
        set_report(fast, fast.cascade, report)
    return fast.eval()


def _checked_layers(after: Any, n_layers: int) -> list[int]:
    numbers = list(after) if isinstance(after, Iterable) else []
    if not numbers or not all(type(n) is int and 0 < n < n_layers for n in numbers):
        raise FlowError(
            f"`after` is {after!r}. Pass a list of layers from 1 to {n_layers - 1}. The last "
            "layer keeps the model's own head."
        )
    return sorted(set(numbers))


def _inputs_of(model: Any, batch: Any) -> dict[str, Any]:
    """A `DataLoader` of images gives lists that end with the labels."""
    if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], (Tensor, Mapping)):
        has_only_labels = len(batch) == 2 and getattr(batch[1], "ndim", None) == 1
        batch = batch[0] if len(batch) == 1 or has_only_labels else batch
    if isinstance(batch, Tensor):
        batch = {model.main_input_name: batch}
    if not isinstance(batch, Mapping):
        raise FlowError(
            f"It is {kind_of(batch)}. Pass a dict of the model's inputs, as a tokenizer or an "
            "image processor returns it with return_tensors='pt'."
        )
    inputs, labels = without_labels(batch)
    require_one_class(labels)
    return {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _first_that_follows(
    candidates: list[EarlyExitClassifier], inputs: dict[str, Any]
) -> EarlyExitClassifier:
    """The first whose stages give the model's logits, on a few rows of unlike padding."""
    model, error = candidates[0].model, None
    stream_of(candidates[0], None, inputs)  # which refuses bad inputs
    n_rows = len(inputs[model.main_input_name])
    rows = torch.arange(_ROWS_TRIED, device="cpu") % n_rows
    inputs = {k: select(x, rows) if isinstance(x, Tensor) else x for k, x in inputs.items()}
    if (mask := inputs.get("attention_mask")) is not None and mask[-1, : mask.shape[1] // 2].any():
        mask[-1, mask.shape[1] // 2 :] = 0
    own = getattr(model(**inputs | only_logits(model)), "logits", None)
    if not isinstance(own, Tensor) or own.shape != (_ROWS_TRIED, model.config.num_labels):
        raise FlowError(
            f"For {_ROWS_TRIED} rows, this {type(model).__name__} gives logits of "
            f"{shape_or_kind(own)}. Pass a model that picks one class for each row."
        )
    for fast in candidates:
        try:
            stream, keywords = stream_of(fast, None, inputs)
            if gives(own, fast.cascade, stream, **keywords):
                return fast
        except Exception as caught:
            error = caught
    raise FlowError(
        f"This {type(model).__name__} gives other logits than its embeddings, layers and head "
        "give in turn, so early exit would not follow it. If it has a hook or a patch, remove "
        "that. If it does more between its layers, try flowroute.early_exit."
    ) from error
