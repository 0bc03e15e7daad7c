"""The states of a match in progress, and the moves between them.

A state is the goals that are left. A goal is a pattern with a term at each of its ports: a port of
the graph, a variable, or None for an open one. A move takes a goal that touches a known port, and
matches its node or opens it into smaller goals. So a match grows from any port, in both directions.

A state leaves out what has been matched, so that all ways to it share the work from there on. That
makes repeats, nested ones too, take linear time. It keeps only a ledger of the ports that goals
still refer to, which shows when an inner value has a use that nothing can match any more. What the
ledger can't show, `search.fault_of` checks of a finished match.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import FlowError, count_of
from ..graph.wiring import Node, Port, Slot
from .language import Choice, NodeTest, Op, Pattern, Repeat, Wired
from .sites import Site

NOTHING = Port("")  # what feeds a node that has no inputs
_MOST_BARRED = 3
Term = Port | int | None


_MOST_TRIES = 20_000


class Mark(NamedTuple):
    """A goal that waits to learn a port: an "input" or "output" of the match, or an "open" one."""

    role: str
    number: int


class Goal(NamedTuple):
    pattern: Any  # a Pattern or a Mark
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]
    bounds: tuple[int, int | None] | None = None  # the rounds that are left of a repeat


class PortUses(NamedTuple):
    """What the ledger has on one port."""

    tied: frozenset[tuple[str, Slot]] = frozenset()  # its uses by matched nodes
    is_inner: bool = False  # its node is matched, and all its uses must be too
    is_output: bool = False


class State(NamedTuple):
    goals: tuple[Goal, ...]
    ledger: tuple[tuple[Port, PortUses], ...]
    barred: tuple[str, ...] = ()  # some nodes that feed open inputs, and so must stay outside


class Taken(NamedTuple):
    """A node that an op matched."""

    node: str
    test: NodeTest
    slots: tuple[Slot, ...]  # the inputs that the pattern ties


class Move(NamedTuple):
    state: State
    taken: Taken | None
    marks: tuple[tuple[Mark, Port], ...]


Complaint = Callable[[str, str], None]  # takes a node or "", and why a move was not possible


class Matcher:
    def __init__(self, site: Site, pattern: Pattern) -> None:
        self.site, self.pattern = site, pattern
        self._lenient = [test for test in pattern._tests if test.inside_inputs]
        self._may_leak = any(test.outside_uses for test in pattern._tests)
        self.complain: Complaint | None = None

    def start(self, role: str, port: Port) -> Move | None:
        """The match's first input or output is this port."""
        n_inputs = len(self.pattern._inputs)
        inputs = tuple(range(n_inputs))
        outputs = tuple(range(n_inputs, n_inputs + len(self.pattern._outputs)))
        goals = [Goal(self.pattern, inputs, outputs)]
        goals += [Goal(Mark("input", n), (x,), ()) for n, x in enumerate(inputs)]
        goals += [Goal(Mark("output", n), (x,), ()) for n, x in enumerate(outputs)]
        return self._move(goals, [(0 if role == "input" else n_inputs, port)], {}, None)

    def moves(self, state: State) -> list[Move]:
        """In the order of preference, among matches of one length."""
        at = min(range(len(state.goals)), key=lambda n: _urgency(state.goals[n]))
        goal, others = state.goals[at], [*state.goals[:at], *state.goals[at + 1 :]]
        if isinstance(goal.pattern, Op):
            found = self._matching(goal, others, state)
        else:
            fresh = itertools.count(-1, -1)  # a state's own variables count up from 0
            found = (
                self._move([*goals, *others], pairs, dict(state.ledger), None, state.barred)
                for goals, pairs in _openings(goal, fresh, len(self.site.wiring.nodes))
            )
        return [move for move in found if move is not None]

    def _matching(self, goal: Goal, others: list[Goal], state: State) -> Iterator[Move | None]:
        op, site, ledger = goal.pattern, self.site, dict(state.ledger)
        for node in self._candidates(goal):
            if any(name == node.name for entry in ledger.values() for name, _ in entry.tied):
                continue  # it is matched already
            why = site.objection(op.test, node) or _wrong_ports(op, node)
            if node.name in state.barred:
                why = why or "leads to an input that the pattern leaves open. See `inside_inputs`"
            if why:
                self._complain(node.name, f"{site.label(node.name)!r} {why}")
                continue
            made = [
                node.writes[p] if isinstance(p, int) else Port(node.name, p) for p in op._outputs
            ]
            feeds = {0: NOTHING} | dict(node.feeds)
            ways = list(assignments(goal, others, node, site))
            for slots in ways or [op._inputs]:  # which fails too, and can say why
                entries = dict(ledger)
                for slot in slots:
                    entry = entries.get(feeds[slot], PortUses())
                    entries[feeds[slot]] = entry._replace(tied=entry.tied | {(node.name, slot)})
                if not op.test.outside_uses and node.outputs is None:
                    entries[made[0]] = entries.get(made[0], PortUses())._replace(is_inner=True)
                ports = [*(feeds[slot] for slot in slots), *made]
                pairs = list(zip((*goal.inputs, *goal.outputs), ports, strict=True))
                barred = state.barred
                if self._may_leak and not op.test.inside_inputs:  # else the ledger sees to it
                    barred += tuple(x.owner for slot, x in node.feeds if slot not in slots)
                yield self._move(others, pairs, entries, Taken(node.name, op.test, slots), barred)

    def _candidates(self, goal: Goal) -> list[Node]:
        wiring, wanted = self.site.wiring, goal.pattern.test.describe
        for port in (term for term in goal.outputs if isinstance(term, Port)):
            if port.owner not in wiring.nodes:
                self._complain(
                    "", f"{str(port) or 'nothing'!r} is no node, where the pattern needs {wanted()}"
                )
            return [wiring.nodes[port.owner]] if port.owner in wiring.nodes else []
        for port in (term for term in goal.inputs if isinstance(term, Port)):
            readers = dict.fromkeys(
                name for name, _ in self.site.uses(port) if name in wiring.nodes
            )
            if not readers:
                self._complain(
                    "",
                    f"no node reads {self.site.label(port)!r}, where the pattern needs {wanted()}",
                )
            return [wiring.nodes[name] for name in readers]
        return wiring.order  # a part that nothing joins to the rest

    def _move(
        self,
        goals: list[Goal],
        pairs: list[Any],
        ledger: dict[Port, PortUses],
        taken: Taken | None,
        barred: tuple[str, ...] = (),
    ) -> Move | None:
        """The state in which each pair of terms is one, or None if that can't be."""
        values = self._unified(pairs, taken)
        if values is None:
            return None
        numbers: dict[int, int] = {}
        live: dict[Port, None] = {}

        def resolved(term: Term) -> Term:
            term = _resolve(term, values)
            if type(term) is int:
                return numbers.setdefault(term, len(numbers))
            if term is not None:
                live[term] = None  # type: ignore[index]
            return term

        left, marks = [], []
        for pattern, inputs, outputs, bounds in goals:
            port = _resolve(inputs[0], values) if type(pattern) is Mark else None
            if not isinstance(port, Port):
                left.append(
                    Goal(pattern, (*map(resolved, inputs),), (*map(resolved, outputs),), bounds)
                )
                continue
            marks.append((pattern, port))
            if pattern.role == "output":
                ledger[port] = ledger.get(port, PortUses())._replace(is_output=True)
        for port, entry in ledger.items():
            if (
                entry.is_inner
                and not entry.is_output
                and port not in live
                and self._leaks(port, entry)
            ):
                return None
        if self.complain is None and sum(map(_fewest, left)) > len(self.site.wiring.nodes):
            return None
        goals_left = tuple(left) if any(type(goal.pattern) is not Mark for goal in left) else ()
        kept = tuple((port, ledger[port]) for port in live if port in ledger)
        return Move(State(goals_left, kept, self._nearest(barred, live)), taken, tuple(marks))

    def _nearest(self, barred: tuple[str, ...], live: Iterable[Port]) -> tuple[str, ...]:
        """Those that the match would meet first. To keep all would make every state unique."""
        positions = self.site.positions
        front = max((positions.get(port.owner, -1) for port in live), default=-1) if barred else -1
        # What feeds a barred node is barred too, or a path would leave the match and come back.
        found = [name for name in barred if name in positions and front >= 0]
        seen = set(found)
        for name in (name for name in found if positions[name] > front):
            feeders = {port.owner for port in self.site.wiring.nodes[name].reads} & positions.keys()
            found += feeders - seen
            seen |= feeders
        ahead = {name for name in seen if positions[name] <= front}
        return tuple(sorted(ahead, key=positions.__getitem__)[-_MOST_BARRED:])

    def _unified(self, pairs: list[Any], taken: Taken | None) -> dict[int, Term] | None:
        values: dict[int, Term] = {}
        for pair in pairs:
            a, b = _resolve(pair[0], values), _resolve(pair[1], values)
            if a is None or b is None or a == b:
                continue
            if isinstance(a, Port) and isinstance(b, Port):
                name, label = "" if taken is None else taken.node, self.site.label
                who = f"{label(name)!r} has" if name else "there is"
                self._complain(name, f"{who} {label(b)!r} where the pattern ties {label(a)!r}")
                return None
            variable, value = (b, a) if isinstance(a, Port) else (a, b)
            values[variable] = value  # type: ignore[index]
        return values

    def _leaks(self, port: Port, entry: PortUses) -> bool:
        """Whether an inner value has a use that the pattern does not account for."""
        site = self.site
        for name, slot in site.uses(port):
            node = site.wiring.nodes.get(name)
            if (name, slot) in entry.tied:
                continue
            if node is None or all(site.objection(test, node) for test in self._lenient):
                self._complain(port.owner, site.leak(port, name, slot))
                return True
        return False

    def _complain(self, node: str, why: str) -> None:
        if self.complain is not None:
            self.complain(node, why)


