import gc
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from .distributed.ranks import Ranks, backends

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    # The `seed` fixture runs once per test, not per example; property tests draw their own seed.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Else every full collection would walk all that torch and `transformers` have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def _ranks(size, backend):
    if not torch.distributed.is_available():
        pytest.skip("this torch has no torch.distributed")
    ranks = Ranks(size, backend)
    yield ranks
    ranks.stop()


@pytest.fixture(scope="session", params=backends(2))
def two(request):
    yield from _ranks(2, request.param)


@pytest.fixture(scope="session", params=backends(4))
def four(request):
    yield from _ranks(4, request.param)


@pytest.fixture
def ctrl_c():
    """Call it to press Ctrl-C. A test run in the background would otherwise ignore the signal."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)
