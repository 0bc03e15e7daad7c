"""`find`: the longest matches of a pattern that don't overlap, and what a match tells."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import FlowError, MissingKeyError, suggest
from ..graph.wiring import Port, Slot
from ..interop.pytorch import children_of, unwrap
from .goals import NOTHING, Mark, Matcher, Move, State, Taken
from .language import Pattern, require_pattern
from .sites import ModelGraphs, Site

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


class Match:
    """Nodes and ports are named by their dotted paths from the flow that was searched."""

    def __init__(self, site: Site, pattern: Pattern, found: Found) -> None:
        self._site, self._captures = site, pattern._captures
        self._taken = sorted(found.taken, key=lambda taken: site.positions[taken.node])
        self._names = [taken.node for taken in self._taken]
        nodes, inside = site.wiring.nodes, set(self._names)
        given = {mark.number: port for mark, port in found.marks if mark.role == "input"}
        declared = [given.get(number, NOTHING) for number in range(len(pattern._inputs))]
        self._args = [None if x == NOTHING or x.owner in inside else x for x in declared]
        self._kwargs: list[tuple[str, Port]] = []
        opened, unread = Counter(found.ports("open")), set(declared)
        for taken in self._taken:
            for slot, port in nodes[taken.node].feeds:
                if port.owner in inside:
                    continue
                if slot not in taken.slots or (port not in unread and opened[port] > 0):
                    self._add_input(slot, port)
                    opened[port] -= slot in taken.slots
                elif port in unread:
                    unread.remove(port)
        while self._args and self._args[-1] is None:
            self._args.pop()
        pairs = zip(pattern._outputs, found.ports("output"), strict=False)
        ends = {port: name for name, port in pairs if port.owner in inside}
        self._output_names, exits = list(ends.values()), [port.owner for port in ends]
        made = [port for name in (*exits, *self._names) for port in nodes[name].writes]
        self._results = [
            port
            for port in dict.fromkeys([*ends, *made])
            if port.owner in exits or any(user not in inside for user, _ in site.uses(port))
        ]

    def _add_input(self, slot: Slot, port: Port) -> None:
        if isinstance(slot, int):
            self._args.append(port)
        elif (slot, port) not in self._kwargs:
            self._kwargs.append((slot, port))

    @property
    def nodes(self) -> list[str]:
        """In the order in which they run."""
        return list(map(self._site.label, self._names))

    @property
    def modules(self) -> list[nn.Module]:
        """The module of each of `nodes`."""
        return list(map(self._site.module_of, self._names))

    @property
    def inputs(self) -> dict[Slot, str | None]:
        """What a replacement gets, by position or keyword: the pattern's inputs, then open ones."""
        feeds: list[tuple[Slot, Port | None]] = [*enumerate(self._args), *self._kwargs]
        return {slot: port and self._site.label(port) for slot, port in feeds}

    @property
    def outputs(self) -> list[str]:
        """What a replacement returns: the pattern's outputs, then inner values used outside."""
        return list(map(self._site.label, self._results))

    @property
    def shapes(self) -> tuple[list[Any], list[Any]]:
        """The specs of `inputs` and of `outputs`, as `flowroute.shapes` gives them."""
        inputs = [*self._args, *(port for _, port in self._kwargs)]
        return [x and self._site.spec(x) for x in inputs], list(map(self._site.spec, self._results))

    def __getitem__(self, name: str) -> Any:
        """The module captured as `name`: None if its part was left out, and a list in a repeat."""
        if name not in self._captures:
            raise MissingKeyError(f"No op captures {name!r}. {suggest(name, self._captures)}")
        found = [self._site.module_of(x.node) for x in self._taken if x.test.name == name]
        return found if self._captures[name] else next(iter(found), None)

    def __contains__(self, name: object) -> bool:
        return any(taken.test.name == name for taken in self._taken if taken.test.name)

    def __repr__(self) -> str:
        nodes = self.nodes
        shown = [*map(repr, nodes)] if len(nodes) <= 8 else [repr(nodes[0]), "...", repr(nodes[-1])]
        return f"<match {', '.join(shown)}>"


def find(
    flow: nn.Module,
    pattern: Pattern,
    *,
    example: Any = None,
    nested: bool = True,
    trace: bool = False,
) -> list[Match]:
    """The matches that don't overlap. Longer ones win, and of equal ones the earliest.

    Args:
        flow: A flow, an `nn.Sequential`, or a module that holds some.
        example: An input, a tuple of inputs or a dict of keywords, for `trace` and for shapes.
        nested: Also look inside nested flows, Sequentials and branches.
        trace: Also look inside other submodules whose own forward can be traced on the example.

    >>> from flowroute import patterns as P
    >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh())
    >>> P.find(model, P.seq(P.op(nn.Linear), P.op(nn.ReLU, nn.Tanh)))
    [<match '0', '1'>, <match '2', '3'>]
    """
    require_pattern(pattern)
    model = ModelGraphs(flow, example, nested=nested, trace=trace)
    return [match for _, matches in by_site(model, pattern, lambda x: x) for match in matches]


def by_site(
    model: ModelGraphs, pattern: Pattern, choose: Callable[[list[Match]], list[Match]]
) -> Iterator[tuple[Site, list[Match]]]:
    """Each graph's chosen matches, in order. Nothing inside a chosen one is searched."""
    covered: set[int] = set()
    for site in model.sites:
        if id(site.module) in covered:
            continue
        matches: list[Match] = []
        for found in Search(site, pattern).matches():
            match = Match(site, pattern, found)
            is_reached = len(found.taken) > 1 and model.owners.reach_into(
                site.module, match.modules
            )
            (model.reached if is_reached else matches).append(match)
        matches = choose(sorted(matches, key=lambda match: site.positions[match._names[0]]))
        stack = [module for match in matches for module in match.modules]
        while stack:
            module = stack.pop()
            if module is not None and id(module) not in covered:
                covered.update((id(module), id(unwrap(module))))
                stack += children_of(module).values()
        yield site, matches
