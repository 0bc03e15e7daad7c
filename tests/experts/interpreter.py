"""Runs a test of the Triton kernels on the CPU, in a process that has Triton's interpreter on.

Triton reads TRITON_INTERPRET when it is imported, so setting it here would reach every other test.
"""

import functools
import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest
import torch


def interpreted_on_cpu(test):
    """Decorates a test that takes `device`. Its other arguments must be picklable."""

    @functools.wraps(test)
    def run(**arguments):
        if arguments["device"].type != "cpu":
            return test(**arguments)
        try:
            with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # the first call starts it
                outcome = _worker().submit(_call, test.__module__, test.__name__, arguments)
            failure = outcome.result()
        except BrokenProcessPool:  # a stray pointer, which need not fail the later tests too
            _worker.cache_clear()
            raise
        if failure:
            pytest.fail(failure, pytrace=False)

    return run


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(module, name, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except (Exception, pytest.fail.Exception):
        return traceback.format_exc()
    return None
