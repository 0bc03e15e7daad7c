"""A float32 input on 16-bit experts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, GroupedMLP, MoE, SoftMoE

NARROW = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("activation", ["silu", nn.Softsign()])
def test_experts_compute_in_their_own_type_and_return_float32(device, dtype, activation):
    experts = GroupedMLP(8, 8, 4, activation=activation, bias=True, dtype=dtype, device=device)
    x = torch.randn(9, 8, device=device, requires_grad=True)
    weight, index = torch.rand(9, 4, device=device).topk(2)
    results = []
    for out in (experts(x, index, weight), experts(x.to(dtype), index, weight).float()):
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, experts.down_proj])])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "build", [lambda: MoE(8, 8, 4, shared=2), lambda: SoftMoE(8, GroupedMLP(8, 8, 4))]
)
def test_a_bfloat16_layer_is_close_to_its_float32_twin(build):
    layer, x = build().bfloat16(), torch.randn(2, 9, 8)
    valid = torch.rand(2, 9) < 0.8
    out = layer(x, valid=valid)
    assert_close(out, layer.float()(x, valid=valid), rtol=0, atol=0.01)


def test_a_float32_shared_expert_keeps_its_precision():
    layer, x = MoE(8, 8, 4, shared=nn.Linear(8, 8), dtype=torch.bfloat16), torch.randn(9, 8)
    nn.init.zeros_(layer.branches.down_proj)
    assert torch.equal(layer(x), layer.shared(x))


def test_it_compiles_and_passes_the_shape_check():
    layer, x = MoE(8, 8, 4, shared=1, dtype=torch.bfloat16), torch.randn(9, 8)
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
    builder = FlowBuilder().input("x", shape=(None, 8), dtype=torch.float32)
    assert builder.through(layer).through(nn.Linear(8, 2)).build()(x).shape == (9, 2)


@pytest.mark.parametrize(
    ("given", "held"), [(torch.bfloat16, torch.float32), (torch.float64, torch.bfloat16)]
)
def test_other_mixtures_of_types_are_refused(given, held):
    with pytest.raises(FlowError, match=f"experts are {held}.*input is {given}"):
        MoE(8, 8, 4, dtype=held)(torch.randn(9, 8, dtype=given))
