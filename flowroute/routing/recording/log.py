"""How a routed module's calls reach the open records, while the module itself keeps nothing.

A `Routing` lists the routers that it came out of, whose `losses`, `weigh` and `update_from_load`
apply to its call. So those may stand anywhere in the model. Ours sign it themselves. A user's
router is signed for by a hook, while a record or a replay is open.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..._callables import may_work_in_place
from ...errors import FlowError
from ...interop.dynamo import untraced
from ...interop.pytorch import (
    backward_number,
    forward_ad_is_off,
    in_backward,
    is_exporting,
    running_ddp,
)
from ...interop.wrappers import active_module
from ..choice import Routing
from ..routed import Routed
from ..router_traits import RouterTraits
from ..streams import Shape

_METHODS = ("losses", "weigh", "update_from_load")
Step = Literal["route", "run"]  # of a subclass, which may never get as far as our own `run`


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    """One call of a `transformers` model's `generate`."""

    reordered_by: str  # the method, unless it runs just the tokens that it returns
    copies: int  # of each prompt
    chunk: int | None  # how many tokens of the prompt it runs at a time


class RecordedCall(NamedTuple):
    """One call of a routed module. All that a record tells is computed from these when read."""

    router: Any  # whose `losses` apply to the call, if it has any
    routing: Routing
    row_shape: Shape
    choice: int | None  # the branch that got the whole batch
    training: bool  # the module's mode
    has_gradients: bool
    in_reentrant_checkpoint: bool  # which has turned gradients off
    states: Any  # of a loop, from step 0: the rows that were still in, and their stream
    is_fallback: bool  # what a subclass's `run` was given, which counts if it never called ours
    real: Tensor | None = None  # [*rows]: false for padding, by the record's own mask
    generation: Generation | None = None


class CallLog:
    """The calls in one record.

    A compiled module does not look itself up here: Dynamo would give every module that shares its
    code the same entry. It adds its call to one chain, which is sorted out when it is read.
    """

    _only_routed = frozenset[nn.Module]()  # those whose last step was their `route`
    generation: Generation | None = None  # the one that is running

    def __init__(self, modules: Iterable[nn.Module], wants_states: bool) -> None:
        self.wants_states = wants_states
        self.calls: dict[nn.Module, list[RecordedCall]] = {module: [] for module in modules}
        # (module, call, the chain before). Compiled code would guard on a list's length.
        self.chain: tuple[nn.Module, RecordedCall | Step, Any] | None = None
        self.chose_by_row: set[nn.Module] = set()  # in any call that has been sorted out
        self.opened_in = backward_number()
        self.ddp_group: Any = None  # of a DDP wrapper around the calls
        self._unreported: set[nn.Module] = set()  # those with no call since their `run` began
        self._first_users: dict[int, nn.Module] = {}  # by the id of a logged routing's scores

    def calls_of(self, module: nn.Module) -> list[RecordedCall]:
        """The log's own list, which later calls make longer."""
        self._sort_out()
        if module in self._only_routed:
            raise FlowError(
                f"{type(module).__name__} called its router, and then neither Switch.forward nor "
                "Switch.run, so the call is in no record. Call the switch, or super().forward in "
                "its own `forward`. To look at a routing alone, call `route` outside the record."
            )
        return self.calls[module]

    def follow(self, generation: Generation | None) -> None:
        self._sort_out()
        self.generation = generation

    def _sort_out(self) -> None:
        link, self.chain, unsorted = self.chain, None, []
        while link is not None:
            caller, call, link = link
            unsorted.append((caller, call))
        for caller, call in reversed(unsorted):
            if caller in self._only_routed:
                self._only_routed -= {caller}
            if isinstance(call, str):
                if call == "route":
                    self._only_routed |= {caller}
                else:
                    self._unreported.add(caller)
            elif caller in self._unreported or not call.is_fallback:
                self._unreported.discard(caller)
                if self.generation is not None:
                    call = call._replace(generation=self.generation)
                if caller in self.calls:
                    self.calls[caller].append(self._counted_once(caller, call))
                if call.choice is None:
                    self.chose_by_row.add(caller)

    def _counted_once(self, caller: nn.Module, call: RecordedCall) -> RecordedCall:
        """A routing that several switches run gives its losses and its load to the first."""
        scores = call.routing.scores
        if scores is None or self._first_users.setdefault(id(scores), caller) is caller:
            return call
        return call._replace(router=None)


class _Open(threading.local):
    """Like `no_grad` and `autocast`, a record applies to the thread that opened it."""

    def __init__(self) -> None:
        self.logs: list[CallLog] = []


OPEN_RECORDS = _Open()
_last_forward: list[bool] = []  # `wants_states` of the records around the last one with gradients


