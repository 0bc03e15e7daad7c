"""Rows that come several times, and which rows are held out.

Repeats may be real traffic, in which a popular row counts as often as it comes. Or they may be
copies of a data set, which add nothing. The rows can't show which, so thresholds must pass the test
both ways: on all held-out rows, and on the different ones that nothing was fitted on.
"""

import hashlib
import math
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..routing import columns, streams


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
