"""Quantized weights. The slow twin is the same layer with the floats that the codes stand for."""

import copy
import gc
import io
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from flowroute import (
    FlowBuilder,
    FlowError,
    GroupedLinear,
    GroupedMLP,
    MoE,
    record,
    replay,
    summary,
)
from flowroute.experts import plain, stacked
from flowroute.experts.quantized import codes, kernels, weight
from flowroute.interop import processor
from flowroute.patterns import prune_experts, quantize_experts

from ..helpers import gradients
from .test_grouped import inputs

BITS = pytest.mark.parametrize("bits", [8, 4])


def twin(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            if isinstance(x, weight.QuantizedWeight):
                setattr(module, name, nn.Parameter(x.dequantize(), requires_grad=False))
    return model


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / (expected.double().norm() + 1e-30))


def net(bits=8, **options):
    layers = nn.Linear(70, 64), MoE(64, 40, 4, **options), nn.Linear(64, 3)
    return quantize_experts(nn.Sequential(*layers), bits, linear=True)


@pytest.mark.parametrize(("bits", "most"), [(8, 0.008), (4, 0.092)])
@pytest.mark.parametrize("outliers", [False, True])
def test_the_floats_are_as_near_as_the_bits_allow(bits, most, outliers):
    floats = torch.randn(3, 130, 256) * torch.logspace(-6, 3, 130)[:, None]
    floats[..., 7] *= 50 if outliers else 1
    near = weight.quantized(floats, bits, False).dequantize()
    by_output = (near - floats).norm(dim=2) / floats.norm(dim=2)
    assert by_output.mean() < most * (1.5 if outliers else 1)
    assert by_output.max() < 3 * most


@BITS
def test_zeros_stay_zero_and_a_nan_stays_in_its_output(bits):
    floats = torch.zeros(3, 64)
    floats[1, 5], floats[2] = torch.nan, 1
    near = weight.quantized(floats, bits, False).dequantize()
    assert not near[0].any()
    assert near[1].isnan().all()
    assert error(near[2], floats[2]) < 0.1


@BITS
def test_the_stored_bytes_are_those_that_the_reference_describes(bits):
    """Folders must open in every later release. This reads one with none of our code."""
    floats = torch.randn(70, 100)
    quantized = weight.quantized(floats, bits, False)
    data = weight.stored_bytes(quantized).flatten()
    if bits == 8:
        levels, scales = data[: 70 * 128].view(70, 128), data[70 * 128 :].view(torch.bfloat16)
    else:
        pairs, scales, grids, table = data.split([128 * 64, 2 * 128, 2 * 2 * 128, 4 * 2 * 128])
        pairs, scales = pairs.view(2, 128, 32), scales.view(torch.bfloat16)
        nibbles = torch.cat([pairs & 15, pairs >> 4], 2).mT.reshape(128, 128).int()
        grids = grids.view(torch.int8).view(2, 2, 128)
        step, middle = grids.mT.repeat_interleave(64, 2)
        levels = (nibbles - 8) * step + middle
        times = (grids.permute(1, 2, 0) * scales.float()[:, None]).bfloat16()
        assert torch.equal(table.view(torch.bfloat16).view(2, 128, 2), times)
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    read = (levels * scales.float()[:, None]).view(-1, 64) @ torch.tensor(signs).float() / 8
    assert_close(read.view(-1, 128)[:70, :100], quantized.dequantize())
    assert error(quantized.dequantize(), floats) < 0.1


@settings(max_examples=80)
@given(
    bits=st.sampled_from([8, 4]),
    sizes=st.tuples(st.sampled_from([5, 64, 130]), st.sampled_from([3, 64]), st.integers(1, 5)),
    rows=st.sampled_from([0, 1, 2, 9, 150]),
    k=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    flags=st.tuples(*[st.booleans()] * 5),
    path=st.sampled_from(["cpu", "no int8 products", "no kernels", "plain"]),
    seed=st.integers(0, 999),
)
def test_every_kernel_agrees_with_the_floats(bits, sizes, rows, k, dtype, flags, path, seed):
    torch.manual_seed(seed)
    is_linear, gated, bias, dropping, has_grad = flags
    layer = (
        GroupedLinear(*sizes, bias=bias)
        if is_linear
        else GroupedMLP(*sizes, gated=gated, bias=bias)
    )
    experts = quantize_experts(layer.to(dtype), bits)
    x, index = torch.randn(rows, sizes[0]).to(dtype), torch.randint(sizes[2], (rows, k))
    shares, keep = torch.rand(rows, k), torch.rand(rows, k) > 0.3 if dropping else None
    results = []
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(has_grad):
        if path == "plain":
            patch.setattr(stacked, "_pick_path", lambda *_: plain.run)
        if path in ("no int8 products", "no kernels"):
            patch.setattr(processor, "has_int8_products", lambda: False)
        if path == "no kernels":
            patch.setattr(kernels, "_suit_as_stored", lambda *_: False)
        for model, wide in ((experts, dtype), (twin(experts).double(), torch.float64)):
            leaves = [x.to(wide).requires_grad_(), shares.clone().requires_grad_()]
            out = model(leaves[0], index, leaves[1], keep)
            assert out.dtype == wide
            sources = leaves + [x for x in model.parameters() if x.requires_grad]
            results.append([out, *(torch.autograd.grad(out.sum(), sources) if has_grad else ())])
    exact = path == "no kernels" and dtype.itemsize > 2
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape
        size = max(float(expected.norm()), 0.1 * expected.numel() ** 0.5)
        assert (actual - expected).norm() <= (1e-5 if exact else 0.05) * size


