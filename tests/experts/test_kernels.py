"""The kernels' launchers against the reference: interpreted on the CPU, and for real on a GPU."""

import dataclasses
import random
from unittest import mock

import pytest
import torch

from flowroute.experts.activations import NAMED
from flowroute.experts.weights import Weights

from .interpreter import interpreted_on_cpu
from .reference import assert_near, expected_results

launch = pytest.importorskip("flowroute.experts.cuda.launch", exc_type=ModuleNotFoundError)

EVERY = (True,) * 6


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, device):
    if request.param == "bfloat16" and device.type == "cpu":
        pytest.skip("Triton's interpreter multiplies bfloat16 wrongly")
    return getattr(torch, request.param)


@dataclasses.dataclass
class Case:
    x: torch.Tensor
    weight: torch.Tensor
    weights: Weights
    grad: torch.Tensor
    index: torch.Tensor
    keep: torch.Tensor
    activation: str
    gated: bool

    def run(self, needs=EVERY):
        """The output and the six gradients."""
        n_experts = self.weights.up.shape[0]
        bins = self.index.masked_fill(~self.keep, n_experts).flatten()
        slots = bins.argsort(stable=True)
        ends = bins.bincount(minlength=n_experts)[:n_experts].cumsum(0).int()
        given = (self.x, self.weight.flatten(), self.weights, slots, slots.argsort(), ends)
        options = (self.index.shape[1], self.activation, self.gated)
        with mock.patch.object(torch.Tensor, "new_empty", full_of_nan):
            out, pre = launch.forward(*given, *options)
            grads = launch.backward(self.grad, *given, pre, *options, needs)
        for result, like in zip([out, *grads], [self.x, *given[:2], *self.weights], strict=True):
            if result is not None:
                assert (result.shape, result.dtype) == (like.shape, like.dtype)
                assert result.is_contiguous()
        if grads[1] is not None:
            grads[1] = grads[1].view(self.weight.shape)
        return [out, *grads]

    def expected(self):
        routing = {n: getattr(self, n) for n in ("index", "keep", "activation", "gated")}
        return expected_results((self.x, self.weight, *self.weights), self.grad, **routing)

    def check(self):
        actual = self.run()
        assert_near(actual, self.expected(), self.x.dtype)
        return actual


def full_of_nan(like, shape, **options):
    """In place of `new_empty`, so that using what no program wrote shows in a result."""
    empty = torch.empty(shape, **{"dtype": like.dtype, "device": like.device} | options)
    return empty.fill_(torch.nan) if empty.is_floating_point() else empty


def case_of(device, dtype, sizes=(6, 20, 12, 3, 2), activation="silu", gated=True, bias=True):
    rows, dim, hidden, n, k = sizes
    width = hidden * (2 if gated else 1)
    stacks = [torch.randn(n, width, dim) / dim**0.5, torch.randn(n, dim, hidden) / hidden**0.5]
    biases = [torch.randn(n, width), torch.randn(n, dim)] if bias else []
    return Case(
        x=torch.randn(rows, dim).to(device, dtype),
        weight=torch.rand(rows, k).to(device),
        weights=Weights(*stacks, *biases).map(lambda stack: stack.to(device, dtype)),
        grad=torch.randn(rows, dim).to(device, dtype),
        index=torch.randint(n, (rows, k)).to(device),
        keep=torch.ones(rows, k, dtype=torch.bool, device=device),
        activation=activation,
        gated=gated,
    )


def transposed(stack):
    return stack.mT.contiguous().mT


@pytest.mark.parametrize("gated", [True, False])
@interpreted_on_cpu
def test_every_activation_equals_the_reference(device, dtype, gated):
    for activation in NAMED:
        case_of(device, dtype, activation=activation, gated=gated, bias=gated).check()


@pytest.mark.parametrize("draw", range(6))
@interpreted_on_cpu
def test_random_sizes_layouts_and_routings_equal_the_reference(device, dtype, draw):
    pick = random.Random(f"{draw} {dtype}").choice
    sizes = [pick(s) for s in ([1, 7, 23], [1, 16, 67], [1, 5, 64, 70], [1, 2, 5], [1, 3, 9])]
    case = case_of(device, dtype, sizes, pick(list(NAMED)), pick([True, False]), draw % 3 > 0)
    case.keep = torch.rand(case.keep.shape).to(device) < pick([0.6, 1])
    if draw % 2:
        case.weights = case.weights.map(transposed)
    case.check()


@pytest.mark.parametrize("sizes", [(66, 131, 133, 1, 2), (64, 128, 128, 2, 2)], ids=str)
@interpreted_on_cpu
def test_products_of_several_tiles_each_way_equal_the_reference(device, dtype, sizes):
    case_of(device, dtype, sizes).check()


@interpreted_on_cpu
def test_the_widest_tile_equals_the_reference(device):
    if device.type == "cuda":  # deep enough for Hopper to choose it
        case_of(device, torch.float16, (1100, 1030, 1030, 2, 2)).check()
        return
    with mock.patch.object(launch.tiles, "choose", return_value=launch.tiles.WIDE):
        case_of(device, torch.float16, (33, 260, 140, 1, 4)).check()


