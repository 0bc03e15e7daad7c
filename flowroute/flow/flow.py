"""`Flow`: a module that runs a graph."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._callables import as_module
from .._torch import children_of
from ..errors import FlowError, kind_of, locate
from ..graph import storage
from ..graph.graph import Graph, Input
from . import in_place
from .codegen import generate
from .draft import Draft

if TYPE_CHECKING:
    from .builder import FlowBuilder


class Flow(nn.Module):
    """A module that runs the graph of a `FlowBuilder`. Each node is a child of the same name.

    Get one from `FlowBuilder.build`, or subclass it. A subclass may add attributes and override
    `forward`, where `super().forward` runs the graph.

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

    def __init__(self, builder: "FlowBuilder") -> None:
        draft = getattr(builder, "_draft", None)
        if not isinstance(draft, Draft):
            raise FlowError(
                f"Flow was given {kind_of(builder)}. Pass a FlowBuilder, without calling .build()."
            )
        graph = draft.graph()
        super().__init__()
        for name, member in draft.members.items():
            if hasattr(self, name):
                raise FlowError(
                    f"The name {name!r} is taken by {type(self).__name__}. Give the node or value "
                    "another."
                )
            if isinstance(member, Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                super().__setattr__(name, member)
        self._graph = graph
        self._plan_copies()

    @property
    def graph(self) -> Graph:
        """The wiring: `graph.nodes` by name, and `graph.topological_order()`."""
        return self._graph

    @property
    def code(self) -> str:
        """The Python that `forward` runs, for reading. Its exact text may change."""
        return self._program.code

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        try:
            return program.function(self, *args, **kwargs)
        except Exception as error:
            node = program.failed_node(error)
            if node is not None:
                locate(error, f"node {node!r}")
            raise

    def _plan_copies(self) -> None:
        # Kept as state, so that a copy of the flow computes just what the original does.
        self._copying = in_place.nodes_that_need_copies(self._graph, children_of(self))
        self._generate()

    def _generate(self) -> None:
        self._program = generate(self._graph, self._copying)

    def _accepts(self, keyword: str) -> bool:
        return any(declared.name == keyword for declared in self._graph._inputs[1:])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("graph", "code"):
            raise FlowError(f"A flow's {name!r} is read-only. Choose another name.")
        if "_program" in vars(self) and name in self._graph._nodes:
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if "_program" not in vars(self) or name not in self._graph._nodes:
            return super().add_module(name, module)
        old, new = children_of(self).get(name), as_module(module, f"The new node {name!r}")
        super().add_module(name, new)
        # The code looks children up on every call. All that it fixes is who gets a copy.
        if not in_place.are_alike(old, new):
            self._plan_copies()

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
        inputs = tuple(map(converted, self._graph._inputs))
        if inputs != self._graph._inputs:
            self._graph = dataclasses.replace(self._graph, _inputs=inputs)
            self._generate()
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(super().__getstate__())
        del state["_program"]
        state["_graph"] = storage.dump(self._graph)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_graph": storage.load(state["_graph"])})
        self._generate()
