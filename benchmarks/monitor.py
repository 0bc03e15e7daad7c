"""What `RoutingMonitor` adds to a Lightning step. In one fit, steps with and without it take turns.

python -m benchmarks.monitor
"""

import logging
import random
import tempfile
import warnings
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn

from flowroute import FlowBuilder, MoE, record
from flowroute.lightning import RoutingMonitor

from .timing import Times, describe, now, ratio

KINDS = ("without", "watching", "logging")
LOG_EVERY = 50  # Lightning's default
# tokens, dim, hidden, experts, layers, rounds
SIZES = [(64, 32, 64, 4, 1, 600), (512, 128, 256, 8, 2, 200), (1024, 128, 128, 32, 4, 60)]


class Model(lightning.LightningModule):
    def __init__(self, dim: int, hidden: int, n_experts: int, n_layers: int) -> None:
        super().__init__()
        builder = FlowBuilder()
        for _ in range(n_layers):
            builder.through(nn.LayerNorm(dim)).also(MoE(dim, hidden, n_experts, k=2))
        self.flow = builder.build()

    def training_step(self, x: Tensor) -> Tensor:
        with record(self) as rec:
            loss: Tensor = self.flow(x).square().mean()
        return loss + rec.aux_loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


class Timed(RoutingMonitor):
    """Times each step from its first hook to its last, with the monitor's work or without."""

    def __init__(self, rounds: int) -> None:
        super().__init__(dead_after=10**9)
        shuffle = random.Random(0)
        self.kinds = [kind for _ in range(rounds) for kind in shuffle.sample(KINDS, len(KINDS))]
        self.times: Times = {kind: [] for kind in KINDS}

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        self.kind = self.kinds.pop()
        trainer.log_every_n_steps = 1 if self.kind == "logging" else 10**9
        self.start = now(pl_module.device)
        if self.kind != "without":
            super().on_train_batch_start(trainer, pl_module, *args)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        if self.kind != "without":
            super().on_train_batch_end(trainer, pl_module, *args)
        self.times[self.kind].append(now(pl_module.device) - self.start)


def main() -> None:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    print(describe(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
    for tokens, *sizes, rounds in SIZES:
        monitor, batches = Timed(rounds), [torch.randn(tokens, sizes[0])] * (rounds * len(KINDS))
        with tempfile.TemporaryDirectory() as folder:
            lightning.Trainer(
                devices=1,
                max_epochs=1,
                callbacks=[monitor],
                logger=CSVLogger(folder),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Model(*sizes), iter(batches))
        watching, logs = (ratio(monitor.times, kind, "without") - 1 for kind in KINDS[1:])
        step = sorted(monitor.times["without"])[rounds // 2]
        print(
            f"{(tokens, *sizes)}: a step of {step * 1e3:.1f} ms takes {watching:+.1%}, or "
            f"{logs:+.1%} if it logs; {watching + (logs - watching) / LOG_EVERY:+.1%} in all"
        )


if __name__ == "__main__":
    main()
