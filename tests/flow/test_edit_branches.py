import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, GroupedMLP, MixtureOfDepths, MoE, Switch, record
from flowroute.routers import (
    ArgmaxRouter,
    FixedRouter,
    HashRouter,
    InputRouter,
    SoftmaxGate,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import linears


def around(switch):
    return FlowBuilder().input("x", shape=(None, 4)).through(switch, name="s").build()


def test_a_learned_router_grows_and_keeps_its_rows_while_a_switch_that_shares_it_is_untouched():
    router, calls = TopKRouter(4, 2, bias_rate=0.1), []
    router.register_forward_hook(lambda *_: calls.append(1))
    flow, other = around(Switch(router, linears(2))), Switch(router, linears(2))
    before = flow.graph.cut("x", "s")
    with flow.edit() as g:
        g.add_branch("s", nn.Linear(4, 4))
    switch = flow.s
    assert (len(before.s.branches), other.router is router, router.n_branches) == (2, True, 2)
    assert_close(switch.router.weight[:2], router.weight)
    assert switch.router.balance_bias.shape == (3,)
    with record(flow) as rec:
        flow(torch.randn(200, 4))
    assert (rec["s"].counts > 0).tolist() == [True] * 3
    assert calls == [1]
    assert list(flow.state_dict()) == list(around(Switch(switch.router, linears(3))).state_dict())


def test_removing_a_middle_branch_keeps_the_keys_and_the_other_rows_routes():
    flow, x = around(Switch(TopKRouter(4, 3, normalize=True), linears(3))), torch.randn(50, 4)
    stays, before = flow.s.router(x).index[:, 0] != 1, flow(x)
    keys = [key for key in flow.state_dict() if ".1." not in key]
    with flow.edit() as g:
        g.remove_branch("s", 1)
    assert list(flow.state_dict()) == ["s.branch_order", *keys]  # its branches now have names
    assert_close(flow(x)[stays], before[stays])


def test_stacked_experts_lose_one_as_a_list_of_them_does_and_the_old_layer_is_untouched():
    old, x, calls = MoE(4, 6, 4, bias=True, bias_rate=0), torch.randn(50, 4), []
    old.branches.down_proj.requires_grad_(False)
    old.branches.register_forward_hook(lambda *_: calls.append(1))
    flows, before = [around(old), around(Switch(old.router, old.branches.to_modules()))], old(x)
    for flow in flows:
        with flow.edit() as g:
            g.remove_branch("s", 1)
    calls.clear()
    assert_close(flows[0](x), flows[1](x))
    assert (calls, flows[0].s.branches.down_proj.requires_grad) == ([1], False)
    MoE(4, 6, 3, bias=True, bias_rate=0).load_state_dict(flows[0].s.state_dict())
    assert old(x).equal(before)


def test_stacked_experts_with_names_lose_one_by_name():
    experts, x = GroupedMLP(4, 6, 3), torch.randn(5, 4)
    experts.name_branches("abc")
    flow = around(Switch(FixedRouter("c"), experts))
    before = flow(x)
    with flow.edit() as g:
        g.remove_branch("s", "a")
    assert flow.s._branch_keys() == ["b", "c"]
    assert_close(flow(x), before)


def test_a_fixed_router_follows_its_branch():
    flow = around(Switch(FixedRouter(2), [abs, abs, torch.neg]))
    with flow.edit() as g:
        g.remove_branch("s", 0)
    assert flow(torch.ones(1, 4)).sum() == -4


def test_named_branches_of_an_input_router():
    builder = FlowBuilder().input("x").input("task")
    flow = builder.switch(InputRouter("task"), {"a": abs, "b": abs}).using("task").build()
    with flow.edit() as g:
        g.add_branch("switch", torch.neg, name="c")
        g.remove_branch("switch", "a", router=flow.switch.router)
    assert (list(flow.switch.branches), flow(torch.ones(1), "c").item()) == (["b", "c"], -1)


def test_a_gate_and_a_threshold_router_follow_too():
    builder = FlowBuilder().gate(SoftmaxGate(4, 2), linears(2))
    flow = builder.switch(ThresholdRouter(4, 3, 1.0), linears(3)).build()
    with flow.edit() as g:
        g.add_branch("gate", nn.Tanh())
        g.remove_branch("switch", 2)
    assert flow(torch.randn(2, 4)).shape == (2, 4)
    assert (flow.gate.router.n_branches, flow.switch.router.max_k) == (3, 2)


def add(g):
    g.add_branch("s", nn.Identity())


@pytest.mark.parametrize(
    ("switch", "mistake", "message"),
    [
        (nn.ReLU(), add, "has no branches"),
        (MoE(4, 4, 2), add, "to_modules"),
        (MoE(4, 4, 2, k=1), lambda g: g.remove_branch("s", 1), "at least two"),
        (MoE(4, 4, 3, k=3), lambda g: g.remove_branch("s", 1), "k is 3"),
        (MoE(4, 4, 4, n_groups=2, k_groups=1), lambda g: g.remove_branch("s", 1), "groups"),
        (Switch(HashRouter(2), linears(2)), add, "HashRouter can't follow.*`router=`"),
        (Switch(ArgmaxRouter(nn.Linear(4, 2)), linears(2)), add, "ArgmaxRouter can't follow"),
        (Switch(TopKRouter(4, 4, n_groups=2, k_groups=1), linears(4)), add, "groups"),
        (Switch(len, {"a": abs, "b": abs}), add, "Pass a new `name`"),
        (Switch(len, linears(2)), lambda g: g.add_branch("s", abs, name="c"), "no names"),
        (Switch(len, linears(2)), lambda g: g.remove_branch("s", 1), "at least two"),
        (Switch(len, linears(3)), lambda g: g.remove_branch("s", 3), "no branch 3"),
        (Switch(len, linears(3)), lambda g: g.remove_branch("s", 0), "would move up"),
        (Switch(FixedRouter(1), linears(3)), lambda g: g.remove_branch("s", 1), "chooses that"),
        (Switch(TopKRouter(4, 3, k=3), linears(3)), lambda g: g.remove_branch("s", 1), "k is 3"),
        (
            Switch(TopKRouter(4, 2), linears(2)),
            lambda g: g.add_branch("s", nn.Linear(4, 5)),
            "Branches 0 and 2",
        ),
        (MixtureOfDepths(4, abs), lambda g: g.add_branch("s", abs, name="c"), "can't follow"),
    ],
)
def test_a_refusal_leaves_the_switch_as_it_was(switch, mistake, message):
    flow = FlowBuilder().input("x", shape=(None, 4)).through(switch, name="s").build(check=False)
    before = list(flow.named_modules()), [(k, id(x)) for k, x in flow.named_parameters()]
    with pytest.raises(FlowError, match=message), flow.edit() as g:
        mistake(g)
    assert (list(flow.named_modules()), [(k, id(x)) for k, x in flow.named_parameters()]) == before
