"""Nodes with named ports, and the wiring that joins them."""

import functools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ..errors import FlowError, suggest

Slot = int | str  # one of a node's inputs: a position or a keyword

_MOST_OF_A_CYCLE_LISTED = 50


class Port(NamedTuple):
    """Where a value comes from: an input, a value that the flow owns, or an output of a node."""

    owner: str
    name: str | None = None  # for a node with named outputs, which of them

    def __str__(self) -> str:
        return self.owner if self.name is None else f"{self.owner}:{self.name}"


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: torch.dtype | None = None
    default: Any = ...  # Ellipsis: none, or none but `default_buffer`
    default_buffer: str | None = None  # holds a default that has tensors, so that `.to` moves it

    @property
    def is_required(self) -> bool:
        return self.default is ... and self.default_buffer is None


@dataclass(frozen=True, slots=True)
class Node:
    """One call of a module of the flow."""

    name: str
    args: tuple[Port, ...] = ()
    kwargs: tuple[tuple[str, Port], ...] = ()
    outputs: tuple[str, ...] | None = None  # names for the parts of a tuple or dict result
    after: tuple[str, ...] = ()  # control edges: nodes that run first, and hand it nothing
    # Only traced models have the last two.
    alias_of: str | None = None  # the module's path, where that is not the node's name
    has_effect: bool = False  # it overwrites its first argument, and others are meant to see that

    @property
    def path(self) -> str:
        return self.alias_of or self.name

    @property
    def feeds(self) -> list[tuple[Slot, Port]]:
        return [*enumerate(self.args), *self.kwargs]

    @property
    def reads(self) -> list[Port]:
        return [*self.args, *(port for _, port in self.kwargs)]

    @property
    def writes(self) -> list[Port]:
        return [Port(self.name, name) for name in self.outputs or [None]]

    @property
    def waits_for(self) -> list[str]:
        """The owners of the ports that it reads, then the nodes that it is ordered after."""
        return [*(port.owner for port in self.reads), *self.after]

    def rewired(self, renamed: Mapping[Port, Port], kept: Container[str]) -> "Node":
        """For a part of the graph, which has the `kept` nodes and other names for some ports."""
        return replace(
            self,
            args=tuple(renamed.get(port, port) for port in self.args),
            kwargs=tuple((keyword, renamed.get(port, port)) for keyword, port in self.kwargs),
            after=tuple(first for first in self.after if first in kept),
        )


class Names:
    """The one namespace of a graph, whether finished or in the making."""

    inputs: Mapping[str, Input]
    values: Mapping[str, str]  # the attribute path of each parameter and constant
    nodes: Mapping[str, Node]
    tags: Mapping[str, Port]

    def has(self, name: str) -> bool:
        return name in self.nodes or name in self.inputs or name in self.values or name in self.tags

    def require_free(self, name: str) -> None:
        if self.has(name):
            raise FlowError(
                f"The name {name!r} is used twice. Inputs, values, tags and nodes each need "
                "their own."
            )

    def node(self, name: object) -> Node:
        if not isinstance(name, str) or name not in self.nodes:
            raise FlowError(f"There is no node {name!r}. {suggest(name, self.nodes)}")
        return self.nodes[name]

    def port(self, address: object) -> Port:
        port = self.find_port(address) if isinstance(address, str) else None
        if port is None:
            raise FlowError(f"There is no port {address!r}. {suggest(address, self.addresses())}")
        return port

    def find_port(self, address: str) -> Port | None:
        if address in self.tags:
            return self.tags[address]
        if address in self.inputs or address in self.values:
            return Port(str.__str__(address))
        owner, colon, part = address.partition(":")
        ports = self.nodes[owner].writes if owner in self.nodes else []
        return next((port for port in ports if not colon or port.name == part), None)

    def addresses(self) -> Iterator[str]:
        yield from (*self.inputs, *self.values, *self.tags)
        for node in self.nodes.values():
            yield node.name
            yield from (str(port) for port in node.writes if port.name is not None)


@dataclass(frozen=True, eq=False, repr=False)
class Wiring(Names):
    """A finished graph. An edit makes a new one, so whoever holds this one can rely on it."""

    inputs: Mapping[str, Input] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[str, Node] = field(default_factory=dict)
    tags: Mapping[str, Port] = field(default_factory=dict)
    outputs: Mapping[str, Port] = field(default_factory=dict)
    stream: Port | None = None  # what the flow returns while it has no named outputs
    name: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def results(self) -> list[Port]:
        """The ports that the flow returns."""
        return list(self.outputs.values()) or ([] if self.stream is None else [self.stream])

    def count_reads(self) -> Counter[Port]:
        """How often each port is read by a node or returned."""
        return Counter([*(x for node in self.nodes.values() for x in node.reads), *self.results])

    @functools.cached_property
    def order(self) -> list[Node]:
        """The nodes as they run: in the order of `nodes`, but each after all that it waits for."""
        done: dict[str, Node] = {}
        trail: dict[str, None] = {}  # the nodes that wait, each for the next
        # A stack and no recursion, since a chain can be longer than Python's limit.
        stack = [(name, False) for name in reversed(list(self.nodes))]
        while stack:
            name, ready = stack.pop()
            if ready:
                done[name] = self.nodes[trail.popitem()[0]]
            elif name in trail:
                raise _cycle_error(list(trail), name)
            elif name in self.nodes and name not in done:
                trail[name] = None
                stack.append((name, True))
                stack += [(other, False) for other in reversed(self.nodes[name].waits_for)]
        return list(done.values())

    @functools.cached_property
    def followers(self) -> dict[str, list[str]]:
        """For each node, input and value, the nodes that wait for it, in the order of `order`."""
        followers: dict[str, list[str]] = {}
        for node in self.order:
            for owner in dict.fromkeys(node.waits_for):
                followers.setdefault(owner, []).append(node.name)
        return followers

    def needed_for(self, ports: Iterable[Port], given: Iterable[Port] = ()) -> set[str]:
        """The nodes, inputs and values that it takes to compute `ports` from the `given` ones."""
        stops, needed = set(given), set[str]()
        stack = list(ports)
        while stack:
            port = stack.pop()
            if port not in stops and port.owner not in needed:
                needed.add(port.owner)
                stack += self.nodes[port.owner].reads if port.owner in self.nodes else []
        return needed


def _cycle_error(trail: list[str], start: str) -> FlowError:
    cycle = [start, *reversed(trail[trail.index(start) :])]
    shown = [repr(name) for name in cycle[:_MOST_OF_A_CYCLE_LISTED]]
    shown += [f"... ({len(cycle) - 1} nodes)"] if len(shown) < len(cycle) else []
    return FlowError(
        f"The graph has a cycle: {' -> '.join(shown)}. Disconnect one of these edges. To repeat "
        "a computation, use a Loop."
    )
