"""What a caller passes reaches the parts that name it, unchanged, or the call is refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowBuilder, FlowError, Loop, MoE, Routing, Switch, summary
from flowroute.routers import ArgmaxRouter, TopKRouter


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x if mask is None else x * mask


def gate(router, branches):
    builder = FlowBuilder().input("x").input("mask", default=None)
    return builder.gate(router, branches).using("mask").build()


def maybe_compiled(model, compiled):
    return torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model


def wipe(x, mask):
    return (x.zero_() + mask.zero_())[:, 0] == 0


def halves(x, mask):
    return torch.stack([wipe(x, mask)] * 2, -1) / 2


IN_PLACE = {
    "switch": lambda: Switch(wipe, [Masked(), Masked()], per_row=["mask"]),
    "gate": lambda: gate(halves, [Masked(), Masked()]),
    "loop": lambda: Loop(Masked(), while_=wipe, max_steps=1, per_row=["mask"]),
    "cascade": lambda: Cascade([Masked(), abs], [nn.Identity(), abs], wipe, per_row=["mask"]),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_router_or_condition_that_works_in_place_changes_nothing_for_others(kind, compiled):
    x, mask = torch.randn(2, 6, 4)
    given = x.clone(), mask.clone()
    assert_close(maybe_compiled(IN_PLACE[kind](), compiled)(given[0], mask=given[1]), x * mask)
    assert_close(given, (x, mask))


def test_a_scorer_that_works_in_place_leaves_the_stream():
    scorer, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(6, 4)
    assert_close(Switch(ArgmaxRouter(scorer), [nn.Identity(), nn.Identity()])(x.clone()), x)


def test_a_shared_expert_that_works_in_place_leaves_the_stream():
    x = torch.randn(6, 4)
    MoE(4, 4, 2, shared=nn.ReLU(inplace=True))(given := x.clone())
    assert_close(given, x)


def by_mask(x, mask=None):
    return torch.arange(x.shape[0]) % 2 == 0


ROUTED = {
    "switch": lambda part, **listed: Switch(by_mask, [part, part], **listed),
    "loop": lambda part, **listed: Loop(part, until=by_mask, max_steps=2, **listed),
    "stage": lambda part, **listed: Cascade([part] * 2, [nn.Identity()] * 2, by_mask, **listed),
    "head": lambda part, **listed: Cascade([nn.Identity()] * 2, [part] * 2, by_mask, **listed),
}


@pytest.mark.parametrize("part", [Masked(), nn.Sequential(Masked()), lambda x, mask=None: x])
@pytest.mark.parametrize("kind", ROUTED)
def test_a_keyword_that_only_the_chooser_would_get_is_refused_if_a_part_names_it(kind, part):
    model, x = ROUTED[kind](part), torch.ones(4, 2)
    with pytest.raises(FlowError, match="'mask' goes to the .* alone.*`per_row` or `whole`"):
        model(x, mask=x)
    assert_close(model(x, mask=None), x)


def test_a_branch_that_is_swapped_in_is_checked_too():
    switch, x = Switch(by_mask, [nn.Identity(), lambda x, **_: x]), torch.ones(4, 2)
    switch(x, mask=x)
    switch.branches[0] = Masked()
    with pytest.raises(FlowError, match="a branch names it too"):
        switch(x, mask=x)


def test_a_branch_that_names_valid_needs_none_since_it_gets_no_padding():
    switch = Switch(TopKRouter(4, 2), [MoE(4, 4, 2), MoE(4, 4, 2)])
    out = switch(torch.randn(3, 4), valid=torch.tensor([True, False, True]))
    assert out.any(-1).tolist() == [True, False, True]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [*ROUTED, "gate"])
def test_the_layers_of_a_sequential_get_the_keywords_that_they_name(kind, compiled):
    part = nn.Sequential(nn.Identity(), nn.Sequential(Masked()))
    x, mask = torch.randn(6, 4), (torch.rand(6, 4) > 0.5).float()
    if kind == "gate":
        model = gate(lambda x: torch.full((6, 2), 0.5), [part, Masked()])
    else:
        model = ROUTED[kind](part, per_row=["mask"])
    assert_close(maybe_compiled(model, compiled)(x, mask=mask), x * mask)


def test_a_summary_follows_such_a_sequential():
    part = nn.Sequential(nn.Linear(4, 4), Masked())
    switch = Switch(lambda x: Routing(by_mask(x).long()), [part, abs], per_row=["mask"])
    flow = FlowBuilder().input("x").input("mask").through(switch).using("mask").build()
    report = summary(flow, *torch.ones(2, 6, 4))
    row = report.rows["switch.branches.0"]
    assert (report.observed_flops, row.observed_flops, row.costliest_flops) == (96, 96, 192)


def test_a_sequential_whose_hooks_would_be_passed_over_is_refused():
    part = nn.Sequential(Masked())
    part.register_forward_hook(lambda module, args, output: 2 * output)
    switch, x = ROUTED["switch"](part, per_row=["mask"]), torch.ones(4, 2)
    assert_close(switch(x), 2 * x)
    with pytest.raises(FlowError, match="has hooks or a wrapper"):
        switch(x, mask=x)


@pytest.mark.parametrize("listed", ["per_row", "whole"])
def test_a_router_that_works_in_place_leaves_the_tensors_inside_a_keyword(listed):
    branches = [lambda x, pair: x * pair[0]] * 2
    switch = Switch(lambda x, pair: wipe(x, pair[0]), branches, **{listed: ["pair"]})
    assert switch(torch.ones(3, 2), pair=(torch.ones(3, 2), None)).all()
