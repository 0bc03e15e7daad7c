"""`shapes`, and the check of declared shapes.

Symbolic sizes are slow, and give up at a module's first `if` on one. So a free dimension is found
by running twice at different sizes, and seeing which dimensions follow.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import unwrap
from ...errors import FlowError, MissingKeyError, kind_of, suggest
from ...graph.wiring import Input, Wiring
from ...routing.streams import flatten, unflatten
from .. import nesting
from ..flow import Flow
from ..inputs import check_input, is_constrained
from ..interpreter import bind
from ..parts import parts_of
from . import verdict
from .fakes import FakePass
from .model_copy import EXAMPLE_REACH
from .specs import UNKNOWN, describe, spec_of, with_free_dimensions

# For free dimensions: sizes that halve often, and then two extremes to test a failure against.
_SIZES = (32, 96)
_EXTREMES = (768, 1)
# Which of the dimensions of an example's tensor that are as large as the batch are the batch
_BATCH_RULES: tuple[Callable[[list[int], bool], list[int]], ...] = (
    lambda dims, is_first: [dim for dim in dims if dim == 0],
    lambda dims, is_first: [0] if is_first else [],
    lambda dims, is_first: dims[:1],
    lambda dims, is_first: [0] if is_first else dims[-1:],
)


class Shapes(Mapping[str, Any]):
    """What each port holds. A tag, or a node's name for its first output, is a key too."""

    def __init__(self, specs: dict[str, Any], aliases: dict[str, str]) -> None:
        self._specs, self._aliases = specs, aliases

    def __getitem__(self, port: str) -> Any:
        if port not in self:
            known = [*self._specs, *self._aliases]
            raise MissingKeyError(f"There is no port {port!r}. {suggest(port, known)}")
        return self._specs[self._aliases.get(port, port)]

    def __contains__(self, port: object) -> bool:
        return port in self._specs or port in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)

    def __repr__(self) -> str:
        return "\n".join(f"{port!r}: {describe(spec)}" for port, spec in self._specs.items())


def shapes(flow: nn.Module, /, *example: Any, **keywords: Any) -> Shapes:
    """Each port's `.shape`, `.dtype` and `.device`, for an example call or the declared inputs.

    It runs every branch on fake tensors, so it computes and changes nothing, and raises `FlowError`
    where shapes don't fit. The batch dimension is None. A port that can't be known is None.

    >>> from flowroute import FlowBuilder
    >>> flow = FlowBuilder(nn.Linear(4, 8)).through(nn.Flatten()).build()
    >>> shapes(flow, torch.randn(2, 3, 4))
    'x': float32[*, 3, 4]
    'linear': float32[*, 3, 8]
    'flatten': float32[*, 24]
    """
    trial = ShapeInference(flow, example, keywords)
    found = trial.with_free_dimensions(trial.checked())
    specs: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    for path, wiring in _wirings(trial.model, ""):
        for address in wiring.addresses():
            port = below(path, wiring.port(address))
            specs[port] = found.get(port)
            aliases |= {} if port == below(path, address) else {below(path, address): port}
    return Shapes(specs, aliases)


def _wirings(module: nn.Module, path: str) -> Iterator[tuple[str, Wiring]]:
    """Of each flow in the module, at each of its places."""
    module = unwrap(module)
    if isinstance(module, Flow):
        yield path, module._graph
    for name, part in parts_of(module):
        yield from _wirings(part, below(path, name))


def check_declared(flow: Flow) -> None:
    ShapeInference(flow, (), {}).checked()


