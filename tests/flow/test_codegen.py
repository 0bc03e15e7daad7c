import gc
import linecache
import pickle
import traceback
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from flowroute import FlowBuilder


def term(label):
    """A node whose result spells out all that it was given."""
    return lambda *args, **kwargs: hash((label, args, tuple(kwargs.items())))


@given(st.data())
def test_random_flows_equal_their_verbs_applied_by_hand(data):
    builder, values, stream = FlowBuilder().input("x").input("v0"), {"x": 1, "v0": 2}, 1
    for step in range(data.draw(st.integers(0, 12))):
        name, f = f"n{step}", term(step)
        ports = data.draw(st.lists(st.sampled_from(sorted(values)), min_size=2, max_size=3))
        verb = data.draw(
            st.sampled_from(["through", "parts", "also", "fork", "merge", "at", "own"])
        )
        extra = values[ports[0]]
        if verb == "through":
            builder.through(f, name=name).using(key=ports[0])
            values[name] = stream = f(stream, key=extra)
        elif verb == "parts":
            builder.through(lambda x, f=f: (f(x), f(x, x)), name=name, outputs=("a", "b"))
            values |= {name: f(stream), f"{name}:b": f(stream, stream)}
            stream = values[name]
        elif verb == "also":
            builder.also(f, name=name).using(v0=ports[0]).tag(f"sum{step}")
            values[name] = f(stream, v0=extra)
            values[f"sum{step}"] = stream = values[name] + stream
        elif verb == "fork":
            builder.fork(f, name=name)
            values[name] = f(stream)
        elif verb == "merge":
            builder.at(*ports).merge(f, name=name)
            values[name] = stream = f(*(values[port] for port in ports))
        elif verb == "at":
            builder.at(ports[0])
            stream = extra
        else:
            builder.constant(name, step)
            values[name] = step
    outputs = data.draw(st.lists(st.sampled_from(sorted(values)), unique=True, max_size=3))
    outputs += [] if not outputs else ["end"]  # the last result must go somewhere
    builder.tag("end")
    values["end"] = stream
    for port in outputs:
        builder.output(port, port)
    assert builder.build()(1, 2) == ({port: values[port] for port in outputs} or stream)


class Sly(str):
    def __repr__(self):
        return "1 / 0"


AWKWARD = ["'", '"""', "\\", "a\nb", "\r", "{0}", "']); raise SystemExit #", "\0", "\u2028", "名"]


@given(st.sampled_from([*AWKWARD, Sly("sly")]) | st.text(st.characters(exclude_characters=".:")))
def test_any_name_stays_text(text):
    node, value, part = (type(text)(f"{text}{suffix}") for suffix in ("!n", "!v", "!p"))
    flow = (
        FlowBuilder()
        .constant(value, 5)
        .through(lambda x, /, **kwargs: {part: (x, kwargs)}, name=node, outputs=(part,))
        .using(value)
        .output(part, f"{node}:{part}")
        .build()
    )
    assert flow(1) == {part: (1, {value: 5})}
    assert len(flow.code.splitlines()) == 5


@pytest.mark.parametrize("name", ["nodes", "v0", "getattr", "inputs", "check_input", "unpack"])
def test_an_input_may_have_a_name_that_the_code_would_use(name):
    builder = FlowBuilder().input(name, shape=()).input(f"{name}_", default=3).constant("c", 4)
    builder.through(lambda x, y, c: (x + y + c,), outputs=("sum",)).using(y=f"{name}_", c="c")
    assert builder.build()(torch.tensor(1)) == 8


def test_a_value_is_freed_after_its_last_use():
    references, alive = [], []

    def node(x, **_):
        alive.append([number for number, ref in enumerate(references) if ref() is not None])
        result = x + 1
        references.append(weakref.ref(result))
        return result

    builder = FlowBuilder(node).tag("kept").through(node).fork(node).through(node)
    builder.through(node).using("kept").through(node).build()(torch.ones(1))
    assert alive == [[], [0], [0, 1], [0, 1], [0, 3], [4]]


def test_a_modules_error_keeps_its_type_and_shows_the_node_and_the_code():
    inner = FlowBuilder(nn.ReLU()).through(nn.Linear(5, 2), name="head").build()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        FlowBuilder(nn.Tanh()).through(inner, name="block").build()(torch.ones(1, 3))
    assert caught.value.__notes__ == ["Raised in node 'head'.", "Raised in node 'block'."]
    assert "nodes['head']" in "".join(traceback.format_exception(caught.value))


def test_the_source_of_a_deleted_flow_is_forgotten():
    gc.collect()
    before = set(linecache.cache)
    flow = FlowBuilder().through(abs, name="seen nowhere else").build()
    (filename,) = set(linecache.cache) - before
    del flow
    assert filename not in linecache.cache


def test_ten_thousand_nodes_meet_no_recursion_limit():
    builder = FlowBuilder()
    for _ in range(5_000):
        builder.also(bool)
    flow = pickle.loads(pickle.dumps(builder.build()))
    assert len(flow.graph.topological_order()) == 10_000
    assert flow(1) == 5_001


def test_a_split_can_be_thousands_wide():
    assert FlowBuilder().split(*[abs] * 3_000).merge("add").build()(-1) == 3_000
