"""Whether a cascade still has the weights that its thresholds were calibrated on.

Calibration keeps a sample of every parameter, and each call compares it. No cheaper sign would do:
fused optimizers, moving averages and peft's merge all leave a parameter's version as it was.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.pytorch import (
    children_of,
    handles_operators,
    is_fake,
    is_func_transformed,
    tensor_tables,
)

N_SAMPLED = 1024  # part of the stored format, as is the choice of the sample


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
