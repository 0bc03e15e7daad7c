"""The functions that patterns are written with."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._traced import name_of
from ..errors import FlowError, kind_of, require_size, suggest
from ..flow.names import text
from ..graph.wiring import Slot

MAX_DEPTH = 64  # of patterns inside patterns
MAX_STEPS = 1_000  # of one sequence or graph

Predicates = Callable[..., Any] | Iterable[Callable[..., Any]]


@dataclass(frozen=True, eq=False)
class NodeTest:
    """What an op asks of one node."""

    kinds: tuple[Any, ...]
    where: tuple[Callable[..., Any], ...]
    shapes: tuple[Callable[..., Any], ...]
    name: str | None
    commutative: bool
    outside_uses: bool
    inside_inputs: bool

    def describe(self) -> str:
        return " or ".join(map(name_of, self.kinds)) or "any node"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Pattern:
    """`min_nodes` is the fewest nodes that it can match. Call it in a `graph` to tie its ports."""

    min_nodes: int
    _inputs: tuple[Slot, ...]  # their names, or else their numbers
    _outputs: tuple[Slot, ...]
    _captures: Mapping[str, bool]  # whether each name may be captured more than once
    _tests: tuple[NodeTest, ...]
    _depth: int = 1

    def __post_init__(self) -> None:
        if self._depth > MAX_DEPTH:
            raise FlowError(f"Patterns are nested more than {MAX_DEPTH} deep. Use one longer seq.")

    def __call__(self, /, *inputs: Any, **keywords: Any) -> "Value":
        given: dict[Slot, Any] = dict([*enumerate(inputs), *keywords.items()])
        if isinstance(self, Op) and inputs and inputs[-1] is ...:
            del given[len(inputs) - 1]
        for slot, value in given.items():
            if value is not None and not isinstance(value, Value):
                raise FlowError(
                    f"Input {slot!r} of a pattern is {kind_of(value)}. Pass an argument of the "
                    "graph's function, the result of calling a pattern, or None to leave it open. "
                    "An op also takes a last `...` for any number more."
                )
        if isinstance(self, Op):
            is_exact = not inputs or inputs[-1] is not ...
            return Value(Application(self, given, len(inputs) if is_exact else None), 0)
        ordered = {port_number(self._inputs, slot, "input"): x for slot, x in given.items()}
        if len(ordered) < len(given):
            raise FlowError("An input of the pattern is given twice. Give each once.")
        return Value(Application(self, dict(ordered.items()), None), 0)

    def __repr__(self) -> str:
        return f"<pattern of at least {self.min_nodes} nodes>"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Op(Pattern):
    """One node. Its ports are the node's slots and outputs that the pattern ties."""

    test: NodeTest
    count: int | None = None  # of the node's positional inputs, if that matters


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Wired(Pattern):
    """Patterns joined by numbered wires, of which its own inputs are the first."""

    steps: tuple[tuple[Pattern, tuple[int | None, ...], tuple[int, ...]], ...]
    results: tuple[int, ...]
    n_wires: int


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Choice(Pattern):
    options: tuple[Pattern, ...]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Repeat(Pattern):
    body: Pattern
    at_least: int
    at_most: int | None
    links: tuple[tuple[int, int], ...]  # an output of one round, and the input of the next


@dataclass(eq=False)
class Application:
    """A pattern, called on values inside the function of a `graph`."""

    pattern: Pattern
    inputs: dict[Slot, "Value | None"]
    count: int | None
    parts: list[Slot] = field(default_factory=lambda: [0])  # of an op: the outputs asked for

    def __post_init__(self) -> None:
        sources = [value._source for value in self.inputs.values() if value is not None]
        self.scope: GraphCall | None = next((x.scope for x in sources if x.scope is not None), None)
        if self.scope is not None:
            self.scope.calls.append(self)


class GraphCall:
    """One run of a graph's function, and the source of its inputs."""

    def __init__(self) -> None:
        self.scope = self
        self.calls: list[Application] = []


