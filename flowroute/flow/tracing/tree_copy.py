"""A copy of a module tree, in which anything may be replaced without touching the model."""

import collections
import enum
import functools
import inspect
import operator
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._torch import HOOKS, is_instance
from ..._traced import package_of
from ...routing.objects import attributes_of
from ..shapes.model_copy import ModelCopy, is_generator
from .namespace import Globals
from .sealing import Sealed, why_sealed

_LIBRARIES = {"torch", "flowroute", "numpy", "einops", *sys.stdlib_module_names}
_MARKERS = (object, torch.dtype, torch.layout, torch.memory_format)
_NOT_WATCHED = (nn.Module, Tensor, tuple, MethodType, functools.partial)


class TreeCopy(ModelCopy):
    """Each module has one copy, without hooks. Closures and globals lead to the copies too.

    `tensor` makes the copy of a module's own tensor. `refuse` is called with the reason when the
    copy does something that reaches past it. Without `own_globals`, the user's functions see their
    real globals.
    """

    def __init__(
        self,
        root: nn.Module,
        tensor: Callable[[Tensor], Tensor],
        refuse: Callable[[str], NoReturn],
        *,
        own_globals: bool = True,
    ) -> None:
        super().__init__(lambda other, _: other)
        self.originals = dict(root.named_modules())
        self.modules = {path: object.__new__(type(x)) for path, x in self.originals.items()}
        self.running = ""  # the path of the module whose method is running
        self.packages: set[str] = set()  # of the globals that the user's functions have read
        self.markers: dict[int, Any] = {}  # those globals that `is` may compare a value to, by id
        self.links: set[tuple[str, str]] = set()  # from a module to one whose state it can reach
        self._refuse = refuse
        self._globals = Globals(self._read_global, refuse) if own_globals else None
        # By id, what a forward may change in place, with the path and the attribute that lead to it
        self._holders: dict[int, tuple[str, str, Any]] = {}
        self._homes = {id(module): path for path, module in self.originals.items()}
        for path, module in self.originals.items():
            self._remember(module, self.modules[path])
            for x in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
                if isinstance(x, Tensor) and id(x) not in self._copies:
                    self._remember(x, tensor(x))
        members = functools.cache(_members_of)
        for path, module in self.originals.items():
            self._fill(path, members(type(module)) | vars(module))  # type: ignore[arg-type]
        self._n_own_holders = len(self._holders)  # the others come when a function reads a global

    def _fill(self, path: str, members: dict[str, Any]) -> None:
        state, original = vars(self.modules[path]), self.originals[path]
        for name, value in members.items():
            self._place = path, name
            if name in HOOKS:
                state[name] = type(value)()
                self.value(tuple(value.values()))  # for their links
            elif name in vars(original):
                state[name] = self.value(value)
            elif type(value) is FunctionType:
                state[name] = self._method(path, value)
            elif (own := self.value(getattr(original, name))) is not getattr(original, name):
                state[name] = own  # a static method, or state that the class keeps
        state.pop("_compiled_call_impl", None)

    def _method(self, path: str, function: FunctionType) -> MethodType:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            outer, self.running = self.running, path
            try:
                self._place = path, function.__name__
                self._holders.setdefault(id(type(module)), (*self._place, type(module)))
                return self.value(function)(module, *args, **kwargs)
            finally:
                self.running = outer

        return MethodType(functools.update_wrapper(call, function), self.modules[path])

    def value(self, value: Any, *depth: int) -> Any:
        if id(value) in self._homes and self._place[1] != "_modules":
            self.links.add((self._place[0], self._homes[id(value)]))
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if self._globals is not None and issubclass(type(value), ModuleType):
            return self._remember(value, self._globals.view_of(value))
        if value is sys.stdout or value is sys.stderr:  # as for any `print`
            return value
        if reason := why_sealed(value):
            return self._remember(value, Sealed(functools.partial(self._refuse, reason)))
        if type(value) is FunctionType:
            return self._function(value) if is_users(value) else value
        if type(value) is MethodType:
            return MethodType(self.value(value.__func__), self.value(value.__self__, *depth))
        new = super().value(value, *depth)
        if new is not value and not isinstance(new, _NOT_WATCHED):
            self._holders[id(new)] = *self._place, self._remember(value, new)
            if type(value) in (list, dict, set):
                self._homes[id(value)] = self._place[0]
        elif new is value and _is_shared_state(value):
            self._holders[id(value)] = *self._place, value
        return new

    def holds(self, container: Any) -> bool:
        """Whether it is the copy of an attribute, or of a global."""
        return id(container) in self._holders

    def _read_global(self, name: str, value: Any) -> Any:
        home = (
            value.__name__
            if type(value) is ModuleType
            else type(getattr(value, "__self__", value)).__module__
        )
        self.packages.add(home.partition(".")[0])
        if isinstance(value, enum.EnumType):
            self.markers |= {id(x): x for x in list[Any](value)}
        elif type(value) in _MARKERS or isinstance(value, enum.Enum):
            self.markers[id(value)] = value
        self._place = self.running, name
        return self.value(value)

    def assigned_globals(self) -> list[str]:
        return [] if self._globals is None else self._globals.assigned()

    def watch(self) -> None:
        """Note what the attributes hold now, for `changes`."""
        self._watched = [(*place, _contents(place[2])) for place in self._holders.values()]
        self._attributes = {path: dict(vars(x)) for path, x in self.modules.items()}

    def changes(self) -> Iterator[tuple[str, str]]:
        """The path and the name of each attribute that has changed since, but for `training`."""
        for path, before in self._attributes.items():
            now = vars(self.modules[path])
            before["training"] = now["training"]
            if not _are_identical(before.values(), now.values()):
                names = (k for k in before | now if before.get(k, self) is not now.get(k, self))
                yield from ((path, name) for name in names)
        yield from _changed(self._watched)

    def changed_globals(self) -> Iterator[tuple[str, str]]:
        return _changed(self._watched[self._n_own_holders :])

    def _function(self, function: FunctionType) -> FunctionType:
        scope, cells = function.__globals__, function.__closure__ or ()
        if self._globals is not None:
            scope = self._globals.namespace_for(scope)
        elif not cells:
            return function
        own_cells = tuple(CellType() for _ in cells)
        new = FunctionType(function.__code__, scope, closure=own_cells)
        self._remember(function, functools.update_wrapper(new, function))
        new.__defaults__ = self.value(function.__defaults__)
        new.__kwdefaults__ = function.__kwdefaults__
        for own, cell in zip(own_cells, cells, strict=True):
            if cell != CellType():  # else the variable has no value yet
                own.cell_contents = self.value(cell.cell_contents)
                self._holders[id(own)] = *self._place, own
        return new


