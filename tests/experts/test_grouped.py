import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from flowroute import FlowError, GroupedMLP, Routing, Switch
from flowroute.experts.cpu import blockwise, products
from flowroute.routers import FixedRouter, InputRouter

from ..helpers import Operators, gradients, routed

ACTIVATIONS = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    torch.tanh: torch.tanh,
}


def slot_by_slot(experts, x, index, weight, keep=None, activation=functional.silu):
    name = "gate_up_proj" if experts.gated else "up_proj"
    up, up_bias = getattr(experts, name), getattr(experts, f"{name}_bias")
    out = torch.zeros_like(x)
    for row, slot in (torch.ones_like(index) if keep is None else keep).nonzero().tolist():
        e = index[row, slot]
        pre = up[e] @ x[row] + (0 if up_bias is None else up_bias[e])
        hidden = activation(pre[: experts.hidden]) * (pre[experts.hidden :] if experts.gated else 1)
        y = experts.down_proj[e] @ hidden + (0 if up_bias is None else experts.down_proj_bias[e])
        out[row] = out[row] + (1 if weight is None else weight[row, slot]) * y
    return out


def inputs(experts, rows=7, k=2, used=None):
    like = experts.down_proj
    x = torch.randn(rows, experts.dim).to(like).requires_grad_()
    index = torch.randint(used or len(experts), (rows, k), device=like.device)
    return x, index, torch.rand(rows, k).to(like).requires_grad_()


