"""A switch against its slow twin, and what its dispatch may cost."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from flowroute import Routing, Switch
from flowroute.routing import dispatch

from ..helpers import Operators, Spy, gradients, linears, routed

WIDTH = 3
BRANCHES = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "mlp": lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, WIDTH)),
    "in place": lambda: nn.Sequential(nn.SiLU(inplace=True), nn.Linear(WIDTH, WIDTH)),
    "identity": nn.Identity,
    "no parameters": nn.Softplus,
}


def row_by_row(branches, x, routing, k):
    rows = x.reshape(-1, x.shape[-1])
    index = routing.index.reshape(-1, k)
    weight = torch.ones_like(index) if routing.weight is None else routing.weight.reshape(-1, k)
    keep = torch.ones_like(index) if routing.keep is None else routing.keep.reshape(-1, k)
    out = torch.zeros_like(rows)
    for row in range(len(rows)):
        for slot in range(k):
            if keep[row, slot]:
                branch = branches[int(index[row, slot])]
                out[row] = out[row] + weight[row, slot] * branch(rows[row : row + 1].clone())[0]
    return out.reshape(x.shape)


def random_routing(rows, k, n, weighted, keep_share, device):
    shape = (*rows, k)
    index = torch.randint(n, shape, device=device)
    weight = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    keep = None if keep_share is None else torch.rand(shape, device=device) < keep_share
    return Routing(index, weight if weighted else None, keep)


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Also take the path for large tensors, which has a backward of its own."""
    if request.param == "large":
        monkeypatch.setattr(dispatch, "_LARGE", 0)


@given(
    kinds=st.lists(st.sampled_from(list(BRANCHES)), min_size=2, max_size=5),
    rows=st.lists(st.integers(0, 5), min_size=1, max_size=2),
    k=st.integers(1, 3),
    used=st.integers(1, 5),
    weighted=st.booleans(),
    keep_share=st.sampled_from([None, 0.0, 0.6, 1.0]),
    idle=st.sampled_from(["skip", "zero", "run"]),
    seed=st.integers(0, 2**16),
)
def test_values_and_gradients_equal_a_row_by_row_loop(
    device, either_size, kinds, rows, k, used, weighted, keep_share, idle, seed
):
    torch.manual_seed(seed)
    branches = nn.ModuleList(BRANCHES[kind]() for kind in kinds).to(device, torch.float64)
    x = torch.randn(*rows, WIDTH, dtype=torch.float64, device=device, requires_grad=True)
    routing = random_routing(rows, k, min(used, len(kinds)), weighted, keep_share, device)
    sources = [x, *branches.parameters(), *([routing.weight] if weighted else [])]

    actual = routed(routing, branches, row_dims=len(rows), idle=idle)(x)
    expected = row_by_row(branches, x, routing, k)

    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("keep_share", [None, 0.7])
