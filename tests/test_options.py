"""An option either takes effect or is refused."""

import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import (
    Cascade,
    FlowBuilder,
    FlowError,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    record,
)
from flowroute.routers import (
    ExpertChoiceRouter,
    GumbelRouter,
    HashRouter,
    LearnedHalting,
    SinkhornRouter,
    ThresholdHalting,
    TopKRouter,
)


def test_a_misspelt_normalize_is_refused():
    with pytest.raises(FlowError, match="normalize is 'detatch'"):
        TopKRouter(4, 2, normalize="detatch")


def test_a_bias_rate_can_be_changed_only_where_there_is_a_bias():
    with pytest.raises(FlowError, match="Pass bias_rate to its constructor"):
        TopKRouter(4, 2).bias_rate = 0.1
    router = TopKRouter(4, 2, bias_rate=0)
    router.bias_rate = 0.5
    router.update_from_load(torch.tensor([3, 1]))
    assert router.balance_bias.tolist() == [-0.5, 0.5]


def test_the_capacity_of_expert_choice_can_be_changed():
    router = ExpertChoiceRouter(4, 4)
    router.capacity_factor = 3
    assert router.capacity_factor == 3
    assert router(torch.randn(8, 4)).keep.sum(0).tolist() == [6] * 4


def test_the_share_of_a_mixture_of_depths_can_be_changed():
    layer = MixtureOfDepths(4, nn.Linear(4, 4), 0.25)
    assert layer.share == 0.25
    layer.share, x = 0.75, torch.randn(1, 8, 4)
    with record(layer) as rec:
        changed = (layer(x) != x).any(-1)
    assert rec[""].counts.tolist() == [changed.sum(), 2] == [6, 2]


def test_a_merge_that_has_no_dimension_refuses_one():
    with pytest.raises(FlowError, match="Leave `dim` out"):
        FlowBuilder().split(torch.sin, torch.cos).merge("mean", dim=0)


def test_a_misspelt_option_of_a_moe_is_matched_with_its_own():
    with pytest.raises(FlowError, match="Did you mean 'activation'"):
        MoE(4, 4, 2, activaton="relu")


def test_experts_need_no_weights():
    experts, x, index = GroupedMLP(4, 4, 2), torch.randn(3, 4), torch.tensor([[0], [1], [0]])
    assert_close(experts(x, index), experts(x, index, torch.ones(3, 1)))


def test_a_condition_is_not_taken_for_learned_halting_by_an_attributes_name():
    class Small(nn.Module):
        ponder_coef = 1.0

        def forward(self, x):
            return x < 1

    loop = Loop(lambda x: x / 2, until=Small(), max_steps=9)
    assert loop(torch.tensor([3.0, 1.0])).tolist() == [0.75, 0.5]


@pytest.mark.parametrize(
    "option",
    [
        {"k": 1},
        {"balance_coef": 0},
        {"z_coef": 0.1},
        {"score": "sigmoid"},
        {"normalize": False},
        {"scale": 2.0},
        {"capacity_factor": 0.5},
        {"activation": "relu"},
    ],
)
def test_assigning_an_option_of_a_moe_is_the_same_as_passing_it(option):
    assigned, passed, x = MoE(4, 6, 4), MoE(4, 6, 4, **option), torch.randn(16, 4)
    passed.load_state_dict(assigned.state_dict())
    ((name, value),) = option.items()
    setattr(assigned, name, value)
    assert getattr(assigned, name) == value
    with record(assigned) as a, record(passed) as b:
        assert_close(assigned(x), passed(x))
    assert_close(a.aux_loss, b.aux_loss)


@pytest.mark.parametrize(
    ("module", "name", "value", "words"),
    [
        (MoE(4, 6, 4), "k", 5, "Lower k"),
        (MoE(4, 6, 4), "score", "sofmax", "Use one of"),
        (MoE(4, 6, 4), "n_experts", 8, "Make a new MoE"),
        (MoE(4, 6, 4), "shared", 1, "Make a new MoE"),
        (MoE(4, 6, 4), "combine", False, "to_modules"),
        (MoE(4, 6, 4, n_groups=2, k_groups=1), "k", 3, "enough groups"),
        (MoE(4, 6, 4, router=HashRouter(4)), "k", 2, "HashRouter has no option 'k'"),
        (MoE(4, 6, 4, router=abs), "z_coef", 1, "no option 'z_coef'"),
        (GumbelRouter(4, 2), "k", 2, "no option 'k'"),
        (SinkhornRouter(4, 2), "capacity_factor", 1.0, "no option"),
        (ExpertChoiceRouter(4, 2), "balance_coef", 0.1, "no option"),
        (TopKRouter(4, 2), "noise", -1, "Pass a finite number"),
        (SoftMoE(4, GroupedMLP(4, 4, 2)), "slots", 2, "Make a new SoftMoE"),
        (Switch(TopKRouter(4, 2), [abs, abs]), "k", 2, "Assign `.router.k`"),
        (Loop(abs, until=LearnedHalting(4), max_steps=2), "ponder_coef", 0, "until.ponder_coef"),
        (Cascade([abs], [abs], ThresholdHalting(0.9)), "threshold", 0.5, "until.threshold"),
        (Loop(abs, times=1), "idle", "zeros", "Use one of"),
    ],
)
def test_an_assignment_that_could_not_act_is_refused(module, name, value, words):
    before = getattr(module, name, None)
    with pytest.raises(FlowError, match=words):
        setattr(module, name, value)
    assert getattr(module, name, None) == before


def test_a_router_still_learns_when_k_becomes_1():
    layer, x = MoE(4, 6, 4, normalize=True), torch.randn(16, 4)
    for k, normalize in ((1, "detach"), (2, True)):
        layer.k, layer.n_experts, passed = k, 4, MoE(4, 6, 4, k, normalize=normalize)
        passed.load_state_dict(layer.state_dict())
        got, expected = (torch.autograd.grad(m(x).sum(), m.router.weight) for m in (layer, passed))
        assert_close(got, expected)
        assert got[0].any()


def test_a_subclass_keeps_attributes_of_its_own_under_everyday_names():
    class Scaled(MoE):
        def __init__(self):
            super().__init__(4, 6, 4)
            self.dim, self.scale, self.drop = 4, nn.Parameter(torch.ones(1)), nn.Dropout()

    layer = Scaled()
    layer.k = 1
    assert (layer.router.k, layer.router.scale, layer.router.drop) == (1, 1.0, "position")
    assert "scale" in layer.state_dict()


def test_a_configuration_file_may_pass_every_default_beside_a_router():
    parameters = inspect.signature(TopKRouter).parameters.values()
    defaults = {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY}
    router = SinkhornRouter(4, 4)
    assert MoE(4, 6, 4, router=router, **defaults).router is router
    with pytest.raises(FlowError, match="'noise' is an option of the default router"):
        MoE(4, 6, 4, router=router, **defaults | {"noise": 0.1})
