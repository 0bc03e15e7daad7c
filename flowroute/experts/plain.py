"""Stacked experts in plain operators. It runs on any device, and under any transform."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..routing import dispatch
from ..routing.choice import Slots
from ..routing.routed import run_part
from .activations import Activation


class Weights(NamedTuple):
    """The stacked weights. Either projection may be a transposed view.

    A linear layer has no `up`, and the identity for its activation. Its input takes the place of
    the pre-activations, so the backward pass needs nothing else.
    """

    up: Tensor | None  # [experts, 2 * hidden if gated else hidden, dim]
    down: Tensor  # [experts, out_dim, hidden]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def first(self) -> Tensor:
        """The projection that gets the input."""
        return self.down if self.up is None else self.up

    def saved_width(self) -> int:
        """Of the pre-activations that a fast path saves for each slot."""
        return 0 if self.up is None else self.up.shape[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights._make(None if stack is None else function(stack) for stack in self)


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    plan = dispatch.plan(dispatch.count(slots, weights.down.shape[0]), slots.k)
    return _run_planned(x, slots.weight, weights, plan, activation)


def _run_planned(
    x: Tensor, weight: Tensor | None, weights: Weights, plan: dispatch.Plan, activation: Activation
) -> Tensor:
    """[rows, dim] -> [rows, out_dim], with `weight` [slots]."""
    n_experts = len(plan.counts)
    # One unbind has one backward, where indexing would fill a whole stack of zeros per expert.
    up, down, up_bias, down_bias = (
        [None] * n_experts if w is None else w.unbind() for w in weights
    )
    rows, outputs = dispatch.dispatch(x, plan), []
    for e in range(n_experts) if activation.runs_when_idle else dispatch.busy_branches(plan.counts):
        hidden = rows[e]
        if weights.up is not None:
            hidden = functional.linear(hidden, up[e], up_bias[e])  # type: ignore[arg-type]
        if activation.name is None:  # the user's, which may have weights and look across rows
            hidden = run_part(activation.function, hidden, {}, plan.counts[e], None)
        else:
            hidden = activation.function(hidden)
        outputs.append(functional.linear(hidden, down[e], down_bias[e]))  # type: ignore[arg-type]
    if activation.post_norm is not None:
        experts = [torch.full((n,), e, device=x.device) for e, n in enumerate(plan.counts)]
        outputs = [activation.post_norm(torch.cat(outputs), torch.cat(experts))]
    return dispatch.combine(outputs, plan, weight)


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

    `needs` is for `x`, `weight` and the stacks. `weight` is [slots].
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases, or autograd would also follow `weight` back through the router to `x`.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (x, weight, *weights)]
        out = _run_planned(inputs[0], inputs[1], Weights(*inputs[2:]), plan, activation)
    wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needs]
