"""What CUDA, NCCL and MPS don't allow, checked on stand-ins."""

import contextlib
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from flowroute import FlowError, Loop, MoE, Switch, record, replay
from flowroute.interop.pytorch import assert_on_device
from flowroute.routers import InputRouter
from flowroute.routers.cutoffs import _NO_RULE
from flowroute.routing import ranks
from flowroute.routing.choice import as_tensor
from flowroute.trials.comparing import _size

from .helpers import Operators


def test_aux_loss_copies_nothing_from_the_host():
    place = {"device": "meta", "dtype": torch.bfloat16}
    moe = MoE(8, 16, 4, z_coef=0.1, **place)
    with mock.patch("flowroute.experts.stacked.has_kernel"), record(moe) as rec:
        moe(torch.randn(9, 8, **place))

    class FromHost(Operators):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not any(isinstance(x, torch.Tensor) and x.is_cpu for x in args[:1]), func
            return func(*args, **kwargs or {})

    with FromHost():
        assert rec.aux_loss.is_meta


def test_an_assertion_on_the_device_fits_cudas_buffer():
    with pytest.raises(RuntimeError, match="^x{254}$"):
        assert_on_device(torch.tensor(False), "x" * 300)
    assert len(_NO_RULE) < 255  # whose remedy comes last


@pytest.mark.parametrize("model", [MoE(4, 4, 2), Loop(torch.nn.Linear(4, 4), times=2)])
def test_data_parallel_is_refused_only_where_its_replicas_would_be_missed(model, monkeypatch):
    copying = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(copying, "_get_device_index", lambda x, _: x)
    monkeypatch.setattr(
        copying, "_broadcast_coalesced_reshape", lambda xs, to, detach=False: [xs for _ in to]
    )
    x = torch.randn(3, 4)
    assert all(replica(x).equal(model(x)) for replica in copying.replicate(model, [0, 1]))
    with record(model) as rec, pytest.raises(FlowError, match="DataParallel.*one process"):
        copying.replicate(model, [0, 1])
    with replay(model, rec), pytest.raises(FlowError, match="DataParallel"):
        copying.replicate(model, [0, 1])


def test_a_sum_over_ranks_runs_on_the_models_gpu(monkeypatch):
    current, used = [0], []

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(dist, "get_backend_config", lambda _: "cpu:gloo")
    monkeypatch.setattr(dist, "all_reduce", lambda *_: used.append(current[-1]))
    model = mock.Mock(parameters=lambda: [torch.ones(1), mock.Mock(device=torch.device("cuda:3"))])
    ranks.sum_over_ranks({"load": torch.ones(2)}, mock.Mock(), ranks.device_of(model))
    assert used == [3, 3]


class LikeMps(torch.Tensor):
    """It has no float64, and as in torch 2.11 no `_assert_async`."""

    is_mps, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func not in (torch._assert_async, torch.Tensor.double)
        out = super().__torch_function__(func, types, args, kwargs)
        return out.as_subclass(torch.Tensor) if func is torch.Tensor.cpu else out


def test_mps_checks_a_mask_and_compares_outputs():
    moe = MoE(4, 4, 2)
    with record(moe, valid=torch.tensor([1, 0]).as_subclass(LikeMps)):
        pass
    bad = torch.tensor([1, 2]).as_subclass(LikeMps)
    with pytest.raises(FlowError, match="other numbers than 0 and 1"), record(moe, valid=bad):
        pass
    assert _size(torch.tensor([1.0, -3.0]).as_subclass(LikeMps)) == 3


@pytest.mark.parametrize("form", [list, np.float32, np.float64])
def test_an_index_of_floats_reaches_the_device_as_integers(form):
    index = as_tensor(form([0.0, 1.0]), torch.empty(2, device="meta"))
    assert (index.dtype, index.is_meta) == (torch.int64, True)
    with pytest.raises(FlowError, match="0.5 for row 1 is fractional"):
        Switch(InputRouter("to"), [abs, abs])(torch.ones(2), to=form([0.0, 0.5]))
