"""The graphs in a model that a pattern is matched in, and putting a changed one back.

A flow is one. Other modules are seen through a flow that is made for the purpose: a Sequential as a
chain, the branches of a switch as lone nodes, and on request any module as its trace.
"""

import contextlib
import functools
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from torch import nn

from .._kinds import is_kind
from .._paths import below
from .._torch import children_of, unwrap
from ..errors import FlowError, kind_of
from ..flow import nesting
from ..flow.flow import Flow
from ..flow.members import Scope, module_at
from ..flow.names import kind_name
from ..flow.shapes.inference import ShapeInference
from ..flow.tracing.convert import from_module, must_stay_whole
from ..graph.rewiring import OUTPUTS, TAGS
from ..graph.wiring import Input, Node, Port, Slot, Wiring
from ..routing.gate import Gate
from ..routing.stepwise import Stepwise
from ..routing.streams import flatten
from ..routing.switch import Switch
from .habits import asks_about_values, uses_of
from .kinds import Test

Example = tuple[tuple[Any, ...], dict[str, Any]]
Form = Literal["flow", "chain", "apart", "trace"]


class Site:
    def __init__(
        self, model: "Model", module: nn.Module, flow: Flow, form: Form, path: str
    ) -> None:
        self.model, self.module, self.flow, self.form, self.path = model, module, flow, form, path
        self.wiring: Wiring = flow._graph
        self._children = children_of(flow)
        self._objections: dict[tuple[Test, str], str | None] = {}
        self.positions = {node.name: number for number, node in enumerate(self.wiring.order)}
        self._uses: dict[Port, list[tuple[str, Slot]]] = {}
        uses = [(port, node.name, slot) for node in self.wiring.order for slot, port in node.feeds]
        uses += [(port, OUTPUTS, 0) for port in self.wiring.results]
        uses += [(port, TAGS, name) for name, port in self.wiring.tags.items()]
        for port, user, slot in uses:
            self._uses.setdefault(port, []).append((user, slot))

    @property
    def has_slots(self) -> bool:
        """Whether its nodes are the fixed places of a container, which can't come or go."""
        return self.form in ("chain", "apart")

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

    def objection(self, test: Test, node: Node) -> str | None:
        """Why the node does not pass an op's test."""
        if (test, node.name) not in self._objections:
            self._objections[test, node.name] = self._objection(test, node)
        return self._objections[test, node.name]

    def _objection(self, test: Test, node: Node) -> str | None:
        module = self.module_of(node.name)
        if test.kinds and not is_kind(module, test.kinds):
            return f"is {kind_name(module)}, where the pattern needs {test.describe()}"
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

    def leak(self, port: Port, user: str, slot: Slot) -> str:
        where = {OUTPUTS: "an output", TAGS: f"the tag {slot!r}"}.get(user)
        if where is not None:
            return f"the inner value {self.label(port)!r} is {where}. See `outside_uses`"
        return (
            f"the inner value {self.label(port)!r} is also used by {self.label(user)!r}, where the "
            "pattern does not tie it. See `outside_uses` and `inside_inputs`"
        )

    def write_back(self, undo: contextlib.ExitStack) -> None:
        """Make the module what its flow has been edited into."""
        if self.form == "trace":
            # Its owner may read `mlp.hidden_size`.
            plain = {k: x for k, x in vars(self.module).items() if not hasattr(self.flow, k)}
            vars(self.flow).update(plain)
            for holder, name in self.model.holders[id(self.module)]:
                _update(undo, children_of(holder), {name: self.flow})
        elif self.form != "flow":
            # Every layer keeps its key and its position, which others may count on.
            blank = {name: nn.Identity().train(self.module.training) for name in self.wiring.nodes}
            children = children_of(self.module) | blank | children_of(self.flow)
            _update(undo, vars(self.module), {"_modules": children})


def _update(undo: contextlib.ExitStack, table: dict[str, Any], new: dict[str, Any]) -> None:
    undo.callback(table.update, {key: table[key] for key in new})
    table.update(new)


