"""Constants and defaults as a flow keeps them: each tensor is a buffer, also inside a container."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .._torch import pytree
from ..errors import FlowError, kind_of


class Container(nn.Module):
    """Stands for a tuple, list or dict with tensors. Its buffers are named after their places."""

    _may_be_unsaved = True

    def __init__(self, value: Any) -> None:
        super().__init__()
        places, structure = pytree.tree_flatten_with_path(value)
        leaves = [leaf for _, leaf in places]
        self._names: dict[int, str] = {}  # by leaf
        for number, (path, leaf) in enumerate(places):
            if isinstance(leaf, Tensor):
                name = "_".join(["item", *re.findall(r"\w+", pytree.keystr(path))])
                while hasattr(self, name):
                    name += "_"
                self.register_buffer(name, owned(leaf, name))
                self._names[number], leaves[number] = name, None
        self._shell = pytree.tree_unflatten(leaves, structure)

    def value(self) -> Any:
        leaves, structure = pytree.tree_flatten(self._shell)
        for number, name in self._names.items():
            leaves[number] = getattr(self, name)
        return pytree.tree_unflatten(leaves, structure)

    def __getitem__(self, key: Any) -> Any:
        return self.value()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.value()

    def __len__(self) -> int:
        return len(self._shell)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Formats 1 and 2 left these tensors to the program that builds the flow.
        if any(prefix + name in state for name in self._names.values()):
            super()._load_from_state_dict(state, prefix, *args)


def owned(value: Any, name: str) -> Any:
    """The member for a constant or a default. Its tensors are out of the caller's reach."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return Container(value) if has_tensors(value, name) else value


def reassigned(value: Any, name: str) -> Any:
    """What takes the place of a `Container` on assignment."""
    if isinstance(value, nn.Module | nn.Parameter):
        return value
    has_tensors(value, name)  # for its refusals
    return Container(value)


def value_of(holder: Any, name: str) -> Any:
    """What a node gets of this member."""
    member = getattr(holder, name)
    return member.value() if type(member) is Container else member


def has_tensors(value: Any, name: str) -> bool:
    """Refuses a value with any that could not be saved, moved or trained where they are."""
    leaves = pytree.tree_leaves(value)
    for leaf in leaves:
        if isinstance(leaf, (nn.Parameter, nn.Module)) and leaf is not value:
            raise FlowError(
                f"{name!r} holds {kind_of(leaf)}, which would not be trained there. Add a "
                "parameter with .parameter() and a module as a node, or pass plain tensors."
            )
        if any(isinstance(x, Tensor) for x in pytree.tree_leaves(_fields_of(leaf))):
            raise FlowError(
                f"{name!r} holds tensors in {kind_of(leaf)}, where they would not be saved or "
                "moved with the flow. Use a tuple, a named tuple, a list or a dict."
            )
    return any(isinstance(leaf, Tensor) for leaf in leaves)


def _fields_of(leaf: Any) -> list[Any]:
    if isinstance(leaf, nn.Module | type):
        return []
    if dataclasses.is_dataclass(leaf):
        return [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    if isinstance(leaf, SimpleNamespace):
        return list(vars(leaf).values())
    if isinstance(leaf, Mapping):
        return list(leaf.values())
    return list(leaf) if isinstance(leaf, tuple | list | set | frozenset) else []
