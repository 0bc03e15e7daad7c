"""The models that people have convert, with their layers as nodes."""

import itertools
import math
import pickle

import einops
import pytest
import torch
import transformers as T
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flowroute import FlowError, capture, from_module
from flowroute import patterns as P

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
TEXT_MODELS = {
    "bert": lambda: T.BertForSequenceClassification(T.BertConfig(**SIZES, vocab_size=50)),
    "llama": lambda: T.LlamaForCausalLM(
        T.LlamaConfig(**SIZES, vocab_size=50, num_key_value_heads=1)
    ),
    "gpt2": lambda: T.GPT2LMHeadModel(T.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=50)),
}


def tokens(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, length - padding :] = 0
    return {"input_ids": torch.randint(1, 50, (batch, length)), "attention_mask": mask}


def assert_layers_are_nodes(model, flow):
    layers = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Embedding, T.Conv1D)
    for path, module in model.named_modules():
        if isinstance(module, layers):
            assert any(name == path or name.startswith(f"{path}.") for name in flow.graph.nodes), (
                path
            )
    assert list(flow.state_dict()) == list(model.state_dict())


def assert_same_in_both_modes(model, flow, /, *args, **kwargs):
    for training in (False, True):
        results = []
        for module in (model, flow):
            torch.manual_seed(0)
            results.append(module.train(training)(*args, **kwargs))
        assert type(results[0]) is type(results[1])
        assert_close(results[1][0], results[0][0], rtol=0, atol=0)


def test_a_model_converts_as_from_pretrained_returns_it(tmp_path):
    TEXT_MODELS["bert"]().save_pretrained(tmp_path)
    model = T.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    uses_kernels = model.use_kernels
    flow = from_module(model, example=tokens(1, 6))
    assert_layers_are_nodes(model, flow)
    assert_same_in_both_modes(model, flow, **tokens(3, 4, 1))
    assert model.use_kernels == uses_kernels


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model_holds_for_other_sizes_and_with_or_without_padding(name):
    model = TEXT_MODELS[name]()
    flow = from_module(model, example=tokens(1, 6))
    assert_layers_are_nodes(model, flow)
    for batch, length, padding in itertools.product((1, 3), (1, 9), (0, 1)):
        assert_same_in_both_modes(model, flow, **tokens(batch, length, padding))
    assert_same_in_both_modes(model, pickle.loads(pickle.dumps(flow)), tokens(2, 4)["input_ids"])
    with torch.autocast("cpu"):
        assert_same_in_both_modes(model, flow, **tokens(2, 5, 2))
    with pytest.raises(FlowError, match="recorded with None for 'labels'"):
        flow(**tokens(1, 1), labels=torch.zeros(1, 1, dtype=torch.long))


def test_a_language_model_gives_its_loss_and_a_cache_to_go_on_with():
    model, batch = TEXT_MODELS["llama"]().eval(), tokens(3, 5)["input_ids"]
    flow = from_module(model, example={"input_ids": batch[:2, :4], "labels": batch[:2, :4]})
    losses = [module(batch, labels=batch).loss for module in (model, flow)]
    assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    cache = flow(batch[:, :4]).past_key_values
    assert_close(model(batch[:, 4:], past_key_values=cache).logits, model(batch).logits[:, 4:])


def test_a_layer_with_a_checkpoint_and_one_that_is_kept_stay_whole():
    model, batch = TEXT_MODELS["llama"](), tokens(2, 4)
    flow = from_module(
        model, example=batch["input_ids"], keep=[type(model.model.layers[0].self_attn)]
    )
    assert {"model.layers.0.self_attn", "model.layers.1.mlp.up_proj"} <= set(flow.graph.nodes)
    assert_same_in_both_modes(model, flow, tokens(3, 6)["input_ids"])

    model = TEXT_MODELS["bert"]()
    model.bert.encoder.layer[0].gradient_checkpointing = True
    model.bert.encoder.layer[0]._gradient_checkpointing_func = torch.utils.checkpoint.checkpoint
    assert "bert.encoder.layer.0" in from_module(model, example=batch).graph.nodes


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.ViTForImageClassification(T.ViTConfig(**SIZES, image_size=16, patch_size=8)),
        lambda: T.ResNetForImageClassification(T.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])),
    ],
)
def test_an_image_model_holds_for_other_batches(make):
    model = make()
    flow = from_module(model, example=torch.randn(1, 3, 16, 16))
    assert_layers_are_nodes(model, flow)
    assert_same_in_both_modes(model, flow, torch.randn(3, 3, 16, 16))


