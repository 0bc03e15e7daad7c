"""`Calibration`: the boldest thresholds that pass the test, and what they did.

The sets are tested in their order, and the first failure ends the search. To arrive at any set
whose true agreement is too low, the search must pass the first such set. That is a single test, so
its confidence holds for the whole search, however many sets there are. This is fixed-sequence
testing.
"""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import FlowError
from .candidates import Trials


@dataclass(frozen=True)
class Calibration:
    """The thresholds that calibration chose, and what they did on the held-out rows. Print it.

    Attributes:
        target: The agreement that was asked for.
        confidence: How sure it is that the agreement on new rows is at least `target`.
        agreement: The share of the held-out rows that kept the last exit's answer.
        thresholds: One for each exit but the last. An exit with `inf` is closed.
        depths: For each exit, how many stages a row has run when it leaves there.
        rows_per_exit: For each exit, how many of the held-out rows left there.
    """

    target: float
    confidence: float
    agreement: float
    thresholds: tuple[float, ...]
    depths: tuple[int, ...]
    rows_per_exit: tuple[int, ...]
    _trials: Trials = field(repr=False, compare=False)

    @property
    def n_rows(self) -> int:
        """How many rows were held out."""
        return sum(self.rows_per_exit)

    @property
    def mean_depth(self) -> float:
        """How many stages a held-out row ran, on average."""
        pairs = zip(self.depths, self.rows_per_exit, strict=True)
        return sum(depth * count for depth, count in pairs) / self.n_rows

    def at(self, agreement: float) -> "Calibration":
        """The calibration for another agreement, on the same rows. It runs and changes nothing."""
        agreement, _ = require_levels(agreement, self.confidence)
        return choose(self._trials, self.depths, agreement, self.confidence)

    def __str__(self) -> str:
        lines = [
            f"On {self.n_rows:,} held-out rows: agreement {self.agreement:.2%}, mean depth "
            f"{self.mean_depth:.2f} of {self.depths[-1]}.",
            f"On new rows like them: agreement at least {100 * self.target:g}%, with "
            f"{100 * self.confidence:g}% confidence.",
            "exit  depth  threshold     rows  share",
        ]
        shown = ["closed" if x == float("inf") else f"{x:.6g}" for x in self.thresholds]
        for number, row in enumerate(
            zip(self.depths, [*shown, ""], self.rows_per_exit, strict=True)
        ):
            depth, threshold, count = row
            lines.append(
                f"{number:>4}{depth:>7}{threshold:>11}{count:>9,}{count / self.n_rows:>7.0%}"
            )
        return "\n".join(lines)


def choose(
    trials: Trials, depths: tuple[int, ...], agreement: float, confidence: float
) -> Calibration:
    n_rows, needed = int(trials.counts[0].sum()), fewest_rows(agreement, confidence)
    tests = [(trials.misses, n_rows)]
    if trials.unseen_misses is not None and trials.n_unseen is not None:
        tests.insert(0, (trials.unseen_misses, int(trials.n_unseen)))
    chosen = len(trials.misses) - 1
    for misses, n_tested in tests:
        if n_tested < needed:
            raise FlowError(
                f"Too little data: to show an agreement of {agreement} takes at least {needed:,} "
                f"held-out rows, and there were {n_tested:,} different ones. Calibrate on more "
                "rows, or ask for less."
            )
        passes = misses <= most_misses(n_tested, agreement, confidence)
        if not passes[0]:  # the first set closes all other exits
            share = 1 - int(misses[0]) / n_tested
            raise FlowError(
                f"Even at the last exit, `agrees` holds for only {share:.1%} of the held-out rows, "
                f"which can't show an agreement of {agreement}. Ask for less."
            )
        chosen = min(chosen, int(passes.cumprod(0).sum()) - 1)
    return Calibration(
        target=agreement,
        confidence=confidence,
        agreement=1 - int(trials.misses[chosen]) / n_rows,
        thresholds=tuple(trials.thresholds[chosen].tolist()),
        depths=depths,
        rows_per_exit=tuple(trials.counts[chosen].tolist()),
        _trials=trials,
    )


def trials_of(report: Calibration) -> Trials:
    return report._trials


def warn_if_useless(report: Calibration) -> None:
    """Call it from the function that the user called."""
    if report.mean_depth > 0.98 * report.depths[-1]:
        warnings.warn(
            f"At an agreement of {report.target}, early exit saves under 2% of the depth: "
            f"{report.n_rows:,} held-out rows can't show that the heads are reliable enough. Pass "
            "more rows, or ask for a lower agreement.",
            stacklevel=3,
        )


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
