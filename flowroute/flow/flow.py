"""`Flow`: a module that runs a graph."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._callables import as_module, deep_copy
from ..errors import FlowError, kind_of, locate, printable
from ..graph import storage
from ..graph.queries import arguments_of
from ..graph.wiring import Input, Wiring
from ..interop.dynamo import F, callback, copy_for, never_a_start, with_code
from ..interop.pytorch import children_of
from ..interop.transformers import wrap_save_pretrained
from . import in_place, names, nesting
from .base import EditLock, FlowBase
from .capture import OPEN_CAPTURES, is_captured, run_captured, run_captured_uncompiled
from .codegen import generate
from .constants import Container, reassigned
from .draft import Draft
from .editor import Editor, check_shapes, editing
from .members import Staging, refuse_frozen
from .view import Graph, graph_of

if TYPE_CHECKING:
    from .builder import FlowBuilder


def with_the_flows_signature(forward: F) -> F:
    return cast(F, _Signed(forward))


class _Signed:
    """Binds as a function does. Unlike a property, it lets an instance have its own `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    # Dynamo follows `super().forward` only into what passes for a function.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @never_a_start
    def __get__(self, flow: Any, owner: type | None = None) -> Any:
        if flow is None:
            return self.function
        program = flow.__dict__.get("_program")
        if program is None:
            return MethodType(self.function, flow)
        if program.signed is None:
            signed: Any = with_code(self.function, self.function.__code__)
            signed.__wrapped__ = program.function
            program.signed = signed
        return MethodType(program.signed, flow)


class Flow(FlowBase):
    """A module that runs the graph of a `FlowBuilder`. Each node is a child of the same name.

    `Flow(builder)` is `builder.build()`, and takes the same keywords. `Flow()` is an empty flow to
    `edit`. A subclass may add attributes and override `forward`. There, `super().forward` runs the
    graph.

    >>> from flowroute import FlowBuilder
    >>> class Net(Flow):
    ...     def __init__(self, width):
    ...         super().__init__(FlowBuilder(nn.Linear(4, width)).also(nn.GELU()))
    >>> print(Net(8).code)
    def forward(self, x):
        nodes = self._modules
        v0 = nodes['linear'].__call__(x)
        v1 = nodes['gelu'].__call__(v0)
        v0 = nodes['add'].__call__(v1, v0)
        del v1
        return v0
    <BLANKLINE>
    """

    def __init__(
        self,
        builder: "FlowBuilder | None" = None,
        *,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> None:
        draft = Draft() if builder is None else getattr(builder, "_draft", None)
        if not isinstance(draft, Draft):
            raise FlowError(
                f"Flow was given {kind_of(builder)}. Pass a FlowBuilder, without calling .build()."
            )
        wiring = Wiring() if builder is None else draft.wiring()
        name, metadata = names.labels(name, metadata)
        super().__init__()
        wrap_save_pretrained()
        vars(self)["_edit_lock"] = EditLock()
        for key, member in draft.members.items():
            if hasattr(self, key):
                raise FlowError(
                    f"The name {key!r} is taken by {type(self).__name__}. Give the node or value "
                    "another."
                )
            if isinstance(member, Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(key, member)
            else:
                super().__setattr__(key, member)
        extent = nesting.check(self)
        self._graph = dataclasses.replace(wiring, name=name, metadata=metadata)
        self._plan_copies()
        if check:
            check_shapes(self, extent)

    @property
    def graph(self) -> Graph:
        """A read-only snapshot of the graph, for queries."""
        return graph_of(self, assemble)

    @property
    def code(self) -> str:
        """The Python that `forward` runs, for reading. Its exact text may change."""
        return self._program.code

    def edit(self, *, check: bool = True) -> contextlib.AbstractContextManager[Editor]:
        """Change the graph. When the block ends, all of the changes take effect, or none does.

        If inputs declare shapes, the shapes are then checked, unless `check` is false.

        >>> from flowroute import FlowBuilder
        >>> flow = FlowBuilder(nn.Linear(4, 8)).through(nn.Dropout()).build()
        >>> with flow.edit() as g:
        ...     g.insert("norm", nn.LayerNorm(8), after="linear")
        ...     g.remove("dropout", bypass=True)
        >>> flow.graph.topological_order()
        ['linear', 'norm']
        """
        return editing(self, check)

    @with_the_flows_signature
    @never_a_start
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the graph on its inputs, which go by position or by name."""
        program = self._program
        try:
            if OPEN_CAPTURES and is_captured(self):
                if is_dynamo_compiling() or callback() is not None:
                    return run_captured_uncompiled(self, args, kwargs)
                return run_captured(self, args, kwargs)
            if is_dynamo_compiling() or callback() is None:
                return program.function(self, *args, **kwargs)
            return copy_for(self, program.function)(self, *args, **kwargs)
        except Exception as error:
            node = program.failed_node(error)
            if node is not None:
                locate(error, f"node {node!r}")
            raise

    def extra_repr(self) -> str:
        wiring = self._graph
        lines = [] if wiring.name is None else [f"name: {wiring.name}"]
        lines += [f"inputs: {', '.join(wiring.inputs)}"] if wiring.inputs else []
        for node in wiring.order:
            parts = f" [{', '.join(node.outputs)}]" if node.outputs else ""
            after = f" (after {', '.join(node.after)})" if node.after else ""
            lines.append(f"{node.name}{parts} <- {arguments_of(node) or '()'}{after}")
        outputs = [f"{name}={port}" for name, port in wiring.outputs.items()] or wiring.results
        lines += [f"returns: {', '.join(map(str, outputs))}"] if outputs else []
        return "\n".join(map(printable, lines))

    def _plan_copies(self, *, spare_inputs: bool = False) -> None:
        # Kept as state, so that a copy of the flow computes just what the original does.
        self._copying = in_place.nodes_that_need_copies(
            self._graph, children_of(self), spare_inputs=spare_inputs
        )
        self._generate()

    def _generate(self) -> None:
        self._program = generate(self._graph, self._copying)

    def _accepts(self, keyword: str) -> bool:
        inputs = list(self._graph.inputs)
        return keyword in inputs[1:]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("graph", "code") or (
            name == "edit" and isinstance(value, (nn.Module, nn.Parameter))
        ):
            raise FlowError(f"A flow's {name!r} is read-only. Choose another name.")
        refuse_frozen(self, name, value)
        if "_program" in vars(self) and name in self._graph.nodes:
            self.add_module(name, value)
        elif isinstance(vars(self).get("_modules", {}).get(name), Container):
            super().__setattr__(name, reassigned(value, name))
        else:
            super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if "_program" not in vars(self) or name not in self._graph.nodes:
            return super().add_module(name, module)
        old, new = children_of(self).get(name), as_module(module, f"The new node {name!r}")
        if self._graph.nodes[name].alias_of is not None:
            raise FlowError(
                f"Node {name!r} calls the module at {self._graph.nodes[name].path!r}. Assign that "
                "one, or replace this call alone in `with flow.edit()`."
            )
        nesting.check(new, place=name, inside=self)
        super().add_module(name, new)
        # The code looks children up on every call. All that it fixes is who gets a copy.
        if not in_place.are_alike(old, new):
            self._plan_copies(spare_inputs=in_place.may_overwrite_input(new))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to`, `.double` and the like convert a declared float type along with the weights."""

        def converted(declared: Input) -> Input:
            if declared.dtype is None or not declared.dtype.is_floating_point:
                return declared
            dtype = fn(torch.empty(0, dtype=declared.dtype, device="cpu")).dtype
            return (
                declared if dtype == declared.dtype else dataclasses.replace(declared, dtype=dtype)
            )

        super()._apply(fn, recurse)
        inputs = {name: converted(declared) for name, declared in self._graph.inputs.items()}
        if inputs != self._graph.inputs:
            self._graph = dataclasses.replace(self._graph, inputs=inputs)
            self._generate()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        del state["_program"], state["_edit_lock"]
        state["_graph"] = storage.dump(self._graph)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = {"_graph": storage.load(state["_graph"]), "_edit_lock": EditLock()}
        super().__setstate__(state | own)
        self._generate()
        wrap_save_pretrained()

    __deepcopy__ = deep_copy


def assemble(wiring: Wiring, source: nn.Module) -> Flow:
    """A flow with this wiring, and with the members that it names taken from `source`."""
    flow = Flow()
    flow.training = source.training
    staging = Staging(flow)
    defaults = [x.default_buffer for x in wiring.inputs.values() if x.default_buffer]
    paths = [*(node.path for node in wiring.order), *wiring.values.values(), *defaults]
    staging.share(paths, source)
    staging.commit(_graph=wiring)
    flow._plan_copies()
    return flow


def wiring_of(flow: Flow) -> Wiring:
    """The flow's graph as data. Each edit makes a new object, so `is` tells of a change."""
    return flow._graph


def flow_over(wiring: Wiring, children: Mapping[str, nn.Module], training: bool) -> Flow:
    """A flow that calls these very modules. Neither their names nor the wiring are checked."""
    flow = Flow()
    flow.training = training
    children_of(flow).update(children)
    flow._graph = wiring
    flow._plan_copies()
    return flow


def plan_copies_again(flow: Flow) -> None:
    """Decide again which nodes get copies, after a module inside began to work in place."""
    flow._plan_copies(spare_inputs=True)
