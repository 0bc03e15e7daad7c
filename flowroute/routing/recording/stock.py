"""Records and replays of the mixtures of `transformers`, on the model as it stands.

While one is open, the block, its router and its experts each have a wrapper around their `forward`.
A record notes what the experts are handed. A replay answers the block's own `topk` with the forced
experts, so the family's own code weighs them, and then checks what the experts are handed.
"""

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._modules import wrapping
from ...errors import FlowError, count_of
from ...interop.mixtures import StockMixture, first_tensor, slots_in, stock_mixtures
from ...interop.pytorch import (
    Intercepting,
    in_backward,
    in_checkpoint,
    never_compiled,
    retains_graph,
)
from ..choice import Key, Routing
from ..routed import Routed
from . import replay
from .log import logs_for, report

Method = Callable[..., Any]
_TOPK, _MASKED_FILL = (torch.topk, Tensor.topk), (torch.masked_fill, Tensor.masked_fill)
_READ_LOGITS = "Read the model's own `router_logits` instead."


class StandIn(Routed):
    """Takes a block's place in one record or replay. It is in no model, and is never called."""

    path: str
    _mixture: StockMixture  # a pickle leaves it out
    _n_choices: int

    def __init__(self, path: str, mixture: StockMixture) -> None:
        nn.Module.__init__(self)
        vars(self).update(path=path, _mixture=mixture, _n_choices=mixture.n_choices())

    def _called_parts(self) -> dict[str, nn.Module]:
        return {}

    def _deciding_part(self) -> Any:
        return self

    def _branch_keys(self) -> Sequence[Key]:
        return range(self._n_choices)


def with_scores(routing: Routing) -> Routing:
    """With the softmax or the sigmoid of the logits, whichever the weights are in proportion to.

    Some families call their probabilities `router_logits`. A lone weight shows no proportion, and
    then it is the softmax.
    """
    assert routing.logits is not None
    assert routing.weight is not None
    logits, weight = routing.logits.float(), routing.weight.float()

    def misfit(scores: Tensor) -> Tensor:
        chosen = scores.gather(-1, routing.index) * (weight != 0)
        ours, theirs = (functional.normalize(x, p=1, dim=-1) for x in (chosen, weight))
        return (ours - theirs).abs().sum()

    softmax, sigmoid = logits.softmax(-1), logits.sigmoid()
    scores = torch.where(misfit(sigmoid) < misfit(softmax), sigmoid, softmax)
    are_shares = ((logits.sum(-1) - 1).abs() < 1e-2).all() & (logits >= 0).all()
    return dataclasses.replace(routing, scores=torch.where(are_shares, logits, scores))


def stand_ins(
    modules: Mapping[str, nn.Module], step: str
) -> tuple[dict[str, StandIn], dict[str, str]]:
    """By path: one for each mixture that can be served, and why each of the others can't."""
    served, refusals = {}, {}
    for path, mixture in stock_mixtures(modules).items():
        if why := mixture.obstacle():
            refusals[path] = str(mixture.refusal(step, path, why, _READ_LOGITS))
        else:
            served[path] = StandIn(path, mixture)
    return served, refusals


def in_model(module: nn.Module) -> nn.Module:
    return module._mixture.block if isinstance(module, StandIn) else module


