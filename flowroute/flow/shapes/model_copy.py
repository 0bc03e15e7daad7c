"""A copy of a model to try things on, which shares no state that a forward pass may change.

`copy.deepcopy` would follow a reference to a trainer as far as it leads, run the `__getstate__` of
all that it meets, and give a module one copy for all of its places.
"""

import collections
import copy
import functools
import operator
import random
import sys
from collections.abc import Callable
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import HOOKS, children_of, unwrap
from ...routing.streams import flatten, unflatten

# How many plain objects deep to copy: in a module's attributes, and in an example
_DEPTH, _EXAMPLE_DEPTH = 2, 8
_ATOMS = frozenset([bool, int, float, str, type(None)])
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_CONTAINERS = frozenset([*_DICTS, list, set, collections.deque])


class Place(NamedTuple):
    path: str | None  # None for a module that is no child, but that an attribute refers to
    original: nn.Module
    copy: nn.Module


class ModelCopy:
    """Copies modules and their attributes. Functions, and so their closures, are shared.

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
        if kind is tuple:
            items = tuple(self.value(item, depth) for item in value)
            return value if all(map(operator.is_, items, value)) else items
        if kind is MethodType:
            return MethodType(value.__func__, self.value(value.__self__, depth))
        if kind is functools.partial:
            function, args, keywords = self.value((value.func, value.args, value.keywords), depth)
            return functools.partial(function, *args, **keywords)
        if is_generator(value):
            return self._remember(value, copy.deepcopy(value))
        return self._object(value, depth - 1) if depth and _is_plain(kind) else value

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
        """`new`, with copies of the items of `value`, if that is a dict or a list."""
        self._remember(value, new)
        if isinstance(value, dict):
            base: Any = collections.OrderedDict if type(new) is collections.OrderedDict else dict
            base.clear(new)
            base.update(
                new, [(self.value(k, depth), self.value(x, depth)) for k, x in value.items()]
            )
        elif isinstance(value, list):
            list.__init__(new, [self.value(item, depth) for item in value])
        return new

    def _remember(self, original: Any, new: Any) -> Any:
        self._copies[id(original)] = original, new
        return new


def _is_plain(cls: Any) -> bool:
    """Whether it is a user's class whose attributes and items are all of its state."""
    package = cls.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "flowroute"):
        return cls is SimpleNamespace
    is_built_plainly = cls.__new__ in (object.__new__, dict.__new__, list.__new__)
    is_ordered = issubclass(cls, collections.OrderedDict)
    return is_built_plainly and not is_ordered and not hasattr(cls, "__del__")


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__`, and those in its slots."""
    members = (x for cls in type(value).__mro__ for x in vars(cls).values())
    slots = [x.__name__ for x in members if type(x) is MemberDescriptorType]
    filled = {x: getattr(value, x) for x in slots if x[:2] != "__" and hasattr(value, x)}
    return filled | dict(getattr(value, "__dict__", {}))


def is_generator(value: object) -> bool:
    """Of random numbers: Python's, numpy's or torch's."""
    is_numpys = type(value).__module__.startswith("numpy.random") and hasattr(value, "uniform")
    return is_numpys or type(value) in (random.Random, torch.Generator)
