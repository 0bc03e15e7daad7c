"""Refusing weights that were saved with the same branches in another order.

A state dict has the branches by name, but a router's rows by position. The order goes into the
state dict's metadata, and not under a key, so that the keys stay those of the weights alone.
"""

from typing import Any

from torch import nn

from .._torch import children_of, note_in_metadata, unwrap
from ..errors import FlowError
from .options import keys_of
from .routed import Routed

_ORDER = "branch_order"


class HasBranches(Routed):
    """A module with a `router` and `branches`: a switch or a gate."""

    router: Any
    branches: Any

    def called_parts(self) -> dict[str, nn.Module]:
        if not isinstance(self.branches, (nn.ModuleList, nn.ModuleDict)):
            return {}
        return {f"branches.{key}": x for key, x in children_of(self.branches).items()}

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
    return [key for key in keys_of(module.branches) if isinstance(key, str)]


def order_of_keys(keys: list[str]) -> list[str]:
    """Formats 1 and 2 have only this, which leaves out a branch with no weights."""
    return list(dict.fromkeys(key.split(".")[1] for key in keys if key.startswith("branches.")))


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
