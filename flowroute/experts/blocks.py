"""Where the CPU path puts each slot, and the products over a block of them.

A block is as many runs of experts as fit in the cache. In the shapes here:

    padded  the kept slots, run by run and expert by expert, with the padding of each expert

Padding names the slot and the row after the last. Callers keep zeros there, and discard what lands
there, so that nothing passes from one row to another, not even a NaN.
"""

import itertools
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..interop.pytorch import counts_flops
from ..routing.choice import Counts
from . import runs
from .plain import Weights
from .runs import Run

_BLOCK_ELEMENTS = 1 << 21  # of activations: about the last cache. Smaller blocks cost more calls.
_FEWEST = 2  # rows for each expert, below which products by column are slower
_WORK_PER_ELEMENT = 64  # the multiply-adds that take as long as moving and activating one element


class Block(NamedTuple):
    runs: list[Run]
    sizes: list[int]  # of each run, in rows
    span: slice  # of `padded`
    n_experts: int
    # With few rows for a lone expert's size, packing its weights is much of a product's cost. BLAS
    # does that faster when the result is stored by column, which makes them the left operand.
    by_column: bool

    def of(self, padded: Tensor) -> Tensor:
        """Its part of a tensor [padded, ...]."""
        return padded if self.span.stop - self.span.start == padded.shape[0] else padded[self.span]


class Layout(NamedTuple):
    counts: Counts
    blocks: list[Block]
    slots: Tensor  # [padded]: the slot at each place
    rows: Tensor  # [padded]: the row of that slot
    places: Tensor | None  # [slots]: the place of each slot, unless some were dropped
    positions: Tensor  # [slots]: where a stable sort by expert puts each slot
    has_padding: bool

    def sorted_positions(self) -> Tensor:
        """[padded]: the position of the slot at each place. For padding, the one after the last."""
        spare = functional.pad(self.positions, (0, 1), value=self.positions.shape[0])
        return spare.index_select(0, self.slots)


def lay_out(counts: Counts, order: Tensor, k: int, weights: Weights) -> Layout:
    """`order` is the slots in a stable sort by expert."""
    sizes, n_slots = counts.per_branch, counts.bins.shape[0]
    numbers = torch.arange(n_slots, device="cpu")
    positions = numbers.scatter(0, order, numbers)
    planned, most_rows = _plan(sizes, weights)

    # By bin, how far its slots move from their sorted positions. Dropped ones go past the end.
    shifts, n_padded, n_kept = [0] * len(sizes), 0, 0
    for experts, rows in planned:
        start, n_padded = n_padded, n_padded + len(experts) * rows
        shifts[experts.start : experts.stop : experts.step] = range(start, n_padded, rows)
    for expert, size in enumerate(sizes):
        shifts[expert] -= n_kept
        n_kept += size
    shifts += [n_padded - n_kept] * 2
    places = positions + torch.frombuffer(array("q", shifts), dtype=torch.int64).index_select(
        0, counts.bins
    )
    slots = positions.new_full((n_padded + n_slots - n_kept,), n_slots)
    slots.scatter_(0, places, numbers)
    slots = slots if n_kept == n_slots else slots[:n_padded]
    return Layout(
        counts,
        list(_blocks(planned, most_rows, weights.down.shape[2])),
        slots,
        rows_of(slots, k),
        places if n_kept == n_slots else None,
        positions,
        n_padded > n_kept,
    )


def size_of_a_row(weights: Weights) -> tuple[int, int]:
    """The work of one slot in multiply-adds, and the most slots in a block."""
    _, out_dim, hidden = weights.down.shape
    _, width, dim = (0, 0, hidden) if weights.up is None else weights.up.shape
    elements = width + max(dim, out_dim) if width else dim + out_dim
    work = width * dim + hidden * out_dim + _WORK_PER_ELEMENT * elements
    return work, _BLOCK_ELEMENTS // elements


