"""The routers' numbers at the edges of their ranges."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, MoE, Switch, record, update_routers
from flowroute.routers import ExpertChoiceRouter, HashRouter, SinkhornRouter, TopKRouter


def with_logits(router, logits):
    """A switch of identities, whose router gives these logits for an input of 1."""
    router.weight.data = torch.tensor(logits)[:, None]
    return Switch(router, [nn.Identity() for _ in logits])


@pytest.mark.parametrize("normalize", [True, "detach"])
@pytest.mark.parametrize("low", [-60.0, -200.0])
def test_tiny_sigmoid_scores_give_the_weights_and_the_loss_of_exact_arithmetic(low, normalize):
    logits = [low, low - 1, low - 10, low - 10]
    switch = with_logits(TopKRouter(1, 4, k=2, score="sigmoid", normalize=normalize), logits)
    with record(switch) as rec:
        switch(torch.ones(6, 1))
    scores = torch.tensor(logits, dtype=torch.float64).sigmoid()
    assert_close(rec[""].routings[0].weight[0], (scores[:2] / scores[:2].sum()).float())
    assert_close(rec[""].losses["balance"], (2 * scores[:2].sum() / scores.sum()).float())


def test_weights_sum_to_one_when_a_bias_picks_a_score_that_underflows():
    router = TopKRouter(1, 4, k=2, bias_rate=0.1)
    router.balance_bias[2:] = 5
    switch = with_logits(router, [0.0, 0.0, -200.0, -201.0])
    assert_close(switch(torch.ones(3, 1)), torch.ones(3, 1))
    assert_close(
        with_logits(SinkhornRouter(1, 3, 2), [0.0, -200, -200])(torch.ones(1, 1)).item(), 1.0
    )


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("balance", ["batch", "sequence"])
def test_the_balance_loss_and_its_gradient_are_those_without_the_bias(score, balance):
    x, valid, found = torch.randn(3, 20, 8) + 2, torch.rand(3, 20) > 0.2, []
    for bias_rate in (None, 0.1):
        torch.manual_seed(1)
        moe = MoE(8, 4, 4, k=2, score=score, balance=balance, bias_rate=bias_rate)
        if bias_rate:
            moe.router.balance_bias.copy_(torch.tensor([9.0, 0, 0, -9]))
        with record(moe) as rec:
            moe(x, valid=valid)
        found.append((rec.aux_loss, torch.autograd.grad(rec.aux_loss, moe.router.weight)))
    assert rec[""].counts[[0, 3]].tolist() == [valid.sum(), 0]
    assert_close(*found)


@pytest.mark.parametrize("factor", [4, 1e9, 1e18, 1e300])
@pytest.mark.parametrize("kind", [TopKRouter, ExpertChoiceRouter])
def test_a_huge_capacity_drops_nothing(kind, factor):
    router, x = kind(8, 4, capacity_factor=factor), torch.randn(16, 8)
    assert router(x).keep.all()
    assert router(x, valid=torch.ones(16, dtype=torch.bool)).keep.all()


@pytest.mark.parametrize("drop", ["position", "score"])
def test_a_capacity_applies_in_training_alone(drop):
    moe, x = MoE(8, 8, 4, k=1, capacity_factor=0.5, drop=drop), torch.randn(32, 8) + 1
    assert (moe(x) == 0).all(-1).sum() >= 16
    evaluated = moe.eval()(x)
    moe.router.capacity_factor = None
    assert_close(evaluated, moe.train()(x))


def test_a_frozen_router_keeps_its_bias_until_it_thaws():
    moe = MoE(8, 16, 4, bias_rate=0.1)
    with record(moe) as rec:
        moe(torch.randn(31, 8))
    for is_trained in (False, True):
        moe.router.requires_grad_(is_trained)
        update_routers(moe, rec)
        assert moe.router.balance_bias.any() == is_trained


@pytest.mark.parametrize("router", [TopKRouter(8, 4), HashRouter(4), ExpertChoiceRouter(8, 4), abs])
def test_a_k_that_the_given_router_would_ignore_is_refused(router):
    with pytest.raises(FlowError, match="k is 2, but `router` was given"):
        MoE(8, 16, 4, k=2, router=router)


@pytest.mark.parametrize("hidden", [-10_000, torch.iinfo(torch.int64).min, 2])
@pytest.mark.parametrize("router", [TopKRouter(1, 4), HashRouter(4)])
def test_an_integer_mask_with_other_numbers_than_0_and_1_is_refused(router, hidden):
    x = torch.ones(3, 1) if isinstance(router, TopKRouter) else torch.arange(3)
    assert router(x, valid=torch.tensor([1, 1, 0])).valid.flatten().tolist() == [True, True, False]
    with pytest.raises(FlowError, match="additive mask"):
        router(x, valid=torch.tensor([0, 0, hidden]))


def test_an_integer_mask_works_under_vmap():
    router, x, valid = TopKRouter(4, 3), torch.randn(2, 5, 4), torch.randint(2, (2, 5))
    mapped = torch.vmap(lambda x, valid: router(x, valid).weight)(x, valid)
    assert_close(mapped, router(x, valid).weight)
