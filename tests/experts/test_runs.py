"""The CPU path pads experts to multiply them together, and that changes no result."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP
from flowroute.experts import activations, operators
from flowroute.experts.cpu import by_slot, methods, products
from flowroute.experts.stacked import slots_of

from ..helpers import gradients
from .test_grouped import inputs, slot_by_slot

COUNTS = st.lists(st.one_of(st.just(0), st.integers(0, 9), st.integers(0, 900)), min_size=1)


@given(
    counts=COUNTS,
    row_work=st.sampled_from([1 << 10, 1 << 14, 1 << 17, 1 << 24]),
    most_rows=st.sampled_from([0, 7, 600, 1 << 20]),
    threads=st.sampled_from([1, 2, 16]),
)
def test_each_busy_expert_is_in_one_run_that_holds_its_rows(counts, row_work, most_rows, threads):
    planned = products.batched(counts, row_work, most_rows, threads)
    neighbours = products.of_neighbours(counts, row_work, most_rows)
    assert all(run.experts.step == 1 for run in neighbours)
    assert_holds_all(neighbours, counts, most_rows)
    assert_holds_all(planned, counts, most_rows)


def assert_holds_all(planned, counts, most_rows):
    members = [expert for run in planned for expert in run.experts]
    assert len(members) == len(set(members))
    assert {e for e, count in enumerate(counts) if count} <= set(members)
    for experts, rows in planned:
        assert rows == max(counts[e] for e in experts) > 0
        assert len(experts) == 1 or len(experts) * rows <= most_rows


def test_small_experts_share_a_run_but_are_not_padded_to_a_far_busier_one():
    counts = [30, 0, 28, 33] * 4
    assert products.batched(counts, 1 << 14, 9999, 2) == [(range(16), 33)]
    apart = [(range(16), 33), (range(16, 17), 900)]
    assert products.batched([*counts, 900], 1 << 14, 9999, 2) == apart


def test_large_experts_are_paired_by_their_rows_for_two_threads_only():
    counts = [100, 20, 0, 98, 21]
    assert products.batched(counts, 1 << 22, 9999, 2) == [
        (range(0, 4, 3), 100),
        (range(1, 5, 3), 21),
    ]
    for threads in (1, 8):
        planned = products.batched(counts, 1 << 22, 9999, threads)
        assert sorted(planned, key=lambda run: run.experts[0]) == products.one_by_one(counts)


@pytest.mark.parametrize("threads", [1, 2, 8])
@pytest.mark.parametrize("call_work", [1, 1 << 13, 1 << 21])
@pytest.mark.parametrize("block_elements", [700, 1 << 21])
@pytest.mark.parametrize("dropping", [False, True])
def test_any_plan_for_skewed_routes_equals_a_slot_by_slot_loop(
    monkeypatch, threads, call_work, block_elements, dropping
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(products, "_CALL_WORK", call_work)
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", block_elements)
    experts = GroupedMLP(4, 6, 12, bias=dropping, dtype=torch.float64)
    x, _, weight = inputs(experts, rows=25)
    index = ((torch.randperm(12) + 1.0) ** -1.5).expand(25, 12).multinomial(2)
    arguments = (x, index, weight, weight > 0.2 if dropping else None)
    actual, expected = experts(*arguments), slot_by_slot(experts, *arguments)
    sources = [x, weight, *experts.parameters()]
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize("block_elements", [100, 1 << 21])
@pytest.mark.parametrize("where", ["input", "gradient", "weights", "an idle expert"])
@pytest.mark.parametrize("row", [0, 5])
def test_a_nan_reaches_nothing_through_the_padding(monkeypatch, block_elements, where, row):
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", block_elements)
    assert_a_nan_stays(GroupedMLP(3, 4, 5, bias=True), where, row)


def assert_a_nan_stays(experts, where, row):
    x, _, weight = inputs(experts, rows=6, k=1)
    index, grad = torch.tensor([[0], [1], [1], [1], [3], [4]]), torch.randn(6, experts.dim)
    expert = 2 if where == "an idle expert" else int(index[row])
    with torch.no_grad():
        if where in ("input", "gradient", "weight"):
            {"input": x, "gradient": grad, "weight": weight}[where][row] = torch.nan
        else:
            experts.gate_up_proj[expert] = experts.down_proj[expert] = torch.nan
    sources = [x, weight, *experts.parameters()]
    actual, expected = experts(x, index, weight), slot_by_slot(experts, x, index, weight)
    assert_close(actual, expected, equal_nan=True)
    grads = [torch.autograd.grad(out, sources, grad) for out in (actual, expected)]
    assert_close(*grads, equal_nan=True)
    clean = 1 if expert != 1 else 0  # as a row and as an expert
    assert all(tensor[clean].isfinite().all() for tensor in grads[0])


@pytest.mark.parametrize("block_elements", [1, 1 << 21])
def test_the_output_may_be_changed_in_place(monkeypatch, block_elements):
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", block_elements)
    experts = GroupedMLP(3, 4, 5)
    x, index, weight = inputs(experts)
    actual, expected = experts(x, index, weight).mul_(2), 2 * experts(x, index, weight)
    assert_close(gradients(actual, [x]), gradients(expected, [x]))


@pytest.mark.parametrize(("gated", "bias"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize(("rows", "k"), [(1, 1), (1, 4), (5, 3)])
@torch.no_grad()
def test_inference_on_a_few_slots_equals_a_slot_by_slot_loop(monkeypatch, gated, bias, rows, k):
    taken, run = [], by_slot.run
    monkeypatch.setattr(by_slot, "run", lambda *args: taken.append(1) or run(*args))
    experts = GroupedMLP(3, 4, 5, gated=gated, bias=bias)
    x, index, weight = inputs(experts, rows, k)
    x = x.t().contiguous().t()
    assert_close(experts(x, index, weight), slot_by_slot(experts, x, index, weight))
    for bad, fault in [(-1, "is negative"), (5, "is too large")]:
        with pytest.raises(FlowError, match=f"index {bad} for row 0.* {fault}"):
            experts(x, torch.full_like(index, bad), weight)
    assert len(taken) == 3


@pytest.fixture(params=["bmm", "grouped_mm"])
def product(request, monkeypatch):
    """Have a small call use this product, and check afterwards that it was asked."""
    choose = mock.Mock(return_value=request.param)
    monkeypatch.setattr(products, "one_product", choose)
    yield
    assert choose.called


@pytest.mark.usefixtures("product")
@pytest.mark.parametrize(
    "frozen",
    [(), ("down",), ("up",), ("x", "weight"), ("x", "up", "down"), ("x", "weight", "up")],
)
@pytest.mark.parametrize(("gated", "used", "k"), [(True, 5, 2), (False, 2, 2), (True, 3, 1)])
def test_one_product_for_all_experts_equals_a_slot_by_slot_loop(frozen, gated, used, k):
    experts = GroupedMLP(8, 4, 5, gated=gated)
    x, index, weight = inputs(experts, k=k, used=used)
    index = (index + 1) % 5  # so that the first expert may be idle, and the last
    named = dict(
        zip(["x", "weight", "up", "down"], [x, weight, *experts.parameters()], strict=True)
    )
    sources = [t for name, t in named.items() if t.requires_grad_(name not in frozen).requires_grad]
    actual, expected = experts(x, index, weight), slot_by_slot(experts, x, index, weight)
    assert_close(actual, expected)
    assert_close(gradients(actual.mul_(2), sources), gradients(2 * expected, sources))


@pytest.mark.usefixtures("product")
@pytest.mark.parametrize("where", ["input", "gradient", "weight", "weights", "an idle expert"])
@pytest.mark.parametrize("row", [0, 3, 5])
def test_a_nan_stays_in_its_row_and_its_expert_in_one_product(where, row):
    assert_a_nan_stays(GroupedMLP(4, 4, 5), where, row)


@pytest.mark.usefixtures("product")
def test_one_product_takes_an_activation_that_stores_its_result_by_column():
    experts = GroupedMLP(8, 4, 5, gated=False, activation=torch.tanh)
    x, index, weight = inputs(experts, rows=5)
    activation = activations.pure(lambda pre: pre.mT.contiguous().mT.tanh())
    actual = methods.run(x, slots_of(x, index, weight, None, 5), experts._weights(), activation)
    sources = [x, weight, *experts.parameters()]
    assert_close(gradients(actual, sources), gradients(experts(x, index, weight), sources))


def test_all_experts_are_padded_at_once_only_if_their_rows_are_about_even():
    small, large, even, skewed = 1 << 14, 1 << 21, [30, 28, 33, 31] * 8, [600] + [10] * 31
    assert products.one_product(even, small, 9999, 2) == "bmm"
    assert products.one_product(skewed, small, 99999, 2) == "grouped_mm"
    assert products.one_product(skewed, large, 99999, 2) is None
    assert products.one_product(even, large, 9999, 1) == "grouped_mm"
    assert products.one_product(even, small, sum(even), 2) == "grouped_mm"
    assert products.one_product(even, small, sum(even) - 1, 2) is None


@pytest.mark.parametrize("chosen", [*itertools.permutations(["bmm", "grouped_mm", None], 2)])
def test_an_operators_backward_pass_may_take_another_method_than_its_forward(monkeypatch, chosen):
    monkeypatch.setattr(products, "one_product", mock.Mock(side_effect=chosen))
    experts = GroupedMLP(8, 4, 6)
    x, index, weight = inputs(experts, rows=9)
    sources = [x, weight, *experts.parameters()]
    slots = slots_of(x, index, weight, None, 6)
    actual = operators.run(x, slots, experts._weights(), experts._activation())
    expected = slot_by_slot(experts, x, index, weight)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize("threads", [(1, 2), (2, 1)])
def test_an_operators_backward_pass_may_have_other_threads_than_its_forward(monkeypatch, threads):
    experts = GroupedMLP(8, 4, 40)
    x, index, weight = inputs(experts, rows=80)
    sources = [x, weight, *experts.parameters()]
    slots = slots_of(x, index, weight, None, 40)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[0])
    actual = operators.run(x, slots, experts._weights(), experts._activation())
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[1])
    expected = slot_by_slot(experts, x, index, weight)
    assert_close(gradients(actual, sources), gradients(expected, sources))
