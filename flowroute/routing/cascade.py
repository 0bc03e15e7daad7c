"""`Cascade`: early exit."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from .._callables import Layer, as_module
from .._frames import compiled_by_structure, refuse_jit_trace, whole_or_eager
from .._torch import unwrap
from ..errors import FlowError, count_of, kind_of
from . import parts, streams
from .idle import Idle
from .ponder import Ponders
from .stepwise import Arguments, Stepwise, call_idly
from .streams import cloned


class Cascade(Stepwise):
    """Runs stages in turn. Each row leaves with the first head's output that `until` accepts.

    Args:
        stages: Modules or functions, each fed by the one before.
        heads: One for each stage, fed by it. All return the same shape. The last takes every row
            that is left.
        until: Of a head's output, and returns one bool, or one per row.
        all_exits: Run every stage on every row, and return a list of all heads' outputs, for
            training. A call's own `all_exits=` overrides this.
        row_dims, per_row, whole, idle: As for a `Switch`.

    >>> import torch
    >>> halve = [lambda x: x / 2] * 3
    >>> cascade = Cascade(halve, [nn.Identity()] * 3, until=lambda out: out < 1)
    >>> cascade(torch.tensor([1.0, 3.0, 80.0]))
    tensor([ 0.5000,  0.7500, 10.0000])
    >>> cascade(torch.tensor([1.0]), all_exits=True)
    [tensor([0.5000]), tensor([0.2500]), tensor([0.1250])]
    """

    _step_noun = "exit"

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
        super().__init__(row_dims, per_row, whole, idle)
        self.stages, self.heads = _listed(stages, "Stage"), _listed(heads, "Head")
        if len(self.stages) != len(self.heads) or not self.stages:
            raise FlowError(
                f"The cascade has {count_of(len(self.stages), 'stage')} and "
                f"{count_of(len(self.heads), 'head')}. Pass stages, and a head for each."
            )
        if isinstance(unwrap(until), Ponders):
            raise FlowError("Learned halting is for a Loop. Use ThresholdHalting, or a function.")
        self.until = as_module(until, "`until`")
        self.all_exits = all_exits

    @compiled_by_structure
    def forward(self, stream: Any, *, all_exits: bool | None = None, **kwargs: Any) -> Any:
        """Each row's output from the head at which it left."""
        return self._run(stream, self.all_exits if all_exits is None else all_exits, kwargs)

    @whole_or_eager
    def _run(self, stream: Any, all_exits: bool, kwargs: dict[str, Any]) -> Any:
        exits, x, per_row, arguments = self._begin(stream, kwargs)
        if all_exits:
            outputs = []
            for number in range(len(self.stages)):
                x, out = self._step(number, x, per_row | arguments.whole, exits.count)
                outputs.append(streams.restore_row_dims(out, exits.row_shape))
            return outputs

        refuse_jit_trace("a cascade")
        recorded, keeps_going, idle_outputs = self._recorded(stream), self._keeps_going(), []
        # Else a later stage that works in place would change them only if no row had left.
        x, per_row = cloned((x, per_row))
        for number in range(len(self.stages)):
            given = per_row | arguments.whole
            x, out = self._step(number, x, given, exits.count)
            idle_outputs += [streams.without_rows(out)] if keeps_going else []  # if no row takes it
            if number == len(self.stages) - 1:
                done: Any = True
            elif recorded is not None:
                done = exits.replayed(recorded, number)
            else:
                done = self._ask(out, given | arguments.unlisted, exits.count, "`until`")
            _, x, per_row = exits.leave(done, number, (out, x, per_row))
            if exits.is_over:
                break
        self._report(exits)
        if keeps_going:
            idle_outputs += self._run_idly(number, x, per_row, arguments, asks=recorded is None)
        return self._tied(exits.output(), idle_outputs, kwargs)

    def _step(self, number: int, x: Any, kwargs: dict[str, Any], n_rows: int | None) -> Any:
        """A stage's output, and its head's. `n_rows` is None once all rows have left."""
        call = call_idly if n_rows is None else functools.partial(parts.call, n_rows=n_rows)
        x = call(self.stages[number], f"stage {number}", x, kwargs)
        # The head and the next stage both read it, and either may work in place.
        is_last = number == len(self.stages) - 1
        copy = x if is_last else cloned(x)
        return x, call(self.heads[number], f"head {number}", copy, kwargs)

    def _run_idly(
        self, last: int, x: Any, per_row: Any, arguments: Arguments, asks: bool
    ) -> list[Any]:
        """The stages that other ranks may still run, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        kwargs = per_row | arguments.whole
        for number in range(last + 1, len(self.stages)):
            x, out = self._step(number, x, kwargs, None)
            outputs.append(out)
            if asks and number < len(self.stages) - 1:
                self._ask_idly(out, kwargs | arguments.unlisted, "`until`")
        return outputs

    def called_parts(self) -> dict[str, nn.Module]:
        lists = {"stages": self.stages, "heads": self.heads}
        return {f"{name}.{n}": x for name, parts in lists.items() for n, x in enumerate(parts)}

    def _parts(self) -> list[nn.Module]:
        return [*self.stages, *self.heads]

    def _chooser(self) -> nn.Module:
        return self.until

    def _n_exits(self) -> int:
        return len(self.stages)

    def _accepts(self, keyword: str) -> bool:
        return keyword == "all_exits" or self._takes(keyword)


def _listed(layers: Iterable[Any], role: str) -> nn.ModuleList:
    if not isinstance(layers, Iterable) or isinstance(layers, (Mapping, nn.ModuleDict, set, str)):
        raise FlowError(f"`{role.lower()}s` is {kind_of(layers)}. Pass a list.")
    return nn.ModuleList(as_module(layer, f"{role} {i}") for i, layer in enumerate(layers))