@dataclass(frozen=True)
class Value:
    """The first output of a called pattern. Index it, by number or name, for another."""

    _source: Any  # an Application, or for a graph's input its GraphCall
    _port: int

    def __getitem__(self, port: Slot) -> "Value":
        source = self._source
        if not isinstance(source, Application):
            raise FlowError(f"An input of the graph has no port {port!r}. Use it as it is.")
        if not isinstance(source.pattern, Op):
            return Value(source, port_number(source.pattern._outputs, port, "output"))
        if not (isinstance(port, str) or (type(port) is int and port >= 0)):
            raise FlowError(f"An op has no output {port!r}. Use a name, or a number from 0.")
        source.parts += [] if port in source.parts else [port]
        return Value(source, source.parts.index(port))

    def __iter__(self) -> Iterator["Value"]:
        pattern = getattr(self._source, "pattern", None)
        if pattern is None or isinstance(pattern, Op):
            raise FlowError("Only a node knows how many outputs it has. Index them: value[1].")
        return (self[number] for number in range(len(pattern._outputs)))


def port_number(ports: tuple[Slot, ...], port: object, role: str) -> int:
    if type(port) is int and 0 <= port < len(ports):
        return port
    if isinstance(port, str) and port in ports:
        return ports.index(port)
    names = [name for name in ports if isinstance(name, str)]
    remedy = suggest(port, names) if names else f"Use a number below {len(ports)}."
    raise FlowError(f"The pattern has no {role} port {port!r}. {remedy}")


def inherited(parts: Iterable[Pattern], *, are_exclusive: bool = False) -> dict[str, Any]:
    """The fields that a pattern gets from its parts. Only alternatives may share a capture."""
    captures: dict[str, bool] = {}
    parts = list(parts)
    for part in parts:
        for name, is_many in part._captures.items():
            if name in captures and not are_exclusive:
                raise FlowError(
                    f"The capture name {name!r} is used twice. Give each op its own, or use "
                    "repeat, which captures a list."
                )
            captures[name] = captures.get(name, False) or is_many
    tests = tuple(dict.fromkeys(test for part in parts for test in part._tests))
    return {"_captures": captures, "_tests": tests, "_depth": 1 + max(x._depth for x in parts)}


def op(
    *kinds: Any,
    name: str | None = None,
    where: Predicates = (),
    shapes: Predicates = (),
    commutative: bool = False,
    outside_uses: bool = False,
    inside_inputs: bool = False,
) -> Pattern:
    """One node: an instance of one of these module classes, or a call of one of these functions.

    Args:
        name: Captures the node, as `match[name]`.
        where: One or more predicates of the node's module.
        shapes: One or more predicates of `(inputs, outputs)`, which list the specs of its ports.
            A node with an unknown port does not match.
        commutative: Its tied inputs may be at any of the node's positions.
        outside_uses: Its value may also be used outside the match.
        inside_inputs: An input that the pattern leaves open may come from inside the match.

    >>> op(nn.Conv1d, nn.Conv2d, where=lambda conv: conv.groups == 1).min_nodes
    1
    """
    if any(isinstance(kind, (tuple, list)) and not kind for kind in kinds):
        raise FlowError("An op's list of kinds is empty. For any node, call op() with none.")
    kinds = tuple(
        one for kind in kinds for one in (kind if isinstance(kind, (tuple, list)) else [kind])
    )
    for kind in kinds:
        if not callable(kind) or isinstance(kind, (nn.Module, Pattern)):
            raise FlowError(f"An op's kind is {kind_of(kind)}. Pass a module class or a function.")
    name = None if name is None else text(name, "a capture")
    predicates = _predicates(where, "where"), _predicates(shapes, "shapes")
    test = NodeTest(kinds, *predicates, name, commutative, outside_uses, inside_inputs)
    captures = {} if name is None else {name: False}
    return Op(
        test=test, min_nodes=1, _inputs=(0,), _outputs=(0,), _captures=captures, _tests=(test,)
    )


def seq(*patterns: Pattern) -> Pattern:
    """A chain: each pattern's outputs feed the next one's inputs, in order.

    >>> seq(op(nn.Linear), optional(op(nn.Dropout)), op(nn.ReLU)).min_nodes
    2
    """
    _require_patterns(patterns, "seq")
    wires: tuple[int, ...] = tuple(range(len(patterns[0]._inputs)))
    steps, n_wires = [], len(wires)
    for pattern in patterns:
        inputs = (*wires, *[None] * len(pattern._inputs))[: len(pattern._inputs)]
        wires = tuple(range(n_wires, n_wires + len(pattern._outputs)))
        n_wires += len(wires)
        steps.append((pattern, inputs, wires))
    return _net(steps, wires, n_wires, patterns[0]._inputs, patterns[-1]._outputs)


