"""A decoder layer's MLP or mixture in common terms, and what each stock family can hold of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from ..errors import FlowError
from ..experts import activations
from ..experts.grouped import GroupedMLP
from ..experts.moe import MoE
from ..experts.reading import read_mlp
from ..flow.flow import Flow
from ..interop.mixtures import is_stock_mixture
from ..interop.pytorch import children_of, class_of, unwrap
from ..routers import GumbelRouter, SinkhornRouter, TopKRouter
from ..routing.switch import Switch
from .blocks import _GatedExpert, from_block, parts_of
from .router_logits import ConvertedMoE

Weights = dict[str, Tensor]

# Qwen2-MoE always has a shared expert. Servers mishandle one of width 0, so it gets zeros.
_WIDTH_OF_UNUSED_EXPERT = 64
# For a gate that only halves. llama.cpp takes its sigmoid as silu(g) / g, so zeros would give NaN.
_ALMOST_ZERO = 2.0**-24  # the least number that float16 has
# What a subclass of a router may not override, if a stock family is to choose as it does
_CHOOSING = ("forward", "_logits", "_choose", "_in_best_groups", "_log_scores", "weigh")


class ObstacleError(FlowError):
    """Its text continues "..., because"."""


class Dense(NamedTuple):
    gate_proj: Tensor
    up_proj: Tensor
    down_proj: Tensor


class Rule(NamedTuple):
    """What a family's configuration says once for all layers."""

    n_experts: int
    hidden: int
    k: int
    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: tuple[int, int, int] | None = None  # n_groups, k_groups, group_best
    shared_hidden: int = 0


@dataclass(frozen=True)
class Mixture:
    rule: Rule
    router: Tensor
    bias: Tensor | None
    gate_up_proj: Tensor
    down_proj: Tensor
    shared: Dense | None
    shared_gate: Tensor | None
    balance_coef: float


def read_feed_forward(module: nn.Module, hidden_act: Any) -> Dense | Mixture:
    module = unwrap(module)
    if isinstance(module, Flow):  # as `upcycle` leaves one
        nodes = list(children_of(module).values())
        if len(nodes) != 1 or not isinstance(unwrap(nodes[0]), Switch):
            raise ObstacleError("it is a flow with other nodes than one mixture")
        return read_feed_forward(nodes[0], hidden_act)
    if is_stock_mixture(module):
        module = from_block(module)
    return (
        _mixture(module, hidden_act) if isinstance(module, Switch) else _dense(module, hidden_act)
    )


def _dense(module: Any, hidden_act: Any) -> Dense:
    mlp = read_mlp(module)
    if mlp is None or len(mlp.ups) != 2:
        raise ObstacleError(
            f"its {class_of(module).__name__} is not a gated MLP of three plain linear layers"
        )
    if any(x.bias is not None for x in (*mlp.ups, mlp.down)):
        raise ObstacleError("its MLP has biases")
    _require_activation(mlp.activation, hidden_act)
    return Dense(*(x.weight for x in (*mlp.ups, mlp.down)))


def weights_in_place_of(block: nn.Module, layer: nn.Module) -> Weights:
    """For the stock `block` of the family that `layer` was converted from, by its keys."""
    parts, fresh = parts_of(block), from_block(block)
    activation = fresh.branches.activation
    now, wanted = (_mixture(x, activation) for x in (layer, fresh))
    for name, a, b in zip(Rule._fields, now.rule, wanted.rule, strict=True):
        _refuse_unless(a == b, f"{name} is {a}, and the configuration has {b}")
    weights = {parts.router: now.router}
    weights |= {"experts.gate_up_proj": now.gate_up_proj, "experts.down_proj": now.down_proj}
    if parts.bias is None:
        _refuse_unless(now.bias is None or not now.bias.any(), "the family has no balance bias")
    else:
        shape = block.state_dict()[parts.bias].shape
        weights[parts.bias] = _bias_of(now).view(shape)
    _refuse_unless(
        (now.shared_gate is None) == (wanted.shared_gate is None), "its shared expert differs"
    )
    if now.shared is not None:
        weights |= dense_weights(now.shared, f"{parts.shared}.")
    return weights | (
        {} if now.shared_gate is None else {f"{parts.shared_gate}.weight": now.shared_gate}
    )


