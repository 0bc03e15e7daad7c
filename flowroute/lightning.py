"""Callbacks for Lightning: one logs what the switches do, and one updates their routers.

>>> from lightning import Trainer
>>> trainer = Trainer(callbacks=[RoutingMonitor(), UpdateRouters()], logger=False)
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from .errors import require_size
from .inspection.monitoring import DeadBranches, Window
from .interop.pytorch import is_distributed
from .routing.recording.record import Record, record
from .routing.recording.updates import Loads, require_own_routers

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import rank_zero_warn
except ImportError as error:
    raise ImportError(
        "flowroute.lightning needs Lightning. In a clone of flowroute, run: "
        'pip install ".[lightning]"'
    ) from error

__all__ = ["RoutingMonitor", "UpdateRouters"]


class _Recording(Callback):
    """Keeps a record open from one hook to another."""

    def __init__(self) -> None:
        self._open: tuple[contextlib.ExitStack, Record] | None = None
        self._step_at_start = 0  # of this batch

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Tells the routers that their options are looked after. A `Tuner` trains without callbacks.
        self._begin(pl_module)
        self._end()

    def _begin(self, model: LightningModule) -> contextlib.ExitStack:
        self._end()
        stack = contextlib.ExitStack()
        self._open = stack, stack.enter_context(record(model))
        return stack

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        stack = self._begin(pl_module)
        self._step_at_start = trainer.global_step
        for optimizer in () if pl_module.automatic_optimization else trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer):
                stack.enter_context(optimizer.register_step_post_hook(self._note_step))

    def _note_step(self, *_: Any) -> None:
        self._step_at_start = -1  # `global_step` misses a step with `use_pl_optimizer=False`

    def _has_stepped(self, trainer: Trainer) -> bool:
        before, self._step_at_start = self._step_at_start, trainer.global_step
        return before != trainer.global_step

    def _end(self) -> Record | None:
        if self._open is None:  # the loader gave None for a batch
            return None
        (stack, rec), self._open = self._open, None
        stack.close()
        return rec

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end()  # a module that cuts its epoch short gets no end to that batch

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._end()


class RoutingMonitor(_Recording):
    """Logs each switch's load, entropy, dropped share and losses, over all ranks.

    Keys read "routing/<module path>/<train, val or test>/<figure>". Training figures are logged
    every `log_every_n_steps`, and describe that optimizer step. Validation and test figures
    describe the whole epoch. Before a validation and at the end of an epoch, the figures of the
    last training batch are put into `trainer.callback_metrics`, for other callbacks.

    Args:
        dead_after: Warn, once, of a branch that has had no row for this many optimizer steps.
            None never warns.
    """

    def __init__(self, dead_after: int | None = 50) -> None:
        super().__init__()
        patience = None if dead_after is None else require_size(dead_after, "dead_after")
        self._dead = DeadBranches(patience)
        self._training, self._evaluations = Window(), list[Window]()
        self._n_steps = 0  # since the last log
        self._unlogged: list[Record] | None = None  # the last batch's, unless that was logged

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training, self._n_steps = Window(), 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.automatic_optimization:
            will_log = trainer._logger_connector.should_update_logs
            has_stepped = not trainer.fit_loop._should_accumulate()
        else:  # Lightning's own interval then counts batches
            will_log = 0 < vars(trainer)["log_every_n_steps"] <= self._n_steps + 1
            has_stepped = self._has_stepped(trainer)
        rec = self._end()
        self._unlogged = [] if rec is None else [rec]
        if rec is not None:
            self._training.add(rec, in_full=will_log)
        if not has_stepped:
            return
        self._n_steps += 1
        if will_log:
            totals = self._training.read(_all_ranks(trainer), trainer.lightning_module)
            _log(trainer, totals.metrics("train"), trainer.loggers)
            for message in self._dead.warnings(totals, self._n_steps):
                rank_zero_warn(message)
            self._training, self._n_steps, self._unlogged = Window(), 0, None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_end(trainer, pl_module)
        self._catch_up(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        super().on_exception(trainer, pl_module)
        self._unlogged = None

    def _catch_up(self, trainer: Trainer) -> None:
        """Early stopping and checkpoints are about to look, however seldom the loggers do."""
        records, self._unlogged, window = self._unlogged, None, Window()
        if records is not None:
            for rec in records:
                window.add(rec, in_full=True)
            _log(
                trainer,
                window.read(_all_ranks(trainer), trainer.lightning_module).metrics("train"),
                [],
            )

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up(trainer)
        self._evaluations = [Window() for _ in range(_n_separate_loaders(trainer))]

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if not trainer.sanity_checking:
            self._begin(pl_module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if (rec := self._end()) is not None:
            self._evaluations[dataloader_idx].add(rec, in_full=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        windows, self._evaluations = self._evaluations, []
        if trainer.sanity_checking:
            return
        metrics: dict[str, float] = {}
        for number, window in enumerate(windows):
            stage = ("test" if trainer.testing else "val") + (f"_{number}" * (len(windows) > 1))
            metrics |= window.read(_all_ranks(trainer), trainer.lightning_module).metrics(stage)
        # `validate` and `test` return only what is logged like this. Without a sync, it warns.
        pl_module.log_dict(metrics, sync_dist=True, reduce_fx="max")

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def state_dict(self) -> dict[str, Any]:
        return self._dead.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._dead.load_state_dict(state_dict)


class UpdateRouters(_Recording):
    """Calls `update_routers` after each optimizer step, with the load of all ranks."""

    def __init__(self) -> None:
        super().__init__()
        self._loads = Loads()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._loads = Loads()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (rec := self._end()) is not None:
            self._loads.add(pl_module, rec)
            require_own_routers(rec)
        if self._has_stepped(trainer):
            ranks = _all_ranks(trainer)
            self._loads.update(lambda *_: [] if ranks is None else [ranks])
            self._loads = Loads()


def _all_ranks(trainer: Trainer) -> "dist.ProcessGroup | None":
    return dist.group.WORLD if trainer.world_size > 1 and is_distributed() else None


def _n_separate_loaders(trainer: Trainer) -> int:
    """A `CombinedLoader` that is not sequential gives one batch of all its loaders."""
    loop: Any = trainer._active_loop
    return len(loop.max_batches) if loop._is_sequential else 1


def _log(trainer: Trainer, metrics: dict[str, float], loggers: list[Any]) -> None:
    """Not by `LightningModule.log`, which would revisit every key at every later step."""
    tensors = dict(zip(metrics, torch.tensor(list(metrics.values()), device="cpu"), strict=True))
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    if metrics:
        for logger in loggers:
            logger.log_metrics(metrics, step=trainer.fit_loop.epoch_loop._batches_that_stepped)
