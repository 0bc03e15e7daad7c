"""The globals that a user's functions see while they are traced. The real ones stay as they are.

A proxy can't answer `math.sqrt(x)` or `type(x)` itself, so those names lead to the tracer here.
"""

import builtins
import functools
import math
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, NoReturn

from ..._torch import is_fx_wrapped, pytree
from .proxies import is_proxy
from .steps import InjectedError

CATCHES_ERRORS = "it catches errors, which may depend on the values"


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """With a proxy among its arguments, the call becomes one step."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for leaf in pytree.tree_leaves((args, kwargs)):
            if is_proxy(leaf):
                return leaf.tracer.record(function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _refused(function: Callable[..., Any], n_arguments: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) == n_arguments and is_proxy(args[0]):
            args[0].tracer.refuse(f"it tests a value with `{function.__name__}`")
        return function(*args, **kwargs)

    return call


_QUESTIONS: dict[Any, int] = {callable: 1, hasattr: 2, getattr: 3}


class _Type(type):
    """The class of the stand-in for `type`, which `isinstance` must still take."""

    __call__ = staticmethod(_refused(type, 1))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


_STAND_INS = {
    id(type): _Type("type", (), {}),
    **{id(x): _recorded(x) for name, x in vars(math).items() if callable(x) and name[0] != "_"},
    **{id(function): _refused(function, count) for function, count in _QUESTIONS.items()},
}


class Globals:
    """Every way to a global leads through `on_read`: its name, `module.name`, and `super()`."""

    def __init__(
        self, on_read: Callable[[str, Any], Any], refuse: Callable[[str], NoReturn]
    ) -> None:
        self._on_read, self._refuse = on_read, refuse
        self._namespaces: dict[int, _Namespace] = {}
        self._callers_error = sys.exception()

        def inherited(parent: Any, name: str) -> Any:
            found = super.__getattribute__(parent, name)
            is_method = type(found) is MethodType
            return MethodType(on_read(name, found.__func__), found.__self__) if is_method else found

        def imported(*args: Any, **kwargs: Any) -> Any:
            return self.read({}, "import", builtins.__import__(*args, **kwargs))

        own_super = type("super", (super,), {"__getattribute__": inherited})
        self._stand_ins = _STAND_INS | {id(super): own_super}
        self._builtins = vars(builtins) | {"__import__": imported}

    def namespace_for(self, real: dict[str, Any]) -> dict[str, Any]:
        if id(real) not in self._namespaces:
            self._namespaces[id(real)] = _Namespace(real, self.read)
            self._namespaces[id(real)]["__builtins__"] = self._builtins
        return self._namespaces[id(real)]

    def view_of(self, module: ModuleType) -> Any:
        def read(_: Any, name: str) -> Any:
            value = getattr(module, name)
            return value if name.startswith("__") else self.read(vars(module), name, value)

        def assign(_: Any, name: str, value: Any) -> None:
            self._refuse(f"it assigns the global '{module.__name__}.{name}'")

        return type("module", (), {"__getattribute__": read, "__setattr__": assign})()

    def read(self, scope: dict[str, Any], name: str, value: Any) -> Any:
        # Python looks up the class of an `except` while the error is on its way. A TypeError may be
        # its own complaint about a proxy.
        error = sys.exception()
        is_ours = isinstance(error, (InjectedError, TypeError)) and error is not self._callers_error
        if is_ours and _may_follow_except(value):
            self._refuse(CATCHES_ERRORS)
        if is_fx_wrapped(scope, name):
            return _recorded(value)
        stand_in = self._stand_ins.get(id(value))
        return self._on_read(name, value) if stand_in is None else stand_in

    def assigned(self) -> list[str]:
        return [name for x in self._namespaces.values() for name in x if not name.startswith("__")]


def _may_follow_except(value: Any) -> bool:
    classes = value if type(value) is tuple else (value,)
    return any(isinstance(x, type) and issubclass(x, Exception) for x in classes)


class _Namespace(dict[str, Any]):
    """Reads go through to the real globals. Writes stay here."""

    def __init__(self, real: dict[str, Any], read: Callable[..., Any]) -> None:
        super().__init__({name: x for name, x in real.items() if name.startswith("__")})
        self._real, self._read = real, read

    def __missing__(self, name: str) -> Any:
        value = self._real[name] if name in self._real else vars(builtins)[name]
        return self._read(self._real, name, value)
