"""`Loop`: a body that repeats, and rows that stop costing compute once they are done."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._callables import Layer, as_module
from .._frames import compiled_by_structure, refuse_jit_trace, whole_or_eager
from .._torch import unwrap
from ..errors import FlowError, require_size
from . import calls, parts, streams
from .exits import Exits
from .idle import Idle
from .ponder import Pondering, Ponders
from .stepwise import Arguments, Stepwise, call_idly
from .streams import cloned


class Loop(Stepwise):
    """Feeds the stream to `body` again and again.

    Args:
        body: A module or function from the stream to the next one.
        times: How often to repeat. Or else give one of the next two, and `max_steps`.
        until: Tested after the body, and returns one bool, or one per row. Rows for which it is
            true leave the batch. It may also be a `LearnedHalting`.
        while_: The same, but tested before the body, and rows leave where it is false.
        max_steps: The most steps that any row takes.
        row_dims, per_row, whole, idle: As for a `Switch`. The condition sees what the body sees:
            the rows that are still in, in one dimension.

    >>> import torch
    >>> halve = Loop(lambda x: x / 2, while_=lambda x: x > 1, max_steps=10)
    >>> halve(torch.tensor([0.5, 3.0, 40.0]))
    tensor([0.5000, 0.7500, 0.6250])
    """

    _step_noun = "step"

    def __init__(
        self,
        body: Layer,
        *,
        times: int | None = None,
        until: Layer | None = None,
        while_: Layer | None = None,
        max_steps: int | None = None,
        row_dims: int = 1,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        idle: Idle = "auto",
    ) -> None:
        super().__init__(row_dims, per_row, whole, idle)
        if sum(x is not None for x in (times, until, while_)) != 1:
            raise FlowError(
                "A loop needs exactly one of `times`, `until` and `while_`. To bound a condition, "
                "pass `max_steps`."
            )
        if times is None and max_steps is None:
            raise FlowError("A loop with a condition might never end. Pass `max_steps`.")
        if isinstance(unwrap(while_), Ponders):
            raise FlowError("Learned halting weighs the result of each step. Pass it as `until`.")
        self.body = as_module(body, "The body")
        self.until = None if until is None else as_module(until, "`until`")
        self.while_ = None if while_ is None else as_module(while_, "`while_`")
        self.times = None if times is None else require_size(times, "times", at_least=0)
        self.max_steps = None if max_steps is None else require_size(max_steps, "max_steps")

    @compiled_by_structure
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        """Each row's stream after its last step."""
        return self._run(stream, kwargs)

    @whole_or_eager
    def _run(self, stream: Any, kwargs: dict[str, Any]) -> Any:
        exits, x, per_row, arguments = self._begin(stream, kwargs)
        states: list[Any] | None = [] if calls.wants_states(self) else None
        limit, is_conditional = self._limit(), self.times is None
        recorded = self._recorded(stream) if is_conditional else None
        pondering = None
        if self._ponders():
            pondering = Pondering(self._consult, unwrap(self.until).epsilon, exits, limit)
        if is_conditional:
            refuse_jit_trace("a loop")
            # Else a body that works in place would change the first rows to leave.
            x, per_row = cloned((x, per_row))

        step = 0
        while True:
            if states is not None:
                states.append((exits.rows, cloned(x)))
            given = per_row | arguments.whole | arguments.unlisted
            done = None if recorded is None else exits.replayed(recorded, step)
            if pondering is not None:
                x, per_row = pondering.weigh(step, x, per_row, given, done)
            else:
                done = self._done(step, x, given, exits) if done is None else done
                x, per_row = exits.leave(step == limit or done, step, (x, per_row))
            if exits.is_over:
                break
            step += 1
            role = f"the body, at step {step}"
            x = parts.call(self.body, role, x, per_row | arguments.whole, exits.count)

        if pondering is None:
            self._report(exits, states)
        else:
            calls.report_for(self, self.until, pondering.routing(), exits.row_shape, None, states)
        if not is_conditional:
            return exits.output()
        idle_outputs = []
        if self._keeps_going():
            asks = recorded is None or pondering is not None  # a replay leaves a condition out
            idle_outputs = self._run_idly(step, x, per_row, arguments, asks)
        return self._tied(exits.output(), idle_outputs, kwargs)

    def _done(self, step: int, x: Any, kwargs: dict[str, Any], exits: Exits) -> bool | Tensor:
        if step == self._limit() or self.times is not None:
            return False
        if self.while_ is None:
            return step > 0 and self._ask(x, kwargs, exits.count, "`until`")
        goes_on = self._ask(x, kwargs, exits.count, "`while_`")
        return ~goes_on if isinstance(goes_on, Tensor) else not goes_on

    def _run_idly(
        self, taken: int, x: Any, per_row: Any, arguments: Arguments, asks: bool
    ) -> list[Any]:
        """The steps that other ranks may still take, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        kwargs = per_row | arguments.whole
        for step in range(taken + 1, self._limit() + 1):
            x = call_idly(self.body, f"the body, at step {step}", x, kwargs)
            if asks and step < self._limit():
                outputs += self._ask_idly(x, kwargs | arguments.unlisted, "the condition")
        return [*outputs, x]

    def _limit(self) -> int:
        return min(bound for bound in (self.times, self.max_steps) if bound is not None)

    def called_parts(self) -> dict[str, nn.Module]:
        return {"body": self.body}

    def _parts(self) -> list[nn.Module]:
        return [self.body]

    def _chooser(self) -> nn.Module | None:
        return self.while_ if self.until is None else self.until

    def _n_exits(self) -> int:
        return self._limit() + 1

    def _accepts(self, keyword: str) -> bool:
        return self._takes(keyword)

    def extra_repr(self) -> str:
        bound = "max_steps" if self.times is None else "times"
        return ", ".join(filter(None, [f"{bound}={self._limit()}", super().extra_repr()]))
