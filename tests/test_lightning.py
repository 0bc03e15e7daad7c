import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flowroute import FlowBuilder, record
from flowroute.routers import TopKRouter

from .helpers import linears


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        builder = FlowBuilder().input("x", shape=(None, 4), dtype=torch.float32)
        builder.switch(TopKRouter(4, 3, k=2), linears(3)).through(nn.Linear(4, 1))
        self.flow = builder.build()

    def training_step(self, batch):
        x, y = batch
        with record(self) as rec:
            loss = (self.flow(x) - y).square().mean()
        return loss + rec.aux_loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "64-true"])
def test_a_flow_trains_and_reloads_in_a_lightning_module(device, precision, tmp_path):
    x = torch.randn(128, 4)
    y, model = x[:, :1] - x[:, 1:2], Regressor()
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        precision=precision,
        max_epochs=10,
        barebones=True,
        default_root_dir=tmp_path,
    )
    trainer.fit(model, DataLoader(TensorDataset(x, y), batch_size=16))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = Regressor.load_from_checkpoint(tmp_path / "last.ckpt", "cpu", weights_only=True)
    assert (loaded.flow(x) - y).square().mean() < 0.02 * y.var()
