import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowBuilder, FlowError, calibrate, record
from flowroute.routers import ThresholdHalting


def noisy(logits, noise, scale):
    return logits + scale * noise


def refining(until=None, **options):
    """The stream is [logits, noise, noise]. Exit 0 is overconfident, and exit 1 is nearly right."""
    heads = [
        None,
        lambda x: 9 * noisy(x[:, :3], x[:, 3:6], 1.0),
        lambda x: noisy(x[:, :3], x[:, 6:], 0.2),
        lambda x: x[:, :3],
    ]
    stages = [nn.Dropout(), *[nn.Identity()] * 3]
    return Cascade(stages, heads, until or ThresholdHalting(0.9), **options).eval()


def rows(n, *more):
    return torch.randn(n, *more, 9)


def test_new_rows_keep_their_answers_and_the_report_describes_them():
    cascade, new = refining(), rows(100_000)
    report = calibrate(cascade, iter(rows(6000).split(512)), agreement=0.98)
    with record(cascade) as rec:
        agreement = (cascade(new).argmax(1) == new[:, :3].argmax(1)).float().mean().item()
    assert 0.98 <= agreement < 0.99
    assert tuple(cascade.state_dict()["until.threshold"].tolist()) == report.thresholds
    assert report.thresholds[0] > 0.99 > 0.7 > report.thresholds[1]
    assert (report.n_rows, report.depths, report.target) == (4000, (2, 3, 4), 0.98)
    assert report.agreement == pytest.approx(agreement, abs=0.01)
    assert report.mean_depth == pytest.approx(rec[""].steps.float().mean().item() + 2, abs=0.05)
    assert f"mean depth {report.mean_depth:.2f} of 4" in str(report)
    assert "at least 98%, with 95% confidence" in str(report)


def test_another_agreement_needs_no_second_run():
    batches = [rows(2000)]
    report = calibrate(refining(), batches)
    assert report.at(0.9) == calibrate(refining(), batches, agreement=0.9)
    assert report.at(0.9).mean_depth < report.mean_depth
    assert calibrate(refining(), batches, confidence=0.5).mean_depth < report.mean_depth
    assert calibrate(refining(), batches, seed=1) != report
    with pytest.raises(FlowError, match="at least 2,995 held-out rows, and there were 1,333"):
        report.at(0.999)


def test_it_runs_without_dropout_and_leaves_the_mode_and_the_random_state():
    cascade, batches = refining().train(), [rows(1000)]
    state = torch.get_rng_state()
    assert calibrate(cascade, batches) == calibrate(refining(), batches)
    assert cascade.stages[0].training
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_around_the_cascade_takes_the_batches():
    x, cascade = rows(1000), refining()
    flow = FlowBuilder(torch.neg).through(cascade).through(lambda out: out.zero_()).build()
    assert calibrate(flow, [{"x": x}]) == calibrate(refining(), [-x])
    assert "_run_parts" not in vars(cascade)


def test_heads_that_give_no_logits_need_a_scorer_and_a_meaning_of_agreement():
    heads = [lambda x: {"y": x[:, 0] + x[:, 1], "doubt": x[:, 1].abs()}] * 2
    stages = [nn.Identity(), lambda x: x * torch.tensor([1, 0])]
    cascade = Cascade(stages, heads, ThresholdHalting(0, lambda out: -out["doubt"]))
    batches = [torch.randn(3000, 2)]
    with pytest.raises(FlowError, match="returned a dict, and not logits.*agrees="):
        calibrate(cascade, batches)
    report = calibrate(cascade, batches, agrees=lambda out, last: (out["y"] - last["y"]).abs() < 1)
    assert_close(report.thresholds[0], -1.0, rtol=0, atol=0.05)


def test_the_tokens_of_a_sample_count_as_one_row_and_padding_as_none():
    cascade, x = refining(row_dims=2), rows(900, 5)
    with pytest.raises(FlowError, match="there are 300"):
        calibrate(cascade, [x[:300]])
    real = torch.arange(5) == torch.randint(5, (900, 1))
    real[:150] = False
    padded = x.where(real[..., None], torch.nan)
    report = calibrate(cascade, padded.split(50), mask=lambda batch: ~batch[..., 0].isnan())
    assert report == calibrate(refining(), [x[real]])


def test_a_heads_array_keeps_to_its_rows_and_agrees_may_answer_with_an_array():
    def labelled(head):
        return lambda x: {"logits": head(x), "class": head(x).argmax(1).numpy()}

    plain, x = refining(), rows(900)
    heads = [None, *map(labelled, plain.heads[1:])]
    halting = ThresholdHalting(0.9, lambda out: out["logits"].softmax(1).amax(1))
    report = calibrate(
        Cascade(plain.stages, heads, halting),
        [x],
        agrees=lambda out, last: out["class"] == last["class"],
        mask=lambda batch: batch[:, 0] > -1,
    )
    assert report == calibrate(plain, [x[x[:, 0] > -1]])


@pytest.mark.filterwarnings("ignore:At an agreement")
def test_too_little_data_is_refused_with_numbers_that_would_do():
    cascade = refining()
    with pytest.raises(FlowError, match="at least 449 .* are 448.* agreement of 0.989 or less"):
        calibrate(cascade, [rows(448)])
    assert cascade.until.threshold == 0.9
    calibrate(cascade, [rows(449)])
    calibrate(cascade, [rows(448)], agreement=0.989)


