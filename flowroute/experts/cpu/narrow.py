"""The CPU path for experts with very few hidden units, such as LoRA adapters.

For those, a copy of each slot's row costs more than its products do. So here no row is moved. Each
stack is a table with a line for each unit of each expert, and every product is a set of dot
products with lines, or a weighted sum of lines or of rows. In the shapes here:

    kept    the slots that are not dropped, row by row
    units   those of one expert, in one projection
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...interop.processor import bag_dots
from ...routing import dispatch
from ...routing.choice import Counts
from ..activations import Activation
from ..weights import Weights


class Narrow:
    """A `cpu.Method`: three products over the kept slots. A stack is [experts, units, width]."""

    def __init__(self, counts: Counts, order: Tensor, k: int) -> None:
        self._counts = torch.tensor(counts.per_branch, device="cpu")
        positions = dispatch.inverse_permutation(order)
        self._slots = (positions < sum(counts.per_branch)).nonzero().view(-1)
        self._positions = positions.index_select(0, self._slots)  # in the sort by expert
        self._experts = counts.bins.index_select(0, self._slots)
        self._rows = self._slots // k
        rows = torch.arange(positions.shape[0] // k, device="cpu")
        self._starts = torch.searchsorted(self._rows, rows)

    def forward(
        self, x: Tensor, weight: Tensor, weights: Weights, activation: Activation, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        up, down, _, _ = weights.map(Tensor.detach)
        assert up is not None
        pre = self._dots(x.detach(), up)
        hidden = activation.function(pre) * weight.detach()[self._slots, None]
        saved = None
        if saves:
            saved = pre.new_zeros((weight.shape[0], pre.shape[1]))
            saved.index_copy_(0, self._positions, pre)
        return self._sum_by_row(hidden, down.mT), saved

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
        up, down, _, _ = weights.map(Tensor.detach)
        assert up is not None
        assert activation.recompute is not None
        grad, scale = grad.contiguous(), weight[self._slots, None]
        hidden, through_activation = activation.recompute(saved.index_select(0, self._positions))
        grad_x = grad_weight = grad_up = grad_down = None
        if needs[3]:
            grad_down = torch.empty_like(down).copy_(self._sum_by_unit(hidden * scale, grad).mT)
        if any(needs[:3]):
            grad_hidden = self._dots(grad, down.mT)
            if needs[1]:
                dots = (grad_hidden * hidden).sum(1)
                grad_weight = weight.new_zeros(weight.shape).index_copy_(0, self._slots, dots)
            grad_pre = through_activation(grad_hidden.mul_(scale))
            if needs[0]:
                grad_x = self._sum_by_row(grad_pre, up)
            if needs[2]:
                grad_up = torch.empty_like(up).copy_(self._sum_by_unit(grad_pre, x.detach()))
        return [grad_x, grad_weight, grad_up, grad_down, None, None]

    def _dots(self, values: Tensor, stack: Tensor) -> Tensor:
        """[rows, width] -> [kept, units]: each slot's row, times each line of its expert."""
        units = stack.shape[1]
        rows = self._rows[:, None].expand(-1, units).reshape(-1)
        return bag_dots(values.contiguous(), *self._lines(stack), rows).view(-1, units)

    def _sum_by_row(self, factors: Tensor, stack: Tensor) -> Tensor:
        """[kept, units] -> [rows, width]: the weighted sum of the lines of each row's experts."""
        return _weighted_sums(*self._lines(stack), factors.reshape(-1))

    def _sum_by_unit(self, factors: Tensor, values: Tensor) -> Tensor:
        """[kept, units] and [rows, width] -> a stack: the weighted sum of each expert's rows."""
        counts, units = self._counts, factors.shape[1]
        # Expert by expert, so that an expert's rows are still in the cache for its next unit.
        firsts = counts.cumsum(0) - counts
        starts = firsts[:, None] * units + counts[:, None] * torch.arange(units, device="cpu")
        within = self._positions - firsts.index_select(0, self._experts)
        places = (starts.index_select(0, self._experts) + within[:, None]).view(-1)
        rows = self._rows[:, None].expand(-1, units).reshape(-1)
        rows, factors = (t.scatter(0, places, t) for t in (rows, factors.reshape(-1)))
        sums = _weighted_sums(values.contiguous(), rows, starts.view(-1), factors)
        return sums.view(counts.shape[0], units, -1)

    def _lines(self, stack: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The table, the lines of each slot in it, and where each row's lines begin."""
        _, units, width = stack.shape
        lines = self._experts[:, None] * units + torch.arange(units, device="cpu")
        return stack.contiguous().view(-1, width), lines.view(-1), self._starts * units


def _weighted_sums(table: Tensor, index: Tensor, starts: Tensor, factors: Tensor) -> Tensor:
    return torch.embedding_bag(table, index, starts, False, 0, False, factors)[0]
