"""Each kernel that the processor may be given computes what a slot-by-slot loop does."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP
from flowroute.experts.cpu import by_slot, products
from flowroute.interop import processor

from ..helpers import Operators, gradients
from .test_grouped import inputs, slot_by_slot

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.fixture
def on_onednn(monkeypatch):
    monkeypatch.setattr(processor, "_blas_wastes_avx512", lambda: True)
    for name in ("_ONEDNN_EXPERT", "_ONEDNN_PRODUCT", "_ONEDNN_SIDE"):
        monkeypatch.setattr(products, name, 1)
    product = mock.Mock(wraps=processor.onednn_product)
    monkeypatch.setattr(processor, "onednn_product", product)
    return product


@needs_onednn
@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 9, 70]),
    flags=st.tuples(*[st.booleans()] * 3),
    block_elements=st.sampled_from([1, 1 << 21]),
    seed=st.integers(0, 999),
)
def test_onednn_gives_the_values_and_gradients_of_a_loop(
    on_onednn, monkeypatch, rows, flags, block_elements, seed
):
    torch.manual_seed(seed)
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", block_elements)
    on_onednn.reset_mock()
    gated, bias, dropping = flags
    experts = GroupedMLP(7, 5, 3, gated=gated, bias=bias)
    x, index, weight = inputs(experts, rows)
    keep = (weight > 0.3).index_fill(1, torch.tensor(0), True) if dropping else None
    actual, expected = (
        experts(x, index, weight, keep),
        slot_by_slot(experts, x, index, weight, keep),
    )
    sources = [x, weight, *experts.parameters()]
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources), atol=1e-4, rtol=1e-4)
    assert on_onednn.called


def test_onednn_is_left_alone_once_the_user_turns_it_off(on_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    experts = GroupedMLP(7, 5, 3)
    experts(*inputs(experts))
    assert not on_onednn.called


def test_padding_leaves_few_sizes_and_adds_few_rows():
    runs = products.one_by_one(list(range(1, 4097)))
    padded = products.in_few_sizes(runs)
    assert all(
        0 <= new.rows - old.rows <= old.rows / 16 for old, new in zip(runs, padded, strict=True)
    )
    assert len({run.rows for run in padded}) < 150


def as_transposed(experts):
    for name in ("gate_up_proj", "down_proj"):
        getattr(experts, name).data = getattr(experts, name).data.mT.contiguous().mT


@settings(max_examples=40)
@given(
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    shape=st.sampled_from([(1, 1), (1, 3), (2, 2), (4, 1)]),
    flags=st.tuples(*[st.booleans()] * 4),
    seed=st.integers(0, 999),
)
@torch.no_grad()
def test_few_slots_are_read_in_place(monkeypatch, dtype, shape, flags, seed):
    torch.manual_seed(seed)
    monkeypatch.setattr(by_slot, "_MOST_TO_COPY", 0)
    monkeypatch.setattr(by_slot, "_LEAST_TO_READ", 1)
    transposed, bias, dropping, weighted = flags
    experts = GroupedMLP(9, 5, 8, bias=bias, dtype=dtype)
    if transposed:
        as_transposed(experts)
    x, index, weight = inputs(experts, *shape)
    keep = weight > 0.4 if dropping else None
    if dropping:
        index, weight = index.masked_fill(~keep, -1), weight.masked_fill(~keep, torch.nan)
    with Operators() as seen:
        actual = experts(x, index, weight if weighted else None, keep)
    expected = slot_by_slot(experts.double(), x.double(), index, weight if weighted else None, keep)
    assert actual.dtype == dtype
    assert_close(actual.double(), expected, rtol=0, atol=8 * torch.finfo(dtype).eps)
    assert any("embedding_bag" in name for name in seen.counts)


@torch.no_grad()
def test_a_missing_kernel_is_done_without(monkeypatch):
    monkeypatch.setattr(processor, "has_bag_dots", lambda: False)
    monkeypatch.setattr(processor, "bag_dots", None)
    experts = GroupedMLP(512, 256, 4)
    arguments = inputs(experts, rows=1)
    assert_close(experts(*arguments), slot_by_slot(experts, *arguments))


@torch.no_grad()
def test_a_compiled_call_on_one_row_is_plain_operators_and_checks_its_index():
    torch.compiler.reset()
    experts, targets = GroupedMLP(6, 5, 4, bias=True), set()

    def backend(graph, _):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    compiled = torch.compile(experts, backend=backend, fullgraph=True)
    x, index, weight = inputs(experts, rows=1, k=3)
    assert_close(compiled(x, index, weight), slot_by_slot(experts, x, index, weight))
    assert {x for x in targets if "flowroute" in x} == {"flowroute.checked_index.default"}
    with pytest.raises(FlowError, match="index 4 for row 0"):
        compiled(x, torch.full_like(index, 4), weight)
