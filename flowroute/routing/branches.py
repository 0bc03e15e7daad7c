"""The branches of a switch or a gate: their container, their names, and their saved order.

A state dict has the branches by name, but a router's rows by position. So weights that were saved
with the branches in another order are refused. The key `branch_order` holds the order, as a hash
of each name.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import as_module, require_callable
from ..errors import FlowError, kind_of, suggest
from ..interop.pytorch import children_of, shallow_copy, tensor_tables
from ..interop.wrappers import active_copy, active_module
from .choice import Key
from .routed import HasDerivedKey
from .router_traits import BranchChange, cannot_follow, traits_of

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
            check_name(name, container, "branch")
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


def keys_and_parts(container: Any) -> tuple[Sequence[Key], list[nn.Module]]:
    """The branches' names, or else their numbers, and their modules. Stacked ones have none."""
    if isinstance(container, nn.ModuleList):
        return range(len(container._modules)), [*container._modules.values()]
    if isinstance(container, nn.ModuleDict):
        return [*container._modules], [*container._modules.values()]
    container = container if isinstance(container, StackedBranches) else active_module(container)
    return getattr(container, "_branch_names", None) or range(len(container)), []


def keys_of(container: nn.Module) -> list[Key]:
    return list(keys_and_parts(container)[0])


def check_name(name: object, container: nn.Module, role: str) -> None:
    if not isinstance(name, str) or not name or "." in name:
        other = ", or pass the branches as a list" if role == "branch" else ""
        raise FlowError(
            f"{name!r} can't name a {role}. Use a string that is not empty and has no '.'{other}."
        )
    if hasattr(container, name):
        owner = "nn.ModuleDict" if role == "branch" else "nn.Module"
        raise FlowError(f"The {role} name {name!r} is taken by {owner}. Choose another.")


class _Names:
    """The branches' names in order. Branches that were given in a list have their numbers."""

    # Unlike a property, this gives way to an attribute of the same name that a subclass sets.
    def __get__(self, module: "HasBranches | None", owner: type) -> list[Key]:
        return self if module is None else module._branch_keys()  # type: ignore[return-value]


class HasBranches(HasDerivedKey):
    """A module with a `router` and `branches`: a switch or a gate."""

    router: Any
    branches: Any
    names = _Names()
    _derived_key = _ORDER
    # If it was loaded in another order. Only a call shows whether scores choose its branches.
    _fault_if_scored: str | None = None

    def _called_parts(self) -> dict[str, nn.Module]:
        if not isinstance(self.branches, (nn.ModuleList, nn.ModuleDict)):
            return {}
        return {f"branches.{key}": x for key, x in children_of(self.branches).items()}

    def _branch_keys(self) -> list[Key]:
        return keys_of(self._child("branches"))

    def _parts(self) -> list[nn.Module]:
        container = self._child("branches")
        is_listed = isinstance(container, (nn.ModuleList, nn.ModuleDict))
        return list(children_of(container).values()) if is_listed else []

    @property
    def branch_order(self) -> Tensor | None:
        """None unless weights may refer to named branches by position."""
        may_matter = _goes_by_position(self) or traits_of(self.router).passes_choice_on
        if not (names := names_of(self)) or not may_matter:
            return None
        return torch.tensor([_hash_of(name) for name in names], device="cpu")

    def _load_derived(self, saved: Tensor, path: str) -> None:
        names = {_hash_of(name): name for name in names_of(self)}
        fault = _order_fault(self, path, [names.get(x, "?") for x in saved.tolist()])
        if fault and _goes_by_position(self):
            raise FlowError(fault)
        vars(self)["_fault_if_scored"] = fault

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if names_of(self) and "version" in metadata:  # a dict without it may have been rearranged
            own = {
                key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)
            }
            require_order(self, prefix[:-1], own, metadata.get(_ORDER))
        super()._load_from_state_dict(state, prefix, metadata, *args)


def names_of(module: HasBranches) -> list[str]:
    return [key for key in module._branch_keys() if isinstance(key, str)]


def require_order(
    module: HasBranches, path: str, state: dict[str, Any], noted: list[str] | None
) -> None:
    """Refuse the module's own `state` if it has the branches in another order.

    Format 3 has `noted` the order beside the keys. Formats 1 and 2 have only the keys' own order.
    """
    if _ORDER in state and state[_ORDER].dtype.itemsize > 2:  # a cast to 16 bits spoils the hashes
        if not state[_ORDER].is_meta:
            module._load_derived(state[_ORDER], path)
    elif _goes_by_position(module):
        by_key = dict.fromkeys(key.split(".")[1] for key in state if key.startswith("branches."))
        if fault := _order_fault(module, path, noted or list(by_key)):
            raise FlowError(fault)


