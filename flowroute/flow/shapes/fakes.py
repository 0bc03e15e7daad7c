"""A pass on fake tensors, which have shapes and no data. What fails is noted, and left unknown."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._paths import below
from ..._torch import (
    call_without_hooks,
    fake_tensors,
    has_forward_hooks,
    is_dtensor,
    is_fake,
    is_lazy,
    new_fake_mode,
)
from ...errors import FlowError
from ...experts.grouped import GroupedMLP
from ...experts.run import check_input as check_experts_input
from ...experts.run import working_dtype
from ...graph.wiring import Input, Node
from ...routing.choice import Routing, read_slots
from ...routing.gate import Gate
from ...routing.stepwise import Stepwise
from ...routing.switch import Switch
from ..flow import Flow
from . import control
from .fencing import Fencing, fake_like
from .passes import Counting, Pass, Watcher, flops_per_slot, same_random_state, wrap
from .specs import UNKNOWN, UnknowableError, has_unknown, spec_of

Attempt = tuple[Callable[..., Any], Any, dict[str, Any]]  # a call: function, args and kwargs

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


@dataclass
class Failure:
    error: Exception
    innermost: Attempt | None  # the torch function that raised it, or else the module
    is_torchs: bool  # a torch function did
    follows_hook: bool  # a hook that did not run might have changed the shapes
    feeds: list[tuple[str, str, Any]]  # of the node: each input, the port that feeds it, its spec


class FakePass(Pass):
    """With `watched` paths it also counts FLOPs and memory. Hooks do not run."""

    def __init__(
        self,
        watched: Container[str] = (),
        *,
        evaluating: bool = False,
        takes_one_for_many: bool = False,
    ) -> None:
        super().__init__(watched)
        self.failures: dict[str, Failure] = {}  # the first at each path
        self.reached: set[str] = set()
        self.slots: dict[str, int] = {}  # the most branches that a row takes, by switch
        self.takes_one_for_many = takes_one_for_many
        self._evaluating = evaluating
        self._mode = new_fake_mode(_refuse_escaped)
        self._innermost: tuple[Exception, Attempt, bool] | None = None
        self._skipped_a_hook = False
        self._feeds: list[tuple[str, str, Any]] = []
        self._storages: dict[int, Any] = {}  # the weights', and those that have been counted

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(same_random_state(set()))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(bool(self._watched)))
            stack.enter_context(fake_tensors(self._mode))
            stack.enter_context(Fencing())
            if self._watched:
                stack.enter_context(Counting(self))
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, _refuse))
            stack.enter_context(_Blaming(self))
            yield

    def tensor(self, tensor: Tensor) -> Tensor:
        if (
            is_lazy(tensor)
            or is_dtensor(tensor)
            or tensor.layout != torch.strided
            or tensor.is_nested
        ):
            return UNKNOWN  # type: ignore[no-any-return]
        fake = self.activation(tensor)
        self._is_new(fake)
        return nn.Parameter(fake, fake.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    def activation(self, like: Tensor) -> Tensor:
        return UNKNOWN if like.is_quantized else fake_like(like).requires_grad_(like.requires_grad)

    def stand_in(self, module: nn.Module) -> nn.Module | None:
        if isinstance(module, torch.jit.ScriptModule):
            return _Opaque("it is TorchScript")
        lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
        if lazy and any(map(is_lazy, [*module.parameters(), *module.buffers()])):
            return _Opaque("it is lazy, and has not run yet")
        return None

    def instrument(self, twin: nn.Module, original: nn.Module, path: str | None) -> None:
        if self._evaluating and getattr(twin, "track_running_stats", False):
            twin.training = False
        before, after = has_forward_hooks(twin)
        control.instrument(self, twin, path)
        super().instrument(twin, original, path)
        wrap(twin, "forward", functools.partial(self._forward, before, after))
        call_without_hooks(twin)

    def attempt(self, path: str | None, function: Callable[[], Any]) -> Any:
        """The function's result, or UNKNOWN if it raises."""
        self.reached.add(path or "")
        try:
            return function()
        except Exception as error:
            blamed, innermost, is_torchs = self._innermost or (None, None, False)
            if blamed is not error:
                innermost, is_torchs = None, False
            failure = Failure(error, innermost, is_torchs, self._skipped_a_hook, self._feeds)
            self.failures.setdefault(path or "", failure)
            self.cost.is_whole = False
            return UNKNOWN

    def is_by_row(self, choice: Tensor) -> bool:
        """Whether a router or a condition chose for each row, which a batch of one can't tell."""
        return choice.numel() != 1 or (choice.ndim > 0 and self.takes_one_for_many)

    def blame(self, error: Exception, attempt: Attempt, *, is_torchs: bool = False) -> None:
        if self._innermost is None or self._innermost[0] is not error:
            self._innermost = error, attempt, is_torchs

    def run_experts(
        self,
        experts: GroupedMLP,
        _: Any,
        /,
        x: Tensor,
        index: Tensor,
        weight: Any,
        keep: Any = None,
    ) -> Tensor:
        up = experts._weights().up
        check_experts_input(x, up)
        dtype = working_dtype(x)
        slots = read_slots(Routing(index, weight, keep), tuple(x.shape[:-1]), len(experts))
        flops = slots.index.numel() * flops_per_slot(experts)
        self.cost.cheapest += flops if keep is None else 0
        self.cost.costliest += flops
        if up.requires_grad or x.requires_grad:  # it keeps the input and the pre-activations
            self._save(x)
            self.cost.memory += slots.index.numel() * up.shape[1] * dtype.itemsize
        return (x + up[0, 0]).to(dtype)

    def interpreter(self, flow: Flow, path: str | None, callees: dict[str, nn.Module]) -> Watcher:
        return _Tolerant(self, flow, path, callees)

    def _forward(self, before: bool, after: bool, forward: Any, /, *args: Any, **kw: Any) -> Any:
        self._skipped_a_hook |= before
        try:
            return forward(*args, **kw)
        except Exception as error:
            self.blame(error, (forward, args, kw))
            raise
        finally:
            self._skipped_a_hook |= after

    def _save(self, tensor: Tensor) -> None:
        if is_fake(tensor) and tensor.layout == torch.strided and self._is_new(tensor):
            self.cost.memory += tensor.untyped_storage().nbytes()

    def _is_new(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return self._storages.setdefault(id(storage), (storage, mark := object()))[1] is mark


def _refuse_escaped() -> NoReturn:
    raise FlowError(
        "This is a fake tensor, which some code kept, perhaps in a global cache, when the shapes "
        "of a flow were checked. Clear that cache, and pass check=False to build and edit."
    )


def _refuse(_: None) -> NoReturn:
    raise UnknowableError("it runs a backward pass")


class _Opaque(nn.Module):
    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnknowableError(self.reason)


class _Tolerant(Watcher):
    """Goes on past a node that fails."""

    run_of: FakePass

    def run(self, inputs: dict[str, Any]) -> Any:
        run, wiring = self.run_of, self.wiring
        # Whose values a hook that did not run might have changed
        self._doubtful = set(wiring.inputs) if run._skipped_a_hook else set()
        result = super().run(inputs)
        run._skipped_a_hook = any(port.owner in self._doubtful for port in wiring.results)
        return result

    def check(self, value: Any, declared: Input) -> None:
        if value is not UNKNOWN:
            super().check(value, declared)

    def call(self, node: Node, module: nn.Module, args: list[Any], kwargs: dict[str, Any]) -> Any:
        run = self.run_of
        # These hand their keywords on, and a part that can do without them is still worth trying.
        needed = args if isinstance(module, (Flow, Switch, Stepwise, Gate)) else [args, kwargs]
        if has_unknown(needed):
            run.cost.is_whole = False
            return UNKNOWN
        outer, scope = run._feeds, self.path or ""
        run._feeds = [
            (below(scope, f"{node.name}:{slot}"), below(scope, port), spec_of(value))
            for (slot, port), value in zip(node.feeds, [*args, *kwargs.values()], strict=True)
        ]
        run._skipped_a_hook = any(port.owner in self._doubtful for port in node.reads)

        def attempt() -> Any:
            result = Watcher.call(self, node, module, args, kwargs)
            if node.outputs is not None and result is not UNKNOWN:
                Watcher.unpack(self, result, node.outputs)
            return result

        try:
            return run.attempt(None if self.path is None else below(scope, node.name), attempt)
        finally:
            run._feeds = outer
            self._doubtful.update([node.name] if run._skipped_a_hook else [])

    def unpack(self, result: Any, names: tuple[str, ...]) -> Any:
        return [UNKNOWN] * len(names) if result is UNKNOWN else super().unpack(result, names)


class _Blaming(TorchFunctionMode):
    """Notes which torch function an error came from, to try it again at other sizes."""

    def __init__(self, run: FakePass) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func is nn.functional.embedding and args[0].is_floating_point():
                raise TypeError("an embedding takes integers")  # torch 2.11's fake one takes any
            if func in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):  # not packed
                return self._one_step(func, args)
            return func(*args, **(kwargs or {}))
        except Exception as error:
            self._run.blame(error, (func, args, kwargs or {}), is_torchs=True)
            raise

    def _one_step(self, func: Any, args: tuple[Any, ...]) -> Any:
        """On fake tensors a recurrent layer is a slow loop, in which one step is like any other."""
        x, *others, batch_first = args
        time, length = int(batch_first), x.shape[int(batch_first)]
        with self._run.apart() as cost:
            step, *states = func(x.narrow(time, 0, 1).clone(), *others, batch_first)
        self._run.cost.add(cost, length, length)
        return step.repeat_interleave(length, time), *states
