"""Tensors inside a constant or a default are saved, moved and copied as any buffer is."""

import collections
import copy
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from flowroute import FlowBuilder, FlowError, capture, shapes

Pair = collections.namedtuple("Pair", ["a", "b"])
CONTAINERS = {
    "tuple": lambda: (torch.randn(4), 2),
    "named tuple": lambda: Pair(None, torch.randn(4)),
    "nested": lambda: {"x.y": [torch.randn(4), 3], "x_y": (torch.randn(4),), 5: "text"},
}


def add_all(x, c):
    return x + sum(leaf for leaf in tree_leaves(c) if isinstance(leaf, torch.Tensor | int))


def as_constant(value):
    return FlowBuilder().input("x").constant("c", value).through(add_all).using("c").build()


def as_default(value):
    return FlowBuilder().input("x").input("c", default=value).through(add_all).using("c").build()


def by_an_edit(value):
    flow = FlowBuilder().input("x").build()
    with flow.edit() as g:
        g.add_constant("c", value)
        g.add("total", add_all)
        g.connect("x", "total")
        g.connect("c", "total:c")
        g.set_result("total")
    return flow


@pytest.mark.parametrize("build", [as_constant, as_default, by_an_edit])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_they_are_saved_converted_and_out_of_the_callers_reach(kind, build):
    value, x = CONTAINERS[kind](), torch.zeros(4)
    saved, loaded, expected = build(value), build(CONTAINERS[kind]()), add_all(x, value)
    for leaf in tree_leaves(value):
        leaf.zero_() if isinstance(leaf, torch.Tensor) else None
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(x), expected)
    assert_close(copy.deepcopy(loaded).double()(x), expected.double(), rtol=0, atol=1e-6)
    assert_close(torch.compile(loaded, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(torch.export.export(loaded, (x,)).module()(x), expected)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_node_and_a_watcher_get_the_container_itself(kind):
    value = CONTAINERS[kind]()
    flow = FlowBuilder().input("x").constant("c", value).at("c").through(copy.copy).build()
    with capture(flow, "c") as seen:
        out = flow(torch.ones(1))
    for found in (out, seen["c"], flow(torch.ones(1))):
        assert (type(found), repr(found)) == (type(value), repr(value))
    assert shapes(as_constant(value), torch.ones(4))["add_all"].shape == (4,)


def test_the_attribute_can_be_read_and_assigned():
    flow = as_constant((torch.ones(4), 2))
    assert (len(flow.c), flow.c[1], next(iter(flow.c)).tolist()) == (2, 2, [1] * 4)
    flow.c = {"new": torch.full((4,), 5.0)}
    assert (list(flow.state_dict()), flow(torch.zeros(4)).tolist()) == (["c.item_new"], [5] * 4)


def test_a_dict_loads_by_key():
    saved = as_constant({"a": torch.ones(4), "b": torch.zeros(4)})
    loaded = as_constant({"b": torch.randn(4), "a": torch.randn(4)})
    loaded.load_state_dict(saved.state_dict())
    assert loaded.c["a"].tolist() == [1] * 4


@dataclasses.dataclass
class Tables:
    cos: object


@pytest.mark.parametrize("build", [as_constant, as_default])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((nn.Parameter(torch.ones(4)),), "would not be trained"),
        ([nn.Linear(4, 4)], "would not be trained"),
        (Tables(torch.ones(4)), "would not be saved"),
        ((types.SimpleNamespace(cos=[torch.ones(4)]),), "would not be saved"),
    ],
)
def test_tensors_that_would_be_lost_are_refused(build, value, message):
    with pytest.raises(FlowError, match=message):
        build(value)
    assert not build(Tables(3)).state_dict()


def test_keys_that_give_one_name_load_by_key_too():
    saved = as_constant({-1: torch.ones(4), 1: torch.zeros(4)})
    loaded = as_constant({1: torch.randn(4), -1: torch.randn(4)})
    loaded.load_state_dict(saved.state_dict())
    assert {key: x[0].item() for key, x in loaded.c.items()} == {-1: 1, 1: 0}


def test_to_empty_keeps_their_values_and_those_that_had_none_must_be_loaded():
    flow = as_constant(Pair(torch.full((4,), 7.0), 0)).to_empty(device="cpu")
    flow.load_state_dict({})
    assert flow.c.a.tolist() == [7] * 4
    with pytest.raises(RuntimeError, match="Missing key.*c.item_a"):
        flow.to("meta").to_empty(device="cpu").load_state_dict({})
