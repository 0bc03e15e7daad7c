"""A failed save leaves the old checkpoint or the new one, and a failed load changes nothing."""

import contextlib
import copy
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from flowroute import FlowError, MoE, Switch
from flowroute.distributed import load_checkpoint, save_checkpoint
from flowroute.routers import TopKRouter

from .test_bad_input import net
from .training import ddp, grid, one_mesh, state_of


def filled(value, model=None):
    model = MoE(32, 32, 4) if model is None else model
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def values_in(folder, model=None):
    model = filled(0, model)
    load_checkpoint(folder, model)
    return {value for tensor in state_of(model) for value in tensor.unique().tolist()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_is_named_and_leaves_the_folder_as_it_was(tmp_path):
    save_checkpoint(tmp_path, filled(1))
    before = names_in(tmp_path)
    with pytest.raises(FlowError, match="File too large.*unchanged"), full_disk():
        save_checkpoint(tmp_path, filled(2))
    assert (names_in(tmp_path), values_in(tmp_path)) == (before, {1})


def test_a_save_deletes_earlier_saves_and_nothing_else(tmp_path):
    for name in ("__0_0.distcp", "__7_0123456789abcdef_0.distcp", "notes.distcp", "meta.pt"):
        (tmp_path / name).touch()
    for value in (1, 2):
        save_checkpoint(tmp_path, filled(value))
    index, _, *others = names_in(tmp_path)
    assert (index, others, values_in(tmp_path)) == (".metadata", ["meta.pt", "notes.distcp"], {2})


def interrupted(action, at):
    """Raises a Ctrl-C at that line, among those that touch files or the optimizer. Counts them."""
    files, seen = ("distributed/checkpoints.py", "filesystem.py", "adam.py"), set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in seen:
            seen.add(place)
            if len(seen) == at:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt) if at else contextlib.nullcontext():
            action()
    finally:
        sys.settrace(before)
    return len(seen)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_ctrl_c_at_any_line_leaves_one_whole_save_and_the_optimizer_as_it_was(tmp_path):
    old, new, outcomes = filled(1, MoE(2, 2, 2)), filled(2, MoE(2, 2, 2)), []
    optimizer = torch.optim.Adam(new.parameters(), lr=0.1)

    def save():
        save_checkpoint(tmp_path, new, optimizer)

    save()
    for line in range(1, interrupted(save, None) - 2):
        save_checkpoint(tmp_path, old)
        interrupted(save, line)
        outcomes.append(values_in(tmp_path, MoE(2, 2, 2)))
        assert optimizer.param_groups[0]["lr"] == 0.1
        assert not any(optimizer.state.values())
    assert set(map(frozenset, outcomes)) == {frozenset({1}), frozenset({2})}


def failing_on(folder, rank, step):
    model = one_mesh(net(4))
    save_checkpoint(folder, filled(1, model))
    failure = mock.patch.object(FileSystemWriter, step, side_effect=OSError("No space left"))
    failure = failure if dist.get_rank() == rank else contextlib.nullcontext()
    with failure, pytest.raises(FlowError, match=f"on rank {rank}: No space left"):
        save_checkpoint(folder, filled(2, model))
    return values_in(folder, model)


@pytest.mark.parametrize(("rank", "step"), [(0, "write_data"), (1, "write_data"), (0, "finish")])
def test_a_failure_on_one_rank_is_raised_on_all_and_keeps_the_old_save(two, tmp_path, rank, step):
    assert two.run(failing_on, tmp_path, rank, step) == [{1}, {1}]
    assert len(names_in(tmp_path)) == 3


def in_own_folders(folder):
    with pytest.raises(FlowError, match="must see one folder"):
        save_checkpoint(folder / str(dist.get_rank()), one_mesh(net(4)))


def test_ranks_that_see_different_folders_are_refused(two, tmp_path):
    two.run(in_own_folders, tmp_path)
    assert not (tmp_path / "0" / ".metadata").exists()


def test_a_url_is_not_taken_for_a_local_folder(tmp_path):
    with pytest.raises(FlowError, match="is a URL"):
        save_checkpoint(f"file://{tmp_path}", filled(1))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-2000])


def stepped(value):
    model = filled(value)
    optimizer = torch.optim.Adam(model.parameters(), lr=value)
    model(torch.randn(8, 32)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("damage", [cut_short, Path.unlink])
@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
def test_a_damaged_checkpoint_changes_nothing(tmp_path, pattern, damage):
    save_checkpoint(tmp_path, *stepped(1.0))
    damage(*tmp_path.glob(pattern))
    model, optimizer = stepped(2.0)

    def state():
        grads = [parameter.grad for parameter in model.parameters()]
        return model.state_dict(), optimizer.state_dict()["state"], grads

    before = copy.deepcopy(state())
    with pytest.raises(FlowError, match="Copy the folder again|no finished checkpoint"):
        load_checkpoint(tmp_path, model, optimizer)
    assert_close(state(), before, rtol=0, atol=0)
    assert optimizer.param_groups[0]["lr"] == 2


def test_an_interrupted_load_keeps_the_learning_rate_or_says_what_it_left(tmp_path):
    save_checkpoint(tmp_path, *stepped(1.0))
    model, optimizer = stepped(2.0)
    interrupt = {"side_effect": KeyboardInterrupt}
    with mock.patch.object(optimizer, "step", **interrupt), pytest.raises(KeyboardInterrupt):
        load_checkpoint(tmp_path, model, optimizer)
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state)) == (2, 3)
    failure = mock.patch.object(optimizer, "load_state_dict", **interrupt)
    with failure, pytest.raises(KeyboardInterrupt, match="loaded in part"):
        load_checkpoint(tmp_path, model, optimizer)


def with_branches(*names):
    branches = {name: nn.Identity() if name == "skip" else nn.Linear(4, 4) for name in names}
    return nn.Sequential(Switch(TopKRouter(4, 2), branches))


def in_another_order(folder):
    save_checkpoint(folder, ddp(with_branches("skip", "a")))
    load_checkpoint(folder, ddp(with_branches("skip", "a")))
    model = with_branches("a", "skip")
    before = state_of(model)
    with pytest.raises(FlowError, match=r"'0' were saved .* order \['skip', 'a'\]"):
        load_checkpoint(folder, model)
    assert_close(state_of(model), before)


def test_branches_in_another_order_are_refused(two, tmp_path):
    two.run(in_another_order, tmp_path)


def stages_with_equal_keys(folder, is_sharded):
    save_checkpoint(folder, filled(1))
    torch.manual_seed(dist.get_rank() // 2)
    stage = net(4)
    if is_sharded:
        fully_shard(stage, mesh=grid()["experts"])
    with pytest.raises(FlowError, match="Ranks 0 and 2 have different values for '0.weight'"):
        save_checkpoint(folder, stage)
    return values_in(folder)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_ranks_with_different_models_under_one_key_are_refused(four, tmp_path, is_sharded):
    assert four.run(stages_with_equal_keys, tmp_path, is_sharded) == [{1}] * 4


def copies_that_round_differently(folder):
    model = net(4)
    model[0].weight.data *= 1 + 1e-3 * dist.get_rank()
    model[0].bias.data.fill_(torch.nan)
    model.register_buffer("statistic", torch.full((2,), float(dist.get_rank())))
    save_checkpoint(folder, model)
    return names_in(folder)[0]


def test_copies_that_differ_by_rounding_or_in_their_buffers_are_saved(two, tmp_path):
    assert two.run(copies_that_round_differently, tmp_path) == [".metadata"] * 2
