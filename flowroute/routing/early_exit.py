"""What `Loop` and `Cascade` share. Each step is a switch between staying in the batch and leaving.

`Stepwise` asks the condition and looks after idle parts. `Exits` moves the rows of one call.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, count_of, kind_of, locate
from ..interop.dynamo import refuse_vmap
from ..interop.pytorch import is_distributed, is_instance
from ..interop.wrappers import active_module
from . import dispatch, lists, streams
from .calibrated import thresholds_of
from .choice import Routing, as_tensor
from .idle import attach_zero_grads, runs_when_idle, skips_idle_branches, watch_router
from .recording import log, replay
from .routed import Keywords, Routed, call_part, refuse_token_mixer
from .split_merge import difference, join, row_fault, split


class SoftHalting:
    """A loop's `until` that returns each row's probability of halting, in place of a bool."""

    epsilon: float  # a row halts once its probabilities sum to 1 - epsilon


class Stepwise(Routed):
    """Runs its parts on the rows that are still in, and asks a condition which of them are done."""

    def _begin(self, stream: Any, per_row: dict[str, Any]) -> tuple["Exits", Any, dict[str, Any]]:
        """The call's exits, and the stream and the per-row keywords with one row dimension."""
        if type(stream) is not Tensor or per_row:
            stream, per_row = lists.for_steps(stream, per_row)
        shape = streams.rows_of_batch(stream, self.row_dims, per_row)
        stream, per_row = streams.merge_row_dims((stream, per_row), shape)
        return Exits(shape, "step" if self._control_flow == "loop" else "exit"), stream, per_row

    def _call_step(
        self, part: Any, role: str, stream: Any, kwargs: dict[str, Any], exits: "Exits"
    ) -> Any:
        if len(exits.row_shape) > 1:
            refuse_token_mixer(part, stream)
        if exits.is_over:
            return call_idly(part, role, stream, kwargs)
        return call_part(part, role, stream, kwargs, exits.count)

    def _replicate_for_data_parallel(self) -> Any:
        replay.refuse_replicas(self)
        return super()._replicate_for_data_parallel()

    def _halts_softly(self) -> bool:
        return isinstance(active_module(self._deciding_part()), SoftHalting)

    def _call_condition(
        self, stream: Any, per_row: dict[str, Any], keywords: Keywords, n_rows: int
    ) -> Any:
        """The condition gets copies, since it may work in place."""
        name, kwargs = self._deciding_name(), keywords.deciding
        if kwargs:
            kwargs = streams.cloned_among(_updated(kwargs, per_row), self.whole, self.per_row)
        return call_part(self._child(name), f"`{name}`", streams.cloned(stream), kwargs, n_rows)

    def _ask(
        self,
        stream: Any,
        per_row: dict[str, Any],
        keywords: Keywords,
        n_rows: int,
        exit_number: int | None = None,
    ) -> bool | Tensor:
        value = self._call_condition(stream, per_row, keywords, n_rows)
        try:
            value = at_exit(value, self._deciding_part(), exit_number)
            return read_decision(value, n_rows)
        except FlowError as error:
            if n_rows == 1:
                _refuse_unseen_rows(value, self._deciding_name())
            locate(error, f"`{self._deciding_name()}`")
            raise

    def _runs_when_idle(self) -> bool:
        """Whether other ranks wait for the parts, which must then run on when the rows are gone."""
        if skips_idle_branches(self.idle):
            return False
        modules = [*self._parts(), self._deciding_part()]
        return any(x is not None and runs_when_idle(x, self.idle) for x in modules)

    def _ask_idly(self, stream: Any, per_row: dict[str, Any], keywords: Keywords) -> list[Any]:
        """The condition's output for zero rows, if other ranks wait for it."""
        if not runs_when_idle(condition := self._deciding_part(), "auto"):
            return []
        kwargs = _updated(keywords.deciding, per_row)
        return [call_idly(condition, f"`{self._deciding_name()}`", stream, kwargs)]

    def _with_zero_grads(self, output: Any, idle_outputs: list[Any], keywords: Keywords) -> Any:
        """Which parts get a gradient depends on the rows, so `idle` gives all of them zeros."""
        if is_distributed():
            watch_router(self)
        if skips_idle_branches(self.idle) or not torch.is_grad_enabled():
            return output
        modules = self._parts()
        if is_distributed() or self._halts_softly():
            modules = [*modules, self._deciding_part()]
        parameters = [list(x.parameters()) for x in modules if not runs_when_idle(x, "auto")]
        kwargs = keywords.per_row | keywords.whole | keywords.unlisted
        return attach_zero_grads(output, [*idle_outputs, kwargs, *parameters])

    def _report(self, exits: "Exits", states: Any = None) -> None:
        if log.logs_for(self):
            steps = exits.steps()
            choice = steps if isinstance(steps, int) else None
            log.report(self, steps, exits.row_shape, choice, states=states, has_losses=False)