def is_users(function_or_class: Any) -> bool:
    return package_of(function_or_class) not in _LIBRARIES


def _members_of(cls: type) -> dict[str, Any]:
    """The methods and plain values that the user gave a class."""
    names = {name for base in cls.__mro__ if is_users(base) for name in vars(base)}
    found = {name: inspect.getattr_static(cls, name) for name in sorted(names) if name[:2] != "__"}
    kinds = FunctionType, staticmethod
    return {k: x for k, x in found.items() if type(x) in kinds or not hasattr(x, "__get__")}


def _is_shared_state(value: Any) -> bool:
    """A class, or an object that the copy shares with the model. It can at least be watched."""
    if isinstance(value, type):
        return is_users(value)
    return type(value) is SimpleNamespace or (is_users(type(value)) and hasattr(value, "__dict__"))


def _changed(watched: list[tuple[str, str, Any, Any]]) -> Iterator[tuple[str, str]]:
    for path, name, holder, contents in watched:
        now = _contents(holder)
        if not (now == contents if type(now) is bytes else _are_identical(contents, now)):
            yield path, name


def _contents(holder: Any) -> Any:
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if isinstance(holder, (list, set, collections.deque)):
        return list(holder)
    if type(holder) is CellType:
        return [holder.cell_contents]
    if isinstance(holder, type):
        return [x for name, x in vars(holder).items() if not name.startswith("__")]
    if is_instance(holder, "numpy", "ndarray"):
        return holder.tobytes()
    return pickle.dumps(holder) if is_generator(holder) else _contents(attributes_of(holder))


def _are_identical(a: Collection[Any], b: Collection[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
