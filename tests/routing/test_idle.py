import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowError, Loop, Switch
from flowroute.routers import ArgmaxRouter, ThresholdHalting

from ..helpers import linears, routed

ROUTINGS = {"whole": 0, "agreed": torch.zeros(4), "mixed": torch.tensor([0, 1, 1, 0])}


@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
@pytest.mark.parametrize(
    ("idle", "calls", "zeros"),
    [("auto", [], False), ("skip", [], False), ("zero", [], True), ("run", [(0, 4)], True)],
)
def test_what_becomes_of_an_idle_branch(device, routing, idle, calls, zeros):
    branches, shapes = linears(3, 4, device), []
    branches[2].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    x = torch.randn(4, 4, device=device)
    out = routed(routing, branches, idle=idle)(x)
    out.sum().backward()
    assert torch.equal(out, routed(routing, branches, idle="skip")(x))
    assert shapes == calls
    for parameter in branches[2].parameters():
        assert_close(parameter.grad, torch.zeros_like(parameter) if zeros else None)


def test_zeros_arrive_through_whichever_output_is_used_and_despite_infinite_weights():
    idle = nn.Linear(4, 4)
    nn.init.constant_(idle.weight, torch.inf)
    switch = routed(0, [lambda x: {"ids": x.long(), "a": x, "b": -x}, idle], idle="zero")
    out = switch(torch.ones(2, 4))
    out["b"].sum().backward()
    assert out["b"].eq(-1).all()
    assert idle.weight.grad.eq(0).all()


def test_zero_gradients_accumulate_like_any_others():
    switch = Switch(lambda x: int(x[0, 0]), linears(2), idle="zero")
    for value in (0.0, 1.0):
        switch(torch.full((3, 4), value)).sum().backward()
    assert [branch.bias.grad.tolist() for branch in switch.branches] == [[3] * 4, [3] * 4]


def test_frozen_and_lazy_parameters_are_left_alone():
    frozen, lazy = nn.Linear(4, 4).requires_grad_(False), nn.LazyLinear(4)
    routed(0, [nn.Linear(4, 4), frozen, lazy], idle="zero")(torch.ones(2, 4)).sum().backward()
    assert frozen.weight.grad is None
    assert lazy.has_uninitialized_params()


def test_an_input_that_only_an_idle_branch_uses_gets_zeros():
    encoder = nn.Linear(4, 4)
    switch = routed(0, [nn.Linear(4, 4), lambda x, memory: x + memory], whole="memory", idle="zero")
    switch(torch.ones(2, 4), memory=encoder(torch.ones(4))).sum().backward()
    assert encoder.weight.grad.eq(0).all()


@pytest.mark.parametrize("idle", ["auto", "skip", "zero", "run"])
def test_a_router_or_condition_that_no_loss_trains_gets_no_gradient(idle):
    scorer, x = nn.Linear(4, 2), torch.randn(9, 4)
    Switch(ArgmaxRouter(scorer), linears(2), idle=idle)(x).sum().backward()
    until = ThresholdHalting(0.6, nn.Sequential(scorer, nn.Linear(2, 1), nn.Flatten(0)))
    Loop(nn.Linear(4, 4), until=until, max_steps=3, idle=idle)(x).sum().backward()
    Cascade(linears(2), linears(2), until, idle=idle)(x).sum().backward()
    assert scorer.bias.grad is None


def test_an_output_that_hides_its_tensors_is_refused_rather_than_left_untied():
    switch = routed(0, [lambda x: types.SimpleNamespace(y=x), nn.Linear(4, 4)], idle="zero")
    with pytest.raises(FlowError, match="SimpleNamespace, which has no visible tensor"):
        switch(torch.ones(2, 4))


@pytest.mark.parametrize("idle", ["zero", "run"])
def test_an_unused_output_does_not_spoil_the_gradients(idle):
    x = torch.zeros(4, 4, requires_grad=True)
    branches = [lambda x: (x * 2, x.log()), lambda x: (x * 2, x.log()), lambda x: (x, x)]
    routed(ROUTINGS["mixed"], branches, idle=idle)(x)[0].sum().backward()
    assert x.grad.eq(2).all()


def test_an_output_that_a_branch_detached_stays_detached():
    switch = routed(0, [lambda x: (x, x.detach()), nn.Linear(4, 4)], idle="zero")
    assert [x.requires_grad for x in switch(torch.ones(4, requires_grad=True))] == [True, False]
