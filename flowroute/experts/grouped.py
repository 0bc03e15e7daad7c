"""`GroupedMLP`: many MLPs of one shape, stacked."""

from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor, nn

from .._frames import compiled_by_structure, refuse_jit_trace
from .._initial import like_linear_
from .._missing import ResetsMissing
from .._torch import is_dtensor, is_fsdp_managed, shallow_copy, tensor_tables
from ..errors import FlowError, require_size
from ..routing.branches import StackedBranches
from . import activations, mlps
from .activations import Activation, Backend, Unary
from .plain import Weights
from .run import check_input, run_experts, slots_of


class GroupedMLP(StackedBranches, ResetsMissing):
    """`n_experts` MLPs in stacked weights. Pass it to a `Switch` as all of its branches.

    A gated expert computes `down(activation(gate(x)) * up(x))`. With `gated=False` it computes
    `down(activation(up(x)))`.

    The weights are laid out as in `transformers`. `gate_up_proj` is [n_experts, 2 * hidden, dim],
    with the gate first. Without a gate, `up_proj` [n_experts, hidden, dim] takes its place.
    `down_proj` is [n_experts, dim, hidden]. Each bias has its weight's name plus `_bias`.

    `activation` is "silu", "gelu", "gelu_tanh" or "relu". Any other module or function works too,
    but is slower.

    `backend` is "torch" for torch's own kernels, "triton" for flowroute's CUDA kernels, or "auto",
    which is "torch" for now. It is an attribute too, and may be changed between calls.

    >>> experts = GroupedMLP(8, 16, n_experts=4)
    >>> index, weight = torch.tensor([[0, 3], [1, 2], [3, 1]]), torch.full((3, 2), 0.5)
    >>> experts(torch.randn(3, 8), index, weight).shape
    torch.Size([3, 8])
    """

    # `expert_parallel` puts a function here that runs the experts on the ranks that hold them.
    _run_sharded: Callable[..., Tensor] | None = None
    backend: Backend = "auto"  # for pickles from before it was an option

    def __init__(
        self,
        dim: int,
        hidden: int,
        n_experts: int,
        *,
        activation: str | Unary = "silu",
        gated: bool = True,
        bias: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.hidden = require_size(dim, "dim"), require_size(hidden, "hidden")
        self.n_experts = require_size(n_experts, "n_experts")
        self.gated = gated
        self.activation = activations.checked(activation)
        self.backend = backend
        self._activation()  # refuse a backend that can't run it
        require_float(dtype)
        up_shape = (self.n_experts, self.hidden * (2 if gated else 1), self.dim)
        down_shape = (self.n_experts, self.dim, self.hidden)
        shapes = (up_shape, down_shape, up_shape[:2], down_shape[:2])
        for name, shape in zip(self._names(), shapes, strict=True):
            wanted = bias or len(shape) == 3
            stack = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, stack)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert from the distribution of its own `nn.Linear`."""
        for stack, fan_in in zip(self._weights(), [self.dim, self.hidden] * 2, strict=True):
            if stack is not None:
                like_linear_(stack, fan_in)

    @compiled_by_structure
    def forward(
        self, x: Tensor, index: Tensor, weight: Tensor | None = None, keep: Tensor | None = None
    ) -> Tensor:
        """Map `x` [T, dim] to [T, dim]. The other arguments are [T, k], as in a `Routing`."""
        refuse_jit_trace("each row")
        weights, activation = self._weights(), self._activation()
        if self._run_sharded is not None:
            return self._run_sharded(x, index, weight, keep, weights, activation)
        check_input(x, weights.up)
        slots = slots_of(x, index, weight, keep, weights.up.shape[0])
        return run_experts(x, slots, weights, activation)

    @classmethod
    def from_modules(cls, modules: Iterable[nn.Module]) -> Self:
        """Stack copies of ordinary MLPs, and check that the result computes what they do.

        Each is an `nn.Sequential(Linear, activation, Linear)`, or a gated MLP with the layers
        `gate_proj`, `up_proj` and `down_proj`, or `w1`, `w3` and `w2`.
        """
        weights, activation, gated = mlps.stack(list(modules))
        n_experts, dim, hidden = weights.down.shape
        experts = cls(dim, hidden, n_experts, activation=activation, gated=gated, device="meta")
        for name, parameter in zip(experts._names(), weights, strict=True):
            setattr(experts, name, parameter)
        return experts

    def to_modules(self) -> list[nn.Module]:
        """A copy of each expert as an ordinary module, in a form that `from_modules` takes."""
        if is_dtensor(self._weights().down):
            raise FlowError(
                "The experts are sharded, and no rank has them all. Load a checkpoint into an "
                "ordinary model first."
            )
        return mlps.unstack(self._weights(), self.activation, self.gated)

    def require_resizable(self) -> None:
        stacks = stacks_of(self)
        if is_sharded(self) or is_fsdp_managed(self) or any(map(is_dtensor, stacks.values())):
            raise FlowError("Its experts are sharded. Remove experts before you shard the model.")
        own = dict([*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)])
        if own.keys() != stacks.keys() or any(type(x) is not nn.Parameter for x in own.values()):
            raise FlowError(
                "Its experts have other tensors than their plain stacked weights. Merge or remove "
                "any adapter, parametrization or quantization first."
            )

    def only(self, numbers: list[int]) -> Self:
        self.require_resizable()
        experts = shallow_copy(self)
        experts.n_experts = len(numbers)
        for name, stack in stacks_of(self).items():
            setattr(experts, name, nn.Parameter(stack.detach()[numbers], stack.requires_grad))
        if self._branch_names is not None:
            experts.name_branches(self._branch_names[number] for number in numbers)
        return experts

    def _activation(self) -> Activation:
        return activations.on_backend(activations.build(self.activation, self.gated), self.backend)

    def _names(self) -> tuple[str, ...]:
        up = "gate_up_proj" if self.gated else "up_proj"
        return up, "down_proj", f"{up}_bias", "down_proj_bias"

    def _weights(self) -> Weights:
        own = tensor_tables(self)[0]  # an attribute begins with a failed lookup, which is slow
        return Weights(*[own[x] if x in own else getattr(self, x) for x in self._names()])

    def __len__(self) -> int:
        return self.n_experts

    def extra_repr(self) -> str:
        activation = f", activation={self.activation!r}" if isinstance(self.activation, str) else ""
        sizes = f"dim={self.dim}, hidden={self.hidden}, n_experts={self.n_experts}"
        backend = "" if self.backend == "auto" else f", backend={self.backend!r}"
        return f"{sizes}{activation}, gated={self.gated}{backend}"


def stacks_of(experts: GroupedMLP) -> dict[str, nn.Parameter]:
    """The stacked weights and biases that it has, by name."""
    return {name: x for name in experts._names() if (x := getattr(experts, name)) is not None}


def set_sharded_runner(experts: GroupedMLP, runner: Callable[..., Tensor]) -> None:
    """Have `forward` call `runner` with its arguments, the weights and the activation."""
    experts._run_sharded = runner


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, GroupedMLP) and module._run_sharded is not None


def require_float(dtype: object) -> None:
    if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        raise FlowError(f"dtype is {dtype}, in which experts can't learn. Pass a float type.")
