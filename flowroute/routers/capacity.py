"""Limits on how many slots a branch takes."""

import math
from fractions import Fraction
from typing import Any

from torch import Tensor

from ..errors import require_number
from ..routing.dispatch import count_slots, inverse_permutation, stable_order

Ratio = tuple[int, int]


def require_ratio(value: Any, name: str, *, at_most: float = math.inf) -> Ratio:
    """A positive factor in integers, since in floats 1.1 * 10 would round up to 12."""
    factor = require_number(value, name, above=0, at_most=at_most)
    numerator, denominator = Fraction(factor).limit_denominator(10**6).as_integer_ratio()
    return (numerator, denominator) if numerator else (1, 10**6)


def capacity(total: int | Tensor, factor: Ratio, n_branches: int = 1) -> Any:
    """`factor * total / n_branches`, rounded up. It is at most `total`, and 0 only if that is."""
    numerator, denominator = factor
    numerator = min(numerator, denominator * n_branches)  # a larger one could overflow an int64
    return (numerator * total + denominator * n_branches - 1) // (denominator * n_branches)


def within_capacity(
    index: Tensor, valid: Tensor | None, n_branches: int, limit: int | Tensor, score: Tensor | None
) -> Tensor:
    """Which slots are among their branch's first `limit`: by `score`, or else by position."""
    bins = (index if valid is None else index.masked_fill(~valid, n_branches)).reshape(-1)
    if score is None:
        order = stable_order(bins)
    else:
        best_first = stable_order(score.detach().reshape(-1), descending=True)
        order = best_first[stable_order(bins[best_first])]
    counts = count_slots(bins, n_branches + 1)
    starts = counts.cumsum(0) - counts
    keep = (inverse_permutation(order) - starts[bins] < limit).reshape(index.shape)
    return keep if valid is None else keep & valid