def _resolve(term: Term, values: dict[int, Term]) -> Term:
    while type(term) is int and term in values:
        term = values[term]
    return term


def _urgency(goal: Goal) -> int:
    """A port has one producer and many readers, so go backward where we can."""
    if type(goal.pattern) is Mark:
        return 9
    knows_output, knows_input = (Port in map(type, terms) for terms in (goal.outputs, goal.inputs))
    kind = type(goal.pattern)
    if knows_output:
        return 0 if kind is Op else 3 if kind is Repeat else 1
    if knows_input:
        return 2 if kind is Op else 5 if kind is Repeat else 4
    return 6 if kind is Op else 8 if kind is Repeat else 7


def _fewest(goal: Goal) -> int:
    if goal.bounds is not None:
        return goal.bounds[0] * goal.pattern.body.min_nodes  # type: ignore[no-any-return]
    return getattr(goal.pattern, "min_nodes", 0)


def _wrong_ports(op: Op, node: Node) -> str | None:
    if op.count is not None and len(node.args) != op.count:
        return f"has {count_of(len(node.args), 'positional input')}, and the pattern {op.count}"
    for slot in op._inputs:
        if slot not in dict(node.feeds) and (slot != 0 or op.count is not None):
            return f"has no input {slot!r}"
    for part in op._outputs:
        if part >= len(node.writes) if isinstance(part, int) else part not in (node.outputs or ()):
            return f"has no output {part!r}"
    return None


