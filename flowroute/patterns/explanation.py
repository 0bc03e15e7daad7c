"""`explain`."""

import itertools
from typing import Any

from torch import nn

from ..errors import FlowError, suggest
from .goals import Matcher, Move
from .language import Pattern, require_pattern
from .matches import Found, by_site, fault_of
from .owners import REACHED
from .sites import ModelGraphs, Site

_MOST_ENDS = 200  # how many nodes downstream are tried as the end of a match
_NEEDS = ", where the pattern needs "
_MOST_STEPS = 50_000


def explain(
    flow: nn.Module, pattern: Pattern, node: str, *, example: Any = None, trace: bool = False
) -> str:
    """Why no match holds this node: how far the best try came, and what stopped it.

    >>> from flowroute import patterns as P
    >>> model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    >>> print(P.explain(model, P.seq(P.op(nn.Linear), P.op(nn.ReLU)), "0"))
    No match at '0'. After '0': '1' is Tanh, where the pattern needs ReLU.
    """
    require_pattern(pattern)
    model = ModelGraphs(flow, example, nested=True, trace=trace)
    nodes = {site.label(name): (site, name) for site in model.sites for name in site.wiring.nodes}
    if not isinstance(node, str) or node not in nodes:
        raise FlowError(f"There is no node {node!r}. {suggest(node, nodes)}")
    matches = [match for _, found in by_site(model, pattern, lambda x: x) for match in found]
    for match in matches:
        if node in match.nodes:
            return f"The pattern matches at {node!r}: {match}."
    if any(node in match.nodes for match in model.reached):
        return f"No match at {node!r}. It fits, but {REACHED}."
    return f"No match at {node!r}. {_BestAttempt(*nodes[node], pattern).reason(matches)}."


class _BestAttempt:
    """Tries to match through one node, from its input and from each end, and keeps the best try."""

    def __init__(self, site: Site, name: str, pattern: Pattern) -> None:
        self._site, self._name, self._matcher = site, name, Matcher(site, pattern)
        self._matcher.complain = self._note
        self._trail: Any = None
        self._length, self._holds_node = 0, False
        self._best: tuple[tuple[int, bool], Any, str] = (
            (-1, False),
            None,
            "The pattern has no place for it",
        )

    def reason(self, matches: list[Any]) -> str:
        stack: list[Any] = [(0, False, (x, None)) for x in reversed(self._starts())]
        seen = set()
        for _ in range(_MOST_STEPS):
            if not stack:
                break
            self._length, self._holds_node, self._trail = stack.pop()
            state = self._trail[0].state
            if not state.goals and self._holds_node:
                found = Found.along(self._trail)
                fault = fault_of(found, self._site)
                if fault is None:
                    return self._overlap(found, matches)
                self._note("", fault)
            for move in reversed(self._matcher.moves(state) if state.goals else []):
                length = self._length + (move.taken is not None)
                holds = self._holds_node or (
                    move.taken is not None and move.taken.node == self._name
                )
                if (move.state, length, holds) not in seen:
                    seen.add((move.state, length, holds))
                    stack.append((length, holds, (move, self._trail)))
        _, trail, why = self._best
        names = sorted(
            (x.node for x in Found.along(trail).taken), key=self._site.positions.__getitem__
        )
        shown = ", ".join(repr(self._site.label(name)) for name in names[:8])
        return (
            f"After {shown}{', ...' * (len(names) > 8)}: {why}"
            if names
            else why[0].upper() + why[1:]
        )

    def _starts(self) -> list[Move]:
        wiring, matcher = self._site.wiring, self._matcher
        node, ends = wiring.nodes[self._name], {self._name: None}
        queue = [self._name]
        for name in itertools.islice(queue, _MOST_ENDS):
            later = [other for other in wiring.followers.get(name, []) if other not in ends]
            ends |= dict.fromkeys(later)
            queue += later
        starts = [matcher.start("input", port) for port in node.reads if matcher.pattern._inputs]
        starts += [
            matcher.start("output", x)
            for end in queue[:_MOST_ENDS]
            for x in wiring.nodes[end].writes
        ]
        return [start for start in starts if start is not None]

    def _note(self, node: str, why: str) -> None:
        is_relevant = self._holds_node or node == self._name or self._trail is None
        # That a node is of another kind says least: it is true of every way but the intended one.
        found, mismatch, needed = why.partition(_NEEDS)
        rank, (best, _, before) = (self._length, not mismatch), self._best
        if is_relevant and rank > best:
            self._best = rank, self._trail, why
        elif is_relevant and rank == best and before.startswith(found + _NEEDS):
            kinds = dict.fromkeys(
                [*before.partition(_NEEDS)[2].split(" or "), *needed.split(" or ")]
            )
            self._best = rank, self._best[1], found + _NEEDS + " or ".join(kinds)

    def _overlap(self, found: Found, matches: list[Any]) -> str:
        nodes = {self._site.label(taken.node) for taken in found.taken}
        inside = (x for x in matches if any(self._site.path.startswith(n) for n in x.nodes))
        winner = next((x for x in matches if nodes & set(x.nodes)), None) or next(inside, "another")
        return f"It fits, but would overlap {winner}, which is longer or earlier"
