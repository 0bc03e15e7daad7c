"""How a switch takes its choices from a record, while a replay is open."""

import contextlib
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..._modules import opened
from ...errors import FlowError, count_of
from ...interop.dynamo import never_a_start
from ...interop.pytorch import in_backward, in_function_forward, never_compiled
from ..choice import Routing, real_rows
from ..streams import Shape, describe_rows, row_shape, tensors_in
from .generation import Follower
from .log import RecordedCall, first_with, logs_for, routers_of, with_choice_of


class Feed(Follower, Protocol):
    """Makes each call from plain tensors, as it comes."""

    def next_call(self, switch: Any, stream: Any, current: Any) -> RecordedCall: ...

    def advance(self, call: RecordedCall) -> None: ...

    def check_end(self) -> None: ...


class Tape:
    """One switch's calls, from a record or from a `feed`, and how far the replay has come."""

    def __init__(
        self, path: str, calls: list[RecordedCall], run: Any = None, feed: Feed | None = None
    ) -> None:
        self.path, self.calls, self.feed = path, calls, feed
        self.run = run  # the recorded class's
        self.fingerprints: list[Tensor] = []  # of the calls replayed so far
        self.thread = threading.get_ident()
        self.may_be_recomputed = False  # whether a checkpoint may yet repeat one of those

    def due(self, fingerprint: Tensor, switch: Any, stream: Any, current: Any) -> RecordedCall:
        """The call that is due. It stays so until `advance`."""
        self.may_be_recomputed = _may_be_checkpointed()
        if in_backward():
            return _recomputed_call(self, fingerprint)
        if self.feed is not None:
            return self.feed.next_call(switch, stream, current)
        if len(self.fingerprints) == len(self.calls):
            raise FlowError(
                f"Switch {self.path!r} is called more often than the "
                f"{count_of(len(self.calls), 'time')} in the record. Make the same passes as were "
                "recorded, or open `replay` again for each."
            )
        return self.calls[len(self.fingerprints)]

    def require_rows(self, call: RecordedCall, rows: Shape) -> None:
        if rows != call.row_shape:
            raise FlowError(
                f"Switch {self.path!r} has {describe_rows(rows)}, but the record is of "
                f"{describe_rows(call.row_shape)}. Replay on the batch that was recorded."
            )

    def advance(self, call: RecordedCall, fingerprint: Tensor) -> None:
        if not in_backward():
            self.fingerprints.append(fingerprint)
            if self.feed is not None:
                self.feed.advance(call)
                self.calls.append(call)


# Not thread-local, since on an accelerator a checkpoint recomputes in autograd's own thread.
OPEN_REPLAYS: list[dict[nn.Module, Tape]] = []
# The paths of the switches whose last pass with gradients was in a replay that has ended
ENDED: dict[weakref.ref[nn.Module], str] = {}  # and no WeakKeyDictionary, which is slow to ask


@contextlib.contextmanager
def playing(tapes: dict[nn.Module, Tape]) -> Iterator[None]:
    with opened(tapes, OPEN_REPLAYS):
        yield
    for switch, tape in tapes.items():
        if tape.may_be_recomputed:
            ENDED[weakref.ref(switch, lambda key: ENDED.pop(key, None))] = tape.path
    for tape in tapes.values():
        if tape.feed is not None:  # a record may have calls to spare
            tape.feed.check_end()


def replayed(switch: nn.Module, stream: Any, current: Any) -> Any:
    """The router's `current` choice, or in a replay the recorded choice with current weights."""
    refuse_late_recomputation(switch)
    return _from_tape(switch, stream, current) if OPEN_REPLAYS else current


@never_a_start
def refuse_late_recomputation(switch: nn.Module) -> None:
    """After its replay, a checkpoint would follow the router, and give the wrong gradients."""
    if torch.compiler.is_compiling() or not ENDED or (key := weakref.ref(switch)) not in ENDED:
        return
    if in_backward() and tape_of(switch) is None:
        raise FlowError(
            f"A checkpoint's recomputation of switch {ENDED.pop(key)!r} came after its replay "
            "had ended. Keep the backward pass inside the `replay` block."
        )
    if _may_be_checkpointed():
        del ENDED[key]


def refuse_replicas(switch: Any) -> None:
    if logs_for(switch) or tape_of(switch) is not None:
        raise FlowError(
            "nn.DataParallel runs copies of the model in other threads, where a record or a replay "
            "would not see them. Use DistributedDataParallel, with one process for each GPU."
        )


def _may_be_checkpointed() -> bool:
    return not in_backward() and (torch.is_grad_enabled() or in_function_forward())


@never_compiled
def _from_tape(switch: Any, stream: Any, current: Any) -> Any:
    if (tape := tape_of(switch)) is None:
        return current
    fingerprint = fingerprint_of(stream, current)
    call = tape.due(fingerprint, switch, stream, current)
    tape.advance(call, fingerprint)
    return _imposed(tape, call, switch, stream, current)