def _openings(
    goal: Goal, fresh: Iterator[int], n_nodes: int
) -> Iterator[tuple[list[Goal], list[Any]]]:
    """Each way to put smaller goals in a goal's place, with the terms that must then be one."""
    pattern, outputs = goal.pattern, goal.outputs
    inputs = tuple(next(fresh) if term is None else term for term in goal.inputs)
    opened = [
        Goal(Mark("open", 0), (new,), ())
        for old, new in zip(goal.inputs, inputs, strict=True)
        if old is None
    ]
    if isinstance(pattern, Choice):
        for option in pattern.options:
            yield [Goal(option, goal.inputs, outputs)], []
    elif isinstance(pattern, Wired):
        wires = [*inputs, *(next(fresh) for _ in range(pattern.n_wires - len(inputs)))]
        goals = [
            Goal(
                part,
                tuple(x if x is None else wires[x] for x in ins),
                tuple(wires[x] for x in outs),
            )
            for part, ins, outs in pattern.steps
        ]
        yield goals + opened, [(a, wires[b]) for a, b in zip(outputs, pattern.results, strict=True)]
    else:
        at_least, at_most = goal.bounds or (pattern.at_least, pattern.at_most)
        if at_most is not None and at_most >= max(n_nodes, 2) and pattern.body.min_nodes:
            at_most = None  # it can't be reached, and counting to it would multiply the states
        if at_most != 1:
            rest = max(at_least - 1, 1), None if at_most is None else at_most - 1
            between = tuple(next(fresh) for _ in outputs)
            feeding = {to: between[source] for source, to in pattern.links}
            later = tuple(map(feeding.get, range(len(inputs))))
            if Port in map(type, outputs):  # take the round off the end that we know
                yield (
                    [Goal(pattern.body, later, outputs), Goal(pattern, goal.inputs, between, rest)],
                    [],
                )
            else:
                yield (
                    [Goal(pattern.body, goal.inputs, between), Goal(pattern, later, outputs, rest)],
                    [],
                )
        if at_least <= 1:
            yield [Goal(pattern.body, goal.inputs, outputs)], []
        if not at_least:
            yield opened, [(outputs[source], inputs[to]) for source, to in pattern.links]


