"""What only a GPU can show: host reads, CUDA graphs, and layers of a real model's size.

`python -m benchmarks.gpu_check --rehearse` runs these lines on the CPU, with tiny sizes. That finds
slips in the tests, and says nothing of reads or graphs.
"""

import os
import warnings

import pytest
import torch

from flowroute import GroupedMLP, MoE, Switch
from flowroute.experts import stacked
from flowroute.routers import ArgmaxRouter, TopKRouter

from .experts.reference import assert_near, expected_results
from .helpers import linears

REHEARSAL = os.environ.get("FLOWROUTE_REHEARSAL") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
DTYPE = torch.float16 if REHEARSAL else torch.bfloat16
PLACE = {"device": DEVICE, "dtype": DTYPE}
ROWS, DIM, HIDDEN, EXPERTS = (6, 16, 8, 3) if REHEARSAL else (300, 64, 96, 8)

pytestmark = pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs CUDA")


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """A backend, where it promises to read nothing."""
    if request.param == "torch" and not (REHEARSAL or stacked.has_kernel(DEVICE, DTYPE)):
        pytest.skip("torch has no grouped matmul kernel for this GPU")
    return request.param


def host_reads(step):
    """How often `step` waits for the device, once its kernels are compiled and loaded."""
    step()
    if REHEARSAL:
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing CUDA operation" in str(w.message) for w in caught)


def captured(step):
    """A function that replays `step` as a CUDA graph, and returns its results."""
    if REHEARSAL:
        return step
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def both_passes(layer, *arguments, grad=None):
    """The output and all gradients. Unlike `helpers.gradients`, it copies nothing to the device."""
    out = layer(*arguments)
    sources = [t for t in (*arguments, *layer.parameters()) if t.requires_grad]
    grad = torch.ones_like(out) if grad is None else grad
    return [out.detach(), *torch.autograd.grad(out, sources, grad, materialize_grads=True)]


def inputs(rows=ROWS, dim=DIM, n=EXPERTS, k=2):
    """x, index, weight and keep, with a tenth of the slots dropped."""
    return (
        torch.randn(rows, dim, **PLACE, requires_grad=True),
        torch.randint(n, (rows, k), device=DEVICE),
        torch.rand(rows, k, device=DEVICE, requires_grad=True),
        torch.rand(rows, k, device=DEVICE) < 0.9,
    )


def assert_equals_reference(actual, experts, arguments, grad):
    x, index, weight, keep = arguments
    routing = {"index": index, "keep": keep, "activation": "silu", "gated": True}
    expected = expected_results((x, weight, *experts._weights()), grad, torch.float32, **routing)
    assert_near(actual, [t for t in expected if t is not None], DTYPE)


@pytest.mark.skipif(REHEARSAL, reason="the CPU has no reads to count")
def test_reads_are_noticed_in_both_passes():
    x = torch.ones(3, device=DEVICE, requires_grad=True)
    assert host_reads(lambda: x.tolist()) == 1
    x.register_hook(lambda grad: grad * grad.sum().item())
    assert host_reads(lambda: x.sum().backward()) == 1


@pytest.mark.parametrize("k", [1, 2])
def test_a_switch_reads_once_at_most(k):
    router = ArgmaxRouter(torch.nn.Linear(DIM, 4)) if k == 1 else TopKRouter(DIM, 4, k)
    switch, x = Switch(router, linears(4, DIM)).to(**PLACE), inputs()[0]
    assert host_reads(lambda: both_passes(switch, x)) <= 1


def test_experts_that_run_one_by_one_read_once_at_most():
    experts = GroupedMLP(DIM, HIDDEN, EXPERTS, backend="torch", device=DEVICE)
    x, *routing = inputs()
    assert host_reads(lambda: both_passes(experts, x.float(), *routing)) <= 1


@pytest.mark.parametrize("bias", [False, True])
def test_experts_read_nothing(backend, bias):
    experts = GroupedMLP(DIM, HIDDEN, EXPERTS, bias=bias, backend=backend, **PLACE)
    arguments = inputs()
    assert host_reads(lambda: both_passes(experts, *arguments)) == 0


@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_a_mixture_reads_nothing(backend, capacity_factor):
    moe = MoE(DIM, HIDDEN, EXPERTS, backend=backend, capacity_factor=capacity_factor, **PLACE)
    x = inputs()[0]
    assert host_reads(lambda: both_passes(moe, x)) == 0


def test_a_cuda_graph_of_experts_follows_a_new_routing(backend):
    experts = GroupedMLP(DIM, HIDDEN, EXPERTS, bias=True, backend=backend, **PLACE)
    arguments, grad = inputs(), torch.randn(ROWS, DIM, **PLACE)
    replay = captured(lambda: both_passes(experts, *arguments, grad=grad))
    for used in (EXPERTS, 1):
        for static, new in zip(arguments, inputs(n=used), strict=True):
            static.detach().copy_(new.detach())
        assert_equals_reference(replay(), experts, arguments, grad)


def test_a_cuda_graph_of_a_mixture_follows_a_new_input(backend):
    moe, x = MoE(DIM, HIDDEN, EXPERTS, backend=backend, **PLACE), inputs()[0]
    replay = captured(lambda: both_passes(moe, x))
    x.detach().normal_()
    assert_near(replay(), both_passes(moe, x), DTYPE)


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((32768, 2048, 768, 128, 8), id="coarse"),
        pytest.param((24576, 1536, 256, 128, 8), id="fine"),
        pytest.param((150_000, 2048, 64, 4, 8), id="over_32_bits"),  # kept slots times dim
    ],
)
def test_large_layers_equal_the_reference(backend, sizes):
    rows, dim, hidden, n, k = (ROWS, DIM, HIDDEN, EXPERTS, 2) if REHEARSAL else sizes
    if not REHEARSAL:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 50 * 2**30:
            pytest.skip("needs 50 GiB of free GPU memory")
    experts = GroupedMLP(dim, hidden, n, backend=backend, **PLACE)
    arguments, grad = inputs(rows, dim, n, k), torch.randn(rows, dim, **PLACE)
    assert_equals_reference(both_passes(experts, *arguments, grad=grad), experts, arguments, grad)
