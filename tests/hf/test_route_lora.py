"""`route_lora` against peft itself."""

import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowroute import FlowError, GroupedLinear, GroupedMLP, MoE, hf, patterns, record, replay
from flowroute.experts import plain, stacked
from flowroute.experts.cpu import products

from ..experts.test_quantized import error
from .models import IDS, tiny
from .test_quantized import KINDS, kinds

STACKS = ["gate_up_proj", "down_proj"]


def config(parameters=STACKS, **options):
    options = {"r": 3, "lora_alpha": 5, "target_modules": [], "init_lora_weights": False} | options
    return LoraConfig(target_parameters=parameters, **options)


def pair(model, *args, **options):
    theirs = get_peft_model(model, config(*args, **options))
    return hf.route_lora(copy.deepcopy(theirs)), theirs


def results(model, *args):
    out = model(*args) if args else model(IDS).logits
    leaves = [x for x in (*args, *model.parameters()) if x is not None and x.requires_grad]
    return [out, *(torch.autograd.grad(out.square().mean(), leaves) if out.requires_grad else ())]


def assert_alike(ours, theirs, *args):
    assert_close(results(ours, *args), results(theirs, *args), atol=1e-4, rtol=1e-4)


class Holder(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *args):
        return self.experts(*args)


@settings(max_examples=60)
@given(
    adapted=st.sampled_from([STACKS, STACKS[:1], STACKS[1:], ["weight"]]),
    n_experts=st.sampled_from([2, 9]),
    rows=st.sampled_from([1, 7, 70]),
    flags=st.tuples(*[st.booleans()] * 4),
    path=st.sampled_from(["cpu", "small blocks", "plain", "grouped_mm"]),
    seed=st.integers(0, 999),
)
def test_every_path_gives_pefts_values_and_gradients(adapted, n_experts, rows, flags, path, seed):
    torch.manual_seed(seed)
    bias, dropping, has_grad, frozen_a = flags
    experts = (GroupedLinear if adapted == ["weight"] else GroupedMLP)(8, 16, n_experts, bias=bias)
    ours, theirs = pair(Holder(experts), adapted)
    for key, x in (*ours.named_parameters(), *theirs.named_parameters()):
        x.requires_grad &= not (frozen_a and "lora_A" in key)
    x, weight = torch.randn(rows, 8, requires_grad=True), torch.rand(rows, 2, requires_grad=True)
    arguments = x, torch.randint(n_experts, (rows, 2)), weight, weight > 0.3 if dropping else None
    with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(has_grad):
        expected = results(theirs, *arguments)
        patch.setattr(products, "_BLOCK_ELEMENTS", 200 if path == "small blocks" else 1 << 21)
        patch.setattr(stacked, "has_kernel", lambda *_: path == "grouped_mm")
        if path == "plain":
            patch.setattr(stacked, "_pick_path", lambda *_: plain.run)
        assert_close(results(ours, *arguments), expected)


