import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder

from ..helpers import gradients


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(3, 3), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.linear(self.act(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ReLU(inplace=True),
        lambda: nn.Sequential(nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(3, 3)),
        lambda: FlowBuilder(nn.ReLU(inplace=True)).build(),
        Block,
    ],
)
@pytest.mark.parametrize("swapped_in", [False, True])
def test_a_layer_that_works_in_place_does_not_spoil_a_residual(device, make, swapped_in):
    main = make().to(device)
    flow = FlowBuilder().also(nn.Tanh() if swapped_in else main, name="main").build()
    flow.main = main
    x = torch.randn(4, 3, device=device, requires_grad=True)
    actual, expected = flow(x * 1), main(x * 1) + x
    assert_close(actual, expected)
    assert_close(gradients(actual, [x]), gradients(expected, [x]))


def test_nothing_is_copied_where_working_in_place_is_harmless():
    block = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))
    assert "copy" not in FlowBuilder().also(block).through(nn.ReLU(inplace=True)).build().code


@pytest.mark.parametrize(
    "wire",
    [
        lambda b, act: b.split(nn.Identity(), act).merge("add"),
        lambda b, act: b.also(lambda x: x[:], skip=act),
        lambda b, act: b.tag("t").through(nn.Flatten()).through(act).output("y").output("t", "t"),
        lambda b, act: (
            b.constant("c", -torch.ones(1, 2)).at("c").through(nn.Flatten()).through(act)
        ),
        lambda b, act: b.input("s", default=-torch.ones(2)).at("s").through(act),
    ],
    ids=["identity", "view", "view of a tag", "constant", "default"],
)
def test_working_in_place_on_an_alias_changes_no_result(wire):
    safe, flow = (wire(FlowBuilder(torch.neg), nn.LeakyReLU(0.5, i)).build() for i in (False, True))
    for _ in range(2):
        assert_close(flow(torch.ones(1, 2)), safe(torch.ones(1, 2)))


def test_swapping_a_layer_for_one_that_passes_its_input_on_is_noticed():
    builder = FlowBuilder().through(nn.Tanh(), name="first").through(nn.ReLU(inplace=True))
    flow = builder.tag("y").at("x", "y").merge("add").build()
    flow.add_module("first", nn.Identity())
    assert flow(-torch.ones(1)) == -1


def test_a_copy_made_through_a_child_keeps_its_copies():
    flow = FlowBuilder().also(nn.Sequential(nn.ReLU(inplace=True)), name="block").build()
    flow.block.owner = [flow]
    assert copy.deepcopy(flow.block).owner[0](-torch.ones(1)) == -1
