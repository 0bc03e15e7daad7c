"""Our layers inside the wrappers of peft."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flowroute
import flowroute.hf
from flowroute import (
    FlowBuilder,
    FlowError,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    from_module,
    record,
    replay,
    update_routers,
)
from flowroute.routers import ExpertChoiceRouter, LearnedHalting, SoftmaxGate, TopKRouter

from .models import language_model, tiny

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

ROUTER, STACKS = ["router.weight"], ["branches.gate_up_proj", "branches.down_proj"]
PATH = "base_model.model.1"


def around(layer):
    return nn.Sequential(nn.Linear(8, 8), layer)


def lora(parameters=(), **options):
    options.setdefault("target_modules", [])
    return peft.LoraConfig(r=2, target_parameters=list(parameters), **options)


def saving(*names):
    return lora(target_modules="0", modules_to_save=list(names))


def adapted(model, config):
    return peft.get_peft_model(copy.deepcopy(model), config)


@torch.no_grad()
def shaken(model):
    """As if it had been trained."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def with_aux_loss(model, x, **kwargs):
    with record(model) as rec:
        out = model(x, **kwargs)
    return out, rec.aux_loss


def with_gradients(model):
    return [name for name, x in model.named_parameters() if x.grad is not None and x.grad.any()]


LAYERS = {
    "router": (lambda: MoE(8, 6, 4, z_coef=0.1), ROUTER),
    "stacks": (lambda: MoE(8, 6, 4), STACKS),
    "both": (lambda: MoE(8, 6, 4, shared=1, bias=True), ROUTER + STACKS),
    "choice": (lambda: MoE(8, 6, 4, router=ExpertChoiceRouter(8, 4, causal=False)), ROUTER),
    "soft": (lambda: SoftMoE(8, GroupedMLP(8, 6, 4)), ["scorer.weight", *STACKS]),
    "depths": (lambda: MixtureOfDepths(8, nn.Linear(8, 8), 0.5, causal=False), ROUTER),
    "halting": (
        lambda: Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=4, row_dims=2),
        ["until.weight"],
    ),
    "gate": (
        lambda: FlowBuilder().gate(SoftmaxGate(8, 2), [nn.Tanh(), nn.Linear(8, 8)]).build(),
        ROUTER,
    ),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_lora_starts_equal_learns_and_merges(kind):
    build, targets = LAYERS[kind]
    base, x = around(build()), torch.randn(2, 6, 8)
    model = adapted(base, lora(targets))
    assert_close(with_aux_loss(model, x), with_aux_loss(base, x))

    out, aux_loss = with_aux_loss(shaken(model), x)
    out.square().sum().backward()
    assert len(with_gradients(model)) == 2 * len(targets)
    assert not torch.allclose(out, base(x))
    with model.disable_adapter():
        assert_close(with_aux_loss(model, x), with_aux_loss(base, x))
    merged = model.merge_and_unload()
    assert_close(with_aux_loss(merged, x), (out, aux_loss))
    assert merged.state_dict().keys() == base.state_dict().keys()


def test_the_routers_loss_trains_its_adapter_as_it_would_the_weight():
    model, x = shaken(adapted(around(MoE(8, 6, 4, z_coef=0.1)), lora(ROUTER))), torch.randn(9, 8)
    merged = copy.deepcopy(model).merge_and_unload().requires_grad_()
    with_aux_loss(merged, x)[1].backward()
    with_aux_loss(model, x)[1].backward()
    wrapper = model.get_base_model()[1].router
    expected = merged[1].router.weight.grad @ wrapper.lora_A.default.weight.T
    assert expected.any()
    assert_close(wrapper.lora_B.default.weight.grad, expected * wrapper.scaling["default"])


