"""A graph as plain data, which is how a pickled flow stores it.

Plain data leaves the classes free to change. To change the data, raise `FORMAT` and have `load`
migrate from every earlier one.
"""

from typing import Any

from ..errors import FlowError
from .graph import Graph, Input, Node, Port

FORMAT = 1


def dump(graph: Graph) -> dict[str, Any]:
    inputs, result = graph._inputs, graph._result
    return {
        "format": FORMAT,
        "inputs": [(i.name, i.shape, i.dtype, _boxed(i.default), i.default_buffer) for i in inputs],
        "values": list(graph._values),
        "nodes": [
            (n.name, [tuple(p) for p in n._args], _dump_ports(dict(n._kwargs)), n._outputs)
            for n in graph._nodes.values()
        ],
        "tags": _dump_ports(graph._tags),
        "result": tuple(result) if isinstance(result, Port) else _dump_ports(result),
    }


def load(data: dict[str, Any]) -> Graph:
    if data["format"] != FORMAT:
        raise FlowError(
            f"This flow was stored in format {data['format']}, and this version of flowroute "
            f"reads format {FORMAT}. Upgrade flowroute."
        )
    nodes = {
        name: Node(name, tuple(Port(*p) for p in args), tuple(_load_ports(kwargs).items()), outputs)
        for name, args, kwargs, outputs in data["nodes"]
    }
    inputs = tuple(
        Input(name, shape, dtype, default[0] if default else ..., buffer)
        for name, shape, dtype, default, buffer in data["inputs"]
    )
    result = data["result"]
    return Graph(
        inputs,
        tuple(data["values"]),
        nodes,
        _load_ports(data["tags"]),
        _load_ports(result) if isinstance(result, dict) else Port(*result),
    )


def _boxed(default: Any) -> list[Any]:
    """Pickle stores Ellipsis as a global, which `torch.load` would have to be told to trust."""
    return [] if default is ... else [default]


def _dump_ports(ports: Any) -> dict[str, tuple[str, str | None]]:
    return {name: (port.owner, port.name) for name, port in ports.items()}


def _load_ports(ports: dict[str, tuple[str, str | None]]) -> dict[str, Port]:
    return {name: Port(*port) for name, port in ports.items()}
