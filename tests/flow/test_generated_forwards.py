"""Whatever a forward does, its flow and its upcycled form compute the same, or it is refused."""

import copy
import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowError, from_module
from flowroute import patterns as P

from ..helpers import gradients, model_of

PLAIN = [
    "h = self.linear(h)",
    "h = self.part(h, y, mask)",
    "h = self.mlp(h)",
    "h = self.norm(h)",
    "h = self.same(h)",
    "h = h + y",
    "h = h * 1; alias = h; h += y; h = h * alias",
    "h = h / math.sqrt(h.shape[-1])",
    "h = torch.add(h, x, alpha=0.5)",
    "h = h + torch.arange(4)",
    "h = h * (1 + self.training)",
    "h = functional.dropout(h, 0.5, self.training)",
    "h = h + self.linear.bias.expand(h.size(0), -1)",
    "h = h + self.mlp[0](h)[:, :4]",
    "h = self.mlp[1:](self.mlp[0](h))",
    "with torch.no_grad(): h = self.linear(self.same(h))",
    "h = h if mask is None else h * mask",
]
HOSTILE = ["h = checkpoint(self.linear, h, use_reentrant=False)", "assert h.ndim == 2"]
CONDITIONS = [
    *("self.training", "not self.training", "mask is None", "mask is not None", "True"),
    *("x is y", "h is x", "mask is x", "y is None", "self.same(h) is h", "self.norm.training"),
    *("torch.is_grad_enabled()", "self.training and not torch.is_grad_enabled()"),
    *("isinstance(h, torch.Tensor)", "isinstance(mask, float)", "type(h) is torch.Tensor"),
    *("hasattr(h, 'logits')", "hasattr(mask, 'shape')", "h.dtype is torch.float64", "h.sum() > 0"),
]
STATEMENT = st.sampled_from(PLAIN)
# Half of the conditions are those that a flow can follow, so that many forwards do convert.
CONDITION = st.one_of(st.sampled_from(CONDITIONS[:4]), st.sampled_from(CONDITIONS))
LINE = st.one_of(
    st.sampled_from(PLAIN * 2 + HOSTILE),
    st.builds("if {}:\n        {}".format, CONDITION, STATEMENT),
    st.builds("if {}:\n        {}\n    else:\n        {}".format, CONDITION, STATEMENT, STATEMENT),
)
BODY = st.lists(LINE, min_size=1, max_size=3)


EXAMPLE = tuple(torch.linspace(-n, 1, 8).view(2, 4).double() for n in (1, 2, 3))


def model_with(lines, part):
    source = "\n    ".join(["def forward(self, x, y, mask=None):", "h = x", *lines, "return h"])
    scope = {"torch": torch, "math": math, "functional": functional, "checkpoint": checkpoint}
    exec(source, scope)
    mlp = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    layers = {"linear": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4), "same": nn.Identity()}
    return model_of(scope["forward"], mlp=mlp, part=part, **layers).double()


def nested(outer, inner):
    torch.manual_seed(0)
    return model_with(outer, model_with(inner, model_of(lambda self, h, y, mask: h - y)))


def behaviour(model, refusal=()):
    """The outputs and the inputs' gradients, over modes, gradients on and off, and inputs."""
    x, y = (torch.linspace(-1, n, 12).view(3, 4).double().requires_grad_() for n in (2, -3))
    calls = [(x, y), (x, x), (x, y, x), (y, x, (x * y).detach())]
    results = []
    for *modes, is_on, args in itertools.product(*[(True, False)] * 3, calls):
        model.train(modes[0]).part.train(modes[1])
        torch.default_generator.manual_seed(1)  # torch.manual_seed takes longer than the model
        try:
            with torch.set_grad_enabled(is_on):
                out = model(*args)
        except refusal:
            results.append(None)
        else:
            results.append((out.detach(), gradients(out, [x, y])))
    return results


@settings(max_examples=120)
@given(BODY, BODY)
def test_a_conversion_is_equal_or_refused(outer, inner):
    model = nested(outer, inner)
    try:
        flow = from_module(copy.deepcopy(model), example=EXAMPLE)
    except FlowError:
        return
    for found, expected in zip(behaviour(flow, FlowError), behaviour(model), strict=True):
        assert_close(found or expected, expected)


@pytest.mark.filterwarnings("ignore:.*MLP")
@settings(max_examples=40)
@given(BODY, BODY)
def test_an_upcycling_is_equal_or_refused_and_then_changes_nothing(outer, inner):
    model = nested(outer, inner)
    changed = copy.deepcopy(model)
    try:
        P.upcycle(changed, 2, example=EXAMPLE)
    except FlowError:
        assert list(changed.state_dict()) == list(model.state_dict())
    assert_close(behaviour(changed), behaviour(model))


@pytest.mark.parametrize("line", PLAIN)
@pytest.mark.parametrize("condition", CONDITIONS[:4:2])
def test_what_a_flow_can_follow_is_not_refused(line, condition):
    model = nested([f"if {condition}:\n        {line}"], [line])
    assert_close(behaviour(from_module(copy.deepcopy(model), example=EXAMPLE)), behaviour(model))
