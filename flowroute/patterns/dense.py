"""The pattern of a dense MLP, and a match of it as one ordinary module."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import without_autocast
from ..experts import activations
from ..experts.mlps import GatedMLP
from ..flow.shapes.real import RealPass
from .language import any_of, graph, op, optional, repeat, seq
from .matches import Match
from .sharing import is_plain


def _is_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with its weight transposed."""
    cls = type(module)
    is_gpt2s = cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
    return (is_gpt2s or cls is nn.Linear) and is_plain(module)


def _probe(module: nn.Module, x: Tensor, *, training: bool = False, seed: int = 0) -> Tensor | None:
    """What a twin of the module gives, or None if it can't take a plain tensor."""
    try:
        with without_autocast("cpu"):
            run = RealPass(module, ((x,), {}), ())
            run.twin.train(training)
            out = run.call(seed)
    except Exception:
        return None
    return out if isinstance(out, Tensor) and out.shape == x.shape else None


def _samples() -> Tensor:
    magnitudes = torch.logspace(-2, 6, 48, dtype=torch.float64, device="cpu")
    return torch.cat([-magnitudes, magnitudes]).view(8, 12)


def _is_activation(module: nn.Module) -> bool:
    """A fixed function of each element by itself, which we can only find out by trying it."""
    if not is_plain(module) or any(True for _ in (*module.parameters(), *module.buffers())):
        return False
    x = _samples()
    out = _probe(module, x)
    if out is None or torch.equal(out, x):
        return False
    others = [
        _probe(module, x.view(shape)[1:], training=True, seed=1) for shape in ((96, 1), (2, 4, 12))
    ]
    return all(
        other is not None
        and torch.allclose(other.flatten(), out.flatten()[-other.numel() :], equal_nan=True)
        for other in others
    )


def _linear(name: str) -> Any:
    return op(name=name, where=_is_linear)


_ACTIVATION = op(name="activation", where=_is_activation)
_DROPOUT = optional(op(nn.Dropout, name="dropout", where=lambda x: is_plain(x, nn.Dropout)))


@graph
def _gate_times_up(x: Any) -> Any:
    opened = _ACTIVATION(_linear("gate")(x))
    return op(operator.mul, commutative=True)(opened, _linear("up")(x))


_FILLER = repeat(op(nn.Identity, where=lambda x: is_plain(x, nn.Identity)), at_least=0)
_HIDDEN = any_of(_gate_times_up, seq(_linear("up"), _ACTIVATION))
MLP = seq(_HIDDEN, _FILLER, _DROPOUT, _FILLER, _linear("down"))


def dense_copy(match: Match) -> nn.Module | None:
    """With copies of the weights. None if more goes into the match than its one input."""
    if len(match.inputs) != 1:
        return None
    up, down, activation = (
        _as_linear(match["up"]),
        _as_linear(match["down"]),
        _named(match["activation"]),
    )
    dropout = match["dropout"]
    dropouts = [nn.Dropout(dropout.p)] if dropout is not None and dropout.p else []
    dense: nn.Module = nn.Sequential(up, activation, *dropouts, down)
    if "gate" in match:
        last: Any = nn.Sequential(*dropouts, down) if dropouts else down
        dense = GatedMLP(_as_linear(match["gate"]), up, last, activation)
    dense.train(match["up"].training)
    for own in dropouts:
        own.train(dropout.training)
    return dense


def _as_linear(layer: Any) -> nn.Linear:
    weight = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    for name, value in (("weight", weight), ("bias", layer.bias)):
        if value is not None:
            own = value.detach().clone(memory_format=torch.contiguous_format)
            setattr(linear, name, nn.Parameter(own, getattr(layer, name).requires_grad))
    return linear


def _named(activation: nn.Module) -> nn.Module:
    """Torch's module for the same function, if it is one that stacked experts run fast."""
    x = _samples()
    out = _probe(activation, x)
    for named in activations.NAMED.values():
        if out is not None and torch.allclose(out, named.function(x), rtol=1e-9, atol=1e-9):
            return named.module()
    return copy.deepcopy(activation)
