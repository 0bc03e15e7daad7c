"""A Trainer with RoutingCallback ends with the parameters and biases of a plain loop."""

import copy
import io
from types import SimpleNamespace

import accelerate
import peft
import pytest
import torch
import transformers
from transformers import Trainer

from flowroute import FlowError, MixtureOfDepths, MoE, patterns, record
from flowroute.hf import RoutingCallback, convert
from flowroute.hf.training import sums_losses
from flowroute.routing.recording.log import OPEN_RECORDS

from .training import (
    LENGTH,
    RATE,
    SIZES,
    VOCAB,
    assert_same,
    batches,
    by_batches,
    by_tokens,
    classifier,
    dense_llama,
    llama,
    logits_of,
    mask_of,
    mixtral,
    n_targets,
    plain_loop,
    plain_step,
    summed_loss,
    trainer_for,
    with_classes,
    with_own_loss,
)

DATA = batches(5)  # a step of three micro-batches, and a short one of two


@pytest.fixture
def check(tmp_path):
    def check(make=llama, data=DATA, task=by_tokens, valid=mask_of, **options):
        model = make()
        expected = copy.deepcopy(model)
        trainer = trainer_for(model, data, tmp_path, **options)
        trainer.train()
        plain_loop(expected, list(data), task, valid)
        assert_same(model, expected)
        return trainer

    return check


def computing(task):
    """A subclass whose loss is a mean over its own micro-batch."""

    class Subclass(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.model_accepts_loss_kwargs = False

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return task(model, inputs, [inputs])

    return Subclass


def test_accumulation_weighs_the_losses_as_a_plain_loop_does_in_a_short_last_step_too(check):
    model = check().model
    assert model.model.layers[1].mlp.moe.router.balance_bias.abs().max() == pytest.approx(0.02)


@pytest.mark.parametrize("wrong", ["padding counts", "no loss"])
def test_the_comparison_would_notice(check, wrong):
    def valid(batch):
        return None if wrong == "padding counts" else 0 * mask_of(batch)

    with pytest.raises(AssertionError):
        check(valid=valid)


def test_a_model_that_takes_no_count_of_tokens(check):
    def make():
        model = llama()
        model.accepts_loss_kwargs = False
        return model

    check(make, task=by_batches)


@pytest.mark.parametrize("is_summed", [False, True])
def test_a_classifiers_routers_weigh_the_same_whether_its_losses_are_summed_or_not(
    check, is_summed
):
    def make():
        model = classifier()
        model.accepts_loss_kwargs = is_summed
        return model

    data = with_classes(DATA)
    options = {"data": data[:3], "learning_rate": RATE / 3} if is_summed else {"data": data}
    check(make, task=lambda model, batch, group: model(**batch).loss, **options)


def test_a_model_of_an_unknown_kind_that_divides_by_the_count_is_not_taken_for_summed(check):
    def make():
        model = llama()
        model.loss_type = None  # as GPT-2's is
        return model

    data = copy.deepcopy(DATA)
    for batch in data:
        batch["labels"][:, 0] = -100  # the Trainer counts it for such a model
    check(make, data)


@pytest.mark.parametrize("make", [llama, lambda: mixtral(output_router_logits=True)])
def test_a_first_micro_batch_without_labels_is_not_taken_for_summed(make, tmp_path):
    batch = DATA[0] | {"labels": torch.full_like(DATA[0]["labels"], -100)}
    assert sums_losses(trainer_for(make(), DATA, tmp_path), batch) is False


def test_a_model_that_was_stored_without_cutoffs_trains_with_accumulation(tmp_path):
    model = llama()
    layer = model.model.layers[0].mlp = MixtureOfDepths(16, model.model.layers[0].mlp, 0.5)
    layer.load_state_dict({key: x for key, x in layer.state_dict().items() if "cutoffs" not in key})
    data = [{key: x[:1] for key, x in batch.items()} for batch in DATA]
    trainer_for(model, data, tmp_path).train()
    assert layer.router.cutoffs.n_batches == len(data)


def test_a_stream_that_ends_in_the_middle_of_a_step(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        n_epochs = 0

        def __iter__(self):
            self.n_epochs += 1
            return iter(DATA)

    model, expected, stream = llama(), llama(), Stream()
    options = {"max_steps": 2, "accelerator_config": {"dispatch_batches": False}}
    trainer_for(model, stream, tmp_path, **options).train()
    plain_loop(expected, DATA[:3])
    # The Trainer of transformers 5.17 adds the short step's gradients to the next epoch's first.
    plain_step(expected, [DATA[3:], DATA[:3]][: stream.n_epochs])
    assert_same(model, expected)


def test_checkpointing_counts_each_pass_once(check):
    check(gradient_checkpointing=True)


REENTRANT = {
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": True},
}


def test_a_reentrant_checkpoint_is_refused_if_it_would_cut_a_loss(check):
    with pytest.raises(FlowError, match="use_reentrant=False"):
        check(**REENTRANT)


def test_a_reentrant_checkpoint_serves_routers_that_only_have_a_bias(check):
    check(lambda: llama(balance_coef=0.0), **REENTRANT)


def test_bfloat16(check):
    def task(model, batch, group):
        with torch.autocast("cpu", torch.bfloat16):
            logits = logits_of(model, batch)
        return summed_loss(logits.float(), batch["labels"]) / n_targets(group) * len(group)

    check(task=task, data=batches(7)[:4], bf16=True)


def test_a_gradient_scaler_scales_the_routers_losses_too(check):
    class Scaled(Trainer):
        def create_accelerator_and_postprocess(self):  # accelerate makes a scaler only for a GPU
            super().create_accelerator_and_postprocess()
            self.accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0, growth_interval=1)

    assert check(cls=Scaled).accelerator.scaler.get_scale() == 4096


def loss_of_logits(outputs, labels, num_items_in_batch):
    return summed_loss(outputs.logits, labels) / num_items_in_batch


def test_compute_loss_func(check):
    check(with_={"compute_loss_func": loss_of_logits})


def test_label_smoothing(check):
    def task(model, batch, group):
        logits, labels = logits_of(model, batch)[:, :-1], batch["labels"][:, 1:]
        total = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), reduction="sum", label_smoothing=0.1
        )
        return total * len(group) / n_targets(group)

    check(task=task, label_smoothing_factor=0.1)


