"""Passes on real data, through a twin, for what fake tensors can't tell: routes and time."""

import contextlib
import copy
import math
import statistics
import time
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._torch import is_dtensor, is_fake, is_lazy
from ..experts.grouped import GroupedMLP
from ..flow.shapes.passes import Counting, Pass, flops_per_slot, same_random_state
from ..routing.records import Record, record
from ..routing.streams import map_tensors, tensors_in

Example = tuple[tuple[Any, ...], dict[str, Any]]

_TIMED_PASSES = 5


class RealPass(Pass):
    """It shares the parameters, and has copies of the buffers. Hooks run, and see the twins."""

    def __init__(self, model: nn.Module, example: Example, watched: Container[str]) -> None:
        super().__init__(watched)
        self._example = example
        self._devices = {x.device for x in (*model.parameters(), *tensors_in(example))}
        self._twin = self.module(model, "")

    def tensor(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()

    def stand_in(self, module: nn.Module) -> nn.Module | None:
        return copy.deepcopy(module) if isinstance(module, torch.jit.ScriptModule) else None

    def dress(self, twin: nn.Module, original: nn.Module, path: str | None) -> None:
        if isinstance(twin, (nn.Embedding, nn.EmbeddingBag)) and twin.max_norm is not None:
            twin.weight = nn.Parameter(twin.weight.detach().clone())  # a call rescales it
        super().dress(twin, original, path)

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

    def count_flops(self) -> Record:
        # Any function mode turns off the fused attention layers, whose FLOPs torch does not know.
        with record(self._twin) as routes, Counting(self), _Unfused():
            self._call()
        return routes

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

    def _call(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(same_random_state(self._devices))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            args, kwargs = map_tensors(torch.clone, self._example)
            self._twin(*args, **kwargs)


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
