"""The CPU path for a call so small that all its rows fit in the cache at once.

There, the number of operators decides the time, so each projection is one product for all experts:
torch's `grouped_mm`, or a `bmm` in which every expert is padded to the same number of rows. In the
shapes here:

    places  the slots sorted by expert, with that padding if there is any

An expert's padding repeats its own last row, with a weight of zero, and no output is read from
there. So nothing passes to another row or another expert, not even a NaN.
"""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...routing.choice import Counts
from ..activations import Activation
from ..weights import Weights
from .products import rows_of, zero_where_idle


class AtOnce:
    """A `cpu.Method`. With `padded`, it uses `bmm`."""

    def __init__(self, counts: Counts, order: Tensor, k: int, padded: bool) -> None:
        self._counts = counts.per_branch
        ends = list(itertools.accumulate(counts.per_branch))
        numbers = torch.arange(ends[-1], device="cpu")
        self._ends = self._sorted = self._positions = None
        if padded:
            most = max(counts.per_branch)
            starts, lasts = [0, *ends[:-1]], [end - 1 if end else 0 for end in ends]
            shifts = [e * most - start for e, start in enumerate(starts)]
            table = torch.frombuffer(array("q", starts + lasts + shifts), dtype=torch.int64)
            first, last, shift = table.view(3, -1, 1).unbind()
            # [places]: the sorted position of each, and [slots]: the place of each position
            self._positions = torch.minimum(first + numbers[:most], last).view(-1)
            self._sorted = shift.take(counts.bins.take(order)).add_(numbers)
            slots = order.index_select(0, self._positions)
            self._places = numbers.scatter_(0, order, self._sorted)
        else:
            self._ends = torch.frombuffer(array("i", ends), dtype=torch.int32)
            slots, self._places = order, numbers.scatter(0, order, numbers)
        self._rows = rows_of(slots, k)  # [places]
        self._starts = torch.arange(0, ends[-1], k, device="cpu")  # of each row's slots

    def forward(
        self, x: Tensor, weight: Tensor, weights: Weights, activation: Activation, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        pre, saved = x.contiguous().index_select(0, self._rows), None
        if weights.up is not None:
            pre = self._product(pre, weights.up.mT)
            if saves:
                saved = pre if self._sorted is None else pre.index_select(0, self._sorted)
        y = self._product(activation.function(pre), weights.down.mT)
        return self._sum_by_row(y, weight), saved

    def backward(
        self,
        grad: Tensor,
        saved: Tensor,
        x: Tensor,
        weight: Tensor,
        weights: Weights,
        activation: Activation,
        needs: Sequence[bool],
    ) -> list[Any]:
        up, down, _, _ = weights
        grad_x = grad_weight = grad_up = grad_down = None
        if up is None or needs[2]:
            x = x.contiguous().index_select(0, self._rows)
        if up is None:
            pre = x
        else:
            pre = saved if self._positions is None else saved.index_select(0, self._positions)
        hidden, through_activation = activation.recompute(pre)  # type: ignore[misc]
        grad_y = grad.contiguous().index_select(0, self._rows)
        scale = weight.new_zeros(pre.shape[0]).scatter_(0, self._places, weight).unsqueeze(1)
        if needs[0] or needs[1] or needs[2]:
            grad_hidden = self._product(grad_y, down)
        if needs[1]:  # grad_y . y, without y: see `blockwise.py`
            grad_weight = torch.linalg.vecdot(grad_hidden, hidden).index_select(0, self._places)
        if needs[3]:
            grad_down = self._outer(grad_y, hidden * scale)
        if needs[0] or needs[2]:
            grad_pre = through_activation(grad_hidden.mul_(scale))
        if needs[2]:
            grad_up = self._outer(grad_pre, x)
        if needs[0]:
            grad_x = self._sum_by_row(grad_pre if up is None else self._product(grad_pre, up), None)
        if self._ends is None and 0 in self._counts:  # an idle expert has another's row
            zero_where_idle([grad_up, grad_down], self._counts)
        return [grad_x, grad_weight, grad_up, grad_down, None, None]

    def _product(self, values: Tensor, stack: Tensor) -> Tensor:
        """Each expert's part of [places, a], times its [a, b] of the stack."""
        if self._ends is not None:
            return functional.grouped_mm(values.contiguous(), stack, offs=self._ends)
        n_experts, a, b = stack.shape
        return torch.bmm(values.view(n_experts, -1, a), stack).view(-1, b)

    def _outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[places, a], [places, b] -> [experts, a, b]: each expert's left.T @ right."""
        if self._ends is not None:
            return functional.grouped_mm(left.contiguous().mT, right.contiguous(), offs=self._ends)
        n_experts = len(self._counts)
        left = left.view(n_experts, -1, left.shape[1])
        return torch.bmm(left.mT, right.view(n_experts, -1, right.shape[1]))

    def _sum_by_row(self, values: Tensor, weight: Tensor | None) -> Tensor:
        """[places, width] -> [rows, width]"""
        return torch.embedding_bag(values, self._places, self._starts, False, 0, False, weight)[0]
