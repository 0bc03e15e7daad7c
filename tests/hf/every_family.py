"""A tiny random model of every family of mixtures in the installed `transformers`."""

import copy
import dataclasses
import functools
import importlib
from pathlib import Path

import torch
import transformers

_FOLDERS = Path(transformers.__file__).parent / "models"
# These have mixtures of their own making, so no decorator marks them.
_UNMARKED = ["dbrx", "doge", "jetmoe", "llama4", "nllb_moe", "switch_transformers"]
FAMILIES = sorted(
    {
        file.parent.name
        for file in _FOLDERS.glob("*/modeling_*.py")
        if file.parent.name in _UNMARKED or b"@use_experts_implementation" in file.read_bytes()
    }
)
N, K, DIM = 8, 2, 64
IDS = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))

# Each entry that a configuration declares gets the value that it is listed under.
_BY_VALUE = {
    0: "pad_token_id decoder_start_token_id",
    1: "topk_group first_k_dense_replace num_dense_layers n_groups bos_token_id",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts n_group
        index_n_heads zero_expert_num num_layers num_decoder_layers encoder_layers decoder_layers
        n_layers o_groups eos_token_id""",
    4: """num_hidden_layers num_attention_heads num_key_value_heads num_heads n_heads
        linear_num_value_heads linear_num_key_heads linear_num_heads swa_num_key_value_heads
        swa_num_attention_heads encoder_attention_heads decoder_attention_heads""",
    8: """num_experts n_routed_experts num_local_experts moe_num_experts qk_rope_head_dim
        qk_nope_head_dim index_topk hidden_size_per_layer_input mamba_n_heads mamba_num_heads
        mamba_d_state ssm_state_size mamba_chunk_size chunk_size rotary_dim hc_lowrank""",
    16: """head_dim v_head_dim kv_lora_rank q_lora_rank index_head_dim linear_value_head_dim
        linear_key_head_dim linear_head_dim swa_head_dim d_kv mamba_head_dim o_lora_rank
        router_hidden_size kv_channels global_head_dim swa_q_lora_rank swa_kv_lora_rank""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size d_ff
        expert_ffn_hidden_size encoder_ffn_dim decoder_ffn_dim share_expert_dim moe_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size""",
    48: """intermediate_size ffn_hidden_size intermediate_size_mlp dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size""",
    64: "hidden_size d_model ngram_vocab_size_base",
    128: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings",
}
_SMALL = {name: value for value, names in _BY_VALUE.items() for name in names.split()}
_SMALL |= {"initializer_range": 0.1, "enable_moe_block": True}


def _rope(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    return {"rope_parameters": rope | more}


_HYBRID = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
_PECULIAR = {
    "bailing_hybrid": {"layer_types": _HYBRID},
    "kimi_linear": {"layer_types": _HYBRID},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {
            "hidden_size": DIM,
            "ffn_hidden_size": DIM,
            "moe_num_experts": N,
            "moe_top_k": K,
        },
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {
        "swa_head_dim": 16,
        "swa_qk_nope_head_dim": 8,
        "swa_qk_rope_head_dim": 8,
        "swa_v_head_dim": 16,
    },
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 16], **_rope([3, 3, 2])},
    "glm4v_moe": _rope([2, 1, 1], partial_rotary_factor=0.5),
    "glm5_next": {"index_kpool": 4, "qk_rope_head_dim": 0, "head_dim": None},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba", "attention"]},
    "hy_v4_vl": _rope([2, 1, 1]),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "nllb_moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen4_exp": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 8, "indexer_compress_ratio": 2},
    },
    "step3p7": {"sliding_window": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}
_HEADS = ("ForCausalLM", "TextModel", "ForConditionalGeneration", "ForTokenClassification")


def _class_of(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    own = [x for x in vars(module).values() if getattr(x, "__module__", "") == module.__name__]
    return next(x for head in _HEADS for x in own if getattr(x, "__name__", "").endswith(head))


@torch.no_grad()
def build(family, **options):
    """In evaluation mode. The routers prefer some experts, and no bias is zero."""
    cls = _class_of(family)
    config_class = cls.config_class
    if "text_config" in config_class.sub_configs:
        config_class = type(config_class().text_config)
    declared = {field.name for field in dataclasses.fields(config_class)}
    entries = {name: value for name, value in _SMALL.items() if name in declared}
    if {"qk_rope_head_dim", "head_dim"} <= declared:
        entries["head_dim"] = 8
    entries |= _PECULIAR.get(family, {})
    config = config_class(**{k: x for k, x in entries.items() if x is not None} | options)
    with torch.device("meta"):  # a new family may have sizes by other names
        assert cls(copy.deepcopy(config)).num_parameters() < 3e7, f"add the sizes of {family}"
    torch.manual_seed(0)
    model = cls(config).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith(("correction_bias", "expert_bias", "proj_bias", "router.bias")):
            tensor.normal_(std=0.05)
        elif key.endswith((".gate.weight", ".router.weight")):
            tensor.normal_(std=0.2)
        elif key.endswith("tid2eid"):  # experts by token
            tensor.copy_(torch.rand(len(tensor), N).argsort()[:, :K])
    return model


_built = functools.cache(build)


def tiny(family):
    return copy.deepcopy(_built(family))


def output(model, ids=IDS, **options):
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = ids
    result = model(input_ids=ids, use_cache=False, **options)
    return result["logits"] if "logits" in result else result["last_hidden_state"]
