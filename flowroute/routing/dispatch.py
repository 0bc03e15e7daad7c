"""Dispatch and combine: sort the rows by branch, gather them once, and put the results back.

Each row has k slots, and each slot names a branch or is dropped. In the shapes here:

    rows    the rows of the stream
    slots   rows * k, row by row
    kept    the slots that are not dropped, sorted by branch
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..interop.dynamo import refuse_vmap
from ..interop.pytorch import (
    check,
    is_any_autocast_on,
    is_exporting,
    is_transformed,
    without_autocast,
)
from .choice import Counts, Slots, refuse_first_bad_index

# From about this many elements, a backward pass that gathers repays the cost of an
# autograd.Function. Below it, autograd's own zero-and-scatter is quicker.
_LARGE = 1 << 17
_SMALL = 1 << 13  # without gradients and for k > 1, where the Function spares a tensor
# Up to here it is quicker to read the sorted indices than to count them with more operators.
_FEW_SLOTS, _FEW_BRANCHES = 512, 16
_WHOLE = (torch.int64, torch.int32, torch.bool)
_RANKS = torch.arange(_FEW_SLOTS, device="cpu")


def count(slots: Slots, n_branches: int) -> Counts:
    """Count the slots by branch, and refuse a kept slot that names no branch."""
    if slots.counts is not None:
        return slots.counts
    index, few = slots.index, _FEW_SLOTS if n_branches <= _FEW_BRANCHES else _FEW_BRANCHES
    is_simple = type(index) is Tensor and slots.keep is None and index.is_cpu
    if is_simple and not is_transformed() and index.dtype in _WHOLE and 0 < index.numel() <= few:
        return _count_by_sorting(index, slots, n_branches)
    bad, dropped = n_branches, n_branches + 1
    bins = bins_of(slots.index, slots.keep, n_branches)
    compiling = torch.compiler.is_compiling()
    sizes = _count_on_cpu(bins, bad) if bins.is_cpu and not compiling else _count(bins, bad)
    if compiling:
        check(sizes[bad] == 0)
    elif sizes[bad]:
        refuse_first_bad_index(slots, n_branches)
    may_drop = slots.keep is not None and (compiling or sizes[dropped] > 0)
    return Counts(bins, sizes[:bad], sizes[dropped] if may_drop else None)


def _count_by_sorting(bins: Tensor, slots: Slots, n_branches: int) -> Counts:
    bins = bins if bins.dtype is torch.int64 else bins.long()
    ordered, order = bins.sort(stable=True)
    numbers, sizes, start = ordered.tolist(), [0] * n_branches, 0
    if numbers[0] < 0 or numbers[-1] >= n_branches:
        refuse_first_bad_index(slots, n_branches)
    while start < len(numbers):
        stop = bisect_right(numbers, numbers[start], start)
        sizes[numbers[start]], start = stop - start, stop
    return Counts(bins, sizes, None, order)


def bins_of(index: Tensor, keep: Tensor | None, n_branches: int) -> Tensor:
    """Each slot's branch. A bad one is `n_branches` or negative; a dropped one `n_branches + 1`."""
    whole = index if index.dtype == torch.int64 else _as_int64(index, n_branches)
    bins = whole.clamp_max(n_branches)
    return bins if keep is None else torch.where(keep, bins, n_branches + 1)


def count_mask(mask: Tensor) -> Counts:
    """`count` for bools [rows], which choose between two branches and can't be out of range."""
    if torch.compiler.is_compiling():
        bins = mask.long()
        return Counts(bins, _read_counts(bins, 2), None)
    try:
        chosen = int(mask.sum())
    except RuntimeError:
        refuse_vmap(mask)
        raise
    return Counts(mask.to(torch.uint8), [mask.shape[0] - chosen, chosen], None)


def _count(bins: Tensor, bad: int) -> list[int]:
    """The size of each bin, with negative numbers in `bad`. bincount would read twice more."""
    return _read_counts(bins.masked_fill(bins < 0, bad), bad + 2)


def _read_counts(bins: Tensor, n_bins: int) -> list[int]:
    try:
        counts: list[int] = count_slots(bins, n_bins).tolist()
    except RuntimeError:
        refuse_vmap(bins)
        raise
    if torch.compiler.is_compiling():  # they are symbols, and must be known to be sizes
        for size in counts:
            check(size >= 0)
    return counts


def count_slots(bins: Tensor, n_bins: int, counted: Tensor | None = None) -> Tensor:
    """The bincount of `bins` [slots] where `counted`, with no read from the device."""
    if counted is None:
        return bins.new_zeros(n_bins).scatter_add_(0, bins, torch.ones_like(bins))
    return bins.new_zeros(n_bins).scatter_add_(0, bins.masked_fill(~counted, 0), counted.long())