class _Watcher:
    """The wrappers of one block. Between the calls of its parts, it holds what they have shown."""

    step = "record"

    def __init__(self, stand_in: StandIn, mixture: StockMixture) -> None:
        self.stand_in, self.mixture = stand_in, mixture
        self.rows: tuple[int, ...] | None = None  # from the block's call until that of its experts
        self.routed: Any = None  # what the router returned

    def wrap(self, stack: contextlib.ExitStack) -> None:
        mixture = self.mixture
        stack.enter_context(wrapping(mixture.block, "forward", self.block))
        stack.enter_context(wrapping(mixture.router, "forward", self.router))
        stack.enter_context(wrapping(mixture.experts, "forward", self.experts))
        stack.enter_context(wrapping(mixture.block, "_replicate_for_data_parallel", self.replica))

    def block(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not logs_for(self.stand_in):
            return forward(*args, **kwargs)
        return self.watch(forward, args, kwargs)

    def watch(self, forward: Method, args: Any, kwargs: Any) -> Any:
        self.rows = tuple(first_tensor(args, kwargs).shape[:-1])
        output = forward(*args, **kwargs)
        if self.rows is not None:
            self.refuse("it ran without calling its experts, as it does with a fused kernel")
        return output

    def is_due(self) -> bool:
        return self.rows is not None and len(logs_for(self.stand_in)) > 0

    def router(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self.is_due():
            self.routed = output
        return output

    def experts(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_due():
            self.saw(self.routing(*slots_in(args, kwargs)[1:]))
        return forward(*args, **kwargs)

    def saw(self, routing: Routing) -> None:
        rows, training = tuple(routing.index.shape[:-1]), self.mixture.block.training
        report(self.stand_in, routing, rows, has_losses=False, training=training)

    def routing(self, index: Tensor, weights: Tensor) -> Routing:
        rows, routed, n = self.rows or (), self.routed, self.stand_in._n_choices
        self.rows = self.routed = None
        # Their order differs between releases of `transformers`.
        outputs = routed if isinstance(routed, tuple) else (routed,)
        others = [x for x in outputs if isinstance(x, Tensor) and x is not weights]
        scores = [x for x in others if x.is_floating_point() and x.shape == (math.prod(rows), n)]
        if index.shape != weights.shape or index.shape[:-1].numel() != math.prod(rows):
            self.refuse("its experts do not get one row of choices for each of its rows")
        if not scores:
            self.refuse(f"its router does not return {n} scores for each row")
        if n > self.mixture.n_experts:
            # A choice that runs no expert reaches the experts as some expert with a weight of 0.
            chosen = next(x for x in others if not x.is_floating_point()).reshape(index.shape)
            index = torch.where(weights == 0, chosen.clamp(min=self.mixture.n_experts), index)
        index, weights, logits = (
            x.reshape(*rows, x.shape[-1]) for x in (index, weights, scores[0])
        )
        return Routing(index, weights.detach(), logits=logits.detach())

    def replica(self, replicate: Method) -> Any:
        replay.refuse_replicas(self.stand_in if self.step == "record" else self.mixture.block)
        return replicate()

    def refuse(self, why: str) -> NoReturn:
        self.rows = self.routed = None
        raise self.mixture.refusal(self.step, self.stand_in.path, why, _READ_LOGITS)


class _Forcer(_Watcher):
    step = "replay"

    def __init__(self, stand_in: StandIn, mixture: StockMixture, tape: replay.Tape) -> None:
        super().__init__(stand_in, mixture)
        self.tape, self.window = tape, contextlib.ExitStack()
        self.codes = torch.empty(0, device="cpu")  # [rows, k], with -1 where the router chooses
        self.masked: tuple[Any, Any] = None, None  # the last tensor that was masked, and before
        self.n_to_recompute = 0

    def is_playing(self) -> bool:
        return replay.tape_of(self.mixture.block) is self.tape

    def is_due(self) -> bool:
        return self.rows is not None and self.is_playing()

    @never_compiled
    def block(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_playing():
            return forward(*args, **kwargs)
        try:
            with self.window:
                return self.watch(forward, args, kwargs)
        finally:
            self.rows, self.routed, self.masked = None, None, (None, None)

    def router(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint inside the block's own `forward` recomputes this call, and not that one."""
        if not (self.is_due() or (in_backward() and self.is_playing())):
            return forward(*args, **kwargs)
        stream = first_tensor(args, kwargs)
        self.codes = self.next_codes(stream).to(stream.device)
        if not in_backward():
            self.n_to_recompute += in_checkpoint()
        elif not retains_graph():
            self.n_to_recompute -= 1
        self.tape.may_be_recomputed = self.n_to_recompute > 0
        with contextlib.ExitStack() as call:
            # Until the experts if that can be, since some blocks take the top k themselves
            (call if self.rows is None else self.window).enter_context(Intercepting(self.handle))
            return super().router(forward, *args, **kwargs)

    def next_codes(self, stream: Tensor) -> Tensor:
        stream = stream if self.rows is None else stream.reshape(*self.rows, stream.shape[-1])
        fingerprint = replay.fingerprint_of(stream, None)
        call = self.tape.due(fingerprint, self.stand_in, stream, None)
        self.tape.advance(call, fingerprint)
        rows = call.row_shape
        if self.rows is not None:
            self.tape.require_rows(call, self.rows)
        index, is_given = call.routing.index, call.routing.valid
        if not math.prod(rows):
            return index.new_zeros((0, 1), dtype=torch.long)
        codes = index.long().reshape(-1, index.shape[-1] if index.ndim > len(rows) else 1)
        if is_given is not None:
            codes = codes.masked_fill(~is_given.reshape(codes.shape), -1)
        is_left = (codes == -1).all(-1, keepdim=True)
        runs = codes >= 0
        if call.routing.keep is not None:
            runs &= call.routing.keep.reshape(codes.shape)
        if not (runs | is_left).all():
            raise FlowError(
                f"The choices for {self.tape.path!r} have a row with dropped or empty slots, but a "
                "mixture of transformers runs every slot. Name an expert in each slot, or put -1 "
                "in all of them to leave the row to the router."
            )
        return codes

    def handle(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = function(*args, **kwargs)
        if function in _MASKED_FILL:
            self.masked = output, args[0]
        if function not in _TOPK:
            return output
        ranking, own = args[0], output.indices
        is_choice = own.shape[-1] == self.codes.shape[-1] and own.numel() == self.codes.numel()
        if not is_choice or ranking.shape[-1] != self.stand_in._n_choices:
            return output
        if ranking is self.masked[0]:  # a forced expert has its score, whichever groups were best
            ranking = self.masked[1]
        codes = self.codes.to(own.device).view(own.shape)
        index = torch.where(codes < 0, own, codes)
        return torch.return_types.topk((ranking.gather(-1, index), index))

    def saw(self, routing: Routing) -> None:
        self.window.close()
        ran, path = routing.index.flatten(0, -2), self.tape.path
        if not len(ran):
            return
        if (k := ran.shape[1]) != self.codes.shape[1]:
            raise FlowError(
                f"The choices for {path!r} have {count_of(self.codes.shape[1], 'slot')} for each "
                f"row, but its router fills {k}. Pass [*rows, {k}]."
            )
        codes = self.codes.to(ran.device).sort().values
        if ((ran.sort().values != codes) & (codes >= 0)).any():
            why = (
                "other experts ran than those that were forced: its router does not choose by a "
                "`topk`, or a hook changes its choice"
            )
            remedy = f"Pass {{{path!r}: None}} among the choices, to leave it to its router."
            raise self.mixture.refusal("replay", path, why, remedy)


def _mixtures_of(stand_in: StandIn, copies: Mapping[nn.Module, nn.Module]) -> list[StockMixture]:
    """Its own, and those that peft calls under another adapter."""
    own = stand_in._mixture
    return [own, *(StockMixture(copy) for copy, x in copies.items() if x is own.block)]


@contextlib.contextmanager
def watching(
    modules: Mapping[str, Routed], copies: Mapping[nn.Module, nn.Module]
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules.values():
            for mixture in _mixtures_of(module, copies) if isinstance(module, StandIn) else ():
                _Watcher(module, mixture).wrap(stack)  # type: ignore[arg-type]
        yield


@contextlib.contextmanager
def forcing(
    tapes: Mapping[nn.Module, replay.Tape], copies: Mapping[nn.Module, nn.Module]
) -> Iterator[None]:
    """`tapes` has the stand-ins as keys, among the switches."""
    forcers = [
        _Forcer(module, mixture, tape)
        for module, tape in tapes.items()
        if isinstance(module, StandIn)
        for mixture in _mixtures_of(module, copies)
    ]
    with contextlib.ExitStack() as stack:
        for forcer in forcers:
            forcer.wrap(stack)
        yield
    for forcer in forcers:
        if forcer.tape.may_be_recomputed:
            block, undo = forcer.mixture.block, contextlib.ExitStack()
            late = functools.partial(_late, block, undo)
            undo.enter_context(wrapping(forcer.mixture.router, "forward", late))


@never_compiled
def _late(
    block: nn.Module, undo: contextlib.ExitStack, forward: Method, /, *a: Any, **k: Any
) -> Any:
    """Stays on a router that a checkpoint has yet to recompute, until a pass with gradients."""
    try:
        replay.refuse_late_recomputation(block)
    finally:
        if weakref.ref(block) not in replay.ENDED:
            undo.close()
    return forward(*a, **k)
