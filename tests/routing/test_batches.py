"""Dataclasses, mappings, NumPy arrays and lists of strings are split by row, as tensors are."""

import collections
import dataclasses
import random
import subprocess
import sys
import types
from collections.abc import Mapping
from typing import Generic, TypeVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import SUPPORTED_NODES

import flowroute
from flowroute import Cascade, FlowBuilder, FlowError, Loop, Routing, Switch, record, replay
from flowroute.routers import InputRouter, LearnedHalting
from flowroute.routing import columns, objects

from ..helpers import Spy, linears, python_calls, routed

np = pytest.importorskip("numpy")

T = TypeVar("T")
MIXED = torch.tensor([1, 0, 0, 1])


@dataclasses.dataclass(eq=False)
class Batch:
    x: torch.Tensor
    text: object = None
    ids: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    text: list
    ids: object


@dataclasses.dataclass
class Typed(Batch, Generic[T]):
    pass


class ReadOnly(Mapping):
    def __init__(self, source, **items):
        self.source, self._keys, self._values = source, list(items), list(items.values())

    def __getitem__(self, key):
        return dict(zip(self._keys, self._values, strict=True))[key]

    def __iter__(self):
        return iter(self._keys)

    def __len__(self):
        return len(self._keys)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Ordered(collections.OrderedDict):
    pass


class Defaulting(collections.defaultdict):
    pass


KINDS = {
    "dataclass": Batch,
    "frozen with slots": Frozen,
    "generic": Typed[int],
    "dict": dict,
    "UserDict": collections.UserDict,
    "ChainMap": lambda **items: collections.ChainMap(items),
    "proxy": lambda **items: types.MappingProxyType(items),
    "own mapping": lambda **items: ReadOnly("disk", **items),
    "own __dict__": Dotted,
    "OrderedDict": Ordered,
    "defaultdict": lambda **items: Defaulting(list, items),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def batch_of(n, make=Batch):
    """Each field tells its row."""
    x = torch.arange(n, dtype=torch.float32)[:, None].repeat(1, 4)
    return make(x=x, text=[f"row {i}" for i in range(n)], ids=np.arange(n))


def fields(batch):
    names = ("x", "text", "ids")
    return [batch[name] if isinstance(batch, Mapping) else getattr(batch, name) for name in names]


def changing(function, make=Batch):
    """A part that applies `function` to x, and checks that the other fields have the same rows."""

    def part(batch):
        x, text, ids = fields(batch)
        assert type(batch) is type(batch_of(1, make))
        assert text == [f"row {i}" for i in ids]
        assert len(x) == len(ids)
        return make(x=function(x), text=text, ids=ids)

    return part


def assert_batch(out, x, make=Batch):
    expected = batch_of(len(x), make)
    assert type(out) is type(expected)
    assert_close(fields(out)[0], x)
    assert fields(out)[1] == fields(expected)[1]
    np.testing.assert_array_equal(fields(out)[2], fields(expected)[2], strict=True)


@every_kind
def test_a_batch_gives_what_its_tensor_alone_would_in_values_and_gradients(make):
    draw, layers = random.Random(0), linears(3)
    for n, k, idle in [
        (0, 1, "run"),
        (1, 1, "zero"),
        (7, 1, "skip"),
        (5, 2, "run"),
        (6, 3, "zero"),
    ]:
        index = torch.tensor([draw.sample(range(3), k) for _ in range(n)]).reshape(n, k).long()
        keep = (torch.rand(n, k) < 0.6) | (torch.arange(k) == k - 1)
        routing = Routing(index, torch.rand(n, k), keep) if k > 1 else index[:, 0]
        batch = batch_of(n, make)
        x = fields(batch)[0].requires_grad_()
        out = routed(routing, [changing(layer, make) for layer in layers], idle=idle)(batch)
        expected = routed(routing, layers)(x)
        assert_batch(out, expected, make)
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (fields(out)[0], expected)))
    assert type(batch) is dict or type(batch) not in SUPPORTED_NODES


def is_large(batch):
    return fields(batch)[0][:, 0] > 3.5


def models(wrap):
    """Each kind of routed module, on what `wrap` makes of a function of tensors."""
    step, halve = wrap(lambda x: x + 1), wrap(lambda x: x / 2)
    large = is_large if wrap is changing else lambda x: x[:, 0] > 3.5
    return {
        "switch": Switch(large, [step, halve]),
        "until": Loop(step, until=large, max_steps=3),
        "while": Loop(halve, while_=large, max_steps=3),
        "cascade": Cascade([step] * 3, [wrap(torch.abs)] * 3, large, idle="run"),
        "gate": FlowBuilder().gate(lambda _: [0.25, 0.75], [step, halve]).build(),
    }


