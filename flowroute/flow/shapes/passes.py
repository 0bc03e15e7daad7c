"""One pass through the twin of a model, which notes what each port held and each module cost."""

import contextlib
import dataclasses
import functools
import inspect
import random
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import TorchDispatchMode, children_of
from ...experts.grouped import GroupedMLP
from ...graph.wiring import Node, Port
from ...routing import keywords
from ..flow import Flow
from ..interpreter import Interpreter, bind
from ..members import module_at
from .model_copy import ModelCopy
from .specs import spec_of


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
    seconds: float = 0.0
    calls: int = 0


class Pass(ModelCopy):
    def __init__(self, watched: Container[str]) -> None:
        super().__init__()
        self.ports: dict[str, Any] = {}  # specs, by dotted path
        self.readings: dict[str, Reading] = {}  # of the `watched` paths
        self.cost = Cost()  # of the innermost `apart` so far
        self._watched = watched
        self._repeats = (1, 1)  # how often that cost is paid, at least and at most

    @contextlib.contextmanager
    def apart(self, fewest: int = 1, most: int = 1) -> Iterator[Cost]:
        """Count a block's cost by itself. The caller adds it to `self.cost` as it sees fit."""
        outer, repeats = self.cost, self._repeats
        self.cost, self._repeats = Cost(), (repeats[0] * fewest, repeats[1] * most)
        try:
            yield self.cost
        finally:
            self.cost, self._repeats = outer, repeats

    def count(self, flops: int) -> None:
        self.cost.cheapest += flops
        self.cost.costliest += flops

    def instrument(self, twin: nn.Module, original: nn.Module, path: str | None) -> None:
        if isinstance(twin, Flow):
            self._interpret(twin, original, path)
        if isinstance(twin, GroupedMLP):
            wrap(twin, "forward", functools.partial(self.run_experts, twin))
        if path is not None and path in self._watched:
            if isinstance(twin, nn.Sequential) and keywords.layers_of(twin):
                wrap(twin, "forward", functools.partial(_passing_keywords, twin))
            wrap(twin, "forward", functools.partial(self._read, path))

    def run_experts(self, experts: GroupedMLP, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Their fast path's operators are not all ones whose FLOPs torch knows."""
        raise NotImplementedError

    def clock(self) -> float:
        return 0.0

    def interpreter(self, flow: Flow, path: str | None, callees: dict[str, nn.Module]) -> "Watcher":
        return Watcher(self, flow, path, callees)

    def _interpret(self, twin: Flow, original: nn.Module, path: str | None) -> None:
        callees = {  # a second call of a module is another place
            node.name: self.module(
                module_at(children_of(original), node.path), below(path, node.name)
            )
            for node in twin._graph.nodes.values()
            if node.alias_of is not None and path is not None
        }

        @functools.wraps(twin._program.function)
        def run(flow: Flow, /, *args: Any, **kwargs: Any) -> Any:
            return self.interpreter(flow, path, callees).run(bind(flow, args, kwargs))

        twin._program = dataclasses.replace(twin._program, function=run)

    def _read(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        reading = self.readings.setdefault(path, Reading())
        try:
            with self.apart() as cost:
                start = self.clock()
                output = forward(*args, **kwargs)
                reading.seconds += self.clock() - start
        except Exception:
            cost.is_whole = False
            raise
        finally:
            self.cost.add(cost)
            reading.cost.add(cost, *self._repeats)
        reading.output = reading.output if reading.calls else spec_of(output)
        reading.calls += 1
        return output


class Watcher(Interpreter):
    """Notes the first value of each port."""

    def __init__(self, run: Any, flow: Flow, path: str | None, callees: dict[str, Any]) -> None:
        super().__init__(flow)
        self.run_of, self.path, self._callees = run, path, callees

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._callees.get(node.name, module)(*args, **kwargs)

    def see(self, port: Port, value: Any) -> None:
        if self.path is not None and below(self.path, port) not in self.run_of.ports:
            self.run_of.ports[below(self.path, port)] = spec_of(value)


def _passing_keywords(sequential: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A switch would call the layers itself, and so pass the reading of the Sequential by."""
    if not args or not kwargs:
        return forward(*args, **kwargs)
    return keywords.call_in_turn(keywords.layers_of(sequential), args[0], kwargs)


def wrap(twin: nn.Module, method: str, around: Callable[..., Any]) -> None:
    """Have a twin's `method(...)` be `around(the old method, ...)`, with the old signature."""
    old = getattr(twin, method)

    def wrapper(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return around(old, *args, **kwargs)

    # A method, as code that looks at a module's forward expects.
    vars(wrapper)["__wrapped__"] = old.__func__ if type(old) is MethodType else _unbound(old)
    vars(twin)[method] = MethodType(wrapper, twin)


def _unbound(function: Callable[..., Any]) -> Any:
    """Something with the signature that `function` would have as a method."""

    def method() -> None: ...

    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(method)["__signature__"] = inspect.Signature([first, *parameters])
    return method


def flops_per_slot(experts: GroupedMLP) -> int:
    return 2 * experts.dim * experts.hidden * (3 if experts.gated else 2)


class Counting(TorchDispatchMode):
    """Counts FLOPs by torch's own formulas, without the module hooks of its `FlopCounterMode`."""

    def __init__(self, run: Pass) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        aten = torch.ops.aten
        self._run = run
        self._formulas = flop_registry | {
            aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
                aten._scaled_dot_product_flash_attention
            ],
            aten.mkldnn_rnn_layer: _recurrent_flops,
            aten.mv: _product_flops,
            aten.dot: _product_flops,
            aten.addmm_: flop_registry[aten.addmm],
            aten.baddbmm_: flop_registry[aten.baddbmm],
            aten._trilinear: _bilinear_flops,
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        formula = self._formulas.get(getattr(func, "overloadpacket", None))
        if formula is not None:
            self._run.count(formula(*args, **(kwargs or {}), out_val=output))
        return output


def _recurrent_flops(x: Tensor, from_input: Tensor, from_state: Tensor, *_: Any, **__: Any) -> int:
    return 2 * x.shape[:-1].numel() * (from_input.numel() + from_state.numel())


def _bilinear_flops(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return 2 * x.shape[0] * weight.numel()


def _product_flops(a: Tensor, *_: Any, **__: Any) -> int:
    return 2 * a.numel()


@contextlib.contextmanager
def same_random_state(devices: set[torch.device], seed: int | None = None) -> Iterator[None]:
    """Put back the generators of Python, numpy and torch, those of `devices` included.

    With a `seed`, the block starts from that.
    """
    numpy = sys.modules.get("numpy.random")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy is not None:
            stack.callback(numpy.set_state, numpy.get_state())
        for device in (device for device in devices if device.type not in ("cpu", "meta")):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            if seed is not None:
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        if seed is not None:
            random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if numpy is not None:
                numpy.seed(seed)
        yield
