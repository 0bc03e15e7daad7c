"""`Loop`: a body that repeats, and rows that stop costing compute once they are done."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .._callables import Layer, as_module
from ..errors import FlowError, require_size
from ..interop.dynamo import refuse_jit_trace, whole_or_eager
from ..interop.transformers import refuse_cache
from ..interop.wrappers import active_module
from . import streams
from .early_exit import Exits, SoftHalting, Stepwise, asks_condition, call_idly
from .halting import WeightedSteps
from .recording import log, replay
from .routed import Idle, Keywords
from .streams import cloned


class Loop(Stepwise):
    """Feeds the stream to `body` again and again, and returns each row's last result.

    Pass exactly one of `times`, `until` and `while_`. The last two also need `max_steps`.

    Args:
        body: A module or function that maps the stream to the stream of the next step.
        times: How many steps every row takes.
        until: A condition that is called on the stream after each step. It returns one bool, or one
            per row, and the rows for which it is true leave the batch. Or a `LearnedHalting`.
        while_: A condition that is called before each step. The rows for which it is false leave.
        max_steps: The most steps that any row takes.
        row_dims, per_row, whole, idle: As for a `Switch`. The body and the condition get only the
            rows that are still in, flattened into one dimension.

    >>> import torch
    >>> halve = Loop(lambda x: x / 2, while_=lambda x: x > 1, max_steps=10)
    >>> halve(torch.tensor([0.5, 3.0, 40.0]))
    tensor([0.5000, 0.7500, 0.6250])
    """

    control_flow = "loop"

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
        super().__init__()
        self.set_row_options(row_dims, per_row, whole, idle)
        if sum(x is not None for x in (times, until, while_)) != 1:
            raise FlowError(
                "A loop needs exactly one of `times`, `until` and `while_`. To bound a condition, "
                "pass `max_steps`."
            )
        if times is None and max_steps is None:
            raise FlowError("A loop with a condition might never end. Pass `max_steps`.")
        if isinstance(active_module(while_), SoftHalting):
            raise FlowError("Learned halting weighs the result of each step. Pass it as `until`.")
        self.body = as_module(body, "The body")
        self.until = None if until is None else as_module(until, "`until`")
        self.while_ = None if while_ is None else as_module(while_, "`while_`")
        self.times = None if times is None else require_size(times, "times", at_least=0)
        self.max_steps = None if max_steps is None else require_size(max_steps, "max_steps")
        self.check_nesting()

    @whole_or_eager
    def run_parts(self, stream: Any, keywords: Keywords) -> Any:
        exits, x, per_row = self._begin(stream, keywords.per_row)
        states: list[Any] | None = [] if log.wants_states(self) else None
        body, limit, is_conditional = self._child("body"), step_limit(self), self.times is None
        recorded, weighted = None, None
        if is_conditional:
            refuse_jit_trace("a loop")
            refuse_cache(keywords.whole)
            recorded = replay.replayed(self, stream, None)
            weighted = self._weighted_steps(exits, keywords) if self._halts_softly() else None
            # Else a body that works in place would change the first rows to leave.
            x, per_row = cloned(x), cloned(per_row) if per_row else per_row

        step = 0
        while True:
            if states is not None:
                states.append((exits.rows, cloned(x)))
            if weighted is not None:
                x, per_row = weighted.add(step, x, per_row, recorded)
            else:
                if step == limit or not is_conditional:
                    done: bool | Tensor = step == limit
                elif recorded is None:
                    done = self._is_done(step, x, per_row, keywords, exits.count)
                else:
                    ask = functools.partial(self._is_done, step, x, per_row, keywords, exits.count)
                    done = exits.replayed(recorded, step, ask)
                x, per_row = exits.leave(done, step, (x, per_row))
            if exits.is_over:
                break
            step += 1
            role = f"the body, at step {step}"
            x = self._call_step(body, role, x, per_row | keywords.whole, exits)

        if weighted is None:
            self._report(exits, states)
        else:
            log.report(self, weighted.routing(), exits.row_shape, states=states)
        if not is_conditional:
            return exits.output()
        idle_outputs = []
        if self._runs_when_idle():
            asks = asks_condition(recorded) or weighted is not None
            idle_outputs = self._run_idly(step, x, per_row, keywords, asks)
        return self._with_zero_grads(exits.output(), idle_outputs, keywords)

    def _is_done(
        self, step: int, x: Any, per_row: Any, keywords: Keywords, n_rows: int
    ) -> bool | Tensor:
        if self.while_ is None:
            return step > 0 and self._ask(x, per_row, keywords, n_rows)
        goes_on = self._ask(x, per_row, keywords, n_rows)
        return ~goes_on if isinstance(goes_on, Tensor) else not goes_on

    def _weighted_steps(self, exits: Exits, keywords: Keywords) -> WeightedSteps:
        def until(x: Any, per_row: Any) -> Any:
            return self._call_condition(x, per_row, keywords, exits.count)

        return WeightedSteps(until, active_module(self.until).epsilon, exits, step_limit(self))

    def _run_idly(
        self, taken: int, x: Any, per_row: Any, keywords: Keywords, asks: bool
    ) -> list[Any]:
        """The steps that other ranks may still take, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        for step in range(taken + 1, step_limit(self) + 1):
            x = call_idly(self.body, f"the body, at step {step}", x, per_row | keywords.whole)
            if asks and step < step_limit(self):
                outputs += self._ask_idly(x, per_row, keywords)
        return [*outputs, x]

    def called_parts(self) -> dict[str, nn.Module]:
        return {"body": self.body}

    def deciding_name(self) -> str:
        return "until" if self.while_ is None else "while_"

    def branch_keys(self) -> range:
        return range(step_limit(self) + 1)

    def extra_repr(self) -> str:
        bound = "max_steps" if self.times is None else "times"
        return ", ".join(filter(None, [f"{bound}={step_limit(self)}", super().extra_repr()]))


def step_limit(loop: Any) -> int:
    """The most steps that any row takes."""
    bounds: list[int] = [bound for bound in (loop.times, loop.max_steps) if bound is not None]
    return min(bounds)
