import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import (
    Cascade,
    Flow,
    FlowBuilder,
    FlowError,
    Loop,
    MoE,
    Routing,
    Switch,
    capture,
    record,
)
from flowroute.interop import dynamo
from flowroute.routers import (
    ArgmaxRouter,
    FixedRouter,
    GumbelRouter,
    InputRouter,
    LearnedHalting,
    TopKRouter,
)

from ..helpers import chain, gradients, linears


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


def test_one_full_graph_from_inductor_takes_every_kind_of_routing(device):
    flow = (
        FlowBuilder()
        .input("x")
        .input("to")
        .switch(lambda x: x.sum() > 0, linears(2))
        .switch(InputRouter("to"), linears(3), name="by_row")
        .using("to")
        .switch(TopKRouter(4, 3, k=2, capacity_factor=1.0), linears(3))
        .build()
        .to(device)
    )
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(flow, fullgraph=True, backend=counter)
    for index in ([0, 1, 2, 1, 0], [1, 1, 1, 1, 1], [2, 0, 0, 0, 0]):
        to = torch.tensor(index, device=device)
        assert_same(flow, compiled, torch.randn(5, 4, device=device), to=to)
    assert counter.frame_count == 1
    for bad in (3, -1):
        with pytest.raises(RuntimeError, match=r"u\d+"):
            compiled(torch.ones(5, 4, device=device, requires_grad=True), to=to * bad)


def is_large(x):
    return x.norm(dim=1) > 2


def grow():
    return FlowBuilder().also(nn.Linear(4, 4)).build()


STEPWISE = {
    "until": lambda: Loop(grow(), until=is_large, max_steps=3),
    "while": lambda: Loop(grow(), while_=lambda x: ~is_large(x), max_steps=2),
    "one bool": lambda: Loop(grow(), until=lambda x: x.sum() > 0, max_steps=2),
    "learned": lambda: Loop(grow(), until=LearnedHalting(4), max_steps=3),
    "cascade": lambda: Cascade([grow() for _ in range(3)], linears(3), lambda x: x[:, 0] > 0),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("kind", STEPWISE)
def test_rows_leave_a_compiled_loop_where_they_leave_an_eager_one(device, kind, fullgraph):
    model = STEPWISE[kind]().to(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=fullgraph, backend=counter)
    for scale in (1, 100, 0.01, -1):
        x = scale * torch.randn(8, 4, device=device)
        with record(model) as actual:
            compiled(x.requires_grad_())
        with record(model) as expected:
            model(x)
        assert_close(actual[""].counts, expected[""].counts)
        assert_close(actual.aux_loss, expected.aux_loss)
        assert_same(model, compiled, x)
    assert any("linear" in graph.code for graph in counter.graphs)
    assert not fullgraph or counter.frame_count == 2  # with a record, and without


def test_without_fullgraph_a_branch_with_batch_norm_trains_as_in_eager(device):
    branches = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(3)]
    switch = Switch(InputRouter("to"), branches).to(device)
    twin, counter = copy.deepcopy(switch), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(twin, backend=counter)
    for index in ([0, 0, 1, 1, 1, 1], [2, 2, 2, 2, 2, 2], [0, 1, 2, 0, 1, 2], [2, 1, 1, 2, 2, 1]):
        x, to = torch.randn(6, 4, device=device), torch.tensor(index, device=device)
        actual, expected = compiled(x, to=to), switch(x, to=to)
        assert_close(actual, expected)
        assert_close(
            gradients(actual, [*twin.parameters()]),
            gradients(expected, [*switch.parameters()]),
            atol=1e-4,
            rtol=1e-4,
        )
    assert_close(twin.state_dict(), switch.state_dict())
    assert sum("batch_norm" in graph.code for graph in counter.graphs) == 1


def test_without_fullgraph_idle_branches_get_zeros_and_a_bad_index_is_named():
    switch = Switch(InputRouter("to"), linears(2))
    compiled = torch.compile(switch, backend="aot_eager")
    compiled(torch.ones(3, 4), to=torch.tensor([0, 0, 0])).sum().backward()
    assert switch.branches[1].weight.grad.eq(0).all()
    with pytest.raises(FlowError, match="index 2 for row 1"):
        compiled(torch.ones(3, 4), to=torch.tensor([0, 2, 0]))
    switch.zero_grad()
    switch(torch.ones(3, 4), to=torch.tensor([0, 0, 0])).sum().backward()
    assert switch.branches[1].weight.grad is None


