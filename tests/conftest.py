import gc
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from .distributed.ranks import Ranks, backends

gc.set_threshold(100_000)  # at the default of 700, collecting takes a tenth of a compile's time
# Inductor's pool of compilers would import torch again, and the other cores are busy anyway.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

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


# The files that use inductor or ONNX. Each process sets those up once, which takes many seconds.
COMPILING = {"test_compile", "test_compiled", "test_export", "test_grouped_mm", "test_backends"}
# The long groups go first, so that no worker waits for one at the end.
FIRST = ("ranks", "compiling", "tests/test_notebooks", "tests/examples/", "tests/experts/")


def _group_of(item):
    if {"two", "four"} & set(item.fixturenames):  # then only one worker starts ranks
        return "ranks"
    return "compiling" if item.path.stem in COMPILING else item.nodeid.partition("::")[0]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, a worker takes one group of tests at a time."""
    if config.getoption("loadgroup", False):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_group_of(item)))
        items.sort(key=lambda item: [not _group_of(item).startswith(name) for name in FIRST])


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Hides what earlier files have left from `gc.collect`."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def recursion_limit():
    """Inductor raises it for good, so the tests of deep nesting would depend on their order."""
    sys.setrecursionlimit(1000)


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
