"""Dispatch and combine for jagged tensors, which have no `index_select` over their rows.

A jagged tensor [rows, *, ...] is `values` [tokens, ...] and the `offsets` at which its rows start.
Torch adds two of them only if they have the very same `offsets` object. So those that share one
still share it in a branch, and a result with the input's lengths gets the input's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError
from .dispatch import Plan, cat, narrow_to, scale
from .streams import ragged_dim


def split(x: Any, plan: Plan) -> Sequence[Tensor]:
    """As `dispatch.dispatch`."""
    dim, known = ragged_dim(x), plan.jagged or {}
    plan.jagged, key = known, id(x.offsets() if x.lengths() is None else x.lengths())
    if key not in known:
        rows = plan.rows.to(x.device)
        lengths = _lengths_of(x)[rows]
        parts = [_Offsets(part) for part in lengths.split_with_sizes(plan.counts)]
        known[key] = x, _tokens(x.offsets()[rows], lengths), parts
    _, tokens, parts = known[key]
    values = _values_of(x).index_select(0, tokens).split_with_sizes([x.total for x in parts])
    return [part.around(own.clone(), dim) for part, own in zip(parts, values, strict=True)]


def combine(parts: list[Any], plan: Plan, weight: Tensor | None) -> Tensor:
    """As `dispatch.combine`."""
    parts = [x if x.lengths() is None else x.contiguous() for x in parts]
    values = cat([_values_of(x) for x in parts])
    positions = plan.positions.to(values.device).view(-1, plan.k)  # [rows, k]
    sizes = torch.cat([*map(_lengths_of, parts), positions.new_zeros(1)])  # [kept + 1]
    is_kept = positions < len(sizes) - 1
    lengths = sizes[positions].amax(1)  # [rows]
    if (is_kept & (sizes[positions] != lengths[:, None])).any():
        raise FlowError(
            "Several branches ran on one row, and returned different lengths for it, which can't "
            "be summed. Make them agree, or pass combine=False."
        )
    ran = is_kept.any(1)
    for like, *_ in (plan.jagged or {}).values():
        if like.lengths() is None and _lengths_of(like).to(lengths)[ran].equal(lengths[ran]):
            offsets = _Offsets(_lengths_of(like).to(lengths), like.offsets().to(lengths.device))
            break
    else:
        offsets = _Offsets(lengths)

    starts, lengths = sizes.cumsum(0) - sizes, offsets.lengths
    padded = cat([values, values.new_zeros((1, *values.shape[1:]))]) if plan.may_drop else values
    by_slot = []
    for slot in range(plan.k):  # a dropped slot reads the zeros
        tokens = _tokens(starts[positions[:, slot]], lengths).clamp(max=len(values))
        by_slot.append(padded.index_select(0, tokens))
        if weight is not None:
            kept = weight.to(values.device).view(-1, plan.k)[:, slot].where(is_kept[:, slot], 0)
            by_slot[-1] = scale(by_slot[-1], kept.repeat_interleave(lengths))
    total = narrow_to(functools.reduce(torch.add, by_slot), values.dtype)
    return offsets.around(total, ragged_dim(parts[0]))


def weighted(x: Any, weight: Tensor) -> Tensor:
    """Each row times its weight. Torch's own product fails in the backward pass."""
    x = x if x.lengths() is None else x.contiguous()
    offsets = _Offsets(_lengths_of(x), x.offsets())
    values = scale(_values_of(x), weight.to(x.device).repeat_interleave(offsets.lengths))
    return offsets.around(narrow_to(values, x.dtype), ragged_dim(x))


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """With "*" for the dimension whose size differs between rows."""
    return tuple("*" if at == ragged_dim(x) else size for at, size in enumerate(x.shape))


class _Offsets:
    def __init__(self, lengths: Tensor, offsets: Tensor | None = None) -> None:
        self.lengths, self._sizes = lengths, lengths.tolist()
        self.total = sum(self._sizes)
        ends = lengths.cumsum(0)
        self._offsets = torch.cat([ends.new_zeros(1), ends]) if offsets is None else offsets

    def around(self, values: Tensor, dim: int) -> Tensor:
        """Without the longest length, padding the result would make every row `total` long."""
        shortest, longest = min(self._sizes, default=0), max(self._sizes, default=0)
        x = torch.nested.nested_tensor_from_jagged(
            values, self._offsets, min_seqlen=shortest, max_seqlen=longest
        )
        return x if dim == 1 else x.transpose(1, dim)


def _values_of(x: Any) -> Tensor:
    """[tokens, ...]"""
    return x.values().transpose(0, ragged_dim(x) - 1)  # type: ignore[no-any-return]


def _lengths_of(x: Any) -> Tensor:
    return (x.offsets().diff() if x.lengths() is None else x.lengths()).long()  # type: ignore[no-any-return]


def _tokens(starts: Tensor, lengths: Tensor) -> Tensor:
    """The numbers from each start, for as long as its length."""
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=shifts.device)
