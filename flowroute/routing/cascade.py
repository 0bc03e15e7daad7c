"""`Cascade`: stages in turn, which each row leaves as soon as its output is good enough."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from .._callables import Layer, as_module
from .._frames import compiled_by_structure, refuse_jit_trace, whole_or_eager
from .._torch import unwrap
from ..errors import FlowError, count_of, kind_of
from . import streams
from .early_exit import SoftHalting, Stepwise, asks_condition, call_idly
from .recording import replay
from .routed import Idle, Keywords, call_part
from .streams import cloned


class Cascade(Stepwise):
    """Runs stages in turn. Each row leaves with the first head's output that `until` accepts.

    Args:
        stages: Modules or functions. The first gets the stream, and each later one gets the output
            of the stage before it.
        heads: One module or function for each stage, which gets that stage's output. All heads
            return the same shape. Every row that reaches the last head leaves there.
        until: A condition that is called on a head's output. It returns one bool, or one per row,
            and the rows for which it is true leave with that output.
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
                f"{count_of(len(self.heads), 'head')}. Pass stages, and a head for each."
            )
        if isinstance(unwrap(until), SoftHalting):
            raise FlowError("Learned halting is for a Loop. Use ThresholdHalting, or a function.")
        self.until = as_module(until, "`until`")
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
        if all_exits:
            outputs = []
            for number in range(len(self.stages)):
                x, out = self._step(number, x, per_row | keywords.whole, exits.count)
                outputs.append(streams.restore_row_dims(out, exits.row_shape))
            return outputs

        refuse_jit_trace("a cascade")
        recorded = replay.replayed(self, stream, None)
        runs_on, idle_outputs = self._runs_when_idle(), []
        # Else a later stage that works in place would change them only if no row had left.
        x, per_row = cloned(x), cloned(per_row) if per_row else per_row
        for number in range(len(self.stages)):
            x, out = self._step(number, x, per_row | keywords.whole, exits.count)
            idle_outputs += [streams.without_rows(out)] if runs_on else []  # if no row takes it
            if number == len(self.stages) - 1:
                done: Any = True
            elif recorded is not None:
                ask = functools.partial(self._ask, out, per_row, keywords, exits.count)
                done = exits.replayed(recorded, number, ask)
            else:
                done = self._ask(out, per_row, keywords, exits.count)
            _, x, per_row = exits.leave(done, number, (out, x, per_row))
            if exits.is_over:
                break
        self._report(exits)
        if runs_on:
            idle_outputs += self._run_idly(number, x, per_row, keywords, asks_condition(recorded))
        return self._with_zero_grads(exits.output(), idle_outputs, keywords)

    def _step(self, number: int, x: Any, kwargs: dict[str, Any], n_rows: int | None) -> Any:
        """A stage's output, and its head's. `n_rows` is None once all rows have left."""
        call = call_idly if n_rows is None else functools.partial(call_part, n_rows=n_rows)
        x = call(self.stages[number], f"stage {number}", x, kwargs)
        # The head and the next stage both read it, and either may work in place.
        is_last = number == len(self.stages) - 1
        copy = x if is_last else cloned(x)
        return x, call(self.heads[number], f"head {number}", copy, kwargs)

    def _run_idly(
        self, last: int, x: Any, per_row: Any, keywords: Keywords, asks: bool
    ) -> list[Any]:
        """The stages that other ranks may still run, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        for number in range(last + 1, len(self.stages)):
            x, out = self._step(number, x, per_row | keywords.whole, None)
            outputs.append(out)
            if asks and number < len(self.stages) - 1:
                self._ask_idly(out, per_row, keywords)
        return outputs

    def called_parts(self) -> dict[str, nn.Module]:
        lists = {"stages": self.stages, "heads": self.heads}
        return {f"{name}.{n}": x for name, parts in lists.items() for n, x in enumerate(parts)}

    def deciding_name(self) -> str:
        return "until"

    def branch_keys(self) -> range:
        return range(len(self.stages))

    def _accepts(self, keyword: str) -> bool:
        return keyword == "all_exits" or super()._accepts(keyword)


def _listed(layers: Iterable[Any], role: str) -> nn.ModuleList:
    if not isinstance(layers, Iterable) or isinstance(layers, (Mapping, nn.ModuleDict, set, str)):
        raise FlowError(f"`{role.lower()}s` is {kind_of(layers)}. Pass a list.")
    return nn.ModuleList(as_module(layer, f"{role} {i}") for i, layer in enumerate(layers))
