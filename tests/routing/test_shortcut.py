"""A small call that nothing watches does what the general path does."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, Switch, record
from flowroute.routers import InputRouter
from flowroute.routing import shortcut


def outcome(switch, x, index):
    """The output and all gradients, or else the error with its notes."""
    leaf = x.clone().requires_grad_()
    given = leaf * 1
    try:
        out = switch(given, index=index)
    except Exception as error:
        return type(error), str(error), getattr(error, "__notes__", None)
    total = sum(part.square().sum() for part in (out if isinstance(out, tuple) else [out]))
    grads = torch.autograd.grad(total, [leaf, *switch.parameters()], allow_unused=True)
    return {"out": out, "grads": grads, "input": given}


def assert_same_both_ways(monkeypatch, switch, x, index):
    taken, run = [], shortcut.run
    monkeypatch.setattr(shortcut, "run", lambda *args: taken.append(1) or run(*args))
    short = outcome(switch, x, index)
    assert taken == [1]
    with record(switch):
        general = outcome(switch, x, index)
    assert taken == [1]
    if isinstance(general, tuple):
        assert short == general
    else:
        assert_close(short, general, rtol=0, atol=0)
    return short


def in_place():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))


@pytest.mark.parametrize("row_dims", [1, -1])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
@pytest.mark.parametrize(("rows", "n_used"), [(1, 4), (2, 4), (7, 1), (7, 2), (40, 4), (512, 4)])
def test_rows_get_the_same_values_and_gradients(monkeypatch, rows, n_used, dtype, row_dims):
    torch.manual_seed(rows)
    switch = Switch(InputRouter("index"), [in_place() for _ in range(4)], row_dims=row_dims)
    x, index = torch.randn(3, rows).t(), torch.randint(n_used, (rows,)).to(dtype)
    assert_close(assert_same_both_ways(monkeypatch, switch, x, index)["input"], x)


@pytest.mark.parametrize("index", [0, 1, "b", -1, 2, "c"])
def test_a_choice_for_the_whole_batch_is_the_same(monkeypatch, index):
    switch = Switch(InputRouter("index"), {"a": in_place(), "b": torch.sum})
    assert_same_both_ways(monkeypatch, switch, torch.randn(5, 3), index)


@pytest.mark.parametrize("index", [[0, 1, 0], [1, 1, 1], [1], [0, 2, 1], [0, -1, 1], [2]])
@pytest.mark.parametrize(
    "branch",
    [
        lambda x: (x, x.sum(1)),
        lambda x: x[:0],
        lambda x: x[:, :1],
        lambda x: x.sum(),
        lambda x: x[:, 0],
        lambda x: x.double(),
        lambda x: x[:, 9],
    ],
)
def test_odd_outputs_and_bad_indices_end_the_same_way(monkeypatch, branch, index):
    switch = Switch(InputRouter("index"), [torch.neg, branch])
    assert_same_both_ways(monkeypatch, switch, torch.randn(len(index), 3), torch.tensor(index))


def test_a_change_after_the_first_call_is_noticed():
    switch, x = Switch(InputRouter("index"), [torch.neg, torch.abs]), torch.ones(2, 3)
    assert_close(switch(x, index=1), x)
    switch.branches[1] = nn.Threshold(2, 5)
    assert_close(switch(x, index=1), 5 * x)
    switch.branches[0] = Switch(InputRouter("index"), [torch.neg, torch.abs])
    with pytest.raises(FlowError, match="'index' goes to the router alone"):
        switch(x, index=1)
    switch.router = InputRouter("task")
    with pytest.raises(FlowError, match="Neither the router nor a branch gets the keyword 'index'"):
        switch(x, index=1)
