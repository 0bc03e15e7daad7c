"""`Record.choices`: a routed module's calls as one integer tensor [*rows, k].

A slot that ran holds its branch. An empty slot, which `Routing.valid` leaves out, holds -1. A
dropped slot of branch i holds -2 - i: the weights of its row's other slots may depend on i.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor

from ...errors import FlowError
from ..choice import Routing, read_slots
from ..streams import Shape
from .log import RecordedCall
from .nesting import Nesting
from .stats import Stats

Codes = TypeVar("Codes", int, Tensor)

EMPTY = -1

_USE_THE_RECORD = "pass the record itself to `replay`"


def toggle_dropped(codes: Codes) -> Codes:
    """A branch as a dropped slot, and a dropped slot as its branch."""
    return -2 - codes


def narrowed(codes: Tensor, n_branches: int) -> Tensor:
    """A copy in the smallest signed type that holds every branch, and these dropped slots."""
    lowest = int(codes.min()) if codes.numel() else 0
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        if torch.iinfo(dtype).min <= lowest and n_branches - 1 <= torch.iinfo(dtype).max:
            break
    return codes.to(dtype, copy=True, memory_format=torch.contiguous_format)


def choices_of(stats: Stats, nesting: Nesting) -> Tensor | None:
    """None if the module has chosen nothing."""
    calls = [call for call in stats.calls() if math.prod(call.row_shape)]
    if not calls or stats.module.deciding_part() is None:
        return None
    if (holder := nesting.split_by(stats.module)) is not None:
        raise FlowError(
            f"Switch {stats.path!r} gets only the rows that {holder!r} sends it, so its choices "
            f"don't line up with the batch. In place of its choices, {_USE_THE_RECORD}."
        )
    shapes = _shapes(stats, [call.row_shape for call in calls])
    parts = [
        _encoded(call, len(stats.keys)).reshape(*shape, -1)
        for call, shape in zip(calls, shapes, strict=True)
    ]
    if len({part.shape[-1] for part in parts}) > 1:
        raise FlowError(
            f"The calls of switch {stats.path!r} differ in their slots per row, so they don't fit "
            f"into one tensor. In place of its choices, {_USE_THE_RECORD}."
        )
    parts = [part.to(parts[0].device) for part in parts]
    return narrowed((torch.cat(parts, -2) if parts[1:] else parts[0]).cpu(), len(stats.keys))


def _shapes(stats: Stats, rows: list[Shape]) -> list[Shape]:
    """The calls' rows, unflattened. They must be a prompt and then one token per sequence."""
    first, *later = rows
    mask = None if stats.padding is None else stats.padding.mask
    if mask is not None and first == (mask.numel(),):
        first = tuple(mask.shape)
        later = [(*first[:-1], 1) if x == (math.prod(first[:-1]),) else x for x in later]
    if later and len(first) < 2:
        raise FlowError(
            f"Switch {stats.path!r} was called {len(rows)} times on rows that show no sequence to "
            "join the calls along. If the model flattens its tokens, pass the prompt's mask to "
            f"`record` as `valid`. Otherwise open a record for each pass, or {_USE_THE_RECORD}."
        )
    for shape in later:
        if shape != (*first[:-1], 1):
            raise FlowError(
                f"Switch {stats.path!r} got rows of shape {first} and later {shape}, but calls are "
                "joined only if each adds one token to every sequence, as in `generate` with its "
                f"cache. Open a record for each pass, or {_USE_THE_RECORD}."
            )
    return [first, *later]


def _encoded(call: RecordedCall, n_branches: int) -> Tensor:
    """[rows, k]"""
    routing, rows = call.routing, call.row_shape
    slots = read_slots(Routing(routing.index, keep=routing.keep), rows, n_branches)
    codes = slots.index.long()
    if slots.keep is not None:  # a dropped slot may have any index
        codes = torch.where(slots.keep, codes, toggle_dropped(codes.clamp(0, n_branches - 1)))
    if routing.valid is not None:
        codes = codes.masked_fill(~routing.valid.reshape(-1), EMPTY)
    codes = codes.reshape(-1, slots.k)
    return codes if call.real is None else codes.masked_fill(~call.real.reshape(-1, 1), EMPTY)
