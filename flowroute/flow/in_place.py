"""Which nodes need a copy of their input, so that working in place spoils no other reader's."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._callables import function_of
from .._traced import Call
from ..graph.wiring import Port, Wiring
from ..interop.pytorch import children_of
from .members import module_at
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


# The same for functions, which a traced model is full of.
_MAKE_NEW = (
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul, operator.neg),
    *(torch.add, torch.mul, torch.matmul, torch.cat, torch.stack, torch.clone),
)
AUGMENTED = (
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ifloordiv),
    *(operator.imod, operator.ipow, operator.iand, operator.ior, operator.ixor),
)


def nodes_that_need_copies(
    wiring: Wiring, children: Mapping[str, Any], *, spare_inputs: bool = False
) -> list[str]:
    """The nodes that may overwrite memory which another reader, or a later call, also sees.

    After a change, `spare_inputs`: a flow around this one has planned by what it did before.
    """
    shared = {port for port, count in wiring.count_reads().items() if count > 1}
    shared |= {Port(name) for name in wiring.values}
    shared |= {
        Port(name)
        for name, declared in wiring.inputs.items()
        if spare_inputs or declared.default_buffer
    }
    overwrites: dict[int, bool] = {}
    needy = []
    for node in wiring.order:
        module = module_at(children, node.path)
        is_augmented = function_of(module) in AUGMENTED  # `a += b` only reads b
        if not node.has_effect and not shared.isdisjoint(node.args[: 1 if is_augmented else None]):
            if id(module) not in overwrites:
                overwrites[id(module)] = may_overwrite_input(module)
            if overwrites[id(module)]:
                needy.append(node.name)
        aliased = node.args[:1] if is_augmented else node.reads
        if not shared.isdisjoint(aliased) and not returns_new_tensor(module):
            shared.update(node.writes)
    return needy


def are_alike(old: Any, new: Any) -> bool:
    """Whether one module can take another's place and leave `nodes_that_need_copies` as it is."""
    return all(trait(old) == trait(new) for trait in (may_overwrite_input, returns_new_tensor))


def may_overwrite_input(module: Any) -> bool:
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
            if type(module) is nn.Sequential and returns_new_tensor(child):
                break  # later layers never see the input
    return False


def returns_new_tensor(layer: Any) -> bool:
    """True of most of torch's own layers. Of a user's module we can't know."""
    if isinstance(layer, Call):
        return layer.function in _MAKE_NEW and not layer.inplace
    known = isinstance(layer, Merge) or type(layer).__module__.startswith("torch.nn.modules.")
    return known and not isinstance(layer, _PASS_THROUGH) and not vars(layer).get("inplace")
