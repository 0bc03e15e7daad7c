"""Running a graph node by node, for an observer. The result is that of the generated code."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..errors import locate
from ..graph.wiring import Input, Node, Port
from ..interop.pytorch import children_of
from ..routing.streams import cloned
from .base import FlowBase
from .codegen import refuse_call, unpack
from .constants import check_input, is_constrained, require, value_of
from .members import holder_of, module_at


class Observer:
    """The steps of a call that can be watched or changed."""

    def check(self, value: Any, declared: Input) -> None:
        """Check an input that declares a shape or a dtype."""
        check_input(value, declared)

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call a node's module, and return the `outputs_of` its result."""
        raise NotImplementedError

    def see(self, port: Port, value: Any) -> None:
        """Gets the value of each port, as soon as there is one."""
        raise NotImplementedError


def interpreter(observer: Observer) -> Callable[..., Any]:
    """A function that can take the place of a flow's generated one.

    Python's stack has room for seven frames at each level of the deepest flow. So the loop is in
    that function itself, and observers spell out `module.__call__`, which saves a frame.
    """

    def run(flow: FlowBase, /, *args: Any, **kwargs: Any) -> Any:
        wiring, children, copying = flow._graph, children_of(flow), set(flow._copying)
        values = {Port(name): value for name, value in bind(flow, args, kwargs, observer).items()}
        values |= {Port(name): value_of(*holder_of(flow, at)) for name, at in wiring.values.items()}
        for port in values:
            observer.see(port, values[port])
        unread = wiring.count_reads()
        for node in wiring.order:
            given = [cloned(values[x]) if node.name in copying else values[x] for x in node.args]
            named = {keyword: values[port] for keyword, port in node.kwargs}
            try:
                outputs = observer.call(node, module_at(children, node.path), given, named)
            except Exception as error:
                locate(error, f"node {node.name!r}")
                raise
            reads, writes = node.reads, node.writes
            for port, value in zip(writes, outputs, strict=True):
                values[port] = value
                observer.see(port, value)
            del given, named, outputs, value  # each value is freed after its last use
            for port in reads:
                unread[port] -= 1
            for port in (*reads, *writes):
                if not unread[port]:
                    values.pop(port, None)
        if wiring.outputs:
            return {name: values[port] for name, port in wiring.outputs.items()}
        return refuse_call() if wiring.stream is None else values[wiring.stream]

    return run


def outputs_of(node: Node, result: Any) -> Sequence[Any]:
    """A value for each port that the node writes."""
    return [result] if node.outputs is None else unpack(result, node.outputs)


def bind(
    flow: FlowBase, args: Sequence[Any], kwargs: dict[str, Any], observer: Observer
) -> dict[str, Any]:
    """The value of each input in a call of the flow, checked."""
    given = inspect.signature(flow._program.function).bind(flow, *args, **kwargs).arguments
    inputs, bound = flow._graph.inputs, {}
    for name, declared in inputs.items():
        bound[name] = given.get(name, declared.default)
        if bound[name] is ... and declared.default_buffer is not None:
            bound[name] = value_of(flow, declared.default_buffer)
        require(bound[name], name)
    for declared in filter(is_constrained, inputs.values()):
        observer.check(bound[declared.name], declared)
    return bound
