"""Whether a rewrite has left the outputs as they were."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, kind_of
from ..flow.shapes.model_copy import attributes_of
from ..routing.streams import flatten, leaves_like, path_to

# Rewrites reorder sums, so equal does not mean identical.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DEEPEST_OBJECT = 4


def require_same(before: Any, after: Any, tolerance: float | None) -> None:
    for fault in _faults(before, after, tolerance, "output", _DEEPEST_OBJECT):
        raise FlowError(
            f"The outputs changed, so nothing was rewritten: {fault}. Correct the replacement, or "
            "raise `tolerance`. If the flow draws random numbers, call .eval() first."
        )


def _faults(
    before: Any, after: Any, tolerance: float | None, name: str, depth: int
) -> Iterator[str]:
    leaves, structure = flatten(before)
    others = leaves_like(structure, after)
    if others is None:
        yield f"{name} has another structure"
    for position, (old, new) in enumerate(zip(leaves, others or [], strict=False)):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            fault = _difference(old.detach(), new.detach(), tolerance)
        elif type(old) is not type(new) or (isinstance(old, (int, float, str)) and old != new):
            fault = f"was {kind_of(old)}, and is another"
        else:  # an object, such as a dataclass, may hold tensors
            where = f"{name}{path_to(before, position)}"
            inner = [{} if callable(x) else attributes_of(x) for x in (old, new)]
            yield from _faults(inner[0], inner[1], tolerance, where, depth - 1) if depth else ()
            continue
        if fault:
            yield f"{name}{path_to(before, position)} {fault}"


def _difference(old: Tensor, new: Tensor, tolerance: float | None) -> str | None:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return f"was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
    if not (old.is_floating_point() or old.is_complex()):
        return None if torch.equal(old, new) else "has other values"
    share, size = _TOLERANCES.get(old.real.dtype, 0) if tolerance is None else tolerance, _size(old)
    if torch.allclose(new, old, rtol=share, atol=share * size, equal_nan=True):
        return None
    return f"moved by {float((new - old).abs().max()):.3g}, among values of up to {size:.3g}"


def _size(values: Tensor) -> float:
    """The largest of them, but for those far above the rest, such as the -1e9 of a mask."""
    sizes = values.abs().flatten().double()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return 0.0
    quartile = sizes.kthvalue(len(sizes) // 4 + 1).values
    return float(sizes[sizes <= 1e3 * quartile].max())
