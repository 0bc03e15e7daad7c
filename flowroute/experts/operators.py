"""Stacked experts as torch operators, `flowroute::experts` and `flowroute::experts_backward`.

They hold either the Triton kernels or the CPU path. No shape outside of them depends on the
routing, so a compiled graph has one node for any number of experts, and serves every routing.
The sort is inside too: what a checkpoint keeps or makes again is then all of one routing.
"""

import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import is_exporting, needs_plain_backward, without_autocast
from ..errors import FlowError
from ..routing import dispatch
from ..routing.choice import Slots
from . import activations, cpu
from .activations import Activation
from .plain import Weights, plain_gradients
from .sorting import Order, require_same_choice, signature_of, sort_slots, with_counts


def run_operator(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    """[rows, dim] -> [rows, dim]. `x` and `weights` have one type; the activation has a name."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if slots.weight is None:
        weight = torch.ones(slots.index.shape, dtype=wide, device=x.device)
    else:
        weight = slots.weight.to(x.device, wide)
    tensors = (x, weight, *weights)
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    triton = activation.backend == "triton"
    inputs = (*tensors, slots.index, slots.keep, slots.k, activation.name, activation.gated, triton)
    if trains and torch.compiler.is_compiling() and not is_exporting():
        return _Compiled.apply(*inputs, True)  # type: ignore[no-any-return]
    return torch.ops.flowroute.experts.default(*inputs, trains or triton)[0]  # type: ignore[no-any-return]


@torch.library.custom_op("flowroute::experts", mutates_args=(), tags=torch.Tag.needs_exact_strides)
def _experts(
    x: Tensor,
    weight: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    index: Tensor,
    keep: Tensor | None,
    k: int,
    activation: str,
    gated: bool,
    triton: bool,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, the pre-activations (no rows unless it `saves`), the order and its signature."""
    weights = Weights(up, down, up_bias, down_bias)
    order = sort_slots(Slots(index, None, keep, k, (x.shape[0],)), up.shape[0], x.device)
    with without_autocast(x.device.type):
        if triton:
            launch = _kernels(x, weights)
            out, pre = launch.forward(x, weight.contiguous(), weights, *order, k, activation, gated)
        else:
            plan, built = with_counts(order, k), activations.build(activation, gated)
            pre = x.new_empty((index.shape[0] if saves else 0, up.shape[1]))
            kept_weight = dispatch.kept_weights(weight, plan)
            out = cpu.forward_into(pre if saves else None, x, kept_weight, weights, plan, built)
    return out, pre if saves else x.new_empty((0, up.shape[1])), *order, signature_of(order)


@_experts.register_fake
def _fake_experts(x: Tensor, weight: Tensor, up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    n_slots, n_experts, saves = weight.shape[0], up.shape[0], rest[-1]
    return (
        x.new_empty(x.shape),
        x.new_empty((n_slots if saves else 0, up.shape[1])),
        x.new_empty(n_slots, dtype=torch.int64),
        x.new_empty(n_slots, dtype=torch.int64),
        x.new_empty(n_experts, dtype=torch.int32),
        x.new_empty(n_slots + n_experts, dtype=torch.int64),
    )


@torch.library.custom_op(
    "flowroute::experts_backward", mutates_args=(), tags=torch.Tag.needs_exact_strides
)
def _experts_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    pre: Tensor,
    slots: Tensor,
    positions: Tensor,
    ends: Tensor,
    signature: Tensor,
    k: int,
    activation: str,
    gated: bool,
    triton: bool,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those gradients of `x`, `weight` and the four stacks that `needs` asks for."""
    weights, order = Weights(up, down, up_bias, down_bias), Order(slots, positions, ends)
    require_same_choice(signature, order)
    with without_autocast(x.device.type):
        if triton:
            tensors = (grad.contiguous(), x, weight.contiguous(), weights, *order, pre)
            grads = _kernels(x, weights).backward(*tensors, k, activation, gated, needs)
        else:
            plan, built = with_counts(order, k), activations.build(activation, gated)
            kept_weight = dispatch.kept_weights(weight, plan)
            grads = cpu.backward_from(pre, grad, x, kept_weight, weights, plan, built, needs)
            if needs[0]:
                grads[0] = grads[0].to(x.dtype)
            if needs[1]:
                grads[1] = weight.new_zeros(weight.shape).index_copy_(0, plan.slots, grads[1])
    return [grad for grad, need in zip(grads, needs, strict=True) if need]


@_experts_backward.register_fake
def _fake_backward(grad: Tensor, *inputs: Any) -> list[Tensor]:
    triton, needs = inputs[-2:]
    # The CPU path lays a stack's gradient out as the stack is, which may be transposed.
    return [
        t.new_empty(t.shape) if triton or n < 2 else torch.empty_like(t)
        for n, t in enumerate(inputs[:6])
        if needs[n]
    ]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    if not inputs[-1]:
        raise RuntimeError("flowroute::experts has no gradient with saves=False.")
    ctx.save_for_backward(*inputs[:6], *output[1:5])
    # Not with the saved tensors, so that a checkpoint does not replace it.
    ctx.signature, ctx.options = output[5], inputs[8:12]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would fill zeros the size of `pre`
    _save(ctx, inputs, output)


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 13
    saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
    if needs_plain_backward(grad):
        (x, weight, *stacks), order = saved[:6], Order(*saved[7:])
        k, activation, gated, _triton = ctx.options
        require_same_choice(ctx.signature, order)
        plan, built = with_counts(order, k), activations.build(activation, gated)
        with without_autocast(x.device.type):
            grads = plain_gradients(grad, x, weight, Weights(*stacks), plan, built, needs)
    else:
        backward = torch.ops.flowroute.experts_backward.default
        found = iter(backward(grad, *saved, ctx.signature, *ctx.options, needs))
        grads = [next(found) if need else None for need in needs]
    return *grads, *[None] * 7


_experts.register_autograd(_backward, setup_context=_setup_context)


class _Compiled(torch.autograd.Function):
    """The operator's own autograd, where the compiler sees that the signature is not saved.

    It would otherwise save it with the rest, and a checkpoint around the graph would replace it.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = torch.ops.flowroute.experts.default(*inputs)
        _save(ctx, inputs, output)
        return output[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grad)


def _kernels(x: Tensor, weights: Weights) -> Any:
    if importlib.util.find_spec("triton") is None:
        raise FlowError(
            "backend='triton' needs the package triton, which is not installed. Install it, or "
            "use backend='torch'."
        )
    from .kernels import launch

    fault = launch.unsuitable(x, weights)
    if fault is not None:
        raise FlowError(fault)
    return launch
