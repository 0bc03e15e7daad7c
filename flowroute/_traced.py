"""A call from a traced model, as a module. Pickles name these classes."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Argument:
    """In a `Call`, stands for the argument at this position."""

    position: int

    def __repr__(self) -> str:
        return f"${self.position}"


@dataclass(frozen=True)
class Method:
    """Calls the method of this name on its first argument."""

    name: str

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(target, self.name)(*args, **kwargs)


class Call(nn.Module):
    """A call from a traced model: a function, with some of its arguments fixed.

    `args` and `kwargs` have an `Argument` wherever one of this module's own arguments goes.
    `inplace` says that the function overwrites its first argument, as it does on a layer.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, inplace: bool = False
    ) -> None:
        super().__init__()
        self.function, self.args, self.kwargs, self.inplace = function, args, kwargs, inplace

    def forward(self, *given: Any) -> Any:
        if self.kwargs:
            return self.function(*_filled(self.args, given), **_filled(self.kwargs, given))
        return self.function(*_filled(self.args, given))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle can't find some of torch's functions by their own names, so use public ones."""
        state: dict[str, Any] = dict(super().__getstate__())
        state["function"], state["args"] = map_nested(_by_name, (self.function, self.args))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        function, args = map_nested(_from_name, (state["function"], state["args"]))
        super().__setstate__(state | {"function": function, "args": args})

    def count_arguments(self) -> int:
        leaves = leaves_of((self.args, self.kwargs))
        return len({leaf for leaf in leaves if isinstance(leaf, Argument)})

    def extra_repr(self) -> str:
        shown = [*map(repr, self.args), *(f"{key}={x!r}" for key, x in self.kwargs.items())]
        return f"{name_of(self.function)}({', '.join(shown)})"


@dataclass(frozen=True)
class TorchName:
    """In a pickle, stands for the function at this dotted path below `torch`."""

    path: str


def _by_name(value: Any) -> Any:
    if type(value).__module__ == "torch._ops":
        return TorchName(f"ops.{value}")
    if isinstance(value, FunctionType) and getattr(nn.functional, name_of(value), ...) is value:
        return TorchName(f"nn.functional.{name_of(value)}")
    return value


def _from_name(value: Any) -> Any:
    return operator.attrgetter(value.path)(torch) if isinstance(value, TorchName) else value


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` inside the containers that a call's arguments may be nested in."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_nested(function, item) for item in value])
    if kind is dict:
        return {key: map_nested(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*[map_nested(function, x) for x in (value.start, value.stop, value.step)])
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    """What `map_nested` would apply its function to."""
    leaves: list[Any] = []
    map_nested(leaves.append, value)
    return leaves


def _filled(template: Any, given: tuple[Any, ...]) -> Any:
    return map_nested(lambda x: given[x.position] if type(x) is Argument else x, template)


def name_of(function: Any) -> str:
    if isinstance(function, Method):
        return function.name
    return str(getattr(function, "__name__", type(function).__name__))


def package_of(function_or_class: Any) -> str:
    return (getattr(function_or_class, "__module__", None) or "").partition(".")[0]