@never_compiled
def around_own_run(
    switch: Any, stream: Any, current: Any, run: Callable[[Any], Any], is_readable: bool
) -> Any:
    """`run(routing)` for a subclass's `run`, which takes the call off the tape if it calls ours."""
    tape = tape_of(switch)
    if tape is None or not (tape.calls if tape.feed is None else is_readable):
        return run(current)
    fingerprint, n_replayed = fingerprint_of(stream, current), len(tape.fingerprints)
    call = tape.due(fingerprint, switch, stream, current)
    if not call.is_fallback and tape.run is type(switch).run:  # it called ours last time
        return run(current)
    output = run(_imposed(tape, call, switch, stream, current))
    if len(tape.fingerprints) == n_replayed:
        tape.advance(call, fingerprint)
    return output


def tape_of(switch: Any) -> Tape | None:
    recomputing, thread = in_backward(), threading.get_ident()
    tapes = [tapes[switch] for tapes in OPEN_REPLAYS if switch in tapes]
    tapes = [tape for tape in tapes if tape.thread == thread] or (tapes if recomputing else [])
    return None if not tapes or (recomputing and not tapes[-1].fingerprints) else tapes[-1]


def _imposed(tape: Tape, call: RecordedCall, switch: Any, stream: Any, current: Any) -> Any:
    """The call's choice in place of the router's `current` one, with current weights."""
    if call.choice is not None:
        return call.choice
    if tape.feed is not None and not math.prod(call.row_shape):
        return current
    rows = call.row_shape if tape.feed else row_shape(stream, switch.row_dims, {})
    tape.require_rows(call, rows)
    recorded = call.routing
    device = next((x.device for x in tensors_in(stream)), recorded.index.device)
    if not isinstance(current, Routing):
        current = Routing(recorded.index.to(device))
    # Copies, since autograd can't keep what was recorded under `inference_mode`.
    routing = with_choice_of(
        recorded, dataclasses.replace(current, weight=None), lambda x: x.to(device, copy=True)
    )
    if current.valid is not None and not torch.equal(
        real_rows(current, rows), real_rows(routing, rows)
    ):
        raise FlowError(
            f"Switch {tape.path!r} has other padding than it had in the record. Replay on the "
            "batch that was recorded."
        )
    if recorded.weight is None:
        return routing
    return dataclasses.replace(routing, weight=weights_for(tape.path, switch, current, routing))


def fingerprint_of(stream: Any, current: Any) -> Tensor:
    """A few numbers per row, which a recomputation of this call gives again."""
    tensors = tensors_in(stream) + tensors_in(
        current.index if isinstance(current, Routing) else current
    )
    sums = [x.detach().real.float() for x in tensors]
    sums = [(x.sum(-1) if x.ndim > 1 else x).flatten().cpu() for x in sums]
    return torch.cat([torch.zeros(1, device="cpu"), *sums]).nan_to_num(0, 0, 0)


def _recomputed_call(tape: Tape, fingerprint: Tensor) -> RecordedCall:
    """Checkpoints recompute in an order of their own, so a call is known by its input."""
    distances = [
        float((fingerprint - other).abs().sum()) if other.shape == fingerprint.shape else torch.inf
        for other in tape.fingerprints
    ]
    nearest = min(distances)
    first, *others = [c for c, d in zip(tape.calls, distances, strict=False) if d == nearest]
    if not all(_same_choice(first.routing, other.routing) for other in others):
        raise FlowError(
            f"A checkpoint recomputes switch {tape.path!r}, which was replayed on the same input "
            "with different choices. Give each of those passes a record and a `replay` of its own."
        )
    return first


def _same_choice(a: Routing, b: Routing) -> bool:
    if a.keep is None or b.keep is None:
        return a.keep is b.keep and torch.equal(a.index, b.index)
    return torch.equal(a.keep, b.keep) and torch.equal(a.index, b.index)


def weights_for(path: str, switch: Any, current: Routing, routing: Routing) -> Tensor:
    """The weights that the router, which has just given `current`, would give `routing`."""
    router = first_with("weigh", routers_of(switch, current))
    if current.weight is not None:
        if _same_choice(current, routing):
            return current.weight
        rules: list[Callable[[Routing], Tensor]] = []
        if current.scores is not None:
            rules = [functools.partial(_scores_at, normalize=flag) for flag in (False, True)]
        if hasattr(router, "weigh") and (current.scores is not None or current.logits is not None):
            rules = [router.weigh]
        # Trust a rule only if it gives the weights that the router has just given.
        for rule in rules:
            if _close(rule(current), current.weight):
                return rule(routing)
    raise FlowError(
        f"The weights at switch {path!r} follow neither from its router's `scores` nor from "
        "its `weigh`, so those of the recorded choices are unknown. Give the router a method "
        "`weigh(routing)` that returns them."
    )


def _scores_at(routing: Routing, normalize: bool) -> Tensor:
    assert routing.scores is not None
    index = routing.index.long().clamp(0, routing.scores.shape[-1] - 1)  # dropped: any index
    by_slot = index if index.ndim == routing.scores.ndim else index[..., None]
    chosen = routing.scores.gather(-1, by_slot)
    return (chosen / chosen.sum(-1, keepdim=True) if normalize else chosen).reshape(index.shape)


def _close(a: Tensor, b: Tensor) -> bool:
    tolerance = 8 * torch.finfo(b.dtype).eps if b.is_floating_point() else 0
    return torch.allclose(
        a.detach().flatten().to(b.dtype), b.detach().flatten(), tolerance, 0, True
    )
