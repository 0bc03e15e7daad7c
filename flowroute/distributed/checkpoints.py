"""Saving and loading through torch's distributed checkpoints, under Lightning's keys.

A folder holds one whole save at every moment. The index, `.metadata`, names the files with the
data. Each save writes files of new names, then replaces the index in one step, and only then
deletes the files of earlier saves.

To a new optimizer, torch's functions first apply a step with `lr` 0, so that it has a state. Adam
would count that step, and an interruption would leave `lr` at 0.
"""

import contextlib
import copy
import dataclasses
import json
import os
import re
import secrets
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.optim import Optimizer

from .._modules import below, modules_by_path
from ..errors import FlowError, first_line, kind_of
from ..experts.stacked import StackedExperts
from ..routing import branches
from ..routing.calibrated import HasThreshold
from ..routing.routed import is_derived_key
from .guards import require_one_model, require_shape

_MODEL, _OPTIMIZER, _BRANCHES = "state_dict", "optimizer_0", "branch_order"

Paths = set[tuple[Any, ...]]  # to each value in a stored optimizer

_INDEX = ".metadata"
_DATA = re.compile(r"__\d+_(?:(?P<save>[0-9a-f]{16})_)?\d+\.distcp")  # rank, save, file


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Write the model, with every expert, and the optimizer to `folder`. Every rank must call it.

    Each rank writes its own part, so all of them must see the same folder. A checkpoint that is
    there stays whole until the new one is, so the disk needs room for both.
    """
    _check_arguments(model, optimizer)
    if Path(folder).is_file() or "://" in str(folder):
        found = "a file" if Path(folder).is_file() else "a URL"
        raise FlowError(f"{str(folder)!r} is {found}, but a checkpoint is a folder. Pass another.")
    state: dict[str, Any] = {_MODEL: get_model_state_dict(model)}
    require_one_model(model, state[_MODEL])
    if optimizer is not None:
        state[_OPTIMIZER] = _optimizer_state(optimizer, model)
    _write(Path(folder), state)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load a checkpoint in place, however many ranks wrote it and however `model` is sharded.

    It may also be one of Lightning's `ModelParallelStrategy`, and `model` may be an ordinary one
    in one process. Every rank must call it. It reads everything before it changes anything, so a
    checkpoint that is damaged or does not fit changes nothing.
    """
    _check_arguments(model, optimizer)
    index = _read_index(Path(folder))
    entries = {path: index.state_dict_metadata[key] for key, path in index.planner_data.items()}
    stored = {path[1]: entry for path, entry in entries.items() if path[0] == _MODEL}
    state: dict[str, Any] = {_MODEL: _room_for_model(model, stored)}
    if (_BRANCHES,) in entries:
        state[_BRANCHES] = ""
    if optimizer is not None:
        paths = {path[1:] for path in entries if path[0] == _OPTIMIZER}
        state[_OPTIMIZER] = _room_for_optimizer(optimizer, model, paths)
    _read(Path(folder), state)
    _check_branches(model, json.loads(state.get(_BRANCHES, "{}")), state[_MODEL], stored)
    try:
        set_model_state_dict(model, state[_MODEL], options=StateDictOptions(strict=False))
        if optimizer is not None:
            _load_optimizer(optimizer, model, state[_OPTIMIZER])
    except BaseException as error:
        error.add_note("The checkpoint is loaded in part. Load it again before you go on.")
        raise