def test_heads_that_know_nothing_stay_closed_with_a_warning():
    cascade = Cascade([abs] * 2, [lambda x: x[:, 3:6], lambda x: x[:, :3]], ThresholdHalting(0.5))
    with pytest.warns(UserWarning, match="saves under 2% of the depth"):
        assert calibrate(cascade, [rows(1000)]).agreement >= 0.99


class Stricter(ThresholdHalting):
    def forward(self, stream):
        return super().forward(stream / 2)


class Twice(nn.Sequential):
    def forward(self, x):
        return self[0](x), self[0](x)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (refining(), {"agreement": 1}, "agreement is 1. Pass a share"),
        (refining(), {"agreement": 99}, "agreement is 99"),
        (refining(), {"confidence": "high"}, "confidence is 'high'"),
        (refining(), {"seed": None}, "seed is None"),
        (refining(), {"batches": rows(9)}, "`batches` is a Tensor"),
        (refining(), {"batches": []}, "`batches` is empty"),
        (refining(), {"batches": [rows(9), rows(9) / 0]}, "In batch 1: .*NaN or infinite"),
        (refining(), {"agrees": 0.1}, "`agrees` is a float"),
        (refining(), {"agrees": torch.eq}, r"`agrees` returned shape \(9, 3\) for 9 rows"),
        (refining(), {"agrees": lambda a, b: a[:, 0]}, "`agrees` returned torch.float32"),
        (refining(), {"mask": abs}, r"`mask` returned shape \(9, 9\)"),
        (refining(ThresholdHalting(0, torch.mean)), {}, "Return one score per row"),
        (refining(bool), {}, "no thresholds to set"),
        (refining(Stricter(0.9)), {}, "Stricter has its own `forward`"),
        (Cascade([abs] * 2, [None, abs], ThresholdHalting(1)), {}, "only its last exit"),
        (nn.Sequential(refining(), refining()), {}, "holds 2 cascades"),
        (Twice(refining()), {}, "called its cascade 2 times"),
        (abs, {}, "Pass a Cascade"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(FlowError, match=message):
        calibrate(model, **{"batches": [rows(9)]} | options)


def share_that_falls_short(draw, new, agreement):
    runs = []
    for seed in range(20):
        cascade = refining()
        calibrate(cascade, draw().split(1000), agreement=agreement, seed=seed)
        runs.append((cascade(new).argmax(1) == new[:, :3].argmax(1)).float().mean() < agreement)
    return sum(runs) / len(runs)


def test_the_promise_holds_on_a_repeated_data_set():
    assert share_that_falls_short(lambda: rows(150).repeat(20, 1), rows(20_000), 0.95) <= 0.15


def test_the_promise_holds_on_traffic_with_a_popular_row():
    popular = torch.tensor([[1.0, 0, 0, 0, 9, 0, 0, 9, 0]])  # early exits are sure, and wrong

    def traffic(n=3000):
        return torch.where(torch.rand(n, 1) < 0.04, popular, rows(n))

    assert share_that_falls_short(traffic, traffic(20_000), 0.95) <= 0.15


def test_repeats_are_known_by_the_models_inputs_whatever_their_padding():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cascade = refining()

        def forward(self, x, attention_mask, names):
            return self.cascade(x.sum(1) + 1e-6 * x.shape[1])

    x, names = rows(60, 1), [str(n) for n in range(60)]
    left = torch.cat([torch.zeros_like(x), x], 1)
    batches = [{"x": y, "attention_mask": y.any(-1), "names": names} for y in (x, left)]
    with pytest.raises(FlowError, match="89 different rows, and there are 60"):
        calibrate(Model(), batches, agreement=0.95)


@pytest.mark.parametrize("pack", [lambda x: x.T, lambda x: types.SimpleNamespace(T=x)])
def test_rows_are_no_repeats_if_only_a_side_input_is_alike(pack):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cascade = refining()

        def forward(self, packed, task):
            return self.cascade(packed.T)

    model, batches = Model(), rows(1000).split(100)
    report = calibrate(model, [(pack(x), torch.zeros(len(x))) for x in batches], agreement=0.95)
    assert report.thresholds == calibrate(model.cascade, batches, agreement=0.95).thresholds


def test_agrees_judges_the_last_exit_too():
    labels = torch.randint(4, (3000,))
    large = nn.functional.one_hot(labels.where(torch.rand(3000) < 0.7, (labels + 1) % 4)).float()
    stream, heads = (torch.randn(3000, 4), large, labels), [lambda s: s[::2], lambda s: s[1:]]
    until = ThresholdHalting(0.9, lambda out: out[0].softmax(-1).amax(-1))
    cascade = Cascade([nn.Identity()] * 2, heads, until)
    options = {"agrees": lambda out, _: out[0].argmax(-1) == out[1]}
    with pytest.raises(FlowError, match=r"last exit, `agrees` holds for only (6|7)\d\.\d%"):
        calibrate(cascade, [(stream,)], agreement=0.95, **options)
    assert until.threshold == 0.9
    report = calibrate(cascade, [(stream,)], agreement=0.6, **options)
    accuracy = (cascade(stream)[0].argmax(-1) == labels).float().mean()
    assert 0.6 < accuracy == pytest.approx(report.agreement, abs=0.02)
