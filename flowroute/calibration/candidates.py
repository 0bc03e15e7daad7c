"""Sets of thresholds, from cautious to bold, and how each of them does on other rows.

The sets must be made without the rows that they are tested on. How well they are made then decides
only how early rows leave, and has no bearing on whether the agreement holds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_N_LEVELS = 256
_LOWEST_LEVEL = 1e-5  # of the chance of a miss per saved cost, for an exit's last row
_FLATTEST = 0.25  # an exit whose scores say nothing must still open by degrees


class Answers(NamedTuple):
    """What each exit makes of each row, on the CPU."""

    scores: Tensor  # [rows, exits - 1]
    misses: Tensor  # [rows, exits]: whether its answer differs from the last exit's, or the label

    def of_rows(self, rows: Tensor) -> "Answers":
        return Answers(self.scores[rows], self.misses[rows])


class Trials(NamedTuple):
    """How each set of thresholds did. The first set closes all exits but the last."""

    thresholds: Tensor  # [sets, exits - 1]
    misses: Tensor  # [sets]
    counts: Tensor  # [sets, exits]: the rows that left at each exit
    # The misses [sets] among the different rows, and their number. Earlier releases had no repeats.
    unseen_misses: Tensor | None = None
    n_unseen: Tensor | None = None
    costs: Tensor | None = None  # [exits]: of a row that leaves there. Without them, its depth.
    are_flops: bool = True
    is_labelled: bool = False
    start: int = 0  # the set that is tested first


def propose(answers: Answers, costs: Sequence[float]) -> Tensor:
    """[sets, exits - 1]. In a set, every exit's last row takes the same risk per saved cost.

    Misses are too rare to read that risk off. So it is fitted: for the row at the share q of the
    rows, counted from the best score, the risk per cost is `worst * q ** power`.
    """
    n_rows = len(answers.scores)
    ranked, powers, worsts = [], [], []
    caused = answers.misses[:, :-1] & ~answers.misses[:, -1:]  # the others no threshold can mend
    for scores, misses, cost in zip(answers.scores.T, caused.T, costs[:-1], strict=True):
        values, position, counts = scores.unique(return_inverse=True, return_counts=True)
        shares = counts.flip(0).cumsum(0).double() / n_rows  # that reach each value, best first
        of_misses = shares.flip(0)[position[misses]]
        n_misses = len(of_misses) + 1  # one is made up, so that an exit with none has a fit too
        power = max(n_misses / (0.5 - float(of_misses.log().sum())) - 1, _FLATTEST)
        ranked.append((values.flip(0).float(), shares))
        powers.append(power)
        worsts.append(n_misses / n_rows * (power + 1) / (len(costs) * (1 - cost / costs[-1])))

    steps = torch.linspace(1, 0, _N_LEVELS, dtype=torch.float64, device="cpu")
    levels = max(worsts) * (_LOWEST_LEVEL / max(*worsts, 1)) ** steps
    levels = torch.cat([levels.new_zeros(1), levels])
    columns = []
    for (values, shares), power, worst in zip(ranked, powers, worsts, strict=True):
        n_open = torch.searchsorted(shares, (levels / worst) ** (1 / power), right=True)
        columns.append(torch.cat([values.new_full((1,), torch.inf), values])[n_open])
    return torch.stack(columns, 1).unique_consecutive(dim=0)  # type: ignore[no-any-return]


def try_out(thresholds: Tensor, held: Answers, unseen: Answers) -> Trials:
    """Send both kinds of held-out rows through the cascade with each set of thresholds."""
    n_unseen = torch.tensor(len(unseen.scores), device="cpu")
    return Trials(
        thresholds, *_outcomes(thresholds, held), _outcomes(thresholds, unseen)[0], n_unseen
    )


def best_start(thresholds: Tensor, fitted: Answers) -> int:
    """With labels, early exits may be right where the last is wrong, and a bolder set pass alone.

    So the tests begin at the most accurate set, if its lead is over one standard error.
    """
    closed = fitted.misses[:, -1]
    best = int(_outcomes(thresholds, fitted)[0].argmin())
    misses = _sent_through(thresholds[best], fitted)[1]
    return best if closed.sum() - misses.sum() > (closed != misses).sum().sqrt() else 0


def _outcomes(thresholds: Tensor, answers: Answers) -> tuple[Tensor, Tensor]:
    n_misses, counts = [], []
    for one_set in thresholds:
        exits, misses = _sent_through(one_set, answers)
        n_misses.append(misses.sum())
        counts.append(exits.bincount(minlength=answers.misses.shape[1]))
    return torch.stack(n_misses), torch.stack(counts)


def _sent_through(one_set: Tensor, answers: Answers) -> tuple[Tensor, Tensor]:
    """Each row's exit, and whether its answer there is a miss."""
    exits = (answers.scores < one_set).cumprod(1).sum(1)
    return exits, answers.misses.gather(1, exits[:, None])[:, 0]
