"""`Cascade`: stages in turn, which each row leaves as soon as its output is good enough."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from .._callables import Layer, as_module
from .._frames import compiled_by_structure, refuse_jit_trace, whole_or_eager
from .._peft import active_module
from ..errors import FlowError, count_of, kind_of
from . import streams
from .early_exit import SoftHalting, Stepwise, asks_condition, call_idly
from .recording import replay
from .routed import Idle, Keywords, call_part
from .streams import cloned
from .thresholds import require_thresholds_for


class Cascade(Stepwise):
    """Runs stages in turn. Each row leaves with the first head's output that `until` accepts.

    Args:
        stages: Modules or functions. The first gets the stream, and each later one gets the output
            of the stage before it.
        heads: One module or function for each stage, which gets that stage's output. All heads
            return the same shape. Every row that reaches the last head leaves there. Any stage but
            the last may have `None`, and then has no exit. The exits are numbered from 0.
        until: A condition that is called on a head's output. It returns one bool, or one per row,
            and the rows for which it is true leave with that output. A `ThresholdHalting` may have
            a threshold for each exit.
        all_exits: For training: run every stage on every row, and return a list of all heads'
            outputs. A call may override this with its own `all_exits=`.
        row_dims, per_row, whole, idle: As for a `Switch`.

    >>> import torch
    >>> halve = [lambda x: x / 2] * 3
    >>> cascade = Cascade(halve, [nn.Identity()] * 3, until=lambda out: out < 1)
    >>> cascade(torch.tensor([1.0, 3.0, 80.0]))
    tensor([ 0.5000,  0.7500, 10.0000])
    >>> cascade(torch.tensor([1.0]), all_exits=True)
    [tensor([0.5000]), tensor([0.2500]), tensor([0.1250])]
    """

    control_flow = "cascade"

    def __init__(
        self,
        stages: Iterable[Any],
        heads: Iterable[Any],
        until: Layer,
        *,
        all_exits: bool = False,
        row_dims: int = 1,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        idle: Idle = "auto",
    ) -> None:
        super().__init__()
        self.set_row_options(row_dims, per_row, whole, idle)
        self.stages, self.heads = _listed(stages, "Stage"), _listed(heads, "Head")
        if len(self.stages) != len(self.heads) or not self.stages:
            raise FlowError(
                f"The cascade has {count_of(len(self.stages), 'stage')} and "
                f"{count_of(len(self.heads), 'head')}. Pass stages, and a head or None for each."
            )
        if self.heads[-1] is None:
            raise FlowError("The last stage has no head. Give it one, for the rows that remain.")
        if isinstance(active_module(until), SoftHalting):
            raise FlowError("Learned halting is for a Loop. Use ThresholdHalting, or a function.")
        self.until = as_module(until, "`until`")
        require_thresholds_for(self.until, len(exit_stages(self)))
        self.all_exits = all_exits
        self.check_nesting()

    @compiled_by_structure
    def forward(self, stream: Any, *, all_exits: bool | None = None, **kwargs: Any) -> Any:
        """Return each row's output from the head at which it left."""
        keywords = self.sort_keywords(kwargs, check_parts=True)
        return self.run_parts(stream, keywords, self.all_exits if all_exits is None else all_exits)

    @whole_or_eager
    def run_parts(self, stream: Any, keywords: Keywords, all_exits: bool = False) -> Any:
        exits, x, per_row = self._begin(stream, keywords.per_row)
        n_exits = len(exit_stages(self))
        if all_exits:
            outputs = []
            for number in range(n_exits):
                x, out = self._step(number, x, per_row | keywords.whole, exits.count)
                outputs.append(streams.restore_row_dims(out, exits.row_shape))
            return outputs

        refuse_jit_trace("a cascade")
        require_thresholds_for(self.deciding_part(), n_exits)
        recorded = replay.replayed(self, stream, None)
        runs_on, idle_outputs = self._runs_when_idle(), []
        # Else a later stage that works in place would change them only if no row had left.
        x, per_row = cloned(x), cloned(per_row) if per_row else per_row
        for number in range(n_exits):
            x, out = self._step(number, x, per_row | keywords.whole, exits.count)
            idle_outputs += [streams.without_rows(out)] if runs_on else []  # if no row takes it
            if number == n_exits - 1:
                done: Any = True
            elif recorded is not None:
                ask = functools.partial(self._ask, out, per_row, keywords, exits.count, number)
                done = exits.replayed(recorded, number, ask)
            else:
                done = self._ask(out, per_row, keywords, exits.count, number)
            _, x, per_row = exits.leave(done, number, (out, x, per_row))
            if exits.is_over:
                break
        self._report(exits)
        if runs_on:
            idle_outputs += self._run_idly(number, x, per_row, keywords, asks_condition(recorded))
        return self._with_zero_grads(exits.output(), idle_outputs, keywords)

    def _step(self, number: int, x: Any, kwargs: dict[str, Any], n_rows: int | None) -> Any:
        """Run the stages up to this exit, and its head. `n_rows` is None once all have left."""
        call = call_idly if n_rows is None else functools.partial(call_part, n_rows=n_rows)
        ends = exit_stages(self)
        last = ends[number]
        for stage in range(ends[number - 1] + 1 if number else 0, last + 1):
            x = call(self.stages[stage], f"stage {stage}", x, kwargs)
        # The head and the next stage both read it, and either may work in place.
        copy = x if last == ends[-1] else cloned(x)
        return x, call(self.heads[last], f"head {last}", copy, kwargs)

    def _run_idly(
        self, last: int, x: Any, per_row: Any, keywords: Keywords, asks: bool
    ) -> list[Any]:
        """The stages that other ranks may still run, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        n_exits = len(exit_stages(self))
        for number in range(last + 1, n_exits):
            x, out = self._step(number, x, per_row | keywords.whole, None)
            outputs.append(out)
            if asks and number < n_exits - 1:
                self._ask_idly(out, per_row, keywords)
        return outputs

    def called_parts(self) -> dict[str, nn.Module]:
        stages = {f"stages.{n}": stage for n, stage in enumerate(self.stages)}
        return stages | {f"heads.{n}": self.heads[n] for n in exit_stages(self)}

    def deciding_name(self) -> str:
        return "until"

    def branch_keys(self) -> range:
        return range(len(exit_stages(self)))

    def _accepts(self, keyword: str) -> bool:
        return keyword == "all_exits" or super()._accepts(keyword)


def exit_stages(cascade: Cascade) -> list[int]:
    """The number of the stage that each exit follows."""
    return [number for number, head in enumerate(cascade.heads) if head is not None]


def _listed(layers: Iterable[Any], role: str) -> nn.ModuleList:
    if not isinstance(layers, Iterable) or isinstance(layers, (Mapping, nn.ModuleDict, set, str)):
        raise FlowError(f"`{role.lower()}s` is {kind_of(layers)}. Pass a list.")
    modules: list[Any] = [
        None if layer is None and role == "Head" else as_module(layer, f"{role} {i}")
        for i, layer in enumerate(layers)
    ]
    return nn.ModuleList(modules)
