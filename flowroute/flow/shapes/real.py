"""Running a copy of a model on real data, for what fake tensors can't tell: routes and time."""

import contextlib
import functools
import statistics
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._random import OwnGenerator
from ..._torch import TorchDispatchMode, is_dtensor, is_fake, is_lazy, tensors_written_by
from ...errors import FlowError
from ...experts.grouped import GroupedMLP
from ...routing.records import Record, record
from ...routing.streams import tensors_in
from ..nesting import too_deep_to_inspect
from .model_copy import ModelCopy
from .passes import Cost, Example, FlopCounter, Pass, flops_per_slot

T = TypeVar("T")

_TIMED_PASSES = 5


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

    def job(copier: ModelCopy, guard: _WriteGuard) -> Any:
        copy, (args, kwargs) = copier.module(model), _own(example)
        with torch.set_grad_enabled(gradients), OwnGenerator(seed), guard:
            if training is not None:
                copy.train(training)
            return copy(*args, **kwargs)

    return _with_guard(job)


class _WriteError(BaseException):  # so that the model's own `except Exception` lets it pass
    """Its argument is the kind of tensor that the model was about to overwrite."""


class _WriteGuard(TorchDispatchMode):
    """Makes the tensors for a copy of a model, and keeps the originals from being overwritten.

    The copy borrows the memory of the kinds of tensor that are not `cloned`.
    """

    def __init__(self, cloned: Container[str]) -> None:
        super().__init__()
        self.redirects = 0  # how many operators got a clone in place of its original
        self._cloned = cloned
        self._kinds: dict[Any, str] = {}  # of the originals, by storage
        self._clones: dict[int, Tensor] = {}  # by the id of the original

    def copy_of(self, tensor: Tensor, is_in_object: bool) -> Tensor:
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and type(tensor) is not nn.Parameter:
            return tensor  # a subclass, such as a quantized weight, has state of its own
        kind = "parameter" if is_parameter else "in an object" if is_in_object else "buffer"
        is_dense = tensor.layout == torch.strided and not is_dtensor(tensor)
        is_cloned = kind in self._cloned or not is_dense
        copy = tensor.detach().clone() if is_cloned else tensor.data
        copy = nn.Parameter(copy, tensor.requires_grad) if is_parameter else copy
        self._kinds |= {tensor.untyped_storage(): kind} if is_dense else {}
        self._clones |= {id(tensor): copy} if is_cloned else {}
        return copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(x) in self._clones for x in args):  # a closure has reached the original model
            args = [self._clones.get(id(x), x) for x in args]
            self.redirects += 1
        for x in tensors_written_by(func, args, kwargs or {}):
            if x.untyped_storage() in self._kinds:
                raise _WriteError(self._kinds[x.untyped_storage()])
        return func(*args, **(kwargs or {}))


def _with_guard(job: Callable[[ModelCopy, _WriteGuard], T]) -> T:
    """Do a job on a copy of a model. If it writes to borrowed memory, start again with clones."""
    cloned = {"buffer"}  # a norm's operator overwrites these without saying so
    while True:
        guard = _WriteGuard(cloned)
        try:
            with torch.inference_mode(False):
                return job(ModelCopy(guard.copy_of), guard)
        except _WriteError as error:
            if error.args[0] in cloned:
                raise FlowError(
                    "The model overwrites one of its own tensors through a closure or a global, so "
                    "a trial run would change it. Reach that tensor through `self`."
                ) from None
            cloned.add(error.args[0])


def _own(example: Example) -> Any:
    return ModelCopy(lambda x, _: x.detach().clone()).example(example)


