"""Which path a backend takes. The kernels themselves have their own tests."""

import importlib.util
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import flowroute
from flowroute import FlowError, GroupedMLP, MoE
from flowroute.experts.stacked import run_experts, slots_of
from flowroute.routers import FixedRouter, TopKRouter
from flowroute.routing import dispatch

from ..helpers import Operators, gradients
from .interpreter import interpreted_on_cpu
from .test_grouped import checkpoint_that_routes_anew, inputs, slot_by_slot

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no triton")


def test_a_backend_shows_and_is_stored_and_an_older_pickle_has_the_default():
    layer = MoE(4, 5, 3, backend="triton")
    assert "backend='triton'" in repr(pickle.loads(pickle.dumps(layer)))
    del layer.branches.backend
    assert layer.branches.backend == "auto"
    assert "backend" not in repr(layer)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_only_a_forced_backend_runs_triton(device, backend):
    experts = GroupedMLP(8, 8, 3, backend=backend, device=device)
    with Operators() as ran:
        experts(*inputs(experts))
    assert ran.counts["mm"] or ran.counts["_grouped_mm"]
    assert not ran.counts["experts"]


def test_transforms_and_counters_take_the_plain_path(device):
    experts = GroupedMLP(4, 5, 3, backend="triton", device=device, dtype=torch.float64)
    x, index, weight = inputs(experts)  # in float64, which the kernels would refuse
    expected = slot_by_slot(experts, x, index, weight)
    (slope,) = torch.autograd.grad(expected.sum(), x)
    assert_close(torch.func.grad(lambda x: experts(x, index, weight).sum())(x), slope)
    with forward_ad.dual_level():
        out = experts(forward_ad.make_dual(x, torch.ones_like(x)), index, weight)
        assert_close(forward_ad.unpack_dual(out).tangent.sum(), slope.sum())
    with FlopCounterMode(display=False) as counter:
        assert_close(experts(x, index, weight), expected)
    assert counter.get_total_flops() == 2 * 14 * 3 * 4 * 5


@needs_triton
@interpreted_on_cpu
def test_a_summary_is_the_same_on_either_backend(device):
    x = torch.randn(6, 4, device=device)
    ours, torchs = (MoE(4, 5, 3, backend=b, device=device) for b in ("triton", "torch"))
    assert flowroute.summary(ours, x).flops == flowroute.summary(torchs, x).flops > 0


@needs_triton
@pytest.mark.parametrize("how", ["eager", "compiled", "exported", "tallied", "second order"])
@interpreted_on_cpu
def test_triton_equals_a_slot_by_slot_loop(device, how):
    experts = GroupedMLP(4, 5, 3, bias=True, backend="triton", device=device)
    x, index, weight = inputs(experts)
    keep, run = index != 1, experts
    if how == "compiled":
        run = torch.compile(experts, backend="aot_eager", fullgraph=True)
    if how == "exported":
        program = torch.export.export(experts, (*inputs(experts), ~keep))
        assert "flowroute.experts" in str(program.graph)
        torch.export.save(program, file := io.BytesIO())
        run = torch.export.load(file).module()
    if how == "tallied":
        slots = slots_of(x, index, weight, keep, 3)
        slots.counts = dispatch.count(slots, 3)
        call = (x, slots, experts._weights(), experts._activation())
        with Operators() as ran:
            actual = run_experts(*call)
        assert ran.counts["experts"] == 1
    else:
        actual = run(x, index, weight, keep)
    expected = slot_by_slot(experts, x, index, weight, keep)
    if how == "second order":
        actual, expected = (
            torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]
            for out in (actual, expected)
        )
    sources = [x, weight, *([] if how == "exported" else experts.parameters())]
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@needs_triton
@interpreted_on_cpu
def test_triton_follows_autocast(device):
    experts = GroupedMLP(4, 5, 3, backend="triton", device=device)
    x, index, weight = inputs(experts)
    with torch.autocast(device.type, torch.float16):
        actual = experts(x, index, weight)
    expected, sources = slot_by_slot(experts, x, index, weight), [x, weight, *experts.parameters()]
    close = {"atol": 1e-2, "rtol": 1e-2}
    assert_close(actual, expected.half(), **close)
    assert_close(gradients(actual, sources), gradients(expected, sources), **close)


@needs_triton
@pytest.mark.parametrize("device", [torch.device("cpu")])  # a failed assertion would end CUDA
@interpreted_on_cpu
def test_triton_refuses_a_bad_index_and_another_recomputation(device):
    experts = GroupedMLP(4, 5, 3, backend="triton")
    x, index, weight = inputs(experts, rows=30)
    with pytest.raises(FlowError, match="too large for 3"):
        experts(x, index + 1, weight)
    out = checkpoint_that_routes_anew(experts, x, weight)
    with pytest.raises(FlowError, match="recomputation chose other experts"):
        out.sum().backward()


def test_onnx_gets_plain_operators_from_triton_too():
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    experts = GroupedMLP(4, 5, 2, backend="triton").eval()
    program = torch.onnx.export(experts, inputs(experts), dynamo=True, verbose=False)
    arguments = [t.detach() for t in inputs(experts)]
    assert_close(program(*arguments)[0], slot_by_slot(experts, *arguments))


def test_without_triton_the_error_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(FlowError, match="triton, which is not installed"):
        MoE(4, 5, 3, backend="triton")(torch.ones(2, 4))


@needs_triton
def test_what_the_kernels_cannot_take_is_refused():
    class Special(torch.Tensor):
        pass

    layer = MoE(4, 5, 3, backend="triton")
    with pytest.raises(FlowError, match="ordinary tensors"):
        layer(torch.ones(2, 4).as_subclass(Special))
    with pytest.raises(FlowError, match="not torch.float64"):
        layer.double()(torch.ones(2, 4).double())


def with_backend(experts, backend):
    experts.backend = backend
    return experts(*inputs(experts))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: MoE(4, 5, 3, backend="cuda"), "backend is 'cuda'"),
        (lambda: with_backend(GroupedMLP(4, 5, 3), "Triton"), "backend is 'Triton'"),
        (lambda: GroupedMLP(4, 5, 3, activation=nn.Tanh(), backend="triton"), "no kernel"),
        (lambda: with_backend(GroupedMLP(4, 5, 3, activation=nn.Tanh()), "triton"), "no kernel"),
        (lambda: GroupedMLP(4, 5, 3, dtype=torch.int64), "dtype is torch.int64"),
        (lambda: MoE(4, 5, 3, dtype=torch.int64), "dtype is torch.int64"),
        (lambda: MoE(4, 2, 3, activation=nn.GLU())(torch.ones(2, 4)), "keeps the shape"),
        (lambda: MoE(4, 6, 3, activation=nn.GLU(), gated=False)(torch.ones(2, 4)), "the shape"),
        (lambda: MoE(4, 5, 3, k=3, router=TopKRouter(4, 3, 1)), "k is 3, but `router`"),
    ],
)
def test_mistakes_are_refused(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake()


@pytest.mark.parametrize("router", [TopKRouter(4, 3, 1), FixedRouter(0)])
def test_a_k_that_no_router_contradicts_is_accepted(router):
    assert MoE(4, 5, 3, k=1, router=router).router is router