def times(factor):
    return lambda x: x * factor


def by_sign(branches):
    return Switch(lambda x: x[:, 0] > 0, branches)


MANY = {
    "depths": lambda n: chain(*linears(n + 1)),
    "widths": lambda n: chain(nn.Linear(4, n + 1), nn.Linear(n + 1, 4)),
    "switches": lambda n: by_sign([nn.Linear(4, n + 1), nn.Linear(4, n + 1)]),
    "closures": lambda n: by_sign([times(n), torch.neg]),
    "switches in flows": lambda n: chain(by_sign([times(n), torch.neg]), nn.Linear(4, n + 1)),
    "loops": lambda n: Loop(times(n), until=is_large, max_steps=2),
    "mixtures": lambda n: MoE(4, n + 1, 2),
}


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("kind", MANY)
def test_more_models_than_the_recompile_limit_all_compile(kind, fullgraph):
    counter = CompileCounterWithBackend("eager")
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for n in range(3):
            model, before = MANY[kind](n), counter.frame_count
            compiled = torch.compile(model, fullgraph=fullgraph, backend=counter)
            assert_same(model, compiled, torch.tensor([1.0, 2, -1, -2])[:, None].repeat(1, 4))
            assert counter.frame_count > before


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_record_around_many_blocks_that_are_compiled_one_by_one(fullgraph):
    blocks = nn.Sequential(*[Switch(TopKRouter(4, 2), linears(2)) for _ in range(10)])
    twin, x = copy.deepcopy(blocks), torch.randn(16, 4, requires_grad=True)
    counter, figures = CompileCounterWithBackend("eager"), []
    for block in twin:
        block.compile(fullgraph=fullgraph, backend=counter)
    for model in (twin, blocks, twin):
        with record(model) as rec:
            model(x)
        figures.append([rec.aux_loss, *(entry.counts for entry in rec.values())])
    assert_close(figures[0], figures[1])
    assert_close(figures[2], figures[1])
    assert counter.frame_count <= 3


class Doubled(Flow):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_subclasses_and_nested_flows_compile_with_their_keywords(fullgraph):
    inner = FlowBuilder(Masked(4, 4)).input("mask").using("mask").build()
    nested = Switch(lambda x: x[:, 1] > 0, [inner, torch.neg], per_row=["mask"])
    switch = Switch(
        lambda x: x[:, 0] > 0, [nested, Doubled(FlowBuilder(nn.Tanh()))], per_row=["mask"]
    )
    compiled = torch.compile(switch, fullgraph=fullgraph, backend="aot_eager")
    assert_same(switch, compiled, torch.randn(16, 4), mask=torch.randn(16, 4))


def test_flows_with_the_same_code_keep_their_own_defaults_and_shapes_across_a_graph_break():
    def flow(scale, width):
        builder = FlowBuilder().input("x", shape=(None, width)).input("other", default=scale)
        builder.through(torch.compiler.disable(torch.neg)).through(torch.mul).using("other")
        return torch.compile(builder.build(check=False), backend="eager")

    for scale, width in [(2, 4), (3, 4), (2, 5)]:
        assert_close(flow(scale, width)(torch.ones(1, width)), torch.full((1, width), -1.0 * scale))
    with pytest.raises(FlowError, match="shape"):
        flow(2, 5)(torch.ones(1, 4))


def test_a_compiled_flow_follows_an_edit():
    flow = chain(nn.Linear(4, 4))
    compiled = torch.compile(flow, fullgraph=True, backend="aot_eager")
    assert_same(flow, compiled, torch.randn(3, 4))
    with flow.edit() as g:
        g.insert("tanh", nn.Tanh(), after="linear")
    assert_same(flow, compiled, torch.randn(3, 4))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_capture_sees_its_own_flow_among_blocks_that_share_compiled_code(fullgraph):
    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x) + 1

    model, x = nn.Sequential(*[Block(chain(nn.Linear(4, 4))) for _ in range(3)]), torch.ones(2, 4)
    expected = model[:2](x.requires_grad_()) - 1
    for number, block in enumerate(model):
        block.compile(fullgraph=fullgraph and number != 1, backend="eager")
    with capture(model[1][0], "linear") as seen:
        model(x)
    assert_close(seen["linear"], expected)


