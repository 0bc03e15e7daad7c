import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flowroute import FlowError, GroupedMLP

from ..helpers import routed


def plain(activation=nn.GELU, hidden=6, bias=True):
    return nn.Sequential(nn.Linear(4, hidden, bias), activation(), nn.Linear(hidden, 4, bias))


def zeroed(module):
    nn.init.zeros_(module[2].weight)
    return module


def with_dropout(module):
    module.dropout, plain_forward = nn.Dropout(), type(module).forward
    forward = {"forward": lambda self, x: self.dropout(plain_forward(self, x))}
    module.__class__ = type("Dropping", (type(module),), forward)
    return module


class Llama(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.limit = limit

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x).clamp(-torch.inf, self.limit))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "make",
    [plain, lambda: plain(nn.Tanh, bias=False), lambda: plain(lambda: nn.GELU("tanh")), Llama],
)
def test_modules_go_in_and_come_out_computing_the_same(device, make, dtype):
    modules = nn.ModuleList(make() for _ in range(3)).to(device, dtype)
    state = torch.get_rng_state()
    experts = GroupedMLP.from_modules(modules)
    back = experts.to_modules()
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(GroupedMLP.from_modules(back).state_dict(), experts.state_dict(), rtol=0, atol=0)
    x, index = torch.randn(9, 4).to(device, dtype), torch.arange(9, device=device) % 3
    tolerance = {} if dtype == torch.float64 else {"atol": 0.02, "rtol": 0.02}
    for branches in (experts, back):
        assert_close(routed(index, branches)(x), routed(index, modules)(x), **tolerance)


def test_conversion_copies_the_weights_and_keeps_them_frozen():
    modules = [plain(), plain()]
    for module in modules:
        module[2].requires_grad_(False)
    experts = GroupedMLP.from_modules(modules)
    back = experts.to_modules()
    nn.init.zeros_(experts.up_proj)
    assert [p.requires_grad for p in back[1].parameters()] == [True, True, False, False]
    assert torch.equal(back[1][0].weight, modules[1][0].weight)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [], "no MLPs"),
        (lambda: [plain(), nn.Linear(4, 4)], "MLP 1 is a Linear that can't be stacked"),
        (lambda: [plain(), plain(nn.PReLU)], "MLP 1 is a Sequential that can't be stacked"),
        (lambda: [plain(), plain(hidden=7)], "MLPs 0 and 1 differ"),
        (lambda: [plain(), plain(bias=False)], "MLPs 0 and 1 differ"),
        (lambda: [plain(), plain(), plain(nn.ReLU)], "MLP 2 computes something else"),
        (lambda: [Llama(limit=7), Llama(limit=7)], "computes something else"),
        (lambda: [zeroed(plain(nn.ReLU)), zeroed(plain(nn.Tanh))], "computes something else"),
        (lambda: [with_dropout(Llama()).eval()], "computes something else"),
    ],
)
def test_modules_that_would_change_are_refused(make, words):
    with pytest.raises(FlowError, match=words):
        GroupedMLP.from_modules(make())


def test_mlps_on_the_meta_device_give_experts_there():
    experts = GroupedMLP.from_modules([plain().to("meta")] * 2)
    expected = GroupedMLP.from_modules([plain()] * 2).to("meta")
    torch.testing.assert_close(experts.state_dict(), expected.state_dict())
