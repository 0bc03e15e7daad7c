"""Branches that got no rows, and keeping ranks in step when they choose different ones.

DDP waits for a gradient for every parameter. FSDP2 reduces whichever gradients a rank has, packed
into one buffer, so ranks with different sets add up unrelated numbers. Both are right when every
rank gives every parameter a gradient, so whatever a call left out is tied to its output and gets
zeros.
"""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._torch import is_dtensor, is_fsdp_unit, is_transformed
from ..errors import FlowError, kind_of
from .streams import flatten, tensors_in, unflatten

Idle = Literal["auto", "skip", "zero", "run"]


def skips_idle_branches(idle: Idle) -> bool:
    """Whether an idle branch is simply left out, of both passes."""
    return idle == "skip" or (idle == "auto" and not _is_distributed())


def runs_when_idle(branch: nn.Module, idle: Idle) -> bool:
    """Whether a branch with no rows is called all the same."""
    if idle == "auto" and _is_distributed():
        return any(_other_ranks_wait_for(module) for module in branch.modules())
    return idle == "run"


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _other_ranks_wait_for(module: nn.Module) -> bool:
    return (
        is_fsdp_unit(module)
        or isinstance(module, nn.SyncBatchNorm)
        or any(is_dtensor(parameter) for parameter in module.parameters(recurse=False))
        # DDP expects a sparse gradient from these, which only their own backward gives.
        or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse)
        # A nested switch whose author knows of collectives that we can't see.
        or getattr(module, "idle", None) == "run"
    )


def tie(output: Any, loose: Iterable[Any]) -> Any:
    """A copy of `output` whose backward pass gives zeros to every tensor in `loose`."""
    anchors = [
        tensor
        for value in loose
        for tensor in tensors_in(value)
        if tensor.requires_grad and not isinstance(tensor, nn.UninitializedParameter)
    ]
    if not anchors:
        return output
    leaves, structure = flatten(output)
    floats = [i for i, leaf in enumerate(leaves) if _can_have_gradient(leaf)]
    if not floats:
        _refuse_hidden_tensors(leaves)
        return output
    carriers = [leaves[i] for i in floats]
    if is_transformed():
        zero = sum(x.unsqueeze(0)[:0].sum().real.float() for x in (*carriers, *anchors))
        tied = [x + torch.as_tensor(zero).to(x) for x in carriers]
    else:
        tied = _Tie.apply(len(carriers), *carriers, *anchors)
    for i, tensor in zip(floats, tied, strict=True):
        leaves[i] = tensor
    return unflatten(leaves, structure)


def _can_have_gradient(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _refuse_hidden_tensors(leaves: list[Any]) -> None:
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, (Tensor, int, float, str)):
            raise FlowError(
                f"The branch returned {kind_of(leaf)}, which has no visible tensor to carry the "
                "zero gradients of idle branches. Return tensors, alone or in a tuple, list or "
                "dict, or pass idle='skip'."
            )


class _Tie(torch.autograd.Function):
    """Copies its first `n` tensors. One node for all, so that using any reaches the others."""

    @staticmethod
    def forward(ctx: Any, n: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.n = n
        # Parameters live on anyway. Of an activation, keep the shape and not the memory.
        ctx.anchors = [x if x.is_leaf or is_dtensor(x) else _hollow(x) for x in tensors[n:]]
        return tuple(x.clone() for x in tensors[:n])  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        zeros = [torch.zeros_like(x) if x.requires_grad else x for x in ctx.anchors]
        return None, *grads, *zeros

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in tangents[: ctx.n])


def _hollow(like: Tensor) -> Tensor:
    """Zeros shaped like a tensor, in the memory of one element."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
