import copy
import gc
import math
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowBuilder, FlowError, Loop, Routing, Switch, record
from flowroute.routers import InputRouter, TopKRouter

from ..helpers import gradients, linears, routed


def moe(coefficient=0.01):
    return Switch(TopKRouter(4, 3, k=2, balance_coef=coefficient), linears(3))


def balance(switch, x):
    return switch.router.losses(switch.router(x))["balance"][0]


def test_counts_add_up_over_calls_and_leave_dropped_slots_out(device):
    switch, x = Switch(InputRouter("to"), [nn.Identity()] * 3), torch.ones(3, device=device)
    slots = torch.tensor([[0, 1], [0, 1], [1, 2]], device=device)
    with record(switch) as rec:
        switch(x, to=2)
        switch(x, to=torch.tensor([0, 0, 1], device=device))
        switch(x, to=Routing(slots, keep=slots != 1))
    switch(x, to=0)
    assert_close(rec[""].counts, torch.tensor([4, 1, 4]))
    assert rec[""].losses == {}
    assert rec.aux_loss == 0


def test_paths_are_module_paths_without_wrappers():
    outer = routed(0, {"a": moe(), "b": moe()})
    model = nn.ModuleDict({"module": checkpoint_wrapper(FlowBuilder(outer).build())})
    with record(torch.compile(model, backend="eager")) as rec:
        model["module"](torch.ones(5, 4))
    assert {path: int(switch.counts.sum()) for path, switch in rec.items()} == {
        "module.switch": 5,
        "module.switch.branches.a": 10,
        "module.switch.branches.b": 0,
    }


def test_an_unknown_path_suggests_the_closest():
    with record(nn.ModuleDict({"experts": moe()})) as rec:
        assert "expert" not in rec
    with pytest.raises(FlowError, match="^The model has no switch at 'expert'. Did you mean"):
        rec["expert"]
    with pytest.raises(FlowError, match="The model is a list"), record([moe()]):
        pass


def test_aux_loss_averages_calls_and_sums_switches_with_their_coefficients(device):
    first, second = moe(0.5).to(device), moe(2.0).to(device)
    a, b = torch.randn(6, 4, device=device), torch.randn(9, 4, device=device)
    with record(nn.ModuleList([first, second])) as rec:
        first(a), first(b), first(b[:0]), second(a)
    mean = (balance(first, a) + balance(first, b)) / 2
    expected = 0.5 * mean + 2.0 * balance(second, a)
    weights = [first.router.weight, second.router.weight]
    assert_close(rec["0"].losses, {"balance": mean})
    assert_close(rec.aux_loss, expected)
    assert_close(gradients(rec.aux_loss, weights), gradients(expected, weights))


def test_a_users_router_gives_losses_the_same_way():
    class Sparse(nn.Module):
        def forward(self, x):
            return x > 0

        def losses(self, routing):
            return {"used": (routing.index.float().mean(), 2.0)}

    switch = Switch(Sparse(), [nn.Identity()] * 2)
    with record(switch) as rec:
        switch(torch.tensor([1.0, -1.0, -1.0, -1.0]))
        switch.run(torch.ones(4), 1)
    assert rec[""].losses["used"] == (0.25 + 1) / 2
    assert rec.aux_loss == 1.25


def test_losses_without_coefficients_are_refused():
    switch = moe()
    switch.router.losses = lambda routing: {"mine": routing.scores.mean()}
    with record(switch) as rec:
        switch(torch.ones(2, 4))
    with pytest.raises(FlowError, match=r"\(value, coefficient\)"):
        _ = rec.aux_loss


def test_an_evaluation_pass_does_not_dilute_the_training_loss():
    switch, x = moe(), torch.randn(6, 4)
    with record(switch) as rec:
        with torch.no_grad():
            switch(x + 1)
        assert_close(rec[""].losses["balance"], balance(switch, x + 1))
        switch(x)
        switch.eval()(x + 2)
    assert_close(rec[""].losses["balance"], balance(switch, x))


@pytest.mark.parametrize("backward_inside", [True, False])
def test_a_checkpoints_recomputation_is_not_counted(device, backward_inside):
    switch, x = moe(1.0).to(device), torch.randn(6, 4, device=device)
    weights = [switch.router.weight]
    with record(switch) as rec:
        out = checkpoint(switch, x, use_reentrant=False)
        if backward_inside:
            actual = gradients(out.sum() + rec.aux_loss, weights)
    if not backward_inside:
        actual = gradients(out.sum() + rec.aux_loss, weights)
    assert rec[""].counts.sum() == 12
    assert_close(actual, gradients(switch(x).sum() + balance(switch, x), weights))


