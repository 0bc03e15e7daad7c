"""What `Loop` and `Cascade` share: their options, keywords and idle parts."""

from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from .._torch import unwrap
from ..errors import FlowError, locate, require_one_of
from . import calls, keywords, options, parts, replays, streams, untrained
from .exits import Exits, read_decision
from .idle import Idle, runs_when_idle, skips_idle_branches, tie
from .ponder import Ponders
from .ranks import is_distributed
from .routed import Routed
from .streams import cloned, cloned_among


class Arguments(NamedTuple):
    """The keywords of one call that are not split with the rows."""

    whole: dict[str, Any]  # for any part that accepts them
    unlisted: dict[str, Any]  # for the condition alone


class Stepwise(Routed):
    """Runs its parts on the rows that are still in, and asks a condition which of them are done."""

    _step_noun: str

    def __init__(
        self, row_dims: int, per_row: Iterable[str], whole: Iterable[str], idle: Idle
    ) -> None:
        super().__init__()
        options.check_row_dims(row_dims)
        self.row_dims = row_dims
        self.per_row, self.whole = options.keyword_lists(per_row, whole)
        require_one_of(idle, "idle", get_args(Idle))
        self.idle = idle

    def _parts(self) -> list[nn.Module]:
        """The modules that compute, as opposed to the condition."""
        raise NotImplementedError

    def _chooser(self) -> nn.Module | None:
        raise NotImplementedError

    def _ponders(self) -> bool:
        return isinstance(unwrap(self._chooser()), Ponders)

    def _n_exits(self) -> int:
        """How many different steps a row may leave at."""
        raise NotImplementedError

    def _takes(self, keyword: str) -> bool:
        condition = self._chooser()
        if condition is not None and keywords.takes(condition, keyword):
            return True
        listed = keyword in self.per_row or keyword in self.whole
        return listed and any(keywords.takes(part, keyword) for part in self._parts())

    def _begin(self, stream: Any, kwargs: dict[str, Any]) -> tuple[Exits, Any, Any, Arguments]:
        """Also gives the stream and the per-row keywords, each with one row dimension."""
        for name in kwargs:
            if not self._takes(name):
                remedy = "Check its spelling, or add it to the signature of one of them."
                if any(keywords.takes(part, name) for part in self._parts()):
                    remedy = "List it in `per_row` or `whole`."
                raise FlowError(
                    f"No part of {type(self).__name__} gets the keyword {name!r}. {remedy}"
                )
        per_row = {name: x for name, x in kwargs.items() if name in self.per_row}
        whole = {name: x for name, x in kwargs.items() if name in self.whole}
        unlisted = {
            name: x for name, x in kwargs.items() if name not in per_row and name not in whole
        }
        if unlisted:
            noun = "a stage or a head" if self._step_noun == "exit" else "the body"
            keywords.refuse_withheld(self, unlisted, self._parts(), "the condition", noun)
        if self.row_dims == 1 and not per_row:  # until rows part ways, any stream will do
            shape = streams.apparent_rows(stream)
        else:
            shape = streams.row_shape(stream, self.row_dims, per_row)
        stream, per_row = streams.merge_row_dims((stream, per_row), shape)
        return Exits(shape, self._step_noun), stream, per_row, Arguments(whole, unlisted)

    def _recorded(self, stream: Any) -> Any:
        """The steps at which the rows are to leave, if a replay is open."""
        replays.refuse_late_recomputation(self)
        return replays.replayed(self, stream, None) if replays.OPEN else None

    def _consult(self, stream: Any, kwargs: dict[str, Any], n_rows: int, role: str) -> Any:
        """What the condition returns. It gets copies, since it may work in place."""
        condition = self._chooser()
        kwargs = {name: x for name, x in kwargs.items() if keywords.takes(condition, name)}
        kwargs = cloned_among(kwargs, self.per_row + self.whole)
        return parts.call(condition, role, cloned(stream), kwargs, n_rows)

    def _ask(self, stream: Any, kwargs: dict[str, Any], n_rows: int, role: str) -> bool | Tensor:
        value = self._consult(stream, kwargs, n_rows, role)
        try:
            return read_decision(value, n_rows)
        except FlowError as error:
            locate(error, role)
            raise

    def _keeps_going(self) -> bool:
        """Whether other ranks wait for the parts, which must then run on when the rows are gone."""
        if skips_idle_branches(self.idle):
            return False
        modules = [*self._parts(), self._chooser()]
        return any(x is not None and runs_when_idle(x, self.idle) for x in modules)

    def _ask_idly(self, stream: Any, kwargs: dict[str, Any], role: str) -> list[Any]:
        condition = self._chooser()
        waited_for = condition is not None and runs_when_idle(condition, "auto")
        return [call_idly(condition, role, stream, kwargs)] if waited_for else []

    def _tied(self, output: Any, idle_outputs: list[Any], kwargs: dict[str, Any]) -> Any:
        """Which parts get a gradient depends on the rows, so `idle` gives all of them zeros."""
        untrained.watch(self, self.idle)
        if skips_idle_branches(self.idle) or not torch.is_grad_enabled():
            return output
        modules = self._parts()
        if (condition := self._chooser()) is not None and (is_distributed() or self._ponders()):
            modules = [*modules, condition]
        unwaited = [x for x in modules if not runs_when_idle(x, "auto")]
        return tie(output, [], [*idle_outputs, kwargs, *(list(x.parameters()) for x in unwaited)])

    def _report(self, exits: Exits, states: Any = None) -> None:
        if calls.books_for(self):
            steps = exits.steps()
            choice = steps if isinstance(steps, int) else None
            calls.report_for(self, None, steps, exits.row_shape, choice, states)

    def extra_repr(self) -> str:
        defaults = {"row_dims": 1, "per_row": (), "whole": (), "idle": "auto"}
        return ", ".join(
            f"{k}={getattr(self, k)!r}" for k, v in defaults.items() if getattr(self, k) != v
        )


def call_idly(part: Any, role: str, stream: Any, kwargs: dict[str, Any]) -> Any:
    why = ", which got no rows: all have left, and the `idle` setting runs it all the same"
    return parts.call(part, role, stream, kwargs, 0, why_empty=why)
