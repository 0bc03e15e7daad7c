"""A coefficient or a bias rate that nobody applies stops the run, and nothing else does."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, Loop, MoE, Switch, record, summary, update_routers
from flowroute.routers import (
    GumbelRouter,
    LearnedHalting,
    SinkhornRouter,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import linears

STEPS = 6
GIVEN = {
    "balance_coef=100": lambda: MoE(4, 6, 3, balance_coef=100),
    "balance_coef=0.01": lambda: MoE(4, 6, 3, balance_coef=0.01),
    "z_coef=0.1": lambda: MoE(4, 6, 3, z_coef=0.1),
    "bias_rate=0.1": lambda: MoE(4, 6, 3, bias_rate=0.1),
    "balance_coef=2": lambda: Switch(GumbelRouter(4, 3, balance_coef=2), linears(3)),
    "balance_coef=3": lambda: Switch(SinkhornRouter(4, 3, balance_coef=3), linears(3)),
    "entropy_coef=1": lambda: Switch(ThresholdRouter(4, 3, entropy_coef=1), linears(3)),
    "ponder_coef=1": lambda: Loop(
        nn.Linear(4, 4), until=LearnedHalting(4, ponder_coef=1), max_steps=3
    ),
}


def train(
    model, *, loss=False, bias=False, optimizer=None, micro_batches=1, call=None, steps=STEPS
):
    """With neither `loss` nor `bias`, it opens no record."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    device = next(model.parameters()).device
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            with record(model) if loss or bias else contextlib.nullcontext() as rec:
                out = (model if call is None else call)(torch.randn(16, 4, device=device))
            aux_loss = rec and rec.aux_loss  # to read it, as for a log, is not to apply it
            (out.square().mean() + (aux_loss if loss else 0)).backward()
        optimizer.step()
        if bias:
            update_routers(model, rec)


@pytest.mark.parametrize("option", GIVEN)
def test_a_run_stops_unless_it_applies_what_was_given(option, device):
    with pytest.raises(FlowError, match=rf"{option} .*aux_loss.*update_routers.*set \w+=0"):
        train(GIVEN[option]().to(device))
    train(GIVEN[option]().to(device), loss=True, bias=True)


@pytest.mark.parametrize(("applied", "option"), [("loss", "bias_rate=0.1"), ("bias", "z_coef=1")])
def test_a_loop_with_a_record_has_a_thousand_steps_to_apply_each_option(applied, option):
    model = MoE(4, 6, 3, bias_rate=0.1, z_coef=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
    train(model, optimizer=optimizer, steps=1000, **{applied: True})
    with pytest.raises(FlowError, match=f"with {option} has been trained for 1,000 steps"):
        train(model, optimizer=optimizer, steps=1, **{applied: True})


def test_lbfgs_may_move_the_weights_many_times_before_the_first_update():
    model, x, records = MoE(4, 6, 3, bias_rate=0.1), torch.randn(17, 4), []

    def closure():
        model.zero_grad()
        with record(model) as rec:
            loss = (model(x) - x).square().mean()
        records.append(rec)
        loss.backward()
        return loss

    torch.optim.LBFGS(model.parameters(), lr=0.1).step(closure)
    update_routers(model, records[-1])
    assert len(records) > 9
    assert model.router.balance_bias.any()


@pytest.mark.parametrize("options", [{}, {"balance_coef": 0, "bias_rate": 0}])
def test_a_plain_loop_trains_a_layer_with_no_such_option_and_gets_no_hidden_gradient(options):
    model = MoE(4, 6, 3, **options)
    twin = MoE(4, 6, 3, balance_coef=0)
    twin.load_state_dict(model.state_dict(), strict=False)
    for layer in (model, twin):
        torch.manual_seed(1)
        train(layer)
    assert torch.equal(model.router.weight, twin.router.weight)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_meta(model):
    model.to("meta").to_empty(device="cpu")
    for module in (model.router, model.branches):
        module.reset_parameters()
    return model


@pytest.mark.parametrize("remade", [copy.deepcopy, reloaded, from_meta])
def test_a_copy_is_watched_as_its_original_was(remade):
    model = MoE(4, 6, 3, balance_coef=1)
    with pytest.raises(FlowError, match="balance_coef=1"):
        train(remade(model))
    train(remade(MoE(4, 6, 3)))


@pytest.mark.parametrize("remade", [copy.deepcopy, reloaded, lambda model: model])
def test_a_copy_inherits_the_record_and_what_was_applied(remade, monkeypatch):
    model = MoE(4, 6, 3, balance_coef=1)
    with record(model):
        pass
    train(remade(model))
    train(model, loss=True)
    monkeypatch.setattr("flowroute.routers.unapplied._PATIENCE", 3)
    train(remade(model))


def test_a_summary_does_not_count_as_a_record():
    summary(model := MoE(4, 6, 3, balance_coef=1), torch.randn(5, 4))
    with pytest.raises(FlowError, match="trained for 3 steps"):
        train(model)


def test_a_coefficient_that_is_assigned_counts_as_given():
    model = MoE(4, 6, 3)
    model.router.balance_coef = 0.5
    with pytest.raises(FlowError, match="balance_coef=0.5"):
        train(model)
    model.router.balance_coef = 0
    train(model)


WAYS = {
    "fused": lambda model: {"optimizer": torch.optim.AdamW(model.parameters(), fused=True)},
    "accumulated": lambda model: {"micro_batches": 8},
    "checkpointed": lambda model: {"call": lambda x: checkpoint(model, x, use_reentrant=False)},
    "compiled": lambda model: {"call": torch.compile(model, fullgraph=True, backend="aot_eager")},
}


@pytest.mark.parametrize("way", WAYS)
def test_it_holds_in_other_kinds_of_loop(way):
    idle, applied = (MoE(4, 6, 3, balance_coef=1, bias_rate=0.1) for _ in range(2))
    train(applied, loss=True, bias=True, **WAYS[way](applied))
    with pytest.raises(FlowError, match="balance_coef=1 and bias_rate=0.1"):
        train(idle, **WAYS[way](idle))


def test_a_grad_scaler_may_skip_steps():
    model, scaler = MoE(4, 6, 3, bias_rate=0.1), torch.amp.GradScaler("cpu")
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.router.weight.clone()
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).sum() * torch.inf).backward()
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(model.router.weight, before)


