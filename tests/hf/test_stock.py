"""Records and replays of stock mixtures, in the settings that people run them in."""

import copy
import inspect
import pickle
import threading

import lightning
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from flowroute import (
    FlowError,
    MoE,
    Switch,
    hf,
    patterns,
    plot_load,
    record,
    replay,
    update_routers,
)
from flowroute.lightning import RoutingMonitor, UpdateRouters

from .every_family import IDS, N, build, output, tiny

FIRST = "model.layers.0.mlp"


def attributes(model):
    return [sorted(vars(x)) for x in model.modules()]


def choices_on(model, ids=IDS):
    with record(model) as rec, torch.no_grad():
        output(model, ids)
    return rec.choices()


def gradients(model, forced, backward_inside=True):
    model.zero_grad()
    with replay(model, forced):
        loss = model(IDS, labels=IDS, use_cache=False).loss
        if backward_inside:
            loss.backward()
    if not backward_inside:
        with torch.no_grad():  # as for a reference model
            output(model.eval())
        model.train()
        loss.backward()
    return {key: x.grad for key, x in model.named_parameters() if x.grad is not None}


def offloaded(model, folder):
    model.save_pretrained(folder / "whole")
    places = {name: "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {f"layers.{n}": "disk" if n else "cpu" for n in range(len(model.model.layers))}
    places = {f"model.{name}": x for name, x in places.items()} | {"lm_head": "cpu"}
    loaded = AutoModelForCausalLM.from_pretrained(
        folder / "whole", device_map=places, offload_folder=folder / "disk"
    )
    assert loaded.model.layers[1].mlp.experts.down_proj.is_meta
    return loaded


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "flowroute"])
def test_any_implementation_of_the_experts_is_served(implementation):
    hf.register()
    model, reference = tiny("qwen3_moe"), tiny("qwen3_moe")
    model.set_experts_implementation(implementation)
    forced = choices_on(model, IDS.flip(1))
    assert_close(forced, choices_on(reference, IDS.flip(1)))
    assert_close(gradients(model, forced), gradients(reference, forced), rtol=1e-3, atol=1e-4)
    assert_close(*(patterns.expert_scores(x, [IDS]) for x in (model, reference)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2", "deepseek_v3", "granitemoe"])
def test_forced_experts_get_the_weights_that_a_converted_model_gives_them(family):
    """The forced ones are from any group, also from those that the router has shut."""
    model, converted = tiny(family), tiny(family)
    hf.convert(converted)
    forced = {path: torch.rand(2, 12, N).argsort()[..., :2] for path in choices_on(model)}
    for choices in forced.values():
        choices[0, 3:6] = -1
    routers = [
        [
            x
            for key, x in gradients(m, forced).items()
            if key.endswith(("router.weight", ".gate.weight")) and "shared" not in key
        ]
        for m in (model, converted)
    ]
    assert len(routers[0]) == len(forced)
    assert_close(*routers, rtol=1e-3, atol=1e-5)
    for source, target in ((model, converted), (converted, model)):
        with record(source) as rec:
            output(source, IDS.flip(1))
        with replay(source, rec), replay(target, pickle.loads(pickle.dumps(rec))):
            assert_close(output(target), output(source), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gemma4"])
def test_a_checkpoint_recomputes_the_forced_experts_or_is_refused(family, use_reentrant):
    model = tiny(family).train()
    forced = choices_on(model, IDS.flip(1))
    expected = gradients(model, forced, backward_inside=False)
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    before = attributes(model)
    with record(model) as rec:
        assert_close(gradients(model, forced), expected)
    assert_close(rec.choices(), forced)
    assert attributes(model) == before
    with pytest.raises(FlowError, match="Keep the backward pass inside"):
        gradients(model, forced, backward_inside=False)
    model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert attributes(model) == before


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_retained_graph_is_not_recomputed_after_its_replay(use_reentrant):
    model = tiny("deepseek_v3").train()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with replay(model, choices_on(model, IDS.flip(1))):
        loss = output(model).sum()
        loss.backward(retain_graph=True)
    with pytest.raises(FlowError, match="Keep the backward pass inside"):
        loss.backward()


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4"])
def test_the_entropy_is_that_of_the_routers_probabilities(family):
    model, outputs = tiny(family), []
    block = next(x for x in model.modules() if hasattr(x, "experts"))
    router = block.router if family == "gemma4" else block.gate
    router.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    with record(model) as rec:
        output(model)
    shares = outputs[0] if family == "gemma4" else outputs[0].softmax(-1)
    expected = torch.special.entr(shares).sum(-1).mean().item()
    assert next(iter(rec.values())).entropy == pytest.approx(expected, rel=1e-5)


def test_records_may_end_in_any_order_and_the_inner_replay_wins():
    model = tiny("mixtral")
    before, own, other = attributes(model), choices_on(model), choices_on(model, IDS.flip(1))
    signature = inspect.signature(model.generate)
    first, second = record(model), record(model)
    early, late = first.__enter__(), second.__enter__()
    assert inspect.signature(model.generate) == signature
    with replay(model, dict.fromkeys(own, torch.arange(2).expand(2, 12, 2))), replay(model, other):
        output(model)
    first.__exit__(None, None, None)
    output(model)
    second.__exit__(None, None, None)
    assert_close(early.choices(), other)
    assert len(late[FIRST].routings) == 2
    assert attributes(model) == before


def test_other_threads_and_copies_are_left_alone():
    model = tiny("mixtral")
    expected, forced, results = output(model), choices_on(model, IDS.flip(1)), []
    with record(model) as rec, replay(model, forced):
        thread = threading.Thread(target=lambda: results.append(output(model)))
        thread.start()
        thread.join()
        stored = pickle.dumps(model)
        results += [output(x) for x in (copy.deepcopy(model), pickle.loads(stored))]
    assert b"flowroute" not in stored
    assert_close(results, [expected] * 3)
    assert not rec.choices()


def test_a_pickled_record_has_no_weights_and_needs_no_transformers():
    model = tiny("gpt_oss")
    with record(model, valid=torch.ones_like(IDS)) as rec:
        model.generate(IDS, max_new_tokens=2, prefill_chunk_size=5)
    stored = pickle.dumps(rec)
    assert b"transformers" not in stored
    assert_close(pickle.loads(stored).choices(), rec.choices())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x[..., :1], "have 1 slot for each row, but its router fills 2"),
        (lambda x: x[:, :5], "Pad the choices with -1"),
        (lambda x: x[..., [0, 0]], "name a branch twice"),
        (lambda x: x + N, "Pass numbers from 0 to 7"),
        (lambda x: x.index_fill(-1, torch.tensor(0), -1), "runs every slot"),
        (lambda x: -2 - x, "runs every slot"),
    ],
)
def test_choices_that_a_stock_mixture_cannot_run_are_refused(change, words):
    model = tiny("mixtral")
    expected, before, choices = output(model), attributes(model), choices_on(model)
    with (
        pytest.raises(FlowError, match=words),
        replay(model, choices | {FIRST: change(choices[FIRST])}),
    ):
        output(model)
    assert attributes(model) == before
    assert not torch.overrides.has_torch_function((IDS,))
    assert torch.equal(output(model), expected)


