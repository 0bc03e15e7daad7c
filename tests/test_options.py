"""An option either takes effect or is refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, GroupedMLP, Loop, MixtureOfDepths, MoE, record
from flowroute.routers import ExpertChoiceRouter, TopKRouter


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
