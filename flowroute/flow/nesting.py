"""The limits on how deep and how large a flow may be."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from ..errors import FlowError
from ..interop.pytorch import children_of

# A call, a deep copy and a pickle each take several Python frames per level, of 1,000 in all.
MAX_DEPTH = 128
# Shapes, summaries and pictures visit a shared module at each of its places.
MAX_PLACES = 1_000_000


class Extent(NamedTuple):
    depth: int  # levels of modules, its own included
    places: int  # modules, with a shared one counted wherever it is used


def check(
    module: nn.Module, *, place: str = "", inside: nn.Module | None = None, limit: int = MAX_DEPTH
) -> Extent:
    """Refuse a module that contains itself, or the flow that it is to go `inside`, at `place`."""
    known: dict[int, Extent] = {}
    above = len(place.split(".")) if place else 0
    stack: list[tuple[str, Any, Iterator[Any]]] = []
    open_ids = {id(inside)}

    def enter(name: str, child: Any) -> None:
        stack.append((name, child, iter(children_of(child).items())))
        if id(child) in open_ids:
            path = ".".join(name for name, _, _ in stack if name)
            raise FlowError(
                f"The flow would contain itself, or a module that contains itself, at {path!r}. "
                "Use a copy.deepcopy of it, or a Loop to repeat it."
            )
        open_ids.add(id(child))
        _check_depth(above + len(stack), limit)

    enter(place, module)
    while stack:
        _, parent, children = stack[-1]
        for name, child in children:
            if child is not None and id(child) not in known:
                enter(name, child)
                break
        else:
            below = [known[id(c)] for c in children_of(parent).values() if c is not None]
            depth = 1 + max((extent.depth for extent in below), default=0)
            known[id(parent)] = Extent(depth, 1 + sum(extent.places for extent in below))
            open_ids.remove(id(stack.pop()[1]))
    _check_depth(above + known[id(module)].depth, limit)
    return known[id(module)]


def _check_depth(depth: int, limit: int) -> None:
    if depth > limit:
        raise FlowError(
            f"Modules are nested more than {MAX_DEPTH} levels deep, which is the limit for a "
            "flow. Chain them in one builder, in place of wrapping each in the next."
        )


def require_inspectable(module: nn.Module) -> Extent:
    extent = check(module, limit=MAX_DEPTH + 1)  # the deepest switches, and a layer inside them
    if extent.places > MAX_PLACES:
        raise FlowError(
            f"The flow uses modules in {extent.places:,} places, and the limit for inspecting it "
            f"is {MAX_PLACES:,}. Inspect one of its parts."
        )
    return extent


def too_deep_to_inspect() -> FlowError:
    return FlowError(
        "Inspecting this model takes more than Python's recursion limit. Inspect one of its parts, "
        "or raise the limit with sys.setrecursionlimit."
    )