def _mixture(layer: Any, hidden_act: Any) -> Mixture:
    if class_of(layer) not in (Switch, MoE, ConvertedMoE):
        raise ObstacleError(f"it is a {class_of(layer).__name__}, and not a plain mixture")
    experts, router = unwrap(layer.branches), unwrap(layer.router)
    if isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
        mlps = [_dense(x, hidden_act) for x in children_of(experts).values()]
        if len({mlp.up_proj.shape for mlp in mlps}) > 1:
            raise ObstacleError("its experts differ in width")
        gate_up = torch.stack([torch.cat(mlp[:2]) for mlp in mlps])
        down = torch.stack([mlp.down_proj for mlp in mlps])
    else:
        gate_up, down = _stacks(experts, hidden_act)

    shared: Any = getattr(layer, "shared", None)
    shared_gate = None
    if shared is not None and class_of(shared) is _GatedExpert:
        shared, shared_gate = shared.expert, shared.gate.weight
    mlp = None if shared is None else _dense(shared, hidden_act)
    shared_hidden = 0 if mlp is None else len(mlp.up_proj)
    rule = Rule(len(down), down.shape[2], **_choice_of(router), shared_hidden=shared_hidden)
    bias = getattr(router, "balance_bias", None)
    return Mixture(rule, router.weight, bias, gate_up, down, mlp, shared_gate, router.balance_coef)


def _stacks(experts: Any, hidden_act: Any) -> tuple[Any, Any]:
    if class_of(experts) is not GroupedMLP:
        raise ObstacleError(f"its experts are a {class_of(experts).__name__}")
    if not experts.gated or experts.down_proj_bias is not None:
        raise ObstacleError(f"its experts have {'biases' if experts.gated else 'no gate'}")
    if experts.zero_experts:
        raise ObstacleError("it has zero experts")
    if experts.out_dim != experts.dim:
        raise ObstacleError("its experts change the width")
    _require_activation(experts.activation, hidden_act)
    return experts.gate_up_proj, experts.down_proj


def _require_activation(activation: Any, hidden_act: Any) -> None:
    """`hidden_act` is the name that a configuration has, or the activation of stacked experts."""
    function = activations.build(activations.checked(activation), False).function
    is_theirs = isinstance(hidden_act, str) and hidden_act in ACT2FN
    wanted = ACT2FN[hidden_act] if is_theirs else activations.build(hidden_act, False).function
    x = torch.linspace(-12, 12, 97, dtype=torch.float32, device="cpu")[None]
    has_weights = isinstance(activation, nn.Module) and any(True for _ in activation.parameters())
    if has_weights or not torch.allclose(function(x.clone()), wanted(x.clone()), atol=1e-5):
        raise ObstacleError(f"its activation is not the configuration's {hidden_act!r}")


def _choice_of(router: Any) -> dict[str, Any]:
    """How it chooses in evaluation. Noise, jitter and a capacity act in training alone."""
    cls = class_of(router) if isinstance(router, nn.Module) else type(router)
    for base in (GumbelRouter, SinkhornRouter, TopKRouter):  # a subclass may only add a loss
        if all(getattr(cls, name, None) is getattr(base, name, None) for name in _CHOOSING):
            cls = base
    if hasattr(router, "budget_bias"):
        raise ObstacleError("its router has a budget, and with it a bias on its logits")
    if cls is GumbelRouter:
        return {"k": 1}
    if cls is SinkhornRouter:
        return {"k": router.k, "normalize": router.k > 1}
    if cls is not TopKRouter:
        raise ObstacleError(f"its router is a {cls.__name__}, and the families all take a top k")
    is_grouped = router.k_groups < router.n_groups
    return {
        "k": router.k,
        "score": router.score,
        "normalize": bool(router.k > 1 if router.normalize is None else router.normalize),
        "scale": router.scale,
        "groups": (router.n_groups, router.k_groups, router.group_best) if is_grouped else None,
    }


