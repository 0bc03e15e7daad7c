"""Reading a module as an MLP: its linear layers, in their roles, and its activation.

Neither names nor classes decide. A copy of the module runs on made-up weights, and the values that
pass between its layers show what it computes.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import as_module
from .._modules import below, is_plain
from ..interop.pytorch import children_of, shallow_copy
from ..trials.comparing import are_close
from ..trials.model_copy import ModelCopy
from ..trials.probing import SETTINGS, Probe, Run, gradient_of, on_the_cpu, widths_of
from ..trials.running import run_copy
from . import activations


def is_linear(module: nn.Module) -> bool:
    """A subclass of `nn.Linear`, such as Falcon's, counts if it computes the same."""
    if widths_of(module) is None or any(type(x) is not nn.Parameter for x in module.parameters()):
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
    return acts_like(small, lambda x: functional.linear(x, small.weight, small.bias))


def acts_like(module: nn.Module, function: Callable[[Tensor], Tensor]) -> bool:
    """In values and in gradients, and in both modes."""
    x = _samples()
    for training in (True, False):
        out = _output_of(module, x, training=training)
        if out is None or not are_close(out, function(x), 1e-9, 1):
            return False
        own = ModelCopy(lambda tensor, _: tensor).module(module).train(training)
        if not are_close(gradient_of(own, x), gradient_of(function, x), 1e-5, 0.01):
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
        x is not None and are_close(x.flatten(), out.flatten()[-x.numel() :], 1e-5, 1e-3)
        for x in others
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


def linear_layers(module: nn.Module, depth: int = 1) -> dict[str, nn.Module]:
    found = {}
    for name, child in children_of(module).items():
        if widths_of(child):
            found[name] = child
        elif depth > 1:
            found |= {below(name, k): x for k, x in linear_layers(child, depth - 1).items()}
    return found


def only_output(run: Run | None) -> Tensor | None:
    return None if run is None or len(run.outputs) != 1 else run.outputs[0]


class Projection(NamedTuple):
    """A linear layer, or one half of its outputs. The tensors are views of the layer's own."""

    layer: Any
    weight: Tensor  # [out, in]
    bias: Tensor | None


def projection_of(layer: Any, half: int | None = None) -> Projection:
    with torch.inference_mode(False):  # which turns gradients on, so a view knows if it trains
        both = [layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias]
        return Projection(
            layer, *(x if x is None or half is None else x.chunk(2)[half] for x in both)
        )


class MLP(NamedTuple):
    ups: list[Projection]  # the gate and up, or up alone
    activation: Any  # a name, or one of the module's children
    down: Projection
    dropout: str | None = None  # the child that follows `down`


def read_mlp(module: nn.Module) -> MLP | None:
    """None if its forward does anything besides its MLP and a dropout at the end."""
    children = {name: x for name, x in children_of(module).items() if x is not None}
    linears = linear_layers(module)
    weights = {id(x) for layer in linears.values() for x in layer.parameters()}
    if weights != set(map(id, module.parameters())) or not all(map(is_linear, linears.values())):
        return None
    for width, _ in dict.fromkeys(filter(None, map(widths_of, linears.values()))):
        probe = Probe(module, width)
        cast = probe.run(False, False, autocast=True)
        outputs = (
            [*cast.outputs, *(x.output for x in cast.calls if x.path in linears)] if cast else []
        )
        if {x.dtype for x in outputs} != {torch.bfloat16}:
            continue
        runs = [probe.run(*setting) for setting in SETTINGS]
        forms = [set(_forms(run, probe.input, children)) if run else set() for run in runs]
        for form in sorted(set.intersection(*forms), key=str):
            if _has_same_gradient(probe, form):
                ups = [projection_of(linears[name], half) for name, half in form.ups]
                is_named = form.activation in activations.NAMED
                activation = form.activation if is_named else children[form.activation[1:]]
                return MLP(ups, activation, projection_of(linears[form.down]), form.dropout)
    return None


def are_same_activation(a: MLP, b: MLP) -> bool:
    if a.activation is b.activation or str in (type(a.activation), type(b.activation)):
        return bool(a.activation == b.activation)
    x = _samples().flatten().repeat(a.down.weight.shape[1]).view(-1, a.down.weight.shape[1]).float()
    outputs = [_output_of(mlp.activation, x) for mlp in (a, b)]
    return all(out is not None for out in outputs) and are_close(*outputs, size=1e-3)  # type: ignore[misc]


class _Form(NamedTuple):
    ups: tuple[tuple[str, int | None], ...]  # the gate if any, then up: a layer, and which half
    activation: str  # a name, or a dot and the name of a child
    down: str
    dropout: str | None


def _has_same_gradient(probe: Probe, form: _Form) -> bool:
    """A `detach` or a reversal of the gradient does not show in the values."""

    def layers_alone(x: Tensor) -> Any:
        parts = []
        for path, half in form.ups:
            output = probe.layer(path)(x)
            parts.append(output if half is None else output.chunk(2, -1)[half])
        named = activations.NAMED.get(form.activation)
        activation = probe.layer(form.activation[1:]) if named is None else named.function
        return probe.layer(form.down)(math.prod(parts[1:], start=activation(parts[0].clone())))

    expected = gradient_of(layers_alone, probe.input)
    actual = gradient_of(lambda x: only_output(probe.run(False, True, x)), probe.input)
    return are_close(actual, expected, tolerance=1e-3)


def _forms(run: Run, x: Tensor, children: dict[str, nn.Module]) -> Iterator[_Form]:
    """Each way to read this run as an MLP."""
    linears = [call for call in run.calls if widths_of(children.get(call.path))]
    if len(linears) < 2 or len({call.path for call in linears}) < len(linears):
        return
    *ups, down = linears
    last = run.calls[-1]
    has_dropout = type(children.get(last.path)) is nn.Dropout and last.input.equal(down.output)
    output = only_output(run)
    if output is None or run.draws or not output.equal((last if has_dropout else down).output):
        return
    if not all(up.input.equal(x) for up in ups):
        return
    parts: dict[tuple[str, int | None], Tensor] = {(up.path, None): up.output for up in ups}
    if len(ups) == 1 and ups[0].output.shape != down.input.shape:
        parts = {(ups[0].path, n): half for n, half in enumerate(ups[0].output.chunk(2, -1))}
    if any(part.shape != down.input.shape for part in parts.values()):
        return
    for order in itertools.permutations(parts):
        gate, factor = parts[order[0]], parts[order[1]] if len(order) > 1 else 1
        opened = {name: named.function(gate) for name, named in activations.NAMED.items()}
        own = {
            f".{call.path}": call.output
            for call in run.calls
            if call.path in children and call.input.equal(gate)
        }
        fitting = [name for name, value in opened.items() if are_close(value * factor, down.input)]
        fitting = fitting or [name for name, x in own.items() if are_close(x * factor, down.input)]
        yield from (_Form(order, x, down.path, last.path if has_dropout else None) for x in fitting)
