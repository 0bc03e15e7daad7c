"""An accuracy, a budget, costs, and batches that hold their labels."""

import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from flowroute import Cascade, FlowError, MoE, Rows, calibrate, record
from flowroute.routers import ThresholdHalting

from .test_calibrate import refining, rows

COSTS = [1, 4, 10]


def labelled(n, *more):
    """The last exit is right for about 93% of the rows."""
    x = rows(n, *more)
    return x, (x[..., :3] + 0.15 * torch.randn_like(x[..., :3])).argmax(-1)


def accuracy_of(cascade, x, y):
    return (cascade(x).argmax(1) == y).float().mean().item()


def test_new_rows_keep_the_accuracy_as_often_as_the_confidence_says():
    new, found = labelled(30_000), []
    for seed in range(20):
        cascade, (x, y) = refining(), labelled(1500)
        report = calibrate(cascade, x.split(500), labels=y.split(500), accuracy=0.85, seed=seed)
        found.append(accuracy_of(cascade, *new))
    assert sum(x < 0.85 for x in found) <= 3
    assert sum(found) / 20 < 0.88  # so the thresholds are not far from the cheapest
    assert (report.goal, report.agreement) == ("accuracy", None)
    assert report.accuracy == pytest.approx(found[-1], abs=0.04)
    assert "accuracy at least 85%" in str(report)


def test_an_accuracy_that_none_can_keep_is_refused_with_one_that_would_do():
    cascade, batches = refining(), [labelled(3000)]
    with pytest.raises(FlowError, match="No thresholds can show an accuracy of 0.97") as caught:
        calibrate(cascade, batches, accuracy=0.97)
    assert cascade.until.threshold == 0.9
    best = float(str(caught.value).split("Ask for ")[1].split()[0])
    report = calibrate(cascade, batches, accuracy=best)
    with pytest.raises(FlowError, match="No thresholds"):
        report.at(accuracy=best + 0.001)
    with pytest.raises(FlowError, match="measured the accuracy, and not the agreement"):
        report.at(0.9)


def test_a_cascade_may_be_more_accurate_than_its_last_exit():
    y, knows = torch.randint(2, (3000,)), torch.rand(3000, 1) < 0.6
    noisy = y.where(torch.rand(3000) < 0.8, 1 - y)
    small = nn.functional.one_hot(y).where(knows, torch.rand(3000, 2) / 9) * (
        1 + torch.rand(3000, 1)
    )
    heads = [lambda x: x[:, :2], lambda x: x[:, 2:]]
    cascade = Cascade([nn.Identity()] * 2, heads, ThresholdHalting(0.9))
    x = torch.cat([small, nn.functional.one_hot(noisy)], 1)
    assert calibrate(cascade, [(x, y)], accuracy=0.88).accuracy > 0.88
    assert calibrate(cascade, [(x, y)], budget=1, costs=[1, 9]).accuracy > 0.9


@pytest.mark.parametrize("budget", [0.2, 0.4, 0.7])
def test_new_rows_spend_the_budget_and_no_more(budget):
    cascade = refining()
    report = calibrate(cascade, rows(6000).split(999), budget=budget, costs=COSTS, confidence=0.999)
    with record(cascade) as rec:
        cascade(rows(50_000))
    spent = torch.tensor(COSTS)[rec[""].steps].float().mean().item()
    assert budget - 0.05 < spent / 10 <= budget
    assert report.mean_cost == pytest.approx(spent, abs=0.2)
    assert f"at most {budget:.0%} of the cost" in str(report)
    assert report.at(budget=1).agreement == 1 > report.agreement
    assert report.at(0.99).cost_share > report.at(0.9).cost_share


def test_costs_are_the_flops_of_a_row_with_those_around_the_cascade():
    attention = nn.TransformerEncoderLayer(8, 1, 4, batch_first=True)
    stages = [nn.Identity(), MoE(8, 4, 4, k=2), attention]
    heads = [nn.Sequential(nn.Flatten(), nn.Linear(24, 2)) for _ in stages]
    model = nn.Sequential(nn.Linear(5, 8), Cascade(stages, heads, ThresholdHalting(0.9)))
    report = calibrate(model, torch.randn(200, 3, 5).split(7), budget=0.6)
    around, head, experts = 3 * 2 * 40, 2 * 48, 3 * 2 * (32 + 2 * (96 + 8))
    layer = 3 * 2 * (4 * 64 + 2 * 32 + 2 * 24)
    steps = torch.tensor([around + head, experts + head, layer + head])
    assert list(report.costs) == steps.cumsum(0).tolist()
    assert "of the FLOPs" in str(report)


def test_the_plot_has_the_sets_the_target_and_the_choice():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    report = calibrate(refining(), [labelled(900)], accuracy=0.8, costs=COSTS)
    figure = report.plot()
    tried, target, chosen = figure.axes[0].lines
    pyplot.close(figure)
    assert tried.get_xdata()[0] == 100 > 11 > tried.get_xdata()[-1]
    assert target.get_ydata()[0] == 80
    assert chosen.get_xydata().tolist() == [[100 * report.cost_share, 100 * report.accuracy]]


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cascade = refining()

    def forward(self, left, right):
        return self.cascade(torch.cat([left, right], 1))


