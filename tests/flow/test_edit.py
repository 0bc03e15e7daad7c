import copy
import functools
import pickle
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flowroute
from flowroute import Flow, FlowBuilder, FlowError, Switch

from ..helpers import chain


def scaled(x, scale=1.0):
    return x * scale


@pytest.fixture
def flow():
    return (
        FlowBuilder()
        .input("x", shape=(None, 4))
        .input("scale", default=2.0)
        .through(nn.Linear(4, 8), name="stem")
        .tag("features")
        .also(scaled, name="main")
        .using("scale")
        .through(nn.Dropout(0.0))
        .through(nn.Linear(8, 2), name="head")
        .build()
    )


X = torch.arange(12.0).view(3, 4)


def test_edits_land_together_when_the_block_ends(flow):
    norm, head, before = nn.LayerNorm(8), nn.Linear(8, 5), flow(X)
    with flow.edit() as g:
        g.add("norm", norm)
        g.disconnect("add", "dropout")
        g.connect("add", "norm")
        g.connect("norm", "dropout")
        g.replace("head", head)
        g.remove("dropout", bypass=True)
        assert_close(flow(X), before)
    assert flow.graph.topological_order() == ["stem", "main", "add", "norm", "head"]
    assert_close(flow(X), head(norm(3 * flow.stem(X))))
    assert not hasattr(flow, "dropout")
    assert_close(pickle.loads(pickle.dumps(flow))(X), flow(X))


def test_names_parameters_hooks_and_the_subclass_survive():
    class Net(Flow):
        def forward(self, x):
            return super().forward(x) + self.shift

    builder = FlowBuilder(nn.Linear(4, 4)).through(nn.Linear(4, 4)).through(nn.Linear(4, 4))
    net, calls = Net(builder), []
    net.shift, net.extra = 1.0, nn.Linear(1, 1)
    net.register_forward_hook(lambda *_: calls.append("net"))
    net.linear_2.register_forward_hook(lambda *_: calls.append("node"))
    kept = {k: id(x) for k, x in net.named_parameters() if not k.startswith("linear_1")}
    with net.edit() as g:
        g.remove("linear_1", bypass=True)
    assert [(k, id(x)) for k, x in net.named_parameters()] == list(kept.items())
    out = net(X)
    assert (type(net), calls) == (Net, ["node", "net"])
    assert_close(out, net.linear_2(net.linear(X)) + 1)


def test_an_empty_flow_can_become_any_acyclic_graph():
    flow = Flow()
    with pytest.raises(FlowError, match="set_result"):
        flow()
    with flow.edit() as g:
        g.name, g.metadata["version"] = "by hand", 2
        g.add("total", torch.add)
        g.add("parts", lambda x: (x + 1, x - 1), outputs=("up", "down"))
        g.add("three", lambda: 3)
        g.add_input("a")
        g.add_input("b", default=torch.tensor(10.0))
        g.add_parameter("w", torch.tensor(2.0))
        g.add_constant("label", "text")
        g.connect("w", "total:1")
        g.connect("parts:down", "total")
        g.connect("three", "total:alpha")
        g.connect("a", "parts")
        g.tag("up", "parts:up")
        for name in ("total", "up", "b", "label"):
            g.add_output(name, name)
    assert flow(torch.tensor(5.0)) == {"total": 10, "up": 6, "b": 10, "label": "text"}
    assert (flow.graph.name, flow.graph.metadata) == ("by hand", {"version": 2})
    assert list(flow.state_dict()) == ["w", "_default_b"]


def test_to_connect_twice_is_to_connect_once(flow):
    code = flow.code
    with flow.edit() as g:
        for edge in [("stem", "add"), ("features", "add:1"), ("scale", "main:scale")]:
            g.connect(*edge)
    assert flow.code == code


def test_disconnect_takes_one_edge_or_all_between_two_nodes():
    flow = FlowBuilder(abs).at("abs", "abs").merge(lambda a=7, b=7: (a, b), name="pair").build()
    with flow.edit() as g:
        g.disconnect("abs", "pair:1")
    assert flow(-1) == (1, 7)
    with flow.edit() as g:
        g.connect("abs", "pair:b")
        g.order("abs", "pair")
        g.disconnect("abs", "pair")
    assert (flow(-1), flow.graph.linked("abs", "pair")) == ((7, 7), False)


