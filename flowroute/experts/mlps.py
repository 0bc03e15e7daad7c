"""Ordinary MLPs, and the way between a list of them and stacked weights."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import as_module, only_reads
from .._modules import is_plain
from ..errors import FlowError, kind_of
from . import activations
from .activations import Unary
from .weights import Weights


class GatedMLP(nn.Module):
    def __init__(self, gate: nn.Linear, up: nn.Linear, down: nn.Linear, act_fn: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.act_fn = gate, up, down, act_fn

    @only_reads
    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))  # type: ignore[no-any-return]


def unstack(weights: Weights, activation: str | Unary, gated: bool) -> list[nn.Module]:
    assert weights.up is not None
    modules: list[nn.Module] = []
    for e in range(weights.up.shape[0]):
        if isinstance(activation, str):
            act_fn = activations.NAMED[activation].module()
        else:
            act_fn = as_module(copy.deepcopy(activation), "The activation")
        down = linear_at(weights.down, weights.down_bias, e)
        if gated:
            hidden = down.in_features
            gate = linear_at(weights.up, weights.up_bias, (e, slice(hidden)))
            up = linear_at(weights.up, weights.up_bias, (e, slice(hidden, None)))
            modules.append(GatedMLP(gate, up, down, act_fn))
        else:
            modules.append(nn.Sequential(linear_at(weights.up, weights.up_bias, e), act_fn, down))
    return modules


def linear_at(weights: Tensor, biases: Tensor | None, where: Any) -> nn.Linear:
    """A layer with a copy of one part of the stacks."""
    out_features, in_features = weights[where].shape
    layer = nn.Linear(in_features, out_features, bias=False, device="meta")
    layer.weight = nn.Parameter(weights[where].detach().clone(), weights.requires_grad)
    if biases is not None:
        layer.bias = nn.Parameter(biases[where].detach().clone(), biases.requires_grad)
    return layer


def stack(modules: list[nn.Module]) -> tuple[Weights, str | Unary, bool]:
    """The stacked weights as parameters, the activation, and whether the MLPs are gated."""
    from .reading import are_same_activation, read_mlp  # trial runs load with their first use

    if not modules:
        raise FlowError("There are no MLPs to stack. Pass at least one.")
    read = functools.cache(read_mlp)
    mlps: list[Any] = []
    for number, module in enumerate(modules):
        mlp = read(module) if isinstance(module, nn.Module) and is_plain(module) else None
        if mlp is None or mlp.dropout is not None:
            raise FlowError(
                f"MLP {number} is {kind_of(module)} that can't be stacked: it has hooks, or "
                "computes something else than down(activation(up(x))) or "
                "down(activation(gate(x)) * up(x)). Pass the MLPs to a Switch as a list."
            )
        mlps.append(mlp)
        if layout_of([*mlp.ups, mlp.down]) != layout_of([*mlps[0].ups, mlps[0].down]):
            raise FlowError(
                f"MLPs 0 and {number} differ in shape, type, device, biases or which weights are "
                "frozen. Stack like ones, or pass these to a Switch as a list."
            )
        if not are_same_activation(mlp, mlps[0]):
            raise FlowError(
                f"MLP {number} computes something else than MLP 0: its activation differs. Pass "
                "the MLPs to a Switch as a list."
            )
    sides = [x.ups for x in mlps], [[x.down] for x in mlps]
    weights = Weights(*[over_experts(x, name) for name in ("weight", "bias") for x in sides])
    return weights, activations.checked(mlps[0].activation), len(mlps[0].ups) == 2


def layout_of(layers: list[Any]) -> list[Any]:
    """Equal for layers that can share a stack."""
    tensors = [t for layer in layers for t in (layer.weight, layer.bias)]
    return [t if t is None else (t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]


def over_experts(layers: list[list[Any]], name: str) -> Any:
    """The stack of a "weight" or a "bias", or None. Each expert's layers are joined end to end."""
    present = [getattr(layer, name) for layer in layers[0] if getattr(layer, name) is not None]
    if not present:
        return None
    if len(present) < len(layers[0]) or len({t.requires_grad for t in present}) > 1:
        raise FlowError(
            f"The gate and up layers differ in having or freezing a {name}, but would share "
            "one stack. Make them alike."
        )
    joined = [torch.cat([getattr(layer, name).detach() for layer in own]) for own in layers]
    return nn.Parameter(torch.stack(joined), present[0].requires_grad)


def linear_like(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """It has copies of these values. It is trained or frozen, and in the mode, as `layer` is."""
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None:
            own = value.detach().clone(memory_format=torch.contiguous_format)
            setattr(linear, name, nn.Parameter(own, getattr(layer, name).requires_grad))
    return linear.train(layer.training)
