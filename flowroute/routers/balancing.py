"""Keeping a router's load even: its losses, and limits on how many slots a branch takes.

Each loss leaves padding out, and is computed from a `Routing` alone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from ..errors import require_number
from ..routing.choice import Routing, real_rows
from ..routing.dispatch import count_slots, inverse_permutation, stable_order

Ratio = tuple[int, int]
_NEAR = 0.1  # of the range of the costs. A miss of the budget counts by its square within this.


def balance_loss(routing: Routing, shares: Tensor, *, per_sequence: bool = False) -> Tensor:
    """n times the sum over branches of (share of the slots) * (mean share of the score).

    `shares` [*rows, n] are the scores, rescaled to sum to 1. Taking the share of all slots makes a
    uniform load give 1 whatever k is. Dropped slots count.
    With `per_sequence`, it is the mean of that over the runs of the last row dimension. Else
    the shares of the slots are those of `routing.load`, if there is one.
    """
    *rows, n = shares.shape
    length = rows[-1] if per_sequence and rows else math.prod(rows)
    groups = math.prod(rows[:-1]) if per_sequence else 1
    if groups * length == 0:
        return shares.sum()
    real = real_rows(routing, tuple(rows)).reshape(groups, length, 1)
    scores = shares.reshape(groups, length, n).masked_fill(~real, 0)
    mean_score = scores.sum(1) / real.sum(1).clamp(min=1)  # [groups, n]

    if routing.load is None or per_sequence:
        counts = _slots_by_group(routing, groups, n)
    else:
        counts = routing.load[None]
    share = counts.to(scores.dtype) / counts.sum(1, keepdim=True).clamp(min=1)
    return n * (share * mean_score).sum() / real.any(1).sum().clamp(min=1)


def _slots_by_group(routing: Routing, groups: int, n: int) -> Tensor:
    index = routing.index.reshape(groups, -1).long()
    counted = (index >= 0) & (index < n)  # a dropped slot may have any index
    if routing.valid is not None:
        counted = counted & routing.valid.reshape(groups, -1)
    bins = index + n * torch.arange(groups, device=index.device)[:, None]
    return count_slots(bins.reshape(-1), groups * n, counted.reshape(-1)).reshape(groups, n)


def budget_loss(routing: Routing, shares: Tensor, costs: Sequence[float], budget: float) -> Tensor:
    """How far the mean cost of a slot is from `budget`, as a share of the range of the costs.

    The value is that of the slots, or of `routing.load` if there is one. The gradient is that of
    the cost under `shares` [*rows, n].
    """
    misses = shares.new_tensor([(x - budget) / (max(costs) - min(costs)) for x in costs])
    counts = _slots_by_group(routing, 1, len(costs))[0] if routing.load is None else routing.load
    miss = (counts * misses).sum() / counts.sum().clamp(min=1)
    expected = _mean_over_real_rows((shares * misses).sum(-1), routing)
    miss = miss + (expected - expected.detach())
    return torch.nn.functional.smooth_l1_loss(miss, torch.zeros_like(miss), beta=_NEAR)


def cost_variance(routing: Routing, shares: Tensor, costs: Sequence[float]) -> Tensor:
    """The mean variance of a slot's cost under `shares`, with the range of the costs as 1."""
    scaled = shares.new_tensor([(x - min(costs)) / (max(costs) - min(costs)) for x in costs])
    variance = (shares * scaled.square()).sum(-1) - (shares * scaled).sum(-1).square()
    return _mean_over_real_rows(variance, routing)


def z_loss(routing: Routing) -> Tensor:
    """The mean squared logsumexp of the logits, which keeps them small."""
    assert routing.logits is not None
    return _mean_over_real_rows(routing.logits.logsumexp(-1).square(), routing)


def entropy_loss(routing: Routing) -> Tensor:
    """The mean entropy of a softmax of the logits, which makes a router decisive."""
    assert routing.logits is not None
    log_scores = routing.logits.log_softmax(-1)
    return _mean_over_real_rows(-(log_scores.exp() * log_scores).sum(-1), routing)


def _mean_over_real_rows(values: Tensor, routing: Routing) -> Tensor:
    real = real_rows(routing, tuple(values.shape))
    return values.masked_fill(~real, 0).sum() / real.sum().clamp(min=1)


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
