"""The path on torch's grouped matmul. On the CPU it is forced on, with CUDA's rules and garbage."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from flowroute import FlowError, GroupedMLP, MoE
from flowroute.experts import activations, sorting, stacked
from flowroute.experts.cpu import methods
from flowroute.experts.cuda import grouped_mm
from flowroute.experts.stacked import has_kernel, run_experts, slots_of
from flowroute.routers import ExpertChoiceRouter, ThresholdRouter
from flowroute.routing import dispatch

from ..helpers import Operators, gradients
from .test_grouped import ACTIVATIONS, checkpoint_that_routes_anew, inputs, slot_by_slot


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    monkeypatch.setattr(stacked, "has_kernel", lambda device, dtype: dtype != torch.float64)
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """Counts the operator's calls, and fills with NaN whatever it does not promise to write."""
    real, seen = functional.grouped_mm, []

    def poisoned(a, b, *, offs):
        seen.append(a.dtype)
        out = real(a, b, offs=offs)
        if b.ndim == 3:
            assert a.stride() == (a.shape[1], 1)
            out[int(offs[-1]) :] = torch.nan
        else:
            assert (a.stride(), b.stride()) == ((1, a.shape[0]), (b.shape[1], 1))
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    monkeypatch.setattr(functional, "grouped_mm", poisoned)
    return seen


def assert_near(actual, expected, dtype):
    for ours, theirs in zip(actual, expected, strict=True):
        error = (ours.double() - theirs.double()).norm()
        assert error <= 4 * torch.finfo(dtype).eps * theirs.double().norm()


@settings(max_examples=60)
@given(
    sizes=st.tuples(st.sampled_from([8, 24]), st.sampled_from([8, 16]), st.integers(1, 5)),
    rows=st.integers(1, 9),
    k=st.integers(1, 3),
    activation=st.sampled_from(list(activations.NAMED)),
    flags=st.tuples(*[st.booleans()] * 4),
    keep_share=st.sampled_from([None, 0.0, 0.6]),
    trained=st.lists(st.booleans(), min_size=6, max_size=6),
    seed=st.integers(0, 2**16),
)
def test_values_and_gradients_equal_a_slot_by_slot_loop(
    device, calls, sizes, rows, k, activation, flags, keep_share, trained, seed
):
    torch.manual_seed(seed)
    calls.clear()
    gated, bias, weighted, transposed = flags
    experts = GroupedMLP(*sizes, activation=activation, gated=gated, bias=bias, device=device)
    if transposed:
        for stack in experts._weights()[:2]:
            stack.data = stack.data.mT.contiguous().mT
    x, index, weight = inputs(experts, rows, k)
    keep = None if keep_share is None else torch.rand(rows, k, device=device) < keep_share
    if keep is not None:
        index[~keep], weight.data[~keep], x.data[~keep.any(1)] = -3, torch.nan, torch.nan
    tensors = [x, weight, *experts.parameters()]
    sources = [
        t for t, on in zip(tensors, trained, strict=False) if t.requires_grad_(on).requires_grad
    ]
    arguments = (x, index, weight if weighted else None, keep)

    actual = experts(*arguments)
    expected = slot_by_slot(experts, *arguments, ACTIVATIONS[activation])

    assert calls
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_close_to_float32_also_for_an_expanded_gradient(device, calls, autocast):
    exact = GroupedMLP(16, 24, 5, bias=True, device=device)
    x, index, weight = inputs(exact, rows=50, used=4)
    experts = exact if autocast else copy.deepcopy(exact).bfloat16()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        actual = experts(x if autocast else x.bfloat16(), index, weight, index != 1)
    expected = slot_by_slot(exact, x, index, weight, index != 1)
    assert_near(
        [actual, *torch.autograd.grad(actual.sum(), [x, weight, *experts.parameters()])],
        [expected, *torch.autograd.grad(expected.sum(), [x, weight, *exact.parameters()])],
        torch.bfloat16,
    )
    assert {actual.dtype, *calls} == {torch.bfloat16}