@pytest.mark.parametrize("kind", ["switch", "until", "while", "cascade", "gate"])
def test_each_routed_module_takes_a_batch_in_a_flow_with_records_replays_and_shapes(kind):
    flow, batch = FlowBuilder(models(changing)[kind]).build(), batch_of(6)
    expected = models(lambda function: function)[kind](batch.x)
    with record(flow) as rec:
        assert_batch(flow(batch), expected)
    for recorded in (rec, rec.choices()):
        with replay(flow, recorded):
            assert_batch(flow(batch), expected)
    assert [int(rec[path].counts.sum()) for path in rec] == [6] * (kind != "gate")
    result = repr(flowroute.shapes(flow, batch)).splitlines()[-1]
    assert flowroute.shapes(flow, batch)[flow.graph.topological_order()[0]].x.shape == (None, 4)
    assert "Batch(x=float32[*, 4], text=list, ids=ndarray)" in result
    assert "Batch(" in str(flowroute.summary(flow, batch))
    assert_batch(batch, batch_of(6).x)


def test_a_loops_states_and_learned_halting_keep_each_rows_labels():
    loop = models(changing)["until"]
    with record(loop, states=True) as rec:
        out = loop(batch_of(5))
    assert_batch(rec[""].states[0][-1], out.x)

    class Halting(LearnedHalting):
        def forward(self, batch):
            return super().forward(batch if isinstance(batch, torch.Tensor) else batch.x)

    until, batch = Halting(4), batch_of(9)
    loop = Loop(changing(torch.sin), until=until, max_steps=4)
    assert_batch(loop(batch), Loop(torch.sin, until=until, max_steps=4)(batch.x))
    with pytest.raises(FlowError, match="NumPy array of float64, but only tensors"):
        Loop(nn.Identity(), until=until, max_steps=4)(Batch(batch.x, ids=np.ones(9)))


@pytest.mark.parametrize(
    "column",
    [
        list("abcd"),
        tuple("abcd"),
        np.array(list("abcd")),
        np.eye(4)[::-1],
        np.array([{}, 1, "", 3]),
    ],
    ids=["list", "tuple", "strings", "floats", "objects"],
)
def test_a_column_may_be_the_stream_or_a_keyword(column):
    spy = Spy()
    switch = routed(MIXED, [spy, nn.Identity()])
    with record(switch) as rec:
        out = switch(column)
    with replay(switch, rec):
        assert repr(switch(column)) == repr(out) == repr(column)
    assert repr(spy.seen[0]) == repr(column[1:3])
    by_keyword = routed(MIXED, [lambda x, tag: tag] * 2, per_row=["tag"])
    assert repr(by_keyword(torch.ones(4), tag=column)) == repr(column)
    cascade = Cascade([abs] * 2, [lambda x, tag: (x, tag)] * 2, lambda o: o[0] > 0, per_row="tag")
    assert repr(cascade(MIXED, tag=column)[1]) == repr(column)


def test_strings_alone_go_through_a_loop_a_nested_idle_switch_and_an_empty_batch():
    def longer(texts):
        return [text + "!" for text in texts]

    loop = Loop(longer, while_=lambda texts: [len(text) < 3 for text in texts], max_steps=5)
    assert loop(["a", "abcd", "ab"]) == ["a!!", "abcd", "ab!"]
    inner = Switch(lambda texts: [len(text) % 2 for text in texts], [longer, list])
    assert Switch(lambda t: [0] * len(t), [list, inner], idle="run")(["a", "b"]) == ["a", "b"]
    assert inner([]) == []


def test_an_array_may_have_a_row_for_each_token_and_a_list_may_not():
    x, index = torch.randn(2, 2, 3), MIXED.reshape(2, 2)
    words = np.array([["a", "b"], ["c", "d"]])
    switch = routed(index, [lambda b: b, lambda b: (b[0], np.char.upper(b[1]))], row_dims=-1)
    assert switch((x, words))[1].tolist() == [["A", "b"], ["c", "D"]]
    with pytest.raises(FlowError, match=r"stream\[1\] has shape \(2,\)"):
        switch((x, ["a", "b"]))
    with pytest.raises(FlowError, match="Return a NumPy array in its place"):
        routed(index, [lambda x: ["a"] * len(x)] * 2, row_dims=2)(x)


