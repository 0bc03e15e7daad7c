"""The globals that a user's functions see while they are traced. The real ones stay as they are.

A proxy can't answer `math.sqrt(x)` or `type(x)` itself, so those names lead to the tracer here.
"""

import builtins
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..._torch import is_fx_wrapped, pytree
from .proxies import Proxy


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """With a proxy among its arguments, the call becomes one step."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for leaf in pytree.tree_leaves((args, kwargs)):
            if type(leaf) is Proxy:
                return leaf.tracer.record(function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _refused(function: Callable[..., Any], n_arguments: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == n_arguments and type(args[0]) is Proxy:
            args[0].tracer.refuse(f"it tests a value with `{function.__name__}`")
        return function(*args, **kwargs)

    return call


_MATH = {
    name: _recorded(x) if callable(x) else x for name, x in vars(math).items() if name[0] != "_"
}
_QUESTIONS: dict[Any, int] = {callable: 1, hasattr: 2, getattr: 3}


class _Type(type):
    """The class of the stand-in for `type`, which `isinstance` must still take."""

    __call__ = staticmethod(_refused(type, 1))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


_STAND_INS = {
    id(math): SimpleNamespace(**_MATH),
    id(type): _Type("type", (), {}),
    **{id(getattr(math, name)): x for name, x in _MATH.items() if callable(x)},
    **{id(function): _refused(function, count) for function, count in _QUESTIONS.items()},
}


class Namespace(dict[str, Any]):
    """Reads go through to the real globals, and then through `on_read`. Writes stay here."""

    def __init__(self, real: dict[str, Any], on_read: Callable[[str, Any], Any]) -> None:
        super().__init__({name: x for name, x in real.items() if name.startswith("__")})
        self._real, self._on_read = real, on_read

    def __missing__(self, name: str) -> Any:
        value = self._real[name] if name in self._real else vars(builtins)[name]
        if is_fx_wrapped(self._real, name):
            return _recorded(value)
        return _STAND_INS[id(value)] if id(value) in _STAND_INS else self._on_read(name, value)

    def assigned(self) -> list[str]:
        return [name for name in self if not name.startswith("__")]
