"""The tree of parts that tables and pictures show."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .._modules import below
from ..flow.base import parts_of
from ..flow.flow import Flow
from ..interop.pytorch import unwrap
from ..routing.routed import Routed

STRUCTURED = (Flow, Routed)


@dataclass(frozen=True, slots=True)
class Part:
    """A module at one of its places. It has `parts` if it is or holds a flow or a routed module."""

    name: str  # in the part above it
    path: str
    module: nn.Module
    parts: list["Part"]

    def walk(self, depth: int = 0) -> Iterator[tuple["Part", int]]:
        """It and all below it, each with its depth, as they stand in a table."""
        stack = [(self, depth)]
        while stack:
            part, depth = stack.pop()
            yield part, depth
            stack += [(inner, depth + 1) for inner in reversed(part.parts)]


def outline(model: nn.Module) -> Part:
    return _part("", "", unwrap(model))


def _part(name: str, path: str, module: nn.Module) -> Part:
    parts = [_part(inner, below(path, inner), child) for inner, child in parts_of(module)]
    holds_ours = any(part.parts or isinstance(part.module, STRUCTURED) for part in parts)
    is_open = not path or holds_ours or isinstance(module, STRUCTURED)
    return Part(name, path, module, parts if is_open else [])
