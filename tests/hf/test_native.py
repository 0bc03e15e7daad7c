"""`to_native`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from flowroute import FlowError, MoE, hf, patterns, routers

from .models import IDS, MATCHED, mixtures_in, shaken, tiny, two_layers, upcycled

RAW = {"later": {"normalize": False}}
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp")


def second(path):
    return "layers.1" in path


def assert_exported(model, model_type, folder, **options):
    before = copy.deepcopy(model.state_dict())
    native = hf.to_native(model, **options)
    assert native.config.model_type == model_type
    assert not any("flowroute" in type(module).__module__ for module in native.modules())
    native.save_pretrained(folder)
    assert "flowroute" not in (folder / "config.json").read_text()
    loading = {"output_loading_info": True, "experts_implementation": "eager"}
    loaded, info = AutoModelForCausalLM.from_pretrained(folder, **loading)
    assert not any(info.values())
    assert_close(loaded(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
    for parameter in native.parameters():
        nn.init.zeros_(parameter)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    return loaded


@pytest.mark.parametrize("family", MATCHED)
def test_a_converted_model_goes_back_to_its_family_as_it_was(family, tmp_path):
    stock = two_layers(family)
    model = copy.deepcopy(stock)
    hf.convert(model)
    loaded = assert_exported(model, family, tmp_path / "ours")
    assert_close(dict(loaded.state_dict()), dict(stock.state_dict()), rtol=0, atol=0)
    stock.save_pretrained(tmp_path / "stock")
    ours, theirs = (load_file(tmp_path / x / "model.safetensors") for x in ("ours", "stock"))
    assert ours.keys() == theirs.keys()  # the layout that servers read
    if hasattr(stock.config, "router_aux_loss_coef"):
        assert loaded.config.router_aux_loss_coef == stock.config.router_aux_loss_coef


@pytest.mark.parametrize(
    ("source", "options", "family"),
    [
        ("llama", {}, "mixtral"),
        ("llama", {"k": 1}, "mixtral"),
        ("llama", {"later": {"scale": 1.7}, "noise": 0.5, "capacity_factor": 0.5}, "mixtral"),
        ("llama", {"bias_rate": 0.1}, "mixtral"),  # that has not moved
        ("llama", {"config": {"head_dim": 6, "num_key_value_heads": 1}}, "mixtral"),
        ("llama", {"config": {"sliding_window": 3}}, "mixtral"),  # which Llama does not read
        ("llama", {"where": second}, "qwen2_moe"),
        ("llama", {"where": second, "config": {"head_dim": 6}}, "qwen2_moe"),
        ("llama", RAW, "qwen2_moe"),
        ("llama", RAW | {"shared": 1}, "qwen2_moe"),
        ("llama", {"shared": 1, "config": {"head_dim": 6}}, "qwen2_moe"),  # for vLLM
        ("llama", {"split": 3}, "mixtral"),
        ("llama", {"split": 2, "shared": 1}, "granitemoeshared"),
        ("llama", {"config": {"attention_bias": True}}, "granitemoe"),
        ("mistral", {}, "mixtral"),
        ("mistral", {"where": second}, "qwen2_moe"),
        ("qwen2", {}, "qwen2_moe"),
        ("qwen3", {"where": second}, "qwen3_moe"),
        ("granite", {}, "granitemoe"),
        ("granite", {"shared": 2}, "granitemoeshared"),
        ("qwen3_5_text", {}, "qwen3_5_moe_text"),
        ("qwen3_5_text", {"shared": 1}, "qwen3_5_moe_text"),
    ],
)
def test_an_upcycled_model_goes_to_the_nearest_family(source, options, family, tmp_path):
    model = upcycled(source, **options)
    loaded = assert_exported(model, family, tmp_path)
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == model.config.tie_word_embeddings


def test_what_a_short_probe_would_miss_is_carried_over(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}
    config = {"rope_parameters": rope, "max_position_embeddings": 40, "sliding_window": 48}
    model, ids = upcycled("mistral", config=config, where=second), torch.randint(1, 32, (1, 90))
    model.generation_config.repetition_penalty = 1.5
    loaded = assert_exported(model, "qwen2_moe", tmp_path)
    assert_close(loaded(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
    assert loaded.generation_config.repetition_penalty == 1.5


@pytest.mark.parametrize(
    ("make", "family"),
    [
        (lambda: MoE(16, 5, 3, shared=2), "granitemoeshared"),
        (lambda: MoE(16, 5, 3, router=routers.SinkhornRouter(16, 3, 2)), "mixtral"),
        (lambda: MoE(16, 5, 3, router=routers.SinkhornRouter(16, 3, 1)), "qwen2_moe"),
        (lambda: MoE(16, 5, 3, router=routers.GumbelRouter(16, 3)), "mixtral"),
    ],
)
def test_mixtures_that_were_built_by_hand_are_exported(make, family, tmp_path):
    model = two_layers("llama")
    for layer in model.model.layers:
        layer.mlp = make().eval()
    assert_exported(model, family, tmp_path)


def test_a_partly_converted_model_and_a_dense_first_layer_are_exported(tmp_path):
    model = tiny("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=1).eval()
    model.model.layers[2].mlp = hf.from_block(model.model.layers[2].mlp)
    assert_exported(shaken(model), "deepseek_v3", tmp_path)


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_other_heads_keep_their_labels_and_the_mode(head):
    model = getattr(transformers, f"Llama{head}")(tiny("llama", num_labels=3).config)
    patterns.upcycle(model, 3)
    native = hf.to_native(shaken(model))
    assert (type(native).__name__, native.config.num_labels) == (f"Mixtral{head}", 3)
    assert all(module.training for module in (*model.modules(), *native.modules()))
    assert_close(native(IDS)[0], model(IDS)[0], rtol=1e-4, atol=1e-4)


def test_bfloat16_stays_bfloat16(tmp_path):
    model = upcycled("llama", config={"initializer_range": 0.02}).bfloat16()
    hf.to_native(model).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    weights = load_file(tmp_path / "model.safetensors")
    assert {x.dtype for x in weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen3", {"split": 3}), ("deepseek_v3", {})]
)
def test_the_check_in_16_bits_passes_rounding_and_notices_a_hook_of_two_percent(family, options):
    model = two_layers(family, intermediate_size=24, moe_intermediate_size=8)
    hf.convert(model) if family in MATCHED else patterns.upcycle(model, 4, **options)
    for layer in mixtures_in(model) if family == "llama" else ():
        layer.router.scale = 1.7
    parameters = list(shaken(model).bfloat16().parameters())
    assert {x.dtype for x in hf.to_native(model).parameters()} == {torch.bfloat16}
    hook = mixtures_in(model)[1].register_forward_hook(lambda *call: 1.02 * call[2])
    with pytest.raises(FlowError, match="other outputs"):
        hf.to_native(model)
    hook.remove()
    mixtures_in(model)[1].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        hf.to_native(model)
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def changed(change, family="llama", **options):
    model = upcycled(family, **options)
    change(mixtures_in(model)[1])
    return model


def with_router(router):
    return changed(lambda layer: setattr(layer, "router", router))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: upcycled("gpt2"), "attention and norms of gpt2"),
        (lambda: two_layers("llama"), "has no mixture"),
        (lambda: nn.Linear(2, 2), "The model is a Linear"),
        (lambda: upcycled("llama").to("meta"), "meta device"),
        (lambda: upcycled("llama", score="sigmoid"), "Not Mixtral, because it has no sigmoid"),
        (lambda: upcycled("llama", n_groups=2, k_groups=1), "no groups"),
        (lambda: upcycled("llama", config={"mlp_bias": True}), "layers.0.mlp'.*have biases"),
        (lambda: upcycled("granite", where=second), "no dense layers"),
        (lambda: changed(lambda x: x.router.balance_bias[0].add_(1), bias_rate=1), "balance bias"),
        (
            lambda: changed(lambda x: setattr(x.router, "k", 3)),
            "k is 2 in layer 0 and 3 in layer 1",
        ),
        (lambda: changed(lambda x: setattr(x.branches, "activation", "relu")), "activation"),
        (lambda: changed(lambda x: setattr(x.branches, "zero_experts", 1)), "has zero experts"),
        (lambda: with_router(routers.ThresholdRouter(16, 4)), "layers.1.mlp'.*ThresholdRouter"),
        (lambda: changed(lambda x: x.register_forward_hook(lambda *a: 2 * a[2])), "other outputs"),
    ],
)
def test_what_no_family_can_express_is_refused_by_its_obstacle(make, words):
    with pytest.raises(FlowError, match=words):
        hf.to_native(make())


def test_a_model_with_a_compiled_layer_is_exported():
    model = upcycled("llama")
    expected = model(IDS).logits
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert_close(hf.to_native(model)(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_float64_is_exported():
    model = upcycled("llama", config={"intermediate_size": 8}).double()
    assert_close(hf.to_native(model)(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)


def test_a_router_of_another_type_than_its_experts_is_refused():
    model = upcycled("llama").bfloat16()
    mixtures_in(model)[1].router.float()
    with pytest.raises(FlowError, match="layers.1.mlp.*router is torch.float32.*model.to"):
        hf.to_native(model)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3", "glm4_moe"])
def test_a_bfloat16_checkpoint_goes_back_with_the_types_that_it_was_loaded_in(family, tmp_path):
    two_layers(family, moe_intermediate_size=8).save_pretrained(tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = copy.deepcopy(stock)
    hf.convert(model)
    assert_close(dict(hf.to_native(model).state_dict()), dict(stock.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shared", [0, 1])
def test_the_shared_gate_is_one_that_llama_cpp_can_compute(shared, dtype):
    model = upcycled("qwen2", config={"initializer_range": 0.02}, shared=shared, **RAW).to(dtype)
    gate = hf.to_native(model).model.layers[0].mlp.shared_expert_gate.weight
    g = 10 * torch.randn(1000, 16) @ gate.float().T
    assert_close(nn.functional.silu(g) / g, torch.full_like(g, 0.5))


def test_qwen2_moe_always_has_attention_biases():
    attention = hf.to_native(upcycled("llama", where=second)).model.layers[0].self_attn
    assert all(not x.bias.any() for x in (attention.q_proj, attention.k_proj, attention.v_proj))


@pytest.mark.filterwarnings("error:llama.cpp")
def test_a_family_that_llama_cpp_would_weigh_wrongly_is_told_and_another_can_be_named(tmp_path):
    model = upcycled("qwen2", config={"use_sliding_window": False})
    with pytest.warns(UserWarning, match="llama.cpp would compute.*family='granitemoe'") as caught:
        hf.to_native(model)
    assert caught[-1].filename == __file__
    assert_exported(model, "granitemoe", tmp_path, family="granitemoe")
    with pytest.warns(UserWarning, match="No family suits llama.cpp"):
        hf.to_native(upcycled("qwen3", **RAW))
    hf.to_native(upcycled("qwen2", **RAW))
    with pytest.raises(FlowError, match="`family` is 'mixtral'.*'qwen2_moe', 'granitemoe'"):
        hf.to_native(model, family="mixtral")


def test_a_family_whose_biases_vllm_would_drop_is_told():
    with pytest.warns(UserWarning, match="vLLM would fail on this GraniteMoe or compute"):
        hf.to_native(upcycled("llama", config={"attention_bias": True}))
    with pytest.warns(UserWarning, match="don't give that folder to vLLM"):
        hf.to_native(upcycled("qwen2", config={"use_sliding_window": False}))


def test_a_routers_subclass_is_exported_unless_it_chooses_in_its_own_way(tmp_path):
    class WithLoss(routers.TopKRouter):
        def losses(self, routing):
            return super().losses(routing) | {"sharp": (routing.scores.square().mean(), 0.1)}

    class WithWeights(routers.TopKRouter):
        def weigh(self, routing):
            return super().weigh(routing).flip(-1)

    model = upcycled("llama", router=lambda dim, n: WithLoss(dim, n, 2))
    assert_exported(model, "mixtral", tmp_path)
    with pytest.raises(FlowError, match="its router is a WithWeights"):
        hf.to_native(upcycled("llama", router=lambda dim, n: WithWeights(dim, n, 2)))
