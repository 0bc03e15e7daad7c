"""`save_pretrained` of a model with flowroute layers, and `hf.from_pretrained`."""

import copy
import gc
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM, Trainer, TrainingArguments

from flowroute import FlowError, MoE, Switch, hf, patterns, record, routers

from .models import DENSE, IDS, MATCHED, SMALL, mixtures_in, shaken, tiny, two_layers, upcycled


def observed(model, **inputs):
    """In both modes, so that the options of training show too."""
    found = []
    for training in (False, True):
        torch.manual_seed(0)
        twin = copy.deepcopy(model).train(training)
        with record(twin) as rec:
            found += [twin(IDS, **inputs)[0], rec.aux_loss]
    return found


def assert_same(loaded, model, **inputs):
    assert type(loaded) is type(model)
    assert_close(dict(loaded.state_dict()), dict(model.state_dict()), rtol=0, atol=0)
    assert_close(observed(loaded, **inputs), observed(model, **inputs), rtol=0, atol=0)


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return hf.from_pretrained(folder, experts_implementation="eager", **options)


def converted(family, **options):
    model = two_layers(family, **options)
    hf.convert(model)
    return shaken(model)


def assert_stock_loading_fails(folder, cls=LlamaForCausalLM):
    for loader in (AutoModelForCausalLM, cls):
        with pytest.raises(ValueError, match="load it with flowroute.hf.from_pretrained"):
            loader.from_pretrained(folder, ignore_mismatched_sizes=True)


def edit_config(folder, change):
    file = folder / "config.json"
    file.write_text(change(file.read_text()))


@pytest.mark.parametrize("family", [*MATCHED, "llama", "gpt2", "phi3", "opt", "gpt_neox"])
def test_a_saved_model_comes_back_exactly_and_stock_loading_fails(family, tmp_path):
    model = upcycled(family) if family in DENSE else converted(family)
    loaded = reloaded(model, tmp_path / "first")
    assert_same(loaded, model)
    assert_stock_loading_fails(tmp_path / "first", type(model))
    assert {file.suffix for file in (tmp_path / "first").iterdir()} == {".json", ".safetensors"}
    loaded.save_pretrained(tmp_path / "second")
    first, second = (json.loads((x / "config.json").read_text()) for x in tmp_path.iterdir())
    assert first == second


def test_models_whose_mixtures_are_split_layers_or_copies_come_back(tmp_path):
    bert = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL | {"num_hidden_layers": 2}))
    sizes = {"d_model": 16, "d_ff": 12, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, **sizes))
    assert patterns.upcycle(bert, 3, where=lambda path: "layer.1" in path) == 1
    assert patterns.upcycle(t5, 3) == 2
    assert_same(reloaded(shaken(bert), tmp_path / "bert"), bert)
    assert_same(reloaded(shaken(t5), tmp_path / "t5"), t5, decoder_input_ids=IDS)


def by_blocks(model):
    model.model.layers[1].mlp = hf.from_block(model.model.layers[1].mlp)


def by_hand(model):
    model.model.layers[0].mlp = MoE(16, 5, 3, shared=2, gated=False, bias=True, activation="gelu")
    experts = {name: nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for name in ("b", "a")}
    model.model.layers[1].mlp = Switch(routers.TopKRouter(16, 2), experts, row_dims=2, idle="zero")
    hf.convert(model)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", by_blocks),
        ("llama", by_hand),
        ("llama", lambda model: patterns.upcycle(model, 3, split=2, shared=1)),
        ("gpt2", lambda model: patterns.upcycle(model, 3, split=2, shared=1)),
        ("llama", lambda model: patterns.upcycle(model, 3, router=routers.GumbelRouter)),
        ("llama", lambda model: patterns.upcycle(model, 3, where=lambda path: "s.1" in path)),
        ("llama", lambda model: patterns.upcycle(model.model, 3)),
        ("llama", lambda model: patterns.upcycle(model.model.layers[1], 3)),
        ("llama", lambda model: patterns.upcycle(model.model.layers[-1:], 3)),
        ("llama", lambda model: patterns.upcycle(nn.ModuleList([model]), 3)),
    ],
)
def test_a_model_is_saved_whole_whichever_part_of_it_was_changed(family, change, tmp_path):
    model = two_layers(family)
    change(model)
    assert_same(reloaded(shaken(model), tmp_path), model)
    assert_stock_loading_fails(tmp_path, type(model))