class Layout(NamedTuple):
    """What a model needs of a family."""

    rule: Rule
    dense_layers: list[int]
    windows: list[int | None]  # of each layer's attention
    has_bias: bool  # a balance bias that is not zero
    has_shared_gate: bool
    source: Any  # the configuration


class Family(NamedTuple):
    name: str  # its `model_type`
    prefix: str  # of its classes
    options: Callable[[Layout], dict[str, Any]]
    weights: Callable[[Mixture], Weights]
    block: str = "mlp."  # where in a decoder layer those weights go
    # Whether llama.cpp normalizes the chosen scores, where it does not ask the configuration
    llama_cpp_normalizes: bool | None = None
    vllm_takes_any_attention: bool = True  # or else none with biases or a `head_dim` of its own

    def suits_servers(self, layout: Layout) -> bool:
        return self.suits_llama_cpp(layout) and self.suits_vllm(layout)

    def suits_vllm(self, layout: Layout) -> bool:
        """Where it has no place for a bias, it drops that without a word."""
        source = layout.source
        width = source.hidden_size // source.num_attention_heads
        has_usual_heads = getattr(source, "head_dim", None) in (None, width)
        is_usual = has_usual_heads and not _has_attention_bias(source)
        return self.vllm_takes_any_attention or is_usual

    def suits_llama_cpp(self, layout: Layout) -> bool:
        return self.llama_cpp_normalizes in (None, layout.rule.normalize)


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
    return options | {
        "attention_multiplier": getattr(source, "attention_multiplier", usual),
        "attention_bias": _has_attention_bias(source),
    }


def _has_attention_bias(config: Any) -> bool:
    names = [x for x in ("attention_bias", "qkv_bias") if hasattr(type(config), x)]
    return bool(getattr(config, names[0])) if names else config.model_type == "qwen2"


def _granite_shared(layout: Layout) -> dict[str, Any]:
    _refuse_unless(layout.rule.shared_hidden, "it is for shared experts")
    _refuse_unless(not layout.has_shared_gate, "its shared experts have no gate")
    routed = layout._replace(rule=layout.rule._replace(shared_hidden=0))
    return _granite(routed) | {"shared_intermediate_size": layout.rule.shared_hidden}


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
    kinds = ("full_attention", "sliding_attention")
    return _qwen(layout, next(filter(None, layout.windows), None)) | {
        "shared_expert_intermediate_size": layout.rule.shared_hidden or _WIDTH_OF_UNUSED_EXPERT,
        "layer_types": [kinds[window is not None] for window in layout.windows],
        "qkv_bias": True,  # some releases of vLLM load them whatever this says
    }


def _qwen3(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout, dense=True)
    return _qwen(layout, _one_window(layout))


def _qwen3_5(layout: Layout) -> dict[str, Any]:
    _softmax_top_k(layout, shared=True)
    _refuse_unless(layout.rule.normalize, "it always normalizes the chosen scores")
    return {
        "num_experts": layout.rule.n_experts,
        "moe_intermediate_size": layout.rule.hidden,
        "shared_expert_intermediate_size": layout.rule.shared_hidden or _WIDTH_OF_UNUSED_EXPERT,
    }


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


def _granite_shared_block(mixture: Mixture) -> Weights:
    assert mixture.shared is not None
    gate, up, down = mixture.shared
    shared = {"input_linear": torch.cat([gate, up]), "output_linear": down}
    routed = {f"block_sparse_moe.{key}": x for key, x in _granite_block(mixture).items()}
    return routed | {f"shared_mlp.{name}.weight": x for name, x in shared.items()}


