"""`RoutingMonitor` and `UpdateRouters` in one process."""

import copy
import csv
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from flowroute import Cascade, FlowBuilder, FlowError, Loop, Switch, record, update_routers
from flowroute.inspection.monitoring import DeadBranches, Window
from flowroute.lightning import RoutingMonitor, UpdateRouters
from flowroute.routers import (
    ExpertChoiceRouter,
    FixedRouter,
    LearnedHalting,
    SinkhornRouter,
    TopKRouter,
)
from flowroute.routing.recording import log

from .modules import Regressor, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def figures(records, stage):
    """What the monitor should log for these records, of batches of one size."""
    entries = [rec["flow.moe"] for rec in records]
    counts = sum(entry.counts for entry in entries).double()
    found = {f"load/{n}": share for n, share in enumerate((counts / counts.sum()).tolist())}
    found["imbalance"] = float(counts.max() / counts.mean())
    for name in ("dropped", "entropy"):
        found[name] = sum(getattr(entry, name) for entry in entries) / len(entries)
    for name in entries[0].losses:
        found[f"loss/{name}"] = sum(entry.losses[name].item() for entry in entries) / len(entries)
    return pytest.approx({f"routing/flow.moe/{stage}/{k}": x for k, x in found.items()}, 1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_it_logs_the_figures_of_the_users_own_records(device, accumulate):
    model = Regressor(capacity_factor=0.8, z_coef=0.01)
    options = {"accumulate_grad_batches": accumulate, "accelerator": device.type}
    fit = trainer(RoutingMonitor(), log_every_n_steps=2, **options)
    fit.fit(model, loader(), loader(24))
    train, val = model.records["train"], model.records["val"][2:]  # after the sanity check
    steps = range(1, 8 // accumulate, 2)
    expected = [(n, figures(train[n * accumulate :][:accumulate], "train")) for n in steps]
    assert fit.logger.entries == [*expected, (steps[-1], figures(val, "val"))]
    assert fit.logger.entries[0][1]["routing/flow.moe/train/dropped"] > 0


def test_validation_in_the_middle_of_a_step_stays_apart():
    model = Regressor()
    options = {"accumulate_grad_batches": 4, "val_check_interval": 3, "num_sanity_val_steps": 0}
    fit = trainer(RoutingMonitor(), **options)
    fit.fit(model, loader(32), loader(8))
    assert [metrics for _, metrics in fit.logger.entries] == [
        figures(model.records["val"], "val"),
        figures(model.records["train"], "train"),
    ]


def test_each_loader_and_the_test_stage_have_their_own_keys():
    model, fit = Regressor(), trainer(RoutingMonitor())
    fit.validate(model, [loader(16), loader(8)], verbose=False)
    fit.test(model, loader(8), verbose=False)
    (_, val), (_, test) = fit.logger.entries
    records = model.records["val"]
    assert {k: x for k, x in val.items() if "val_0" in k} == figures(records[:2], "val_0")
    assert {k: x for k, x in val.items() if "val_0" not in k} == figures(records[2:3], "val_1")
    assert test == figures(records[3:], "test")


def test_validate_and_test_return_the_figures():
    model, fit = Regressor(), trainer(RoutingMonitor(), logger=False)
    assert fit.validate(model, loader(16), verbose=False) == [figures(model.records["val"], "val")]
    assert fit.test(model, loader(8), verbose=False) == [figures(model.records["val"][2:], "test")]


class OnTwoLoaders(Regressor):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        for part in batch.values() if isinstance(batch, dict) else [batch]:
            self.loss(part, "val")


def test_a_combined_loader_is_one_stage_unless_it_is_sequential():
    loaders = {"a": loader(16), "b": loader(24)}
    model, fit = OnTwoLoaders(), trainer(RoutingMonitor())
    (found,) = fit.validate(model, CombinedLoader(loaders, "min_size"), verbose=False)
    assert found == figures(model.records["val"], "val")
    found, _ = fit.validate(model, CombinedLoader(loaders, "sequential"), verbose=False)
    assert {key.split("/")[2] for key in found} == {"val_0", "val_1"}


@pytest.mark.parametrize(
    ("options", "validates"),
    [({}, False), ({"max_steps": 3}, False), ({}, True), ({"val_check_interval": 5}, True)],
)
def test_early_stopping_finds_a_fresh_figure_between_two_logs(options, validates):
    key, model = "routing/flow.moe/train/entropy", Regressor()
    stop = EarlyStopping(key)
    fit = trainer(stop, RoutingMonitor(), log_every_n_steps=50, **options)
    fit.fit(model, loader(), loader(8) if validates else None)
    rec = model.records["train"][options.get("val_check_interval", 0) - 1]
    assert stop.best_score.item() == pytest.approx(rec["flow.moe"].entropy)


def test_a_real_logger_and_other_callbacks_get_them(tmp_path):
    key, logger = "routing/flow.moe/val/imbalance", CSVLogger(tmp_path)
    stop = EarlyStopping(key, stopping_threshold=100)
    fit = trainer(RoutingMonitor(), stop, logger=logger, max_epochs=5)
    fit.fit(Regressor(), loader(), loader(8))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        (written,) = [float(row[key]) for row in csv.DictReader(file) if row[key]]
    assert (fit.current_epoch, written) == (1, pytest.approx(fit.callback_metrics[key].item()))


class Mixed(Regressor):
    """Branch "b" is dead, and so the switch inside it is never called."""

    def make_flow(self, n_experts, router):
        inner = Switch(lambda x: 0, [nn.Identity(), nn.Identity()])
        branches = {"a": nn.Linear(4, 4), "b": inner, "c": nn.Identity()}
        self.calls = 0
        return (
            FlowBuilder()
            .switch(self.choose, branches)
            .through(Loop(nn.Linear(4, 4), until=LearnedHalting(4), max_steps=20))
            .through(Cascade([nn.Tanh()] * 2, [nn.Linear(4, 1)] * 2, lambda out: False))
            .build()
        )

    def choose(self, x):
        self.calls += 1
        return "c" if self.calls % 3 == 1 else "a"


def test_whole_batches_named_branches_loops_and_cascades():
    model, fit = Mixed(), trainer(RoutingMonitor())
    fit.fit(model, loader(8))
    ((_, logged),), loop = fit.logger.entries, model.records["train"][0]["flow.loop"]
    expected = {
        "switch/train/load/a": 0,
        "switch/train/load/b": 0,
        "switch/train/load/c": 1,
        "switch/train/dropped": 0,
        "switch/train/imbalance": 3,
        "loop/train/steps": loop.steps.double().mean().item(),
        "loop/train/entropy": loop.entropy,
        "loop/train/loss/ponder": loop.losses["ponder"].item(),
        "cascade/train/steps": 1,
    }
    assert logged == pytest.approx({f"routing/flow.{key}": x for key, x in expected.items()})


def dead_branches(monitor, ckpt_path=None, **options):
    fit = trainer(monitor, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit.fit(Mixed(), loader(), ckpt_path=ckpt_path, weights_only=True)
    return fit, [str(w.message) for w in caught if "dead" in str(w.message)]


@pytest.mark.parametrize("every", [1, 3])
def test_it_warns_once_of_a_dead_branch_but_not_of_one_that_no_logged_step_used(every):
    _, (warning,) = dead_branches(RoutingMonitor(6), log_every_n_steps=every, max_epochs=3)
    assert "Switch 'flow.switch' has 1 dead branch, with no row for 6 steps: 'b'." in warning


def test_the_count_of_idle_steps_and_the_warning_outlast_a_restart(tmp_path):
    path, found = None, []
    for epochs in (1, 2, 3):
        fit, warned = dead_branches(RoutingMonitor(12), path, max_epochs=epochs)
        fit.save_checkpoint(path := tmp_path / "last.ckpt")
        found.append(len(warned))
    assert found == [0, 1, 0]
    assert dead_branches(RoutingMonitor(None), max_epochs=8)[1] == []
    with pytest.raises(FlowError, match="dead_after is 0"):
        RoutingMonitor(0)


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for an accelerator."""

    names = ("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero")
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        by_mask = func.__name__ == "__getitem__" and getattr(args[1], "dtype", 0) == torch.bool
        self.count += func.__name__ in (*self.names, "bincount") or by_mask
        return func(*args, **(kwargs or {}))


class Watched(RoutingMonitor):
    def __init__(self):
        super().__init__()
        self.reads = []

    def watch(self, hook, *args):
        with Reads() as reads:
            hook(*args)
        self.reads.append(reads.count > 0)

    def on_train_batch_end(self, *args):
        self.watch(super().on_train_batch_end, *args)

    def on_validation_batch_end(self, *args):
        self.watch(super().on_validation_batch_end, *args)


@pytest.mark.parametrize("kind", [Regressor, Mixed])
def test_it_reads_from_the_device_only_when_it_logs(kind):
    options = {"log_every_n_steps": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    trainer(monitor := Watched(), **options).fit(kind(), loader(), loader(16))
    assert monitor.reads == [False, False, False, True] * 2 + [False] * 2


class Failing(Regressor):
    def training_step(self, batch):
        raise ZeroDivisionError


class CutShort(Regressor):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 2 else None


def test_no_record_stays_open_and_the_callbacks_can_be_pickled():
    callbacks = RoutingMonitor(), UpdateRouters()
    with pytest.raises(ZeroDivisionError):
        trainer(*callbacks).fit(Failing(), loader())
    assert not log.OPEN_RECORDS.logs
    trainer(*callbacks, max_epochs=2).fit(CutShort(bias_rate=0.1), loader(), loader(8))
    assert not log.OPEN_RECORDS.logs
    assert pickle.loads(pickle.dumps(callbacks))[0].state_dict() == callbacks[0].state_dict()


class Manual(Regressor):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch, "train") / 3)
        if batch_idx % 3 == 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Sampling(Callback):
    """Runs the model between steps, which is no part of its load."""

    def on_train_batch_end(self, trainer, pl_module, *_):
        with torch.no_grad():
            pl_module.flow(torch.ones(100, 4))


@pytest.mark.parametrize("kind", [Regressor, Manual])
def test_routers_are_updated_once_per_step_as_in_a_plain_loop(kind):
    model = kind(bias_rate=0.05)
    twin = copy.deepcopy(model)
    options = {"accumulate_grad_batches": 3} if kind is Regressor else {}
    trainer(Sampling(), UpdateRouters(), max_epochs=2, **options).fit(model, loader(), loader(8))

    optimizer, batches = twin.configure_optimizers(), list(loader())
    for start in [0, 3, 6] * 2:
        optimizer.zero_grad()
        with record(twin) as rec:
            for batch in batches[start : start + 3]:
                (twin.loss(batch, "train") / 3).backward()
        optimizer.step()
        update_routers(twin, rec)
    assert twin.flow.moe.router.balance_bias.any()
    assert_close(model.state_dict(), twin.state_dict())


def test_without_lightning_the_import_names_the_extra():
    script = "import sys; sys.modules['lightning'] = None; import flowroute.lightning"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[lightning]"' in done.stderr


class Tuned(Regressor):
    """It opens no record of its own."""

    lr, batch_size = 0.03, 2
    validation_step = LightningModule.validation_step

    def training_step(self, batch):
        return (self.flow(batch[0]) - batch[1]).square().mean()

    def train_dataloader(self):
        return loader(256, self.batch_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)


def test_the_tuner_runs_though_it_leaves_the_callbacks_out(tmp_path):
    tuners = [Tuner(trainer(UpdateRouters(), default_root_dir=tmp_path)) for _ in range(2)]
    assert tuners[0].lr_find(Tuned(bias_rate=0.1), num_training=30, max_lr=0.1).suggestion() > 0
    assert tuners[1].scale_batch_size(Tuned(bias_rate=0.1), steps_per_trial=5, max_trials=2) > 2


class ByHand(Regressor):
    def training_step(self, batch, number):
        self.manual_backward(self.loss(batch, "train"))
        if number % 2:
            self.optimizers(self.wraps_optimizer).step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("wraps_optimizer", [True, False])
def test_under_manual_optimization_a_step_is_an_optimizer_step(wraps_optimizer):
    model = ByHand(bias_rate=0.25)
    fit = trainer(RoutingMonitor(), UpdateRouters(), log_every_n_steps=2)
    model.automatic_optimization, model.wraps_optimizer = False, wraps_optimizer
    fit.fit(model, loader())
    train = model.records["train"]
    assert fit.logger.entries == [(n + 1, figures(train[n : n + 2], "train")) for n in (2, 6)]
    loads = [
        a["flow.moe"].counts + b["flow.moe"].counts
        for a, b in zip(train[::2], train[1::2], strict=True)
    ]
    bias = sum(0.25 * (load.float().mean() - load).sign() for load in loads)
    assert_close(model.flow.moe.router.balance_bias, bias)


@pytest.mark.parametrize(
    ("router", "options"),
    [
        (TopKRouter(4, 2), ["balance_coef", "bias_rate"]),
        (SinkhornRouter(4, 2), ["balance_coef"]),
        (ExpertChoiceRouter(4, 2), []),
        (FixedRouter(0), []),
    ],
)
def test_the_remedy_for_a_dead_branch_names_only_the_routers_own_options(router, options):
    switch, window = Switch(router, [abs, abs]), Window()
    with record(switch) as rec:
        switch.run(torch.ones(3, 4), 0)
    window.add(rec, in_full=False)
    (warning,) = DeadBranches(1).warnings(window.read(None), 1)
    assert [name for name in ("balance_coef", "bias_rate") if name in warning] == options
