"""The changes that `with flow.edit() as g` offers, and making all or none of them the flow's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from .._callables import Layer, as_module
from .._modules import retiring
from ..errors import FlowError, locate, suggest
from ..graph.rewiring import OUTPUTS, STREAM, TAGS, Rewiring
from ..graph.wiring import Node, Port, Slot
from ..interop.pytorch import children_of
from ..routing.branches import with_branch, without_branch
from . import constants, in_place, names, nesting, signatures
from .base import FlowBase
from .codegen import generate
from .constants import owned
from .members import MISSING, Staging, member_at, prefixes_of

P = ParamSpec("P")
T = TypeVar("T")


def _while_open(
    method: Callable[Concatenate["Editor", P], T],
) -> Callable[Concatenate["Editor", P], T]:
    @functools.wraps(method)
    def checked(self: "Editor", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not self._is_open:
            raise FlowError("This edit has ended. Make changes inside `with flow.edit() as g`.")
        return method(self, *args, **kwargs)

    return checked


class Editor:
    """Collects the changes to one flow. A method that raises `FlowError` has changed nothing.

    Assign or change `name` and `metadata` to set those of the graph.
    """

    def __init__(self, flow: FlowBase) -> None:
        self.name = flow._graph.name
        self.metadata = dict(flow._graph.metadata)
        self._flow = flow
        self._graph = Rewiring(flow._graph)
        self._staging = Staging(flow)
        self._new_modules: list[nn.Module] = []
        self._resizes = False  # whether a router or a stack of experts may get new parameters
        # The nodes and values of a traced model that reach into a member under another name
        self._users_below: dict[str, list[str]] = {}
        aliases = [(n.name, n.alias_of) for n in flow._graph.nodes.values() if n.alias_of]
        nested = [(name, name) for name in flow._graph.nodes if "." in name]
        for name, path in (*aliases, *nested, *flow._graph.values.items()):
            for prefix in prefixes_of(path):
                self._users_below.setdefault(prefix, []).append(name)
        self._is_open = True

    @_while_open
    def add(self, name: str, module: Layer, *, outputs: Sequence[str] | None = None) -> None:
        """Add a node, with no edges yet. `outputs` names the parts of a tuple or dict result."""
        name, parts = self._new_name(name, "a node"), names.output_names(outputs)
        self._new_modules.append(self._checked(module, name))
        self._staging.put(name, self._new_modules[-1])
        self._graph.add(Node(name, outputs=parts))

    @_while_open
    def insert(
        self, name: str, module: Layer, *, after: str | None = None, before: str | None = None
    ) -> None:
        """Add a node on existing edges.

        With `after`, whatever read that port reads the new node. With `before`, only that input
        of a node does.
        """
        if (after is None) == (before is None):
            raise FlowError("insert needs one place. Pass after=port, or before=node.")
        graph = self._graph
        if after is not None:
            port = graph.port(after)
            self.add(name, module)
            graph.redirect(port, graph.port(name))
        else:
            target, given = graph.target(before)
            slot = 0 if given is None else given
            if slot not in graph.feeds[target]:
                raise FlowError(
                    f"Nothing feeds '{target}:{slot}', so there is no edge to insert into. Use "
                    "add and connect."
                )
            port = graph.feeds[target][slot]
            self.add(name, module)
            graph.feed(target, slot, graph.port(name))
        graph.feed(name, 0, port)

    @_while_open
    def replace(self, name: str, module: Layer, *, outputs: Any = ...) -> None:
        """Give a node another module. The node keeps its name, its edges and its `outputs`.

        If you pass other `outputs`, each edge moves to the part of the same name. Failing that,
        the edges of the old first part move to the new first part.
        """
        graph = self._graph
        old, new = graph.node(name), self._checked(module, name)
        parts = old.outputs if outputs is ... else names.output_names(outputs)
        node = dataclasses.replace(old, alias_of=None, outputs=parts)
        successors = {old.writes[0]: node.writes[0]} | {
            x: x for x in node.writes if x in old.writes
        }
        uses = graph.uses(old.name) if parts != old.outputs else []
        for (holder, _), port in uses:
            if port not in successors:
                raise FlowError(
                    f"Port {str(port)!r} is still used by {holder.lstrip(':')!r}, and `outputs` "
                    "lacks it. Keep that part, or disconnect it first."
                )
        for (holder, slot), port in uses:
            graph.feed(holder, slot, successors[port])
        graph.nodes[old.name], graph.touched[old.name] = node, None
        self._exchange([old], old.name, new)
        self._new_modules.append(new)

    @_while_open
    def remove(self, *names: str, bypass: bool = False) -> None:
        """Remove nodes, parameters, constants or tags that nothing else uses.

        With `bypass`, whatever read a node's first output reads its first input.
        """
        graph = self._graph
        known = (graph.nodes,) if bypass else (graph.nodes, graph.values, graph.tags)
        for name in names:
            if not isinstance(name, str) or not any(name in table for table in known):
                remedy = suggest(name, [other for table in known for other in table])
                is_input = isinstance(name, str) and name in graph.inputs
                remedy = "It is an input: use remove_input." if is_input else remedy
                raise FlowError(f"There is no node {name!r} to remove. {remedy}")
        tags = [name for name in dict.fromkeys(names) if name in graph.tags]
        going = [name for name in dict.fromkeys(names) if name not in graph.tags]
        paths = [graph.values.get(name) or graph.nodes[name].path for name in going]
        graph.remove(going, bypass=bypass)
        for tag in (tag for tag in tags if tag in graph.tags):
            graph.disconnect_slot(TAGS, tag)
        self._drop_unused(paths)

    @_while_open
    def prune(self) -> list[str]:
        """Remove the nodes, parameters and constants that no output needs. Return their names."""
        unneeded = self._graph.unneeded()
        self.remove(*unneeded)
        return unneeded

    @_while_open
    def connect(self, source: str, target: str) -> None:
        """Feed the port `source` to an input: "node:1", "node:keyword", or just "node".

        A bare "node" means the first input that this edit disconnected, or else input 0. Making
        the same connection again does nothing.
        """
        port, (name, slot) = self._graph.port(source), self._graph.target(target)
        module = member_at(self._staging.root, self._graph.nodes[name].path)
        if isinstance(slot, str):
            signatures.require_keyword(name, module, slot)
        self._graph.connect(port, name, slot)

    @_while_open
    def disconnect(self, source: str, target: str) -> None:
        """Remove the edge from `source` to "node:input", or all of its edges to "node"."""
        self._graph.disconnect(source, *self._graph.target(target))

    @_while_open
    def order(self, first: str, then: str) -> None:
        """Add a control edge, which carries no value: node `first` runs before node `then`."""
        self._graph.order(self._graph.node(first).name, self._graph.node(then).name)

    @_while_open
    def tag(self, name: str, port: str) -> None:
        """Give a port another name."""
        self._graph.require_free(name := names.port_name(name, "a tag"))
        self._graph.feed(TAGS, name, self._graph.port(port))

    @_while_open
    def add_input(
        self,
        name: str,
        *,
        shape: Sequence[int | None] | None = None,
        dtype: torch.dtype | None = None,
        default: Any = ...,
    ) -> None:
        """Add an input after the others, as `FlowBuilder.input` does."""
        declared = constants.declare(names.input_name(name), shape, dtype, default)
        self._graph.require_free(declared.name)
        if declared.default_buffer is not None:
            self._require_attribute_free(declared.default_buffer)
            self._staging.put(declared.default_buffer, owned(default, name))
        self._graph.inputs[declared.name] = declared

    @_while_open
    def remove_input(self, name: str) -> None:
        """Remove an input that nothing uses. Later inputs move up by one position."""
        declared = self._graph.inputs.get(name) if isinstance(name, str) else None
        if declared is None:
            raise FlowError(f"There is no input {name!r}. {suggest(name, self._graph.inputs)}")
        self._graph.remove([name])
        if declared.default_buffer is not None:
            self._staging.drop(declared.default_buffer)

    @_while_open
    def add_parameter(self, name: str, tensor: Tensor, *, trainable: bool = True) -> None:
        """As `FlowBuilder.parameter`."""
        self._add_value(name, constants.as_parameter(name, tensor, trainable))

    @_while_open
    def add_constant(self, name: str, value: Any) -> None:
        """As `FlowBuilder.constant`."""
        self._add_value(name, owned(value, name))

    @_while_open
    def add_output(self, name: str, port: str) -> None:
        """Return a port under `name`. While a flow has named outputs, it returns a dict of them."""
        if names.text(name, "an output") in self._graph.outputs:
            raise FlowError(f"The output name {name!r} is used twice. Choose another.")
        self._graph.feed(OUTPUTS, names.text(name, "an output"), self._graph.port(port))

    @_while_open
    def remove_output(self, name: str) -> None:
        """Stop returning `name`. With no named output left, the flow returns its result again."""
        self._graph.remove_output(name)

    @_while_open
    def set_result(self, port: str) -> None:
        """Return this port alone, in place of the old result or the named outputs."""
        self._graph.feed(STREAM, 0, self._graph.port(port))
        for name in list(self._graph.outputs):
            self._graph.remove_output(name)

    @_while_open
    def add_branch(
        self, node: str, branch: Layer, *, name: str | None = None, router: Layer | None = None
    ) -> None:
        """Add a last branch to a switch or gate, with a `name` if its branches have names.

        A learned router gets a new row of weights. If the router can't adapt, pass a new `router`.
        """
        module = self._checked(branch, node)
        self._change_branches(node, router, lambda old: with_branch(old, module, name, router))
        self._new_modules.append(module)

    @_while_open
    def remove_branch(self, node: str, branch: int | str, *, router: Layer | None = None) -> None:
        """Remove a branch of a switch or gate, by number or name. The others keep their keys.

        A learned router loses that row of weights, and so do stacked experts. If the router can't
        adapt, pass a new `router`.
        """
        self._change_branches(node, router, lambda old: without_branch(old, branch, router))

    def _change_branches(self, name: str, router: Any, change: Callable[[Any], nn.Module]) -> None:
        node = self._graph.node(name)
        if isinstance(router, nn.Module):
            self._checked(router, name)
        try:
            switch = change(member_at(self._staging.root, node.path))
        except FlowError as error:
            locate(error, f"node {name!r}")
            raise
        self._graph.nodes[name] = dataclasses.replace(node, alias_of=None)
        self._graph.touched[name] = None
        self._exchange([node], name, switch)
        self._resizes = True
        self._new_modules += [router] if isinstance(router, nn.Module) else []

    def _exchange(self, gone: list[Node], name: str, module: nn.Module) -> None:
        """Let go of the modules of nodes that the graph has lost, and give node `name` its own."""
        nodes = self._graph.nodes
        # A traced model's other calls of the old module keep it, under the first one's name.
        others = [nodes.get(other) for other in self._users_below.get(name, [])]
        successors = [other for other in others if other and other.alias_of == name]
        for successor in successors:
            alias_of = None if successor is successors[0] else successors[0].name
            nodes[successor.name] = dataclasses.replace(successor, alias_of=alias_of)
            self._users_below.setdefault(successors[0].name, []).append(successor.name)
        if successors:
            self._staging.put(successors[0].name, member_at(self._staging.root, name))
        self._staging.put(name, module)
        self._drop_unused([node.path for node in gone])

    def _add_value(self, name: str, value: Any) -> None:
        name = self._new_name(name, "a parameter or constant")
        if isinstance(value, nn.Module):
            self._checked(value, name)
        self._staging.put(name, value)
        self._graph.values[name] = name

    def _new_name(self, name: object, role: str) -> str:
        self._graph.require_free(checked := names.port_name(name, role))
        self._require_attribute_free(checked)
        return checked

    def _require_attribute_free(self, name: str) -> None:
        if name in names.TAKEN or member_at(self._staging.root, name) is not MISSING:
            owner = type(self._flow).__name__
            raise FlowError(
                f"The name {name!r} is taken by an attribute of {owner}. Choose another."
            )

    def _checked(self, layer: Layer, name: str) -> nn.Module:
        module = as_module(layer, f"The module for {name!r}")
        nesting.check(module, place=str(name), inside=self._flow)
        return module

    def _drop_unused(self, paths: list[str]) -> None:
        """Drop the members at these paths, unless a node or value is at or below them."""
        nodes, values = self._graph.nodes, self._graph.values
        for path in dict.fromkeys(paths):
            users = [path, *self._users_below.get(path, [])]
            used = (nodes[name].path if name in nodes else values.get(name, "") for name in users)
            if not any(path in prefixes_of(other) for other in used):
                self._staging.drop_if_loose(path)


# For rewrites. These are functions, since every method of an Editor is public.


def feeds_of(editor: Editor, name: str) -> Mapping[Slot, Port]:
    """The port that each input of a node reads, with the changes made so far."""
    return editor._graph.feeds[name]


def is_name_taken(editor: Editor, path: str) -> bool:
    """Whether the graph or an attribute of the flow has this name, with the changes made so far."""
    return editor._graph.has(path) or member_at(editor._staging.root, path) is not MISSING


def replace_nodes(
    editor: Editor,
    names: Sequence[str],
    node: Node,
    module: nn.Module | list[Port],
    results: Sequence[Port],
) -> None:
    """Replace the nodes `names`, given in their order, by one `node` that calls `module`.

    Whatever read `results[i]` reads the new node's output `i`. If `module` is a list of ports,
    no node is left: whatever read `results[i]` reads `module[i]`.
    """
    graph = editor._graph
    gone = [graph.nodes[name] for name in names]
    graph.substitute(list(names), node, dict(zip(results, node.writes, strict=False)))
    if isinstance(module, nn.Module):
        editor._exchange(gone, node.name, module)
    else:
        graph.dissolve(node.name, module)
        editor._drop_unused([old.path for old in gone])


@contextlib.contextmanager
def editing(flow: FlowBase, check: bool) -> Iterator[Editor]:
    with edit_lock(flow):
        wiring, editor = flow._graph, Editor(flow)
        try:
            yield editor
        finally:
            editor._is_open = False
        if flow._graph is not wiring or editor._staging.is_stale():
            raise FlowError(
                "The flow was converted or assigned to during the edit, which would undo that. "
                "Do it before or after the `with`."
            )
        with retiring(flow) if editor._resizes else contextlib.nullcontext():
            commit(editor, check)


def edit_lock(flow: FlowBase) -> contextlib.AbstractContextManager[None]:
    """Other threads' edits of this flow wait until the block ends."""
    return flow._edit_lock.held()


