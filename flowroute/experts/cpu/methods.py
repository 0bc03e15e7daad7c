"""Stacked experts on the CPU: one autograd function, and the choice of a method for its products.

The backward pass needs only the input and the pre-activations. Every sum has a fixed order, so
results repeat bit for bit.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ...interop.processor import has_bag_dots
from ...interop.pytorch import counts_flops, is_batched, is_transformed, without_autocast
from ...routing import dispatch
from ...routing.choice import Counts, Slots
from ..activations import Activation
from ..plain import plain_gradients
from ..sorting import require_same_choice
from ..weights import Weights, flattened, rebuilt
from . import at_once, by_slot, narrow, products
from .blockwise import Blockwise

_MOST_UNITS = 8  # at 16, matrix products repay the copies
_LEAST_WIDTH = 512  # at 256, the indices cost as much as the rows
_LEAST_SLOTS = 2048  # fewer rows stay in the cache, where a copy is cheap
_LEAST_SLOTS_PER_EXPERT = 32  # each call transposes the whole of `down`


class Method(Protocol):
    """A way to compute the experts for one routing. `weight` is [slots]."""

    def forward(
        self, x: Tensor, weight: Tensor, weights: Weights, activation: Activation, saves: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and if it `saves` and has an `up`, the pre-activations [slots, width].

        Those are sorted by expert and have no padding, so any method can read them, and their shape
        is the same for any routing.
        """

    def backward(
        self,
        grad: Tensor,
        saved: Tensor,
        x: Tensor,
        weight: Tensor,
        weights: Weights,
        activation: Activation,
        needs: Sequence[bool],
    ) -> list[Any]:
        """The gradients of `x`, `weight` and the flat weights. The first is as wide as `weight`."""


def method_for(counts: Counts, k: int, weights: Weights, order: Tensor | None = None) -> Method:
    """`order` is the slots in a stable sort by expert, if that is known."""
    order = dispatch.sorted_slots(counts) if order is None else order
    if not (counts_flops() or weights.has_stand_in()):  # those need the products of `Blockwise`
        if are_narrow(counts, weights):
            return narrow.Narrow(counts, order, k)
        if fits_at_once(counts, weights) and not products.suit_onednn(counts.per_branch, weights):
            sizes = products.size_of_a_row(weights)
            product = products.one_product(counts.per_branch, *sizes, torch.get_num_threads())
            if product is not None:
                return at_once.AtOnce(counts, order, k, padded=product == "bmm")
    return Blockwise(products.lay_out(counts, order, k, weights))


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    has_grad = torch.is_grad_enabled()
    if not has_grad and by_slot.suits(slots, weights):
        return by_slot.run(x, slots, weights, activation)
    counts = dispatch.count(slots, weights.down.shape[0])
    method = method_for(counts, slots.k, weights)
    weight, wide = slots.weight, torch.promote_types(x.dtype, torch.float32)
    if weight is None:
        weight = torch.ones(slots.index.shape, dtype=wide, device=x.device)
    elif weight.dtype != wide or not weight.is_cpu:
        weight = weight.to(x.device, wide)
    tensors, forms = flattened(weights)
    if has_grad and any(t is not None and t.requires_grad for t in (x, weight, *tensors)):
        return _Experts.apply((method, counts, slots.k, activation, forms), x, weight, *tensors)  # type: ignore[no-any-return]
    return method.forward(x, weight, weights, activation, False)[0]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, x: Tensor, weight: Tensor, *stacks: Any) -> Tensor:
        method, counts, _, activation, forms = ctx.call = call
        out, saved = method.forward(x, weight, rebuilt(stacks, forms, x.dtype), activation, True)
        ctx.save_for_backward(counts.bins, saved, x, weight, *stacks)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        bins, saved, x, weight, *stacks = ctx.saved_tensors
        method, counts, k, activation, forms = ctx.call
        weights, needs = rebuilt(stacks, forms, x.dtype), ctx.needs_input_grad[1:]
        if bins is not counts.bins:
            require_same_choice(counts.bins, bins)
        if counts_flops():  # it may have been opened after the forward pass
            method = method_for(counts, k, weights)
        with without_autocast("cpu"):
            if torch.is_grad_enabled() or is_transformed() or is_batched(grad):
                plan = dispatch.plan(counts, k)
                grads = plain_gradients(grad, x, weight, weights, plan, activation, needs)
            else:
                grads = method.backward(grad, saved, x, weight, weights, activation, needs)
        return None, *grads


def are_narrow(counts: Counts, weights: Weights) -> bool:
    up, down, up_bias, down_bias = weights
    if up is None or up.shape[1] > _MOST_UNITS or min(up.shape[2], down.shape[1]) < _LEAST_WIDTH:
        return False
    if up.dtype != torch.float32 or up_bias is not None or down_bias is not None:
        return False
    least = max(_LEAST_SLOTS, _LEAST_SLOTS_PER_EXPERT * up.shape[0])
    return sum(counts.per_branch) >= least and has_bag_dots()


def fits_at_once(counts: Counts, weights: Weights) -> bool:
    """`grouped_mm` has no biases, and wants each row to begin on a multiple of 16 bytes."""
    up, down, up_bias, down_bias = weights
    if up_bias is not None or down_bias is not None or counts.dropped is not None:
        return False
    for stack in (down,) if up is None else (up, down):
        _, rows, columns = stack.shape
        if rows % 4 or columns % 4 or stack.dtype != torch.float32 or not stack.is_contiguous():
            return False
    return counts.bins.shape[0] > 1