class Model:
    """A module, with the example and the options of one search."""

    def __init__(self, root: nn.Module, example: Any, *, nested: bool, trace: bool) -> None:
        if not isinstance(root, nn.Module):
            raise FlowError(f"The flow is {kind_of(root)}. Pass a Flow, or a module.")
        nesting.check(root)
        self.root, self.example = unwrap(root), _as_call(example)
        self.sites: list[Site] = []  # each before those inside it
        self.holders: dict[int, list[tuple[nn.Module, str]]] = {id(self.root): []}
        self._trace = trace
        modules = list(self._walk(self.root, "", nested, is_branch_list=False))
        uses = {
            id(x): set().union(*(uses_of(*at) for at in self.holders[id(x)])) for x, _, _ in modules
        }
        for module, path, is_branch_list in modules:
            view = self._view(module, is_branch_list, uses[id(module)])
            if view is not None:
                form, flow = view
                self.sites.append(Site(self, module, flow, form, path))
                for holder in () if form == "flow" else _with_scopes(flow):  # it holds them too
                    for name, child in children_of(holder).items():
                        self.holders.setdefault(id(child), []).append((holder, name))

    def _walk(
        self, module: nn.Module, path: str, nested: bool, is_branch_list: bool
    ) -> Iterator[tuple[nn.Module, str, bool]]:
        yield module, path, is_branch_list
        for name, child in children_of(module).items() if nested else ():
            if child is None:
                continue
            holder, key = module, name
            while unwrap(child) is not child:  # it lives in its wrapper
                holder, (key, child) = child, next(iter(children_of(child).items()))
            is_new = id(child) not in self.holders
            self.holders.setdefault(id(child), []).append((holder, key))
            if is_new:
                holds_parts = isinstance(module, (Switch, Gate, Stepwise))
                is_list = holds_parts and isinstance(child, (nn.ModuleList, nn.ModuleDict))
                yield from self._walk(child, below(path, name), nested, is_list)

    def _view(
        self, module: nn.Module, is_branch_list: bool, uses: set[str]
    ) -> tuple[Form, Flow] | None:
        """`uses` is what its owners do with it besides calling it."""
        children = {name: x for name, x in children_of(module).items() if x is not None}
        if isinstance(module, Flow):
            return "flow", module
        if isinstance(module, Scope):
            return None
        if type(module).forward is nn.Sequential.forward and not uses:
            return "chain", _flow_of(children, module.training, is_chain=True)
        may_trace = self._trace and uses - {""} <= vars(module).keys()
        if may_trace and (traced := shallow_trace(module)) is not None:
            return "trace", traced
        # A switch is called and nothing else, wherever it stands, and so is a part of one.
        bodies = ["body"] if isinstance(module, Stepwise) else []
        parts = {
            k: x
            for k, x in children.items()
            if is_branch_list or isinstance(x, Switch) or k in bodies
        }
        return ("apart", _flow_of(parts, module.training, is_chain=False)) if parts else None

    @functools.cached_property
    def specs(self) -> Mapping[str, Any]:
        """By dotted port. A lone node's are not known."""
        views = {id(x.module): x.flow for x in self.sites if x.form in ("chain", "trace")}
        trial = ShapeInference(self.root, *(self.example or ((), {})), views=views)
        return trial.with_free_dimensions(trial.first())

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
            nodes = module._graph.order if isinstance(module, Flow) else []
            again = [(n.name, module_at(children, n.path)) for n in nodes if n.alias_of]
            stack += [
                (below(path, k), unwrap(x)) for k, x in (*children.items(), *again) if x is not None
            ]
        return places


def _with_scopes(holder: nn.Module) -> Iterator[nn.Module]:
    yield holder
    for child in children_of(holder).values():
        yield from _with_scopes(child) if isinstance(child, Scope) else ()


def shallow_trace(module: nn.Module) -> Flow | None:
    """A module's own forward as a flow, with its children whole. None if that loses anything."""
    has_forward = type(module).forward not in (nn.Module.forward, nn.Sequential.forward)
    if must_stay_whole(module) or not has_forward or not children_of(module):
        return None
    if _has_open_signature(module) or asks_about_values(module):
        return None
    lists = (nn.ModuleList, nn.ModuleDict)
    parts = [path for path, x in module.named_modules() if path and not isinstance(x, lists)]
    try:
        with warnings.catch_warnings(record=True) as losses:
            warnings.simplefilter("always")
            flow = from_module(module, keep=parts)
    except FlowError:
        return None
    return None if losses else flow


def _has_open_signature(module: nn.Module) -> bool:
    """Its callers may pass what a flow would not take."""
    parameters = inspect.signature(module.forward).parameters.values()
    return any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _flow_of(children: dict[str, nn.Module], training: bool, is_chain: bool) -> Flow:
    def input_names() -> Iterable[str]:
        return (name for n in itertools.count() if (name := f"input_{n}") not in children)

    inputs = list(itertools.islice(input_names(), 1 if is_chain else len(children)))
    feeds = [*inputs, *children] if is_chain else inputs
    nodes = {name: Node(name, (Port(feed),)) for name, feed in zip(children, feeds, strict=False)}
    ends: dict[str, Any] = {"stream": Port(feeds[-1])}
    ends = ends if is_chain else {"outputs": {name: Port(name) for name in children}}
    flow = Flow()
    vars(flow).update(_modules=dict(children), training=training)
    flow._graph = Wiring({name: Input(name) for name in inputs}, {}, nodes, **ends)
    flow._plan_copies()
    return flow


def _as_call(example: Any) -> Example | None:
    """A tuple is the arguments of a call, a dict its keywords, and anything else its one input."""
    if example is None:
        return None
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if type(example) is tuple else (example,)), {}
