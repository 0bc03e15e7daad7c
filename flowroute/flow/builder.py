"""`FlowBuilder`: the verbs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor, nn

from .._callables import Layer, accepts, as_module, takes_arguments
from ..errors import FlowError, Unfinished, UnfinishedError, locate, require_options
from ..graph.wiring import Port
from ..routing.branches import Branches
from ..routing.cascade import Cascade
from ..routing.gate import Gate
from ..routing.loop import Loop
from ..routing.routed import Routed, control_flow_of
from ..routing.switch import Switch
from . import constants, names
from .constants import owned
from .draft import Draft
from .flow import Flow
from .merge import Merge
from .slices import Map

_NOT_BUILT = "This is a FlowBuilder, and not yet a module. End its chain of verbs with .build()."


class FlowBuilder(Unfinished):
    """Builds a `Flow` by chaining modules and functions.

    The builder keeps track of the stream: the value that the next node will get. Each method
    changes the builder and returns it. A method that raises leaves the builder as it was.
    `copy.copy` forks a builder, and the two builders share the modules that were added so far.
    `FlowBuilder(module)` is short for `FlowBuilder().input("x").through(module)`.

    >>> flow = (
    ...     FlowBuilder(nn.Linear(4, 8))
    ...     .through(torch.relu)
    ...     .also(nn.Linear(8, 8))
    ...     .through(nn.Linear(8, 2), name="head")
    ...     .build()
    ... )
    >>> flow(torch.randn(3, 4)).shape
    torch.Size([3, 2])
    >>> flow.graph.topological_order()
    ['linear', 'relu', 'linear_1', 'add', 'head']
    """

    _description = "a FlowBuilder that lacks its .build()"

    def __init__(self, module: Layer | None = None) -> None:
        self._draft = Draft()
        if module is not None:
            self.through(module)

    def __copy__(self) -> Self:
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), _draft=self._draft.fork())
        return fork

    if not TYPE_CHECKING:  # a type checker should go on finding both mistakes

        def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise FlowError(_NOT_BUILT)

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(Flow, name):
                raise UnfinishedError(_NOT_BUILT)
            return object.__getattribute__(self, name)

    def input(
        self,
        name: str,
        *,
        shape: Sequence[int | None] | None = None,
        dtype: torch.dtype | None = None,
        default: Any = ...,
    ) -> Self:
        """Add an input, passed by position or keyword. The first one starts the stream.

        Every call of the flow checks `shape` and `dtype`. None in `shape` allows any size.
        """
        declared = constants.declare(names.input_name(name), shape, dtype, default)
        with self._draft.atomic():
            self._draft.add_input(declared)
            if declared.default_buffer is not None:
                self._draft.add_member(declared.default_buffer, owned(default, name))
        return self

    def parameter(self, name: str, tensor: Tensor, *, trainable: bool = True) -> Self:
        """Add a parameter to the flow. A tensor is copied, and an `nn.Parameter` is shared."""
        return self._value(name, constants.as_parameter(name, tensor, trainable))

    def constant(self, name: str, value: Any) -> Self:
        """Add a fixed value that the flow owns. Each tensor in it is copied into a buffer."""
        return self._value(name, owned(value, name))

    def through(
        self, module: Layer, *, name: str | None = None, outputs: Sequence[str] | None = None
    ) -> Self:
        """Feed the stream to a module or function.

        `outputs` names the parts of a tuple or dict result. Each part becomes the port
        "node:part", and the first part becomes the stream.
        """
        draft, layer = self._draft, as_module(module, "The argument of .through()")
        with draft.atomic():
            stream = draft.stream("through")
            parts = names.output_names(outputs)
            draft.paths = (draft.add_node(layer, (stream,), name, outputs=parts),)
        return self

    def tag(self, name: str) -> Self:
        """Name the stream, to come back to it with `at`, `using` or `output`."""
        with self._draft.atomic():
            self._draft.add_tag(names.port_name(name, "a tag"), self._draft.stream("tag"))
        return self

    def at(self, *ports: str) -> Self:
        """Move the stream to a port. Several ports open parallel paths, for `merge`."""
        if not ports:
            raise FlowError(".at() got no port. Name at least one.")
        self._draft.paths = tuple(map(self._draft.port, ports))
        return self

    def using(self, /, *ports: str, **renamed: str) -> Self:
        """Give ports to the last node (after `also`, to `main`) as keyword arguments.

        `.using("mask")` passes `mask=`, `.using("rnn:state")` passes `state=`, and
        `.using(key="memory")` passes the port "memory" as `key=`.
        """
        draft = self._draft
        if not draft.last:
            raise FlowError(".using() feeds the last node, but there is none. Add one first.")
        if not ports and not renamed:
            raise FlowError(".using() got no port. Name at least one.")
        node = draft.nodes[draft.last[0]]
        given: dict[str, Port] = {}
        for keyword, address in [*((None, port) for port in ports), *renamed.items()]:
            port = draft.port(address)
            keyword = names.text(keyword or address.rpartition(":")[2], "a keyword")
            if port.owner in draft.last:
                raise FlowError(
                    f"Node {node.name!r} can't use {address!r}, which comes from its own result. "
                    "Use an earlier port."
                )
            if keyword in given or keyword in dict(node.kwargs):
                raise FlowError(f"Node {node.name!r} gets {keyword!r} twice. Give it once.")
            if not accepts(draft.members[node.name], keyword, if_unknown=True):
                remedy = f"Rename it, as in .using(its_keyword={address!r})"
                member = draft.members[node.name]
                if isinstance(member, Routed) and control_flow_of(member) != "gate":
                    remedy += ", and list a branch's keyword in `per_row` or `whole`"
                raise FlowError(f"Node {node.name!r} accepts no keyword {keyword!r}. {remedy}.")
            given[keyword] = port
        draft.add_keywords(node.name, given)
        return self

    def also(self, main: Layer, *, skip: Layer | None = None, name: str | None = None) -> Self:
        """Add a residual: `main(x) + x`, or `main(x) + skip(x)`. `name` is the name of `main`."""
        draft = self._draft
        with draft.atomic():
            stream = shortcut = draft.stream("also")
            result = draft.add_node(as_module(main, "The argument of .also()"), (stream,), name)
            if skip is not None:
                shortcut = draft.add_node(as_module(skip, "The skip of .also()"), (stream,))
            total = draft.add_node(Merge("add"), (result, shortcut), default_name="add")
            draft.paths, draft.last = (total,), (result.owner, total.owner)
        return self

    def split(self, *modules: Layer) -> Self:
        """Feed the stream to each module, opening parallel paths for `merge`."""
        if len(modules) < 2:
            raise FlowError(
                f".split() needs at least two modules, but got {len(modules)}. Pass each as an "
                "argument of its own, with nn.Identity() for a path that does nothing."
            )
        draft = self._draft
        layers = [as_module(module, f"Path {i} of .split()") for i, module in enumerate(modules)]
        with draft.atomic():
            stream = draft.stream("split")
            draft.paths = tuple(draft.add_node(layer, (stream,)) for layer in layers)
        return self

    def merge(self, how: str | Layer, *, dim: int = -1, name: str | None = None) -> Self:
        """Join the parallel paths into one stream.

        `how` is "add", "mean", "mul", "cat" or "stack" (the last two along `dim`), or a module or
        function that takes one argument per path.
        """
        draft = self._draft
        if len(draft.paths) < 2:
            raise FlowError(
                ".merge() has no parallel paths to join. Open them with .split(), or with .at() "
                "and several ports."
            )
        if dim != -1 and how not in ("cat", "stack"):
            raise FlowError("Only 'cat' and 'stack' merge along a dimension. Leave `dim` out.")
        layer: nn.Module
        if isinstance(how, str):
            layer, default = Merge(str.__str__(how), dim), str.__str__(how)
        else:
            layer, default = as_module(how, "The argument of .merge()"), None
            if not takes_arguments(layer, len(draft.paths)):
                raise FlowError(
                    f"The argument of .merge() can't take {len(draft.paths)} paths. Give it one "
                    "positional argument for each."
                )
        with draft.atomic():
            draft.paths = (draft.add_node(layer, draft.paths, name, default_name=default),)
        return self

    def fork(self, module: Layer, *, name: str | None = None) -> Self:
        """Add a side node, such as an auxiliary head. The stream stays where it is."""
        layer = as_module(module, "The argument of .fork()")
        with self._draft.atomic():
            self._draft.add_node(layer, (self._draft.stream("fork"),), name)
        return self

    def map(self, module: Layer, *, dim: int = 1, name: str | None = None) -> Self:
        """Apply one module to each slice along `dim`, and stack the results along `dim`.

        The module is called once, with the slices joined into one batch.
        """
        return self._control("map", name, Map, module, dim)

    def switch(
        self, router: Layer, branches: Branches, *, name: str | None = None, **options: Any
    ) -> Self:
        """Feed the stream to `Switch(router, branches, **options)`."""
        return self._control("switch", name, Switch, router, branches, options=options)

    def gate(
        self, router: Layer | Mapping[str, Any], branches: Branches, *, name: str | None = None
    ) -> Self:
        """Feed the stream to every branch, and mix them by the router's weights `[*rows, n]`.

        Several routers in a dict share one run of the branches. Their mixes are the ports
        "gate:key", and are left open as parallel paths.
        """
        is_several = isinstance(router, (Mapping, nn.ModuleDict)) and len(router) > 0
        outputs = names.output_names(list(router)) if is_several else None  # type: ignore[arg-type]
        return self._control("gate", name, Gate, router, branches, outputs=outputs)

    def loop(
        self,
        body: Layer,
        *,
        times: int | None = None,
        until: Layer | None = None,
        while_: Layer | None = None,
        max_steps: int | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Self:
        """Feed the stream to a `Loop` with these arguments."""
        options |= {"times": times, "until": until, "while_": while_, "max_steps": max_steps}
        return self._control("loop", name, Loop, body, options=options)

    def cascade(
        self,
        stages: Iterable[Any],
        heads: Iterable[Any],
        until: Layer,
        *,
        name: str | None = None,
        **options: Any,
    ) -> Self:
        """Feed the stream to `Cascade(stages, heads, until, **options)`."""
        return self._control("cascade", name, Cascade, stages, heads, until, options=options)

    def output(self, name: str, port: str | None = None) -> Self:
        """Return a port, by default the stream, under `name`. The flow then returns a dict."""
        draft, name = self._draft, names.text(name, "an output")
        if name in draft.outputs:
            raise FlowError(f"The output name {name!r} is used twice. Choose another.")
        draft.outputs[name] = draft.stream("output") if port is None else draft.port(port)
        return self

    def build(
        self,
        *,
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> Flow:
        """Check that the graph is finished, and return it as a module.

        If inputs declare shapes, this also checks that every node fits, unless `check` is false.
        """
        return Flow(self, name=name, metadata=metadata, check=check)

    def _control(
        self,
        verb: str,
        name: str | None,
        cls: type,
        *args: Any,
        options: Mapping[str, Any] = {},
        outputs: tuple[str, ...] | None = None,
    ) -> Self:
        draft = self._draft
        with draft.atomic():
            stream = draft.stream(verb)
            name = draft.free_name(verb) if name is None else name
            try:
                require_options(options, cls)
                module = cls(*args, **options)
            except FlowError as error:
                locate(error, f"node {name!r}")
                raise
            draft.add_node(module, (stream,), name, outputs=outputs)
            draft.paths = tuple(draft.nodes[draft.last[0]].writes)
        return self

    def _value(self, name: str, value: Any) -> Self:
        with self._draft.atomic():
            self._draft.add_value(names.port_name(name, "a parameter or constant"), value)
        return self
