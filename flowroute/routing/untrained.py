"""Routers and conditions that no loss trains, on many processes.

DDP and FSDP2 need a gradient for each parameter, so such a router gets zeros. In one process it
gets none, and weight decay leaves it alone. To match that, its gradients are set to None again if
they are all still zeros once the ranks have averaged them.
"""

import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..interop.dynamo import untraced
from ..interop.pytorch import (
    after_backward,
    after_gradient,
    in_function_forward,
    is_capturing,
    is_dtensor,
    is_fsdp_managed,
    modules_in,
    parameters_in,
    running_ddp,
)
from .routed import Routed
from .router_traits import traits_of

# Every rank numbers them in the same order, since it calls the outermost routed module first.
_numbers: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()
_due: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # at the end of this backward pass
_seen_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(routed: Routed) -> None:
    """Call it in each forward pass of a switch, loop or cascade, under `torch.distributed`."""
    if routed.idle == "skip":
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
        if not isinstance(module, Routed) or module.control_flow == "gate":
            continue
        router = module.deciding_part()
        if isinstance(router, nn.Module) and not traits_of(router).learns_from_output:
            if router not in _numbers:
                _numbers[router] = next(_next_number)
            for parameter in parameters_in(modules_in(router)):
                if type(parameter) is nn.Parameter and parameter.requires_grad:
                    after_gradient(parameter, _GradientHook(weakref.ref(router)))


def _watch_running_ddp() -> bool:
    """A graph can't add hooks, nor tell us its module. This runs before it, outside of it."""
    wrapper = running_ddp()
    if wrapper is not None and wrapper not in _seen_wrappers:
        _seen_wrappers.add(wrapper)
        _watch_all_in(wrapper)
    return True


_NOW = untraced(watches_ddp=_watch_running_ddp)


@dataclass(frozen=True)
class _GradientHook:
    router: "weakref.ref[nn.Module]"

    def __call__(self, parameter: Tensor) -> None:
        router = None if torch.compiler.is_compiling() else self.router()
        if router is not None and not is_capturing(parameter):
            _due.add(router)
            after_backward(_drop_zero_gradients)


@torch.no_grad()
def _drop_zero_gradients() -> None:
    due = sorted(_due, key=_numbers.__getitem__)
    _due.clear()
    for router in due:
        # FSDP has not averaged the gradient of a parameter that it has not sharded again.
        is_final = not is_fsdp_managed(router) or all(map(is_dtensor, router.parameters()))
        grads = [x.grad for x in router.parameters() if x.grad is not None]
        if is_final and all(map(_is_zero, grads)):
            router.zero_grad()


def _is_zero(grad: Any) -> bool:
    if not is_dtensor(grad):
        return not (grad.coalesce().values() if grad.is_sparse else grad).any()
    found = grad.to_local().any().int()
    for group in grad.device_mesh.get_all_groups():
        dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return not found
