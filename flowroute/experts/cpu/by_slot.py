"""The CPU path for inference on so few slots that they seldom share an expert, as in decoding.

Nothing is sorted. The time goes into calls and into reading the weights, so each projection is one
call where it can be, which reads the weights where they lie.
"""

from typing import Any

import torch
from torch import Tensor

from ...interop import processor
from ...interop.pytorch import counts_flops, define_operator, is_known
from ...routing.choice import Slots, refuse_first_bad_index
from ..activations import Activation
from ..quantized import kernels
from ..quantized.codes import Codes
from ..weights import LowRank, Weights, base_of

_MOST_TO_COPY = 1 << 18  # weights: about a core's own cache
_LEAST_TO_READ = 256  # numbers in a line of a matrix. Shorter ones cost more to find than to read.


def suits(slots: Slots, weights: Weights) -> bool:
    n_slots, first, down = slots.index.shape[0], weights.first(), weights.down
    if not n_slots or slots.index.dtype != torch.int64:
        return False
    (n_experts, out_dim, hidden), (_, width, dim) = down.shape, first.shape
    if n_slots * max(out_dim * hidden, width * dim) <= _MOST_TO_COPY:
        return slots.keep is None or not counts_flops()
    # An expert that several slots share is read for each. With this many, that's a quarter more.
    if n_slots > max(slots.k, n_experts // 2) or counts_flops():
        return False
    return all(isinstance(x, Codes) or _has_lines(x) for x in (base_of(first), base_of(down)))


def suits_compiler(slots: Slots, weights: Weights) -> bool:
    """It adds no condition on a size, for which a graph would have to be compiled again."""
    n_slots, stacks = slots.index.shape[0], (base_of(weights.first()), base_of(weights.down))
    if any(isinstance(stack, Codes) and stack.bits == 4 for stack in stacks):
        return False  # such a loop is hardly faster than torch's kernel, and slow to compile
    is_few = is_known(n_slots == slots.k) or is_known(n_slots <= weights.down.shape[0] // 2)
    return is_few and is_known(n_slots > 0) and slots.index.dtype == torch.int64


def _has_lines(stack: Tensor) -> bool:
    lines = stack if stack.is_contiguous() else stack.mT
    is_long = lines.is_contiguous() and lines.shape[2] >= _LEAST_TO_READ
    return is_long and stack.is_floating_point() and processor.has_bag_dots()


def run(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    (up, down, up_bias, down_bias), n_rows, k = weights, x.shape[0], slots.k
    keep, weight, is_compiling = slots.keep, slots.weight, torch.compiler.is_compiling()
    if is_compiling:
        index = torch.ops.flowroute.checked_index.default(slots.index, keep, k, down.shape[0])
    else:
        index = _checked_index(slots, down.shape[0])
    project = _fused if is_compiling else _project
    pre = x.repeat_interleave(k, 0) if up is None else project(x, up, index)
    hidden = activation.function(pre if up_bias is None else pre + up_bias.index_select(0, index))
    y = project(hidden, down, index)
    if down_bias is not None:
        y += down_bias.index_select(0, index)
    if is_narrow := x.itemsize < 4:
        y = y.float()
    if weight is None or weight.dtype != y.dtype or not weight.is_cpu:
        weight = y.new_ones(index.shape) if weight is None else weight.to(y)
    if keep is not None:  # a dropped slot's weight or row may be NaN
        y, weight = y.masked_fill(~keep[:, None], 0), weight.masked_fill(~keep, 0)
    y, weight = y.view(n_rows, k, -1), weight.reshape(n_rows, 1, k)
    out = (y * weight.mT).sum(1) if is_compiling else torch.bmm(weight, y).view(n_rows, -1)
    return out.to(x.dtype) if is_narrow else out


def _checked_index(slots: Slots, n_experts: int) -> Tensor:
    """Dropped slots go to the first expert."""
    index = slots.index if slots.keep is None else slots.index.masked_fill(~slots.keep, 0)
    numbers = index.tolist()
    if min(numbers) < 0 or max(numbers) >= n_experts:
        refuse_first_bad_index(slots, n_experts)
    return index


def _project(values: Tensor, stack: Any, index: Tensor) -> Tensor:
    """[n, b] -> [slots, a], by a stack [experts, a, b]. Each row serves slots / n slots."""
    (n, b), n_slots, a = values.shape, index.shape[0], stack.shape[1]
    if isinstance(stack, LowRank):
        low = _project(_project(values, stack.right, index), stack.left, index)
        return _project(values, stack.base, index).add_(low)
    if isinstance(stack, Codes):
        rows = values if n == n_slots else values.repeat_interleave(n_slots // n, 0)
        return kernels.project(rows, stack.mT, index.tolist(), [1] * n_slots)
    if n_slots * a * b <= _MOST_TO_COPY or not _has_lines(stack):
        copies = stack.index_select(0, index).reshape(n, -1, b).mT
        if values.itemsize > 2:
            return torch.bmm(values.unsqueeze(1), copies).view(n_slots, a)
        return torch.bmm(values.float().unsqueeze(1), copies.float()).view(-1, a).to(values.dtype)
    length = a if stack.is_contiguous() else b
    lines = (index[:, None] * length + torch.arange(length, device="cpu")).view(-1)
    if stack.is_contiguous():
        each = lines.shape[0] // n
        starts = torch.arange(0, lines.shape[0], each, device="cpu")
        bags = torch.arange(n, device="cpu")[:, None].expand(n, each).contiguous().view(-1)
        dots = processor.bag_dots(values.contiguous(), stack.view(-1, b), lines, starts, bags)
        return dots.view(n_slots, a)
    starts = torch.arange(0, lines.shape[0], b, device="cpu")
    factors = values.repeat_interleave(n_slots // n, 0).view(-1)
    return torch.embedding_bag(stack.mT.view(-1, a), lines, starts, False, 0, False, factors)[0]


def _fused(values: Tensor, stack: Any, index: Tensor) -> Tensor:
    """`_project` for a compiler, which makes one loop of it that copies nothing."""
    if isinstance(stack, LowRank):
        low = _fused(_fused(values, stack.right, index), stack.left, index)
        return _fused(values, stack.base, index) + low
    rows = values.repeat_interleave(index.shape[0] // values.shape[0], 0)[:, None]
    if isinstance(stack, Codes):
        return kernels.fused(rows, stack, index)[:, 0]
    wide = torch.promote_types(values.dtype, torch.float32)
    return torch.mul(rows.to(wide), stack[index]).sum(2).to(values.dtype)


def _real_checked_index(index: Tensor, keep: Tensor | None, k: int, n_experts: int) -> Tensor:
    return _checked_index(Slots(index, None, keep, k, (len(index) // k,)), n_experts).clone()


define_operator(
    "checked_index",
    "(Tensor index, Tensor? keep, int k, int n_experts) -> Tensor",
    _real_checked_index,
    lambda index, *_: index.new_empty(index.shape),
)