def test_a_bare_node_name_fills_the_input_that_was_freed(flow):
    with flow.edit() as g:
        g.disconnect("stem", "add")
        g.add("neg", torch.neg)
        g.connect("stem", "neg")
        g.connect("neg", "add")
    assert flow.graph.nodes["add"].inputs == {0: "main", 1: "neg"}


def test_insert_serves_all_readers_of_a_port_or_one_edge(flow):
    with flow.edit() as g:
        g.insert("neg", torch.neg, after="features")
        g.insert("relu", torch.relu, before="add:1")
        g.insert("tanh", torch.tanh, after="head")
    h = -flow.stem(X)
    assert_close(flow(X), flow.head(2 * h + h.relu()).tanh())
    assert flow.graph.tags == {"features": "neg"}


def test_a_control_edge_orders_two_nodes_and_outlives_a_bypass_and_a_copy():
    ran = []
    builder = FlowBuilder()
    for name in "abc":
        builder.fork(lambda x, name=name: ran.append(name), name=name)
    flow = builder.build()
    with flow.edit() as g:
        g.order("c", "b")
        g.order("b", "a")
    copy.deepcopy(flow)(0)
    with flow.edit() as g:
        g.remove("b", bypass=True)
    assert ran == ["c", "b", "a"]
    assert flow.graph.nodes["a"].after == ["c"]


def test_inputs_and_outputs_come_and_go(flow):
    before = flow(X, 1.0)
    with flow.edit() as g:
        g.disconnect("scale", "main")
        g.remove_input("scale")
        g.add_output("hidden", "features")
        g.add_output("logits", "head")
    assert_close(flow(X), {"hidden": flow.stem(X), "logits": before})
    with flow.edit() as g:
        g.remove_output("hidden")
        g.remove_output("logits")
    assert_close(flow(X), before)
    assert flow.graph.inputs == ["x"]


def test_prune_removes_what_no_output_needs_and_keeps_the_signature(flow):
    with flow.edit() as g:
        g.add_parameter("unused", torch.ones(1))
        g.tag("late", "add")
        g.set_result("features")
        assert g.prune() == ["main", "add", "dropout", "head", "unused"]
    assert list(flow.state_dict()) == ["stem.weight", "stem.bias"]
    assert flow.graph.tags == {"features": "stem"}
    assert_close(flow(X, scale=3), flow.stem(X))


def test_a_new_node_that_works_in_place_gets_a_copy_of_a_shared_value(flow):
    with flow.edit() as g:
        g.disconnect("scale", "main")
        g.replace("main", nn.ReLU(inplace=True))
    assert_close(flow(X), flow.head(flow.stem(X).relu() + flow.stem(X)))


def test_a_flow_in_evaluation_mode_puts_new_modules_in_it(flow):
    dropout = nn.Dropout()
    with pytest.raises(FlowError), flow.eval().edit() as g:  # noqa: PT012
        g.replace("dropout", dropout)
        g.replace("head", nn.Linear(1, 1))
    assert dropout.training
    with flow.edit() as g:
        g.replace("dropout", dropout)
    assert not dropout.training


def test_copies_are_edited_apart(flow):
    before = flow(X)
    for twin in (copy.copy(flow), copy.deepcopy(flow)):
        with twin.edit() as g:
            g.remove("head", bypass=True)
        assert twin(X).shape == (3, 8)
    assert_close(flow(X), before)


def test_a_compiled_flow_follows_an_edit(flow):
    compiled = torch.compile(flow, backend="eager", fullgraph=True)
    before = compiled(X)
    with flow.edit() as g:
        g.insert("neg", torch.neg, after="head")
    assert_close(compiled(X), -before)


def close_a_cycle(g, flow):
    g.disconnect("x", "stem")
    g.connect("add", "stem")


def leave_dangling(g, flow):
    g.add("loose", nn.ReLU())


