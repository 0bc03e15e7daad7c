"""What `GroupedMLP` and `GroupedLinear` share: stacked weights, and the call that runs them."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from .._modules import like_linear_
from ..errors import FlowError, require_size
from ..interop.dynamo import compiled_by_structure, refuse_jit_trace
from ..interop.pytorch import is_dtensor, is_fsdp_managed, shallow_copy
from ..interop.transformers import ResetsMissing
from ..routing.branches import StackedBranches
from . import zero
from .activations import Activation, Backend
from .plain import Weights
from .run import check_input, check_shape, run_experts, slots_of


class StackedExperts(StackedBranches, ResetsMissing):
    """A subclass implements `_names`, `_weights` and `_activation`."""

    # `expert_parallel` puts a function here that runs the experts on the ranks that hold them.
    _run_sharded: Callable[..., Tensor] | None = None
    # For pickles from before these were options
    backend: Backend = "auto"
    zero_experts: int = 0

    def __init__(self, n_experts: int, backend: Backend) -> None:
        super().__init__()
        self.n_experts = require_size(n_experts, "n_experts")
        self.backend = backend

    def _make_stacks(
        self,
        shapes: list[tuple[int, int, int]],
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """`shapes` are those of the projections."""
        self._activation()  # refuse a backend that can't run it
        require_float(dtype)
        with_biases = [*shapes, *(shape[:2] for shape in shapes)]
        for name, shape in zip(self._names(), with_biases, strict=True):
            wanted = bias or len(shape) == 3
            stack = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, stack)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert from the distribution of its own `nn.Linear`."""
        weights = self._weights()
        fan_ins = [weights.first().shape[2], weights.down.shape[2]]
        for stack, fan_in in zip(weights, fan_ins * 2, strict=True):
            if stack is not None:
                like_linear_(stack, fan_in)

    @compiled_by_structure
    def forward(
        self, x: Tensor, index: Tensor, weight: Tensor | None = None, keep: Tensor | None = None
    ) -> Tensor:
        """For each row of `x` [T, features], the weighted sum of its experts' outputs.

        The other arguments are [T, k], as in a `Routing`.
        """
        refuse_jit_trace("each row")
        weights = self._weights()
        if not self.zero_experts:
            return self._run(x, index, weight, keep, weights)
        check_shape(x, weights.first().shape[2])
        slots = slots_of(x, index, weight, keep, len(self))
        return zero.run(self._run, x, slots, weights, self.zero_experts)

    def _run(
        self, x: Tensor, index: Tensor, weight: Tensor | None, keep: Tensor | None, weights: Weights
    ) -> Tensor:
        activation = self._activation()
        if self._run_sharded is not None:
            return self._run_sharded(x, index, weight, keep, weights, activation)
        check_input(x, weights.first())
        slots = slots_of(x, index, weight, keep, weights.down.shape[0])
        return run_experts(x, slots, weights, activation)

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
        with_weights = [number for number in numbers if number < self.n_experts]
        if not with_weights:
            raise FlowError("Only zero experts would be left. Keep an expert that has weights.")
        experts = shallow_copy(self)
        experts.n_experts = len(with_weights)
        experts.zero_experts = len(numbers) - len(with_weights)
        for name, stack in stacks_of(self).items():
            setattr(experts, name, nn.Parameter(stack.detach()[with_weights], stack.requires_grad))
        if self._branch_names is not None:
            experts.name_branches(self._branch_names[number] for number in numbers)
        return experts

    def _names(self) -> tuple[str, ...]:
        """Of the projections, and then of their biases."""
        raise NotImplementedError

    def _weights(self) -> Weights:
        raise NotImplementedError

    def _activation(self) -> Activation:
        raise NotImplementedError

    def _whole_weights(self) -> Weights:
        weights = self._weights()
        if is_dtensor(weights.down):
            raise FlowError(
                "The experts are sharded, and no rank has them all. Load a checkpoint into an "
                "ordinary model first."
            )
        return weights

    def _backend_repr(self) -> str:
        return "" if self.backend == "auto" else f", backend={self.backend!r}"

    def __len__(self) -> int:
        return self.n_experts + self.zero_experts


def weights_of(experts: StackedExperts) -> Weights:
    return experts._weights()


def stacks_of(experts: StackedExperts) -> dict[str, nn.Parameter]:
    """The stacked weights and biases that it has, by name."""
    return {name: x for name in experts._names() if (x := getattr(experts, name)) is not None}


def set_sharded_runner(experts: StackedExperts, runner: Callable[..., Tensor]) -> None:
    """Have `forward` call `runner` with its arguments, the weights and the activation."""
    experts._run_sharded = runner


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, StackedExperts) and module._run_sharded is not None


def require_float(dtype: object) -> None:
    if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        raise FlowError(f"dtype is {dtype}, in which experts can't learn. Pass a float type.")
