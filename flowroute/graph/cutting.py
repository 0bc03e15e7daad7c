"""The part of a graph that lies between given ports."""

import dataclasses
from collections.abc import Mapping

from ..errors import FlowError
from .wiring import Input, Port, Wiring


def cut(
    wiring: Wiring, inputs: Mapping[str, Port], result: Port | Mapping[str, Port], checks: set[str]
) -> Wiring:
    """`inputs` has the ports to start from, by the names that they get as inputs.

    The nodes in `checks` stay if the cut can compute what they read.
    """
    renamed = {port: Port(name) for name, port in inputs.items()}
    if len(renamed) < len(inputs):
        raise FlowError("Two of the inputs are the same port. Name each once.")
    results = [result] if isinstance(result, Port) else list(result.values())
    kept = _with_effects(wiring, wiring.needed_for(results, renamed), renamed, checks)

    declared = {name: _as_input(wiring, name, port) for name, port in inputs.items()}
    for name in declared.keys() & kept:
        raise FlowError(
            f"The cut holds {name!r}, so an input can't have that name. Name the inputs with a "
            "dict: {'name': port}."
        )
    for name in (name for name in wiring.inputs if name in kept):
        if wiring.inputs[name].is_required:
            raise FlowError(
                f"The outputs also depend on the input {name!r}, by a path around the ports that "
                "were given. Add it, or a port on that path, to the inputs."
            )
        declared[name] = wiring.inputs[name]

    def moved(port: Port) -> Port:
        return renamed.get(port, port)

    nodes = {x.name: x.rewired(renamed, kept) for x in wiring.order if x.name in kept}
    tags = {
        name: moved(port)
        for name, port in wiring.tags.items()
        if name not in declared and (port in renamed or port.owner in kept)
    }
    values = {name: path for name, path in wiring.values.items() if name in kept}
    if isinstance(result, Port):
        return Wiring(declared, values, nodes, tags, stream=moved(result))
    return Wiring(declared, values, nodes, tags, {name: moved(p) for name, p in result.items()})


def _with_effects(
    wiring: Wiring, kept: set[str], given: Mapping[Port, Port], checks: set[str]
) -> set[str]:
    """Add the nodes that overwrite or check a value of the cut before its last node has run."""
    inside, effects = set(kept), list[Port]()
    at_hand = {*kept, *wiring.values, *(k for k, x in wiring.inputs.items() if not x.is_required)}
    last = max((step for step, node in enumerate(wiring.order) if node.name in kept), default=0)
    for node in wiring.order[:last]:
        if all(port in given or port.owner in at_hand for port in node.reads):
            at_hand.add(node.name)
        first = next(iter(node.reads), None)
        if node.name in checks:
            effects += node.writes if node.name in at_hand else []
        elif first is not None and (first in given or first.owner in inside):
            inside.add(node.name)  # it may be a view
            effects += node.writes if node.has_effect else []
    return kept | wiring.needed_for(effects, given)


def _as_input(wiring: Wiring, name: str, port: Port) -> Input:
    """One of the flow's own inputs keeps what it declares."""
    if port.owner in wiring.inputs:
        return dataclasses.replace(wiring.inputs[port.owner], name=name)
    return Input(name)
