"""Putting one node in the place of a match, with all of its edges."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from .._modules import below
from ..errors import FlowError, count_of, locate
from ..flow import names, signatures
from ..flow.builder import FlowBuilder
from ..flow.editor import Editor, commit, feeds_of, is_name_taken, replace_nodes
from ..flow.flow import Flow, wiring_of
from ..flow.in_place import returns_new_tensor
from ..graph.wiring import Node, Port
from ..interop.pytorch import unwrap
from .matches import Match
from .sites import Site

_RETURN_TUPLES = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention, nn.AdaptiveLogSoftmaxWithLoss)


class Contraction:
    """One graph, in which some matches have each become a node."""

    def __init__(self, matches: list[Match]) -> None:
        self._groups: dict[str, list[str]] = {}
        # A path back into a match stays within the run of matches that interleave with it.
        self._horizons: dict[Match, list[int]] = {}
        horizon = [-1]
        for match in matches:
            first, last = (match._site.positions[match._names[end]] for end in (0, -1))
            horizon = horizon if first <= horizon[0] else [last]
            horizon[0] = max(horizon[0], last)
            self._horizons[match] = horizon

    def add(self, match: Match) -> None:
        self._groups |= dict.fromkeys(match._names, match._names)

    def makes_cycle(self, match: Match) -> bool:
        """Whether a path would leave the match and come back through an added match."""
        horizon = self._horizons[match][0]
        return match._site.way_back(set(match._names), horizon, self._groups) is not None


def splice(site: Site, replacements: Mapping[Match, nn.Module], name: str | None) -> None:
    """Edit the site's flow. The caller holds its edit lock."""
    splicer = _Splicer(site, None if site.has_slots else name)
    for match, module in replacements.items():
        try:
            splicer.replace(match, module)
        except FlowError as error:
            locate(error, replacement_of(match))
            raise
    try:
        commit(splicer.editor, check=False)
    except FlowError as error:
        locate(error, replacement_of(*replacements))
        raise


def replacement_of(first: Match, *others: Match) -> str:
    return f"the replacement of {first}" + f" and {len(others)} more" * bool(others)


class _Splicer:
    def __init__(self, site: Site, name: str | None) -> None:
        self._site, self._name = site, name
        self.editor = Editor(site.flow)
        self._suffixes: dict[str, int] = {}

    def replace(self, match: Match, module: nn.Module) -> None:
        old = [self._site.wiring.nodes[x] for x in match._names]
        # A match next to this one may have been replaced, and its ports with it.
        now = {port: feeds_of(self.editor, x.name)[slot] for x in old for slot, port in x.feeds}
        args = tuple(self._none if x is None else now.get(x, x) for x in match._args)
        kwargs = tuple((keyword, now[port]) for keyword, port in match._kwargs)
        if len(dict(kwargs)) < len(kwargs):
            raise FlowError("Two ports come in under one keyword. Make them inputs of the pattern.")
        name, outputs = self._name_for(old[0].name), _output_names(match, module)
        is_wire = _is_wire(module) and not self._site.has_slots
        if outputs is not None and self._site.has_slots:
            # These have no ports, so something else must take the value out of the dict.
            module, outputs = FlowBuilder().through(module, outputs=outputs).build(), None
        node = Node(name, args, kwargs, outputs, has_effect=any(x.has_effect for x in old))
        signatures.check(node, module, ())
        new = _wired_through(module, node) if is_wire else module
        replace_nodes(self.editor, match._names, node, new, match._results)

    @functools.cached_property
    def _none(self) -> Port:
        """For an input of the pattern that a match has no use for."""
        name = names.free("none", self._is_taken, {})
        self.editor.add_constant(name, None)
        return Port(name)

    def _name_for(self, first: str) -> str:
        if self._name is None:
            return first
        scope, _, _ = first.rpartition(".")
        wanted = below(scope, self._name)
        return names.free(
            wanted, lambda path: path != first and self._is_taken(path), self._suffixes
        )

    def _is_taken(self, path: str) -> bool:
        return is_name_taken(self.editor, path)


def _is_wire(module: nn.Module) -> bool:
    return type(module) is Flow and not wiring_of(module).nodes and not wiring_of(module).values


def _wired_through(flow: Any, node: Node) -> list[Port]:
    wiring = wiring_of(flow)
    given = dict(zip(wiring.inputs, node.args, strict=False)) | dict(node.kwargs)
    for port in wiring.results:
        if port.owner not in given:
            raise FlowError(f"It returns its input {port.owner!r}, which the match does not feed.")
    return [given[port.owner] for port in wiring.results]


def _output_names(match: Match, module: nn.Module) -> tuple[str, ...] | None:
    needed, module = match._results, unwrap(module)
    remedy = f"Return {count_of(len(needed), 'value')}, for {', '.join(map(repr, match.outputs))}."
    if isinstance(module, Flow) and type(module).forward is Flow.forward:
        wiring = wiring_of(module)
        if wiring.outputs or not wiring.results or _is_wire(module):
            if len(wiring.results) != len(needed):
                raise FlowError(f"It has {count_of(len(wiring.results), 'output')}. {remedy}")
            keys = [names.port_name(key, "a replacement's output") for key in wiring.outputs]
            declared = [name for name in match._output_names if isinstance(name, str)]
            by_name = sorted(declared) == sorted(keys) and not _is_wire(module)
            return tuple(declared if by_name else keys) or None
        (result,) = wiring.results
        if result.name is None and result.owner in wiring.nodes:
            module = module.graph.nodes[result.owner].module
    module = _last_layer(module)
    is_single = (
        returns_new_tensor(module) or isinstance(module, nn.Identity)
    ) and not _gives_tuple(module)
    if len(needed) > 1 and is_single:
        raise FlowError(f"It returns one value. {remedy}")
    old = _last_layer(match._site.module_of(needed[0].owner)) if needed else module
    if (
        len(needed) == 1
        and _gives_tuple(module)
        and returns_new_tensor(old)
        and not _gives_tuple(old)
    ):
        raise FlowError(f"It returns a tuple. {remedy}")
    node = match._site.wiring.nodes[needed[0].owner] if needed else None
    if node is None or node.writes == needed:
        return None if node is None or is_single else node.outputs
    return tuple(map(str, range(len(needed)))) if len(needed) > 1 else None


def _last_layer(module: nn.Module) -> nn.Module:
    while type(module) is nn.Sequential and len(module):
        module = unwrap(module[-1])
    return module


def _gives_tuple(module: nn.Module) -> bool:
    return isinstance(module, _RETURN_TUPLES) or getattr(module, "return_indices", False)
