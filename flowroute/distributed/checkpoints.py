"""Saving and loading through torch's distributed checkpoints, under Lightning's keys."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.optim import Optimizer

from .._modules import below, modules_by_path
from ..errors import FlowError, kind_of
from ..experts.stacked import StackedExperts
from ..routing import branches
from ..routing.calibrated import HasThreshold
from ..routing.routed import is_derived_key
from . import folders, optimizers
from .guards import require_one_model, require_shape

_MODEL, _OPTIMIZER, _BRANCHES = "state_dict", "optimizer_0", "branch_order"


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
        state[_OPTIMIZER] = optimizers.state_of(optimizer, model)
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
        state[_OPTIMIZER] = optimizers.room_for(optimizer, model, paths)
    folders.read(Path(folder), state)
    _check_branches(model, json.loads(state.get(_BRANCHES, "{}")), state[_MODEL], stored)
    try:
        set_model_state_dict(model, state[_MODEL], options=StateDictOptions(strict=False))
        if optimizer is not None:
            optimizers.load(optimizer, model, state[_OPTIMIZER])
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
