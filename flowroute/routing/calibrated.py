"""Whether a cascade still has the weights that its thresholds were calibrated on.

Calibration keeps a sample of every parameter, and each call compares it. No cheaper sign would do:
fused optimizers, moving averages and peft's merge all leave a parameter's version as it was.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import children_of, handles_operators, is_fake, is_func_transformed, tensor_tables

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

    def __reduce__(self) -> tuple[Any, ...]:
        return Calibrated, (self.thresholds, self.sample)

    def holds(self, modules: Sequence[nn.Module], thresholds: Tensor) -> bool | Tensor:
        """False if the weights have changed, and nobody has set other thresholds since."""
        if is_func_transformed() or (now := sample_of(modules)) is None:
            return True
        matches = (now == self._in_any_type.to(now.device)).any(0).all()
        if torch.compiler.is_compiling():
            is_reset = (thresholds != self.thresholds.to(thresholds.device)).any()
            return is_reset | matches.to(thresholds.device)
        if matches:  # so other thresholds, as for another agreement, are watched too
            self.thresholds = thresholds.to("cpu", copy=True)
            return True
        return not torch.equal(thresholds.cpu(), self.thresholds)


def sample_of(modules: Sequence[nn.Module]) -> Tensor | None:
    """[N_SAMPLED], evenly from all parameters. None if there are none, or they can't be read."""
    parameters = [x for module in modules for x in _parameters_of(module)]
    if not parameters or not all(map(_can_be_read, parameters)):
        return None
    parameters = parameters[:: -(-len(parameters) // N_SAMPLED)]
    n, device = N_SAMPLED // len(parameters), parameters[0].device
    with torch.no_grad():
        parts = [_middle_row(x, n) for x in parameters]
        if len({(x.device, x.dtype) for x in parts}) > 1:
            parts = [x.to(device, torch.float32) for x in parts]
        sample = torch.cat(parts).float()
        return nn.functional.pad(sample, (0, N_SAMPLED - len(sample)))


def _parameters_of(module: nn.Module) -> list[Tensor]:
    """Faster than `parameters()`, and the same whether or not a loader has kept them tied."""
    own = [x for x in tensor_tables(module)[0].values() if x is not None]
    for child in children_of(module).values():
        own += [] if child is None else _parameters_of(child)
    return own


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
