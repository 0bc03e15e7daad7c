"""What a node is: a class of module, or the function that it stands for."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from ._callables import Function
from ._torch import unwrap
from ._traced import Call, Method, name_of, package_of

_SPELLINGS = {
    **{f"{side}{name}": name for side in "ir" for name in ("add", "mul")},
    **dict.fromkeys(("truediv", "itruediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "isub": "sub",
    "multiply": "mul",
}


def function_of(module: Any) -> Any:
    """The plain function that a module stands for, or None."""
    function = module.function if isinstance(module, (Function, Call)) else None
    while isinstance(function, functools.partial):
        function = function.func
    return function


def is_kind(module: nn.Module, kinds: Iterable[Any]) -> bool:
    """Whether it is an instance of one of these classes, or calls one of these functions."""
    module = unwrap(module)
    function = function_of(module)
    operation = operation_of(module)
    return any(
        isinstance(module if function is None else function, kind)
        if isinstance(kind, type)
        else function == kind or (operation is not None and operation == _operation(kind))
        for kind in kinds
    )


def operation_of(module: nn.Module) -> str | None:
    """The name of the torch operation that a module stands for, or None."""
    return getattr(module, "_operation", None) or _operation(function_of(module))


def _operation(function: Any) -> str | None:
    """One name for all spellings of an operation: `+`, `+=`, `torch.add` and `Tensor.add_`."""
    home = getattr(function, "__objclass__", function)  # of a tensor's method
    if package_of(home) not in ("torch", "_operator") and not isinstance(function, Method):
        return None
    name = name_of(function).strip("_")
    return _SPELLINGS.get(name, name)
