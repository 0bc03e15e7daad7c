import copy
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, from_module
from flowroute import patterns as P

from ..helpers import chain, model_of, routed
from .models import Attention

NEG = P.op(torch.neg)
TWICE = P.seq(NEG, NEG)
X = torch.tensor([[1.0, -2.0]])


def test_ports_tags_outputs_and_control_edges_move_to_the_new_node():
    builder = FlowBuilder().input("x").fork(abs, name="early").through(torch.neg).through(torch.neg)
    flow = builder.tag("same").fork(abs, name="late").output("a").output("b", "late").build()
    with flow.edit() as g:
        g.order("early", "neg_1")
        g.add("last", abs)
        g.connect("x", "last")
        g.order("neg", "last")
    before = flow(X)
    assert P.rewrite(flow, TWICE, lambda match: nn.Identity(), name="both") == 1
    graph = flow.graph
    assert graph.topological_order() == ["early", "both", "late", "last"]
    assert (graph.tags, graph.outputs) == ({"same": "both"}, {"a": "both", "b": "late"})
    assert (graph.nodes["both"].after, graph.nodes["last"].after) == (["early"], ["both"])
    assert list(dict(flow.named_children())) == ["early", "late", "last", "both"]
    assert_close(flow(X), before)


@pytest.mark.parametrize("replacement", [nn.Identity(), FlowBuilder().input("x").build()])
def test_matches_that_touch_are_all_replaced(replacement):
    flow = chain(*[torch.neg] * 7)
    assert P.rewrite(flow, TWICE, lambda match: replacement, example=X) == 3
    kept = ["neg", "neg_2", "neg_4"] if isinstance(replacement, nn.Identity) else []
    assert flow.graph.topological_order() == [*kept, "neg_6"]


def test_make_module_may_pass_and_then_what_is_inside_is_searched():
    flow, seen = chain(chain(torch.neg), torch.neg), []

    def make(match):
        seen.append(match.nodes)
        return abs if match.nodes == ["flow.neg"] else None

    assert P.rewrite(flow, P.op(), make) == 1
    assert (seen, flow(X).tolist()) == ([["flow"], ["neg"], ["flow.neg"]], [[-1, -2]])


def test_a_replacement_gets_the_declared_inputs_then_the_open_ones():
    @P.graph
    def attention(q, k, v, mask):
        scores = P.op(torch.div)(P.op(torch.matmul)(q, P.op(torch.transpose)(k)), ...)
        return P.op(torch.matmul)(P.op(torch.softmax)(P.op(torch.masked_fill)(scores, mask)), v)

    def fused(q, k, v, mask):
        return nn.functional.scaled_dot_product_attention(q, k, v, ~mask)

    example = (*torch.randn(3, 2, 4), torch.eye(2).bool())
    flow = from_module(Attention(True), example=example)
    assert P.rewrite(flow, attention, lambda match: fused, example=example, name="fused") == 1
    assert flow.graph.topological_order() == ["fused", "size", "float_1", "require"]


def leaky():
    return FlowBuilder(torch.neg).output("inner").through(torch.exp).output("y").build()


LEAKY = P.seq(P.op(torch.neg, outside_uses=True), P.op(torch.exp))


@pytest.mark.parametrize(
    "replacement",
    [
        lambda x: (torch.exp(-x), -x),
        FlowBuilder(torch.neg).through(torch.exp).output("b").output("a", "neg").build(),
    ],
)
def test_several_outputs_come_from_a_tuple_or_a_flow(replacement):
    flow = leaky()
    assert P.rewrite(flow, LEAKY, lambda match: replacement, example=X) == 1
    assert list(flow(X)) == ["inner", "y"]


def test_a_node_with_named_outputs_and_keywords_keeps_them():
    builder = FlowBuilder().through(nn.GRU(2, 2), outputs=("seq", "state")).input("hx").using("hx")
    flow = builder.output("state", "gru:state").build()
    assert P.rewrite(flow, P.op(nn.GRU), lambda match: nn.RNN(2, 2)) == 1
    assert flow.graph.outputs == {"state": "gru:state"}
    assert_close(flow(X, X)["state"], flow.gru(X, X)[1])


