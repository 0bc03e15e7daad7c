"""Ridge regression, which trains a head in one step and needs no learning rate.

It also tells, at no extra cost, what the fit would predict for each row had it not seen that row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_PENALTIES = [10 ** (power / 2) for power in range(-4, 13)]


class Fit(NamedTuple):
    weight: Tensor  # [targets, features]
    bias: Tensor  # [targets]
    left_out: Tensor  # [rows, targets]: each row's prediction by a fit on all other rows


def fit(features: Tensor, targets: Tensor) -> Fit:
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