def report(
    module: Routed,
    routing: Any,
    row_shape: Shape,
    choice: int | None = None,
    *,
    states: Any = None,
    has_losses: bool = True,
    is_fallback: bool = False,
    training: bool | None = None,
) -> None:
    """Add one call to every open record that covers `module`. `choice` is for the whole batch."""
    logs = logs_for(module)
    if not logs:
        return
    if not isinstance(routing, Routing):
        routing = Routing(routing if choice is None else torch.tensor(choice, device="cpu"))
    routers = routers_of(module, routing) if has_losses else (None,)
    router = first_with("losses", routers)
    # Copies, since the caller may fill them again.
    routing = with_choice_of(routing, routing, torch.clone, _routers=routers)
    if not torch.compiler.is_compiling() and not hasattr(router, "losses"):
        routing = detached(routing)
    has_gradients = torch.is_grad_enabled()
    in_checkpoint = not has_gradients and _NOW.forward_ad_is_off  # as in an autograd.Function
    modes = module.training if training is None else training, has_gradients, in_checkpoint
    call = RecordedCall(router, routing, row_shape, choice, *modes, states, is_fallback)
    for log in logs:
        log.chain = (module, call, log.chain)


def report_step(module: Routed, step: Step) -> None:
    for log in logs_for(module):
        log.chain = (module, step, log.chain)


def wants_states(loop: Routed) -> bool:
    return any(log.wants_states for log in logs_for(loop))


def logs_for(module: Routed) -> list[CallLog]:
    """The logs of the open records that this call belongs in."""
    if torch.compiler.is_compiling():
        return [] if is_exporting() else _NOW.logs
    if not OPEN_RECORDS.logs:
        return []
    # In a backward pass, a checkpoint repeats a call. Only a record that it opens again lacks it.
    logs = [log for log in OPEN_RECORDS.logs if log.opened_in == backward_number()]
    return _noting_ddp([log for log in logs if module in log.calls])


def _logs_of_a_graph() -> list[CallLog]:
    """A checkpoint's recomputation must get the forward pass's graph, and add to no record.

    That graph returns the routings only if records were open, which may have closed since. So a
    backward pass gets stand-ins for them.
    """
    if in_backward():
        return [CallLog((), wants_states) for wants_states in _last_forward]
    if torch.is_grad_enabled():
        _last_forward[:] = [log.wants_states for log in OPEN_RECORDS.logs]
    return _noting_ddp(OPEN_RECORDS.logs)


def _noting_ddp(logs: list[CallLog]) -> list[CallLog]:
    """The user may have passed `record` the model inside the wrapper, which knows nothing of it."""
    if (wrapper := running_ddp()) is not None:
        for log in logs:
            log.ddp_group = wrapper.process_group
    return logs


_NOW = untraced(logs=_logs_of_a_graph, forward_ad_is_off=forward_ad_is_off)


def with_choice_of(
    source: Routing, routing: Routing, move: Callable[[Tensor], Tensor], **changes: Any
) -> Routing:
    """`routing` with the index and masks of `source`, each put through `move`."""
    keep, valid = (None if mask is None else move(mask) for mask in (source.keep, source.valid))
    return dataclasses.replace(routing, index=move(source.index), keep=keep, valid=valid, **changes)


def detached(routing: Routing) -> Routing:
    tensors: dict[str, Any] = {
        name: x.clone() if x.is_inference() else x.detach()  # autograd could not keep the first
        for name, x in vars(routing).items()
        if isinstance(x, Tensor)
    }
    return dataclasses.replace(routing, **tensors)


def routers_in(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """Each module with one of those methods, and the path of its outermost wrapper."""
    found: dict[nn.Module, str] = {}
    for path, module in modules.items():
        router = active_module(module)
        for name in _METHODS:
            if hasattr(type(router), name):
                found.setdefault(router, path)
    return found


@contextlib.contextmanager
def signing(routers: Iterable[nn.Module], switches: Iterable[Routed]) -> Iterator[None]:
    """A switch knows its own router, which needs no hook."""
    direct = {id(active_module(switch._deciding_part())) for switch in switches}
    with contextlib.ExitStack() as hooks:
        for router in routers:
            if id(router) not in direct and may_work_in_place(router):  # so it is not ours
                hooks.enter_context(router.register_forward_hook(_sign))
                if "forward" not in vars(router):  # compiled code notices this, but no new hook
                    vars(router)["forward"] = router.forward
                    hooks.callback(vars(router).pop, "forward")
        yield


def _sign(router: nn.Module, _: Any, output: Any) -> Any:
    if not isinstance(output, Routing):
        return None
    return dataclasses.replace(output, _routers=(router, *output._routers))


def routers_of(switch: Routed, routing: Routing) -> tuple[Any, ...]:
    """Outermost first. A routing that nobody signed counts as that of the switch's own router."""
    own = active_module(switch._deciding_part())
    if routing._routers and isinstance(own, RouterTraits) and not may_work_in_place(own):
        return routing._routers
    return (own, *routing._routers)


def first_with(method: str, routers: tuple[Any, ...]) -> Any:
    """A module around a router overrides the methods that it has, as a subclass would."""
    for router in routers:
        if hasattr(router, method):
            return router
    return routers[0]
