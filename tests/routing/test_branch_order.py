"""Weights that were saved with the branches in another order don't load without a word."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, SoftMoE, Switch
from flowroute.routers import HashRouter, InputRouter, SoftmaxGate, TopKRouter

from ..calibration.test_stored_thresholds import LOADERS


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


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_loader_checks_the_order(kind, loader, tmp_path):
    saved, loaded = KINDS[kind]("ab"), KINDS[kind]("ab")
    LOADERS[loader](saved, loaded, tmp_path)
    assert_close(loaded.state_dict(), saved.state_dict())
    with pytest.raises(FlowError, match=r"order \['a', 'b'\]"):
        LOADERS[loader](saved, KINDS[kind]("ba"), tmp_path)


def test_a_state_dict_whose_every_entry_was_cast_is_checked_too():
    state = KINDS["learned"]("ab").state_dict()
    state.update({key: x.bfloat16() for key, x in state.items()})
    KINDS["learned"]("ab").load_state_dict(state)
    with pytest.raises(FlowError, match="Build it in the saved order"):
        KINDS["learned"]("ba").load_state_dict(state)


def test_the_order_is_no_buffer_to_broadcast_and_outlives_the_meta_device():
    model = KINDS["learned"]("ab")
    expected = model.state_dict()["0.branch_order"]
    assert expected.tolist() == [12041795, 12513273]  # the stored format
    assert not list(model.buffers())
    assert_close(model.to("meta").to_empty(device="cpu").state_dict()["0.branch_order"], expected)


def test_accelerate_loads_the_key(tmp_path):
    saved, loaded = KINDS["learned"]("ab"), KINDS["learned"]("ab")
    torch.save(saved.state_dict(), tmp_path / "weights.bin")
    pytest.importorskip("accelerate").load_checkpoint_in_model(loaded, f"{tmp_path}/weights.bin")
    assert_close(loaded.state_dict(), saved.state_dict())
    loaded.load_state_dict(saved.state_dict())


def test_the_metadata_tells_for_a_state_dict_of_format_3():
    saved = KINDS["learned"]("_a").state_dict()
    del saved["0.branch_order"]
    saved._metadata["0"]["branch_order"] = ["_", "a"]
    with pytest.raises(FlowError, match=r"order \['_', 'a'\]"):
        KINDS["learned"]("a_").load_state_dict(saved)


def test_the_order_of_the_keys_tells_for_a_state_dict_of_an_earlier_format():
    saved = KINDS["learned"]("ab").state_dict()
    del saved["0.branch_order"]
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


def test_a_learned_router_in_another_node_is_refused_at_its_first_call():
    def built(names):
        builder = FlowBuilder().fork(TopKRouter(4, 2), name="choice")
        return builder.switch(InputRouter("to"), named(names)).using(to="choice").build()

    (loaded := built("ba")).load_state_dict(built("ab").state_dict())
    with pytest.raises(FlowError, match="Build it in the saved order"):
        loaded(torch.ones(2, 4))
    loaded.load_state_dict((saved := built("ba")).state_dict())
    assert_close(loaded(torch.ones(2, 4)), saved(torch.ones(2, 4)))
