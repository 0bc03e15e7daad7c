"""Each mistake is refused on every rank, and none leaves a rank waiting."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import register_parametrization

from flowroute import FlowError, GroupedMLP, MoE, record
from flowroute.distributed import expert_parallel, expert_parameters

from .ranks import own_device
from .training import fsdp, grid, line


def net(*n_experts, **options):
    layers = [MoE(4, 3, n, **options) for n in n_experts]
    return nn.Sequential(nn.Linear(4, 4), *layers).to(own_device())


def ones():
    return torch.ones(3, 4, device=own_device())


@contextlib.contextmanager
def refused_alone(message):
    """A `FlowError` that each rank finds by itself: they take turns, so a collective would hang."""
    line(), grid()
    for _ in range(dist.get_rank()):
        dist.barrier()
    with pytest.raises(FlowError, match=message):
        yield
    for _ in range(dist.get_rank(), dist.get_world_size()):
        dist.barrier()


def parametrized():
    model = net(4, 4)
    register_parametrization(model[2].branches, "down_proj", nn.Tanh())
    return model


def sharing():
    model = net(4)
    model[0].borrowed = model[1].branches.down_proj
    return model


BAD_MODELS = {
    "at '2.branches' don't divide among the ranks: there are 6 experts for 4": lambda: net(4, 6),
    "holds no GroupedMLP": net,
    "at '2.branches' are parametrized": parametrized,
    "share a weight with '0'": sharing,
    "sharded already": lambda: expert_parallel(net(4), line()),
    "before fully_shard": lambda: fsdp(net(4)),
    "DistributedDataParallel can't": lambda: DistributedDataParallel(net(4)),
}


def bad_model(message):
    model = BAD_MODELS[message]()
    before = list(model.parameters())
    with refused_alone(message):
        expert_parallel(model, line())
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_model_that_cant_be_sharded_is_left_as_it_was(four, message):
    four.run(bad_model, message)


def bad_arguments():
    with refused_alone(r"shape \(2, 2\).*mesh\['experts'\]"):
        expert_parallel(net(4), grid())
    with refused_alone("The mesh is a ProcessGroup"):
        expert_parallel(net(4), dist.group.WORLD)
    with refused_alone("The model is a list"):
        expert_parallel([net(4)], line())
    with refused_alone("Call expert_parallel on it first"):
        expert_parameters(net(4))
    with refused_alone(r"mesh of shape \(2, 2\)"), record(net(4), group=grid()):
        pass
    with refused_alone("`group` is a bool"), record(net(4), group=True):
        pass


def test_bad_arguments(four):
    four.run(bad_arguments)


def different_models():
    with pytest.raises(FlowError, match=r"different experts.*\(4, 6, 4\).*\(8, 6, 4\)"):
        expert_parallel(net(4 + 4 * dist.get_rank()), line())


def test_ranks_with_different_experts(two):
    two.run(different_models)


def under_ddp():
    model = expert_parallel(net(4), line())
    for wrapped in (model, model[1], model[1].branches, torch.compile(model)):
        with refused_alone("would average different experts"):
            DistributedDataParallel(wrapped)
    assert not nn.modules.module._global_module_registration_hooks

    # A module that is made around the model later is unknown to expert_parallel.
    before = [x.to_local().clone() for x in model[1].branches.parameters()]
    for inner in (model, model[1].branches):
        with pytest.raises(
            (RuntimeError, NotImplementedError, AssertionError), match="DTensor|c10d"
        ):
            DistributedDataParallel(nn.Sequential(inner))
    assert all(map(torch.equal, before, [x.to_local() for x in model[1].branches.parameters()]))
    unsynced = DistributedDataParallel(nn.Sequential(model), init_sync=False)
    with refused_alone("would average different experts"):
        unsynced(ones())
    DistributedDataParallel(model[0])(ones())  # a part without experts is fine


def test_ddp_is_refused(four):
    four.run(under_ddp)


def not_ignored():
    model = expert_parallel(net(4), line())
    with pytest.raises((RuntimeError, TypeError), match="(?i)overlap|Invariant"):
        fully_shard(model, mesh=line())


def test_fsdp_does_not_shard_the_experts_again_over_their_own_mesh(two):
    two.run(not_ignored)


def alone(model):
    return expert_parallel(model, line())


def router_ignored(model):
    return fully_shard(alone(model), mesh=line(), ignored_params=set(model[1].parameters()))


def experts_not_averaged(model):
    expert_parallel(model, grid()["experts"])
    return fully_shard(model, mesh=line(), ignored_params=expert_parameters(model))


def root_over_data_only(model):
    return fully_shard(expert_parallel(model, grid()["experts"]), mesh=grid()["data"])


def a_copy(model):
    return copy.deepcopy(alone(model))


def inside_a_unit(model):
    alone(model[1])
    return fully_shard(model, mesh=line(), ignored_params=expert_parameters(model))


def rest_frozen(model):
    for parameter in set(alone(model).parameters()) - expert_parameters(model):
        parameter.requires_grad_(False)
    return model


def unchecked(model):
    return expert_parallel(model, line(), check=False)


def refusals_of(wrap):
    model, refusals = wrap(net(4, bias_rate=0.1)), []
    for _ in range(2):
        out = model(ones())  # a forward pass alone is right
        try:
            out.sum().backward()
        except FlowError as error:
            refusals.append(str(error))
    return refusals


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (alone, "'0.weight' and 2 more are not averaged over all 4 ranks, but over 1 rank,"),
        (a_copy, "'0.weight' and 2 more"),
        (router_ignored, "'1.router.weight' are not"),
        (experts_not_averaged, "'1.branches.gate_up_proj' and 1 more"),
        (
            root_over_data_only,
            "'0.weight' and 2 more are not averaged over all 4 ranks, but over 2",
        ),
    ],
)
def test_a_backward_pass_whose_gradients_nothing_averages_is_refused(four, wrap, message):
    for first, second in four.run(refusals_of, wrap):
        assert message in first
        assert second == first


@pytest.mark.parametrize("wrap", [inside_a_unit, rest_frozen, unchecked])
def test_no_refusal_where_all_are_averaged(four, wrap):
    assert four.run(refusals_of, wrap) == [[]] * 4


def bad_calls():
    rank = dist.get_rank()
    layers = expert_parallel(
        nn.ModuleList(GroupedMLP(4, 3, 4) for _ in "ab").to(own_device()), line()
    )
    index = torch.zeros(3, 1, dtype=torch.int64, device=own_device())
    for bad in (4, -1):
        with pytest.raises(FlowError, match=f"index {bad} for row 0" if rank else "On rank 1, "):
            layers[0](ones(), index + bad * rank, None)
    with pytest.raises(FlowError, match="different layers"):
        layers[rank](ones(), index, None)
    with pytest.raises(FlowError, match="gradients on"), torch.set_grad_enabled(rank == 0):
        layers[0](ones(), index, None)
    with pytest.raises(FlowError, match="differ in type"):
        layers[0](ones().to([torch.float32, torch.bfloat16][rank]), index, None)
    layers[1].down_proj.requires_grad_(rank == 0)
    with pytest.raises(FlowError, match="frozen different"):
        layers[1](ones(), index, None)
    with pytest.raises(FlowError, match=r"\[\*rows, 4\]"):
        layers[0](ones()[:, :2], index, None)
    with pytest.raises(FlowError, match="one rank alone"):
        pickle.dumps(layers)
    with pytest.raises(FlowError, match="are sharded"):
        layers[0].to_modules()
    return layers[0](ones(), index, None).detach()


def test_a_bad_call_on_one_rank_fails_on_all_and_they_stay_in_step(two):
    torch.testing.assert_close(*two.run(bad_calls))


def one_waits():
    if dist.get_rank():
        dist.barrier()


def test_a_hang_is_a_failure(two):
    two.run(int)
    with (
        mock.patch.object(two, "timeout", 1),
        pytest.raises(pytest.fail.Exception, match="1. hang"),
    ):
        two.run(one_waits)
