"""One pass over the batches, which collects what the heads read and what the model answers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...calibration.repeats import fingerprints_of
from ...errors import FlowError, kind_of, locate
from .classifier import EarlyExitClassifier, embed, require_one_class
from .families import family_of
from .parts import ExitHead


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
