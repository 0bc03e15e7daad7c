"""What `GroupedMLP` and `GroupedLinear` share: stacked weights, and the choice of a path for them.

Every path is `run(x, slots, weights, activation)`, from [rows, dim] to [rows, out_dim]. `x` and
the weights have one type, except on the plain path, which leaves autocast on. No path sees a zero
expert: its slots are dropped there, and added to the result here.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._modules import like_linear_
from ..errors import FlowError, require_size, shape_or_kind
from ..interop.dynamo import compiled_by_structure, refuse_jit_trace
from ..interop.pytorch import (
    autocast_dtype,
    counts_flops,
    is_any_autocast_on,
    is_dtensor,
    is_exporting,
    is_exporting_to_onnx,
    is_fake,
    is_fsdp_managed,
    is_surely,
    is_vmapped,
    needs_plain_operators,
    shallow_copy,
    without_autocast,
)
from ..interop.transformers import FillsMissing
from ..routing import dispatch
from ..routing.branches import StackedBranches
from ..routing.choice import Routing, Slots, read_slots, refuse_first_bad_index
from . import operators, plain, sorting
from .activations import Activation, Backend
from .cpu import by_slot, methods
from .cuda import grouped_mm
from .cuda.grouped_mm import ALIGN
from .quantized.codes import Codes
from .weights import Weights, base_of, opened

Path = Callable[[Tensor, Slots, Weights, Activation], Tensor]
NARROW = (torch.bfloat16, torch.float16)  # experts of these types take float32 too
_MOST_EXPERTS = 1023  # one CUDA block prepares all the groups


class StackedExperts(StackedBranches, FillsMissing):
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
        return self._forward(self._weights(), x, index, weight, keep)

    def _forward(
        self,
        weights: Weights,
        x: Tensor,
        index: Tensor,
        weight: Tensor | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        refuse_jit_trace("each row")
        if type(weights.down) is not nn.Parameter or type(weights.first()) is not nn.Parameter:
            weights = weights.map(opened)
        if not self.zero_experts:
            return self._run(x, index, weight, keep, weights)
        check_shape(x, weights.first().shape[2])
        slots = slots_of(x, index, weight, keep, len(self))
        return _run_with_zero_experts(self._run, x, slots, weights, self.zero_experts)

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


def run_with(experts: StackedExperts, weights: Weights, /, *args: Any, **kwargs: Any) -> Tensor:
    """What `forward` would give for these arguments, with other weights."""
    return experts._forward(weights, *args, **kwargs)


def set_sharded_runner(experts: StackedExperts, runner: Callable[..., Tensor]) -> None:
    """Have `forward` call `runner` with its arguments, the weights and the activation."""
    experts._run_sharded = runner


def is_sharded(module: nn.Module) -> bool:
    return isinstance(module, StackedExperts) and module._run_sharded is not None


def require_float(dtype: object) -> None:
    if isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        raise FlowError(f"dtype is {dtype}, in which experts can't learn. Pass a float type.")


def _run_with_zero_experts(
    run_others: Callable[..., Tensor], x: Tensor, slots: Slots, weights: Weights, n_zero: int
) -> Tensor:
    """[*rows, dim] -> the same. `run_others` takes the arguments of `forward`, and `weights`."""
    n_experts, n_rows = weights.down.shape[0], math.prod(slots.row_shape)
    n_choices, flat = n_experts + n_zero, x.reshape(n_rows, x.shape[-1])
    bins = dispatch.bins_of(slots.index, slots.keep, n_choices).reshape(n_rows, slots.k)
    is_zero = (bins >= n_experts) & (bins < n_choices)
    weight = None if slots.weight is None else slots.weight.reshape(bins.shape)
    try:
        out = run_others(flat, bins, weight, (bins <= n_choices) & ~is_zero, weights)
    except FlowError:
        # The paths find a bad index, on all ranks at once, but would miscount the choices.
        has_no_values = torch.compiler.is_compiling() or is_fake(bins) or bins.is_meta
        if has_no_values or is_vmapped(bins) or not ((bins < 0) | (bins == n_choices)).any():
            raise
        out = None
    if out is None:
        refuse_first_bad_index(slots, n_choices)

    # Masks and not products with zero, since a dropped slot's weight or row may be NaN.
    is_zero = is_zero.to(x.device)
    shares = is_zero if weight is None else weight.to(x.device).masked_fill(~is_zero, 0)
    passed = flat.masked_fill(~is_zero.any(1, keepdim=True), 0)
    out = (out + passed * shares.sum(1, keepdim=True)).to(out.dtype)
    return out if x.ndim == 2 else out.reshape(x.shape)


def run_experts(x: Tensor, slots: Slots, weights: Weights, activation: Activation) -> Tensor:
    """[*rows, dim] -> [*rows, out_dim]: for each row, the weighted sum of its experts."""
    autocast = autocast_dtype(x.device.type) if is_any_autocast_on() else None
    if x.dtype != weights.down.dtype and autocast is None:
        return run_experts(x.to(weights.down.dtype), slots, weights, activation).to(x.dtype)
    flat = x if x.ndim == 2 else x.reshape(math.prod(slots.row_shape), x.shape[-1])
    dtype = _under(autocast, x.dtype)
    path = _pick_path(flat, slots, weights, activation, dtype)
    if path is plain.run or autocast is None:
        out = path(flat, slots, weights, activation)
    else:
        flat, weights = flat.to(dtype), weights.map(lambda stack: stack.to(dtype))
        with without_autocast(x.device.type):
            out = path(flat, slots, weights, activation)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], out.shape[1])


def _pick_path(
    x: Tensor, slots: Slots, weights: Weights, activation: Activation, dtype: torch.dtype
) -> Path:
    if activation.recompute is None or activation.post_norm is not None or needs_plain_operators():
        return plain.run
    if activation.backend == "triton":
        if weights.has_stand_in():
            raise FlowError(
                "backend='triton' has no kernel for quantized experts or for `route_lora`. Use "
                "backend='torch'."
            )
        if counts_flops() or is_exporting_to_onnx():
            return plain.run
        if not (is_exporting() or is_fake(x) or _are_ordinary(x, weights)):
            raise FlowError(
                "backend='triton' takes ordinary tensors, but the input or a weight is of a "
                "subclass. Use backend='torch'."
            )
        if sorting.spares_dropped_slots(x, slots, weights):
            return functools.partial(sorting.run_kept, operators.run)
        return operators.run
    # An exported program has only ATen's operators, so that it loads without flowroute.
    if is_exporting() or not _are_ordinary(x, weights):
        return plain.run
    if suits_grouped_mm(x, weights, dtype) and not counts_flops():
        return grouped_mm.run if slots.counts is None or any(slots.counts.per_branch) else plain.run
    if not (x.is_cpu and slots.index.is_cpu):
        return plain.run
    if not torch.compiler.is_compiling():
        return methods.run
    if not torch.is_grad_enabled() and by_slot.suits_compiler(slots, weights):
        return by_slot.run
    return plain.run if activation.name is None else operators.run  # the CPU path, as an operator


def _are_ordinary(x: Tensor, weights: Weights) -> bool:
    """A subclass, such as a weight of torchao's, may have no more than the plain operators."""
    for tensor in (x, *weights):
        if tensor is not None and type(base_of(tensor)) not in (Tensor, nn.Parameter, Codes):
            return False
    return True