CONFIGS = {
    "lora": lambda: lora(ROUTER + STACKS),
    "all-linear": lambda: lora(target_modules="all-linear"),
    "router": lambda: saving("router"),
    "stacks": lambda: saving("branches"),
    "whole": lambda: saving("1"),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_adapter_has_its_own_output_and_loss_and_is_saved(kind, tmp_path):
    base, x = around(MoE(8, 6, 4, shared=1)), torch.randn(9, 8)
    model = adapted(base, CONFIGS[kind]())
    with record(model) as rec:
        assert_close(model(x), base(x))
    assert list(rec) == [PATH]
    assert rec[PATH].counts.sum() == 18
    assert_close(rec.aux_loss, with_aux_loss(base, x)[1])

    first = with_aux_loss(shaken(model), x)
    model.add_adapter("second", CONFIGS[kind]())
    model.set_adapter("second")
    assert_close(with_aux_loss(model, x), with_aux_loss(base, x))
    assert not torch.allclose(shaken(model)(x), first[0])
    model.set_adapter("default")
    assert_close(with_aux_loss(model, x), first)

    model.save_pretrained(tmp_path)
    assert_close(with_aux_loss(peft.PeftModel.from_pretrained(base, tmp_path), x), first)
    assert_close(with_aux_loss(model.merge_and_unload(), x), first)


@pytest.mark.parametrize("kind", ["lora", "router", "whole"])
def test_a_replay_holds_across_a_change_of_adapter(kind):
    base, x = around(MoE(8, 6, 4, score="sigmoid", scale=2.0)), torch.randn(32, 8)
    model = shaken(adapted(base, CONFIGS[kind]()))
    with record(model.get_base_model()) as trained:
        model(x)
    with replay(base, trained):
        expected = base(x)
    assert not torch.allclose(expected, base(x))
    with replay(model.get_base_model(), trained), record(model) as rec, model.disable_adapter():
        assert_close(model(x), expected)
    assert torch.equal(rec[PATH].counts, trained["1"].counts)

    with record(base) as before:
        base(x)
    with replay(model.get_base_model(), before):
        out = model(x)
    with replay(merged := model.merge_and_unload(), before):
        assert_close(out, merged(x))


def bias_after_an_update(model, x):
    with record(model) as rec:
        model(x)
    update_routers(model, rec)
    found = model.state_dict().items()
    return {name: x.abs().max().item() for name, x in found if name.endswith("balance_bias")}


@pytest.mark.parametrize("name", ["router", "1"])
def test_only_the_bias_of_a_trained_copy_moves(name):
    model = adapted(around(MoE(8, 6, 4, bias_rate=0.5)), saving(name))
    moved = bias_after_an_update(model, torch.randn(9, 8))
    assert {"modules_to_save" in key: x for key, x in moved.items()} == {False: 0, True: 0.5}


def test_lora_on_the_experts_leaves_the_bias_alone():
    base, x = around(MoE(8, 6, 4, bias_rate=0.5)), torch.randn(9, 8)
    assert list(bias_after_an_update(adapted(base, lora(STACKS)), x).values()) == [0]


class OwnRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 4)
        self.register_buffer("balance_bias", torch.zeros(4))

    def forward(self, x):
        return (self.score(x) + self.balance_bias).argmax(-1)

    def update_from_load(self, load):
        self.balance_bias -= load


@pytest.mark.parametrize(
    ("make", "config"),
    [
        (lambda: TopKRouter(8, 4, bias_rate=0.5), lambda: lora(ROUTER)),
        (OwnRouter, lambda: lora(target_modules=["score"])),
    ],
)
def test_a_bias_that_the_adapter_would_not_hold_is_refused_before_it_moves(make, config):
    model = adapted(around(MoE(8, 6, 4, router=make())), config())
    with pytest.raises(FlowError, match=f"{PATH}.*without that bias.*modules_to_save"):
        bias_after_an_update(model, torch.randn(9, 8))
    assert not any(buffer.any() for buffer in model.buffers())


@pytest.mark.parametrize(
    "make",
    [
        lambda: MoE(8, 6, 4, router=ExpertChoiceRouter(8, 4)),
        lambda: MixtureOfDepths(8, nn.Linear(8, 8), 0.5),
    ],
)
def test_cutoffs_that_the_adapter_would_not_hold_are_refused_before_they_move(make):
    base, x = around(make()), torch.randn(2, 6, 8)
    model = adapted(base, lora(ROUTER))
    with pytest.raises(FlowError, match="learns cutoffs.*modules_to_save"):
        model(x)
    assert_close(list(model.buffers()), list(base.buffers()), rtol=0, atol=0)
    assert_close(model.eval()(x), base.eval()(x))


@pytest.mark.parametrize(
    "make", [lambda: TopKRouter(8, 4, bias_rate=0.5), lambda: ExpertChoiceRouter(8, 4)]
)
def test_the_buffers_of_a_trained_copy_of_a_router_come_back_with_the_adapter(make, tmp_path):
    base, x = around(MoE(8, 6, 4, router=make())), 3 * torch.randn(64, 8)
    model = adapted(base, saving("router"))
    bias_after_an_update(model, x)
    model.eval().save_pretrained(tmp_path)
    assert not torch.allclose(model(x), base.eval()(x))
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(x), model(x))


def test_lora_leaves_the_bias_of_a_pretrained_block_alone():
    block = tiny("deepseek_v3").model.layers[0].mlp
    model = adapted(nn.Sequential(flowroute.hf.from_block(block)), lora(ROUTER))
    bias_after_an_update(model, torch.randn(1, 9, 16))
    router = model.get_base_model()[0].router.base_layer
    assert torch.equal(router.balance_bias, block.gate.e_score_correction_bias)


def train(model, *, adds_loss, accumulate=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 7):
        x = torch.randn(9, 8)
        out, aux_loss = with_aux_loss(model, x) if adds_loss else (model(x), 0)
        (out.square().sum() + aux_loss).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("kind", ["lora", "router", "whole"])
def test_training_an_adapter_without_the_loss_that_was_asked_for_is_stopped(kind):
    base = around(MoE(8, 6, 4, balance_coef=0.1))
    train(adapted(base, CONFIGS[kind]()), adds_loss=True)
    train(adapted(base, CONFIGS[kind]()), adds_loss=False, accumulate=3)
    train(adapted(base, lora(STACKS)), adds_loss=False)  # the router is frozen
    with pytest.raises(FlowError, match="balance_coef=0.1 has been trained for 3 steps"):
        train(adapted(base, CONFIGS[kind]()), adds_loss=False)


