"""The format of quantized matrices. `docs/reference/quantization.md` gives it byte by byte.

A matrix is [outputs, inputs]. Its inputs are padded to groups of 64, and each group is rotated by
a Hadamard matrix, as the rows that it multiplies will be. That changes no product, and spreads an
outlier over its group. What results is `levels * scales`: int8, and one scale for each output.

With 4 bits, the levels of a group are `(nibble - 8) * step + middle`, all whole numbers. So they
unpack to int8, for a product with many rows. A few rows multiply the nibbles as they are.

All that belongs to a matrix lies together in one tensor, so a file has one key for each weight,
and an expert that never runs is never read.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ...interop import processor
from ...interop.pytorch import is_traced, without_autocast

GROUP = 64
STORED_BLOCK = 64  # outputs whose nibbles are interleaved. In memory, the CPU's kernel decides.
_STORED_AS = {8: torch.int8, 4: torch.uint8}
_CHUNK = 1 << 19  # weights to encode at a time: about a core's own cache
_VIEWS = WeakIdKeyDictionary()  # by stored tensor, which views of its detached self don't hold


def _hadamard(device: torch.device | str) -> Tensor:
    """An entry is 1/8, and negative if its row and column share an odd number of bits."""
    numbers = torch.arange(GROUP, dtype=torch.int32, device=device)
    shared = numbers[:, None] & numbers
    for shift in (4, 2, 1):
        shared = shared ^ (shared >> shift)
    return 0.125 - 0.25 * (shared & 1).float()


_HADAMARD = _hadamard("cpu")


def rotated(values: Tensor, fuse: bool = False) -> Tensor:
    """[..., inputs] -> [..., padded inputs]. It is its own inverse. A compiler can `fuse` it."""
    if extra := -values.shape[-1] % GROUP:
        values = functional.pad(values, (0, extra))
    groups = values.reshape(-1, GROUP)
    matrix = (_hadamard(values.device) if is_traced(groups) else _HADAMARD).to(values)
    if fuse:
        return (groups[:, None] * matrix).sum(2).view(values.shape)
    return torch.mm(groups, matrix).view(values.shape)


class Matrix(NamedTuple):
    """Views of one matrix's bytes. With 4 bits, the outputs are padded too."""

    codes: Tensor  # int8 [outputs, inputs], or pairs of nibbles [blocks, inputs, block / 2]
    scales: Tensor  # bfloat16 [outputs]
    grids: Tensor | None = None  # int8 [2, groups, 1, outputs]: `step` and `middle`
    table: Tensor | None = None  # bfloat16 [groups, outputs, 2]: those times the scale

    def of(self, expert: int) -> "Matrix":
        return Matrix(*[None if part is None else part[expert] for part in self])  # type: ignore[arg-type]

    def levels(self) -> Tensor:
        """int8 [inputs, outputs]"""
        if self.grids is None:
            return self.codes.T
        (step, middle), nibbles = self.grids, _unpacked(self.codes).view(torch.int8)
        groups, lowest = nibbles.unflatten(0, (-1, GROUP)), middle.sub(step, alpha=8)  # may wrap
        return torch.addcmul(lowest, groups, step, out=groups).flatten(0, 1)