def test_a_record_inside_a_compiled_step_and_around_a_checkpoint():
    switch = Switch(TopKRouter(4, 3, k=2), linears(3))

    def step(x):
        with record(switch) as rec:
            out = checkpoint(switch, x, use_reentrant=False)
        return out + rec.aux_loss

    x = torch.randn(8, 4, requires_grad=True)
    sources = [x, *switch.parameters()]
    actual = torch.compile(step, backend="aot_eager")(x)
    assert_close(gradients(actual, sources), gradients(step(x), sources))


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize(
    ("make", "fullgraph"),
    [
        (lambda: MoE(4, 5, 3, z_coef=0.1), False),
        (lambda: Switch(TopKRouter(4, 3, k=2), linears(3)), True),
        (lambda: Switch(TopKRouter(4, 3, k=2), linears(3)), False),
    ],
)
def test_a_checkpoint_around_compiled_code_is_recorded_once(
    device, make, fullgraph, backward_inside
):
    model = make().to(device)
    compiled, figures = torch.compile(model, fullgraph=fullgraph, backend="aot_eager"), []
    x = torch.randn(8, 4, device=device, requires_grad=True)
    sources = [x, *model.parameters()]
    for layer in (compiled, model):

        def run(x, layer=layer):
            return layer(x).sin()  # or the recomputation would stop before the call is reported

        with record(model) as rec:
            loss = checkpoint(run, checkpoint(run, x, use_reentrant=False), use_reentrant=False)
            loss = loss + rec.aux_loss
            grads = gradients(loss, sources) if backward_inside else None
        grads = grads or gradients(loss, sources)
        unrecorded = gradients(checkpoint(run, x, use_reentrant=False), sources)
        figures.append([grads, unrecorded, rec[""].counts])
    assert_close(*figures)


def test_a_compiled_record_keeps_an_index_that_the_caller_fills_again():
    switch = Switch(InputRouter("to"), linears(2))
    compiled, to = torch.compile(switch, fullgraph=True, backend="aot_eager"), torch.zeros(3).long()
    with record(switch) as rec:
        for branch in (0, 1):
            compiled(torch.ones(3, 4), to=to.fill_(branch))
    assert rec[""].counts.tolist() == [3, 3]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_call_without_gradients_has_its_losses(mode):
    moe, x, losses = MoE(4, 5, 3), torch.randn(6, 4), []
    for run in (torch.compile(moe, fullgraph=True, backend="aot_eager"), moe):
        with mode(), record(moe) as rec:
            run(x)
        losses.append(rec.aux_loss)
    assert_close(*losses)


def test_a_temperature_can_be_annealed_under_compile():
    switch, x = Switch(GumbelRouter(4, 2), linears(2)), torch.randn(6, 4)
    compiled, grads = torch.compile(switch, fullgraph=True, backend="aot_eager"), []
    for step in range(12):
        switch.router.temperature = 0.9**step
        for run in (compiled, switch):
            torch.manual_seed(step)
            grads.append(gradients(run(x), [switch.router.weight]))
        assert_close(*grads[-2:])


def test_the_copies_of_compiled_code_are_bounded_and_go_with_their_modules():
    def forward(self, x):
        return x

    for width in range(dynamo._MOST_STRUCTURES + 10):
        module = nn.Dropout(1 / (width + 1))
        dynamo.copy_for(module, forward)
    assert dynamo._code_for.cache_info().currsize == dynamo._MOST_STRUCTURES
    for _ in range(3):  # as each edit of a flow gives it another function
        dynamo.copy_for(module, dynamo.with_code(forward, forward.__code__))
    assert len(dynamo._copies[key := id(module)]) == 1
    del module
    assert key not in dynamo._copies
