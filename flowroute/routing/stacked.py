"""Branches that one module holds and runs together, as a `GroupedMLP` does."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of
from .choice import Slots, read_slots
from .streams import Shape, row_shape


class StackedBranches(nn.Module):
    """All that a switch knows of such a module.

    `len` is the number of branches. `forward(x, index, weight, keep)` takes `x` [T, dim] and the
    rest as [T, k] or None, refuses a bad index, and gives idle branches zero gradients.
    """

    _branch_names: tuple[str, ...] | None = None  # if they had names before they were stacked

    def __len__(self) -> int:
        raise NotImplementedError


def slots_for(stream: Any, routing: Any, choice: int | None, row_dims: int, n: int) -> Slots:
    if not isinstance(stream, Tensor):
        raise FlowError(f"Stacked experts take one tensor, but the stream is {kind_of(stream)}.")
    rows = row_shape(stream, row_dims, {})
    if len(rows) == stream.ndim:
        raise FlowError(
            f"row_dims={row_dims} leaves a stream of shape {tuple(stream.shape)} no dimension for "
            "the experts' features. Use row_dims=-1."
        )
    if choice is not None:
        routing = torch.full((), choice, device=stream.device)
    return read_slots(routing, rows, n)


def run_stacked(branches: nn.Module, stream: Tensor, slots: Slots) -> Tensor:
    rows: Shape = slots.row_shape
    n_rows = math.prod(rows)
    inner = math.prod(stream.shape[len(rows) : -1])  # a row that is a sequence goes as one

    def per_vector(field: Tensor | None) -> Tensor | None:
        if field is None:
            return None
        by_row = field.reshape(n_rows, 1, slots.k)
        return by_row.expand(n_rows, inner, slots.k).reshape(n_rows * inner, slots.k)

    x = stream.reshape(n_rows * inner, stream.shape[-1])
    out: Tensor = branches(x, *map(per_vector, (slots.index, slots.weight, slots.keep)))
    return out if stream.ndim == 2 else out.reshape(stream.shape)
