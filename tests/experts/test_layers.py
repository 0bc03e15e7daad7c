import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP, MixtureOfDepths, MoE, SoftMoE, record, replay
from flowroute.routers import HashRouter

from ..helpers import gradients, linears


def padding(device):
    """Padded on the right, on the left, not at all, and throughout."""
    rows = [[1, 1, 1, 0, 0, 0], [0, 1, 1, 1, 1, 1], [1] * 6, [0] * 6]
    return torch.tensor(rows, dtype=torch.bool, device=device)


def test_a_moe_is_its_formula(device):
    moe = MoE(4, 5, 6, k=2, shared=2, device=device, dtype=torch.float64)
    x = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    best, index = (x @ moe.router.weight.T).topk(2)
    every = torch.stack([expert(x) for expert in moe.branches.to_modules()], dim=-2)
    chosen = every.gather(-2, index[..., None].expand(2, 3, 2, 4))
    expected = (best.softmax(-1)[..., None] * chosen).sum(-2) + moe.shared(x)
    sources = [x, moe.router.weight, *moe.shared.parameters()]
    assert_close(moe(x), expected)
    assert_close(moe.run(x, moe.route(x)), expected)
    assert_close(gradients(moe(x), sources), gradients(expected, sources))
    assert {name: tuple(p.shape) for name, p in moe.state_dict().items()} == {
        "router.weight": (6, 4),
        "branches.gate_up_proj": (6, 10, 4),
        "branches.down_proj": (6, 4, 5),
        "shared.gate_proj.weight": (10, 4),
        "shared.up_proj.weight": (10, 4),
        "shared.down_proj.weight": (4, 10),
    }


@pytest.mark.parametrize("k", [1, 2])
def test_a_moe_takes_one_vector(k):
    moe, x = MoE(4, 5, 3, k), torch.randn(4)
    assert_close(moe(x), moe(x[None])[0])


def test_a_moe_takes_another_router_or_options_for_its_own():
    hashed = MoE(4, 5, 3, router=HashRouter(3))
    assert hashed(torch.ones(2, 4), ids=torch.arange(2)).shape == (2, 4)
    assert MoE(4, 5, 3, score="sigmoid").router.score == "sigmoid"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x, valid=None):
        mask = None if valid is None else ~valid
        return self.attention(x, x, x, key_padding_mask=mask, need_weights=False)[0]


LAYERS = {
    "moe": lambda: MoE(4, 5, 3, shared=1, bias=True),
    "soft": lambda: SoftMoE(4, GroupedMLP(4, 5, 3, bias=True), slots=2),
    "depths": lambda: MixtureOfDepths(4, Attention(), share=0.5),
}


@pytest.mark.parametrize("name", LAYERS)
def test_padding_changes_nothing_for_the_real_tokens(device, name):
    layer, valid = LAYERS[name]().to(device, torch.float64), padding(device)
    x = torch.randn(4, 6, 4, dtype=torch.float64, device=device)
    out = layer(x.masked_fill(~valid[..., None], math.nan), valid=valid)
    alone = torch.cat([layer(x[i][valid[i]][None])[0] for i in range(3)])
    sources = list(layer.parameters())
    assert_close(out[valid], alone)
    assert_close(gradients(out[valid], sources), gradients(alone, sources))
    assert out[~valid].isnan().all() if name == "depths" else out[~valid].eq(0).all()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_copies_pickles_and_runs_in_bfloat16(device, name):
    layer, x = LAYERS[name]().to(device), torch.randn(2, 6, 4, device=device)
    expected = layer(x)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), expected)
    with torch.autocast(device.type, torch.bfloat16):
        layer(x).sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert layer(x[:0].bfloat16()).shape == (0, 6, 4)


def test_soft_moe_is_its_formula(device):
    experts = linears(3)
    layer, x = SoftMoE(4, experts, slots=2).to(device), torch.randn(2, 5, 4, device=device)
    logits = x @ layer.scorer.weight.T
    slots = torch.einsum("bts,btd->bsd", logits.softmax(1), x)
    outputs = torch.stack([experts[s // 2](slots[:, s]) for s in range(6)], dim=1)
    expected = torch.einsum("bts,bsd->btd", logits.softmax(2), outputs)
    sources = list(layer.parameters())
    assert_close(layer(x), expected)
    assert_close(gradients(layer(x), sources), gradients(expected, sources))


@pytest.mark.parametrize("residual", [False, True])
def test_mixture_of_depths_is_its_formula(device, residual):
    def block(x, positions, gain):
        assert x.shape == (2, 3, 4)
        return x.cumsum(1) * gain + positions[..., None]

    options = {"residual": residual, "per_row": ["positions"], "whole": ["gain"]}
    layer = MixtureOfDepths(4, block, share=0.3, **options).to(device)
    x = torch.randn(2, 7, 4, device=device, requires_grad=True)
    scores, expected = x @ layer.router.weight[0], x.clone()
    for b in range(2):
        picks = scores[b].topk(3).indices.sort().values
        update = x[b, picks].cumsum(0) * 2 + picks[:, None] - residual * x[b, picks]
        expected[b, picks] = x[b, picks] + scores[b, picks, None] * update
    with record(layer) as rec:
        out = layer(x, positions=torch.arange(7, device=device).expand(2, 7), gain=2)
    assert_close(out, expected)
    assert_close(*(gradients(y, [x, layer.router.weight]) for y in (out, expected)))
    assert rec[""].counts.tolist() == [6, 8]


def test_mixture_of_depths_replays_its_choice():
    layer, x = MixtureOfDepths(4, nn.Linear(4, 4), share=0.5), torch.randn(2, 6, 4)
    with record(layer) as rec:
        before = layer(x)
    with torch.no_grad():
        layer.router.weight.neg_()
    with replay(layer, rec):
        assert_close(layer(x) - x, x - before)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: MoE(4, 5, 3, k=4), "k is 4, but there are 3"),
        (lambda: MoE(4, 5, 3, shared=nn.Linear(4, 1))(torch.ones(2, 4)), "`shared` returned"),
        (lambda: MoE(4, 5, 3, shared=-1), "shared is -1"),
        (lambda: MoE(4, 5, 3, z_coeff=1), "Did you mean 'z_coef'"),
        (lambda: MoE(4, 5, 3, router=HashRouter(3), z_coef=1), "Set it on that router"),
        (lambda: MoE(4, 5, 3, router=HashRouter(2))(torch.ones(2, 4), ids=torch.arange(2)), "3 br"),
        (lambda: MoE(4, 5, 3)(torch.ones(2, 3, 4), valid=torch.ones(3, 2).bool()), r"\(2, 3\)"),
        (lambda: MoE(4, 5, 3)(torch.ones(2, 4), vaild=None), "'vaild'"),
        (lambda: SoftMoE(4, linears(2))(torch.ones(4)), "tokens, dim"),
        (lambda: MixtureOfDepths(4, abs, share=1.5), "share is 1.5"),
        (lambda: MixtureOfDepths(4, abs)(torch.ones(2, 4)), r"\[B, T, D\]"),
        (lambda: MixtureOfDepths(4, nn.Linear(4, 1))(torch.ones(2, 3, 4)), "returned shape"),
        (lambda: MixtureOfDepths(4, abs).run(torch.ones(2, 3, 4), 2), "too large for 2"),
    ],
)
def test_mistakes_are_refused(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake()