@pytest.mark.parametrize("compiled", [False, True])
def test_second_order_gradients_equal_the_loops(device, calls, compiled):
    experts = GroupedMLP(8, 8, 4, bias=True, device=device)
    x, index, weight = inputs(experts, used=3)
    sources = [x, weight, *experts.parameters()]

    def second_order(out):
        first = torch.autograd.grad(out.square().sum(), sources, create_graph=True)
        return torch.autograd.grad(sum(grad.sum() for grad in first), sources)

    run = torch.compile(experts, backend="eager", fullgraph=True) if compiled else experts
    actual = second_order(run(x, index, weight, index != 1))
    assert calls
    assert_close(actual, second_order(slot_by_slot(experts, x, index, weight, index != 1)))


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_dropped_slots_do_not_trip_anomaly_detection(device, calls):
    experts = GroupedMLP(8, 8, 4, bias=True, device=device)
    x, index, weight = inputs(experts)
    sources = [x, weight, *experts.parameters()]

    def two_orders(out):
        first = torch.autograd.grad(out.square().sum(), sources, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), sources)

    with torch.autograd.detect_anomaly():
        actual = two_orders(experts(x, index, weight, index != 1))
    assert calls
    assert_close(actual, two_orders(slot_by_slot(experts, x, index, weight, index != 1)))


