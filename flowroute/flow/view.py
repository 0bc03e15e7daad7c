"""`flow.graph`."""

import functools
import keyword
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import FlowError, kind_of, suggest
from ..graph import cutting
from ..graph.queries import Queries
from ..graph.wiring import Port, Wiring
from ..interop.pytorch import children_of
from . import names
from .members import Scope, module_at
from .tracing.runtime import is_premise

if TYPE_CHECKING:
    from .flow import Flow

Ports = str | Sequence[str] | Mapping[str, str]
Assemble = Callable[[Wiring, "Flow"], "Flow"]  # makes a flow that shares the members of another


class Graph(Queries):
    """A read-only snapshot of a flow's graph, as `flow.graph` returns it.

    >>> from torch import nn
    >>> from flowroute import FlowBuilder
    >>> graph = FlowBuilder(nn.Linear(4, 8)).also(nn.Linear(8, 8)).through(nn.ReLU()).build().graph
    >>> graph.find(nn.Linear), graph.consumers("linear"), graph.producer("add:0")
    (['linear', 'linear_1'], ['linear_1', 'add'], 'linear_1')
    """

    def __init__(self, flow: "Flow", assemble: Assemble) -> None:
        super().__init__(flow._graph, functools.partial(module_at, children_of(flow)))
        self._flow, self._assemble = flow, assemble

    @property
    def name(self) -> str:
        """The name given to `build`, or else that of the flow's class."""
        return self._wiring.name or type(self._flow).__name__

    def cut(self, inputs: Ports, outputs: Ports) -> "Flow":
        """A new flow that computes the ports `outputs` from the ports `inputs`.

        It shares this flow's modules. Each argument is a port, a list of ports, or a dict from new
        names to ports. If `outputs` is a single port, the flow returns its value, and else a dict.
        The path of a traced module, such as "layer2", stands for that module's output.
        """
        wiring = self._wiring
        if wiring is not self._flow._graph:
            raise FlowError("The flow has changed since this graph was read. Use flow.graph again.")
        if not isinstance(inputs, Mapping):
            inputs = self._with_input_names(_listed(inputs, "inputs"))
        starts = {names.input_name(name): self._port(port) for name, port in inputs.items()}
        result: Port | dict[str, Port]
        if isinstance(outputs, str):
            result = self._port(outputs)
        else:
            if not isinstance(outputs, Mapping):
                outputs = {port: port for port in _listed(outputs, "outputs")}
            result = {names.text(k, "an output"): self._port(port) for k, port in outputs.items()}
            if not result:
                raise FlowError("The cut has no outputs. Name at least one port.")
        children = children_of(self._flow)
        checks = {x.name for x in wiring.order if is_premise(module_at(children, x.path))}
        return self._assemble(cutting.cut(wiring, starts, result, checks), self._flow)

    def _port(self, address: Any) -> Port:
        wiring = self._wiring
        is_path = isinstance(address, str) and wiring.find_port(address) is None
        block = module_at(children_of(self._flow), address) if is_path else None
        if not isinstance(block, Scope):
            return wiring.port(address)
        if (recorded := wiring.find_port(vars(block).get("_result", ""))) is not None:
            return recorded
        # An edit has replaced that node, or the block has had no one output.
        inside = {name for name in wiring.nodes if name.startswith(f"{address}.")}
        read = [x for node in wiring.order if node.name not in inside for x in node.reads]
        leaving = [x for x in dict.fromkeys([*read, *wiring.results]) if x.owner in inside]
        if len(leaving) != 1:
            remedy = suggest("", map(str, leaving or inside))
            raise FlowError(f"{address!r} has no single output in this flow. Name a port. {remedy}")
        return leaving[0]

    def _with_input_names(self, ports: list[str]) -> dict[str, str]:
        named: dict[str, str] = {}
        for port in ports:
            base = re.sub(r"\W", "_", port, flags=re.ASCII)
            if not base.isidentifier() or keyword.iskeyword(base) or base == "self":
                base = f"x_{base}"
            # A node with several outputs may be inside the cut for the sake of another.
            usable = port if len(getattr(self._wiring.nodes.get(port), "writes", "")) < 2 else None

            def is_taken(name: str, usable: str | None = usable) -> bool:
                return name in named or (name != usable and self._wiring.has(name))

            named[port if port in self._wiring.inputs else names.free(base, is_taken, {})] = port
        return named


# Each holds its flow, so a flow that held it would be freed only by the garbage collector.
_in_use: weakref.WeakValueDictionary[tuple[int, int], Graph] = weakref.WeakValueDictionary()


def graph_of(flow: "Flow", assemble: Assemble) -> Graph:
    """The same object each time, until the flow changes."""
    graph = Graph(flow, assemble)
    return _in_use.setdefault((id(flow), id(graph._wiring)), graph)


def port_of(graph: Graph, address: str) -> Port:
    """The path of a traced module stands for its output."""
    return graph._port(address)


def _listed(ports: object, role: str) -> list[str]:
    listed = [ports] if isinstance(ports, str) else ports
    if not isinstance(listed, (list, tuple)) or not all(isinstance(port, str) for port in listed):
        raise FlowError(f"`{role}` is {kind_of(ports)}. Pass a port, or a list or dict of ports.")
    return list(listed)