class ShapeInference:
    """The fake passes of one model, on an example or else on its declared inputs."""

    def __init__(
        self,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        views: Mapping[int, nn.Module] | None = None,
    ) -> None:
        """`views` has flows to run in the place of the modules with these ids."""
        self._views = views or {}
        self._batch_rule = _BATCH_RULES[0]
        if not isinstance(model, nn.Module):
            raise FlowError(f"The flow is {kind_of(model)}. Pass a Flow, or a module.")
        self.extent = nesting.require_inspectable(model)
        self.model = unwrap(model)
        self.example = (args, kwargs) if args or kwargs else None
        is_flow = isinstance(self.model, Flow)
        self.declared: Mapping[str, Input] = self.model._graph.inputs if is_flow else {}
        if self.example is not None and type(self.model).forward is Flow.forward:
            check_example(self.model, args, kwargs)
        tensors = itertools.chain(model.parameters(), model.buffers())
        first = next((x for x in tensors if x.is_floating_point()), None)
        self._device = torch.get_default_device() if first is None else first.device
        usual = torch.get_default_dtype() if first is None else first.dtype
        shaped = [x for x in self.declared.values() if x.shape is not None]
        self._guesses = {x.name: usual for x in shaped if x.dtype is None}
        self.is_free = self.example is None and any(None in (x.shape or ()) for x in shaped)

    def checked(self, watched: Container[str] = ()) -> FakePass:
        """The first pass, unless it shows that the shapes don't fit."""
        first = self.first(watched)
        suspects = [path for path, x in first.failures.items() if verdict.is_about_shapes(x)]
        if suspects:
            # With norms in evaluation mode: in training they refuse a batch that they could serve.
            sizes = (*_SIZES, *_EXTREMES) if self.is_free else _SIZES[:1]
            # A free batch that happens to be one row does not make a choice per row go away.
            options = {"evaluating": True, "takes_one_for_many": self.is_free}
            runs = [self.run(size, (), **options) for size in sizes]
            with nesting.room_to_watch(self.extent):
                for path in suspects:
                    verdict.require_fit(path, runs, sizes_are_free=self.is_free)
        return first

    def with_free_dimensions(self, first: FakePass) -> dict[str, Any]:
        """The specs of the first pass, by port."""
        if self.example is None and not self.is_free:
            return first.ports
        if self.example is None:
            return self.merged(first.ports, self.run_again().ports)
        for self._batch_rule in _BATCH_RULES:
            second = self.run_again()
            if _passed(second) >= _passed(first):
                return self.merged(first.ports, second.ports)
        return first.ports  # it runs at no other size

    def run_again(self, watched: Container[str] = ()) -> FakePass:
        """A pass at other sizes than the first."""
        return self.run(_SIZES[1], watched)

    def merged(self, first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        merged = {key: with_free_dimensions(spec, second.get(key)) for key, spec in first.items()}
        # An example's own sizes hold, even where no others do.
        return {key: merged[key] or first[key] for key in first} if self.example else merged

    def run(self, size: int = _SIZES[0], watched: Container[str] = (), **options: bool) -> FakePass:
        """One pass with free dimensions of this size. An example is the first size as it is."""
        run = FakePass(watched, **options)
        with nesting.room_to_watch(self.extent), run.modes():
            run.attempt("", lambda: self._call(run, size))
        return run

    def _call(self, run: FakePass, size: int) -> Any:
        run.views = self._views
        twin: Any = run.module(self.model, "")
        if self.example is not None:
            args, kwargs = self._fake_example(run, is_resized=size != _SIZES[0])
            out = twin(*args, **kwargs)
            if not isinstance(twin, Flow):  # then all other ports have a dot in their names
                run.ports |= {
                    "input": spec_of([*args, *kwargs.values()][0]),
                    "output": spec_of(out),
                }
            return out
        if not isinstance(twin, Flow):
            return UNKNOWN
        inputs = {}
        for name, declared in self.declared.items():
            if declared.shape is not None:
                shape = [size if n is None else n for n in declared.shape]
                dtype = declared.dtype or self._guesses[name]
                inputs[name] = torch.empty(shape, dtype=dtype, device=self._device)
            elif declared.is_required:
                inputs[name] = UNKNOWN
        # The declared inputs are the graph's, whatever a subclass's own forward takes.
        return twin._program.function(twin, **inputs)

    def _fake_example(self, run: FakePass, is_resized: bool) -> Any:
        leaves, structure = flatten(self.example)
        first = next((x for x in leaves if isinstance(x, Tensor) and x.ndim), None)
        run.reach = EXAMPLE_REACH

        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return run.value(leaf)
            if is_resized and first is not None:
                batches = [dim for dim, size in enumerate(leaf.shape) if size == first.shape[0]]
                dims = self._batch_rule(batches, leaf is first)
                shape = [2 * n or 2 if dim in dims else n for dim, n in enumerate(leaf.shape)]
                return torch.empty(shape, dtype=leaf.dtype, device=leaf.device)
            return run.activation(leaf) if leaf.layout == torch.strided else UNKNOWN

        return unflatten([fake(leaf) for leaf in leaves], structure)

    def first(self, watched: Container[str] = ()) -> FakePass:
        """An input with no declared dtype is taken for floats, unless integers get further."""
        best = self.run(watched=watched)
        guessed = [] if self.example else list(self._guesses)
        for name, dtype in itertools.product(guessed, (torch.int64, torch.bool)):
            if not best.failures:
                break
            before, self._guesses[name] = self._guesses[name], dtype
            other = self.run(watched=watched)
            if _passed(other) > _passed(best):
                best = other
            else:
                self._guesses[name] = before
        return best


def _passed(run: FakePass) -> set[str]:
    return run.reached - run.failures.keys()


def check_example(flow: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        given = bind(flow, args, kwargs)
    except TypeError as error:
        raise FlowError(
            f"The example does not suit the flow: {error}. Pass its inputs, "
            f"{list(flow._graph.inputs)}, as you would call it."
        ) from None
    for name, declared in flow._graph.inputs.items():
        if is_constrained(declared):
            check_input(given[name], declared)