def test_a_hook_that_changes_the_forced_choice_and_a_fused_block_are_refused():
    model = tiny("mixtral")
    choices, block = choices_on(model), model.get_submodule(FIRST)
    with block.experts.register_forward_pre_hook(lambda _, x: (x[0], (x[1] + 1) % N, x[2])):
        assert torch.equal(choices_on(model)[FIRST], (choices[FIRST] + 1) % N)
        with pytest.raises(FlowError, match="other experts ran"), replay(model, choices):
            output(model)
        with replay(model, choices | {FIRST: None}):
            output(model)
    block.forward = torch.zeros_like
    with pytest.raises(FlowError, match="`record` can't.*without calling its experts"):
        choices_on(model)


def test_a_mixture_that_is_not_served_does_not_stop_the_record_of_a_switch():
    model = nn.ModuleDict({"body": tiny("llama4"), "head": MoE(128, 8, 4)})
    with record(model) as rec:
        model["head"](output(model["body"]))
    assert list(rec.choices()) == ["head"]
    with pytest.raises(FlowError, match="`record` can't serve the Llama4TextMoe"):
        rec["body.model.layers.0.feed_forward"]


def test_a_stock_mixture_in_a_branch_has_counts_but_no_choices():
    switch = Switch(lambda x: x[:, 0, 0] > 0, [tiny("mixtral").get_submodule(FIRST), nn.Identity()])
    x = torch.randn(9, 5, 64)
    with record(switch) as rec:
        switch(x)
    assert rec["branches.0"].counts.sum() == 10 * (x[:, 0, 0] <= 0).sum()
    with pytest.raises(FlowError, match="gets only the rows that '' sends it"):
        rec.choices()


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [], "target_parameters": ["gate.weight", "experts.down_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["gate"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]},
    ],
)
def test_a_model_with_an_adapter_is_served(options):
    stock = tiny("qwen3_moe")
    forced = choices_on(stock, IDS.flip(1))
    model = get_peft_model(copy.deepcopy(stock), LoraConfig(r=2, **options))
    forced = {f"base_model.model.{path}": x for path, x in forced.items()}
    assert any(x.any() for key, x in gradients(model, forced).items() if "gate" in key)
    with replay(model, forced), record(model) as rec, model.disable_adapter():
        output(model)
    assert_close(rec.choices(), forced)
    with pytest.raises(FlowError, match="adapter|modules_to_save"):
        patterns.prune_experts(model, [IDS], 4)


