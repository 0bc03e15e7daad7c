"""Stacked experts in plain operators. It runs on any device, and under any transform."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..routing import dispatch
from ..routing.choice import Slots
from ..routing.routed import run_part
from .activations import Activation
from .quantized import kernels
from .quantized.codes import Codes
from .weights import LowRank, Weights, flattened, rebuilt


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    plan = dispatch.plan(dispatch.count(slots, weights.down.shape[0]), slots.k)
    return _run_planned(x, slots.weight, weights, plan, activation)


def _run_planned(
    x: Tensor, weight: Tensor | None, weights: Weights, plan: dispatch.Plan, activation: Activation
) -> Tensor:
    """[rows, dim] -> [rows, out_dim], with `weight` [slots]."""
    n_experts = len(plan.counts)
    up = None if weights.up is None else _projection(weights.up, weights.up_bias)
    down = _projection(weights.down, weights.down_bias)
    rows, outputs = dispatch.dispatch(x, plan), []
    for e in range(n_experts) if activation.runs_when_idle else dispatch.busy_branches(plan.counts):
        hidden = rows[e] if up is None else up(rows[e], e)
        if activation.name is None:  # the user's, which may have weights and look across rows
            hidden = run_part(activation.function, hidden, {}, plan.counts[e], None)
        else:
            hidden = activation.function(hidden)
        outputs.append(down(hidden, e))
    if activation.post_norm is not None:
        experts = [torch.full((n,), e, device=x.device) for e, n in enumerate(plan.counts)]
        outputs = [activation.post_norm(torch.cat(outputs), torch.cat(experts))]
    return dispatch.combine(outputs, plan, weight)


def _projection(stack: Any, bias: Tensor | None = None) -> Callable[[Tensor, int], Tensor]:
    """A function of an expert's rows and its number."""
    if isinstance(stack, LowRank):
        base = _projection(stack.base, bias)
        left, right = _projection(stack.left), _projection(stack.right)
        return lambda rows, e: base(rows, e) + left(right(rows, e), e)
    biases = [None] * stack.shape[0] if bias is None else _by_expert(bias)
    if isinstance(stack, Codes):
        return lambda rows, e: kernels.linear(rows, stack, e, biases[e])
    matrices = _by_expert(stack)
    return lambda rows, e: functional.linear(rows, matrices[e], biases[e])


def _by_expert(stack: Tensor) -> Any:
    """One unbind has one backward, where indexing would fill a whole stack of zeros per expert.

    Another library's quantized stack is frozen, and may have no `unbind`.
    """
    return stack.unbind() if stack.requires_grad else stack


def plain_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """For a fast path's second-order or batched gradient: run again here, and ask autograd.

    `needs` is for `x`, `weight` and the flattened weights. `weight` is [slots].
    """
    create_graph, (tensors, forms) = torch.is_grad_enabled(), flattened(weights)
    with torch.enable_grad():
        # Fresh aliases, or autograd would also follow `weight` back through the router to `x`.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weight, *tensors)]
        out = _run_planned(
            inputs[0], inputs[1], rebuilt(inputs[2:], forms, x.dtype), plan, activation
        )
    wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needs]
