"""What users stored with a released version must open in every later one.

`stored/format_N.pt` was written by `write` when `storage.FORMAT` was N. Never write one again.
"""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Flow, FlowBuilder, FlowError, record
from flowroute.graph import storage
from flowroute.routers import ArgmaxRouter, FixedRouter, InputRouter, TopKRouter

FOLDER = Path(__file__).parent / "stored"


def one_of_everything():
    inner = FlowBuilder().switch(FixedRouter("b"), {"a": nn.Identity(), "b": nn.Linear(3, 3)})
    return (
        FlowBuilder()
        .input("x", shape=(None, 3), dtype=torch.float32)
        .input("task")
        .input("scale", default=torch.tensor(2.0))
        .input("state", default=None)
        .parameter("gain", torch.randn(3))
        .constant("shift", torch.randn(3))
        .constant("count", 3)
        .through(nn.GRU(3, 3), outputs=("seq", "state"))
        .using(hx="state")
        .tag("features")
        .switch(InputRouter("task"), {"flow": inner.build(), "tanh": torch.tanh}, name="adapt")
        .using("task")
        .switch(TopKRouter(3, 2, k=2), [nn.Linear(3, 3), nn.Linear(3, 3)], row_dims=-1, idle="zero")
        .switch(ArgmaxRouter(nn.Linear(3, 2)), [nn.ReLU(), nn.GELU()])
        .also(nn.LayerNorm(3), skip=nn.Linear(3, 3))
        .at("add", "features", "gain", "shift", "scale", "count")
        .merge("mul")
        .split(torch.sin, torch.cos)
        .merge("cat", dim=0)
        .output("y")
        .output("state", "gru:state")
        .build()
    )


def observe(flow, inputs):
    with record(flow) as rec:
        return flow(*inputs), rec.aux_loss, {path: switch.counts for path, switch in rec.items()}


def write():
    flow, inputs = one_of_everything(), (torch.randn(4, 3), torch.tensor([0, 1, 1, 0]))
    with torch.no_grad():
        stored = {"flow": flow, "state": flow.state_dict(), "inputs": inputs}
        stored["observed"] = observe(flow, inputs)
    with (FOLDER / f"format_{storage.FORMAT}.pt").open("xb") as file:
        torch.save(stored, file)


@pytest.fixture(params=range(1, storage.FORMAT + 1))
def stored(request):
    return torch.load(FOLDER / f"format_{request.param}.pt", weights_only=False)


def test_a_stored_flow_gives_its_stored_results(stored):
    assert_close(observe(stored["flow"], stored["inputs"]), stored["observed"])


def test_a_stored_state_dict_loads_into_the_same_verbs(stored):
    flow = one_of_everything()
    flow.load_state_dict(stored["state"])
    assert_close(observe(flow, stored["inputs"]), stored["observed"])


def test_a_flow_from_a_later_version_is_refused():
    state = one_of_everything().__getstate__()
    state["_graph"]["format"] += 1
    with pytest.raises(FlowError, match="Upgrade flowroute"):
        Flow.__new__(Flow).__setstate__(state)
