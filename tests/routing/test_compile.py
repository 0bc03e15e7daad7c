import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowBuilder, FlowError, MoE, Routing, Switch, record
from flowroute.routers import ArgmaxRouter, FixedRouter, InputRouter, TopKRouter

from ..helpers import gradients, linears


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(model, compiled, x, **kwargs):
    sources = [x.requires_grad_(), *model.parameters()]
    actual, expected = compiled(x, **kwargs), model(x, **kwargs)
    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


class Masked(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask


def test_any_routing_runs_in_one_full_graph_and_a_bad_index_still_fails(device):
    branches = [Masked(4, 4), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4)), torch.neg]
    switch = Switch(InputRouter("to"), branches, per_row=["mask"]).to(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(switch, fullgraph=True, backend=counter)
    x, mask = torch.randn(2, 5, 4, device=device).unbind()
    for index in ([0, 1, 2, 1, 0], [1, 1, 1, 1, 1], [2, 0, 0, 0, 0]):
        assert_same(switch, compiled, x.clone(), to=torch.tensor(index, device=device), mask=mask)
    assert counter.frame_count == 1
    for bad in (3, -1):
        with pytest.raises(RuntimeError, match="assertion|Expected"):
            compiled(x, to=torch.tensor([0, 1, bad, 1, 0], device=device), mask=mask)


def with_dropped_slots(x):
    weight, index = x[..., :3].topk(2)
    return Routing(index, weight, weight > 0)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize(
    "router",
    [
        lambda: TopKRouter(4, 3, k=2),
        lambda: ArgmaxRouter(nn.Linear(4, 3)),
        lambda: FixedRouter(1),
        lambda: lambda x: x.sum() > 0,
        lambda: with_dropped_slots,
    ],
    ids=["top-k", "argmax", "fixed", "one element", "dropped"],
)
def test_a_compiled_flow_equals_the_eager_one(device, router, fullgraph):
    builder = FlowBuilder().input("x", shape=(None, None, 4)).also(nn.Linear(4, 4))
    flow = builder.switch(router(), linears(3), row_dims=2).through(torch.tanh).build().to(device)
    compiled = torch.compile(flow, fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):
        assert_same(flow, compiled, torch.randn(2, 5, 4, device=device))


def test_a_compiled_switch_gives_idle_branches_zeros(device):
    switch = Switch(FixedRouter(0), linears(2)).to(device)
    compiled = torch.compile(switch, fullgraph=True, backend="aot_eager")
    compiled(torch.ones(3, 4, device=device)).sum().backward()
    assert switch.branches[1].weight.grad.eq(0).all()


def test_a_record_around_a_compiled_switch_is_right(device):
    switch = Switch(TopKRouter(4, 3, k=2), linears(3)).to(device)
    compiled = torch.compile(switch, fullgraph=True, backend="aot_eager")
    for x in torch.randn(3, 6, 4, device=device):
        with record(compiled) as actual:
            compiled(x)
        with record(switch) as expected:
            switch(x)
        assert_close(actual[""].counts, expected[""].counts)
        assert_close(*(gradients(r.aux_loss, [switch.router.weight]) for r in (actual, expected)))


def test_flows_of_one_shape_share_their_compiled_code():
    counter = CompileCounterWithBackend("eager")
    for _ in range(10):
        flow = FlowBuilder(nn.Linear(2, 2)).also(nn.ReLU()).build()
        assert_same(flow, torch.compile(flow, fullgraph=True, backend=counter), torch.ones(2, 2))
    assert counter.frame_count == 1


def test_a_long_record_of_nested_compiled_switches_does_not_recompile_each_call(device):
    inner = Switch(TopKRouter(4, 2), linears(2))
    switch = Switch(lambda x: x[:, 0] > 0, [inner, torch.neg]).to(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled, figures = torch.compile(switch, fullgraph=True, backend=counter), []
    batches = torch.randn(10, 6, 4, device=device)
    for model in (compiled, switch):
        with record(model) as rec:
            for x in batches:
                model(x)
        figures.append([rec.aux_loss, rec[""].counts, rec["branches.0"].counts])
    assert_close(*figures)
    assert counter.frame_count <= 2


def test_a_compiled_moe_equals_the_eager_one(device):
    moe = MoE(4, 5, 3, capacity_factor=1.0, shared=1).to(device)
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 5, 4, device=device)
    assert_same(moe, compiled, x, valid=x[..., 0] > -1)


def test_a_reentrant_checkpoint_around_a_compiled_switch_is_refused():
    switch = Switch(TopKRouter(4, 2), linears(2))
    compiled = torch.compile(switch, fullgraph=True, backend="aot_eager")
    with record(switch) as rec:
        checkpoint(compiled, torch.randn(6, 4, requires_grad=True), use_reentrant=True)
    with pytest.raises(FlowError, match="use_reentrant=False"):
        _ = rec.aux_loss
