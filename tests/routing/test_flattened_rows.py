"""What a part can't do once its rows have been split off, and what the caller still can."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import DynamicCache

from flowroute import Cascade, FlowBuilder, FlowError, Loop, MoE, Switch, from_module, record


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


def is_positive(x):
    return x.flatten(1)[:, 0] > 0


AROUND = {
    "switch": lambda part, **options: Switch(lambda x: 0, [part, nn.Identity()], **options),
    "loop": lambda part, **options: Loop(part, until=is_positive, max_steps=2, **options),
    "fixed loop": lambda part, **options: Loop(part, times=2, **options),
    "cascade": lambda part, **options: Cascade([abs, part], [None, abs], is_positive, **options),
}


@pytest.mark.parametrize("kind", AROUND)
@pytest.mark.parametrize(
    "make",
    [
        attention,
        lambda: nn.GRU(4, 4),
        lambda: nn.Sequential(nn.Sequential(nn.LayerNorm(4), MoE(4, 4, 2)), attention()),
        lambda: Loop(attention(), times=2),
        lambda: FlowBuilder(nn.LayerNorm(4)).also(attention()).build(),
    ],
)
def test_a_layer_that_would_mix_the_tokens_of_all_samples_is_refused(kind, make):
    with pytest.raises(FlowError, match="leak into each other.*row_dims=1"):
        AROUND[kind](make(), row_dims=-1)(torch.randn(2, 5, 4))


@pytest.mark.parametrize("kind", AROUND)
def test_attention_within_each_row_is_not(kind):
    x = torch.randn(2, 3, 5, 4)
    model = AROUND[kind](attention(), row_dims=2).eval()
    assert_close(model(x)[:1], model(x[:1]))
    own_rows = nn.Sequential(nn.Unflatten(1, (1, 4)), attention(), nn.Flatten())
    model = AROUND[kind](own_rows, row_dims=-1).eval()
    assert_close(model(x)[:1], model(x[:1]))


def test_nor_is_a_flow_that_gives_each_row_a_sequence_of_its_own():
    class OwnRows(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = attention()

        def forward(self, x):
            return self.attention(x.unsqueeze(1))[:, 0]

    x, model = (
        torch.randn(2, 5, 4),
        Loop(from_module(OwnRows(), example=torch.ones(2, 4)), times=2, row_dims=-1).eval(),
    )
    assert_close(model(x)[:1], model(x[:1]))


def caching(x, cache):
    cache.update(x[:, None, None], x[:, None, None], 0)
    return x


@pytest.mark.parametrize(
    "model",
    [
        AROUND["loop"](caching, whole="cache"),
        AROUND["cascade"](caching, whole="cache"),
        Switch(is_positive, [caching, caching], whole="cache"),
    ],
)
def test_a_cache_that_would_lose_rows_is_refused_before_it_changes(model):
    with pytest.raises(FlowError, match="'cache' is a DynamicCache.*use_cache=False"):
        model(torch.randn(6, 4), cache=(cache := DynamicCache()))
    assert cache.get_seq_length() == 0


def test_a_cache_that_every_row_reaches_is_not():
    x, cache = torch.randn(6, 4), DynamicCache()
    AROUND["switch"](caching, whole="cache")(x, cache=cache)
    AROUND["fixed loop"](caching, whole="cache")(x, cache=cache)
    AROUND["cascade"](caching, whole="cache")(x, cache=cache, all_exits=True)
    assert cache.get_seq_length() == 4


def saves_its_output():
    return nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())


@pytest.mark.parametrize("n_rows", [1, 5, 600])
@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: Switch(is_positive, [abs, saves_its_output()]),
        lambda: Loop(saves_its_output(), until=is_positive, max_steps=3),
        lambda: Cascade([abs, abs], [saves_its_output(), abs], is_positive),
    ],
)
def test_the_output_may_be_changed_in_place_when_all_rows_go_one_way(make, recorded, n_rows):
    model, x = make(), torch.rand(n_rows, 4, requires_grad=True)
    (expected,) = torch.autograd.grad((model(x) + x).sum(), x)
    if recorded:
        with record(model):
            out = model(x)
    else:
        out = model(x)
    out += x
    assert_close(torch.autograd.grad(out.sum(), x)[0], expected)


@torch.no_grad()
def test_changing_the_output_leaves_a_weight_that_a_branch_returns():
    token = torch.zeros(1, 4)
    out = Switch(is_positive, [abs, lambda x: token.expand_as(x)])(torch.rand(1, 4))
    out += 1
    assert not token.any()
