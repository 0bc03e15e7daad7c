"""Modules and plain functions, treated alike: wrapping them, their keywords and their kinds."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ._traced import Call, Method, name_of, package_of
from .errors import FlowError, Unfinished, kind_of
from .interop.pytorch import children_of, unwrap
from .interop.wrappers import active_module

Layer = Callable[..., Any]  # a module or a function
F = TypeVar("F", bound=Layer)

_SPELLINGS = {
    **{f"{side}{name}": name for side in "ir" for name in ("add", "mul")},
    **dict.fromkeys(("truediv", "itruediv", "divide", "true_divide"), "div"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    "isub": "sub",
    "multiply": "mul",
}


class Function(nn.Module):
    """A plain callable as a module, so that it has a path and hooks like any other child."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        # A method's module is not adopted like this, since it may be the one that holds us.
        if isinstance(function, functools.partial) and isinstance(function.func, nn.Module):
            self.module = function.func

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def extra_repr(self) -> str:
        return name_of(self.function)


def require_callable(target: object, role: str) -> None:
    """Refuse what can't be called on a stream. `role` names it in the error."""
    if isinstance(target, type) and issubclass(target, nn.Module):
        name = target.__name__
        raise FlowError(f"{role} is the class {name}. Pass an instance: {name}(...).")
    if isinstance(target, (nn.ModuleList, nn.ModuleDict, Unfinished)) or not callable(target):
        raise FlowError(f"{role} is {kind_of(target)}. Pass a module or a function.")


def as_module(target: Any, role: str) -> nn.Module:
    require_callable(target, role)
    return target if isinstance(target, nn.Module) else Function(target)


def deep_copy(module: Any, memo: dict[int, Any]) -> Any:
    """A `__deepcopy__` after which `lambda x: x * self.gain` reads the copy's own `gain`.

    Python shares a function between the two. Here each function in the copy refers to the copies of
    whatever has been copied, and still shares all else.
    """
    new = memo[id(module)] = object.__new__(type(module))
    cls: Any = type_before_parametrizations(module)  # a parametrized class refuses to be pickled
    new.__setstate__(copy.deepcopy(cls.__getstate__(module), memo))
    parts, seen = [new], {id(new)}
    for part in parts:
        for name, value in list(vars(part).items()):
            if type(value) in (FunctionType, functools.partial):
                vars(part)[name] = _rebound(value, memo)
        for child in children_of(part).values():
            if child is not None and id(child) not in seen and memo.get(id(child)) is not child:
                seen.add(id(child))
                parts.append(child)
    return new


def _rebound(value: Any, memo: dict[int, Any], depth: int = 3) -> Any:
    """`depth` is for the functions that a function refers to, such as a helper beside it."""
    if id(value) in memo or not depth:
        return memo.get(id(value), value)
    if type(value) is MethodType and id(value.__self__) in memo:
        return MethodType(value.__func__, memo[id(value.__self__)])
    if type(value) is functools.partial:
        function = _rebound(value.func, memo, depth)
        return (
            value
            if function is value.func
            else functools.partial(function, *value.args, **value.keywords)
        )
    if type(value) is not FunctionType:
        return value
    cells, defaults = value.__closure__ or (), value.__defaults__ or ()
    held = [*(x.cell_contents for x in cells if x != CellType()), *defaults]  # a cell may be empty
    copies = {id(x): new for x in held if (new := _rebound(x, memo, depth - 1)) is not x}
    if not copies:
        return value
    cells = tuple(
        CellType(copies[id(x.cell_contents)])
        if x != CellType() and id(x.cell_contents) in copies
        else x
        for x in cells
    )
    defaults = tuple(copies.get(id(x), x) for x in defaults)
    function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    vars(function).update(vars(value))  # a decorator keeps the signature there
    return function


def only_reads(forward: F) -> F:
    """Marks a `forward` of ours that never works in place, and so needs no copy of its input."""
    vars(forward)["only_reads"] = True
    return forward


def may_work_in_place(target: Any) -> bool:
    if type(target) is FunctionType:
        return True
    if hasattr(getattr(type(target), "forward", None), "only_reads"):
        return False
    return not hasattr(getattr(type(active_module(target)), "forward", None), "only_reads")


class KeywordSignature(NamedTuple):
    """What a callable takes by keyword, after the stream."""

    named: tuple[str, ...]
    variadic: bool  # it has **kwargs

    def take(self, keyword: str) -> bool:
        return self.variadic or keyword in self.named


# Reading a signature costs more than a small layer does, and a switch asks on every call.
_cache: weakref.WeakKeyDictionary[Any, dict[bool, KeywordSignature | None]]
_cache = weakref.WeakKeyDictionary()


def keywords_of(function: Callable[..., Any]) -> KeywordSignature | None:
    """The keywords in a signature, or None for a built-in that has no signature."""
    bound = type(function) is MethodType
    key = function.__func__ if bound else function  # type: ignore[attr-defined]
    if type(key) is not FunctionType or torch.compiler.is_compiling():
        return _read_signature(function)
    try:
        return _cache[key][bound]
    except KeyError:
        return _cache.setdefault(key, {}).setdefault(bound, _read_signature(function))


def _read_signature(function: Callable[..., Any]) -> KeywordSignature | None:
    if isinstance(function, BuiltinFunctionType):
        return None
    if isinstance(function, torch.ScriptMethod):
        return KeywordSignature(
            tuple(arg.name for arg in function.schema.arguments[2:]), variadic=False
        )
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    named = tuple(
        p.name
        for position, p in enumerate(parameters)
        if p.kind == p.KEYWORD_ONLY or (p.kind == p.POSITIONAL_OR_KEYWORD and position > 0)
    )
    return KeywordSignature(named, variadic=any(p.kind == p.VAR_KEYWORD for p in parameters))


def callee_of(target: Any) -> Any:
    """The module or function that gets the arguments in the end."""
    target = active_module(target)
    if isinstance(target, Function):
        target = target.function
    if type(target) is functools.partial and not target.args:
        return callee_of(target.func)
    return target


def accepts(target: Any, keyword: str, *, if_unknown: bool = False) -> bool:
    """Whether `target(stream, keyword=...)` is a valid call.

    A switch's or a flow's `**kwargs` does not stand for every keyword. Such a class has a method
    `_accepts(keyword)` beside its `forward`, which says for which. A subclass that brings its own
    `forward` is taken at its signature.
    """
    if "_accepts" not in type(target).__dict__:  # else it is no wrapper
        target = callee_of(target)
    if hasattr(type(target), "_accepts"):
        for cls in type(target).__mro__:
            if "forward" in cls.__dict__:
                if "_accepts" in cls.__dict__:
                    return target._accepts(keyword)  # type: ignore[no-any-return]
                break
    keywords = keywords_of(target.forward if isinstance(target, nn.Module) else target)
    return if_unknown if keywords is None else keywords.take(keyword)


def takes_arguments(target: Any, count: int) -> bool:
    """Whether `target` may be called with `count` positional arguments, as far as we can tell."""
    target = callee_of(target)
    try:
        signature = inspect.signature(target.forward if isinstance(target, nn.Module) else target)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind_partial(*[None] * count)
    except TypeError:
        return False
    return True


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


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
