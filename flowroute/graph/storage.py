"""A graph as plain data, which is how a pickled flow stores it.

Plain data leaves the classes free to change. To change the data, raise `FORMAT` and have `load`
migrate from every earlier one.
"""

from collections.abc import Iterable
from typing import Any

from ..errors import FlowError
from .wiring import Input, Node, Port, Wiring

FORMAT = 4


def dump(wiring: Wiring) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "name": wiring.name,
        "metadata": dict(wiring.metadata),
        "inputs": [_dump_input(declared) for declared in wiring.inputs.values()],
        "values": dict(wiring.values),
        "nodes": [_dump_node(node) for node in wiring.nodes.values()],
        "tags": _dump_ports(wiring.tags.items()),
        "outputs": _dump_ports(wiring.outputs.items()),
        "stream": None if wiring.stream is None else tuple(wiring.stream),
    }


def load(data: dict[str, Any]) -> Wiring:
    if data["format"] == 1:
        data = _from_format_1(data)
    if data["format"] not in (2, 3, FORMAT):  # 3 and 4 have new members, but the same graph
        raise FlowError(
            f"This flow was stored in format {data['format']}, and this version of flowroute "
            f"reads up to format {FORMAT}. Upgrade flowroute."
        )
    return Wiring(
        {fields[0]: _load_input(*fields) for fields in data["inputs"]},
        data["values"],
        {fields[0]: _load_node(*fields) for fields in data["nodes"]},
        _load_ports(data["tags"]),
        _load_ports(data["outputs"]),
        None if data["stream"] is None else Port(*data["stream"]),
        data["name"],
        data["metadata"],
    )


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    result = data["result"]
    return data | {
        "format": 2,
        "name": None,
        "metadata": {},
        "values": {name: name for name in data["values"]},
        "nodes": [(*fields, (), None, False) for fields in data["nodes"]],
        "outputs": result if isinstance(result, dict) else {},
        "stream": None if isinstance(result, dict) else result,
    }


def _dump_input(declared: Input) -> tuple[Any, ...]:
    # Boxed, since pickle stores Ellipsis as a global, which `torch.load` would have to trust.
    default = [] if declared.default is ... else [declared.default]
    return declared.name, declared.shape, declared.dtype, default, declared.default_buffer


def _load_input(name: str, shape: Any, dtype: Any, default: list[Any], buffer: Any) -> Input:
    return Input(name, shape, dtype, default[0] if default else ..., buffer)


def _dump_node(node: Node) -> tuple[Any, ...]:
    args, kwargs = [tuple(port) for port in node.args], _dump_ports(node.kwargs)
    return node.name, args, kwargs, node.outputs, node.after, node.alias_of, node.has_effect


def _load_node(name: str, args: list[Any], kwargs: dict[str, Any], *rest: Any) -> Node:
    return Node(name, tuple(Port(*p) for p in args), tuple(_load_ports(kwargs).items()), *rest)


def _dump_ports(ports: Iterable[tuple[str, Port]]) -> dict[str, tuple[str, str | None]]:
    return {name: (port.owner, port.name) for name, port in ports}


def _load_ports(ports: dict[str, tuple[str, str | None]]) -> dict[str, Port]:
    return {name: Port(*port) for name, port in ports.items()}
