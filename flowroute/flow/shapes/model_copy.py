"""A copy of a model to try things on, which shares no state that a forward pass may change.

A deep copy would copy the weights, and whatever else a module refers to, such as its trainer.
"""

import collections
import copy
import functools
import operator
import random
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import HOOKS, children_of, unwrap

_REACH = 2  # how many plain objects deep to copy. A trainer leads to everything.
EXAMPLE_REACH = 8
_SEQUENCES = (list, set, collections.deque)
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


class ModelCopy:
    """A module gets a twin for each place that it stands in, so that each twin has one path."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}  # the original, to keep its id, and the twin
        self.views: Mapping[int, nn.Module] = {}  # to copy in the place of the module with this id
        self.reach = _REACH

    def tensor(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def stand_in(self, module: nn.Module) -> nn.Module | None:
        """What takes the place of a module that can't have a twin."""
        raise NotImplementedError

    def instrument(self, twin: nn.Module, original: nn.Module, path: str | None) -> None:
        """Finish a twin. It has no path if only an attribute or a closure refers to it."""
        raise NotImplementedError

    def module(self, module: nn.Module, path: str | None) -> nn.Module:
        module = unwrap(module)
        module = self.views.get(id(module), module)
        if (stand_in := self.stand_in(module)) is not None:
            return stand_in
        twin: nn.Module = object.__new__(type(module))
        self._made[id(module)] = module, twin
        state, children = vars(twin), dict[str, Any]()
        state.update(vars(module), _modules=children, _compiled_call_impl=None)
        for name, child in children_of(module).items():
            if path is None or child is None:
                children[name] = self.value(child)
            else:
                children[name] = self.module(child, below(path, name))
        for name, value in vars(module).items():
            if name in HOOKS:
                state[name] = value.copy()
            elif name not in ("_modules", "_compiled_call_impl"):
                state[name] = self.value(value)
        self.instrument(twin, module, path)
        return twin

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in (bool, int, float, str) or value is None:
            return value
        if kind in _MAPPINGS and not value:
            return value.copy()
        if id(value) in self._made:
            return self._made[id(value)][1]
        if isinstance(value, nn.Module):
            return self.module(value, None)
        if isinstance(value, Tensor):
            return self._remember(value, self.tensor(value))
        if kind in _MAPPINGS:
            return self._fill(self._remember(value, value.copy()), value)
        if kind is list:
            twin = self._remember(value, [])
            twin += map(self.value, value)
            return twin
        if kind in _SEQUENCES:
            return self._remember(value, value.copy())
        if kind is tuple:
            items = tuple(map(self.value, value))
            return value if all(map(operator.is_, items, value)) else items
        if kind is MethodType:
            return MethodType(value.__func__, self.value(value.__self__))
        if kind is functools.partial:
            args, keywords = self.value(value.args), self.value(value.keywords)
            return functools.partial(self.value(value.func), *args, **keywords)
        if is_generator(value):
            return self._remember(value, copy.deepcopy(value))
        return self._function(value) if kind is FunctionType else self._object(value)

    def _fill(self, twin: Any, mapping: Any) -> Any:
        items = [(self.value(key), self.value(item)) for key, item in mapping.items()]
        twin.clear()
        twin.update(items)
        return twin

    def _object(self, value: Any) -> Any:
        """A user's plain object, such as a cache of keys and values."""
        cls: Any = type(value)
        package = cls.__module__.partition(".")[0]
        is_foreign = package in sys.stdlib_module_names or package in ("torch", "flowroute")
        is_container = cls.__new__ in (dict.__new__, list.__new__) and not isinstance(
            value, collections.OrderedDict
        )
        is_plain = (cls.__new__ is object.__new__ or is_container) and not hasattr(cls, "__del__")
        if not self.reach or not (cls is SimpleNamespace or (is_plain and not is_foreign)):
            return value
        attributes = attributes_of(value)
        if not attributes and not is_container and cls is not SimpleNamespace:
            return value  # it may be a marker, known by its identity
        twin = self._remember(value, cls.__new__(cls))
        self.reach -= 1
        twins = {name: self.value(x) for name, x in attributes.items()}
        if isinstance(value, dict):
            dict.update(twin, self._fill({}, value))
        elif isinstance(value, list):
            list.extend(twin, map(self.value, value))
        self.reach += 1
        is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        if is_frozen and all(twins[name] is x for name, x in attributes.items()):
            return self._remember(value, value)  # nothing in it can change
        for name, x in twins.items():
            object.__setattr__(twin, name, x)
        return twin

    def _function(self, function: FunctionType) -> Callable[..., Any]:
        """The same code, over twins of the variables of its closure and of its mutable globals."""
        if (function.__module__ or "").partition(".")[0] == "torch":
            return function
        scope = function.__globals__
        stateful = (nn.Module, *_SEQUENCES, *_MAPPINGS)
        used = [
            name for name in function.__code__.co_names if isinstance(scope.get(name), stateful)
        ]
        scope = dict(scope) if used else scope
        cells = tuple(CellType() for _ in function.__closure__ or ())
        twin = self._remember(function, FunctionType(function.__code__, scope, closure=cells))
        vars(twin).update(vars(function))
        twin.__defaults__ = self.value(function.__defaults__)
        twin.__kwdefaults__ = self.value(function.__kwdefaults__)
        for name in used:
            scope[name] = self.value(scope[name])
        for cell, source in zip(cells, function.__closure__ or (), strict=True):
            if source != CellType():  # else the variable has no value yet
                cell.cell_contents = self.value(source.cell_contents)
        return twin  # type: ignore[no-any-return]

    def _remember(self, original: Any, twin: Any) -> Any:
        self._made[id(original)] = original, twin
        return twin


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__`, and those in its slots."""
    members = (x for cls in type(value).__mro__ for x in vars(cls).values())
    slots = [
        x.__name__ for x in members if type(x) is MemberDescriptorType and x.__name__[:2] != "__"
    ]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | dict(
        getattr(value, "__dict__", {})
    )


def is_generator(value: object) -> bool:
    """Of random numbers: Python's, numpy's or torch's."""
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "uniform")
    return is_numpys or type(value) in (random.Random, torch.Generator)
