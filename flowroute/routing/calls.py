"""How a switch's calls reach the records that are open, while the switch itself keeps nothing."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._torch import children_of, in_backward, in_function_forward, unwrap
from ..errors import FlowError, kind_of
from .choice import Routing
from .streams import Shape

T = TypeVar("T")


class Call(NamedTuple):
    """One call of a switch. All that a record tells is computed from these when it is read."""

    router: Any
    routing: Routing
    row_shape: Shape
    choice: int | None  # the branch that got the whole batch
    training: bool  # the switch's mode
    has_gradients: bool
    is_cut: bool  # gradients are off because of a reentrant checkpoint
    states: Any  # of a loop, from step 0: the rows that were still in, and their stream


class Log:
    """One switch's calls in one record."""

    def __init__(self, wants_states: bool) -> None:
        self.wants_states = wants_states
        # (the last call, the chain before it). A compiled switch would guard on a list's length.
        self.chain: tuple[Call, Any] | None = None

    def calls(self) -> list[Call]:
        calls, link = [], self.chain
        while link is not None:
            call, link = link
            calls.append(call)
        return calls[::-1]


class _Open(threading.local):
    """Like `no_grad` and `autocast`, a record applies to the thread that opened it."""

    def __init__(self) -> None:
        self.records: list[dict[nn.Module, Log]] = []


OPEN = _Open()
_lock = threading.Lock()


def report(switch: nn.Module, routing: Any, row_shape: Shape, choice: int | None = None) -> None:
    """Add one call of `switch` to every open record that covers it."""
    report_for(switch, switch.router, routing, row_shape, choice, None)


def wants_states(loop: nn.Module) -> bool:
    return any(record[loop].wants_states for record in OPEN.records if loop in record)


def report_for(
    switch: nn.Module, router: Any, routing: Any, row_shape: Shape, choice: int | None, states: Any
) -> None:
    """The same for a loop or a cascade, where `router` is whatever has the losses."""
    logs = [record[switch] for record in OPEN.records if switch in record]
    eager = not torch.compiler.is_compiling()
    if not logs or (eager and in_backward()):  # there, a checkpoint repeats a call that we have
        return
    if not isinstance(routing, Routing):
        routing = Routing(routing if choice is None else torch.tensor(choice, device="cpu"))
    router = unwrap(router)
    if eager:  # the caller may fill the same tensors again
        routing = with_choice_of(routing, routing, torch.clone)
        routing = routing if hasattr(router, "losses") else detached(routing)
    has_gradients = torch.is_grad_enabled()
    # A compiled graph can't tell a reentrant checkpoint from no_grad.
    is_cut = in_function_forward() if eager else switch.training and not has_gradients
    call = Call(router, routing, row_shape, choice, switch.training, has_gradients, is_cut, states)
    for log in logs:
        log.chain = (call, log.chain)


@contextlib.contextmanager
def opened(item: T, among: list[T]) -> Iterator[None]:
    with _lock:  # some of these lists are shared by all threads
        among.append(item)
    try:
        yield
    finally:
        with _lock:
            among[:] = [other for other in among if other is not item]


def with_choice_of(source: Routing, routing: Routing, move: Callable[[Tensor], Tensor]) -> Routing:
    """`routing` with the index and masks of `source`, each put through `move`."""
    keep, valid = (None if mask is None else move(mask) for mask in (source.keep, source.valid))
    return dataclasses.replace(routing, index=move(source.index), keep=keep, valid=valid)


def detached(routing: Routing) -> Routing:
    tensors: dict[str, Any] = {
        name: x.detach() for name, x in vars(routing).items() if isinstance(x, Tensor)
    }
    return dataclasses.replace(routing, **tensors)


def modules_by_path(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but for the wrappers of DDP, `torch.compile` and checkpointing."""
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass the module that holds the switches.")
    seen: set[int] = set()
    stack = [("", model)]
    while stack:
        path, module = stack.pop()
        module = unwrap(module)
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        yield path, module
        prefix = f"{path}." if path else ""
        stack += [(prefix + name, child) for name, child in reversed(children_of(module).items())]
