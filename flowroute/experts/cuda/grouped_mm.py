"""Stacked experts on torch's grouped matrix product, which takes its offsets on the device.

That operator has rules, which this file keeps:

- It ignores autocast, takes int32 ends, and wants every row to start on a multiple of 16 bytes.
- On CUDA, a group may have any number of rows only if the operand is stored row by row. So
  gradients are made contiguous, which an expanded one needs too.
- It neither reads nor writes the rows past the last end. If there may be such `spare` rows, each
  product zeroes them, so that no value or gradient holds garbage for `detect_anomaly` to find.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...interop.pytorch import (
    define_operator,
)
from ...routing import dispatch
from ...routing.choice import Slots
from .. import sorting
from ..activations import Activation
from ..sorting import checked_in_backward, sort_slots
from ..weights import LowRank, Weights

ALIGN = 8  # elements of bfloat16 in 16 bytes


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    weight, k, spare = slots.weight, slots.k, slots.counts is None and slots.keep is not None
    if sorting.spares_dropped_slots(x, slots, weights):
        plan, ends = sorting.plan_kept(x, slots, weights)
    elif slots.counts is None:
        order, positions, ends = sort_slots(slots, weights.down.shape[0], x.device)
        plan = dispatch.Plan([], order, order // k, positions, k, may_drop=False)
    else:  # the host has the counts already, so dropped slots need take no room
        plan = dispatch.plan(slots.counts, k)
        ends = torch.tensor(plan.counts, device="cpu").cumsum(0, dtype=torch.int32)
        ends = ends.to(x.device, non_blocking=True)

    rows = dispatch.gather(x, plan)
    if weights.up is not None:
        pre = _product(rows, weights.up.mT, ends, spare)
    else:  # a dropped slot's row may be NaN
        pre = rows.masked_fill(_is_spare(rows, ends), 0) if spare else rows
    if weights.up_bias is not None:
        pre = pre + _bias(None, weights.up_bias, rows, ends, spare)
    hidden, scale = activation.function(pre), None
    if weight is not None:
        scale = dispatch.kept_weights(weight, plan).to(x.device, x.dtype)[:, None]
        if spare:  # a dropped slot's weight may be NaN
            scale = scale.masked_fill(_is_spare(rows, ends), 0)
        hidden = hidden * scale  # here, so that the backward pass needs no output of an expert
    y = _product(hidden, weights.down.mT, ends, spare)
    if weights.down_bias is not None:
        y = y + _bias(scale, weights.down_bias, rows, ends, spare)
    return dispatch.combine([checked_in_backward(y, plan.slots, ends)], plan, None)


def _bias(scale: Tensor | None, stack: Tensor, rows: Tensor, ends: Tensor, spare: bool) -> Tensor:
    """Each row's bias, times `scale`. A gather's gradient would be summed by atomics in 16 bits."""
    column = rows.new_ones((rows.shape[0], 1)) if scale is None else scale
    first = torch.arange(ALIGN, device=rows.device) == 0  # the other columns only fill 16 bytes
    padded = torch.where(first[:, None], stack[:, None], 0).contiguous()
    return _product(torch.where(first, column, 0), padded, ends, spare)


def _is_spare(rows: Tensor, ends: Tensor) -> Tensor:
    """[slots, 1]: which rows are past the last end."""
    return (torch.arange(rows.shape[0], device=rows.device) >= ends[-1])[:, None]


def _product(rows: Tensor, stack: Any, ends: Tensor, spare: bool) -> Tensor:
    """Each expert's part of [slots, a], times its [a, b] of the stack."""
    if isinstance(stack, LowRank):
        extra = -stack.left.shape[2] % ALIGN
        left = functional.pad(stack.left, (0, extra)).contiguous()
        right = functional.pad(stack.right, (0, 0, 0, extra)).contiguous()
        low = _product(_product(rows, left, ends, spare), right, ends, spare)
        return _product(rows, stack.base, ends, spare) + low
    return torch.ops.flowroute.grouped_product.default(rows, stack, ends, spare)  # type: ignore[no-any-return]


def _outer(left: Tensor, right: Tensor, ends: Tensor, spare: bool) -> Tensor:
    """[slots, a], [slots, b] -> [experts, a, b]: each expert's left.T @ right."""
    return torch.ops.flowroute.grouped_outer.default(left, right, ends, spare)  # type: ignore[no-any-return]


# Those two are operators of ours, so that neither autograd nor a compiler picks the layouts. Each
# one's gradients are made of the two again.


def _real_product(rows: Tensor, stack: Tensor, ends: Tensor, spare: bool) -> Tensor:
    out = functional.grouped_mm(_by_row(rows), stack, offs=ends)
    return out.masked_fill_(_is_spare(rows, ends), 0) if spare else out


def _real_outer(left: Tensor, right: Tensor, ends: Tensor, spare: bool) -> Tensor:
    """Only the gradients, which have rows again, depend on `spare`."""
    stack = functional.grouped_mm(_by_row(left).mT, _by_row(right), offs=ends)
    # Torch does not promise to write the result of a group with no rows.
    idle = ends == functional.pad(ends[:-1], (1, 0))
    return stack.masked_fill_(idle[:, None, None], 0)


def _by_row(rows: Tensor) -> Tensor:
    """`contiguous` lets one row have any stride, and the operator does not."""
    return rows.contiguous().view(-1).view(rows.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, bool], output: Tensor) -> None:
    (left, right, ends, ctx.spare), needs = inputs, ctx.needs_input_grad
    ctx.save_for_backward(left if needs[1] else None, right if needs[0] else None, ends)
    ctx.transposed = right.ndim == 3 and not right.is_contiguous()


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    rows, stack, ends = ctx.saved_tensors
    groups = (ends, ctx.spare)
    grad_rows = None if stack is None else _product(grad, stack.mT, *groups)
    if rows is None:
        return grad_rows, None, None, None
    # In the layout of the stack, or autograd would copy it into that.
    grad_stack = _outer(grad, rows, *groups).mT if ctx.transposed else _outer(rows, grad, *groups)
    return grad_rows, grad_stack, None, None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (left, right, ends), grad = ctx.saved_tensors, grad.contiguous()
    grad_left = None if right is None else _product(right, grad.mT, ends, ctx.spare)
    return grad_left, None if left is None else _product(left, grad, ends, ctx.spare), None, None


define_operator(
    "grouped_product",
    "(Tensor rows, Tensor stack, Tensor ends, bool spare) -> Tensor",
    _real_product,
    lambda rows, stack, *_: rows.new_empty((rows.shape[0], stack.shape[2])),
)
define_operator(
    "grouped_outer",
    "(Tensor left, Tensor right, Tensor ends, bool spare) -> Tensor",
    _real_outer,
    lambda left, right, ends, _: left.new_empty((ends.shape[0], left.shape[1], right.shape[1])),
)
torch.library.register_autograd(
    "flowroute::grouped_product", _product_backward, setup_context=_save
)
torch.library.register_autograd("flowroute::grouped_outer", _outer_backward, setup_context=_save)
