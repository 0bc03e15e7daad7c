"""The pattern of a dense MLP, and its layers as one ordinary module."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import as_module
from .._torch import shallow_copy
from ..experts import activations
from ..experts.mlps import GatedMLP
from ..flow.shapes.model_copy import ModelCopy
from ..flow.shapes.real import run_copy
from .language import any_of, graph, op, optional, repeat, seq
from .matches import Match
from .probing import gradient_of, on_the_cpu, widths_of
from .sharing import is_plain


def is_linear(module: nn.Module) -> bool:
    """A subclass of `nn.Linear`, such as Falcon's, counts if it computes the same."""
    if widths_of(module) is None or not is_plain(module):
        return False
    if type(module) is nn.Linear or not isinstance(module, nn.Linear):
        return True
    own = dict(module.named_parameters())
    if own.keys() - {"weight", "bias"} or next(module.buffers(), None) is not None:
        return False
    x, small = _samples(), shallow_copy(module)
    for name, value in (("weight", x.T @ x.flip(0).sin()), ("bias", x[0].cos())):
        setattr(small, name, nn.Parameter(value) if name in own else None)
    if _output_of(small, x.float()) is not None:  # it casts its weights, as nn.Linear does not
        return False
    return _acts_like(small, lambda x: functional.linear(x, small.weight, small.bias))


def _acts_like(module: nn.Module, function: Callable[[Tensor], Tensor]) -> bool:
    """In values and in gradients, and in both modes."""
    x = _samples()
    for training in (True, False):
        out = _output_of(module, x, training=training)
        if out is None or not torch.allclose(out, function(x), rtol=1e-9, atol=1e-9):
            return False
        own = ModelCopy(lambda tensor, _: tensor).module(module).train(training)
        if not torch.allclose(gradient_of(own, x), gradient_of(function, x), atol=1e-7):
            return False
    return True


def is_activation(layer: Any) -> bool:
    """A fixed function of each element by itself, which we can only find out by trying it."""
    module = as_module(layer, "The activation")
    if not is_plain(module) or any(True for _ in (*module.parameters(), *module.buffers())):
        return False
    x = _samples()
    out = _output_of(module, x)
    if out is None or torch.equal(out, x):
        return False
    shapes = (96, 1), (2, 4, 12)
    others = [_output_of(module, x.view(shape)[1:], training=True, seed=1) for shape in shapes]
    return all(
        other is not None
        and torch.allclose(other.flatten(), out.flatten()[-other.numel() :], equal_nan=True)
        for other in others
    )


def _output_of(module: nn.Module, x: Tensor, *, training: bool = False, seed: int = 0) -> Any:
    """None if the module does not give a tensor of the same shape."""
    try:
        with on_the_cpu(gradients=False):
            out = run_copy(module, ((x,), {}), training=training, seed=seed)
    except Exception:
        return None
    return out if isinstance(out, Tensor) and out.shape == x.shape else None


def _samples() -> Tensor:
    magnitudes = torch.logspace(-2, 6, 48, dtype=torch.float64, device="cpu")
    return torch.cat([-magnitudes, magnitudes]).view(8, 12)


def _linear(name: str) -> Any:
    return op(name=name, where=is_linear)


_ACTIVATION = op(name="activation", where=is_activation)
_DROPOUT = optional(op(nn.Dropout, name="dropout", where=lambda x: is_plain(x, nn.Dropout)))


@graph
def _gate_times_up(x: Any) -> Any:
    opened = _ACTIVATION(_linear("gate")(x))
    return op(operator.mul, commutative=True)(opened, _linear("up")(x))


_FILLER = repeat(op(nn.Identity, where=lambda x: is_plain(x, nn.Identity)), at_least=0)
_HIDDEN = any_of(_gate_times_up, seq(_linear("up"), _ACTIVATION))
MLP = seq(_HIDDEN, _FILLER, _DROPOUT, _FILLER, _linear("down"))


def dense_copy(match: Match) -> nn.Module:
    """A match of `MLP` as one module, with copies of the weights."""
    ups = [as_linear(match[name]) for name in ("gate", "up") if name in match]
    return dense_mlp(ups, match["activation"], match["dropout"], as_linear(match["down"]))


def dense_mlp(
    ups: list[nn.Linear], activation: Any, dropout: nn.Dropout | None, down: nn.Linear
) -> nn.Module:
    """`ups` is the gate and up, or up alone. The activation and the dropout are copied."""
    activation = _named(as_module(activation, "The activation"))
    dropouts = [nn.Dropout(dropout.p)] if dropout is not None and dropout.p else []
    dense: nn.Module = nn.Sequential(ups[0], activation, *dropouts, down)
    if len(ups) == 2:
        last: Any = nn.Sequential(*dropouts, down) if dropouts else down
        dense = GatedMLP(ups[0], ups[1], last, activation)
    dense.train(ups[0].training)
    for own in dropouts:
        own.train(dropout is not None and dropout.training)
    return dense


def as_linear(layer: Any, half: int | None = None) -> nn.Linear:
    """An `nn.Linear` with copies of the layer's weights, or of one half of its outputs."""
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    if half is None:
        return linear_like(layer, weight, layer.bias)
    halves: list[Any] = [x if x is None else x.chunk(2)[half] for x in (weight, layer.bias)]
    return linear_like(layer, *halves)


def linear_like(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """It has copies of these values. It is trained or frozen, and in the mode, as `layer` is."""
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            own = value.detach().clone(memory_format=torch.contiguous_format)
            setattr(linear, name, nn.Parameter(own, getattr(layer, name).requires_grad))
    return linear.train(layer.training)


def _named(activation: nn.Module) -> nn.Module:
    """Torch's module for the same function, if it is one that stacked experts run fast."""
    for named in activations.NONLINEAR.values():
        if _acts_like(activation, named.function):
            return named.module()
    return copy.deepcopy(activation)
