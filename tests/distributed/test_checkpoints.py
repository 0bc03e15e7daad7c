"""Checkpoints between any two layouts of a model."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.testing import assert_close

from flowroute import FlowError, MoE, Switch
from flowroute.distributed import expert_parallel, load_checkpoint, save_checkpoint

from ..helpers import linears, routed
from .test_bad_input import net, refused_alone
from .training import build, ddp, fsdp, line, one_mesh, state_of, take_step, two_meshes

LAYOUTS = {
    "one process": (None, lambda model: model),
    "ddp on two": ("two", ddp),
    "fsdp on two": ("two", fsdp),
    "experts on two": ("two", one_mesh),
    "experts on four": ("four", one_mesh),
    "two meshes": ("four", two_meshes),
}


def session(layout, n_ranks, step, load=None, save=None):
    model = build("mixtures")
    if load:
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
    model = LAYOUTS[layout][1](model)
    # foreach is the default on a GPU, and puts tensors of different meshes into one call.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.0 if load else 0.01, foreach=True)
    if load:
        load_checkpoint(load, model, optimizer)
    for number in step:
        take_step("mixtures", model, optimizer, number, n_ranks[number])
    if save:
        save_checkpoint(save, model, optimizer)
    return state_of(model)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("experts on two", "experts on four"),
        ("experts on two", "one process"),
        ("experts on four", "experts on two"),
        ("two meshes", "experts on two"),
        ("two meshes", "one process"),
        ("one process", "two meshes"),
        ("ddp on two", "experts on four"),
        ("experts on four", "fsdp on two"),
    ],
)
def test_a_run_goes_on_in_another_layout_as_if_unbroken(two, four, tmp_path, first, second):
    pools = [{"two": two, "four": four}.get(LAYOUTS[name][0]) for name in (first, second)]
    n_ranks = [3 if pool is None else pool.size for pool in pools for _ in range(2)]

    def run(pool, *args, **kwargs):
        return pool.run(session, *args, **kwargs) if pool else [session(*args, **kwargs)]

    expected = session("one process", n_ranks, range(4))
    run(pools[0], first, n_ranks, [0, 1], save=tmp_path)
    for state in run(pools[1], second, n_ranks, [2, 3], load=tmp_path):
        assert_close(state, expected)


def save_by_torch(folder):
    model = two_meshes(net(8))
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    return state_of(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_functions_work_too(four, tmp_path):
    expected = four.run(save_by_torch, tmp_path)[0]
    model = net(8)
    nn.init.zeros_(model[1].branches.down_proj)
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    assert_close(state_of(model), expected)


def other_number(folder):
    model = one_mesh(net(8, 8))
    before = state_of(model)
    message = "has 4 experts at '2.branches.gate_up_proj', but the model has 8"
    with refused_alone(message):
        load_checkpoint(folder, model)
    with refused_alone(message):
        model.load_state_dict(net(8, 4).state_dict())
    assert_close(state_of(model), before)


def test_another_number_of_experts_is_refused_before_anything_changes(four, tmp_path):
    save_checkpoint(tmp_path, net(8, 4))
    four.run(other_number, tmp_path)


def state_dicts(folder):
    full, model = net(4), expert_parallel(net(4), line())
    model.load_state_dict(full.state_dict())
    assert_close(state_of(model), state_of(full))
    model.load_state_dict(copy.deepcopy(model.state_dict()))

    torch.save(model.state_dict(), folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    with pytest.raises(FlowError, match="another rank's part"):
        model.load_state_dict(torch.load(folder / f"{1 - dist.get_rank()}.pt"))


def test_a_whole_state_dict_is_split_and_another_ranks_part_is_refused(two, tmp_path):
    two.run(state_dicts, tmp_path)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_optimizer_with_no_state_for_a_branch_or_at_all_resumes(tmp_path, steps_before):
    def start():
        model = Switch(lambda x: int(x[0, 0]), linears(3))
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    def step(model, optimizer, branch):
        optimizer.zero_grad()
        model(torch.full((2, 4), float(branch))).square().sum().backward()
        optimizer.step()

    first, second = start(), start()
    for _ in range(steps_before):
        step(*first, branch=1)
    torch.optim.lr_scheduler.StepLR(first[1], 10)
    step(*second, branch=2)
    save_checkpoint(tmp_path, *first)
    load_checkpoint(tmp_path, *second)
    for branch in (1, 2):
        step(*first, branch)
        step(*second, branch)
    assert_close(second[0].state_dict(), first[0].state_dict())
    assert second[1].param_groups[0]["initial_lr"] == 0.1


def test_what_does_not_fit_is_refused(tmp_path):
    model = routed(0, linears(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    save_checkpoint(tmp_path / "both", model, optimizer)
    save_checkpoint(tmp_path / "model", model)
    (tmp_path / "file").touch()
    in_groups = torch.optim.Adam([{"params": [p]} for p in model.parameters()])
    for name, arguments, message in [
        ("both", [routed(0, linears(2))], "Only the checkpoint has 'branches.2"),
        ("both", [routed(0, linears(4))], "Only the model has 'branches.3"),
        ("both", [routed(0, linears(3, width=5))], r"has shape \(4, 4\) at 'branches.0.weight'"),
        ("both", [MoE(4, 3, 2, device="meta")], "to_empty"),
        ("both", [routed(0, linears(3)), optimizer], "parameters that the model has not"),
        ("both", [model, torch.optim.RMSprop(model.parameters())], "keeps 'exp_avg'"),
        ("both", [model, in_groups], "6 parameter groups"),
        ("both", [optimizer, model], "then a module"),
        ("model", [model, optimizer], "the checkpoint has none"),
        ("file", [model], "no finished checkpoint"),
        ("nothing", [model], "no finished checkpoint"),
    ]:
        with pytest.raises(FlowError, match=message):
            load_checkpoint(tmp_path / name, *arguments)
    with pytest.raises(FlowError, match="is a file"):
        save_checkpoint(tmp_path / "file", model)
