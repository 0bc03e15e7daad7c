"""Losses that keep a learned router from collapsing onto a few branches."""

import torch
from torch import Tensor


def balance_loss(index: Tensor, scores: Tensor) -> Tensor:
    """n times the sum over branches of (share of the slots) * (mean score).

    This is the Switch Transformer's loss, with the share taken of all `rows * k` slots so that a
    uniform load gives 1 whatever k is. The gradient flows through `scores` [*rows, n] alone.
    """
    n = scores.shape[-1]
    slots = index.reshape(-1).long()
    counts = slots.new_zeros(n).scatter_add_(0, slots, torch.ones_like(slots))
    by_row = scores.reshape(-1, n)
    share = counts.to(scores.dtype) / max(slots.shape[0], 1)
    mean_score = by_row.sum(0) / max(by_row.shape[0], 1)
    return n * (share * mean_score).sum()
