"""`GroupedLinear`, `out_dim` and zero experts, against ordinary modules on every path."""

import contextlib
import copy
import importlib.util
import pickle
import random
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from flowroute import (
    FlowBuilder,
    FlowError,
    GroupedLinear,
    GroupedMLP,
    MoE,
    Routing,
    SoftMoE,
    Switch,
    record,
    replay,
    shapes,
    summary,
)
from flowroute.experts import plain, stacked
from flowroute.experts.cpu import by_slot, methods, narrow, products
from flowroute.patterns import group_branches, prune_experts, upcycle
from flowroute.routers import TopKRouter
from flowroute.saving.descriptions import build, describe

from ..helpers import gradients, model_of, routed
from .interpreter import interpreted_on_cpu
from .reference import assert_near

KINDS = {
    "wider linear": lambda **options: GroupedLinear(8, 24, 3, **options),
    "narrower linear": lambda **options: GroupedLinear(16, 8, 3, **options),
    "wider mlp": lambda **options: GroupedMLP(8, 16, 3, out_dim=24, **options),
    "low rank": lambda **options: GroupedMLP(
        24, 8, 3, out_dim=16, activation="identity", gated=False, **options
    ),
    "zero experts": lambda **options: GroupedMLP(8, 16, 3, zero_experts=2, **options),
}
PATHS = {
    "default": contextlib.nullcontext,
    "small blocks": lambda: mock.patch.object(products, "_BLOCK_ELEMENTS", 100),
    "padded at once": lambda: mock.patch.object(products, "one_product", return_value="bmm"),
    "plain": lambda: mock.patch.object(stacked, "_pick_path", return_value=plain.run),
    "grouped_mm": lambda: mock.patch.object(stacked, "has_kernel", return_value=True),
}


def width_of(experts):
    return experts.in_features if isinstance(experts, GroupedLinear) else experts.dim


def inputs(experts, rows=7, k=2, keep_share=None):
    """What a dropped slot has is garbage."""
    like = next(experts.parameters())
    x, weight = torch.randn(rows, width_of(experts)).to(like), torch.rand(rows, k).to(like)
    index, keep = torch.randint(len(experts), (rows, k), device=like.device), None
    if keep_share is not None:
        keep = torch.rand(rows, k, device=like.device) < keep_share
        index[~keep], weight[~keep], x[~keep.any(1)] = -3, torch.nan, torch.nan
    return x.requires_grad_(), index, weight.requires_grad_(), keep


def assert_like_a_list_of_modules(experts, arguments, call=None):
    x, index, weight, keep = arguments
    modules = nn.ModuleList(experts.to_modules())
    sources = [t for t in (x, weight) if t is not None and t.requires_grad]
    trained = [p for p in experts.parameters() if p.requires_grad]
    out = (call or experts)(*arguments)
    actual = [out, *gradients(out, sources + trained)]

    out = routed(Routing(index, weight, keep), modules)(x)
    own = [p for p in modules.parameters() if p.requires_grad]
    grads = gradients(out, sources + own)
    for parameter, grad in zip(own, grads[len(sources) :], strict=True):
        parameter.data = grad
    stacked = type(experts).from_modules(modules[: experts.n_experts])
    expected = [out, *grads[: len(sources)], *(p for p in stacked.parameters() if p.requires_grad)]
    assert_near(actual, expected, torch.float32)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_equal_those_of_a_list_of_modules(device, kind, path):
    if path == "grouped_mm" and device.type != "cpu":
        pytest.skip("it is forced on for the CPU alone")
    for seed in range(10):
        pick = random.Random(f"{kind} {seed}").choice
        experts = KINDS[kind](bias=seed % 2 == 0, device=device)
        rows = [0, 1, 5, 9, 60][seed % 5]
        x, index, weight, keep = inputs(experts, rows, pick([1, 2, 3]), pick([None, None, 0, 0.6]))
        for tensor in (x, weight, *experts.parameters()):
            tensor.requires_grad_(pick([True, True, False]))
        with PATHS[path]():
            assert_like_a_list_of_modules(experts, (x, index, pick([weight, weight, None]), keep))