@pytest.mark.parametrize("index", [MIXED, torch.zeros(4)])
def test_parts_that_work_in_place_leave_the_callers_batch_alone(index):
    def spoil(batch, tag):
        batch.x.zero_(), batch.text.reverse(), batch.ids.fill(0), tag.reverse()
        return batch.x

    def branch(batch, tag):
        assert tag == changing(abs)(batch).text
        return spoil(batch, tag)

    batch, tag = batch_of(4), batch_of(4).text
    Switch(lambda b, tag: (spoil(b, tag), index)[1], [branch] * 2, per_row="tag")(batch, tag=tag)
    assert_batch(batch, batch_of(4).x)
    assert tag == batch.text


def test_a_constructor_runs_once_and_no_attribute_is_lost():
    @dataclasses.dataclass
    class Shifted:
        x: torch.Tensor
        shift: dataclasses.InitVar[int]

        def __post_init__(self, shift):
            self.x, self.before = self.x + shift, self.x

    out = routed(MIXED, [nn.Identity()] * 2)({"a": [Shifted(torch.arange(4), 10)]})["a"][0]
    assert (out.x.tolist(), out.before.tolist()) == ([10, 11, 12, 13], [0, 1, 2, 3])
    same = routed(MIXED, [nn.Identity()] * 2)
    assert same(batch_of(4, KINDS["own mapping"])).source == "disk"
    assert same(batch_of(4, KINDS["defaultdict"])).default_factory is list
    dotted = same(batch_of(4, Dotted))
    assert dotted.x is dotted["x"]


def test_what_has_no_rows_or_is_not_split_stays_the_object_that_it_is():
    @dataclasses.dataclass
    class Config:
        size: int = 3

    config, log, looped = Config(), ["start"], Batch(torch.ones(2))
    looped.ids = looped

    def router(stream, log):
        log.append("routed")
        return int(stream[1] is config)

    switch = Switch(router, [abs, lambda stream, log: stream], whole=["log"])
    assert switch((looped, config), log=log)[0] is looped
    assert log == ["start", "routed"]


def test_a_tokenizers_batch_keeps_its_type_and_each_texts_encoding():
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="_")
    texts, spy = ["a", "b a", "b", "a a b"], Spy()
    switch = routed(MIXED, [spy, nn.Identity()])
    for kind in ("pt", "np"):
        batch = tokenizer(texts, padding=True, return_tensors=kind)
        out = switch(batch)
        assert type(out) is type(spy.seen[-1]) is transformers.BatchEncoding
        assert spy.seen[-1].tokens(0) == ["b", "a", "_"]
        assert out.input_ids.tolist() == batch.input_ids.tolist()
        assert [out.word_ids(i) for i in range(4)] == [batch.word_ids(i) for i in range(4)]
        assert out.n_sequences == 1
    assert switch(tokenizer(texts)).input_ids == [[1], [2, 1], [2], [1, 1, 2]]
    assert spy.seen[-1].tokens(0) == ["b", "a"]
    with pytest.raises(FlowError, match=r"Leave them out with dict\(batch\)"):
        routed(torch.zeros(4, 3), [abs] * 2, row_dims=2)(batch)
    images = transformers.BatchFeature({"pixels": torch.eye(4)}, skip_tensor_conversion=["name"])
    assert_close(switch(images).pixels, images.pixels)


X = torch.ones(4, 2)
TWICE = Routing(torch.tensor([[0, 1]] * 4))


def labels(label):
    return lambda x: (x, [label] * len(x))