def require_a_keyword(g, flow):
    g.replace("dropout", lambda x, *, mask: x)


def fail(g, flow):
    raise FlowError("the user's own")


def edit_again(g, flow):
    with flow.edit():
        pass


def nest(depth):
    flow = nn.Identity()
    for _ in range(depth - 1):
        flow = chain(flow)
    return flow


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (close_a_cycle, "cycle: 'stem' -> 'main' -> 'add' -> 'stem'"),
        (lambda g, f: g.order("head", "add"), "cycle: 'add' -> 'dropout' -> 'head' -> 'add'"),
        (lambda g, f: g.connect("add", "add:2"), "connected to itself"),
        (lambda g, f: g.connect("features", "stem:1"), "connected to itself"),
        (lambda g, f: g.order("add", "add"), "after itself"),
        (lambda g, f: g.connect("stme", "head"), "Did you mean 'stem'"),
        (lambda g, f: g.connect("stem:state", "head"), "no port 'stem:state'"),
        (lambda g, f: g.connect("stem", "haed"), "no node 'haed'"),
        (lambda g, f: g.connect("stem", "head:mask"), "no input 'mask'"),
        (lambda g, f: g.connect("stem", "head:1"), "no input 1"),
        (lambda g, f: g.connect("stem", "head:-1"), "names no input"),
        (lambda g, f: g.connect("stem", "add:999999999"), "'add:2' is unconnected"),
        (lambda g, f: g.connect("stem", "head"), "'head:0' already has a producer, 'dropout'"),
        (lambda g, f: g.connect("stem", "head:input"), "two producers"),
        (lambda g, f: g.disconnect("stem", "head"), "no edge.*'dropout' -> 'head:0'"),
        (lambda g, f: g.disconnect("dropout", "head"), "'head:0' is unconnected"),
        (lambda g, f: g.disconnect("main", "add"), "'add:0' is unconnected"),
        (lambda g, f: g.disconnect("stem", "add"), "'add:1' is unconnected"),
        (leave_dangling, "'loose:0' is unconnected"),
        (lambda g, f: g.add("loose", torch.neg), "'loose:0' is unconnected"),
        (lambda g, f: g.add("loose", chain(abs)), "'loose:0' is unconnected"),
        (require_a_keyword, "'dropout:mask' is unconnected"),
        (lambda g, f: g.replace("main", nn.ReLU()), "no input 'scale'"),
        (lambda g, f: g.remove("dropout"), "still used by 'head:0'.*bypass=True"),
        (lambda g, f: g.remove("last"), "still used by the flow's result"),
        (lambda g, f: g.remove("x"), "use remove_input"),
        (lambda g, f: g.remove_input("scale"), "still used by 'main:scale'"),
        (lambda g, f: g.remove_output("y"), "no output 'y'"),
        (lambda g, f: g.add("features", abs), "used twice"),
        (lambda g, f: g.add("training", abs), "taken"),
        (lambda g, f: g.add("a.b", abs), "can't name a node"),
        (lambda g, f: g.add("new", nn.ReLU), "Pass an instance"),
        (lambda g, f: g.insert("new", abs), "needs one place"),
        (lambda g, f: g.insert("new", abs, before="head:1"), "no edge to insert into"),
        (lambda g, f: g.replace("head", nn.Linear(9, 2)), r"'dropout' gives 'head:0'.*8\].*9"),
        (lambda g, f: g.replace("dropout", f), "contain itself"),
        (
            lambda g, f: g.replace("dropout", Switch(len, [abs, chain(f)])),
            "dropout.branches.1.flow",
        ),
        (lambda g, f: g.replace("dropout", nest(128)), "more than 128 levels"),
        (lambda g, f: setattr(g, "name", 3), "can't name a graph"),
        (fail, "the user's own"),
        (edit_again, "already being edited"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_flow_as_it_was(flow, mistake, message):
    def state():
        return flow.graph, flow.code, list(flow.named_modules()), sorted(vars(flow)), str(flow)

    before, out = state(), flow(X)
    with pytest.raises(FlowError, match=message), flow.edit() as g:  # noqa: PT012
        g.insert("last", torch.neg, after="head")
        g.add_constant("unused", 1)
        mistake(g, flow)
    assert state() == before
    assert_close(flow(X), out)
    with flow.edit() as g:
        g.remove("dropout", bypass=True)


def test_an_editor_ends_with_its_block(flow):
    with flow.edit() as g:
        pass
    with pytest.raises(FlowError, match="has ended"):
        g.remove("dropout", bypass=True)


def test_an_edit_never_undoes_an_assignment_made_during_it(flow):
    head = nn.Linear(8, 3)
    with pytest.raises(FlowError, match="during the edit"), flow.edit():
        flow.head = head
    assert flow.head is head


def test_nesting_is_limited_and_everything_works_at_the_limit():
    flow, x = nest(128), torch.ones(1)
    for twin in (flow, copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        assert twin(x) is x
    assert flowroute.summary(flow, x).flops == 0
    assert flowroute.profile(flow, x).rows["flow." * 126 + "identity"].output.shape == (1,)
    with flowroute.capture(flow, "flow." * 126 + "identity") as values:
        flow(x)
    assert len(values) == 1
    assert flowroute.shapes(flow, x)["flow." * 126 + "identity"].shape == (None,)
    assert flowroute.draw(flow, x).dot.count("subgraph") == 126
    with pytest.raises(FlowError, match="more than 128 levels"):
        chain(flow)
    with pytest.raises(FlowError, match="contain itself"):
        flow.flow.flow = flow


def test_edits_from_many_threads_all_land_while_the_flow_is_called():
    flow, errors = chain(abs), []

    def work(thread):
        try:
            for number in range(20):
                with flow.edit() as g:
                    g.insert(f"n{thread}_{number}", lambda x: x + 1, after="abs")
                    threading.Event().wait(1e-4)
                assert flow(0) > number
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (errors, flow(0)) == ([], 80)


def test_an_edit_waits_for_no_other_flow_not_even_a_copy(flow):
    def edit(other):
        with other.edit() as g:
            g.remove("dropout", bypass=True)

    with flow.edit():
        copies = [copy.copy(chain(nn.Dropout(), abs)), copy.deepcopy(flow)]
        for other in copies:
            edit(other)
    assert ["dropout" in x.graph.nodes for x in (flow, *copies)] == [True, False, False]


def test_two_flows_cannot_take_each_other_in_at_the_same_time():
    def meanwhile(x):
        if real.flow not in real.other.children():
            with real.other.edit() as g:
                g.replace("abs", real.flow)
        return x

    flow, other = chain(abs, abs, shape=(1,)), chain(abs)
    real = types.SimpleNamespace(flow=flow, other=other)  # a closure over them would get copies
    with pytest.raises(FlowError, match="contain itself"), flow.edit() as g:  # noqa: PT012
        g.replace("abs", other)
        g.replace("abs_1", meanwhile)  # runs in the check of shapes, after the check for cycles
    assert other(-torch.ones(1)) == 1


def test_a_nested_flow_that_comes_to_work_in_place_spares_the_outer_flows_value():
    inner = chain(torch.neg)
    outer = FlowBuilder(torch.neg).also(inner).build()
    with inner.edit() as g:
        g.insert("relu", nn.ReLU(inplace=True), before="neg")
    assert outer(torch.ones(1)).item() == -1


def test_a_partial_counts_as_feeding_the_arguments_that_it_binds():
    flow = chain(abs, functools.partial(nn.functional.pad, pad=(1, 0)))
    with flow.edit() as g:
        g.insert("neg", torch.neg, after="abs")
    assert flow(torch.ones(1)).tolist() == [0, -1]


def test_replace_may_change_a_nodes_outputs():
    flow = FlowBuilder().through(nn.GRU(2, 2), outputs=("seq", "state")).through(abs).build()
    with flow.edit() as g:
        g.add_output("state", "gru:state")
        with pytest.raises(FlowError, match="'gru:state' is still used"):
            g.replace("gru", torch.neg, outputs=None)
        g.remove_output("state")
        g.replace("gru", lambda x: x - 3, outputs=None)
    assert flow(1) == 2
