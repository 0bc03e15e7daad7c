import copy
import functools
import operator

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Flow, FlowBuilder, FlowError
from flowroute.flow.names import snake_case
from flowroute.routers import InputRouter

from ..helpers import linears


def test_a_flow_computes_what_its_verbs_say(device):
    first, text, image, main, head = linears(5)
    flow = (
        FlowBuilder(first)
        .tag("features")
        .input("domain")
        .switch(InputRouter("domain"), {"text": text, "image": image}, name="adapt")
        .using("domain")
        .also(main)
        .through(head, name="head")
        .build()
        .to(device)
    )
    x, domain = torch.randn(3, 4, device=device), torch.tensor([1, 0, 1], device=device)
    adapted = torch.where(domain[:, None] == 0, text(first(x)), image(first(x)))
    assert_close(flow(x, domain=domain), head(main(adapted) + adapted))
    assert_close(flow(x, domain), flow(domain=domain, x=x))
    assert [key for key in flow.state_dict() if key.endswith("weight")] == [
        "linear.weight",
        "adapt.branches.text.weight",
        "adapt.branches.image.weight",
        "linear_1.weight",
        "head.weight",
    ]


@pytest.mark.parametrize(
    ("how", "options", "expected"),
    [
        ("add", {}, lambda a, b, c: a + b + c),
        ("mean", {}, lambda a, b, c: (a + b + c) / 3),
        ("mul", {}, lambda a, b, c: a * b * c),
        ("cat", {}, lambda *paths: torch.cat(paths, -1)),
        ("cat", {"dim": 0}, lambda *paths: torch.cat(paths, 0)),
        ("stack", {"dim": 1}, lambda *paths: torch.stack(paths, 1)),
        (torch.addcmul, {}, lambda a, b, c: a + b * c),
    ],
)
def test_split_paths_merge(device, how, options, expected):
    x = torch.randn(2, 3, device=device)
    flow = FlowBuilder().split(torch.sin, nn.Identity(), nn.ReLU()).merge(how, **options).build()
    assert_close(flow(x), expected(x.sin(), x, x.relu()))


def test_at_moves_the_stream_and_opens_paths():
    builder = FlowBuilder(operator.neg).tag("minus").at("x").through(lambda x: x * 10, name="big")
    assert builder.at("big", "minus", "x").merge(lambda *paths: paths).build()(2) == (20, -2, 2)


def test_also_takes_a_skip_and_names_and_feeds_main():
    builder = FlowBuilder().input("x").input("gain")
    flow = builder.also(lambda x, gain: x * gain, skip=abs, name="main").using("gain").build()
    assert flow(-2, 10) == -18
    assert list(flow.graph.nodes) == ["main", "abs", "add"]


def test_a_fork_runs_beside_the_stream_and_outputs_come_by_name():
    seen = []
    builder = FlowBuilder(abs).fork(operator.neg, name="aux").fork(seen.append)
    flow = builder.through(lambda x: x + 1).output("main").output("aux", "aux").build()
    assert list(flow(-2).items()) == [("main", 3), ("aux", -2)]
    assert seen == [2]


def test_recurrent_state_goes_in_and_out_by_ports(device):
    gru = nn.GRU(3, 5, batch_first=True, device=device)
    flow = (
        FlowBuilder()
        .input("x")
        .input("state", default=None)
        .through(gru, outputs=("seq", "state"))
        .using(hx="state")
        .output("seq")
        .output("state", "gru:state")
        .build()
    )
    x = torch.randn(2, 6, 3, device=device)
    first = flow(x[:, :4])
    assert_close(torch.cat([first["seq"], flow(x[:, 4:], first["state"])["seq"]], 1), gru(x)[0])


