"""One pass over the batches, which collects what the heads read and what the model answers."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import FlowError, kind_of, locate
from .classifier import EarlyExitClassifier, embed, require_one_class
from .families import family_of
from .parts import ExitHead


def collect(fast: EarlyExitClassifier, batches: Iterable[Any]) -> tuple[list[Tensor], Tensor]:
    """Each head's features [rows, 2 * dim] and the model's logits [rows, classes], on the CPU.

    Each distinct row is there once. Else a head could be tested on a row that it was trained on.
    """
    found: list[list[Tensor]] = []
    first_rows: dict[bytes, int] = {}  # by fingerprint
    n_rows = 0
    for number, batch in enumerate(batches):
        try:
            inputs = _inputs_of(fast, batch)
            found.append(_run_batch(fast, inputs))
            if number == 0:
                _require_same_logits(fast.model, inputs, found[0][-1])
        except Exception as error:
            locate(error, f"batch {number}")
            raise
        for fingerprint in _fingerprints(inputs):
            first_rows.setdefault(fingerprint, n_rows)
            n_rows += 1
    if not found:
        raise FlowError("`batches` is empty, or a generator that is used up. Pass some batches.")
    rows = list(first_rows.values())
    *features, logits = (torch.cat(parts)[rows] for parts in zip(*found, strict=True))
    return features, logits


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


def _fingerprints(inputs: dict[str, Any]) -> Iterator[bytes]:
    """One for each row, whatever its padding."""
    tensors = {name: x.cpu() for name, x in sorted(inputs.items()) if isinstance(x, Tensor)}
    mask = tensors.pop("attention_mask", None)
    for number, row in enumerate(zip(*tensors.values(), strict=True)):
        values = torch.stack([x if mask is None else x[mask[number].bool()] for x in row])
        yield hashlib.blake2b(values.float().numpy().tobytes(), digest_size=16).digest()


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
