"""Splitting a stream's rows among the branches, and merging what the branches return.

This file walks a stream's containers and checks shapes. `dispatch.py` moves each tensor's rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FlowError, count_of, kind_of
from ..interop.pytorch import is_exporting_to_onnx
from . import columns, dispatch, jagged, lists, streams
from .choice import Key, read_slots, whole_batch_choice
from .lists import Inputs
from .streams import Shape


@dataclass(slots=True)
class Groups:
    """The inputs of the branches that have to run."""

    inputs: dict[int, Inputs]  # by the branch's number
    counts: list[int]  # rows per branch
    source: Inputs  # all the rows, in their order
    row_shape: Shape
    plan: dispatch.Plan | None = None  # None when one branch has all the rows, in their order
    weight: Tensor | None = None  # [rows * k]
    choice: int | None = None  # the branch that was chosen for the whole batch
    keeps_rows: bool = True  # whether each branch must return the rows that it got
    may_be_per_row: bool = True  # whether other rows might have gone to several branches
    # An idle branch's part, if there is one. Its gradient reaches the source at no cost.
    no_rows: Inputs | None = None
    has_lists: bool = False  # whether an output's lists wait to be read


def split_rows(
    stream: Any, per_row: dict[str, Any], routing: Any, keys: Sequence[Key], row_dims: int
) -> Groups:
    """Check `routing` against the stream, and split the stream as it says."""
    choice = whole_batch_choice(routing, keys)
    n_branches = len(keys)
    try:
        shape: Shape = stream.shape if type(stream) is Tensor and not per_row else ()
    except RuntimeError:  # only a nested tensor of the strided layout has no shape
        raise FlowError(
            "A nested tensor is routed only in the jagged layout. Make it with layout=torch.jagged."
        ) from None
    if shape and row_dims in (1, 1 - len(shape)):
        shape = (shape[0],)
    elif choice is not None and row_dims == 1 and per_row and lists.are_among((stream, per_row)):
        shape = streams.apparent_rows(stream)  # nothing is split, so the lists need not be read
    else:
        rows_of = streams.row_shape if choice is None else streams.rows_of_batch
        shape = rows_of(stream, row_dims, per_row)
        stream, per_row = streams.merge_row_dims((stream, per_row), shape)
    source = stream, per_row

    if choice is not None:
        sizes = [0] * n_branches
        sizes[choice] = math.prod(shape)
        # One index for one row may as well be a per-row router's, on the last batch of an epoch.
        by_row = isinstance(routing, Tensor) and routing.ndim >= len(shape) and sizes[choice] == 1
        inputs = {choice: _copy_of(source) if by_row else source}
        return Groups(inputs, sizes, source, shape, None, None, choice, len(shape) != 1, by_row)

    slots = read_slots(routing, shape, n_branches)
    counts = dispatch.count(slots, n_branches)
    are_all_busy = counts.order is not None and 0 not in counts.per_branch
    busy = range(n_branches) if are_all_busy else dispatch.busy_branches(counts.per_branch)
    if len(busy) == 1 and slots.k == 1 and counts.dropped is None:
        return Groups(
            {busy[0]: _copy_of(source)}, counts.per_branch, source, shape, None, slots.weight
        )

    plan = dispatch.plan(counts, slots.k)
    parts = dispatch.dispatch(stream, plan) if type(stream) is Tensor else split(stream, plan)
    per_row_parts = split(per_row, plan) if per_row else [per_row] * n_branches
    inputs = {number: (parts[number], per_row_parts[number]) for number in busy}
    groups = Groups(inputs, counts.per_branch, source, shape, plan, slots.weight)
    if len(busy) < n_branches:
        idle = counts.per_branch.index(0)
        idle = idle if idle not in inputs else idle + 1  # with no rows at all, the first runs
        groups.no_rows = parts[idle], per_row_parts[idle]
    return groups


def _copy_of(source: Inputs) -> Inputs:
    """Or a branch that works in place would change the caller's stream, when all rows agree."""
    stream, per_row = source
    return streams.contiguous_copy(stream), per_row and streams.contiguous_copy(per_row)