def any_of(*patterns: Pattern) -> Pattern:
    """Any one of these, which have the same numbers of ports. They may share capture names."""
    _require_patterns(patterns, "any_of")
    sizes = [(len(pattern._inputs), len(pattern._outputs)) for pattern in patterns]
    for number, size in enumerate(sizes):
        if size != sizes[0]:
            raise FlowError(
                f"Alternatives 0 and {number} have {sizes[0]} and {size} inputs and outputs. Give "
                "them the same ports."
            )
    return Choice(
        options=patterns,
        min_nodes=min(pattern.min_nodes for pattern in patterns),
        _inputs=patterns[0]._inputs,
        _outputs=patterns[0]._outputs,
        **inherited(patterns, are_exclusive=True),
    )


def optional(pattern: Pattern, *, ports: Mapping[Slot, Slot] | None = None) -> Pattern:
    """The pattern, or nothing. Then its inputs stand for its outputs, as `ports` pairs them."""
    return repeat(pattern, at_least=0, at_most=1, ports=ports)


def repeat(
    pattern: Pattern,
    at_least: int = 1,
    at_most: int | None = None,
    *,
    ports: Mapping[Slot, Slot] | None = None,
) -> Pattern:
    """Rounds of a pattern. Its captures become lists, with a node from each round.

    `ports` says which output feeds which input of the next round: by default, in order. Any other
    input is open after the first round.

    >>> repeat(seq(op(nn.Linear), op(nn.ReLU)), at_least=3).min_nodes
    6
    """
    _require_patterns([pattern], "repeat")
    at_least = require_size(at_least, "at_least", at_least=0)
    at_most = None if at_most is None else require_size(at_most, "at_most")
    if at_most is not None and at_most < at_least:
        raise FlowError(f"at_least is {at_least}, and at_most only {at_most}. Swap the bounds.")
    if at_most is None and not pattern.min_nodes:
        raise FlowError(
            "A pattern that can be empty would repeat for ever. Give `at_most`, or repeat the "
            "part that is not optional, with at_least=0."
        )
    links = _links(pattern, ports)
    if not at_least and len({output for output, _ in links}) < len(pattern._outputs):
        raise FlowError(
            "With no rounds, an output that `ports` leaves out would have no value. Pair each "
            "output with an input, or ask for at least one round."
        )
    fields = inherited([pattern])
    if at_most != 1:
        fields["_captures"] = dict.fromkeys(pattern._captures, True)
    bounds: dict[str, Any] = {"at_least": at_least, "at_most": at_most}
    fields |= {"_inputs": pattern._inputs, "_outputs": pattern._outputs, **bounds}
    return Repeat(body=pattern, links=links, min_nodes=at_least * pattern.min_nodes, **fields)


def graph(function: Callable[..., Any]) -> Pattern:
    """A pattern of any form, written as a function that calls patterns on values.

    Its parameters are the input ports. It returns the output ports: a value, or a tuple or dict of
    them. An op that is called takes exactly these positional inputs, or with a last `...` more.

    >>> import torch
    >>> @graph
    ... def residual(x):
    ...     return op(torch.add, commutative=True)(x, op(nn.Linear)(x))
    >>> residual.min_nodes
    2
    """
    names = _parameter_names(function)
    graph_call = GraphCall()
    returned = function(*(Value(graph_call, number) for number in range(len(names))))
    if not isinstance(returned, Mapping):
        returned = dict(enumerate(returned if isinstance(returned, (tuple, list)) else [returned]))
    if not returned or not all(isinstance(value, Value) for value in returned.values()):
        raise FlowError(
            "The graph's function must return what its patterns gave when they were called: a "
            "value, or a tuple or dict of values."
        )
    applications = _applications(list(returned.values()), graph_call)
    if not set(graph_call.calls) <= set(applications):
        raise FlowError(
            "The graph calls a pattern that none of its outputs depends on. Return that value too, "
            "or leave the call out."
        )
    firsts: dict[Any, int] = {graph_call: 0}  # the wire of each one's first output
    steps, n_wires = [], len(names)
    for call in applications:
        pattern = call.pattern
        tied = {k: firsts[x._source] + x._port for k, x in call.inputs.items() if x is not None}
        if isinstance(pattern, Op):
            ports: dict[str, Any] = {"_inputs": tuple(tied), "_outputs": tuple(call.parts)}
            ports["count"] = call.count
            pattern, inputs = dataclasses.replace(pattern, **ports), tuple(tied.values())
        else:
            inputs = tuple(map(tied.get, range(len(pattern._inputs))))  # type: ignore[arg-type]
        firsts[call], n_wires = n_wires, n_wires + len(pattern._outputs)
        steps.append((pattern, inputs, tuple(range(firsts[call], n_wires))))
    results = tuple(firsts[value._source] + value._port for value in returned.values())
    used = {*results, *(wire for _, inputs, _ in steps for wire in inputs)}
    for name in (name for wire, name in enumerate(names) if wire not in used):
        raise FlowError(f"No output of the graph depends on its input {name!r}. Use or remove it.")
    return _net(steps, results, n_wires, names, tuple(returned))