@given(
    sizes=st.tuples(st.integers(1, 7), st.sampled_from([1, 3, 25]), st.integers(1, 5)),
    rows=st.integers(0, 9),
    k=st.integers(1, 3),
    activation=st.sampled_from(list(ACTIVATIONS)),
    flags=st.tuples(*[st.booleans()] * 3),
    keep_share=st.sampled_from([None, 0.0, 0.6]),
    trained=st.lists(st.booleans(), min_size=6, max_size=6),
    block_elements=st.sampled_from([1, 100, 1 << 21]),
    seed=st.integers(0, 2**16),
)
def test_values_and_gradients_equal_a_slot_by_slot_loop(
    device,
    monkeypatch,
    sizes,
    rows,
    k,
    activation,
    flags,
    keep_share,
    trained,
    block_elements,
    seed,
):
    monkeypatch.setattr(products, "_BLOCK_ELEMENTS", block_elements)
    torch.manual_seed(seed)
    gated, bias, weighted = flags
    experts = GroupedMLP(*sizes, activation=activation, gated=gated, bias=bias)
    x, index, weight = inputs(experts.to(device, torch.float64), rows, k)
    keep = None if keep_share is None else torch.rand(rows, k, device=device) < keep_share
    tensors = [x, weight, *experts.parameters()]
    sources = [
        t for t, on in zip(tensors, trained, strict=False) if t.requires_grad_(on).requires_grad
    ]
    arguments = (x, index, weight if weighted else None, keep)

    actual = experts(*arguments)
    expected = slot_by_slot(experts, *arguments, ACTIVATIONS[activation])

    assert_close(actual, expected)
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize(("gated", "bias"), [(True, False), (False, True)])
def test_first_and_second_order_gradients(device, gated, bias):
    experts = GroupedMLP(3, 4, 3, gated=gated, bias=bias, device=device, dtype=torch.float64)
    x, index, weight = inputs(experts, used=2)
    names, parameters = zip(*experts.named_parameters(), strict=True)

    def run(x, weight, *parameters):
        arguments = (x, index, weight * x[:, :1], weight > 0.2)  # the weight depends on x
        return torch.func.functional_call(
            experts, dict(zip(names, parameters, strict=True)), arguments
        )

    tensors = (x, weight, *parameters)
    assert gradcheck(run, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(run, tensors, fast_mode=True)
    twice = torch.autograd.grad(run(*tensors).sum(), tensors, create_graph=True)
    assert_close(twice, torch.autograd.grad(run(*tensors).sum(), tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [3, 60])
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_16_bit_types_are_close_to_float32(device, monkeypatch, dtype, rows, native, autocast):
    monkeypatch.setattr(blockwise, "has_matmul_for", lambda dtype: native)
    exact = GroupedMLP(9, 11, 3, bias=True, device=device)
    x, index, weight = inputs(exact, rows)
    expected = slot_by_slot(exact, x, index, weight)
    experts = exact if autocast else copy.deepcopy(exact).to(dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        actual = experts(x if autocast else x.to(dtype), index, weight)
    assert actual.dtype == dtype
    pairs = zip(
        [actual, *gradients(actual, [x, weight, *experts.parameters()])],
        [expected, *gradients(expected, [x, weight, *exact.parameters()])],
        strict=True,
    )
    for ours, theirs in pairs:
        assert (ours.float() - theirs).norm() < 3 * torch.finfo(dtype).eps * theirs.norm()


def test_an_expert_with_no_rows_gets_zeros_not_garbage(device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda x: torch.full_like(x, torch.nan))
    experts = GroupedMLP(4, 6, 4, bias=True, device=device)
    with torch.no_grad():
        experts.down_proj[3] = torch.inf
    experts(*inputs(experts, used=2)).sum().backward()
    for parameter in experts.parameters():
        assert parameter.grad[2:].eq(0).all()
        assert parameter.grad[:2].isfinite().all()


def test_results_repeat_bit_for_bit(device):
    experts = GroupedMLP(32, 16, 8, bias=True, device=device)
    x, index, weight = inputs(experts, rows=2000, k=6)

    def run():
        out = experts(x, index, weight)
        return [out, *gradients(out, [x, weight, *experts.parameters()])]

    first = run()
    for _ in range(3):
        assert_close(run(), first, rtol=0, atol=0)


def test_frozen_weights_cost_no_gradient_work(device):
    def backward_flops(*frozen):
        experts = GroupedMLP(8, 4, 3, device=device)
        for name in frozen:
            getattr(experts, name).requires_grad_(False)
        out = experts(*inputs(experts, rows=10, k=2))
        with FlopCounterMode(display=False) as counter:
            out.sum().backward()
        return counter.get_total_flops() / (2 * 20 * 8 * 4)

    assert backward_flops() == 6
    assert backward_flops("down_proj") == 5
    assert backward_flops("down_proj", "gate_up_proj") == 3


def test_the_cpu_path_saves_only_the_input_and_the_pre_activations():
    experts, saved = GroupedMLP(64, 8, 4), []
    x, index, weight = inputs(experts, rows=100, k=4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        experts(x, index, weight)
    floats = [t for t in saved if t.is_floating_point() and not isinstance(t, nn.Parameter)]
    assert sum(t.numel() for t in floats) == x.numel() + 400 * 16 + 400


def test_a_parametrization_applies_to_the_stacked_weights(device):
    class LoRA(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Parameter(torch.randn(3, 4, 2)), nn.Parameter(torch.randn(3, 2, 5))

        def forward(self, weight):
            return weight + self.a @ self.b

    experts = GroupedMLP(4, 5, 3).requires_grad_(False)
    parametrize.register_parametrization(experts, "down_proj", lora := LoRA())
    arguments = inputs(experts.to(device))
    actual, expected = experts(*arguments), slot_by_slot(experts, *arguments)
    assert_close(actual, expected)
    assert_close(gradients(actual, [lora.a, lora.b]), gradients(expected, [lora.a, lora.b]))


@pytest.mark.parametrize("activation", [nn.PReLU, lambda: nn.ELU(inplace=True), nn.RReLU])
def test_any_activation_trains_right(device, activation):
    experts = GroupedMLP(4, 5, 3, activation=activation()).to(device, torch.float64)
    x, index, weight = inputs(experts)

    def run(x):
        torch.manual_seed(1)
        return experts(x, index, weight)

    assert gradcheck(run, x)
    run(x).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in experts.parameters())


def checkpoint_that_routes_anew(run, x, weight):
    """Its recomputation draws other choices among 3 experts than its forward pass did."""
    return checkpoint(
        lambda x: run(x, torch.randint(3, weight.shape), weight),
        x,
        use_reentrant=False,
        preserve_rng_state=False,
    )


def test_a_recomputation_that_picks_other_experts_is_refused():
    experts = GroupedMLP(4, 5, 3)
    x, _, weight = inputs(experts, rows=30)
    out = checkpoint_that_routes_anew(experts, x, weight)
    with pytest.raises(FlowError, match="recomputation chose other experts"):
        out.sum().backward()


@pytest.mark.parametrize("gated", [True, False])
def test_each_expert_starts_as_its_own_linear_would_also_from_the_meta_device(gated):
    with torch.device("meta"):
        experts = GroupedMLP(100, 400, 16, gated=gated, bias=True)
    experts.to_empty(device="cpu").reset_parameters()
    up = "gate_up_proj" if gated else "up_proj"
    shapes = {name: tuple(p.shape) for name, p in experts.state_dict().items()}
    width = 800 if gated else 400
    assert shapes == {
        up: (16, width, 100),
        "down_proj": (16, 100, 400),
        f"{up}_bias": (16, width),
        "down_proj_bias": (16, 100),
    }
    for name, parameter in experts.named_parameters():
        bound = 1 / 20 if name.startswith("down") else 1 / 10
        assert 0.99 * bound < parameter.abs().max() <= bound
        assert parameter.std().item() == pytest.approx(bound / 3**0.5, rel=0.05)


@pytest.mark.parametrize("row_dims", [1, 2, -1])
@pytest.mark.parametrize("kind", ["whole", "index", "slots"])
def test_a_switch_over_stacked_experts_equals_one_over_their_modules(device, row_dims, kind):
    experts, x = GroupedMLP(4, 5, 3, bias=True, device=device), torch.randn(2, 6, 4, device=device)
    index = torch.randint(3, (*x.shape[:row_dims], 2), device=device)
    slots = Routing(index, torch.rand(index.shape, device=device), index != 1)
    routing = {"whole": 2, "index": index[..., 0].float(), "slots": slots}[kind]
    stacked, listed = (
        routed(routing, b, row_dims=row_dims) for b in (experts, experts.to_modules())
    )
    assert_close(stacked(x), listed(x))
    assert_close(pickle.loads(pickle.dumps(Switch(FixedRouter(2), experts)))(x), listed.run(x, 2))


def test_a_switch_calls_its_stacked_experts_once_and_sorts_once(device):
    switch, fired = Switch(InputRouter("to"), GroupedMLP(4, 5, 3, device=device)), []
    switch.branches.register_forward_hook(lambda *_: fired.append(1))
    with Operators() as ran:
        switch(torch.ones(3, 4, device=device), to=torch.tensor([2, 0, 1], device=device))
    assert (fired, ran.counts["sort"]) == ([1], 1)


INDEX, WEIGHT = torch.tensor([[0, 1], [1, 3]]), torch.ones(2, 2)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda e: e(torch.ones(2, 4), INDEX, WEIGHT), "index 3 for row 1, slot 1 is too large"),
        (lambda e: e(torch.ones(2, 4), -INDEX, WEIGHT), "index -1 for row 0, slot 1 is negative"),
        (lambda e: e(torch.ones(2, 4), INDEX, WEIGHT, INDEX[0] > 0), "keep has shape"),
        (lambda e: e(torch.ones(2, 4), INDEX, WEIGHT[:1]), "weight has shape"),
        (lambda e: e(torch.ones(3, 4), INDEX, WEIGHT), "for 3 rows"),
        (lambda e: e(torch.ones(2, 5), INDEX, WEIGHT), r"shape \[\*rows, 4\]"),
        (lambda e: e(torch.ones(2, 4).double(), INDEX, WEIGHT), "input is torch.float64"),
        (lambda e: routed(0, e)((torch.ones(2, 4),)), "the stream is a tuple"),
        (lambda e: routed(0, e, row_dims=2)(torch.ones(2, 4)), "no dimension for"),
        (lambda e: routed(0, e, per_row="m")(torch.ones(2, 4), m=1), "keyword 'm'"),
        (lambda e: routed(0, e, combine=False), "to_modules"),
        (lambda e: GroupedMLP(4, 0, 3), "hidden is 0"),
        (lambda e: GroupedMLP(4, 5, 3, activation="selu"), "no activation called 'selu'"),
    ],
)
def test_mistakes_are_refused(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake(GroupedMLP(4, 5, 3))