@pytest.mark.parametrize(
    "node",
    [
        lambda x: {"extra": 0, "values": x.max(0)[0], "indices": x.max(0)[1]},
        lambda x: x.max(0),
        lambda x: [x.max(0)[1], x.max(0)[0]],
    ],
    ids=["dict", "named tuple", "list"],
)
def test_outputs_are_taken_by_name_where_the_result_has_names(node):
    builder = FlowBuilder().through(node, name="best", outputs=("indices", "values"))
    flow = builder.through(lambda x, values: (int(x), int(values))).using("best:values").build()
    assert flow(torch.tensor([3, 9, 4])) == (1, 9)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (lambda x: x, "the result is a Tensor"),
        (lambda x: (x, x, x), "has length 3"),
        (lambda x: {"a": x}, "no key 'b'"),
    ],
)
def test_a_result_that_does_not_fit_its_outputs_is_refused(node, words):
    with pytest.raises(FlowError, match=f"In node 'parts': .*{words}"):
        FlowBuilder().through(node, name="parts", outputs=("a", "b")).build()(torch.ones(2))


def test_a_mistyped_field_does_not_fall_back_to_positions():
    flow = FlowBuilder().through(lambda x: x.max(0), outputs=("indices", "value")).build()
    with pytest.raises(FlowError, match="fields are"):
        flow(torch.ones(2))


def test_a_partial_of_a_module_brings_its_weights_and_its_signature():
    attention = nn.MultiheadAttention(2, 1)
    builder = FlowBuilder(functools.partial(attention, need_weights=False))
    with pytest.raises(FlowError, match="accepts no keyword 'keys'"):
        builder.using(keys="x")
    flow = builder.using(key="x", value="x").build()
    assert list(flow.parameters()) == list(attention.parameters())
    assert flow(torch.ones(3, 2))[1] is None


def test_adding_tuples_is_refused_rather_than_concatenating_them():
    with pytest.raises(FlowError, match="In node 'add': Path 0 is a tuple"):
        FlowBuilder().also(nn.Identity()).build()((torch.ones(2),))


def test_parameters_and_constants_belong_to_the_flow(device):
    start = torch.full((2,), 2.0)
    flow = (
        FlowBuilder(lambda x, w, frozen, c, n: x * w * frozen + c + n)
        .parameter("w", start)
        .parameter("frozen", start, trainable=False)
        .constant("c", start)
        .constant("n", 10)
        .using("w", "frozen", "c", "n")
        .build()
        .to(device, torch.float64)
    )
    start.zero_()
    out = flow(torch.ones(2, dtype=torch.float64, device=device))
    out.sum().backward()
    assert out.tolist() == [16, 16]
    assert (flow.w.grad.tolist(), flow.frozen.grad) == ([2, 2], None)
    assert {k: v.dtype for k, v in flow.state_dict().items()} == dict.fromkeys(
        ["w", "frozen", "c"], torch.float64
    )


def test_a_parameter_keeps_its_identity_and_can_start_the_stream():
    shared = nn.Parameter(torch.ones(2))
    flow = FlowBuilder().parameter("query", shared).at("query").through(torch.neg).build()
    assert flow.query is shared
    assert flow().tolist() == [-1, -1]


def test_a_copied_builder_goes_its_own_way_and_a_built_flow_stays_as_it_is():
    trunk = FlowBuilder(nn.Linear(2, 2))
    before = trunk.build()
    left, right = copy.copy(trunk).through(nn.ReLU()), trunk.through(torch.neg).through(nn.ReLU())
    flows, x = [before, left.build(), right.build()], torch.randn(5, 2)
    y = before.linear(x)
    assert_close([flow(x) for flow in flows], [y, y.relu(), (-y).relu()])
    assert [list(f.graph.nodes) for f in flows[1:]] == [
        ["linear", "relu"],
        ["linear", "neg", "relu"],
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "LayerNorm": "layer_norm",
        "ReLU": "relu",
        "ReLU6": "relu6",
        "PReLU": "prelu",
        "LeakyReLU": "leaky_relu",
        "SiLU": "silu",
        "GELU": "gelu",
        "MoE": "moe",
        "SoftMoE": "soft_moe",
        "MoELayer": "moe_layer",
        "MyModel": "my_model",
        "GroupedMLP": "grouped_mlp",
        "LSTMCell": "lstm_cell",
        "TopKRouter": "top_k_router",
        "BatchNorm1d": "batch_norm1d",
        "Conv1D": "conv1d",
        "Conv2dNormActivation": "conv2d_norm_activation",
        "GPT2Block": "gpt2_block",
        "log1p": "log1p",
        "stage_2": "stage_2",
        "_private_helper": "private_helper",
        "<lambda>": "lambda",
        "Größe": "größe",
    }.items(),
)
def test_snake_case_is_a_stored_format(name, expected):
    assert snake_case(name) == expected


