"""`replay` and `update_routers`."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, Loop, MoE, Routing, Switch, record, replay, update_routers
from flowroute.routers import ArgmaxRouter, InputRouter, LearnedHalting, TopKRouter

from ..helpers import gradients, linears


def recorded(model, *args, **kwargs):
    with record(model) as rec:
        model(*args, **kwargs)
    return rec


def test_a_replay_keeps_the_choices_and_weights_them_by_todays_scores(device):
    old, x = MoE(4, 5, 6, capacity_factor=0.8).to(device), torch.randn(9, 4, device=device)
    rec, new = recorded(old, x), copy.deepcopy(old)
    new.router.reset_parameters()
    (routing,) = rec[""].routings
    weight = (x @ new.router.weight.T).gather(-1, routing.index).softmax(-1)
    expected = new.branches(x, routing.index, weight, routing.keep)
    with replay(new, rec), record(new) as again:
        actual = new(x)
    assert_close(actual, expected)
    assert_close(*(gradients(y, list(new.parameters())) for y in (actual, expected)))
    assert torch.equal(again[""].counts, rec[""].counts)
    assert not torch.allclose(new(x), expected)


def test_calls_are_replayed_in_order_from_a_snapshot():
    switch, index = Switch(InputRouter("to"), {"a": abs, "b": torch.neg}), torch.tensor([0, 1])
    with record(switch) as rec:
        expected = [switch(torch.ones(2), to=index), switch(torch.ones(2), to="b")]
        expected.append(switch(torch.ones(2), to=index.sub_(1).abs_()))
    with replay(switch, rec):
        assert_close([switch(torch.ones(2), to=0) for _ in range(3)], expected)
        with pytest.raises(FlowError, match="more often than the 3 times"):
            switch(torch.ones(2), to=0)


class Own(nn.Linear):
    def __init__(self, rule):
        super().__init__(4, 3)
        self.rule = rule

    def forward(self, x):
        scores = super().forward(x).softmax(-1)
        best, index = scores.topk(2)
        return Routing(index, self.rule(best), scores=scores)


@pytest.mark.parametrize("rule", [lambda w: w, lambda w: w / w.sum(-1, keepdim=True), torch.sqrt])
def test_a_users_router_is_weighted_by_its_own_rule_or_asked_for_it(rule):
    switch, x = Switch(Own(rule), linears(3)), torch.randn(9, 4)
    rec = recorded(switch, x)
    switch.router.reset_parameters()
    if rule is torch.sqrt:
        with replay(switch, rec), pytest.raises(FlowError, match="`weigh"):
            switch(x)
        switch.router.weigh = lambda routing: routing.scores.gather(-1, routing.index).sqrt()
    index = rec[""].routings[0].index
    expected = switch.run(x, Routing(index, rule(switch.router(x).scores.gather(-1, index))))
    with replay(switch, rec):
        assert_close(switch(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_recompute_each_call_of_a_shared_switch_with_its_own_choice(device, reentrant):
    moe, x = MoE(4, 5, 6, noise=1.0).to(device), torch.randn(9, 4, device=device)

    def two_layers(x):
        return moe(x + moe(x))

    with record(moe) as rec:
        two_layers(two_layers(x))
    moe.router.reset_parameters()
    results = []
    for segment in (two_layers, lambda x: checkpoint(two_layers, x, use_reentrant=reentrant)):
        moe.zero_grad()
        torch.manual_seed(1)
        with replay(moe, rec):
            segment(segment(x.clone().requires_grad_())).sum().backward()
        results.append([p.grad for p in moe.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["weighted", "argmax", "whole batch", "loop"])
def test_a_recomputation_after_the_replay_has_ended_is_refused(kind, reentrant):
    model = {
        "weighted": MoE(4, 5, 6),
        "argmax": MoE(4, 5, 6, router=ArgmaxRouter(nn.Linear(4, 6))),
        "whole batch": Switch(lambda x: x.sum() > 0, linears(2)),
        "loop": Loop(nn.Linear(4, 4), until=lambda x: x.sum() > 0, max_steps=3),
    }[kind]
    x = torch.randn(9, 4, requires_grad=True)
    rec = recorded(model, -x)
    with replay(model, rec):
        out = checkpoint(model, x, use_reentrant=reentrant)
    with pytest.raises(FlowError, match="recomputation .* after its replay had ended"):
        out.sum().backward()
    with replay(model, rec):
        out = model(x)
    out.sum().backward()
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()


def test_a_recomputation_that_could_be_of_two_calls_is_refused():
    switch, x = Switch(InputRouter("to"), linears(2)), torch.ones(2, 4)
    with record(switch) as rec:
        switch(x, to=0), switch(x, to=1)
    with replay(switch, rec):
        outputs = [checkpoint(switch, x, to=0, use_reentrant=False) for _ in range(2)]
        with pytest.raises(FlowError, match="same input with different choices"):
            sum(outputs).sum().backward()


@pytest.mark.parametrize(
    ("model", "rows", "words"),
    [
        (lambda: MoE(4, 5, 6), 3, "has 3 rows, but the record is of 1 row"),
        (lambda: MoE(4, 5, 7), 1, "differ in the number of branches"),
        (lambda: nn.Sequential(MoE(4, 5, 6)), 1, "only the model has a switch at '0'"),
    ],
)
def test_a_record_of_something_else_is_refused(model, rows, words):
    rec, model = recorded(MoE(4, 5, 6), torch.ones(1, 4)), model()
    with pytest.raises(FlowError, match=words), replay(model, rec):
        model(torch.ones(rows, 4))


def loss_free(**options):
    moe = MoE(4, 5, 4, k=1, bias_rate=0.25, balance_coef=0, **options)
    nn.init.eye_(moe.router.weight)
    return moe


def asking_for(*counts):
    return torch.eye(4).repeat_interleave(torch.tensor(counts), dim=0) * 10


def test_the_bias_moves_against_the_load_that_was_asked_for(device):
    moe = loss_free(capacity_factor=0.1).to(device)
    update_routers(moe, recorded(moe, asking_for(5, 2, 1, 0).to(device)))
    assert moe.router.balance_bias.tolist() == [-0.25, 0, 0.25, 0.25]


def test_micro_batches_and_shared_routers_make_one_update():
    model = nn.ModuleList([loss_free(), loss_free()])
    model[1].router = model[0].router
    records = []
    for layer, counts in zip(model, [(4, 0, 1, 0), (0, 4, 1, 0)], strict=True):
        with record(model) as rec:
            layer(asking_for(*counts))
        records.append(rec)
    update_routers(model, *records)
    assert model[0].router.balance_bias.tolist() == [-0.25, -0.25, 0.25, 0.25]


@pytest.mark.parametrize("reentrant", [False, True])
def test_neither_recomputation_nor_evaluation_moves_the_bias(reentrant):
    moe = loss_free()
    with record(moe) as rec:
        x = asking_for(2, 1, 1, 0).requires_grad_()
        checkpoint(moe, x, use_reentrant=reentrant).sum().backward()
        with torch.no_grad():
            moe(asking_for(0, 0, 0, 50))
    assert moe.router.balance_bias.eq(0).all()
    update_routers(moe, rec, recorded(moe.eval(), asking_for(0, 0, 0, 50)))
    assert moe.router.balance_bias.tolist() == [-0.25, 0, 0, 0.25]


def test_the_bias_alone_evens_out_the_load(device):
    moe = MoE(4, 5, 4, k=1, score="sigmoid", bias_rate=0.005).to(device)
    x = torch.randn(400, 4, device=device) + 2
    first = recorded(moe, x)[""].imbalance
    for _ in range(200):
        update_routers(moe, rec := recorded(moe, x))
    assert first > 2 > 1.3 > rec[""].imbalance


@pytest.mark.parametrize("one_record", [True, False])
def test_accumulated_micro_batches_give_the_gradient_of_the_joined_batch(device, one_record):
    moe = MoE(4, 5, 4, balance="sequence", balance_coef=1, z_coef=1).to(device)
    x, weights = torch.randn(6, 5, 4, device=device), [moe.router.weight]
    with record(moe) if one_record else contextlib.nullcontext() as outer:
        parts = [recorded(moe, part).aux_loss / 3 for part in x.chunk(3)]
    actual = outer.aux_loss if one_record else sum(parts)
    assert_close(gradients(actual, weights), gradients(recorded(moe, x).aux_loss, weights))


def test_noise_is_the_same_in_a_recomputation(device):
    moe, x = MoE(4, 5, 6, noise=1.0, jitter=0.1).to(device), torch.randn(9, 4, device=device)
    results = []
    for run in (moe, lambda x: checkpoint(moe, x, use_reentrant=False)):
        torch.manual_seed(1)
        with record(moe) as rec:
            results.append(gradients(run(x).sum() + rec.aux_loss, list(moe.parameters())))
    assert_close(*results)


def test_weights_that_no_known_rule_gives_are_refused_unless_the_choice_is_the_same():
    class Doubled(TopKRouter):
        def forward(self, x):
            routing = super().forward(x)
            return dataclasses.replace(routing, weight=routing.weight * 2)

    def above_a_third(x):
        scores = x[:, :3].softmax(-1)
        keep = scores > 1 / 3
        return Routing(torch.arange(3).expand(len(x), 3), scores * keep, keep, scores=scores)

    for router in (Doubled(4, 3), above_a_third):
        switch, x = Switch(router, linears(3)), torch.randn(9, 4)
        rec, expected = recorded(switch, x), switch(x)
        with replay(switch, rec):
            assert_close(switch(x), expected)
        with replay(switch, rec), pytest.raises(FlowError, match="`weigh"):
            switch(-x)


def test_a_replay_with_other_padding_is_refused():
    moe, x, valid = MoE(4, 5, 3), torch.randn(4, 4), torch.arange(4) < 2
    with replay(moe, recorded(moe, x, valid=valid)), pytest.raises(FlowError, match="padding"):
        moe(x, valid=~valid)


def test_a_bias_that_moves_before_the_recomputation_is_caught():
    moe = MoE(4, 5, 2, k=1, bias_rate=1.0)
    with record(moe) as rec:
        out = checkpoint(moe, torch.ones(3, 4), use_reentrant=False)
    update_routers(moe, rec)
    with pytest.raises(FlowError, match="call `update_routers` after it"):
        out.sum().backward()


@pytest.mark.parametrize("kind", ["moe", "switch", "loop"])
def test_a_record_from_inference_mode_is_replayed_in_training(kind):
    model = {
        "moe": MoE(4, 6, 3),
        "switch": Switch(TopKRouter(4, 3, k=2, capacity_factor=1), linears(3)),
        "loop": Loop(nn.Linear(4, 4), until=LearnedHalting(4), max_steps=4),
    }[kind]
    x = torch.randn(12, 4)
    with torch.inference_mode(), record(model) as rec:
        model(x)
    expected = gradients(model(x), list(model.parameters()))
    with replay(model, rec):
        assert_close(gradients(model(x), list(model.parameters())), expected)