@pytest.fixture
def narrow_calls(monkeypatch):
    """Tiny experts take the path for narrow ones."""
    for name in ("_LEAST_WIDTH", "_LEAST_SLOTS", "_LEAST_SLOTS_PER_EXPERT"):
        monkeypatch.setattr(methods, name, 1)
    monkeypatch.setattr(methods, "_MOST_UNITS", 16)
    forward = narrow.Narrow.forward
    with mock.patch.object(narrow.Narrow, "forward", autospec=True, side_effect=forward) as spy:
        yield spy


def test_narrow_experts_equal_a_list_of_modules(narrow_calls):
    for seed in range(40):
        pick = random.Random(seed).choice
        kind = {"activation": pick(["identity", "relu", "silu"]), "gated": pick([True, False])}
        experts = GroupedMLP(7, pick([1, 3, 8]), pick([2, 9]), out_dim=pick([1, 12]), **kind)
        x, index, weight, keep = inputs(experts, pick([30, 41]), pick([1, 3]), pick([None, 0.6]))
        index[index == 1] = 0
        experts.down_proj.data[1] = torch.nan  # it is idle
        for tensor in (x, weight, *experts.parameters()):
            tensor.requires_grad_(pick([True, True, False]))
        assert_like_a_list_of_modules(experts, (x, index, pick([weight, weight, None]), keep))
    assert narrow_calls.call_count == 40


def test_narrow_experts_are_compiled_and_counted(narrow_calls):
    torch.compiler.reset()
    experts = KINDS["low rank"]()
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    arguments = inputs(experts, keep_share=0.7)
    assert_like_a_list_of_modules(experts, arguments, compiled)
    out, again = experts(*arguments), experts(*arguments)
    with FlopCounterMode(display=False) as counter:  # its backward pass goes block by block
        counted = gradients(out, arguments[:1])
    assert_close(counted, gradients(again, arguments[:1]))
    assert (narrow_calls.call_count, counter.get_total_flops() > 0) == (3, True)


@pytest.mark.parametrize("kind", list(KINDS)[:4])
def test_a_few_slots_give_the_same_without_gradients(kind):
    experts = KINDS[kind](bias=True)
    arguments = inputs(experts, rows=2)
    with (
        torch.no_grad(),
        mock.patch.object(by_slot, "run", wraps=by_slot.run) as spy,
    ):
        actual = experts(*arguments)
    assert spy.call_count == 1
    assert_close(actual, experts(*arguments))


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")
@pytest.mark.parametrize("kind", ["wider linear", "low rank", "zero experts"])
@interpreted_on_cpu
def test_the_triton_kernels_give_the_same(device, kind):
    experts = KINDS[kind](bias=True, backend="triton", device=device)
    for rows in (0, 5):
        assert_like_a_list_of_modules(experts, inputs(experts, rows, keep_share=0.7))


@pytest.mark.parametrize("kind", ["wider linear", "wider mlp", "zero experts"])
def test_one_compiled_graph_gives_the_same(kind):
    torch.compiler.reset()
    experts = KINDS[kind](bias=True)
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert_like_a_list_of_modules(experts, inputs(experts, keep_share=0.7), compiled)