def test_rollouts_and_reference_passes_count_toward_nothing(check):
    def task(model, batch, group):
        prompt = batch["input_ids"][:2, :2]
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
        with torch.no_grad():
            model(batch["input_ids"][:1])
        return by_batches(model, batch, group)

    check(cls=computing(task), task=by_batches)


def test_two_passes_share_the_weight_and_each_has_its_own_mask(tmp_path):
    def halves(batch):
        return batch, {key: x[1:, :4] for key, x in batch.items()}

    def task(model, batch, group):
        return sum(by_batches(model, half, None) for half in halves(batch)) / 2

    model, expected = llama(), llama()
    trainer_for(model, DATA, tmp_path, computing(task)).train()
    plain_loop(expected, [half for batch in DATA for half in halves(batch)], by_batches, size=6)
    assert_same(model, expected)


def by_backbone(model, batch, group):
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return summed_loss(model.lm_head(hidden), batch["labels"]) / n_targets([batch])


def by_one_layer(model, batch, group):
    return model.model.layers[0].mlp(model.model.embed_tokens(batch["input_ids"])).square().mean()


@pytest.mark.parametrize("task", [by_backbone, by_one_layer])
def test_a_subclass_may_call_an_inner_module(check, task):
    check(cls=computing(task), task=task)


def test_a_module_of_ones_own_around_the_model(check):
    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, ids, real, labels):
            return {"loss": self.inner(ids, attention_mask=real, labels=labels).loss}

    data = [dict(zip(["ids", "real", "labels"], x.values(), strict=True)) for x in DATA]
    check(Outer, data, lambda model, batch, _: model(**batch)["loss"], lambda x: x["real"])


def test_a_converted_mixtral(check):
    check(mixtral)


def test_a_converted_deepseek_moves_its_bias(check):
    def make():
        experts = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
        ranks = {"kv_lora_rank": 4, "q_lora_rank": 4, "moe_intermediate_size": 8}
        heads = {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
        options = SIZES | experts | ranks | heads | {"first_k_dense_replace": 1}
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**options))
        convert(model)
        return model

    bias = check(make).model.model.layers[1].mlp.router.balance_bias
    assert bias.abs().max() == pytest.approx(2e-3)


def with_router_logits():
    return mixtral(output_router_logits=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"with_": {"compute_loss_func": loss_of_logits}}, {"gradient_checkpointing": True}],
    ids=["the model's loss", "a loss of the logits", "checkpoints"],
)
def test_the_models_own_balance_loss_counts_once_in_a_step(check, options):
    check(with_router_logits, task=with_own_loss, **options)


def test_the_models_own_balance_loss_counts_once_under_peft(check):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    check(lambda: peft.get_peft_model(with_router_logits(), config), task=with_own_loss)


def test_a_subclass_that_weighs_the_models_own_balance_loss_keeps_its_weight(check):
    def task(model, batch, group):
        output = model(**batch)
        return output.loss - 0.2 * output.aux_loss

    check(with_router_logits, task=task, cls=computing(task))


def test_a_balance_loss_that_is_left_to_the_model_and_never_computed_is_refused(check):
    with pytest.raises(FlowError, match="Set output_router_logits=False"):
        check(with_router_logits, cls=computing(by_backbone))


