"""A pass through a copy of a model, which notes what each port held and what each module cost.

The pass on real data is here too, for what fake tensors can't tell: routes and time.
"""

import contextlib
import dataclasses
import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from torch import nn

from ..._modules import below
from ...experts.stacked import StackedExperts, weights_of
from ...experts.weights import Weights
from ...graph.wiring import Node, Port
from ...interop.modes import FlopCounter, unfused
from ...interop.pytorch import children_of
from ...routing import keywords
from ...routing.choice import Routing
from ...routing.recording.record import record
from ...routing.streams import tensors_in
from ...trials.interrupts import deliver_interrupt
from ...trials.model_copy import ModelCopy, Place
from ...trials.running import Example, GuardedCopy, OwnGenerator, on_copy, own_example
from ..base import FlowBase
from ..interpreter import Observer, interpreter, outputs_of
from ..members import module_at
from ..nesting import too_deep_to_inspect
from .specs import spec_of

_TIMED_CALLS = 5


@dataclass
class Cost:
    cheapest: int = 0  # FLOPs
    costliest: int = 0
    memory: int = 0  # bytes that the backward pass needs
    is_whole: bool = True  # false if a part could not be followed

    def add(self, other: "Cost", fewest: int = 1, most: int = 1) -> None:
        """Add a cost that is paid between `fewest` and `most` times."""
        self.cheapest += other.cheapest * fewest
        self.costliest += other.costliest * most
        self.memory += other.memory * most
        self.is_whole &= other.is_whole


@dataclass
class Reading:
    """What the module at one path did."""

    output: Any = None  # a spec, from its first call
    cost: Cost = field(default_factory=Cost)
    calls: int = 0


