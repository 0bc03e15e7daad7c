import operator
import re

import pytest
import torch
from torch import nn

from flowroute import FlowBuilder, FlowError, from_module
from flowroute import patterns as P

from ..helpers import chain, routed
from .models import Attention, ResNet18

RELU, TANH, LINEAR = P.op(nn.ReLU), P.op(nn.Tanh), P.op(nn.Linear)


def found(flow, pattern, **options):
    return [match.nodes for match in P.find(flow, pattern, **options)]


def test_a_chain_with_optional_parts_alternatives_predicates_and_captures():
    block = P.seq(
        P.op(
            nn.Linear, name="linear", where=[lambda x: x.out_features > 1, lambda x: x.bias is None]
        ),
        P.optional(P.op(nn.LayerNorm, name="norm")),
        P.any_of(P.op(nn.ReLU, name="act"), P.op(nn.GELU, torch.tanh, name="act")),
    )
    wide = [nn.Linear(2, 2, bias=False) for _ in range(2)]
    flow = chain(
        wide[0], nn.LayerNorm(2), nn.ReLU(), wide[1], torch.tanh, nn.Linear(2, 2), nn.ReLU()
    )
    first, second = P.find(flow, block)
    assert (first.nodes, second.nodes) == (["linear", "layer_norm", "relu"], ["linear_1", "tanh"])
    assert (first["linear"], first["norm"], second["norm"]) == (wide[0], flow.layer_norm, None)
    assert ("norm" in first, "norm" in second, second["act"]) == (True, False, flow.tanh)
    assert (second.inputs, second.outputs, block.min_nodes) == ({0: "relu"}, ["tanh"], 2)


def test_a_repeat_gives_back_what_the_rest_needs_and_captures_a_list():
    flow = chain(*[nn.ReLU() for _ in range(5)], nn.Tanh())
    (match,) = P.find(flow, P.seq(P.repeat(P.op(nn.ReLU, name="some")), RELU, TANH))
    assert match["some"] == list(flow.children())[:4]
    assert list(map(len, found(flow, P.repeat(RELU, at_least=2, at_most=3)))) == [3, 2]


def test_nested_repeats_match_or_fail_on_a_long_chain():
    flow, nested = chain(*[nn.ReLU()] * 1100), P.repeat(P.repeat(P.any_of(RELU, P.seq(RELU, RELU))))
    assert list(map(len, found(flow, nested))) == [1100]
    assert found(flow, P.seq(TANH, nested)) == []


def test_a_residual_pattern_finds_all_eight_blocks_of_a_resnet():
    conv_norm = P.seq(P.op(nn.Conv2d), P.op(nn.BatchNorm2d))

    @P.graph
    def block(x):
        main = P.seq(conv_norm, RELU, conv_norm)(x)
        return RELU(P.op(operator.add, commutative=True)(P.optional(conv_norm)(x), main))

    matches = P.find(from_module(ResNet18(), example=torch.ones(2, 3, 32, 32)), block)
    assert [len(match.nodes) for match in matches] == [7, 7, 9, 7, 9, 7, 9, 7]
    assert matches[1].inputs == {0: "blocks.0.relu_1"}


@pytest.mark.parametrize("masked", [False, True])
def test_attention_is_found_with_and_without_its_mask(masked):
    scores = P.seq(
        P.op(torch.matmul),
        P.op(torch.div, torch.mul),
        P.optional(P.op(torch.masked_fill, torch.add)),
        P.op(torch.softmax),
    )
    example = (*torch.randn(3, 2, 4), torch.eye(2).bool())
    assert found(from_module(Attention(masked), example=example), scores) == [
        ["matmul", "truediv", *["masked_fill"] * masked, "softmax"]
    ]


def test_inputs_are_tied_in_order_unless_commutative_and_may_be_of_any_number():
    flow = FlowBuilder().split(nn.ReLU(), nn.Tanh(), abs).merge("cat").build()

    def joined(*order, more=True, **options):
        join = P.op(torch.cat, **options)
        return P.graph(lambda x: join(*[part(x) for part in order], *[...] * more))

    assert found(flow, joined(RELU, TANH)) == [["relu", "tanh", "cat"]]
    assert found(flow, joined(RELU, TANH, more=False)) == found(flow, joined(TANH, RELU)) == []
    (match,) = P.find(flow, joined(TANH, RELU, commutative=True))
    assert match.inputs == {0: "x", 1: "abs"}


def recurrent(n):
    builder = FlowBuilder().input("x").input("h")
    state = "h"
    for number in range(n):
        builder.through(nn.GRU(2, 2), name=f"g{number}", outputs=("seq", "state")).using(hx=state)
        state = f"g{number}:state"
    return builder.build()