def test_another_model_of_the_same_configuration_is_saved_as_ever(tmp_path):
    model = upcycled("llama")
    other = LlamaForCausalLM(model.config).eval()
    model.save_pretrained(tmp_path)
    other.save_pretrained(tmp_path)  # over the other one
    assert "save_pretrained" not in vars(other)
    for load in (AutoModelForCausalLM.from_pretrained, hf.from_pretrained):
        assert_close(load(tmp_path)(IDS).logits, other(IDS).logits)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_itself_and_not_the_original(clone, tmp_path):
    twin = shaken(clone(upcycled("llama")))
    assert_same(reloaded(twin, tmp_path), twin)


@pytest.mark.parametrize(
    "make",
    [
        lambda: routers.TopKRouter(16, 5, 3, score="sigmoid", normalize="detach", scale=1.5),
        lambda: routers.TopKRouter(16, 5, noise=0.1, jitter=0.2, bias_rate=0.01, z_coef=0.3),
        lambda: routers.TopKRouter(16, 5, 2, capacity_factor=0.7, drop="score", balance="sequence"),
        lambda: routers.SinkhornRouter(16, 5, 2, iterations=3, balance_coef=0.2),
        lambda: routers.GumbelRouter(16, 5, temperature=0.4),
        lambda: routers.ThresholdRouter(16, 5, 0.6, max_k=3, entropy_coef=0.1),
        lambda: routers.ExpertChoiceRouter(16, 5, 1.5),
        lambda: routers.FixedRouter(3),
    ],
)
def test_a_replaced_router_comes_back_with_its_options(make, tmp_path):
    model = converted("mixtral")
    router = mixtures_in(model)[1].router = make()
    model.train()(IDS)  # for the cutoffs
    loaded = reloaded(model, tmp_path)
    assert_same(loaded, model)
    plain = {k: x for k, x in vars(router).items() if not k.startswith("_") and k != "training"}
    assert plain.items() <= vars(mixtures_in(loaded)[1].router).items()


def test_options_are_saved_as_they_are_at_the_time(tmp_path):
    model = upcycled("llama", bias_rate=0.1)
    first, second = (layer.router for layer in mixtures_in(model))
    first.k, first.noise, second.bias_rate = 3, torch.tensor(0.25), None
    loaded = [layer.router for layer in mixtures_in(reloaded(model, tmp_path))]
    assert [(x.k, x.noise, x.bias_rate) for x in loaded] == [(3, 0.25, 0.1), (2, 0, 0)]


@pytest.mark.parametrize("asked", [{}, {"balance_coef": 0.01}])
def test_a_loaded_router_insists_on_a_loss_only_if_the_user_asked_for_it(asked, tmp_path):
    model = reloaded(upcycled("llama", **asked), tmp_path).train()
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=0.1), 0
    with pytest.raises(FlowError if asked else StopIteration):  # noqa: PT012
        for steps in range(6):  # noqa: B007
            model(IDS, labels=IDS).loss.backward()
            optimizer.step()
        raise StopIteration
    assert steps == (3 if asked else 5)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_bfloat16_in_shards_keeps_its_types_and_its_tied_weights(family, tmp_path):
    options = {"tie_word_embeddings": True, "moe_intermediate_size": 8}
    two_layers(family, **options).save_pretrained(tmp_path / "stock")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", dtype=torch.bfloat16)
    patterns.upcycle(model, 4, bias_rate=0.001) if family == "llama" else hf.convert(model)
    for layer in mixtures_in(shaken(model)):
        layer.router.balance_bias.add_(1.001)
    model.save_pretrained(tmp_path / "ours", max_shard_size=2000)
    assert len(list((tmp_path / "ours").glob("*.safetensors"))) > 2
    loaded = hf.from_pretrained(tmp_path / "ours")
    assert_same(loaded, model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_the_options_of_transformers_act(tmp_path):
    model = upcycled("llama", bias_rate=0.001)
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "rms_norm_eps": 0.5}
    loaded, info = reloaded(model, tmp_path, output_loading_info=True, **options)
    assert {x.dtype for x in loaded.parameters()} == {torch.bfloat16}
    assert mixtures_in(loaded)[0].router.balance_bias.dtype == torch.float32
    assert (loaded.config._attn_implementation, loaded.config.rms_norm_eps) == ("eager", 0.5)
    assert not info["missing_keys"]


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_a_folder_loads_under_another_head_and_back(head, tmp_path):
    model, cls = upcycled("llama"), getattr(transformers, f"Llama{head}")
    other = reloaded(model, tmp_path / "first", model_class=cls)
    back = reloaded(other, tmp_path / "second", model_class=LlamaForCausalLM)
    for loaded in (other, back):
        assert_close(loaded.base_model(IDS)[0], model.model(IDS)[0], rtol=0, atol=0)


