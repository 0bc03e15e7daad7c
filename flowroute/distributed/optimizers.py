"""An optimizer's state by parameter name, for a checkpoint.

To a new optimizer, torch's functions first apply a step with `lr` 0, so that it has a state. Adam
would count that step, and an interruption would leave `lr` at 0.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import Optimizer

from ..errors import FlowError

Paths = set[tuple[Any, ...]]  # to each value in a stored optimizer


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
