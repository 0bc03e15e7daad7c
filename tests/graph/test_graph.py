import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError

from ..helpers import chain


def test_nodes_are_a_read_only_mapping_without_inputs_or_tags():
    nodes = FlowBuilder(nn.ReLU()).tag("t").also(nn.Tanh()).build().graph.nodes
    assert [node.name for node in nodes.values()] == list(nodes) == ["relu", "tanh", "add"]
    assert repr(nodes["add"]) == "<node add(tanh, relu)>"
    with pytest.raises(TypeError):
        nodes["other"] = nodes["relu"]


def test_a_node_runs_after_a_later_one_that_it_uses():
    builder = FlowBuilder().also(lambda x, y: x * y, skip=abs, name="main").using(y="abs")
    flow = builder.build()
    assert flow.graph.topological_order() == ["abs", "main", "add"]
    assert flow(-3) == -6


@pytest.fixture
def flow():
    return (
        FlowBuilder()
        .input("x", shape=(None, 4))
        .input("mask")
        .input("scale", default=torch.tensor(2.0))
        .parameter("gain", torch.ones(4))
        .through(nn.Linear(4, 4), name="stem")
        .tag("features")
        .fork(nn.Linear(4, 1), name="aux")
        .also(lambda x, mask, gain, scale: x * mask * gain * scale, name="masked")
        .using("mask", "gain", "scale")
        .through(nn.GRU(4, 4), outputs=("seq", "state"))
        .through(torch.relu)
        .build(name="net", metadata={"task": "digits"})
    )


def test_a_graph_has_a_name_and_metadata_that_a_pickle_keeps():
    graph = pickle.loads(pickle.dumps(chain(abs, name="net", metadata={"a": [1]}))).graph
    assert (graph.name, graph.metadata) == ("net", {"a": [1]})
    assert chain(abs).graph.name == "Flow"
    with pytest.raises(TypeError):
        graph.metadata["b"] = 2


def test_nodes_are_found_by_name_kind_and_predicate(flow):
    graph = flow.graph
    node = graph.nodes["masked"]
    assert node.inputs == {0: "stem", "mask": "mask", "gain": "gain", "scale": "scale"}
    assert (graph.nodes["gru"].outputs, node.module) == (["gru:seq", "gru:state"], flow.masked)
    assert graph.find(nn.Linear) == ["stem", "aux"]
    assert graph.find((torch.relu, nn.RNNBase)) == ["gru", "relu"]
    assert graph.find(nn.Linear, where=lambda module: module.out_features == 1) == ["aux"]
    assert graph.find(where=lambda module: module is graph.nodes["add"].module) == ["add"]
    assert graph.nodes.get("nothing") is None


def test_ports_tell_their_producer_and_their_consumers_in_order(flow):
    graph = flow.graph
    ports = "x", "gain", "features", "gru:state", "add:0", "add:1", "masked:mask"
    assert list(map(graph.producer, ports)) == [None, None, "stem", "gru", "masked", "stem", None]
    assert graph.consumers("features") == ["aux", "masked", "add"]
    assert (graph.consumers("gru"), graph.consumers("gru:state")) == (["relu"], [])
    assert (graph.inputs, graph.outputs) == (["x", "mask", "scale"], {None: "relu"})
    assert graph.tags == {"features": "stem"}
    assert graph.edges[-3:] == [("stem", "add:1"), ("add", "gru:0"), ("gru:seq", "relu:0")]


def test_links_ends_and_dependencies_include_control_edges(flow):
    before = flow.graph
    assert flow.graph is before
    with flow.edit() as g:
        g.order("gru", "aux")
    assert (before.sources(), before.sinks()) == (["stem"], ["aux", "relu"])
    assert (before.linked("stem", "aux"), before.linked("aux", "gru")) == (True, False)
    assert before.dependencies("aux") == ["stem"]
    assert before.dependents("masked") == ["add", "gru", "relu"]
    assert flow.graph.linked("aux", "gru")
    assert flow.graph.dependencies("aux") == ["stem", "masked", "add", "gru"]


def test_the_depth_first_order_follows_each_path_to_its_end():
    builder = FlowBuilder().through(abs, name="top").split(torch.neg, torch.exp)
    graph = builder.at("neg").through(torch.sin).at("sin", "exp").merge("add").build().graph
    assert graph.topological_order() == ["top", "neg", "exp", "sin", "add"]
    assert graph.depth_first_order() == ["top", "neg", "sin", "add", "exp"]


def test_no_query_recurses_along_a_chain():
    graph = chain(*[abs] * 3000).graph
    assert len(graph.dependencies("abs_2999")) == len(graph.dependents("abs")) == 2999
    assert graph.depth_first_order() == graph.topological_order()


def test_a_cut_shares_the_weights_and_computes_the_part_between_its_ports(flow):
    x, mask = torch.randn(3, 4), torch.rand(3, 4)
    front = flow.graph.cut("x", "features")
    back = flow.graph.cut(["features", "mask"], ["relu", "gru:state"])
    assert (list(front.graph.nodes), back.graph.inputs) == (["stem"], ["features", "mask", "scale"])
    assert_close(back(front(x), mask)["relu"], flow(x, mask))
    assert (front.stem, id(back.gain)) == (flow.stem, id(flow.gain))
    assert set(back.state_dict()) < set(flow.state_dict())
    with pytest.raises(FlowError, match="declares"):
        front(torch.ones(3))
    named = flow.graph.cut({"h": "gru:seq"}, {"y": "relu"})
    assert_close(named(h=x), {"y": x.relu()})
    assert flow.graph.cut(["add", "gru"], ["relu", "gru:state"]).graph.inputs == ["add", "gru_1"]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda g: g.nodes["stme"], "Did you mean 'stem'"),
        (lambda g: g.producer("add:2"), "no port 'add:2'"),
        (lambda g: g.consumers(None), "no port None"),
        (lambda g: g.linked("x", "stem"), "no node 'x'"),
        (lambda g: g.find(lambda node: True), "pass it as `where=`"),
        (lambda g: g.find("Linear"), "module class or a function"),
        (lambda g: g.cut("features", "relu"), "also depend on the input 'mask'"),
        (lambda g: g.cut(["stem", "features"], "aux"), "same port"),
        (lambda g: g.cut({"aux": "stem"}, "aux"), "holds 'aux'"),
        (lambda g: g.cut("x", []), "no outputs"),
        (lambda g: g.cut(0, "aux"), "`inputs` is an int"),
    ],
)
def test_a_bad_query_is_named(flow, query, message):
    with pytest.raises(FlowError, match=message):
        query(flow.graph)


def test_printing_shows_the_wiring(flow):
    lines = [line.strip() for line in str(flow).splitlines()]
    assert lines[1:4] == ["name: net", "inputs: x, mask, scale", "stem <- x"]
    assert {"add <- masked, stem", "gru [seq, state] <- add", "returns: relu"} < set(lines)
    assert "(stem): Linear(in_features=4, out_features=4, bias=True)" in lines


def test_a_cut_refuses_a_parametrized_value(flow):
    nn.utils.parametrize.register_parametrization(flow, "gain", nn.Tanh())
    with pytest.raises(FlowError, match="'gain' is parametrized"):
        flow.graph.cut(["x", "mask"], "masked")
