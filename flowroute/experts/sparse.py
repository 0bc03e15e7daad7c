"""Buffers for the kept slots alone, where each row has a slot for every expert.

Expert choice and `ThresholdRouter` route like that, and drop most slots. A path that reads nothing
needs room for all of them, which is the memory of a dense layer. One read from the device avoids
that.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..interop.pytorch import is_capturing, is_exporting, is_fake
from ..routing import dispatch
from ..routing.choice import Slots
from .activations import Activation
from .plain import Weights
from .sorting import checked_in_backward, sort_slots


def applies(x: Tensor, slots: Slots, weights: Weights) -> bool:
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
