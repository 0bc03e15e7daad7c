"""Running stacked experts: check the call, pick the path, and plan the dispatch for it."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from .._torch import (
    autocast_dtype,
    counts_flops,
    is_exporting,
    is_exporting_to_onnx,
    is_fake,
    needs_plain_operators,
    without_autocast,
)
from ..errors import FlowError, shape_or_kind
from ..routing import dispatch
from ..routing.choice import Routing, Slots, read_slots
from . import grouped_mm
from .activations import Activation
from .cpu import run_on_cpu
from .operators import run_operator
from .plain import PostNorm, Weights, run_plain
from .sorting import counted_plan, sort_slots

# "operator" is Triton's kernels, or the CPU path inside a compiled graph.
Path = Literal["plain", "cpu", "grouped_mm", "operator"]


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
    flat = x if x.ndim == 2 else x.reshape(math.prod(rows), dim)
    path = "plain" if post_norm is not None else _path(flat, slots.index, weights, activation)
    if path in ("operator", "grouped_mm"):
        out = _run_uncounted(path, flat, slots, weights, activation)
    else:
        plan = counted_plan(slots, n_experts)
        out = _run_planned(path, flat, slots.weight, weights, plan, activation, post_norm)
    return out if x.ndim == 2 else out.reshape(x.shape)


def run_tallied(
    x: Tensor,
    weight: Tensor | None,
    weights: Weights,
    tally: dispatch.Tally,
    k: int,
    activation: Activation,
) -> Tensor:
    """[rows, dim] -> [rows, dim], with `weight` [slots], for slots that are checked and counted."""
    path = _path(x, tally.bins, weights, activation)
    if path == "operator":
        keep = tally.bins < len(tally.counts)
        slots = Slots(tally.bins, weight, keep, k, (x.shape[0],))
        return _run_uncounted(path, x, slots, weights, activation)
    if path == "grouped_mm" and not any(tally.counts):
        path = "plain"
    return _run_planned(path, x, weight, weights, dispatch.plan(tally, k), activation)


def _path(x: Tensor, index: Tensor, weights: Weights, activation: Activation) -> Path:
    if activation.recompute is None or needs_plain_operators():
        return "plain"
    if activation.backend == "triton":
        if counts_flops() or is_exporting_to_onnx():
            return "plain"
        if not (is_exporting() or is_fake(x) or _are_ordinary(x, weights)):
            raise FlowError(
                "backend='triton' takes ordinary tensors, but the input or a weight is of a "
                "subclass. Use backend='torch'."
            )
        return "operator"
    # An exported program has only ATen's operators, so that it loads without flowroute.
    if is_exporting() or not _are_ordinary(x, weights):
        return "plain"
    if grouped_mm.applies(x, weights, working_dtype(x)) and not counts_flops():
        return "grouped_mm"
    if not (x.is_cpu and index.is_cpu):
        return "plain"
    if not torch.compiler.is_compiling():
        return "cpu"
    return "plain" if activation.name is None else "operator"


def _are_ordinary(x: Tensor, weights: Weights) -> bool:
    """A subclass, such as a quantised weight, may have no more than the plain operators."""
    return all(t is None or type(t) in (Tensor, nn.Parameter) for t in (x, *weights))


def _run_uncounted(
    path: Path, x: Tensor, slots: Slots, weights: Weights, activation: Activation
) -> Tensor:
    x, weights = _as_autocast_would(x, weights)
    if path == "operator":
        return run_operator(x, slots, weights, activation)  # type: ignore[no-any-return]
    order, may_drop = sort_slots(slots, weights.up.shape[0], x.device), slots.keep is not None
    with without_autocast(x.device.type):
        return grouped_mm.run_sorted(x, slots.weight, weights, order, slots.k, may_drop, activation)


def _run_planned(
    path: Path,
    x: Tensor,
    weight: Tensor | None,
    weights: Weights,
    plan: dispatch.Plan,
    activation: Activation,
    post_norm: PostNorm | None = None,
) -> Tensor:
    if path == "plain":
        return run_plain(x, weight, weights, plan, activation, post_norm)
    x, weights = _as_autocast_would(x, weights)
    run = run_on_cpu if path == "cpu" else grouped_mm.run_counted
    with without_autocast(x.device.type):
        return run(x, weight, weights, plan, activation)


def _as_autocast_would(x: Tensor, weights: Weights) -> tuple[Tensor, Weights]:
    if autocast_dtype(x.device.type) is None:
        return x, weights
    dtype = working_dtype(x)
    return x.to(dtype), weights.map(lambda stack: stack.to(dtype))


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
