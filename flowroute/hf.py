"""flowroute's experts inside `transformers` models, and their blocks as a `MoE`.

>>> from transformers import MixtralConfig, MixtralForCausalLM
>>> config = MixtralConfig(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
>>> model = MixtralForCausalLM(config)
>>> register()
>>> model.set_experts_implementation("flowroute")
>>> model(torch.tensor([[1, 2, 3]])).logits.shape
torch.Size([1, 3, 9])
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ._frames import refuse_jit_trace
from ._torch import class_of, without_autocast
from .errors import FlowError, require_one_of
from .experts import activations
from .experts.activations import BACKENDS, Activation, Backend
from .experts.moe import MoE
from .experts.plain import Weights
from .experts.run import check_input, run_experts, slots_of
from .routers.unapplied import set_default

try:
    from transformers.integrations import moe as transformers_moe
except ImportError as error:
    raise ImportError(
        'flowroute.hf needs transformers 5. In a clone of flowroute, run: pip install ".[hf]"'
    ) from error

__all__ = ["from_block", "register"]

# transformers' own classes for the activations that have names here
_ACTIVATIONS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def register(*, backend: Backend = "auto") -> None:
    """Make `model.set_experts_implementation("flowroute")` available. It copies no weights.

    `backend` is as for `GroupedMLP`. It applies to all models, until `register` is called again.
    """
    require_one_of(backend, "backend", BACKENDS)
    forward = functools.partial(_experts_forward, backend)
    transformers_moe.ExpertsInterface.register("flowroute", forward)


def _experts_forward(
    backend: Backend,
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    refuse_jit_trace("each row")
    # Under transformers' expert parallelism, one past the last expert marks another rank's slot.
    weights, sharded = _weights(experts), getattr(experts, "_is_expert_parallel", True)
    keep = top_k_index != len(weights.up) if sharded else None
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if has_norm and backend == "triton":
        raise FlowError(
            "backend='triton' has no kernel for a norm after each expert. Use backend='torch'."
        )
    activation = activations.on_backend(_activation(experts), backend)
    if has_norm:
        activation = activation._replace(post_norm=experts._apply_post_expert_norm)
    check_input(hidden_states, weights.up)
    slots = slots_of(hidden_states, top_k_index, top_k_weights, keep, len(weights.up))
    return run_experts(hidden_states, slots, weights, activation).to(hidden_states.dtype)


def _weights(experts: Any) -> Weights:
    name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, name), experts.down_proj
    if experts.is_transposed:
        up, down = up.mT, down.mT
    if not experts.has_bias:
        return Weights(up, down)
    return Weights(up, down, getattr(experts, f"{name}_bias"), experts.down_proj_bias)


def _activation(experts: Any) -> Activation:
    if not experts.has_gate or (_has_default_gate(experts) and experts.is_concatenated):
        act_fn = _named(experts.act_fn)
        built = activations.build(act_fn, experts.has_gate)
        if isinstance(act_fn, str):
            return built
        function = built.function
    elif _has_default_gate(experts):
        function = functools.partial(_interleaved_gate, experts.act_fn)
    else:
        function = experts._apply_gate
    return activations.pure(function) if _is_pure(experts) else Activation(function)


def _has_default_gate(experts: Any) -> bool:
    gate = getattr(experts._apply_gate, "__func__", None)
    return gate is transformers_moe._default_apply_gate


def _named(act_fn: Any) -> Any:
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


def from_block(block: nn.Module) -> MoE:
    """A `MoE` that computes what a `transformers` MoE block does, and shares its parameters.

    It takes the blocks of Mixtral, Qwen2-MoE, Qwen3-MoE, OLMoE, Granite MoE, DeepSeek-V2 and -V3,
    and GLM-4 MoE, and refuses any block that it can't match.
    """
    family = class_of(block).__name__ if isinstance(block, nn.Module) else type(block).__name__
    if family not in _ROUTER_OPTIONS:
        raise _refusal(family, f"it knows only {', '.join(_ROUTER_OPTIONS)}")
    if getattr(block, "jitter_noise", 0):
        raise _refusal(family, "its jitter_noise reaches the experts, which ours never does")
    source: Any = block
    gate, experts = source.gate if hasattr(source, "gate") else source.router, source.experts
    weights = _weights(experts)
    if not _has_default_gate(experts) or not all(
        w is None or type(w) is nn.Parameter for w in weights
    ):
        raise _refusal(family, "its experts have a gate function or weights of another kind")

    n_experts, dim, hidden = weights.down.shape
    options = _ROUTER_OPTIONS[family](gate)
    activation, shared = _named(experts.act_fn), _shared_experts(source)
    moe: Any = MoE(
        dim,
        hidden,
        n_experts,
        gate.top_k,
        shared=shared,
        activation=activation,
        device="meta",
        **options,
    )
    moe.router.weight = gate.weight
    moe.branches.gate_up_proj, moe.branches.down_proj = weights.up, weights.down
    if "bias_rate" in options:
        set_default(moe.router, "bias_rate", options["bias_rate"])  # so a plain loop may train it
        moe.router.balance_bias = gate.e_score_correction_bias.detach().to(torch.float32, copy=True)
    for module in (moe, moe.router, moe.branches):
        module.training = block.training
    if {id(p) for p in moe.parameters()} != {id(p) for p in block.parameters()}:
        raise _refusal(family, "it has parameters that a MoE has no place for")
    if not gate.weight.is_meta and not _outputs_match(moe, block, weights.down):
        raise _refusal(family, "the result computes something else than the block does")
    return moe  # type: ignore[no-any-return]


def _refusal(family: str, why: str) -> FlowError:
    return FlowError(
        f"from_block can't match this {family}: {why}. Keep the block, and speed it up with "
        "flowroute.hf.register()."
    )


def _deepseek_v2(gate: Any) -> dict[str, Any]:
    options = {"normalize": False, "scale": gate.routed_scaling_factor}
    if gate.topk_method == "group_limited_greedy":
        options |= {"n_groups": gate.num_group, "k_groups": gate.topk_group, "group_best": 1}
    return options


def _deepseek_v3(gate: Any) -> dict[str, Any]:
    return {
        "score": "sigmoid",
        "normalize": gate.norm_topk_prob,
        "scale": gate.routed_scaling_factor,
        "n_groups": gate.num_group,
        "k_groups": gate.topk_group,
        "group_best": 2,
        "bias_rate": 1e-3,
    }


_ROUTER_OPTIONS: dict[str, Any] = {
    "MixtralSparseMoeBlock": lambda gate: {"normalize": True},
    "GraniteMoeMoE": lambda gate: {"normalize": True},
    "Qwen2MoeSparseMoeBlock": lambda gate: {"normalize": gate.norm_topk_prob},
    "Qwen3MoeSparseMoeBlock": lambda gate: {"normalize": gate.norm_topk_prob},
    "OlmoeSparseMoeBlock": lambda gate: {"normalize": gate.norm_topk_prob},
    "DeepseekV2Moe": _deepseek_v2,
    "DeepseekV3MoE": _deepseek_v3,
    "Glm4MoeMoE": _deepseek_v3,
}


def _shared_experts(block: Any) -> Any:
    if hasattr(block, "shared_expert_gate"):
        return _GatedExpert(block.shared_expert, block.shared_expert_gate)
    return getattr(block, "shared_experts", 0)


class _GatedExpert(nn.Module):
    def __init__(self, expert: nn.Module, gate: nn.Module) -> None:
        super().__init__()
        self.expert, self.gate = expert, gate

    def forward(self, x: Tensor) -> Any:
        return self.gate(x).sigmoid() * self.expert(x)


@torch.no_grad()
def _outputs_match(moe: MoE, block: nn.Module, like: Tensor) -> bool:
    """A guard against a version of transformers in which a family computes something new."""
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, 16, like.shape[1], generator=generator, device="cpu").to(like)
    # Not through __call__, so that a user's hooks on the block see nothing of this.
    with without_autocast(like.device.type):
        expected, actual = block.forward(probe.clone()), moe(probe)
    if not isinstance(expected, Tensor) or expected.shape != probe.shape:
        return False
    errors = (actual - expected).float().norm(dim=-1)
    wrong = errors > (1e-4 if like.dtype.itemsize > 2 else 0.05) * expected.float().norm(dim=-1)
    # In 16 bits, the block's own scores tie on some rows where ours don't.
    return bool(wrong.float().mean() <= (0 if like.dtype.itemsize > 2 else 0.5))