def test_a_compiled_model_is_recorded_in_one_graph_that_later_records_use_again():
    model, graphs = build("mixtral", num_hidden_layers=2), []
    model.set_experts_implementation("batched_mm")
    expected = choices_on(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    with torch.no_grad():
        output(compiled)
        for _ in range(3):
            assert_close(choices_on(compiled), expected)
            output(compiled)
    assert len(graphs) == 2


def test_a_compiled_model_is_replayed():
    model = build("mixtral", num_hidden_layers=2)
    forced = choices_on(model, IDS.flip(1))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    output(compiled)
    assert_close(gradients(compiled, forced).popitem()[1], gradients(model, forced).popitem()[1])


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_a_model_on_disk_is_recorded_replayed_pruned_and_saved(family, tmp_path):
    whole = tiny(family)
    model, forced = offloaded(whole, tmp_path), choices_on(whole, IDS.flip(1))
    assert_close(choices_on(model, IDS.flip(1)), forced)
    with replay(model, forced), replay(whole, forced):
        assert_close(output(model), output(whole))
    for keep in (6, 4):
        assert patterns.prune_experts(model, [IDS], keep) == patterns.prune_experts(
            whole, [IDS], keep
        )
        assert_close(output(model), output(whole))
    assert all(layer.mlp.experts.down_proj.is_meta for layer in model.model.layers[1:])
    model.save_pretrained(tmp_path / "pruned")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "pruned")
    assert_close(dict(loaded.state_dict()), dict(whole.state_dict()), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "whole")  # which it reads its weights from
    assert_close(output(model), output(whole))


def test_scores_leave_padding_out_and_kept_experts_can_be_named():
    model, twin = tiny("deepseek_v3"), tiny("deepseek_v3")
    mask = (torch.arange(12) < 7).expand(2, -1).long()
    scores = patterns.expert_scores(model, [{"input_ids": IDS, "attention_mask": mask}])
    assert_close(scores, patterns.expert_scores(model, [IDS[:, :7]]), rtol=1e-4, atol=0)
    kept = patterns.prune_experts(model, [IDS[:, :7]], 4)
    for path, own in kept.items():
        best = scores[path].view(2, 4).argsort(descending=True, stable=True)[:, :2]
        assert own == sorted((best + torch.tensor([[0], [4]])).flatten().tolist())
    assert (
        patterns.prune_experts(twin, keep={k: torch.tensor(x[::-1]) for k, x in kept.items()})
        == kept
    )
    assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert twin.config.n_routed_experts == 4


def test_experts_are_scored_inside_a_record_and_a_replay():
    model = tiny("mixtral")
    before, choices = attributes(model), choices_on(model)
    with (
        record(model) as rec,
        replay(model, dict.fromkeys(choices, torch.arange(2).expand(2, 12, 2))),
    ):
        scores = patterns.expert_scores(model, [IDS])
    assert rec[FIRST].counts.tolist() == [24, 24, 0, 0, 0, 0, 0, 0]
    assert torch.equal(scores[FIRST] > 0, rec[FIRST].counts > 0)
    assert attributes(model) == before