def test_backward_passes_gradient_checks_and_frozen_routers_go_on():
    model, x = MoE(4, 3, 3, balance_coef=1, bias_rate=0.1).double(), torch.randn(5, 4).double()
    for _ in range(STEPS):
        model(x).sum().backward()
    assert torch.autograd.gradcheck(lambda _: model(x), model.router.weight)
    for _ in range(STEPS):
        weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
        functional_call(model, {"router.weight": weight}, x).sum().backward()
    model.router.requires_grad_(False)
    train(model.float())


def test_an_attached_loss_gives_the_gradients_of_an_added_one():
    model, x, gradients = MoE(4, 6, 3, balance_coef=2, z_coef=1), torch.randn(9, 4), []
    for attaches in (False, True):
        with record(model) as rec:
            out = {"a": model(x), "n": 3, "b": model(-x)}
        if attaches:
            out = rec.attach_aux_loss(out, scale=0.25)
        loss = 0.25 * ((out["a"] * out["b"]).sum() + (0 if attaches else rec.aux_loss))
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*gradients)


def test_a_loss_is_not_attached_to_what_has_no_backward_pass():
    switch = Switch(TopKRouter(4, 2), linears(2))
    with record(switch) as rec:
        out = switch(torch.randn(5, 4))
    with pytest.raises(FlowError, match="no tensor that requires gradients"):
        rec.attach_aux_loss(out.detach(), scale=1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_loss_that_is_attached_inside_a_checkpoint_is_applied(reentrant):
    model, x = MoE(4, 6, 3, balance_coef=2), torch.randn(9, 4, requires_grad=True)

    def stage(x):
        with record(model) as rec:
            out = model(x)
        return rec.attach_aux_loss(out, scale=1)

    (expected,) = torch.autograd.grad(stage(x).sum(), model.router.weight)
    checkpoint(stage, x, use_reentrant=reentrant).sum().backward()
    assert_close(model.router.weight.grad, expected)


def test_a_parametrized_router_and_one_that_is_moved_at_each_step_are_watched():
    model, moved = MoE(4, 6, 3, z_coef=1), MoE(4, 6, 3, z_coef=1)
    nn.utils.parametrizations.weight_norm(model.router)
    with pytest.raises(FlowError, match="z_coef=1"):
        train(model)
    with pytest.raises(FlowError, match="z_coef=1"):
        train(moved, call=lambda x: moved.to("cpu")(x))
