"""`convert` and `from_block`: the MoE blocks of `transformers` as our `MoE`."""

from typing import Any

import torch
from torch import Tensor, nn

from .._modules import modules_by_path
from ..errors import FlowError, locate
from ..experts.moe import MoE
from ..interop.pytorch import HOOKS, children_of, class_of, unwrap, without_autocast
from ..interop.wrappers import active_module
from ..routers.unapplied import set_default
from ..routing.routed import Routed
from ..saving.pretrained import is_stock_mixture
from .experts import has_default_gate, named_activation, weights_of
from .router_logits import ConvertedMoE


def convert(model: nn.Module) -> int:
    """Replace each MoE block of `model` by `from_block(block)`, in place, and return how many.

    If one block can't be converted, the model stays as it is.

    >>> from transformers import MixtralConfig, MixtralForCausalLM
    >>> sizes = {"vocab_size": 9, "hidden_size": 32, "intermediate_size": 8}
    >>> convert(MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=2)))
    2
    """
    modules = dict(modules_by_path(model))
    layers = {}
    for path, module in modules.items():
        if is_stock_mixture(module):
            try:
                _require_replaceable(module, is_root=not path)
                layers[module] = from_block(module)
            except FlowError as error:
                locate(error, repr(path) if path else "the model")
                raise
    if not layers and not any(isinstance(module, Routed) for module in modules.values()):
        raise FlowError(
            f"This {class_of(model).__name__} has no MoE block. To make mixtures of its dense "
            "MLPs, call flowroute.patterns.upcycle."
        )
    for holder in model.modules():  # with the wrappers, which then hold the new layer
        children = children_of(holder)
        children.update({name: layers[x] for name, x in children.items() if x in layers})
    return len(layers)


def _require_replaceable(block: nn.Module, is_root: bool) -> None:
    if is_root:
        raise FlowError("A block can't be replaced in place. Use from_block(block) instead.")
    parts = [block, *(x for name, x in block.named_children() if "shared" not in name)]
    hooks = (x for part in parts for name in HOOKS for x in (vars(part).get(name) or {}).values())
    # Those of `transformers` collect the router's logits, as the new layer does too.
    if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
        raise FlowError(
            "The block has hooks, which would no longer run. Convert the model first, and then "
            "register them on the new layer."
        )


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
    if any(getattr(getattr(x, "_hf_hook", None), "offload", False) for x in block.modules()):
        raise FlowError(
            f"The weights of this {family} are offloaded, and a MoE would not find them. Convert "
            "the model before you offload it."
        )
    source: Any = block
    gate, experts = source.gate if hasattr(source, "gate") else source.router, source.experts
    if any(active_module(part) is not unwrap(part) for part in (gate, experts)):
        raise FlowError(
            f"The router or the experts of this {family} are inside an adapter. Convert the model "
            "before you add the adapter, or merge the adapter first."
        )
    weights = weights_of(experts)
    if not has_default_gate(experts) or not all(
        w is None or type(w) is nn.Parameter for w in weights
    ):
        raise _refusal(family, "its experts have a gate function or weights of another kind")

    n_experts, dim, hidden = weights.down.shape
    options = _ROUTER_OPTIONS[family](gate)
    activation, shared = named_activation(experts.act_fn), _shared_experts(source)
    moe: Any = ConvertedMoE(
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
    if hasattr(type(experts.config), "router_aux_loss_coef"):
        moe.experts_in_model_loss = n_experts
    set_default(moe.router, "balance_coef", _balance_coef(experts.config, gate.top_k))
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


def _balance_coef(config: Any, k: int) -> float:
    """Their one loss is k at an even load. Each of our layers has a loss that is 1 there."""
    step = getattr(config, "decoder_sparse_step", 1)
    dense = getattr(config, "mlp_only_layers", None) or ()
    sparse = [n for n in range(step - 1, config.num_hidden_layers, step) if n not in dense]
    coefficient = getattr(config, "router_aux_loss_coef", None) or 0.0
    return float(coefficient * k / max(len(sparse), 1))


def _refusal(family: str, why: str) -> FlowError:
    return FlowError(
        f"flowroute can't match this {family}: {why}. Keep the block, and speed it up with "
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
