"""Running a graph node by node, for whoever wants to watch. It is the generated code's twin."""

import inspect
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from .._torch import children_of
from ..errors import locate
from ..graph.wiring import Input, Node, Port, Wiring
from ..routing.streams import cloned
from .codegen import refuse_call, unpack
from .constants import value_of
from .inputs import check_input, is_constrained, require
from .members import holder_of, module_at


def bind(flow: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The value of each input in a call of the flow."""
    given = inspect.signature(flow._program.function).bind(flow, *args, **kwargs).arguments
    bound = {}
    for name, declared in flow._graph.inputs.items():
        value = given.get(name, declared.default)
        if value is ... and declared.default_buffer is not None:
            value = value_of(flow, declared.default_buffer)
        require(value, name)
        bound[name] = value
    return bound


class Interpreter:
    """One call of a flow. Subclasses override the steps that they want to see or change."""

    def __init__(self, flow: Any) -> None:
        self.flow = flow
        self.wiring: Wiring = flow._graph
        self._children = children_of(flow)
        self._copying = set(flow._copying)

    def run(self, inputs: dict[str, Any]) -> Any:
        wiring = self.wiring
        values: dict[Port, Any] = {}
        for name, declared in wiring.inputs.items():
            if is_constrained(declared):
                self.check(inputs[name], declared)
            values[Port(name)] = inputs[name]
        for name, path in wiring.values.items():
            values[Port(name)] = value_of(*holder_of(self.flow, path))
        for port, value in values.items():
            self.see(port, value)
        unread = Counter([*(port for node in wiring.order for port in node.reads), *wiring.results])
        for node in wiring.order:
            self._step(node, values)
            unread.subtract(node.reads)
            for port in (*node.reads, *node.writes):
                if not unread[port]:
                    values.pop(port, None)
        if wiring.outputs:
            return {name: values[port] for name, port in wiring.outputs.items()}
        return refuse_call() if wiring.stream is None else values[wiring.stream]

    def _step(self, node: Node, values: dict[Port, Any]) -> None:
        args = [values[port] for port in node.args]
        if node.name in self._copying:
            args = [cloned(value) for value in args]
        kwargs = {keyword: values[port] for keyword, port in node.kwargs}
        try:
            result = self.call(node, module_at(self._children, node.path), args, kwargs)
            parts = [result] if node.outputs is None else self.unpack(result, node.outputs)
        except Exception as error:
            locate(error, f"node {node.name!r}")
            raise
        for port, value in zip(node.writes, parts, strict=True):
            values[port] = value
            self.see(port, value)

    def check(self, value: Any, declared: Input) -> None:
        check_input(value, declared)

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return module(*args, **kwargs)

    def unpack(self, result: Any, names: tuple[str, ...]) -> Any:
        return unpack(result, names)

    def see(self, port: Port, value: Any) -> None:
        """Each port's value, as soon as it is there."""
