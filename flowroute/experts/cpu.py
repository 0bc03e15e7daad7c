"""Stacked experts on the CPU: one autograd function that works through a block at a time.

A block's rows are gathered, multiplied, activated, multiplied and added to the output while they
are in cache, so no [kept, dim] tensor larger than a block ever exists. The backward pass needs only
the input and the pre-activations. Every sum has a fixed order, so results repeat bit for bit.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import counts_flops, cpu_has_matmul_for, is_batched, is_transformed, without_autocast
from ..routing import dispatch
from ..routing.choice import Slots
from . import blocks, few_slots, narrow
from .activations import Activation
from .blocks import Block, Layout, lay_out
from .plain import Weights, plain_gradients
from .sorting import require_same_choice

_ROWS_TO_WIDEN = 8  # from this many each, converting the experts beats emulating 16-bit products


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    if few_slots.applies(x, slots, weights):
        return few_slots.run(x, slots, weights, activation)
    counts = dispatch.count(slots, weights.down.shape[0])
    layout = lay_out(counts, slots.k, weights)
    weight, wide = slots.weight, torch.promote_types(x.dtype, torch.float32)
    if weight is None:
        weight = torch.ones(slots.index.shape, dtype=wide, device=x.device)
    elif weight.dtype != wide or not weight.is_cpu:
        weight = weight.to(x.device, wide)
    tensors = (x, weight, *weights)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return _Experts.apply(layout, activation, *tensors)  # type: ignore[no-any-return]
    if narrow.applies(weights, layout):
        return narrow.forward(x, weight, weights, layout, activation)[0]
    return _forward(x, weight, weights, layout, activation)


def forward_saving(
    x: Tensor, weight: Tensor, weights: Weights, layout: Layout, activation: Activation
) -> tuple[Tensor, Tensor]:
    """The output for `weight` [slots], and the pre-activations [slots, width].

    Those are sorted by expert and have no padding, so any layout can read them, and their shape is
    the same for any routing.
    """
    if narrow.applies(weights, layout):
        return narrow.forward(x, weight, weights, layout, activation)
    if weights.up is None:
        return _forward(x, weight, weights, layout, activation), x.new_empty((weight.shape[0], 0))
    if layout.is_grouped_mm:
        found: list[Tensor] = []
        return _forward(
            x, weight, weights, layout, activation, lambda _, pre: found.append(pre)
        ), found[0]
    # Nothing reads the rows of dropped slots, but an operator's result repeats.
    make = x.new_zeros if layout.places is None else x.new_empty
    saved = make((weight.shape[0] + 1, weights.up.shape[1]))
    positions = layout.sorted_positions()

    def save(block: Block, pre: Tensor) -> None:
        saved.index_copy_(0, block.of(positions), pre)

    return _forward(x, weight, weights, layout, activation, save), _without_spare_row(saved)


def _forward(
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    layout: Layout,
    activation: Activation,
    save: Callable[[Block, Tensor], None] | None = None,
) -> Tensor:
    source, down = _source(x, layout), weights.down.mT
    up = None if weights.up is None else weights.up.mT
    out = _RowSums(layout, (x.shape[0], down.shape[2]), weight.dtype)
    # The weight may go into the sum, or on either side of the down projection: take the narrower.
    scales = None if out.is_at_once else _source(weight, layout).index_select(0, layout.slots)
    scale_hidden = weights.down_bias is None and x.dtype == weight.dtype
    scale_hidden = scale_hidden and down.shape[1] < down.shape[2]
    for block in layout.blocks:
        work = _working_type(x.dtype, sum(block.sizes) // block.n_experts)
        rows = _to(source.index_select(0, block.of(layout.rows)), work)
        pre = rows if up is None else blocks.project(rows, up, block)
        if weights.up_bias is not None:
            blocks.add_bias(pre, weights.up_bias, block)
        if save is not None:
            save(block, _to(pre, x.dtype))
        hidden = activation.function(pre)
        if scales is not None and scale_hidden:
            hidden = hidden * scales[block.span, None]
        y = blocks.project(hidden, down, block)
        if weights.down_bias is not None:
            blocks.add_bias(y, weights.down_bias, block)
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


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: Layout, activation: Activation, x: Tensor, weight: Tensor, *stacks: Any
    ) -> Tensor:
        out, saved = forward_saving(x, weight, Weights(*stacks), layout, activation)
        ctx.layout, ctx.activation = layout, activation
        ctx.save_for_backward(layout.counts.bins, saved, x, weight, *stacks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bins, saved, x, weight, *stacks = ctx.saved_tensors
        layout, weights, needs = ctx.layout, Weights(*stacks), ctx.needs_input_grad[2:]
        require_same_choice(layout.counts.bins, bins)
        if counts_flops():  # it may have been opened after the forward pass
            layout = lay_out(layout.counts, layout.k, weights)
        with without_autocast("cpu"):
            if torch.is_grad_enabled() or is_transformed() or is_batched(grad):
                plan = dispatch.plan(layout.counts, layout.k)
                grads = plain_gradients(grad, x, weight, weights, plan, ctx.activation, needs)
            else:
                grads = backward(grad, saved, x, weight, weights, layout, ctx.activation, needs)
        return None, None, *grads


def backward(
    grad: Tensor,
    saved: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    layout: Layout,
    activation: Activation,
    needs: Sequence[bool],
) -> list[Any]:
    """The gradients of `forward_saving`. That of `x` is in the type of `weight`."""
    if narrow.applies(weights, layout):
        return narrow.backward(grad, saved, x, weight, weights, layout, activation, needs)
    grad_x = _RowSums(layout, x.shape, weight.dtype) if needs[0] else None
    grad_weight = weight.new_zeros(weight.shape[0] + 1) if needs[1] else None
    grad_up, grad_down, grad_up_bias, grad_down_bias = [
        torch.empty_like(w) if w is not None and need and not layout.is_grouped_mm else None
        for w, need in zip(weights, needs[2:], strict=True)
    ]
    needs_pre = needs[0] or needs[2] or needs[4]
    work = _working_type(x.dtype, _ROWS_TO_WIDEN)
    grad, up = _source(grad, layout), weights.up
    x = _source(x, layout) if needs[2] or up is None else x
    scales = _to(_source(weight, layout).index_select(0, layout.slots), work)[:, None]
    positions = None if layout.is_grouped_mm else layout.sorted_positions()
    for block in layout.blocks:
        rows, scale = block.of(layout.rows), block.of(scales)
        if up is None:
            pre = x.index_select(0, rows)
        else:
            pre = saved if positions is None else _saved_at(block.of(positions), saved, layout)
        grad_y = _to(grad.index_select(0, rows), work)
        hidden, through_activation = activation.recompute(_to(pre, work))  # type: ignore[misc]
        if needs[3]:
            grad_down = blocks.outer(grad_y, hidden * scale, block, grad_down)
        if grad_down_bias is not None:
            blocks.column_sums(grad_y * scale, block, grad_down_bias)
        if grad_weight is None and not needs_pre:
            continue
        by_row = block._replace(by_column=False)  # in this direction, slow for a handful of rows
        has_handful = rows.shape[0] < 12 * block.n_experts
        grad_hidden = blocks.project(grad_y, weights.down, by_row if has_handful else block)
        if grad_weight is not None:
            # grad_y . y, without y: it is hidden @ down.T, and grad_hidden is grad_y @ down.
            dots = (grad_hidden * hidden).sum(1, dtype=weight.dtype)
            if weights.down_bias is not None:
                dots += blocks.project(grad_y, weights.down_bias[..., None], by_row)[:, 0]
            grad_weight.scatter_(0, block.of(layout.slots), dots)
        if not needs_pre:
            continue
        grad_pre = through_activation(grad_hidden.mul_(scale))
        if needs[2]:
            grad_up = blocks.outer(grad_pre, _to(x.index_select(0, rows), work), block, grad_up)
        if grad_up_bias is not None:
            blocks.column_sums(grad_pre, block, grad_up_bias)
        if grad_x is not None:
            by_place = grad_pre.contiguous() if up is None else blocks.project(grad_pre, up, by_row)
            grad_x.add(block, _to(by_place, weight.dtype))
    grad_stacks = [grad_up, grad_down, grad_up_bias, grad_down_bias]
    if not layout.is_grouped_mm:
        _zero_where_idle(grad_stacks, layout.counts.per_branch)
    return [
        None if grad_x is None else grad_x.result(),
        None if grad_weight is None else _without_spare_row(grad_weight),
        *grad_stacks,
    ]


def _saved_at(positions: Tensor, saved: Tensor, layout: Layout) -> Tensor:
    """A block's pre-activations, with zeros for its padding."""
    last = saved.shape[0] - 1
    if not layout.has_padding:
        return saved.index_select(0, positions)
    pre = saved.index_select(0, positions.clamp_max(last))
    return pre.index_fill_(0, (positions > last).nonzero().view(-1), 0)


def _working_type(dtype: torch.dtype, rows: int) -> torch.dtype:
    return dtype if rows < _ROWS_TO_WIDEN or _is_native(dtype) else torch.float32


_is_native = functools.cache(cpu_has_matmul_for)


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


def _zero_where_idle(stacks: list[Tensor | None], counts: list[int]) -> None:
    """An idle expert's gradient is unwritten, or in a run is zero times what may be NaN."""
    start = 0
    for is_busy, neighbours in itertools.groupby(counts, bool):
        stop = start + len(list(neighbours))
        for stack in () if is_busy else stacks:
            if stack is not None:
                stack[start:stop].zero_()
        start = stop