def _applications(results: list[Value], graph_call: object) -> list[Application]:
    """The calls that the results come from, each after those that feed it."""
    done: dict[Application, None] = {}
    stack = [(value._source, False) for value in reversed(results)]
    while stack:
        source, ready = stack.pop()
        if ready:
            done[source] = None
        elif isinstance(source, Application) and source not in done:
            stack.append((source, True))
            stack += [(x._source, False) for x in reversed(source.inputs.values()) if x is not None]
        elif not isinstance(source, Application) and source is not graph_call:
            raise FlowError("The graph uses an input of another graph. Pass it in as a parameter.")
    if not done:
        raise FlowError("The graph has no nodes. Call a pattern on its input, and return that.")
    return list(done)


def _net(steps: list[Any], results: Any, n_wires: int, inputs: Any, outputs: Any) -> Pattern:
    if len(steps) > MAX_STEPS:
        raise FlowError(
            f"The pattern has over {MAX_STEPS:,} parts, which is the limit. Use repeat."
        )
    parts = [pattern for pattern, _, _ in steps]
    fields = {"_inputs": inputs, "_outputs": outputs, **inherited(parts)}
    fewest = sum(part.min_nodes for part in parts)
    return Wired(steps=tuple(steps), results=results, n_wires=n_wires, min_nodes=fewest, **fields)


def _parameter_names(function: Any) -> tuple[str, ...]:
    if not inspect.isfunction(function):
        raise FlowError(f"graph got {kind_of(function)}. Pass a function of the input ports.")
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind not in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters):
        raise FlowError("A graph's inputs are its function's parameters. Make them all positional.")
    return tuple(p.name for p in parameters)


def _links(pattern: Pattern, ports: Mapping[Slot, Slot] | None) -> tuple[tuple[int, int], ...]:
    if ports is None:
        ports = {n: n for n in range(min(len(pattern._inputs), len(pattern._outputs)))}
    if not isinstance(ports, Mapping) or not ports:
        raise FlowError("Nothing joins one round to the next. Pass ports={output: input}.")
    links = tuple(
        (port_number(pattern._outputs, a, "output"), port_number(pattern._inputs, b, "input"))
        for a, b in ports.items()
    )
    if len({to for _, to in links}) < len(links):
        raise FlowError("`ports` feeds one input from two outputs. Choose one of them.")
    return links


def _predicates(given: Any, name: str) -> tuple[Callable[..., Any], ...]:
    listed = () if given is None else tuple(given) if isinstance(given, (tuple, list)) else (given,)
    for one in listed:
        if not callable(one):
            raise FlowError(f"`{name}` holds {kind_of(one)}. Pass a function, or a list of them.")
    return listed


def _require_patterns(patterns: Any, verb: str) -> None:
    if not patterns:
        raise FlowError(f"{verb} got 0 patterns. Pass at least one.")
    for pattern in patterns:
        require_pattern(pattern)


def require_pattern(pattern: object) -> None:
    if not isinstance(pattern, Pattern):
        remedy = (
            f"Wrap it: op({pattern.__name__})." if isinstance(pattern, type) else "Use op(...)."
        )
        raise FlowError(f"A pattern was expected, and this is {kind_of(pattern)}. {remedy}")
