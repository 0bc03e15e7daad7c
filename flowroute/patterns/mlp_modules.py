"""MLPs that no graph shows, found by running the module that calls their layers."""

import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from .._paths import below
from .._torch import children_of
from ..experts import activations
from ..flow.members import member_at
from .dense import as_linear, dense_mlp, is_activation, is_linear
from .probing import SETTINGS, LayerCall, Probe, Run, are_close, gradient_of, widths_of


def linear_layers(module: nn.Module, depth: int = 1) -> dict[str, nn.Module]:
    found = {}
    for name, child in children_of(module).items():
        if widths_of(child):
            found[name] = child
        elif depth > 1:
            found |= {below(name, k): x for k, x in linear_layers(child, depth - 1).items()}
    return found


def only_input(module: nn.Module) -> str | None:
    """The name of forward's parameter, if it has just one."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    is_single = (
        len(parameters) == 1 and parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    )
    return parameters[0].name if is_single else None


def mlp_widths(module: nn.Module) -> list[int]:
    """The widths in and out at which the module's linear children have the shapes of an MLP's."""
    widths = Counter(x for x in map(widths_of, children_of(module).values()) if x)
    return [
        dim
        for hidden, dim in widths
        if list((widths - Counter([(hidden, dim)])).elements())
        in ([(dim, hidden)], [(dim, hidden)] * 2, [(dim, 2 * hidden)])
    ]


def row_wise_width(module: nn.Module) -> int | None:
    """The width of its rows, if a switch may run copies of the module in its place."""
    widths = mlp_widths(module)
    if not widths or only_input(module) is None or next(module.buffers(), None) is not None:
        return None
    return next((width for width in widths if _is_row_wise_mlp(module, width)), None)


def _is_row_wise_mlp(module: nn.Module, width: int) -> bool:
    """Whether it is not linear, and gives each row the same whatever the other rows are."""
    probe = Probe(module, width)
    x = probe.input
    others_changed = x.flip(0, 1) * 3
    others_changed[0, 0] = x[0, 0]
    for setting in SETTINGS:
        out, other = (_output(probe.run(*setting, one)) for one in (x, others_changed))
        if (
            out is None
            or other is None
            or out.shape != x.shape
            or not are_close(out[0, 0], other[0, 0])
        ):
            return False

    # One random number for a whole sample or batch, as in stochastic depth, ties rows together.
    training = probe.run(True, False)
    if training is None or any(shape[:2] != x.shape[:2] for shape in training.drawn_shapes):
        return False

    def commutes_with(change: Callable[[Tensor], Tensor]) -> bool:
        outputs = [_output(probe.run(False, False, one)) for one in (x, change(x))]
        return (
            outputs[0] is not None
            and outputs[1] is not None
            and are_close(change(outputs[0]), outputs[1])
        )

    as_rows = functools.partial(rearrange, pattern="batch token d -> (token batch) d")
    as_images = functools.partial(rearrange, pattern="batch (h w) d -> batch h w d", h=2)
    is_linear = commutes_with(torch.neg)  # then it is an adapter, and no MLP
    return commutes_with(lambda x: as_rows(x)[1:]) and commutes_with(as_images) and not is_linear


def _output(run: Run | None) -> Tensor | None:
    return None if run is None or len(run.outputs) != 1 else run.outputs[0]


class Dense(NamedTuple):
    mlp: nn.Module  # an ordinary one, with copies of the weights
    dropout: str | None  # the child that follows it


def as_dense(module: nn.Module, width: int) -> Dense | None:
    """None if the module does anything besides its MLP and a dropout at the end."""
    children = {name: x for name, x in children_of(module).items() if x is not None}
    linears = linear_layers(module)
    weights = {id(x) for layer in linears.values() for x in layer.parameters()}
    if weights != set(map(id, module.parameters())) or not all(map(is_linear, linears.values())):
        return None
    probe = Probe(module, width)
    cast = probe.run(False, False, autocast=True)
    if cast is None or any(
        x.dtype != torch.bfloat16
        for x in (*cast.outputs, *(call.output for call in cast.calls if call.path in linears))
    ):
        return None
    runs = [probe.run(*setting) for setting in SETTINGS]
    forms = [set(_forms(run, probe.input, children)) if run else set() for run in runs]
    for form in sorted(set.intersection(*forms), key=str):
        if not _has_same_gradient(probe, form):
            continue
        layers = [as_linear(linears[name], part) for name, part in form.ups]
        named = activations.NAMED.get(form.activation)
        activation = children[form.activation[1:]] if named is None else named.module()
        mlp = dense_mlp(layers, activation, None, as_linear(linears[form.down]))
        return Dense(mlp, form.dropout)
    return None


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
            output = member_at(probe.module, path)(x)
            parts.append(output if half is None else output.chunk(2, -1)[half])
        named = activations.NAMED.get(form.activation)
        activation = (
            member_at(probe.module, form.activation[1:]) if named is None else named.function
        )
        return member_at(probe.module, form.down)(
            math.prod(parts[1:], start=activation(parts[0].clone()))
        )

    expected = gradient_of(layers_alone, probe.input)
    actual = gradient_of(lambda x: _output(probe.run(False, True, x)), probe.input)
    return are_close(actual, expected, tolerance=1e-3)


def _forms(run: Run, x: Tensor, children: dict[str, nn.Module]) -> Iterator[_Form]:
    """Each way to read this run as an MLP."""
    linears = [call for call in run.calls if widths_of(children.get(call.path))]
    if len(linears) < 2 or len({call.path for call in linears}) < len(linears):
        return
    *ups, down = linears
    last = run.calls[-1]
    has_dropout = type(children.get(last.path)) is nn.Dropout and last.input.equal(down.output)
    output = _output(run)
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
        opened = {name: named.function(gate) for name, named in activations.NONLINEAR.items()}
        own = {
            f".{call.path}": call.output
            for call in run.calls
            if call.path in children and call.input.equal(gate)
        }
        fitting = [name for name, value in opened.items() if are_close(value * factor, down.input)]
        fitting = fitting or [
            name
            for name, value in own.items()
            if are_close(value * factor, down.input) and is_activation(children[name[1:]])
        ]
        yield from (_Form(order, x, down.path, last.path if has_dropout else None) for x in fitting)


def split_mlps(module: nn.Module, linears: list[nn.Module]) -> Iterator[list[str]]:
    """The paths of each MLP of these `linears`, which the module calls among other things.

    They are a linear layer, an activation, perhaps a dropout, and a linear layer. The first may do
    the work of all, with the others doing nothing, and the module would give the same.
    """
    widths = list(filter(None, map(widths_of, linears)))
    for width in dict.fromkeys(a for a, b in widths if a != b and (b, a) in widths):
        probe = Probe(module, width)
        before = [probe.run(*setting) for setting in SETTINGS]
        for paths in _chains(module, before[0].calls) if before[0] else ():
            joined = Probe(module, width)
            joined.join(paths)
            if all(map(_are_same, before, (joined.run(*setting) for setting in SETTINGS))):
                yield paths


def _chains(module: nn.Module, calls: list[LayerCall]) -> Iterator[list[str]]:
    layers: list[Any] = [member_at(module, call.path) for call in calls]
    linears = [n for n, x in enumerate(layers) if widths_of(x)]
    counts = Counter(call.path for call in calls)
    for up, down in itertools.pairwise(linears):
        chain, middle = calls[up : down + 1], layers[up + 1 : down]
        fits = widths_of(layers[up]) == widths_of(layers[down])[::-1]  # type: ignore[index]
        is_linked = all(a.output.equal(b.input) for a, b in itertools.pairwise(chain))
        if fits and is_linked and middle and all(counts[call.path] == 1 for call in chain):
            rest = [type(x) for x in middle[1:]]
            if rest in ([], [nn.Dropout]) and is_activation(middle[0]):
                yield [call.path for call in chain]


def _are_same(a: Run | None, b: Run | None) -> bool:
    if a is None or b is None or len(a.outputs) != len(b.outputs):
        return False
    return all(map(are_close, a.outputs, b.outputs))
