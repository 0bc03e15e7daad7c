"""The four kinds of pattern, as data. Each relates its input ports to its output ports."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._traced import name_of
from ..errors import FlowError, kind_of, suggest
from ..graph.wiring import Slot

MAX_DEPTH = 64  # of patterns inside patterns
MAX_STEPS = 1_000  # of one sequence or graph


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