class Pass:
    """What the fake and the real pass share. The modules at the `measured` paths get readings."""

    def __init__(self, measured: Container[str]) -> None:
        self.ports: dict[str, Any] = {}  # specs, by dotted path
        self.readings: dict[str, Reading] = {}  # by path
        self.cost = Cost()  # of the innermost `separate_cost` block so far
        self._measured = measured
        self._repeats = (1, 1)  # how often that cost is paid, at least and at most

    @contextlib.contextmanager
    def separate_cost(self, fewest: int = 1, most: int = 1) -> Iterator[Cost]:
        """Count a block's cost by itself. The caller adds it to `self.cost` as it sees fit."""
        outer, repeats = self.cost, self._repeats
        self.cost, self._repeats = Cost(), (repeats[0] * fewest, repeats[1] * most)
        try:
            yield self.cost
        finally:
            self.cost, self._repeats = outer, repeats

    def add_flops(self, flops: int) -> None:
        self.cost.add(Cost(flops, flops))

    def _instrument_all(self, copier: ModelCopy) -> None:
        for place in copier.places:  # the list grows with the second calls
            if isinstance(flow := place.copy, FlowBase):
                observer = self._observer(place.path, _second_calls(place, copier))
                function = functools.wraps(flow._program.function)(interpreter(observer))
                flow._program = dataclasses.replace(flow._program, function=function)
            self._instrument(place)

    def _instrument(self, place: Place) -> None:
        module = place.copy
        if isinstance(module, StackedExperts):
            wrap(module, "forward", functools.partial(self._run_experts, module))
        if place.path is not None and place.path in self._measured:
            if isinstance(module, nn.Sequential) and keywords.layers_of(module):
                wrap(module, "forward", functools.partial(_passing_keywords, module))
            wrap(module, "forward", functools.partial(self._measure, place.path))

    def _observer(self, path: str | None, second_calls: dict[str, nn.Module]) -> Observer:
        return PortNoter(self.ports, path, second_calls)

    def _run_experts(
        self, experts: StackedExperts, forward: Any, x: Any, *args: Any, **kw: Any
    ) -> Any:
        """Torch does not know the FLOPs of their fast paths, so each pass counts them itself."""
        raise NotImplementedError

    def _around(self, path: str) -> contextlib.AbstractContextManager[object]:
        """A block that each measured call runs in."""
        return contextlib.nullcontext()

    def _measure(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        deliver_interrupt()
        reading, cost = self.readings.setdefault(path, Reading()), Cost()
        try:
            with self.separate_cost() as cost, self._around(path):
                output = forward(*args, **kwargs)
        except Exception:
            cost.is_whole = False
            raise
        finally:
            self.cost.add(cost)
            reading.cost.add(cost, *self._repeats)
        reading.output = reading.output if reading.calls else spec_of(output)
        reading.calls += 1
        return output


class PortNoter(Observer):
    """Notes the spec of the first value of each port, for the flow at one path."""

    def __init__(
        self, ports: dict[str, Any], path: str | None, second_calls: dict[str, nn.Module]
    ) -> None:
        self._ports, self._path, self._second_calls = ports, path, second_calls

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return outputs_of(node, self._second_calls.get(node.name, module).__call__(*args, **kwargs))

    def see(self, port: Port, value: Any) -> None:
        deliver_interrupt()
        if self._path is not None and (address := below(self._path, port)) not in self._ports:
            self._ports[address] = spec_of(value)


def flops_per_slot(weights: Weights) -> int:
    return sum(2 * x.shape[1] * x.shape[2] for x in (weights.up, weights.down) if x is not None)


def wrap(module: nn.Module, method: str, around: Callable[..., Any]) -> None:
    """Make `module.method(...)` call `around(the old method, ...)`, and keep its signature."""
    old = getattr(module, method)
    vars(module)[method] = functools.update_wrapper(functools.partial(around, old), old)


def _second_calls(place: Place, copier: ModelCopy) -> dict[str, nn.Module]:
    """A traced model may call one module in several nodes. Each node is a place of its own."""
    flow: Any = place.original
    path = place.path
    return {
        node.name: copier.module(module_at(children_of(flow), node.path), below(path, node.name))
        for node in flow._graph.order
        if node.alias_of is not None and path is not None
    }


def _passing_keywords(sequential: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A switch would call the layers itself, and the Sequential would get no reading."""
    if not args or not kwargs:
        return forward(*args, **kwargs)
    return keywords.call_in_turn(keywords.layers_of(sequential), args[0], kwargs)


def measure(
    model: nn.Module, example: Example, paths: Container[str], *, timed: bool
) -> "MeasuringPass":
    """Run a copy of the model without gradients, or with them if that fails."""

    def run(gradients: bool) -> MeasuringPass:
        return on_copy(model, lambda x: MeasuringPass(x, example, paths, timed, gradients), timed)

    try:
        return run(gradients=False)
    except RecursionError as error:
        raise too_deep_to_inspect() from error
    except RuntimeError:  # as from a model that calls `autograd.grad`
        return run(gradients=True)


class MeasuringPass(Pass):
    """The FLOPs, routes and times of a copy of the model on an example. Hooks run on the copy.

    A dispatch mode slows every operator. So the call that counts FLOPs also finds out which modules
    need the private generator or the guard, and the timed calls enter those modes only there.
    A copy that borrows memory is guarded throughout, since a module may write in any call.
    """

    def __init__(
        self,
        copy: GuardedCopy,
        example: Example,
        paths: Container[str],
        timed: bool,
        gradients: bool,
    ) -> None:
        super().__init__(paths)
        self._instrument_all(copy.copier)
        self._copy, self._example, self._gradients = copy, example, gradients
        devices = {x.device for x in (*copy.model.parameters(), *tensors_in(example))}
        self._accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self._need_no_modes: set[str | None] = set()
        self._is_in_modes, self._is_counting = False, True
        with record(copy.model) as self.routes, FlopCounter(self.add_flops), unfused():
            self._call()
        if not copy.borrowed_bytes():
            self._need_no_modes = {path for path, uses in self._mode_uses.items() if not uses}
        counted, self.readings, self._is_counting = self.readings, {}, False
        calls = [self._call() for _ in range(1 + _TIMED_CALLS if timed else 0)][1:]  # one warms up
        self.readings = counted
        self.seconds = {path: median(x[path] for x in calls) for path in counted if timed}

    def _call(self) -> dict[str | None, float]:
        self._generator, self._copy.redirects, self._accounted = OwnGenerator(), 0, 0
        self._mode_uses: Counter[str | None] = Counter()  # by a module's own code
        self._seconds: dict[str | None, float] = defaultdict(float)
        args, kwargs = own_example(self._example)
        with torch.set_grad_enabled(self._gradients), self._around(None):  # the root's hooks too
            self._copy.model(*args, **kwargs)
        deliver_interrupt()
        return self._seconds

    @contextlib.contextmanager
    def _around(self, path: str | None) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if path not in self._need_no_modes and not self._is_in_modes:
                self._is_in_modes = True
                modes.callback(setattr, self, "_is_in_modes", False)
                modes.enter_context(self._generator)
                modes.enter_context(self._copy)
            before, start = self._unaccounted_uses(), self._clock()
            yield
            self._seconds[path] += self._clock() - start
            own = self._unaccounted_uses() - before
            self._mode_uses[path] += own
            self._accounted += own

    def _unaccounted_uses(self) -> int:
        return self._generator.draws + self._copy.redirects - self._accounted

    def _clock(self) -> float:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def _run_experts(
        self, experts: StackedExperts, forward: Any, x: Any, *args: Any, **kw: Any
    ) -> Any:
        routing = Routing(*args, **kw)
        with self.separate_cost():
            output = forward(x, *args, **kw)
        if self._is_counting:  # a read from the device, which a timed call must not make
            runs = routing.index.flatten() < experts.n_experts  # and is no zero expert
            runs = runs if routing.keep is None else runs & routing.keep.flatten()
            with self.separate_cost():  # a parametrization would be counted again
                flops = int(runs.sum()) * flops_per_slot(weights_of(experts))
            self.add_flops(flops)
        return output
