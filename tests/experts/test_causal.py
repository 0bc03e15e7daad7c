"""In evaluation, a token's result depends on no later token and on no other sequence."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, MixtureOfDepths, MoE, Routing, record, replay, summary
from flowroute.routers import ExpertChoiceRouter

from ..helpers import chain


class Attention(nn.Linear):
    def __init__(self, is_causal):
        super().__init__(8, 24)
        self.is_causal = is_causal

    def forward(self, x):
        q, k, v = super().forward(x).chunk(3, -1)
        return scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)


class MaskedAttention(nn.Linear):
    def __init__(self):
        super().__init__(8, 24)

    def forward(self, x, valid=None):
        q, k, v = super().forward(x).chunk(3, -1)
        return scaled_dot_product_attention(q, k, v, None if valid is None else valid[:, None])


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)


LAYERS = {
    "depths": lambda **options: MixtureOfDepths(8, nn.Linear(8, 8), 0.25, **options),
    "attention": lambda **options: MixtureOfDepths(8, Attention(True), 0.25, **options),
    "expert choice": lambda **options: MoE(8, 8, 4, router=ExpertChoiceRouter(8, 4, **options)),
}


def tokens(n_sequences, length=32, device=None):
    """Far from what a new router expects."""
    return 3 * torch.randn(n_sequences, length, 8, device=device) + 2


def trained(layer, steps=30):
    optimizer = torch.optim.Adam(layer.parameters())
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.006 * (1 - step / steps)
        optimizer.zero_grad()
        x = tokens(16, device=layer.router.weight.device)
        (layer(x) - x.sin()).square().mean().backward()
        optimizer.step()
    return layer.eval()


def share_that_runs(layer, x, **keywords):
    with torch.no_grad(), record(layer) as rec:
        layer(x, **keywords)
    counts = rec[""].counts / x.shape[:2].numel()
    return counts[:1] if isinstance(layer, MixtureOfDepths) else counts


@pytest.mark.parametrize("kind", LAYERS)
def test_token_by_token_equals_the_whole_batch_and_the_share_is_the_trained_one(kind, device):
    layer, x = trained(LAYERS[kind]().to(device)), tokens(3, 12, device)
    one_by_one = [[layer(row[None, : t + 1])[0, t] for t in range(12)] for row in x]
    assert_close(torch.stack([torch.stack(row) for row in one_by_one]), layer(x))
    assert (share_that_runs(layer, tokens(256, device=device)) - 0.25).abs().max() < 0.03


@pytest.mark.parametrize("kind", LAYERS)
def test_an_encoder_compares_in_evaluation_as_in_training(kind):
    layer, x = trained(LAYERS[kind](causal=False), 2), tokens(3)
    assert_close(layer(x), layer.train()(x))


class Cached(Attention):
    """Takes one sequence in any number of calls."""

    def __init__(self):
        super().__init__(is_causal=True)
        self.past = torch.empty(1, 0, 8)

    def forward(self, x):
        self.past = torch.cat([self.past, x], 1)
        return super().forward(self.past)[:, -x.shape[1] :]


@pytest.mark.parametrize("has_gradients", [False, True])
def test_decoding_with_a_cache_equals_the_whole_sequence(has_gradients):
    whole, x = trained(LAYERS["attention"](), 2), tokens(1)
    stepping = MixtureOfDepths(8, Cached(), 0.25).eval()
    stepping.load_state_dict(whole.state_dict())
    with torch.set_grad_enabled(has_gradients):
        assert_close(torch.cat([stepping(token) for token in x.split(1, 1)], 1), whole(x))
    assert 0 < stepping.branches["block"].past.shape[1] < 32


def test_another_share_needs_no_new_training():
    layer = trained(LAYERS["depths"]())
    for share in (0.05, 0.6, 1):
        layer.share = share
        assert share_that_runs(layer, tokens(256)).item() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("kind", ["depths", "expert choice"])
def test_padding_overflows_and_recomputation_leave_no_trace_in_the_cutoffs(kind):
    layer, x = LAYERS[kind](), tokens(4)
    twin, padded = copy.deepcopy(layer), torch.cat([x, 50 * x], 1)
    for scale in (1, 2):
        twin(scale * x)
        valid = (torch.arange(64) < 32).expand(4, -1)
        checkpoint(layer, scale * padded, valid=valid, use_reentrant=False).sum().backward()
    layer(x * torch.inf)
    layer.eval()(-x)
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", ["depths", "expert choice"])
def test_weights_without_cutoffs_learn_them_in_the_way_that_the_message_says(kind):
    state = trained(LAYERS[kind]()).state_dict()
    layer, again = LAYERS[kind]().eval(), LAYERS[kind]().eval()
    layer.load_state_dict({key: x for key, x in state.items() if "cutoffs" not in key})
    again.load_state_dict(layer.state_dict())
    for model in (layer, again):
        with pytest.raises(FlowError, match="about 20 batches in training mode"):
            model(tokens(1))
    with torch.no_grad():
        for _ in range(20):
            layer.train()(tokens(16))
    assert (share_that_runs(layer.eval(), tokens(256)) - 0.25).abs().max() < 0.03


@pytest.mark.parametrize(
    "make",
    [
        LAYERS["depths"],
        LAYERS["expert choice"],
        lambda: MixtureOfDepths(8, MaskedAttention(), 0.25),
    ],
)
def test_one_graph_learns_and_applies_the_same_cutoffs(make):
    layer = make()
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for is_training in (True, True, False, False):
        x = tokens(4)
        assert_close(compiled.train(is_training)(x), layer.train(is_training)(x))
    assert_close(twin.state_dict(), layer.state_dict())


def test_a_block_that_takes_no_mask_compiles_with_a_break_and_says_why_not_without():
    layer, x = trained(LAYERS["attention"](), 2), tokens(3)
    with pytest.raises(Exception, match="the block takes no mask"):
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_close(torch.compile(layer, backend="aot_eager")(x), layer(x))


BLOCKS = {
    "no mask": lambda: Attention(False),
    "valid": MaskedAttention,
    "torch's": encoder_layer,
    "in a Sequential": lambda: nn.Sequential(nn.LayerNorm(8), MaskedAttention()),
    "in a wrapper": lambda: checkpoint_wrapper(nn.Sequential(encoder_layer(), MaskedAttention())),
    "half masked": lambda: nn.Sequential(Attention(False), MaskedAttention()),
}


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_padded_sequence_gives_what_it_gives_alone(block, is_training, device):
    layer = MixtureOfDepths(8, BLOCKS[block](), 0.5).to(device, torch.float64).train(is_training)
    x = torch.randn(4, 12, 8, device=device, dtype=torch.float64)
    places = torch.arange(12, device=device)
    valid = torch.stack([places < 4, places >= 0, places >= 5, places < 0])
    together = layer(x, valid=valid)
    alone = torch.cat([layer(x[n, valid[n]][None])[0] for n in range(3)])
    assert_close(together[valid], alone)
    assert torch.equal(together[~valid], x[~valid])
    gradients = [
        torch.autograd.grad(y.square().sum(), layer.parameters()) for y in (together, alone)
    ]
    assert_close(*gradients)


def test_a_block_with_open_keywords_gets_no_mask_that_the_layer_did_not_get():
    seen = []
    layer = MixtureOfDepths(8, lambda x, **kwargs: seen.extend(kwargs) or x, 0.5).eval()
    layer(tokens(4))
    assert not seen
    layer(tokens(4), valid=torch.ones(4, 32, dtype=torch.bool))
    assert set(seen) == {"valid"}


@pytest.mark.parametrize("runs", [0.0, 0.4, 1.0])
def test_run_follows_the_routing_that_it_is_given(runs):
    layer, x, weight = LAYERS["depths"](), tokens(3), torch.randn(3, 32)
    skips = torch.rand(3, 32) >= runs
    change = weight[..., None] * layer.branches["block"](x)
    expected = torch.where(skips[..., None], x, x + change)
    assert_close(layer.run(x, Routing(skips.long(), weight)), expected)


def test_a_causal_choice_is_replayed_in_training():
    layer, x = trained(LAYERS["attention"](), 2), tokens(3)
    with record(layer) as rec:
        expected = layer(x)
    with replay(layer.train(), rec):
        assert_close(layer(x), expected)


def test_a_summary_counts_the_tokens_that_ran():
    layer, x = trained(LAYERS["depths"](), 2), tokens(4)
    n_run, router = round(share_that_runs(layer, x).item() * 128), 2 * 128 * 8
    report = summary(chain(layer).eval(), x)
    assert (report.cheapest_flops, report.costliest_flops) == (router, router + 128 * 2 * 64)
    assert n_run * 2 * 64 <= report.observed_flops - router < 128 * 64


@pytest.mark.parametrize("kind", ["depths", "expert choice"])
def test_rounding_does_not_decide_for_a_token_whose_score_is_the_cutoff(kind):
    layer, x = LAYERS[kind](), torch.randn(2, 8)[torch.arange(32) % 2][None]
    layer(x)
    shares = [share_that_runs(layer.eval(), x * factor) for factor in (1 - 1e-6, 1, 1 + 1e-6)]
    assert_close(shares, [shares[1]] * 3)


def test_buffers_from_the_meta_device_need_no_reset():
    routers = [ExpertChoiceRouter(8, 4), MoE(8, 8, 4, bias_rate=0.1).router]
    for router in routers:
        expected = copy.deepcopy(dict(router.named_buffers()))
        with mock.patch("torch.empty_like", lambda x, device: torch.full(x.shape, 9).to(x.dtype)):
            router.to("meta").to_empty(device="cpu")
        assert router.weight.eq(9).all()
        assert_close(dict(router.named_buffers()), expected)


def test_a_router_that_only_torch_func_has_trained_has_no_causal_rule():
    layer, x = LAYERS["depths"](), tokens(2)
    torch.func.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(FlowError, match="trained under torch.func"):
        layer.eval()(x)
    layer.train()(x)
    assert share_that_runs(layer.eval(), x).item() == pytest.approx(0.25, abs=0.03)


class CachedBatch(nn.Linear):
    """Adds the sum of the valid tokens so far, over any number of calls."""

    def __init__(self):
        super().__init__(8, 8)
        self.past = 0

    def forward(self, x, valid):
        sums = self.past + (x * valid[..., None]).cumsum(1) + valid.cumsum(1)[..., None]
        self.past = sums[:, -1:]
        return super().forward(sums)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_decoding_a_batch_with_a_cache_equals_the_whole_sequences(has_gradients):
    whole, x = MixtureOfDepths(8, CachedBatch(), 0.25).eval(), torch.randn(3, 16, 8)
    stepping = copy.deepcopy(whole)
    with torch.set_grad_enabled(has_gradients):
        assert_close(torch.cat([stepping(token) for token in x.split(1, 1)], 1), whole(x))


class PlainAttention(nn.Linear):
    def forward(self, x, valid):
        scores = (super().forward(x) @ x.mT).masked_fill(~valid[:, None], -torch.inf)
        return scores.softmax(-1) @ x


def test_attention_to_no_token_trains_and_in_evaluation_refuses_a_backward_pass():
    layer, x = MixtureOfDepths(8, PlainAttention(8, 8), 1), torch.randn(2, 4, 8)
    valid = torch.tensor([[True] * 4, [False] * 4])
    (out := layer(x, valid=valid)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
    assert_close(evaluated := layer.eval()(x, valid=valid), out)
    with pytest.raises(FlowError, match="NaN for a sequence in which no token runs"):
        evaluated.sum().backward()


def test_a_cache_is_not_handed_to_a_block_that_is_called_for_each_length():
    def block(x, cache=None, gain=None):
        return x.cumsum(1)

    layer, x = MixtureOfDepths(8, block, 0.5, whole=["cache", "gain"]), tokens(2, 4)
    valid = torch.tensor([[True] * 4, [True, False, False, False]])
    assert_close(layer(x, valid=valid, gain=(2, x), cache=None), layer(x, valid=valid))
    with pytest.raises(FlowError, match="'cache' is a list"):
        layer(x, valid=valid, cache=[])


def test_a_frozen_router_changes_no_state():
    for layer in (
        MixtureOfDepths(4, nn.Linear(4, 4)),
        MoE(4, 4, 2, router=ExpertChoiceRouter(4, 2)),
    ):
        before = {key: x.clone() for key, x in layer.state_dict().items()}
        layer.router.requires_grad_(False)
        layer(torch.randn(3, 8, 4) + 1)
        assert_close(layer.state_dict(), before, rtol=0, atol=0)
        with torch.no_grad():
            layer.requires_grad_()(torch.randn(3, 8, 4))
        assert layer.router.cutoffs.n_batches == 1
