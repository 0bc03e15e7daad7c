"""The stacked weights, as the paths get them.

A projection is a tensor, or one of two things that stand in for a frozen one: the `Codes` of a
quantized weight, or a `LowRank` sum. Those have its `shape`, `dtype`, `device`, `itemsize`, `mT`
and `to`. Only the functions that multiply by a projection tell the three apart.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .quantized.codes import Codes
from .quantized.weight import QuantizedWeight, codes_of


class LowRank:
    """`base + left @ right`, which is never computed."""

    def __init__(self, base: Any, left: Tensor, right: Tensor) -> None:
        self.base, self.left, self.right = base, left, right
        self.shape, self.dtype, self.device = base.shape, base.dtype, base.device
        self.itemsize = base.dtype.itemsize

    @property
    def mT(self) -> "LowRank":
        return LowRank(self.base.mT, self.right.mT, self.left.mT)

    def to(self, dtype: torch.dtype) -> "LowRank":
        return LowRank(self.base.to(dtype), self.left.to(dtype), self.right.to(dtype))


class Weights(NamedTuple):
    """Either projection may be a transposed view.

    A linear layer has no `up`, and the identity for its activation. Its input takes the place of
    the pre-activations, so the backward pass needs nothing else.
    """

    up: Tensor | None  # [experts, 2 * hidden if gated else hidden, dim]
    down: Tensor  # [experts, out_dim, hidden]
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def first(self) -> Tensor:
        """The projection that gets the input."""
        return self.down if self.up is None else self.up

    def saved_width(self) -> int:
        """Of the pre-activations that a fast path saves for each slot."""
        return 0 if self.up is None else self.up.shape[1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Weights":
        return Weights._make(None if stack is None else function(stack) for stack in self)

    def has_stand_in(self) -> bool:
        return not (isinstance(self.down, Tensor) and isinstance(self.first(), Tensor))


def opened(stack: Any) -> Any:
    """A module's own weight, as the paths take it."""
    return codes_of(stack) if type(stack) is QuantizedWeight else stack


def base_of(stack: Any) -> Any:
    return stack.base if isinstance(stack, LowRank) else stack


def flattened(weights: Weights) -> tuple[list[Any], list[int]]:
    """For autograd and for operators: tensors alone, and the numbers that `rebuilt` needs.

    The tensors are the four stacks, and then, with a stand-in, both factors of each projection.
    """
    if not weights.has_stand_in():
        return list(weights), []
    tensors, forms = [*weights, None, None, None, None], []
    for n in (0, 1):
        stack: Any = weights[n]
        if isinstance(stack, LowRank):
            stack, tensors[4 + 2 * n], tensors[5 + 2 * n] = stack.base, stack.left, stack.right
        tensors[n] = stack.stored if isinstance(stack, Codes) else stack
        forms += stack.form() if isinstance(stack, Codes) else [0] * 4
    return tensors, forms


def rebuilt(tensors: Sequence[Any], forms: Sequence[int], dtype: torch.dtype) -> Weights:
    stacks = list(tensors[:4])
    for n in (0, 1) if forms else ():
        outputs, inputs, block, flipped = forms[4 * n : 4 * n + 4]
        if outputs:
            stacks[n] = Codes(stacks[n], outputs, inputs, block, flipped, dtype)
        if tensors[4 + 2 * n] is not None:
            stacks[n] = LowRank(stacks[n], *tensors[4 + 2 * n : 6 + 2 * n])
    return Weights(*stacks)
