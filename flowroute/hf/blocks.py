"""`from_block`: a `transformers` MoE block as a `MoE`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._torch import class_of, without_autocast
from ..errors import FlowError
from ..experts.moe import MoE
from ..routers.unapplied import set_default
from .experts import has_default_gate, named_activation, weights_of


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
    weights = weights_of(experts)
    if not has_default_gate(experts) or not all(
        w is None or type(w) is nn.Parameter for w in weights
    ):
        raise _refusal(family, "its experts have a gate function or weights of another kind")

    n_experts, dim, hidden = weights.down.shape
    options = _ROUTER_OPTIONS[family](gate)
    activation, shared = named_activation(experts.act_fn), _shared_experts(source)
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
