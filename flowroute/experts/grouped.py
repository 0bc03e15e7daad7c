"""`GroupedMLP`: many MLPs of one shape, stacked."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import nn

from ..errors import FlowError, require_size
from ..interop.pytorch import tensor_tables
from . import activations, mlps
from .activations import Activation, Backend, Unary
from .stacked import StackedExperts
from .weights import Weights


class GroupedMLP(StackedExperts):
    """`n_experts` MLPs in stacked weights. Pass it to a `Switch` as all of its branches.

    A gated expert computes `down(activation(gate(x)) * up(x))`. With `gated=False` it computes
    `down(activation(up(x)))`.

    The weights are laid out as in `transformers`. `gate_up_proj` is [n_experts, 2 * hidden, dim],
    with the gate first. Without a gate, `up_proj` [n_experts, hidden, dim] takes its place.
    `down_proj` is [n_experts, out_dim, hidden], where `out_dim` is `dim` unless you pass it. Each
    bias has its weight's name plus `_bias`.

    `zero_experts` adds that many branches after the MLPs. They have no weights, and return their
    input. `len` counts them, and `n_experts` does not.

    `activation` is "silu", "gelu", "gelu_tanh", "relu" or "identity". Any other module or function
    works too, but is slower.

    `backend` is "torch" for torch's own kernels, "triton" for flowroute's CUDA kernels, or "auto",
    which is "torch" for now. It is an attribute too, and may be changed between calls.

    >>> experts = GroupedMLP(8, 16, n_experts=4)
    >>> index, weight = torch.tensor([[0, 3], [1, 2], [3, 1]]), torch.full((3, 2), 0.5)
    >>> experts(torch.randn(3, 8), index, weight).shape
    torch.Size([3, 8])
    """

    gate_up_proj: nn.Parameter
    up_proj: nn.Parameter
    down_proj: nn.Parameter

    def __init__(
        self,
        dim: int,
        hidden: int,
        n_experts: int,
        *,
        out_dim: int | None = None,
        zero_experts: int = 0,
        activation: str | Unary = "silu",
        gated: bool = True,
        bias: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(n_experts, backend)
        self.dim, self.hidden = require_size(dim, "dim"), require_size(hidden, "hidden")
        self.out_dim = self.dim if out_dim is None else require_size(out_dim, "out_dim")
        self.zero_experts = require_size(zero_experts, "zero_experts", at_least=0)
        if self.zero_experts and self.out_dim != self.dim:
            raise FlowError(
                f"A zero expert returns its input of width {self.dim}, but out_dim is "
                f"{self.out_dim}. Leave out `zero_experts` or `out_dim`."
            )
        self.gated = gated
        self.activation = activations.checked(activation)
        up_shape = (self.n_experts, self.hidden * (2 if gated else 1), self.dim)
        down_shape = (self.n_experts, self.out_dim, self.hidden)
        self._make_stacks([up_shape, down_shape], bias, device, dtype)

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module]) -> Self:
        """Stack copies of ordinary MLPs, and check that the result computes what they do.

        Each computes `down(activation(up(x)))` or `down(activation(gate(x)) * up(x))`, with linear
        layers of any names.
        """
        weights, activation, gated = mlps.stack(list(modules))
        (n_experts, out_dim, hidden), dim = weights.down.shape, weights.first().shape[2]
        kind: dict[str, Any] = {"activation": activation, "gated": gated, "device": "meta"}
        experts = cls(dim, hidden, n_experts, out_dim=out_dim, **kind)
        for name, parameter in zip(experts._names(), weights, strict=True):
            setattr(experts, name, parameter)
        return experts

    def to_modules(self) -> list[nn.Module]:
        """A copy of each expert as an ordinary module, in a form that `from_modules` takes.

        Each zero expert follows as an `nn.Identity`.
        """
        modules = mlps.unstack(self._whole_weights(), self.activation, self.gated)
        return modules + [nn.Identity() for _ in range(self.zero_experts)]

    def _activation(self) -> Activation:
        return activations.on_backend(activations.build(self.activation, self.gated), self.backend)

    def _names(self) -> tuple[str, ...]:
        up = "gate_up_proj" if self.gated else "up_proj"
        return up, "down_proj", f"{up}_bias", "down_proj_bias"

    def _weights(self) -> Weights:
        own = tensor_tables(self)[0]  # an attribute begins with a failed lookup, which is slow
        return Weights(*[own[x] if x in own else getattr(self, x) for x in self._names()])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"out_dim": state["dim"]} | state)  # older pickles lack it

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if isinstance(self.activation, str) else ""
        sizes = f"dim={self.dim}, hidden={self.hidden}, n_experts={self.n_experts}"
        sizes += "" if self.out_dim == self.dim else f", out_dim={self.out_dim}"
        sizes += f", zero_experts={self.zero_experts}" if self.zero_experts else ""
        return f"{sizes}{activation}, gated={self.gated}{self._backend_repr()}"
