"""Dense MLPs: their pattern in a graph, and the ones that only a run of their module shows."""

import copy
import functools
import inspect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from .._callables import as_module
from .._modules import is_plain
from ..experts import activations
from ..experts.mlps import GatedMLP, linear_like
from ..experts.reading import (
    Projection,
    acts_like,
    is_activation,
    is_linear,
    only_output,
    projection_of,
    read_mlp,
)
from ..flow.members import member_at
from ..interop.pytorch import children_of
from ..trials.comparing import are_close
from ..trials.probing import SETTINGS, LayerCall, Probe, Run, widths_of
from .language import any_of, graph, op, optional, repeat, seq
from .matches import Match


def _linear(name: str) -> Any:
    return op(name=name, where=lambda x: is_plain(x) and is_linear(x))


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
    ups = [projection_of(match[name]) for name in ("gate", "up") if name in match]
    return dense_mlp(ups, match["activation"], match["dropout"], projection_of(match["down"]))


def as_dense(module: nn.Module) -> tuple[nn.Module, str | None] | None:
    """An ordinary MLP with copies of the module's weights, and the dropout that follows it."""
    mlp = read_mlp(module)
    if mlp is None or mlp.activation == "identity":
        return None
    is_named = isinstance(mlp.activation, str)
    activation = activations.NAMED[mlp.activation].module() if is_named else mlp.activation
    if not is_named and not is_activation(activation):
        return None
    return dense_mlp(mlp.ups, activation, None, mlp.down), mlp.dropout


def dense_mlp(
    projections: list[Projection], activation: Any, dropout: nn.Dropout | None, end: Projection
) -> nn.Module:
    """Copies of all these. `projections` is the gate and up, or up alone."""
    *ups, down = (linear_like(*x) for x in (*projections, end))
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


def _named(activation: nn.Module) -> nn.Module:
    """Torch's module for the same function, if it is one that stacked experts run fast."""
    for named in activations.NONLINEAR.values():
        if acts_like(activation, named.function):
            return named.module()
    return copy.deepcopy(activation)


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
        out, other = (only_output(probe.run(*setting, one)) for one in (x, others_changed))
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
        outputs = [only_output(probe.run(False, False, one)) for one in (x, change(x))]
        return (
            outputs[0] is not None
            and outputs[1] is not None
            and are_close(change(outputs[0]), outputs[1])
        )

    as_rows = functools.partial(rearrange, pattern="batch token d -> (token batch) d")
    as_images = functools.partial(rearrange, pattern="batch (h w) d -> batch h w d", h=2)
    is_linear = commutes_with(torch.neg)  # then it is an adapter, and no MLP
    return commutes_with(lambda x: as_rows(x)[1:]) and commutes_with(as_images) and not is_linear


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
