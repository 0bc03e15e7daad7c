"""A stream's rows, grouped by branch, and the way back from the branches' outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import dispatch, streams
from .choice import Key, read_slots, refuse_first_bad_index, whole_batch_choice
from .outputs import join, weigh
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
    # An idle branch's part, if there is one. Its gradient reaches the source at no cost.
    no_rows: Inputs | None = None


def group(
    stream: Any, per_row: dict[str, Any], routing: Any, keys: Sequence[Key], row_dims: int
) -> Groups:
    """Check `routing` against the stream, and split the stream as it says."""
    choice = whole_batch_choice(routing, keys)
    if choice is None or row_dims != 1 or per_row:
        shape = streams.row_shape(stream, row_dims, per_row)
    else:  # exactly branch(stream), which asks nothing of the stream
        shape = streams.apparent_rows(stream)
    source = streams.merge_row_dims((stream, per_row), shape)
    if choice is None:
        return _by_row(source, routing, shape, len(keys))

    n_rows = math.prod(shape)
    counts = [n_rows if number == choice else 0 for number in range(len(keys))]
    # One index for one row may as well be a per-row router's, on the last batch of an epoch.
    maybe_per_row = isinstance(routing, Tensor) and routing.ndim >= len(shape) and n_rows == 1
    inputs = streams.contiguous_copy(source) if maybe_per_row else source
    return Groups(
        {choice: inputs}, counts, source, shape, choice=choice, keeps_rows=len(shape) != 1
    )


def _by_row(source: Inputs, routing: Any, shape: Shape, n_branches: int) -> Groups:
    slots = read_slots(routing, shape, n_branches)
    tally = dispatch.tally(
        slots.index, slots.keep, n_branches, lambda: refuse_first_bad_index(slots, n_branches)
    )
    busy = dispatch.busy_branches(tally.counts)
    if len(busy) == 1 and slots.k == 1 and tally.dropped is None:
        # A copy, or a branch that works in place would change the caller's stream only on the
        # days when all rows agree.
        inputs = {busy[0]: streams.contiguous_copy(source)}
        return Groups(inputs, tally.counts, source, shape, weight=slots.weight)

    plan = dispatch.plan(tally, slots.k)
    stream, per_row = source
    parts = split(stream, plan)
    per_row_parts = split(per_row, plan) if per_row else [per_row] * n_branches
    inputs = {number: (parts[number], per_row_parts[number]) for number in busy}
    groups = Groups(inputs, tally.counts, source, shape, plan, slots.weight)
    if len(busy) < n_branches:
        idle = next(number for number in range(n_branches) if number not in inputs)
        groups.no_rows = parts[idle], per_row_parts[idle]
    return groups


def split(stream: Any, plan: dispatch.Plan) -> Sequence[Any]:
    """One stream for each branch."""
    if isinstance(stream, Tensor):
        return dispatch.dispatch(stream, plan)
    if streams.is_flat_tuple(stream) and len(stream) > 0:
        return list(zip(*[dispatch.dispatch(x, plan) for x in stream], strict=True))
    leaves, structure = streams.flatten(stream)
    parts = [None if leaf is None else dispatch.dispatch(leaf, plan) for leaf in leaves]
    return [
        streams.unflatten([None if part is None else part[number] for part in parts], structure)
        for number in range(len(plan.counts))
    ]


def combined(outputs: dict[Key, Any], groups: Groups) -> Any:
    """The branches' outputs as one stream, with the rows in their order and their shape."""
    if groups.plan is None:
        (output,) = outputs.values()
        output = weigh(output, groups.weight)
    else:
        output = join(outputs, groups.plan, groups.weight)
    return streams.restore_row_dims(output, groups.row_shape)


def apart(outputs: dict[Key, Any], groups: Groups, keys: Sequence[Key]) -> dict[Key, Any]:
    """Each branch's weighted output, beside the numbers of the rows that it is for."""
    plan, weight = groups.plan, groups.weight
    device = next((x.device for x in streams.tensors_in(groups.source)), None)
    if plan is None:
        rows = torch.arange(math.prod(groups.row_shape), device=device)
        return {key: (rows, weigh(output, weight)) for key, output in outputs.items()}
    row_parts = plan.rows.to(device).clone().split_with_sizes(plan.counts)  # backward needs ours
    weight_parts: Sequence[Tensor | None] = [None] * len(keys)
    if weight is not None:
        weight_parts = dispatch.kept_weights(weight, plan).split_with_sizes(plan.counts)
    return {
        key: (rows, weigh(outputs[key], weights))
        for key, rows, weights in zip(keys, row_parts, weight_parts, strict=True)
        if key in outputs
    }
