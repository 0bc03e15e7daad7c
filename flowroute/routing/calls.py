"""How a switch's calls reach the records that are open, while the switch itself keeps nothing."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import in_backward, in_function_forward
from .choice import Routing

Losses = Mapping[str, tuple[Tensor, float]]  # name: (value, coefficient)


class Call(NamedTuple):
    """What a record needs of one call to compute the router's losses later."""

    losses: Callable[[Routing], Losses]
    routing: Routing
    training: bool  # in training mode, with gradients on
    cut_from_gradient: bool  # in training mode, inside a reentrant checkpoint


class Log:
    """One switch's calls in one record."""

    def __init__(self, n_branches: int) -> None:
        self.counts = [0] * n_branches
        self.calls: list[Call] = []


class _Open(threading.local):
    """Like `no_grad` and `autocast`, a record applies to the thread that opened it."""

    def __init__(self) -> None:
        self.records: list[dict[nn.Module, Log]] = []


OPEN = _Open()


def report(switch: nn.Module, router: Any, routing: Any, counts: list[int]) -> None:
    """Add one call of `switch` to every open record that covers it."""
    eager = not torch.compiler.is_compiling()
    if eager and in_backward():  # a checkpoint is repeating a call that has been counted
        return
    for logs in OPEN.records:
        log = logs.get(switch)
        if log is None:
            continue
        log.counts = [old + new for old, new in zip(log.counts, counts, strict=True)]
        losses = getattr(router, "losses", None)
        if not callable(losses):
            continue
        routing = _as_routing(routing, counts)
        if routing.index.numel():  # a call with no rows has no loss to average
            training = switch.training and torch.is_grad_enabled()
            cut = switch.training and eager and in_function_forward()
            log.calls.append(Call(losses, routing, training, cut))


def _as_routing(routing: Any, counts: list[int]) -> Routing:
    """Whatever the router returned, in the one form that its `losses` gets."""
    if isinstance(routing, Routing):
        return routing
    if isinstance(routing, Tensor):
        return Routing(routing)
    return Routing(torch.full((sum(counts),), counts.index(max(counts))))
