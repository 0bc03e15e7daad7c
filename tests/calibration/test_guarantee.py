"""The agreement holds on new data, in simulations whose true agreement is known exactly."""

import pytest
import torch
from scipy.stats import binom

from flowroute.calibration.candidates import Answers, Trials, propose, try_out
from flowroute.calibration.report import choose, fewest_rows, most_misses

# Scores are uniform and independent. Each world gives the chance of a miss at each of three exits,
# as a function of the score.
WORLDS = {
    "informative": lambda s: torch.tensor([0.6, 0.4, 0.2]) * (1 - s) ** 2,
    "uninformative": lambda s: torch.tensor([0.3, 0.1, 0.06]).expand_as(s),
    "wrong when surest": lambda s: torch.where(s > 0.9, 0.4, 0.02),
}
DEPTHS = (1, 2, 3, 4)
GRID = ((torch.arange(2000) + 0.5) / 2000)[:, None].expand(-1, 3)


def sample(world, n_rows):
    scores = torch.rand(n_rows, 3)
    misses = torch.rand(n_rows, 3) < world(scores)
    return Answers(scores, torch.nn.functional.pad(misses, (0, 1)))  # the last exit has none


def true_agreement(world, thresholds):
    leaves = torch.tensor(thresholds) <= GRID
    stays = 1 - leaves.float().mean(0)
    arrives = torch.cat([torch.ones(1), stays.cumprod(0)[:-1]])
    return 1 - float((arrives * (world(GRID) * leaves).mean(0)).sum())


@pytest.mark.parametrize("name", WORLDS)
def test_the_true_agreement_falls_short_no_more_often_than_the_confidence_allows(name):
    world, n_runs, ours, naive = WORLDS[name], 200, [], []
    for _ in range(n_runs):
        sets, held = propose(sample(world, 200), DEPTHS), sample(world, 400)
        trials = try_out(sets, held, held)
        ours.append(true_agreement(world, choose(trials, DEPTHS, 0.95, 0.9).thresholds))
        boldest = trials.thresholds[trials.misses <= 0.05 * 400][-1]
        naive.append(true_agreement(world, boldest.tolist()))
    allowed = binom.ppf(0.99, n_runs, 0.1)
    assert sum(x < 0.95 for x in ours) <= allowed
    assert sum(x < 0.95 for x in naive) > 2 * allowed  # so the simulation can tell
    assert sum(ours) / n_runs < 0.975  # and it uses over half of the misses that it may


@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
@pytest.mark.parametrize("agreement", [0.6, 0.99, 0.999])
def test_the_binomial_test_is_scipys(agreement, confidence):
    fewest = fewest_rows(agreement, confidence)
    assert binom.cdf(0, fewest - 1, 1 - agreement) > 1 - confidence
    for n_rows in (fewest, 3 * fewest, 100_000):
        most = most_misses(n_rows, agreement, confidence)
        chances = binom.cdf([most, most + 1], n_rows, 1 - agreement)
        assert chances[0] <= 1 - confidence < chances[1]


def test_no_set_is_taken_after_one_has_failed():
    thresholds = torch.tensor([[torch.inf], [0.875], [0.75], [0.5]])
    trials = Trials(thresholds, torch.tensor([0, 1, 50, 1]), torch.full((4, 2), 500))
    assert choose(trials, (1, 2), 0.99, 0.95).thresholds == (0.875,)


def test_the_sets_go_from_all_closed_to_all_open_whatever_the_scale_and_the_ties():
    scores, misses = sample(WORLDS["informative"], 300)
    scores = (scores * 10).round()
    sets = propose(Answers(scores, misses), DEPTHS)
    assert sets[0].isinf().all()
    assert (sets[1:] <= sets[:-1]).all()
    assert sets[-1].tolist() == [0, 0, 0]
    assert torch.equal(propose(Answers(scores**3 - 7, misses), DEPTHS), sets**3 - 7)


def test_of_two_equally_good_exits_the_one_that_skips_more_stages_opens_sooner():
    scores, misses = sample(WORLDS["informative"], 300)
    early, late = propose(Answers(scores[:, [0, 0]], misses[:, [0, 0, 3]]), (1, 9, 10)).T
    assert (early <= late).all()
    assert (early < late).float().mean() > 0.5
