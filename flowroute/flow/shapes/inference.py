"""`shapes`, and the check of declared shapes.

Symbolic sizes are slow, and give up at a module's first `if` on one. So a free dimension is found
by running twice at different sizes, and seeing which dimensions follow.
"""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._modules import below
from ...errors import FlowError, MissingKeyError, first_line, kind_of, suggest
from ...graph.wiring import Input, Wiring
from ...interop.modes import is_fake_limitation
from ...interop.pytorch import unwrap
from ...routers import HashRouter
from ...routing import columns
from ...routing.streams import flatten, unflatten
from ...trials.running import Example, run_copy, why_not_real
from .. import nesting
from ..base import FlowBase, parts_of, runs_only_its_graph
from ..interpreter import Observer, bind
from ..merge import Merge
from .fakes import Failure, FakePass
from .specs import UNKNOWN, TensorSpec, UnknowableError, describe, with_free_dimensions

# Sizes for free dimensions, which halve often. The check's batch has every divisor up to 8, and is
# no layer's width.
_FIRST, SECOND_SIZE, _CHECKED_BATCH = 32, 96, 6720


class Shapes(Mapping[str, Any]):
    """What each port holds. Tags are keys too, and a node's name stands for its first output."""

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

    A copy of the flow runs on fake tensors, and takes every branch. Where shapes don't fit, this
    raises `FlowError`. A free dimension, such as the batch, is None. So is an unknown port.

    >>> from flowroute import FlowBuilder
    >>> flow = FlowBuilder(nn.Linear(4, 8)).through(nn.Flatten()).build()
    >>> shapes(flow, torch.randn(2, 3, 4))
    'x': float32[*, 3, 4]
    'linear': float32[*, 3, 8]
    'flatten': float32[*, 24]
    """
    inference = ShapeInference(flow, example, keywords)
    found = inference.with_free_dimensions(inference.checked())
    specs: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    for path, wiring in _wirings(inference.model, ""):
        for address in wiring.addresses():
            port = below(path, wiring.port(address))
            specs[port] = found.get(port)
            aliases |= {} if port == below(path, address) else {below(path, address): port}
    return Shapes(specs, aliases)


def _wirings(module: nn.Module, path: str) -> Iterator[tuple[str, Wiring]]:
    """Of each flow in the module, at each of its places."""
    module = unwrap(module)
    if isinstance(module, FlowBase):
        yield path, module._graph
    for name, part in parts_of(module):
        yield from _wirings(part, below(path, name))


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
        if not isinstance(model, nn.Module):
            raise FlowError(f"The flow is {kind_of(model)}. Pass a Flow, or a module.")
        nesting.require_inspectable(model)
        self.model, self._views = unwrap(model), views or {}
        self.example = (args, kwargs) if args or kwargs else None
        is_flow = isinstance(self.model, FlowBase)
        self.declared: Mapping[str, Input] = self.model._graph.inputs if is_flow else {}
        if self.example is not None and runs_only_its_graph(self.model):
            _check_example(self.model, args, kwargs)
        tensors = itertools.chain(model.parameters(), model.buffers())
        weight = next((x for x in tensors if x.is_floating_point()), None)
        self._device = torch.get_default_device() if weight is None else weight.device
        self._dtype = torch.get_default_dtype() if weight is None else weight.dtype
        used = {} if self.example else self.declared
        shapes = {name: x.shape for name, x in used.items() if x.shape is not None}
        self._has_open_dtypes = any(used[name].dtype is None for name in shapes)
        self.has_free_batch = any(None in shape[:1] for shape in shapes.values())
        self.has_other_free_sizes = any(None in shape[1:] for shape in shapes.values())
        self.is_free = self.has_free_batch or self.has_other_free_sizes

    def specs(self) -> dict[str, Any]:
        """What each port holds, by dotted path. Past a node that fails, that is None."""
        return self.with_free_dimensions(self.run(FakePass()))

    def checked(self, measured: Container[str] = ()) -> FakePass:
        """The first pass, unless it shows that the shapes don't fit."""
        first = self.run(FakePass(measured))
        for failure in first.failures.values():
            if isinstance(failure.error, RecursionError):
                raise nesting.too_deep_to_inspect() from failure.error
        if suspects := [(path, x) for path, x in first.failures.items() if _is_suspect(x)]:
            self.require_fit()
            self._require_example_to_run(*suspects[0])
        return first

    def require_fit(self) -> None:
        """Refuse a layer of torch's or ours that fails, unless a free size might be the cause."""
        if self.has_other_free_sizes:
            return
        check = FakePass(is_check=True, has_free_batch=self.has_free_batch)
        for path, failure in self.run(check, _CHECKED_BATCH).failures.items():
            if _is_suspect(failure) and self._is_certain(failure):
                raise _mismatch(path, failure, failure.error) from failure.error

    def _is_certain(self, failure: Failure) -> bool:
        """Other code may just dislike fake tensors, and a layer may have wanted integers."""
        fed = flatten([feed.spec for feed in failure.feeds])[0]
        if failure.call is None:  # one of our checks, which may also object to an unknown input
            if not isinstance(failure.error, FlowError) or not all(
                type(x) is TensorSpec for x in fed
            ):
                return False
            return not self._has_open_dtypes or len(fed) <= 1
        layer, tensors = failure.call
        if any(size and size % _CHECKED_BATCH == 0 for x in tensors for size in x.shape[1:]):
            return False
        may_want_integers = len(set(map(id, tensors))) > 1 or isinstance(
            layer, (nn.EmbeddingBag, HashRouter)
        )
        return isinstance(layer, Merge) or not (self._has_open_dtypes and may_want_integers)

    def _require_example_to_run(self, path: str, failure: Failure) -> None:
        """For any other failure on fake tensors, real ones tell."""
        if self.example is not None and not why_not_real(self.model, self.example):
            errors = []
            for gradients in (False, True):
                try:
                    run_copy(self.model, self.example, training=False, gradients=gradients)
                    return
                except Exception as error:
                    errors.append(error)
            raise _mismatch(path, failure, errors[0]) from errors[0]

    def with_free_dimensions(self, first: FakePass) -> dict[str, Any]:
        """The specs of the first pass by port, with None for each size that is free."""
        if self.example is None:
            second = self.run(FakePass(), SECOND_SIZE, SECOND_SIZE) if self.is_free else first
            return merged(first.ports, second.ports)
        for example in _with_double_batch(self.example):
            second = FakePass()
            second.run(self.model, example, views=self._views, graph_only=False)
            if _passed(second) >= _passed(first):
                free = merged(first.ports, second.ports)
                return {port: free[port] or spec for port, spec in first.ports.items()}
        return first.ports  # it runs at no other size

    def run(self, run: FakePass, batch: int = _FIRST, others: int = _FIRST) -> FakePass:
        """Make a pass on the example as it is, or on declared inputs with these free sizes."""
        if self.example is not None:
            run.run(self.model, self.example, views=self._views, graph_only=False)
        elif isinstance(self.model, FlowBase):
            inputs = {name: UNKNOWN for name, x in self.declared.items() if x.is_required}
            for name, x in self.declared.items():
                if x.shape is not None:
                    sizes = (batch, *[others] * len(x.shape))
                    shape = tuple(
                        b if a is None else a for a, b in zip(x.shape, sizes, strict=False)
                    )
                    inputs[name] = TensorSpec(shape, x.dtype or self._dtype, self._device)
            run.has_open_dtypes = self._has_open_dtypes
            run.run(self.model, ((), inputs), views=self._views, graph_only=True)
        return run


def merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """The specs of one pass, free wherever those of a pass at other sizes differ."""
    return {key: with_free_dimensions(spec, second.get(key)) for key, spec in first.items()}


def _passed(run: FakePass) -> set[str]:
    return run.reached - run.failures.keys()


def _is_suspect(failure: Failure) -> bool:
    error = failure.error
    return not (is_fake_limitation(error) or isinstance(error, (UnknowableError, RecursionError)))


def _mismatch(path: str, failure: Failure, error: Exception) -> FlowError:
    feeds = [f"{x.port!r} gives {x.target!r} {describe(x.spec)}" for x in failure.feeds]
    where = f", where {' and '.join(feeds)}" if feeds else ""
    layer = "" if failure.call is None else f"{first_line(repr(failure.call.layer))} failed: "
    said = f"{where}. {layer}{first_line(error)}".replace(str(_CHECKED_BATCH), "*")
    return FlowError(
        f"The shapes don't fit at {path!r}{said}. Change one of them to match. If the flow does "
        "run, pass check=False to build or edit."
    )


def _with_double_batch(example: Example) -> Iterator[Example]:
    """The ways to double an example's batch, which is the first dimension of its first tensor.

    Another tensor may have the batch elsewhere, as a recurrent state does, or not at all.
    """
    leaves, structure = flatten(example)
    tensors = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim}
    if not tensors:
        return
    first, *others = tensors
    size = tensors[first].shape[0]
    alike = {at: [dim for dim, n in enumerate(tensors[at].shape) if n == size] for at in others}
    ways = [
        [(at, 0) for at in others if 0 in alike[at]],
        [],
        [(at, dims[0]) for at, dims in alike.items() if dims],
        [(at, dims[-1]) for at, dims in alike.items() if dims],
    ]
    for way in dict.fromkeys(map(tuple, ways)):
        doubled = [columns.joined([x, x]) if _has_rows(x, size) else x for x in leaves]
        for at, dim in [(first, 0), *way]:
            x = tensors[at]
            shape = (*x.shape[:dim], 2 * size or 2, *x.shape[dim + 1 :])
            doubled[at] = TensorSpec(shape, x.dtype, x.device)
        yield unflatten(doubled, structure)


def _has_rows(leaf: Any, size: int) -> bool:
    return columns.is_column(leaf) and columns.shape_of(leaf)[:1] == (size,)


def _check_example(flow: FlowBase, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        bind(flow, args, kwargs, Observer())
    except TypeError as error:
        raise FlowError(
            f"The example does not suit the flow: {error}. Pass its inputs, "
            f"{list(flow._graph.inputs)}, as you would call it."
        ) from None
