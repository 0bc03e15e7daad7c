"""Stopping an optimizer that was made before its parameters were replaced.

Such an optimizer finds no gradients on the old parameters, and skips them without a word.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..errors import FlowError
from ..saving.pretrained import instances_of

_Places = dict[int, tuple["weakref.ref[nn.Module]", str]]  # by the id of the old parameter


def stop_optimizers_of(modules: Iterable[nn.Module]) -> None:
    """Call it before these modules get new parameters of their own."""
    places: _Places = {
        id(parameter): (weakref.ref(module), name)
        for module in modules
        for name, parameter in module.named_parameters(recurse=False)
    }
    for optimizer in instances_of(Optimizer):
        if own := {key: places[key] for key in _held_by(optimizer) & places.keys()}:
            optimizer.register_step_pre_hook(functools.partial(_require_current, own))


def _held_by(optimizer: Optimizer) -> set[int]:
    """A wrapper, such as accelerate's, has no groups of its own, and calls one that has."""
    return {id(x) for group in vars(optimizer).get("param_groups", ()) for x in group["params"]}


def _require_current(places: _Places, optimizer: Optimizer, *_: Any) -> None:
    held = _held_by(optimizer)
    for old, (module, name) in places.items():
        new = getattr(module(), name, None)
        if old in held and id(new) not in held and getattr(new, "grad", None) is not None:
            raise FlowError(
                "This optimizer holds the weights from before prune_experts, so the pruned layers "
                "would not train. Make a new optimizer, or a new Trainer, after pruning."
            )
