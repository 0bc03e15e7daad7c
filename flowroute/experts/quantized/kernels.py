"""Products with quantized matrices. The device, the CPU and the number of rows pick the kernel.

Every kernel works row by row, so one row's values never reach another, not even through a scale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...interop import processor
from ...interop.pytorch import (
    autocast_dtype,
    counts_flops,
    define_operator,
    is_exporting,
    is_known,
    is_traced,
    needs_plain_operators,
    without_autocast,
)
from .codes import GROUP, Codes, Matrix, kernel_block, rotated

_ROWS_TO_UNPACK = {8: 16, 4: 32}  # by bits: with more, unpacking a matrix repays itself
_ROWS_TO_STAY_NARROW = 32  # with fewer, a product in bfloat16 costs more than it saves
_ROWS_TO_FUSE = 4  # a compiled loop reads the weights again for each row


class Rounded(NamedTuple):
    """Rows that are rotated, and rounded to 8 bits with a scale for each."""

    levels: Tensor
    scales: Tensor  # [rows, 1]

    def at(self, rows: Tensor) -> "Rounded":
        return Rounded(self.levels.index_select(0, rows), self.scales.index_select(0, rows))


def project(values: Tensor, codes: Codes, experts: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Each of these experts' rows of [rows, a], times its [a, b] of the stack. No gradient."""
    rows_each = values.shape[0] / len(sizes)
    if not codes.flipped:
        out = _backwards(_working(values), codes.matrices(experts), sizes)
    elif suit_integers(codes, rows_each):
        out = in_integers(rounded(values), codes, experts, sizes)
    else:
        kernel = _as_stored if _suit_as_stored(codes, rows_each) else _in_floats
        out = kernel(rotated(_working(values)), codes.matrices(experts), sizes)
    out = out if out.shape[1] == codes.shape[2] else out[:, : codes.shape[2]]
    return out if out.dtype == values.dtype else out.to(values.dtype)


def suit_integers(codes: Codes, rows_each: float) -> bool:
    if codes.device.type != "cpu" or counts_flops() or not processor.has_int8_products():
        return False
    return codes.bits == 8 or not _suit_as_stored(codes, rows_each)


def _suit_as_stored(codes: Codes, rows_each: float) -> bool:
    if codes.device.type != "cpu" or rows_each > _ROWS_TO_UNPACK[codes.bits] or counts_flops():
        return False
    return processor.has_int8_weight_kernel() if codes.bits == 8 else codes.block == kernel_block()


def _working(values: Tensor) -> Tensor:
    """In float32 or wider, unless bfloat16 is the faster. The sums would overflow float16."""
    is_narrow = values.dtype == torch.bfloat16 and values.shape[0] >= _ROWS_TO_STAY_NARROW
    if is_narrow and (not values.is_cpu or processor.has_matmul_for(torch.bfloat16)):
        return values
    return values.float() if values.itemsize < 4 else values


def rounded(values: Tensor) -> Rounded:
    values = rotated(_working(values))
    largest = values.abs()
    if values.itemsize == 2:  # as integers they have the same order, NaN last, and compare faster
        largest = largest.view(torch.int16)
    scales = largest.amax(1, keepdim=True).view(values.dtype).div_(126).clamp_min_(1e-30)
    return Rounded(values.div_(scales).round_().to(torch.int8), scales)


