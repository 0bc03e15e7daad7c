"""A part that runs on no rows gets exact zeros, though it takes a mean over them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import Cascade, FlowBuilder, Loop, MixtureOfDepths, MoE, Switch
from flowroute.routers import SoftmaxGate, TopKRouter

from ..helpers import model_of


class Pooled(nn.Module):
    """Adds a function of the mean of its rows."""

    def __init__(self, width=4):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x, gain=1.0):
        return x + self.linear(x.mean(0, keepdim=True) * gain)


def never(x):
    return x[:, 0] > 99


def always(x):
    return ~never(x)


def assert_zeros(*tensors):
    for tensor in tensors:
        assert torch.equal(tensor.grad, torch.zeros_like(tensor))


IDLE = {
    "switch": lambda part, **idle: Switch(never, [nn.Linear(4, 4), part], **idle),
    "nested": lambda part, **idle: Switch(never, [torch.sin, Switch(never, [part, part])], **idle),
    "loop": lambda part, **idle: Loop(part, while_=never, max_steps=2, **idle),
    "stage": lambda part, **idle: Cascade([torch.sin, part], [torch.sin] * 2, always, **idle),
    "head": lambda part, **idle: Cascade([torch.sin] * 2, [torch.sin, part], always, **idle),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", IDLE)
def test_an_idle_part_gets_zeros_and_the_rest_its_usual_gradients(kind, compiled, device):
    part, x = Pooled(), torch.randn(6, 4, device=device, requires_grad=True)
    model = IDLE[kind](part, idle="auto" if compiled else "run").to(device)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    call(x).square().sum().backward()
    assert_zeros(*part.parameters())
    model.idle = "skip"
    assert_close(x.grad, torch.autograd.grad(model(x).square().sum(), x)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_keyword_that_an_idle_branch_uses_gets_zeros(compiled):
    gain = torch.ones(4, requires_grad=True)
    switch = Switch(never, [nn.Linear(4, 4), Pooled()], whole=["gain"], idle="run")
    call = torch.compile(switch, fullgraph=True, backend="aot_eager") if compiled else switch
    call(torch.randn(6, 4), gain=gain).sum().backward()
    assert_zeros(gain)


PADDED = {
    "switch": lambda: Switch(TopKRouter(4, 2), [Pooled(), Pooled()], row_dims=2),
    "shared expert": lambda: MoE(4, 4, 2, shared=Pooled()),
    "activation": lambda: MoE(4, 4, 2, activation=Pooled()),
    "depths": lambda: MixtureOfDepths(4, Pooled(), 0.5),
    "attention": lambda: MixtureOfDepths(4, nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)),
}


@pytest.mark.parametrize("length", [3, 0])
@pytest.mark.parametrize("kind", PADDED)
def test_a_batch_that_is_all_padding_gives_zeros(kind, length):
    model, x = PADDED[kind](), torch.randn(2 if length else 0, 3, 4)
    model(x, valid=torch.zeros(x.shape[:2], dtype=torch.bool)).sum().backward()
    reached = [parameter for parameter in model.parameters() if parameter.grad is not None]
    assert reached
    assert_zeros(*reached)


def test_a_gate_on_no_rows_gives_zeros():
    flow = FlowBuilder().gate(SoftmaxGate(4, 2), [Pooled(), Pooled()]).build()
    flow(torch.randn(0, 4)).sum().backward()
    assert_zeros(*flow.parameters())


class Running(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return super().forward(x - self.mean)


def test_an_idle_branch_keeps_its_running_mean():
    switch = Switch(never, [nn.Linear(4, 4), Running()], idle="run")
    switch(torch.randn(6, 4)).sum().backward()
    assert switch.branches[1].mean.tolist() == [1] * 4


@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_of_a_branch_that_has_rows_still_shows(compiled):
    switch = Switch(always, [nn.Linear(4, 4), Pooled()], idle="run")
    call = torch.compile(switch, fullgraph=True, backend="aot_eager") if compiled else switch
    call(torch.full((3, 4), torch.nan)).sum().backward()
    assert switch.branches[1].linear.weight.grad.isnan().all()


def test_a_reentrant_checkpoint_inside_an_idle_branch_gives_zeros():
    part = Pooled()
    branch = model_of(lambda self, x: checkpoint(self.part, x, use_reentrant=True), part=part)
    x = torch.randn(6, 4, requires_grad=True)
    Switch(never, [nn.Linear(4, 4), branch], idle="run")(x).sum().backward()
    assert_zeros(*part.parameters())
    part(x * torch.nan).sum().backward()
    assert part.linear.weight.grad.isnan().all()


def test_a_normalised_weight_in_a_full_graph_gets_zeros():
    part = Pooled()
    nn.utils.parametrizations.weight_norm(part.linear)
    compiled = torch.compile(IDLE["switch"](part), fullgraph=True, backend="aot_eager")
    compiled(torch.randn(6, 4)).sum().backward()
    assert_zeros(*part.parameters())


def test_a_checkpoint_inside_an_idle_branch_of_a_full_graph_gives_zeros():
    part = Pooled()
    branch = model_of(lambda self, x: checkpoint(self.part, x, use_reentrant=False), part=part)
    compiled = torch.compile(IDLE["switch"](branch), fullgraph=True, backend="aot_eager")
    compiled(torch.randn(6, 4)).sum().backward()
    assert_zeros(*part.parameters())


def test_a_full_graph_refuses_to_spoil_a_running_mean():
    switch = Switch(lambda x: x[:, 0] > 0, [nn.Linear(4, 4), Running()])
    compiled = torch.compile(switch, fullgraph=True, backend="aot_eager")
    compiled(torch.full((6, 4), 11.0))
    with pytest.raises(RuntimeError, match="no rows.*without fullgraph"):
        compiled(-torch.ones(6, 4))
    assert switch.branches[1].mean.tolist() == [2] * 4


def test_a_layer_that_is_called_by_keywords_alone_compiles():
    def forward(self, x):
        return nn.functional.linear(input=x, weight=self.weight)

    switch = Switch(always, [torch.sin, model_of(forward, weight=nn.Parameter(torch.eye(4)))])
    x = torch.randn(6, 4)
    assert_close(torch.compile(switch, fullgraph=True, backend="aot_eager")(x), x)
