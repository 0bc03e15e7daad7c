"""Having the backward pass of an output also go through a loss."""

from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, kind_of
from .streams import flatten, unflatten


def attach(loss: Tensor, output: Any) -> Any:
    if not loss.requires_grad or not torch.is_grad_enabled():
        return output
    leaves, structure = flatten(output)
    carriers = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
    if not carriers:
        raise FlowError(
            f"The output is {kind_of(output)} with no tensor that requires gradients, so no "
            "backward pass would reach the loss. Pass what the model returned."
        )
    for i, copy in zip(carriers, _Attach.apply(loss, *[leaves[i] for i in carriers]), strict=True):
        leaves[i] = copy
    return unflatten(leaves, structure)


class _Attach(torch.autograd.Function):
    """Copies the tensors. A gradient for any of them gives the loss a gradient of 1, once."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.one = torch.ones_like(loss)
        return tuple(x.clone() for x in tensors)  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.one, *grads