def in_integers(
    rows: Rounded, codes: Codes, experts: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    """As `project`, in the type of the rows' scales."""
    (levels, scales), matrices = rows, codes.matrices(experts)
    pairs = zip(levels.split_with_sizes(sizes), matrices, strict=True)
    if len(matrices) in (1, levels.shape[0]):  # the fewest calls
        out = _joined([processor.int8_product(a, b.levels()) for a, b in pairs]).to(scales.dtype)
        out *= matrices[0].scales if len(sizes) == 1 else torch.stack([x.scales for x in matrices])
    else:  # each result is converted while it is in the cache
        out = scales.new_empty((levels.shape[0], matrices[0].scales.shape[0]))
        for (part, matrix), into in zip(pairs, out.split_with_sizes(sizes), strict=True):
            into.copy_(processor.int8_product(part, matrix.levels())).mul_(matrix.scales)
    return out.mul_(scales)[:, : codes.outputs]


def _in_floats(values: Tensor, matrices: list[Matrix], sizes: Sequence[int]) -> Tensor:
    parts = zip(values.split(sizes), matrices, strict=True)
    return _joined([(part @ x.levels().to(part.dtype)).mul_(x.scales) for part, x in parts])


def _backwards(grad: Tensor, matrices: list[Matrix], sizes: Sequence[int]) -> Tensor:
    """The transposed product. Gradients are never rounded to 8 bits."""
    if extra := matrices[0].scales.shape[0] - grad.shape[1]:
        grad = functional.pad(grad, (0, extra))
    parts = zip(grad.split(sizes), matrices, strict=True)
    return rotated(_joined([(part * x.scales) @ x.levels().T.to(part.dtype) for part, x in parts]))


def _as_stored(values: Tensor, matrices: list[Matrix], sizes: Sequence[int]) -> Tensor:
    """These kernels unpack the weights as they go. They are very slow on any type but bfloat16."""
    results = []
    for part, (codes, scales, _, table) in zip(
        values.bfloat16().split(sizes), matrices, strict=True
    ):
        if table is None:
            results.append(processor.int8_weight_product(part, codes, scales))
        else:
            pairs = codes.view(scales.shape[0], -1)
            results.append(processor.int4_weight_product(part, pairs, GROUP, table))
    return _joined(results)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def fused(values: Tensor, codes: Codes, experts: Tensor | slice) -> Tensor:
    """For a compiler: [n, rows, inputs], times the 8-bit matrices of n experts.

    It makes one loop of this, which reads each level once and copies none.
    """
    levels, scales, *_ = codes.whole()
    sums = (rotated(values.float(), fuse=True)[:, :, None] * levels[experts][:, None]).sum(3)
    return (sums * scales[experts][:, None]).to(values.dtype)


def linear(x: Tensor, codes: Codes, expert: int, bias: Tensor | None) -> Tensor:
    """As `functional.linear` on [rows, a], with one matrix. Its gradient keeps only the codes."""
    if (cast := autocast_dtype(x.device.type)) is not None and x.dtype != torch.float64:
        x = x.to(cast)
    out = _linear(x, codes, expert)
    return out if bias is None else out + bias.to(out.dtype)


def _linear(x: Tensor, codes: Codes, expert: int) -> Tensor:
    if is_exporting() or needs_plain_operators():
        weight = codes.dequantized(expert)
        return x @ (weight if codes.flipped else weight.T)
    has_grad = x.requires_grad and torch.is_grad_enabled()
    if not (has_grad or is_traced(x) or x.is_meta):
        return _product(x, codes, expert)
    can_fuse = torch.compiler.is_compiling() and x.is_cpu and codes.bits == 8 and not codes.flipped
    if can_fuse and not has_grad and is_known(x.shape[0] <= _ROWS_TO_FUSE):
        return fused(x[None], codes, slice(expert, expert + 1))[0]
    return torch.ops.flowroute.quantized_linear.default(x, codes.stored, codes.form(), expert)  # type: ignore[no-any-return]


def _product(x: Tensor, codes: Codes, expert: int) -> Tensor:
    if not x.shape[0]:
        return x.new_empty((0, codes.shape[1]))
    with without_autocast(x.device.type):
        return project(x, codes.mT, [expert], [x.shape[0]]).contiguous()


def _real_linear(x: Tensor, stored: Tensor, form: list[int], expert: int) -> Tensor:
    return _product(x, Codes(stored, *form, x.dtype), expert)  # type: ignore[call-arg, arg-type]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, list[int], int], output: Tensor) -> None:
    _, stored, ctx.form, ctx.expert = inputs
    ctx.save_for_backward(stored)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    flipped, operator = [*ctx.form[:3], 1 - ctx.form[3]], torch.ops.flowroute.quantized_linear
    return operator.default(grad, *ctx.saved_tensors, flipped, ctx.expert), None, None, None


define_operator(
    "quantized_linear",
    "(Tensor x, Tensor stored, int[] form, int expert) -> Tensor",
    _real_linear,
    lambda x, stored, form, expert: x.new_empty((x.shape[0], form[form[3]])),
)
torch.library.register_autograd("flowroute::quantized_linear", _backward, setup_context=_save)
