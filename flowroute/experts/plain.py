"""Stacked experts in plain operators. It runs on any device, and under any transform."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..routing import dispatch
from .activations import Activation

PostNorm = Callable[[Tensor, Tensor], Tensor]  # outputs [kept, dim], and the expert of each


class Weights(NamedTuple):
    """The stacked weights. Either projection may be a transposed view."""

    up: Tensor  # [experts, 2 * hidden if gated else hidden, dim]
    down: Tensor  # [experts, dim, hidden]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights._make(None if stack is None else function(stack) for stack in self)


def run_plain(
    x: Tensor,
    weight: Tensor | None,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    post_norm: PostNorm | None = None,
) -> Tensor:
    """[rows, dim] -> [rows, dim], with `weight` [slots]."""
    n_experts = len(plan.counts)
    # One unbind has one backward, where indexing would fill a whole stack of zeros per expert.
    up, down, up_bias, down_bias = (
        [None] * n_experts if w is None else w.unbind() for w in weights
    )
    parts, outputs = dispatch.dispatch(x, plan), []
    for e in range(n_experts) if activation.runs_when_idle else dispatch.busy_branches(plan.counts):
        hidden = activation.function(functional.linear(parts[e], up[e], up_bias[e]))  # type: ignore[arg-type]
        outputs.append(functional.linear(hidden, down[e], down_bias[e]))  # type: ignore[arg-type]
    if post_norm is not None:
        experts = [torch.full((n,), e, device=x.device) for e, n in enumerate(plan.counts)]
        outputs = [post_norm(torch.cat(outputs), torch.cat(experts))]
    return dispatch.combine(outputs, plan, weight)
