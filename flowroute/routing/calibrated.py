"""A cascade's thresholds, and whether it still has the weights that they were calibrated on.

A condition's `threshold` is one number, or a buffer with a number for each exit. One number is a
plain attribute, and so stays out of the `state_dict`.

Calibration keeps a sample of every parameter, and each call compares it. No cheaper sign would do:
fused optimizers, moving averages and peft's merge all leave a parameter's version as it was.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, count_of
from ..interop.pytorch import (
    children_of,
    handles_operators,
    is_fake,
    is_func_transformed,
    tensor_tables,
)
from ..interop.transformers import RestoresMissing
from ..interop.wrappers import active_module

N_SAMPLED = 1024  # part of the stored format, as is the choice of the sample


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


class Calibrated:
    """`thresholds` [exits - 1] hold for the weights of `sample` [N_SAMPLED]. On the CPU."""

    def __init__(self, thresholds: Tensor, sample: Tensor) -> None:
        with torch.inference_mode(False):
            self.thresholds, self.sample = (
                x.to("cpu", torch.float32, copy=True) for x in (thresholds, sample)
            )
            casts = [self.sample.to(x).float() for x in (torch.float16, torch.bfloat16)]
            self._in_any_type = torch.stack([self.sample, *casts])  # a cast is no training
        self.forget_views()

    def forget_views(self) -> None:
        """They spare a call most of its work, and keep the weights' memory until the next one."""
        self._views: tuple[Any, list[Tensor]] = None, []

    def __reduce__(self) -> tuple[Any, ...]:
        return Calibrated, (self.thresholds, self.sample)

    def holds(self, modules: Sequence[nn.Module], thresholds: Tensor) -> bool | Tensor:
        """False if the weights have changed, and nobody has set other thresholds since."""
        if is_func_transformed() or not (views := self._views_of(modules)):
            return True
        now = _joined(views)
        matches = (now == self._in_any_type.to(now.device)).any(0).all()
        if torch.compiler.is_compiling():
            is_reset = (thresholds != self.thresholds.to(thresholds.device)).any()
            return is_reset | matches.to(thresholds.device)
        if matches:  # so other thresholds, as for another agreement, are watched too
            self.thresholds = thresholds.to("cpu", copy=True)
            return True
        return not torch.equal(thresholds.cpu(), self.thresholds)

    def _views_of(self, modules: Sequence[nn.Module]) -> list[Tensor]:
        parameters = _parameters_of(modules)
        if torch.compiler.is_compiling() or set(map(type, parameters)) != {nn.Parameter}:
            return _sampled(parameters)
        if (places := list(map(Tensor.data_ptr, parameters))) != self._views[0]:
            self._views = places, _sampled(parameters)
        return self._views[1]


def sample_of(modules: Sequence[nn.Module]) -> Tensor | None:
    """[N_SAMPLED], evenly from all parameters. None if there are none, or they can't be read."""
    views = _sampled(_parameters_of(modules))
    return _joined(views) if views else None


def _sampled(parameters: list[Tensor]) -> list[Tensor]:
    if not parameters or not all(map(_can_be_read, parameters)):
        return []
    parameters = parameters[:: -(-len(parameters) // N_SAMPLED)]
    return [_middle_row(x.detach(), N_SAMPLED // len(parameters)) for x in parameters]


def _joined(views: list[Tensor]) -> Tensor:
    if len({(x.device, x.dtype) for x in views}) > 1:
        views = [x.to(views[0].device, torch.float32) for x in views]
    sample = torch.cat(views).float()
    return nn.functional.pad(sample, (0, N_SAMPLED - len(sample)))


def _parameters_of(modules: Iterable[Any]) -> list[Tensor]:
    """Faster than `parameters()`, and the same whether or not a loader has kept them tied."""
    found: list[Tensor | None] = []
    stack = list(modules)
    while stack:
        if (module := stack.pop()) is not None:
            found += tensor_tables(module)[0].values()
            stack += children_of(module).values()
    return [x for x in found if x is not None]


def _middle_row(x: Tensor, n: int) -> Tensor:
    """Its first `n` numbers, as a view."""
    if not x.ndim or not x.numel():
        return x.flatten()
    index: tuple[Any, ...] = (*[size // 2 for size in x.shape[:-1]], slice(n))
    return x[index]


def _can_be_read(x: Tensor) -> bool:
    """An offloaded, sharded or quantized weight can't."""
    is_traced = torch.compiler.is_compiling() and is_fake(x)
    return is_traced or not (x.is_meta or handles_operators(x))


def warn_of_closed_exits() -> None:
    warnings.warn(
        "The cascade's weights have changed since it was calibrated, so its early exits are closed "
        "and every row runs to the last one. Call calibrate or early_exit again, or assign other "
        "thresholds.",
        stacklevel=1,
    )
