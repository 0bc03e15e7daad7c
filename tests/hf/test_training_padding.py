"""In a Trainer, padding takes no real token's place, and the losses get the weight that is due."""

import copy

import pytest
import transformers
from torch.nn.functional import pad
from torch.testing import assert_close
from transformers import Trainer

from flowroute import MixtureOfDepths, MoE, patterns
from flowroute.routers import ExpertChoiceRouter, SinkhornRouter, TopKRouter

from .training import VOCAB, assert_same, batches, dense_llama, llama, mixtral, trainer_for

ROUTERS = {
    "capacity": lambda: TopKRouter(16, 4, capacity_factor=1.0),
    "sinkhorn": lambda: SinkhornRouter(16, 4),
    "expert choice": lambda: ExpertChoiceRouter(16, 4),
}


def comparing(kind):
    model = dense_llama()
    for layer in model.model.layers:
        if kind == "depths":
            layer.mlp = MixtureOfDepths(16, layer.mlp, 0.5)
        else:
            layer.mlp = MoE(16, 8, 4, router=ROUTERS[kind]())
    return model


def padded(batch, n=7):
    return {key: pad(x, (0, n), value=-100 * (key == "labels")) for key, x in batch.items()}


@pytest.mark.parametrize("kind", [*ROUTERS, "depths"])
def test_more_padding_changes_nothing(kind, tmp_path):
    model, data = comparing(kind), batches(3)
    twin = copy.deepcopy(model)
    trainer_for(model, data, tmp_path).train()
    trainer_for(twin, list(map(padded, data)), tmp_path).train()
    assert_same(twin, model, atol=1e-5)
    assert not any(x._forward_pre_hooks for x in model.modules())


class TwoPasses(Trainer):
    def compute_loss(self, model, inputs, **_):
        flipped = {key: x.flip(0) for key, x in inputs.items()}
        return model(**inputs).loss + model(**flipped).loss


@pytest.mark.parametrize("kind", ["capacity", "depths"])
def test_a_checkpoint_repeats_each_pass_with_its_own_mask(kind, tmp_path):
    model, data = comparing(kind), batches(3)
    twin = copy.deepcopy(model)
    trainer_for(model, data, tmp_path, TwoPasses).train()
    trainer_for(twin, data, tmp_path, TwoPasses, gradient_checkpointing=True).train()
    assert_same(twin, model)


def test_an_evaluation_that_compares_rows_gets_the_mask_too(tmp_path):
    model, data = comparing("depths"), batches(2)
    for layer in model.model.layers:
        layer.mlp.causal = False
    trainer = trainer_for(model, data, tmp_path)
    losses = [trainer.evaluate(x)["eval_loss"] for x in (data, list(map(padded, data)))]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


def test_a_causal_model_that_ignores_the_count_of_labels_sums_the_routers_losses_too(tmp_path):
    sizes = {"d_model": 16, "decoder_layers": 1, "encoder_layers": 1, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(
        vocab_size=VOCAB, decoder_attention_heads=2, dropout=0.0, **sizes
    )
    model = transformers.BartForCausalLM(config)
    patterns.upcycle(model, 4, balance_coef=1.0)
    twin, data = copy.deepcopy(model), batches(1)
    trainer_for(model, data, tmp_path, gradient_accumulation_steps=1, learning_rate=0.4).train()
    trainer_for(twin, data * 4, tmp_path, gradient_accumulation_steps=4, learning_rate=0.1).train()
    assert_same(twin, model)


@pytest.mark.parametrize("is_users", [False, True])
def test_a_trainers_coefficient_of_zero_turns_off_the_losses_that_the_user_has_not_set(
    is_users, tmp_path
):
    model, twin = (llama(), llama()) if is_users else (mixtral(), mixtral(router_aux_loss_coef=0.0))
    routers = [x for x in model.modules() if isinstance(x, TopKRouter)]
    before, trainer = [x.balance_coef for x in routers], trainer_for(model, batches(3), tmp_path)
    trainer.args.router_aux_loss_coef = 0.0  # as in TRL's configurations
    trainer.train()
    trainer_for(twin, batches(3), tmp_path).train()
    assert_same(twin, model)
    assert_close([x.balance_coef for x in routers], before)
