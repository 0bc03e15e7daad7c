"""`GroupedLinear`: many linear layers of one shape, stacked."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of, require_size
from ..interop.pytorch import has_forward_hooks
from . import activations, mlps
from .activations import Activation, Backend
from .stacked import StackedExperts
from .weights import Weights


class GroupedLinear(StackedExperts):
    """`n_experts` linear layers in stacked weights. Pass it to a `Switch` as all of its branches.

    `weight` is [n_experts, out_features, in_features], and `bias` is [n_experts, out_features].
    The call and `backend` are as for `GroupedMLP`.

    >>> layers = GroupedLinear(8, 5, n_experts=4)
    >>> index, weight = torch.tensor([[0, 3], [1, 2], [3, 1]]), torch.full((3, 2), 0.5)
    >>> layers(torch.randn(3, 8), index, weight).shape
    torch.Size([3, 5])
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        n_experts: int,
        *,
        bias: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_experts, backend)
        self.in_features = require_size(in_features, "in_features")
        self.out_features = require_size(out_features, "out_features")
        shape = (self.n_experts, self.out_features, self.in_features)
        self._make_stacks([shape], bias, device, dtype)

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module]) -> Self:
        """Stack copies of `nn.Linear` layers."""
        layers: list[Any] = list(modules)
        if not layers:
            raise FlowError("There are no layers to stack. Pass at least one.")
        for number, layer in enumerate(layers):
            if type(layer) is not nn.Linear or any(has_forward_hooks(layer)):
                raise FlowError(
                    f"Layer {number} is {kind_of(layer)}, and only a plain nn.Linear without hooks "
                    "can be stacked. Pass the layers to a Switch as a list."
                )
            if mlps.layout_of([layer]) != mlps.layout_of(layers[:1]):
                raise FlowError(
                    f"Layers 0 and {number} differ in shape, type, device, bias or which weights "
                    "are frozen. Stack like ones, or pass these to a Switch as a list."
                )
        out_features, in_features = layers[0].weight.shape
        experts = cls(in_features, out_features, len(layers), device="meta")
        for name in experts._names():
            setattr(experts, name, mlps.over_experts([[layer] for layer in layers], name))
        return experts

    def to_modules(self) -> list[nn.Module]:
        """A copy of each expert as an `nn.Linear`."""
        weights = self._whole_weights()
        return [mlps.linear_at(weights.down, weights.down_bias, e) for e in range(self.n_experts)]

    def _activation(self) -> Activation:
        return activations.on_backend(activations.build("identity", False), self.backend)

    def _names(self) -> tuple[str, ...]:
        return "weight", "bias"

    def _weights(self) -> Weights:
        return Weights(None, self.weight, None, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        has_bias = self.bias is not None
        return f"{sizes}, n_experts={self.n_experts}, bias={has_bias}{self._backend_repr()}"