class Upcycling(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        patterns.upcycle(self, 3)


def test_a_subclass_that_builds_its_own_mixtures_does_not_load_as_its_parent(tmp_path):
    model = shaken(Upcycling(tiny("llama").config).eval())
    assert_same(reloaded(model, tmp_path, model_class=Upcycling), model)
    assert_stock_loading_fails(tmp_path)
    with pytest.raises(FlowError, match="class 'Upcycling'.*model_class="):
        hf.from_pretrained(tmp_path)
    mixtures_in(model)[0].router.k = 1  # which the class would not build
    assert_same(reloaded(model, tmp_path, model_class=Upcycling), model)


class Converting(transformers.MixtralForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        hf.convert(self)


def test_a_subclass_that_converts_itself_comes_back_pruned(tmp_path):
    model = Converting(tiny("mixtral").config).eval()
    patterns.prune_experts(model, [IDS], 3)
    assert_same(reloaded(model, tmp_path, model_class=Converting), model)
    assert_stock_loading_fails(tmp_path, transformers.MixtralForCausalLM)


class FamilyConfig(transformers.LlamaConfig):
    model_type = "a_family_of_its_own"


class Family(Upcycling):
    config_class = FamilyConfig


def test_a_family_of_its_own_that_builds_its_mixtures_loads_by_itself(tmp_path):
    model = shaken(Family(FamilyConfig(**SMALL)).eval())
    assert_same(reloaded(model, tmp_path, model_class=Family), model)
    assert_same(Family.from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match="a_family_of_its_own"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    mixtures_in(model)[0].router.k = 1
    assert_same(reloaded(model, tmp_path, model_class=Family), model)
    with pytest.raises(ValueError, match="flowroute.hf.from_pretrained"):
        Family.from_pretrained(tmp_path)


class Sharper(routers.TopKRouter):
    def _logits(self, stream):
        return 3 * super()._logits(stream)


def with_own_router(model):
    patterns.upcycle(model, 3)
    mixtures_in(model)[0].router = Sharper(16, 3, 2)


def with_edited_flow(model):
    patterns.upcycle(model, 3)
    with model.model.layers[0].mlp.edit() as g:
        g.insert("squash", nn.Tanh(), after="moe")


@pytest.mark.parametrize(
    ("change", "words"), [(with_own_router, "is a Sharper"), (with_edited_flow, "is a flow")]
)
def test_what_only_the_users_code_can_make_needs_rebuild(change, words, tmp_path):
    model = two_layers("llama")
    change(model)
    with pytest.raises(FlowError, match=f"model.layers.0.mlp.*{words}.*rebuild="):
        reloaded(shaken(model), tmp_path)
    assert_stock_loading_fails(tmp_path)
    assert_same(hf.from_pretrained(tmp_path, rebuild=change), model)


class Editing(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        with_edited_flow(self)


def test_what_the_models_class_makes_by_itself_needs_no_rebuild(tmp_path):
    model = shaken(Editing(tiny("llama").config).eval())
    assert_same(reloaded(model, tmp_path, model_class=Editing), model)


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "qwen2_moe", "deepseek_v3"])
def test_a_folder_without_a_description_opens_with_rebuild(family, tmp_path):
    change = hf.convert if family in MATCHED else lambda model: patterns.upcycle(model, 3)
    model = two_layers(family)
    change(model)
    type(model).save_pretrained.__wrapped__(shaken(model), tmp_path)  # as the first release did
    with pytest.raises(FlowError, match="the folder lacks .*rebuild="):
        hf.from_pretrained(tmp_path)
    assert_same(hf.from_pretrained(tmp_path, rebuild=change), model)


def test_a_wrong_rebuild_or_a_lost_tensor_is_refused(tmp_path):
    upcycled("llama").save_pretrained(tmp_path)
    with pytest.raises(FlowError, match="has another shape for 6 tensors"):
        hf.from_pretrained(tmp_path, rebuild=lambda model: patterns.upcycle(model, 5))
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.moe.router.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(FlowError, match="lacks 1 tensor, such as 'model.layers.1.mlp.moe.router"):
        hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"TopKRouter"', '"planted.Router"', "does not fit.*planted.Router"),
        ('"LlamaForCausalLM"', '"planted.Model"', "no model of transformers"),
        ('"LlamaForCausalLM"', '"pipeline"', "no model of transformers"),
        ('"class": "TopKRouter"', '"copy_of": "planted", "settings": ""', "is a planted"),
        ('"k": 2', '"k": 9', "k is 9"),
        ('"format": 1', '"format": 2', "format 2.*Upgrade flowroute"),
        ("layers.1.mlp.moe", "layers.7.mlp.moe", "does not fit"),
        ('"flows"', '"flows', "can't be read"),
    ],
)
def test_a_damaged_configuration_is_refused_and_runs_nothing(
    old, new, words, tmp_path, monkeypatch
):
    upcycled("llama").save_pretrained(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    monkeypatch.syspath_prepend(tmp_path)
    edit_config(tmp_path, lambda text: text.replace(old, new))
    with pytest.raises(FlowError, match=words):
        hf.from_pretrained(tmp_path)


def test_entries_that_name_code_are_ignored(tmp_path):
    model = upcycled("llama")
    model.save_pretrained(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('it ran')")
    named = {"auto_map": {"AutoConfig": "planted.Config"}, "attn_implementation": "planted"}
    edit_config(tmp_path, lambda text: json.dumps(json.loads(text) | named, sort_keys=True))
    assert_same(hf.from_pretrained(tmp_path), model)


def test_a_folder_that_is_none_is_refused(tmp_path):
    with pytest.raises(FlowError, match="config.json"):
        hf.from_pretrained(tmp_path)
    with pytest.raises(FlowError, match="no original format"):
        upcycled("llama").save_pretrained(tmp_path, save_original_format=True)
    assert not list(tmp_path.iterdir())


def test_saving_needs_no_import_of_the_adapter(tmp_path):
    script = f"""
import sys, transformers
from flowroute import patterns
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SMALL}))
patterns.upcycle(model, 3)
model.save_pretrained(sys.argv[1])
assert "flowroute.hf" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(mixtures_in(hf.from_pretrained(tmp_path))) == 1


def test_a_layer_may_be_made_before_any_model_class_is_loaded(tmp_path):
    script = f"""
import sys, transformers, flowroute
layer = flowroute.MoE({SMALL["hidden_size"]}, 8, 3)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{SMALL}))
model.model.layers[0].mlp = layer
model.save_pretrained(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    with pytest.raises(ValueError, match="flowroute"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "shared"])
def test_a_trainer_resumes_and_its_checkpoints_load(family, tmp_path):
    def trained(model, resume=None):
        steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1}
        quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True}
        args = TrainingArguments(tmp_path, learning_rate=0.01, **steps, **quiet)
        data = [{"input_ids": row, "labels": row} for row in IDS]
        Trainer(model, args, train_dataset=data).train(resume)
        return model

    if family == "shared":
        model = sharing("mlp")(upcycled("llama"))
    else:
        model = upcycled(family) if family in DENSE else converted(family)
    other, halfway = shaken(copy.deepcopy(model)), str(tmp_path / "checkpoint-2")
    expected = trained(model).state_dict()
    assert_same(hf.from_pretrained(tmp_path / "checkpoint-4"), model)
    assert_close(trained(other, halfway).state_dict(), expected)
    assert_close(dict(trained(hf.from_pretrained(halfway), halfway).state_dict()), dict(expected))


