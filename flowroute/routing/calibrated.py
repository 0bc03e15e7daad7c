"""Whether a cascade still has the weights that its thresholds were calibrated on.

Calibration keeps a sample of every parameter. The sample is compared only after a sign of change: a
parameter has a new version, or it has had a gradient, since fused optimizers leave the version.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import (
    after_gradient,
    handles_operators,
    is_fake,
    is_func_transformed,
    modules_in,
    parameters_in,
    version_of,
)

N_SAMPLED = 1024  # part of the stored format


class Calibrated:
    """`thresholds` [exits - 1] hold for the weights of `sample` [N_SAMPLED]. On the CPU."""

    def __init__(self, thresholds: Tensor, sample: Tensor) -> None:
        with torch.inference_mode(False):
            self.thresholds, self.sample = (
                x.to("cpu", torch.float32, copy=True) for x in (thresholds, sample)
            )
            casts = [self.sample.to(x).float() for x in (torch.float16, torch.bfloat16)]
            self._in_any_type = torch.stack([self.sample, *casts])  # a cast is no training
        self._versions: list[Any] | None = None  # at the last comparison
        self._had_gradient = _Flag()
        self._holds = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Calibrated, (self.thresholds, self.sample)

    def holds(self, modules: Sequence[nn.Module], thresholds: Tensor) -> bool:
        """False if the weights have changed, and nobody has set other thresholds since."""
        parameters = [x for module in modules for x in parameters_in(modules_in(module))]
        if is_func_transformed() or not all(map(_can_be_read, parameters)):
            return True
        versions = [(id(x), version_of(x)) for x in (thresholds, *parameters)]
        if versions == self._versions and not self._had_gradient.is_set:
            return self._holds
        for x in parameters if versions != self._versions else ():
            if x.is_leaf and x.is_floating_point():
                after_gradient(x, self._had_gradient)
        self._versions = versions
        if self._matches(modules):  # so other thresholds, as for another agreement, are watched too
            self.thresholds, self._holds = thresholds.to("cpu", copy=True), True
        else:
            self._holds = not torch.equal(thresholds.cpu(), self.thresholds)
        return self._holds

    def holds_in_graph(self, modules: Sequence[nn.Module], thresholds: Tensor) -> Any:
        is_reset = (thresholds != self.thresholds.to(thresholds.device)).any()
        return is_reset | self._matches(modules).to(thresholds.device)

    def _matches(self, modules: Sequence[nn.Module]) -> Tensor:
        if (now := sample_of(modules)) is None:
            return torch.ones((), dtype=torch.bool, device="cpu")
        return (now == self._in_any_type.to(now.device)).any(0).all()


class _Flag:
    is_set = False

    def __call__(self, _: Tensor) -> None:
        self.is_set = True


def sample_of(modules: Sequence[nn.Module]) -> Tensor | None:
    """[N_SAMPLED], evenly from all parameters. None if there are none, or they can't be read."""
    parameters = [x for module in modules for x in module.parameters()]
    if not parameters or not all(map(_can_be_read, parameters)):
        return None
    parameters = parameters[:: -(-len(parameters) // N_SAMPLED)]
    n, device = N_SAMPLED // len(parameters), parameters[0].device
    # An odd step, or it would stay in one column of a matrix.
    parts = [x.detach().flatten()[:: x.numel() // n | 1][:n] for x in parameters]
    sample = torch.cat([x.to(device, torch.float32) for x in parts])
    return nn.functional.pad(sample, (0, N_SAMPLED - len(sample)))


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