@pytest.mark.parametrize("idle", ["skip", "zero"])
def test_first_and_second_order_gradients(device, either_size, k, keep_share, idle):
    routing = random_routing([5], k, 2, True, keep_share, device)
    switch = routed(None, [BRANCHES[kind]() for kind in ("in place", "mlp", "linear")], idle=idle)
    switch.to(device, torch.float64)
    names, parameters = zip(*switch.named_parameters(), strict=True)
    x = torch.randn(5, WIDTH, dtype=torch.float64, device=device, requires_grad=True)

    def run(x, weight, *parameters):
        switch.router = lambda _: Routing(routing.index, weight, routing.keep)
        return torch.func.functional_call(switch, dict(zip(names, parameters, strict=True)), x)

    inputs = (x, routing.weight, *parameters)
    assert gradcheck(run, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(run, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_see_through_a_switch(device, either_size, k, transform):
    branches = nn.ModuleList(linears(3, WIDTH)).to(device, torch.float64)
    routing = random_routing([4], k, 2, True, 0.8, device)
    x = torch.randn(4, WIDTH, dtype=torch.float64, device=device)
    expected = torch.autograd.functional.jacobian(lambda x: row_by_row(branches, x, routing, k), x)
    assert_close(transform(routed(routing, branches, idle="zero"))(x), expected)


@pytest.mark.parametrize("n", [5, 254, 255, 300])
def test_many_rows_and_branches_sort_right(device, n):
    rows = 40_000
    index, keep = torch.randint(n, (rows,), device=device), torch.rand(rows, device=device) < 0.9
    x = torch.randn(rows, 4, device=device, requires_grad=True)
    out = routed(Routing(index, keep=keep), [lambda x, i=i: x * i for i in range(n)])(x)
    out.sum().backward()
    factor = (index * keep)[:, None].float()
    assert torch.equal(out, x * factor)
    assert torch.equal(x.grad, factor.expand_as(x))


@pytest.mark.parametrize("k", [1, 4])
def test_results_repeat_bit_for_bit(device, k):
    index = torch.randint(6, (4096, k), device=device)
    weight = torch.rand(4096, k, device=device, requires_grad=True)
    switch = routed(Routing(index, weight), linears(6, 64, device))
    x = torch.randn(4096, 64, device=device, requires_grad=True)

    def run():
        out = switch(x)
        return [out, *gradients(out, [x, weight, *switch.parameters()])]

    first = run()
    for _ in range(3):
        assert_close(run(), first, rtol=0, atol=0)


def test_rows_reach_a_branch_in_their_original_order(device):
    index = torch.randint(3, (500, 2), device=device)
    spies = [Spy() for _ in range(3)]
    routed(Routing(index), spies)(torch.arange(500, device=device))
    for number, spy in enumerate(spies):
        assert torch.equal(spy.seen[0], (index == number).nonzero()[:, 0])


def test_a_dropped_slot_is_ignored_whatever_its_index_and_weight(device):
    index = torch.tensor([[0, -1], [99, 1]], device=device)
    weight = torch.tensor([[2, math.nan], [math.inf, 3]], device=device, requires_grad=True)
    x = torch.ones(2, device=device, requires_grad=True)
    out = routed(Routing(index, weight, weight.isfinite()), [nn.Identity(), torch.neg])(x)
    out.sum().backward()
    assert out.tolist() == x.grad.tolist() == [2, -3]
    assert weight.grad.tolist() == [[1, 0], [0, -1]]


def test_a_row_that_overflows_does_not_leak_into_dropped_rows(device):
    routing = Routing(torch.tensor([0, 0], device=device), keep=torch.arange(2, device=device) < 1)
    out = routed(routing, [lambda x: x * math.inf, nn.Identity()])(torch.ones(2, device=device))
    assert out.tolist() == [math.inf, 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.complex64, torch.bfloat16, torch.float16])
def test_slots_of_any_type_add_up(device, dtype):
    x = torch.arange(12, device=device).reshape(2, 3, 2).to(dtype)
    routing = Routing(torch.tensor([[0, 1], [1, 1]], device=device))
    out = routed(routing, [nn.Identity(), lambda x: x + x])(x)
    assert_close(out, torch.stack([x[0] * 3, x[1] * 4]))


def test_one_sort_one_gather_and_one_index_select_back(device):
    switch = routed(torch.randint(8, (200,), device=device), [nn.Identity()] * 8)
    x = torch.randn(200, 4, device=device)
    with Operators() as ran:
        switch(x)
    assert (ran.counts["sort"], ran.counts["index_select"], ran.counts["cat"]) == (1, 2, 1)
    assert sum(ran.counts.values()) < 20


def test_nothing_is_sorted_or_gathered_when_all_rows_agree(device):
    with Operators() as ran:
        routed(torch.ones(9, device=device), linears(2, 4, device))(torch.ones(9, 4, device=device))
    assert ran.counts["addmm"] == 1
    assert not {"sort", "index_select", "index", "gather", "cat"} & set(ran.counts)


@pytest.mark.parametrize(("rows", "k"), [(2**15, 1), (8, 3)])
def test_the_backward_pass_gathers_and_never_scatters(device, rows, k):
    x = torch.randn(rows, 8, device=device, requires_grad=True)
    out = routed(Routing(torch.randint(3, (rows, k), device=device)), [nn.Identity()] * 3)(x)
    with Operators() as ran:
        out.backward(torch.ones_like(out))
    assert ran.counts["index_select"] >= 1
    assert not [name for name in ran.counts if "index_add" in name or "scatter" in name]


class HostReads(TorchFunctionMode):
    READS = frozenset({"tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__index__"})
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["one element", "integers", "floats", "slots"])
def test_a_call_reads_from_the_device_once(device, kind):
    index = torch.randint(3, (20, 2), device=device)
    routing = {
        "one element": index[0, 0],
        "integers": index[:, 0],
        "floats": index[:, 0].float(),
        "slots": Routing(index, index.float(), index > 0),
    }[kind]
    switch = Switch(lambda _: routing, [nn.Identity()] * 3)
    stream = (torch.randn(20, 4, device=device), torch.randn(20, device=device))
    with HostReads() as reads:
        switch(stream)
    assert reads.count == 1


def test_the_count_that_accelerators_use_equals_bincount(device):
    bins = torch.randint(-3, 7, (300,), device=device)
    expected = torch.bincount(torch.where(bins < 0, 5, bins), minlength=7).tolist()
    assert dispatch._count(bins, 5) == expected
