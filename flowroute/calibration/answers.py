"""What each exit of a cascade makes of each row of some batches, and which rows are held out.

Repeats may be real traffic, in which a popular row counts as often as it comes. Or they may be
copies of a data set, which add nothing. The rows can't show which, so thresholds must pass the test
both ways: on all held-out rows, and on the different ones that nothing was fitted on.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._modules import evaluating
from ..errors import FlowError, count_of, kind_of, locate, shape_or_kind
from ..routers.halting import scores_of
from ..routing import columns, streams
from ..routing.cascade import Cascade, keeping_all_exits
from ..routing.choice import as_tensor
from ..routing.early_exit import has_one_per_row
from ..trials.comparing import as_example
from ..trials.interrupts import deferring_interrupts
from ..trials.running import OwnGenerator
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
            rows = list(leaf.detach().cpu().to_dense())
            if real is not None and real.ndim > 1 and leaf.shape[: real.ndim] == real.shape:
                rows = [row[own] for row, own in zip(rows, real, strict=True)]
            entries = map(_bytes_of, rows)
        elif columns.is_column(leaf) and columns.shape_of(leaf)[:1] == (n_samples,):
            texts = leaf.tolist() if columns.is_array(leaf) else leaf
            entries = map(bytearray, (ascii(x).encode() for x in texts))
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


def same_class(out: Any, last: Any) -> Tensor:
    if not isinstance(out, Tensor) or out.ndim != 2 or out.shape[1] < 2:
        raise FlowError(
            f"A head returned {shape_or_kind(out)}, and not logits [rows, classes]. Pass agrees=, "
            "a function of a head's output and the last head's that returns one bool per row."
        )
    return out.argmax(1) == last.argmax(1)  # type: ignore[no-any-return]


def answers_of(
    outputs: list[Any], scorer: Callable[..., Tensor] | None = None, agrees: Agrees = same_class
) -> Answers:
    """`outputs` has each exit's output for the same rows."""
    n_rows, scores, misses = streams.apparent_rows(outputs[-1])[0], [], []
    for out in outputs:  # the last one too, since `agrees` may compare with a label
        agreeing = as_tensor(agrees(streams.cloned(out), streams.cloned(outputs[-1])), None)
        misses.append(~_per_row(agreeing, n_rows, "`agrees`", "bool"))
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


def require_batches(batches: Any) -> None:
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise FlowError(f"`batches` is {kind_of(batches)}. Pass a list of batches: [batch].")


def collect(
    model: nn.Module,
    cascade: Cascade,
    batches: Iterable[Any],
    judge: Callable[[list[Any]], Answers],
    mask: Callable[[Any], Tensor] | None,
    seed: int,
) -> tuple[Answers, list[bytes]]:
    """Answers and fingerprints for one row of each sample, since its rows are not independent."""
    generator, found = torch.Generator().manual_seed(seed), []
    fingerprints: list[bytes] = []
    with evaluating(model), torch.no_grad(), keeping_all_exits(cascade) as calls:
        for number, batch in enumerate(batches):
            args, kwargs = as_example(batch)
            try:
                # The generator's mode also runs compiled modules eagerly, so that they are seen.
                with deferring_interrupts(), OwnGenerator():
                    model(*args, **kwargs)
                if len(calls) != 1:
                    raise FlowError(
                        f"The model called its cascade {count_of(len(calls), 'time')}. Pass the "
                        "cascade itself, and batches of its own inputs."
                    )
                stream, outputs = calls.pop()
                shape = streams.rows_of_batch(stream, cascade.row_dims, {})
                real = None if mask is None else mask(batch)
                rows = _one_row_each(shape, real, generator)
                # The model's own inputs are exact, where the stream has been through its rounding.
                padding = kwargs.get("attention_mask") if real is None else real
                own = None
                if is_all_by_sample((args, kwargs), shape[0]):
                    own = fingerprints_of((args, kwargs), shape[0], padding)
                own = own or fingerprints_of(stream, shape[0], real) or []
                fingerprints += [own[row // math.prod(shape[1:])] for row in rows.tolist()]
                found.append(judge(_select(streams.merge_row_dims(outputs, shape), rows)))
            except Exception as error:
                detail = ". A batch is one input, a tuple of inputs or a dict of keywords"
                locate(error, f"batch {number}", f", which is {kind_of(batch)}{detail}")
                raise
    if not found:
        raise FlowError("`batches` is empty, or a generator that is used up. Pass some batches.")
    return Answers(*map(torch.cat, zip(*found, strict=True))), fingerprints


def _one_row_each(shape: streams.Shape, mask: Any, generator: torch.Generator) -> Tensor:
    """The number of a random real row, for each sample that has one."""
    if mask is None:
        mask = torch.ones(shape, device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise FlowError(
            f"`mask` returned {shape_or_kind(mask)}, and the cascade got rows of shape {shape}. "
            "Return a tensor of that shape, which is zero for padding."
        )
    real = mask.cpu().bool()[..., None].flatten(1)  # [samples, rows of a sample]
    samples = real.any(1).nonzero()[:, 0]
    if not len(samples):
        return samples
    drawn = torch.multinomial(real[samples].float(), 1, generator=generator)[:, 0]
    return samples * real.shape[1] + drawn


def _select(outputs: list[Any], rows: Tensor) -> Any:
    return streams.map_tensors(
        lambda x: x[rows.to(x.device)], outputs, lambda x: columns.taken(x, rows.tolist())
    )
