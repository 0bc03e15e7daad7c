"""What a flow takes and owns: inputs, with the check on every call, and parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of
from ..graph.wiring import Input
from ..interop.pytorch import autocast_dtype
from .constants import has_tensors, owned


def declare(
    name: str, shape: Sequence[int | None] | None, dtype: torch.dtype | None, default: Any
) -> Input:
    if shape is not None and not (isinstance(shape, (tuple, list)) and all(map(_is_size, shape))):
        raise FlowError(
            f"The shape of input {name!r} is {shape!r}. Pass a tuple of sizes, with None for a "
            "free dimension: (None, 64)."
        )
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise FlowError(f"The dtype of input {name!r} is {dtype!r}. Pass one like torch.float32.")
    if isinstance(default, nn.Parameter):
        raise FlowError(
            f"The default of input {name!r} is a Parameter, which would not be trained. Add it "
            "with .parameter(), or pass a plain tensor."
        )
    sizes = None if shape is None else tuple(shape)
    if has_tensors(default, name):
        declared = Input(name, sizes, dtype, default_buffer=f"_default_{name}")
    else:
        declared = Input(name, sizes, dtype, default)
    if default is not ... and is_constrained(declared):
        check_input(default, declared)
    return declared


def as_parameter(name: str, tensor: Tensor, trainable: bool) -> nn.Parameter:
    if not isinstance(tensor, Tensor):
        raise FlowError(
            f"Parameter {name!r} is {kind_of(tensor)}. Pass a tensor, or make it a constant."
        )
    if isinstance(tensor, nn.Parameter):
        if tensor.requires_grad and not trainable:
            raise FlowError(
                f"Parameter {name!r} requires gradients, and others may share it. Freeze it "
                "with requires_grad_(False), or pass tensor.detach() for a frozen copy."
            )
        return tensor
    if trainable and not (tensor.is_floating_point() or tensor.is_complex()):
        raise FlowError(
            f"Parameter {name!r} is {tensor.dtype}, which can't be trained. Pass floats, or "
            "trainable=False."
        )
    return nn.Parameter(owned(tensor, name), requires_grad=trainable)


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, int) and not isinstance(size, bool) and size >= 0)


def is_constrained(declared: Input) -> bool:
    return declared.shape is not None or declared.dtype is not None


def check_input(value: Any, declared: Input) -> None:
    name, shape, dtype = declared.name, declared.shape, declared.dtype
    if not isinstance(value, Tensor):
        if value is None and declared.default is None:
            return
        raise FlowError(
            f"Input {name!r} declares a shape or dtype, but got {kind_of(value)}. Pass a tensor."
        )
    if shape is not None and not _has_shape(value, shape):
        raise FlowError(
            f"Input {name!r} has shape {tuple(value.shape)}, but declares {shape}. Reshape it, or "
            "declare a free dimension with None."
        )
    if dtype is not None and value.dtype != dtype and not _is_autocast(value, dtype):
        raise FlowError(
            f"Input {name!r} is {value.dtype}, but declares {dtype}. Convert it with .to({dtype})."
        )


def _has_shape(value: Tensor, shape: tuple[int | None, ...]) -> bool:
    return value.ndim == len(shape) and all(
        wanted is None or size == wanted for size, wanted in zip(value.shape, shape, strict=True)
    )


def _is_autocast(value: Tensor, declared: torch.dtype) -> bool:
    """Whether `value` is what autocast makes of float32, as a nested flow gets from a layer."""
    return declared == torch.float32 and value.dtype == autocast_dtype(value.device.type)


def require(value: Any, name: str) -> None:
    """Python's own error, for a required input that follows an optional one."""
    if value is ...:
        raise TypeError(f"forward() missing 1 required positional argument: {name!r}")
