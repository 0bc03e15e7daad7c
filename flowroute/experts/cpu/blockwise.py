"""The CPU path for a call of any size and type, which works through a block of experts at a time.

A block's rows are gathered, multiplied, activated, multiplied and added to the output while they
are in cache, so no [kept, dim] tensor larger than a block ever exists.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...interop.processor import has_matmul_for
from ..activations import Activation
from ..quantized import kernels
from ..quantized.codes import Codes
from ..weights import LowRank, Weights, flattened
from . import products
from .products import Block, Layout

_ROWS_TO_WIDEN = 8  # from this many each, converting the experts beats emulating 16-bit products


class Blockwise(NamedTuple):
    """A `cpu.Method`."""

    layout: Layout

    def forward(
        self, x: Tensor, weight: Tensor, weights: Weights, activation: Activation, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        layout = self.layout
        if weights.up is None or not saves:
            return _forward(x, weight, weights, layout, activation), None
        # Nothing reads the rows of dropped slots, but an operator's result repeats.
        make = x.new_zeros if layout.places is None else x.new_empty
        saved = make((weight.shape[0] + 1, weights.up.shape[1]))
        positions = layout.sorted_positions()

        def save(block: Block, pre: Tensor) -> None:
            saved.index_copy_(0, block.of(positions), pre)

        return _forward(x, weight, weights, layout, activation, save), _without_spare_row(saved)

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
        return _backward(grad, saved, x, weight, weights, self.layout, activation, needs)


def _forward(
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    layout: Layout,
    activation: Activation,
    save: Callable[[Block, Tensor], None] | None = None,
) -> Tensor:
    source, down = _source(x, layout), weights.down.mT
    up: Any = None if weights.up is None else weights.up.mT
    rounded = None  # once for each row, and not for each of its slots
    if isinstance(up, Codes) and kernels.suit_integers(up, layout.rows_each()):
        rounded = kernels.rounded(source)
    out = _RowSums(layout, (x.shape[0], down.shape[2]), weight.dtype)
    # The weight may go into the sum, or on either side of the down projection: take the narrower.
    scales = None if out.is_at_once else _source(weight, layout).index_select(0, layout.slots)
    scale_hidden = weights.down_bias is None and x.dtype == weight.dtype
    scale_hidden = scale_hidden and down.shape[1] < down.shape[2]
    for block in layout.blocks:
        work = _working_type(x.dtype, sum(block.sizes) // block.n_experts)
        if rounded is not None:
            rows_of_block = rounded.at(block.of(layout.rows))
            pre = _to(kernels.in_integers(rows_of_block, up, block.experts(), block.sizes), work)
        else:
            rows = _to(source.index_select(0, block.of(layout.rows)), work)
            pre = rows if up is None else products.project(rows, up, block)
        if weights.up_bias is not None:
            products.add_bias(pre, weights.up_bias, block)
        if save is not None:
            save(block, _to(pre, x.dtype))
        hidden = activation.function(pre)
        if scales is not None and scale_hidden:
            hidden = hidden * scales[block.span, None]
        y = products.project(hidden, down, block)
        if weights.down_bias is not None:
            products.add_bias(y, weights.down_bias, block)
        y = _to(y.contiguous(), weight.dtype)
        if scales is not None and not scale_hidden:
            y.mul_(scales[block.span, None])
        out.add(block, y, weight if scales is None else None)
    return _to(out.result(), x.dtype)


class _RowSums:
    """Adds up the slots of each row, block by block."""

    def __init__(self, layout: Layout, shape: Sequence[int], dtype: torch.dtype) -> None:
        self._layout, self._n_rows = layout, shape[0]
        # If one block has every slot, each row can fetch its own, which is several times faster.
        self.is_at_once = len(layout.blocks) == 1 and layout.places is not None
        self.is_at_once &= dtype.is_floating_point
        if not self.is_at_once:
            self._sums = torch.zeros((shape[0] + 1, shape[1]), dtype=dtype, device="cpu")

    def add(self, block: Block, values: Tensor, weight: Tensor | None = None) -> None:
        """`weight` [slots] is only for a sum at once."""
        places = self._layout.places
        if self.is_at_once and places is not None:
            n_slots = places.shape[0]
            starts = torch.arange(0, n_slots, n_slots // self._n_rows, device="cpu")
            self._sums = torch.embedding_bag(values, places, starts, False, 0, False, weight)[0]
        else:
            self._sums.index_add_(0, block.of(self._layout.rows), values)

    def result(self) -> Tensor:
        return self._sums if self.is_at_once else _without_spare_row(self._sums)


def _backward(
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    layout: Layout,
    activation: Activation,
    needs: Sequence[bool],
) -> list[Any]:
    grad_x = _RowSums(layout, x.shape, weight.dtype) if needs[0] else None
    grad_weight = weight.new_zeros(weight.shape[0] + 1) if needs[1] else None
    grads = [
        torch.empty_like(w) if w is not None and need else None
        for w, need in zip(flattened(weights)[0], needs[2:], strict=True)
    ]
    grad_up_bias, grad_down_bias = grads[2:4]
    needs_up, needs_down = needs[2] or any(needs[6:8]), needs[3] or any(needs[8:])
    needs_pre = needs[0] or needs_up or needs[4]
    work = _working_type(x.dtype, _ROWS_TO_WIDEN)
    grad, up = _source(grad, layout), weights.up
    x = _source(x, layout) if needs_up or up is None else x
    scales = _to(_source(weight, layout).index_select(0, layout.slots), work)[:, None]
    positions = layout.sorted_positions()
    for block in layout.blocks:
        rows, scale = block.of(layout.rows), block.of(scales)
        if up is None:
            pre = x.index_select(0, rows)
        else:
            pre = _saved_at(block.of(positions), saved, layout)
        grad_y = _to(grad.index_select(0, rows), work)
        hidden, through_activation = activation.recompute(_to(pre, work))  # type: ignore[misc]
        low_down = low_up = None
        if needs_down:
            low_down = _outer(grad_y, hidden * scale, block, weights.down, grads[1], grads[6:])
        if grad_down_bias is not None:
            products.column_sums(grad_y * scale, block, grad_down_bias)
        if grad_weight is None and not needs_pre:
            continue
        by_row = block._replace(by_column=False)  # in this direction, slow for a handful of rows
        has_handful = rows.shape[0] < 12 * block.n_experts
        grad_hidden = products.project(
            grad_y, weights.down, by_row if has_handful else block, low_down
        )
        if grad_weight is not None:
            # grad_y . y, without y: it is hidden @ down.T, and grad_hidden is grad_y @ down.
            dots = (grad_hidden * hidden).sum(1, dtype=weight.dtype)
            if weights.down_bias is not None:
                dots += products.project(grad_y, weights.down_bias[..., None], by_row)[:, 0]
            grad_weight.scatter_(0, block.of(layout.slots), dots)
        if not needs_pre:
            continue
        grad_pre = through_activation(grad_hidden.mul_(scale))
        if needs_up:
            inputs = _to(x.index_select(0, rows), work)
            low_up = _outer(grad_pre, inputs, block, up, grads[0], grads[4:6])
        if grad_up_bias is not None:
            products.column_sums(grad_pre, block, grad_up_bias)
        if grad_x is not None:
            by_place = (
                grad_pre.contiguous()
                if up is None
                else products.project(grad_pre, up, by_row, low_up)
            )
            grad_x.add(block, _to(by_place, weight.dtype))
    products.zero_where_idle(grads, layout.counts.per_branch)
    return [
        None if grad_x is None else grad_x.result(),
        None if grad_weight is None else _without_spare_row(grad_weight),
        *grads,
    ]


def _outer(
    grad: Tensor, rows: Tensor, block: Block, stack: Any, into: Any, into_factors: list[Any]
) -> Tensor | None:
    """Write a projection's gradient `into` its place, or else those of its factors.

    It returns `grad` times the left factor, which the gradient of the rows needs too.
    """
    if not isinstance(stack, LowRank):
        products.outer(grad, rows, block, into)
        return None
    (into_left, into_right), low = into_factors, products.project(grad, stack.left, block)
    if into_left is not None:
        products.outer(grad, products.project(rows, stack.right.mT, block), block, into_left)
    if into_right is not None:
        products.outer(low, rows, block, into_right)
    return low


def _saved_at(positions: Tensor, saved: Tensor, layout: Layout) -> Tensor:
    """A block's pre-activations, with zeros for its padding."""
    last = saved.shape[0] - 1
    if not layout.has_padding:
        return saved.index_select(0, positions)
    pre = saved.index_select(0, positions.clamp_max(last))
    return pre.index_fill_(0, (positions > last).nonzero().view(-1), 0)


def _working_type(dtype: torch.dtype, rows: int) -> torch.dtype:
    return dtype if rows < _ROWS_TO_WIDEN or has_matmul_for(dtype) else torch.float32


def _to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `.to` that does nothing costs a small call several percent."""
    return values if values.dtype == dtype else values.to(dtype)


def _source(values: Tensor, layout: Layout) -> Tensor:
    """What to gather from: contiguous, and with the row of zeros that padding names."""
    if not layout.has_padding:
        return values.contiguous()
    return torch.cat([values, values.new_zeros((1, *values.shape[1:]))])


def _without_spare_row(values: Tensor) -> Tensor:
    """Not a view, which autograd would not let the caller change in place."""
    return values.resize_(values.shape[0] - 1, *values.shape[1:])
