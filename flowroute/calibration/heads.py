"""The heads that early exit adds to a classifier: one linear layer on pooled features.

A head is fitted by ridge regression, in one step and with no learning rate. That also tells, at no
extra cost, what the fit would predict for each row had it not seen that row.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import only_reads
from ..errors import FlowError
from ..routers.halting import scores_of
from ..routing.streams import tensors_in

_PENALTIES = [10 ** (power / 2) for power in range(-4, 13)]
_MOST_FEATURES = 2048  # of a grid, unless it has more channels than that
_FINEST_GRID = 4
_POOLS = (
    functional.adaptive_avg_pool1d,
    functional.adaptive_avg_pool2d,
    functional.adaptive_avg_pool3d,
)


@dataclass(frozen=True)
class Form:
    """How a classifier gives its answer. The heads are fitted to logits, and answer in its form."""

    scale: Literal["logits", "probabilities", "logarithms"] = "logits"
    single: tuple[int, ...] | None = None  # a row's shape, if one number stands for two classes

    @classmethod
    def of(cls, outputs: Tensor) -> Self:
        x = outputs.float().reshape(len(outputs), -1)
        are_shares = bool(((x >= 0) & (x <= 1)).all())
        if x.shape[1] == 1:
            return cls("probabilities" if are_shares else "logits", tuple(outputs.shape[1:]))
        if are_shares and (x.sum(1) - 1).abs().max() < 0.02:
            return cls("probabilities")
        return cls("logarithms" if x.logsumexp(1).abs().max() < 0.02 else "logits")

    def to_logits(self, out: Tensor) -> Tensor:
        out, is_share = out.float(), self.scale == "probabilities"
        if self.single is None:
            return out.clamp(min=1e-30).log() if is_share else out
        logit = (out.logit(1e-7) if is_share else out).reshape(-1, 1)
        return torch.cat([torch.zeros_like(logit), logit], 1)

    def from_logits(self, logits: Tensor) -> Tensor:
        if self.single is not None:
            logit = (logits[:, 1] - logits[:, 0]).reshape(-1, *self.single)
            return logit.sigmoid() if self.scale == "probabilities" else logit
        if self.scale == "logits":
            return logits
        return logits.softmax(1) if self.scale == "probabilities" else logits.log_softmax(1)

    def score(self, out: Tensor) -> Tensor:
        return scores_of(self.to_logits(out), None)


class ExitHead(nn.Module):
    """Estimates a model's output from `stream[0]`. `stream[1]` is None, or a mask of tokens.

    Of tokens it reads the first and the mean, and of channels their means over a coarse grid.
    """

    has_channels_first: bool | None = None  # None: if there are more than three dimensions
    real: float | None = None  # what the mask holds for a real token, unless it is a plain True
    form = Form()

    def __init__(self, has_channels_first: bool | None = None, real: float | None = None) -> None:
        super().__init__()
        self.has_channels_first, self.real = has_channels_first, real
        self.set_weights(torch.zeros(0, 0), torch.zeros(0), torch.device("cpu"))

    def set_weights(self, weight: Tensor, bias: Tensor, device: torch.device) -> None:
        # Its terms are large and nearly cancel, so 16 bits would not do.
        with torch.inference_mode(False):  # or it would fail wherever gradients are on
            self.weight, self.bias = (
                nn.Parameter(x.to(device, torch.float32, copy=True).contiguous())
                for x in (weight, bias)
            )

    def features(self, stream: tuple[Any, ...]) -> Tensor:
        """[rows, features]"""
        hidden, mask = tensors_in(stream[0])[0].to(self.weight.dtype), stream[1]
        if hidden.ndim <= 2:
            return hidden if hidden.ndim == 2 else hidden[:, None]
        if self.has_channels_first or hidden.ndim > 3:
            return _over_grid(hidden.movedim(-1, 1) if self.has_channels_first is False else hidden)
        mask = mask if mask is None or self.real is None else mask.flatten(1) == self.real
        if mask is None or mask.shape[1] != hidden.shape[1]:
            return torch.cat([hidden[:, 0], hidden.mean(1)], 1)
        with torch.autocast(hidden.device.type, enabled=False):
            total = (mask[:, None].to(hidden.dtype) @ hidden)[:, 0]
        return torch.cat([hidden[:, 0], total / mask.sum(1, keepdim=True).clamp(min=1)], 1)

    def answer(self, features: Tensor) -> Tensor:
        if features.shape[1] != self.weight.shape[1]:
            raise FlowError(
                f"The head was fitted on {self.weight.shape[1]} features, and got "
                f"{features.shape[1]}. Pass inputs of the size that early_exit got."
            )
        with torch.autocast(features.device.type, enabled=False):
            logits = functional.linear(features.to(self.weight.dtype), self.weight, self.bias)
            return self.form.from_logits(logits)

    @only_reads
    def forward(self, stream: tuple[Any, ...]) -> Tensor:
        return self.answer(self.features(stream)).to(tensors_in(stream[0])[0].dtype)

    def extra_repr(self) -> str:
        return f"n_features={self.weight.shape[1]}, n_classes={len(self.weight)}"


def _over_grid(x: Tensor) -> Tensor:
    """[rows, channels, *places] -> [rows, channels * cells]"""
    x = x.flatten(4) if x.ndim > 5 else x
    side = int((_MOST_FEATURES / x.shape[1]) ** (1 / (x.ndim - 2)))
    return _POOLS[x.ndim - 3](x, max(min(side, _FINEST_GRID), 1)).flatten(1)


class Fit(NamedTuple):
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    left_out: Tensor  # [rows, targets]: each row's prediction by a fit on all other rows


def ridge_fit(features: Tensor, targets: Tensor) -> Fit:
    """With the penalty that predicts the rows that were left out best."""
    x, y = features.double(), targets.double()
    x_mean, y_mean, spread = x.mean(0), y.mean(0), x.std(0)
    # A feature that hardly varies is mostly rounding error, and must not be magnified.
    spread = spread.clamp(min=max(0.01 * float(spread.mean()), 1e-12))
    x, y = (x - x_mean) / spread, y - y_mean

    basis, variances = _principal_components(x)  # [rows, rank], [rank]
    projected, squares = basis.T @ y, basis.square()

    def errors(penalty: float) -> Tensor:
        kept = variances / (variances + penalty)
        leverage = squares @ kept + 1 / len(x)
        return (y - basis @ (kept[:, None] * projected)) / (1 - leverage[:, None])

    penalty = min(_PENALTIES, key=lambda penalty: float(errors(penalty).square().sum()))
    weight = (x.T @ (basis @ (projected / (variances[:, None] + penalty)))).T / spread
    return Fit(weight, y_mean - weight @ x_mean, y_mean + y - errors(penalty))


def _principal_components(x: Tensor) -> tuple[Tensor, Tensor]:
    """The left singular vectors and the squared singular values, from the smaller Gram matrix."""
    is_wide = x.shape[0] <= x.shape[1]
    variances, vectors = torch.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    real = variances > 1e-10 * variances[-1]
    variances, vectors = variances[real], vectors[:, real]
    return vectors if is_wide else x @ vectors / variances.sqrt(), variances
