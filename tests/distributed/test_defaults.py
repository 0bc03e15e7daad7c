"""With no option, many processes train a router as one process does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from flowroute import Cascade, FlowError, Loop, MoE, Routing, Switch, record, update_routers
from flowroute.routers import ArgmaxRouter, InputRouter, ThresholdHalting

from ..routing.test_no_rows import Pooled
from .ranks import own_device
from .training import (
    ddp,
    fsdp,
    fsdp_units,
    grid,
    hybrid,
    line,
    one_mesh,
    state_of,
    two_meshes,
    whole,
)


def rows_of(rank):
    """Each rank's favour other experts."""
    generator = torch.Generator().manual_seed(rank)
    x = torch.randn(16, 4, generator=generator) + 2 * torch.randn(4, generator=generator)
    return x.to(own_device())


def compiled_ddp(model):
    return nn.parallel.DistributedDataParallel(
        torch.compile(model, backend="aot_eager", fullgraph=True)
    )


def in_pairs(model):
    return nn.parallel.DistributedDataParallel(model, process_group=grid().get_group("experts"))


def bias_after_steps(wrap, ranks=None, passes_wrapper=True):
    torch.manual_seed(0)
    moe = MoE(4, 4, 4, k=1, bias_rate=0.02).to(own_device())
    inner = nn.Sequential(moe)
    model = inner if wrap is None else wrap(inner)
    x = torch.cat([rows_of(rank) for rank in ranks or [dist.get_rank()]])
    for _ in range(8):
        with record(model if passes_wrapper else inner) as rec:
            model(x).sum().backward()
        update_routers(model if passes_wrapper else inner, rec)
    return moe.router.balance_bias


@pytest.mark.parametrize("wrap", [ddp, fsdp, fsdp_units, hybrid, one_mesh, two_meshes])
def test_a_bias_follows_all_ranks_that_hold_the_router(four, wrap):
    expected = bias_after_steps(None, range(4))
    assert not torch.equal(expected, bias_after_steps(None, [0]))
    assert_close(four.run(bias_after_steps, wrap), [expected] * 4)


def test_also_for_the_model_inside_the_wrapper_and_no_further_than_the_wrappers_ranks(four):
    first, second = bias_after_steps(None, [0, 1]), bias_after_steps(None, [2, 3])
    found = four.run(bias_after_steps, in_pairs, passes_wrapper=False)
    assert_close(found, [first, first, second, second])


def with_no_wrapper():
    with pytest.raises(FlowError, match="unknown which of the 2 ranks.*group='local'"):
        bias_after_steps(None)
    plain = MoE(4, 4, 4).to(own_device())
    with record(plain) as rec:
        plain(rows_of(0))
    update_routers(plain, rec)  # it has no bias, and so needs no ranks


def test_a_router_that_nothing_wraps_needs_its_ranks_named(two):
    two.run(with_no_wrapper)


