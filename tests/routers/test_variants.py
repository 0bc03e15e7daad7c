import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP, Switch, record, replay
from flowroute.routers import (
    ExpertChoiceRouter,
    GumbelRouter,
    HashRouter,
    SinkhornRouter,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import gradients, linears

LEARNED = {
    "top-1": lambda: TopKRouter(4, 4),
    "top-k": lambda: TopKRouter(4, 4, 2, score="sigmoid", z_coef=0.1, bias_rate=0.1),
    "capacity": lambda: TopKRouter(4, 4, 2, capacity_factor=0.8, drop="score"),
    "gumbel": lambda: GumbelRouter(4, 4),
    "sinkhorn": lambda: SinkhornRouter(4, 4, 2),
    "threshold": lambda: ThresholdRouter(4, 4, entropy_coef=0.1),
    "expert choice": lambda: ExpertChoiceRouter(4, 4),
}


def transparent(router, device):
    nn.init.eye_(router.weight)
    return router.to(device)


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("branches", [lambda: linears(4), lambda: GroupedMLP(4, 5, 4, bias=True)])
def test_padding_is_not_run_gives_zeros_and_counts_nowhere(device, name, branches):
    switch = Switch(LEARNED[name](), branches(), row_dims=2).to(device, torch.float64)
    switch.train(name != "gumbel")  # its noise would fall on other rows
    x = torch.randn(3, 9, 4, dtype=torch.float64, device=device)
    valid, sources = torch.rand(3, 9, device=device) < 0.6, list(switch.parameters())

    def observe(x, **kwargs):
        with record(switch) as rec:
            out = switch(x, **kwargs)
        figures = [getattr(rec[""], f) for f in ("counts", "dropped", "entropy", "losses")]
        return out, figures, gradients(out.square().sum() + rec.aux_loss, sources)

    out, *padded = observe(x.masked_fill(~valid[..., None], math.nan), valid=valid.long())
    alone, *expected = observe(x[valid][None])
    assert_close(out[valid], alone[0])
    assert out[~valid].eq(0).all()
    assert_close(padded, expected)
    for out, _, grads in (observe(x, valid=valid & False), observe(x[:0])):
        assert all(tensor.eq(0).all() for tensor in (out, *grads))


@pytest.mark.parametrize("name", LEARNED)
def test_the_task_loss_reaches_the_router_and_scores_stay_in_float32(device, name):
    switch = Switch(LEARNED[name](), linears(4)).to(device, torch.bfloat16)
    with record(switch) as rec:
        switch(torch.randn(16, 4, device=device).bfloat16()).square().sum().backward()
    assert switch.router.weight.grad.abs().sum() > 1e-2
    assert rec[""].routings[0].scores.dtype == rec.aux_loss.dtype == torch.float32


@pytest.mark.parametrize("name", [n for n in LEARNED if n not in ("capacity", "expert choice")])
def test_in_evaluation_a_row_does_not_depend_on_the_others(device, name):
    switch = Switch(LEARNED[name](), linears(4)).to(device).eval()
    x = torch.randn(12, 4, device=device) + 1
    assert_close(switch(x), torch.cat([switch(row[None]) for row in x]))


@pytest.mark.parametrize("name", LEARNED)
def test_a_replay_with_the_same_weights_gives_the_same_result(device, name):
    switch, x = Switch(LEARNED[name](), linears(4)).to(device), torch.randn(12, 4, device=device)
    with record(switch) as rec:
        expected = switch(x)
    with replay(switch, rec):
        assert_close(switch(x), expected)


def test_gumbel_samples_from_the_softmax_and_passes_the_soft_gradient_straight_through(device):
    router = transparent(GumbelRouter(3, 3, temperature=0.5), device)
    x = torch.tensor([0.2, 0.3, 0.5], device=device).log().repeat(20_000, 1).requires_grad_()
    routing = router(x)
    shares = routing.index.flatten().bincount() / len(x)
    assert shares.tolist() == pytest.approx([0.2, 0.3, 0.5], abs=0.015)
    assert routing.weight.eq(1).all()
    assert_close(routing.scores, x.exp())  # the losses see neither noise nor temperature
    soft, hard = (routing.logits / 0.5).softmax(-1), nn.functional.one_hot(routing.index[:, 0])
    chosen = soft.gather(-1, routing.index)
    assert_close(torch.autograd.grad(routing.weight.sum(), x)[0], chosen * (hard - soft) / 0.5)
    assert router.eval()(x).index.eq(2).all()


def test_sinkhorn_chooses_from_the_balanced_plan_and_weights_by_the_softmax(device):
    router = transparent(SinkhornRouter(4, 4, iterations=100), device).double()
    x = torch.randn(400, 4, dtype=torch.float64, device=device)
    x[:, 0] += 3
    plan = x.exp()
    for _ in range(100):
        plan = plan / plan.sum(1, keepdim=True)
        plan = plan / plan.sum(0, keepdim=True)
    routing = router(x)
    assert torch.equal(routing.index[:, 0], plan.argmax(1))
    assert routing.index.flatten().bincount().max() < 125
    assert_close(routing.weight, x.softmax(-1).gather(-1, routing.index))
    assert router(x * 1e4).weight.isfinite().all()
    assert torch.equal(router.eval()(x).index[:, 0], x.argmax(1))


@pytest.mark.parametrize(("max_k", "counts"), [(None, [1, 2, 3]), (2, [1, 2, 2]), (1, [1, 1, 1])])
def test_threshold_takes_the_fewest_branches_that_reach_it(device, max_k, counts):
    router = transparent(ThresholdRouter(4, 4, 0.6, max_k=max_k, entropy_coef=1), device)
    scores = [[0.1, 0.7, 0.15, 0.05], [0.5, 0.1, 0.15, 0.25], [0.24, 0.26, 0.28, 0.22]]
    scores = torch.tensor(scores, device=device)
    switch = Switch(router, [lambda x, e=e: torch.eye(4).to(x)[e].expand_as(x) for e in range(4)])
    with record(switch) as rec:
        out = switch(scores.log())
    least = scores.sort(descending=True).values[range(3), [count - 1 for count in counts]]
    assert_close(out, scores * (scores >= least[:, None]))
    assert rec[""].dropped == 0
    assert_close(rec[""].losses["entropy"], -(scores * scores.log()).sum(-1).mean())


@pytest.mark.parametrize(("factor", "taken"), [(0.01, 1), (1, 3), (2, 5), (9, 10)])
def test_in_expert_choice_each_branch_takes_its_best_rows(device, factor, taken):
    router, branches = transparent(ExpertChoiceRouter(4, 4, factor), device), linears(4, 4, device)
    x, switch = torch.randn(10, 4, device=device), Switch(router, branches)
    expected = torch.zeros_like(x)
    for branch, scores in zip(branches, x.softmax(-1).T, strict=True):
        gate, rows = scores.topk(taken)
        expected[rows] += gate[:, None] * branch(x[rows])
    with record(switch) as rec:
        assert_close(switch(x), expected)
    left_out = int(expected.eq(0).all(-1).sum())
    assert rec[""].counts.tolist() == [taken] * 4
    assert rec[""].dropped == pytest.approx(left_out / (4 * taken + left_out))
    assert rec[""].losses == {}


def test_the_hash_is_a_stored_format(device):
    ids = torch.tensor([0, 1, 50256, -1, 2**40], device=device)
    assert HashRouter(1000, seed=3)(ids).index.flatten().tolist() == [895, 110, 65, 294, 820]


def test_the_hash_is_even_on_regular_ids_and_independent_between_seeds(device):
    ids = torch.arange(0, 8 * 16_000, 8, device=device, dtype=torch.int32)
    first, second = (HashRouter(8, seed=seed)(ids).index.flatten() for seed in (0, 1))
    pairs = (first * 8 + second).bincount()
    assert 190 < pairs.min() <= pairs.max() < 310  # 250 each, within four deviations


def test_a_hash_router_sends_equal_ids_together_and_skips_padding(device):
    switch = Switch(HashRouter(4), [lambda x, e=e: x + e for e in range(4)], row_dims=2)
    ids = torch.tensor([[7, 3, 7, 3]], device=device)
    valid = torch.arange(4, device=device)[None] < 3
    assert switch(torch.ones(1, 4, device=device), ids=ids, valid=valid).tolist() == [[1, 4, 1, 0]]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: HashRouter(4)(torch.ones(2, 3)), "Pass the tokens' ids as `ids=`"),
        (lambda: HashRouter(4)(torch.ones(2, 3), torch.arange(3)), "one id for each row"),
        (lambda: HashRouter(4, seed=0.5), "seed is 0.5"),
        (lambda: GumbelRouter(4, 4, temperature=0), "temperature is 0"),
        (lambda: SinkhornRouter(4, 4, 5), "k is 5"),
        (lambda: ThresholdRouter(4, 4, 1.5), "threshold is 1.5"),
        (lambda: ExpertChoiceRouter(4, 4, -1), "capacity_factor is -1"),
        (lambda: GumbelRouter(4, 4)(torch.ones(2, 4), torch.ones(2)), "`valid` is torch.float32"),
        (lambda: GumbelRouter(4, 4)(torch.ones(2, 4), torch.ones(1).bool()), r"of shape \(2,\)"),
    ],
)
def test_mistakes_are_refused(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake()
