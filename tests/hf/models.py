"""Tiny random models of each family."""

import torch
import transformers
from torch import nn

from flowroute import Switch, hf, patterns

SMALL = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 12,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "use_cache": False,
    "initializer_range": 0.3,
}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
DEEPSEEK = {**GROUPS, **LATENT, "v_head_dim": 4, "routed_scaling_factor": 2.5}
MATCHED = {
    "mixtral": {"num_local_experts": 5},
    "granitemoe": {"num_local_experts": 5, "hidden_act": "gelu_new"},
    "qwen2_moe": {"num_experts": 5, "shared_expert_intermediate_size": 7},
    "qwen3_moe": {"num_experts": 5, "norm_topk_prob": True, "hidden_act": "relu2"},
    "olmoe": {"num_experts": 5},
    "deepseek_v2": {**DEEPSEEK, "topk_method": "group_limited_greedy"},
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": GROUPS,
}
FAMILIES = MATCHED | {
    "gpt_oss": {"num_local_experts": 5, "swiglu_limit": 0.5},  # interleaved, transposed, biased
    "aria_text": {"moe_num_experts": 5, "moe_topk": 2},  # transposed
    "nemotron_h": {"layers_block_type": ["moe"], "n_routed_experts": 4},  # no gate
}
DENSE = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 6},
    "granite": {"residual_multiplier": 0.5, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 1},
    "phi3": {"eos_token_id": 1},
    "opt": {"ffn_dim": 12, "word_embed_proj_dim": 16},
    "gpt_neox": {},
}
HYBRID = {
    "qwen3_5_text": {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        **{f"linear_{x}": 2 for x in ("num_key_heads", "num_value_heads")},
        **{f"linear_{x}": 8 for x in ("key_head_dim", "value_head_dim")},
    }
}
IDS = torch.randint(1, 32, (2, 11), generator=torch.Generator().manual_seed(0))


def tiny(family, **options):
    config = transformers.AutoConfig.for_model(
        family, **SMALL | (FAMILIES | DENSE | HYBRID)[family] | options
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if "bias" in name:
            nn.init.normal_(tensor, std=0.2)
    return model


def block_of(model):
    return next(module for module in model.modules() if hasattr(module, "experts"))


def two_layers(family, **options):
    return tiny(family, num_hidden_layers=2, **options).eval()


def mixtures_in(model):
    return [module for module in model.modules() if isinstance(module, Switch)]


@torch.no_grad()
def shaken(model):
    """As after training: the experts differ, and so does every other weight of a mixture."""
    for mixture in mixtures_in(model):
        for parameter in mixture.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def upcycled(family, n_experts=4, config=None, later=None, **options):
    """`later` has options of the routers that `upcycle` refuses, since they change the function."""
    model = two_layers(family, **config or {})
    assert patterns.upcycle(model, n_experts, **options)
    for layer in mixtures_in(model):
        for name, value in (later or {}).items():
            setattr(layer.router, name, value)
    return shaken(model)


def language_model(source):
    """`source` is "upcycle" or "from_block"."""
    if source == "upcycle":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
        assert patterns.upcycle(model, 4, k=2) == 1
    else:
        model = tiny("mixtral")
        model.model.layers[0].mlp = hf.from_block(model.model.layers[0].mlp)
    return model
