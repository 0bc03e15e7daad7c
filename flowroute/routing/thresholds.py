"""A condition's `threshold`: one number, or a buffer with a number for each exit of a cascade.

One number is a plain attribute, and so stays out of the `state_dict`, where it never was.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, count_of
from ..interop.transformers import RestoresMissing
from ..interop.wrappers import active_module


class HasThreshold(RestoresMissing):
    """With a threshold for each exit, its `forward` answers for all of them: [rows, exits - 1]."""

    threshold: Any
    _own_options = frozenset({"threshold"})

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "threshold":
            before = self._buffers.get(name)
            if is_per_exit(value):
                value = _as_buffer(value, before)
                if before is None:
                    vars(self).pop(name, None)
                    self.register_buffer(name, value)
            elif before is not None:
                del self.threshold
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The buffer follows the device alone. In bfloat16, 0.998 would become 0.996."""
        before = self._buffers.get("threshold")
        super()._apply(fn, recurse)
        if before is not None:
            after = self.threshold
            self._buffers["threshold"] = (
                after.float() if before.is_meta else before.to(after.device)
            )
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """A cascade that was calibrated loads into one that was built with a single number."""
        saved = state.get(f"{prefix}threshold")
        if isinstance(saved, Tensor) and is_per_exit(saved) and "threshold" not in self._buffers:
            self.threshold = saved.clone()
        super()._load_from_state_dict(state, prefix, *args)


def is_per_exit(threshold: Any) -> bool:
    is_vector = getattr(threshold, "ndim", 0) > 0 and not isinstance(threshold, nn.Parameter)
    return is_vector or isinstance(threshold, (list, tuple))


def _as_buffer(values: Any, before: Tensor | None) -> Tensor:
    if isinstance(values, Tensor):
        buffer = values.float()
    else:
        try:  # never on the meta device, where the values would be lost
            device = "cpu" if before is None or before.is_meta else before.device
            buffer = torch.tensor(values, dtype=torch.float32, device=device)
        except (TypeError, ValueError, RuntimeError):
            buffer = None
    if buffer is None or buffer.ndim != 1 or (buffer is not values and buffer.isnan().any()):
        raise FlowError(
            f"threshold is {values!r}. Pass a number, or a list with a number for each exit but "
            "the last."
        )
    return buffer


def thresholds_of(condition: nn.Module) -> Tensor | None:
    """[exits - 1], if the condition has a threshold for each exit."""
    condition = active_module(condition)
    return condition._buffers.get("threshold") if isinstance(condition, HasThreshold) else None


def require_thresholds_for(condition: nn.Module, n_exits: int) -> None:
    thresholds = thresholds_of(condition)
    if thresholds is not None and len(thresholds) != n_exits - 1:
        raise FlowError(
            f"`until` has {count_of(len(thresholds), 'threshold')}, and the cascade has "
            f"{count_of(n_exits, 'exit')}. Pass {n_exits - 1}: the last exit needs none, and "
            "neither does a stage without a head."
        )