class Codes:
    """A stack of quantized matrices. To the paths, it stands in for [experts, outputs, inputs]."""

    def __init__(
        self,
        stored: Tensor,
        outputs: int,
        inputs: int,
        block: int,
        flipped: int,
        dtype: torch.dtype,
    ) -> None:
        """If `flipped`, it stands for [experts, inputs, outputs]."""
        self.stored, self.outputs, self.inputs, self.block = stored, outputs, inputs, block
        self.flipped, self.dtype, self.device = flipped, dtype, stored.device
        self.itemsize, self.bits = dtype.itemsize, bits_of(stored)
        n_experts = math.prod(stored.shape[: -2 if self.bits == 8 else -3])
        self.shape = (n_experts, inputs, outputs) if flipped else (n_experts, outputs, inputs)

    def form(self) -> list[int]:
        """What an operator is told beside `stored`."""
        return [self.outputs, self.inputs, self.block, self.flipped]

    @property
    def mT(self) -> "Codes":
        return Codes(
            self.stored, self.outputs, self.inputs, self.block, 1 - self.flipped, self.dtype
        )

    def to(self, dtype: torch.dtype) -> "Codes":
        return Codes(self.stored, self.outputs, self.inputs, self.block, self.flipped, dtype)

    def whole(self) -> Matrix:
        """With a first dimension for the experts."""
        flat = self.stored.detach().view(self.shape[0], -1)
        outputs, inputs = _padded(self.outputs, self.inputs, self.bits)
        end = outputs * inputs * self.bits // 8
        if self.bits == 8:
            codes, scales = flat[:, :end], flat[:, end:].view(torch.bfloat16)
            return Matrix(codes.unflatten(1, (outputs, inputs)), scales)
        n_groups = outputs * inputs // GROUP
        codes, scales, grids, table = flat.split([end, 2 * outputs, 2 * n_groups, 4 * n_groups], 1)
        return Matrix(
            codes.unflatten(1, (-1, inputs, self.block // 2)),
            scales.view(torch.bfloat16),
            grids.view(torch.int8).unflatten(1, (2, -1, 1, outputs)),
            table.view(torch.bfloat16).unflatten(1, (-1, outputs, 2)),
        )

    def matrices(self, experts: Iterable[int]) -> list[Matrix]:
        """The views are kept, since making them takes as long as a small product."""
        if (kept := _VIEWS.get(self.stored)) is None:
            kept = _VIEWS[self.stored] = list(map(self.whole().of, range(self.shape[0])))
        return [kept[expert] for expert in experts]

    def dequantized(self, expert: int) -> Tensor:
        """[outputs, inputs], in its float type."""
        matrix = self.whole().of(expert)  # not the kept views, since this may be traced
        return floats(matrix.levels().T, matrix.scales, self)[: self.outputs]


def floats(levels: Tensor, scales: Tensor, codes: Codes) -> Tensor:
    """The weights of some outputs, from their levels [..., padded inputs] and their scales."""
    wide = torch.promote_types(codes.dtype, torch.float32)
    with without_autocast(levels.device.type):
        return rotated(levels.to(wide) * scales[..., None])[..., : codes.inputs].to(codes.dtype)


def bits_of(stored: Tensor) -> int:
    return 8 if stored.dtype == torch.int8 else 4


def _padded(outputs: int, inputs: int, bits: int) -> tuple[int, int]:
    return outputs + (-outputs % STORED_BLOCK if bits == 4 else 0), inputs + -inputs % GROUP


def room_for(shape: Any, bits: int, device: torch.device | str) -> Tensor:
    """For [..., outputs, inputs]. Its shape is never that one, so no loader takes it for floats."""
    outputs, inputs = _padded(shape[-2], shape[-1], bits)
    per_output = inputs + 2 if bits == 8 else inputs // 2 + 6 * (inputs // GROUP) + 2
    last = (outputs, per_output) if bits == 8 else (outputs // GROUP, per_output, GROUP)
    return torch.empty((*shape[:-2], *last), dtype=_STORED_AS[bits], device=device)


@torch.no_grad()
def encode(weight: Tensor, bits: int) -> Tensor:
    """[..., outputs, inputs] in the stored format. No more than a chunk of it is ever copied."""
    stored, (outputs, inputs) = room_for(weight.shape, bits, weight.device), weight.shape[-2:]
    if weight.is_meta:
        return stored
    whole = Codes(stored, outputs, inputs, STORED_BLOCK, 0, weight.dtype).whole()
    chunk = max(_CHUNK // inputs // STORED_BLOCK, 1) * STORED_BLOCK
    with without_autocast(weight.device.type):
        for expert, matrix in enumerate(weight if weight.ndim == 3 else [weight]):
            into = whole.of(expert)
            for start in range(0, outputs, chunk):
                _encode_outputs(matrix[start : start + chunk], into, start)
    return stored


def _encode_outputs(weight: Tensor, into: Matrix, start: int) -> None:
    values = rotated(weight.float())
    if into.table is not None:
        values = functional.pad(values, (0, 0, 0, -len(values) % STORED_BLOCK))
    # Rounding the scale to bfloat16 adds less than 1 to a level, and half a step up to 8.
    most, span = 126 if into.table is None else 118, slice(start, start + len(values))
    into.scales[span] = (values.abs().amax(1) / most).clamp_min(1e-30)
    scales = into.scales[span, None].float()
    values /= scales
    if into.table is None or into.grids is None:
        into.codes[span] = values.round_()
        return
    groups = values.unflatten(1, (-1, GROUP))
    step, middle = _best_grid(groups)
    nibbles = _on_grid(groups, step, middle).add_(8).flatten(1)
    into.codes[start // STORED_BLOCK : span.stop // STORED_BLOCK] = packed(nibbles, STORED_BLOCK)
    into.grids[..., span] = torch.stack([step, middle]).permute(0, 2, 3, 1)
    into.table[:, span] = (torch.cat([step, middle], 2) * scales[..., None]).transpose(0, 1)


def _on_grid(groups: Tensor, step: Tensor, middle: Tensor) -> Tensor:
    return (groups - middle).div_(step).round_().clamp_(-8, 7)


def _best_grid(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The step and the middle of each group that leave the least squared error, of a few tried."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    widest = ((high - low) / 15).ceil_()
    best = [torch.ones_like(low), torch.zeros_like(low), torch.full_like(low, math.inf)]
    for narrower in (0, 1, 2):
        step = (widest - narrower).clamp_min_(1)
        for shift in (0.17, 0.5, 0.83):
            middle = ((high + low) / 2 + shift * step).round_()
            miss = _on_grid(groups, step, middle).mul_(step).add_(middle).sub_(groups)
            tried = step, middle, torch.linalg.vector_norm(miss, dim=2, keepdim=True)
            best = [x.where(tried[2] < best[2], old) for x, old in zip(tried, best, strict=True)]
    return best[0], best[1]


def packed(nibbles: Tensor, block: int) -> Tensor:
    """[outputs, inputs] -> [blocks, inputs, block / 2]. A block's first half is the low nibbles."""
    low, high = nibbles.to(torch.uint8).unflatten(0, (-1, 2, block // 2)).unbind(1)
    return torch.add(low, high, alpha=16).mT.contiguous()


def _unpacked(pairs: Tensor) -> Tensor:
    """The inverse of `packed`, but [inputs, outputs]."""
    table = pairs.view(-1, pairs.shape[2])
    unpacking: Any = _unpacking if is_traced(table) else _kept_unpacking
    lines, shifts = unpacking(*pairs.shape, pairs.device)
    twice = table.index_select(0, lines).view(pairs.shape[1], -1).view(torch.int32)
    return twice.bitwise_right_shift_(shifts).bitwise_and_(0x0F0F0F0F).view(torch.uint8)


def _unpacking(n_blocks: int, inputs: int, half: int, device: torch.device) -> list[Tensor]:
    """Where each half of a block is for each input, and the shift for each four of its bytes."""
    numbers = functools.partial(torch.arange, dtype=torch.int32, device=device)
    lines = numbers(inputs)[:, None] + numbers(2 * n_blocks) // 2 * inputs
    return [lines.view(-1), numbers(n_blocks * half // 2) // (half // 4) % 2 * 4]


_kept_unpacking = functools.lru_cache(8)(_unpacking)


@functools.cache
def kernel_block() -> int | None:
    """The block that this CPU's 4-bit kernel reads, or None if it has none."""
    return processor.int4_block(packed)


def in_blocks(codes: Codes, block: int) -> Tensor:
    """Its bytes with another block size. They are the same tensor if nothing changes."""
    if codes.bits == 8 or codes.block == block or codes.stored.is_meta:
        return codes.stored
    other = Codes(codes.stored.clone(), codes.outputs, codes.inputs, block, 0, codes.dtype)
    for old, new in zip(codes.whole().codes, other.whole().codes, strict=True):
        new.copy_(packed(_unpacked(old).T, block))
    return other.stored
