"""Passes on real data, through a twin, for what fake tensors can't tell: routes and time."""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._torch import TorchDispatchMode, is_dtensor, is_fake, is_lazy, writes_to_arguments
from ...experts.grouped import GroupedMLP
from ...routing.records import Record, record
from ...routing.streams import flatten, tensors_in, unflatten
from .model_copy import EXAMPLE_REACH
from .passes import Counting, Pass, flops_per_slot, same_random_state

Example = tuple[tuple[Any, ...], dict[str, Any]]

_TIMED_PASSES = 5


class RealPass(Pass):
    """It borrows the parameters' memory, and copies the buffers. Hooks run, and see the twins."""

    def __init__(self, model: nn.Module, example: Example, watched: Container[str]) -> None:
        super().__init__(watched)
        self._model, self._example = model, example
        self._devices = {x.device for x in (*model.parameters(), *tensors_in(example))}
        self._borrowed: (
            dict[int, Any] | None
        ) = {}  # the parameters' storages, until they are copied
        self._needs_gradients = False
        self.twin = self.module(model, "")

    def tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) is not nn.Parameter:
            return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        if self._borrowed is None:
            return nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
        self._borrowed[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return nn.Parameter(tensor.data, tensor.requires_grad)

    def stand_in(self, module: nn.Module) -> nn.Module | None:
        return copy.deepcopy(module) if isinstance(module, torch.jit.ScriptModule) else None

    def run_experts(
        self,
        experts: GroupedMLP,
        forward: Any,
        /,
        x: Any,
        index: Any,
        weight: Any,
        keep: Any = None,
    ) -> Any:
        with self.apart():
            output = forward(x, index, weight, keep)
        self.count(flops_per_slot(experts) * int(index.numel() if keep is None else keep.sum()))
        return output

    def clock(self) -> float:
        for device in self._devices:
            if device.type not in ("cpu", "meta"):
                torch.accelerator.synchronize(device)
        return time.perf_counter()

    def call(self, seed: int = 0) -> Any:
        """The output for the example, whatever the random state is."""
        with same_random_state(self._devices, seed):
            return self._adapting(lambda: self._call(_Guard(self._borrowed or {})))

    def count_flops(self) -> Record:
        def count() -> Record:
            # Any function mode turns off the fused attention layers, whose FLOPs torch lacks.
            with record(self.twin) as routes:
                self._call(_Guard(self._borrowed or {}), Counting(self), _Unfused())
            return routes

        return self._adapting(count)  # type: ignore[no-any-return]

    def _adapting(self, attempt: Callable[[], Any]) -> Any:
        """Start again with copies if the model writes to its weights, or with gradients on."""
        while True:
            try:
                return attempt()
            except _WritesWeightsError:
                self._borrowed = None
            except RuntimeError as error:
                if self._needs_gradients or "grad" not in str(error):
                    raise
                self._needs_gradients = True
            self._made, self.ports, self.readings = {}, {}, {}
            self.twin = self.module(self._model, "")

    def time(self) -> dict[str, float]:
        """Seconds by path: the median of several passes, after one to warm up."""
        readings, passes = self.readings, []
        for _ in range(1 + _TIMED_PASSES):
            self.readings = {}
            with self.apart():
                self._call()
            passes.append({path: reading.seconds for path, reading in self.readings.items()})
        self.readings = readings
        return {
            path: statistics.median(x.get(path, math.nan) for x in passes[1:])
            for path in passes[-1]
        }

    def _call(self, *modes: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(same_random_state(self._devices))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._needs_gradients))
            args, kwargs = self._own_example()
            for mode in modes:
                stack.enter_context(mode)
            return self.twin(*args, **kwargs)

    def _own_example(self) -> Any:
        made, reach = self._made, self.reach
        self._made, self.reach = {}, EXAMPLE_REACH
        leaves, structure = flatten(self._example)
        try:
            return unflatten([self.value(leaf) for leaf in leaves], structure)
        finally:
            self._made, self.reach = made, reach


class _WritesWeightsError(Exception):
    pass


class _Guard(TorchDispatchMode):
    """Stops a call before it writes to one of these storages."""

    def __init__(self, storages: Container[int]) -> None:
        super().__init__()
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in tensors_in(kwargs.get("out", args[:1])) if writes_to_arguments(func) else ():
            if x.layout == torch.strided and id(x.untyped_storage()) in self._storages:
                raise _WritesWeightsError
        return func(*args, **kwargs)


class _Unfused(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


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
    run = RealPass(model, example, ())
    run._needs_gradients = gradients
    if training is not None:
        run.twin.train(training)
    return run.call(seed)