def test_the_operators_promise_the_shapes_that_a_linear_layer_gives():
    experts = GroupedLinear(4, 6, 3, bias=True)
    x, index, weight, _ = inputs(experts)
    arguments = (x, weight.flatten(), None, experts.weight, None, experts.bias, index.flatten())
    arguments += (None, 2, "identity", False, False)
    for operator in (torch.ops.flowroute.experts, torch.ops.flowroute.experts_no_grad):
        with torch.no_grad():
            torch.library.opcheck(operator, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("kind", ["narrower linear", "zero experts"])
def test_second_order_gradients(kind):
    experts = KINDS[kind](dtype=torch.float64)
    x, index, weight, _ = inputs(experts, rows=3)
    check = torch.autograd.gradgradcheck
    assert check(lambda x, weight: experts(x, index, weight), (x, weight), fast_mode=True)


@pytest.mark.parametrize("kind", ["wider linear", "zero experts"])
def test_autocast_gives_its_type(kind):
    experts = KINDS[kind]()
    arguments = inputs(experts, rows=40)
    with torch.autocast("cpu", torch.bfloat16):
        out = experts(*arguments)
    assert out.dtype == torch.bfloat16
    results = [[y, *gradients(y, [arguments[0]])] for y in (out, experts(*arguments))]
    assert_near(*results, torch.bfloat16)


def test_a_linear_layer_saves_no_row_but_its_input():
    experts, sizes = GroupedLinear(4, 6, 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.shape), lambda _: None):
        experts(*inputs(experts))
    assert [size for size in sizes if len(size) == 2 and size.numel()] == [(7, 4)]


def test_a_linear_layer_starts_as_torchs_does():
    layers = GroupedLinear(100, 60, 3, bias=True)
    assert (layers.weight.shape, layers.bias.shape) == ((3, 60, 100), (3, 60))
    assert all(0.09 < p.abs().max() <= 0.1 for p in layers.parameters())
    assert list(GroupedLinear(4, 6, 3).state_dict()) == ["weight"]


def mixture_of(kind):
    experts = KINDS[kind]()
    switch = Switch(TopKRouter(width_of(experts), len(experts), k=2), experts, row_dims=-1)
    return switch, torch.randn(2, 5, width_of(experts))


def flow_of(switch):
    return FlowBuilder().through(switch, name="s").build()


@pytest.mark.parametrize("kind", ["wider linear", "wider mlp", "zero experts"])
def test_a_switch_over_them_is_recorded_replayed_and_summarised(kind):
    switch, x = mixture_of(kind)
    listed = Switch(switch.router, switch.branches.to_modules(), row_dims=-1)
    with record(switch) as rec, FlopCounterMode(display=False) as counter:
        out = switch(x)
    assert_close(out, listed(x))
    assert (len(rec[""].counts), rec[""].counts.sum()) == (len(switch.branches), 20)
    with replay(switch, rec.choices()):
        assert_close(switch(x), out)
    ours, theirs = summary(switch, x), summary(listed, x)
    assert ours.observed_flops == counter.get_total_flops() == theirs.observed_flops
    assert (ours.flops, ours.cheapest_flops) == (theirs.flops, theirs.cheapest_flops)
    assert ours.active_parameters == theirs.active_parameters
    assert shapes(flow_of(switch), x)["s"].shape == (None, *out.shape[1:])


@pytest.mark.parametrize(
    ("kind", "number"), [("wider linear", 1), ("zero experts", 1), ("zero experts", 3)]
)
def test_a_branch_is_removed_as_from_a_list(kind, number):
    switch, x = mixture_of(kind)
    flows = [
        flow_of(switch),
        flow_of(Switch(switch.router, switch.branches.to_modules(), row_dims=-1)),
    ]
    for flow in flows:
        with flow.edit() as g:
            g.remove_branch("s", number)
    assert_close(flows[0](x), flows[1](x))


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_and_a_description_give_the_same_layer(kind):
    switch, x = mixture_of(kind)
    rebuilt = build(describe(switch, torch.float32), "", list)
    rebuilt.load_state_dict(switch.state_dict())
    for twin in (rebuilt, pickle.loads(pickle.dumps(switch)), copy.deepcopy(switch)):
        assert repr(twin) == repr(switch)
        assert torch.equal(twin(x), switch(x))