def test_default_names_get_a_suffix_on_repeats_and_where_they_are_taken():
    builder = FlowBuilder(nn.ReLU()).tag("relu_1").through(torch.relu).through(float)
    builder.through(functools.partial(torch.softmax, dim=0)).through(torch.compile(nn.Tanh()))
    builder.through(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)))
    names = list(builder.build().graph.nodes)
    assert names == ["relu", "relu_2", "float_1", "softmax", "tanh", "linear"]


def test_names_that_are_no_attributes_may_be_those_of_nn_module():
    flow = FlowBuilder().input("graph").tag("code").output("train").build()
    assert flow(graph=1) == {"train": 1}


def takes_y(x, y=None):
    return x


ONE_STREAM = "needs one stream, but 2 parallel paths are open"
MISTAKES = [
    (lambda b: b.at("featurs"), "no port 'featurs'. Did you mean 'features'?"),
    (lambda b: b.at("state"), "Did you mean 'a_long_node_name:state'?"),
    (lambda b: b.at("features", "???"), "Use one of 'x', "),
    (lambda b: b.at(), "got no port"),
    (lambda b: b.using(y="featurs"), "Did you mean 'features'?"),
    (lambda b: b.using(y="x", z="x"), "accepts no keyword 'z'"),
    (lambda b: b.using("x"), "accepts no keyword 'x'"),
    (lambda b: b.using(y="takes_y"), "comes from its own result"),
    (lambda b: b.using(), "got no port"),
    (lambda b: b.output("y", "featurs"), "Did you mean 'features'?"),
    (lambda b: b.tag("features"), "'features' is used twice"),
    (lambda b: b.input("features"), "'features' is used twice"),
    (lambda b: b.constant("x", 1), "'x' is used twice"),
    (lambda b: b.through(abs, name="takes_y"), "'takes_y' is used twice"),
    (lambda b: b.through(abs, name="forward"), "'forward' is taken by nn.Module"),
    (lambda b: b.through(abs, name="training"), "'training' is taken by nn.Module"),
    (lambda b: b.fork(abs, name="edit"), "'edit' is taken"),
    (lambda b: b.parameter("to", torch.ones(1)), "'to' is taken by nn.Module"),
    (lambda b: b.through(abs, name="a.b"), "can't name a node"),
    (lambda b: b.through(abs, name=""), "can't name a node"),
    (lambda b: b.tag("a:b"), "can't name a tag"),
    (lambda b: b.through(abs, outputs="ab"), "Pass a tuple of names"),
    (lambda b: b.through(abs, outputs=("a", "a")), "used twice in `outputs`"),
    (lambda b: b.through(nn.ReLU), "is the class ReLU. Pass an instance"),
    (lambda b: b.through(FlowBuilder()), "is a FlowBuilder"),
    (lambda b: b.also(abs, skip=3), "The skip of .also() is an int"),
    (lambda b: b.through(nn.ModuleList()), "is a ModuleList"),
    (lambda b: b.switch(abs, [abs, abs], rowdims=2), "Did you mean 'row_dims'?"),
    (lambda b: b.split(abs), "at least two modules"),
    (lambda b: b.split(abs, None), "Path 1 of .split() is None"),
    (lambda b: b.merge("add"), "no parallel paths to join"),
    (lambda b: b.switch(abs, [abs, abs], name="features"), "used twice"),
    (lambda b: b.input("not valid"), "Python identifier"),
    (lambda b: b.input("class"), "Python identifier"),
    (lambda b: b.input("self"), "Python identifier"),
    (lambda b: b.input("\N{LATIN SMALL LIGATURE FI}"), "Python identifier"),
    (lambda b: b.input("y", shape=(-1, 3)), "None for a free dimension"),
    (lambda b: b.input("y", dtype="float32"), "dtype of input 'y'"),
    (lambda b: b.input("y", shape=(2,), default=torch.ones(3)), "has shape (3,)"),
    (lambda b: b.input("y", default=nn.Parameter(torch.ones(1))), "would not be trained"),
    (lambda b: b.parameter("p", 1.0), "is a float"),
    (lambda b: b.parameter("p", torch.arange(2)), "can't be trained"),
    (lambda b: b.parameter("p", nn.Parameter(torch.ones(1)), trainable=False), "Freeze it"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_refused_at_once_and_leaves_the_builder_as_it_was(mistake, words):
    def start():
        builder = FlowBuilder().through(divmod, name="a_long_node_name", outputs=("seq", "state"))
        return builder.tag("features").through(takes_y)

    def finish(builder):
        flow = builder.using(y="features").also(abs).input("y").build()
        return flow.code, list(flow.state_dict()), [name for name, _ in flow.named_modules()]

    builder = start()
    with pytest.raises(FlowError) as caught:
        mistake(builder)
    assert words in str(caught.value)
    assert finish(builder) == finish(start())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda b: b.through(abs), ONE_STREAM),
        (lambda b: b.tag("t"), ONE_STREAM),
        (lambda b: b.also(abs), ONE_STREAM),
        (lambda b: b.split(abs, abs), ONE_STREAM),
        (lambda b: b.fork(abs), ONE_STREAM),
        (lambda b: b.switch(abs, [abs, abs]), ONE_STREAM),
        (lambda b: b.output("y"), ONE_STREAM),
        (lambda b: b.build(), ONE_STREAM),
        (lambda b: b.merge("concat"), "Did you mean 'cat'"),
        (lambda b: b.merge(nn.ReLU()), "can't take 2 paths"),
    ],
)
def test_a_mistake_after_a_split_leaves_the_paths_open(mistake, words):
    builder = FlowBuilder().split(abs, operator.neg)
    with pytest.raises(FlowError, match=words):
        mistake(builder)
    assert builder.merge("mul").build()(3) == -9