def test_a_reentrant_checkpoint_is_refused_if_it_would_cut_the_models_own_loss(check):
    with pytest.raises(FlowError, match=r"own `aux_loss`.*use_reentrant=False"):
        check(with_router_logits, **REENTRANT)


def test_lora(check):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )

    def make():
        model = peft.get_peft_model(llama(), config)
        model.get_base_model().model.layers[1].mlp.moe.router.requires_grad_()
        return model

    layers = check(make).model.get_base_model().model.layers
    assert [bool(x.mlp.moe.router.balance_bias.any()) for x in layers] == [False, True]


def test_prefix_tuning_whose_mask_is_longer_than_the_rows(check):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    check(lambda: peft.get_peft_model(llama(), config))


def test_a_compiled_model_is_not_compiled_again_for_each_step(check):
    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            counts.append(torch._dynamo.utils.counters["frames"]["total"])

    counts, callbacks = [], [RoutingCallback(), Counting()]
    torch._dynamo.reset()
    check(torch_compile_backend="eager", with_={"callbacks": callbacks})
    assert counts[0] == counts[1] > 0


def test_packed_batches_have_no_padding(check):
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]])
    ids = [batch["input_ids"][:1] for batch in DATA]
    data = [{"input_ids": x, "labels": x, "position_ids": positions} for x in ids]

    def make():
        model = llama()
        model.config.use_cache = False  # as the Trainer does. A cache turns packing off.
        return model

    check(make, data)


@pytest.mark.parametrize("additive", [False, True])
def test_the_padding_in_a_mask_of_four_dimensions(check, additive):
    def widened(batch):
        mask = (mask_of(batch)[:, None, None] * torch.ones(LENGTH, LENGTH).tril()).bool()
        return batch | {"attention_mask": torch.where(mask, 0, -1e9) if additive else mask}

    check(data=[*map(widened, DATA)], valid=lambda batch: batch["labels"] != -100)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    model = transformers.T5ForConditionalGeneration(config)
    for stack in (model.encoder, model.decoder):
        stack.block[0].layer[-1].DenseReluDense = MoE(16, 8, 4, balance_coef=0.5, bias_rate=0.01)
    model.accepts_loss_kwargs = False
    return model


@pytest.mark.parametrize("has_decoder_mask", [False, True])
def test_an_encoder_and_a_decoder_each_have_their_own_padding(check, has_decoder_mask):
    data = [batch | {"labels": batch["labels"].roll(1, 0)[:, :5].contiguous()} for batch in DATA]
    if has_decoder_mask:  # it is one token longer than the labels, and has the last word
        for batch in data:
            batch["decoder_attention_mask"] = (batch["labels"].roll(1, 1) != -100).long()
            batch["decoder_attention_mask"][:, 0] = 1

    def valid(batch):
        decoder = batch.get("decoder_attention_mask", batch["labels"] != -100)
        return {"encoder": mask_of(batch), "decoder": decoder}

    check(t5, data, lambda model, batch, _: model(**batch).loss, valid)


def test_an_evaluation_that_generates_counts_each_real_token_of_the_encoder(tmp_path):
    args = transformers.Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True, generation_num_beams=2, report_to=[]
    )
    model, (batch, *_) = t5(), DATA
    data = [{key: x[row] for key, x in batch.items()} for row in range(3)]
    trainer = transformers.Seq2SeqTrainer(model, args, callbacks=[RoutingCallback()])
    metrics, path = trainer.predict(data, max_length=4).metrics, "encoder.block.0.layer.1"
    with record(model.encoder, valid=mask_of(batch)) as rec:
        model.encoder(batch["input_ids"], mask_of(batch))
    (entry,) = rec.values()
    imbalance = metrics[f"test_routing/{path}.DenseReluDense/imbalance"]
    assert imbalance == pytest.approx(entry.imbalance)


def test_an_evaluation_that_generates_has_the_same_figures_with_a_static_cache(tmp_path):
    def figures(**options):
        config = transformers.GenerationConfig(max_new_tokens=3, pad_token_id=0, **options)
        args = transformers.Seq2SeqTrainingArguments(
            tmp_path, use_cpu=True, predict_with_generate=True, generation_config=config
        )
        trainer = transformers.Seq2SeqTrainer(mixtral(), args, callbacks=[RoutingCallback()])
        data = [{key: x[row].flip(0) for key, x in DATA[0].items()} for row in range(3)]
        return {key: x for key, x in trainer.predict(data).metrics.items() if "routing" in key}

    expected = figures()
    assert expected
    assert figures(cache_implementation="static") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("place", ["before", "forward", "after", "backward"])
