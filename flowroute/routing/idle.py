"""Branches that got no rows, and keeping ranks in step when they choose different ones.

DDP waits for a gradient for every parameter. FSDP2 reduces whichever gradients a rank has, packed
into one buffer, so ranks with different sets add up unrelated numbers. Both are right when every
rank gives every parameter a gradient, so whatever a call left out is tied to its output and gets
zeros.
"""

from collections.abc import Sequence
from types import BuiltinFunctionType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .._callables import Function, reaches_parameters
from .._torch import (
    in_forward_ad,
    is_dtensor,
    is_fsdp_unit,
    is_transformed,
    modules_in,
    parameters_in,
    unwrap,
)
from ..errors import FlowError, kind_of
from .ranks import is_distributed
from .streams import flatten, leaves_like, tensors_in, unflatten

Idle = Literal["auto", "skip", "zero", "run"]


def skips_idle_branches(idle: Idle) -> bool:
    """Whether an idle branch is simply left out, of both passes."""
    return idle == "skip" or (idle == "auto" and not is_distributed())


def runs_when_idle(branch: nn.Module, idle: Idle) -> bool:
    """Whether a branch with no rows is called all the same."""
    if idle == "auto" and is_distributed():
        modules = list(branch.modules()) if torch.compiler.is_compiling() else modules_in(branch)
        return any(map(_other_ranks_wait_for, modules)) or any(
            type(x) is not nn.Parameter and is_dtensor(x) for x in parameters_in(modules)
        )
    return idle == "run"


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    if torch.compiler.is_compiling():
        return list(module.parameters())
    return parameters_in(modules_in(module))


def owed_to_router(router: Any, routing: Any, weight: Tensor | None) -> list[Any]:
    """What needs zeros if no gradient reaches a router through its weights, as in an argmax."""
    if not isinstance(router, nn.Module) or (weight is not None and weight.requires_grad):
        return []
    if not is_distributed():
        return []
    # Its losses may train it all the same, and a rank with no rows must join that backward pass.
    through = (
        [routing] if hasattr(unwrap(router), "losses") and runs_when_idle(router, "auto") else []
    )
    # A unit of FSDP has put its shards back by now, and no rank waits for a gradient of those.
    return [*(x for x in parameters_of(router) if not is_dtensor(x)), *through]


def stand_in(parameters: list[Tensor]) -> list[Tensor]:
    """What to tie in place of these, so that their zeros come at this point of the backward pass.

    DDP sends gradients as they come. Zeros that came earlier than a busy rank's gradients would
    overtake the collectives of the branches in between.
    """
    anchors = _trainable(parameters)
    if not anchors or is_transformed():
        return anchors
    return list(_attach([torch.empty(0, device=anchors[0].device)], anchors))


def _other_ranks_wait_for(module: nn.Module) -> bool:
    return (
        is_fsdp_unit(module)
        or isinstance(module, nn.SyncBatchNorm)
        # DDP expects a sparse gradient from these, which only their own backward gives.
        or (isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse)
        # A method or closure, whose parameters only its own backward pass can find.
        or (isinstance(module, Function) and _may_hide_parameters(module))
        # A nested switch whose author knows of collectives that we can't see.
        or module.__dict__.get("idle") == "run"
    )


def _may_hide_parameters(module: Function) -> bool:
    if hasattr(module, "module") or isinstance(module.function, BuiltinFunctionType):
        return False
    return torch.compiler.is_compiling() or reaches_parameters(module.function)


def tie(output: Any, idle_outputs: list[Any], loose: list[Any]) -> Any:
    """A copy of `output` whose backward pass gives zeros to the tensors in the other two."""
    if not idle_outputs and not loose:
        return output
    leaves, structure = flatten(output)
    # Where an idle branch's output matches ours, it gets zeros for just the parts that the loss
    # uses, as it gets gradients for just those on a rank where it is busy.
    twins = [leaves_like(structure, idle_output) for idle_output in idle_outputs]
    loose = [*loose, *(x for x, twin in zip(idle_outputs, twins, strict=True) if twin is None)]
    for i, leaf in enumerate(leaves):
        anchors = _trainable([twin[i] for twin in twins if twin is not None])
        if anchors and _can_have_gradient(leaf):
            (leaves[i],) = _attach([leaf], anchors)
        else:
            loose += anchors

    anchors = _trainable(loose)
    floats = [i for i, leaf in enumerate(leaves) if _can_have_gradient(leaf)]
    # What a branch has detached stays detached, if anything else can carry the zeros.
    carriers = [i for i in floats if leaves[i].requires_grad] or floats
    if anchors and carriers:
        for i, tied in zip(carriers, _attach([leaves[i] for i in carriers], anchors), strict=True):
            leaves[i] = tied
    elif anchors:
        _refuse_hidden_tensors(leaves)
    return unflatten(leaves, structure)


def _trainable(values: list[Any]) -> list[Tensor]:
    return [
        tensor
        for value in values
        if type(value) is not dict or value
        for tensor in ([value] if isinstance(value, Tensor) else tensors_in(value))
        if tensor.requires_grad and not isinstance(tensor, nn.UninitializedParameter)
    ]


def _attach(carriers: list[Tensor], anchors: list[Tensor]) -> Sequence[Tensor]:
    if not is_transformed():
        return _Tie.apply(len(carriers), *carriers, *anchors)  # type: ignore[no-any-return]
    zero = torch.stack([x.unsqueeze(0)[:0].sum().real.to(carriers[0]) for x in anchors]).sum()
    return [x + zero.to(x) for x in carriers]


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
    """Copies its first `n` tensors. A gradient for any of them gives zeros to the rest."""

    @staticmethod
    def forward(ctx: Any, n: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.blanks = [_hollow(x) for x in tensors[:n]] if in_forward_ad() else []
        ctx.set_materialize_grads(False)  # zeros for an unused output could meet an inf upstream
        # Parameters live on anyway. Of an activation, keep the shape and not the memory.
        ctx.anchors = [x if x.is_leaf or is_dtensor(x) else _hollow(x) for x in tensors[n:]]
        return tuple(x.clone() for x in tensors[:n])  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (1 + len(grads) + len(ctx.anchors))
        zeros = [torch.zeros_like(x) if x.requires_grad else x for x in ctx.anchors]
        return None, *grads, *zeros

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        pairs = zip(tangents, ctx.blanks, strict=False)
        return tuple((blank if x is None else x).clone() for x, blank in pairs)


def _hollow(like: Tensor) -> Tensor:
    """Zeros shaped like a tensor, in the memory of one element."""
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