def commit(editor: Editor, check: bool) -> None:
    """Check the editor's changes on its shallow copy of the flow, then make them the flow's."""
    flow, graph = editor._flow, editor._graph
    staged: Any = editor._staging.root
    wiring = graph.finish(*names.labels(editor.name, editor.metadata))
    for path in (*wiring.values.values(), *(n.alias_of for n in wiring.order if n.alias_of)):
        if member_at(staged, path) is MISSING:
            raise FlowError(
                f"The graph uses {path!r}, which the new module lacks. Keep that attribute, or "
                "remove what uses it."
            )
    with contextlib.ExitStack() as undo:
        extent = nesting.check(staged, inside=flow)
        for node in (wiring.nodes[name] for name in graph.touched if name in wiring.nodes):
            signatures.check(node, member_at(staged, node.path), graph.vacated[node.name])
        for module in () if flow.training else editor._new_modules:
            for part in module.modules():
                undo.callback(setattr, part, "training", part.training)
            module.eval()
        copying = in_place.nodes_that_need_copies(wiring, children_of(staged), spare_inputs=True)
        state = {"_graph": wiring, "_copying": copying, "_program": generate(wiring, copying)}
        vars(staged).update(state)
        if check:
            check_shapes(staged, extent)
        undo.callback(restore, vars(flow), dict(vars(flow)))
        editor._staging.commit(**state)
        # Meanwhile, another thread may have put this flow into one of the new modules.
        for module in filter(children_of, editor._new_modules):
            nesting.check(module, inside=flow)
        undo.pop_all()


def restore(table: dict[str, Any], before: dict[str, Any]) -> None:
    """Give a table its earlier entries. Other threads never see it empty."""
    table.update(before)
    for name in table.keys() - before.keys():
        del table[name]


def check_shapes(flow: FlowBase, extent: nesting.Extent) -> None:
    """Refuse a flow whose declared shapes show that it can't run."""
    declared = any(x.shape is not None for x in flow._graph.inputs.values())
    if declared and flow._graph.nodes and extent.places <= nesting.MAX_PLACES:
        from .shapes.inference import ShapeInference  # only flows with declared shapes need it

        ShapeInference(flow, (), {}).require_fit()
