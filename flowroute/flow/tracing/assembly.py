"""A trace as a flow, whose members stand where the model's did."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..._modules import below
from ..._traced import Argument, Call, map_nested, name_of
from ...errors import FlowError
from ...graph.wiring import Input, Node, Port
from ...interop.pytorch import TABLES, children_of
from .. import names
from ..draft import Draft
from ..flow import Flow
from ..in_place import AUGMENTED, returns_new_tensor
from ..members import (
    MISSING,
    Scope,
    freeze_attributes,
    holder_of,
    member_at,
    module_at,
    prefixes_of,
)
from . import runtime
from .steps import Source, Step, Trace


class Assembly:
    def __init__(
        self, root: nn.Module, stays_whole: Callable[[nn.Module], bool], defaults: dict[str, Any]
    ) -> None:
        self._root, self._stays_whole, self._draft = root, stays_whole, Draft()
        self._flow = Flow()
        self._scopes: dict[int, Scope] = {}
        self._mirror(root, self._flow)
        self._ports: dict[Source | Step | Tensor, Port] = {}
        self._overwriters: list[str] = []
        for name, default in defaults.items():
            declared = Input(names.input_name(name), default=default)
            if isinstance(default, Tensor):
                declared = Input(name, default_buffer=self._own("", f"_default_{name}", default))
            self._draft.add_input(declared)
            self._ports[Source("input", name)] = Port(name)

    def flow(self, trace: Trace) -> Flow:
        for step in trace.steps:
            self._ports[step] = self._node(step)
        draft, result = self._draft, trace.result
        if type(result) is dict and result and all(type(key) is str and key for key in result):
            draft.outputs = {name: self._port(value, "") for name, value in result.items()}
            draft.paths = ()
        else:
            draft.paths = (self._port(result, ""),)
        self._mark_effects()
        flow = self._flow
        flow._graph = dataclasses.replace(draft.wiring(), name=type(self._root).__name__)
        flow._plan_copies()
        return flow

    def _mirror(self, module: nn.Module, scope: nn.Module) -> None:
        """Give `scope` the members of a module, with scopes for the children that were opened."""
        tables = {table: vars(module)[table].copy() for table in TABLES}
        for name in (name for table in tables.values() for name in table):
            if scope is self._flow and name in names.TAKEN:
                raise FlowError(
                    f"The model has a member {name!r}, and a flow uses that name itself. Rename "
                    "it, or wrap the model in an nn.Sequential."
                )
        vars(scope).update(tables, training=module.training)
        vars(scope).update({k: x for k, x in vars(module).items() if isinstance(x, Tensor)})
        for name, child in children_of(module).items():
            if child is not None and not self._stays_whole(child):
                if id(child) not in self._scopes:
                    self._mirror(child, self._scopes.setdefault(id(child), Scope()))
                children_of(scope)[name] = self._scopes[id(child)]
        freeze_attributes(scope, module)

    def _node(self, step: Step) -> Port:
        if isinstance(step.callee, Source):
            port = self._module_call(step, step.callee.name)
        else:
            port = self._function_call(step)
        self._overwriters += [port.owner] if step.inplace else []
        for path in step.result_of:
            vars(module_at(children_of(self._flow), path)).setdefault("_result", port.owner)
        return port

    def _module_call(self, step: Step, path: str) -> Port:
        args = tuple(self._port(value, step.scope) for value in step.args)
        kwargs = tuple((k, self._port(value, step.scope, k)) for k, value in step.kwargs.items())
        module = module_at(children_of(self._flow), path)
        name, alias_of = path, None
        if self._draft.has(path) or ":" in path:
            scope, _, base = path.rpartition(".")
            if module.state_dict():  # a second place would add keys
                name, alias_of = self._free_name(self._nearest_scope(scope), base), path
            else:
                name = self._own(scope, base, module)
        self._draft.nodes[name] = Node(name, args, kwargs, alias_of=alias_of)
        return Port(name)

    def _function_call(self, step: Step) -> Port:
        ports: list[Port] = []

        def argument(value: Any) -> Any:
            if not isinstance(value, (Source, Step, Tensor)):
                return value
            ports.append(self._port(value, step.scope))
            return Argument(len(ports) - 1)

        args, kwargs = map_nested(argument, (step.args, step.kwargs))
        call = Call(step.callee, args, kwargs, inplace=step.inplace)
        base = name_of(step.callee)[1:] if step.callee in AUGMENTED else name_of(step.callee)
        name = self._own(step.scope, names.snake_case(base) or "call", call)
        self._draft.nodes[name] = Node(name, tuple(ports), has_effect=step.is_premise)
        return Port(name)

    def _port(self, value: Any, scope: str, hint: str = "constant") -> Port:
        if isinstance(value, Source) and value not in self._ports:
            self._ports[value] = self._source(value)
        if isinstance(value, Tensor) and value not in self._ports:
            self._ports[value] = self._value(self._own("", "constant", value))
        if isinstance(value, (Source, Step, Tensor)):
            return self._ports[value]
        if isinstance(value, (tuple, list, dict, slice)):
            return self._function_call(Step(runtime.pack, (value,), scope=scope))
        return self._value(self._own(scope, hint, value))

    def _source(self, source: Source) -> Port:
        if source.kind == "member":
            return self._value(source.name)
        name = self._own(source.name, "is_training", runtime.Training())
        self._draft.nodes[name] = Node(name)
        return Port(name)

    def _value(self, path: str) -> Port:
        name, (scope, _, base) = path, path.rpartition(".")
        if (
            self._draft.has(path)
            or ":" in path
            or isinstance(member_at(self._flow, path), nn.Module)
        ):
            name = self._free_name(self._nearest_scope(scope), base)
        self._draft.values[name] = path
        return Port(name)

    def _own(self, scope: str, base: str, member: Any) -> str:
        """Add a member that the model did not have, and that adds no key. Return its path."""
        path = self._free_name(self._nearest_scope(scope), base)
        holder, name = holder_of(self._flow, path)
        if isinstance(member, nn.Module):
            if isinstance(member, (Call, runtime.Training)):
                member.training = holder.training
            children_of(holder)[name] = member
        else:  # a tensor too, which `.to` then leaves alone, as it does in the model
            vars(holder)[name] = member
        return path

    def _nearest_scope(self, path: str) -> str:
        """A module that stays whole is the model's too, so nothing may be added to it."""
        children = children_of(self._flow)
        usable = [p for p in prefixes_of(path) if isinstance(module_at(children, p), Scope)]
        return next((p for p in reversed(usable) if ":" not in p), "")

    def _free_name(self, scope: str, base: str) -> str:
        def is_taken(path: str) -> bool:
            return self._draft.has(path) or member_at(self._flow, path) is not MISSING

        return names.free(below(scope, base.replace(":", "_")), is_taken, self._draft.suffixes)

    def _mark_effects(self) -> None:
        """A node that works in place on memory which others see must do so here too."""
        draft, readers = self._draft, self._draft.wiring().count_reads()
        shared = {Port(name) for name in draft.values} | {p for p, n in readers.items() if n > 1}
        overwriters = set(self._overwriters)
        for name, node in draft.nodes.items():
            module = module_at(children_of(self._flow), node.path)
            # An operator that works in place overwrites its first argument, and returns it.
            is_simple = name in overwriters and _overwrites_only_first(module)
            if not shared.isdisjoint(node.reads[:1] if is_simple else node.reads):
                shared.update(() if returns_new_tensor(module) else node.writes)
                if name in overwriters:
                    draft.nodes[name] = dataclasses.replace(node, has_effect=True)
            elif name in overwriters and not readers[Port(name)]:
                draft.nodes[name] = dataclasses.replace(node, has_effect=True)


def _overwrites_only_first(module: nn.Module) -> bool:
    if not isinstance(module, Call):
        return False
    return module.function not in (runtime.only_if, runtime.no_grad) and "out" not in module.kwargs
