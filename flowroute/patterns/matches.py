"""`find`, and what a match tells."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..errors import MissingKeyError, suggest
from ..graph.wiring import Port, Slot
from ..interop.pytorch import children_of, unwrap
from .goals import NOTHING
from .language import Pattern, require_pattern
from .search import Found, Search
from .sites import ModelGraphs, Site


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
