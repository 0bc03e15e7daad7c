"""Weights that were saved with the branches in another order don't load without a word."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, SoftMoE, Switch
from flowroute.routers import HashRouter, InputRouter, SoftmaxGate, TopKRouter


def named(names):
    return {name: nn.Identity() if name == "_" else nn.Linear(4, 4) for name in names}


KINDS = {
    "learned": lambda names: nn.Sequential(Switch(TopKRouter(4, 2), named(names))),
    "hash": lambda names: Switch(HashRouter(2), named(names)),
    "gate": lambda names: FlowBuilder().gate(SoftmaxGate(4, 2), named(names)).build(),
    "soft": lambda names: SoftMoE(4, named(names)),
}


@pytest.mark.parametrize("names", ["ab", "_a"])
@pytest.mark.parametrize("kind", KINDS)
def test_another_order_is_refused_before_the_switch_changes(kind, names):
    saved, loaded = KINDS[kind](names).state_dict(), KINDS[kind](names[::-1])
    before = copy.deepcopy(loaded.state_dict())
    with pytest.raises(FlowError, match="Build it in the saved order"):
        loaded.load_state_dict(saved)
    assert_close(loaded.state_dict(), before)
    KINDS[kind](names).load_state_dict(saved)


def test_the_order_of_the_keys_tells_for_a_state_dict_of_an_earlier_format():
    saved = KINDS["learned"]("ab").state_dict()
    del saved._metadata["0"]["branch_order"]
    with pytest.raises(FlowError, match=r"order \['a', 'b'\]"):
        KINDS["learned"]("ba").load_state_dict(saved)
    KINDS["learned"]("ab").load_state_dict(saved)


@pytest.mark.parametrize("reverse", [False, True])
def test_keys_that_a_file_format_has_rearranged_still_load(reverse):
    saved, loaded, x = KINDS["learned"]("ba"), KINDS["learned"]("ba"), torch.randn(5, 4)
    loaded.load_state_dict(dict(sorted(saved.state_dict().items(), reverse=reverse)))
    assert_close(loaded(x), saved(x))


def test_a_router_with_nothing_to_load_leaves_the_order_to_the_program():
    saved, loaded = (Switch(InputRouter("to"), named(names)) for names in ("ab", "ba"))
    loaded.load_state_dict(saved.state_dict())
    assert_close(loaded(torch.ones(2, 4), to="a"), saved(torch.ones(2, 4), to="a"))