def test_batched_gradients_equal_the_loops(device):
    experts = GroupedMLP(8, 8, 4, bias=True, device=device)
    x, index, weight = inputs(experts, used=3)
    sources, grads = [x, weight, *experts.parameters()], torch.randn(3, *x.shape, device=device)
    actual, expected = (
        torch.autograd.grad(out, sources, grads, is_grads_batched=True)
        for out in (experts(x, index, weight), slot_by_slot(experts, x, index, weight))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("options", [{}, {"k": 1, "bias": True, "capacity_factor": 0.5}])
def test_a_layer_trains_on_tensors_that_have_no_values_to_read(options):
    layer = MoE(16, 8, 4, **options, device="meta", dtype=torch.bfloat16)
    x = torch.empty(3, 5, 16, device="meta", dtype=torch.bfloat16, requires_grad=True)
    with Operators() as ran:
        layer(x).sum().backward()
    assert ran.counts["_assert_async"] == 2  # of the indices, and of the saved order
    assert all(t.grad.shape == t.shape for t in (x, *layer.parameters()))


def test_the_products_read_nothing_either_and_suit_torchs_own_shape_checks():
    rows = torch.empty(1, 16, device="meta", dtype=torch.bfloat16).expand(9, 16)
    ends = torch.empty(4, device="meta", dtype=torch.int32)
    stack = grouped_mm._real_outer(rows, rows[:, :8], ends, True)
    assert grouped_mm._real_product(rows, stack, ends, True).shape == (9, 8)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_it_equals_eager(device, backend):
    experts = GroupedMLP(16, 8, 4, bias=True, device=device, dtype=torch.bfloat16)
    fast = torch.compile(experts, backend=backend, fullgraph=True, dynamic=True)
    for rows, used, stance in [(30, 4, "default"), (21, 2, "fail_on_recompile")]:
        x, index, weight = inputs(experts, rows, used=used)
        with torch.compiler.set_stance(stance):
            actual = fast(x, index, weight, index != 1)
        expected, sources = (
            experts(x, index, weight, index != 1),
            [x, weight, *experts.parameters()],
        )
        assert_near(
            [actual, *gradients(actual, sources)],
            [expected, *gradients(expected, sources)],
            torch.bfloat16,
        )


@pytest.mark.parametrize("keep_share", [0.0, 0.6, 1.0])
def test_slots_that_the_host_has_counted_give_the_same(device, calls, keep_share):
    experts = GroupedMLP(8, 8, 4, bias=True, device=device)
    x, index, weight = inputs(experts)
    keep, sources = torch.rand_like(weight) < keep_share, [x, weight, *experts.parameters()]
    slots = slots_of(x, index, weight, keep, 4)
    slots.counts = dispatch.count(slots, 4)
    actual = run_experts(x, slots, experts._weights(), experts._activation())
    expected = slot_by_slot(experts, x, index, weight, keep)
    assert bool(calls) == (keep_share > 0)
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


def rows_of_products(layer, x):
    with mock.patch.object(functional, "grouped_mm", wraps=functional.grouped_mm) as product:
        out = layer(x)
    return out, {call.args[0].shape[0] for call in product.call_args_list}


@pytest.mark.parametrize("kind", [ExpertChoiceRouter, ThresholdRouter])
def test_a_router_with_a_slot_for_every_expert_takes_room_for_the_kept_slots(device, calls, kind):
    layer = MoE(8, 8, 16, router=kind(8, 16), bias=True).to(device)
    x = torch.randn(32, 8, device=device, requires_grad=True)
    routing, sources = layer.route(x), [x, *layer.parameters()]
    actual, sizes = rows_of_products(layer, x)
    expected = slot_by_slot(layer.branches, x, routing.index, routing.weight, routing.keep)
    assert sizes == {int(routing.keep.sum())}
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


def test_top_k_and_a_cuda_graph_keep_room_for_every_slot_and_so_need_no_read(monkeypatch):
    x = torch.randn(32, 8)
    assert rows_of_products(MoE(8, 8, 16, k=4, capacity_factor=0.5), x)[1] == {32 * 4}
    monkeypatch.setattr(sorting, "is_capturing", lambda tensor: True)
    assert rows_of_products(MoE(8, 8, 16, router=ExpertChoiceRouter(8, 16)), x)[1] == {32 * 16}


def test_a_recomputation_that_gives_the_experts_as_many_other_rows_is_refused():
    experts, x = GroupedMLP(8, 8, 3), torch.randn(3, 8, requires_grad=True)
    index, keep = torch.arange(3).expand(3, 3), torch.eye(3, dtype=torch.bool)
    keeps = iter([keep, keep.flip(0)])
    out = checkpoint(lambda x: experts(x, index, None, next(keeps)), x, use_reentrant=False)
    with pytest.raises(FlowError, match="chose other experts"):
        out.sum().backward()


def test_what_the_operator_refuses_takes_another_path(device, calls, monkeypatch):
    monkeypatch.setattr(methods, "fits_at_once", lambda *_: False)  # the CPU's own rules
    shifted, strided = GroupedMLP(8, 8, 3, device=device), GroupedMLP(8, 8, 3, device=device)
    shifted.down_proj.data = torch.randn(193, device=device)[1:].view(3, 8, 8)
    strided.down_proj.data = torch.randn(3, 8, 9, device=device)[..., :8]
    for experts, rows, activation in [
        (GroupedMLP(12, 8, 3), 5, "silu"),
        (GroupedMLP(8, 7, 3), 5, "silu"),
        (GroupedMLP(8, 8, 1024), 5, "silu"),
        (GroupedMLP(8, 8, 3), 0, "silu"),
        (GroupedMLP(8, 8, 3).double(), 5, "silu"),
        (GroupedMLP(8, 8, 3, activation=torch.tanh), 5, torch.tanh),
        (shifted, 5, "silu"),
        (strided, 5, "silu"),
    ]:
        arguments = inputs(experts.to(device), rows)
        expected = slot_by_slot(experts, *arguments, None, ACTIVATIONS[activation])
        assert_close(experts(*arguments), expected)
    assert not calls


@pytest.mark.parametrize(
    ("platform", "major", "expected"),
    [("linux", 9, True), ("linux", 10, True), ("linux", 8, False), ("win32", 9, False)],
)
def test_it_is_used_only_where_torch_has_the_kernel(monkeypatch, platform, major, expected):
    monkeypatch.setattr(stacked, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    assert has_kernel(torch.device("cuda"), torch.bfloat16) == expected


def test_its_flops_are_counted(device):
    experts = GroupedMLP(8, 16, 3, device=device)
    with FlopCounterMode(display=False) as counter:
        experts(*inputs(experts, rows=10))
    assert counter.get_total_flops() == 2 * 20 * 3 * 8 * 16


def test_a_bad_index_is_named_on_the_cpu():
    experts = GroupedMLP(8, 8, 3)
    x, index, weight = inputs(experts)
    for bad in (3, 4, -1, 1 << 16):
        index[2, 1] = bad
        with pytest.raises(FlowError, match=f"index {bad} for row 2, slot 1"):
            experts(x, index, weight)


def test_a_bad_index_fails_an_assertion_where_nothing_is_read():
    experts = GroupedMLP(8, 8, 3, dtype=torch.bfloat16)
    x, index, weight = inputs(experts)
    with pytest.raises(RuntimeError, match="no valid expert"):
        torch.compile(experts, backend="aot_eager", fullgraph=True)(x, index + 3, weight)


@pytest.mark.parametrize("compiled", [None, "aot_eager"])
def test_a_recomputation_that_picks_other_experts_is_refused(compiled):
    experts = GroupedMLP(8, 8, 3, dtype=torch.bfloat16)
    x, _, weight = inputs(experts, rows=30)
    run = torch.compile(experts, backend=compiled, fullgraph=True) if compiled else experts
    out = checkpoint_that_routes_anew(run, x, weight)
    with pytest.raises(RuntimeError if compiled else FlowError, match="chose other experts"):
        out.sum().backward()
