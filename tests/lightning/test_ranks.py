"""Lightning's own strategies on real processes, against one process on the joined batch."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.testing import assert_close

from flowroute import FlowBuilder, Switch
from flowroute.distributed import clip_grad_norm_, load_checkpoint
from flowroute.lightning import RoutingMonitor, UpdateRouters
from flowroute.routers import TopKRouter

from ..distributed import training
from ..distributed.ranks import own_device
from ..distributed.training import state_of
from ..helpers import linears
from .modules import Regressor, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Spread(Regressor):
    """A `MoE` after a switch, whose last branch is a switch that only rank 1's rows reach."""

    layout = None

    def make_flow(self, n_experts, router):
        inner = Switch(TopKRouter(4, 2, k=2), linears(2), idle="zero")
        builder = FlowBuilder().switch(self.choose, [*linears(2), inner], idle="zero")
        return builder.through(super().make_flow(n_experts, router), name="rest").build()

    @staticmethod
    def choose(x):
        return 2 * (x[:, 0] > 5)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        is_odd = torch.arange(len(batch[0])) % 2 if self.group is None else dist.get_rank() % 2
        batch[0][:, 0] += 10 * is_odd
        return batch

    def configure_model(self):
        self.group = dist.group.WORLD
        if self.layout is not None and not hasattr(self.flow, "reshard"):
            getattr(training, self.layout)(self.flow)

    def configure_gradient_clipping(self, optimizer, **_):
        clip_grad_norm_(self.parameters(), 1.0)


def fit(layout=None, *, epochs=2, resume=None, save=None, sharded=True, on_meta=False):
    size, options = dist.get_world_size() if dist.is_initialized() else 1, {}
    if layout is not None:
        strategy = ModelParallelStrategy(size, 1, save_distributed_checkpoint=sharded)
        options = {"strategy": "ddp" if layout == "ddp" else strategy, "devices": size}
    launched = {"LOCAL_RANK": str(dist.get_rank())} if layout else {}
    with mock.patch.dict(os.environ, launched), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning|torch")
        run = trainer(
            RoutingMonitor(),
            UpdateRouters(),
            accelerator=own_device().type,
            max_epochs=epochs,
            accumulate_grad_batches=2,
            precision="32-true",
            **options,
        )
        torch.manual_seed(1 if resume else 0)
        with run.init_module(empty_init=on_meta) if on_meta else torch.device("cpu"):
            model = Spread(bias_rate=0.02, balance_coef=0.3)
        model.layout = None if layout == "ddp" else layout
        run.fit(model, *[in_order(rows, size) for rows in (32, 16)], ckpt_path=resume)
        if save:
            run.save_checkpoint(save)
    metrics = {key: value.item() for key, value in run.callback_metrics.items()}
    return state_of(model), metrics


def in_order(n_rows, size):
    """Batches of 8 over all ranks, which Lightning's own sampler would shuffle."""
    dataset = loader(n_rows).dataset
    rank = dist.get_rank() if size > 1 else 0
    sampler = torch.utils.data.DistributedSampler(dataset, size, rank, shuffle=False)
    return torch.utils.data.DataLoader(dataset, 8 // size, sampler=sampler)


@pytest.mark.parametrize(
    ("size", "layout"), [(2, "ddp"), (2, "fsdp"), (2, "one_mesh"), (4, "two_meshes")]
)
def test_weights_and_logs_equal_those_of_one_process(two, four, size, layout):
    weights, metrics = fit()
    results = {2: two, 4: four}[size].run(fit, layout)
    assert "routing/flow.switch.branches.2/train/loss/balance" in metrics
    for own_weights, own_metrics in results:
        assert_close(own_weights, weights, rtol=1e-4, atol=1e-4)
        assert own_metrics == results[0][1]
        assert own_metrics.keys() == metrics.keys()
        same = [key for key in metrics if "loss" not in key]  # a mean of the ranks' own
        assert [own_metrics[key] for key in same] == pytest.approx([metrics[k] for k in same], 1e-4)


@pytest.mark.parametrize("sharded", [True, False])
def test_a_run_resumes_on_another_number_of_ranks(two, four, tmp_path, sharded):
    path = tmp_path / "last.ckpt"
    saved = two.run(fit, "one_mesh", epochs=1, save=path, sharded=sharded)[0][0]
    for weights, _ in four.run(fit, "two_meshes", resume=path, on_meta=True):
        assert_close(weights, fit()[0], rtol=1e-4, atol=1e-4)

    if sharded:
        load_checkpoint(path, alone := Spread(bias_rate=0.02))
    else:
        alone = Spread.load_from_checkpoint(path, "cpu", weights_only=True)
    assert_close(state_of(alone), saved)


def test_experts_that_lightning_brings_from_the_meta_device_differ(two):
    weights, _ = two.run(fit, "one_mesh", epochs=0, on_meta=True)[0]
    stacks = [x.flatten(1) for x in weights if x.ndim == 3]
    assert [len(stack.unique(dim=0)) for stack in stacks] == [4, 4]
    assert all(stack.abs().max() <= 0.5 for stack in stacks)