def split(stream: Any, plan: dispatch.Plan) -> Sequence[Any]:
    """One stream for each branch."""
    if isinstance(stream, Tensor):
        return jagged.split(stream, plan) if stream.is_nested else dispatch.dispatch(stream, plan)
    if streams.is_flat_tuple(stream) and len(stream) > 0:
        return list(zip(*[split(x, plan) for x in stream], strict=True))
    leaves, structure = streams.flatten(stream)
    parts: list[Sequence[Any] | None] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            parts.append(split(leaf, plan))
        else:
            parts.append(None if leaf is None else columns.split(leaf, plan.rows, plan.counts))
    return [
        streams.unflatten([None if part is None else part[number] for part in parts], structure)
        for number in range(len(plan.counts))
    ]


def merge_rows(outputs: dict[Key, Any], groups: Groups) -> Any:
    """The branches' outputs as one stream, with the rows in their order and their shape."""
    if groups.plan is None:
        (output,) = outputs.values()
        if groups.weight is not None:
            output = _weighted(output, groups.weight)
        elif groups.may_be_per_row:
            output = streams.free_to_change(output)
    else:
        output = join(outputs, groups.plan, groups.weight)
    shape = groups.row_shape
    return output if len(shape) == 1 else streams.restore_row_dims(output, shape)


class _Branch(NamedTuple):
    """Gives the two outputs of a branch their names in ONNX."""

    rows: Tensor
    output: Any


def by_branch(outputs: dict[Key, Any], groups: Groups, keys: Sequence[Key]) -> dict[Key, Any]:
    """For `combine=False`: the numbers of each branch's rows, and its weighted output."""
    plan, weight = groups.plan, groups.weight
    stream = groups.source[0]
    tensors = [stream] if isinstance(stream, Tensor) else streams.tensors_in(groups.source)
    device = tensors[0].device if tensors else None
    # `torch.export.save` refuses a named tuple of ours, and a program must load without us.
    pair: Any = _Branch._make if is_exporting_to_onnx() else tuple
    if plan is None:
        rows = torch.arange(math.prod(groups.row_shape), device=device)
        return {key: pair((rows, _weighted(output, weight))) for key, output in outputs.items()}
    row_parts = plan.rows.to(device).clone().split_with_sizes(plan.counts)  # backward needs ours
    weight_parts: Sequence[Tensor | None] = [None] * len(keys)
    if weight is not None:
        weight_parts = dispatch.kept_weights(weight, plan).split_with_sizes(plan.counts)
    return {
        key: pair((rows, _weighted(outputs[key], weights)))
        for key, rows, weights in zip(keys, row_parts, weight_parts, strict=True)
        if key in outputs
    }


def check_rows(output: Any, n_rows: int, key: Key) -> None:
    """Refuse an output that does not have one row for each row that its branch got."""
    if isinstance(output, Tensor) and output.ndim and output.size(0) == n_rows:
        return
    fault = row_fault(output, n_rows)
    if fault:
        raise FlowError(
            f"Branch {key!r} got {count_of(n_rows, 'row')} and returned {fault}. A branch must "
            "return tensors with one row for each row that it gets, alone or in a container such "
            f"as a tuple, a dict or a dataclass. {streams.USE_ROWS} To return anything else, such "
            "as a loss, pass combine=False, with a router that has no weights and outside a graph."
        )


def row_fault(output: Any, n_rows: int) -> str | None:
    """What `output` has in place of tensors with that many rows, or None."""
    leaves = output if streams.is_flat_tuple(output) else streams.flatten(output)[0]
    if all(leaf is None for leaf in leaves):
        # A list of strings for no rows is an empty list.
        return "no tensor" if leaves or n_rows else None
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if leaf.ndim and leaf.size(0) == n_rows:
                continue
        elif leaf is None or (columns.is_column(leaf) and columns.shape_of(leaf)[:1] == (n_rows,)):
            continue
        found = kind_of(leaf)
        if isinstance(leaf, Tensor) or columns.is_column(leaf):
            shape = columns.shape_of(leaf)
            found = f"{count_of(shape[0], 'row') if shape else 'a scalar'} (shape {shape})"
        path = streams.path_to(output, position)
        return f"{found} at output{path}" if path else found
    return None