def assignments(
    goal: "Goal", others: list["Goal"], node: Node, site: Site
) -> Iterator[tuple[Slot, ...]]:
    """The node's slot for each tied input. The order as written comes first."""
    op = goal.pattern
    if not op.test.commutative:
        yield op._inputs
        return
    terms = {
        slot: x for slot, x in zip(op._inputs, goal.inputs, strict=True) if isinstance(slot, int)
    }
    fitting = [
        [at for at, port in enumerate(node.args) if _may_be(term, port, others, site)]
        for term in terms.values()
    ]
    roles = [_role(term, others) for term in terms.values()]
    stack: list[tuple[int, ...]] = [()]
    for _ in range(_MOST_TRIES):
        if not stack:
            return
        chosen = stack.pop()
        if len(chosen) == len(terms):
            moved: dict[Slot, int] = dict(zip(terms, chosen, strict=True))
            yield tuple(moved.get(slot, slot) for slot in op._inputs)
            continue
        # Of inputs that play the same role, one order is as good as any.
        role, written = roles[len(chosen)], list(terms)[len(chosen)]
        after = max(
            (at for at, other in zip(chosen, roles, strict=False) if other == role), default=-1
        )
        free = [at for at in fitting[len(chosen)] if at > after and at not in chosen]
        stack += [(*chosen, at) for at in sorted(free, key=lambda at: (at == written, -at))]
    raise FlowError(
        f"A commutative op fits the inputs of {site.label(node.name)!r} in too many ways to try "
        "them all. Tie fewer of them, or narrow the ops that feed them."
    )


def _may_be(term: Any, port: Port, others: list["Goal"], site: Site) -> bool:
    """False if the term is another port, or comes from an op that the port's node fails."""
    if isinstance(term, Port):
        return term == port
    makers = [x.pattern for x in others if isinstance(x.pattern, Op) and term in x.outputs]
    node = site.wiring.nodes.get(port.owner)
    return all(node is not None and site.objection(op.test, node) is None for op in makers)


def _role(term: Any, others: list["Goal"]) -> Any:
    """What the other goals ask of a variable, with the variable itself left out."""
    if type(term) is not int:
        return term

    def masked(terms: tuple[Any, ...]) -> list[Any]:
        return ["it" if x == term else x for x in terms]

    def kind(pattern: Any) -> Any:
        is_op = isinstance(pattern, Op)
        return (
            (vars(pattern.test), pattern._inputs, pattern._outputs, pattern.count)
            if is_op
            else pattern
        )

    near = [x for x in others if term in (*x.inputs, *x.outputs)]
    return [(kind(x.pattern), masked(x.inputs), masked(x.outputs), x.bounds) for x in near]