def _refuse_unseen_rows(decision: Any, name: str) -> None:
    """A stream that can't be split counts as one row, and then the condition is not to blame."""
    with contextlib.suppress(FlowError):
        decision = as_tensor(decision, None)
    if isinstance(decision, Tensor) and decision.dtype == torch.bool and decision.ndim == 1:
        raise FlowError(
            f"The stream shows 1 row, but `{name}` decided for {len(decision)}. If the batch has "
            "more rows, the stream is of a kind that can't be split: pass its tensors in a "
            "dataclass, a dict or a tuple. Otherwise return one bool for each row that is still "
            "in, and list a keyword that has rows in `per_row`."
        ) from None


def _updated(kwargs: dict[str, Any], per_row: dict[str, Any]) -> dict[str, Any]:
    """`kwargs`, with just the rows that are still in."""
    return {name: per_row.get(name, value) for name, value in kwargs.items()}


def asks_condition(recorded: int | Routing | None) -> bool:
    """A replayed record leaves the condition out. Plain choices may leave any row to it."""
    return recorded is None or (isinstance(recorded, Routing) and recorded.valid is not None)


def call_idly(part: Any, role: str, stream: Any, kwargs: dict[str, Any]) -> Any:
    why = ", which got no rows: all have left, and the `idle` setting runs it all the same"
    return call_part(part, role, stream, kwargs, 0, why)


def at_exit(value: Any, condition: Any, exit_number: int | None) -> Any:
    """A condition with a threshold for each exit has answered for all. A loop has no exits."""
    if thresholds_of(condition) is None:
        return value
    if exit_number is None:
        raise FlowError("A list of thresholds is for the exits of a Cascade. Give a Loop a number.")
    return value[..., exit_number]


def read_decision(value: Any, n_rows: int) -> bool | Tensor:
    """One bool for all rows, or [rows] of them."""
    if not isinstance(value, (Tensor, bool)):
        value = as_tensor(value, None)
    if isinstance(value, Tensor):
        if value.dtype != torch.bool:
            raise FlowError(
                f"It returned {value.dtype}. Return bools, as in `score > 0.9`, or use "
                "ThresholdHalting."
            )
        if has_one_per_row(value, n_rows):
            return value.reshape(n_rows)
        if value.numel() == 1:
            return value.reshape(())
        raise FlowError(
            f"It returned shape {tuple(value.shape)} for the {count_of(n_rows, 'row')} still in. "
            "Return one bool, or one per row. List a keyword that has rows in `per_row`. "
            + streams.USE_ROWS
        )
    if not isinstance(value, bool) and not is_instance(value, "numpy", "bool_"):
        raise FlowError(f"It returned {kind_of(value)}. Return one bool, or one per row.")
    return bool(value)


def has_one_per_row(value: Tensor, n_rows: int) -> bool:
    return value.ndim > 0 and value.shape[1:] in ((), (1,)) and value.shape[0] == n_rows


