"""Saving and loading through torch's distributed checkpoints, under Lightning's keys."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from .._paths import modules_by_path
from ..errors import FlowError, kind_of
from ..experts.grouped import GroupedMLP
from .guards import require_shape

_MODEL, _OPTIMIZER = "state_dict", "optimizer_0"


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Write the model, with every expert, and the optimizer to `folder`. Every rank must call it.

    Each rank writes its own part, so all of them must see the same folder.
    """
    _check_arguments(model, optimizer)
    if Path(folder).is_file():
        raise FlowError(f"{str(folder)!r} is a file, but a checkpoint is a folder. Pass another.")
    state: dict[str, Any] = {_MODEL: get_model_state_dict(model)}
    if optimizer is not None:
        is_new = not optimizer.state
        state[_OPTIMIZER] = get_optimizer_state_dict(model, optimizer)
        if is_new:  # torch has taken a step to make a state, which Adam would count
            optimizer.state.clear()
            state[_OPTIMIZER]["state"] = {}
    with _also_in_one_process():
        dcp.save(state, checkpoint_id=folder)  # type: ignore[attr-defined]


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load a checkpoint in place, however many ranks wrote it and however `model` is sharded.

    It may also be one of Lightning's `ModelParallelStrategy`, and `model` may be an ordinary one
    in one process. Every rank must call it. One that does not fit changes nothing.
    """
    _check_arguments(model, optimizer)
    if not (Path(folder) / ".metadata").is_file():
        raise FlowError(
            f"{str(folder)!r} holds no finished checkpoint. Pass the folder that save_checkpoint "
            "wrote. For a file with a state dict, use model.load_state_dict."
        )
    stored = dcp.FileSystemReader(folder).read_metadata()  # type: ignore[attr-defined]
    state: dict[str, Any] = {_MODEL: get_model_state_dict(model)}
    _check_model(model, state[_MODEL], stored.planner_data, stored.state_dict_metadata)
    if optimizer is not None:
        state[_OPTIMIZER] = _room_for(optimizer, model, set(stored.planner_data.values()))
    with _also_in_one_process():
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
    set_model_state_dict(model, state[_MODEL])
    if optimizer is not None:
        _set(optimizer, model, state[_OPTIMIZER])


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


def _check_model(
    model: nn.Module, own: dict[str, Any], paths: Mapping[str, Any], entries: Mapping[str, Any]
) -> None:
    """Every rank reads the same index, so all of them refuse, and before they communicate."""
    stored = {path[1]: entries[key] for key, path in paths.items() if path[0] == _MODEL}
    stacked = {path for path, module in modules_by_path(model) if isinstance(module, GroupedMLP)}
    is_experts = {key: key.rpartition(".")[0] in stacked for key in own}
    # Experts first: their router differs too, but says less of why.
    for key in sorted(own, key=lambda key: not is_experts[key]):
        if isinstance(own[key], Tensor) and hasattr(stored.get(key), "size"):
            require_shape(key, tuple(stored[key].size), own[key], is_experts=is_experts[key])
    for key in (*own, *stored):
        if key not in own or key not in stored:
            raise FlowError(
                f"Only the {'model' if key in own else 'checkpoint'} has {key!r}. Build the model "
                "as it was when it was saved."
            )


def _room_for(optimizer: Optimizer, model: nn.Module, stored: set[tuple[Any, ...]]) -> Any:
    """A state dict to load into. A branch that never had a gradient has no state."""
    groups = {path[2] for path in stored if path[:2] == (_OPTIMIZER, "param_groups")}
    if len(groups) != len(optimizer.param_groups):
        found = f"one of {len(groups)} groups" if groups else "none"
        raise FlowError(
            f"The optimizer has {len(optimizer.param_groups)} parameter groups, but the checkpoint "
            f"has {found}. Make it as it was when it was saved, or leave it out."
        )
    # torch shapes the room by a step, which it takes only with no state and no gradients.
    earlier, grads = dict(optimizer.state), [(p, p.grad) for p in model.parameters()]
    optimizer.state.clear()
    model.zero_grad()
    room: Any = get_optimizer_state_dict(model, optimizer)
    optimizer.state.clear()
    optimizer.state.update(earlier)
    for parameter, grad in grads:
        parameter.grad = grad

    kept = {path[2:4] for path in stored if path[:2] == (_OPTIMIZER, "state")}
    names = {name for name, _ in kept}
    room["state"] = {name: values for name, values in room["state"].items() if name in names}
    wanted = {(name, key) for name, values in room["state"].items() for key in values}
    for name, key in sorted(wanted ^ kept):
        raise FlowError(
            f"Only the {'checkpoint' if (name, key) in kept else 'optimizer'} keeps {key!r} for "
            f"{name!r}. Make the optimizer as it was when it was saved, or leave it out."
        )
    for number, group in enumerate(room["param_groups"]):  # a scheduler adds such as `initial_lr`
        place = (_OPTIMIZER, "param_groups", number)
        keys = {path[3] for path in stored if path[:3] == place}
        room["param_groups"][number] = {key: group.get(key) for key in sorted(keys)}
    return room


def _set(optimizer: Optimizer, model: nn.Module, state: Any) -> None:
    if state["state"]:
        set_optimizer_state_dict(model, optimizer, state, options=StateDictOptions(strict=False))
        return
    optimizer.state.clear()
    for group, stored in zip(optimizer.param_groups, state["param_groups"], strict=True):
        group.update(stored, params=group["params"])


@contextlib.contextmanager
def _also_in_one_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
