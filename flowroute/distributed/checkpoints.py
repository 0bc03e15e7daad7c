"""Saving and loading through torch's distributed checkpoints, under Lightning's keys.

To a new optimizer, torch's functions first apply a step with `lr` 0, so that it has a state. Adam
would count that step, and an interruption would leave `lr` at 0.
"""

import contextlib
import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from .._modules import below, modules_by_path
from ..errors import FlowError, kind_of
from ..experts.stacked import StackedExperts
from ..routing import branches
from ..routing.calibrated import HasThreshold
from ..routing.routed import is_derived_key
from . import folders
from .guards import require_one_model, require_shape

_MODEL, _OPTIMIZER, _BRANCHES = "state_dict", "optimizer_0", "branch_order"

Paths = set[tuple[Any, ...]]  # to each value in a stored optimizer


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
        state[_OPTIMIZER] = state_of(optimizer, model)
    folders.write(Path(folder), state)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load a checkpoint in place, however many ranks wrote it and however `model` is sharded.

    It may also be one of Lightning's `ModelParallelStrategy`, and `model` may be an ordinary one
    in one process. Every rank must call it. It reads everything before it changes anything, so a
    checkpoint that is damaged or does not fit changes nothing.
    """
    _check_arguments(model, optimizer)
    index = folders.read_index(Path(folder))
    entries = {path: index.state_dict_metadata[key] for key, path in index.planner_data.items()}
    stored = {path[1]: entry for path, entry in entries.items() if path[0] == _MODEL}
    state: dict[str, Any] = {_MODEL: _room_for(model, stored)}
    if (_BRANCHES,) in entries:
        state[_BRANCHES] = ""
    if optimizer is not None:
        paths = {path[1:] for path in entries if path[0] == _OPTIMIZER}
        state[_OPTIMIZER] = room_for(optimizer, model, paths)
    folders.read(Path(folder), state)
    _check_branches(model, json.loads(state.get(_BRANCHES, "{}")), state[_MODEL], stored)
    try:
        set_model_state_dict(model, state[_MODEL], options=StateDictOptions(strict=False))
        if optimizer is not None:
            load(optimizer, model, state[_OPTIMIZER])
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


def _room_for(model: nn.Module, stored: dict[str, Any]) -> dict[str, Any]:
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


def state_of(optimizer: Optimizer, model: nn.Module) -> Any:
    with _not_stepped(optimizer):
        saved: Any = get_optimizer_state_dict(model, optimizer)
    return saved | {"state": {name: values for name, values in saved["state"].items() if values}}


def room_for(optimizer: Optimizer, model: nn.Module, stored: Paths) -> Any:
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


def load(optimizer: Optimizer, model: nn.Module, state: Any) -> None:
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
