"""A threshold for each exit, and stages that have no exit."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowError, Loop, draw, record, replay, shapes, summary
from flowroute.routers import ThresholdHalting

from ..helpers import Spy, chain, gradients, linears
from ..inspection.test_draw import shown


def classifier(has_head, threshold, device=None, **options):
    stages = [nn.Sequential(layer, Spy()) for layer in linears(len(has_head), device=device)]
    heads = [nn.Linear(4, 2, device=device) if has else None for has in has_head]
    return Cascade(stages, heads, ThresholdHalting(threshold), **options)


def plain(threshold=(0.6, 0.55), **options):
    heads = [None, nn.Linear(4, 2), nn.Linear(4, 2), None, nn.Linear(4, 2)]
    return Cascade(linears(5), heads, ThresholdHalting(threshold), **options)


each_stage = st.lists(st.sampled_from([None, 0.5, 0.625, 0.75, math.inf]), max_size=4)


@settings(max_examples=50)
@given(st.integers(0, 99), each_stage, st.integers(0, 9))
def test_each_row_leaves_at_the_first_exit_whose_own_threshold_it_reaches(device, seed, at, rows):
    torch.manual_seed(seed)
    thresholds = [x for x in at if x is not None]
    cascade = classifier([*(x is not None for x in at), True], thresholds, device).double()
    x = (torch.randn(rows, 4, device=device).double() * 3).requires_grad_()
    with record(cascade) as rec:
        out = cascade(x)
    computed = [sum(map(len, stage[1].seen)) for stage in cascade.stages]

    hidden, outputs, depths = x, [], []
    for depth, (stage, head) in enumerate(zip(cascade.stages, cascade.heads, strict=True)):
        hidden = stage(hidden)
        if head is not None:
            outputs, depths = [*outputs, head(hidden)], [*depths, depth]
    assert_close(cascade(x, all_exits=True), outputs)
    scores = torch.stack(outputs, 1).softmax(-1).amax(-1)
    exits = (scores >= torch.tensor([*thresholds, 0], device=device)).int().argmax(1)
    expected = torch.stack(outputs)[exits, torch.arange(rows)]
    assert_close(out, expected)
    sources = [x, *cascade.parameters()]
    assert_close(gradients(out, sources), gradients(expected, sources))
    assert rec[""].steps.tolist() == exits.tolist()
    assert len(rec[""].counts) == len(outputs)
    reached = [depths[number] for number in exits.tolist()]
    assert computed == [sum(depth >= n for depth in reached) for n in range(len(at) + 1)]


@pytest.mark.parametrize("built_with", [0.9, [0.1, 0.1]])
def test_the_thresholds_travel_in_the_state_dict(built_with):
    saved, fresh, x = plain(), plain(built_with), torch.randn(32, 4) * 3
    fresh.load_state_dict(saved.state_dict())
    assert_close(fresh(x), saved(x))
    fresh.until.threshold[0] = 1
    assert_close(saved.until.threshold, torch.tensor([0.6, 0.55]))


def test_one_number_stays_out_of_the_state_dict_and_a_list_is_missed():
    cascade = plain()
    cascade.until.threshold = 0.7
    assert "until.threshold" not in cascade.state_dict()
    assert cascade.until.threshold == 0.7
    with pytest.raises(RuntimeError, match="Missing key.*until.threshold"):
        plain().load_state_dict(cascade.state_dict())


def test_a_narrower_type_does_not_round_the_thresholds():
    halting = copy.deepcopy(ThresholdHalting([0.997], scorer=abs).bfloat16())
    assert_close(halting.threshold, torch.tensor([0.997]), rtol=0, atol=0)
    assert not halting(torch.tensor([0.997]).bfloat16()).any()  # which is 0.996


def test_the_thresholds_outlast_a_build_on_the_meta_device():
    with torch.device("meta"):
        cascade = plain()
    assert_close(cascade.to_empty(device="cpu").until.threshold, torch.tensor([0.6, 0.55]))


def test_a_replay_takes_the_recorded_exits_past_stages_without_heads():
    cascade, x = plain(), torch.randn(32, 4) * 3
    with record(cascade) as rec:
        before = cascade(x)
    assert rec[""].counts.all()
    cascade.until.threshold = [0, 0]
    with replay(cascade, rec):
        assert_close(cascade(x), before)


@pytest.mark.parametrize("idle", ["zero", "run"])
def test_idle_stages_without_heads_get_zeros(idle):
    cascade = plain([0, 0], idle=idle)
    cascade(torch.randn(4, 4)).sum().backward()
    assert [bool(x.weight.grad.any()) for x in cascade.stages] == [True, True, False, False, False]


def test_shapes_summaries_and_pictures_know_both():
    cascade, x = plain([0, 0]), torch.randn(3, 4)
    assert shapes(chain(cascade), x)["cascade"].shape == (None, 2)
    report = summary(cascade, x)
    assert report.cheapest_flops == report.observed_flops == 3 * (2 * 32 + 16)
    assert report.costliest_flops == 3 * (5 * 32 + 3 * 16)
    edges = {(tail, head) for tail, head, _ in shown(draw(cascade, x))[1]}
    assert {("stages.0", "stages.1"), ("stages.1", "heads.1"), ("stages.4", "heads.4")} < edges


def test_compiled_code_follows_new_thresholds():
    cascade, x = plain(), torch.randn(16, 4) * 3
    compiled = torch.compile(cascade, fullgraph=True, backend="eager")
    with torch.no_grad():
        before = compiled(x)
        assert_close(before, cascade(x))
        cascade.until.threshold = [math.inf, 0]
        assert_close(compiled(x), cascade(x))
        assert not torch.allclose(compiled(x), before)


def with_threshold(threshold):
    cascade = plain()
    cascade.until.threshold = threshold
    return cascade(torch.randn(3, 4))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: plain([0.9] * 3), "3 thresholds, and the cascade has 3 exits. Pass 2"),
        (lambda: with_threshold([0.9]), "1 threshold, and the cascade has 3 exits"),
        (lambda: with_threshold(torch.ones(3)), "3 thresholds"),
        (lambda: with_threshold([0.9, math.nan]), "a list with a number for each exit"),
        (lambda: with_threshold([0.9, None]), "a list with a number for each exit"),
        (lambda: plain([[0.9, 0.9]]), "a list with a number for each exit"),
        (lambda: plain([0.9, 90]), "for a probability is 90"),
        (lambda: Cascade([abs, abs], [abs, None], bool), "The last stage has no head"),
        (lambda: Cascade([None, abs], [abs, abs], bool), "Stage 0 is None"),
        (
            lambda: Loop(abs, until=ThresholdHalting([0.9]), max_steps=2)(torch.ones(2, 2)),
            "Give a Loop a number",
        ),
    ],
)
def test_a_mistake_with_exits_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()
