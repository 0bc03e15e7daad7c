import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowBuilder, FlowError, record, replay
from flowroute.routers import ThresholdHalting

from ..helpers import Spy, gradients, linears


def classifier(n, threshold, device=None, **options):
    stages = [nn.Sequential(layer, Spy()) for layer in linears(n, device=device)]
    heads = [nn.Linear(4, 2, device=device) for _ in range(n)]
    return Cascade(stages, heads, ThresholdHalting(threshold), **options)


@given(st.integers(0, 99), st.integers(1, 4), st.integers(0, 9), st.floats(0.5, 1))
def test_each_row_gets_the_first_of_all_exits_that_is_accepted(device, seed, n, rows, threshold):
    torch.manual_seed(seed)
    cascade = classifier(n, threshold, device).double()
    x = (torch.randn(rows, 4, device=device).double() * 3).requires_grad_()
    with record(cascade) as rec:
        out = cascade(x)
    computed = [sum(map(len, stage[1].seen)) for stage in cascade.stages]

    everything = torch.stack(cascade(x, all_exits=True))  # [exits, rows, classes]
    accepted = everything.softmax(-1).amax(-1) >= threshold
    accepted[-1] = True
    exits = accepted.int().argmax(0)
    expected = everything[exits, torch.arange(rows)]
    assert_close(out, expected)
    sources = [x, *cascade.parameters()]
    assert_close(gradients(out, sources), gradients(expected, sources))
    assert rec[""].steps.tolist() == exits.tolist()
    assert rec[""].counts.tolist() == exits.bincount(minlength=n).tolist()
    assert computed == [int((exits >= number).sum()) for number in range(n)]


def test_all_exits_is_an_option_and_a_keyword_that_a_flow_can_feed():
    cascade, x = classifier(3, 0.5, all_exits=True, row_dims=2), torch.randn(2, 5, 4)
    assert [out.shape for out in cascade(x)] == [(2, 5, 2)] * 3
    flow = FlowBuilder(cascade).input("all_exits", default=False).using("all_exits").build()
    assert_close(flow(x), cascade(x)[0])
    assert len(flow(x, all_exits=True)) == 3


@pytest.mark.parametrize("all_exits", [False, True])
def test_stages_and_heads_that_work_in_place_see_their_own_values(all_exits):
    stages = [lambda x: x.add_(1), lambda x: x.add_(10)]
    cascade = Cascade(stages, [lambda x: x.mul_(2), nn.Identity()], lambda out: out > 5)
    x = torch.tensor([0.0, 4.0])
    out = cascade(x, all_exits=all_exits)
    assert [y.tolist() for y in out] == ([[2, 10], [11, 15]] if all_exits else [11, 10])


def test_keywords_are_split_with_the_rows():
    def stage(x, step):
        return x + step

    cascade = Cascade([stage] * 3, [abs] * 3, lambda x, goal: x >= goal, per_row=["step", "goal"])
    out = cascade(torch.zeros(3), step=torch.tensor([1, 2, 3]), goal=torch.tensor([9, 3, 1]))
    assert out.tolist() == [3, 4, 3]


def test_a_replay_takes_the_recorded_exits():
    cascade, x = classifier(3, 0.7), torch.randn(32, 4) * 3
    with record(cascade) as rec:
        before = cascade(x)
    cascade.until.threshold = 0.0
    assert not torch.equal(cascade(x), before)
    with replay(cascade, rec):
        assert_close(cascade(x), before)


@pytest.mark.parametrize("idle", ["zero", "run"])
@pytest.mark.parametrize("threshold", [0.0, 2.0])
def test_unused_stages_and_heads_get_zeros_if_idle_says_so(idle, threshold):
    cascade = classifier(3, 1.0, idle=idle)
    cascade.until.threshold = threshold
    cascade(torch.randn(4, 4)).sum().backward()
    used = [bool(head.weight.grad.any()) for head in cascade.heads]
    assert used == [threshold == 0, False, threshold > 0]
    assert all(parameter.grad is not None for parameter in cascade.parameters())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Cascade([abs, abs], [abs], bool), "2 stages and 1 head"),
        (lambda: Cascade([], [], bool), "0 stages"),
        (lambda: Cascade(nn.ReLU(), [abs], bool), "`stages` is a ReLU"),
        (lambda: Cascade([abs], [abs], 0.9), "`until` is a float"),
        (
            lambda: Cascade([abs] * 2, [abs, torch.diag], lambda x: x > 1)(torch.arange(3.0)),
            "exits 0 and 1.*differ in shape",
        ),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()
