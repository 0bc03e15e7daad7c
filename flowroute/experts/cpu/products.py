"""Which experts the CPU multiplies together, where each slot goes, and the products over a block.

One batched product beats a product for each expert: it is one call, and each thread takes whole
experts, so the threads meet only once. But all its experts need the same number of rows, and must
be evenly spaced in the stack. Neighbours are, and so are any two. Such experts form a run. Costs
here are in rows.

A block is as many runs as fit in the cache. In the shapes here:

    padded  the kept slots, run by run and expert by expert, with the padding of each expert

Padding names the slot and the row after the last. Callers keep zeros there, and discard what lands
there, so that nothing passes from one row to another, not even a NaN.
"""

import itertools
import math
from array import array
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...interop import processor
from ...interop.pytorch import counts_flops
from ...routing.choice import Counts
from ..quantized import kernels
from ..quantized.codes import Codes
from ..weights import LowRank, Weights, base_of

Product = Literal["bmm", "grouped_mm"]

_CALL_WORK = 1 << 21  # the multiply-adds that take as long as the calls for one more run
_READING = 20  # rows: what reading an expert's weights costs, even if it has no rows
_IN_TORCHS_LOOP = 0.25  # calls: what one expert costs in `grouped_mm`
_FOR_RUNS = 4  # calls: what it costs to lay out runs at all
_WITH_WHOLE_EXPERTS = 0.7  # the share of its time that a product takes if no threads split it
_SMALL = 32  # an expert is small if a call costs as much as this many rows


_BLOCK_ELEMENTS = 1 << 21  # of activations: about the last cache. Smaller blocks cost more calls.
_FEWEST = 2  # rows for each expert, below which products by column are slower
_WORK_PER_ELEMENT = 64  # the multiply-adds that take as long as moving and activating one element
_ONEDNN_EXPERT = 1 << 25  # an expert's multiply-adds from which oneDNN beats batches in BLAS
_ONEDNN_PRODUCT = 1 << 22  # and those of one product from which it repays its dearer call
_NARROW_PRODUCT = 1 << 20  # the same for a product in 16 bits, against one in float32
_ONEDNN_SIDE = 64  # narrower matrices wait on memory, in either library
_SMALLER_BLOCKS = 2  # times, where each expert's result is copied into its block
_SIZES_PER_DOUBLING = 16  # of rows. oneDNN builds a kernel for each size, in about 0.5 ms.


class Run(NamedTuple):
    """Experts that share one product. Each is padded to `rows`, and some may be idle."""

    experts: range
    rows: int


def one_by_one(counts: list[int]) -> list[Run]:
    return [Run(range(e, e + 1), count) for e, count in enumerate(counts) if count]