class MeasuringPass(Pass):
    """Counts what a copy of the model does with an example. Hooks run, and see the copy."""

    routes: Record

    def __init__(
        self,
        model: nn.Module,
        example: Example,
        measured: Container[str],
        copier: ModelCopy,
        guard: _WriteGuard,
    ) -> None:
        super().__init__(measured)
        self._copy, self._example, self._guard = copier.module(model), example, guard
        self._instrument_all(copier)
        devices = {x.device for x in (*model.parameters(), *tensors_in(example))}
        self._accelerators = [x for x in devices if x.type not in ("cpu", "meta")]
        self._generator, self._is_protected = OwnGenerator(), False
        self._needs_protection: dict[str, bool] = {}  # by path, for the calls that were counted
        self._by_callees = 0  # the draws and redirects that calls which have ended account for
        self._seconds: Counter[str] | None = None  # of the pass that is being timed

    def count(self, gradients: bool) -> None:
        self._gradients, (args, kwargs) = gradients, _own(self._example)
        # Any function mode turns off the fused attention layers, whose FLOPs torch lacks.
        with (
            torch.set_grad_enabled(gradients),
            record(self._copy) as self.routes,
            FlopCounter(self),
            _Unfused(),
            self._protected(),
            self._counting(""),
        ):
            self._copy(*args, **kwargs)

    def time(self) -> dict[str, float]:
        """Seconds by path: the median of several passes, after one to warm up."""
        counted, passes = self.readings, []
        for _ in range(1 + _TIMED_PASSES):
            self.readings, self._seconds, self._generator = {}, Counter(), OwnGenerator()
            with torch.inference_mode(False), torch.set_grad_enabled(self._gradients):
                args, kwargs = _own(self._example)
                with self.apart(), self._protected(self._needs_protection[""]):
                    self._copy(*args, **kwargs)
            passes.append(self._seconds)
        self.readings = counted
        return {path: statistics.median(x[path] for x in passes[1:]) for path in passes[-1]}

    def _around(self, path: str) -> contextlib.AbstractContextManager[object]:
        return self._counting(path) if self._seconds is None else self._timing(path, self._seconds)

    @contextlib.contextmanager
    def _counting(self, path: str) -> Iterator[None]:
        """Find out whether the call's own code draws random numbers or reaches the original."""

        def unaccounted() -> int:
            return self._generator.draws + self._guard.redirects - self._by_callees

        before = unaccounted()
        yield
        own = unaccounted() - before
        self._by_callees += own
        self._needs_protection[path] = self._needs_protection.get(path, False) or own > 0

    @contextlib.contextmanager
    def _timing(self, path: str, seconds: Any) -> Iterator[None]:
        """A dispatch mode slows every operator, so only the calls that need the modes get them."""
        with self._protected(self._needs_protection.get(path, True)):
            start = self._clock()
            yield
            seconds[path] += self._clock() - start

    @contextlib.contextmanager
    def _protected(self, is_needed: bool = True) -> Iterator[None]:
        if self._is_protected or not is_needed:
            yield
            return
        self._is_protected = True
        try:
            with self._generator, self._guard:
                yield
        finally:
            self._is_protected = False

    def _clock(self) -> float:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def _run_experts(
        self,
        experts: GroupedMLP,
        forward: Any,
        /,
        x: Any,
        index: Any,
        weight: Any = None,
        keep: Any = None,
    ) -> Any:
        with self.apart():
            output = forward(x, index, weight, keep)
        if self._seconds is None:
            flops = flops_per_slot(experts) * int(index.numel() if keep is None else keep.sum())
            self.cost.add(Cost(flops, flops))
        return output


def measure(
    model: nn.Module, example: Example, paths: Container[str], *, timed: bool
) -> tuple[MeasuringPass, dict[str, float]]:
    """A counted pass, and if `timed` the seconds by path. Gradients are off, unless that fails."""

    def job(gradients: bool, copier: ModelCopy, guard: _WriteGuard) -> Any:
        run = MeasuringPass(model, example, paths, copier, guard)
        run.count(gradients)
        return run, run.time() if timed else {}

    try:
        return _with_guard(functools.partial(job, False))  # type: ignore[no-any-return]
    except RecursionError as error:
        raise too_deep_to_inspect() from error
    except RuntimeError:  # as from a model that calls `autograd.grad`
        return _with_guard(functools.partial(job, True))  # type: ignore[no-any-return]


class _Unfused(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class RealPass:
    def __init__(self, model: nn.Module, example: Example, _: Any) -> None:
        self._model, self._example, self.twin = model, example, self
        self._training: bool | None = None

    def train(self, training: bool) -> None:
        self._training = training

    def call(self, seed: int = 0) -> Any:
        try:
            return run_copy(self._model, self._example, training=self._training, seed=seed)
        except RuntimeError:
            return run_copy(self._model, self._example, training=self._training, gradients=True)
