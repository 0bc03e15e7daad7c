"""What each exit of a cascade makes of each row, and which rows are held out.

Repeats may be real traffic, in which a popular row counts as often as it comes. Or they may be
copies of a data set, which add nothing. The rows can't show which, so thresholds must pass the test
both ways: on all held-out rows, and on the different ones that nothing was fitted on.
"""

import hashlib
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FlowError, count_of, shape_or_kind
from ..routers.halting import scores_of
from ..routing import columns, streams
from ..routing.choice import as_tensor
from ..routing.early_exit import has_one_per_row
from .candidates import Answers

Agrees = Callable[[Any, Any], Tensor]


class Split(NamedTuple):
    """Numbers of rows. Without repeats, the last two are the same."""

    fitted: Tensor  # different rows, to fit heads and propose thresholds on
    held: Tensor
    unseen: Tensor  # the different rows among `held` that are not like any in `fitted`


def split(fingerprints: list[bytes], held_share: Fraction, seed: int) -> Split:
    """Rows are held out at random. The different ones are shared out in the same proportion."""
    n_rows, generator = len(fingerprints), torch.Generator().manual_seed(seed)
    order = torch.randperm(n_rows, generator=generator, device="cpu").tolist()
    n_held = math.floor(n_rows * held_share)
    held, others = ({fingerprints[n]: n for n in part} for part in (order[:n_held], order[n_held:]))
    both = [x for x in held if x in others]
    withheld = set(both[: math.floor(len(both) * held_share)])
    fitted = [n for x, n in others.items() if x not in withheld]
    unseen = [n for x, n in held.items() if x in withheld or x not in others]
    parts = fitted, order[:n_held], unseen
    return Split(*(torch.tensor(x, dtype=torch.int64, device="cpu") for x in parts))


def fingerprints_of(inputs: Any, n_samples: int, mask: Any = None) -> list[bytes] | None:
    """One for each sample, whatever its padding. None if no input has an entry for each."""
    hashes = [hashlib.blake2b(digest_size=16) for _ in range(n_samples)]
    real, has_any = mask.cpu().bool() if isinstance(mask, Tensor) else None, False
    for leaf in streams.flatten(inputs)[0]:
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (n_samples,):
            leaf = leaf.detach().cpu()
            rows = list(leaf.unbind() if leaf.is_nested else leaf.to_dense())
            if real is not None and real.ndim > 1 and leaf.shape[: real.ndim] == real.shape:
                rows = [row[own] for row, own in zip(rows, real, strict=True)]
            entries = map(_bytes_of, rows)
        elif columns.is_column(leaf) and columns.shape_of(leaf)[:1] == (n_samples,):
            entries = map(_bytes_of_entry, leaf.tolist() if columns.is_array(leaf) else leaf)
        else:
            continue
        has_any = True
        for digest, entry in zip(hashes, entries, strict=True):
            digest.update(len(entry).to_bytes(8) + entry)
    return [digest.digest() for digest in hashes] if has_any else None


def is_all_by_sample(inputs: Any, n_samples: int) -> bool:
    """False if samples may differ in what `fingerprints_of` leaves out, as in a packed batch."""

    def is_seen(leaf: Any) -> bool:
        if isinstance(leaf, Tensor) or columns.is_column(leaf):
            shape = leaf.shape if isinstance(leaf, Tensor) else columns.shape_of(leaf)
            return shape[:1] in ((), (n_samples,))
        return isinstance(leaf, (int, float, str, type(None)))

    return all(map(is_seen, streams.flatten(inputs)[0]))


def _bytes_of(x: Tensor) -> bytearray:
    """Without NumPy, which is not a required package."""
    data = bytearray(x.nbytes)
    if data:
        torch.frombuffer(data, dtype=x.dtype).copy_(x.flatten())
    return data


def _bytes_of_entry(entry: Any) -> bytearray:
    """The text of a tensor, an array or an image shows only a part of it."""
    data = bytearray()
    for leaf in streams.flatten(entry)[0]:
        if isinstance(leaf, Tensor):
            data += _bytes_of(leaf.detach().cpu())
        else:
            data += leaf.tobytes() if hasattr(leaf, "tobytes") else ascii(leaf).encode()
    return data


def same_class(out: Any, last: Any) -> Tensor:
    return _class_of(out, "the last head's") == last.argmax(1)  # type: ignore[no-any-return]


def has_label(out: Any, labels: Any) -> Tensor:
    classes = _class_of(out, "the labels")
    if not isinstance(labels, Tensor) or not has_one_per_row(labels, len(out)):
        raise FlowError(
            f"The labels are {shape_or_kind(labels)} for {count_of(len(out), 'row')}. Pass the "
            "number of each row's class, or say with agrees= which answers are right."
        )
    labels = labels.reshape(-1).to(out.device)
    if len(wrong := labels[(labels < 0) | (labels >= out.shape[1]) | (labels != labels.long())]):
        raise FlowError(
            f"A label is {wrong[0].item()}, and the heads have {out.shape[1]} classes. Number "
            "them from 0, as the logits are."
        )
    return classes.eq(labels)


def _class_of(out: Any, other: str) -> Tensor:
    if not isinstance(out, Tensor) or out.ndim != 2 or out.shape[1] < 2:
        raise FlowError(
            f"A head returned {shape_or_kind(out)}, and not logits [rows, classes]. Pass agrees=, "
            f"a function of a head's output and {other} that returns one bool per row."
        )
    return out.argmax(1)


def answers_of(
    outputs: list[Any],
    labels: Any = None,
    scorer: Callable[..., Tensor] | None = None,
    agrees: Agrees | None = None,
) -> Answers:
    """`outputs` has each exit's output for the same rows."""
    n_rows, scores, misses = streams.apparent_rows(outputs[-1])[0], [], []
    truth, usual = (outputs[-1], same_class) if labels is None else (labels, has_label)
    for out in outputs:  # the last one too, since `agrees` may compare with a label in it
        judged = (usual if agrees is None else agrees)(streams.cloned(out), streams.cloned(truth))
        misses.append(~_per_row(as_tensor(judged, None), n_rows, "`agrees`", "bool"))
    for out in outputs[:-1]:
        scores.append(_per_row(scores_of(out, scorer), n_rows, "The scorer", "score"))
    answers = Answers(torch.stack(scores, 1), torch.stack(misses, 1))
    is_nan = any(x.isnan().any() for x in streams.tensors_in(outputs[-1]))
    if is_nan or not answers.scores.isfinite().all():
        raise FlowError("A score or an output is NaN or infinite. Check the batch and the weights.")
    return answers


def _per_row(value: Any, n_rows: int, source: str, noun: str) -> Tensor:
    if not isinstance(value, Tensor) or not has_one_per_row(value, n_rows):
        found = f"{shape_or_kind(value)} for {count_of(n_rows, 'row')}"
    elif noun == "bool" and value.dtype != torch.bool:
        found = str(value.dtype)
    else:
        return value.reshape(n_rows).cpu()
    raise FlowError(f"{source} returned {found}. Return one {noun} per row.")
