import lightning
import torch
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flowroute import FlowBuilder, MoE, record


class Regressor(lightning.LightningModule):
    """Keeps its own record of every batch, for the tests to compare with."""

    def __init__(self, n_experts=4, **router):
        super().__init__()
        self.save_hyperparameters()
        self.flow = self.make_flow(n_experts, router)
        self.records, self.group = {"train": [], "val": []}, None

    def make_flow(self, n_experts, router):
        builder = FlowBuilder(nn.Linear(4, 4)).through(MoE(4, 8, n_experts, **router))
        return builder.through(nn.Linear(4, 1)).build()

    def loss(self, batch, stage):
        x, y = batch
        with record(self, group=self.group) as rec:
            loss = (self.flow(x) - y).square().mean()
        self.records[stage].append(rec)
        return loss + rec.aux_loss

    def training_step(self, batch):
        return self.loss(batch, "train")

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.loss(batch, "val")

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03, foreach=False)


class Notebook(Logger):
    name, version = "notebook", 0

    def __init__(self):
        super().__init__()
        self.entries = []

    def log_metrics(self, metrics, step=None):
        self.entries.append((step, {key: x for key, x in metrics.items() if key != "epoch"}))

    def log_hyperparams(self, *args, **kwargs):
        pass


def data(n_rows=64):
    x = torch.randn(n_rows, 4, generator=torch.Generator().manual_seed(n_rows))
    return x, x[:, :1] - x[:, 1:2]


def loader(n_rows=64, batch_size=8):
    return DataLoader(TensorDataset(*data(n_rows)), batch_size=batch_size)


def trainer(*callbacks, **options):
    quiet = ("enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "log_every_n_steps": 1}
    options = dict.fromkeys(quiet, False) | defaults | {"logger": Notebook()} | options
    return lightning.Trainer(callbacks=list(callbacks), **options)
