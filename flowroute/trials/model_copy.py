"""A copy of a model to try things on, which shares no state that a forward pass may change.

`copy.deepcopy` would follow a reference to a trainer as far as it leads, run the `__getstate__` of
all that it meets, and give a module one copy for all of its places.
"""

import argparse
import collections
import copy
import functools
import operator
import random
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._modules import below
from ..interop.pytorch import HOOKS, children_of, unwrap
from ..routing.objects import attributes_of
from ..routing.streams import flatten, unflatten

# How many plain objects deep to copy: in a module's attributes, and in an example
_DEPTH, _EXAMPLE_DEPTH = 2, 8
_LARGEST_ARRAY = 1 << 24  # bytes. A larger numpy array is likely a data set, and is shared.
_ATOMS = frozenset([bool, int, float, str, type(None)])
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_CONTAINERS = frozenset([*_DICTS, list, set, collections.deque])


class Place(NamedTuple):
    path: str | None  # None for a module that is no child, but that an attribute refers to
    original: nn.Module
    copy: nn.Module


class ModelCopy:
    """Copies modules and their attributes. A function is copied if it refers to a module.

    A module gets a copy for each place that it stands in, so that each copy has one path.
    """

    def __init__(
        self,
        copy_tensor: Callable[[Tensor, bool], Any],
        substitute: Callable[[nn.Module], nn.Module] = lambda module: module,
    ) -> None:
        """`copy_tensor` is told whether the tensor lies in a plain object, such as a trainer.

        `substitute` gives the module to copy in the place of another.
        """
        self.places: list[Place] = []
        self._copy_tensor, self._substitute = copy_tensor, substitute
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original, to keep its id, and the copy
        self._originals: dict[int, tuple[Any, Any]] = {}  # the same, by the id of the copy

    def module(self, module: nn.Module, path: str | None = "") -> nn.Module:
        original = self._substitute(unwrap(module))
        if isinstance(original, torch.jit.ScriptModule):  # its state is in C++
            return copy.deepcopy(original)
        new: nn.Module = self._remember(original, object.__new__(type(original)))
        children = {
            name: self.value(x) if path is None or x is None else self.module(x, below(path, name))
            for name, x in children_of(original).items()
        }
        state = vars(original) | {"_modules": None, "_compiled_call_impl": None}
        # A hook that is a method of a plain object still reports to that very object.
        state = {k: self.value(x, 0 if k in HOOKS else _DEPTH) for k, x in state.items()}
        vars(new).update(state, _modules=children)
        if hasattr(type(original), "__slots__"):
            for name in (attributes := attributes_of(original)).keys() - state.keys():
                object.__setattr__(new, name, self.value(attributes[name]))
        self.places.append(Place(path, original, new))
        return new

    def example(self, example: Any) -> Any:
        leaves, structure = flatten(example)
        return unflatten([self.value(leaf, _EXAMPLE_DEPTH) for leaf in leaves], structure)

    def value(self, value: Any, depth: int = _DEPTH) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if kind in _CONTAINERS:
            return self._filled(value.copy(), value, depth) if value else value.copy()
        if isinstance(value, nn.Module):
            return self.module(value, None)
        if isinstance(value, Tensor):
            return self._remember(value, self._copy_tensor(value, depth < _DEPTH))
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = [self.value(item, depth) for item in value]
            return value if all(map(operator.is_, items, value)) else tuple.__new__(kind, items)
        if kind is FunctionType:
            return self._with_copied_modules(value)
        if kind is MethodType:
            return MethodType(value.__func__, self.value(value.__self__, depth))
        if kind is functools.partial:
            function, args, keywords = self.value((value.func, value.args, value.keywords), depth)
            return functools.partial(function, *args, **keywords)
        is_array = kind is getattr(sys.modules.get("numpy"), "ndarray", None)
        if is_array and value.nbytes <= _LARGEST_ARRAY and value.flags.writeable:
            return self._remember(value, value.copy(order="K"))
        if kind is RemovableHandle:  # a lazy module removes its own hook, which must be the copy's
            handle = self._remember(value, object.__new__(kind))
            handle.__setstate__(self.value(value.__getstate__(), 0))
            return handle
        if is_generator(value):
            return self._remember(value, copy.deepcopy(value))
        return self._object(value, depth - 1) if depth and _is_plain(kind) else value

    def _with_copied_modules(self, function: FunctionType) -> FunctionType:
        """Its variables that hold modules get copies. It shares all others with the original."""
        if (function.__module__ or "").partition(".")[0] == "torch":
            return function
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        names = [name for name in code.co_names if _holds_module(scope.get(name))]
        own_cells = tuple(CellType() if _holds_module(cell) else cell for cell in cells)
        defaults, keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        if not names and not any(map(_holds_module, (*cells, *defaults, *keywords.values()))):
            return function

        def own(value: Any) -> Any:
            return self.value(value) if _holds_module(value) else value

        new = FunctionType(code, dict(scope) if names else scope, closure=own_cells)
        self._remember(function, functools.update_wrapper(new, function))
        new.__globals__.update({name: own(scope[name]) for name in names})
        new.__defaults__ = tuple(map(own, defaults))
        new.__kwdefaults__ = {name: own(x) for name, x in keywords.items()}
        for own_cell, cell in zip(own_cells, cells, strict=True):
            if own_cell is not cell:
                own_cell.cell_contents = own(cell.cell_contents)
        return new

    def _object(self, value: Any, depth: int) -> Any:
        """A user's plain object, such as a cache of keys and values."""
        cls: Any = type(value)
        attributes = attributes_of(value)
        if not attributes and not isinstance(value, (dict, list, SimpleNamespace)):
            return value  # it may be a marker, known by its identity
        new = self._filled(cls.__new__(cls), value, depth)
        copies = {name: self.value(x, depth) for name, x in attributes.items()}
        is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        if is_frozen and all(copies[name] is x for name, x in attributes.items()):
            return self._remember(value, value)  # nothing in it can change
        for name, x in copies.items():
            object.__setattr__(new, name, x)
        return new

    def _filled(self, new: Any, value: Any, depth: int) -> Any:
        """`new`, with copies of the items of `value`, if that is a container."""
        self._remember(value, new)
        if isinstance(value, dict):
            base: Any = collections.OrderedDict if type(new) is collections.OrderedDict else dict
            base.clear(new)
            base.update(
                new, [(self.value(k, depth), self.value(x, depth)) for k, x in value.items()]
            )
        elif isinstance(value, list):
            list.__init__(new, [self.value(item, depth) for item in value])
        elif isinstance(value, (set, collections.deque)):
            new.clear()
            fill = new.update if isinstance(value, set) else new.extend
            fill(self.value(item, depth) for item in value)
        return new

    def original_of(self, value: Any) -> Any:
        """The value itself, if it is no copy."""
        return self._originals.get(id(value), (value,))[0]

    def _remember(self, original: Any, new: Any) -> Any:
        self._copies[id(original)] = self._originals[id(new)] = original, new
        return new


def _holds_module(value: Any) -> bool:
    """Whether it is a module, a module's method, or a cell or a container with one of those."""
    if type(value) is CellType:
        return value != CellType() and _holds_module(value.cell_contents)  # it may be empty
    items = value.values() if type(value) is dict else [value]
    items = value if type(value) in (list, tuple) else items
    return any(isinstance(x.__self__ if type(x) is MethodType else x, nn.Module) for x in items)


def _is_plain(cls: Any) -> bool:
    """Whether it is a user's class whose attributes and items are all of its state."""
    package = cls.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "numpy", "flowroute"):
        return cls in (SimpleNamespace, argparse.Namespace)
    is_built_plainly = cls.__new__ in (object.__new__, dict.__new__, list.__new__)
    is_ordered = issubclass(cls, collections.OrderedDict)
    return is_built_plainly and not is_ordered and not hasattr(cls, "__del__")


def is_generator(value: object) -> bool:
    """Of random numbers: Python's, numpy's or torch's."""
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "uniform")
    return is_numpys or type(value) in (random.Random, torch.Generator)