@pytest.mark.parametrize("variant", [None, "fp32"])
def test_a_folder_gives_the_weights_of_the_last_save_whatever_the_shards(variant, tmp_path):
    model = upcycled("llama")
    for size in ("1GB", 2000, "1GB"):
        shaken(model).save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        assert_same(hf.from_pretrained(tmp_path, variant=variant), model)


class WithArgument(LlamaForCausalLM):
    def __init__(self, config, n_experts):
        super().__init__(config)
        if n_experts:
            patterns.upcycle(self, n_experts)


@pytest.mark.parametrize("n_experts", [0, 3])
def test_a_class_that_takes_further_arguments_is_described(n_experts, tmp_path):
    model = WithArgument(tiny("llama").config, n_experts).eval()
    if not n_experts:
        patterns.upcycle(model, 3)
    loaded = reloaded(shaken(model), tmp_path, model_class=WithArgument, n_experts=n_experts)
    assert_same(loaded, model)
    with pytest.raises(ValueError, match="flowroute.hf.from_pretrained"):
        WithArgument.from_pretrained(tmp_path, n_experts=0)


class OwnConfig(transformers.LlamaConfig):
    pass


class WithOwnConfig(Upcycling):
    config_class = OwnConfig


def test_a_configuration_that_keeps_its_familys_type_does_not_load_as_that_family(tmp_path):
    model = shaken(WithOwnConfig(OwnConfig(**SMALL)).eval())
    assert_same(reloaded(model, tmp_path, model_class=WithOwnConfig), model)
    assert_stock_loading_fails(tmp_path)