def _weighted(output: Any, weight: Tensor | None) -> Any:
    """One branch's output, with each row times its weight."""
    if weight is None:
        return output

    def weighted(x: Tensor) -> Tensor:
        if x.is_nested:
            return jagged.weighted(x, weight)
        return dispatch.narrow_to(dispatch.scale(x, weight), x.dtype)

    return streams.map_tensors(weighted, output, columns.as_labels)


def join(outputs: Mapping[Key, Any], plan: dispatch.Plan, weight: Tensor | None) -> Any:
    """The outputs of the branches that ran, in order, as one stream in the rows' order."""
    parts = list(outputs.values())
    if type(parts[0]) is Tensor and (plan.is_eager or not torch.compiler.is_compiling()):
        try:
            together = dispatch.cat(parts)
        except (RuntimeError, TypeError):
            pass  # what follows says how they differ
        else:
            return dispatch.put_back(together, plan, weight)
    (first_key, first), *others = outputs.items()
    leaves, structure = streams.flatten(first)
    by_leaf = [[leaf] for leaf in leaves]
    for key, output in others:
        other_leaves = streams.leaves_like(structure, output)
        if other_leaves is None or not all(map(_fit, leaves, other_leaves)):
            raise FlowError(
                f"Branches {first_key!r} and {key!r} return outputs that differ in shape, "
                f"structure or device: {difference(first, output)}. Make them agree, or pass "
                "combine=False to get each branch's output separately."
            )
        for parts, leaf in zip(by_leaf, other_leaves, strict=True):
            parts.append(leaf)
    joined: list[Any] = []
    for parts in by_leaf:
        if isinstance(parts[0], Tensor):
            combine = jagged.combine if parts[0].is_nested else dispatch.combine
            joined.append(combine(parts, plan, weight))
        elif parts[0] is None:
            joined.append(None)
        else:
            positions = plan.positions.reshape(-1, plan.k)
            joined.append(columns.combine(parts, positions, is_weighted=weight is not None))
    return streams.unflatten(joined, structure)


def difference(a: Any, b: Any) -> str | None:
    """Both outputs in outline, if they differ in more than their rows and their types."""
    leaves, structure = streams.flatten(a)
    others = streams.leaves_like(structure, b)
    fits = others is not None and all(map(_fit, leaves, others))
    return None if fits else f"{_sketch(a)} and {_sketch(b)}"


def _are_like_tensors(a: Any, b: Any) -> bool:
    """Whether both are tensors that differ in nothing but their rows and their type."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and _shape_of(a)[1:] == _shape_of(b)[1:] and a.device == b.device


def _shape_of(leaf: Any) -> tuple[Any, ...]:
    if not isinstance(leaf, Tensor):
        return columns.shape_of(leaf)
    return jagged.shape_of(leaf) if leaf.is_nested else leaf.shape


def _fit(leaf: Any, other: Any) -> bool:
    if leaf is None:
        return other is None
    return _are_like_tensors(leaf, other) or columns.fit(leaf, other)


def _sketch(output: Any) -> str:
    return streams.outline(output, _sketch_of_leaf)


def _sketch_of_leaf(leaf: Any) -> str:
    if not isinstance(leaf, Tensor) and not columns.is_column(leaf):
        return repr(leaf)
    sizes = ", ".join(["rows", *map(str, _shape_of(leaf)[1:])])
    if isinstance(leaf, Tensor):
        return f"Tensor[{sizes}]" + ("" if leaf.is_cpu else f" on {leaf.device}")
    return f"{type(leaf).__name__}[{sizes}]" + (
        f" of {leaf.dtype}" if columns.is_array(leaf) else ""
    )