def busy_branches(counts: list[int]) -> list[int]:
    """The branches that have to run. With no rows at all, the first gives the output its shape."""
    if torch.compiler.is_compiling():  # the counts are symbols
        return list(range(len(counts)))
    return [number for number, size in enumerate(counts) if size] or [0]


def _count_on_cpu(bins: Tensor, bad: int) -> list[int]:
    try:
        return bins.bincount(minlength=bad + 2).tolist()
    except RuntimeError:  # a negative number
        return _count(bins, bad)


def _as_int64(index: Tensor, n_branches: int) -> Tensor:
    """The same numbers, with one that is out of range in place of any that is not whole."""
    if index.is_floating_point():
        index = index.detach() if index.dtype == torch.float64 else index.detach().float()
        index = torch.where(index == index.floor(), index.clamp(-1, n_branches), -1)
    return index.long()


@dataclass(slots=True)
class Plan:
    """Where every slot goes, and the way back."""

    counts: list[int]  # kept slots per branch
    slots: Tensor  # [kept]: the slot at each sorted position
    rows: Tensor  # [kept]: the row of that slot
    positions: Tensor  # [slots]: the sorted position of each slot; `kept` for a dropped one
    k: int
    may_drop: bool
    is_eager: bool = False  # known not to be compiled or transformed
    jagged: dict[int, Any] | None = None  # what `jagged.split` has worked out, by the offsets


def plan(counts: Counts, k: int) -> Plan:
    if (slots := counts.order) is None:
        positions = inverse_permutation(slots := sorted_slots(counts))
    else:
        positions = slots.scatter(0, slots, _RANKS)  # the same in one operator
    if counts.dropped is not None:
        kept = sum(counts.per_branch)
        slots = slots.split_with_sizes([kept, counts.dropped])[0]
        positions = positions.clamp(max=kept)
    rows = slots if k == 1 else slots.div(k, rounding_mode="trunc")
    return Plan(
        counts.per_branch,
        slots,
        rows,
        positions,
        k,
        counts.dropped is not None,
        counts.order is not None,
    )


def sorted_slots(counts: Counts) -> Tensor:
    """The slots by branch. The sort is stable, so a branch gets its rows in their order."""
    if counts.order is not None:
        return counts.order
    bins = counts.bins
    # torch sorts this many by radix, with one pass per byte. A graph would guard on the size.
    if not torch.compiler.is_compiling() and bins.shape[0] >= 1 << 15:
        n_bins = len(counts.per_branch) + 2
        bins = bins.to(torch.uint8 if n_bins <= 256 else torch.int32)
    return stable_order(bins)


def stable_order(values: Tensor, *, descending: bool = False) -> Tensor:
    """The argsort of the last dimension, with ties in their order."""
    if not is_exporting():
        return values.argsort(dim=-1, descending=descending, stable=True)
    # The ONNX exporter has no stable sort, so give it no ties: rank each value among the distinct
    # ones, and add its position.
    n = values.shape[-1]
    if values.is_floating_point():
        ordered, order = values.sort(dim=-1, descending=descending)
        is_new = ordered != ordered.roll(1, -1)
        values = order.scatter(-1, order, is_new.long().cumsum(-1))
    elif descending:
        values = -values.long()
    return (values.long() * n + torch.arange(n, device=values.device)).argsort(dim=-1)


def inverse_permutation(order: Tensor) -> Tensor:
    """Where each number stands in `order`, without a second sort."""
    ranks = torch.arange(order.shape[0], device=order.device)
    return ranks.scatter(0, order, ranks)


def dispatch(values: Tensor, plan: Plan) -> Sequence[Tensor]:
    """[rows, ...] -> one [count, ...] per branch, which the branch is free to change in place."""
    gathered = gather(values, plan) if values.requires_grad else _select(values, plan.rows)
    if not plan.is_eager and is_transformed():
        return [part.clone() for part in gathered.split_with_sizes(plan.counts)]
    # Autograd forbids in-place changes to the views of a plain split. These parts are not tracked
    # as views, which is safe as long as nobody changes `gathered` itself, and nobody else has it.
    return gathered.unsafe_split_with_sizes(plan.counts)


def combine(parts: list[Tensor], plan: Plan, weight: Tensor | None) -> Tensor:
    """The branches' [count, ...] outputs, in order -> [rows, ...], weighted by `weight` [slots]."""
    return put_back(cat(parts), plan, weight)