def _hash_of(name: str) -> int:
    """Part of the stored format. With 24 bits, it survives being averaged in float32."""
    return zlib.crc32(name.encode(errors="backslashreplace")) & 0xFFFFFF


def _goes_by_position(module: HasBranches) -> bool:
    """A router that has nothing to load, such as a function, is part of today's program."""
    parts = module.router.modules() if isinstance(module.router, nn.Module) else ()
    has_state = any(table for part in parts for table in tensor_tables(part))
    is_stacked = not isinstance(module.branches, nn.ModuleDict)
    return has_state or is_stacked or traits_of(module.router).chooses_by_position


def _order_fault(module: HasBranches, path: str, saved: list[str]) -> str | None:
    own = names_of(module)
    if [name for name in saved if name in own] == [name for name in own if name in saved]:
        return None
    return (
        f"The weights at {path!r} were saved with the branches in the order {saved}, but the model "
        f"has {own}, so rows would go to the wrong ones. Build it in the saved order, and load "
        "again."
    )


def with_branch(switch: Any, branch: nn.Module, name: str | None, router: Any) -> nn.Module:
    """A copy of the switch with one more branch. It shares the other branches and the hooks."""
    _require_branches(switch)
    if not is_listed(switch):
        raise FlowError(
            "Its experts are stacked, and a stack can't hold a module. Replace it with a Switch "
            "over experts.to_modules(), add the branch, and stack them again with group_branches."
        )
    children = children_of(switch.branches)
    if isinstance(switch.branches, nn.ModuleList):
        if name is not None:
            raise FlowError("Its branches are a list, and have no names. Leave out `name`.")
        return _changed(switch, [*children.values(), branch], (), router)
    if name is None or (isinstance(name, str) and name in children):
        raise FlowError(f"Its branches are named {list(children)}. Pass a new `name`.")
    return _changed(switch, {**children, name: branch}, (), router)


def without_branch(switch: Any, branch: Key, router: Any) -> nn.Module:
    _require_branches(switch)
    names = [str(key) for key in switch._branch_keys()]
    if isinstance(branch, str) and branch in names:
        number = names.index(branch)
    elif type(branch) is int and 0 <= branch < len(names):
        number = branch
    else:
        remedy = suggest(branch, names) if isinstance(branch, str) else "Count from 0."
        raise FlowError(f"There is no branch {branch!r} among its {len(names)}. {remedy}")
    if not is_listed(switch):
        experts = resizable_stack(switch)
        if "forward" in vars(experts):  # a copy would go on calling the original
            raise FlowError(
                "The `forward` of its experts has been replaced, as accelerate's hooks do. Remove "
                "those first."
            )
        others = [other for other in range(len(names)) if other != number]
        return _changed(switch, experts.only(others), (number,), router)
    kept = {name: x for name, x in children_of(switch.branches).items() if name != names[number]}
    # A list with a gap would renumber its keys, so it becomes a dict with the numbers as names.
    is_list = isinstance(switch.branches, nn.ModuleList) and number == len(kept)
    return _changed(switch, list(kept.values()) if is_list else kept, (number,), router)


def is_listed(switch: HasBranches) -> bool:
    """Whether each branch is a module of its own."""
    return isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict))


def resizable_stack(switch: HasBranches) -> StackedBranches:
    if not isinstance(switch.branches, StackedBranches):
        raise FlowError(
            f"Its experts are wrapped in {kind_of(switch.branches)}. Merge or remove that first."
        )
    switch.branches.require_resizable()
    return switch.branches


def _require_branches(switch: nn.Module) -> None:
    if not isinstance(switch, HasBranches):
        raise FlowError(f"It is {kind_of(switch)}, which has no branches. Name a switch or a gate.")


def _changed(switch: Any, branches: Any, removed: tuple[int, ...], router: Any) -> nn.Module:
    container = branch_container(branches)
    container.training = switch.branches.training
    change = BranchChange(switch._branch_keys(), removed)
    if router is not None:
        require_callable(router, "The router")
    elif hasattr(switch.router, "for_branches") and active_copy(switch.router) is switch.router:
        router = switch.router.for_branches(change)
    elif isinstance(switch.router, nn.Module):
        raise cannot_follow(switch.router)
    else:
        change.keep_numbers()
        router = switch.router
    copy = shallow_copy(switch)
    del copy.router
    copy.router, copy.branches = router, container
    children = children_of(copy)  # the router first, as in a new switch, for the parameters' order
    children |= {name: children.pop(name) for name in list(children) if name != "router"}
    return copy  # type: ignore[no-any-return]
