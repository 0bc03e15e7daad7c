"""The modules that a module calls, as far as its structure tells."""

from collections.abc import Iterator

from torch import nn

from ..interop.pytorch import children_of, unwrap
from .base import FlowBase
from .members import module_at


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
