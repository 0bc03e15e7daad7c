"""Running experts that are spread over ranks. It is one dispatch inside another.

The outer one has the ranks for branches. A row goes once to each rank that holds any of its
experts, with a note of its slots. The inner one is that of any `GroupedMLP`, on the rows that
arrived, and one weighted sum per row comes back. In the shapes here:

    local       the experts of one rank
    visits      min(k, ranks): the most ranks that one row can need
    arrived     the rows that this rank got, from itself too
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from .._torch import without_autocast
from ..errors import FlowError, count_of
from ..experts.activations import Activation
from ..experts.plain import Weights
from ..experts.run import check_input, run_tallied, working_dtype
from ..routing import dispatch
from ..routing.choice import Routing, Slots, read_slots, refuse_first_bad_index

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Facts(NamedTuple):
    """What a rank tells the others of its call, so that they match or all fail."""

    layer: int
    dtype: int
    grad_mode: int
    trained: int  # a bit for each stack of weights
    k: int
    x_needs_grad: int
    weight_needs_grad: int


_MUST_AGREE = {
    "layer": "They have reached different layers. Every rank must call the same sharded experts "
    "in the same order, so leave idle='auto' on the switches and loops around them.",
    "dtype": "Their inputs differ in type. Use the same types and autocast on all.",
    "grad_mode": "Only some have gradients on. Train or evaluate on all ranks at once.",
    "trained": "They have frozen different experts' weights. Freeze the same on all.",
}


class Heard(NamedTuple):
    """What one exchange of counts tells. Reading it is the one read from the device."""

    sent: list[int]  # rows, by rank
    received: list[int]
    counts: list[int]  # slots, by local expert
    facts: Facts  # the largest of each


def run_sharded(
    x: Tensor, routing: Routing, weights: Weights, activation: Activation, layer: int
) -> Tensor:
    """As `run_experts`, for weights that are DTensors. Every rank of their mesh must call it."""
    mesh, n_experts = _mesh_of(weights), weights.up.shape[0]
    group, n_ranks, n_local = mesh.get_group(), mesh.size(), n_experts // mesh.size()
    weights = weights.map(lambda stack: _local(stack, x, n_ranks))
    check_input(x, weights.up)
    slots = read_slots(routing, tuple(x.shape[:-1]), n_experts)
    n_rows, dtype = math.prod(slots.row_shape), working_dtype(x)

    bins = dispatch.bins_of(slots.index, slots.keep, n_experts).to(x.device)
    bins = bins.masked_fill(bins < 0, n_experts).reshape(n_rows, slots.k)
    visits = _ranks_to_visit(bins, n_local, n_ranks)  # [rows, visits]
    heard = _exchange_counts(
        bins, visits, n_experts, slots, _facts(layer, x, slots, weights), group
    )
    there = _Trip(heard.sent, heard.received, group)

    outer = dispatch.plan(_tally(visits, heard.sent), visits.shape[1])
    notes = _notes(bins, slots.weight, heard.facts.k, n_experts, dtype)  # [rows, 2 * k]
    rows = x.reshape(n_rows, x.shape[-1]).to(dtype)
    rows = there.take(dispatch.gather(rows, outer), heard.facts.x_needs_grad)  # [arrived, dim]
    notes = there.take(dispatch.gather(notes, outer), heard.facts.weight_needs_grad)

    index, weight = notes.chunk(2, dim=1)
    index = index.detach().long() - mesh.get_local_rank() * n_local
    inner = _tally(index.masked_fill((index < 0) | (index >= n_local), n_local), heard.counts)
    sums = run_tallied(rows, weight.flatten(), weights, inner, index.shape[1], activation).to(dtype)

    with without_autocast(x.device.type):  # which would widen the sum on CUDA
        out = dispatch.combine([there.reversed().take(sums, False)], outer, None)
    return out if x.ndim == 2 else out.reshape(x.shape)


def _mesh_of(weights: Weights) -> Any:
    for stack in weights:
        if stack is not None and not (
            isinstance(stack, DTensor) and stack.placements == (Shard(0),)
        ):
            raise FlowError(
                "The weights of sharded experts are no longer split by expert over one mesh. Call "
                "the module, not its `forward`, and load weights without assign=True."
            )
    return weights.up.device_mesh  # type: ignore[attr-defined]


def _local(stack: Any, x: Any, n_ranks: int) -> Tensor:
    own: Tensor = stack.to_local()
    if own.requires_grad and torch.is_grad_enabled():
        own = _MeanOverRanks.apply(own, n_ranks)
    # FSDP's mixed precision narrows the stream, but not the parameters that it was told to ignore.
    is_narrow = isinstance(x, Tensor) and x.dtype in _DTYPES[:2] and own.dtype == torch.float32
    return own.to(working_dtype(x)) if is_narrow else own


def _ranks_to_visit(bins: Tensor, n_local: int, n_ranks: int) -> Tensor:
    """[rows, k] -> [rows, visits]: each rank that a row needs, once, and then `n_ranks`."""
    ranks = (bins // n_local).clamp(max=n_ranks)
    if ranks.shape[1] == 1:
        return ranks
    ranks = ranks.sort(dim=1).values
    ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], n_ranks)
    return ranks if ranks.shape[1] <= n_ranks else ranks.sort(dim=1).values[:, :n_ranks]


def _facts(layer: int, x: Tensor, slots: Slots, weights: Weights) -> Facts:
    trained = sum(w.requires_grad << n for n, w in enumerate(weights) if w is not None)
    needs_grad = [t is not None and t.requires_grad for t in (x, slots.weight)]
    dtype = _DTYPES.index(working_dtype(x))
    grad_mode = torch.is_grad_enabled()
    return Facts(layer, dtype, grad_mode, trained * grad_mode, slots.k, *needs_grad)


def _exchange_counts(
    bins: Tensor, visits: Tensor, n_experts: int, slots: Slots, facts: Facts, group: Any
) -> Heard:
    n_ranks = group.size()
    per_expert = dispatch.count_slots(bins.flatten(), n_experts + 2)
    per_rank = dispatch.count_slots(visits.flatten(), n_ranks + 1)[:n_ranks, None]
    told = torch.tensor(facts, device="cpu").to(bins.device, non_blocking=True)
    to_all = torch.cat([per_expert[n_experts, None], told]).expand(n_ranks, -1)
    outgoing = torch.cat([per_rank, to_all, per_expert[:n_experts].view(n_ranks, -1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received, n_bad, *rest = torch.cat([per_rank, incoming], dim=1).T.tolist()

    by_fact = dict(zip(Facts._fields, rest, strict=False))
    for name, fault in _MUST_AGREE.items():
        if len(set(by_fact[name])) > 1:
            raise FlowError(f"The ranks that share these experts are out of step. {fault}")
    if n_bad[group.rank()]:
        refuse_first_bad_index(slots, n_experts)
    for rank, count in zip(dist.get_process_group_ranks(group), n_bad, strict=True):
        if count:
            raise FlowError(
                f"On rank {rank}, the router chose no valid expert for {count_of(count, 'slot')}. "
                "The error there says which."
            )
    counts = [sum(by_rank) for by_rank in rest[len(facts) :]]
    return Heard(sent, received, counts, Facts(*map(max, by_fact.values())))


def _tally(bins: Tensor, counts: list[int]) -> dispatch.Tally:
    """`bins` is [rows, k], with `len(counts)` for a slot that is not run."""
    dropped = bins.numel() - sum(counts)
    return dispatch.Tally(bins.flatten(), counts, dropped or None)


def _notes(
    bins: Tensor, weight: Tensor | None, k: int, n_experts: int, dtype: torch.dtype
) -> Tensor:
    """Each row's experts and then their weights, in floats, which hold such numbers exactly."""
    wide, spare = torch.promote_types(dtype, torch.float32), k - bins.shape[1]
    index = bins.to(wide)
    weight = torch.ones_like(index) if weight is None else weight.to(index).reshape(bins.shape)
    if spare:  # another rank's routing has more slots
        index = functional.pad(index, (0, spare), value=n_experts)
        weight = functional.pad(weight, (0, spare))
    return torch.cat([index, weight], dim=1)


