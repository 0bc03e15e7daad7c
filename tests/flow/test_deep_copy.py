"""A deep copy, as EMA makes one, reads its own weights through its functions too."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from flowroute import Flow, FlowBuilder, Loop, Switch

from ..helpers import chain


def scaled(owner, x):
    return x * owner.gain


def through_a_helper(self):
    def gain():
        return self.gain

    return lambda x: x * gain()


FUNCTIONS = {
    "closure": lambda self: lambda x: x * self.gain,
    "default": lambda self: lambda x, owner=self: x * owner.gain,
    "partial": lambda self: functools.partial(scaled, self),
    "partial of a closure": lambda self: functools.partial(lambda x, n: x * self.gain * n, n=1),
    "helper": through_a_helper,
}
X = torch.ones(3, 2)


class Net(Flow):
    def __init__(self, function):
        super().__init__(FlowBuilder(function(self)))
        self.gain = nn.Parameter(torch.ones(1))


class Holder(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.inner, self.gain = make(self), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.inner(x)


OWNERS = {
    "subclass": Net,
    "around a flow": lambda f: Holder(lambda self: chain(f(self))),
    "around a loop": lambda f: Holder(lambda self: Loop(f(self), times=1)),
    "around a router": lambda f: Holder(
        lambda self: Switch(lambda x: f(self)(x)[:, 0] > 0, [torch.zeros_like, abs])
    ),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("owner", OWNERS)
def test_the_copy_and_the_original_each_use_their_own(owner, function):
    model = OWNERS[owner](FUNCTIONS[function])
    twin = AveragedModel(model).module
    twin.gain.data.zero_()
    assert_close((model(X), twin(X), copy.deepcopy(twin)(X)), (X, 0 * X, 0 * X))


def test_a_decorated_function_keeps_its_signature():
    def make(self):
        route = torch.no_grad()(lambda x: x[:, 0] * self.gain > 0)
        return Switch(route, [lambda x, n: x * n, lambda x, n: x + n], whole="n")

    twin = copy.deepcopy(Holder(make))
    twin.gain.data.neg_()
    assert_close(twin.inner(X, n=5), 5 * X)


def test_a_layer_in_a_closure_is_the_copys_own_node():
    layer = nn.Linear(2, 2)
    twin = copy.deepcopy(chain(lambda x: layer(x), layer))
    nn.init.normal_(twin.linear.weight)
    assert_close(twin(X), twin.linear(twin.linear(X)))


def test_what_is_not_copied_is_still_shared():
    model = OWNERS["around a flow"](FUNCTIONS["closure"])
    part = copy.deepcopy(model.inner)
    model.gain.data.fill_(2)
    assert_close(part(X), 2 * X)


def test_a_parametrized_flow_is_copied():
    model = Net(FUNCTIONS["closure"])
    parametrize.register_parametrization(model, "gain", nn.Tanh())
    assert_close(copy.deepcopy(model)(X), model(X))