def put_back(joined: Tensor, plan: Plan, weight: Tensor | None) -> Tensor:
    """[kept, ...] -> [rows, ...]"""
    if weight is None:
        is_permutation = plan.k == 1 and not plan.may_drop and not joined.requires_grad
        return _select(joined, plan.positions) if is_permutation else _sum_slots(joined, plan)
    if plan.may_drop or not _plain_autograd_suffices(joined, plan):
        weighted = _sum_slots(scale(joined, kept_weights(weight, plan)), plan)
    else:  # the weights are in the order of the slots already
        weighted = _sum_by_row(scale(_select(joined, plan.positions), weight), plan.k)
    return weighted if weighted.dtype == joined.dtype else narrow_to(weighted, joined.dtype)


def kept_weights(weight: Tensor, plan: Plan) -> Tensor:
    """[slots] -> [kept]. A dropped slot's weight is never read, so even NaN adds nothing."""
    return _select(weight, plan.slots)


def scale(values: Tensor, weight: Tensor) -> Tensor:
    """[n, ...] * [n], in the wider of the two types."""
    weight = weight if weight.is_cpu and values.is_cpu else weight.to(values.device)
    return values * (
        weight.unsqueeze(1) if values.ndim == 2 else weight[(..., *[None] * (values.ndim - 1))]
    )


def narrow_to(weighted: Tensor, dtype: torch.dtype) -> Tensor:
    """Back to the branches' float type, so that float32 weights don't widen a bfloat16 model."""
    return weighted.to(dtype) if dtype.is_floating_point or dtype.is_complex else weighted


def cat(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if not is_any_autocast_on():
        return torch.cat(parts)
    # Plain cat promotes mixed types. Autocast's refuses the 16-bit type that it doesn't cast to.
    with without_autocast(parts[0].device.type):
        return torch.cat(parts)


def _select(values: Tensor, index: Tensor) -> Tensor:
    is_beside = index.is_cpu and values.is_cpu
    return values.index_select(0, index if is_beside else index.to(values.device))


# `gather` and `_sum_slots` are linear, and each is the other's backward. Saying so spares autograd
# its scatter-add, which is slow and, for k > 1 on CUDA, adds in a different order on every run.


def gather(values: Tensor, plan: Plan) -> Tensor:
    """[rows, ...] -> [kept, ...]"""
    if _plain_autograd_suffices(values, plan):
        return _select(values, plan.rows)
    return _Gather.apply(values, plan)  # type: ignore[no-any-return]


def _sum_slots(values: Tensor, plan: Plan) -> Tensor:
    """[kept, ...] -> [rows, ...]"""
    if _plain_autograd_suffices(values, plan):
        return _select_and_sum(values, plan)
    if plan.k == 1 or values.ndim == 2:
        return _SumSlots.apply(values, plan)  # type: ignore[no-any-return]
    # Reshaped out here, since a view made inside a Function can't be changed in place later.
    features = values.shape[1:]
    summed: Tensor = _SumSlots.apply(values.reshape(values.shape[0], features.numel()), plan)
    return summed.reshape(summed.shape[0], *features)


def _plain_autograd_suffices(values: Tensor, plan: Plan) -> bool:
    if not values.requires_grad:
        return plan.k == 1 or is_transformed() or values.numel() < _SMALL
    return is_transformed() or (plan.k == 1 and values.numel() < _LARGE)


def _select_and_sum(values: Tensor, plan: Plan) -> Tensor:
    slots = _select(_with_zero_row(values, plan) if plan.may_drop else values, plan.positions)
    return slots if plan.k == 1 else _sum_by_row(slots, plan.k)


def _sum_by_row(slots: Tensor, k: int) -> Tensor:
    """[rows * k, ...] -> [rows, ...]"""
    if k == 1:
        return slots
    n_slots, *features = slots.shape
    return slots.reshape(n_slots // k, k, *features).sum(1, dtype=slots.dtype)


def _with_zero_row(values: Tensor, plan: Plan) -> Tensor:
    """Add the row that the positions of dropped slots point at."""
    return cat([values, values.new_zeros((1, *values.shape[1:]))]) if plan.may_drop else values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        return _select(values, plan.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_slots(grad, ctx.plan), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return gather(tangent, ctx.plan)


class _SumSlots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        if plan.k == 1 or not values.is_floating_point() or not values.numel():
            return _select_and_sum(values, plan)
        # The same in one pass, with no [rows, k, ...] tensor in between.
        bags = plan.positions.to(values.device).view(-1, plan.k)
        return functional.embedding_bag(bags, _with_zero_row(values, plan), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return gather(grad, ctx.plan), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _sum_slots(tangent, ctx.plan)