@pytest.mark.skipif(processor._features().get("architecture") != "x86_64", reason="for x86")
def test_they_agree_on_a_cpu_with_only_avx2_and_its_files_are_the_same(tmp_path):
    """There, int8 products saturate, and the 4-bit kernel wants another layout."""
    model = net(4)
    torch.save(model, tmp_path / "model.pt")
    script = f"""
import torch
from tests.experts import test_quantized as t
model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
torch.save((model.state_dict(), t.twin(model).state_dict()), {str(tmp_path / "back.pt")!r})
assert not t.processor.has_int8_products()
for bits in (8, 4):
    experts = t.quantize_experts(t.GroupedMLP(128, 64, 4), bits)
    for rows in (1, 5, 200):
        x, index, shares = t.inputs(experts, rows)
        assert t.error(experts(x, index, shares), t.twin(experts)(x, index, shares)) < 0.02
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    subprocess.run(
        [sys.executable, "-c", script], env=env, cwd=Path(__file__).parents[2], check=True
    )
    stored, floats = torch.load(tmp_path / "back.pt")
    assert_close(stored, model.state_dict(), rtol=0, atol=0)
    assert_close(floats, twin(model).state_dict())


@BITS
@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize("value", [1e6, torch.inf, torch.nan])
@torch.no_grad()
def test_one_rows_values_reach_no_other(bits, rows, value):
    experts = quantize_experts(GroupedMLP(64, 64, 8), bits)
    x, index, shares = inputs(experts, rows)
    other = x.clone().index_fill_(0, torch.tensor(0), value)
    assert torch.equal(experts(other, index, shares)[1:], experts(x, index, shares)[1:])


@BITS
@pytest.mark.parametrize("has_products", [False, True])
@torch.no_grad()
def test_bytes_may_lie_at_any_even_address_as_in_a_mapped_file(monkeypatch, bits, has_products):
    if not has_products:
        monkeypatch.setattr(processor, "has_int8_products", lambda: False)
    model, x = net(bits), torch.randn(2, 70)
    state = {
        key: torch.cat([tensor.new_zeros(2), tensor.flatten()])[2:].view(tensor.shape)
        for key, tensor in model.state_dict().items()
        if not tensor.is_floating_point()
    }
    with torch.device("meta"):
        loaded = net(bits)
    loaded.load_state_dict(model.state_dict() | state, assign=True)
    assert loaded[0].weight.stored.data_ptr() == state["0.weight"].data_ptr()
    assert torch.equal(loaded(x), model(x))


def test_it_takes_wide_linear_layers_but_no_router_and_frees_the_floats():
    tied = nn.Embedding(80, 64), nn.Linear(64, 80)
    tied[1].weight = tied[0].weight
    router = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 4))
    mixture = MoE(64, 64, 4, shared=1)
    model = nn.Sequential(tied[0], mixture, tied[1], nn.Linear(80, 3))
    mixture.router.extra = router
    floats = [weakref.ref(x) for x in (mixture.branches.down_proj, tied[0].weight)]
    gc.disable()
    try:
        assert quantize_experts(model, 4, linear=True) is model
        assert [x() for x in floats] == [None, None]
    finally:
        gc.enable()
    kinds = {key: x.dtype for key, x in model.state_dict().items() if not x.is_floating_point()}
    assert kinds == {
        **dict.fromkeys(["1.branches.gate_up_proj", "1.branches.down_proj"], torch.uint8),
        **{f"1.shared.{x}_proj.weight": torch.int8 for x in ("gate", "up", "down")},
        **dict.fromkeys(["0.weight", "2.weight"], torch.int8),
    }
    assert tied[0].weight is tied[1].weight
    ids = torch.randint(80, (2, 5))
    assert_close(tied[0](ids), tied[0].weight.dequantize()[ids])
    with pytest.raises(IndexError):
        tied[0](ids + 80)


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@BITS
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, through_torch_save, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_exact_and_its_own(bits, copied):
    model, x = net(bits), torch.randn(9, 70)
    other, expected = copied(model), model(x)
    assert torch.equal(other(x), expected)
    other.load_state_dict(net(bits).state_dict())
    assert not torch.equal(other(x), expected)
    assert torch.equal(model(x), expected)


@BITS
def test_safetensors_holds_it_exactly_and_a_float_model_refuses_the_file(bits, tmp_path):
    model, x = net(bits), torch.randn(9, 70)
    save_file(model.state_dict(), tmp_path / "file")
    other = net(bits)
    other(x)
    other.load_state_dict(load_file(tmp_path / "file"))
    assert torch.equal(other(x), model(x))
    for unlike in (twin(model), net(12 - bits)):
        with pytest.raises(RuntimeError, match=r"size mismatch for 1\.branches\.down_proj"):
            unlike.load_state_dict(load_file(tmp_path / "file"))


@BITS
def test_floats_that_are_loaded_are_quantized_but_never_twice(bits):
    source = GroupedMLP(64, 64, 2)
    model = quantize_experts(GroupedMLP(64, 64, 2), bits)
    model.load_state_dict(source.state_dict())
    expected = quantize_experts(source, bits).state_dict()
    assert_close(model.state_dict(), expected, rtol=0, atol=0)
    model.load_state_dict(twin(model).state_dict())
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


@BITS
def test_it_follows_to_and_autocast(bits, device):
    model, x = net(bits, k=4), torch.randn(9, 70, device=device)
    before = copy.deepcopy(model.state_dict())
    expected = twin(model).to(device)(x)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        out = model.to(device)(x)
    assert out.dtype == torch.bfloat16
    assert error(out, expected) < 0.05
    assert error(model.bfloat16()(x.bfloat16()), expected) < 0.05
    assert model[0].weight.dtype == torch.bfloat16
    assert torch.equal(model.state_dict()["0.weight"].cpu(), before["0.weight"])


@BITS
def test_the_rest_trains_and_the_graph_keeps_no_floats_of_the_weights(bits):
    model, sizes = nn.Sequential(nn.LayerNorm(70), net(bits)), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (sizes.append(x.numel() * x.is_floating_point()), x)[1], lambda x: x
    ):
        out = model(x := torch.randn(3, 70))
    assert max(sizes) < 64 * 40
    other = twin(model)
    trained = [[x for x in m.parameters() if x.requires_grad] for m in (model, other)]
    for actual, expected in zip(*map(gradients, (out, other(x)), trained), strict=True):
        assert error(actual, expected) < 0.05


@BITS
def test_records_replays_summaries_and_flop_counts_work(bits):
    model, x = net(bits), torch.randn(9, 70)
    with record(model) as rec:
        model(x)
    model[1].router.weight.data.neg_()
    with replay(model, rec.choices()), record(model) as again:
        model(x)
    assert torch.equal(again["1"].counts, rec["1"].counts)
    counts = []
    for m in (quantize_experts(MoE(64, 64, 4), bits), MoE(64, 64, 4)):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            m(x[:, :64])
        counts.append(counter.get_total_flops())
    assert counts[1] <= counts[0] < 2 * counts[1]  # the rotations count too
    flow = FlowBuilder(model[0]).through(model[1]).through(model[2]).build()
    assert torch.equal(flow(x), model(x))
    assert summary(flow, x).flops == summary(twin(flow), x).flops > 0


@BITS
@pytest.mark.parametrize(("rows", "has_grad"), [(1, False), (40, False), (40, True)])
def test_it_compiles_as_one_graph(bits, rows, has_grad):
    torch.compiler.reset()
    model, x = net(bits, k=4), torch.randn(rows, 70, requires_grad=has_grad)
    with torch.set_grad_enabled(has_grad):
        actual, expected = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    assert error(actual, expected) < 0.03
    if has_grad:
        assert error(*gradients(actual, [x]), *gradients(expected, [x])) < 0.03


@BITS
def test_func_and_second_order_gradients_work(bits):
    model, x = net(bits, k=4), torch.randn(5, 70)

    def second(m):
        leaf = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(m(leaf).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), leaf)[0]

    first = [torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (model, twin(model))]
    assert error(*first) < 1e-4
    assert error(second(model), second(twin(model))) < 0.1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.add_(1),
        lambda model: model[0].weight.__setitem__(0, 0),
        lambda model: model[0].weight[0].zero_(),
        lambda model: model[0].weight.data[-2:].copy_(torch.ones(2, 70)),
        lambda model: nn.init.normal_(model[1].branches.down_proj[1][2]),
        lambda model: model[1].branches.reset_parameters(),
        lambda model: torch.add(torch.ones(64, 70), 1, out=model[0].weight),
        lambda model: model.requires_grad_()(torch.randn(2, 70)),
        lambda model: model[1].requires_grad_()(torch.randn(2, 64)),
    ],
)
def test_a_change_or_training_is_refused(change):
    with pytest.raises(FlowError, match="can't be trained or changed in place"):
        change(net())


@BITS
def test_a_part_is_read_as_floats_and_a_copy_in_place_is_exact_or_refused(bits):
    stack, other = (net(bits)[1].branches.down_proj for _ in range(2))
    x = torch.randn(2, 40, requires_grad=True)
    out = x @ stack[1].T
    assert type(out) is torch.Tensor
    assert_close(gradients(out, [x]), gradients(x @ stack.dequantize()[1].T, [x]))
    before = stack.stored.clone()
    stack.copy_(stack.dequantize())  # as DDP does
    with pytest.raises(FlowError, match="same weights on every rank"):
        stack.copy_(other.dequantize())
    assert torch.equal(stack.stored, before)


@BITS
def test_assigned_data_takes_effect(bits):
    model, other, x = net(bits), nn.Linear(70, 64), torch.randn(9, 70)
    model(x)
    model[0].weight.data = other.weight.data
    assert error(model[0](x) - model[0].bias, other(x) - other.bias) < 0.02
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert model(x.bfloat16()).dtype == torch.bfloat16


@BITS
def test_it_is_saved_loaded_and_cast_in_inference_mode_and_shares_its_memory(bits):
    model, x = net(bits), torch.randn(9, 70)
    with torch.no_grad():
        expected = model.share_memory()(x)
    assert model[0].weight.is_shared()
    with torch.inference_mode():
        model.load_state_dict(model.state_dict())
        assert model[0].weight.t().shape == (70, 64)
        assert model[0].weight.to("cpu") is model[0].weight
        assert torch.equal(model.to("cpu")(x), expected)
        assert net(bits).bfloat16()(x.bfloat16()).dtype == torch.bfloat16


def test_a_frozen_stack_of_another_library_needs_no_unbind():
    class AsTorchaos(torch.Tensor):
        def unbind(self):
            raise NotImplementedError

    experts = GroupedMLP(4, 6, 3)
    arguments = inputs(experts)
    expected = experts(*arguments)
    experts.down_proj = nn.Parameter(experts.down_proj.detach().as_subclass(AsTorchaos), False)
    assert_close(experts(*arguments).as_subclass(torch.Tensor), expected)


def parametrized():
    return parametrize.register_parametrization(GroupedMLP(8, 8, 2), "down_proj", nn.Tanh())


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (nn.Identity, {"bits": 3}, "Pass 8 or 4"),
        (nn.Identity, {"bits": 8.0}, "Pass 8 or 4"),
        (nn.Identity, {"linear": "all"}, "Pass True or False"),
        (parametrized, {}, "'1' are parametrized"),
        (lambda: GroupedMLP(8, 8, 2, backend="triton"), {}, "'1' have backend='triton'"),
        (lambda: GroupedMLP(8, 8, 2, dtype=torch.complex64), {}, "model of plain floats"),
        (lambda: quantize_experts(GroupedMLP(8, 8, 2), 4), {}, "has 4 bits already"),
    ],
)
def test_a_refusal_changes_nothing(last, options, message):
    model = nn.Sequential(GroupedMLP(8, 8, 2), last())
    with pytest.raises(FlowError, match=message):
        quantize_experts(model, **options)
    assert type(model[0].down_proj) is nn.Parameter


def test_a_model_without_experts_is_refused_and_a_second_call_adds_the_rest():
    with pytest.raises(FlowError, match="no stacked experts.*pass linear=True"):
        quantize_experts(nn.Linear(64, 64))
    model = quantize_experts(nn.Sequential(nn.Linear(64, 64), MoE(64, 8, 4)))
    stack = model[1].branches.down_proj
    quantize_experts(model, linear=True)
    assert model[1].branches.down_proj is stack
    assert codes.bits_of(model[0].weight.stored) == 8
    with pytest.raises(FlowError, match="quantization first"):
        prune_experts(model, [torch.randn(9, 64)], keep=3)
