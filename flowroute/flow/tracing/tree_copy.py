"""A copy of a module tree, in which anything may be replaced without touching the model."""

import collections
import functools
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..._torch import HOOKS
from ..._traced import package_of
from ..shapes.model_copy import ModelCopy, attributes_of, is_generator

_LIBRARIES = {"torch", "flowroute", "numpy", "einops", *sys.stdlib_module_names}
_NOT_WATCHED = (nn.Module, Tensor, tuple, MethodType, functools.partial)

Globals = dict[str, Any]


class TreeCopy(ModelCopy):
    """Each module has one copy, without hooks. Closures lead to the copies too.

    `tensor` makes the copy of a module's own tensor. With `globals_for`, each of the user's
    functions is copied, and gets the globals that this returns for its own.
    """

    def __init__(
        self,
        root: nn.Module,
        tensor: Callable[[Tensor], Tensor],
        globals_for: Callable[["TreeCopy", Globals], Globals] | None = None,
    ) -> None:
        super().__init__(lambda other, _: other)
        self.originals = dict(root.named_modules())
        self.modules = {path: object.__new__(type(x)) for path, x in self.originals.items()}
        self._globals_for = globals_for
        self._holders: list[tuple[str, str, Any]] = []  # a path, an attribute, and what it leads to
        for path, module in self.originals.items():
            self._remember(module, self.modules[path])
            for x in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
                if isinstance(x, Tensor) and id(x) not in self._copies:
                    self._remember(x, tensor(x))
        for path, module in self.originals.items():
            state = vars(self.modules[path])
            for name, value in vars(module).items():
                self._place = path, name
                state[name] = type(value)() if name in HOOKS else self.value(value)
            state.pop("_compiled_call_impl", None)
        self._place = "", "a global"

    def value(self, value: Any, *depth: int) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if type(value) is FunctionType:
            return self._function(value) if is_users(value) else value
        if type(value) is MethodType:
            return MethodType(self.value(value.__func__), self.value(value.__self__, *depth))
        new = super().value(value, *depth)
        if new is not value and not isinstance(new, _NOT_WATCHED):
            self._holders.append((*self._place, self._remember(value, new)))
        return new

    def copy_if_any(self, value: Any) -> Any:
        """The value's copy if it has one already, and else the value."""
        return self._copies.get(id(value), (value, value))[1]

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
        new.__defaults__ = self.value(function.__defaults__)
        new.__kwdefaults__ = function.__kwdefaults__
        for own, cell in zip(own_cells, cells, strict=True):
            if cell != CellType():  # else the variable has no value yet
                own.cell_contents = self.value(cell.cell_contents)
                self._holders.append((*self._place, own))
        return new


def is_users(function_or_class: Any) -> bool:
    return package_of(function_or_class) not in _LIBRARIES


def _contents(holder: Any) -> Any:
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if isinstance(holder, (list, set, collections.deque)):
        return list(holder)
    if type(holder) is CellType:
        return [holder.cell_contents]
    return pickle.dumps(holder) if is_generator(holder) else _contents(attributes_of(holder))


def _are_identical(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