def _qwen2_block(mixture: Mixture) -> Weights:
    shared, gate = mixture.shared or _zeros(mixture, _WIDTH_OF_UNUSED_EXPERT), mixture.shared_gate
    if gate is None:
        gate = shared.up_proj.new_full((1, shared.up_proj.shape[1]), _ALMOST_ZERO)
        shared = shared._replace(down_proj=2 * shared.down_proj)
    extra = dense_weights(shared, "shared_expert.") | {"shared_expert_gate.weight": gate}
    return _block(mixture) | extra


def _deepseek_v2_block(mixture: Mixture) -> Weights:
    shared = mixture.shared or _zeros(mixture, mixture.rule.hidden)
    return _block(mixture) | dense_weights(shared, "shared_experts.")


def _deepseek_v3_block(mixture: Mixture) -> Weights:
    return _deepseek_v2_block(mixture) | {"gate.e_score_correction_bias": _bias_of(mixture)}


def _bias_of(mixture: Mixture) -> Tensor:
    zeros = torch.zeros_like(mixture.router[:, 0], dtype=torch.float32)
    return zeros if mixture.bias is None else mixture.bias


def _zeros(mixture: Mixture, width: int) -> Dense:
    like, dim = mixture.down_proj, mixture.down_proj.shape[1]
    return Dense(*(like.new_zeros(shape) for shape in ((width, dim), (width, dim), (dim, width))))


def dense_weights(mlp: Dense, prefix: str = "") -> Weights:
    return {f"{prefix}{name}.weight": weight for name, weight in mlp._asdict().items()}


_MIXTRAL = Family("mixtral", "Mixtral", _mixtral, _block)
_QWEN2 = Family("qwen2_moe", "Qwen2Moe", _qwen2, _qwen2_block, llama_cpp_normalizes=False)
_QWEN3 = Family("qwen3_moe", "Qwen3Moe", _qwen3, _block, llama_cpp_normalizes=True)
_QWEN3_5 = Family("qwen3_5_moe_text", "Qwen3_5Moe", _qwen3_5, _qwen2_block)
_OLMOE = Family("olmoe", "Olmoe", _olmoe, _block, llama_cpp_normalizes=False)
_GRANITE = Family(
    "granitemoe",
    "GraniteMoe",
    _granite,
    _granite_block,
    "block_sparse_moe.",
    vllm_takes_any_attention=False,
)
_GRANITE_SHARED = Family(
    "granitemoeshared",
    "GraniteMoeShared",
    _granite_shared,
    _granite_shared_block,
    "",
    vllm_takes_any_attention=False,
)
_GRANITES = _GRANITE, _GRANITE_SHARED
# By `model_type`: the families that can have the same attention and norms, the nearest first.
# A short probe can't show what attention does over a long text, so no other pair is tried.
FAMILIES_FOR = {
    "llama": (_MIXTRAL, _QWEN2, *_GRANITES),
    "mistral": (_MIXTRAL, _QWEN2, *_GRANITES),
    "mixtral": (_MIXTRAL, _QWEN2, *_GRANITES),
    "qwen2": (_QWEN2, *_GRANITES),
    "qwen2_moe": (_QWEN2, *_GRANITES),
    "qwen3": (_QWEN3,),
    "qwen3_moe": (_QWEN3,),
    "qwen3_5_text": (_QWEN3_5,),
    "granite": _GRANITES,
    "granitemoe": _GRANITES,
    "olmoe": (_OLMOE,),
    "deepseek_v2": (Family("deepseek_v2", "DeepseekV2", _deepseek_v2, _deepseek_v2_block),),
    "deepseek_v3": (Family("deepseek_v3", "DeepseekV3", _deepseek_v3, _deepseek_v3_block),),
    "glm4_moe": (Family("glm4_moe", "Glm4Moe", _deepseek_v3, _deepseek_v3_block),),
}
