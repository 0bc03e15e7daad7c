"""A pass on fake tensors, which have shapes and no data. What fails is noted, and left unknown."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tag, Tensor, nn

from ..._modules import below
from ...experts.stacked import StackedExperts, weights_of, working_dtype
from ...experts.stacked import check_input as check_experts_input
from ...graph.wiring import Input, Node
from ...interop.modes import (
    FakeMode,
    FlopCounter,
    TorchDispatchMode,
    asks_device_of_fake,
    real_tensors,
    tensors_written_by,
)
from ...interop.pytorch import (
    Intercepting,
    children_of,
    has_forward_hooks,
    is_dtensor,
    is_fake,
    is_lazy,
    pytree,
    replace_call,
)
from ...routers import HashRouter
from ...routing.choice import Routing, read_slots
from ...routing.routed import Routed
from ...routing.streams import flatten, tensors_in, unflatten
from ...trials.interrupts import deferring_interrupts, deliver_interrupt
from ...trials.model_copy import ModelCopy, Place
from ...trials.running import Example
from ..base import FlowBase
from ..interpreter import Observer, outputs_of
from ..merge import Merge
from . import control
from .passes import Cost, Pass, PortNoter, flops_per_slot, wrap
from .specs import UNKNOWN, TensorSpec, UnknowableError, has_unknown, spec_of

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_READS_MEMORY = (Tensor.apply_, Tensor.map_, Tensor.map2_)  # on a fake tensor, a segfault

_LARGEST_CONSTANT = 1 << 24  # elements


class LayerCall(NamedTuple):
    layer: nn.Module  # one of torch's or ours
    tensors: list[Tensor]


class Feed(NamedTuple):
    target: str  # an input of a node
    port: str
    spec: Any


@dataclass
class Failure:
    error: Exception
    call: LayerCall | None  # the one that raised the error, if a layer raised it
    feeds: list[Feed]  # of the node that was running


class FakePass(Pass):
    """With `measured` paths it also counts FLOPs and memory. Hooks do not run.

    Args:
        evaluates_norms: Norms are in evaluation mode, in which they also take a single row.
        is_check: Leave out whatever could make a sound model fail. Norms evaluate, all floats
            are float32 on the CPU as after a `.to`, and what a hook could change is unknown.
        has_free_batch: This pass's batch stands for any batch, even if it has one row.
    """

    def __init__(
        self,
        measured: Container[str] = (),
        *,
        evaluates_norms: bool = False,
        is_check: bool = False,
        has_free_batch: bool = False,
    ) -> None:
        super().__init__(measured)
        self.failures: dict[str, Failure] = {}  # the first at each path
        self.reached: set[str] = set()
        self.slots: dict[str, int] = {}  # the most branches that a row takes, by switch
        self.has_free_batch = has_free_batch
        self.has_open_dtypes = False  # an input declares none, so its floats may stand for integers
        self._evaluates_norms, self._is_check = evaluates_norms or is_check, is_check
        self._mode = FakeMode()
        self._raised: tuple[Exception, LayerCall] | None = None
        self._feeds: Callable[[], list[Feed]] = list
        self._counted: set[Any] = set()  # the storages of the weights, and those in `cost.memory`

    def run(
        self,
        model: nn.Module,
        example: Example,
        *,
        views: Mapping[int, nn.Module],
        graph_only: bool,
    ) -> None:
        """Call a copy of the model. A `TensorSpec` in the example stands for such a tensor.

        `views` has modules to run in the place of the modules with these ids. With `graph_only`,
        the example is for a flow's graph, whatever a subclass's own `forward` takes.
        """
        with (
            deferring_interrupts(),
            torch.inference_mode(False),
            torch.set_grad_enabled(bool(self._measured)),
            self.noting_failure(""),
        ):
            copier = ModelCopy(self._weight, lambda x: _runnable(views.get(id(x), x)))
            copy: Any = copier.module(model)
            args, kwargs = self._fake_example(example, copier)
            self._instrument_all(copier)
            function = functools.partial(copy._program.function, copy) if graph_only else copy
            with self._modes():
                output = function(*args, **kwargs)
                if not isinstance(copy, FlowBase):  # all other ports have a dot in their names
                    self.ports["input"] = spec_of([*args, *kwargs.values()][0])
                    self.ports["output"] = spec_of(output)

    def if_settled(self, result: Any) -> Any:
        """A router's plain number or name may come from a setting that is yet to be made."""
        return UNKNOWN if self._is_check and not tensors_in(result) else result

    def is_by_row(self, choice: Tensor) -> bool:
        """Whether a router or a condition chose for each row, which a batch of one can't tell."""
        return choice.numel() != 1 or (choice.ndim > 0 and self.has_free_batch)

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with self._mode.opened(), contextlib.ExitStack() as stack:
            if self._measured:
                stack.enter_context(FlopCounter(self.add_flops))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, _refuse))
            with ConstantFolder(self._mode), Intercepting(self._run_function):
                yield

    @contextlib.contextmanager
    def noting_failure(self, path: str | None) -> Iterator[None]:
        """An error ends this block, and the pass goes on after it."""
        self.reached.add(path or "")
        try:
            yield
        except Exception as error:
            call = self._raised[1] if self._raised and self._raised[0] is error else None
            self.failures.setdefault(path or "", Failure(error, call, self._feeds()))
            self.cost.is_whole = False

    def _fake(self, like: Any) -> Any:
        """For a tensor or a `TensorSpec`."""
        dtype, device = like.dtype, like.device
        if isinstance(like, TensorSpec):
            like = torch.empty(like.shape, device="meta")  # type: ignore[arg-type]
        is_dense = like.layout == torch.strided and not (like.is_nested or like.is_quantized)
        if is_lazy(like) or is_dtensor(like) or not is_dense:
            return UNKNOWN
        if self._is_check:
            dtype, device = torch.float32 if dtype.is_floating_point else dtype, torch.device("cpu")
        return self._mode.like(like, dtype, device)

    def _weight(self, tensor: Tensor, _: bool) -> Any:
        fake = UNKNOWN if is_lazy(tensor) else self._fake(tensor)
        self._counted.update([] if fake is UNKNOWN else [fake.untyped_storage()])
        return fake

    def _fake_example(self, example: Example, copier: ModelCopy) -> Any:
        leaves, structure = flatten(example)
        fakes = [
            self._fake(x) if isinstance(x, (Tensor, TensorSpec)) else copier.example(x)
            for x in leaves
        ]
        return unflatten(fakes, structure)

    def _instrument(self, place: Place) -> None:
        module = place.copy
        if self._evaluates_norms and getattr(module, "track_running_stats", False):
            module.training = False
        control.instrument(self, module, place.path)
        is_torchs = type(module).__module__.startswith("torch.nn.") and not children_of(module)
        if is_torchs or type(module) in (nn.MultiheadAttention, Merge, HashRouter):
            wrap(module, "forward", functools.partial(self._run_layer, place.original))
        super()._instrument(place)
        if self._is_check and any(hooks := has_forward_hooks(module)):
            wrap(module, "forward", functools.partial(_run_hooked, hooks[0]))
        replace_call(module, module.forward)

    def _observer(self, path: str | None, second_calls: dict[str, nn.Module]) -> Observer:
        return _FakeObserver(self, path, second_calls)

    def _run_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _READS_MEMORY:
            raise UnknowableError("it calls a Python function on each element")
        if func is nn.functional.embedding and args[0].is_floating_point():
            if self.has_open_dtypes:
                args = (args[0].long(), *args[1:])
            else:
                raise TypeError("an embedding takes integers")  # torch 2.11's fake one takes any
        if func in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):  # not packed
            result = self._one_step(func, args)
        else:
            result = func(*args, **kwargs)
        if isinstance(result, Tensor):  # other calls may be those that enter or leave a mode
            deliver_interrupt()
        return result

    def _one_step(self, func: Any, args: tuple[Any, ...]) -> Any:
        """On fake tensors a recurrent layer is a slow loop, in which one step is like any other."""
        x, *others, batch_first = args
        time, length = int(batch_first), x.shape[int(batch_first)]
        with self.separate_cost() as cost:
            step, *states = func(x.narrow(time, 0, 1).clone(), *others, batch_first)
        self.cost.add(cost, length, length)
        return step.repeat_interleave(length, time), *states

    def _run_layer(self, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:
            self._raised = error, LayerCall(layer, tensors_in((args, kwargs)))
            raise

    def _run_experts(
        self, experts: StackedExperts, forward: Any, x: Any, *args: Any, **kw: Any
    ) -> Any:
        routing, weights = Routing(*args, **kw), weights_of(experts)
        first = weights.first()
        check_experts_input(x, first)
        dtype = working_dtype(x)
        slots = read_slots(routing, tuple(x.shape[:-1]), len(experts))
        flops = slots.index.numel() * flops_per_slot(weights)
        runs_all = routing.keep is None and not experts.zero_experts
        self.cost.add(Cost(flops if runs_all else 0, flops))
        if first.requires_grad or x.requires_grad:  # it keeps the input and the pre-activations
            self._save(x)
            self.cost.memory += slots.index.numel() * weights.saved_width() * dtype.itemsize
        return (x[..., :1] + first[0, 0, 0] + weights.down[0, :, 0]).to(dtype)

    def _save(self, tensor: Tensor) -> None:
        if is_fake(tensor) and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            self.cost.memory += 0 if storage in self._counted else storage.nbytes()
            self._counted.add(storage)


class _FakeObserver(PortNoter):
    """Goes on past a node that fails."""

    def __init__(self, run: FakePass, path: str | None, second_calls: dict[str, nn.Module]) -> None:
        super().__init__(run.ports, path, second_calls)
        self._run = run

    def check(self, value: Any, declared: Input) -> None:
        if self._run._is_check and declared.dtype and declared.dtype.is_floating_point:
            declared = dataclasses.replace(declared, dtype=None)
        if self._run.has_free_batch and declared.shape and self._path != "":
            declared = dataclasses.replace(declared, shape=(None, *declared.shape[1:]))
        if value is not UNKNOWN:
            super().check(value, declared)

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        run, scope = self._run, self._path or ""

        def feeds() -> list[Feed]:
            return [
                Feed(below(scope, f"{node.name}:{slot}"), below(scope, port), spec_of(value))
                for (slot, port), value in zip(node.feeds, [*args, *kwargs.values()], strict=True)
            ]

        # These hand their keywords on, and a part that can do without them is still worth trying.
        needed = args if isinstance(module, (FlowBase, Routed)) else [*args, *kwargs.values()]
        if not any(map(has_unknown, needed)):
            outer, run._feeds = run._feeds, feeds
            try:
                with run.noting_failure(None if self._path is None else below(scope, node.name)):
                    result = self._second_calls.get(node.name, module).__call__(*args, **kwargs)
                    return (
                        [result] * len(node.writes)
                        if result is UNKNOWN
                        else outputs_of(node, result)
                    )
            finally:
                run._feeds = outer
        run.cost.is_whole = False
        return [UNKNOWN] * len(node.writes)


class _Opaque(nn.Module):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnknowableError(self.reason)


def _runnable(module: nn.Module) -> nn.Module:
    """The module, or a stand-in if it can't run on fake tensors."""
    if isinstance(module, torch.jit.ScriptModule):
        return _Opaque("it is TorchScript")
    may_be_lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    if may_be_lazy and any(map(is_lazy, [*module.parameters(), *module.buffers()])):
        return _Opaque("it is lazy, and has not run yet")
    return module


def _run_hooked(has_pre_hook: bool, forward: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    if not has_pre_hook:
        forward(*args, **kwargs)
    raise UnknowableError("a hook may change its shapes")


def _refuse(_: None) -> NoReturn:
    raise UnknowableError("it runs a backward pass")


class ConstantFolder(TorchDispatchMode):
    """Computes constants for real, and never writes to a tensor from before the pass.

    Code often keeps a mask or a table of positions in a global cache. A fake one would stay there,
    and break the next real call.
    """

    def __init__(self, mode: FakeMode) -> None:
        super().__init__()
        self._mode = mode
        self._constants: set[Any] = set()  # the storages that this pass has made
        self._outdated: set[Any] = set()  # the real storages that have missed a write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (device := asks_device_of_fake(func, args)) is not None:
            return device
        if "c10d" in func.namespace:
            raise UnknowableError("it talks to other ranks")
        kwargs = kwargs or {}
        written = _storages(tensors_written_by(func, args, kwargs))
        if args and is_fake(args[0]) and not written and not self._outdated:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        given = _storages(tensors)
        is_constant = (
            not any(is_fake(x) or x.requires_grad or x.layout != torch.strided for x in tensors)
            and given.isdisjoint(self._outdated)
            and written <= self._constants
            and Tag.nondeterministic_seeded not in func.tags
            and func.overloadpacket.__name__ not in ("empty", "empty_strided")
        )
        if is_constant and func is torch.ops.aten.lift_fresh.default:  # from `torch.tensor`
            self._constants |= given
            return args[0]
        needs_values = (
            Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags
        )
        if not (is_constant and needs_values and given <= self._constants):
            fake_args, fake_kwargs = pytree.tree_map_only(Tensor, self._faked, (args, kwargs))
            result = func(*fake_args, **fake_kwargs)
            if not is_constant or not _is_small(tensors_in(result)):
                self._outdated |= written
                return result
        with real_tensors():
            result = func(*args, **kwargs)
        self._constants |= _storages(tensors_in(result)) - given
        return result

    def _faked(self, x: Tensor) -> Tensor:
        return x if is_fake(x) else self._mode.like(x, x.dtype, x.device)


def _storages(tensors: list[Tensor]) -> set[Any]:
    return {x.untyped_storage() for x in tensors if not is_fake(x) and x.layout == torch.strided}


def _is_small(tensors: list[Tensor]) -> bool:
    fits = [x.layout == torch.strided and x.numel() <= _LARGEST_CONSTANT for x in tensors]
    return bool(fits) and all(fits)
