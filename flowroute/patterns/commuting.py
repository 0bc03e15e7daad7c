"""The ways to give a commutative op's tied inputs to a node's positions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import FlowError
from ..graph.wiring import Node, Port, Slot
from .kinds import Op
from .sites import Site

if TYPE_CHECKING:
    from .goals import Goal

_MOST_TRIES = 20_000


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
