"""An optimizer from before a model got new parameters stops, and nothing else does."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, MoE, Switch, from_module
from flowroute import patterns as P
from flowroute.routers import TopKRouter

from ..helpers import chain

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def listed():
    return Switch(TopKRouter(8, 3), [mlp() for _ in range(3)])


def with_branch(flow):
    with flow.edit() as g:
        g.add_branch("switch", mlp())


CHANGES = {
    "upcycle": (mlp, lambda model: P.upcycle(model, 4)),
    "group_branches": (listed, P.group_branches),
    "prune_experts": (lambda: MoE(8, 8, 4), lambda model: P.prune_experts(model, [X], 3)),
    "add_branch": (lambda: chain(listed()), with_branch),
    "rewrite": (mlp, lambda model: P.rewrite(model, P.op(nn.Linear), copy_of_match)),
}
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "adafactor": torch.optim.Adafactor,
}


def copy_of_match(match):
    return copy.deepcopy(match.modules[0])


def step(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", CHANGES)
def test_an_optimizer_from_before_is_refused_and_a_new_one_trains(name, kind):
    make, change = CHANGES[name]
    step(model := make(), optimizer := OPTIMIZERS[kind](model.parameters()))
    change(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FlowError, match="was replaced .*Make a new optimizer"):
        step(model, optimizer)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    step(model, OPTIMIZERS[kind](model.parameters()))


def test_a_model_that_still_has_the_old_layers_trains_moves_and_is_copied():
    dense = mlp()
    expected = dense(X)
    assert P.upcycle(from_module(dense), 4) == 1
    assert_close(dense(X), expected)
    for model in (dense, copy.deepcopy(dense), pickle.loads(pickle.dumps(dense))):
        step(model.double().float())
        assert not model(X).equal(expected)


def test_a_rewrite_that_adds_no_parameter_or_fails_leaves_the_optimizer_alone():
    model = nn.Sequential(nn.LayerNorm(8), *mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    assert P.rewrite(model, P.op(nn.LayerNorm), lambda _: nn.Identity()) == 1
    with pytest.raises(FlowError, match="outputs changed"):
        P.upcycle(model, 4, example=X, capacity_factor=0.1)
    before = model(X)
    step(model, optimizer)
    assert not model(X).equal(before)


def test_a_model_trains_on_after_a_flow_of_it_was_folded_for_inference():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    optimizer, before = torch.optim.AdamW(model.parameters()), model(X)
    folded = from_module(model)
    assert P.fold_batch_norm(folded, example=X) == 1
    step(model, optimizer)
    assert not model(X).allclose(before)
    assert_close(folded(X), before)
    P.fold_batch_norm(model, example=X)
    with pytest.raises(FlowError, match="was replaced"):
        step(model, optimizer)


def test_frozen_layers_may_be_replaced_by_frozen_ones():
    model = nn.Sequential(listed().requires_grad_(False), nn.Linear(8, 8))
    optimizer, before = torch.optim.AdamW(model.parameters()), model(X)
    assert P.group_branches(model) == 1
    step(model, optimizer)
    assert not model(X).allclose(before)


def test_clearing_the_gradient_by_hand_gets_the_same_error():
    old = list((model := mlp()).parameters())
    P.upcycle(model, 4)
    with pytest.raises(FlowError, match="was replaced"):
        old[0].grad = None
