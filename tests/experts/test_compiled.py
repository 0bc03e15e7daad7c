import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, GroupedMLP, MoE, Switch, record
from flowroute.experts.cpu import products

from ..helpers import gradients
from .test_grouped import checkpoint_that_routes_anew, inputs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, backend="aot_eager", **options):
    return torch.compile(model, backend=backend, fullgraph=True, **options)


class Graphs(list):
    """A backend that keeps the operators of each forward and backward graph."""

    def __init__(self):
        self.backend = aot_autograd(fw_compiler=self._keep)

    def _keep(self, graph, _):
        self.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
        return lambda *arguments: graph(*arguments)


def results(call, model, *arguments, **kwargs):
    out = call(*arguments, **kwargs)
    tensors = [t for t in (*arguments, *model.parameters()) if t is not None and t.requires_grad]
    return [out, *gradients(out, tensors)]


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("aot_eager", {"k": 1, "gated": False, "activation": "gelu", "shared": 1}),
        ("aot_eager", {"activation": nn.PReLU(), "capacity_factor": 0.6}),
        ("aot_eager", {"dtype": torch.float64, "bias": True}),
        ("inductor", {"bias": True, "capacity_factor": 0.6}),
    ],
)
def test_a_compiled_moe_equals_the_eager_one_at_any_batch_size(device, backend, options):
    layer = MoE(6, 24, 3, **options).to(device)
    fast = compiled(layer, backend, dynamic=True)
    for batch, stance in [(4, "default"), (2, "fail_on_recompile"), (9, "fail_on_recompile")]:
        x = torch.randn(batch, 5, 6).to(layer.router.weight).requires_grad_()
        valid = torch.rand(batch, 5, device=device) < 0.7
        with torch.compiler.set_stance(stance):
            actual = results(fast, layer, x, valid=valid)
        assert_close(actual, results(layer, layer, x, valid=valid))


def test_a_new_routing_needs_no_new_graph_and_dropped_slots_reach_nothing(device, monkeypatch):
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", 400)  # several blocks, of both layouts
    experts = GroupedMLP(4, 24, 5, bias=True, device=device)
    fast, stance = compiled(experts), "default"
    for used, share in [(5, 1.0), (1, 1.0), (3, 0.5), (5, 0.0)]:
        x, index, weight = inputs(experts, rows=12, used=used)
        keep = torch.rand(12, 2, device=device) < share
        weight = weight.detach().masked_fill(~keep, torch.nan).requires_grad_()
        arguments = (x, index.masked_fill(~keep, -7), weight, keep)
        with torch.compiler.set_stance(stance):
            actual = results(fast, experts, *arguments)
        assert_close(actual, results(experts, experts, *arguments))
        stance = "fail_on_recompile"


def test_the_graphs_are_the_same_for_any_number_of_experts():
    def graphs_of(n_experts):
        torch.compiler.reset()
        graphs = Graphs()
        compiled(MoE(4, 8, n_experts), graphs.backend)(torch.randn(7, 4)).sum().backward()
        return graphs

    forward, backward = few = graphs_of(3)
    assert few == graphs_of(50)
    assert "flowroute.experts.default" in forward
    assert "flowroute.experts_backward.default" in backward


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_inference_equals_eager(device, rows):
    experts = GroupedMLP(4, 5, 3, device=device)
    x, index, _ = inputs(experts, rows)
    with torch.inference_mode():
        assert_close(compiled(experts)(x, index, None), experts(x, index, None))


def test_autocast_gives_eagers_types_and_values(device):
    layer, x = MoE(8, 16, 3, bias=True, device=device), torch.randn(40, 8, device=device)
    tolerance = {"atol": 0.05, "rtol": 0.05} if device.type == "cuda" else {}

    def call(model):
        with torch.autocast(device.type, torch.bfloat16):
            out = model(x.requires_grad_())
        return [out, *gradients(out, [x, *layer.parameters()])]

    # By default the compiler takes the backward pass to be under autocast too, even the router's.
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        assert_close(call(compiled(layer)), call(layer), **tolerance)


@pytest.mark.parametrize("trained", ["x", "weight", "down_proj", "gate_up_proj_bias"])
def test_any_one_tensor_may_train_alone(device, trained):
    experts = GroupedMLP(4, 5, 3, bias=True, device=device)
    x, index, weight = inputs(experts)
    for name, tensor in [("x", x), ("weight", weight), *experts.named_parameters()]:
        tensor.requires_grad_(name == trained)
    actual = results(compiled(experts), experts, x, index, weight)
    assert_close(actual, results(experts, experts, x, index, weight))


def test_a_layer_may_be_a_branch_whose_rows_only_the_data_tells(device):
    switch = Switch(lambda x: x[:, 0] > 0, [MoE(4, 8, 3), nn.Identity()]).to(device)
    fast, x = compiled(switch), torch.randn(9, 4, device=device)
    for rows in (x, x.abs()):
        rows = rows.clone().requires_grad_()
        assert_close(results(fast, switch, rows), results(switch, switch, rows))


