"""Running stacked experts: check the call, plan the dispatch, and pick the path."""

import math

import torch
from torch import Tensor, nn

from .._torch import autocast_dtype, in_forward_ad, is_transformed, without_autocast
from ..errors import FlowError, shape_or_kind
from ..routing import dispatch
from ..routing.choice import Routing, read_slots, refuse_first_bad_index
from .activations import Activation
from .cpu import run_on_cpu
from .plain import PostNorm, Weights, run_plain


def run_experts(
    x: Tensor,
    routing: Routing,
    weights: Weights,
    activation: Activation,
    post_norm: PostNorm | None = None,
) -> Tensor:
    """[*rows, dim] -> [*rows, dim]: for each row, the weighted sum of its experts' outputs."""
    n_experts, _, dim = weights.up.shape
    check_input(x, weights.up)
    rows = tuple(x.shape[:-1])
    slots = read_slots(routing, rows, n_experts)
    tally = dispatch.tally(
        slots.index, slots.keep, n_experts, lambda: refuse_first_bad_index(slots, n_experts)
    )
    flat = x if x.ndim == 2 else x.reshape(math.prod(rows), dim)
    plan = dispatch.plan(tally, slots.k)
    out = run_planned(flat, slots.weight, weights, plan, activation, post_norm)
    return out if x.ndim == 2 else out.reshape(x.shape)


def run_planned(
    x: Tensor,
    weight: Tensor | None,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    post_norm: PostNorm | None = None,
) -> Tensor:
    """[rows, dim] -> [rows, dim], with `weight` [slots], on the best path for these tensors."""
    if post_norm is not None or not activation.recompute or not _suits_cpu_path(x, weights, plan):
        return run_plain(x, weight, weights, plan, activation, post_norm)
    dtype = working_dtype(x)
    if autocast_dtype("cpu") is not None:
        x, weights = x.to(dtype), weights.map(lambda stack: stack.to(dtype))
    with without_autocast("cpu"):
        return run_on_cpu(x, weight, weights, plan, activation)


def working_dtype(x: Tensor) -> torch.dtype:
    """The type that the experts compute in, and return. Autocast leaves float64 alone."""
    return x.dtype if x.dtype == torch.float64 else autocast_dtype(x.device.type) or x.dtype


def check_input(x: object, up: Tensor) -> None:
    """Refuse an input that does not suit the weights."""
    dim = up.shape[2]
    if not isinstance(x, Tensor) or x.ndim == 0 or x.shape[-1] != dim:
        found = shape_or_kind(x)
        raise FlowError(f"The experts got {found}. Pass a tensor of shape [*rows, {dim}].")
    cast = x.dtype != up.dtype and torch.float64 not in (x.dtype, up.dtype)
    cast = cast and x.is_floating_point() and autocast_dtype(x.device.type) is not None
    if x.device != up.device or (x.dtype != up.dtype and not cast):
        raise FlowError(
            f"The experts are {up.dtype} on {up.device}, but their input is {x.dtype} on "
            f"{x.device}. Convert one of them with .to()."
        )


def _suits_cpu_path(x: Tensor, weights: Weights, plan: dispatch.Plan) -> bool:
    if is_transformed() or in_forward_ad() or not (x.is_cpu and plan.rows.is_cpu):
        return False
    # A subclass, such as a quantised weight, may not have the out= operators.
    return all(t is None or type(t) in (Tensor, nn.Parameter) for t in (x, *weights))
