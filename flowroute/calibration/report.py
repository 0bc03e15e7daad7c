"""`Calibration`: the boldest thresholds that pass the test, and what they did.

The sets are tested in their order, and the first failure ends the search. To arrive at any set
whose true agreement is too low, the search must pass the first such set. That is a single test, so
its confidence holds for the whole search, however many sets there are. This is fixed-sequence
testing.
"""

import warnings
from dataclasses import dataclass, field

from ..errors import FlowError
from .binomial import fewest_rows, most_misses, require_levels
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
