import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, MoE, Switch, record
from flowroute.routers import GumbelRouter, TopKRouter
from flowroute.saving.descriptions import build, describe

BOTH = pytest.mark.parametrize("cls", [TopKRouter, GumbelRouter])


def train(switch, steps, with_loss=True):
    """Running the block always helps, and the inputs have no mean that a weight could use."""
    optimizer = torch.optim.Adam(switch.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for x in torch.randn(steps, 128, 4):
        if with_loss:
            with record(switch) as rec:
                out = switch(x)
        else:
            out = switch(x)
        loss = (out - x.flip(1) * (2 * x[:, :1]).sigmoid()).square().mean()
        (loss + rec.aux_loss if with_loss else loss).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    return switch.eval()


def skipping(router):
    return Switch(router, [torch.zeros_like, nn.Linear(4, 4)])


@BOTH
@pytest.mark.parametrize("budget", [0.1, 0.25, 0.7])
def test_the_share_that_runs_lands_on_the_budget(cls, budget):
    switch = train(skipping(cls(4, 2, costs=[0, 1], budget=budget)), 250)
    assert abs(switch.router(torch.randn(9000, 4)).index.float().mean() - budget) < 0.04


def test_a_rows_cost_is_that_of_all_its_slots():
    moe = train(MoE(4, 8, 4, k=2, zero_experts=2, costs=[5] * 4 + [0] * 2, budget=3), 250)
    index = moe.router(torch.randn(9000, 4)).index
    assert abs(5 * (index < 4).sum(1).float().mean() - 3) < 0.3
    moe.budget = 8
    assert moe.router.budget == 8


@BOTH
def test_the_loss_counts_the_real_rows_of_evaluation_and_replaces_the_balance_loss(cls):
    options = {"noise": 9.0} if cls is TopKRouter else {}
    router, x = cls(4, 2, costs=torch.tensor([2, 6]), budget=2.4, **options), torch.randn(50, 4)
    switch, valid = skipping(router), torch.arange(50) < 30
    with record(switch) as rec:
        switch(x, valid=valid)
    share = router.eval()(x[:30]).index.float().mean()
    assert rec[""].losses.keys() == {"budget"}
    doubt = router(x[:30]).scores.prod(1).mean()
    assert_close(rec.aux_loss, (share - 0.1).abs() - 0.05 + doubt / 4)
    router.balance_coef = 0.1
    assert router.losses(router(x)).keys() == {"balance", "budget"}


@BOTH
def test_a_budget_that_is_never_applied_stops_the_run(cls):
    with pytest.raises(FlowError, match="budget_coef=1 has been trained"):
        train(skipping(cls(4, 2, costs=[0, 1], budget=0.5)), 9, with_loss=False)


@BOTH
def test_a_budget_survives_a_pickle_a_description_and_a_graph(cls):
    switch, x = train(skipping(cls(4, 2, costs=[0, 1], budget=0.2)), 5), torch.randn(9, 4)
    router = switch.router
    rebuilt = build(describe(router, torch.float32), "", list).eval()
    rebuilt.load_state_dict(router.state_dict())
    for other in (rebuilt, pickle.loads(pickle.dumps(router))):
        assert_close(other.losses(other(x)), router.losses(router(x)))
    torch.compiler.reset()
    assert_close(torch.compile(switch, backend="eager", fullgraph=True)(x), switch(x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": 0.5}, "needs both"),
        ({"costs": [0, 1]}, "needs both"),
        ({"costs": [0, 1, 2], "budget": 1}, "each of the 2 branches"),
        ({"costs": [0, -1], "budget": 0}, "A cost is -1"),
        ({"costs": [0, 1], "budget": 25}, "a row costs from 0 to 1"),
        ({"costs": [1, 1], "budget": 1}, "costs that differ"),
        ({"costs": [0, 1], "budget": 1, "k": 2}, "with k=2 a row costs from 1 to 1"),
        ({"costs": [0, 1], "budget": 0.5, "bias_rate": 0.1}, "against the budget"),
    ],
)
def test_a_budget_that_cannot_act_is_refused(options, words):
    with pytest.raises(FlowError, match=words):
        TopKRouter(4, 2, **options)


def test_assignments_are_checked_and_a_subclass_keeps_its_own_names():
    with pytest.raises(FlowError, match="made without a budget"):
        GumbelRouter(4, 2).budget = 0.5
    with pytest.raises(FlowError, match="a row costs from 2 to 3"):
        GumbelRouter(4, 2, costs=[0, 1], budget=0.5).costs = [2, 3]

    class Priced(TopKRouter):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("costs", torch.ones(3))
            self.budget = "low"

    router = Priced()
    assert router.losses(router(torch.randn(3, 4))).keys() == {"balance"}
