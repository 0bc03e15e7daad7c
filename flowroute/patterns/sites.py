"""The graphs in a model that a pattern is matched in.

A flow is one. Other modules are seen through a flow that is made for the purpose: a Sequential as a
chain, the branches of a switch as lone nodes, and on request any module as its trace.
"""

import functools
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

from torch import Tensor, nn

from .._callables import is_kind, operation_of
from .._modules import below
from .._traced import Call
from ..errors import FlowError, kind_of
from ..flow import nesting
from ..flow.flow import Flow, flow_over, wiring_of
from ..flow.members import Scope, holder_of, member_at, module_at
from ..flow.names import kind_name
from ..flow.shapes.inference import ShapeInference
from ..flow.tracing.convert import is_replaceable
from ..flow.tracing.runtime import is_premise
from ..graph.rewiring import OUTPUTS, TAGS
from ..graph.wiring import Input, Node, Port, Slot, Wiring
from ..interop.modes import keyword_only_defaults
from ..interop.pytorch import children_of, unwrap
from ..routing.routed import Routed, called_parts_of
from ..routing.streams import flatten
from ..routing.switch import Switch
from ..trials.comparing import as_example
from .language import NodeTest
from .owners import Owners

Form = Literal["flow", "chain", "lone", "trace"]


class Site:
    def __init__(
        self, model: "ModelGraphs", module: nn.Module, flow: Flow, form: Form, path: str
    ) -> None:
        self.model, self.module, self.flow, self.form, self.path = model, module, flow, form, path
        self.wiring = wiring_of(flow)
        self._children = children_of(flow)
        self._objections: dict[tuple[NodeTest, str], str | None] = {}
        self.positions = {node.name: number for number, node in enumerate(self.wiring.order)}
        self._uses: dict[Port, list[tuple[str, Slot]]] = {}
        uses = [(port, node.name, slot) for node in self.wiring.order for slot, port in node.feeds]
        uses += [(port, OUTPUTS, 0) for port in self.wiring.results]
        uses += [(port, TAGS, name) for name, port in self.wiring.tags.items()]
        for port, user, slot in uses:
            self._uses.setdefault(port, []).append((user, slot))
        self._writes_before = [0, *itertools.accumulate(map(self.writes, self.positions))]

    @property
    def has_slots(self) -> bool:
        """Whether its nodes are the fixed places of a container, which can't come or go."""
        return self.form in ("chain", "lone")

    def writes(self, name: str) -> bool:
        """Whether the node works in place on a value that others read."""
        return self.wiring.nodes[name].has_effect and not is_premise(self.module_of(name))

    def uses(self, port: Port) -> list[tuple[str, Slot]]:
        return self._uses.get(port, [])

    def ports(self) -> Iterator[Port]:
        yield from map(Port, (*self.wiring.inputs, *self.wiring.values))
        yield from (port for node in self.wiring.order for port in node.writes)

    def module_of(self, name: str) -> nn.Module:
        return module_at(self._children, self.wiring.nodes[name].path)  # type: ignore[no-any-return]

    def label(self, port: object) -> str:
        """A node's or port's path from the root."""
        return below(self.path, port)

    def spec(self, port: Port) -> Any:
        """What the port holds, if it is known, and the same at each of this graph's places."""
        specs = [self.model.specs.get(below(path, port)) for path in self.model.places(self.module)]
        return specs[0] if specs and all(spec == specs[0] for spec in specs) else None

    def objection(self, test: NodeTest, node: Node) -> str | None:
        """Why the node does not pass an op's test."""
        if (test, node.name) not in self._objections:
            self._objections[test, node.name] = self._objection(test, node)
        return self._objections[test, node.name]

    def _objection(self, test: NodeTest, node: Node) -> str | None:
        module = self.module_of(node.name)
        if test.kinds and not is_kind(module, test.kinds):
            return f"is {kind_name(module)}, where the pattern needs {test.describe()}"
        for keyword in _modifiers(module) if test.kinds and not test.where else ():
            return f"is called with {keyword}=, which only an op with a `where` predicate matches"
        for number, predicate in enumerate(test.where):
            if not predicate(unwrap(module)):
                return f"fails `where` predicate {number} of its op"
        if test.shapes:
            specs = [list(map(self.spec, ports)) for ports in (node.reads, node.writes)]
            if None in flatten(specs)[0]:
                return "has shapes that are not known. Declare the inputs', or pass `example=`"
            for number, predicate in enumerate(test.shapes):
                if not predicate(*specs):
                    return f"fails `shapes` predicate {number} of its op, with {specs[0]}"
        return None

    def why_not_one_node(self, names: Collection[str]) -> str | None:
        """Why no single node could take the place of these."""
        first, last = (end(map(self.positions.__getitem__, names)) for end in (min, max))
        if last - first < len(names):  # they run one after the other
            return None
        if self._writes_before[last + 1] > self._writes_before[first]:
            return "other nodes run between its own, and a write in place makes their order matter"
        if (name := self.way_back(names, last, {})) is not None:
            return f"a path leaves the match, and comes back into it at {self.label(name)!r}"
        return None

    def way_back(
        self, names: Collection[str], horizon: int, groups: Mapping[str, list[str]]
    ) -> str | None:
        """Where a path that leaves these nodes comes back, if it stays within that position.

        `groups` has, for some nodes, all the nodes that they have become one node with.
        """
        followers, seen = self.wiring.followers, set[str]()
        stack = [x for name in names for x in followers.get(name, []) if x not in names]
        while stack:
            name = stack.pop()
            if name in names:
                return name
            if name not in seen and self.positions[name] <= horizon:
                seen.update(group := groups.get(name, [name]))
                stack += [x for member in group for x in followers.get(member, [])]
        return None

    def leak(self, port: Port, user: str, slot: Slot) -> str:
        where = {OUTPUTS: "an output", TAGS: f"the tag {slot!r}"}.get(user)
        if where is not None:
            return f"the inner value {self.label(port)!r} is {where}. See `outside_uses`"
        return (
            f"the inner value {self.label(port)!r} is also used by {self.label(user)!r}, where the "
            "pattern does not tie it. See `outside_uses` and `inside_inputs`"
        )


