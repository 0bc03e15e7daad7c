"""What each stock family of mixtures can hold: its configuration, and its blocks' weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .feed_forward import Dense, Mixture, ObstacleError, Rule

Weights = dict[str, Tensor]

# Qwen2-MoE always has a shared expert. Servers mishandle one of width 0, so it gets zeros.
_WIDTH_OF_UNUSED_EXPERT = 64


class Layout(NamedTuple):
    """What a model needs of a family."""

    rule: Rule
    dense_layers: list[int]
    windows: list[int | None]  # of each layer's attention
    has_bias: bool  # a balance bias that is not zero
    has_shared_gate: bool
    source: Any  # the configuration


class Family(NamedTuple):
    prefix: str  # of its classes
    options: Callable[[Layout], dict[str, Any]]
    weights: Callable[[Mixture], Weights]
    block: str = "mlp"


def _refuse_unless(condition: object, obstacle: str) -> None:
    if not condition:
        raise ObstacleError(obstacle)


def _softmax_top_k(layout: Layout, *, shared: bool = False, dense: bool = False) -> None:
    _refuse_unless(layout.rule.score == "softmax", "it has no sigmoid scores")
    _refuse_unless(layout.rule.groups is None, "it has no groups of experts")
    _refuse_unless(not layout.has_bias, "it has no balance bias")
    _refuse_unless(shared or not layout.rule.shared_hidden, "it has no shared experts")
    _refuse_unless(dense or not layout.dense_layers, "it has no dense layers among its mixtures")


def _one_window(layout: Layout) -> int | None:
    _refuse_unless(len(set(layout.windows)) == 1, "it has one attention window for all layers")
    return layout.windows[0]


def _mixtral(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout)
    _refuse_unless(layout.rule.normalize, "it always normalizes the chosen scores")
    sizes = {"num_local_experts": layout.rule.n_experts, "intermediate_size": layout.rule.hidden}
    return sizes | {"sliding_window": _one_window(layout)}


def _granite(layout: Layout) -> dict[str, Any]:
    options = _mixtral(layout)
    _refuse_unless(options.pop("sliding_window") is None, "it has no sliding window")
    source = layout.source
    width = source.hidden_size // source.num_attention_heads
    usual = (getattr(source, "head_dim", None) or width) ** -0.5
    return options | {"attention_multiplier": getattr(source, "attention_multiplier", usual)}


def _olmoe(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout)
    rule = layout.rule
    sizes = {"num_experts": rule.n_experts, "intermediate_size": rule.hidden}
    return sizes | {"norm_topk_prob": rule.normalize}


def _qwen(layout: Layout, window: int | None) -> dict[str, Any]:
    return {
        "num_experts": layout.rule.n_experts,
        "moe_intermediate_size": layout.rule.hidden,
        "norm_topk_prob": layout.rule.normalize,
        "mlp_only_layers": layout.dense_layers,
        "decoder_sparse_step": 1,
        "use_sliding_window": window is not None,
        "sliding_window": window,
    }


def _qwen2(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout, shared=True, dense=True)
    source, kinds = layout.source, ("full_attention", "sliding_attention")
    return _qwen(layout, next(filter(None, layout.windows), None)) | {
        "shared_expert_intermediate_size": layout.rule.shared_hidden or _WIDTH_OF_UNUSED_EXPERT,
        "layer_types": [kinds[window is not None] for window in layout.windows],
        "qkv_bias": getattr(source, "qkv_bias", source.model_type == "qwen2"),
    }


def _qwen3(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout, dense=True)
    return _qwen(layout, _one_window(layout))


def _deepseek(layout: Layout, score: str, group_best: int) -> dict[str, Any]:
    rule, n_dense = layout.rule, len(layout.dense_layers)
    n_groups, k_groups, best = rule.groups or (1, 1, group_best)
    _refuse_unless(rule.score == score, f"it has only {score} scores")
    _refuse_unless(best == group_best, f"it has only group_best={group_best}")
    _refuse_unless(layout.dense_layers == list(range(n_dense)), "its dense layers all come first")
    _refuse_unless(not layout.has_shared_gate, "its shared experts have no gate")
    _refuse_unless(not rule.shared_hidden % rule.hidden, "its shared experts are as wide as others")
    return {
        "n_routed_experts": rule.n_experts,
        "moe_intermediate_size": rule.hidden,
        "n_shared_experts": rule.shared_hidden // rule.hidden or 1,
        "first_k_dense_replace": n_dense,
        "routed_scaling_factor": float(rule.scale),
        "norm_topk_prob": rule.normalize,
        "n_group": n_groups,
        "topk_group": k_groups,
    }


def _deepseek_v2(layout: Layout) -> dict[str, Any]:
    _refuse_unless(not layout.has_bias, "it has no balance bias")
    _refuse_unless(not layout.rule.normalize, "it never normalizes the chosen scores")
    method = "greedy" if layout.rule.groups is None else "group_limited_greedy"
    return _deepseek(layout, "softmax", 1) | {"topk_method": method}


def _deepseek_v3(layout: Layout) -> dict[str, Any]:
    return _deepseek(layout, "sigmoid", 2)


def _block(mixture: Mixture, router: str = "gate") -> Weights:
    experts = {"experts.gate_up_proj": mixture.gate_up_proj, "experts.down_proj": mixture.down_proj}
    return {f"{router}.weight": mixture.router} | experts


def _granite_block(mixture: Mixture) -> Weights:
    return _block(mixture, "router")


def _qwen2_block(mixture: Mixture) -> Weights:
    shared, gate = mixture.shared or _zeros(mixture, _WIDTH_OF_UNUSED_EXPERT), mixture.shared_gate
    if gate is None:  # a gate of zeros halves the output
        gate = shared.up_proj.new_zeros(1, shared.up_proj.shape[1])
        shared = shared._replace(down_proj=2 * shared.down_proj)
    extra = dense_weights(shared, "shared_expert.") | {"shared_expert_gate.weight": gate}
    return _block(mixture) | extra


def _deepseek_v2_block(mixture: Mixture) -> Weights:
    shared = mixture.shared or _zeros(mixture, mixture.rule.hidden)
    return _block(mixture) | dense_weights(shared, "shared_experts.")


def _deepseek_v3_block(mixture: Mixture) -> Weights:
    zeros = torch.zeros_like(mixture.router[:, 0], dtype=torch.float32)
    bias = zeros if mixture.bias is None else mixture.bias
    return _deepseek_v2_block(mixture) | {"gate.e_score_correction_bias": bias}


def _zeros(mixture: Mixture, width: int) -> Dense:
    like, dim = mixture.down_proj, mixture.down_proj.shape[1]
    return Dense(*(like.new_zeros(shape) for shape in ((width, dim), (width, dim), (dim, width))))


def dense_weights(mlp: Dense, prefix: str = "") -> Weights:
    return {f"{prefix}{name}.weight": weight for name, weight in mlp._asdict().items()}


_MIXTRAL = Family("Mixtral", _mixtral, _block)
_QWEN2 = Family("Qwen2Moe", _qwen2, _qwen2_block)
_QWEN3 = Family("Qwen3Moe", _qwen3, _block)
_GRANITE = Family("GraniteMoe", _granite, _granite_block, "block_sparse_moe")

# By `model_type`: the families that can have the same attention and norms, the nearest first.
# A short probe can't show what attention does over a long text, so no other pair is tried.
FAMILIES_FOR = {
    "llama": (_MIXTRAL, _QWEN2, _GRANITE),
    "mistral": (_MIXTRAL, _QWEN2),
    "mixtral": (_MIXTRAL, _QWEN2),
    "qwen2": (_QWEN2,),
    "qwen2_moe": (_QWEN2,),
    "qwen3": (_QWEN3,),
    "qwen3_moe": (_QWEN3,),
    "granite": (_GRANITE,),
    "granitemoe": (_GRANITE,),
    "olmoe": (Family("Olmoe", _olmoe, _block),),
    "deepseek_v2": (Family("DeepseekV2", _deepseek_v2, _deepseek_v2_block),),
    "deepseek_v3": (Family("DeepseekV3", _deepseek_v3, _deepseek_v3_block),),
    "glm4_moe": (Family("Glm4Moe", _deepseek_v3, _deepseek_v3_block),),
}