class _Trip(NamedTuple):
    sent: list[int]
    received: list[int]
    group: Any

    def reversed(self) -> "_Trip":
        return _Trip(self.received, self.sent, self.group)

    def take(self, rows: Tensor, any_rank_needs_grad: int) -> Tensor:
        """The backward pass is a collective too, which a rank must join for the others' sake."""
        if any_rank_needs_grad and not rows.requires_grad:
            rows = rows.detach().requires_grad_()
        return _AllToAll.apply(rows, self)  # type: ignore[no-any-return]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        # A checkpoint recomputes when a saved tensor is first asked for, and only as far as the
        # last one. With one saved here, no rank starts after this trip or stops before it.
        ctx.save_for_backward(rows.new_empty(0))
        arrived = rows.new_empty((sum(trip.received), rows.shape[1]))
        dist.all_to_all_single(arrived, rows.contiguous(), trip.received, trip.sent, trip.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return ctx.trip.reversed().take(grad, torch.is_grad_enabled()), None


class _MeanOverRanks(torch.autograd.Function):
    """An expert's gradient sums the losses of all ranks. Data parallelism takes their mean."""

    @staticmethod
    def forward(ctx: Any, stack: Tensor, n_ranks: int) -> Tensor:
        ctx.n_ranks = n_ranks
        return stack.view_as(stack)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Only the experts read our output, and they make this gradient anew: spare a copy of it.
        return (grad / ctx.n_ranks if torch.is_grad_enabled() else grad.div_(ctx.n_ranks)), None