@pytest.mark.parametrize(
    ("make", "sample"),
    [
        (refining, lambda x, y: (x, y)),
        (refining, lambda x, y: {"stream": x, "label": int(y)}),
        (Keyed, lambda x, y: (x[:4], x[4:], y[None])),
        (Keyed, lambda x, y: ({"left": x[:4], "right": x[4:]}, y)),
        (Keyed, lambda x, y: {"left": x[:4], "right": x[4:], "labels": y}),
    ],
)
def test_a_labelled_data_loader_works_as_batches(make, sample):
    x, y = labelled(600)
    loader = DataLoader(list(map(sample, x, y)), 100)
    for goal in ({"accuracy": 0.8}, {"budget": 0.5}, {"agreement": 0.9}):
        labels = {} if "agreement" in goal else {"labels": [y]}
        wanted = calibrate(refining(), [x], costs=COSTS, **goal, **labels)
        assert calibrate(make(), loader, costs=COSTS, **goal) == wanted
    assert (
        calibrate(refining(), DataLoader(TensorDataset(x), 99), agreement=0.9, costs=COSTS)
        == wanted
    )


def test_tokens_without_a_label_are_padding_and_agrees_gets_any_labels():
    x, y = labelled(600, 4)
    real = torch.arange(4) == torch.randint(4, (600, 1))
    wanted = calibrate(refining(), [(x[real], y[real])], accuracy=0.8)
    assert calibrate(refining(row_dims=2), [(x, y.where(real, -100))], accuracy=0.8) == wanted
    names = ["abc"[n] for n in y[real]]

    def agrees(out, labels):
        return ["abc"[n] == name for n, name in zip(out.argmax(1), labels, strict=True)]

    assert calibrate(refining(), [x[real]], labels=[names], accuracy=0.8, agrees=agrees) == wanted


def test_texts_and_images_of_any_size_are_rows():
    def head(scale):
        return lambda entries: scale * torch.stack([x.flatten()[500:502] for x in entries])

    images = [torch.zeros(40, 30 + n % 2) for n in range(200)]
    for image in images:
        image.view(-1)[500:502] = torch.randn(2)  # where its text does not show them
    cascade = Cascade([nn.Identity()] * 2, [head(1), head(2)], ThresholdHalting(0.9))
    assert calibrate(cascade, [Rows(images)], agreement=0.95).mean_depth < 1.1


X, Y = labelled(90)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accuracy": 0.8, "budget": 0.5}, "asked for accuracy and budget"),
        ({"labels": [Y]}, "An agreement needs no labels"),
        ({"accuracy": 0.8}, "An accuracy needs labels"),
        ({"accuracy": 80, "labels": [Y]}, "accuracy is 80"),
        ({"accuracy": 0.8, "labels": Y}, "`labels` is a Tensor"),
        ({"accuracy": 0.8, "labels": []}, "`labels` has ended"),
        ({"accuracy": 0.8, "labels": [Y, Y]}, "longer than `batches`"),
        ({"accuracy": 0.8, "labels": [Y[1:]]}, r"labels are shape \(89,\), and the cascade got 90"),
        ({"accuracy": 0.8, "labels": [Y + 1]}, "A label is 3, and the heads have 3 classes"),
        ({"accuracy": 0.8, "labels": [X]}, r"labels are shape \(90, 9\)"),
        ({"budget": 40}, "budget is 40"),
        ({"budget": 0.5}, "FLOPs don't rise.*`costs`"),
        ({"budget": 0.05, "costs": COSTS}, "first exit has 10.0% .* Ask for 0.1"),
        ({"costs": [1, 2]}, "Pass 3 rising numbers"),
        ({"costs": [3, 2, 4]}, "Pass 3 rising numbers"),
        ({"budget": 0.5, "costs": COSTS, "batches": [X[:9]]}, "at least 45 different rows"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(FlowError, match=words):
        calibrate(refining(), **{"batches": [X]} | options)


@pytest.mark.parametrize(
    "order",
    [
        {"shuffle": True},
        {"sampler": SubsetRandomSampler(range(99))},
        {"sampler": WeightedRandomSampler([1] * 99, 99)},
        {"sampler": DistributedSampler(range(99), 1, 0)},
    ],
)
def test_labels_beside_a_loader_that_shuffles_are_refused(order):
    cascade = Cascade([nn.Identity()] * 2, [nn.Identity()] * 2, ThresholdHalting(0.9))
    loader = DataLoader(torch.randn(99, 2), 99, **order)
    with pytest.raises(FlowError, match="shuffles its rows"):
        calibrate(cascade, loader, labels=[torch.zeros(99).long()], budget=0.5, costs=[1, 9])