def test_a_match_that_would_make_a_cycle_is_none_and_hides_no_shorter_one():
    flow = FlowBuilder(torch.neg).through(torch.exp).at("neg", "exp").merge("add").build()
    head, tail = P.op(torch.neg, outside_uses=True), P.op(torch.add)
    assert P.rewrite(flow, P.seq(head, tail), lambda match: lambda x, y: (y - x, -x)) == 0
    assert "comes back into it at 'add'" in P.explain(flow, P.seq(head, tail), "neg")
    assert [match.nodes for match in P.find(flow, P.seq(head, P.optional(tail)))] == [["neg"]]


def test_of_two_matches_that_would_make_a_cycle_together_one_is_replaced():
    builder = FlowBuilder().split(torch.neg, torch.neg).at("neg", "neg_1").merge("add").output("a")
    flow = builder.at("neg_1", "neg").merge("add").output("b").build()
    pattern = P.seq(P.op(torch.neg, outside_uses=True), P.op(torch.add))
    assert len(P.find(flow, pattern)) == 2
    assert P.rewrite(flow, pattern, lambda match: lambda x, y: (y - x, -x), example=X) == 1


def test_what_is_new_takes_the_device_the_type_and_the_mode(device):
    flow = chain(nn.Linear(2, 2), nn.ReLU()).to(device, torch.float64).eval()
    kept = flow.linear

    def make(match):
        return nn.Sequential(match.modules[0], nn.BatchNorm1d(2))

    P.rewrite(flow, P.seq(P.op(nn.Linear), P.op(nn.ReLU)), make)
    norm = flow.linear[1]
    assert (flow.linear[0], norm.training, norm.num_batches_tracked.dtype) == (
        kept,
        False,
        torch.int64,
    )
    assert (norm.running_var.dtype, norm.weight.device) == (torch.float64, kept.weight.device)


class Negates(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Tanh(), nn.ReLU())])

    def forward(self, x):
        return -self.layers[0](x)


def deep():
    branches = {"a": nn.ReLU(), "b": nn.Sequential(nn.ReLU(), nn.Tanh())}
    switch = routed(torch.tensor([1]), branches)
    return chain(nn.ReLU(), switch, chain(nn.ReLU()), nn.Sequential(Negates()), shape=(None, 2))


def test_every_kind_of_place_is_rewritten_and_stays_what_it_was():
    flow = deep()
    make = lambda match: chain(torch.relu if isinstance(match.modules[0], nn.ReLU) else torch.neg)  # noqa: E731
    assert P.rewrite(flow, P.op(nn.ReLU, torch.neg), make, example=X, trace=True) == 6
    assert not any(isinstance(module, (nn.ReLU, Negates)) for module in flow.modules())
    assert (list(flow.switch.branches), type(flow.switch.branches.b)) == (["a", "b"], nn.Sequential)


def fails(match):
    raise FlowError("the user's own")


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda m: nn.Tanh(), {"example": X}, "outputs changed.*output moved by"),
        (lambda m: torch.Tensor.double, {"example": X}, "was torch.float32"),
        (lambda m: nn.Linear(3, 3), {}, "replacement of <match 'relu'> and 4 more.*don't fit"),
        (
            lambda m: torch.relu if "b.0" in str(m) else nn.Bilinear(2, 2, 2),
            {},
            "<match.*unconnected",
        ),
        (lambda m: leaky(), {}, "<match .*It has 2 outputs. Return 1 value"),
        (lambda m: 3, {}, "<match 'relu'>: The replacement is an int"),
        (fails, {}, "<match 'relu'>: the user's own"),
        (nn.ReLU, {}, "Pass a function from a match"),
    ],
)
def test_a_failure_anywhere_leaves_the_whole_model_as_it_was(make, options, message):
    flow = deep()
    before = list(flow.named_modules()), flow.code, flow.flow.code, flow(X).tolist()
    with pytest.raises(FlowError, match=message):
        P.rewrite(flow, P.op(nn.ReLU), make, trace=bool(options), **options)
    assert (list(flow.named_modules()), flow.code, flow.flow.code, flow(X).tolist()) == before
    assert P.rewrite(flow, P.op(nn.ReLU), lambda match: torch.relu) == 5


