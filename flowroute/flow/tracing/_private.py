"""To be moved."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def is_fx_wrapped(scope: dict[str, Any], name: str) -> bool:
    """Whether `torch.fx.wrap` was called for this global."""
    return (id(scope), name) in torch.fx._symbolic_trace._wrapped_fns_to_patch


def saved_tensors_hooks() -> Any:
    """The innermost pair, such as that of a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def replace_call(module: nn.Module, function: Callable[..., Any]) -> None:
    """From now on a call of the module is this function alone, without even global hooks."""
    vars(module)["_compiled_call_impl"] = function


@functools.cache
def keyword_only_defaults(operation: str) -> dict[str, Any]:
    """Of the ATen operator of this name, in any of its overloads."""
    packet: Any = getattr(torch.ops.aten, operation, None)
    names = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    arguments = (x for name in names for x in getattr(packet, name)._schema.arguments)
    return {x.name: x.default_value for x in arguments if x.kwarg_only}
