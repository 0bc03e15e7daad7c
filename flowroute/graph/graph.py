"""Nodes with named ports, and the graph that they make."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch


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
    default_buffer: str | None = None  # holds a default that is a tensor, so that `.to` moves it


@dataclass(frozen=True, slots=True)
class Node:
    """One call of the flow's child of the same name."""

    name: str
    _args: tuple[Port, ...]
    _kwargs: tuple[tuple[str, Port], ...] = ()
    _outputs: tuple[str, ...] | None = None  # names for the parts of a tuple or dict result

    def __repr__(self) -> str:
        ports = [*map(str, self._args), *(f"{key}={port}" for key, port in self._kwargs)]
        return f"<node {self.name}({', '.join(ports)})>"


def reads(node: Node) -> list[Port]:
    return [*node._args, *(port for _, port in node._kwargs)]


def writes(node: Node) -> list[Port]:
    return [Port(node.name, name) for name in node._outputs or [None]]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Graph:
    """A flow's wiring. It is read-only."""

    _inputs: tuple[Input, ...]
    _values: tuple[str, ...]  # the flow's parameters and constants
    _nodes: Mapping[str, Node]  # in the order in which they were added
    _tags: Mapping[str, Port]
    _result: Port | Mapping[str, Port]  # the stream, or the outputs by name

    @property
    def nodes(self) -> Mapping[str, Node]:
        """The nodes by name. Inputs, parameters, constants and tags are ports, not nodes."""
        return MappingProxyType(self._nodes)

    def topological_order(self) -> list[str]:
        """The nodes' names in the order in which they run: as added, but after all they read."""
        order: dict[str, None] = {}
        # A stack and no recursion, since a chain can be longer than Python's limit.
        stack = [(name, False) for name in reversed(list(self._nodes))]
        while stack:
            name, ready = stack.pop()
            if ready:
                order[name] = None
            elif name in self._nodes and name not in order:
                stack.append((name, True))
                stack += [(port.owner, False) for port in reversed(reads(self._nodes[name]))]
        return list(order)

    def __repr__(self) -> str:
        return f"<graph of {len(self._nodes)} nodes>"


def results(graph: Graph) -> list[Port]:
    """The ports that the flow returns."""
    return [graph._result] if isinstance(graph._result, Port) else list(graph._result.values())
