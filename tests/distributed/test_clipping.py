import math

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from flowroute import FlowError
from flowroute.distributed import clip_grad_norm_

from .ranks import own_device
from .training import grid, line, whole


def on_mixed_meshes(order, limit, poison):
    layouts = [
        None,
        (line(), [Shard(0)]),  # of 3 rows, so that one rank has none
        (grid()["experts"], [Shard(1)]),
        (grid(), [Replicate(), Shard(0)]),
        (grid(), [Shard(1), Shard(0)]),
        (grid()["data"], [Replicate()]),
    ]
    plain, spread = [], []
    for number, layout in enumerate(layouts):
        grad = torch.randn(3, 4, device=own_device())
        if poison and number == 1:
            grad[2, 0] = math.nan
        for into, value in (
            (plain, grad),
            (spread, distribute_tensor(grad, *layout) if layout else grad),
        ):
            into.append(nn.Parameter(torch.zeros_like(value)))
            into[-1].grad = value.clone()
    norm = clip_grad_norm_(iter([*spread, nn.Parameter(torch.ones(1))]), limit, order)
    assert_close(norm, nn.utils.clip_grad_norm_(plain, limit, order), equal_nan=True)
    assert_close([whole(p, p.grad) for p in spread], [p.grad for p in plain], equal_nan=True)


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize(("limit", "poison"), [(0.5, False), (1e3, False), (0.5, True)])
def test_it_equals_torchs_on_the_whole_gradients(four, order, limit, poison):
    four.run(on_mixed_meshes, order, limit, poison)


def partial():
    parameter = nn.Parameter(distribute_tensor(torch.ones(2), line(), [Replicate()]))
    parameter.grad = type(parameter).from_local(torch.ones(2), line(), [Partial()])
    with pytest.raises(FlowError, match="partial sum"):
        clip_grad_norm_(parameter, 1.0)


def test_a_partial_sum_is_refused(two):
    two.run(partial)


def test_in_one_process():
    layer = nn.Linear(300, 300).half()
    assert clip_grad_norm_(layer.parameters(), 1.0) == 0
    layer.weight.grad = torch.full_like(layer.weight, 1000)
    assert clip_grad_norm_(layer.parameters(), math.inf) == pytest.approx(3e5, 1e-3)  # past float16
    layer.weight.grad[0, 0] = math.inf
    with pytest.raises(RuntimeError, match="norm is inf"):
        clip_grad_norm_(layer.parameters(), 1.0, error_if_nonfinite=True)
    for arguments in [(layer, 1.0), ([], -1.0), ([], 1.0, 0)]:
        with pytest.raises(FlowError):
            clip_grad_norm_(*arguments)


def test_without_gradients_the_norm_is_on_the_parameters_device():
    assert clip_grad_norm_(nn.Linear(2, 2, device="meta").parameters(), 1.0).is_meta
    assert clip_grad_norm_([], 1.0) == 0