def _plan(counts: list[int], weights: Weights) -> tuple[list[Run], int]:
    """The runs, and the most rows in a block."""
    row_work, most_rows = size_of_a_row(weights)
    if counts_flops():  # it would count the padding
        return runs.one_by_one(counts), most_rows
    if weights.down.itemsize == 2:  # their batched product copies experts that are not neighbours
        return runs.of_neighbours(counts, row_work, most_rows), most_rows
    return runs.batched(counts, row_work, most_rows, torch.get_num_threads()), most_rows


def rows_of(slots: Tensor, k: int) -> Tensor:
    return slots if k == 1 else slots.div(k, rounding_mode="trunc")


def _blocks(planned: list[Run], most_rows: int, hidden: int) -> Iterator[Block]:
    sizes = [len(run.experts) * run.rows for run in planned]
    first = start = stop = n_experts = 0
    for end, run in enumerate(planned, 1):
        stop, n_experts = stop + sizes[end - 1], n_experts + len(run.experts)
        if end == len(planned) or stop + sizes[end] - start > most_rows:
            few_rows = _FEWEST * n_experts <= stop - start <= n_experts * hidden // 3
            few_rows &= end - first == n_experts
            yield Block(
                planned[first:end], sizes[first:end], slice(start, stop), n_experts, few_rows
            )
            first, start, n_experts = end, stop, 0


def project(values: Tensor, stack: Tensor, block: Block) -> Tensor:
    """Each expert's part of [rows, a], times its [a, b] of the stack."""
    rows, width = values.shape[0], stack.shape[2]
    if rows < 16 * block.n_experts:
        values = values.contiguous()  # BLAS's kernels for a handful of rows need them whole
    if block.by_column and values.dtype.itemsize > 2:
        # Columns an odd number of cache lines apart, so that they don't evict each other.
        out = values.new_empty_strided((rows, width), (1, (-(-rows // 16) | 1) * 16))
    else:
        out = values.new_empty((rows, width))
    convert = stack.dtype != values.dtype
    for matrices, part, into in _by_run(block, stack, values, out):
        product = torch.mm if part.ndim == 2 else torch.bmm
        product(part, matrices.to(values.dtype) if convert else matrices, out=into)
    return out


def outer(left: Tensor, right: Tensor, block: Block, stack: Tensor) -> None:
    """Write each expert's left.T @ right straight into its place in the stack."""
    for into, a, b in _by_run(block, stack, left, right):
        if stack.dtype == a.dtype:
            (torch.mm if a.ndim == 2 else torch.bmm)(a.mT, b, out=into)
        else:
            into.copy_(a.mT @ b)


def add_bias(values: Tensor, stack: Tensor, block: Block) -> None:
    for bias, part in _by_run(block, stack[:, None], values):
        part.add_(bias)


def column_sums(values: Tensor, block: Block, stack: Tensor) -> None:
    for into, part in _by_run(block, stack, values):
        into.copy_(part.sum(-2))


def _by_run(block: Block, stack: Tensor, *tensors: Tensor) -> Iterator[Any]:
    """Each run's part of the stack, and its [experts, rows, ...] of each tensor.

    A lone expert's have no dimension for the experts.
    """
    is_whole = len(block.runs) == 1
    splits = [(t,) if is_whole else t.split_with_sizes(block.sizes) for t in tensors]
    for (experts, rows), *parts in zip(block.runs, *splits, strict=True):
        if (n := len(experts)) == 1:
            yield stack[experts.start], *parts
        else:
            own = (
                stack if n == stack.shape[0] else stack[experts.start : experts.stop : experts.step]
            )
            yield own, *[part.view(n, rows, -1) for part in parts]


def zero_where_idle(stacks: list[Tensor | None], counts: list[int]) -> None:
    """An idle expert's gradient is unwritten, or in a run is zero times what may be NaN."""
    start = 0
    for is_busy, neighbours in itertools.groupby(counts, bool):
        stop = start + len(list(neighbours))
        for stack in () if is_busy else stacks:
            if stack is not None:
                stack[start:stop].zero_()
        start = stop