def test_a_port_map_says_which_output_feeds_which_input_of_the_next_round():
    @P.graph
    def cell(x, h):
        out = P.op(nn.GRU)(x, hx=h)
        return {"state": out["state"], "seq": out[0]}

    (match,) = P.find(recurrent(3), P.repeat(cell, ports={"seq": "x", "state": "h"}))
    assert (match.nodes, match.inputs) == (["g0", "g1", "g2"], {0: "x", 1: "h"})
    assert match.outputs == ["g2:state", "g2:seq"]
    assert found(recurrent(3), P.repeat(cell, at_least=2)) == []


def test_a_pattern_with_several_outputs_nests():
    heads = P.graph(lambda x: (RELU(x), TANH(x)))
    flow = FlowBuilder(nn.Linear(1, 1)).split(nn.Tanh(), nn.ReLU()).merge("mul").build()
    assert [match.outputs for match in P.find(flow, heads)] == [["relu", "tanh"]]

    @P.graph
    def whole(x):
        a, b = heads(LINEAR(x))
        return P.op(torch.mul)(b, a)

    assert found(flow, whole) == [["linear", "tanh", "relu", "mul"]]


@pytest.mark.parametrize(
    "use", [lambda b: b.tag("t"), lambda b: b.fork(abs), lambda b: b.output("t")]
)
def test_an_inner_value_that_is_used_outside_must_be_allowed(use):
    flow = use(FlowBuilder(nn.ReLU())).through(nn.Tanh()).output("y").build()
    assert found(flow, P.seq(RELU, TANH)) == []
    (match,) = P.find(flow, P.seq(P.op(nn.ReLU, outside_uses=True), TANH))
    assert match.outputs == ["tanh", "relu"]


def test_an_open_input_from_inside_must_be_allowed():
    flow = FlowBuilder(nn.ReLU()).also(nn.Tanh()).build()
    assert found(flow, P.seq(RELU, TANH, P.op(torch.add))) == []
    assert found(flow, P.graph(lambda x, y: P.op(torch.add)(TANH(RELU(x)), y))) == []
    lenient = P.op(torch.add, inside_inputs=True)
    for pattern in (P.seq(RELU, TANH, lenient), P.graph(lambda x, y: lenient(TANH(RELU(x)), y))):
        assert [(len(x.nodes), x.inputs) for x in P.find(flow, pattern)] == [(3, {0: "x"})]


def test_predicates_on_shapes_use_declared_inputs_or_an_example():
    widens = P.op(nn.Linear, shapes=lambda ins, outs: outs[0].shape[-1] > ins[0].shape[-1])
    layers = nn.Linear(2, 4), nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3))
    expected = [["linear"], ["sequential.1"]]
    assert found(chain(*layers, shape=(None, 2)), widens) == expected
    assert found(chain(*layers), widens, example=torch.ones(1, 2)) == expected
    assert found(chain(*layers), widens) == []


def test_it_looks_inside_flows_sequentials_and_branches():
    shared = chain(nn.ReLU())
    switch = routed(0, {"code": nn.ReLU(), "b": shared, "c": nn.Sequential(nn.Tanh(), nn.ReLU())})
    flow = FlowBuilder(nn.ReLU()).through(switch).loop(nn.ReLU(), times=2).through(shared).build()
    inside = "switch.branches.code switch.branches.b.relu switch.branches.c.1 loop.body"
    assert found(flow, RELU) == [[path] for path in ("relu", *inside.split())]
    assert found(flow, RELU, nested=False) == [["relu"]]
    assert found(ResNet18(), P.op(torch.add, torch.mean)) == []
    assert (
        len(
            found(
                ResNet18(),
                P.op(torch.add, torch.mean),
                trace=True,
                example=torch.ones(2, 3, 32, 32),
            )
        )
        == 8 + 1
    )


