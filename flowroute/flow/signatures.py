"""Whether a node's module can take the inputs that an edit has left it with."""

import inspect
from collections.abc import Collection

from torch import nn

from .._callables import accepts, callee_of
from .._traced import Call
from ..errors import FlowError, count_of
from ..graph.rewiring import refuse_unconnected
from ..graph.wiring import Node
from .base import runs_only_its_graph
from .merge import Merge

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def require_keyword(name: str, module: nn.Module, keyword: str) -> None:
    parameters = _parameters(module) or []
    is_first = any(p.name == keyword and p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters[:1])
    if not is_first and not accepts(module, keyword, if_unknown=True):
        known = [p.name for p in parameters if p.kind not in (*_VARIADIC, p.POSITIONAL_ONLY)]
        choices = f", or one of {', '.join(map(repr, known))}" if known else ""
        raise FlowError(
            f"Node {name!r} has no input {keyword!r}. Use a number, as in '{name}:0'{choices}."
        )


def check(node: Node, module: nn.Module, vacated: Collection[int]) -> None:
    """`vacated` has the positions that were connected, and no longer are."""
    count, keywords = len(node.args), dict(node.kwargs)
    for keyword in keywords:
        require_keyword(node.name, module, keyword)
    parameters = _parameters(module)
    is_variadic = parameters is None or any(p.kind == p.VAR_POSITIONAL for p in parameters)
    if isinstance(module, Merge):
        refuse_unconnected(node.name, range(count, 2))
    elif is_variadic:  # we can't tell how many it needs, so it needs as many as it had
        refuse_unconnected(node.name, sorted(vacated) or ([] if node.reads else [0]))
    positional = [p for p in parameters or [] if p.kind in _POSITIONAL]
    if count > len(positional) and not is_variadic:
        raise FlowError(
            f"Node {node.name!r} has no input {len(positional)}: its module takes "
            f"{count_of(len(positional), 'positional argument')}. Disconnect the others."
        )
    for position, parameter in enumerate(positional[:count]):
        if parameter.name in keywords and parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            raise FlowError(
                f"Inputs '{node.name}:{position}' and '{node.name}:{parameter.name}' are the same "
                "one, so it has two producers. Disconnect one of them."
            )
    unfed = [(at, p) for at, p in enumerate(parameters or []) if at >= min(count, len(positional))]
    refuse_unconnected(
        node.name,
        (
            position if p.kind in _POSITIONAL else p.name
            for position, p in unfed
            if p.default is p.empty and p.kind not in _VARIADIC and p.name not in keywords
        ),
    )


def _parameters(module: nn.Module) -> list[inspect.Parameter] | None:
    """None for a built-in that has no signature."""
    if isinstance(module, Call):
        return [inspect.Parameter(f"_{i}", _POSITIONAL[0]) for i in range(module.count_arguments())]
    callee = callee_of(module)
    if runs_only_its_graph(callee):
        return [
            inspect.Parameter(
                name, _POSITIONAL[1], default=inspect.Parameter.empty if x.is_required else None
            )
            for name, x in callee._graph.inputs.items()
        ]
    try:
        signature = inspect.signature(callee.forward if isinstance(callee, nn.Module) else callee)
    except (TypeError, ValueError):
        return None
    bound = getattr(getattr(module, "function", None), "keywords", {})  # of a partial
    parameters = signature.parameters.values()
    return [
        p.replace(default=None) if p.name in bound and p.kind not in _VARIADIC else p
        for p in parameters
    ]