@pytest.mark.parametrize("training", [True, False])
def test_a_reentrant_checkpoint_that_cuts_the_loss_from_its_gradient_is_refused(training):
    switch = moe().train(training)
    with record(switch) as rec:
        checkpoint(switch, torch.randn(6, 4, requires_grad=True), use_reentrant=True)
    assert rec[""].losses["balance"] > 0
    with pytest.raises(FlowError, match="use_reentrant=False"):
        _ = rec.aux_loss


def test_records_nest_and_close_on_an_error():
    switch, x = moe(), torch.randn(3, 4)
    with record(switch) as outer:
        with pytest.raises(FlowError), record(switch) as inner:  # noqa: PT012
            switch(x)
            switch(x, typo=1)
        switch(x)
    assert (inner[""].counts.sum(), outer[""].counts.sum()) == (6, 12)


def test_other_threads_and_copies_are_not_recorded():
    switch, x, outputs = moe(), torch.randn(3, 4), []
    with record(switch) as rec:
        thread = threading.Thread(target=lambda: outputs.append(switch(x)))
        thread.start()
        thread.join()
        assert torch.equal(copy.deepcopy(switch)(x), outputs[0])
    assert rec[""].counts.sum() == 0


def test_nothing_of_a_forward_pass_outlives_its_record():
    switch, scores = moe(), []
    switch.router.register_forward_hook(lambda _, __, out: scores.append(weakref.ref(out.scores)))
    gc.disable()
    try:
        with record(switch) as rec:
            switch(torch.randn(3, 4))
        assert scores[0]() is not None
        del rec
        assert scores[0]() is None
    finally:
        gc.enable()


def test_dropped_share_imbalance_entropy_and_routings_span_the_calls(device):
    switch, x = Switch(InputRouter("to"), [nn.Identity()] * 4), torch.ones(2, device=device)
    index = torch.tensor([[0, 1], [0, -1]], device=device)
    scores = torch.tensor([[2.0, 2, 0, 0], [1, 1, 1, 1]], device=device, requires_grad=True)
    with record(switch) as rec:
        assert rec[""].dropped == 0
        assert math.isnan(rec[""].entropy)
        switch(x, to=Routing(index, keep=index >= 0, scores=scores))
        switch(x, to=Routing(index[:, 0], scores=scores * 0 - 1))  # logits
        switch(x, to=3)
    assert rec[""].counts.tolist() == [4, 1, 0, 2]
    assert rec[""].dropped == 1 / 8
    assert rec[""].imbalance == pytest.approx(4 / (7 / 4))
    assert rec[""].entropy == pytest.approx((math.log(2) + 3 * math.log(4)) / 4)
    assert [r.index.tolist() for r in rec[""].routings] == [index.tolist(), [0, 0], 3]
    assert not rec[""].routings[0].scores.requires_grad


def test_neither_padding_nor_a_refilled_mask_nor_a_teacher_changes_the_loss():
    student, teacher, x = moe(1.0), moe(1.0).eval(), torch.randn(6, 4)
    valid = torch.arange(6) < 2
    with record(nn.ModuleList([student, teacher])) as rec:
        student(x, valid=valid)
        student(x, valid=valid.fill_(False))
        with torch.no_grad():
            teacher(x)
    valid.fill_(True)
    assert_close(rec.aux_loss, balance(student, x[:2]))


def test_a_read_of_the_losses_goes_by_the_routers_settings_of_the_moment():
    class Hinge(nn.Module):
        margin = 100.0

        def forward(self, x):
            return Routing(x.argmax(-1), logits=x)

        def losses(self, routing):
            return {"hinge": ((routing.logits - self.margin).relu().mean(), 1.0)}

    switch = Switch(Hinge(), [abs, abs])
    with record(switch) as rec:
        switch(torch.full((3, 2), 9.0))
        switch(torch.zeros(3, 2))  # this call's loss is zero with either margin
    assert rec.aux_loss == 0
    switch.router.margin = 1.0
    assert rec.aux_loss == 4


def test_a_change_to_the_states_that_were_read_does_not_show_in_the_next_read():
    loop = Loop(lambda x: x / 2, until=lambda x: x < 1, max_steps=9)
    with record(loop, states=True) as rec:
        loop(torch.tensor([1.0, 3.0]))
    rec[""].states[0][-1].zero_()
    assert rec[""].states[0][-1].tolist() == [0.5, 0.75]