def test_a_failed_first_verb_implies_no_input():
    builder = FlowBuilder()
    with pytest.raises(FlowError):
        builder.through(abs, name="forward")
    assert builder.input("y").through(abs).build()(y=-1) == 1


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: FlowBuilder().build(), "nothing to return"),
        (lambda: FlowBuilder().input("m").using("m"), "there is none"),
        (lambda: FlowBuilder().constant("x", 1).through(abs), "needs a stream"),
        (lambda: FlowBuilder(takes_y).using(y="x").using(y="x"), "gets 'y' twice"),
        (lambda: FlowBuilder().also(takes_y).using(y="add"), "its own result"),
        (lambda: FlowBuilder(abs).output("y").output("y"), "'y' is used twice"),
        (lambda: FlowBuilder().switch(takes_y, linears(2)).using(m="x"), "'switch' accepts no"),
        (lambda: Flow(nn.ReLU()), "Pass a FlowBuilder"),
    ],
)
def test_other_mistakes_are_refused(mistake, words):
    with pytest.raises(FlowError, match=words):
        mistake()


def test_a_chain_whose_last_result_goes_nowhere_is_refused():
    builder = FlowBuilder(nn.Tanh()).output("features").through(torch.neg, name="head")
    with pytest.raises(FlowError, match="'head' goes nowhere.*output"):
        builder.build()
    assert list(builder.output("logits").build()(torch.ones(1))) == ["features", "logits"]
    forked = FlowBuilder(nn.Tanh()).fork(torch.neg, name="side").output("y", "side").fork(abs)
    assert list(forked.build()(torch.ones(1))) == ["y"]
