"""Train the model of train_plain.py in Lightning, on one process or several.

    python examples/train_lightning.py --devices 2 --parallel experts

Each switch's load, entropy and losses are logged to metrics.csv in the --output folder.
"""

import argparse
import os
import sys
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from train_plain import DigitNet, make_loaders

from flowroute import record
from flowroute.distributed import clip_grad_norm_, expert_parallel, expert_parameters
from flowroute.lightning import RoutingMonitor, UpdateRouters


class Classifier(lightning.LightningModule):
    def __init__(self, width: int = 64, n_experts: int = 8) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.flow = DigitNet(width, n_experts)

    def configure_model(self) -> None:
        """Shard once under `ModelParallelStrategy`. Lightning calls this hook for every stage."""
        if self.device_mesh is not None and not isinstance(self.flow, FSDPModule):
            mesh = self.device_mesh["data_parallel"]
            expert_parallel(self.flow, mesh)
            fully_shard(self.flow, mesh=mesh, ignored_params=expert_parameters(self.flow))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        with record(self, group=torch.distributed.group.WORLD) as rec:  # None in one process
            logits = self.flow(images)
        return nn.functional.cross_entropy(logits, labels) + rec.aux_loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("accuracy", self.flow.accuracy(*batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

    def configure_gradient_clipping(self, *args: Any, **kwargs: Any) -> None:
        clip_grad_norm_(self.parameters(), 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--devices", type=int, default=1, help="on each machine")
    parser.add_argument("--nodes", type=int, default=1, help="machines")
    parser.add_argument("--parallel", choices=["ddp", "experts"], default="ddp")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--quick", dest="epochs", action="store_const", const=2, help="2 epochs")
    parser.add_argument("--output", default="logs", help="a folder for metrics and checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    lightning.seed_everything(args.seed)
    world = args.devices * args.nodes
    strategy: Any = "auto"
    if args.parallel == "experts":
        # Tensor-parallel ranks would all get the same batch, so make every rank data parallel.
        strategy = ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        devices=args.devices,
        num_nodes=args.nodes,
        strategy=strategy,
        max_epochs=args.epochs,
        callbacks=[RoutingMonitor(), UpdateRouters()],
        logger=CSVLogger(args.output),
        log_every_n_steps=10,
    )
    trainer.fit(Classifier(), *make_loaders(args.seed, 64 // world))
    for key, value in sorted(trainer.callback_metrics.items()):
        if "/train/" not in key:
            trainer.print(f"{key}: {value:.3f}")


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():  # for the reason, see train_distributed.py
        sys.stdout.flush()
        os._exit(0)