def test_a_layer_can_not_stand_for_two_outputs_nor_the_flow_for_its_own_part():
    flow = leaky()
    with pytest.raises(FlowError, match=r"<match 'neg', 'exp'>.*one value.*'exp', 'neg'"):
        P.rewrite(flow, LEAKY, lambda match: nn.Linear(2, 2))
    with pytest.raises(FlowError, match="contain itself"):
        P.rewrite(flow, LEAKY, lambda match: flow)


def test_the_check_of_outputs_changes_no_statistics_and_heeds_its_tolerance():
    flow, x = chain(nn.BatchNorm1d(2), nn.Dropout(), torch.neg), torch.randn(8, 2)
    state = copy.deepcopy(flow.state_dict())
    assert P.rewrite(flow, NEG, lambda match: lambda x: x * -1.01, example=x, tolerance=0.02) == 1
    assert_close(flow.state_dict(), state)


def test_a_replacement_that_works_in_place_gets_a_copy_also_inside_a_sequential():
    flow = FlowBuilder(torch.neg).also(nn.Sequential(nn.ReLU())).build()
    assert P.rewrite(flow, P.op(nn.ReLU), lambda match: nn.ReLU(inplace=True), example=X) == 1


def test_an_edit_from_another_thread_waits_for_a_rewrite():
    flow = chain(torch.neg)

    def edit():
        with flow.edit() as g:
            g.insert("exp", torch.exp, after="neg")

    other = threading.Thread(target=edit)

    def make(match):
        other.start()
        other.join(0.05)
        return abs

    P.rewrite(flow, NEG, make)
    other.join()
    assert_close(flow(X), X.abs().exp())


def test_a_sequential_keeps_its_keys_and_positions():
    model = nn.Sequential(nn.ReLU(), nn.ReLU(), last := nn.Tanh())
    P.rewrite(model, P.repeat(P.op(nn.ReLU)), lambda match: nn.ReLU(), name="ignored")
    model.append(nn.Sigmoid())
    assert (list(dict(model.named_children())), model[2]) == (list("0123"), last)


def test_a_write_in_place_is_neither_crossed_nor_dropped():
    def forward(self, x):
        h = x * 1
        u = x.tanh()
        h[:].mul_(2)
        return u + h

    flow = from_module(model_of(forward), example=X)
    across = P.seq(P.op(torch.tanh), P.op(torch.add))
    assert P.rewrite(flow, across, lambda match: lambda x, h: x.tanh() + h) == 0
    with pytest.raises(FlowError, match="'mul_1' works in place"):
        P.rewrite(flow, P.op(torch.mul), lambda match: lambda x: x * 2)


def test_declared_ports_keep_their_places_and_names():
    @P.graph
    def masked(x, mask, gain):
        add = P.optional(P.graph(lambda a, b: P.op(torch.add)(a, b)))
        negated = NEG(x)
        return {"scaled": P.op(torch.mul)(add(negated, mask), gain), "negated": negated}

    flow = (
        FlowBuilder(torch.neg)
        .output("a")
        .input("g")
        .at("neg", "g")
        .merge("mul")
        .output("b")
        .build()
    )
    new = FlowBuilder(torch.neg).input("mask").input("gain").output("negated")
    new = new.at("neg", "gain").merge("mul").output("scaled").build()
    assert P.find(flow, masked)[0].inputs == {0: "x", 1: None, 2: "g"}
    assert P.rewrite(flow, masked, lambda match: new, example=(X, 3)) == 1


