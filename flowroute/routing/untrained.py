"""Routers and conditions that no loss trains, on many processes.

DDP and FSDP2 need a gradient for each of their parameters, so these get zeros (`idle.py`). In one
process they get none, and weight decay leaves them alone. To match that, their gradients are
taken away again if all of them are still zeros once the ranks have averaged them.
"""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._frames import untraced
from .._torch import (
    after_backward,
    after_gradient,
    in_function_forward,
    is_capturing,
    is_dtensor,
    is_fsdp_managed,
    modules_in,
    parameters_in,
    running_ddp,
    unwrap,
)
from .idle import Idle
from .ranks import is_distributed

# Every rank numbers them in the same order, since it calls the outermost routed module first.
_numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()
_due: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # at the end of this backward pass
_seen_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(routed: nn.Module, idle: Idle) -> None:
    """Call it in each forward pass of a switch, loop or cascade."""
    if idle == "skip" or not is_distributed():
        return
    if torch.compiler.is_compiling():
        _ = _NOW.watches_ddp
        return
    may_train = torch.is_grad_enabled() or in_function_forward()  # as in a reentrant checkpoint
    if may_train and (running_ddp() is not None or is_fsdp_managed(routed)):  # which average them
        _watch_all_in(routed)


def _watch_all_in(root: nn.Module) -> None:
    """Nested ones too: they may be in an idle branch here, and every rank must do the same."""
    for module in modules_in(root):
        chooser = getattr(type(module), "_chooser", lambda _: None)(module)
        if isinstance(chooser, nn.Module) and not hasattr(unwrap(chooser), "_learns_from_output"):
            if chooser not in _numbers:
                _numbers[chooser] = next(_next_number)
            for parameter in parameters_in(modules_in(chooser)):
                if type(parameter) is nn.Parameter and parameter.requires_grad:
                    after_gradient(parameter, _Reminder(weakref.ref(chooser)))


def _watch_running_ddp() -> bool:
    """A graph can't add hooks, nor tell us its module. This runs before it, outside of it."""
    wrapper = running_ddp()
    if wrapper is not None and wrapper not in _seen_wrappers:
        _seen_wrappers.add(wrapper)
        _watch_all_in(wrapper)
    return True


_NOW = untraced(watches_ddp=_watch_running_ddp)


@dataclass(frozen=True)
class _Reminder:
    chooser: "weakref.ref[nn.Module]"

    def __call__(self, parameter: Tensor) -> None:
        chooser = None if torch.compiler.is_compiling() else self.chooser()
        if chooser is not None and not is_capturing(parameter):
            _due.add(chooser)
            after_backward(_drop_zero_gradients)


@torch.no_grad()
def _drop_zero_gradients() -> None:
    due = sorted(_due, key=_numbers.__getitem__)
    _due.clear()
    for chooser in due:
        # FSDP has not averaged the gradient of a parameter that it has not sharded again.
        is_final = not is_fsdp_managed(chooser) or all(map(is_dtensor, chooser.parameters()))
        grads = [x.grad for x in chooser.parameters() if x.grad is not None]
        if is_final and all(map(_is_zero, grads)):
            chooser.zero_grad()


def _is_zero(grad: Any) -> bool:
    if not is_dtensor(grad):
        return not (grad.coalesce().values() if grad.is_sparse else grad).any()
    found = grad.to_local().any().int()
    for group in grad.device_mesh.get_all_groups():
        dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return not found
