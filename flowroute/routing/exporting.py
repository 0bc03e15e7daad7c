"""Calling a part in an exported graph, so that none of its layers meets an empty batch.

A graph for inference has the part under a condition. Where torch can't export that, a part with no
rows gets one spare row, whose result is dropped.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.export import cond, left_out_of_graph
from ..interop.pytorch import (
    Intercepting,
    autocast_depth,
    is_exporting_to_onnx,
    is_surely,
    pytree,
    version_of,
)
from .streams import contiguous_copy, map_tensors, tensors_in

Run = Callable[[Any, dict[str, Any]], Any]  # calls the part with a stream and keywords


def call(run: Run, part: Any, stream: Any, kwargs: dict[str, Any], n_rows: Any) -> Any:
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
