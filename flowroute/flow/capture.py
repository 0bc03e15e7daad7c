"""`capture`: the values of ports, from an ordinary call."""

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _modules
from ..errors import FlowError, MissingKeyError, kind_of, locate, suggest
from ..graph.wiring import Node, Port
from ..interop.dynamo import never_a_start
from ..interop.pytorch import children_of, in_backward, never_compiled, unwrap, version_of
from ..routing.streams import cloned, flatten, unflatten
from .base import FlowBase
from .in_place import may_overwrite_input
from .interpreter import Observer, interpreter, outputs_of
from .members import Scope, module_at, prefixes_of


class _Snapshot:
    """A value, and copies of its tensors in case a later node overwrites them."""

    def __init__(self, value: Any) -> None:
        self.leaves, self.structure = flatten(value)
        tensors = {i: leaf for i, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor)}
        self.copies = {i: (torch.clone(x), version_of(x)) for i, x in tensors.items()}

    def value(self) -> Any:
        leaves = list(self.leaves)
        for i, (copy, version) in self.copies.items():
            if version is None or version != version_of(leaves[i]):
                leaves[i] = copy
        return unflatten(leaves, self.structure)


class Captured(Mapping[str, Any]):
    """Maps each captured port to its latest value. A port that no call reached is missing."""

    def __init__(self, ports: tuple[str, ...]) -> None:
        self._seen: dict[str, list[_Snapshot]] = {port: [] for port in ports}

    def all(self, port: str) -> list[Any]:
        """Every value that the port has had, such as one for each step of a loop."""
        if port not in self._seen:
            raise MissingKeyError(f"{port!r} was not captured. {suggest(port, self._seen)}")
        return [snapshot.value() for snapshot in self._seen[port]]

    def __getitem__(self, port: str) -> Any:
        values = self.all(port)
        if not values:
            raise MissingKeyError(
                f"{port!r} has had no value: no call of the model reached it, as happens to "
                "a branch with no rows. Use .get() for a port that may not be reached."
            )
        return values[-1]

    def __iter__(self) -> Iterator[str]:
        return (port for port, seen in self._seen.items() if seen)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Captured({list(self)})"


@dataclass
class _Request:
    """What one capture wants of a flow, at one place in the model."""

    # The lists that collect a port's values: one for each name under which it was asked for
    ports: dict[Port, list[list[_Snapshot]]] = field(default_factory=dict)
    # By node, and then by the id of a flow that is that node's module, or inside it
    inner: dict[str, dict[int, "_Request"]] = field(default_factory=dict)


class _OpenCapture:
    """A flow may stand in several places of the model, so a capture follows the calls down."""

    def __init__(self) -> None:
        self.flows: list[FlowBase] = []  # all that have a request
        self.requests: dict[int, _Request] = {}  # below the running node, by the id of the flow
        self.thread = threading.get_ident()


OPEN_CAPTURES: list[_OpenCapture] = []  # not thread-local, so that asking costs next to nothing


