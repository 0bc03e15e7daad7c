"""`Calibration`: the boldest thresholds that pass the test, and what they did.

The sets are tested in their order, and the first failure ends the search. To arrive at any set
whose true quality is too low, the search must pass the first such set. That is a single test, so
its confidence holds for the whole search, however many sets there are. This is fixed-sequence
testing.
"""

import bisect
import math
import statistics
import warnings
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ..errors import FlowError
from ..inspection.plots import panels_for
from .candidates import Trials

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Goal = Literal["agreement", "accuracy", "budget"]
_FEWEST_FOR_A_MEAN = 30  # rows, below which a mean cost is far from normally distributed


@dataclass(frozen=True)
class Calibration:
    """The thresholds that calibration chose, and what they did on the held-out rows. Print it.

    Attributes:
        goal: What was asked for: an "agreement", an "accuracy" or a "budget".
        target: The value that was asked for.
        confidence: How sure it is that new rows meet the target.
        agreement: The share of the held-out rows that kept the last exit's answer. With labels it
            is None.
        accuracy: The share of the held-out rows that got their label. Without labels it is None.
        thresholds: One for each exit but the last. An exit with `inf` is closed.
        depths: For each exit, how many stages a row has run when it leaves there.
        rows_per_exit: For each exit, how many of the held-out rows left there.
    """

    target: float
    confidence: float
    agreement: float | None
    thresholds: tuple[float, ...]
    depths: tuple[int, ...]
    rows_per_exit: tuple[int, ...]
    _trials: Trials = field(repr=False, compare=False)
    accuracy: float | None = None
    goal: Goal = "agreement"

    @property
    def n_rows(self) -> int:
        """How many rows were held out."""
        return sum(self.rows_per_exit)

    @property
    def costs(self) -> tuple[float, ...]:
        """For each exit, the whole cost of a row that leaves there: in FLOPs, or as you gave it.

        They are the depths if the FLOPs could not be counted.
        """
        return tuple(_costs_of(self._trials, self.depths).tolist())

    @property
    def mean_cost(self) -> float:
        """What a held-out row cost, on average."""
        return statistics.fmean(self.costs, self.rows_per_exit)

    @property
    def cost_share(self) -> float:
        """`mean_cost` as a share of the last exit's cost. A budget is such a share."""
        return self.mean_cost / self.costs[-1]

    @property
    def mean_depth(self) -> float:
        """How many stages a held-out row ran, on average."""
        return statistics.fmean(self.depths, self.rows_per_exit)

    def at(
        self,
        agreement: float | None = None,
        *,
        accuracy: float | None = None,
        budget: float | None = None,
    ) -> "Calibration":
        """The calibration for another target, on the same rows. It runs and changes nothing."""
        goal, target = require_goal(agreement=agreement, accuracy=accuracy, budget=budget)
        if goal not in ("budget", self._quality):
            raise FlowError(
                f"This calibration has measured the {self._quality}, and not the {goal}. Call "
                f"calibrate with {goal}={target}."
            )
        return choose(self._trials, self.depths, target, self.confidence, goal)

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Plot the quality against the cost, for each set of thresholds that was tried."""
        figure, (panel,) = panels_for([f"On {self.n_rows:,} held-out rows"], ax)
        costs = _costs_of(self._trials, self.depths)
        spent = 100 * (self._trials.counts.double() @ costs) / (self.n_rows * costs[-1])
        quality = 100 - 100 * self._trials.misses / self.n_rows
        panel.plot(spent.tolist(), quality.tolist(), color="#4878b8", label="thresholds tried")
        line = panel.axvline if self.goal == "budget" else panel.axhline
        line(100 * self.target, color="#555555", linestyle="--", linewidth=1, label="asked for")
        chosen = 100 * self.cost_share, 100 * getattr(self, self._quality)
        panel.plot(*chosen, "o", color="#d1603d", label="chosen")
        panel.set(xlabel=f"{self._unit}, in % of the last exit's", ylabel=f"{self._quality} (%)")
        panel.legend(loc="lower right")
        return figure

    @property
    def _quality(self) -> str:
        return "accuracy" if self._trials.is_labelled else "agreement"

    @property
    def _unit(self) -> str:
        if self._trials.costs is None:
            return "depth"
        return "FLOPs" if self._trials.are_flops else "cost"

    def __str__(self) -> str:
        promise = f"{self.goal} at least {100 * self.target:g}%"
        if self.goal == "budget":
            promise = f"at most {100 * self.target:g}% of the {self._unit}"
        quality, unit = getattr(self, self._quality), "FLOPs" if self._unit == "FLOPs" else "cost"
        lines = [
            f"On {self.n_rows:,} held-out rows: {self._quality} {quality:.2%}, "
            f"{self.cost_share:.1%} of the {self._unit}, mean depth {self.mean_depth:.2f} of "
            f"{self.depths[-1]}.",
            f"On new rows like them: {promise}, with {100 * self.confidence:g}% confidence.",
            f"exit  depth{unit:>10}  threshold     rows  share",
        ]
        shown = ["closed" if x == float("inf") else f"{x:.6g}" for x in self.thresholds]
        rows = zip(self.depths, self.costs, [*shown, ""], self.rows_per_exit, strict=True)
        for number, (depth, cost, threshold, count) in enumerate(rows):
            share = count / self.n_rows
            lines.append(
                f"{number:>4}{depth:>7}{cost:>10.3g}{threshold:>11}{count:>9,}{share:>7.0%}"
            )
        return "\n".join(lines)


def choose(
    trials: Trials,
    depths: tuple[int, ...],
    target: float,
    confidence: float,
    goal: Goal = "agreement",
) -> Calibration:
    if goal == "budget":
        chosen = max(_first_within(trials, target, confidence), trials.start)
    else:
        chosen = _last_to_pass(trials, goal, target, confidence)
    quality = 1 - int(trials.misses[chosen]) / int(trials.counts[0].sum())
    return Calibration(
        goal=goal,
        target=target,
        confidence=confidence,
        agreement=None if trials.is_labelled else quality,
        accuracy=quality if trials.is_labelled else None,
        thresholds=tuple(trials.thresholds[chosen].tolist()),
        depths=depths,
        rows_per_exit=tuple(trials.counts[chosen].tolist()),
        _trials=trials,
    )


def _last_to_pass(trials: Trials, goal: Goal, target: float, confidence: float) -> int:
    needed, start = fewest_rows(target, confidence), trials.start
    tests = [(trials.misses, int(trials.counts[0].sum()))]
    if trials.unseen_misses is not None and trials.n_unseen is not None:
        tests.insert(0, (trials.unseen_misses, int(trials.n_unseen)))
    chosen = len(trials.misses) - 1
    for misses, n_tested in tests:
        if n_tested < needed:
            raise FlowError(
                f"Too little data: to show an {goal} of {target} takes at least {needed:,} "
                f"held-out rows, and there were {n_tested:,} different ones. Calibrate on more "
                "rows, or ask for less."
            )
        passes = misses[start:] <= most_misses(n_tested, target, confidence)
        if not passes[0]:
            where = "with the most accurate thresholds" if start else "at the last exit"
            what = "the answer is right" if trials.is_labelled else "`agrees` holds"
            best = min(_most_to_show(int(x[start]), n, confidence) for x, n in tests)
            raise FlowError(
                f"No thresholds can show an {goal} of {target}. Even {where}, {what} for only "
                f"{1 - int(misses[start]) / n_tested:.1%} of the {n_tested:,} held-out rows. Ask "
                f"for {best} or less. More rows narrow that margin."
            )
        chosen = min(chosen, start + int(passes.cumprod(0).sum()) - 1)
    return chosen


def _first_within(trials: Trials, budget: float, confidence: float) -> int:
    """The most cautious set whose mean cost fits, with the margin of a normal approximation."""
    if trials.costs is None:
        raise FlowError(
            "A budget needs the cost of each exit, and the counted FLOPs don't rise from exit to "
            "exit, as when a stage is no torch layer. Pass calibrate `costs`, with one for each."
        )
    n_rows = int(trials.counts[0].sum())
    shares, costs = trials.counts.double() / n_rows, trials.costs / trials.costs[-1]
    mean = shares @ costs
    variance = (shares * (costs - mean[:, None]).square()).sum(1)
    n_different = n_rows if trials.n_unseen is None else max(int(trials.n_unseen), 1)
    most = mean + statistics.NormalDist().inv_cdf(confidence) * (variance / n_different).sqrt()
    if not (most <= budget).any():
        raise FlowError(
            f"No thresholds fit a budget of {budget}. A row that leaves at the first exit has "
            f"{float(costs[0]):.1%} of the last exit's cost. Ask for "
            f"{math.ceil(1000 * float(most.min())) / 1000} or more."
        )
    return int((most <= budget).nonzero()[0])


def _costs_of(trials: Trials, depths: tuple[int, ...]) -> Tensor:
    return torch.tensor(depths, device="cpu").double() if trials.costs is None else trials.costs


def trials_of(report: Calibration) -> Trials:
    return report._trials


def warn_if_useless(report: Calibration, stacklevel: int = 3) -> None:
    """The default is for a call from the function that the user called."""
    if report.goal != "budget" and report.cost_share > 0.98:
        warnings.warn(
            f"At an {report.goal} of {report.target}, early exit saves under 2% of the "
            f"{report._unit}: {report.n_rows:,} held-out rows can't show that the heads are "
            f"reliable enough. Pass more rows, or ask for a lower {report.goal}.",
            stacklevel=stacklevel,
        )


def require_goal(**goals: Any) -> tuple[Any, float]:
    """The name and the value of the one that is not None."""
    given = [(name, value) for name, value in goals.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(name for name, _ in given) or "nothing"
        raise FlowError(f"You have asked for {found}. Pass one of {', '.join(goals)}.")
    return given[0][0], require_share(given[0][1], given[0][0])


def require_share(value: Any, name: str) -> float:
    share = float(value) if hasattr(value, "__float__") else math.nan
    if name == "budget" and not 0 < share <= 1:
        raise FlowError(f"budget is {value!r}. Pass a share of the last exit's cost, such as 0.4.")
    if name != "budget" and not 0 < share < 1:
        raise FlowError(
            f"{name} is {value!r}. Pass a share above 0 and below 1, such as 0.95. No amount of "
            "data can show a share of 1."
        )
    return share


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


def _most_to_show(n_misses: int, n_rows: int, confidence: float) -> float:
    """The highest target that passes with these misses, in thousandths."""

    def fails(target: int) -> bool:
        is_too_high = n_rows < fewest_rows(target / 1000, confidence)
        return is_too_high or n_misses > most_misses(n_rows, target / 1000, confidence)

    return bisect.bisect(range(1, 1000), False, key=fails) / 1000


def require_rows(n_rows: int, held: Fraction, goal: Goal, target: float, confidence: float) -> None:
    """The share `held` of the `n_rows` different rows will be tested on. Two must be left."""
    tested = _FEWEST_FOR_A_MEAN if goal == "budget" else fewest_rows(target, confidence)
    needed = math.ceil(max(tested / held, 2 / (1 - held)))
    if n_rows >= needed:
        return
    n_held = math.floor(n_rows * held)
    best = math.floor(1000 * (1 - confidence) ** (1 / n_held)) / 1000 if n_held else 0
    lower = f", or ask for an {goal} of {best} or less" if best >= 0.5 and goal != "budget" else ""
    raise FlowError(
        f"Too little data: to show the {goal} of {target} with a confidence of {confidence} takes "
        f"at least {needed:,} different rows, and there are {n_rows:,}. Pass more rows{lower}. "
        f"With about {5 * needed:,}, many more rows can leave early."
    )
