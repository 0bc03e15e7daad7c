"""The longest matches of a pattern in one graph that don't overlap."""

import heapq
import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from ..errors import FlowError
from ..graph.wiring import Port
from .goals import Mark, Matcher, Move, State, Taken
from .language import Pattern
from .sites import Site

# Steps of the search. Ordinary patterns take under a hundred for each node.
_STEPS_PER_NODE, _STEPS_BESIDES = 2_000, 20_000


@dataclass
class Found:
    """A match, as the moves that made it left it."""

    taken: list[Taken] = field(default_factory=list)
    marks: list[tuple[Mark, Port]] = field(default_factory=list)

    @classmethod
    def along(cls, trail: Any) -> "Found":
        """A trail is a move, and the trail before it."""
        found = cls()
        while trail is not None:
            move, trail = trail
            found.taken += [] if move.taken is None else [move.taken]
            found.marks += move.marks
        return found

    def ports(self, role: str) -> list[Port]:
        return [port for mark, port in sorted(self.marks, key=lambda x: x[0]) if mark.role == role]


def fault_of(found: Found, site: Site) -> str | None:
    """Why these nodes are no match, although each fits its op."""
    by_node = {taken.node: taken for taken in found.taken}
    if not by_node or len(by_node) < len(found.taken):
        return "two ops would be the same node" if by_node else "the match would be empty"
    exits = {port.owner for port in found.ports("output")}
    opened = {*found.ports("input"), *found.ports("open")}
    for name, taken in by_node.items():
        for port in site.wiring.nodes[name].writes:
            uses = [(by_node.get(user), user, slot) for user, slot in site.uses(port)]
            for reader, user, slot in uses:
                if reader is None and name not in exits and not taken.test.outside_uses:
                    return site.leak(port, user, slot)
                if (
                    reader is not None
                    and slot not in reader.slots
                    and not reader.test.inside_inputs
                ):
                    return site.leak(port, user, slot)
            if port in opened and not any(x and x.test.inside_inputs for x, _, _ in uses):
                return (
                    f"an input of the pattern would be {site.label(port)!r}, from inside the match"
                )
    return site.why_not_one_node(by_node)


class Search:
    def __init__(self, site: Site, pattern: Pattern) -> None:
        self._site, self._matcher = site, Matcher(site, pattern)
        # By state: the most nodes that may still be matched, or None; and the moves that lead on.
        self._most: dict[State, int | None] = {}
        self._moves: dict[State, list[Move]] = {}
        n_nodes = len(site.wiring.nodes)
        self._steps = _STEPS_BESIDES + min(_STEPS_PER_NODE, 100 + 10 * n_nodes) * n_nodes

    def matches(self) -> list[Found]:
        """The longest first, and of equally long ones, the one that ends earliest."""
        queue: list[tuple[int, int, Move]] = []
        for number, port in enumerate(self._site.ports()):
            start = self._matcher.start("output", port)
            most = None if start is None else self._bound(start.state)
            queue += [(-most, number, start)] if start is not None and most else []
        heapq.heapify(queue)
        chosen, used = [], set[str]()
        while queue:
            hoped, number, start = heapq.heappop(queue)
            found = self._longest(start, used)
            if found is not None and len(found.taken) < -hoped:
                heapq.heappush(queue, (-len(found.taken), number, start))
            elif found is not None:
                chosen.append(found)
                used.update(taken.node for taken in found.taken)
                # Its output may be no node of its own, so the same start may give another.
                heapq.heappush(queue, (hoped, number, start))
        return chosen

    def _longest(self, start: Move, used: Container[str]) -> Found | None:
        """Of the matches from a start that leave the `used` nodes alone."""
        newest = itertools.count(0, -1)  # so that of equal hopes the search goes on in depth
        queue = [(0, next(newest), 0, 0, (start, None))]
        seen = set()
        while queue:
            _, _, length, digest, trail = heapq.heappop(queue)
            state = trail[0].state
            self._spend(1 if state.goals else length)
            if not state.goals and fault_of(found := Found.along(trail), self._site) is None:
                return found
            for move in reversed(self._moves[state]):
                taken, longer, more = move.taken, length, digest + sum(map(hash, move.marks))
                if taken is not None:
                    rules = taken.test.outside_uses, taken.test.inside_inputs
                    longer, more = length + 1, more + hash((taken.node, taken.slots, rules))
                # Ways that differ only in which round or op took a node are equally good.
                if (taken is None or taken.node not in used) and (move.state, more) not in seen:
                    seen.add((move.state, more))
                    hope = longer + (self._most[move.state] or 0)
                    heapq.heappush(queue, (-hope, next(newest), longer, more, (move, trail)))  # type: ignore[misc]
        return None

    def _bound(self, start: State) -> int | None:
        stack = [(start, False)]
        while stack:
            state, ready = stack.pop()
            if ready:
                moves = [move for move in self._moves[state] if self._most[move.state] is not None]
                gains = [(self._most[move.state] or 0) + (move.taken is not None) for move in moves]
                self._moves[state] = moves
                self._most[state] = max(gains, default=None) if state.goals else 0
            elif state not in self._most:
                self._most[state] = None
                self._moves[state] = self._matcher.moves(state) if state.goals else []
                self._spend(1 + len(self._moves[state]))
                stack.append((state, True))
                stack += [(move.state, False) for move in self._moves[state]]
        return self._most[start]

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise FlowError(
                "The pattern fits this flow in too many ways to try them all. Narrow its ops, "
                "lower its bounds, or tie more of its inputs."
            )
