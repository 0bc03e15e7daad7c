"""A flow as a plain part of a LightningModule."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, Switch
from flowroute.lightning import RoutingMonitor, UpdateRouters
from flowroute.routers import TopKRouter

from ..helpers import linears
from .modules import Regressor, data, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Declared(Regressor):
    def make_flow(self, n_experts, router):
        builder = FlowBuilder().input("x", shape=(None, 4), dtype=torch.float32)
        builder.switch(TopKRouter(4, n_experts, k=2, **router), linears(n_experts))
        return builder.through(nn.Linear(4, 1)).build()


@pytest.mark.parametrize("kind", [Regressor, Declared])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_it_trains_and_reloads_with_its_hyperparameters(device, kind, precision, tmp_path):
    model, (x, y) = kind(n_experts=3, bias_rate=1e-3), data(128)
    callbacks = RoutingMonitor(), UpdateRouters()
    fit = trainer(*callbacks, accelerator=device.type, precision=precision, max_epochs=10)
    fit.fit(model, loader(128, 16))
    fit.save_checkpoint(tmp_path / "last.ckpt")
    loaded = kind.load_from_checkpoint(tmp_path / "last.ckpt", "cpu", weights_only=True)
    assert dict(loaded.hparams) == {"n_experts": 3, "bias_rate": 1e-3}
    assert (loaded.flow(x) - y).square().mean() < 0.02 * y.var()
    (bias,), (trained,) = loaded.buffers(), model.buffers()
    assert bias.any()
    assert_close(bias, trained, check_device=False)


class Given(lightning.LightningModule):
    def __init__(self, flow, ignore=()):
        super().__init__()
        self.save_hyperparameters(ignore=list(ignore))
        self.flow = flow


@pytest.mark.parametrize("pickled", [True, False])
def test_a_flow_as_an_argument(pickled, tmp_path):
    model, fit, x = Given(Regressor().flow, () if pickled else ["flow"]), trainer(), data()[0]
    fit.strategy.connect(model)
    fit.save_checkpoint(tmp_path / "last.ckpt")
    given = {} if pickled else {"flow": Regressor().flow}
    loaded = Given.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=not pickled, **given)
    assert_close(loaded.flow(x), model.flow(x))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_resumed_run_equals_an_unbroken_one(precision, tmp_path):
    def run(epochs, *more, ckpt_path=None):
        model, callbacks = Regressor(bias_rate=0.02), (RoutingMonitor(), UpdateRouters(), *more)
        fit = trainer(
            *callbacks,
            max_epochs=epochs,
            precision=precision,
            accumulate_grad_batches=3,
            enable_checkpointing=bool(more),
        )
        fit.fit(model, loader(), ckpt_path=ckpt_path, weights_only=True)
        return model.state_dict(), fit.logger.entries

    expected, logged = run(4, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    resumed, logged_again = run(4, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert_close(resumed, expected, rtol=0, atol=0)
    assert logged_again == logged[6:]


def test_sync_batchnorm_converts_the_layers_of_a_flow():
    branches = [nn.BatchNorm1d(4), nn.Identity()]
    flow = FlowBuilder(nn.BatchNorm1d(4)).through(Switch(lambda x: 0, branches)).build()
    nn.SyncBatchNorm.convert_sync_batchnorm(flow)(data()[0])
    norms = [x for x in flow.modules() if isinstance(x, nn.SyncBatchNorm)]
    assert [int(norm.num_batches_tracked) for norm in norms] == [1, 1]
