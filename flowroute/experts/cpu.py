"""Stacked experts on the CPU: one autograd function that works through a block at a time.

A block is one expert, or as many small ones as fit. Its rows are gathered, multiplied, activated,
multiplied and added to the output while they are in cache, so no [kept, dim] tensor ever exists.
The backward pass needs only the input and the pre-activations. On the CPU `index_add_` adds in a
fixed order, so results repeat bit for bit.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import cpu_has_matmul_for, is_batched, is_transformed, without_autocast
from ..routing import dispatch
from ..routing.choice import Slots
from .activations import Activation
from .plain import Weights, plain_gradients
from .sorting import require_same_choice, signature_of

_BLOCK_ELEMENTS = 1 << 21  # of activations: about the last cache. Smaller blocks cost more calls.
_ROWS_TO_WIDEN = 8  # from this many each, converting the experts beats emulating 16-bit products


class _Block(NamedTuple):
    experts: list[int]
    counts: list[int]
    span: slice  # of the kept slots
    # With few rows for an expert's size, packing its weights is much of a product's cost. BLAS
    # does that faster when the result is stored by column, which makes them the left operand.
    by_column: bool


def _blocks(counts: list[int], weights: Weights) -> Iterator[_Block]:
    _, dim, hidden = weights.down.shape
    most_rows = _BLOCK_ELEMENTS // (weights.up.shape[1] + dim)
    experts: list[int] = []
    start = stop = 0

    def block() -> _Block:
        sizes = [counts[e] for e in experts]
        few_rows = len(sizes) < stop - start <= len(sizes) * hidden // 3
        return _Block(experts, sizes, slice(start, stop), few_rows)

    for expert, count in enumerate(counts):
        if count and experts and stop + count - start > most_rows:
            yield block()
            experts, start = [], stop
        if count:
            experts.append(expert)
            stop += count
    if experts:
        yield block()


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    plan = dispatch.plan(dispatch.count(slots, weights.up.shape[0]), slots.k)
    weight, wide = slots.weight, torch.promote_types(x.dtype, torch.float32)
    if weight is None:
        kept_weight = torch.ones(plan.rows.shape, dtype=wide, device=x.device)
    else:
        kept_weight = dispatch.kept_weights(weight, plan).to(x.device, wide)
    tensors = (x, kept_weight, *weights)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return _Experts.apply(plan, activation, *tensors)  # type: ignore[no-any-return]
    return _forward(x, kept_weight, weights, plan, activation)


def forward_into(
    pre: Tensor | None,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
) -> Tensor:
    """The output for `weight` [kept], with all blocks' pre-activations in `pre` [slots, width]."""
    if pre is not None and plan.may_drop:
        pre[plan.rows.shape[0] :].zero_()  # nothing reads these, but an operator's result repeats
    return _forward(x, weight, weights, plan, activation, flat=pre)


def backward_from(
    pre: Tensor,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    needs: Sequence[bool],
) -> list[Any]:
    """The gradients of `forward_into`. That of `x` is in the type of `weight`."""
    parts = [_part_of(pre, block) for block in _blocks(plan.counts, weights)]
    return _backward(grad, x, weight, weights, plan, activation, needs, parts)


def _part_of(flat: Tensor, block: _Block) -> Tensor:
    """A block's [rows, width], stored as `_project` stores it, but for the padding."""
    part = flat[block.span]
    return part.view(part.shape[::-1]).t() if block.by_column and flat.itemsize > 2 else part