class TinyGPT(nn.Module):
    """It has the habits of nanoGPT, and reshapes with einops."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(12, 8)
        self.qkv, self.head = nn.Linear(8, 24), nn.Linear(8, 50, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, targets=None):
        _, length = ids.size()
        assert length <= 12, f"{length} tokens are too many"
        x = self.words(ids) + self.places(torch.arange(0, length, device=ids.device))
        q, k, v = einops.rearrange(self.qkv(x), "b t (three h d) -> three b h t d", three=3, h=2)
        scores = functional.dropout(q @ k.mT * (1.0 / math.sqrt(k.size(-1))), 0.1, self.training)
        x = x + einops.rearrange(scores.softmax(-1) @ v, "b h t d -> b t (h d)")
        if targets is None:
            return self.head(x[:, [-1], :]), None
        logits = self.head(x)
        return logits, functional.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


def test_an_assertion_becomes_a_premise_and_einops_becomes_nodes():
    model, ids = TinyGPT(), tokens(3, 13)["input_ids"]
    flow = from_module(model, example=(ids[:2, :5].clone(), ids[:2, :5].clone()))
    assert_layers_are_nodes(model, flow)
    for part in (ids[:, :12].clone(), ids[:1, :1]):
        assert_same_in_both_modes(model, flow, part)
        assert_same_in_both_modes(model, flow, part, part)
    with pytest.raises(FlowError, match=r"ids.size\(\)\[1\] <= 12"):
        flow(ids)


def test_torchs_own_transformer_converts():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    flow = from_module(model, example=(torch.randn(2, 3, 8), torch.randn(2, 4, 8)))
    assert {"encoder", "decoder"} <= set(flow.graph.nodes)
    assert_same_in_both_modes(model, flow, torch.randn(5, 2, 8), torch.randn(5, 7, 8))


def test_a_cut_takes_the_path_of_a_block_also_after_a_rewrite():
    config = T.ResNetConfig(hidden_sizes=[8, 16], depths=[1, 1])
    model, x = T.ResNetForImageClassification(config).eval(), torch.randn(2, 3, 16, 16)
    flow, seen = from_module(model, example=x), []
    model.resnet.encoder.stages[0].register_forward_hook(lambda *args: seen.append(args[2]))
    logits = model(x).logits
    for rewrite in (lambda _: None, P.fold_batch_norm):
        rewrite(flow)
        assert_close(flow.graph.cut("pixel_values", "resnet.encoder.stages.0")(x), seen[0])
        assert_close(flow.graph.cut("resnet.encoder.stages.0", "classifier")(seen[0]), logits)
    with pytest.raises(FlowError, match=r"shape\[1\] != 3"):
        flow.graph.cut("pixel_values", "classifier")(x[:, :2])


def test_a_cut_between_two_layers_of_bert_needs_nothing_else():
    model, ids = TEXT_MODELS["bert"]().eval(), tokens(2, 5)["input_ids"]
    flow = from_module(model, example=ids)
    with capture(flow, "bert.encoder.layer.0.output.LayerNorm", "classifier") as values:
        flow(ids)
    hidden, logits = values.values()
    assert_close(flow.graph.cut("bert.encoder.layer.0", "classifier")(hidden), logits)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (T.ConvNextConfig(depths=[1] * 4), "encoder.stages.0.layers.0.moe.branches.up_proj"),
        (T.Qwen3VLConfig().vision_config, "merger.moe.branches.0.0.weight"),
        (T.TimesFmConfig(num_hidden_layers=1), "layers.0.mlp.moe.branches.up_proj"),
    ],
)
def test_upcycle_needs_no_example_for_an_mlp_among_other_calls(config, key):
    config.depth = 1
    with torch.device("meta"):
        model = T.AutoModel.from_config(config)
    assert P.upcycle(model, 2, where=lambda path: path.startswith(key.partition(".moe")[0])) == 1
    assert key in model.state_dict()