class LargestTensor(TorchDispatchMode):
    """Of the floats that are made, views aside."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        made = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor) and not func.is_view]
        self.size = max([self.size, *(x.numel() for x in made if x.is_floating_point())])
        return out


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_nothing_is_as_large_as_a_stack(bits):
    model, x = Holder(MoE(64, 64, 16)), torch.randn(9, 64)
    sizes = []
    for adapted in pair(patterns.quantize_experts(model, bits) if bits else model):
        with LargestTensor() as largest:
            results(adapted, x)
        sizes.append(largest.size)
    assert sizes[0] < 16 * 64 * 64 <= sizes[1]


@kinds
def test_a_model_trains_as_with_peft_and_saves_pefts_own_adapter(kind, tmp_path):
    base = KINDS[kind]().eval()
    ours, theirs = pair(copy.deepcopy(base), target_modules=["q_proj"])
    assert_alike(ours, theirs)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    ours.save_pretrained(tmp_path)
    assert_close(PeftModel.from_pretrained(base, tmp_path)(IDS).logits, theirs(IDS).logits)
    assert_alike(copy.deepcopy(ours), theirs)
    merged = ours.merge_and_unload()
    assert_close(merged(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in merged.modules())


@kinds
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_stacks_take_adapters_but_no_merge(kind, bits, tmp_path):
    base = patterns.quantize_experts(KINDS[kind](hidden_size=64).eval(), bits, linear=True)
    ours, theirs = pair(base, target_modules=["q_proj"])
    for actual, expected in zip(results(ours), results(theirs), strict=True):
        assert error(actual, expected) < 0.1
    ours.save_pretrained(tmp_path)
    floats = PeftModel.from_pretrained(KINDS[kind](hidden_size=64), tmp_path)
    assert sum("lora" in key for key in floats.state_dict()) == len(results(ours)) - 1
    before = ours(IDS).logits
    with pytest.raises(FlowError, match="load it onto the float model"):
        ours.merge_and_unload()
    assert torch.equal(ours(IDS).logits, before)


def test_pefts_preparation_for_few_bits_and_an_adapter_on_the_head_work(tmp_path):
    floats = tiny("mixtral", hidden_size=64, vocab_size=64).bfloat16()
    model = patterns.quantize_experts(copy.deepcopy(floats), linear=True)
    ours, _ = pair(prepare_model_for_kbit_training(model), target_modules=["lm_head"])
    assert all(x.dtype == torch.float32 and x.any() for x in results(ours))
    ours.save_pretrained(tmp_path, save_embedding_layers=False)
    assert PeftModel.from_pretrained(floats, tmp_path).merge_and_unload()(IDS).logits.any()


def test_quantizing_leaves_adapters_in_float():
    ours, _ = pair(tiny("mixtral", hidden_size=64), target_modules=["q_proj"], r=64)
    patterns.quantize_experts(ours, linear=True)
    state = ours.state_dict()
    assert all(x.is_floating_point() for key, x in state.items() if "lora" in key)
    assert sum(x.dtype == torch.int8 for x in state.values()) == 6
    assert all(x.any() for x in results(ours))


def test_adapters_are_switched_combined_disabled_and_merged_as_by_peft():
    models = pair(tiny("mixtral").eval())
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", config(r=2, use_rslora=True))
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
    ):
        for model in models:
            change(model)
        assert_alike(*models)


def test_a_thawed_stack_and_a_hook_on_the_experts_still_act():
    ours, theirs = pair(tiny("mixtral").eval())
    for model in (ours, theirs):
        experts = model.get_base_model().model.layers[0].mlp.experts.get_base_layer()
        hook = experts.register_forward_hook(lambda _, __, out: 2 * out)
    ours_experts = ours.get_base_model().model.layers[0].mlp.experts.get_base_layer()
    assert_alike(ours, theirs)
    hook.remove()
    ours_experts._forward_hooks.clear()
    assert_alike(ours.requires_grad_(), theirs.requires_grad_())


@pytest.mark.parametrize("kind", ["mixtral", "upcycled"])
def test_it_works_under_checkpoints_autocast_records_and_replays(kind):
    ours, theirs = pair(KINDS[kind]().train())
    with record(theirs) as rec:
        expected = results(theirs)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    with replay(ours, rec.choices()):
        assert_close(results(ours), expected, atol=1e-4, rtol=1e-4)
    with replay(ours, rec.choices()), torch.autocast("cpu", torch.bfloat16):
        assert max(map(error, results(ours), expected)) < 0.2


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("rows", "has_grad"), [(1, False), (30, True)])
def test_it_compiles_as_one_graph_and_pickles(bits, rows, has_grad):
    torch.compiler.reset()
    model = Holder(MoE(8, 16, 4))
    ours, _ = pair(patterns.quantize_experts(model, bits) if bits else model)
    ours, x = pickle.loads(pickle.dumps(ours.get_base_model())), torch.randn(rows, 8)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(has_grad):
        assert max(map(error, results(compiled, x), results(ours, x))) < (0.02 if bits else 1e-5)


def test_a_trainer_resumes_an_adapter_on_a_quantized_model(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        model, _ = pair(patterns.quantize_experts(tiny("mixtral"), 4))
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.1, use_cpu=True, report_to=[]
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, settings, train_dataset=rows).train(**options)
        return model.state_dict()

    assert_close(train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")))


class Doubled(GroupedMLP):
    def forward(self, *args):
        return 2 * super().forward(*args)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: "model", "Pass what get_peft_model returned"),
        (lambda: tiny("mixtral"), "no LoRA adapter on stacked experts"),
        (lambda: get_peft_model(tiny("mixtral"), config(["gate.weight"])), "no LoRA adapter on"),
        (lambda: get_peft_model(Holder(Doubled(4, 4, 2)), config()), "`forward` of its own"),
        (
            lambda: get_peft_model(tiny("gpt_oss"), config([*STACKS, "down_proj_bias"])),
            "'down_proj_bias', which is no projection",
        ),
    ],
)
def test_what_it_cant_serve_is_refused(model, message):
    with pytest.raises(FlowError, match=message):
        hf.route_lora(model())
