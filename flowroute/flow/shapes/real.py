"""Running a copy of a model on real data, for what fake tensors can't tell: routes and time."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from statistics import median
from typing import Any

import torch
from torch import nn

from ...experts.stacked import StackedExperts, weights_of
from ...interop.pytorch import (
    Intercepting,
)
from ...routing.choice import Routing
from ...routing.recording.record import record
from ...routing.streams import tensors_in
from ...trials.interrupts import deliver_interrupt
from ...trials.running import (
    Example,
    GuardedCopy,
    OwnGenerator,
    on_copy,
    own_example,
)
from ..nesting import too_deep_to_inspect
from .passes import Cost, FlopCounter, Pass, flops_per_slot

_TIMED_CALLS = 5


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
        # Any function mode turns off the fused attention layers, whose FLOPs torch lacks.
        unfused = Intercepting(lambda function, args, kwargs: function(*args, **kwargs))
        with record(copy.model) as self.routes, FlopCounter(self), unfused:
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
            self.cost.add(Cost(flops, flops))
        return output
