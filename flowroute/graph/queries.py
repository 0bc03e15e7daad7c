"""What `flow.graph` tells."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from torch import nn

from .._callables import is_kind
from ..errors import FlowError, MissingKeyError, kind_of, suggest
from .wiring import Node, Slot, Wiring


@dataclass(frozen=True, slots=True, repr=False)
class NodeView:
    """One node of a graph."""

    _node: Node
    module: nn.Module = field(compare=False)

    @property
    def name(self) -> str:
        """Its name in the flow."""
        return self._node.name

    @property
    def inputs(self) -> dict[Slot, str]:
        """The port that feeds each input, by position or keyword."""
        return {slot: str(port) for slot, port in self._node.feeds}

    @property
    def outputs(self) -> list[str]:
        """The ports that it makes."""
        return [str(port) for port in self._node.writes]

    @property
    def after(self) -> list[str]:
        """The nodes that control edges put before it."""
        return list(self._node.after)

    def __repr__(self) -> str:
        return f"<node {self.name}({arguments_of(self._node)})>"


def arguments_of(node: Node) -> str:
    return ", ".join([*map(str, node.args), *(f"{key}={port}" for key, port in node.kwargs)])


class _Nodes(Mapping[str, NodeView]):
    def __init__(self, wiring: Wiring, module_at: Callable[[str], nn.Module]) -> None:
        self._nodes, self._module_at = wiring.nodes, module_at

    def __getitem__(self, name: str) -> NodeView:
        if name not in self._nodes:
            raise MissingKeyError(f"There is no node {name!r}. {suggest(name, self._nodes)}")
        return NodeView(self._nodes[name], self._module_at(self._nodes[name].path))

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self._nodes))

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return repr(dict(self))


class Queries:
    """Nodes are given and returned by name. Lists are in the order in which the nodes run."""

    def __init__(self, wiring: Wiring, module_at: Callable[[str], nn.Module]) -> None:
        self._wiring = wiring
        self._module_at = module_at

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `metadata` that was passed to `build`."""
        return MappingProxyType(self._wiring.metadata)

    @property
    def nodes(self) -> Mapping[str, NodeView]:
        """The nodes by name. Inputs, parameters, constants and tags are ports, not nodes."""
        return MappingProxyType(_Nodes(self._wiring, self._module_at))

    @property
    def inputs(self) -> list[str]:
        """The names of the flow's inputs, in their order."""
        return list(self._wiring.inputs)

    @property
    def outputs(self) -> dict[str | None, str]:
        """The port of each output. The key is None for a flow that returns one value."""
        named: dict[str | None, str] = {k: str(port) for k, port in self._wiring.outputs.items()}
        return named or ({} if self._wiring.stream is None else {None: str(self._wiring.stream)})

    @property
    def tags(self) -> dict[str, str]:
        """The port that each tag names."""
        return {name: str(port) for name, port in self._wiring.tags.items()}

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Each `(port, "node:input")` that carries a value."""
        nodes = self._wiring.order
        return [(str(port), f"{n.name}:{slot}") for n in nodes for slot, port in n.feeds]

    def find(self, kind: Any = None, *, where: Callable[[Any], bool] | None = None) -> list[str]:
        """The nodes of a `kind`, for which `where(module)` is true.

        A kind is a module class, a function that a node calls, or a tuple of these.
        """
        kinds = kind if isinstance(kind, tuple) else (kind,)
        for one in () if kind is None else kinds:
            if not callable(one) or isinstance(one, nn.Module):
                raise FlowError(f"The kind is {kind_of(one)}. Pass a module class or a function.")
        if where is not None and not callable(where):
            raise FlowError(f"`where` is {kind_of(where)}. Pass a function of a module.")
        modules = {node.name: self._module_at(node.path) for node in self._wiring.order}
        names = [name for name in modules if kind is None or is_kind(modules[name], kinds)]
        if not names and getattr(kind, "__name__", None) == "<lambda>":
            raise FlowError("No node calls that lambda. If it is a predicate, pass it as `where=`.")
        return [name for name in names if where is None or where(modules[name])]

    def producer(self, port: str) -> str | None:
        """The node that makes a port's value, or None if the flow takes or owns that value.

        The port may also be a node's input, such as "add:1".
        """
        wiring = self._wiring
        if isinstance(port, str) and wiring.find_port(port) is None:
            name, _, slot = port.partition(":")
            feeds = wiring.nodes[name].feeds if name in wiring.nodes else []
            port = next((str(read) for at, read in feeds if str(at) == slot), port)
        owner = wiring.port(port).owner
        return owner if owner in wiring.nodes else None

    def consumers(self, port: str) -> list[str]:
        """The nodes that read a port."""
        wiring = self._wiring
        read = wiring.port(port)
        return [n for n in wiring.followers.get(read.owner, []) if read in wiring.nodes[n].reads]

    def linked(self, a: str, b: str) -> bool:
        """Whether an edge of either kind joins two nodes, in either direction."""
        first, second = self._wiring.node(a), self._wiring.node(b)
        return a in second.waits_for or b in first.waits_for

    def sources(self) -> list[str]:
        """The nodes with no node before them."""
        return [node.name for node in self._wiring.order if not self._before(node.name)]

    def sinks(self) -> list[str]:
        """The nodes with no node after them."""
        return [node.name for node in self._wiring.order if not self._after(node.name)]

    def dependencies(self, node: str) -> list[str]:
        """All nodes that must run before this one."""
        return self._in_order(_reach(self._before(self._wiring.node(node).name), self._before))

    def dependents(self, node: str) -> list[str]:
        """All nodes that must run after this one."""
        return self._in_order(_reach(self._after(self._wiring.node(node).name), self._after))

    def topological_order(self) -> list[str]:
        """The nodes in the order in which they run: as added, but each after its dependencies."""
        return [node.name for node in self._wiring.order]

    def depth_first_order(self) -> list[str]:
        """The nodes in the order of a depth-first walk from the sources."""
        return list(_reach(self.sources(), self._after))

    def _before(self, name: str) -> list[str]:
        nodes = self._wiring.nodes
        return [other for other in nodes[name].waits_for if other in nodes]

    def _after(self, name: str) -> list[str]:
        return self._wiring.followers.get(name, [])

    def _in_order(self, names: Iterable[str]) -> list[str]:
        chosen = set(names)
        return [node.name for node in self._wiring.order if node.name in chosen]

    def __repr__(self) -> str:
        return f"<graph of {len(self._wiring.nodes)} nodes>"


def _reach(starts: list[str], neighbours: Callable[[str], list[str]]) -> dict[str, None]:
    """Depth first, and in that order."""
    seen: dict[str, None] = {}
    stack = starts[::-1]
    while stack:
        if (name := stack.pop()) not in seen:
            seen[name] = None
            stack += reversed(neighbours(name))
    return seen
