"""Refusing weights that were saved with the same branches in another order.

A state dict has the branches by name, but a router's rows by position. The order goes into the
state dict's metadata, and not under a key, so that the keys stay those of the weights alone.
"""

from typing import Any

from torch import nn

from .._torch import children_of, note_in_metadata, unwrap
from ..errors import FlowError
from .options import keys_of

_ORDER = "branch_order"


class HasBranches(nn.Module):
    """A module with a `router` and `branches`: a switch or a gate."""

    router: Any
    branches: Any

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if names := names_of(self):
            note_in_metadata(destination, prefix, _ORDER, names)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        if names_of(self):
            keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
            saved = metadata.get(_ORDER) or order_of_keys(self, keys, "version" in metadata)
            require_order(self, prefix[:-1], saved, keys)
        super()._load_from_state_dict(state, prefix, metadata, *args)


def names_of(module: HasBranches) -> list[str]:
    return [key for key in keys_of(module.branches) if isinstance(key, str)]


def order_of_keys(module: HasBranches, keys: list[str], is_as_saved: bool) -> list[str]:
    """With no metadata, the order in which the keys come, unless a format has rearranged them."""
    keys = [key.removeprefix("branches.") for key in keys if key.startswith("branches.")]
    branches = children_of(module.branches)
    found = [x for x in dict.fromkeys(key.partition(".")[0] for key in keys) if x in branches]
    if is_as_saved or found == [name for name in branches if name in found]:
        return found
    as_torch_lists_them = [key for x in found for key in branches[x].state_dict(prefix=f"{x}.")]
    return found if keys == as_torch_lists_them != sorted(keys) else []


def require_order(module: HasBranches, path: str, saved: list[str], keys: list[str]) -> None:
    """`keys` are those that are about to be loaded, below the module."""
    own = names_of(module)
    if [name for name in saved if name in own] == [name for name in own if name in saved]:
        return
    # A router that has nothing to load, such as a function, is part of today's program.
    matters = any(key.startswith("router.") for key in keys)
    matters |= hasattr(unwrap(module.router), "_chooses_by_position")
    if matters or not isinstance(module.branches, nn.ModuleDict):
        raise FlowError(
            f"The weights at {path!r} were saved with the branches in the order {saved}, but the "
            f"model has {own}, so rows would go to the wrong ones. Build it in the saved order, "
            "and load again."
        )