def _check_arguments(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
        raise FlowError(
            f"The model is {kind_of(model)} and the optimizer {kind_of(optimizer)}. Pass the "
            "folder, then a module, then an optimizer or nothing."
        )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise FlowError(f"{name!r} is on the meta device. Call model.to_empty first.")
    own = set(model.parameters())
    for group in optimizer.param_groups if optimizer else ():
        if not own.issuperset(group["params"]):
            raise FlowError(
                "The optimizer has parameters that the model has not. Make it from this model, "
                "after expert_parallel and fully_shard."
            )


def _room_for_model(model: nn.Module, stored: dict[str, Any]) -> dict[str, Any]:
    """A state dict to load into. Every rank reads the same index, so all of them refuse."""
    own: dict[str, Any] = get_model_state_dict(model)
    modules = dict(modules_by_path(model, with_repeats=True))
    owners = {key: modules.get(key.rpartition(".")[0]) for key in own}
    is_experts = {key: isinstance(owner, StackedExperts) for key, owner in owners.items()}
    # Experts first: their router differs too, but says less of why.
    for key in sorted(own, key=lambda key: not is_experts[key]):
        if isinstance(own[key], Tensor) and hasattr(stored.get(key), "size"):
            require_shape(key, tuple(stored[key].size), own[key], is_experts=is_experts[key])
    # Earlier formats lack the buffers of some modules, which then know what to do.
    optional = {key for key in own if getattr(owners[key], "may_be_unsaved", False)}
    optional |= {key for key in own if is_derived_key(owners[key], key)}
    for key in stored.keys() - own.keys():  # a cascade that was built with a single threshold
        if isinstance(modules.get(key.removesuffix(".threshold")), HasThreshold):
            own[key] = torch.empty(stored[key].size, device="cpu")
    own = {key: x for key, x in own.items() if key in stored or key not in optional}
    for key in (*own, *stored):
        if key not in own or key not in stored:
            raise FlowError(
                f"Only the {'model' if key in own else 'checkpoint'} has {key!r}. Build the model "
                "as it was when it was saved."
            )
    return {
        key: torch.empty_like(x) if isinstance(x, Tensor) else copy.deepcopy(x)
        for key, x in own.items()
    }


def _check_branches(
    model: nn.Module, orders: dict[str, list[str]], state: dict[str, Any], stored: dict[str, Any]
) -> None:
    """Before anything is loaded. Format 3 has the `orders` beside the state dict."""
    for path, module in modules_by_path(model):
        if isinstance(module, branches.HasBranches) and branches.names_of(module):
            prefix = below(path, "")
            own = {key.removeprefix(prefix): state[key] for key in stored if key.startswith(prefix)}
            branches.require_order(module, path, own, orders.get(path))


def _optimizer_state(optimizer: Optimizer, model: nn.Module) -> Any:
    with _not_stepped(optimizer):
        saved: Any = get_optimizer_state_dict(model, optimizer)
    return saved | {"state": {name: values for name, values in saved["state"].items() if values}}


def _room_for_optimizer(optimizer: Optimizer, model: nn.Module, stored: Paths) -> Any:
    """A state dict to load into. A branch that never had a gradient has no state."""
    groups = {path[1] for path in stored if path[0] == "param_groups"}
    if len(groups) != len(optimizer.param_groups):
        found = f"one of {len(groups)} groups" if groups else "none"
        raise FlowError(
            f"The optimizer has {len(optimizer.param_groups)} parameter groups, but the checkpoint "
            f"has {found}. Make it as it was when it was saved, or leave it out."
        )
    room = _after_a_first_step(optimizer, model)
    kept = {path[1:3] for path in stored if path[0] == "state"}
    names = {name for name, _ in kept}
    room["state"] = {name: values for name, values in room["state"].items() if name in names}
    wanted = {(name, key) for name, values in room["state"].items() for key in values}
    for name, key in sorted(wanted ^ kept):
        raise FlowError(
            f"Only the {'checkpoint' if (name, key) in kept else 'optimizer'} keeps {key!r} for "
            f"{name!r}. Make the optimizer as it was when it was saved, or leave it out."
        )
    for number, group in enumerate(room["param_groups"]):  # a scheduler adds such as `initial_lr`
        keys = {path[2] for path in stored if path[:2] == ("param_groups", number)}
        room["param_groups"][number] = {key: copy.deepcopy(group.get(key)) for key in sorted(keys)}
    return room


def _after_a_first_step(optimizer: Optimizer, model: nn.Module) -> Any:
    """torch takes that step only if there is no state and no gradient. All is put back."""
    state, groups = dict(optimizer.state), [dict(group) for group in optimizer.param_groups]
    grads = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        optimizer.state.clear()
        model.zero_grad()
        return get_optimizer_state_dict(model, optimizer)
    finally:
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, before in zip(optimizer.param_groups, groups, strict=True):
            group.update(before)
        for parameter, grad in grads:
            parameter.grad = grad


def _load_optimizer(optimizer: Optimizer, model: nn.Module, state: Any) -> None:
    if state["state"]:
        with _not_stepped(optimizer):
            options = StateDictOptions(strict=False)
            set_optimizer_state_dict(model, optimizer, state, options=options)
        return
    optimizer.state.clear()
    for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(stored, params=group["params"])


@contextlib.contextmanager
def _not_stepped(optimizer: Optimizer) -> Iterator[None]:
    """An empty entry passes for a state. To the optimizer it means the same as none."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    blank = [] if optimizer.state else parameters[:1]
    try:
        optimizer.state.update({parameter: {} for parameter in blank})
        yield
    finally:
        for parameter in blank:
            if not optimizer.state.get(parameter):
                optimizer.state.pop(parameter, None)


def _write(folder: Path, state: dict[str, Any]) -> None:
    writer = _Writer(folder)
    try:
        with _reporting(f"Saving to {str(folder)!r}", "What the folder held is unchanged."):
            save(state, storage_writer=writer)
    finally:
        if not writer.may_be_in_index:
            _delete(folder, lambda name: name == writer.name)


def _read_index(folder: Path) -> Metadata:
    if not (folder / _INDEX).is_file():
        raise FlowError(
            f"{str(folder)!r} holds no finished checkpoint. Pass the folder that save_checkpoint "
            "wrote. For a file with a state dict, use model.load_state_dict."
        )
    try:
        return FileSystemReader(folder).read_metadata()
    except Exception as error:
        raise FlowError(
            f"The index of the checkpoint in {str(folder)!r} can't be read: {first_line(error)}. "
            "Copy the folder again, or load another."
        ) from error


def _read(folder: Path, into: dict[str, Any]) -> None:
    remedy = "The model and the optimizer are unchanged. Copy the folder again, or load another."
    with _reporting(f"Reading {str(folder)!r}", remedy):
        load(into, storage_reader=FileSystemReader(folder))


class _Writer(FileSystemWriter):
    """The first rank alone runs `prepare_global_plan` and `finish`, so its `name` counts."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.folder, self.name, self.may_be_in_index = folder, secrets.token_hex(8), False

    def prepare_local_plan(self, plan: Any) -> Any:
        self.folder.mkdir(parents=True, exist_ok=True)  # torch would warn that it overwrites
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        def renamed(files: Any) -> Any:
            return dataclasses.replace(files, prefix=f"{files.prefix}{self.name}_")

        plans = super().prepare_global_plan(plans)
        return [dataclasses.replace(x, storage_data=renamed(x.storage_data)) for x in plans]

    def finish(self, metadata: Metadata, results: list[Any]) -> None:
        for name in {result.storage_data.relative_path for own in results for result in own}:
            if not (self.folder / name).is_file():
                raise FlowError(f"Another rank wrote {name} elsewhere. All must see one folder")
        # torch deletes an index before it renames the new one, so it gets an empty folder.
        with tempfile.TemporaryDirectory(prefix=_INDEX, dir=self.folder) as staging:
            FileSystemWriter(staging).finish(metadata, results)
            self.may_be_in_index = True
            Path(staging, _INDEX).replace(self.folder / _INDEX)
        _sync(self.folder)  # or a power cut might keep the deletions and lose the new index
        _delete(self.folder, lambda name: name != self.name)


def _sync(folder: Path) -> None:
    with contextlib.suppress(OSError):  # not every system can open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _delete(folder: Path, is_spent: Callable[[str | None], bool]) -> None:
    """Delete data files by the name of their save. The next save gets any that this one can't."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            if (match := _DATA.fullmatch(path.name)) and is_spent(match["save"]):
                path.unlink()


@contextlib.contextmanager
def _reporting(action: str, remedy: str) -> Iterator[None]:
    """torch wraps whatever any rank raises, a Ctrl-C too, in an error that is no `Exception`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        failures = {rank: error for rank, (error, _) in wrapper.failures.items()}
        for error in failures.values():
            if not isinstance(error, Exception):
                raise error from None
        rank, error = min(failures.items())
        raise FlowError(f"{action} failed on rank {rank}: {_cause(error)}. {remedy}") from wrapper


def _cause(error: BaseException) -> str:
    """torch's writer meets a full disk with an error of its own, which says little."""
    earlier = error.__context__
    return first_line(earlier if isinstance(earlier, OSError) else error)
