"""A stage of a pipeline applies its routers' losses, though the schedule runs the backward pass."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from flowroute import FlowError, MoE, record, update_routers

from .ranks import own_device

MICRO_BATCHES, STEPS = 4, 5


class Stage(nn.Module):
    def __init__(self, attaches=True):
        super().__init__()
        self.moe, self.attaches = MoE(4, 6, 3, balance_coef=3, bias_rate=0.05), attaches
        self.records = []

    def forward(self, x):
        with record(self.moe) as rec:
            out = x + self.moe(x)
        self.records.append(rec)
        return rec.attach_aux_loss(out, scale=1.0) if self.attaches else out


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(2, 6 * MICRO_BATCHES, 4, generator=generator).to(own_device())


def finish_step(stages, optimizer):
    optimizer.step()
    optimizer.zero_grad()
    for stage in stages:
        update_routers(stage.moe, *stage.records[-MICRO_BATCHES:], group="local")


def build(n_stages, attaches):
    torch.manual_seed(0)
    return nn.Sequential(*[Stage(attaches) for _ in range(n_stages)]).to(own_device())


def in_one_process(n_stages):
    stages = build(n_stages, attaches=False)
    optimizer = torch.optim.SGD(stages.parameters(), lr=0.1)
    for step in range(STEPS):
        for x, y in batch(step).chunk(MICRO_BATCHES, dim=1):
            loss = mse_loss(stages(x), y) + sum(stage.records[-1].aux_loss for stage in stages)
            (loss / MICRO_BATCHES).backward()
        finish_step(stages, optimizer)
    return [stage.state_dict() for stage in stages]


def in_a_pipeline(name, n_stages):
    numbers, whole = range(dist.get_rank(), n_stages, 2), build(n_stages, attaches=True)
    stages = [pipelining.PipelineStage(whole[n], n, n_stages, own_device()) for n in numbers]
    schedule = getattr(pipelining, name)(
        stages if len(stages) > 1 else stages[0], MICRO_BATCHES, loss_fn=mse_loss
    )
    optimizer = torch.optim.SGD([p for n in numbers for p in whole[n].parameters()], lr=0.1)
    for step in range(STEPS):
        x, y = batch(step)
        schedule.step(target=y) if dist.get_rank() else schedule.step(x)
        finish_step([whole[n] for n in numbers], optimizer)
    return [whole[n].state_dict() for n in numbers]


@pytest.mark.parametrize(
    ("name", "n_stages"),
    [("ScheduleGPipe", 2), ("Schedule1F1B", 2), ("ScheduleInterleavedZeroBubble", 4)],
)
def test_a_pipeline_trains_as_one_process_that_adds_the_losses(two, name, n_stages):
    if "ZeroBubble" in name and torch.__version__ < "2.12":
        pytest.skip("this torch can't split the backward pass of a custom autograd function")
    expected = in_one_process(n_stages)
    assert_close(two.run(in_a_pipeline, name, n_stages), [expected[::2], expected[1::2]])


def without_the_loss():
    module, alone = build(1, attaches=False)[0], dist.new_subgroups(1)[0]
    stage = pipelining.PipelineStage(module, 0, 1, own_device(), group=alone)
    schedule = pipelining.ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=mse_loss)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    x, y = batch(0)
    for step in range(1000):
        schedule.step(x, target=y + step % 2)  # so that the weights never settle
        finish_step([module], optimizer)
    with pytest.raises(RuntimeError) as caught:  # torch's, around ours
        schedule.step(x, target=y)
    assert isinstance(caught.value.__cause__, FlowError)
    return str(caught.value.__cause__)


def test_a_stage_that_drops_its_loss_is_told_how_to_attach_it(two):
    assert all("attach_aux_loss" in message for message in two.run(without_the_loss))
