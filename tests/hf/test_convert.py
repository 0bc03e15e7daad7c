"""`from_block` and `convert`."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

import flowroute
from flowroute import FlowError, MoE, hf, record
from flowroute.routers import FixedRouter

from ..helpers import gradients
from .models import IDS, MATCHED, block_of, mixtures_in, tiny, two_layers

WITH_OWN_LOSS = ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe", "olmoe"]


def stock_returns_router_logits(model):
    """Granite MoE of transformers 5.17 takes `output_router_logits`, but collects none."""
    return model(IDS, output_router_logits=True).router_logits is not None


@pytest.mark.parametrize("family", MATCHED)
def test_a_block_becomes_an_equal_moe(device, family):
    block = block_of(tiny(family)).to(device)
    state, moe = torch.get_rng_state(), flowroute.hf.from_block(block)
    assert torch.equal(torch.get_rng_state(), state)
    x = torch.randn(3, 20, 16, device=device, requires_grad=True)
    actual, expected, sources = moe(x), block(x), [x, *block.parameters()]
    close = {"rtol": 1e-3, "atol": 1e-4}
    assert isinstance(moe, MoE)
    assert_close(actual, expected, **close)
    assert_close(gradients(actual, sources), gradients(expected, sources), **close)
    with torch.autocast(device.type, torch.bfloat16):
        assert flowroute.hf.from_block(block)(x).isfinite().all()
    half = flowroute.hf.from_block(copy.deepcopy(block).bfloat16())
    assert half(x.bfloat16()).dtype == torch.bfloat16


def test_the_balance_loss_of_transformers_is_k_times_ours():
    model = tiny("mixtral", output_router_logits=True)
    block, inputs = block_of(model), []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    theirs = model(torch.randint(32, (2, 9))).aux_loss
    router = flowroute.hf.from_block(block).router
    assert_close(theirs, 2 * router.losses(router(inputs[0]))["balance"][0])


class Sharper(MixtralTopKRouter):
    def forward(self, x):
        return super().forward(1.01 * x)


def changed(change):
    block = block_of(tiny("mixtral"))
    change(block)
    return block


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: block_of(tiny("gpt_oss")), "GptOssMLP, because.*gate function"),
        (lambda: nn.Linear(2, 2), "The block is a Linear"),
        (lambda: changed(lambda b: setattr(b.gate, "__class__", Sharper)), "no TopKRouter"),
        (lambda: changed(lambda b: setattr(b.experts, "_apply_gate", abs)), "gate function"),
        (lambda: changed(lambda b: b.add_module("extra", nn.Linear(1, 1))), "no place for"),
        (
            lambda: changed(lambda b: b.experts.register_forward_hook(lambda *a: a[2] * 1.01)),
            "computes something else",
        ),
    ],
)
def test_a_block_that_cannot_be_matched_is_refused(make, words):
    with pytest.raises(FlowError, match=words):
        flowroute.hf.from_block(make())


@pytest.mark.parametrize("family", MATCHED)
def test_convert_replaces_every_block_and_keeps_the_logits(family):
    model = two_layers(family)
    expected, parameters = model(IDS).logits, set(model.parameters())
    assert hf.convert(model) == 2
    assert len(mixtures_in(model)) == 2
    assert set(model.parameters()) == parameters
    assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert hf.convert(model) == 0


@pytest.mark.parametrize("n_converted", [1, 2])
@pytest.mark.parametrize("family", WITH_OWN_LOSS)
def test_the_model_keeps_its_router_logits_and_its_own_loss(family, n_converted):
    model = two_layers(family, output_router_logits=True, router_aux_loss_coef=0.5).train()
    if not stock_returns_router_logits(model):
        pytest.skip("the stock model has no loss of its own in this version")
    batch = {"input_ids": IDS, "labels": IDS, "attention_mask": (IDS > 5).long()}
    parameters, expected = list(model.parameters()), model(**batch)
    for layer in model.model.layers[:n_converted]:
        name = "mlp" if hasattr(layer, "mlp") else "block_sparse_moe"
        setattr(layer, name, hf.from_block(getattr(layer, name)))
    with record(model) as rec:
        actual = model(**batch)
    close = {"rtol": 1e-3, "atol": 1e-4}
    assert_close(actual.router_logits, expected.router_logits, **close)
    assert_close(actual.aux_loss, expected.aux_loss, **close)
    total = actual.loss + rec.aux_loss  # with the balance loss once
    assert_close(total, expected.loss, **close)
    assert_close(gradients(total, parameters), gradients(expected.loss, parameters), **close)
    converted, stock = list(rec.values())[:n_converted], list(rec.values())[n_converted:]
    assert all(entry.losses["balance"] > 0.9 for entry in converted)
    assert all(not entry.losses for entry in stock)


def test_other_losses_stay_in_the_record_while_the_model_adds_its_own():
    model = tiny("mixtral")
    hf.convert(model)
    mixtures_in(model)[0].router.z_coef = 0.5
    with record(model) as rec:
        model(IDS, output_router_logits=True)
    assert_close(rec.aux_loss, 0.5 * rec["model.layers.0.mlp"].losses["z"])


@pytest.mark.parametrize("family", WITH_OWN_LOSS)
def test_the_record_has_the_configurations_loss_when_the_model_adds_none(family):
    model = tiny(family, router_aux_loss_coef=0.3)
    block, inputs = block_of(model), []
    with block.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        has_own_loss = stock_returns_router_logits(model)
    gate = block.gate if hasattr(block, "gate") else block.router
    their_loss = inspect.getmodule(model).load_balancing_loss_func
    expected = 0.3 * their_loss((inputs[0].flatten(0, 1) @ gate.weight.T,), 5, 2)
    hf.convert(model)
    with record(model) as rec:
        model(IDS)
    assert_close(rec.aux_loss, expected)
    with record(model) as rec:
        own = 0.3 * model(IDS, output_router_logits=True).aux_loss
    assert_close(own if has_own_loss else rec.aux_loss, expected)
    assert_close(own + rec.aux_loss, expected)  # once, in either case


def test_the_coefficient_is_shared_among_the_layers_that_have_experts():
    sparse = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    model = tiny("qwen3_moe", router_aux_loss_coef=0.3, **sparse)
    assert hf.convert(model) == 2
    assert [layer.router.balance_coef for layer in mixtures_in(model)] == [0.3, 0.3]


def test_a_family_without_a_balance_loss_gets_none_and_keeps_one_that_is_set():
    model = tiny("deepseek_v3", output_router_logits=True)
    hf.convert(model)
    with record(model) as rec:
        model(IDS)
    assert rec.aux_loss == 0
    mixtures_in(model)[0].router.balance_coef = 0.5
    assert rec.aux_loss > 0.4


def test_the_carried_coefficient_does_not_stop_a_loop_that_never_applies_it():
    model = tiny("mixtral", router_aux_loss_coef=0.3)
    hf.convert(model)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("how", ["checkpointed", "pickled", "compiled", "compiled layers"])
def test_the_models_own_loss_survives_wrappers(how):
    torch.compiler.reset()
    model = two_layers("mixtral").train()
    hf.convert(model)
    run, routers = model, [layer.router.weight for layer in mixtures_in(model)]
    expected = copy.deepcopy(model)
    wanted = expected(IDS, output_router_logits=True).aux_loss
    if how == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif how == "pickled":
        run = model = pickle.loads(pickle.dumps(model))
        routers = [layer.router.weight for layer in mixtures_in(model)]
    elif how == "compiled":
        run = torch.compile(model, backend="eager")
    else:
        for layer in mixtures_in(model):
            layer.compile(backend="eager", fullgraph=True)
    assert run(IDS).router_logits is None
    with record(model) as rec:
        actual = run(IDS, output_router_logits=True).aux_loss
    assert rec.aux_loss == 0
    assert_close(actual, wanted)
    theirs = [layer.router.weight for layer in mixtures_in(expected)]
    assert_close(gradients(actual, routers), gradients(wanted, theirs))


def test_a_reentrant_checkpoint_is_refused_only_if_it_would_cut_the_models_own_loss():
    model = tiny("mixtral").train()
    hf.convert(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(FlowError, match="own `aux_loss`.*use_reentrant=False"):
        model(IDS, labels=IDS, output_router_logits=True)
    model(IDS, labels=IDS).loss.backward()
    assert mixtures_in(model)[0].router.weight.grad.any()
    model.gradient_checkpointing_disable()
    with torch.no_grad():
        assert model(IDS, output_router_logits=True).aux_loss > 0


def test_router_logits_of_a_router_that_has_none_are_refused():
    model = tiny("mixtral")
    hf.convert(model)
    (layer,) = mixtures_in(model)
    del layer.router
    layer.router = FixedRouter(0)
    with pytest.raises(FlowError, match="gives no logits.*output_router_logits=False"):
        model(IDS, output_router_logits=True)


def test_a_model_with_one_bad_block_is_left_as_it_is():
    model = two_layers("mixtral")
    model.model.layers[1].mlp.gate.register_forward_hook(lambda *_: None)
    with pytest.raises(FlowError, match="'model.layers.1.mlp'.*has hooks"):
        hf.convert(model)
    assert not mixtures_in(model)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: tiny("llama"), "has no MoE block.*upcycle"),
        (lambda: tiny("gpt_oss"), "'model.layers.0.mlp'.*GptOssMLP"),
        (lambda: block_of(tiny("mixtral")), "Use from_block"),
        (lambda: "mixtral", "The model is a str"),
    ],
)
def test_convert_refuses_what_it_cannot_convert(make, words):
    with pytest.raises(FlowError, match=words):
        hf.convert(make())