def _modifiers(module: nn.Module) -> Iterator[str]:
    """The keywords that make a call another operation than its name says, as `alpha=` does."""
    function = getattr(module, "function", None)
    kwargs = module.kwargs if isinstance(module, Call) else getattr(function, "keywords", {})
    defaults = keyword_only_defaults(operation_of(module) or "") if kwargs else {}
    for name in kwargs.keys() & defaults.keys():
        if isinstance(kwargs[name], Tensor) or kwargs[name] != defaults[name]:
            yield name


class ModelGraphs:
    """A module, with the example and the options of one search."""

    def __init__(
        self,
        root: nn.Module,
        example: Any,
        *,
        nested: bool = True,
        trace: bool | Callable[[nn.Module, Owners], Flow | None] = False,
        trusted: str | None = None,
    ) -> None:
        """`trace` may be a function that gives a module's trace. For `trusted`, see `Owners`."""
        if not isinstance(root, nn.Module):
            raise FlowError(f"The flow is {kind_of(root)}. Pass a Flow, or a module.")
        nesting.check(root)
        self.root, self.example = unwrap(root), None if example is None else as_example(example)
        self.owners = Owners(self.root, self.example, nested, trusted)
        self.sites: list[Site] = []  # each before those inside it
        self.reached: list[Any] = []  # the matches that were passed over for their owner's sake
        parts: dict[int, set[str]] = {}  # the names of routed modules' parts, by their holder
        for module in self.owners.modules:
            for path in called_parts_of(module) if isinstance(module, Routed) else ():
                holder, name = holder_of(module, path)
                parts.setdefault(id(holder), set()).add(name)
            if view := self._view(module, parts.get(id(module), set()), trace):
                self.sites.append(Site(self, module, *view, self.owners.paths[id(module)]))

    def _view(self, module: nn.Module, parts: set[str], trace: Any) -> tuple[Flow, Form] | None:
        """`parts` are the children that a routed module calls."""
        children = {name: x for name, x in children_of(module).items() if x is not None}
        if isinstance(module, Flow):
            return module, "flow"
        if isinstance(module, Scope):
            return None
        if type(module).forward is nn.Sequential.forward:
            return _flow_of(children, module.training, is_chain=True), "chain"
        if trace and children and is_replaceable(module):
            if trace is True and self.example is None:
                raise FlowError(
                    f"trace=True runs the forward of {type(module).__name__}, which needs an "
                    "input. Pass `example=`."
                )
            flow = trace(module, self.owners) if callable(trace) else self.owners.trace_of(module)
            if flow is not None:
                return flow, "trace"
        # A switch is called and nothing else, wherever it stands.
        lone = {k: x for k, x in children.items() if k in parts or isinstance(x, Switch)}
        return (_flow_of(lone, module.training, is_chain=False), "lone") if lone else None

    @functools.cached_property
    def uses(self) -> Counter[int]:
        """How often the model refers to each module and parameter, by its id."""
        uses = Counter[int]()
        for module in self.root.modules():
            uses.update(map(id, [*children_of(module).values(), *module.parameters(False)]))
        for site in self.sites:  # a traced model's second calls, and its reads of weights
            paths = [node.alias_of for node in site.wiring.order if node.alias_of]
            uses.update(id(member_at(site.flow, x)) for x in (*paths, *site.wiring.values.values()))
        return uses

    @functools.cached_property
    def specs(self) -> Mapping[str, Any]:
        """By dotted port. A lone node's are not known."""
        views = {id(x.module): x.flow for x in self.sites if x.form in ("chain", "trace")}
        inference = ShapeInference(self.root, *(self.example or ((), {})), views=views)
        return inference.specs()

    def places(self, module: nn.Module) -> list[str]:
        """Every path of a module, those of a traced model's second calls too."""
        return self._places.get(id(module), [])

    @functools.cached_property
    def _places(self) -> dict[int, list[str]]:
        nesting.require_inspectable(self.root)
        places: dict[int, list[str]] = {}
        stack = [("", self.root)]
        while stack:
            path, module = stack.pop()
            places.setdefault(id(module), []).append(path)
            children = children_of(module)
            nodes = wiring_of(module).order if isinstance(module, Flow) else []
            again = [(n.name, module_at(children, n.path)) for n in nodes if n.alias_of]
            stack += [
                (below(path, k), unwrap(x)) for k, x in (*children.items(), *again) if x is not None
            ]
        return places


