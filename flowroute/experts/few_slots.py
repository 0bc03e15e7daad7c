"""Inference on the CPU with so few slots, for experts so small, that a sort would cost the most.

Each slot gets its own copy of its expert's weights, and one batched product serves them all.
"""

import torch
from torch import Tensor

from ..routing.choice import Slots, refuse_first_bad_index
from .activations import Activation
from .plain import Weights

_MOST_ELEMENTS = 1 << 18  # of copied weights: about a core's own cache


def applies(x: Tensor, slots: Slots, weights: Weights) -> bool:
    first, down, weight = weights.first(), weights.down, slots.weight
    per_expert = max(first.numel(), down.numel()) // down.shape[0]
    if not 0 < slots.index.shape[0] * per_expert <= _MOST_ELEMENTS:
        return False
    if x.itemsize < 4 or not first.is_contiguous():
        return False
    is_weighted = weight is not None and weight.dtype == x.dtype and weight.is_cpu
    return is_weighted and slots.keep is None and slots.index.dtype == torch.int64


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    (n_rows, dim), n_slots, weight = x.shape, slots.index.shape[0], slots.weight
    assert weight is not None
    numbers, n_experts = slots.index.tolist(), weights.down.shape[0]
    if min(numbers) < 0 or max(numbers) >= n_experts:
        refuse_first_bad_index(slots, n_experts)
    up, down, up_bias, down_bias = weights.map(lambda x: x.index_select(0, slots.index))
    if up is None:
        pre = x.repeat_interleave(slots.k, 0)
    else:
        pre = torch.bmm(x.unsqueeze(1), up.view(n_rows, -1, dim).mT).view(n_slots, -1)
    hidden = activation.function(pre if up_bias is None else pre.add_(up_bias))
    y = torch.bmm(hidden.view(n_slots, 1, -1), down.mT).view(n_rows, slots.k, -1)
    if down_bias is not None:
        y += down_bias.view(y.shape)
    return torch.bmm(weight.reshape(n_rows, 1, -1), y).view(n_rows, -1)
