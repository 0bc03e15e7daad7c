"""How a switch's calls reach the records that are open, while the switch itself keeps nothing."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._frames import untraced
from .._torch import (
    backward_number,
    forward_ad_is_off,
    in_backward,
    is_exporting,
    running_ddp,
    unwrap,
)
from .choice import Routing
from .streams import Shape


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
    is_fallback: bool  # what a subclass's `run` was given, which counts if it never called ours


class Book:
    """The calls in one record.

    A compiled switch does not look itself up here: Dynamo would give every switch that shares its
    code the same entry. It adds its call to one chain, which is sorted out when it is read.
    """

    def __init__(self, switches: Iterable[nn.Module], wants_states: bool) -> None:
        self.wants_states = wants_states
        self.calls: dict[nn.Module, list[Call]] = {switch: [] for switch in switches}
        # (switch, call, the chain before). Compiled code would guard on a list's length.
        # In place of a call, None marks the start of a subclass's `run`.
        self.chain: tuple[nn.Module, Call | None, Any] | None = None
        self.opened_in = backward_number()
        self.ddp_group: Any = None  # of a DDP wrapper around the calls
        self._unreported: set[nn.Module] = set()  # the switches with no call since such a start

    def calls_of(self, switch: nn.Module) -> list[Call]:
        link, self.chain, unsorted = self.chain, None, []
        while link is not None:
            caller, call, link = link
            unsorted.append((caller, call))
        for caller, call in reversed(unsorted):
            if call is None:
                self._unreported.add(caller)
            elif caller in self._unreported or not call.is_fallback:
                self._unreported.discard(caller)
                self.calls.get(caller, []).append(call)
        return list(self.calls[switch])


class Log(NamedTuple):
    """One switch's calls in one record."""

    book: Book
    switch: nn.Module

    def calls(self) -> list[Call]:
        return self.book.calls_of(self.switch)


class _Open(threading.local):
    """Like `no_grad` and `autocast`, a record applies to the thread that opened it."""

    def __init__(self) -> None:
        self.records: list[Book] = []


OPEN = _Open()
_last_forward: list[bool] = []  # `wants_states` of the records around the last one with gradients


def _books_of_a_graph() -> list[Book]:
    """A checkpoint's recomputation must get the forward pass's graph, and add to no record.

    That graph returns the routings only if records were open, which may have closed since. So a
    backward pass gets stand-ins for them.
    """
    if in_backward():
        return [Book((), wants_states) for wants_states in _last_forward]
    if torch.is_grad_enabled():
        _last_forward[:] = [book.wants_states for book in OPEN.records]
    return _noting_ddp(OPEN.records)


def _noting_ddp(books: list[Book]) -> list[Book]:
    """The user may have passed `record` the model inside the wrapper, which knows nothing of it."""
    if (wrapper := running_ddp()) is not None:
        for book in books:
            book.ddp_group = wrapper.process_group
    return books


_NOW = untraced(books=_books_of_a_graph, forward_ad_is_off=forward_ad_is_off)


def books_for(switch: nn.Module) -> list[Book]:
    """Of the records that want to hear of this call."""
    if torch.compiler.is_compiling():
        return [] if is_exporting() else _NOW.books
    if not OPEN.records:
        return []
    # In a backward pass, a checkpoint repeats a call. Only a record that it opens again lacks it.
    books = [book for book in OPEN.records if book.opened_in == backward_number()]
    return _noting_ddp([book for book in books if switch in book.calls])


def report(
    switch: nn.Module,
    routing: Any,
    row_shape: Shape,
    choice: int | None = None,
    *,
    is_fallback: bool = False,
) -> None:
    """Add one call of `switch` to every open record that covers it."""
    report_for(switch, switch.router, routing, row_shape, choice, None, is_fallback)


def report_start(switch: nn.Module) -> None:
    for book in books_for(switch):
        book.chain = (switch, None, book.chain)


def wants_states(loop: nn.Module) -> bool:
    return any(book.wants_states for book in books_for(loop))


def report_for(
    switch: nn.Module,
    router: Any,
    routing: Any,
    row_shape: Shape,
    choice: int | None,
    states: Any,
    is_fallback: bool = False,
) -> None:
    """The same for a loop or a cascade, where `router` is whatever has the losses."""
    books = books_for(switch)
    if not books:
        return
    if not isinstance(routing, Routing):
        routing = Routing(routing if choice is None else torch.tensor(choice, device="cpu"))
    router = unwrap(router)
    routing = with_choice_of(routing, routing, torch.clone)  # the caller may fill them again
    if not torch.compiler.is_compiling() and not hasattr(router, "losses"):
        routing = detached(routing)
    has_gradients = torch.is_grad_enabled()
    is_cut = not has_gradients and _NOW.forward_ad_is_off  # as in an autograd.Function
    call = Call(
        router,
        routing,
        row_shape,
        choice,
        switch.training,
        has_gradients,
        is_cut,
        states,
        is_fallback,
    )
    for book in books:
        book.chain = (switch, call, book.chain)


def with_choice_of(source: Routing, routing: Routing, move: Callable[[Tensor], Tensor]) -> Routing:
    """`routing` with the index and masks of `source`, each put through `move`."""
    keep, valid = (None if mask is None else move(mask) for mask in (source.keep, source.valid))
    return dataclasses.replace(routing, index=move(source.index), keep=keep, valid=valid)


def detached(routing: Routing) -> Routing:
    tensors: dict[str, Any] = {
        name: x.clone() if x.is_inference() else x.detach()  # autograd could not keep the first
        for name, x in vars(routing).items()
        if isinstance(x, Tensor)
    }
    return dataclasses.replace(routing, **tensors)
