"""Which nodes need a copy of their input, so that working in place spoils no other reader's."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._torch import children_of
from ..graph.graph import Graph, Port, reads, results, writes
from .merge import Merge

# These can return their input, or a view of it, where torch's other layers make a new tensor.
_PASS_THROUGH = (
    nn.Sequential,
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def nodes_that_need_copies(graph: Graph, children: Mapping[str, Any]) -> list[str]:
    """The nodes that may overwrite memory which another reader, or a later call, also sees."""
    nodes = [graph._nodes[name] for name in graph.topological_order()]
    readers = Counter([*(port for node in nodes for port in reads(node)), *results(graph)])
    shared = {port for port, count in readers.items() if count > 1}
    shared |= {Port(name) for name in graph._values}
    shared |= {Port(declared.name) for declared in graph._inputs if declared.default_buffer}
    overwrites: dict[int, bool] = {}
    needy = []
    for node in nodes:
        module = children.get(node.name)
        if not shared.isdisjoint(node._args):
            if id(module) not in overwrites:
                overwrites[id(module)] = _may_overwrite_input(module)
            if overwrites[id(module)]:
                needy.append(node.name)
        if not shared.isdisjoint(reads(node)) and not _returns_new_tensor(module):
            shared.update(writes(node))
    return needy


def are_alike(old: Any, new: Any) -> bool:
    """Whether one module can take another's place and leave `nodes_that_need_copies` as it is."""
    return all(trait(old) == trait(new) for trait in (_may_overwrite_input, _returns_new_tensor))


def _may_overwrite_input(module: Any) -> bool:
    """Whether the input may reach a layer that has `inplace=True`."""
    seen: set[int] = set()
    stack = [module]
    while stack:
        module = stack.pop()
        if not isinstance(module, nn.Module) or id(module) in seen:
            continue
        seen.add(id(module))
        if vars(module).get("inplace"):
            return True
        for child in children_of(module).values():
            stack.append(child)
            if type(module) is nn.Sequential and _returns_new_tensor(child):
                break  # later layers never see the input
    return False


def _returns_new_tensor(layer: Any) -> bool:
    """True of most of torch's own layers. Of a user's module we can't know."""
    known = isinstance(layer, Merge) or type(layer).__module__.startswith("torch.nn.modules.")
    return known and not isinstance(layer, _PASS_THROUGH) and not vars(layer).get("inplace")
