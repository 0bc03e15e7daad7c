"""Calling a part that may have no rows, so that it gets zero gradients whatever it computes.

A mean over no rows is NaN. The gradient that reaches it is zero, but zero times NaN is NaN again,
and that is what the weights behind it would get. So such a NaN is replaced by zero. Any other
gradient stays, since a part with collectives gets real ones from the rows of other ranks.

In an export, no layer meets an empty batch. A graph for inference has the part under a condition.
Where torch can't export that, a part with no rows gets one spare row, whose result is dropped.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..interop.export import cond, left_out_of_graph
from ..interop.pytorch import (
    Intercepting,
    assert_on_device,
    autocast_depth,
    is_checkpoint_operator,
    is_dtensor,
    is_exporting,
    is_exporting_to_onnx,
    is_fake,
    is_func_transformed,
    is_lazy,
    is_surely,
    modules_in,
    next_node_number,
    nodes_since,
    pytree,
    version_of,
)
from .streams import contiguous_copy, map_tensors, tensors_in

Run = Callable[[Any, dict[str, Any]], Any]  # calls the part with a stream and keywords

_LAYERS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_NAN_IN_BUFFER = (
    "A part that got no rows made NaN for one of its buffers, as a running mean does, and may have "
    "stored it. Load that buffer again. Then compile without fullgraph, or divide by at least 1."
)


def _call_in_export(run: Run, part: Any, stream: Any, kwargs: dict[str, Any], n_rows: Any) -> Any:
    rows = [x for x in tensors_in(stream) if _has_rows(x, n_rows)][:1]

    def with_a_row() -> Any:
        n = rows[0].shape[0] if rows else n_rows  # a condition's graph knows only its own sizes
        return run(_padded(stream, n), {name: _padded(x, n) for name, x in kwargs.items()})

    def by_row(output: Any) -> list[bool]:
        return [_has_rows(x, torch.sym_max(n_rows, 1)) for x in tensors_in(output)]

    trial = None
    if rows and _may_have_conditions():
        with left_out_of_graph(rows[0]):
            trial = _trial(with_a_row, part)
            have_rows = by_row(trial[0]) if trial else []
    if trial:
        output = _only_if(n_rows > 0, with_a_row, *trial, have_rows)
    else:
        have_rows = by_row(output := with_a_row())
    flags = iter(have_rows)

    def trimmed(x: Tensor) -> Tensor:
        return x.index_select(0, torch.arange(n_rows, device=x.device)) if next(flags) else x

    return map_tensors(trimmed, output)


def _may_have_conditions() -> bool:
    if torch.compiler.is_dynamo_compiling():  # a strict export allows no trial run
        return False
    # The ONNX converter fails on a condition with gradients after a size that depends on the data.
    return is_exporting_to_onnx() or not torch.is_grad_enabled()


def _padded(value: Any, n_rows: Any) -> Any:
    """With one row if it has none. Ones are a safe float, and zeros a safe index."""

    def padded(x: Tensor) -> Tensor:
        if not _has_rows(x, n_rows):
            return x
        size = (torch.sym_max(n_rows, 1) - n_rows, *x.shape[1:])
        return torch.cat([x, x.new_full(size, int(x.is_floating_point()))])

    return map_tensors(padded, value) if tensors_in(value) else value


def _only_if(
    condition: Any,
    function: Callable[[], Any],
    example: Any,
    operands: list[Tensor],
    have_rows: list[bool],
) -> Any:
    """`function()`, or else zeros like its `example`. No gradient passes."""

    def busy(*detached: Tensor) -> tuple[Tensor, ...]:
        stand_ins = dict(zip(map(id, operands), detached, strict=True))

        def on_stand_ins(operator: Any, *arguments: Any) -> Any:
            args, kw = pytree.tree_map_only(Tensor, lambda x: stand_ins.get(id(x), x), arguments)
            return operator(*args, **kw)

        with Intercepting(on_stand_ins):
            return tuple(map(contiguous_copy, tensors_in(function())))

    def idle(*_: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            torch.zeros((1, *x.shape[1:]) if has_rows else x.shape, dtype=x.dtype, device=x.device)
            for x, has_rows in zip(tensors_in(example), have_rows, strict=True)
        )

    results = iter(cond(condition, busy, idle, tuple(x.detach() for x in operands)))
    return map_tensors(lambda _: next(results), example)


def _has_rows(x: Tensor, n: Any) -> bool:
    return x.ndim > 0 and is_surely(x.shape[0] == n)


def _trial(function: Callable[[], Any], part: Any) -> tuple[Any, list[Tensor]] | None:
    """Its result, and each tensor from outside that it reads: inputs, weights and closures.

    None if it does what a condition can't hold: it changes such a tensor, an attribute or autocast.
    """
    made: dict[int, Tensor] = {}
    read: dict[int, tuple[Tensor, Any]] = {}
    depths = {autocast_depth()}

    def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        depths.add(autocast_depth())
        for x in pytree.tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and id(x) not in made:
                read.setdefault(id(x), (x, version_of(x)))
        result = operator(*args, **kwargs)
        made.update({id(x): x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)})
        return result

    modules = part.modules() if isinstance(part, nn.Module) else ()
    before = [(table, dict(table)) for x in modules for table in (vars(x), x._buffers)]
    with Intercepting(note):
        result = function()
    changes = any(version_of(x) != version for x, version in read.values())
    for table, entries in before:
        changes |= any(id(x) in made and x is not entries.get(name) for name, x in table.items())
        table.clear()
        table.update(entries)
    if changes or len(depths) > 1:
        return None
    return result, [x for x, _ in read.values()]


def call_without_rows(run: Run, part: Any, stream: Any, kwargs: dict[str, Any], n_rows: int) -> Any:
    """For `n_rows` that is 0, or in a compiled graph may be."""
    if is_exporting():
        if is_surely(n_rows == 0) or _statistics_of(part):  # which a spare row would move
            return run(stream, kwargs)
        return _call_in_export(run, part, stream, kwargs, n_rows)
    if torch.compiler.is_compiling():
        return _call_in_graph(run, part, stream, kwargs, n_rows)
    statistics = [(module, name, x.detach().clone()) for module, name, x in _statistics_of(part)]
    first_node = next_node_number()
    output = run(stream, kwargs)
    for node in nodes_since(first_node, tensors_in(output)):
        node.register_hook(_without_nan)
        if isinstance(node, BackwardCFunction) and isinstance(part, nn.Module):
            _guard_during(node, part)
    for module, name, before in statistics:
        if (now := getattr(module, name)).isnan().any() and now.shape == before.shape:
            now.detach().copy_(before)
    return output


def _statistics_of(part: Any) -> list[tuple[nn.Module, str, Tensor]]:
    """Each buffer that might be a running mean over rows."""
    if not isinstance(part, nn.Module) or is_func_transformed():
        return []
    return [
        (module, name, x)
        for module in (part.modules() if torch.compiler.is_compiling() else modules_in(part))
        if module.training
        for name, x in module.named_buffers(recurse=False)
        if not (is_lazy(x) or x.is_meta or x.is_sparse) and x.is_floating_point()
        if torch.compiler.is_compiling() or not is_fake(x)
    ]


def _without_nan(grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(_zero_for_nan, grads))


def _zero_for_nan(x: Any) -> Any:
    if is_dtensor(x):  # an operator on the whole might communicate, and only the idle ranks would
        own = _zero_for_nan(x.to_local())
        return x.from_local(own, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    return x if x is None or x.layout != torch.strided else x.masked_fill(x != x, 0)


def _guard_during(node: Any, part: nn.Module) -> None:
    """A node that runs a backward pass of its own, as a reentrant checkpoint does."""
    hooks = contextlib.ExitStack()

    def before(_: Any) -> None:
        for parameter in part.parameters():
            if parameter.requires_grad and not is_lazy(parameter):
                hooks.enter_context(parameter.register_hook(_zero_for_nan))

    node.register_prehook(before)
    node.register_hook(lambda *_: hooks.close())


def _call_in_graph(run: Run, part: Any, stream: Any, kwargs: dict[str, Any], n_rows: int) -> Any:
    """A buffer is checked and not put back, which would make each an output of the graph."""
    if is_func_transformed():
        return run(stream, kwargs)
    is_idle = torch.full((), n_rows, device="cpu") == 0
    statistics = [(module, name, x.isnan().any()) for module, name, x in _statistics_of(part)]
    output = (
        _run_guarded(run, stream, kwargs, is_idle)
        if torch.is_grad_enabled()
        else run(stream, kwargs)
    )
    for module, name, had_nan in statistics:
        assert_on_device(~is_idle | had_nan | ~getattr(module, name).isnan().any(), _NAN_IN_BUFFER)
    return output


def _run_guarded(run: Run, stream: Any, kwargs: dict[str, Any], is_idle: Tensor) -> Any:
    """A graph can't be walked, so guard the ways out of the part: weights and keywords."""
    kwargs = {
        name: map_tensors(lambda x: _guarded(x, is_idle), value)
        if any(x.requires_grad for x in tensors_in(value))
        else value
        for name, value in kwargs.items()
    }
    return _guarding(is_idle, run, stream, kwargs)


