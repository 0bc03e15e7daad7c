"""`Loop`: a body that repeats, and rows that stop costing compute once they are done."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import Layer, as_module
from ..errors import FlowError, count_of, require_size, shape_or_kind
from ..interop.dynamo import refuse_jit_trace, whole_or_eager
from ..interop.transformers import refuse_cache
from ..interop.wrappers import active_module
from . import columns, streams
from .choice import Routing
from .dispatch import scale
from .early_exit import Exits, SoftHalting, Stepwise, asks_condition, call_idly, has_one_per_row
from .recording import log, replay
from .routed import Idle, Keywords
from .split_merge import difference, row_fault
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

    _control_flow = "loop"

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
        self._set_row_options(row_dims, per_row, whole, idle)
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
        self._check_nesting()

    @whole_or_eager
    def _run_parts(self, stream: Any, keywords: Keywords) -> Any:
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

    def _weighted_steps(self, exits: Exits, keywords: Keywords) -> "WeightedSteps":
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

    def _called_parts(self) -> dict[str, nn.Module]:
        return {"body": self.body}

    def _deciding_name(self) -> str:
        return "until" if self.while_ is None else "while_"

    def _branch_keys(self) -> range:
        return range(step_limit(self) + 1)

    def extra_repr(self) -> str:
        bound = "max_steps" if self.times is None else "times"
        return ", ".join(filter(None, [f"{bound}={step_limit(self)}", super().extra_repr()]))


def step_limit(loop: Any) -> int:
    """The most steps that any row takes."""
    bounds: list[int] = [bound for bound in (loop.times, loop.max_steps) if bound is not None]
    return min(bounds)


class WeightedSteps:
    """One call of a loop whose `until` gives each row a probability of halting."""

    def __init__(
        self, until: Callable[[Any, Any], Any], epsilon: float, exits: Exits, limit: int
    ) -> None:
        self._until = until  # of the stream and the per-row keywords
        self._epsilon, self._exits, self._limit = epsilon, exits, limit
        # For the rows that are still in: the sum of their weights, and of their weighted steps
        self._spent: Tensor | None = None
        self._mean: Any = None
        self._weights: list[tuple[Tensor | None, Tensor]] = []  # by step, with the rows

    def add(
        self, step: int, x: Any, per_row: Any, recorded: int | Routing | None
    ) -> tuple[Any, Any]:
        """Add this step to the mean and let rows leave. Only a replay passes `recorded`."""
        if not step:
            return x, per_row
        exits = self._exits
        self._check_step(x, step)
        if step == self._limit:
            chance = torch.zeros(exits.count, device=self._device(x))
        else:
            chance = self._chance(x, per_row)
        spent = torch.zeros_like(chance) if self._spent is None else self._spent
        done: bool | Tensor = True
        if step < self._limit:
            halts = spent + chance >= 1 - self._epsilon
            done = halts if recorded is None else exits.replayed(recorded, step, lambda: halts)
        # The last step gets what is left, so that the weights sum to 1.
        weight = torch.where(_on(spent.device, done), 1 - spent, chance.minimum(1 - spent))
        self._weights.append((exits.rows, weight))
        mean = _add_weighted(self._mean, x, weight)
        # The mean's backward pass needs x as it is, and the body may work in place.
        carried = (_like(mean, x), mean, spent + weight, cloned(x), per_row)
        _, self._mean, self._spent, x, per_row = exits.leave(done, step, carried)
        return x, per_row

    def routing(self) -> Routing:
        """`index` has each row's number of steps, and `scores` the weight of each step from 0."""
        shape, first = self._exits.row_shape, self._weights[0][1]
        blank = first.new_zeros(math.prod(shape))
        columns = [
            weight.to(blank) if rows is None else blank.index_copy(0, rows, weight.to(blank))
            for rows, weight in self._weights
        ]
        scores = torch.stack([blank, *columns], dim=-1).reshape(*shape, len(columns) + 1)
        index = _on(first.device, self._exits.steps()).expand(shape)
        return Routing(index, scores=scores)

    def _device(self, x: Any) -> torch.device:
        tensors = streams.tensors_in(x) if self._spent is None else [self._spent]
        return tensors[0].device if tensors else torch.device("cpu")

    def _chance(self, x: Any, per_row: Any) -> Tensor:
        count = self._exits.count
        chance = self._until(x, per_row)
        fits = isinstance(chance, Tensor) and has_one_per_row(chance, count)
        if not fits or not chance.is_floating_point():
            raise FlowError(
                f"Learned halting returned {shape_or_kind(chance)} for {count_of(count, 'row')}. "
                "Return one probability per row. To halt the samples of [B, T, D], pool their "
                "tokens in the rule's `forward`. To halt each token, set row_dims=-1, but only "
                "if the body treats each token alone, as attention does not."
            )
        return chance.reshape(count).to(torch.promote_types(chance.dtype, torch.float32))  # type: ignore[no-any-return]

    def _check_step(self, x: Any, step: int) -> None:
        fault = row_fault(x, self._exits.count)
        fault = fault or (None if self._mean is None else difference(self._mean, x))
        if fault:
            raise FlowError(
                f"Learned halting takes a mean of the steps, but step {step} does not fit: it has "
                f"{fault}. Return the same rows and shapes from every step."
            )


def _on(device: torch.device, value: int | Tensor) -> Tensor:
    """A number is filled in on the device, since a copy from the host would wait for it."""
    return value.to(device) if isinstance(value, Tensor) else torch.full((), value, device=device)


def _add_weighted(mean: Any, x: Any, weight: Tensor) -> Any:
    """A leaf that is no float, such as a counter, has no mean: it takes its latest value."""
    leaves, structure = streams.flatten(x)
    sums = [0] * len(leaves) if mean is None else streams.leaves_like(structure, mean)
    assert sums is not None
    added = [
        total + _weighted(leaf, weight) if _has_mean(leaf) else leaf
        for total, leaf in zip(sums, leaves, strict=True)
    ]
    return streams.unflatten(added, structure)


def _weighted(leaf: Tensor, weight: Tensor) -> Tensor:
    if leaf.requires_grad or not weight.requires_grad:
        return scale(leaf, weight)
    # It may be a mask that travels along, whose -inf would make the weight's gradient NaN.
    is_finite = leaf.isfinite()
    return torch.where(is_finite, scale(torch.where(is_finite, leaf, 0), weight), leaf)


def _like(mean: Any, x: Any) -> Any:
    """The mean is summed in float32 or wider, and returned in the body's type."""
    (sums, structure), leaves = streams.flatten(mean), streams.flatten(x)[0]
    pairs = zip(sums, leaves, strict=True)
    return streams.unflatten(
        [a.to(b.dtype) if isinstance(a, Tensor) else a for a, b in pairs], structure
    )


def _has_mean(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_floating_point() or leaf.is_complex()
    if leaf is not None:
        columns.as_labels(leaf)  # refuses NumPy's floats, which should have a mean and can't
    return False
