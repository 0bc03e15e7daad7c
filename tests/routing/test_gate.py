import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, GroupedMLP
from flowroute.routers import SigmoidGate, SoftmaxGate, TopKRouter

from ..helpers import gradients, linears


def gated(router, branches):
    return FlowBuilder().gate(router, branches).build()


@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 4), (0, 4)])
@pytest.mark.parametrize(
    ("kind", "squash"), [(SoftmaxGate, lambda x: x.softmax(-1)), (SigmoidGate, torch.sigmoid)]
)
def test_a_gate_is_the_weighted_sum_of_all_branches(device, shape, kind, squash):
    router, branches = kind(4, 3, device=device), linears(3, device=device)
    flow, x = gated(router, branches), torch.randn(shape, device=device, requires_grad=True)
    outputs = torch.stack([branch(x) for branch in branches], -1)
    expected = (outputs * squash(x @ router.weight.T)[..., None, :]).sum(-1)
    assert_close(flow(x), expected)
    sources = [x, *flow.parameters()]
    assert_close(gradients(flow(x), sources), gradients(expected, sources))
    assert list(flow.state_dict())[:2] == ["gate.router.weight", "gate.branches.0.weight"]


def test_weights_per_sample_spread_over_images_and_containers():
    branches = {"a": lambda x: {"y": x, "z": None}, "b": lambda x: {"z": None, "y": -x}}
    flow = gated(lambda x: torch.tensor([[1.0, 0.0], [0.25, 0.75]]), branches)
    out = flow(torch.ones(2, 2, 2, dtype=torch.bfloat16))
    assert (out["y"].flatten(1).tolist(), out["z"]) == ([[1] * 4, [-0.5] * 4], None)
    assert out["y"].dtype == torch.bfloat16


def test_a_branch_that_works_in_place_does_not_reach_the_others():
    x = torch.tensor([-2.0, 2.0])
    assert gated(lambda x: torch.ones(2, 2), [torch.relu_, nn.Identity()])(x).tolist() == [-2, 4]
    assert x.tolist() == [-2, 2]


def test_each_part_gets_the_keywords_that_it_accepts():
    builder = FlowBuilder().input("x").input("mix").input("gain")
    builder.gate(lambda x, mix: mix, [lambda x, gain: x * gain, torch.neg]).using("mix", "gain")
    assert builder.build()(torch.ones(1), torch.tensor([[1.0, 2.0]]), 5).tolist() == [3]


@pytest.mark.parametrize(
    ("router", "branches", "message"),
    [
        (SoftmaxGate(4, 3), [abs, abs], r"shape \(2, 3\).*\[\*rows, 2\]"),
        (TopKRouter(4, 2), [abs, abs], "Use .switch"),
        (SoftmaxGate(4, 2), [abs, nn.Linear(4, 1)], r"Branches 0 and 1.*\[2, 4\] and \[2, 1\]"),
        (SoftmaxGate(4, 2), [torch.t, torch.t], "for 2 rows, but branch 0"),
        (SoftmaxGate(4, 2), GroupedMLP(4, 4, 2), "to_modules"),
        (SoftmaxGate(4, 2), [abs], "at least two"),
    ],
)
def test_a_mistake_is_named(router, branches, message):
    with pytest.raises(FlowError, match=f"In node 'gate'.*{message}"):
        gated(router, branches)(torch.ones(2, 4))