def test_a_model_that_the_garbage_collector_has_frozen_is_described(tmp_path):
    model = two_layers("llama")
    gc.freeze()
    try:
        patterns.upcycle(model, 3)
    finally:
        gc.unfreeze()
    assert_same(reloaded(shaken(model), tmp_path), model)


def test_a_flow_that_was_only_rewired_needs_rebuild(tmp_path):
    def change(model):
        patterns.upcycle(model, 3)
        with model.transformer.h[0].mlp.edit() as g:
            g.set_result("hidden_states")

    model = two_layers("gpt2")
    change(model)
    with pytest.raises(FlowError, match="transformer.h.0.mlp.*is a flow.*rebuild="):
        reloaded(shaken(model), tmp_path)
    assert_same(hf.from_pretrained(tmp_path, rebuild=change), model)


def upcycle_shared_expert(model):
    """As `upcycle` did to a stock mixture in the folders of format 1."""
    block = model.model.layers[1].mlp
    holder = nn.Sequential(block.shared_experts)
    assert patterns.upcycle(holder, 3) == 1
    block.shared_experts = holder[0]


def test_a_stock_block_whose_shared_expert_was_upcycled_loads(tmp_path):
    model = two_layers("deepseek_v3", first_k_dense_replace=1)
    upcycle_shared_expert(model)
    assert_same(reloaded(shaken(model), tmp_path), model)


def test_a_converted_block_whose_shared_expert_was_upcycled_needs_rebuild(tmp_path):
    def change(model):
        upcycle_shared_expert(model)
        hf.convert(model)

    model = two_layers("deepseek_v3", first_k_dense_replace=1)
    change(model)
    with pytest.raises(FlowError, match="mlp.shared' is a Flow, which only your own code"):
        reloaded(shaken(model), tmp_path)
    assert_same(hf.from_pretrained(tmp_path, rebuild=change), model)


def test_a_configuration_that_an_editor_saved_again_is_read(tmp_path):
    model, file = upcycled("llama"), tmp_path / "config.json"
    model.save_pretrained(tmp_path)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(hf.from_pretrained(tmp_path), model)


def test_a_description_without_its_guard_is_used_if_the_weights_are_of_mixtures(tmp_path):
    model = upcycled("llama")
    model.save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    assert_same(hf.from_pretrained(tmp_path), model)
    dense = LlamaForCausalLM(config)
    assert not mixtures_in(reloaded(dense, tmp_path))


def test_the_description_outlasts_a_configuration_that_is_saved_over_it(tmp_path):
    model = upcycled("llama", k=3)
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert_same(hf.from_pretrained(tmp_path), model)


def sharing(name):
    def change(model):
        holder, _, member = name.rpartition(".")
        first, second = (layer.get_submodule(holder) for layer in model.model.layers)
        setattr(second, member, getattr(first, member))
        return model

    return change


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "mlp"),
        ("llama", "mlp.moe"),
        ("llama", "mlp.moe.router"),
        ("llama", "mlp.moe.branches"),
        ("llama", "mlp.moe.branches.down_proj"),
        ("qwen2_moe", "mlp"),
        ("qwen2_moe", "mlp.shared"),
    ],
)
def test_what_two_layers_share_is_saved_once_and_comes_back_shared(family, name, tmp_path):
    model = sharing(name)(upcycled(family) if family in DENSE else converted(family))
    loaded = reloaded(model, tmp_path)
    assert_same(loaded, model)
    names = list(dict(model.named_parameters()))
    assert sorted(dict(loaded.named_parameters())) == sorted(names)
    assert len(load_file(tmp_path / "model.safetensors")) == len(names)
    assert_stock_loading_fails(tmp_path, type(model))


