"""Running experts that are spread over ranks. It is one dispatch inside another.

The outer one has the ranks for branches. A row goes once to each rank that holds any of its
experts, along with its slots. The inner one is that of any stacked experts, on the rows that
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

from ..errors import FlowError, count_of
from ..experts.activations import Activation
from ..experts.stacked import check_input, run_experts, slots_of, working_dtype
from ..experts.weights import Weights
from ..interop.pytorch import without_autocast
from ..routing import dispatch
from ..routing.choice import Counts, Slots, refuse_first_bad_index

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class CallInfo(NamedTuple):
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


class ExchangedCounts(NamedTuple):
    """What one exchange of counts tells. Reading it is the one read from the device."""

    sent: list[int]  # rows, by rank
    received: list[int]
    counts: list[int]  # slots, by local expert
    info: CallInfo  # the largest of each


def run_sharded(
    x: Tensor,
    index: Tensor,
    weight: Tensor | None,
    keep: Tensor | None,
    weights: Weights,
    activation: Activation,
    layer: int,
) -> Tensor:
    """The experts' `forward` for weights that are DTensors. Every rank of their mesh calls it."""
    mesh, n_experts = _mesh_of(weights), weights.down.shape[0]
    group, n_ranks, n_local = mesh.get_group(), mesh.size(), n_experts // mesh.size()
    weights = weights.map(lambda stack: _local(stack, x, n_ranks))
    check_input(x, weights.first())
    slots = slots_of(x, index, weight, keep, n_experts)
    n_rows, dtype = math.prod(slots.row_shape), working_dtype(x)

    bins = dispatch.bins_of(slots.index, slots.keep, n_experts).to(x.device)
    bins = bins.masked_fill(bins < 0, n_experts).reshape(n_rows, slots.k)
    visits = _ranks_to_visit(bins, n_local, n_ranks)  # [rows, visits]
    exchanged = _exchange_counts(
        bins, visits, n_experts, slots, _info(layer, x, slots, weights), group
    )
    outward = _Transfer(exchanged.sent, exchanged.received, group)

    outer = dispatch.plan(_counts(visits, exchanged.sent), visits.shape[1])
    packed = _packed_slots(bins, slots.weight, exchanged.info.k, n_experts, dtype)  # [rows, 2 * k]
    rows = x.reshape(n_rows, x.shape[-1]).to(dtype)
    rows = outward.send(dispatch.gather(rows, outer), exchanged.info.x_needs_grad)  # [arrived, dim]
    packed = outward.send(dispatch.gather(packed, outer), exchanged.info.weight_needs_grad)

    index, weight = packed.chunk(2, dim=1)
    index = index.detach().long() - mesh.get_local_rank() * n_local
    is_elsewhere = (index < 0) | (index >= n_local)
    counts = _counts(index.masked_fill(is_elsewhere, n_local), exchanged.counts)
    keep = None if counts.dropped is None else ~is_elsewhere.flatten()
    inner = Slots(counts.bins, weight.flatten(), keep, index.shape[1], (len(rows),), counts=counts)
    sums = run_experts(rows, inner, weights, activation).to(dtype)

    with without_autocast(x.device.type):  # which would widen the sum on CUDA
        out = dispatch.combine([outward.reversed().send(sums, False)], outer, None)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], out.shape[1])


def _mesh_of(weights: Weights) -> Any:
    for stack in weights:
        if stack is not None and not (
            isinstance(stack, DTensor) and stack.placements == (Shard(0),)
        ):
            raise FlowError(
                "The weights of sharded experts are no longer split by expert over one mesh. Call "
                "the module, not its `forward`, and load weights without assign=True."
            )
    return weights.down.device_mesh  # type: ignore[attr-defined]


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


def _info(layer: int, x: Tensor, slots: Slots, weights: Weights) -> CallInfo:
    trained = sum(w.requires_grad << n for n, w in enumerate(weights) if w is not None)
    needs_grad = [t is not None and t.requires_grad for t in (x, slots.weight)]
    dtype = _DTYPES.index(working_dtype(x))
    grad_mode = torch.is_grad_enabled()
    return CallInfo(layer, dtype, grad_mode, trained * grad_mode, slots.k, *needs_grad)


def _exchange_counts(
    bins: Tensor, visits: Tensor, n_experts: int, slots: Slots, info: CallInfo, group: Any
) -> ExchangedCounts:
    n_ranks = group.size()
    per_expert = dispatch.count_slots(bins.flatten(), n_experts + 2)
    per_rank = dispatch.count_slots(visits.flatten(), n_ranks + 1)[:n_ranks, None]
    own_info = torch.tensor(info, device="cpu").to(bins.device, non_blocking=True)
    to_all = torch.cat([per_expert[n_experts, None], own_info]).expand(n_ranks, -1)
    outgoing = torch.cat([per_rank, to_all, per_expert[:n_experts].view(n_ranks, -1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, received, n_bad, *rest = torch.cat([per_rank, incoming], dim=1).T.tolist()

    by_field = dict(zip(CallInfo._fields, rest, strict=False))
    for name, fault in _MUST_AGREE.items():
        if len(set(by_field[name])) > 1:
            raise FlowError(f"The ranks that share these experts are out of step. {fault}")
    if n_bad[group.rank()]:
        refuse_first_bad_index(slots, n_experts)
    for rank, count in zip(dist.get_process_group_ranks(group), n_bad, strict=True):
        if count:
            raise FlowError(
                f"On rank {rank}, the router chose no valid expert for {count_of(count, 'slot')}. "
                "The error there says which."
            )
    counts = [sum(by_rank) for by_rank in rest[len(info) :]]
    return ExchangedCounts(sent, received, counts, CallInfo(*map(max, by_field.values())))


def _counts(bins: Tensor, counts: list[int]) -> Counts:
    """`bins` is [rows, k], with `len(counts)` for a slot that is not run."""
    dropped = bins.numel() - sum(counts)
    return Counts(bins.flatten(), counts, dropped or None)


def _packed_slots(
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


class _Transfer(NamedTuple):
    sent: list[int]
    received: list[int]
    group: Any

    def reversed(self) -> "_Transfer":
        return _Transfer(self.received, self.sent, self.group)

    def send(self, rows: Tensor, any_rank_needs_grad: int) -> Tensor:
        """The backward pass is a collective too, which a rank must join for the others' sake."""
        if any_rank_needs_grad and not rows.requires_grad:
            rows = rows.detach().requires_grad_()
        return _AllToAll.apply(rows, self)  # type: ignore[no-any-return]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, transfer: _Transfer) -> Tensor:
        ctx.transfer = transfer
        # A checkpoint recomputes when a saved tensor is first asked for, and only as far as the
        # last one. With one saved here, no rank starts after this transfer or stops before it.
        ctx.save_for_backward(rows.new_empty(0))
        arrived = rows.new_empty((sum(transfer.received), rows.shape[1]))
        dist.all_to_all_single(
            arrived, rows.contiguous(), transfer.received, transfer.sent, transfer.group
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return ctx.transfer.reversed().send(grad, torch.is_grad_enabled()), None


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