def slots_of(
    x: Tensor, index: Tensor, weight: Tensor | None, keep: Tensor | None, n_experts: int
) -> Slots:
    """The slots in the arguments of `GroupedMLP.forward`.

    A switch has read its routing already, and passes [T, k] tensors. Hooks, checkpoints and FSDP
    must see those as tensors, and may replace them, so their shapes are compared and no more.
    """
    if (
        isinstance(index, Tensor)
        and index.dtype == torch.int64
        and x.ndim == index.ndim == 2
        and index.shape[0] == x.shape[0]
        and index.shape[1] > 0
        and (weight is None or (_is_like(weight, index) and weight.is_floating_point()))
        and (keep is None or (_is_like(keep, index) and keep.dtype == torch.bool))
    ):
        weight = None if weight is None else weight.reshape(-1)
        keep = None if keep is None else keep.reshape(-1)
        return Slots(index.reshape(-1), weight, keep, index.shape[1], (x.shape[0],))
    return read_slots(Routing(index, weight, keep), tuple(x.shape[:-1]), n_experts)


def _is_like(field: object, index: Tensor) -> bool:
    return isinstance(field, Tensor) and field.shape == index.shape and field.device == index.device


def working_dtype(x: Tensor) -> torch.dtype:
    """The type that the experts return."""
    return _under(autocast_dtype(x.device.type), x.dtype)


def _under(autocast: torch.dtype | None, dtype: torch.dtype) -> torch.dtype:
    return dtype if autocast is None or dtype == torch.float64 else autocast


def check_shape(x: object, dim: int) -> None:
    if not isinstance(x, Tensor) or x.ndim == 0 or x.shape[-1] != dim:
        found = shape_or_kind(x)
        raise FlowError(f"The experts got {found}. Pass a tensor of shape [*rows, {dim}].")


def check_input(x: Tensor, first: Tensor) -> None:
    """Refuse an input that does not suit the projection that gets it."""
    check_shape(x, first.shape[2])
    cast = x.dtype != first.dtype and torch.float64 not in (x.dtype, first.dtype)
    cast = cast and x.is_floating_point() and autocast_dtype(x.device.type) is not None
    cast = cast or (x.dtype == torch.float32 and first.dtype in NARROW)
    if x.device != first.device or (x.dtype != first.dtype and not cast):
        raise FlowError(
            f"The experts are {first.dtype} on {first.device}, but their input is {x.dtype} on "
            f"{x.device}. Convert one of them with .to()."
        )


def suits_grouped_mm(x: Tensor, weights: Weights, dtype: torch.dtype) -> bool:
    """Whether the operator takes these in the working `dtype`, and reads nothing to the host."""
    if not has_kernel(x.device, dtype):
        return False
    (n_experts, out_dim, hidden), first = weights.down.shape, weights.first()
    return (
        n_experts <= _MOST_EXPERTS
        and first.shape[2] % ALIGN == hidden % ALIGN == out_dim % ALIGN == 0
        and is_surely(x.shape[0] > 0)
        and _is_aligned(first)
        and _is_aligned(weights.down)
    )


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Anywhere else torch reads the ends and loops over the groups, as our plain path does.

    On Windows it is built without the kernel, yet calls it on these GPUs, and raises an error.
    """
    if device.type != "cuda" or dtype != torch.bfloat16 or torch.version.hip:
        return False
    return torch.cuda.get_device_properties(device).major in (9, 10) and sys.platform != "win32"


def _is_aligned(stack: Any) -> bool:
    stack = base_of(stack)  # the factors of a low-rank sum are padded and copied
    if isinstance(stack, Codes) or not (stack.is_contiguous() or stack.mT.is_contiguous()):
        return False
    return torch.compiler.is_compiling() or is_fake(stack) or stack.data_ptr() % 16 == 0