def test_an_interrupted_run_leaves_nothing_behind(tmp_path, place):
    def interrupt(where):
        if where == place and trainer.state.global_step == 0 and not caught:
            raise KeyboardInterrupt

    def task(model, batch, group):
        interrupt("before")
        with model.model.norm.register_forward_hook(lambda *_: interrupt("forward")):
            loss = by_batches(model, batch, group)
        interrupt("after")
        loss.register_hook(lambda _: interrupt("backward"))
        return loss

    model, expected, caught = llama(), llama(), []
    trainer = trainer_for(model, DATA, tmp_path, computing(task))
    with pytest.raises(KeyboardInterrupt) as error:
        trainer.train()
    caught.append(error)  # with its frames, as a notebook keeps them
    assert not OPEN_RECORDS.logs
    assert not any(x._forward_hooks or x._forward_pre_hooks for x in model.modules())
    assert "backward" not in vars(trainer.accelerator)
    trainer.train()
    plain_loop(expected, DATA, by_batches)
    assert_same(model, expected)


def test_the_model_can_be_copied_and_pickled_during_a_run(check):
    class Saving(transformers.TrainerCallback):
        def on_substep_end(self, *args, model, **kwargs):
            torch.save(copy.deepcopy(model), io.BytesIO())

    check(with_={"callbacks": [Saving(), RoutingCallback()]})


def test_the_callback_can_be_added_and_removed_later(tmp_path):
    model, expected = llama(), llama()
    trainer = trainer_for(model, DATA, tmp_path, with_={"callbacks": []})
    trainer.add_callback(RoutingCallback)
    trainer.train()
    plain_loop(expected, DATA)
    assert_same(model, expected)
    trainer.remove_callback(RoutingCallback)
    assert not any("routing" in key for key in trainer.evaluate(DATA))


def test_a_model_without_a_routed_layer_is_refused(check):
    with pytest.raises(FlowError, match="has no mixture.*upcycle"):
        check(dense_llama)


def test_an_optimizer_from_before_the_pruning_is_refused(check):
    trainer = check(data=DATA[:1])
    patterns.prune_experts(trainer.model, DATA[:1], 3)
    with pytest.raises(FlowError, match=r"was replaced .*or a new Trainer"):
        trainer.train()
    check(lambda: trainer.model, data=DATA[:1])


@pytest.mark.parametrize("kind", ["some", "copies", "placeholder"])
def test_an_optimizer_need_not_hold_the_experts_themselves(tmp_path, kind):
    model = llama()
    held = {
        "some": [model.lm_head.weight],
        "copies": list(llama().parameters()),
        "placeholder": [torch.zeros(1, 1)],
    }
    optimizers = torch.optim.SGD(held[kind]), None
    assert trainer_for(model, DATA[:1], tmp_path, with_={"optimizers": optimizers}).train()


def test_a_second_callback_is_refused(check):
    with pytest.raises(FlowError, match="Remove the others"):
        check(with_={"callbacks": [RoutingCallback(), RoutingCallback()]})


def test_a_call_without_a_trainer_is_refused():
    with pytest.raises(FlowError, match="can't find the Trainer"):
        RoutingCallback().on_train_begin(None, transformers.TrainerState(), None)


@pytest.mark.parametrize(
    ("n_gpu", "kind", "n_parts", "remedy"),
    [
        (2, "NO", 1, "torchrun"),
        (1, "DEEPSPEED", 1, "DDP or FSDP2"),
        (1, "FSDP", 2, "data parallel"),
    ],
)
def test_a_set_up_that_splits_a_batch_is_refused(tmp_path, n_gpu, kind, n_parts, remedy):
    trainer = trainer_for(llama(), DATA, tmp_path)
    trainer.args._n_gpu = n_gpu
    trainer.accelerator = SimpleNamespace(
        distributed_type=accelerate.DistributedType(kind),
        parallelism_config=SimpleNamespace(tp_size=1, cp_size=n_parts, sp_size=1),
    )
    with pytest.raises(FlowError, match=remedy):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)


def test_a_backward_pass_that_bypasses_the_accelerator_is_refused(check):
    class Direct(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model(**inputs).loss
            loss.backward()
            return loss.detach()

    with pytest.raises(FlowError, match="in place of loss.backward"):
        check(cls=Direct)


def test_a_second_backward_pass_in_one_micro_batch_is_refused(check):
    class Twice(Trainer):
        def training_step(self, *args):
            return super().training_step(*args) + super().training_step(*args)

    with pytest.raises(FlowError, match="backward once"):
        check(cls=Twice)


def test_a_switch_inside_a_switch_trains_without_padding_and_is_refused_with_it(check):
    def make():
        model = llama()
        model.model.layers[0].mlp = MixtureOfDepths(16, model.model.layers[0].mlp, 0.5)
        return model

    check(make, [{key: x[:1] for key, x in batch.items()} for batch in DATA], valid=lambda _: None)
    with pytest.raises(FlowError, match="batches without padding"):
        check(make)