@pytest.mark.parametrize(
    ("routing", "branches", "stream", "words"),
    [
        (MIXED, [abs] * 2, Batch(X, ["a"] * 3), r"4 rows, but stream.text has shape \(3,\)"),
        (MIXED, [abs] * 2, Batch(X, "train"), "stream.text is a str, which can't be split"),
        (MIXED, [abs] * 2, Batch(X, ["a", None] * 3), r"stream.text\[0\] is a str"),
        (MIXED, [abs] * 2, Batch(X, [list("abcd")] * 4), "might be a row or a column"),
        (MIXED, [abs] * 2, Batch(X, np.ma.ones(4)), "is a MaskedArray"),
        (MIXED, [abs] * 2, types.SimpleNamespace(x=X), "stream is a SimpleNamespace"),
        (MIXED, [lambda x: Batch(x, ["a"])] * 2, X, r"returned 1 row .* at output.text"),
        (MIXED, [Batch, lambda x: {"x": x}], X, r"Batch\(x=Tensor\[rows, 2\], text=None"),
        (MIXED, [lambda x: np.ones(2), lambda x: np.array(["a"] * 2)], X, "of float64 and"),
        (MIXED, [lambda x, s=s: ReadOnly(s, x=x) for s in "ab"], X, "source='a'.*source='b'"),
        (TWICE, [labels("a"), labels("b")], X, "entries for that row differ"),
        (Routing(MIXED, keep=MIXED > 0), [labels("a")] * 2, X, "No branch ran on row 1"),
        (Routing(MIXED, keep=MIXED > 1), [torch.Tensor.numpy] * 2, X, "No branch ran on row 0"),
        (Routing(MIXED, torch.ones(4)), [torch.Tensor.numpy] * 2, X, "only tensors can be weigh"),
        (Routing(MIXED * 0, torch.ones(4)), [torch.Tensor.numpy] * 2, X, "only tensors can be"),
    ],
)
def test_what_cannot_be_split_or_joined_is_named(routing, branches, stream, words):
    with pytest.raises(FlowError, match=words):
        routed(routing, branches)(stream)


def test_a_gate_refuses_labels_that_differ():
    flow = FlowBuilder().gate(lambda x: np.ones((4, 2)), [labels("a"), labels("b")]).build()
    with pytest.raises(FlowError, match="entries for that row differ"):
        flow(X)


@pytest.mark.parametrize(
    "until",
    [
        lambda out: out[:, 0] > 0,
        lambda out: (out[:, 0] > 0).tolist(),
        flowroute.routers.ThresholdHalting([0.5]),
    ],
)
def test_a_cascade_blames_a_stream_whose_rows_it_cannot_see(until):
    cascade = Cascade([lambda b: b.x, abs], [abs] * 2, until)
    with pytest.raises(FlowError, match="^The stream shows 1 row.* can't be split"):
        cascade(types.SimpleNamespace(x=X))


NAMED = {"keep": nn.Identity(), "flip": torch.neg}


@pytest.mark.parametrize(
    "answer",
    [
        ["flip", "keep", "keep", "flip"],
        ("flip", 0, np.int8(0), np.str_("flip")),
        [1, 0, 0, 1],
        [True, False, np.False_, np.True_],
        np.array(["flip", "keep", "keep", "flip"]),
        np.array(["flip", 0, 0, 1], dtype=object),
        np.array([1, 0, 0, 1], dtype=">u2")[::-1],
        np.array([[1.0], [0], [0], [1]], dtype=np.float32),
        np.array([True, False, False, True]),
    ],
    ids=repr,
)
def test_a_router_may_answer_with_a_list_or_an_array(answer):
    switch, x = Switch(InputRouter("to"), NAMED), torch.ones(4)
    with record(switch) as rec:
        assert switch(x, to=answer).tolist() == switch.run(x, answer).tolist() == [-1, 1, 1, -1]
    assert rec[""].routings[0].index.flatten().tolist() == MIXED.tolist()
    with replay(switch, rec):
        assert switch(x, to=["keep"] * 4).tolist() == [-1, 1, 1, -1]


@pytest.mark.parametrize(
    "answer", [np.True_, np.float32(1), np.str_("flip"), np.array(1), np.array("flip")], ids=repr
)
def test_a_numpy_scalar_chooses_for_the_whole_batch(answer):
    assert routed(answer, {"keep": abs, "flip": len})(torch.ones(3)) == 3


def test_tuples_of_names_choose_for_tokens_and_a_list_of_tensors_is_named():
    switch = Switch(InputRouter("to"), NAMED, row_dims=2)
    out = switch(torch.ones(2, 2), to=[("flip", "keep"), ("keep", "flip")])
    assert out.tolist() == [[-1, 1], [1, -1]]
    with pytest.raises(FlowError, match="holds a Tensor. Return one tensor"):
        Switch(lambda x: [row.argmax() for row in x], NAMED)(torch.eye(2))