@pytest.mark.parametrize(
    "counts", [(0, 0, 64, 0, 68, 0), (63, 1, 1, 63), (1,) * 12, (519, 1), (0, 128)], ids=str
)
@interpreted_on_cpu
def test_experts_may_end_anywhere_in_a_tile_and_idle_ones_get_zeros(device, counts):
    case = case_of(device, torch.float32, (sum(counts) // 4, 5, 3, len(counts), 4))
    experts = torch.repeat_interleave(torch.tensor(counts))
    case.index = experts[torch.randperm(len(experts))].view(-1, 4).to(device)
    idle = torch.tensor(counts, device=device) == 0
    assert not any(grad[idle].any() for grad in case.check()[3:])


@interpreted_on_cpu
def test_a_last_band_that_is_short_covers_all_its_tiles(device):
    case_of(device, torch.float32, (4, 70, 3, 11, 8), bias=False).check()


@pytest.mark.parametrize("share", [0.0, 0.6])
@interpreted_on_cpu
def test_nan_in_dropped_slots_and_rows_reaches_no_result(device, dtype, share):
    case = case_of(device, dtype)
    case.keep = torch.rand(case.keep.shape).to(device) < share
    case.keep[[0, -1]] = False
    expected = case.expected()
    case.weight[~case.keep] = case.x[[0, -1]] = case.grad[[0, -1]] = torch.nan
    actual = case.run()
    assert_near(actual, expected, dtype)
    assert not actual[2][~case.keep].any()


@interpreted_on_cpu
def test_nan_in_one_row_stays_in_its_row_and_its_expert(device):
    case = case_of(device, torch.float32, (9, 20, 12, 3, 1), "relu", gated=False)
    case.index = torch.arange(9, device=device)[:, None] % 3
    case.x[4] = torch.nan
    out, _, _, grad_up, grad_down, _, _ = case.run()
    assert out.isnan().any(1).tolist() == [row == 4 for row in range(9)]
    for grad in (grad_up, grad_down):
        assert grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


@interpreted_on_cpu
def test_no_rows_give_no_rows_and_zero_gradients(device):
    out, *grads = case_of(device, torch.float32, (0, 20, 12, 3, 2)).check()
    assert out.shape == (0, 20)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "one row", "one number"])
@interpreted_on_cpu
def test_the_input_and_the_gradient_may_have_any_strides(device, layout):
    change = {
        "transposed": transposed,
        "sliced": lambda t: torch.cat([t, t, t[:, :1]], 1)[:, 1 : 1 + t.shape[1]],
        "one row": lambda t: t[:1].expand_as(t),
        "one number": lambda t: t[:1, :1].expand_as(t),
    }[layout]
    case = case_of(device, torch.float16)
    case.x, case.grad, case.weight = change(case.x), change(case.grad), change(case.weight)
    case.check()


@interpreted_on_cpu
def test_each_gradient_can_be_had_alone(device):
    case = case_of(device, torch.float32)
    out, *grads = case.expected()
    for wanted in range(6):
        needs = [number == wanted for number in range(6)]
        alone = [grad if need else None for grad, need in zip(grads, needs, strict=True)]
        assert_near(case.run(needs), [out, *alone], torch.float32)


@pytest.mark.parametrize("far", [0, 1, 2])
@interpreted_on_cpu
def test_offsets_past_32_bits_do_not_wrap(device, far):
    """Each stride fits 32 bits, and its product with an index does not."""
    case = case_of(device, torch.float16, (3, 3, 3, 3, 2), gated=False)
    case.index = torch.arange(6, device=device).view(3, 2) % 3
    arena = torch.empty(2**31 + 512, dtype=torch.float16, device=device)  # hardly any is touched

    def spread(tensor, dim, offset):
        strides = list(tensor.stride())
        strides[dim] = 2**30 + 32
        return arena.as_strided(tensor.shape, strides, offset).copy_(tensor)

    case.x, case.grad = spread(case.x, 0, 0), spread(case.grad, 0, 100)
    up, down = spread(case.weights.up, far, 200), spread(case.weights.down, far, 300)
    case.weights = case.weights._replace(up=up, down=down)
    case.check()


@interpreted_on_cpu
def test_unsuitable_types_are_named_with_a_remedy(device):
    def reason(dtype):
        case = case_of(device, dtype)
        return launch.unsuitable(case.x, case.weights)

    assert reason(torch.float32) is reason(torch.float16) is None
    assert "not torch.float64. Convert" in reason(torch.float64)
    if device.type == "cpu":
        assert "interpreter multiplies bfloat16 wrongly. Use" in reason(torch.bfloat16)
    else:
        assert reason(torch.bfloat16) is None


@pytest.mark.skipif(launch.programs.INTERPRETED, reason="TRITON_INTERPRET is set")
def test_without_the_interpreter_the_cpu_and_old_gpus_are_unsuitable(monkeypatch):
    case = case_of("cpu", torch.float32)
    assert "are on cpu. Move them" in launch.unsuitable(case.x, case.weights)
    on_gpu = mock.Mock(dtype=torch.float16, device=torch.device("cuda:0"), is_cuda=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0 or later, and cuda:0 is not" in launch.unsuitable(on_gpu, case.weights)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert launch.unsuitable(on_gpu, case.weights) is None