def test_each_round_of_a_repeat_hands_over_its_own_open_input():
    builder = FlowBuilder().input("x").input("m").input("n").tag("t0")
    for number, factor in enumerate("mnm"):
        builder.at(f"t{number}", factor).merge("mul").tag(f"t{number + 1}")
    with (flow := builder.build()).edit() as g:
        g.remove("t1", "t2")
    (match,) = P.find(flow, P.repeat(P.graph(lambda h, m: P.op(torch.mul)(h, m))))
    assert list(match.inputs.values()) == list("xmnm")


@pytest.mark.parametrize(
    "finish", [lambda x: types.SimpleNamespace(y=x), lambda x: x.masked_fill(x < 0, -1e9)]
)
def test_the_check_sees_into_objects_and_past_a_mask(finish):
    with pytest.raises(FlowError, match="outputs changed"):
        P.rewrite(chain(torch.neg, finish), NEG, lambda match: lambda x: x * -2, example=X)


def test_modes_and_types_that_differ_within_a_match_are_left_to_the_replacement():
    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.BatchNorm1d(2).eval())
    P.rewrite(model, P.seq(P.op(), P.op()), lambda m: nn.Sequential(*copy.deepcopy(m.modules)))
    assert [(x.training, x.weight.dtype) for x in model[0]] == [
        (True, torch.bfloat16),
        (False, torch.float32),
    ]


def test_the_number_of_results_is_checked_where_it_can_be_known():
    with pytest.raises(FlowError, match="one value"):
        P.rewrite(leaky(), LEAKY, lambda match: nn.Sequential(nn.Tanh()))
    with pytest.raises(FlowError, match="returns a tuple"):
        P.rewrite(chain(nn.ReLU()), P.op(), lambda match: nn.LSTM(2, 2))
    builder = FlowBuilder().input("x", shape=(None, 2)).through(torch.neg).output("inner")
    with pytest.raises(FlowError, match="<match 'neg', 'exp'>.*result is a Tensor"):
        P.rewrite(builder.through(torch.exp).output("y").build(), LEAKY, lambda match: torch.tanh)


@pytest.mark.parametrize(
    ("kind", "forward", "is_plain"),
    [
        (torch.add, lambda self, a, b: torch.add(a, b, alpha=0.1), False),
        (torch.add, lambda self, a, b: a.add(b, alpha=1), True),
        (torch.div, lambda self, a, b: a.div(b, rounding_mode="floor"), False),
        (torch.div, lambda self, a, b: a.div(b, rounding_mode=None), True),
        (nn.functional.gelu, lambda self, a, b: nn.functional.gelu(a, approximate="tanh"), False),
        (torch.softmax, lambda self, a, b: a.softmax(dim=-1), True),
    ],
)
def test_a_keyword_that_changes_the_operation_matches_only_an_op_that_asks(kind, forward, is_plain):
    flow = from_module(model_of(forward), example=(X, X))
    assert len(P.find(flow, P.op(kind))) == is_plain
    assert len(P.find(flow, P.op(kind, where=lambda call: call.kwargs))) == 1


def test_a_hook_is_kept_or_the_rewrite_is_refused():
    model = nn.Sequential(nn.Sequential(nn.ReLU()))
    model[0][0].register_forward_hook(lambda *call: call[-1] * 2)
    for kind in (nn.ReLU, nn.Sequential):
        with pytest.raises(FlowError, match="has hooks"):
            P.rewrite(model, P.op(kind), lambda match: nn.ReLU())
    assert P.rewrite(model, P.op(nn.ReLU), lambda m: copy.deepcopy(m.modules[0]), example=X) == 1


def test_the_example_is_checked_in_both_modes_and_with_gradients():
    flow, dropout = chain(nn.Dropout(), torch.neg).eval(), P.op(nn.Dropout)
    with pytest.raises(FlowError, match="in training mode.*eval_only=True"):
        P.rewrite(flow, dropout, lambda match: nn.Identity(), example=X)
    with pytest.raises(FlowError, match="with gradients on"):
        P.rewrite(flow, NEG, lambda m: lambda x: x if torch.is_grad_enabled() else -x, example=X)
    assert P.rewrite(flow, dropout, lambda match: nn.Identity(), example=X, eval_only=True) == 1
