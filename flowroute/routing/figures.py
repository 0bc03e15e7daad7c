"""What is counted of a switch's calls. Each figure is a sum, and none reads from the device."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import FlowError
from .calls import Call
from .choice import Routing, read_slots, real_rows
from .dispatch import count_slots


def add(a: Tensor, b: Tensor) -> Tensor:
    """On the accelerator if either is there. A whole-batch choice is counted on the CPU."""
    if a.device == b.device:
        return a + b
    device = b.device if a.is_cpu else a.device
    return a.to(device, non_blocking=True) + b.to(device, non_blocking=True)


def slots_per_branch(calls: Iterable[Call], n: int, *, with_dropped: bool) -> Tensor:
    """[n + 1]: the last are dropped slots that name no branch."""
    counts = [_slots_of(call, n, with_dropped) for call in calls]
    return functools.reduce(add, counts or [torch.zeros(n + 1, dtype=torch.int64, device="cpu")])


def _slots_of(call: Call, n: int, with_dropped: bool) -> Tensor:
    routing = call.routing
    if with_dropped:
        routing = Routing(routing.index, valid=routing.valid)
    slots = read_slots(routing, call.row_shape, n)
    return count_slots(slots.index.long().clamp(-1, n) % (n + 1), n + 1, slots.keep)


def entropy_and_rows(calls: Iterable[Call]) -> Tensor:
    """[2]: the sum of the entropies of the rows that have scores, and their number."""
    sums = [_entropy_of(call.routing) for call in calls if call.routing.scores is not None]
    return functools.reduce(add, sums or [torch.zeros(2, device="cpu")])


def _entropy_of(routing: Routing) -> Tensor:
    assert routing.scores is not None
    scores = routing.scores.detach().to(torch.promote_types(routing.scores.dtype, torch.float32))
    real = real_rows(routing, tuple(scores.shape[:-1])).to(scores.device)
    scores = scores.masked_fill(~real[..., None], 0)
    # Scores with a negative one among them can only be logits.
    are_logits = (scores < 0).any()
    shares = torch.where(are_logits, scores.softmax(-1), scores / scores.sum(-1, keepdim=True))
    entropies = torch.special.entr(shares.nan_to_num()).sum(-1).masked_fill(~real, 0)
    widest = torch.float32 if scores.is_mps else torch.float64  # a whole epoch may be added up
    return torch.stack([entropies.sum(dtype=widest), real.sum(dtype=widest)])


class Term(NamedTuple):
    """One loss of one call."""

    name: str
    value: Tensor  # zero if `size` is
    coefficient: float
    size: Tensor  # how many rows, or sequences, it is the mean of


def loss_terms(call: Call, path: str, load: Tensor | None = None) -> Iterator[Term]:
    """`load` is that of all ranks, if the losses are to be taken over them."""
    if not callable(getattr(call.router, "losses", None)) or not math.prod(call.row_shape):
        return
    routing = call.routing
    if load is not None:
        routing = dataclasses.replace(routing, load=load.to(routing.index.device, torch.int64))
    losses = call.router.losses(routing)
    if not isinstance(losses, Mapping) or not all(map(_is_loss, losses.values())):
        raise FlowError(
            f"The router of switch {path!r} gave its losses in the wrong form. Return "
            "{name: (value, coefficient)} from `losses`, each value a float tensor of shape ()."
        )
    if hasattr(call.router, "_noting"):  # a subclass's own `losses` has not done so
        call.router._noting(losses)
    real = real_rows(routing, call.row_shape)
    for name, (value, coefficient) in losses.items():
        by_sequence = real.ndim and name in getattr(call.router, "_losses_by_sequence", ())
        size = (real.any(-1) if by_sequence else real).sum().to(value.device)
        yield Term(name, torch.where(size > 0, value, 0), coefficient, size)


def _is_loss(term: object) -> bool:
    if not isinstance(term, tuple) or len(term) != 2:
        return False
    return isinstance(term[0], Tensor) and term[0].ndim == 0 and term[0].is_floating_point()
