"""What a record tells of a loop or a cascade, whose rows each choose a step to leave at."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError
from . import streams
from .calls import Call, Log
from .choice import Key
from .figures import add
from .switch_record import SwitchRecord

_MOST_EMPTY_BINS = 1024  # `max_steps` may be a safety net far above any row


class LoopRecord(SwitchRecord):
    """Its branches are the numbers of steps that a row can take, from 0, or a cascade's exits."""

    def __init__(self, path: str, log: Log, keys: Sequence[Key], *, is_loop: bool) -> None:
        super().__init__(path, log, keys)
        self._is_loop = is_loop

    @property
    def steps(self) -> Tensor:
        """The steps that each row took, or its exit, as int64 on the CPU. Calls are concatenated.

        The shape is [*rows] if the calls differ at most in their first dimension, and else flat.
        """
        return _steps_of(self._log.calls())

    @property
    def dropped(self) -> float:
        return 0.0

    @property
    def states(self) -> list[list[Any]]:
        """For each call, the stream after each step. A row that has left keeps its last value."""
        if not self._log.book.wants_states or not self._is_loop:
            raise FlowError(
                f"The record has no states for {self._path!r}. A Loop gives them to "
                "record(model, states=True), and a Cascade has all_exits=True."
            )
        return [_states_of(call) for call in self._log.calls()]

    def _own(self, figure: str, calls: list[Call]) -> Tensor:
        """`counts` has how many rows took each number of steps, or each exit."""
        if figure == "entropy":
            return super()._own(figure, calls)
        return _steps_of(calls).flatten().bincount(minlength=min(len(self._keys), _MOST_EMPTY_BINS))

    def _load(self, calls: list[Call]) -> Tensor:
        return self._own("kept", calls)

    def _steps_and_rows(self, calls: list[Call]) -> Tensor:
        """[2]: the sum of all rows' steps, and their number, on the device."""
        steps = [call.routing.index.expand(call.row_shape) for call in calls]
        pairs = [torch.stack([x.sum(), x.new_full((), x.numel())]) for x in steps]
        return functools.reduce(add, pairs)


def _steps_of(calls: list[Call]) -> Tensor:
    parts = [call.routing.index.cpu().expand(call.row_shape) for call in calls]
    if len({part.shape[1:] for part in parts}) != 1 or not parts[0].ndim:
        parts = [torch.zeros(0, dtype=torch.int64, device="cpu"), *map(torch.flatten, parts)]
    return torch.cat(parts)


def _states_of(call: Call) -> list[Any]:
    full: list[Any] = []
    for rows, state in call.states:
        if rows is not None:
            (leaves, structure), n_rows = streams.flatten(state), math.prod(call.row_shape)
            earlier = streams.leaves_like(structure, full[-1]) or [None] * len(leaves)
            pairs = zip(earlier, leaves, strict=True)
            state = streams.unflatten([_updated(a, rows, b, n_rows) for a, b in pairs], structure)
        full.append(state)
    return [streams.restore_row_dims(state, call.row_shape) for state in full[1:]]


def _updated(earlier: Tensor | None, rows: Tensor, later: Tensor | None, n: int) -> Tensor | None:
    if later is None:
        return None
    if earlier is None or earlier.shape[1:] != later.shape[1:]:
        earlier = later.new_zeros((n, *later.shape[1:]))
    dtype = torch.promote_types(earlier.dtype, later.dtype)
    return earlier.to(dtype).index_copy(0, rows.to(later.device), later.to(dtype))
