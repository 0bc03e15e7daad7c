"""What the parts of this package know of a flow, so that none of them has to import `Flow`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import FlowError
from ..graph.wiring import Wiring
from ..interop.pytorch import children_of, unwrap
from ..interop.transformers import RestoresMissing
from .codegen import Program
from .members import member_at, module_at


class EditLock:
    """Lets one thread at a time edit a flow. A copy of the lock is a new lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_held = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._is_held:
                raise FlowError("This flow is already being edited here. Use the outer `with`.")
            try:
                self._is_held = True
                yield
            finally:
                self._is_held = False

    def __reduce__(self) -> tuple[Any, ...]:
        return EditLock, ()


class FlowBase(RestoresMissing):
    """The state of a `Flow`, which is the only subclass."""

    _graph: Wiring
    _copying: list[str]  # the nodes that get copies of their arguments, as they work in place
    _program: Program
    _edit_lock: EditLock

    def _layers_on_input(self) -> list[Any]:
        """In the order of their calls. Empty if a layer might read anything but the one input."""
        graph = self._graph
        if len(graph.inputs) != 1 or graph.values or not runs_only_its_graph(self):
            return []
        return [member_at(self, node.path) for node in graph.nodes.values()]


def runs_only_its_graph(module: object) -> bool:
    """Whether the module is a flow whose `forward` is `Flow.forward`, and not an override."""
    if not isinstance(module, FlowBase) or "forward" in vars(module):
        return False
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return FlowBase in owner.__bases__


def parts_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A flow's nodes as they run, or else the children, with lists and dicts of them spread out."""
    children = children_of(module)
    if isinstance(module, FlowBase):
        yield from ((n.name, unwrap(module_at(children, n.path))) for n in module._graph.order)
        return
    for name, child in children.items():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from ((f"{name}.{inner}", part) for inner, part in parts_of(child))
        elif child is not None:
            yield name, unwrap(child)