@_modules.block
def capture(model: nn.Module, *ports: str) -> Iterator[Captured]:
    """Keep the values of `ports` from the calls of `model` in this block and this thread.

    For a port of a nested flow, write that flow's module path, a dot, and the port. The values are
    those that the graph used, so gradients flow through them.

    >>> from flowroute import FlowBuilder
    >>> block = FlowBuilder(nn.Linear(4, 8)).tag("hidden").through(nn.Linear(8, 4)).build()
    >>> flow = FlowBuilder().through(block, name="block").through(nn.ReLU()).build()
    >>> with capture(flow, "block.hidden", "relu") as values:
    ...     out = flow(torch.randn(3, 4))
    >>> values["block.hidden"].shape, values["relu"] is out
    (torch.Size([3, 8]), True)
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass a flow, or a module that holds one.")
    if not ports or not all(isinstance(port, str) for port in ports):
        raise FlowError("capture needs ports. Pass each as a string: capture(flow, 'a', 'b').")
    captured, block = Captured(ports), _OpenCapture()
    for address, seen in captured._seen.items():
        try:
            request, port = _find(model, address, block)
        except FlowError as error:
            locate(error, f"the path {address!r}")
            raise
        request.ports.setdefault(port, []).append(seen)
    with _modules.opened(block, OPEN_CAPTURES):
        yield captured


@never_a_start
def is_captured(flow: FlowBase) -> bool:
    """Whether any capture has a request for this flow. Other flows run as ever, compiled or not."""
    for block in OPEN_CAPTURES:
        for other in block.flows:
            if id(other) == id(flow):  # Dynamo guards on `id`, and not on `is`
                return True
    return False


def run_captured(flow: FlowBase, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # In a backward pass, a checkpoint repeats a call that the captures have seen.
    blocks = (
        [] if in_backward() else [x for x in OPEN_CAPTURES if x.thread == threading.get_ident()]
    )
    return interpreter(_Collector(flow, blocks))(flow, *args, **kwargs)


run_captured_uncompiled = never_compiled(run_captured)


class _Collector(Observer):
    def __init__(self, flow: FlowBase, blocks: list[_OpenCapture]) -> None:
        self._requests = {block: block.requests.get(id(flow)) or _Request() for block in blocks}

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kept = [any(port in x.ports for x in self._requests.values()) for port in node.args]
        if any(kept) and not node.has_effect and may_overwrite_input(module):
            args = [cloned(x) if is_kept else x for x, is_kept in zip(args, kept, strict=True)]
        outer = {block: block.requests for block in self._requests}
        try:
            for block, request in self._requests.items():
                block.requests = request.inner.get(node.name, {})
            return outputs_of(node, module.__call__(*args, **kwargs))
        finally:
            for block, requests in outer.items():
                block.requests = requests

    def see(self, port: Port, value: Any) -> None:
        for request in self._requests.values():
            for seen in request.ports.get(port, ()):
                seen.append(_Snapshot(value))


def _find(module: nn.Module, address: str, block: _OpenCapture) -> tuple[_Request, Port]:
    """Follow a path down to its port, and leave a request with each flow on the way."""
    requests = block.requests
    while True:
        flow, address = _next_flow(module, address)
        if id(flow) not in requests:
            block.flows.append(flow)
        request, wiring = requests.setdefault(id(flow), _Request()), flow._graph
        scopes = prefixes_of(address)[:-1] if wiring.find_port(address) is None else []
        node = next((name for name in scopes if name in wiring.nodes), None)
        if node is not None:
            module = module_at(children_of(flow), wiring.nodes[node].path)
            address, requests = address[len(node) + 1 :], request.inner.setdefault(node, {})
        elif scopes and not isinstance(children_of(flow).get(scopes[0]), (Scope, type(None))):
            # A subclass's own child, which its forward calls outside of the graph
            module, address = children_of(flow)[scopes[0]], address[len(scopes[0]) + 1 :]
        else:
            return request, wiring.port(address)


def _next_flow(start: nn.Module, address: str) -> tuple[FlowBase, str]:
    """The first flow on a path, and the rest of the path."""
    module = unwrap(start)
    while not isinstance(module, FlowBase):
        name, dot, address = address.partition(".")
        children = children_of(module)
        if name not in children:
            raise FlowError(f"There is no module {name!r}. {suggest(name, children)}")
        if not dot:
            raise FlowError(
                f"{name!r} is a child of {kind_of(module)}, and only flows have ports. Name a port "
                "of a flow, or register a forward hook on that module."
            )
        module = unwrap(children[name])
    if _places(start, module, {}) > 1:
        raise FlowError(
            "That flow stands in several places of one module, whose calls of it can't be told "
            "apart. Pass the flow itself to `capture`, and read each value with .all()."
        )
    return module, address


def _places(module: Any, flow: FlowBase, known: dict[int, int]) -> int:
    """How often `flow` is found below `module`."""
    if module is flow:
        return 1
    if id(module) not in known:
        known[id(module)] = sum(_places(c, flow, known) for c in children_of(module).values())
    return known[id(module)]
