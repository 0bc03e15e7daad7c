"""Sharded experts against one process on the joined batch."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from flowroute import FlowError, GroupedLinear, GroupedMLP, MoE
from flowroute.distributed import expert_parallel, expert_parameters

from .models import EXPERTS
from .ranks import own_device
from .training import (
    assert_trains_as_one_process,
    fsdp,
    hybrid,
    line,
    one_mesh,
    one_mesh_units,
    two_meshes,
)


@pytest.mark.parametrize("wrap", [one_mesh, one_mesh_units])
@pytest.mark.parametrize("case", EXPERTS)
def test_on_one_mesh(two, case, wrap):
    assert_trains_as_one_process(two, case, wrap)


@pytest.mark.parametrize("case", [case for case in EXPERTS if case != "tied experts"])
def test_on_two_meshes(four, case):
    assert_trains_as_one_process(four, case, two_meshes)


@pytest.mark.parametrize("case", ["ranks with different k", "mixtures", "a mixture in a loop"])
def test_on_one_mesh_of_four(four, case):
    assert_trains_as_one_process(four, case, one_mesh)


def test_gradients_accumulate(two, four):
    assert_trains_as_one_process(two, "mixtures", one_mesh, micro_batches=2)
    assert_trains_as_one_process(four, "mixtures", two_meshes, micro_batches=2)


def pair(**options):
    """The same experts, whole and sharded."""
    experts = GroupedMLP(4, 3, 2 * dist.get_world_size(), device=own_device(), **options)
    return experts, expert_parallel(copy.deepcopy(experts), line())


def random_calls():
    """Each rank draws its own rows, k and masks, and compares its own results."""
    for seed in range(40):
        torch.manual_seed(seed)
        activation = ["silu", torch.tanh][seed % 2]
        full, sharded = pair(dtype=torch.float64, bias=seed % 3 == 0, activation=activation)
        draw = random.Random(seed * 10 + dist.get_rank())
        torch.manual_seed(draw.getrandbits(32))
        shape, n = (draw.choice([0, 1, 5, 40]), draw.choice([1, 2, 7])), len(full)
        with own_device():
            x = torch.randn(shape[0], 4, dtype=torch.float64, requires_grad=draw.random() < 0.7)
            keep = torch.rand(shape) < draw.choice([0, 0.6, 1])
            index = torch.randint(draw.randint(1, n), shape).masked_fill(~keep, -5)
            weight = torch.rand(shape, dtype=torch.float64).masked_fill(~keep, torch.nan)
        weight = draw.choice([None, weight, weight.clone().requires_grad_()])
        inputs = [t for t in (x, weight) if t is not None and t.requires_grad]
        results = []
        for experts in (full, sharded):
            out = experts(x, index, weight, keep)
            out.square().sum().backward()
            results.append([out, *(t.grad for t in inputs)])
            for tensor in inputs:
                tensor.grad = None
        assert_close(results[1], results[0])
        for own, part in zip(full.parameters(), sharded.parameters(), strict=True):
            dist.all_reduce(own.grad)
            assert_close(part.grad.full_tensor(), own.grad / dist.get_world_size())


def test_random_calls_equal_those_of_whole_experts(two, four):
    two.run(random_calls)
    four.run(random_calls)


def own_rows(n_experts, n_rows=9, k=2):
    torch.manual_seed(dist.get_rank())
    with own_device():
        return torch.randn(n_rows, 4), torch.randint(n_experts, (n_rows, k)), torch.rand(n_rows, k)


def other_kinds_of_experts():
    torch.manual_seed(0)
    place = {"device": own_device(), "dtype": torch.float64}
    for full in [
        GroupedLinear(4, 7, 4, bias=True, **place),
        GroupedMLP(4, 3, 4, out_dim=2, **place),
        GroupedMLP(4, 3, 4, zero_experts=3, **place),
    ]:
        sharded = expert_parallel(copy.deepcopy(full), line())
        assert expert_parameters(sharded) == set(sharded.parameters())
        x, index, weight = own_rows(len(full), n_rows=9 * dist.get_rank())
        inputs, results = [t.double().requires_grad_() for t in (x, weight)], []
        for experts in (full, sharded):
            out = experts(inputs[0], index, inputs[1])
            out.square().sum().backward()
            results.append([out, *(t.grad for t in inputs)])
            inputs[0].grad = inputs[1].grad = None
        assert_close(results[1], results[0])
        for own, part in zip(full.parameters(), sharded.parameters(), strict=True):
            dist.all_reduce(own.grad)
            assert_close(part.grad.full_tensor(), own.grad / dist.get_world_size())
    if own_device().type == "cpu":  # one rank's bad index must not leave the other waiting
        with pytest.raises(FlowError, match=["On rank 1", "for 7 branches"][dist.get_rank()]):
            sharded(inputs[0], torch.full_like(index, 7))


def test_linear_layers_other_widths_and_zero_experts_are_sharded_too(two):
    two.run(other_kinds_of_experts)


def linear_layers_under_fsdp():
    torch.manual_seed(0)
    full = GroupedLinear(4, 7, 4, bias=True, device=own_device())
    sharded = fully_shard(copy.deepcopy(full), mesh=line())
    arguments = own_rows(dist.get_rank() + 1)
    for layers in (full, sharded):
        layers(*arguments).square().sum().backward()
    for own, part in zip(full.parameters(), sharded.parameters(), strict=True):
        dist.all_reduce(own.grad)
        assert_close(part.grad.full_tensor(), own.grad / dist.get_world_size())


def test_linear_layers_train_under_fsdp(two):
    two.run(linear_layers_under_fsdp)


def penalty():
    full, sharded = pair(dtype=torch.float64)
    x, index, weight = own_rows(len(full))
    x = x.double().requires_grad_()
    for experts in (full, sharded):
        (slope,) = torch.autograd.grad(experts(x, index, weight).sum(), x, create_graph=True)
        slope.square().sum().backward()
    dist.all_reduce(full.down_proj.grad)
    return sharded.down_proj.grad.full_tensor(), full.down_proj.grad / 2


def test_a_gradient_penalty_has_the_same_scale(two):
    for actual, expected in two.run(penalty):
        assert_close(actual, expected)


def without_gradients():
    full, sharded = pair()
    inputs = own_rows(len(full))
    with torch.no_grad():
        assert_close(sharded(*inputs), full(*inputs))
    with torch.inference_mode():
        assert_close(sharded(*inputs), full(*inputs))
    twin = copy.deepcopy(sharded)  # as for a moving average
    assert_close(twin(*inputs), full(*inputs))
    assert_close(torch.compile(sharded, backend="aot_eager")(*inputs), full(*inputs))


def test_evaluation_copies_and_compilation(two):
    two.run(without_gradients)


def in_bfloat16(how):
    full = nn.Sequential(nn.Linear(4, 4), MoE(4, 8, 4, k=4)).to(own_device())
    model = expert_parallel(copy.deepcopy(full), line())
    policy = MixedPrecisionPolicy(torch.bfloat16 if how == "fsdp" else None)
    fully_shard(model, mesh=line(), mp_policy=policy, ignored_params=expert_parameters(model))
    x = own_rows(4, n_rows=64 * dist.get_rank())[0]
    with torch.autocast(own_device().type, torch.bfloat16, enabled=how == "autocast"):
        out = model(x)
    expected = full(x)
    for result in (out, expected):
        result.float().square().sum().backward()
    own, part = full[1].branches.down_proj, model[1].branches.down_proj
    dist.all_reduce(own.grad)
    assert (out.dtype, part.grad.dtype) == (torch.bfloat16, torch.float32)
    assert (out - expected).norm() <= 0.03 * expected.norm()
    assert (part.grad.full_tensor() - own.grad / 2).norm() < 0.03 * own.grad.norm() / 2


@pytest.mark.parametrize("how", ["autocast", "fsdp"])
def test_mixed_precision(two, how):
    two.run(in_bfloat16, how)


def rows_sent():
    _, experts = pair()
    index = torch.tensor([[0, 1, 0], [0, 2, 1], [3, 2, 3]], device=own_device())
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        experts(torch.randn(3, 4, device=own_device()), index, None)
    return spy.call_args_list[1].args[3]


def test_a_row_goes_to_a_rank_once_however_many_of_its_experts_are_there(two):
    assert two.run(rows_sent) == [[2, 2]] * 2


def from_meta(wrap):
    with torch.device("meta"):
        model = nn.Sequential(MoE(4, 8, 8, bias=True, bias_rate=0.1))
    with Largest() as largest:
        wrap(model).to_empty(device=own_device())
        for module in model.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    model(own_rows(8)[0]).sum().backward()
    experts = model[0].branches
    held = experts.gate_up_proj.to_local().untyped_storage().nbytes()
    stacks = [x.full_tensor().detach() for x in (experts.gate_up_proj, model[0].router.weight)]
    return largest.elements, held, stacks


class Largest(TorchDispatchMode):
    """The most elements of any real float tensor that was made."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # and come back with its local tensors
        out = func(*args, **(kwargs or {}))
        if type(out) is torch.Tensor and out.is_floating_point() and not out.is_meta:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("wrap", [one_mesh, two_meshes, fsdp])
def test_a_model_from_the_meta_device_never_exists_whole_and_its_experts_differ(four, wrap):
    share = 8 * 16 * 4 // 4
    for largest, held, stacks in four.run(from_meta, wrap):
        assert (largest, held) == (share, 4 * share)
        for stack in stacks:
            assert len(stack.flatten(1).unique(dim=0)) == 8
            assert 0.4 < stack.abs().max() <= 0.5


def test_replicas_of_a_shard_start_alike(four):
    first, *others = [stacks for _, _, stacks in four.run(from_meta, hybrid)]
    assert_close(others, [first] * 3)


def with_own_seed():
    torch.manual_seed(dist.get_rank())
    full, sharded = pair()
    part = sharded.down_proj
    return full.down_proj.detach(), part.full_tensor(), part.to_local().untyped_storage().nbytes()


def test_the_experts_are_the_first_ranks_and_the_rest_of_a_stack_is_freed(two):
    results = two.run(with_own_seed)
    for _, gathered, held in results:
        assert_close(gathered, results[0][0])
        assert held == gathered.nbytes // 2
