"""A record over all ranks against one process on the joined batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowError, Loop, MoE, record, replay, update_routers
from flowroute.routers import ThresholdHalting, ThresholdRouter

from .ranks import own_device
from .training import fsdp_units, grid

ROUTERS = {
    "top-k": lambda: {"z_coef": 0.1, "bias_rate": 0.1},
    "by sequence": lambda: {"balance": "sequence", "z_coef": 0.1},
    "threshold": lambda: {"router": ThresholdRouter(4, 6, entropy_coef=0.1)},
}


def padded(ranks):
    """Sequences of 5, of which rank 0 has one, with one real token, and rank 1 has four."""
    x = torch.randn(5, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    valid = torch.arange(5) < torch.tensor([1, 5, 0, 2, 4])[:, None]
    own = slice(0 if 0 in ranks else 1, 5 if 1 in ranks else 1)
    return x[own].to(own_device()), valid[own].to(own_device())


def figures(router, ranks=None):
    torch.manual_seed(0)
    layer = MoE(4, 3, 6, **ROUTERS[router]()).double().to(own_device())
    x, valid = padded(ranks or [dist.get_rank()])
    with record(layer, group=dist.group.WORLD) as rec:
        layer(x, valid=valid)
        layer(-x, valid=valid)
        inside = rec.aux_loss
    (gradient,) = torch.autograd.grad(rec.aux_loss, layer.router.weight)
    if dist.is_initialized():
        dist.all_reduce(gradient.div_(2))
    update_routers(layer, rec)
    entry = rec[""]
    read = [entry.counts, entry.dropped, entry.imbalance, entry.entropy, entry.losses]
    return [*read, inside, rec.aux_loss, gradient, list(layer.buffers())]


@pytest.mark.parametrize("router", ROUTERS)
def test_figures_losses_and_updates_are_those_of_the_joined_batch(two, router):
    for result in two.run(figures, router):
        assert_close(result, figures(router, ranks=[0, 1]))


def reading():
    layer = MoE(4, 3, 4, capacity_factor=0.5).to(own_device())
    with record(layer, group=grid()["experts"]) as rec:
        layer(torch.ones(4 * dist.get_rank(), 4, device=own_device()))
        with pytest.raises(FlowError, match="after the block"):
            _ = rec[""].counts
        assert repr(rec[""]) == "SwitchRecord(...)"
    if dist.get_rank() == 2:
        return (
            int(rec[""].counts.sum()),
            rec[""].dropped,
            list(rec[""].losses),
            len(rec[""].routings),
        )


def test_one_rank_alone_may_read_the_figures_of_its_group(four):
    assert four.run(reading) == [None, None, (10, 0.75, ["balance"], 1), None]


def updated(group):
    layer = MoE(4, 3, 2, k=1, bias_rate=0.5).to(own_device())
    nn.init.eye_(layer.router.weight)
    with record(layer) as rec:
        layer(torch.eye(4, device=own_device())[[dist.get_rank()] * (1 + dist.get_rank())])
    update_routers(layer, rec, group=dist.group.WORLD if group else "local")
    return layer.router.balance_bias.tolist()


def test_the_update_alone_may_be_taken_over_all_ranks(two):
    assert two.run(updated, group=False) == [[-0.5, 0.5], [0.5, -0.5]]
    assert two.run(updated, group=True) == [[0.5, -0.5]] * 2


def replayed_steps(is_loop):
    scorer = nn.Linear(1, 1)
    nn.init.ones_(scorer.weight), nn.init.zeros_(scorer.bias)
    until, steps = ThresholdHalting(3, scorer), [lambda x: x + 1] * 3
    model = (
        Loop(steps[0], until=until, max_steps=4)
        if is_loop
        else Cascade(steps, [torch.abs] * 3, until)
    )
    model = fsdp_units(model.to(own_device()))
    x = torch.full((2, 1), 2.0 * dist.get_rank(), device=own_device())
    with torch.no_grad():
        with record(model) as rec:
            model(x)
        with replay(model, rec), record(model, group=dist.group.WORLD) as again:
            model(x)
    return again[""].counts.tolist()


def test_a_replay_keeps_a_condition_with_collectives_in_step(two):
    assert two.run(replayed_steps, is_loop=True) == [[0, 2, 0, 2, 0]] * 2
    assert two.run(replayed_steps, is_loop=False) == [[2, 0, 2]] * 2
