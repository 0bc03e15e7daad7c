"""Sorting slots by expert without a read from the device, and checking a checkpoint's routing.

Expert choice and `ThresholdRouter` give each row a slot for every expert, and drop most. A path
that reads nothing needs room for all of them, which is the memory of a dense layer. There
`run_kept` pays one read for buffers of the kept slots alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import FlowError
from ..interop.pytorch import (
    assert_on_device,
    define_operator,
    is_capturing,
    is_exporting,
    is_fake,
    is_free_to_read,
)
from ..routing import dispatch
from ..routing.choice import Counts, Slots, refuse_first_bad_index
from .activations import Activation
from .weights import Weights

_OTHER_CHOICE = (
    "A checkpoint's recomputation chose other experts than the forward pass did. Keep the backward "
    "pass inside `replay`, call `update_routers` after it, and leave preserve_rng_state on."
)


class Order(NamedTuple):
    """All slots, sorted stably by expert, with the dropped ones last."""

    slots: Tensor  # [slots], int64: the slot at each sorted position
    positions: Tensor  # [slots], int64: the sorted position of each slot
    ends: Tensor  # [experts], int32: the position after each expert's last


def sort_slots(slots: Slots, n_experts: int, device: torch.device) -> Order:
    """A bad index is a FlowError on the CPU, and a failed assertion on any other device."""
    bins = dispatch.bins_of(slots.index, slots.keep, n_experts)
    good = ((bins >= 0) & (bins != n_experts)).all()
    if not is_free_to_read(good):
        assert_on_device(good, "The router chose no valid expert. Run on the CPU to see where.")
    elif not good:
        refuse_first_bad_index(slots, n_experts)
    narrow = torch.int16 if n_experts < 1 << 14 else torch.int32  # a radix sort has fewer passes
    experts, order = bins.to(device, narrow).sort(stable=True)
    each = torch.arange(n_experts, dtype=narrow, device=device)
    ends = torch.searchsorted(experts, each, right=True, out_int32=True)
    return Order(order, dispatch.inverse_permutation(order), ends)


def with_counts(order: Order, k: int) -> dispatch.Plan:
    """The plan that `dispatch.plan` would have given. This reads from the device."""
    return dispatch.plan(counts_of(order), k)


def counts_of(order: Order) -> Counts:
    """This reads from the device."""
    ends = order.ends.tolist()
    counts = [end - start for start, end in zip([0, *ends], ends, strict=False)]
    bins = torch.searchsorted(order.ends, order.positions, right=True)
    return Counts(bins, counts, order.slots.shape[0] - ends[-1] or None)


def signature_of(slots: Tensor, ends: Tensor) -> Tensor:
    """Equal for two routings only if each slot goes to the same expert in both."""
    return torch.cat([slots, ends])


def require_same_choice(first: Tensor, saved: Tensor) -> None:
    """Refuse a checkpoint's recomputation that took another routing than the forward pass.

    No shape on a fast path depends on the routing, so the checkpoint can't notice that itself. A
    path keeps the `first` signature outside of its saved tensors, which a checkpoint replaces.
    """
    if not is_free_to_read(saved):
        assert_on_device((first == saved).all(), _OTHER_CHOICE)
    elif not torch.equal(first, saved):
        raise FlowError(_OTHER_CHOICE)


def checked_in_backward(y: Tensor, slots: Tensor, ends: Tensor) -> Tensor:
    """`y`, whose backward pass refuses a recomputation with other `slots` or `ends`."""
    return _SameChoice.apply(y, slots, ends) if y.requires_grad else y


class _SameChoice(torch.autograd.Function):
    """Calls `require_same_choice` in the backward pass."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, slots: Tensor, ends: Tensor) -> Tensor:
        ctx.signature = _signature_after(y.detach(), slots, ends)
        ctx.save_for_backward(slots, ends)
        return y.view_as(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        require_same_choice(ctx.signature, _signature_after(grad, *ctx.saved_tensors))
        return grad, None, None


def _signature_after(step: Tensor, slots: Tensor, ends: Tensor) -> Tensor:
    """A compiler would see that both signatures are one, and not compare them in the backward."""
    if not torch.compiler.is_compiling():
        return signature_of(slots, ends)
    return torch.ops.flowroute.signature_after.default(step, slots, ends)  # type: ignore[no-any-return]


define_operator(
    "signature_after",
    "(Tensor step, Tensor slots, Tensor ends) -> Tensor",
    lambda step, slots, ends: signature_of(slots, ends),
    lambda step, slots, ends: slots.new_empty(slots.shape[0] + ends.shape[0]),
)


def spares_dropped_slots(x: Tensor, slots: Slots, weights: Weights) -> bool:
    """A graph, whether compiled or captured, can't read, and keeps room for every slot."""
    if slots.keep is None or slots.counts is not None:
        return False
    if torch.compiler.is_compiling() or is_exporting() or is_fake(x) or x.is_meta:
        return False
    return 1 < slots.k == weights.down.shape[0] and not is_capturing(x)


def plan_kept(x: Tensor, slots: Slots, weights: Weights) -> tuple[dispatch.Plan, Tensor]:
    """A plan without counts, and the experts' ends. This reads from the device.

    If no slot is kept, the plan has one dropped slot, so that no product is without rows.
    """
    order, positions, ends = sort_slots(slots, weights.down.shape[0], x.device)
    kept = order[: max(int(ends[-1]), 1)]
    positions = positions.clamp(max=kept.shape[0])
    return dispatch.Plan([], kept, kept // slots.k, positions, slots.k, may_drop=True), ends


def run_kept(
    path: Callable[[Tensor, Slots, Weights, Activation], Tensor],
    x: Tensor,
    slots: Slots,
    weights: Weights,
    activation: Activation,
) -> Tensor:
    """Run `path` with one row for each kept slot."""
    plan, ends = plan_kept(x, slots, weights)
    index = dispatch.kept_weights(slots.index, plan)
    weight, keep = (
        None if field is None else dispatch.kept_weights(field, plan)
        for field in (slots.weight, slots.keep)
    )
    kept = Slots(index, weight, keep, 1, (index.shape[0],))
    y = path(dispatch.gather(x, plan), kept, weights, activation)
    return dispatch.combine([checked_in_backward(y, plan.slots, ends)], plan, None)
