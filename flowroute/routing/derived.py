"""A key of the `state_dict` that is computed when it is saved, and acted on when it is loaded.

Most loaders fill only the buffers that a model has, so the key is registered as one. But that
buffer is None, and a property gives its value. So it can't go stale after an edit or `to_empty`,
and DDP has nothing to broadcast.
"""

from typing import Any, ClassVar

from torch import Tensor

from ..interop.transformers import MARK
from .routed import Routed


class HasDerivedKey(Routed):
    """A subclass has a property of the name `_derived_key`, which is None if there is no key."""

    _derived_key: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self._buffers[self._derived_key] = None

    def _load_derived(self, saved: Tensor, path: str) -> None:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers[self._derived_key] = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != self._derived_key:
            super().__setattr__(name, value)
        elif hasattr(value, MARK):  # `from_pretrained` loads by assignment, and marks what it found
            self._load_derived(value, type(self).__name__)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (value := getattr(self, self._derived_key)) is not None:
            destination[prefix + self._derived_key] = value

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._buffers[self._derived_key] = None  # accelerate's loaders fill it
        saved = state.pop(prefix + self._derived_key, None)  # formats 1 to 3 lack it
        if saved is not None and not saved.is_meta:
            self._load_derived(saved, prefix[:-1])
        super()._load_from_state_dict(state, prefix, *args)


def is_derived_key(holder: Any, key: str) -> bool:
    """`holder` is the module that `key` is of."""
    return isinstance(holder, HasDerivedKey) and key.rpartition(".")[2] == holder._derived_key
