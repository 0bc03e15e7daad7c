"""A flow as stages that run in turn, and between which rows may leave.

A value that crosses from one stage to a later one is of three kinds, which runs on a few batch
sizes tell apart. A value with rows travels in the stream. A value that is the same for any number
of rows, such as a position encoding, waits in the dict `shared`. Any other value, such as the batch
size, is computed again from those. So is a None, which may be a mask for another batch.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from .._traced import Call
from ..graph.wiring import Input, Node, Port, Wiring
from ..interop.pytorch import children_of
from ..routing import columns, streams
from ..trials.running import Example
from .flow import Flow, assemble, wiring_of
from .interpreter import Observer, interpreter, outputs_of
from .members import module_at

Axes = tuple[int, ...]  # for each leaf of a value, the dimension that counts its rows
Values = dict[Port, Any]


class _Keeper(Observer):
    def __init__(self) -> None:
        self.values: Values = {}

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return outputs_of(node, module(*args, **kwargs))

    def see(self, port: Port, value: Any) -> None:
        self.values[port] = value


def values_of(flow: Flow, call: Example) -> Values:
    """What each port holds in a call."""
    keeper = _Keeper()
    interpreter(keeper)(flow, *call[0], **call[1])
    return keeper.values


class Kinds:
    """From the values of calls on 2 and on 3 rows, and perhaps on other numbers of rows."""

    def __init__(self, two: Values, three: Values, *others: Values) -> None:
        found = {port: _axes(two[port], three[port]) for port in two}
        self.rows = {port: axes for port, axes in found.items() if axes is not None}
        self.fixed = {
            port
            for port in two
            if None not in _outline(two[port])
            and all(_outline(two[port]) == _outline(x[port]) for x in (three, *others))
        }

    def with_axes(self, ports: Sequence[Port | None]) -> list[tuple[str, Axes]]:
        return [("", ()) if x is None else (str(x), self.rows[x]) for x in ports]


def _axes(two: Any, three: Any) -> Axes | None:
    """None unless there is a leaf with rows, and every other leaf is None."""
    outlines, axes = (_outline(two), _outline(three)), []
    if len(outlines[0]) != len(outlines[1]) or outlines[0] == outlines[1]:
        return None
    for a, b in zip(*outlines, strict=True):
        if a is None and b is None:
            axes.append(0)
            continue
        if not isinstance(a, list) or not isinstance(b, list) or len(a) != len(b):
            return None
        differing = [at for at in range(len(a)) if a[at] != b[at]]
        if [(a[at], b[at]) for at in differing] != [(2, 3)]:
            return None
        axes.append(differing[0])
    return tuple(axes)


def _outline(value: Any) -> list[Any]:
    """For each leaf, its shape in a list, or else what there is to compare."""

    def of_leaf(x: Any) -> Any:
        if isinstance(x, Tensor) or columns.is_column(x):
            return list(columns.shape_of(x))
        if isinstance(x, slice):
            return repr(x)
        return x if x is None or isinstance(x, (int, float, str, tuple)) else type(x)

    return [of_leaf(x) for x in streams.flatten(value)[0]]


def moved(value: Any, axes: Axes, back: bool = False) -> Any:
    """With its rows first, as a stream has them, or `back` where they were."""
    if not any(axes):
        return value
    leaves, structure = streams.flatten(value)
    for at, (x, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis and x is not None:
            leaves[at] = x.movedim(0, axis) if back else x.movedim(axis, 0)
    return streams.unflatten(leaves, structure)


class Stage(nn.Module):
    """Maps one tuple of values with rows to the next. It passes some of them on as they are."""

    def __init__(
        self,
        flow: Flow,
        inputs: list[str],
        taken: list[tuple[str, Axes]],
        given: list[tuple[str, Axes]],
        kept: list[str],
    ) -> None:
        """The lists have ports: those that `flow` takes, of both streams, and for `shared`."""
        super().__init__()
        self.flow, self._inputs, self._taken, self._given, self._kept = (
            flow,
            inputs,
            taken,
            given,
            kept,
        )

    def forward(self, stream: tuple[Any, ...], shared: dict[str, Any]) -> tuple[Any, ...]:
        pairs = zip(self._taken, stream, strict=True)
        values = shared | {port: moved(x, axes, back=True) for (port, axes), x in pairs}
        values |= self.flow(*[values[port] for port in self._inputs])
        shared.update({port: values[port] for port in self._kept})
        return tuple(moved(values.get(port), axes) for port, axes in self._given)


def stages_of(
    flow: Flow, kinds: Kinds, ends: Sequence[Port], second: Port | None
) -> tuple[list[Stage], list[str]]:
    """A stage up to each of `ends`, the last of which is the result, and the inputs that have rows.

    The first stage takes those inputs, and finds the others in `shared`. Each stream after it
    begins with the value of its end and that of `second`, or None.
    """
    wiring = wiring_of(flow)
    step = {node.name: at for at, node in enumerate(wiring.order)}
    stops = [0, *(step[port.owner] + 1 for port in ends[:-1]), len(step)]
    stages: list[Stage] = []
    wanted: list[Port] = []  # by the later stages, of what comes before them
    given: list[Port | None] = [ends[-1]]
    for number in reversed(range(len(ends))):
        start, stop = stops[number : number + 2]
        made = [x for x in (ends[number], *wanted) if start <= step.get(x.owner, -1) < stop]
        early = [second] if second is not None and number == 0 else []
        nodes, inputs = _needs(wiring, kinds, start, stop, early)
        made += [x for x in early if x.owner in step]
        wanted = list(dict.fromkeys([*inputs, *(x for x in wanted if x not in made)]))
        taken = [ends[number - 1], second] if number else []
        taken += [x for x in wanted if x in kinds.rows and x not in taken]
        stage = Stage(
            assemble(_part(wiring, nodes, inputs, made), flow),
            [*map(str, inputs)],
            kinds.with_axes(taken),
            kinds.with_axes(given),
            [str(x) for x in made if x not in kinds.rows],
        )
        stages, given = [stage, *stages], taken
    return stages, [*map(str, given)]


def _needs(
    wiring: Wiring, kinds: Kinds, start: int, stop: int, further: list[Port]
) -> tuple[set[str], list[Port]]:
    """The nodes and the inputs of a stage that runs these steps, and computes `further` ports."""
    earlier = {node.name for node in wiring.order[:start]}
    nodes = {node.name for node in wiring.order[start:stop]}
    needed = [*further, *(port for node in wiring.order[start:stop] for port in node.reads)]
    inputs: dict[Port, None] = {}
    while needed:
        port = needed.pop()
        is_passed = port.owner in earlier and (port in kinds.rows or port in kinds.fixed)
        if is_passed or port.owner in wiring.inputs:
            inputs[port] = None
        elif port.owner in wiring.nodes and port.owner not in nodes:
            nodes.add(port.owner)
            needed += wiring.nodes[port.owner].reads
    return nodes, list(inputs)


def _part(wiring: Wiring, kept: set[str], inputs: list[Port], outputs: list[Port]) -> Wiring:
    free = (name for n in itertools.count() if not wiring.has(name := f"x{n}"))
    renamed = {port: Port(name) for port, name in zip(inputs, free, strict=False)}
    nodes = {x.name: x.rewired(renamed, kept) for x in wiring.order if x.name in kept}
    read = {port.owner for node in nodes.values() for port in node.reads}
    return Wiring(
        inputs={port.owner: Input(port.owner) for port in renamed.values()},
        values={name: path for name, path in wiring.values.items() if name in read},
        nodes=nodes,
        outputs={str(port): port for port in outputs},
    )


def is_arithmetic_on_inputs(flow: Flow, port: Port) -> bool:
    """Whether it takes no layer to compute the port."""
    wiring, children = wiring_of(flow), children_of(flow)
    nodes = [wiring.nodes[name] for name in wiring.needed_for([port]) if name in wiring.nodes]
    return all(isinstance(module_at(children, node.path), Call) for node in nodes)