class Exits:
    """The rows of one call that are still in, and the results of those that have left."""

    def __init__(self, row_shape: streams.Shape, noun: str) -> None:
        self.row_shape = row_shape
        self.count = math.prod(row_shape)
        self.rows: Tensor | None = None  # [count]: their numbers, once any row has left
        self.is_over = False
        self._is_by_row = False  # whether the rows might have parted ways
        self._noun = noun  # what messages call a step
        self._results: dict[Any, Any] = {}  # by step
        self._leavers: list[Tensor] = []
        self._jagged: dict[int, Any] | None = None  # of the plan that split all rows

    def leave(self, done: bool | Tensor, step: int, carried: tuple[Any, ...]) -> tuple[Any, ...]:
        """Let the rows that are `done` go with `carried[0]`. Return what the others carry."""
        if isinstance(done, Tensor):
            return self._leave_by_row(done, step, carried)
        if done:
            self._store(step, carried[0], self.rows, self.count)
            self.is_over = True
        return carried

    def _leave_by_row(self, done: Tensor, step: int, carried: tuple[Any, ...]) -> tuple[Any, ...]:
        # A graph can't branch on a tensor's value, so there each step runs, on however few rows.
        compiling = torch.compiler.is_compiling()
        if not done.ndim and not compiling:
            try:
                is_done = bool(done)
            except RuntimeError:
                refuse_vmap(done)
                raise
            return self.leave(is_done, step, carried)
        self._is_by_row = True
        has_rows = [part is not None and not (type(part) is dict and not part) for part in carried]
        for part in itertools.compress(carried, has_rows):
            if row_fault(part, self.count) and any(x is not None for x in streams.flatten(part)[0]):
                self._check_rows(part, self.count, step)
        counts = dispatch.count_mask(done.expand(self.count) if compiling else done)
        staying, leaving = counts.per_branch
        if not compiling and not (staying and leaving):
            return self.leave(not staying, step, carried)
        plan = dispatch.plan(counts, k=1)
        rows = plan.rows if self.rows is None else self.rows[plan.rows.to(self.rows.device)]
        parts = [
            split(x, plan) if has else (x, x) for x, has in zip(carried, has_rows, strict=True)
        ]
        self._jagged = plan.jagged if self.rows is None else self._jagged
        rows_staying, rows_leaving = rows.split_with_sizes(counts.per_branch)
        # A copy, or a few rows would keep the memory of all that were gathered with them.
        self._store(step, streams.contiguous_copy(parts[0][1]), rows_leaving, leaving)
        self.rows, self.count = rows_staying, staying
        return tuple(stay for stay, _ in parts)

    def _store(self, step: int, result: Any, rows: Tensor | None, count: int) -> None:
        if rows is not None or len(self.row_shape) != 1:
            self._check_rows(result, count, step)
        if self._results:
            first = next(iter(self._results))
            if found := difference(self._results[first], result):
                raise FlowError(
                    f"Rows leave at {self._noun}s {first} and {step} with results that differ in "
                    f"shape, structure or device: {found}. Make them agree."
                )
        self._results[step] = result
        self._leavers += [] if rows is None else [rows]

    def _check_rows(self, stream: Any, count: int, step: int) -> None:
        if fault := row_fault(stream, count):
            raise FlowError(
                f"At {self._noun} {step} the batch has {count_of(count, 'row')}, but the stream "
                f"holds {fault}. Return tensors with one row for each row that came in. "
                + streams.USE_ROWS
            )

    def output(self) -> Any:
        """Every row's result, in the order and the shape of the rows that came in."""
        if self.rows is None:
            (output,) = self._results.values()
            output = streams.free_to_change(output) if self._is_by_row else output
        else:
            order = torch.cat(self._leavers)
            counts = [rows.shape[0] for rows in self._leavers]
            back = dispatch.inverse_permutation(order)
            plan = dispatch.Plan(counts, order, order, back, 1, False, jagged=self._jagged)
            output = join(self._results, plan, None)
        return streams.restore_row_dims(output, self.row_shape)

    def steps(self) -> int | Tensor:
        """The step at which all rows left, or [*rows] of them."""
        if self.rows is None:
            return next(iter(self._results))  # type: ignore[no-any-return]
        steps = self.rows.new_empty(math.prod(self.row_shape))
        for step, rows in zip(self._results, self._leavers, strict=True):
            steps[rows] = step
        return steps.reshape(self.row_shape)

    def replayed(
        self, recorded: int | Routing, step: int, ask: Callable[[], bool | Tensor]
    ) -> bool | Tensor:
        """Which of the rows that are still in leave at this step in a replay."""
        if isinstance(recorded, int):
            return recorded == step
        steps = recorded.index.reshape(-1)
        steps = steps if self.rows is None else steps[self.rows.to(steps.device)]
        if not asks_condition(recorded):
            return steps == step
        done = torch.where(steps < 0, torch.as_tensor(ask(), device=steps.device), steps == step)
        is_split = done.any() and not done.all()
        return done if is_split else bool(done.all())