def everywhere(kept):
    return {"keep": {f"model.layers.{n}.mlp": kept for n in (1, 2, 3)}}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"keep": 5}, "2 equal groups.*multiple of 2"),
        ({"keep": 2}, "4 or more"),
        ({"keep": None}, "keep is None"),
        ({"batches": None}, "`batches` is None"),
        ({"where": lambda path: "layers.1" in path}, "one number for all layers.*hf.convert"),
        ({"keep": {"model.layers.1.mlp": 4, "model.layers.2.mlp": 6}}, "one number for all"),
        ({"keep": {"model.layer.1.mlp": 4}}, "Did you mean 'model.layers.1.mlp'"),
        (everywhere([0, 1, 2, 4]), r"has \[3, 1\] experts"),
        (everywhere([0, 1, 4, 8]), "names 8 twice, or no expert"),
        (everywhere([0, 1, 4, 4]), "names 4 twice"),
        (everywhere([True, False] * 4), "names True"),
        (everywhere(9), "it has 8 experts"),
    ],
)
def test_a_pruning_that_the_model_cannot_hold_changes_nothing(arguments, words):
    model = tiny("deepseek_v3")
    parameters, config = list(model.parameters()), model.config.to_dict()
    with pytest.raises(FlowError, match=words):
        patterns.prune_experts(model, **{"batches": [IDS], "keep": 4} | arguments)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model.config.to_dict() == config


def test_pruning_keeps_types_and_frozen_weights_and_stops_an_old_optimizer():
    model = tiny("deepseek_v3").bfloat16()
    block = model.model.layers[1].mlp
    block.gate.float().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    patterns.prune_experts(
        nn.ModuleDict({"lm": model}),
        keep={f"lm.{k}": x for k, x in everywhere([0, 1, 4, 5])["keep"].items()},
    )
    assert (block.gate.weight.dtype, block.experts.down_proj.dtype) == (
        torch.float32,
        torch.bfloat16,
    )
    assert (block.gate.weight.requires_grad, block.experts.down_proj.requires_grad) == (False, True)
    model(IDS, labels=IDS).loss.backward()
    with pytest.raises(FlowError, match="Make a new optimizer"):
        optimizer.step()


def test_upcycle_leaves_the_shared_experts_of_a_stock_mixture():
    model = tiny("deepseek_v3")
    assert patterns.upcycle(model, 4) == 1
    assert [k for k, x in model.named_modules() if isinstance(x, Switch)] == [f"{FIRST}.moe"]


def test_the_trainers_log_has_the_load_and_its_training_is_that_of_the_stock_model(tmp_path):
    mask = (torch.arange(12) < 9).long()
    data = [{"input_ids": x, "labels": x, "attention_mask": mask} for x in IDS]
    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "save_strategy": "no"}
    quiet |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    args = TrainingArguments(
        tmp_path, max_steps=2, logging_steps=1, optim="sgd", learning_rate=0.5, **quiet
    )
    plain, model = (
        build("gpt_oss", output_router_logits=True, router_aux_loss_coef=0.5) for _ in "ab"
    )
    with record(model, valid=mask.expand(2, -1)) as rec:
        model(IDS, attention_mask=mask.expand(2, -1))
    before = attributes(model)
    Trainer(plain, args, train_dataset=data).train()
    trainer = Trainer(model, args, train_dataset=data, callbacks=[hf.RoutingCallback()])
    trainer.train()
    load = [trainer.state.log_history[0][f"routing/{FIRST}/load/{n}"] for n in range(N)]
    assert_close(torch.tensor(load), rec[FIRST].counts / 36)
    assert_close(model.state_dict(), plain.state_dict())
    assert attributes(model)[1:] == before[1:]
    assert f"eval_routing/{FIRST}/entropy" in trainer.evaluate(data)


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = tiny("qwen3_5_moe").train()

    def training_step(self, ids):
        return self.lm(ids, labels=ids).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(model, callback):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(IDS))
    return trainer.callback_metrics


def test_lightning_logs_the_load_and_a_plot_shows_it():
    model = Lit()
    before = attributes(model.lm)
    assert fit(model, RoutingMonitor())[f"routing/lm.{FIRST}/train/imbalance"] > 1
    assert attributes(model.lm) == before
    with record(model.lm) as rec:
        model.lm(IDS)
    (panel,) = plot_load(rec, FIRST).axes
    assert [bar.get_height() for bar in panel.patches] == rec[FIRST].counts.tolist()
    for update in (lambda: update_routers(model.lm, rec), lambda: fit(model, UpdateRouters())):
        with pytest.raises(FlowError, match="follow no load.*hf.convert"):
            update()
