import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import Flow, FlowBuilder, FlowError, capture

from ..helpers import chain, routed


def test_every_kind_of_port_can_be_captured_with_no_change_to_the_flow():
    flow = (
        FlowBuilder()
        .input("x")
        .input("scale", default=torch.tensor(2.0))
        .constant("shift", 3)
        .through(nn.GRU(2, 2), outputs=("seq", "state"))
        .tag("features")
        .through(lambda x, scale, shift: x * scale + shift, name="affine")
        .using("scale", "shift")
        .build()
    )
    x, code = torch.randn(3, 2), flow.code
    ports = "x", "scale", "shift", "gru", "gru:state", "features", "affine"
    with capture(flow, *ports) as values:
        out = flow(x)
    seq, state = flow.gru(x)
    assert_close([values[port] for port in ports], [x, torch.tensor(2.0), 3, seq, state, seq, out])
    assert_close(flow(x), out)
    assert flow.code == code
    assert len(values.all("x")) == 1


def test_a_path_leads_through_flows_switches_and_plain_modules_to_one_place_of_a_shared_flow():
    block = FlowBuilder().through(lambda x: x + 1, name="step").build()
    switch = routed(torch.tensor([0, 1]), {"a": nn.Sequential(block), "b": chain(abs)})
    flow = FlowBuilder().through(block, name="one").through(block, name="two").through(switch)
    model = nn.Sequential(flow.build())
    paths = "0.one.step", "0.two.step", "0.switch.branches.a.0.step"
    with capture(model, *paths) as values:
        model(torch.zeros(2))
    assert [[x.tolist() for x in values.all(path)] for path in paths] == [[[1, 1]], [[2, 2]], [[3]]]


def test_a_loop_gives_a_value_per_step_and_an_idle_branch_none():
    flow = FlowBuilder().loop(chain(torch.neg), times=3).switch(len, [chain(abs), abs]).build()
    with capture(flow, "loop.body.neg", "switch.branches.0.abs") as values:
        flow(torch.ones(1))
    assert [x.item() for x in values.all("loop.body.neg")] == [-1, 1, -1]
    assert list(values) == ["loop.body.neg"]
    assert values.get("switch.branches.0.abs") is None
    with pytest.raises(FlowError, match="has had no value"):
        values["switch.branches.0.abs"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_later_node_that_works_in_place_leaves_the_captured_value(mode):
    flow = chain(torch.neg, nn.ReLU(inplace=True))
    with mode(), capture(flow, "neg") as values:
        assert flow(torch.ones(1)).item() == 0
    assert values["neg"].item() == -1


def test_gradients_reach_a_captured_value_and_a_checkpoint_adds_none():
    flow, x = chain(torch.exp, torch.square), torch.zeros(1, requires_grad=True)
    with capture(flow, "exp") as values:
        out = checkpoint(flow, x, use_reentrant=False)
        assert torch.autograd.grad(out, values["exp"])[0].item() == 2
    assert len(values.all("exp")) == 1


def test_captures_nest_and_keep_to_their_thread():
    flow = chain(torch.neg, abs)
    with capture(flow, "neg") as outer:
        with capture(flow, "abs") as inner:
            flow(torch.ones(1))
        other = threading.Thread(target=flow, args=[torch.zeros(1)])
        other.start()
        other.join()
    assert (outer["neg"].item(), inner["abs"].item()) == (-1, 1)


def test_a_flow_that_was_compiled_before_is_captured():
    flow, x = chain(nn.Linear(2, 2), nn.Tanh()), torch.randn(1, 2)
    compiled = torch.compile(flow, backend="eager")
    compiled(x)
    with capture(compiled, "linear") as values:
        compiled(x)
    assert_close(values["linear"], flow.linear(x))


def test_an_error_still_names_its_node():
    flow = chain(nn.Linear(2, 2))
    with capture(flow, "x"), pytest.raises(RuntimeError) as caught:
        flow(torch.ones(1, 3))
    assert caught.value.__notes__ == ["Raised in node 'linear'."]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("linaer", "Did you mean 'linear'"),
        ("flow.nothing", "path 'flow.nothing'.*no port 'nothing'"),
        ("linear.weight", "no module 'weight'"),
        ("sequential.0", "only flows have ports"),
        ("sequential.1.abs", "several places"),
        (["linear"], "Pass each as a string"),
    ],
)
def test_a_bad_path_is_refused_before_anything_runs(path, message):
    inner = chain(abs)
    flow = chain(nn.Linear(2, 2), inner, nn.Sequential(inner, inner))
    with pytest.raises(FlowError, match=message), capture(flow, path):
        pass


def test_gradients_reach_a_value_that_a_layer_would_overwrite():
    flow = chain(torch.neg, nn.ReLU(inplace=True), torch.square)
    with capture(flow, "neg") as values:
        out = flow(torch.tensor([-3.0, 3.0], requires_grad=True))
    assert torch.autograd.grad(out.sum(), values["neg"])[0].tolist() == [6, 0]


def test_a_flow_that_a_subclass_calls_itself_is_reached():
    class Net(Flow):
        def forward(self, x):
            return self.extra(super().forward(x))

    net = Net(FlowBuilder(abs))
    net.extra = chain(torch.neg)
    with capture(net, "extra.neg") as values:
        net(torch.ones(1))
    assert values["extra.neg"].item() == -1


def test_other_flows_still_compile_whole():
    other = torch.compile(chain(torch.neg), backend="eager", fullgraph=True)
    with capture(chain(abs), "abs"):
        assert other(torch.ones(1)).item() == -1