def _forward(
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    saved: list[Tensor] | None = None,
    flat: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    up, down = weights.up.mT, weights.down.mT
    out = torch.zeros(x.shape, dtype=weight.dtype, device=x.device)
    # The weight may go on either side of the down projection, so take the narrower.
    scale_hidden = weights.down_bias is None and x.dtype == out.dtype and down.shape[1] < x.shape[1]
    for block in _blocks(plan.counts, weights):
        work = _working_type(x.dtype, sum(block.counts) // len(block.counts))
        rows, scale = plan.rows[block.span], weight[block.span, None]
        place = None if flat is None else _part_of(flat, block)
        direct = place if work == x.dtype and not block.by_column else None
        pre = _project(x.index_select(0, rows).to(work), up, block, block.by_column, direct)
        _add_bias(pre, weights.up_bias, block)
        if saved is not None:
            saved.append(pre.to(x.dtype))
        elif place is not None and direct is None:
            place.copy_(pre)
        hidden = activation.function(pre)
        if scale_hidden:
            hidden = hidden * scale
        y = _project(hidden, down, block, block.by_column)
        _add_bias(y, weights.down_bias, block)
        y = y.contiguous().to(out.dtype)
        out.index_add_(0, rows, y if scale_hidden else y.mul_(scale))
    return out.to(x.dtype)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: dispatch.Plan, activation: Activation, x: Tensor, weight: Tensor, *ws: Any
    ) -> Tensor:
        pre_activations: list[Tensor] = []
        out = _forward(x, weight, Weights(*ws), plan, activation, pre_activations)
        ctx.plan, ctx.activation = plan, activation
        ctx.signature = signature_of(plan.slots, plan.slots.new_tensor(plan.counts))
        ctx.save_for_backward(ctx.signature, x, weight, *ws, *pre_activations)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        signature, x, weight, *rest = ctx.saved_tensors
        require_same_choice(ctx.signature, signature)
        call = (x, weight, Weights(*rest[:4]), ctx.plan, ctx.activation, ctx.needs_input_grad[2:])
        with without_autocast("cpu"):
            if torch.is_grad_enabled() or is_transformed() or is_batched(grad):
                grads = plain_gradients(grad, *call, kept_only=True)
            else:
                grads = _backward(grad, *call, rest[4:])
        return None, None, *grads


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    needs: Sequence[bool],
    pre_activations: list[Tensor],
) -> list[Tensor | None]:
    grad, x = grad.contiguous(), x.contiguous()
    grad_x = torch.zeros(x.shape, dtype=weight.dtype, device=x.device) if needs[0] else None
    grad_weight = torch.empty_like(weight) if needs[1] else None
    grad_up, grad_down, grad_up_bias, grad_down_bias = (
        _zeros_where_idle(w, plan.counts) if w is not None and need else None
        for w, need in zip(weights, needs[2:], strict=True)
    )
    needs_pre = needs[0] or needs[2] or needs[4]
    work = _working_type(x.dtype, _ROWS_TO_WIDEN)
    for block, pre in zip(_blocks(plan.counts, weights), pre_activations, strict=True):
        rows, scale = plan.rows[block.span], weight[block.span, None].to(work)
        grad_y = grad.index_select(0, rows).to(work)
        hidden, through_activation = activation.recompute(pre.to(work))  # type: ignore[misc]
        if grad_down is not None:
            _outer(grad_y, hidden * scale, block, grad_down)
        if grad_down_bias is not None:
            _column_sums(grad_y * scale, block, grad_down_bias)
        if grad_weight is None and not needs_pre:
            continue
        grad_hidden = _project(grad_y, weights.down, block, block.by_column)
        if grad_weight is not None:
            # grad_y . y, without y: it is hidden @ down.T, and grad_hidden is grad_y @ down.
            dots = (grad_hidden * hidden).sum(1, dtype=weight.dtype)
            if weights.down_bias is not None:
                dots += _project(grad_y, weights.down_bias[..., None], block)[:, 0]
            grad_weight[block.span] = dots
        if not needs_pre:
            continue
        grad_pre = through_activation(grad_hidden.mul_(scale))
        if grad_up is not None:
            _outer(grad_pre, x.index_select(0, rows).to(work), block, grad_up)
        if grad_up_bias is not None:
            _column_sums(grad_pre, block, grad_up_bias)
        if grad_x is not None:
            grad_x.index_add_(0, rows, _project(grad_pre, weights.up, block).to(grad_x.dtype))
    return [grad_x, grad_weight, grad_up, grad_down, grad_up_bias, grad_down_bias]


def _working_type(dtype: torch.dtype, rows: int) -> torch.dtype:
    return dtype if rows < _ROWS_TO_WIDEN or _is_native(dtype) else torch.float32


_is_native = functools.cache(cpu_has_matmul_for)


def _project(
    values: Tensor, stack: Tensor, block: _Block, by_column: bool = False, out: Tensor | None = None
) -> Tensor:
    """Each expert's part of [rows, a], times its [a, b] of the stack."""
    rows, width = values.shape[0], stack.shape[2]
    if rows < 16 * len(block.counts):
        values = values.contiguous()  # BLAS's kernels for a handful of rows need them whole
    if by_column and values.dtype.itemsize > 2:
        # Columns an odd number of cache lines apart, so that they don't evict each other.
        out = values.new_empty_strided((rows, width), (1, (-(-rows // 16) | 1) * 16))
    elif out is None:
        out = values.new_empty((rows, width))
    convert = stack.dtype != values.dtype
    for expert, part, into in _parts(block, values, out):
        torch.mm(part, stack[expert].to(values.dtype) if convert else stack[expert], out=into)
    return out


def _outer(left: Tensor, right: Tensor, block: _Block, stack: Tensor) -> None:
    """Write each expert's left.T @ right straight into its place in the stack."""
    for expert, a, b in _parts(block, left, right):
        if stack.dtype == a.dtype:
            torch.mm(a.t(), b, out=stack[expert])
        else:
            stack[expert] = a.t() @ b


def _add_bias(values: Tensor, stack: Tensor | None, block: _Block) -> None:
    if stack is not None:
        for expert, part in _parts(block, values):
            part.add_(stack[expert])


def _column_sums(values: Tensor, block: _Block, stack: Tensor) -> None:
    for expert, part in _parts(block, values):
        stack[expert] = part.sum(0)


def _parts(block: _Block, *tensors: Tensor) -> Iterator[Any]:
    """Each expert's number, with its rows of each tensor."""
    return zip(block.experts, *(t.split_with_sizes(block.counts) for t in tensors), strict=True)


def _zeros_where_idle(stack: Tensor, counts: list[int]) -> Tensor:
    """Room for a stack's gradient. Only the experts that no block will write need clearing."""
    grad = torch.empty_like(stack)
    for expert, count in enumerate(counts):
        if not count:
            grad[expert].zero_()
    return grad