class Shifted(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x) + shift


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(8, 8)
        heads = {"a": Shifted(8, 2), "b": nn.Linear(8, 2), "c": nn.Sequential(Shifted(8, 2))}
        self.heads = Switch(TopKRouter(8, 3), heads, whole=["shift"])

    def forward(self, x, valid):
        return self.heads(self.trunk(x), shift=2.0, valid=valid)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["trunk"], "modules_to_save": ["a", "b", "c", "router"]},
        {"target_modules": ["trunk"], "modules_to_save": ["heads"]},
        {"target_modules": "all-linear", "parameters": ROUTER},
    ],
    ids=["parts", "switch", "lora"],
)
def test_a_wrapped_part_gets_just_the_keywords_that_it_takes(options):
    base, x, valid = Heads(), torch.randn(32, 8), torch.arange(32) < 30
    model = adapted(base, lora(**options))
    assert_close(with_aux_loss(model, x, valid=valid), with_aux_loss(base, x, valid=valid))
    out = shaken(model)(x, valid)
    assert_close(out, model.merge_and_unload()(x, valid))


def test_the_options_of_a_mixture_of_depths_reach_its_wrapped_router():
    model = adapted(around(MixtureOfDepths(8, nn.Linear(8, 8), 0.5)), lora(ROUTER)).eval()
    layer = model.get_base_model()[1]
    layer.share, layer.causal = 0.25, False
    with record(model) as rec:
        model(torch.randn(2, 8, 8))
    assert (layer.share, layer.causal, rec[PATH].counts.tolist()) == (0.25, False, [4, 12])


@pytest.mark.parametrize("kind", ["lora", "router"])
def test_a_change_of_branches_does_not_drop_the_routers_adapter(kind):
    switch = Switch(TopKRouter(8, 3), [nn.Linear(8, 8) for _ in range(3)])
    model = adapted(around(switch), lora(ROUTER) if kind == "lora" else saving("router"))
    flow = FlowBuilder(model.get_base_model()[1]).build()
    with pytest.raises(FlowError, match="can't follow"), flow.edit() as g:
        g.remove_branch("switch", 0)


def test_a_trained_copy_of_a_mixture_is_pruned_only_once_it_is_merged():
    model, x = adapted(around(MoE(8, 12, 4)), saving("1")), torch.randn(32, 8)
    with pytest.raises(FlowError, match=r"modules_to_save.*merge_and_unload"):
        flowroute.patterns.prune_experts(model, [x], 3)
    assert len(flowroute.patterns.prune_experts(model.merge_and_unload(), [x], 3)["1"]) == 3


def test_lora_on_stacked_weights_is_offloaded_with_its_wrapper():
    model, x = shaken(adapted(around(MoE(8, 6, 4)), lora(ROUTER + STACKS))), torch.randn(9, 8)
    expected = with_aux_loss(model, x)
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["ParamWrapper"])
    assert_close(with_aux_loss(model, x), expected)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_summary_of_an_adapted_model_has_its_output(kind):
    model = adapted(around(MoE(8, 6, 4)), CONFIGS[kind]())
    text = str(flowroute.summary(model, torch.randn(9, 8)))
    assert re.search(r"\n +1 +\w+ +float32\[9, 8\]", text)


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.linear = nn.Parameter(torch.randn(8, 8)), nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x) @ self.mix


def test_a_traced_model_takes_lora_on_its_layers_and_refuses_it_on_a_traced_module():
    base, x = around(Gained()), torch.randn(3, 8)
    model = shaken(adapted(from_module(base, example=x), lora(target_modules="all-linear")))
    out = model(x)
    assert not torch.allclose(out, base(x))
    assert_close(model.merge_and_unload()(x), out)
    with pytest.raises(FlowError, match="keep="):
        adapted(from_module(base, example=x), lora(["mix"]))


@pytest.mark.parametrize("source", ["from_block", "upcycle"])
def test_lora_trains_a_language_model_with_checkpointing(source):
    base, ids = language_model(source), torch.randint(1, 32, (2, 7))
    model = adapted(base, lora(ROUTER + STACKS, target_modules=["q_proj"]))
    assert_close(model(ids).logits, base(ids).logits)
    gradients = []
    for one in (shaken(model), copy.deepcopy(model)):
        if gradients:
            one.gradient_checkpointing_enable({"use_reentrant": False})
        out, aux_loss = with_aux_loss(one.train(), ids, labels=ids)
        (out.loss + aux_loss).backward()
        gradients.append([x.grad for x in one.parameters() if x.requires_grad])
    assert len(with_gradients(model)) == 8
    assert_close(*gradients)


def test_a_block_with_an_adapter_on_its_experts_is_not_converted():
    options = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(tiny("qwen3_moe"), options)
    with pytest.raises(FlowError, match=r"inside an adapter.*merge the adapter first"):
        flowroute.hf.convert(model)
