"""The graph that a builder has so far, with the names that are in use."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import FlowError
from ..graph.wiring import Input, Names, Node, Port, Wiring
from . import names


@dataclass
class Draft(Names):
    inputs: dict[str, Input] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    tags: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)
    members: dict[str, Any] = field(default_factory=dict)  # the flow's attributes to be
    suffixes: dict[str, int] = field(default_factory=dict)  # for `names.free`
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

    def stream(self, verb: str) -> Port:
        """The one stream. A builder that has none yet gets the input "x"."""
        if not self.paths:
            if self.has("x"):
                raise FlowError(f".{verb}() needs a stream. Start one with .input() or .at().")
            self.add_input(Input("x"))
        if len(self.paths) > 1:
            raise FlowError(
                f".{verb}() needs one stream, but {len(self.paths)} parallel paths are open. Join "
                "them with .merge(), or pick one with .at()."
            )
        return self.paths[0]

    def add_input(self, declared: Input) -> None:
        self.require_free(declared.name)
        self.inputs[declared.name] = declared
        self.paths = self.paths or (Port(declared.name),)

    def add_value(self, name: str, value: Any) -> None:
        self.require_free(name)
        self.add_member(name, value)
        self.values[name] = name

    def add_tag(self, name: str, port: Port) -> None:
        self.require_free(name)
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
        node = Node(names.port_name(name, "a node"), args, outputs=outputs)
        self.require_free(node.name)
        self.add_member(node.name, module)
        self.nodes[node.name] = node
        self.last = (node.name,)
        return node.writes[0]

    def add_keywords(self, name: str, ports: dict[str, Port]) -> None:
        node = self.nodes[name]
        self.nodes[name] = dataclasses.replace(node, kwargs=(*node.kwargs, *ports.items()))

    def add_member(self, name: str, member: Any) -> None:
        if name in names.TAKEN or name in self.members:
            raise FlowError(f"The name {name!r} is taken by nn.Module or Flow. Choose another.")
        self.members[name] = member

    def free_name(self, base: str) -> str:
        return names.free(base, lambda name: self.has(name) or name in names.TAKEN, self.suffixes)

    def _require_used(self, ends: tuple[Port, ...]) -> None:
        read = [port for node in self.nodes.values() for port in node.reads]
        used = {port.owner for port in (*read, *self.outputs.values())}
        for end in ends:
            if end.owner in self.nodes and end.owner not in used:
                raise FlowError(
                    f"The result of node {end.owner!r} goes nowhere, since a flow with named "
                    "outputs returns only those. Name it too, with .output(). For a node that is "
                    "there for its side effect, use .fork()."
                )

    def wiring(self) -> Wiring:
        """The finished graph, which later verbs leave as it is."""
        if not self.outputs and not self.paths:
            raise FlowError(
                "The flow has nothing to return. Add a module with .through(), or for an empty "
                "flow to edit, call Flow()."
            )
        if self.outputs:
            self._require_used(self.paths)
        stream = None if self.outputs and len(self.paths) != 1 else self.stream("build")
        tables: list[Any] = [self.inputs, self.values, self.nodes, self.tags, self.outputs]
        return Wiring(*map(copy.copy, tables), stream=stream)  # type: ignore[misc]
