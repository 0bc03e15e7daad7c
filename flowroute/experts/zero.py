"""Zero experts: choices after the last expert with weights, which return the row as it came.

The paths never see them. Their slots are dropped there, and added to the result here.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import FlowError
from ..interop.pytorch import is_fake, is_vmapped
from ..routing import dispatch
from ..routing.choice import Slots, refuse_first_bad_index
from .plain import Weights


def run(
    run_others: Callable[..., Tensor], x: Tensor, slots: Slots, weights: Weights, n_zero: int
) -> Tensor:
    """[*rows, dim] -> the same. `run_others` takes the arguments of `forward`, and `weights`."""
    n_experts, n_rows = weights.down.shape[0], math.prod(slots.row_shape)
    n_choices, flat = n_experts + n_zero, x.reshape(n_rows, x.shape[-1])
    bins = dispatch.bins_of(slots.index, slots.keep, n_choices).reshape(n_rows, slots.k)
    is_zero = (bins >= n_experts) & (bins < n_choices)
    weight = None if slots.weight is None else slots.weight.reshape(bins.shape)
    try:
        out = run_others(flat, bins, weight, (bins <= n_choices) & ~is_zero, weights)
    except FlowError:
        # The paths find a bad index, on all ranks at once, but would miscount the choices.
        has_no_values = torch.compiler.is_compiling() or is_fake(bins) or bins.is_meta
        if has_no_values or is_vmapped(bins) or not ((bins < 0) | (bins == n_choices)).any():
            raise
        out = None
    if out is None:
        refuse_first_bad_index(slots, n_choices)

    # Masks and not products with zero, since a dropped slot's weight or row may be NaN.
    is_zero = is_zero.to(x.device)
    shares = is_zero if weight is None else weight.to(x.device).masked_fill(~is_zero, 0)
    passed = flat.masked_fill(~is_zero.any(1, keepdim=True), 0)
    out = (out + passed * shares.sum(1, keepdim=True)).to(out.dtype)
    return out if x.ndim == 2 else out.reshape(x.shape)