def _flow_of(children: dict[str, nn.Module], training: bool, is_chain: bool) -> Flow:
    def input_names() -> Iterable[str]:
        return (name for n in itertools.count() if (name := f"input_{n}") not in children)

    inputs = list(itertools.islice(input_names(), 1 if is_chain else len(children)))
    feeds = [*inputs, *children] if is_chain else inputs
    nodes = {name: Node(name, (Port(feed),)) for name, feed in zip(children, feeds, strict=False)}
    ends: dict[str, Any] = {"stream": Port(feeds[-1])}
    ends = ends if is_chain else {"outputs": {name: Port(name) for name in children}}
    return flow_over(Wiring({x: Input(x) for x in inputs}, {}, nodes, **ends), children, training)


def is_shared(model: ModelGraphs, *modules: nn.Module) -> bool:
    """Whether the model uses the weights of these anywhere else."""
    holders = [
        x for one in modules for x in one.modules() if next(x.parameters(), None) is not None
    ]
    weights = [x for one in modules for x in one.parameters()]
    return any(model.uses[id(x)] > 1 for x in (*holders, *weights))


class Skipped:
    """What a rewrite has left as it was, for one warning per reason."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, place: str, reason: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def __bool__(self) -> bool:
        return bool(self._places)

    def warn(self, noun: str, verb: str) -> None:
        for reason, (first, *others) in self._places.items():
            more = f" and {len(others)} more" if others else ""
            warnings.warn(f"{noun} {first!r}{more} was not {verb}: {reason}.", stacklevel=3)
