"""The graph that a builder has so far, with the names that are in use."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import FlowError, suggest
from ..graph.graph import Graph, Input, Node, Port, writes
from . import names


@dataclass
class Draft:
    inputs: dict[str, Input] = field(default_factory=dict)
    values: dict[str, None] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    tags: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    members: dict[str, Any] = field(default_factory=dict)  # the flow's attributes to be
    ports: dict[str, Port] = field(default_factory=dict)  # by every address that they have
    suffixes: dict[str, int] = field(default_factory=dict)  # the first worth trying, by base name
    paths: tuple[Port, ...] = ()  # the stream, or several paths that await a merge
    last: tuple[str, ...] = ()  # the node that `using` feeds, then the later ones that read it

    def fork(self) -> "Draft":
        tables: dict[str, Any] = {name: copy.copy(table) for name, table in vars(self).items()}
        return Draft(**tables)

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """Undo the block if it raises. Verbs only append, so this takes no copy of the graph."""
        paths, last = self.paths, self.last
        sizes = [(table, len(table)) for table in vars(self).values() if isinstance(table, dict)]
        try:
            yield
        except BaseException:
            for table, size in sizes:
                while len(table) > size:
                    table.popitem()
            self.suffixes.clear()
            self.paths, self.last = paths, last
            raise

    def port(self, address: object) -> Port:
        if not isinstance(address, str) or address not in self.ports:
            raise FlowError(f"There is no port {address!r}. {suggest(address, self.ports)}")
        return self.ports[address]

    def stream(self, verb: str) -> Port:
        """The one stream. A builder that has none yet gets the input "x"."""
        if not self.paths:
            if "x" in self.ports:
                raise FlowError(f".{verb}() needs a stream. Start one with .input() or .at().")
            self.add_input(Input("x"))
        if len(self.paths) > 1:
            raise FlowError(
                f".{verb}() needs one stream, but {len(self.paths)} parallel paths are open. Join "
                "them with .merge(), or pick one with .at()."
            )
        return self.paths[0]

    def add_input(self, declared: Input) -> None:
        self._claim(declared.name, Port(declared.name))
        self.inputs[declared.name] = declared
        self.paths = self.paths or (Port(declared.name),)

    def add_value(self, name: str, value: Any) -> None:
        self._claim(name, Port(name))
        self.add_member(name, value)
        self.values[name] = None

    def add_tag(self, name: str, port: Port) -> None:
        self._claim(name, port)
        self.tags[name] = port

    def add_node(
        self,
        module: nn.Module,
        args: tuple[Port, ...],
        name: str | None = None,
        *,
        outputs: tuple[str, ...] | None = None,
        default_name: str | None = None,
    ) -> Port:
        """Add a call of `module`, and return its first output."""
        if name is None:
            name = self.free_name(default_name or names.default_name(module))
        node = Node(names.port_name(name, "a node"), args, _outputs=outputs)
        ports = writes(node)
        self._claim(node.name, ports[0])
        self.add_member(node.name, module)
        self.ports |= {str(port): port for port in ports}
        self.nodes[node.name] = node
        self.last = (node.name,)
        return ports[0]

    def add_keywords(self, name: str, ports: dict[str, Port]) -> None:
        node = self.nodes[name]
        self.nodes[name] = dataclasses.replace(node, _kwargs=(*node._kwargs, *ports.items()))

    def add_member(self, name: str, member: Any) -> None:
        if name in names.TAKEN or name in self.members:
            raise FlowError(f"The name {name!r} is taken by nn.Module or Flow. Choose another.")
        self.members[name] = member

    def free_name(self, base: str) -> str:
        """`base`, or else the first of `base_1`, `base_2`, ... that is free."""
        suffix = self.suffixes.get(base, 0)
        while (name := f"{base}_{suffix}" if suffix else base) in self.ports or name in names.TAKEN:
            suffix += 1
        self.suffixes[base] = suffix
        return name

    def _claim(self, name: str, port: Port) -> None:
        if name in self.ports:
            raise FlowError(
                f"The name {name!r} is used twice. Inputs, values, tags and nodes each need "
                "their own."
            )
        self.ports[name] = port

    def graph(self) -> Graph:
        """The finished graph, which later verbs leave as it is."""
        if not self.outputs and not self.paths:
            raise FlowError("The flow has nothing to return. Add a module with .through().")
        result = dict(self.outputs) or self.stream("build")
        inputs = tuple(self.inputs.values())
        return Graph(inputs, tuple(self.values), dict(self.nodes), dict(self.tags), result)
