"""Running a copy of a module on made-up weights, to see how values pass between its layers.

The module's own weights play no part, so the answers are the same on every device, meta included.
"""

import contextlib
import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._callables import as_module
from .._modules import below
from ..interop.pytorch import children_of, drop_hooks, view_base
from ..routing.streams import cloned, tensors_in
from .interrupts import deferring_interrupts
from .model_copy import ModelCopy
from .running import OwnGenerator
from .watching import State, random_state

SETTINGS = (True, True), (True, False), (False, True), (False, False)  # training, and gradients
_RANK = 8  # of the made-up linear maps, which therefore cost little at any width


class LayerCall(NamedTuple):
    path: str  # of a module without children, or of an attribute that holds a function
    input: Tensor
    output: Tensor


class Run(NamedTuple):
    calls: list[LayerCall]
    outputs: list[Tensor]
    draws: int  # of random numbers, outside of the calls
    drawn_shapes: list[torch.Size]  # of all random numbers


def widths_of(module: Any) -> tuple[int, int] | None:
    """The input's and the output's, for a linear layer. GPT-2's `Conv1D` is one, transposed."""
    cls = type(module)
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    is_gpt2s = cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
    return (module.nx, module.nf) if is_gpt2s else None


def made_up_copy(module: nn.Module, make: Callable[..., Tensor]) -> nn.Module:
    """It has no hooks, and its weights take no memory. `make(*shape)` gives their numbers."""

    def made_up(tensor: Tensor, _: bool) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        row = make(*tensor.shape[-1:]).abs()
        made = (row if tensor.is_floating_point() else row.to(tensor.dtype)).expand(tensor.shape)
        return nn.Parameter(made, False) if isinstance(tensor, nn.Parameter) else made

    own = ModelCopy(made_up).module(module)
    for part in own.modules():
        drop_hooks(part)
        vars(part).pop("forward", None)
    return own


class Probe:
    """A copy with made-up weights and cheap linear layers, which notes what each layer computes."""

    def __init__(self, module: nn.Module, width: int) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._calls: list[LayerCall] = []
        self.module = made_up_copy(module, self._random)
        # From tiny to huge, so that a clamp or a threshold shows
        scales = torch.logspace(-2, 5, 12, dtype=torch.float32, device="cpu").view(3, 4, 1)
        self.input = self._random(3, 4, width) * scales
        for path, part in self.module.named_modules():
            state = vars(part)
            for name, value in list(state.items()):
                if isinstance(value, (FunctionType, BuiltinFunctionType)):
                    state[name] = functools.partial(self._record, below(path, name), value)
            if path and not children_of(part):
                widths = widths_of(part)
                function = part.forward if widths is None else self._linear(*widths)
                state["forward"] = functools.partial(self._record, path, function)
            if isinstance(part, nn.TransformerEncoderLayer):
                turn_off_fused_path(part, setattr)

    def layer(self, path: str) -> Any:
        return operator.attrgetter(path)(self.module)

    def run(
        self, training: bool, gradients: bool, x: Tensor | None = None, *, autocast: bool = False
    ) -> Run | None:
        """None if the module can't take such an input, or keeps something of the call."""
        x = self.input if x is None else x
        parameters = inspect.signature(self.module.forward).parameters.values()
        count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        self.module.train(training)
        state, before = State(dict(self.module.named_modules())), random_state()
        # Further arguments may be like the first, as a residual is, or optional, as a mask is.
        for others in (x, None)[:count]:
            self._calls, self._draws = [], _Draws()
            with contextlib.suppress(Exception), on_the_cpu(gradients, autocast), self._draws:
                output = self.module(x.clone(), *(cloned(others) for _ in range(count - 1)))
                break
        else:
            return None
        outputs = [x for x in (output if type(output) is tuple else [output]) if x is not None]
        has_effects = any(state.changes()) or random_state() != before
        if not gradients:  # or autograd would keep tensors too
            ours = tensors_in([outputs, self._calls])
            known = {id(x) for tensor in ours for x in (tensor, view_base(tensor))}
            has_effects |= any(x() is not None and id(x()) not in known for x in self._draws.made)
        if has_effects or not all(map(torch.is_tensor, outputs)):
            return None
        return Run(self._calls, outputs, self._draws.draws, self._draws.shapes)

    def join(self, paths: list[str]) -> None:
        """Let the first of these layers do the work of all, in turn, and the others nothing."""
        layers = [as_module(self.layer(path), path) for path in paths]
        for path in paths:
            holder, _, name = path.rpartition(".")
            chain = nn.Sequential(*layers if path == paths[0] else ())
            setattr(self.module.get_submodule(holder), name, chain)

    def _record(self, path: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = args[0].clone() if args and isinstance(args[0], Tensor) else None
        start, draws = len(self._calls), self._draws.draws
        output = function(*args, **kwargs)
        del self._calls[start:]  # what it called in turn
        self._draws.draws = draws
        if given is not None and isinstance(output, Tensor):
            self._calls.append(LayerCall(path, given, output.clone()))
        return output

    def _linear(self, n_in: int, n_out: int) -> Callable[[Tensor], Tensor]:
        a, b = self._random(n_in, _RANK) / n_in**0.5, self._random(_RANK, n_out) / _RANK**0.5
        return lambda x: x @ a @ b

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


class _Draws(OwnGenerator):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[torch.Size] = []
        self.made: list[weakref.ref[Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self.draws, super().__torch_dispatch__(func, types, args, kwargs)
        self.shapes += [x.shape for x in tensors_in(result)[:1] if self.draws > before]
        self.made += map(weakref.ref, tensors_in(result))
        return result


@contextlib.contextmanager
def on_the_cpu(gradients: bool, autocast: bool = False) -> Iterator[None]:
    with (
        deferring_interrupts(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=autocast),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
    ):
        yield


def turn_off_fused_path(layer: nn.TransformerEncoderLayer, assign: Callable[..., None]) -> None:
    """In inference it would hand its linear layers' weights to one kernel, and not call them."""
    assign(layer, "activation_relu_or_gelu", 0)


def gradient_of(function: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """Of a fixed mixture of the function's outputs. It is zero if no gradient comes back."""
    with on_the_cpu(gradients=True):
        x = x.clone().requires_grad_()
        out = function(x.clone())  # it may work in place
        if out is None or not out.requires_grad:
            return torch.zeros_like(x)
        mixture = torch.arange(out.numel()).view(out.shape).cos().to(out.dtype)
        return torch.autograd.grad(out, x, mixture, materialize_grads=True)[0]
