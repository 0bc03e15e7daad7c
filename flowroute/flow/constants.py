"""Constants and defaults as a flow keeps them: each tensor is a buffer, also inside a container."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self

from torch import Tensor, nn

from ..errors import FlowError, kind_of
from ..interop.pytorch import pytree
from ..interop.transformers import RestoresMissing
from ..interop.wrappers import HOOK, fetched


class Container(RestoresMissing):
    """Stands for a tuple, list or dict with tensors. Its buffers are named after their places."""

    _is_blank = False  # its tensors have been on the meta device, and were not loaded since

    def __init__(self, value: Any) -> None:
        super().__init__()
        places, structure = pytree.tree_flatten_with_path(value)
        leaves = [leaf for _, leaf in places]
        self._names: dict[int, str] = {}  # by leaf
        # Sorted, so that the order of a dict does not decide between two names that are alike.
        for number, (path, leaf) in sorted(enumerate(places), key=lambda x: pytree.keystr(x[1][0])):
            if isinstance(leaf, Tensor):
                name = "_".join(["item", *re.findall(r"\w+", pytree.keystr(path))])
                while name in self._names.values():
                    name += "_"
                self.register_buffer(name, owned(leaf, name))
                self._names[number], leaves[number] = name, None
        self._shell = pytree.tree_unflatten(leaves, structure)

    def value(self) -> Any:
        leaves, structure = pytree.tree_flatten(self._shell)
        for number, name in self._names.items():
            leaves[number] = fetched(self, name) if HOOK in self.__dict__ else getattr(self, name)
        return pytree.tree_unflatten(leaves, structure)

    def __getattr__(self, name: str) -> Any:
        fields = getattr(self.__dict__.get("_shell"), "_fields", ())
        if name in fields or name in ("get", "items", "keys", "values"):
            return getattr(self.value(), name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        return self.value()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.value()

    def __len__(self) -> int:
        return len(self._shell)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` keeps the values too, since no `reset_parameters` could bring them back."""
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, after in self.named_buffers():
            self._is_blank |= before[name].is_meta
            if after is not before[name] and not before[name].is_meta:
                after.copy_(before[name])
        return self

    @property
    def may_be_unsaved(self) -> bool:
        """Formats 1 and 2 left these tensors to the program that builds the flow."""
        return not self._is_blank

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        is_saved = any(prefix + name in state for name in self._names.values())
        if is_saved or not self.may_be_unsaved:
            super()._load_from_state_dict(state, prefix, *args)
        self._is_blank &= not is_saved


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
    member = fetched(holder, name) if HOOK in holder.__dict__ else getattr(holder, name)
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
