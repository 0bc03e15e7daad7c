"""How the values of ports reach the captures that are open, while the flow keeps nothing."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

from .._frames import never_a_start
from .._torch import in_backward, never_compiled, unwrap
from ..graph.wiring import Node, Port
from ..routing.streams import cloned
from .in_place import may_overwrite_input
from .interpreter import Interpreter, bind


class Tap:
    """What one capture wants of a flow, at one place in the model."""

    def __init__(self) -> None:
        self.ports: dict[Port, list[Callable[[Any], None]]] = {}
        # By node, and then by the id of a flow that is that node's module, or inside it
        self.inner: dict[str, dict[int, Tap]] = {}


class Session:
    """One open capture. A flow may stand in several places, so this follows the calls down."""

    def __init__(self, taps: dict[int, Tap], flows: list[nn.Module]) -> None:
        self.flows = flows  # all that have a tap
        self.reachable = taps  # from the node that is running, by the id of the flow
        self.thread = threading.get_ident()


OPEN: list[Session] = []  # not thread-local, so that asking costs a flow next to nothing


@never_a_start
def concern(flow: nn.Module) -> bool:
    """Whether any capture has a tap in this flow. Others run as ever, compiled or not."""
    for session in OPEN:
        for other in session.flows:
            if id(other) == id(flow):  # Dynamo guards on `id`, and not on `is`
                return True
    return False


@never_compiled
def run(flow: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sessions = [session for session in OPEN if session.thread == threading.get_ident()]
    # In a backward pass, a checkpoint repeats a call that we have seen.
    return _Tapped(flow, [] if in_backward() else sessions).run(bind(flow, args, kwargs))


class _Tapped(Interpreter):
    def __init__(self, flow: Any, sessions: list[Session]) -> None:
        super().__init__(flow)
        self._taps = [(s, s.reachable.get(id(unwrap(flow))) or Tap()) for s in sessions]

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tapped = {port for port in node.args for _, tap in self._taps if port in tap.ports}
        if tapped and not node.has_effect and may_overwrite_input(module):
            args = [
                cloned(x) if port in tapped else x for port, x in zip(node.args, args, strict=True)
            ]
        outer = [session.reachable for session, _ in self._taps]
        for session, tap in self._taps:
            session.reachable = tap.inner.get(node.name, {})
        try:
            return module(*args, **kwargs)
        finally:
            for (session, _), reachable in zip(self._taps, outer, strict=True):
                session.reachable = reachable

    def see(self, port: Port, value: Any) -> None:
        for _, tap in self._taps:
            for keep in tap.ports.get(port, ()):
                keep(value)