def in_few_sizes(runs: list[Run]) -> list[Run]:
    """With up to 6% more rows, so that new routes find the kernels of earlier ones."""
    steps = (1 << (run.rows // (2 * _SIZES_PER_DOUBLING)).bit_length() for run in runs)
    return [Run(x.experts, x.rows + -x.rows % step) for x, step in zip(runs, steps, strict=True)]


def suit_onednn(counts: list[int], weights: Weights) -> bool:
    """Whether the busy experts are large enough, on average, for a product each on oneDNN."""
    if weights.down.dtype != torch.float32 or not any(counts):
        return False
    rows = sum(counts) // (len(counts) - counts.count(0)) + _READING
    weights_each = sum(x.shape[1] * x.shape[2] for x in weights[:2] if x is not None)
    is_large = rows * weights_each >= _ONEDNN_EXPERT and min(weights.down.shape[1:]) >= _ONEDNN_SIDE
    return is_large and processor.onednn_beats_blas()


def one_product(counts: list[int], row_work: int, most_rows: int, threads: int) -> Product | None:
    """The quicker product for all experts at once, or None if they are better taken in runs."""
    call, total, n_busy = _CALL_WORK / row_work, sum(counts), len(counts) - counts.count(0)
    if total > most_rows:
        return None
    unpadded, padded = total + n_busy * _READING, len(counts) * max(counts)
    in_loop = unpadded + n_busy * _IN_TORCHS_LOOP * call
    share = _WITH_WHOLE_EXPERTS if threads > 1 else 1
    in_batch = share * (padded + len(counts) * _READING) + call if padded <= most_rows else math.inf
    # Only large experts gain from pairs, and only on two threads.
    may_pair = threads == 2 and call < _SMALL
    if may_pair and share * unpadded + (_FOR_RUNS + n_busy) * call < min(in_loop, in_batch):
        return None
    return "bmm" if in_batch < in_loop else "grouped_mm"


def of_neighbours(counts: list[int], row_work: int, most_rows: int) -> list[Run]:
    """`batched` without the pairs, and only for small experts."""
    if _CALL_WORK / row_work < _SMALL:
        return one_by_one(counts)
    runs = []
    for run in batched(counts, row_work, most_rows, threads=2):
        apart = [Run(range(e, e + 1), counts[e]) for e in run.experts]
        runs += [run] if run.experts.step == 1 else apart
    return runs


def batched(counts: list[int], row_work: int, most_rows: int, threads: int) -> list[Run]:
    """Runs of neighbours around the busiest experts, and pairs among those that are left.

    `row_work` is an expert's multiply-adds for one row. Only a lone expert exceeds `most_rows`.
    """
    call = _CALL_WORK / row_work
    most = _most_rows_of_a_neighbour(counts, call, threads)
    runs, alone, start = [], [], 0
    for stop in [*(e for e, count in enumerate(counts) if count > most), len(counts)]:
        if start < stop:
            for run in _neighbours(counts, range(start, stop), most_rows):
                if len(run.experts) > 1:
                    runs.append(run)
                else:
                    alone.append(run.experts[0])
        if stop < len(counts):
            alone.append(stop)
        start = stop + 1

    alone.sort(key=counts.__getitem__)
    while alone:
        first = last = alone.pop()
        rows = counts[first]
        # Two large experts would leave a third thread idle.
        may_pair = alone and 2 * rows <= most_rows and (threads <= 2 or rows <= call)
        if may_pair and rows - counts[alone[-1]] <= call + 2 * _cost_of_sharing(rows, threads):
            first, last = sorted((first, alone.pop()))
        runs.append(Run(range(first, last + 1, last - first or 1), rows))
    return runs


def _most_rows_of_a_neighbour(counts: list[int], call: float, threads: int) -> int:
    """Taking out the busiest expert saves padding in all the others, and cuts their run in two."""
    busy = sorted(filter(None, counts), reverse=True)
    if not busy:
        return 0
    total, n_idle = sum(busy), len(counts) - len(busy)
    apart = call / 2 if threads <= 2 else call + _cost_of_sharing(total // len(busy), threads)
    best, least, spent = 0, total + len(busy) * apart, call + n_idle * _READING
    for n_out, count in enumerate(busy):
        if spent >= least:
            break
        if (cost := spent + (len(counts) - n_out) * count) < least:
            best, least = count, cost
        spent += count + apart + call
    return best


def _cost_of_sharing(rows: int, threads: int) -> int:
    """What the threads lose when they split one expert's product among them."""
    return min(rows // 8 + 1, 8) if threads > 1 else 0


def _neighbours(counts: list[int], experts: range, most_rows: int) -> list[Run]:
    """As few runs as fit, without idle experts at their ends."""
    rows = max(counts[experts.start : experts.stop])
    if not rows:
        return []
    length, runs = most_rows // rows // 2 * 2 or 1, []
    for first in experts[::length]:
        busy = [e for e in range(first, min(first + length, experts.stop)) if counts[e]]
        if busy:
            first, stop = busy[0], busy[-1] + 1
            runs.append(Run(range(first, stop), max(counts[first:stop])))
    return runs


class Block(NamedTuple):
    runs: list[Run]
    sizes: list[int]  # of each run, in rows
    span: slice  # of `padded`
    n_experts: int
    # With few rows for a lone expert's size, packing its weights is much of a product's cost. BLAS
    # does that faster when the result is stored by column, which makes them the left operand.
    by_column: bool
    on_onednn: bool

    def experts(self) -> list[int]:
        """The first of each run."""
        return [run.experts[0] for run in self.runs]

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

    def rows_each(self) -> float:
        return self.rows.shape[0] / max(sum(block.n_experts for block in self.blocks), 1)

    def sorted_positions(self) -> Tensor:
        """[padded]: the position of the slot at each place. For padding, the one after the last."""
        spare = functional.pad(self.positions, (0, 1), value=self.positions.shape[0])
        return spare.index_select(0, self.slots)


def lay_out(counts: Counts, order: Tensor, k: int, weights: Weights) -> Layout:
    """`order` is the slots in a stable sort by expert."""
    sizes, n_slots = counts.per_branch, counts.bins.shape[0]
    numbers = torch.arange(n_slots, device="cpu")
    positions = numbers.scatter(0, order, numbers)
    planned, most_rows, on_onednn = _plan(sizes, weights)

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
        list(_blocks(planned, most_rows, weights.down.shape[2], on_onednn)),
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


def _plan(counts: list[int], weights: Weights) -> tuple[list[Run], int, bool]:
    """The runs, the most rows in a block, and whether oneDNN multiplies them in float32."""
    row_work, most_rows = size_of_a_row(weights)
    if counts_flops():  # it would count the padding
        return one_by_one(counts), most_rows, False
    if any(isinstance(base_of(stack), Codes) for stack in weights[:2]):
        return in_few_sizes(one_by_one(counts)), most_rows // _SMALLER_BLOCKS, False
    if suit_onednn(counts, weights):
        return in_few_sizes(one_by_one(counts)), most_rows // _SMALLER_BLOCKS, True
    if weights.down.itemsize == 2:  # their batched product copies experts that are not neighbours
        return in_few_sizes(of_neighbours(counts, row_work, most_rows)), most_rows, False
    return batched(counts, row_work, most_rows, torch.get_num_threads()), most_rows, False


def rows_of(slots: Tensor, k: int) -> Tensor:
    return slots if k == 1 else slots.div(k, rounding_mode="trunc")


def _blocks(planned: list[Run], most_rows: int, hidden: int, on_onednn: bool) -> Iterator[Block]:
    sizes = [len(run.experts) * run.rows for run in planned]
    first = start = stop = n_experts = 0
    for end, run in enumerate(planned, 1):
        stop, n_experts = stop + sizes[end - 1], n_experts + len(run.experts)
        if end == len(planned) or stop + sizes[end] - start > most_rows:
            few_rows = _FEWEST * n_experts <= stop - start <= n_experts * hidden // 3
            few_rows &= end - first == n_experts and not on_onednn
            yield Block(
                planned[first:end],
                sizes[first:end],
                slice(start, stop),
                n_experts,
                few_rows,
                on_onednn,
            )
            first, start, n_experts = end, stop, 0


def _multiply(left: Tensor, right: Tensor, block: Block, out: Tensor | None = None) -> Tensor:
    """`left @ right`, of two matrices or two batches, by whichever library is the faster."""
    if left.ndim == 3:
        return torch.bmm(left, right, out=out)
    work = (left.shape[0] + _READING) * right.numel()
    if block.on_onednn and work >= _ONEDNN_PRODUCT:
        result = processor.onednn_product(left, right)
    elif left.itemsize == 2 and work < _NARROW_PRODUCT:
        result = torch.mm(left.float(), right.float())
    else:
        return torch.mm(left, right, out=out)
    return result.to(left.dtype) if out is None else out.copy_(result)


def project(values: Tensor, stack: Any, block: Block, low: Tensor | None = None) -> Tensor:
    """Each expert's part of [rows, a], times its [a, b] of the stack.

    `low` is the product with a low-rank sum's left factor, if that is known.
    """
    if isinstance(stack, LowRank):
        out = project(values, stack.base, block)
        low = project(values, stack.left, block) if low is None else low
        for factors, part, into in _by_run(block, stack.right.to(out.dtype), low, out):
            (into.addmm_ if part.ndim == 2 else into.baddbmm_)(part, factors)
        return out
    if isinstance(stack, Codes):
        return kernels.project(values, stack, block.experts(), block.sizes)
    rows, width, convert = values.shape[0], stack.shape[2], stack.dtype != values.dtype
    if rows < 16 * block.n_experts:
        values = values.contiguous()  # BLAS's kernels for a handful of rows need them whole
    if block.by_column and values.dtype.itemsize > 2:
        # Columns an odd number of cache lines apart, so that they don't evict each other.
        out = values.new_empty_strided((rows, width), (1, (-(-rows // 16) | 1) * 16))
    elif block.n_experts == 1:
        return _multiply(values, stack[block.experts()[0]].to(values.dtype), block)
    else:
        out = values.new_empty((rows, width))
    for matrices, part, into in _by_run(block, stack, values, out):
        _multiply(part, matrices.to(values.dtype) if convert else matrices, block, into)
    return out


def outer(left: Tensor, right: Tensor, block: Block, stack: Tensor) -> None:
    """Write each expert's left.T @ right straight into its place in the stack."""
    for into, a, b in _by_run(block, stack, left, right):
        if stack.dtype == a.dtype:
            _multiply(a.mT, b, block, into)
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
