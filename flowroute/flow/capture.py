"""`capture`: the values of ports, from an ordinary call."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks import opened
from .._torch import children_of, unwrap, version_of
from ..errors import FlowError, MissingKeyError, kind_of, locate, suggest
from ..graph.wiring import Port
from ..routing.streams import flatten, unflatten
from . import taps
from .flow import Flow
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
    """The latest value of each port that has had one."""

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


@contextlib.contextmanager
def capture(model: nn.Module, *ports: str) -> Iterator[Captured]:
    """Keep the values of `ports` from the calls of `model` in this block and this thread.

    A port of a nested flow is that flow's module path, a dot, and the port. The values are those
    that the graph used, so gradients flow through them.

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
    captured, session = Captured(ports), taps.Session({}, [])
    for address, seen in captured._seen.items():
        try:
            tap, port = _find(model, address, session)
        except FlowError as error:
            locate(error, f"the path {address!r}")
            raise
        tap.ports.setdefault(port, []).append(lambda x, seen=seen: seen.append(_Snapshot(x)))  # type: ignore[misc]
    with opened(session, taps.OPEN):
        yield captured


def _find(module: nn.Module, address: str, session: taps.Session) -> tuple[taps.Tap, Port]:
    """Follow a path down to its port, and leave a tap in each flow on the way."""
    reachable = session.reachable
    while True:
        flow, address = _next_flow(module, address)
        if id(flow) not in reachable:
            session.flows.append(flow)
        tap, wiring = reachable.setdefault(id(flow), taps.Tap()), flow._graph
        scopes = prefixes_of(address)[:-1] if wiring.find_port(address) is None else []
        node = next((name for name in scopes if name in wiring.nodes), None)
        if node is not None:
            module = module_at(children_of(flow), wiring.nodes[node].path)
            address, reachable = address[len(node) + 1 :], tap.inner.setdefault(node, {})
        elif scopes and not isinstance(children_of(flow).get(scopes[0]), (Scope, type(None))):
            # A subclass's own child, which its forward calls outside of the graph
            module, address = children_of(flow)[scopes[0]], address[len(scopes[0]) + 1 :]
        else:
            return tap, wiring.port(address)


def _next_flow(start: nn.Module, address: str) -> tuple[Flow, str]:
    """The first flow on a path, and the rest of the path."""
    module = unwrap(start)
    while not isinstance(module, Flow):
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


def _places(module: Any, flow: Flow, known: dict[int, int]) -> int:
    """How often `flow` is found below `module`."""
    if module is flow:
        return 1
    if id(module) not in known:
        known[id(module)] = sum(_places(c, flow, known) for c in children_of(module).values())
    return known[id(module)]
