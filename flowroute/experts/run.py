"""Running stacked experts: check the call, and pick one of four paths.

Every path is `run(x, slots, weights, activation)`, from [rows, dim] to [rows, out_dim]. `x` and
the weights have one type, except on the plain path, which leaves autocast on.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..errors import FlowError, shape_or_kind
from ..interop.pytorch import (
    autocast_dtype,
    counts_flops,
    is_exporting,
    is_exporting_to_onnx,
    is_fake,
    needs_plain_operators,
    without_autocast,
)
from ..routing.choice import Routing, Slots, read_slots
from . import cpu, grouped_mm, operators, plain, sparse
from .activations import Activation
from .plain import Weights

Path = Callable[[Tensor, Slots, Weights, Activation], Tensor]
NARROW = (torch.bfloat16, torch.float16)  # experts of these types take float32 too


def run_experts(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    """[*rows, dim] -> [*rows, out_dim]: for each row, the weighted sum of its experts."""
    autocast = autocast_dtype(x.device.type)
    if x.dtype != weights.down.dtype and autocast is None:
        return run_experts(x.to(weights.down.dtype), slots, weights, activation).to(x.dtype)
    flat = x if x.ndim == 2 else x.reshape(math.prod(slots.row_shape), x.shape[-1])
    dtype = _under(autocast, x.dtype)
    path = _pick_path(flat, slots, weights, activation, dtype)
    if path is plain.run or autocast is None:
        out = path(flat, slots, weights, activation)
    else:
        flat, weights = flat.to(dtype), weights.map(lambda stack: stack.to(dtype))
        with without_autocast(x.device.type):
            out = path(flat, slots, weights, activation)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], out.shape[1])


def _pick_path(
    x: Tensor, slots: Slots, weights: Weights, activation: Activation, dtype: torch.dtype
) -> Path:
    if activation.recompute is None or activation.post_norm is not None or needs_plain_operators():
        return plain.run
    if activation.backend == "triton":
        if counts_flops() or is_exporting_to_onnx():
            return plain.run
        if not (is_exporting() or is_fake(x) or _are_ordinary(x, weights)):
            raise FlowError(
                "backend='triton' takes ordinary tensors, but the input or a weight is of a "
                "subclass. Use backend='torch'."
            )
        if sparse.applies(x, slots, weights):
            return functools.partial(sparse.run_kept, operators.run)
        return operators.run
    # An exported program has only ATen's operators, so that it loads without flowroute.
    if is_exporting() or not _are_ordinary(x, weights):
        return plain.run
    if grouped_mm.applies(x, weights, dtype) and not counts_flops():
        return grouped_mm.run if slots.counts is None or any(slots.counts.per_branch) else plain.run
    if not (x.is_cpu and slots.index.is_cpu):
        return plain.run
    if not torch.compiler.is_compiling():
        return cpu.run
    return plain.run if activation.name is None else operators.run  # the CPU path, as an operator


def _are_ordinary(x: Tensor, weights: Weights) -> bool:
    """A subclass, such as a quantised weight, may have no more than the plain operators."""
    for tensor in (x, *weights):
        if tensor is not None and type(tensor) not in (Tensor, nn.Parameter):
            return False
    return True


def slots_of(
    x: Tensor, index: Tensor, weight: Tensor | None, keep: Tensor | None, n_experts: int
) -> Slots:
    """The slots in the arguments of `GroupedMLP.forward`.

    A switch has read its routing already, and passes [T, k] tensors. Hooks, checkpoints and FSDP
    must see those as tensors, and may replace them, so their shapes are compared and no more.
    """
    if (
        isinstance(index, Tensor)
        and index.dtype == torch.int64
        and x.ndim == index.ndim == 2
        and index.shape[0] == x.shape[0]
        and index.shape[1] > 0
        and (weight is None or (_is_like(weight, index) and weight.is_floating_point()))
        and (keep is None or (_is_like(keep, index) and keep.dtype == torch.bool))
    ):
        weight = None if weight is None else weight.reshape(-1)
        keep = None if keep is None else keep.reshape(-1)
        return Slots(index.reshape(-1), weight, keep, index.shape[1], (x.shape[0],))
    return read_slots(Routing(index, weight, keep), tuple(x.shape[:-1]), n_experts)


def _is_like(field: object, index: Tensor) -> bool:
    return isinstance(field, Tensor) and field.shape == index.shape and field.device == index.device


def working_dtype(x: Tensor) -> torch.dtype:
    """The type that the experts return."""
    return _under(autocast_dtype(x.device.type), x.dtype)


def _under(autocast: torch.dtype | None, dtype: torch.dtype) -> torch.dtype:
    return dtype if autocast is None or dtype == torch.float64 else autocast


def check_shape(x: object, dim: int) -> None:
    if not isinstance(x, Tensor) or x.ndim == 0 or x.shape[-1] != dim:
        found = shape_or_kind(x)
        raise FlowError(f"The experts got {found}. Pass a tensor of shape [*rows, {dim}].")


def check_input(x: Tensor, first: Tensor) -> None:
    """Refuse an input that does not suit the projection that gets it."""
    check_shape(x, first.shape[2])
    cast = x.dtype != first.dtype and torch.float64 not in (x.dtype, first.dtype)
    cast = cast and x.is_floating_point() and autocast_dtype(x.device.type) is not None
    cast = cast or (x.dtype == torch.float32 and first.dtype in NARROW)
    if x.device != first.device or (x.dtype != first.dtype and not cast):
        raise FlowError(
            f"The experts are {first.dtype} on {first.device}, but their input is {x.dtype} on "
            f"{x.device}. Convert one of them with .to()."
        )
