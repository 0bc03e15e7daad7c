"""Calibrated thresholds are saved by every loader, and hold only for the weights that they saw."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_model, save_model
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, calibrate, record
from flowroute.distributed import load_checkpoint, save_checkpoint
from flowroute.routers import ThresholdHalting

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
X = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))


def built(threshold=0.99):
    stages = [nn.Linear(3, 3), nn.Linear(3, 3)]
    stages[1].weight.data.mul_(0.1).add_(torch.eye(3))
    stages[1].bias.data.zero_()
    return Cascade(stages, [nn.Identity()] * 2, ThresholdHalting(threshold))


def calibrated():
    cascade = built()
    return cascade, calibrate(cascade, torch.randn(3000, 3).split(500), agreement=0.98)


def n_early(cascade, call=None):
    with record(cascade) as rec, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The cascade's weights have changed")
        (cascade if call is None else call)(X.to(cascade.stages[0].weight))
    return int(rec[""].counts[0])


def train(cascade, **options):
    optimizer = torch.optim.AdamW(cascade.stages[1].parameters(), lr=1e-5, **options)
    cascade(X, all_exits=True)[-1].square().mean().backward()
    optimizer.step()


def by_dcp(saved, loaded, folder):
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
    loaded.load_state_dict(state)


LOADERS = {
    "state dict": lambda a, b, _: b.load_state_dict(a.state_dict()),
    "safetensors": lambda a, b, to: (save_model(a, to / "file"), load_model(b, to / "file")),
    "dcp": by_dcp,
    "ours": lambda a, b, to: (save_checkpoint(to, a), load_checkpoint(to, b)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_a_cascade_that_was_built_with_a_number_gets_them_and_watches_them(loader, tmp_path):
    (saved, _), loaded = calibrated(), built()
    LOADERS[loader](saved, loaded, tmp_path)
    assert_close(loaded.until.threshold, saved.until.threshold)
    assert n_early(loaded) == n_early(saved) > 0
    train(loaded)
    assert n_early(loaded) == 0


@pytest.mark.parametrize("loader", LOADERS)
def test_a_single_number_stays_the_programs_own(loader, tmp_path):
    LOADERS[loader](built(0.5), loaded := built(0.7), tmp_path)
    assert loaded.until.threshold == 0.7


@pytest.mark.parametrize("fused", [False, True])
def test_training_closes_the_exits_until_the_weights_are_back(fused):
    cascade, _ = calibrated()
    before, weights = n_early(cascade), copy.deepcopy(cascade.stages.state_dict())
    train(cascade, fused=fused)
    with pytest.warns(UserWarning, match="weights have changed.*Call calibrate"):
        assert_close(cascade(X), cascade(X, all_exits=True)[-1])
    (loaded := built()).load_state_dict(cascade.state_dict())
    for twin in (loaded, copy.deepcopy(cascade), pickle.loads(pickle.dumps(cascade))):
        assert n_early(twin) == 0
    cascade.stages.load_state_dict(weights)
    assert n_early(cascade) == before > 0


def test_a_change_that_leaves_no_sign_closes_them_too():
    cascade, _ = calibrated()
    assert n_early(cascade) > 0
    cascade.stages[0].weight.data.lerp_(torch.randn(3, 3), 0.01)  # as a moving average does
    assert n_early(cascade) == 0


def test_weights_that_get_other_memory_are_still_watched_and_a_move_frees_the_old():
    cascade, _ = calibrated()
    weight = cascade.stages[0].weight
    assert n_early(cascade) > 0
    weight.data = weight.data + 0.01
    assert n_early(cascade) == 0
    memory = weakref.ref(weight.untyped_storage())
    cascade.double()
    assert memory() is None


def test_a_graph_that_was_compiled_before_the_training_closes_them_too():
    cascade, _ = calibrated()
    compiled = torch.compile(cascade, fullgraph=True, backend="aot_eager")
    assert n_early(cascade, compiled) == n_early(cascade) > 0
    train(cascade)
    assert n_early(cascade, compiled) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_neither_a_cast_nor_a_backward_pass_is_training(dtype):
    cascade, _ = calibrated()
    cascade(X).sum().backward()
    assert n_early(cascade) > 0
    assert n_early(cascade.to(dtype)) > 0


def test_another_agreement_is_watched_and_thresholds_that_are_set_after_training_act():
    cascade, report = calibrated()
    cascade.until.threshold = report.at(0.9).thresholds
    train(cascade)
    assert n_early(cascade) == 0
    for threshold in ([0.1], 0.1):
        cascade.until.threshold = threshold
        assert n_early(cascade) == len(X)
    calibrate(cascade, torch.randn(3000, 3).split(500))
    assert n_early(cascade) > 0


def test_a_user_may_keep_the_report_on_the_cascade():
    cascade, report = calibrated()
    cascade.calibration = report
    assert cascade.calibration is report
    assert pickle.loads(pickle.dumps(cascade)).calibration.thresholds == report.thresholds
