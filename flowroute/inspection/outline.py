"""The tree of parts that tables and pictures show, and each part's parameters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import nn

from .._modules import below
from ..experts.stacked import StackedExperts
from ..flow.base import parts_of
from ..flow.flow import Flow
from ..interop.pytorch import children_of, is_lazy, unwrap
from ..routing.routed import Routed, called_parts_of, control_flow_of, deciding_part_of

STRUCTURED = (Flow, Routed)

Sizes = dict[int, int]  # the elements of each parameter, by its id, so that a shared one is one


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


def count_parameters(root: Part, slots: Mapping[str, int]) -> dict[str, tuple[Sizes, Sizes]]:
    """All and the active ones, by path. `slots` has each switch's k, where a pass has found it."""
    always = _outside_of_branches(root.module)
    counted: dict[str, tuple[Sizes, Sizes]] = {}
    for part, _ in reversed(list(root.walk())):
        module = part.module
        own = {id(x): x.numel() for x in module.parameters() if not is_lazy(x)}
        below = {key for inner in part.parts for key in counted[inner.path][0]}
        used = part.parts
        if names := _alternatives(module):
            k = slots.get(part.path) or getattr(deciding_part_of(module), "k", 1)  # type: ignore[arg-type]
            branches = [inner for inner in used if inner.name in names]
            if isinstance(stacked := branches[0].module, StackedExperts):
                whole, n = counted[branches[0].path][0], stacked.n_experts
                share = {key: size * min(k, n) // n for key, size in whole.items()}
                counted[branches[0].path] = whole, share
            extra = {
                x.path: sum(n for key, n in counted[x.path][1].items() if key not in always)
                for x in branches
            }
            idle = set(sorted(extra, key=extra.__getitem__)[:-k])
            used = [inner for inner in used if inner.path not in idle]
        active = {key: size for key, size in own.items() if key not in below}
        for inner in used:
            active |= {key: max(x, active.get(key, 0)) for key, x in counted[inner.path][1].items()}
        counted[part.path] = own, active
    return counted


def _alternatives(module: nn.Module) -> set[str]:
    """The paths of the parts that a row chooses among. Stacked experts are one such part."""
    if not isinstance(module, Routed) or control_flow_of(module) != "switch":
        return set()
    return set(called_parts_of(module)) or {"branches"}


def _outside_of_branches(model: nn.Module) -> set[int]:
    found: set[int] = set()
    stack = [model]
    while stack:
        module = unwrap(stack.pop())
        found.update(map(id, module.parameters(recurse=False)))
        skipped = {path.partition(".")[0] for path in _alternatives(module)}
        stack += [
            x for name, x in children_of(module).items() if x is not None and name not in skipped
        ]
    return found
