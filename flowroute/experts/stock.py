"""The stacked experts of a `transformers` model, run on flowroute's paths as they stand."""

import functools
import sys
from typing import Any

from torch import Tensor, nn

from ..errors import FlowError
from ..interop.dynamo import refuse_jit_trace
from ..interop.mixtures import slots_in
from ..interop.pytorch import autocast_dtype
from . import activations
from .activations import Activation, Backend
from .stacked import check_input, run_experts, slots_of
from .weights import Weights, opened

# transformers' own classes for the activations that have names here
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def is_known(module: nn.Module) -> bool:
    """Whether it has the description that transformers gives its experts' implementations."""
    state = vars(module)
    return "has_gate" in state and "is_transposed" in state and hasattr(module, "down_proj")


def forward(backend: Backend, experts: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """Pickles name this function. Each family has names of its own for the three arguments."""
    return run_with(backend, experts, weights_of(experts), *slots_in(args, kwargs))


def run_with(
    backend: Backend,
    experts: Any,
    weights: Weights,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    refuse_jit_trace("each row")
    # Under transformers' expert parallelism, one past the last expert marks another rank's slot.
    n_experts, sharded = weights.down.shape[0], getattr(experts, "_is_expert_parallel", True)
    keep = top_k_index != n_experts if sharded else None
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if has_norm and backend == "triton":
        raise FlowError(
            "backend='triton' has no kernel for a norm after each expert. Use backend='torch'."
        )
    activation = activations.on_backend(_activation(experts), backend)
    if has_norm:
        activation = activation._replace(post_norm=experts._apply_post_expert_norm)
    x = hidden_states
    if x.dtype != weights.down.dtype and _is_cast_by_hand(x, weights.first()):
        x = x.to(weights.down.dtype)  # as their grouped_mm does
    check_input(x, weights.first())
    slots = slots_of(x, top_k_index, top_k_weights, keep, n_experts)
    return run_experts(x, slots, weights, activation).to(hidden_states.dtype)


def _is_cast_by_hand(x: Tensor, up: Tensor) -> bool:
    are_floats = x.is_floating_point() and up.dtype.is_floating_point
    return are_floats and autocast_dtype(x.device.type) is None


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weights_of(experts: Any) -> Weights:
    name = projections(experts)[0]
    up, down = opened(getattr(experts, name)), opened(experts.down_proj)
    if experts.is_transposed:
        up, down = up.mT, down.mT
    if not experts.has_bias:
        return Weights(up, down)
    return Weights(up, down, getattr(experts, f"{name}_bias"), experts.down_proj_bias)


def _activation(experts: Any) -> Activation:
    if not experts.has_gate or (has_default_gate(experts) and experts.is_concatenated):
        act_fn = named_activation(experts.act_fn)
        built = activations.build(act_fn, experts.has_gate)
        if isinstance(act_fn, str):
            return built
        function = built.function
    elif has_default_gate(experts):
        function = functools.partial(_interleaved_gate, experts.act_fn)
    else:
        function = experts._apply_gate
    return activations.pure(function) if _is_pure(experts) else Activation(function)


def has_default_gate(experts: Any) -> bool:
    """It asks the class, since Dynamo takes a bound method's function for another."""
    default = sys.modules["transformers.integrations.moe"]._default_apply_gate
    return type(experts)._apply_gate is default and "_apply_gate" not in vars(experts)


def named_activation(act_fn: Any) -> Any:
    if type(act_fn).__module__ == "transformers.activations":
        return _ACTIVATIONS.get(type(act_fn).__name__, act_fn)
    return activations.checked(act_fn)


def _interleaved_gate(act_fn: Any, gate_up: Tensor) -> Any:
    return act_fn(gate_up[..., ::2].clone()) * gate_up[..., 1::2]


def _is_pure(experts: nn.Module) -> bool:
    """Whether the gate can be recomputed: it has no parameter of its own, and nothing random."""
    own = any("_proj" not in name for name, _ in experts.named_parameters())
    random = any(
        isinstance(m, nn.RReLU) or "Dropout" in type(m).__name__ for m in experts.modules()
    )
    return not (own or random)
