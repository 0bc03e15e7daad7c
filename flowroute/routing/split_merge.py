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
from . import columns, dispatch, streams
from .choice import Key, read_slots, whole_batch_choice
from .streams import Shape

Inputs = tuple[Any, dict[str, Any]]  # a stream with one row dimension, and its per-row keywords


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


def split_rows(
    stream: Any, per_row: dict[str, Any], routing: Any, keys: Sequence[Key], row_dims: int
) -> Groups:
    """Check `routing` against the stream, and split the stream as it says."""
    choice = whole_batch_choice(routing, keys)
    rows_of = streams.row_shape if choice is None else streams.rows_of_batch
    shape = rows_of(stream, row_dims, per_row)
    source = streams.merge_row_dims((stream, per_row), shape)
    n_branches = len(keys)
    if choice is not None:
        return _as_one_group(source, routing, shape, choice, n_branches)

    slots = read_slots(routing, shape, n_branches)
    counts = dispatch.count(slots, n_branches)
    busy = dispatch.busy_branches(counts.per_branch)
    if len(busy) == 1 and slots.k == 1 and counts.dropped is None:
        # A copy, or a branch that works in place would change the caller's stream, but only when
        # all rows agree.
        inputs = {busy[0]: streams.contiguous_copy(source)}
        return Groups(inputs, counts.per_branch, source, shape, weight=slots.weight)

    plan = dispatch.plan(counts, slots.k)
    stream, per_row = source
    parts = split(stream, plan)
    per_row_parts = split(per_row, plan) if per_row else [per_row] * n_branches
    inputs = {number: (parts[number], per_row_parts[number]) for number in busy}
    groups = Groups(inputs, counts.per_branch, source, shape, plan, slots.weight)
    if len(busy) < n_branches:
        idle = next(number for number in range(n_branches) if number not in inputs)
        groups.no_rows = parts[idle], per_row_parts[idle]
    return groups


def _as_one_group(source: Inputs, routing: Any, shape: Shape, choice: int, n: int) -> Groups:
    n_rows = math.prod(shape)
    counts = [n_rows if number == choice else 0 for number in range(n)]
    # One index for one row may as well be a per-row router's, on the last batch of an epoch.
    maybe_per_row = isinstance(routing, Tensor) and routing.ndim >= len(shape) and n_rows == 1
    inputs = {choice: streams.contiguous_copy(source) if maybe_per_row else source}
    return Groups(
        inputs,
        counts,
        source,
        shape,
        choice=choice,
        keeps_rows=len(shape) != 1,
        may_be_per_row=maybe_per_row,
    )


def split(stream: Any, plan: dispatch.Plan) -> Sequence[Any]:
    """One stream for each branch."""
    if isinstance(stream, Tensor):
        return dispatch.dispatch(stream, plan)
    if streams.is_flat_tuple(stream) and len(stream) > 0:
        return list(zip(*[dispatch.dispatch(x, plan) for x in stream], strict=True))
    leaves, structure = streams.flatten(stream)
    parts: list[Sequence[Any] | None] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            parts.append(dispatch.dispatch(leaf, plan))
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
    return streams.restore_row_dims(output, groups.row_shape)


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
            "as a tuple, a dict or a dataclass. NumPy arrays and lists of strings will do too."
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
    return streams.map_tensors(
        lambda x: dispatch.narrow_to(dispatch.scale(x, weight), x.dtype), output, columns.as_labels
    )


def join(outputs: Mapping[Key, Any], plan: dispatch.Plan, weight: Tensor | None) -> Any:
    """The outputs of the branches that ran, in order, as one stream in the rows' order."""
    parts = list(outputs.values())
    if _are_like_tensors(parts):
        return dispatch.combine(parts, plan, weight)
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
            joined.append(dispatch.combine(parts, plan, weight))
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


def _are_like_tensors(parts: list[Any]) -> bool:
    """Whether all are tensors that differ in nothing but their rows and their type."""
    first = parts[0]
    if not isinstance(first, Tensor):
        return False
    features, device = first.shape[1:], first.device
    for part in parts[1:]:
        if not isinstance(part, Tensor) or part.shape[1:] != features or part.device != device:
            return False
    return True


def _fit(leaf: Any, other: Any) -> bool:
    if leaf is None:
        return other is None
    return _are_like_tensors([leaf, other]) or columns.fit(leaf, other)


def _sketch(output: Any) -> str:
    return streams.outline(output, _sketch_of_leaf)


def _sketch_of_leaf(leaf: Any) -> str:
    if not isinstance(leaf, Tensor) and not columns.is_column(leaf):
        return repr(leaf)
    sizes = ", ".join(["rows", *map(str, columns.shape_of(leaf)[1:])])
    if isinstance(leaf, Tensor):
        return f"Tensor[{sizes}]" + ("" if leaf.is_cpu else f" on {leaf.device}")
    return f"{type(leaf).__name__}[{sizes}]" + (
        f" of {leaf.dtype}" if columns.is_array(leaf) else ""
    )
