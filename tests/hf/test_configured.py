"""A converted model and its configuration."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from flowroute import FlowError, hf, patterns, record
from flowroute.routers import ThresholdRouter

from .models import IDS, mixtures_in, tiny, two_layers

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
EDITS = {"num_experts_per_tok": 3, "router_aux_loss_coef": 0.7}


def stock(family="qwen3_moe", **options):
    torch.manual_seed(0)
    return two_layers(family, **{"router_aux_loss_coef": 0.1} | options)


def converted(family="qwen3_moe", **options):
    model = stock(family, **options)
    hf.convert(model)
    return model


def results(model):
    """With the model's own balance loss, and with that of its layers."""
    out = model(IDS, labels=IDS, output_router_logits=True)
    return out.logits, out.aux_loss, out.loss


def assert_like_one_built_with(model, **entries):
    assert_close(results(model), results(stock(**entries)), **CLOSE)
    coefficients = [
        [x.router.balance_coef for x in mixtures_in(y)] for y in (model, converted(**entries))
    ]
    assert coefficients[0] == pytest.approx(coefficients[1])


@pytest.mark.parametrize("rebuild", [None, hf.convert])
@pytest.mark.parametrize("how", ["passed", "edited", "passed to an earlier folder"])
def test_entries_act_when_a_folder_is_loaded(how, rebuild, tmp_path):
    converted().save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    if how == "passed to an earlier folder":
        del stored["flowroute"]["configured"]
    (tmp_path / "config.json").write_text(json.dumps(stored | (EDITS if how == "edited" else {})))
    model = hf.from_pretrained(tmp_path, rebuild=rebuild, **{} if how == "edited" else EDITS)
    assert_like_one_built_with(model, **EDITS)


COPIES = {
    "itself": lambda x: x,
    "copy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "peft": lambda x: get_peft_model(x, LoraConfig(target_modules=["q_proj"])),
    "compiled": lambda x: torch.compile(x, backend="eager"),
}


@pytest.mark.parametrize("how", COPIES)
def test_entries_and_routers_act_on_each_other_in_a_running_model(how):
    torch.compiler.reset()
    original = converted()
    model = COPIES[how](original)
    results(model)
    model.config.update(EDITS)
    assert_like_one_built_with(model, **EDITS)
    for layer in mixtures_in(model):
        layer.k = 4
    assert_like_one_built_with(model, **EDITS | {"num_experts_per_tok": 4})
    assert model.config.num_experts_per_tok == 4
    if how in ("copy", "pickle"):
        assert_like_one_built_with(original)


def test_a_folder_has_the_k_and_the_count_of_its_layers_in_its_configuration(tmp_path):
    model = converted()
    patterns.prune_experts(model, [IDS], 4)
    for layer in mixtures_in(model):
        layer.k = 3
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert (loaded.config.num_experts, loaded.config.num_experts_per_tok) == (4, 3)
    assert_close(results(loaded), results(hf.to_native(model)), **CLOSE)


def test_what_the_configuration_cannot_express_stays_with_the_layers(tmp_path):
    model = converted()
    first, second = mixtures_in(model)
    first.k, second.balance_coef = 3, 0.25
    patterns.prune_experts(model, [IDS], 4, where=lambda path: "layers.0" in path)
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(tmp_path)
    assert [(x.k, len(x.branches)) for x in mixtures_in(loaded)] == [(3, 4), (2, 5)]
    assert mixtures_in(loaded)[1].balance_coef == 0.25
    assert_close(results(loaded), results(model), **CLOSE)
    assert [x.k for x in mixtures_in(hf.from_pretrained(tmp_path, num_experts_per_tok=2))] == [2, 2]


