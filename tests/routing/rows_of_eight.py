"""What the tests of choices and of padding share: a batch [3, 5, 8], and layers for it."""

import pytest
import torch

from flowroute import record

from .. import helpers


@pytest.fixture
def x():
    return torch.randn(3, 5, 8)


def linears(n=3):
    return helpers.linears(n, 8)


def is_positive(x):
    return x[:, 0] > 0


def recorded(model, *inputs, **options):
    with record(model, **options) as rec:
        for x in inputs:
            model(x)
    return rec
