"""Clipping gradients that lie on different meshes."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..errors import FlowError, require_number


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, but the gradients may be on different meshes.

    It returns the norm of the whole model's gradient before clipping, as a plain tensor that is
    the same on every rank. Every rank must call it.

    >>> layer = nn.Linear(1, 1)
    >>> layer.weight.grad, layer.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    >>> clip_grad_norm_(layer.parameters(), max_norm=1.0), layer.bias.grad
    (tensor(5.), tensor([0.8000]))
    """
    limit = math.inf if max_norm == math.inf else require_number(max_norm, "max_norm")
    order = (
        math.inf
        if norm_type in ("inf", math.inf)
        else require_number(norm_type, "norm_type", above=0)
    )
    if isinstance(parameters, nn.Module):
        raise FlowError("`parameters` is a module. Pass model.parameters().")
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    by_layout: dict[Any, list[Tensor]] = {}
    for grad in (p.grad for p in parameters if p.grad is not None):
        if isinstance(grad, DTensor):
            by_layout.setdefault((grad.device_mesh, _split_dims(grad)), []).append(grad.to_local())
        else:
            by_layout.setdefault((), []).append(grad)
    if not by_layout:
        return torch.zeros((), device=parameters[0].device if parameters else None)

    norms = [_norm(parts, order, *layout) for layout, parts in by_layout.items()]
    total: Tensor = torch.linalg.vector_norm(
        torch.stack([x.to(norms[0].device) for x in norms]), order
    )
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm is {float(total)}, so they can't be clipped.")
    if limit < math.inf:
        factor = (limit / (total + 1e-6)).clamp(max=1)
        factor_on = functools.cache(factor.to)
        for parts in by_layout.values():
            for part in parts:
                part.mul_(factor_on(part.device))
    return total


def _split_dims(grad: DTensor) -> tuple[int, ...]:
    if any(placement.is_partial() for placement in grad.placements):
        raise FlowError(
            "A gradient is a partial sum, whose parts' norms say nothing of its own. Redistribute "
            "it to its parameter's placements first."
        )
    return tuple(dim for dim, p in enumerate(grad.placements) if not p.is_replicate())


def _norm(
    parts: list[Tensor], order: float, mesh: Any = None, dims: tuple[int, ...] = ()
) -> Tensor:
    """The norm of these tensors and of their other parts along `dims` of the mesh."""
    wide = functools.reduce(torch.promote_types, {x.dtype for x in parts}, torch.float32)
    # A shard may be empty, and the largest of nothing is an error.
    norms = [
        torch.linalg.vector_norm(x, order, dtype=torch.promote_types(x.dtype, torch.float32))
        for x in parts
        if x.numel()
    ]
    norms.append(parts[0].new_zeros((), dtype=wide.to_real()))
    norm: Tensor = torch.linalg.vector_norm(torch.stack([x.to(norms[-1]) for x in norms]), order)
    for dim in dims:  # gathered, since the largest over ranks may or may not see a NaN
        norm = norm.to(mesh.device_type).reshape(1)
        gathered = [torch.empty_like(norm) for _ in range(mesh.size(dim))]
        dist.all_gather(gathered, norm, mesh.get_group(dim))
        norm = torch.linalg.vector_norm(torch.cat(gathered), order)
    return norm