@pytest.mark.parametrize("is_converted", [False, True])
def test_a_model_that_was_built_from_the_same_configuration_stays_as_it_is(is_converted):
    student = stock()
    teacher, entries = type(student)(student.config).eval(), student.config.to_dict()
    for model in (student, teacher) if is_converted else ():
        hf.convert(model)
    expected = results(teacher)
    for layer in mixtures_in(student):
        layer.k = 1
    results(student)
    patterns.prune_experts(student, [IDS], 4)
    assert student.config.num_experts == 4
    assert all(vars(x).get("config", student.config) is student.config for x in student.modules())
    assert_close(results(teacher), expected)
    assert teacher.config.to_dict() == entries


def test_an_edit_that_has_not_acted_yet_stops_a_pruning_before_it_starts():
    model = converted()
    model.config.num_experts_per_tok = 4
    with pytest.raises(FlowError, match="each row goes to 4"):
        patterns.prune_experts(model, keep={"model.layers.0.mlp": [0, 1, 2]})
    assert [len(layer.branches) for layer in mixtures_in(model)] == [5, 5]


@pytest.mark.parametrize("k", [2, 3])
def test_a_converted_model_is_one_graph_also_after_a_change_of_its_routers(k):
    torch.compiler.reset()
    model = converted()
    for layer in mixtures_in(model):
        layer.k = k
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(IDS).logits, stock(num_experts_per_tok=k)(IDS).logits, **CLOSE)


def test_an_entry_that_the_router_cannot_follow_is_refused():
    model = converted()
    model.config.num_experts_per_tok = 9
    with pytest.raises(FlowError, match="follows the configuration.*k is 9"):
        model(IDS)
    model.config.num_experts_per_tok = 2
    mixtures_in(model)[0].router = ThresholdRouter(16, 5)
    model(IDS)
    model.config.num_experts_per_tok = 3
    with pytest.raises(FlowError, match="ThresholdRouter has no `k`"):
        model(IDS)


def test_a_converted_model_is_freed_at_once():
    model = converted()
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_jitter_reaches_the_experts_in_training_as_it_did():
    def run(model):
        torch.manual_seed(1)
        return model.train()(IDS).logits

    options = {"family": "mixtral", "router_jitter_noise": 0.3}
    expected = run(stock(**options))
    assert_close(run(converted(**options)), expected, **CLOSE)
    assert not torch.allclose(run(stock("mixtral")), expected, **CLOSE)


def test_the_rule_of_routing_is_found_whatever_the_weights_are():
    for change in (lambda x: x.to("meta"), lambda x: x.gate.weight.data.zero_()):
        block = tiny("deepseek_v3").model.layers[0].mlp
        change(block)
        block.experts.down_proj.data.zero_()
        router = hf.from_block(block).router
        assert (router.score, router.scale, router.n_groups, router.group_best) == (
            "sigmoid",
            2.5,
            4,
            2,
        )


def train(model, folder, callbacks=(), resume=None):
    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True}
    args = TrainingArguments(folder, max_steps=2 if resume else 1, save_steps=1, **quiet)
    data = [{"input_ids": row, "labels": row} for row in IDS]
    trainer = Trainer(model, args, train_dataset=data, callbacks=list(callbacks))
    trainer.train(resume_from_checkpoint=resume)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe"])
def test_a_stock_checkpoint_does_not_resume_into_a_converted_model(family, tmp_path):
    train(stock(family), tmp_path)
    model = converted(family)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FlowError, match="before it was converted"):
        train(model, tmp_path, resume=True)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_dense_checkpoint_does_not_resume_into_an_upcycled_model(tmp_path):
    model = two_layers("llama")
    train(model, tmp_path)
    patterns.upcycle(model, 4)
    with pytest.raises(FlowError, match="before the model was upcycled"):
        train(model, tmp_path, [hf.RoutingCallback()], resume=True)


def test_a_partly_converted_model_loads_its_own_weights():
    model = stock()
    model.model.layers[0].mlp = hf.from_block(model.model.layers[0].mlp)
    patterns.prune_experts(model, [IDS], 4)
    assert not any(model.load_state_dict(model.state_dict()))
    with record(model) as rec:
        assert_close(results(model), results(hf.to_native(model)), **CLOSE)
    assert [len(entry.counts) for entry in rec.values()] == [4, 4]