@pytest.mark.parametrize("kind", ["wider linear", "wider mlp"])
def test_pruning_and_soft_mixtures_take_another_width(kind):
    switch, x = mixture_of(kind)
    assert SoftMoE(8, switch.branches)(x).shape == (2, 5, 24)
    listed = Switch(copy.deepcopy(switch.router), switch.branches.to_modules(), row_dims=-1)
    assert prune_experts(switch, [x], keep=2) == prune_experts(listed, [x], keep=2)
    assert_close(switch(x), listed(x))


def test_rewrites_keep_the_layout_of_stored_models():
    switch, _ = mixture_of("wider mlp")
    assert group_branches(Switch(switch.router, switch.branches.to_modules())) == 0

    def without_activation(self, x):
        return self.b(self.a(x)) if x.numel() else x  # it can't be traced

    model = nn.Sequential(model_of(without_activation, a=nn.Linear(4, 8), b=nn.Linear(8, 4)))
    with pytest.warns(UserWarning, match="was not upcycled"):
        assert upcycle(model, 2) == 0


def test_a_zero_expert_returns_the_token_and_trains_the_router():
    layer, x = MoE(4, 6, 2, k=1, zero_experts=3), torch.randn(2, 9, 4)
    assert (layer.router.weight.shape, len(layer.branches.down_proj)) == ((5, 4), 2)
    routing = layer.route(x)
    is_zero, out = routing.index[..., 0] >= 2, layer(x)
    assert 0 < is_zero.sum() < 18
    assert_close(out[is_zero], (x * routing.weight)[is_zero])
    out[is_zero].sum().backward()
    assert layer.router.weight.grad.any()
    assert not layer.branches.down_proj.grad.any()
    assert torch.equal(layer.run(x, 4), x)


def without_its_last_expert():
    with flow_of(MoE(4, 6, 1, zero_experts=2)).edit() as g:
        g.remove_branch("s", 0)


def hooked(layer):
    layer.register_forward_hook(lambda *_: None)
    return layer


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: GroupedLinear(0, 4, 2), "in_features is 0"),
        (lambda: GroupedLinear(4, 4, 2, backend="fast"), "backend is 'fast'"),
        (lambda: GroupedLinear(3, 4, 2)(X, torch.tensor([0, 1])), r"\[\*rows, 3\]"),
        (lambda: GroupedLinear(4, 3, 2)(X, torch.tensor([0, 2])), "too large for 2"),
        (lambda: GroupedLinear.from_modules([]), "no layers"),
        (lambda: GroupedLinear.from_modules([nn.ReLU()]), "only a plain nn.Linear"),
        (lambda: GroupedLinear.from_modules([hooked(nn.Linear(2, 2))]), "without hooks"),
        (lambda: GroupedLinear.from_modules([nn.Linear(2, 2), nn.Linear(2, 3)]), "0 and 1 differ"),
        (lambda: GroupedMLP(4, 4, 2, out_dim=0), "out_dim is 0"),
        (lambda: GroupedMLP(4, 4, 2, out_dim=3, zero_experts=1), "returns its input"),
        (lambda: MoE(4, 4, 2, zero_experts=-1), "zero_experts is -1"),
        (lambda: MoE(4, 4, 2, zero_experts=1, router=TopKRouter(4, 2))(X), "3 branches need"),
        (lambda: MoE(4, 4, 2, zero_experts=1).run(X, torch.tensor([2, 3])), "row 1.*0 to 2"),
        (lambda: MoE(4, 4, 2, zero_experts=1).run(X, torch.tensor([2, -1])), "negative.*0 to 2"),
        (lambda: MoE(4, 4, 2, zero_experts=1).run(X, torch.tensor([0, 2.5])), "fractional"),
        (lambda: GroupedMLP(4, 4, 2, zero_experts=1)([1], torch.tensor([0])), "Pass a tensor"),
        (lambda: prune_experts(MoE(4, 4, 3, zero_experts=1), [X], keep=2), "has zero experts"),
        (without_its_last_expert, "Only zero experts"),
    ],
)
def test_mistakes_are_refused(call, words):
    with pytest.raises(FlowError, match=words):
        call()