def never_applied(wrap):
    model = wrap(nn.Sequential(MoE(4, 4, 4, balance_coef=1)).to(own_device()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(6):
        optimizer.zero_grad()
        try:
            model(rows_of(dist.get_rank())).square().mean().backward()
        except FlowError:
            return step
        optimizer.step()


@pytest.mark.parametrize("wrap", [ddp, fsdp, fsdp_units, one_mesh])
def test_a_loss_that_nobody_applies_stops_all_ranks_at_one_step(two, wrap):
    assert two.run(never_applied, wrap) == [3, 3]


def chooser(kind, scorer):
    layers, until = [nn.Linear(4, 4) for _ in range(4)], ThresholdHalting(0.6, Confidence(scorer))
    if kind == "switch":
        return Switch(ArgmaxRouter(scorer), layers[:2])
    if kind == "loop":
        return Loop(layers[0], until=until, max_steps=2)
    return Cascade(layers[:2], layers[2:], until)


class Confidence(nn.Module):
    def __init__(self, scorer):
        super().__init__()
        self.scorer = scorer

    def forward(self, x):
        return self.scorer(x).softmax(-1).amax(-1)


def scorer_has_moved(kind, wrap, has_loss):
    scorer = nn.Linear(4, 2)
    model = wrap(nn.Sequential(chooser(kind, scorer)).to(own_device()))
    before, optimizer = state_of(scorer), torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        with record(model) as rec:
            loss = model(x := rows_of(dist.get_rank())).square().mean()
        if has_loss:  # on one rank, which is enough
            loss = loss + dist.get_rank() * scorer(x).square().mean()
        (loss + rec.aux_loss).backward()
        optimizer.step()
    return not torch.equal(state_of(scorer)[0], before[0])


@pytest.mark.parametrize("wrap", [ddp, compiled_ddp, fsdp, fsdp_units])
@pytest.mark.parametrize("kind", ["switch", "loop", "cascade"])
def test_weight_decay_leaves_a_scorer_that_no_loss_trains(two, kind, wrap):
    assert two.run(scorer_has_moved, kind, wrap, has_loss=False) == [False, False]


def reentrant(model):
    checkpointed = checkpoint_wrapper(model[0], CheckpointImpl.REENTRANT)
    return nn.Sequential(nn.Linear(4, 4), checkpointed).to(own_device())


def reentrant_ddp(model):
    return ddp(reentrant(model))


def reentrant_fsdp(model):
    return fsdp(reentrant(model))


@pytest.mark.parametrize("wrap", [reentrant_ddp, reentrant_fsdp])
@pytest.mark.parametrize("kind", ["switch", "loop", "cascade"])
def test_also_inside_a_reentrant_checkpoint(two, kind, wrap):
    assert two.run(scorer_has_moved, kind, wrap, has_loss=False) == [False, False]


def test_a_scorer_that_a_loss_trains_on_one_rank_moves_on_all(two):
    assert two.run(scorer_has_moved, "switch", ddp, has_loss=True) == [True, True]


class StartsAtZero(nn.Sequential):
    """At the first step, its first layer's real gradient is zero."""

    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 2))
        nn.init.zeros_(self[1].weight)

    def forward(self, x):
        weight, index = super().forward(x).softmax(-1).max(-1)
        return Routing(index, weight)


def has_all_gradients(wrap, scale):
    switch = Switch(StartsAtZero(), [nn.Linear(4, 4), nn.Linear(4, 4)]).to(own_device())
    model = switch if wrap is None else wrap(switch)
    (scale * model(rows_of(dist.get_rank())).sum()).backward()
    return all(parameter.grad is not None for parameter in switch.parameters())


@pytest.mark.parametrize(("wrap", "scale"), [(ddp, 1), (fsdp, 1), (None, 0)])
def test_a_router_that_is_trained_keeps_gradients_that_happen_to_be_zero(two, wrap, scale):
    assert two.run(has_all_gradients, wrap, scale) == [True, True]


def gradient_of_a_mean(n_busy_ranks):
    switch = Switch(InputRouter("to"), [nn.Linear(4, 4), Pooled()]).to(own_device())
    for module in (*switch.branches, switch):
        fully_shard(module, mesh=line())
    to = torch.full((16,), int(dist.get_rank() < n_busy_ranks), device=own_device())
    switch(rows_of(dist.get_rank()), to=to).sum().backward()
    weight = switch.branches[1].linear.weight
    return whole(weight, weight.grad)


@pytest.mark.parametrize("n_busy_ranks", [0, 1])
def test_under_fsdp_a_mean_over_no_rows_adds_nothing_to_the_other_ranks_gradient(two, n_busy_ranks):
    expected = rows_of(0).sum(0).expand(4, 4) * n_busy_ranks / 2
    assert_close(two.run(gradient_of_a_mean, n_busy_ranks), [expected] * 2)
