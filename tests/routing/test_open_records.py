"""A record that stays open may be read after every step."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Loop, MoE, Switch, record
from flowroute.routers import LearnedHalting, TopKRouter

from ..helpers import Operators, python_calls

MODELS = {
    "mixture": lambda: MoE(4, 4, 3, capacity_factor=0.8, z_coef=0.1),
    "loop": lambda: Loop(nn.Linear(4, 4), until=LearnedHalting(4), max_steps=5),
}
FIGURES = ["counts", "dropped", "imbalance", "entropy", "losses", "routings", "aux_loss"]
CASES = [(kind, figure) for kind in MODELS for figure in FIGURES]
CASES += [("loop", "steps"), ("loop", "states")]
SUMMED_CASES = [case for case in CASES if case[1] != "states"]


def read(rec, figure):
    value = getattr(rec if figure == "aux_loss" else rec[""], figure)
    return [routing.index for routing in value] if figure == "routings" else value


@pytest.mark.parametrize(("kind", "figure"), SUMMED_CASES)
def test_a_read_takes_the_same_work_however_many_calls_came_before(kind, figure):
    model, x, work = MODELS[kind](), torch.randn(6, 4), []
    with record(model, states=True) as rec:
        for step in range(30):
            model(x)
            if step not in (5, 29):
                read(rec, figure)
                continue
            with Operators() as ran, python_calls() as calls:
                read(rec, figure)
            ours = sum(n for code, n in calls.items() if "routing/recording" in code.co_filename)
            work.append((ran.counts.total(), ours))
    assert work[0] == work[1]
    assert work[0][1] > 0


@pytest.mark.parametrize(("kind", "figure"), CASES)
def test_reading_after_every_step_changes_no_figure(kind, figure):
    model = MODELS[kind]()
    with record(model, states=True) as often, record(model, states=True) as once:
        for step, rows in enumerate([3, 5, 4, 0, 6, 2, 7, 3, 1, 0, 5]):
            model.train(step not in (0, 1, 5))(torch.randn(rows, 4))
            read(often, figure)
    actual, expected = read(often, figure), read(once, figure)
    assert_close(actual, expected)


def test_the_loss_of_a_record_that_was_read_before_has_the_same_gradient():
    model = MODELS["mixture"]()
    with record(model) as often, record(model) as once:
        for x in torch.randn(8, 6, 4):
            model(x)
            with torch.no_grad():
                _ = often.aux_loss
            _ = often.aux_loss
    weight = model.router.weight
    (expected,) = torch.autograd.grad(once.aux_loss, weight, retain_graph=True)
    assert_close(torch.autograd.grad(often.aux_loss, weight)[0], expected)


def test_a_coefficient_that_changes_between_reads_applies_to_all_calls():
    model = MoE(4, 4, 3, balance_coef=1.0)
    with record(model) as rec:
        for x in torch.randn(8, 6, 4):
            model(x)
        before = rec.aux_loss
        model.router.balance_coef = 0.25
        assert_close(rec.aux_loss, before / 4)


def test_losses_that_change_between_reads_are_those_of_a_record_that_is_read_once():
    schedule = {"scale": 1}

    class Scheduled(TopKRouter):
        def losses(self, routing):
            own = routing.scores.square().mean() * schedule["scale"]
            return super().losses(routing) | {"own": (own, 1.0)}

    changes = [
        (Scheduled, lambda: schedule.update(scale=2)),
        (TopKRouter, lambda: vars(model.router).update(balance="sequence")),
    ]
    for router, change in changes:
        model = Switch(router(4, 3), [nn.Identity()] * 3, row_dims=2)
        with record(model) as often, record(model) as once:
            for sequences in (3, 3, 3, 3, 3, 3, 1):
                model(torch.randn(sequences, 5, 4))
                _ = often.aux_loss
        change()
        assert_close(often.aux_loss, once.aux_loss)


def test_a_users_losses_follow_a_change_that_the_last_call_does_not_show():
    class Hinged(TopKRouter):
        margin = 0.4

        def losses(self, routing):
            return {"hinge": ((routing.scores - self.margin).relu().mean(), 1.0)}

    model = Switch(Hinged(4, 3), [nn.Identity()] * 3)
    with record(model) as often, record(model) as once:
        for scale in (9, 9, 9, 9, 9, 0):
            model(scale * torch.randn(6, 4))
            _ = often.aux_loss
    model.router.margin = 0.9
    assert_close(often.aux_loss, once.aux_loss)


def test_a_loss_on_the_routers_weight_has_a_new_graph_for_each_read():
    class Decayed(TopKRouter):
        def losses(self, routing):
            return {"decay": (self.weight.square().sum(), 0.5)}

    model = Switch(Decayed(4, 3), [nn.Identity()] * 3)
    with record(model) as rec:
        for x in torch.randn(7, 6, 4):
            model(x)
            rec.aux_loss.backward()
    assert_close(model.router.weight.grad, 7 * model.router.weight)


@torch.no_grad()
def test_a_shallow_copy_of_an_open_record_goes_on_and_a_deep_one_does_not():
    model, x = Switch(lambda x: x[:, 0] > 0, [nn.Identity()] * 2), torch.ones(3, 4)
    with record(model) as rec:
        model(x)
        shallow, deep = copy.copy(rec), copy.deepcopy(rec)
        model(x)
    assert (shallow[""].counts.tolist(), deep[""].counts.tolist()) == ([0, 6], [0, 3])


def test_a_record_can_be_pickled_while_a_branch_is_still_lazy():
    model = Switch(nn.Identity(), [nn.Identity(), nn.LazyLinear(4)])
    with record(model) as rec:
        model(torch.zeros(3, dtype=torch.int64))
    assert pickle.loads(pickle.dumps(rec))[""].counts.tolist() == [3, 0]


def test_a_compiled_function_reads_the_loss_of_many_calls_in_one_graph():
    model = MoE(4, 4, 3)
    with record(model) as rec:
        for x in torch.randn(5, 6, 4):
            model(x)
    read_loss = torch.compile(lambda: rec.aux_loss, backend="eager", fullgraph=True)
    assert_close(read_loss(), rec.aux_loss)


def test_changing_the_counts_that_were_read_leaves_the_record_alone():
    model = MoE(4, 4, 3)
    with record(model) as rec:
        model(torch.randn(6, 4))
    rec[""].counts.zero_()
    assert rec[""].counts.sum() == 12


def test_a_loops_counts_grow_when_a_later_call_takes_more_steps():
    loop = Loop(lambda x: x - 1, until=lambda x: x <= 0, max_steps=5000)
    with record(loop) as rec:
        for steps in (2, 1100, 2):
            loop(torch.tensor([float(steps)]))
            counts = rec[""].counts
    assert (len(counts), counts[2], counts[1100], counts.sum()) == (1101, 2, 1, 3)