@pytest.mark.parametrize(
    ("pattern", "node", "reason"),
    [
        (P.seq(LINEAR, RELU), "relu", "The pattern matches at 'relu'"),
        (P.seq(LINEAR, TANH), "linear", "After 'linear': 'relu' is ReLU, where.*needs Tanh"),
        (P.seq(TANH, RELU), "relu", "After 'relu': 'linear' is Linear"),
        (P.seq(RELU, TANH), "relu", "'relu' is also used by 'add'.*outside_uses"),
        (P.seq(RELU, P.optional(LINEAR), TANH), "relu", "'relu' is also used by 'add'"),
        (P.seq(LINEAR, P.optional(TANH), LINEAR), "linear", "needs Tanh or Linear"),
        (P.op(where=lambda x: False), "add", "'add' fails `where`"),
        (P.op(shapes=lambda *_: True), "add", "not known.*example="),
        (P.graph(lambda x: P.op(torch.add)(x)), "add", "2 positional inputs"),
        (P.graph(lambda x: P.op(torch.add)(x, x)), "add", "'add' has 'relu' where.*ties 'tanh'"),
        (P.any_of(P.seq(LINEAR, RELU), RELU, P.seq(TANH, P.op())), "linear", "matches"),
        (P.seq(P.op(outside_uses=True), P.op(nn.ReLU, nn.Tanh)), "tanh", "overlap <match 'linear'"),
    ],
)
def test_explain_says_what_stopped_the_best_try(pattern, node, reason):
    flow = FlowBuilder(nn.Linear(1, 1)).through(nn.ReLU()).also(nn.Tanh()).build()
    assert re.search(reason, P.explain(flow, pattern, node))


def test_a_pattern_that_fits_in_too_many_ways_is_refused():
    builder = FlowBuilder()
    for _ in range(40):
        builder.fork(nn.ReLU())
    any_heads = P.repeat(P.graph(lambda x: (x, RELU(x))), ports={0: 0})
    with pytest.raises(FlowError, match="too many ways"):
        P.find(builder.build(), any_heads)


@pytest.mark.parametrize("commutative", [False, True])
def test_a_lenient_repeat_over_residual_blocks_stays_within_the_limit(commutative):
    builder = FlowBuilder(nn.ReLU())
    for _ in range(80):
        builder.also(nn.Tanh())
    matches = found(builder.build(), P.repeat(P.op(outside_uses=True, commutative=commutative)))
    assert sum(map(len, matches)) == 161


def test_like_inputs_of_a_commutative_op_are_tried_in_one_order():
    flow = FlowBuilder().split(*[nn.ReLU()] * 9).merge("add").build()
    join = P.op(torch.add, commutative=True)
    assert len(found(flow, P.graph(lambda x: join(*[P.op(nn.ReLU)(x) for _ in range(9)])))[0]) == 10


def nested(depth):
    pattern = RELU
    for _ in range(depth):
        pattern = P.seq(pattern)


NAMED, PAIR = P.op(name="a"), P.graph(lambda x: (RELU(x), TANH(x)))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: P.repeat(RELU, at_least=3, at_most=2), "Swap the bounds"),
        (lambda: P.repeat(RELU, at_least=-1), "at_least is -1"),
        (lambda: P.repeat(P.optional(RELU)), "can be empty"),
        (lambda: P.repeat(P.any_of(RELU, P.repeat(TANH, 0))), "can be empty"),
        (lambda: P.repeat(RELU, ports={1: 0}), "no output port 1"),
        (lambda: P.repeat(PAIR, ports={0: "y"}), "no input port 'y'"),
        (lambda: P.repeat(PAIR, ports={0: 0, 1: 0}), "two outputs"),
        (lambda: P.optional(PAIR), "would have no value"),
        (lambda: P.graph(lambda x: PAIR(x)[2]), "no output port 2"),
        (lambda: P.graph(lambda x: PAIR(x, x)), "no input port 1"),
        (lambda: P.graph(lambda x, y: RELU(x)), "depends on its input 'y'"),
        (lambda: P.graph(lambda x: RELU), "must return what"),
        (lambda: P.graph(lambda x: RELU(3)), "is an int"),
        (lambda: P.seq(NAMED, NAMED), "'a' is used twice"),
        (lambda: P.graph(lambda x: NAMED(P.optional(NAMED)(x))), "'a' is used twice"),
        (lambda: P.any_of(RELU, PAIR), "same ports"),
        (lambda: P.graph(lambda x: (TANH(x), RELU(x))[1]), "none of its outputs depends on"),
        (lambda: P.op([]), "is empty"),
        (lambda: P.seq(), "at least one"),
        (lambda: P.seq(nn.ReLU), r"op\(ReLU\)"),
        (lambda: P.op(nn.ReLU()), "module class"),
        (lambda: P.op(where=True), "`where` holds a bool"),
        (lambda: nested(64), "nested more than 64"),
        (lambda: P.find(abs, RELU), "Pass a Flow"),
        (lambda: P.find(chain(abs), NAMED)[0]["b"], "No op captures 'b'"),
        (lambda: P.explain(chain(abs), RELU, "ab"), "Did you mean 'abs'"),
    ],
)
def test_a_mistake_fails_where_it_is_written(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()
