"""MLPs that no graph shows, and real families of models."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP, MoE, Switch, record
from flowroute import patterns as P

from ..helpers import gradients, model_of

pytestmark = pytest.mark.filterwarnings("error:.*MLP")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 20}
T5 = {"d_ff": 24, "d_kv": 8, "num_decoder_layers": 1}
FAMILIES = [  # options, where the first mixture stands, how many there are, and their activation
    ("gpt2", {}, "h.0.mlp.moe", 2, "gelu_tanh"),
    ("llama", {}, "layers.0.mlp.moe", 2, "silu"),
    ("gpt_neox", {}, "layers.0.mlp.moe", 2, "gelu"),
    ("falcon", {}, "h.0.mlp.moe", 2, "gelu"),
    ("phi3", {"resid_pdrop": 0.1}, "layers.0.mlp.moe", 2, "silu"),
    ("opt", {"ffn_dim": 24}, "decoder.layers.0.fc1", 2, "relu"),
    ("bert", {}, "encoder.layer.0.intermediate.dense", 2, "gelu"),
    ("t5", T5, "encoder.block.0.layer.1.DenseReluDense.moe", 3, None),
    ("mt5", T5 | {"dropout_rate": 0}, "encoder.block.0.layer.1.DenseReluDense.moe", 3, "gelu_tanh"),
]


def built(family, **options):
    options = SIZES | {"intermediate_size": 24, "pad_token_id": 0} | options
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options))


def mixtures(model):
    return {path: x for path, x in model.named_modules() if isinstance(x, Switch)}


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(("family", "options", "first", "count", "activation"), FAMILIES)
def test_a_transformer_computes_the_same_and_has_the_same_keys_on_the_meta_device(
    family, options, first, count, activation, k
):
    model, ids = built(family, **options).eval(), torch.randint(1, 20, (2, 5))
    call = {"input_ids": ids} | ({"decoder_input_ids": ids} if "t5" in family else {})
    before = model(**call)[0]
    assert P.upcycle(model, 4, k, example=call if k == 1 else None) == count
    with record(model) as rec:
        assert_close(model(**call)[0], before)
    assert [entry.counts.sum() for entry in rec.values()] == [10 * k] * count
    assert next(iter(mixtures(model))) == first
    assert {getattr(x.branches, "activation", None) for x in mixtures(model).values()} == {
        activation
    }
    assert P.upcycle(model, 4, k) == 0

    with torch.device("meta"):
        blank = built(family, **options).eval()
        assert P.upcycle(blank, 4, k) == count
    assert list(blank.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_an_upcycled_language_model_generates_the_same(family):
    model = transformers.AutoModelForCausalLM.from_config(built(family).config).eval()
    ids, lengths = torch.randint(1, 20, (2, 5)), {"max_new_tokens": 2, "min_new_tokens": 2}
    before = model.generate(ids, **lengths)
    assert P.upcycle(model, 4) == 2
    assert model.generate(ids, **lengths).equal(before)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_torchs_encoder_is_upcycled_unless_it_would_pad_otherwise(dropout):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
    with pytest.warns(UserWarning, match=r"'layers.\d.linear1' and 1 more.*enable_nested_tensor"):
        assert P.upcycle(nn.TransformerEncoder(layer, 2), 4) == 0
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()
    with torch.no_grad():
        before = model(x, src_key_padding_mask=padding)
        assert P.upcycle(model, 4) == 2
        assert_close(model(x, src_key_padding_mask=padding), before)
    assert type(model.layers[0].linear1) is (Switch if dropout else MoE)


def traceable(forward, **members):
    layers = {"up": nn.Linear(4, 6), "act": nn.GELU(), "down": nn.Linear(6, 4)}
    return model_of(forward, **layers | members)


def untraceable(finish, **members):
    def forward(self, x):
        assert x.shape[-1] == 4
        return finish(self, x)

    return traceable(forward, **members)


def dense(self, x):
    return self.down(self.act(self.up(x)))


class StraightThrough(nn.Module):
    def forward(self, x):
        return x.relu().detach() + (x - x.detach())


class Casting(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.type_as(x), self.bias.type_as(x))


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return dense(self, x)


def up_then_gate(self, x):
    up, gate = self.up(x).chunk(2, -1)
    return self.down(up * functional.silu(gate))


@pytest.mark.parametrize(
    ("finish", "members", "is_stacked"),
    [
        (dense, {}, True),
        (dense, {"act": nn.Mish(inplace=True)}, True),
        (up_then_gate, {"up": nn.Linear(4, 12)}, True),
        (lambda self, x: self.drop(dense(self, x)), {"drop": nn.Dropout()}, True),
        (lambda self, x: functional.dropout(dense(self, x), 0.5, self.training), {}, False),
        (lambda self, x: dense(self, x).clamp(-1000, 1000), {}, False),
        (lambda self, x: dense(self, x) * (1 + torch.is_grad_enabled()), {}, False),
        (lambda self, x: x + dense(self, self.norm(x)), {"norm": nn.LayerNorm(4)}, False),
        (dense, {"act": nn.PReLU()}, False),
        (lambda self, x: dense(self, x.detach()) + x * 0, {}, False),
        (lambda self, x: dense(self, x.detach() * 2 - x), {}, False),
        (dense, {"act": StraightThrough()}, False),
        (dense, {"up": Casting(4, 6)}, False),
        (without_autocast, {}, False),
    ],
)
def test_a_module_that_is_an_mlp_needs_no_trace(finish, members, is_stacked):
    model, x = nn.Sequential(untraceable(finish, **members)).eval(), torch.randn(2, 3, 4)
    before, expected = model(x), gradients(model(x.requires_grad_()), [x])
    assert P.upcycle(model, 3, example=x) == 1
    assert_close(gradients(model(x), [x]), expected)
    assert isinstance(model[0].moe.branches, GroupedMLP) == is_stacked
    assert not any(module.training for module in model.modules())
    assert_close(model(x), before)


LOSSES = []


def keeps_its_output(self, x):
    self.last = dense(self, x)
    return self.last


@pytest.mark.parametrize(
    "finish",
    [
        lambda self, x: self.down(self.up(x).sin() - x.mean()),
        lambda self, x: self.down(self.up(x).sin().cumsum(-2)),
        lambda self, x: self.down(self.up(x).sin()) + torch.arange(x.shape[-2])[:, None],
        lambda self, x: self.down(self.up(x).sin() - x.mean() * self.training),
        keeps_its_output,
        lambda self, x: self.down(self.up(x).sin()) * (not self.training or torch.rand(()) < 0.9),
        lambda self, x: self.down(self.up(x.transpose(1, 2) if x.ndim == 4 else x).sin()),
        lambda self, x: LOSSES.append(x.mean()) or dense(self, x),
    ],
)
def test_a_module_that_mixes_rows_or_keeps_state_is_left_by_name(finish):
    with pytest.warns(UserWarning, match="'0.up' was not upcycled: no trial run shows"):
        assert P.upcycle(nn.Sequential(untraceable(finish)), 2) == 0


def test_hooks_and_tied_weights_leave_a_module_by_name():
    model = nn.Sequential(*(untraceable(dense) for _ in range(4)))
    model[0].register_forward_hook(lambda *_: None)
    model[1].act.register_forward_hook(lambda *_: None)
    model[2].up.weight = model[3].up.weight
    with pytest.warns(UserWarning, match="and 1 more") as caught:
        assert P.upcycle(model, 2) == 0
    assert [("hooks" in str(x.message), "untied" in str(x.message)) for x in caught] == [
        (False, True),
        (True, False),
    ]


def test_layers_among_a_users_own_code_need_an_example_and_must_have_no_other_use():
    def block(self, x):
        return dense(self, x.cumsum(-2))

    def leaky(self, x):
        hidden = self.act(self.up(x.cumsum(-2)))
        return self.down(hidden) + hidden.sum()

    model, x = untraceable(block), torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match="'up' was not upcycled.*`example=`"):
        assert P.upcycle(model, 2) == 0
    assert P.upcycle(model, 2, example=x) == 1
    assert [type(part) for part in model.children()] == [MoE, nn.Identity, nn.Identity]
    with pytest.warns(UserWarning, match="'0.up' was not upcycled"):
        assert P.upcycle(nn.Sequential(untraceable(leaky)), 2, example=x) == 0


def test_where_rebuilds_a_model_in_which_only_some_mlps_were_upcycled():
    model = nn.ModuleDict({"text": built("bert"), "decoder": built("llama")})
    fresh = copy.deepcopy(model)
    assert P.upcycle(model.decoder, 2) == 2
    state = model.state_dict()
    assert P.upcycle(fresh, 2, where=lambda path: f"{path}.weight" not in state) == 2
    fresh.load_state_dict(state)


@pytest.mark.parametrize("make", [untraceable, traceable])
def test_an_attribute_of_an_upcycled_module_can_be_read_but_not_changed(make):
    model = nn.Sequential(make(lambda self, x: dense(self, x) * self.scale, scale=1.0))
    assert (P.upcycle(model, 2), model[0].scale) == (1, 1.0)
    with pytest.raises(FlowError, match="'scale'.*no effect"):
        model[0].scale = 5.0


def test_an_mlp_that_can_not_be_copied_is_named_and_left_as_it_was():
    class Locked(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.lock = nn.Linear(4, 8), nn.Linear(8, 4), threading.Lock()

        @torch.no_grad()
        def forward(self, x):
            return self.down(self.up(x).relu())

    model = nn.Sequential(Locked())
    with pytest.raises(FlowError, match="can't be copied.*lock"):
        P.upcycle(model, 2)
    assert type(model[0]) is Locked


@pytest.mark.parametrize(
    "before",
    [
        lambda x, mask: x if mask is None else x * mask,
        lambda x, mask: x.view(len(x), *x.shape[1:]),
        lambda x, mask: x.float().softmax(-1).to(x.dtype),
    ],
)
def test_a_block_still_takes_the_calls_that_are_unlike_the_example(before):
    def forward(self, x, mask=None):
        return self.down(self.act(self.up(before(x, mask))))

    block = model_of(forward, up=nn.Linear(4, 8), act=nn.GELU(), down=nn.Linear(8, 4))
    model, dense = nn.Sequential(block), copy.deepcopy(block)
    assert P.upcycle(model, 2, example=torch.randn(2, 4)) == 1
    x, mask = torch.randn(2, 5, 4, dtype=torch.float64)
    assert_close(model[0].double()(x, mask), dense.double()(x, mask))
