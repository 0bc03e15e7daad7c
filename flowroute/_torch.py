"""What the library asks of torch's state and wrappers, and every private name that it takes."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

# (defining module, class, attribute that holds the wrapped module)
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)

check: Callable[[Any], None] = torch._check  # an assertion that stays in a compiled graph
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
# torch.compiler.disable, without its slow import
never_compiled = torch._compile._disable_dynamo


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class that is slow to import, and has no instances until it is."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def unwrap(target: Any) -> Any:
    """The module inside the wrappers of `torch.compile`, DDP and activation checkpointing."""
    children = getattr(target, "_modules", None)
    if not children or not isinstance(target, nn.Module):
        return target
    for module, name, attribute in _WRAPPERS:
        if attribute in children and _is_instance(target, module, name):
            return unwrap(getattr(target, attribute))
    return target


def is_fsdp_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return _is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this module or on one that holds it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def class_of(module: nn.Module) -> type:
    """The class that the user wrote, not the one that a wrapper or FSDP put in its place."""
    module = unwrap(module)
    cls: type = type_before_parametrizations(module)
    return cls.__bases__[-1] if is_fsdp_unit(module) else cls


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live mapping of a module's children. Unlike `named_children`, it keeps repeats."""
    return getattr(module, "_modules", {})  # missing while a cyclic pickle is half loaded


def is_transformed() -> bool:
    """Whether `torch.compile` or `torch.func` is tracing. Both do best with plain operators."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_batched(grad: torch.Tensor) -> bool:
    """Whether a gradient comes from `autograd.grad(is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def cpu_has_matmul_for(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for it. torch emulates the others, slowly."""
    if dtype.itemsize > 2:
        return True
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, name)())


def in_backward() -> bool:
    """Whether a backward pass is running, as it is when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether an `autograd.Function` is running its forward, as a reentrant checkpoint does.

    It turns off forward-mode gradients too, which `no_grad` leaves on.
    """
    return not (
        torch.is_grad_enabled()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def autocast_dtype(device: str) -> torch.dtype | None:
    """The type that autocast casts to on this type of device, or None where it is off."""
    if torch.compiler.is_compiling():  # torch 2.11 can't trace is_autocast_available
        available = device != "meta"
    else:
        available = torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def without_autocast(device: str) -> contextlib.AbstractContextManager[object]:
    if autocast_dtype(device) is None:
        return contextlib.nullcontext()
    return torch.autocast(device, enabled=False)
