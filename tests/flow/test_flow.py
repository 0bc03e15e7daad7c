"""A flow is an ordinary module, also as a subclass and after a forward pass."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Flow, FlowBuilder, FlowError, Switch
from flowroute.routers import TopKRouter

from ..helpers import linears


def builder():
    return (
        FlowBuilder(nn.Linear(4, 4))
        .through(nn.Dropout(0.5))
        .through(torch.tanh)
        .switch(TopKRouter(4, 3, k=2), linears(3))
        .parameter("gain", torch.ones(4))
        .also(torch.mul)
        .using(other="gain")
        .through(nn.Linear(4, 2), name="head")
    )


class Net(Flow):
    def __init__(self, scale=2.0):
        super().__init__(builder())
        self.scale = scale
        self.offset = nn.Parameter(torch.ones(2))

    def forward(self, x, shift=0.0):
        return super().forward(x + shift) * self.scale + self.offset


@pytest.fixture(params=[lambda: builder().build(), Net], ids=["flow", "subclass"])
def make(request):
    return request.param


@pytest.fixture
def x(device):
    return torch.randn(6, 4, device=device)


@pytest.fixture
def flow(make, device, x):
    flow = make().to(device)
    flow(x).sum().backward()
    return flow.eval()


def through_torch_save(flow):
    buffer = io.BytesIO()
    torch.save(flow, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def negate(module, args, output):
    return -output


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda flow: pickle.loads(pickle.dumps(flow)), through_torch_save]
)
def test_a_copy_keeps_its_class_attributes_and_hooks_and_has_its_own_weights(flow, x, clone):
    flow.note = "kept"
    flow.register_forward_hook(negate)
    flow.tanh.register_forward_hook(negate)
    expected, twin = flow(x), clone(flow)
    for parameter in flow.parameters():
        nn.init.zeros_(parameter)
    assert (type(twin), twin.note, twin.code) == (type(flow), "kept", flow.code)
    assert torch.equal(twin(x), expected)


def test_a_state_dict_loads_into_a_new_flow(make, flow, x, device):
    other = make().to(device).eval()
    assert not torch.equal(other(x), flow(x))
    other.load_state_dict(flow.state_dict(), assign=True)
    assert torch.equal(other(x), flow(x))


def test_train_and_to_reach_every_node(flow, x):
    assert torch.equal(flow(x), flow(x))
    assert not torch.equal(flow.train()(x), flow(x))
    assert flow.double()(x.double()).dtype == torch.float64


def test_hooks_fire_on_every_node_in_order_until_they_are_removed(flow, x):
    fired = []
    handles = [
        child.register_forward_pre_hook(lambda *_, name=name: fired.append(name))
        for name, child in flow.named_children()
    ]
    flow.head.register_full_backward_hook(lambda *_: fired.append("backward"))
    flow(x).sum().backward()
    for handle in handles:
        handle.remove()
    flow(x)
    assert fired == ["linear", "dropout", "tanh", "switch", "mul", "add", "head", "backward"]


def test_a_child_or_parameter_swapped_by_assignment_is_used(flow, x, device):
    flow.head = nn.Linear(4, 2, bias=False, device=device)
    flow.gain = nn.Parameter(torch.full((4,), -1.0, device=device))  # x * gain + x is zero
    assert flow(x).eq(1 if isinstance(flow, Net) else 0).all()
    assert "head.bias" not in flow.state_dict()


def test_a_node_can_be_swapped_for_a_function_but_not_for_what_cannot_run():
    flow = FlowBuilder(torch.relu).build()
    flow.relu = torch.neg
    with pytest.raises(FlowError, match="The new node 'relu' is None"):
        flow.relu = None
    with pytest.raises(FlowError, match="read-only"):
        flow.graph = nn.ReLU()
    assert flow(torch.ones(1)) == -1


def test_a_subclass_with_kwargs_of_its_own_gets_every_keyword():
    class Scaled(Flow):
        def forward(self, x, **kwargs):
            return super().forward(x) * kwargs.get("scale", 1)

    branches = [Scaled(FlowBuilder(abs)), lambda x, scale: x]
    assert Switch(lambda x: 0, branches, whole=["scale"])(-2, scale=10) == 20


def test_functional_call_reaches_the_flows_own_parameters(flow, x, device):
    out = torch.func.functional_call(flow, {"gain": -torch.ones(4, device=device)}, x)
    assert_close(out, out[:1].expand_as(out))


def test_a_parametrization_applies_to_the_flows_own_parameter_and_survives_a_copy():
    flow = FlowBuilder().parameter("w", -torch.ones(2)).at("w").build()
    nn.utils.parametrize.register_parametrization(flow, "w", nn.ReLU())
    assert flow().tolist() == copy.deepcopy(flow)().tolist() == [0, 0]


def test_one_module_used_twice_stays_one_set_of_weights(device, x):
    shared = nn.Linear(4, 4, device=device)
    flow = FlowBuilder(shared).through(torch.relu).through(shared).build()
    for model in (flow, copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        assert model.linear is model.linear_1
        assert len(list(model.parameters())) == 2
        assert_close(model(x), shared(shared(x).relu()))


def test_flows_nest_in_flows_and_in_branches(device, x):
    inner = Net().to(device).eval()
    branch = FlowBuilder(inner).input("shift").using("shift").build()
    switch = Switch(lambda x: x[:, 0] > 0, [lambda x: x[:, :2], branch], per_row=["shift"])
    outer = FlowBuilder(switch).using(shift="x").build()
    assert_close(outer(x), torch.where(x[:, :1] > 0, inner(2 * x), x[:, :2]))


def test_a_node_may_not_hide_an_attribute_of_the_subclass():
    class Encoder(Flow):
        def encode(self, x):
            return self(x)

    with pytest.raises(FlowError, match="'encode' is taken by Encoder"):
        Encoder(FlowBuilder().through(abs, name="encode"))


def test_flow_takes_few_names():
    assert {name for name in set(dir(Flow)) - set(dir(nn.Module)) if name[0] != "_"} == {
        "code",
        "edit",
        "graph",
    }
