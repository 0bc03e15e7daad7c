import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from flowroute import FlowError, Routing, Switch
from flowroute.routers import TopKRouter

from ..helpers import Spy


def transparent(n, k=1, **options):
    """A router whose logits are its input."""
    router = TopKRouter(n, n, k, **options)
    nn.init.eye_(router.weight)
    return router


@pytest.mark.parametrize("group_best", [1, 2])
def test_sigmoid_scores_with_a_bias_groups_and_a_scale_follow_deepseek_v3(device, group_best):
    groups = {"n_groups": 4, "k_groups": 2, "group_best": group_best}
    router = transparent(12, 4, score="sigmoid", scale=2.5, bias_rate=0.1, **groups).to(device)
    router.balance_bias.normal_(-1, 0.3)  # below zero, so that a mask of zeros would win
    logits = torch.randn(20, 12, device=device)
    routing = router(logits)
    for scores, index, weight in zip(logits.sigmoid(), routing.index, routing.weight, strict=True):
        merit = (scores + router.balance_bias).tolist()
        totals = [sum(sorted(merit[g * 3 : g * 3 + 3])[-group_best:]) for g in range(4)]
        allowed = [e for e in range(12) if totals[e // 3] >= sorted(totals)[-2]]
        chosen = sorted(allowed, key=lambda e: -merit[e])[:4]
        assert index.tolist() == chosen
        assert_close(weight, 2.5 * scores[chosen] / scores[chosen].sum())


def test_saturated_scores_do_not_tie():
    routing = transparent(3, 2)(torch.tensor([[0.0, 500.0, 200.0]]))
    assert routing.index.tolist() == [[1, 2]]
    assert transparent(2, 2, score="sigmoid")(torch.full((2,), -500.0)).weight.isfinite().all()


def test_noise_is_gaussian_on_the_logits_in_training_only(device):
    router, x = transparent(2, noise=0.5).to(device), torch.zeros(20_000, 2, device=device)
    differences = router(x).scores.log().diff()
    assert differences.std().item() == pytest.approx(0.5 * math.sqrt(2), rel=0.03)
    assert router.eval()(x).scores.eq(0.5).all()


def test_jitter_reaches_the_router_in_training_and_never_the_experts(device):
    spy, x = Spy(), torch.ones(2_000, 2, device=device)
    switch = Switch(transparent(2, jitter=0.1), [spy, spy]).to(device)
    logits = switch.route(x).logits
    assert [logits.min().item(), logits.max().item()] == pytest.approx([0.9, 1.1], abs=1e-3)
    switch(x)
    assert x.eq(1).all()
    assert torch.cat(spy.seen).eq(1).all()
    assert switch.eval().route(x).logits.eq(1).all()


def test_the_z_loss_is_the_mean_squared_logsumexp(device):
    router, x = transparent(5, z_coef=0.1, noise=1).to(device), torch.randn(7, 5, device=device)
    value, coefficient = router.losses(router(x))["z"]
    assert_close(value, x.exp().sum(-1).log().square().mean())
    assert coefficient == 0.1


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_balance_per_sequence_is_the_mean_over_the_real_sequences(device, score):
    router = transparent(4, 2, score=score, balance="sequence").to(device)
    x, lengths = torch.randn(3, 6, 4, device=device), [6, 2, 0]
    valid = torch.arange(6, device=device) < torch.tensor(lengths, device=device)[:, None]
    expected = 0
    for b in range(2):
        scores = getattr(x[b, : lengths[b]], score)(*([-1] if score == "softmax" else []))
        counts = scores.topk(2).indices.flatten().bincount(minlength=4)
        shares = (scores / scores.sum(-1, keepdim=True)).mean(0)
        expected += (4 / (2 * lengths[b]) * counts * shares).sum() / 2
    assert_close(router.losses(router(x, valid))["balance"][0], expected)


def test_the_balance_loss_counts_dropped_slots_but_none_without_a_branch():
    x, router = torch.randn(16, 4) + torch.tensor([3.0, 0, 0, 0]), transparent(4)
    full, capped = router(x), transparent(4, capacity_factor=0.5)(x)
    assert not capped.keep.all()
    assert_close(router.losses(capped), router.losses(full))
    wider = Routing(nn.functional.pad(full.index, (0, 1), value=-1), scores=full.scores)
    assert_close(router.losses(wider), router.losses(full))


def test_nothing_as_large_as_rows_by_k_by_experts_is_built():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    router = TopKRouter(4, 32, 8, capacity_factor=1, drop="score", balance="sequence")
    with Largest() as largest:
        router.losses(router(torch.randn(5, 20, 4), torch.rand(5, 20) < 0.9))
    assert largest.size == 100 * 32


@given(
    rows=st.integers(0, 30),
    k=st.integers(1, 4),
    tenths=st.integers(1, 20),
    drop=st.sampled_from(["position", "score"]),
    padded=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_capacity_equals_a_queue_at_each_branch(device, rows, k, tenths, drop, padded, seed):
    torch.manual_seed(seed)
    router = transparent(4, k, capacity_factor=tenths / 10, drop=drop).to(device)
    valid = torch.rand(rows, device=device) < (0.7 if padded else 2)
    routing = router(torch.randn(rows, 4, device=device), valid if padded else None)
    slots = [(row, slot) for row in range(rows) if valid[row] for slot in range(k)]
    if drop == "score":
        slots.sort(key=lambda s: -routing.scores[s[0], routing.index[s]].item())
    room, expected = [-(-tenths * len(slots) // 40)] * 4, torch.zeros_like(routing.keep)
    for slot in slots:
        expected[slot] = room[routing.index[slot]] > 0
        room[routing.index[slot]] -= 1
    assert torch.equal(routing.keep, expected)


@pytest.mark.parametrize(("rows", "factor", "kept"), [(1, 1e-9, 1), (40, 1.1, 11), (8, None, 8)])
def test_capacity_never_rounds_to_zero_or_up_from_a_float_error(rows, factor, kept):
    router = transparent(4, capacity_factor=1)
    router.capacity_factor = factor
    keep = router(torch.eye(4)[0].expand(rows, 4)).keep
    assert (rows if keep is None else keep.sum()) == kept


def test_the_bias_stays_in_float32_and_is_stored(device):
    router = TopKRouter(4, 2, bias_rate=1e-3)
    router.balance_bias.fill_(1.001)
    nn.Sequential(router).to(device, torch.bfloat16)
    router.update_from_load(torch.tensor([2**40 + 1, 2**40]))
    assert_close(router.state_dict()["balance_bias"], torch.tensor([1.0, 1.002], device=device))
    router.load_state_dict({k: v.bfloat16() for k, v in router.state_dict().items()}, assign=True)
    assert router.balance_bias.dtype == torch.float32
    meta = TopKRouter(4, 2, bias_rate=1e-3, device="meta", dtype=torch.bfloat16)
    meta.to_empty(device=device).reset_parameters()
    assert_close(meta.balance_bias, torch.zeros(2, device=device))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"score": "tanh"}, "score is 'tanh'"),
        ({"scale": 0}, "scale is 0"),
        ({"noise": math.nan}, "noise is nan"),
        ({"jitter": 2}, "jitter is 2"),
        ({"bias_rate": "fast"}, "bias_rate is 'fast'"),
        ({"capacity_factor": 0}, "capacity_factor is 0"),
        ({"capacity_factor": math.inf}, "capacity_factor is inf"),
        ({"drop": "last"}, "drop is 'last'"),
        ({"balance": "token"}, "balance is 'token'"),
        ({"n_groups": 3, "k_groups": 1}, "don't split into 3 groups"),
        ({"n_groups": 2}, "with k_groups"),
        ({"n_groups": 2, "k_groups": 0}, "k_groups is 0"),
        ({"n_groups": 2, "k_groups": 3}, "no more than there are"),
        ({"n_groups": 4, "k_groups": 1}, "enough groups to hold k"),
        ({"n_groups": 4, "k_groups": 2, "group_best": 3}, "a group has 2"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(FlowError, match=words):
        TopKRouter(4, 8, k=3, **options)
