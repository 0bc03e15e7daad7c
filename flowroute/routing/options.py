"""Checking the arguments that a switch is built with."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from .._callables import as_module
from .._torch import unwrap
from ..errors import FlowError, kind_of
from .choice import Key
from .stacked import StackedBranches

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


def keys_of(container: nn.Module) -> list[Key]:
    """The names of the branches in a dict, and else their numbers."""
    if isinstance(container, nn.ModuleDict):
        return list(container.keys())
    container = unwrap(container)
    return list(getattr(container, "_branch_names", None) or range(len(container)))


def _check_branch_name(name: object, container: nn.ModuleDict) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise FlowError(
            f"{name!r} can't name a branch. Use a string that is not empty and has no '.', or "
            "pass the branches as a list."
        )
    if hasattr(container, name):
        raise FlowError(f"The branch name {name!r} is taken by nn.ModuleDict. Choose another.")


def keyword_lists(
    per_row: Iterable[str], whole: Iterable[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    per_row, whole = _names(per_row, "per_row"), _names(whole, "whole")
    for name in per_row:
        if name in whole:
            raise FlowError(f"{name!r} is in both `per_row` and `whole`. List it in one of them.")
    return per_row, whole


def _names(names: Iterable[str], option: str) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    for name in listed:
        if not isinstance(name, str):
            raise FlowError(f"`{option}` holds {kind_of(name)}. List the keywords' names.")
    return tuple(dict.fromkeys(listed))


def check_row_dims(row_dims: int) -> None:
    if not isinstance(row_dims, int) or isinstance(row_dims, bool) or row_dims == 0:
        raise FlowError(
            f"row_dims is {row_dims!r}. Use 1 to route samples, 2 for the tokens of [B, T, D], or "
            "-1 for all dimensions but the last."
        )
