"""Dataclasses and mappings as containers, though their classes are not registered with torch.

`opened` puts an `Opened` in the place of each such object. That class is a node of torch's pytrees,
and unflattens to an object of the user's class. The object is rebuilt from all of its attributes
and items, without a call of its constructor. So no field is lost, and `__post_init__` runs once.
"""

import enum
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MappingProxyType, MemberDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..interop.dynamo import constant_in_graphs
from ..interop.pytorch import is_instance, pytree
from .columns import is_column, is_table

# A mapping's attributes of these types say something of the mapping, and nothing of a row.
_SETTINGS = (
    *(type(None), int, float, str, bytes, set, frozenset, enum.Enum, type, FunctionType),
    *(torch.dtype, torch.device),
)


class StandIn:
    """Takes the place of a tensor, as a spec does. It is a leaf, even if it is a dataclass."""


class Shell(NamedTuple):
    """All of an object but its children."""

    cls: Any
    names: tuple[str, ...]  # of the attributes that are children
    settings: dict[str, Any]  # the other attributes
    is_own_dict: bool  # it has `self.__dict__ = self`


class Opened:
    """`children` has a dict of the object's items, and then the attributes in `shell.names`."""

    def __init__(self, shell: Shell, children: list[Any]) -> None:
        self.shell, self.children = shell, children

    def labels(self) -> list[str]:
        """How Python gets from the object to each child. A `UserDict` indexes its `data`."""
        indexed = "data" if issubclass(self.shell.cls, UserDict) else None
        return ["", *("" if name == indexed else f".{name}" for name in self.shell.names)]


def is_leaf(value: Any) -> bool:
    """For pytrees, which would take each string of a list for a leaf."""
    return is_column(value) or is_table(value)


def opened(
    tree: Any, is_leaf: Callable[[Any], bool] = is_leaf, holders: tuple[int, ...] = ()
) -> Any:
    """`holders` has the ids of the objects around `tree`. A reference back to one stays a leaf."""
    leaves, structure = pytree.tree_flatten(tree, is_leaf)
    parts = [_opened(leaf, is_leaf, holders) for leaf in leaves]
    if not any(type(part) is Opened for part in parts):
        return tree
    return pytree.tree_unflatten(parts, structure)


def _opened(value: Any, is_leaf: Callable[[Any], bool], holders: tuple[int, ...]) -> Any:
    """An object that holds nothing with rows, such as a configuration, stays as it is."""
    if not _can_be_rebuilt(value) or id(value) in holders:
        return value
    is_own_dict = isinstance(value, dict) and getattr(value, "__dict__", None) is value
    attributes = {} if is_own_dict else attributes_of(value)
    settings = {name: x for name, x in attributes.items() if _is_setting(value, name, x)}
    names = tuple(name for name in attributes if name not in settings)
    parts = [_items_of(value), *(attributes[name] for name in names)]
    children = [opened(part, is_leaf, (*holders, id(value))) for part in parts]
    leaves = pytree.tree_leaves(children, is_leaf)
    # With no rows, lists of strings are empty, and so have no leaves.
    is_empty_batch = not leaves and any(type(x) is not dict or x for x in children)
    if not is_empty_batch and not any(
        isinstance(x, (Tensor, StandIn, list)) or is_column(x) for x in leaves
    ):
        return value
    return Opened(Shell(type(value), names, settings, is_own_dict), children)


def _can_be_rebuilt(value: Any) -> bool:
    """Whether it is a dataclass or a mapping whose attributes and items are all of its state."""
    cls: Any = type(value)
    if isinstance(value, (Tensor, StandIn, nn.Module)):
        return False
    if not hasattr(cls, "__dataclass_fields__") and not isinstance(value, Mapping):
        return False
    is_built_plainly = cls.__new__ is object.__new__ or isinstance(value, (dict, MappingProxyType))
    return is_built_plainly and not hasattr(cls, "__del__")


def _items_of(value: Any) -> dict[Any, Any]:
    """Those that it holds itself. Any other mapping has its items in an attribute."""
    if isinstance(value, dict):
        return dict(_base_of(type(value)).items(value))
    return dict(value) if type(value) is MappingProxyType else {}


def _base_of(cls: type) -> Any:
    return OrderedDict if issubclass(cls, OrderedDict) else dict


def _is_setting(owner: Any, name: str, value: Any) -> bool:
    if name.startswith("__"):  # Python's own, such as the `__orig_class__` of a generic class
        return True
    if hasattr(type(owner), "__dataclass_fields__"):
        return False
    if name == "skip_tensor_conversion":  # a list of keys
        return is_instance(owner, "transformers.feature_extraction_utils", "BatchFeature")
    is_key_list = type(value) in (list, tuple) and is_column(value) and list(value) == list(owner)
    return is_key_list or isinstance(value, _SETTINGS)


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__`, and those in its slots."""
    filled = {x: getattr(value, x) for x in _slots_of(type(value)) if hasattr(value, x)}
    return filled | dict(getattr(value, "__dict__", {}))


@constant_in_graphs
def _slots_of(cls: type) -> tuple[str, ...]:
    members = (x for base in cls.__mro__ for x in vars(base).values())
    slots = [x.__name__ for x in members if type(x) is MemberDescriptorType]
    return tuple(name for name in slots if not name.startswith("__"))


def _rebuilt(children: Iterable[Any], shell: Shell) -> Any:
    cls, (items, *attributes) = shell.cls, children
    if cls is MappingProxyType:
        return MappingProxyType(items)
    new = dict.__new__(cls) if issubclass(cls, dict) else object.__new__(cls)
    for key, item in items.items():
        _base_of(cls).__setitem__(new, key, item)
    if shell.is_own_dict:
        object.__setattr__(new, "__dict__", new)
    for name, attribute in [*zip(shell.names, attributes, strict=True), *shell.settings.items()]:
        object.__setattr__(new, name, attribute)
    return new


def _with_labels(node: Opened) -> tuple[list[Any], Shell]:
    return list(zip(node.labels(), node.children, strict=True)), node.shell


pytree.register_pytree_node(
    Opened, lambda node: (node.children, node.shell), _rebuilt, flatten_with_keys_fn=_with_labels
)
