"""Layers with `backend="triton"`: interpreted on the CPU, and for real on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, GroupedMLP, MoE

from ..helpers import gradients
from .interpreter import interpreted_on_cpu
from .reference import assert_near

pytest.importorskip("triton")


def twins(kind, *sizes, **options):
    """A layer on the kernels, and one with the same weights on torch's operators."""
    ours, theirs = (kind(*sizes, backend=name, **options) for name in ("triton", "torch"))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def inputs(device, rows=5):
    """For 8 columns and 3 experts, with two slots a row, of which some are dropped."""
    x = torch.randn(rows, 8, device=device, requires_grad=True)
    weight = torch.rand(rows, 2, device=device, requires_grad=True)
    keep = (torch.arange(rows * 2, device=device) % 4 > 0).view(rows, 2)
    return x, torch.randint(3, (rows, 2), device=device), weight, keep


def results(layer, *arguments):
    out = layer(*arguments)
    tensors = (*arguments, *layer.parameters())
    return [out, *gradients(out, [t for t in tensors if t is not None and t.requires_grad])]


@interpreted_on_cpu
def test_a_mixture_with_a_capacity_trains_as_it_does_on_torchs_operators(device):
    ours, theirs = twins(MoE, 8, 6, 3, bias=True, shared=1, capacity_factor=0.7, device=device)
    x = torch.randn(2, 4, 8, device=device, requires_grad=True)
    assert_near(results(ours, x), results(theirs, x), torch.float32)


@interpreted_on_cpu
def test_autocast_computes_in_16_bits_and_gives_gradients_in_32(device):
    ours, theirs = twins(GroupedMLP, 8, 6, 3, device=device)
    arguments = inputs(device)
    with torch.autocast(device.type, torch.float16):
        actual = results(ours, *arguments)
    assert [t.dtype for t in actual] == [torch.float16, *[torch.float32] * 4]
    assert_near(actual, results(theirs, *arguments), torch.float16)


@interpreted_on_cpu
def test_frozen_experts_without_routing_weights_pass_the_gradient_on(device):
    layers = twins(GroupedMLP, 8, 6, 3, gated=False, activation="gelu", device=device)
    x, index, _, _ = inputs(device)
    actual, expected = (results(layer.requires_grad_(False), x, index, None) for layer in layers)
    assert len(actual) == 2
    assert_near(actual, expected, torch.float32)


@interpreted_on_cpu
def test_second_order_gradients_equal_those_of_torchs_operators(device):
    arguments = inputs(device)

    def of_a_penalty(layer):
        sources = [arguments[0], arguments[2], *layer.parameters()]
        first = torch.autograd.grad(layer(*arguments).square().sum(), sources, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), sources)

    assert_near(*map(of_a_penalty, twins(GroupedMLP, 8, 6, 3, device=device)), torch.float32)


@interpreted_on_cpu
def test_a_checkpoint_repeats_the_results_bit_for_bit(device):
    layer = GroupedMLP(8, 6, 3, backend="triton", device=device)
    arguments = inputs(device)
    out = checkpoint(layer, *arguments, use_reentrant=False)
    again = [out, *gradients(out, [arguments[0], arguments[2], *layer.parameters()])]
    assert all(map(torch.equal, again, results(layer, *arguments)))


@interpreted_on_cpu
def test_only_the_input_the_pre_activations_and_the_routing_are_saved(device):
    layer = GroupedMLP(8, 6, 3, backend="triton", device=device)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        layer(*inputs(device))
    assert [shape for shape in shapes if len(shape) == 2] == [(5, 8), (10, 12)]


@pytest.mark.parametrize("n_kept", [0, 4])
@interpreted_on_cpu
def test_a_slot_for_every_expert_takes_room_only_if_it_is_kept(device, n_kept):
    ours, theirs = twins(GroupedMLP, 8, 6, 3, bias=True, device=device)
    x, weight = inputs(device)[0], torch.rand(5, 3, device=device)
    keep = (torch.randperm(15, device=device) < n_kept).view(5, 3)
    weight = weight.masked_fill(~keep, torch.nan).requires_grad_()
    arguments, shapes = (x, torch.arange(3, device=device).expand(5, 3), weight, keep), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), lambda _: None):
        ours(*arguments)
    assert {shape[0] for shape in shapes if shape[1:] == (12,)} == {3, max(n_kept, 1)}  # 3: a bias
    assert_near(results(ours, *arguments), results(theirs, *arguments), torch.float32)


@interpreted_on_cpu
def test_a_recomputation_that_gives_the_experts_as_many_other_rows_is_refused(device):
    if device.type != "cpu":
        pytest.skip("the assertion on the device would end this process's use of it")
    layer, x = GroupedMLP(8, 6, 3, backend="triton"), inputs(device, rows=3)[0]
    index, keep = torch.arange(3).expand(3, 3), torch.eye(3, dtype=torch.bool)
    keeps = iter([keep, keep.flip(0)])
    out = checkpoint(lambda x: layer(x, index, None, next(keeps)), x, use_reentrant=False)
    with pytest.raises(FlowError, match="chose other experts"):
        out.sum().backward()


@interpreted_on_cpu
def test_one_compiled_graph_serves_every_routing(device):
    ours, theirs = twins(MoE, 8, 6, 3, device=device)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    varied = torch.randn(5, 8, device=device)
    for stance, x in [("default", varied), ("fail_on_recompile", varied[:1].repeat(5, 1))]:
        with torch.compiler.set_stance(stance):
            actual = results(ours, x.requires_grad_())
        assert_near(actual, results(theirs, x), torch.float32)


@interpreted_on_cpu
def test_the_operators_do_what_their_registrations_say(device):
    layer = GroupedMLP(8, 6, 3, bias=True, backend="triton", device=device)
    calls = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "flowroute":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    with Calls():  # with no slot dropped, since opcheck would compare the unset rows of `pre`
        results(layer, *inputs(device, rows=2)[:3])
    (forward, arguments), (backward, backward_arguments) = calls

    def leaves(values, trains):
        return [
            t.detach().requires_grad_(trains and t.is_floating_point()) if torch.is_tensor(t) else t
            for t in values
        ]

    reports = [
        torch.library.opcheck(forward, leaves(arguments, True)),
        torch.library.opcheck(backward, leaves(backward_arguments, False)),
    ]
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@interpreted_on_cpu
def test_float64_is_refused_with_a_remedy(device):
    layer = GroupedMLP(8, 6, 3, backend="triton", device=device, dtype=torch.float64)
    x, *routing = inputs(device)
    with pytest.raises(FlowError, match="not torch.float64. Convert"):
        layer(x.double(), *routing)
