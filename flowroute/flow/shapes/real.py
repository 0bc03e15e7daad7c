"""Running a copy of a model on real data, for what fake tensors can't tell: routes and time."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from copy import deepcopy
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..._interrupts import deferring_interrupts, deliver_interrupt
from ..._random import OwnGenerator
from ..._torch import (
    Intercepting,
    TorchDispatchMode,
    as_parameter_like,
    handles_operators,
    is_dtensor,
    is_fake,
    is_lazy,
    tensors_written_by,
)
from ...errors import FlowError
from ...experts.stacked import StackedExperts, weights_of
from ...routing.choice import Routing
from ...routing.recording.record import record
from ...routing.streams import tensors_in
from ..nesting import too_deep_to_inspect
from .model_copy import ModelCopy
from .passes import Cost, Example, FlopCounter, Pass, flops_per_slot

T = TypeVar("T")

_TIMED_CALLS = 5
_MOST_BYTES_CLONED = 1 << 30  # for the timed calls, which then need no guard


def why_not_real(model: nn.Module, example: Example | None) -> str | None:
    """What stands in the way of a real pass, and the remedy."""
    if example is None:
        return "there is no example. Pass one, as you would call the flow"
    weights = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, weights)):
        return "a lazy module has no weights yet. Call the flow once"
    if any(x.is_meta or is_fake(x) or is_dtensor(x) for x in (*weights, *tensors_in(example))):
        return "some tensors have no data here. Use a flow and an example that are whole"
    return None


def run_copy(
    model: nn.Module,
    example: Example,
    *,
    training: bool | None = None,
    gradients: bool = False,
    seed: int = 0,
) -> Any:
    """What a copy of the model returns. The model, the example and torch's random state stay.

    `training` is passed to the copy's `train`. With None, each module keeps its mode.
    """

    def job(copy: _GuardedCopy) -> Any:
        args, kwargs = _own(example)
        with torch.set_grad_enabled(gradients), OwnGenerator(seed), copy:
            if training is not None:
                copy.model.train(training)
            return copy.model(*args, **kwargs)

    return _on_copy(model, job)


def measure(
    model: nn.Module, example: Example, paths: Container[str], *, timed: bool
) -> "MeasuringPass":
    """Run a copy of the model without gradients, or with them if that fails."""

    def run(gradients: bool) -> MeasuringPass:
        return _on_copy(model, lambda x: MeasuringPass(x, example, paths, timed, gradients), timed)

    try:
        return run(gradients=False)
    except RecursionError as error:
        raise too_deep_to_inspect() from error
    except RuntimeError:  # as from a model that calls `autograd.grad`
        return run(gradients=True)


def _on_copy(model: nn.Module, job: Callable[["_GuardedCopy"], T], timed: bool = False) -> T:
    """Do a job on a copy of a model. If it writes to borrowed memory, start again with clones."""
    cloned = {"buffer"}  # a norm's operator overwrites these without saying so
    while True:
        try:
            with deferring_interrupts(), torch.inference_mode(False):
                copy = _GuardedCopy(model, cloned)
                if timed and 0 < copy.borrowed_bytes() <= _MOST_BYTES_CLONED:
                    cloned |= {"parameter", "in an object"}
                    copy = _GuardedCopy(model, cloned)
                return job(copy)
        except _WriteError as error:
            if error.args[0] in cloned:
                raise FlowError(
                    "The model overwrites one of its own tensors through a closure or a global, so "
                    "a trial run would change it. Reach that tensor through `self`."
                ) from None
            cloned.add(error.args[0])


def _own(example: Example) -> Any:
    return ModelCopy(lambda x, _: x.detach().clone()).example(example)


class _WriteError(BaseException):  # so that the model's own `except Exception` lets it pass
    """Its argument is the kind of tensor that the model was about to overwrite."""


class _GuardedCopy(TorchDispatchMode):
    """A copy of a model, which borrows the memory of the kinds of tensor that are not `cloned`.

    Inside `with`, no operator overwrites a tensor of the original.
    """

    def __init__(self, model: nn.Module, cloned: Container[str]) -> None:
        super().__init__()
        self.redirects = 0  # how many operators got a clone in place of its original
        self._cloned = cloned
        self._kinds: dict[Any, str] = {}  # of the originals, by storage
        self._clones: dict[int, Tensor] = {}  # by the id of the original
        self.copier = ModelCopy(self._copy_of)
        self.model = self.copier.module(model)

    def borrowed_bytes(self) -> int:
        return sum(x.nbytes() for x, kind in self._kinds.items() if kind not in self._cloned)

    def _copy_of(self, tensor: Tensor, is_in_object: bool) -> Tensor:
        if is_lazy(tensor):
            return deepcopy(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        kind = "parameter" if is_parameter else "in an object" if is_in_object else "buffer"
        # A subclass that handles operators itself, as a quantized weight does, wraps its memory.
        is_dense = tensor.layout == torch.strided and not handles_operators(tensor)
        if is_dense:
            self._kinds[tensor.untyped_storage()] = kind
        copy = tensor.data
        if kind in self._cloned or not is_dense:
            copy = self._clones[id(tensor)] = copy.clone()
        if is_parameter and handles_operators(tensor):
            copy = nn.Parameter(copy, tensor.requires_grad)
        elif is_parameter:
            copy = as_parameter_like(tensor, copy)
        vars(copy).update(vars(tensor) | vars(copy))
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        deliver_interrupt()
        if any(id(x) in self._clones for x in args):  # a closure has reached the original model
            args = [self._clones.get(id(x), x) for x in args]
            self.redirects += 1
        for x in tensors_written_by(func, args, kwargs or {}):
            if x.untyped_storage() in self._kinds:
                raise _WriteError(self._kinds[x.untyped_storage()])
        return func(*args, **(kwargs or {}))


class MeasuringPass(Pass):
    """The FLOPs, routes and times of a copy of the model on an example. Hooks run on the copy.

    A dispatch mode slows every operator. So the call that counts FLOPs also finds out which modules
    need the private generator or the guard, and the timed calls enter those modes only there.
    A copy that borrows memory is guarded throughout, since a module may write in any call.
    """

    def __init__(
        self,
        copy: _GuardedCopy,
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
        args, kwargs = _own(self._example)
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