def test_the_output_may_be_changed_in_place(device):
    experts = GroupedMLP(4, 5, 3, device=device)
    arguments = inputs(experts)

    def call(*arguments):
        return experts(*arguments).mul_(2)

    assert_close(results(compiled(call), experts, *arguments), results(call, experts, *arguments))


@pytest.mark.parametrize("place", ["inside", "outside", "reentrant"])
def test_a_checkpoint_changes_no_gradient(device, place):
    layer = MoE(4, 8, 3, capacity_factor=0.8, device=device)
    twin, x = copy.deepcopy(layer), torch.randn(9, 4, device=device)
    if place == "inside":
        out = compiled(lambda x: checkpoint(layer, x, use_reentrant=False))(x.requires_grad_())
    else:
        out = checkpoint(compiled(layer), x.requires_grad_(), use_reentrant=place == "reentrant")
    out.square().sum().backward()
    expected = torch.autograd.grad(twin(x).square().sum(), [x, *twin.parameters()])
    assert_close([t.grad for t in (x, *layer.parameters())], expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_recomputation_that_picks_other_experts_is_refused(backend):
    experts = GroupedMLP(4, 5, 3)
    fast, (x, _, weight) = compiled(experts, backend), inputs(experts, rows=30)
    out = checkpoint_that_routes_anew(fast, x, weight)
    with pytest.raises(FlowError, match="recomputation chose other experts"):
        out.sum().backward()


def test_a_record_gives_eagers_counts_and_losses(device):
    layer = MoE(4, 8, 3, capacity_factor=0.7, z_coef=0.1, device=device)
    x = torch.randn(9, 4, device=device)

    def step(model):
        with record(model) as rec:
            loss = model(x).square().sum()
        return rec[""].counts, gradients(loss + rec.aux_loss, list(layer.parameters()))

    assert_close(step(compiled(layer)), step(layer))


def test_a_compiler_that_allows_second_order_gradients_gets_them_right(device):
    experts = GroupedMLP(4, 5, 3, device=device)
    x, index, weight = inputs(experts)

    def slope(run):
        return torch.autograd.grad(run(x, index, weight).square().sum(), x, create_graph=True)[0]

    sources, fast = [x, weight, *experts.parameters()], compiled(experts, "eager")
    assert_close(gradients(slope(fast), sources), gradients(slope(experts), sources))


def test_a_bad_index_is_named_as_in_eager_mode():
    experts = GroupedMLP(4, 5, 3)
    fast, (x, index, weight) = compiled(experts), inputs(experts)
    for bad, fault in [(3, "is too large"), (-1, "is negative"), (1 << 16, "is too large")]:
        index[2, 1] = bad
        with pytest.raises(FlowError, match=f"index {bad} for row 2, slot 1 {fault}"):
            fast(x, index, weight)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch fails on a split by symbolic sizes")
def test_a_compiled_function_transform_equals_autograd(device):
    experts = GroupedMLP(4, 5, 3, device=device)
    x, index, weight = inputs(experts)
    slope = compiled(torch.func.grad(lambda x: experts(x, index, weight).sum()))
    assert_close(slope(x), torch.autograd.grad(experts(x, index, weight).sum(), x)[0])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_no_operator_of_ours(strict):
    experts = GroupedMLP(4, 5, 2)
    program = torch.export.export(experts, inputs(experts), strict=strict)
    assert not [node for node in program.graph.nodes if "flowroute" in str(node.target)]
    arguments = inputs(experts)
    assert_close(program.module()(*arguments), experts(*arguments))


def operator_inputs(experts, transposed=False):
    x, index, weight = (t.detach() for t in inputs(experts))
    stacks = [w.mT.contiguous().mT if transposed and w.ndim == 3 else w for w in experts._weights()]
    tensors = [t.detach().requires_grad_() for t in (x, weight.flatten(), *stacks)]
    return tensors, (index.flatten(), index.flatten() != 1, 2, "silu", True, False)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_operators_keep_torchs_rules(transposed):
    tensors, rest = operator_inputs(GroupedMLP(4, 24, 3, bias=True), transposed)
    torch.library.opcheck(torch.ops.flowroute.experts, (*tensors, *rest))
    tensors = [t.detach() for t in tensors]
    torch.library.opcheck(torch.ops.flowroute.experts_no_grad, (*tensors, *rest))
    out, *saved = torch.ops.flowroute.experts(*tensors, *rest)
    for needs in ([True] * 6, [False, True, False, True, False, False]):
        arguments = (out, *tensors, *saved, *rest[2:6], needs)
        torch.library.opcheck(torch.ops.flowroute.experts_backward, arguments)


def test_the_operator_has_second_order_and_batched_gradients():
    tensors, rest = operator_inputs(GroupedMLP(3, 4, 3, bias=True, dtype=torch.float64))

    def run(*tensors):
        return torch.ops.flowroute.experts(*tensors, *rest)[0]

    assert torch.autograd.gradcheck(run, tensors, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)
