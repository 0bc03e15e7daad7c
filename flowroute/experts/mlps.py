"""Ordinary MLPs, and the way between a list of them and stacked weights."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import as_module, only_reads
from .._interrupts import deferring_interrupts
from .._torch import children_of, without_autocast
from ..errors import FlowError
from . import activations
from .activations import Unary
from .plain import Weights

_GATED_LAYOUTS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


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


class _Parts(NamedTuple):
    ups: list[nn.Linear]  # the gate and up, or up alone
    down: nn.Linear
    activation: Any


def stack(modules: list[nn.Module]) -> tuple[Weights, str | Unary, bool]:
    """The stacked weights as parameters, the activation, and whether the MLPs are gated."""
    if not modules:
        raise FlowError("There are no MLPs to stack. Pass at least one.")
    parts = [_parts_of(module, number) for number, module in enumerate(modules)]
    for number, other in enumerate(parts):
        if layout_of([*other.ups, other.down]) != layout_of([*parts[0].ups, parts[0].down]):
            raise FlowError(
                f"MLPs 0 and {number} differ in shape, type, device, biases or which weights are "
                "frozen. Stack like ones, or pass these to a Switch as a list."
            )
    gated = len(parts[0].ups) == 2
    # An activation that is no child, as in F.silu(self.w1(x)), is found by trying the named ones.
    found = parts[0].activation
    candidates = [*activations.NAMED] if found is None else [activations.checked(found)]
    failed, distinct = 0, sorted(map(modules.index, set(modules)))
    for activation in candidates:
        function = activations.build(activation, gated).function
        wrong = (n for n in distinct if not _agrees(modules[n], parts[n], function))
        first_wrong = next(wrong, None)
        if first_wrong is None:
            return _stacked(parts), activation, gated
        failed = max(failed, first_wrong)
    raise FlowError(
        f"MLP {failed} computes something else than its layers would in a GroupedMLP with the "
        "others' activation. Pass the MLPs to a Switch as a list."
    )


def _parts_of(module: nn.Module, number: int) -> _Parts:
    children = dict(children_of(module))
    layers: list[Any] = []
    if isinstance(module, nn.Sequential) and len(module) == 3:
        first, _, last = children
        layers = [children.pop(first), children.pop(last)]
    for layout in _GATED_LAYOUTS:
        if all(name in children for name in layout):
            layers = [children.pop(name) for name in layout]
    if layers and all(isinstance(layer, nn.Linear) for layer in layers) and len(children) <= 1:
        *ups, down = layers
        activation = next(iter(children.values()), None)
        known = {id(p) for layer in layers for p in (layer.weight, layer.bias) if p is not None}
        fits = all(up.weight.shape == (down.in_features, ups[0].in_features) for up in ups)
        if fits and known == {id(p) for p in module.parameters()}:
            return _Parts(ups, down, activation)
    raise FlowError(
        f"MLP {number} is a {type(module).__name__} that can't be stacked. Pass "
        "nn.Sequential(Linear, activation, Linear), or a gated MLP of gate_proj, up_proj and "
        "down_proj, with widths that fit together and no other layer or parameter."
    )


def layout_of(layers: list[nn.Linear]) -> list[Any]:
    """Equal for layers that can share a stack."""
    tensors = [t for layer in layers for t in (layer.weight, layer.bias)]
    return [t if t is None else (t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]


def over_experts(layers: list[list[nn.Linear]], name: str) -> Any:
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


def _stacked(parts: list[_Parts]) -> Weights:
    ups, downs = [p.ups for p in parts], [[p.down] for p in parts]
    return Weights(
        *[over_experts(side, name) for name in ("weight", "bias") for side in (ups, downs)]
    )


def _agrees(module: nn.Module, parts: _Parts, activation: Unary) -> bool:
    """Whether `module` is its layers around `activation`, on small inputs and on large ones."""
    generator = torch.Generator().manual_seed(0)
    linears = [*parts.ups, parts.down]
    # A forward that we know, with an activation that has a name, works at any size.
    is_known = type(module) in (nn.Sequential, GatedMLP) and {*map(type, linears)} == {nn.Linear}
    largest = 8 if is_known and isinstance(activations.checked(parts.activation), str) else None

    def random(*shape: int) -> Tensor:
        sizes = [min(n, largest or n) for n in shape]
        values = torch.randn(sizes, generator=generator, device="cpu", dtype=torch.float32)
        return values / math.sqrt(sizes[-1])

    # Random weights on the CPU, since its own may be zeros, or on the meta device.
    stand_ins = {id(p): random(*p.shape) for p in module.parameters()}
    probe = random(8, parts.ups[0].in_features)
    probe *= torch.logspace(-1, 1.5, 8, device="cpu")[:, None] * math.sqrt(probe.shape[1])

    def project(x: Tensor, layer: nn.Linear) -> Tensor:
        return functional.linear(x, stand_ins[id(layer.weight)], stand_ins.get(id(layer.bias)))

    with deferring_interrupts(), torch.no_grad(), without_autocast("cpu"), torch.device("cpu"):
        pre = torch.cat([project(probe, up) for up in parts.ups], dim=-1)
        hidden = activation(pre)
        expected = project(hidden, parts.down)
        by_name = {name: stand_ins[id(p)] for name, p in module.named_parameters()}
        actual = torch.func.functional_call(module, by_name, probe)
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    size = expected.abs().amax(1, True)
    if expected.shape[1] < probe.shape[1]:  # a few outputs may all cancel to nearly nothing
        size = size.maximum(hidden.abs().amax(1, True))
    return bool(((actual - expected).abs() <= 1e-5 * size).all())