def test_named_branches_that_two_switches_share_come_back_shared(tmp_path):
    model = two_layers("llama")
    for layer in model.model.layers:
        experts = {name: nn.Linear(16, 16) for name in ("b", "a")}
        layer.mlp = Switch(routers.TopKRouter(16, 2), experts, row_dims=2)
    sharing("mlp.branches")(model)
    loaded = reloaded(model, tmp_path)
    assert_same(loaded, model)
    assert loaded.model.layers[1].mlp.branches is loaded.model.layers[0].mlp.branches


def test_a_rebuild_may_share_only_what_was_shared(tmp_path):
    def rebuild(model):
        patterns.upcycle(model, 4)
        sharing("mlp.moe.router")(model)

    model = upcycled("llama")
    with pytest.raises(FlowError, match="layers.1.mlp.moe.router' was saved with shared_with=None"):
        reloaded(model, tmp_path, rebuild=rebuild)
    assert_same(reloaded(sharing("mlp.moe.router")(model), tmp_path, rebuild=rebuild), model)


def test_an_index_that_names_a_pickle_is_refused(tmp_path):
    upcycled("llama").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / "weights.bin")
    (tmp_path / "model.safetensors").rename(tmp_path / "unused")
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "weights.bin")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FlowError, match="'weights.bin', which is no safetensors file"):
        hf.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b"[1]"),
        ("model.safetensors", b"cut short"),
        ("model.safetensors.index.json", b"{}"),
        ("model-00001-of-00002.safetensors", b"cut short"),
        ("model-00001-of-00002.safetensors", None),
    ],
)
def test_a_damaged_or_missing_file_is_refused(name, content, tmp_path):
    upcycled("llama").save_pretrained(tmp_path, max_shard_size=20_000)
    (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
    with pytest.raises(FlowError, match="can't be read"):
        hf.from_pretrained(tmp_path)


def with_router(cls, **options):
    def change(model):
        patterns.upcycle(model, 3, router=lambda dim, n: cls(dim, n, 2, **options))

    return change


def plainly(model):
    patterns.upcycle(model, 3)


def with_wide_router(model):
    plainly(model)
    mixtures_in(model)[0].router.double()


@pytest.mark.parametrize(
    ("change", "other", "words"),
    [
        (lambda model: patterns.upcycle(model, 3, k=3), plainly, "router' was saved with k=3.*k=2"),
        (with_router(Sharper, score="sigmoid"), with_router(Sharper), "score='sigmoid'"),
        (with_router(Sharper), with_router(routers.TopKRouter), "class='Sharper'"),
        (with_edited_flow, plainly, "mlp' was saved with modules=.*Tanh"),
        (with_wide_router, plainly, "dtype='float64'"),
    ],
)
def test_a_rebuild_that_makes_another_model_is_refused(change, other, words, tmp_path):
    model = tiny("llama").eval()
    change(model)
    assert_same(reloaded(shaken(model), tmp_path, rebuild=change), model)
    with pytest.raises(FlowError, match=f"does not make the model that was saved.*{words}"):
        hf.from_pretrained(tmp_path, rebuild=other)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_class": LlamaForCausalLM}, "family 'llama', but the folder is of 'granite'"),
        ({"config": transformers.GraniteConfig()}, "Leave out `config`"),
        ({"use_safetensors": False}, "Leave out .*`use_safetensors`"),
        ({"rebuild": lambda model: patterns.upcycle(model, 3)}, "Load it without rebuild="),
    ],
)
def test_an_argument_that_does_not_fit_the_folder_is_refused(options, words, tmp_path):
    tiny("granite").save_pretrained(tmp_path)
    with pytest.raises(FlowError, match=words):
        hf.from_pretrained(tmp_path, **{"use_safetensors": True} | options)


def test_a_model_whose_layers_were_compiled_comes_back(tmp_path):
    model = upcycled("llama")
    expected, layers = copy.deepcopy(model), model.model.layers
    layers[0] = torch.compile(layers[0], backend="eager")
    layers[1].mlp = torch.compile(layers[1].mlp, backend="eager")
    loaded = reloaded(model, tmp_path / "first")
    assert_same(reloaded(loaded, tmp_path / "second"), expected)


def test_a_folder_that_also_holds_an_adapter_is_refused(tmp_path):
    upcycled("llama").save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(FlowError, match="both a model and an adapter"):
        hf.from_pretrained(tmp_path)
