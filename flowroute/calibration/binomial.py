"""The exact binomial test of whether a share of misses is small enough."""

import math
from typing import Any

import torch

from ..errors import FlowError


def require_levels(agreement: Any, confidence: Any) -> tuple[float, float]:
    for name, value, usual in (("agreement", agreement, 0.99), ("confidence", confidence, 0.95)):
        if not hasattr(value, "__float__") or not 0 < float(value) < 1:
            raise FlowError(
                f"{name} is {value!r}. Pass a share above 0 and below 1, such as {usual}. No "
                "amount of data can show a share of 1."
            )
    return float(agreement), float(confidence)


def fewest_rows(agreement: float, confidence: float) -> int:
    """With fewer rows than this, the test fails even if no row is a miss."""
    return math.ceil(math.log1p(-confidence) / math.log(agreement))


def most_misses(n_rows: int, agreement: float, confidence: float) -> int:
    """The most misses that pass, among at least `fewest_rows` rows.

    If the true agreement is below `agreement`, so few occur with a chance under `1 - confidence`.
    """
    k = torch.arange(n_rows + 1, dtype=torch.float64, device="cpu")
    log_ways = math.lgamma(n_rows + 1) - (k + 1).lgamma() - (n_rows - k + 1).lgamma()
    log_chance = log_ways + k * math.log1p(-agreement) + (n_rows - k) * math.log(agreement)
    return int((log_chance[1:].exp().cumsum(0) + agreement**n_rows <= 1 - confidence).sum())


def require_rows(n_rows: int, needed: int, agreement: float, confidence: float, held: int) -> None:
    """`held` of the `n_rows` different rows would be tested on."""
    if n_rows < needed:
        best = math.floor(1000 * (1 - confidence) ** (1 / held)) / 1000 if held else 0
        lower = f", or ask for an agreement of {best} or less" if best >= 0.5 else ""
        raise FlowError(
            f"Too little data: to show an agreement of {agreement} with a confidence of "
            f"{confidence} takes at least {needed:,} different rows, and there are {n_rows:,}. "
            f"Pass more rows{lower}. With about {5 * needed:,}, many more rows can leave early."
        )
