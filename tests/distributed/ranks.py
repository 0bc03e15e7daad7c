"""Real processes on loopback, kept between tests since each takes seconds to start."""

import datetime
import gc
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 90  # seconds for one call on all ranks, their start included. A hang is a failure.


def backends(n_ranks):
    return ["gloo", "nccl"] if torch.cuda.device_count() >= n_ranks else ["gloo"]


def own_device():
    """Inside a rank."""
    is_nccl = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if is_nccl else torch.device("cpu")


class Ranks:
    def __init__(self, size, backend, timeout=TIMEOUT):
        self.size, self.backend, self.timeout = size, backend, timeout
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, function, *args, **kwargs):
        """What `function` returns on each rank. After a failure, the next call gets new ranks."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        try:
            return self._collect()
        except BaseException:
            self.stop()
            raise

    def _collect(self):
        results, deadline = {}, time.monotonic() + self.timeout
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                pytest.fail(f"Ranks {list(map(self._pipes.index, waiting))} hang.")
            for pipe in ready:
                data = io.BytesIO(pipe.recv_bytes())
                failure, results[pipe] = torch.load(data, "cpu", weights_only=False)
                if failure:
                    pytest.fail(f"Rank {self._pipes.index(pipe)}:\n{failure}", pytrace=False)
        return [results[pipe] for pipe in self._pipes]

    def _start(self):
        context, self._folder = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        store = Path(self._folder.name, "store").as_uri()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.backend, store, theirs, gc.get_threshold())
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._folder is not None:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None


def _serve(rank, size, backend, store, pipe, gc_threshold):
    gc.set_threshold(*gc_threshold)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=2 * TIMEOUT)
    dist.init_process_group(backend, store, timeout, size, rank)
    while True:
        function, args, kwargs = pickle.loads(pipe.recv_bytes())
        data = io.BytesIO()
        try:
            with warnings.catch_warnings():
                # A set-up that is right must not draw one of ours, or FSDP's about our outputs.
                warnings.filterwarnings("error", module="flowroute|tests")
                warnings.filterwarnings("error", "FSDP2-wrapped module \\(FSDP(MoE|Grouped)")
                torch.manual_seed(0)
                torch.save((None, function(*args, **kwargs)), data)
        except BaseException:
            data = io.BytesIO()
            torch.save((traceback.format_exc(), None), data)
        pipe.send_bytes(data.getvalue())
