"""A copy of a module tree, in which anything may be replaced without touching the model."""

import collections
import copy
import functools
import operator
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import HOOKS
from ..._traced import package_of

_DEPTH = 4  # of containers and plain objects. A trainer leads to everything.
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_LIBRARIES = {"torch", "flowroute", "numpy", "einops", *sys.stdlib_module_names}

Globals = dict[str, Any]


class TreeCopy:
    """The copies have no hooks. Their attributes and closures lead to other copies.

    `tensor` makes the copy of a module's tensor. With `globals_for`, each of the user's functions
    is copied too, and gets the globals that this returns for its own.
    """

    def __init__(
        self,
        root: nn.Module,
        tensor: Callable[[Tensor], Tensor],
        globals_for: Callable[["TreeCopy", Globals], Globals] | None = None,
    ) -> None:
        self.originals = dict(root.named_modules())
        self.modules = {path: object.__new__(type(x)) for path, x in self.originals.items()}
        self._globals_for = globals_for
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, which keeps its id
        self._holders: list[tuple[str, str, Any]] = []  # a path, an attribute, and what it leads to
        for path, module in self.originals.items():
            self._remember(module, self.modules[path])
            own = [*module.parameters(False), *module.buffers(False), *vars(module).values()]
            for x in own:
                if isinstance(x, Tensor) and id(x) not in self._copies:
                    self._remember(x, tensor(x))
        for path, module in self.originals.items():
            state = vars(self.modules[path])
            for name, value in vars(module).items():
                self._place = path, name
                state[name] = type(value)() if name in HOOKS else self.copy_of(value)
            state.pop("_compiled_call_impl", None)
        self._place = "", "a global"

    def copy_of(self, value: Any, depth: int = _DEPTH) -> Any:
        kind: Any = type(value)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if not depth or value is None or kind in (bool, int, float, str):
            return value
        inner = functools.partial(self.copy_of, depth=depth - 1)
        if kind is tuple:
            return tuple(map(inner, value))
        if kind is MethodType:
            return MethodType(self.copy_of(value.__func__), inner(value.__self__))
        if kind is functools.partial:
            keywords = {name: inner(x) for name, x in value.keywords.items()}
            return functools.partial(inner(value.func), *map(inner, value.args), **keywords)
        if kind is FunctionType:
            return self._function(value) if is_users(value) else value
        if kind in _MAPPINGS:
            new = self._remember(value, value.copy(), is_watched=True)
            dict.update(new, {key: inner(item) for key, item in value.items()})
        elif kind in (list, set, collections.deque):
            new = self._remember(value, value.copy(), is_watched=True)
            if kind is list:
                new[:] = map(inner, value)
        elif _is_generator(value):
            new = self._remember(value, copy.deepcopy(value), is_watched=True)
        elif _is_plain_object(value):
            new = self._remember(value, kind.__new__(kind), is_watched=True)
            vars(new).update({name: inner(x) for name, x in vars(value).items()})
        else:
            return value
        return new

    def watch(self) -> None:
        """Note what the attributes hold now, for `changes`."""
        self._watched = [(*place, _contents(place[2])) for place in self._holders]
        self._attributes = {path: dict(vars(x)) for path, x in self.modules.items()}

    def changes(self) -> Iterator[tuple[str, str]]:
        """The path and the name of each attribute that has changed since, but for `training`."""
        for path, before in self._attributes.items():
            now = vars(self.modules[path])
            before["training"] = now["training"]
            if not _are_identical(before.values(), now.values()):
                names = (k for k in before | now if before.get(k, self) is not now.get(k, self))
                yield from ((path, name) for name in names)
        for path, name, holder, contents in self._watched:
            now = _contents(holder)
            if not (now == contents if type(now) is bytes else _are_identical(contents, now)):
                yield path, name

    def _function(self, function: FunctionType) -> FunctionType:
        scope, cells = function.__globals__, function.__closure__ or ()
        if self._globals_for is None and not cells:
            return function
        scope = scope if self._globals_for is None else self._globals_for(self, scope)
        own_cells = tuple(CellType() for _ in cells)
        new = FunctionType(function.__code__, scope, closure=own_cells)
        self._remember(function, functools.update_wrapper(new, function))
        new.__defaults__ = self.copy_of(function.__defaults__)
        new.__kwdefaults__ = function.__kwdefaults__
        for own, cell in zip(own_cells, cells, strict=True):
            if cell != CellType():  # else the variable has no value yet
                own.cell_contents = self.copy_of(cell.cell_contents)
                self._holders.append((*self._place, own))
        return new

    def _remember(self, original: Any, new: Any, *, is_watched: bool = False) -> Any:
        self._copies[id(original)] = original, new
        self._holders += [(*self._place, new)] if is_watched else []
        return new


def is_users(function_or_class: Any) -> bool:
    return package_of(function_or_class) not in _LIBRARIES


def _is_plain_object(value: Any) -> bool:
    """Such as a config or a cache. One with no attributes may be a marker, known by identity."""
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    if not is_plain or not is_users(kind) or hasattr(kind, "__slots__"):
        return kind is SimpleNamespace
    return bool(vars(value)) and not isinstance(value, nn.Module)


def _is_generator(value: object) -> bool:
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "uniform")
    return is_numpys or type(value) in (random.Random, torch.Generator)


def _contents(holder: Any) -> Any:
    if isinstance(holder, (list, set, collections.deque)):
        return list(holder)
    if type(holder) is CellType:
        return [holder.cell_contents]
    if not isinstance(holder, dict) and _is_generator(holder):
        return pickle.dumps(holder)
    table = holder if isinstance(holder, dict) else vars(holder)
    return [*table, *table.values()]


def _are_identical(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