def test_lists_choose_for_tokens_and_for_stacked_experts():
    names = [["flip", "keep"], ["keep", "flip"]]
    assert routed(names, NAMED, row_dims=2)(torch.ones(2, 2)).tolist() == [[-1, 1], [1, -1]]
    experts = flowroute.GroupedMLP(2, 3, 2)
    assert_close(routed(MIXED.tolist(), experts)(X), routed(MIXED, experts)(X))


def test_names_follow_the_branches_and_give_way_to_a_subclasss_own():
    flow = FlowBuilder().switch(InputRouter("to"), NAMED, name="s").input("to").using("to").build()
    assert flow.s.names == ["keep", "flip"]
    with flow.edit() as g:
        g.add_branch("s", torch.exp, name="grow")
    assert flow.s.names == ["keep", "flip", "grow"]
    assert flowroute.MoE(2, 3, 3).names == [0, 1, 2]
    flow.s.names = "mine"
    assert flow.s.names == "mine"


def test_a_dataclass_of_tensors_compiles():
    fullgraph = torch.__version__ >= "2.13"
    branches = [lambda b, config: Batch(b.x + config.x), lambda b: Batch(b.x / 2)]
    switch, batch = Switch(InputRouter("to"), branches, whole="config"), Batch(batch_of(4).x)
    keywords = {"to": MIXED.numpy(), "config": Frozen(1, "no rows", None)}
    out = torch.compile(switch, backend="eager", fullgraph=fullgraph)(batch, **keywords)
    assert type(out) is Batch
    assert_close(out.x, switch(batch, **keywords).x)


def test_strings_compile_with_graph_breaks_and_are_refused_in_one_graph():
    switch, x = Switch(lambda b: b[0] > 0, [lambda b: b, lambda b: (-b[0], b[1])]), MIXED.float()
    out = torch.compile(switch, backend="eager")((x, list("abcd")))
    assert (out[0].tolist(), out[1]) == ([-1, 0, 0, -1], list("abcd"))
    torch.compiler.reset()
    with pytest.raises(Exception, match="A graph can't route a NumPy array or a list by row"):
        torch.compile(switch, backend="eager", fullgraph=True)((x, list("abcd")))


def test_tensors_in_torchs_containers_never_reach_the_code_for_other_batches():
    stream = {"x": torch.randn(4, 2), "more": [MIXED, None]}
    modules = [
        routed(MIXED, [lambda s, m: s] * 2, per_row="m"),
        Loop(lambda s, m: s, until=lambda s: s["more"][0] > 0, max_steps=2, per_row="m"),
        FlowBuilder().gate(lambda s, m: X, [nn.Identity()] * 2).input("m").using("m").build(),
    ]
    with python_calls() as calls:
        for module in modules:
            module(stream, m=X)
    assert not {code.co_filename for code in calls} & {columns.__file__, objects.__file__}


def test_numpy_is_not_needed():
    script = (
        "import sys; sys.modules['numpy'] = None; import flowroute\n"
        "switch = flowroute.Switch(lambda texts: texts, {'a': list, 'b': list})\n"
        "assert switch(['b', 'a', 'b']) == ['b', 'a', 'b']"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], check=True)


VMAPPED = {
    "per row": lambda: Switch(lambda x: x[:, 0] > 0, linears(2)),
    "whole batch": lambda: Switch(lambda x: x.sum() > 0, linears(2)),
    "moe": lambda: flowroute.MoE(4, 6, 3),
    "zero experts": lambda: flowroute.MoE(4, 6, 3, zero_experts=1),
    "depths": lambda: flowroute.MixtureOfDepths(4, nn.Linear(4, 4), 0.5).eval(),
    "loop": lambda: Loop(torch.sin, until=lambda x: x.sum() > 0, max_steps=2),
    "cascade": lambda: Cascade(linears(2), linears(2), lambda x: x[:, 0] > 0),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("kind", VMAPPED)
def test_vmap_over_a_routing_is_refused_with_the_remedy(kind):
    flow = FlowBuilder(VMAPPED[kind]()).build()
    x = torch.randn(3, 2, 5, 4) if kind == "depths" else torch.randn(3, 5, 4)
    for function in (flow, torch.func.grad(lambda x: flow(x).sum())):
        with pytest.raises(FlowError, match="torch.vmap can't map .* as one batch"):
            torch.vmap(function)(x)


def test_vmap_works_if_all_inputs_share_the_routing():
    switch, x = routed(MIXED, linears(2)), torch.randn(3, 4, 4)
    assert_close(torch.vmap(switch)(x), torch.stack([switch(one) for one in x]))
