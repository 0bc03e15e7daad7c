"""Sets of thresholds, from cautious to bold, and how each of them does on other rows.

The sets must be made without the rows that they are tested on. How well they are made then decides
only how early rows leave, and has no bearing on whether the agreement holds.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_N_LEVELS = 256
_LOWEST_LEVEL = 1e-5  # of the chance of a miss per skipped stage, for an exit's last row
_FLATTEST = 0.25  # an exit whose scores say nothing must still open by degrees


class Answers(NamedTuple):
    """What each exit makes of each row, on the CPU."""

    scores: Tensor  # [rows, exits - 1]
    misses: Tensor  # [rows, exits]: whether its answer fails to agree with the last exit's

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


def propose(answers: Answers, depths: tuple[int, ...]) -> Tensor:
    """[sets, exits - 1]. In a set, every exit's last row takes the same risk per skipped stage.

    Misses are too rare to read that risk off. So it is fitted: for the row at the share q of the
    rows, counted from the best score, the risk per stage is `worst * q ** power`.
    """
    n_rows = len(answers.scores)
    ranked, powers, worsts = [], [], []
    caused = answers.misses[:, :-1] & ~answers.misses[:, -1:]  # the others no threshold can mend
    for scores, misses, depth in zip(answers.scores.T, caused.T, depths[:-1], strict=True):
        values, position, counts = scores.unique(return_inverse=True, return_counts=True)
        shares = counts.flip(0).cumsum(0).double() / n_rows  # that reach each value, best first
        of_misses = shares.flip(0)[position[misses]]
        n_misses = len(of_misses) + 1  # one is made up, so that an exit with none has a fit too
        power = max(n_misses / (0.5 - float(of_misses.log().sum())) - 1, _FLATTEST)
        ranked.append((values.flip(0).float(), shares))
        powers.append(power)
        worsts.append(n_misses / n_rows * (power + 1) / (depths[-1] - depth))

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


def _outcomes(thresholds: Tensor, answers: Answers) -> tuple[Tensor, Tensor]:
    n_misses, counts = [], []
    for one_set in thresholds:
        exits = (answers.scores < one_set).cumprod(1).sum(1)  # [rows]
        n_misses.append(answers.misses.gather(1, exits[:, None]).sum())
        counts.append(exits.bincount(minlength=answers.misses.shape[1]))
    return torch.stack(n_misses), torch.stack(counts)
