"""A router's losses, bias and weights follow its Routing, wherever the router stands."""

import copy
import dataclasses
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from flowroute import FlowBuilder, MoE, Routing, Switch, record, replay, update_routers
from flowroute.routers import InputRouter, TopKRouter

from ..helpers import linears, model_of


class Own(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("balance_bias", torch.zeros(3))

    def forward(self, x):
        scores = super().forward(x).softmax(-1)
        routing = Routing(scores.argmax(-1), scores=scores)
        return dataclasses.replace(routing, weight=self.weigh(routing))

    def weigh(self, routing):
        return routing.scores.gather(-1, routing.index[:, None])[:, 0].sqrt()

    def losses(self, routing):
        return {"sharp": (routing.scores.square().mean(), 0.5)}

    def update_from_load(self, load):
        self.balance_bias += load


def halved(self, x):
    routing = self.inner(x)
    return dataclasses.replace(routing, weight=routing.weight * 1)


def in_a_node(router, branches, **options):
    builder = FlowBuilder().input("x").fork(router, name="choice")
    return builder.switch(InputRouter("to"), branches, **options).using(to="choice").build()


ROUTERS = {"ours": lambda: TopKRouter(4, 3, k=2, z_coef=0.1, bias_rate=0.1), "own": Own}
PLACES = {
    "in a Sequential": lambda r, b: Switch(nn.Sequential(nn.Flatten(), r), b),
    "in a module": lambda r, b: Switch(model_of(halved, inner=r), b),
    "in a node": in_a_node,
    "in a node, as a copy": lambda r, b: in_a_node(
        model_of(lambda self, x: tree_map(torch.clone, self.inner(x)), inner=r), b
    ),
    "behind a method": lambda r, b: model_of(
        lambda self, x: self.switch(x), inner=r, switch=Switch(lambda x: r(x), b)
    ),
}


def trained_once(model, x, call=None):
    with record(model) as rec:
        out = (model if call is None else call)(x)
    (out.square().mean() + rec.aux_loss).backward()
    update_routers(model, rec)
    return out, rec.aux_loss


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ROUTERS)
def test_it_trains_as_a_switchs_own_router_does(kind, place):
    direct, x = Switch(ROUTERS[kind](), linears(3)), torch.randn(40, 4)
    twin = copy.deepcopy(direct)
    assert_close(
        trained_once(PLACES[place](twin.router, twin.branches), x), trained_once(direct, x)
    )
    assert direct.router.balance_bias.any()
    assert_close(twin.router.balance_bias, direct.router.balance_bias)
    assert_close(twin.router.weight.grad, direct.router.weight.grad)
    assert not twin.router._forward_hooks


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("place", ["in a Sequential", "in a node"])
@pytest.mark.parametrize("kind", ROUTERS)
def test_so_does_a_compiled_one_without_compiling_again(kind, place, fullgraph):
    direct, graphs = Switch(ROUTERS[kind](), linears(3)), []
    twin = copy.deepcopy(direct)
    model = PLACES[place](twin.router, twin.branches)
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=fullgraph, backend=lambda graph, _: graphs.append(graph) or graph
    )
    x, counts = torch.randn(90, 4), []
    compiled(x)  # before any record
    for _ in range(3):
        assert_close(trained_once(model, x, compiled), trained_once(direct, x))
        counts.append(len(graphs))
    assert_close(twin.router.balance_bias, direct.router.balance_bias)
    assert counts[1] == counts[2]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ROUTERS)
def test_a_replay_gets_its_weights_from_that_router(kind, place):
    direct, x, outputs = Switch(ROUTERS[kind](), linears(3)), torch.randn(40, 4), []
    for model in (direct, PLACES[place](direct.router, direct.branches)):
        with record(model) as rec:
            model(x)
        with replay(model, rec):
            outputs.append(model(-x))
    assert_close(*outputs)


def test_a_routing_that_two_switches_run_counts_once():
    router, x = ROUTERS["ours"](), torch.randn(40, 4)
    builder = FlowBuilder().input("x").fork(router, name="choice")
    for _ in range(2):
        builder.switch(InputRouter("to"), linears(3)).using(to="choice")
    expected = trained_once(Switch(copy.deepcopy(router), linears(3)), x)[1]
    assert_close(trained_once(builder.build(), x)[1], expected)


def test_a_module_with_its_own_losses_replaces_those_alone():
    class Around(nn.Sequential):
        def losses(self, routing):
            return {"own": (routing.scores.mean(), 3.0)}

    model = Switch(Around(ROUTERS["ours"]()), linears(3))
    assert_close(trained_once(model, torch.randn(40, 4))[1], torch.tensor(1.0))
    assert model.router[0].balance_bias.any()


def test_a_record_of_a_copy_moves_the_models_router():
    model = in_a_node(ROUTERS["ours"](), linears(3))
    twin = copy.deepcopy(model)
    with record(twin) as rec:
        twin(torch.randn(40, 4))
    update_routers(model, rec)
    assert model.choice.balance_bias.any()
    assert not twin.choice.balance_bias.any()


@pytest.mark.parametrize("part", [lambda rec: rec, dict, lambda rec: rec["0"].routings])
def test_no_part_of_a_record_takes_weights_into_a_pickle(part):
    model = nn.Sequential(MoE(512, 8, 64), Switch(lambda x: 0, [nn.Linear(512, 512), abs]))
    with record(model) as rec:
        model(torch.randn(2, 512))
    assert len(pickle.dumps(part(rec))) < model[0].router.weight.nbytes / 4


def test_a_pickled_entry_has_its_figures():
    model = in_a_node(ROUTERS["ours"](), linears(3))
    with record(model, valid=torch.arange(40) < 30) as rec:
        model(torch.randn(40, 4))
    entry, loaded = rec["switch"], pickle.loads(pickle.dumps(rec["switch"]))
    assert_close((loaded.counts, loaded.losses), (entry.counts, entry.losses))
