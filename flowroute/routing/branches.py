"""The branches of a switch or a gate: their container, their names, and their saved order.

A state dict has the branches by name, but a router's rows by position. So weights that were saved
with the branches in another order are refused. The order goes into the state dict's metadata, and
not under a key, so that the keys stay those of the weights alone.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from .._callables import as_module
from .._peft import active_module
from .._torch import children_of, note_in_metadata
from ..errors import FlowError, kind_of
from .choice import Key
from .routed import Routed
from .router_traits import traits_of

_ORDER = "branch_order"


class StackedBranches(nn.Module):
    """Branches that one module holds and runs together, as a `GroupedMLP` does.

    `len` is the number of branches. `forward(x, index, weight, keep)` takes `x` [T, dim] and the
    rest as [T, k] or None, refuses a bad index, and gives idle branches zero gradients.
    """

    _branch_names: tuple[str, ...] | None = None

    def name_branches(self, names: Iterable[str]) -> None:
        """Keep the names that the branches had in a dict, for routers, records and pictures."""
        self._branch_names = tuple(names)

    def require_resizable(self) -> None:
        """Refuse if `only` would not work."""
        raise FlowError(f"Its {type(self).__name__} can't lose a branch. Use a GroupedMLP.")

    def only(self, numbers: list[int]) -> "StackedBranches":
        """A copy with these branches alone, and the same hooks. This module stays as it is."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError


# Any, since a type checker takes a mix of modules and functions for `object`.
Branches = Iterable[Any] | Mapping[str, Any] | nn.ModuleDict | StackedBranches


def branch_container(branches: Branches) -> nn.ModuleList | nn.ModuleDict | StackedBranches:
    container: nn.ModuleList | nn.ModuleDict | StackedBranches
    if isinstance(branches, StackedBranches):
        container = branches
    elif isinstance(branches, (Mapping, nn.ModuleDict)):
        container = nn.ModuleDict()
        for name, branch in branches.items():
            _check_branch_name(name, container)
            container[str.__str__(name)] = as_module(branch, f"Branch {name!r}")
    elif isinstance(branches, Iterable) and not isinstance(branches, (nn.Sequential, set, str)):
        container = nn.ModuleList(as_module(b, f"Branch {i}") for i, b in enumerate(branches))
    else:
        raise FlowError(
            f"`branches` is {kind_of(branches)}. Pass two or more branches in a list or a dict."
        )
    if len(container) < 2:
        raise FlowError(
            f"Routing needs at least two branches, but got {len(container)}. "
            "Add another, such as nn.Identity()."
        )
    return container


def keys_and_parts(container: nn.Module) -> tuple[Sequence[Key], list[nn.Module]]:
    """The branches' names, or else their numbers, and their modules. Stacked ones have none."""
    if isinstance(container, (nn.ModuleList, nn.ModuleDict)):
        table = children_of(container)
        keys = range(len(table)) if isinstance(container, nn.ModuleList) else list(table)
        return keys, list(table.values())
    container = active_module(container)
    return getattr(container, "_branch_names", None) or range(len(container)), []


def keys_of(container: nn.Module) -> list[Key]:
    return list(keys_and_parts(container)[0])


def _check_branch_name(name: object, container: nn.ModuleDict) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise FlowError(
            f"{name!r} can't name a branch. Use a string that is not empty and has no '.', or "
            "pass the branches as a list."
        )
    if hasattr(container, name):
        raise FlowError(f"The branch name {name!r} is taken by nn.ModuleDict. Choose another.")


class _Names:
    """The branches' names in order. Branches that were given in a list have their numbers."""

    # Unlike a property, this gives way to an attribute of the same name that a subclass sets.
    def __get__(self, module: "HasBranches | None", owner: type) -> list[Key]:
        return self if module is None else module.branch_keys()  # type: ignore[return-value]


class HasBranches(Routed):
    """A module with a `router` and `branches`: a switch or a gate."""

    router: Any
    branches: Any
    names = _Names()

    def called_parts(self) -> dict[str, nn.Module]:
        if not isinstance(self.branches, (nn.ModuleList, nn.ModuleDict)):
            return {}
        return {f"branches.{key}": x for key, x in children_of(self.branches).items()}

    def branch_keys(self) -> list[Key]:
        return keys_of(self._child("branches"))

    def _parts(self) -> list[nn.Module]:
        container = self._child("branches")
        is_listed = isinstance(container, (nn.ModuleList, nn.ModuleDict))
        return list(children_of(container).values()) if is_listed else []

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if names := names_of(self):
            note_in_metadata(destination, prefix, _ORDER, names)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if names_of(self) and "version" in metadata:  # a dict without it may have been rearranged
            keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
            saved = metadata.get(_ORDER) or order_of_keys(keys)
            require_order(self, prefix[:-1], saved, keys)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def names_of(module: HasBranches) -> list[str]:
    return [key for key in module.branch_keys() if isinstance(key, str)]


def order_of_keys(keys: list[str]) -> list[str]:
    """The branches that have weights, in order. Formats 1 and 2 saved no other order."""
    return list(dict.fromkeys(key.split(".")[1] for key in keys if key.startswith("branches.")))


def require_order(module: HasBranches, path: str, saved: list[str], keys: list[str]) -> None:
    """Refuse a `saved` order of branches that differs. `keys` are relative to the module."""
    own = names_of(module)
    if [name for name in saved if name in own] == [name for name in own if name in saved]:
        return
    # A router that has nothing to load, such as a function, is part of today's program.
    matters = any(key.startswith("router.") for key in keys)
    matters |= traits_of(module.router).chooses_by_position
    if matters or not isinstance(module.branches, nn.ModuleDict):
        raise FlowError(
            f"The weights at {path!r} were saved with the branches in the order {saved}, but the "
            f"model has {own}, so rows would go to the wrong ones. Build it in the saved order, "
            "and load again."
        )