def _guarding(is_idle: Tensor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _GuardingWeights(is_idle):
        return function(*args, **kwargs)


def _guarded(x: Tensor, is_idle: Tensor) -> Any:
    return _Guard.apply(x, is_idle) if x.requires_grad and torch.is_grad_enabled() else x


class _GuardingWeights(TorchFunctionMode):
    """Finds the weights as they are used, so also those that a closure or a method brings."""

    def __init__(self, is_idle: Tensor) -> None:
        super().__init__()
        self.is_idle = is_idle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LAYERS:  # the weight may be made where we don't see it, as by weight_norm
            weight = map_tensors(lambda x: _guarded(x, self.is_idle), args[1:2])
            args = (*args[:1], *weight, *args[2:])
        elif is_checkpoint_operator(func):  # a mode is off in the operator that it is handling
            args = (functools.partial(_guarding, self.is_idle, args[0]), *args[1:])
        return func(*self._guard(args), **{k: self._guard(x) for k, x in (kwargs or {}).items()})

    def _guard(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)([self._guard(x) for x in value])
        return _guarded(value, self.is_idle) if isinstance(value, nn.Parameter) else value


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, is_idle: Tensor) -> Tensor:
        ctx.save_for_backward(is_idle)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (is_idle,) = ctx.saved_tensors
        return grad.masked_fill(is_idle & (grad != grad), 0), None
