"""What this CPU can do, and torch's private kernels for it.

Each kernel has a test beside it that says whether to use it. The answers come from the processor
and from the results of one small call, never from a timing, so that runs repeat.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten, _mkldnn = torch.ops.aten, torch.ops.mkldnn


def _features() -> Any:
    return torch.cpu.get_capabilities()


def has_vector_kernels() -> bool:
    """Elsewhere, torch's kernels for packed weights work through one number at a time."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def has_matmul_for(dtype: torch.dtype) -> bool:
    """Whether this CPU has instructions for it. torch emulates the others, slowly."""
    if dtype.itemsize > 2:
        return True
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(_mkldnn, name)())


def onednn_beats_blas() -> bool:
    """In float32. MKL leaves the AVX-512 of an AMD processor unused, and oneDNN does not."""
    return _blas_wastes_avx512() and torch._C._get_mkldnn_enabled()


@functools.cache
def _blas_wastes_avx512() -> bool:
    is_amd = "AMD" in _features().get("cpu_name", "") and torch.backends.mkl.is_available()
    # oneDNN offers bfloat16 exactly where it may use AVX-512.
    return is_amd and has_matmul_for(torch.bfloat16) and hasattr(_mkldnn, "_linear_pointwise")


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, without a gradient."""
    return _mkldnn._linear_pointwise.default(left, right.mT, None, "none", [], "")  # type: ignore[no-any-return]


def bag_dots(rows: Tensor, table: Tensor, index: Tensor, starts: Tensor, bags: Tensor) -> Tensor:
    """`rows[bags[i]] . table[index[i]]` for each i, with no copy of either.

    `bags` rises, and `starts` says where each of its values begins, as for an `embedding_bag`.
    """
    dots = _aten._embedding_bag_per_sample_weights_backward.default
    return dots(rows, table, index, starts, bags, 0)  # type: ignore[no-any-return]


def has_bag_dots() -> bool:
    return hasattr(_aten, "_embedding_bag_per_sample_weights_backward")


def has_int8_products() -> bool:
    """Without VNNI, torch's product is either a plain loop, or saturates in 16 bits."""
    return _int8_products_are_exact() and torch._C._get_mkldnn_enabled()


@functools.cache
def _int8_products_are_exact() -> bool:
    if not (_features().get("avx512_vnni") and hasattr(torch, "_int_mm")):
        return False
    full = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    with torch.backends.mkldnn.flags(enabled=True, allow_tf32=None):
        return bool((int8_product(full, full.T) == 127 * 127 * 64).all())


def int8_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in int32."""
    return torch._int_mm(left, right)


def has_int8_weight_kernel() -> bool:
    return has_vector_kernels() and hasattr(torch, "_weight_int8pack_mm")


def int8_weight_product(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """`rows @ codes.T * scales`, in bfloat16."""
    if codes.data_ptr() % 16:  # as in a mapped file. With AVX-512, that would end the process.
        codes = codes.clone()
    return torch._weight_int8pack_mm(rows, codes, scales)


def int4_block(pack: Callable[[Tensor, int], Tensor]) -> int | None:
    """The block size with which `pack` lays codes out for this CPU's 4-bit kernel, if any does."""
    names = "_convert_weight_to_int4pack_for_cpu", "_weight_int4pack_mm_for_cpu"
    if not (has_vector_kernels() and all(hasattr(torch, name) for name in names)):
        return None
    codes = (torch.arange(64 * 64, dtype=torch.int32, device="cpu") ** 2 % 251 % 16).view(64, 64)
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes, 1).view(-1)
    return next((n for n in (64, 32) if torch.equal(pack(codes, n).view(-1), theirs)), None)


def int4_weight_product(rows: Tensor, packed: Tensor, group: int, table: Tensor) -> Tensor:
    """`rows @ weights.T` in bfloat16, where a weight is `(code - 8) * table[0] + table[1]`."""
    return torch._weight_int4pack_mm_for_cpu(rows, packed, group, table)
