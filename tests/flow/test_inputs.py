import pytest
import torch
from torch import nn

from flowroute import FlowBuilder, FlowError


def declared(**options):
    return FlowBuilder().input("x", **options).build()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.ones(2, 4), r"has shape \(2, 4\), but declares \(None, 3\)"),
        (torch.ones(3), r"has shape \(3,\)"),
        (torch.ones(2, 3).double(), "is torch.float64, but declares torch.float32"),
        (None, "declares a shape or dtype, but got None"),
    ],
)
def test_an_input_that_breaks_its_declaration_is_refused(value, words):
    flow = declared(shape=(None, 3), dtype=torch.float32)
    assert flow(torch.ones(7, 3)).shape == (7, 3)
    with pytest.raises(FlowError, match=f"Input 'x' {words}"):
        flow(value)


def test_an_optional_input_may_be_none_and_is_checked_otherwise():
    flow = declared(shape=(2,), default=None)
    assert flow() is None
    with pytest.raises(FlowError):
        flow(torch.ones(3))


def test_a_declared_float_type_follows_the_flow(device):
    builder = FlowBuilder().input("x", dtype=torch.float32).input("ids", dtype=torch.int64)
    flow = builder.through(nn.Linear(2, 2)).build()
    nn.Sequential(flow).to(device, torch.float64)
    x = torch.ones(2, dtype=torch.float64, device=device)
    assert flow(x, x.long()).dtype == torch.float64
    with pytest.raises(FlowError, match="declares torch.float64"):
        flow(x.float(), x.long())


def test_float32_admits_what_autocast_makes_of_it(device):
    flow = FlowBuilder(nn.Linear(2, 2)).through(declared(dtype=torch.float32)).build().to(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert flow(torch.ones(2, device=device)).dtype == torch.bfloat16


def test_a_tensor_default_moves_with_the_flow_and_is_in_its_state_dict(device):
    flow = declared(default=torch.ones(2)).to(device, torch.float64)
    assert (flow().dtype, flow().device.type) == (torch.float64, device.type)
    assert flow(5) == 5
    assert list(flow.state_dict()) == ["_default_x"]


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((), {"z": 1}, "missing 1 required positional argument: 'x'"),
        ((1,), {}, "missing 1 required positional argument: 'z'"),
        ((1, 2, 3), {"w": 1}, "unexpected keyword argument 'w'"),
        ((1, 2, 3), {"x": 1}, "multiple values for argument 'x'"),
        ((1, 2, 3, 4), {}, "positional arguments but 5 were given"),
    ],
)
def test_a_wrong_call_fails_as_it_does_for_any_function(args, kwargs, words):
    builder = FlowBuilder().input("x").input("y", default=7).input("z")
    flow = builder.at("x", "y", "z").merge(lambda *values: values).build()
    assert (flow(1, 2, 3), flow(1, z=3)) == ((1, 2, 3), (1, 7, 3))
    with pytest.raises(TypeError, match=words):
        flow(*args, **kwargs)
