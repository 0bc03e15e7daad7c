"""Shapes, summaries and profiles change neither the model nor anything else in the process."""

import collections
import copy
import functools
import logging
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _python_dispatch

from flowroute import Flow, FlowBuilder, FlowError, MoE, profile, record, shapes, summary
from flowroute.trials.running import run_copy

from ..helpers import Operators, chain, model_of

X = torch.ones(3, 4)


def build(flow, x):
    return chain(flow, shape=x.shape)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
def test_another_thread_draws_and_computes_as_if_nothing_were_going_on(inspect):
    drawn, model = [], nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    expected, limit = model(X), sys.getrecursionlimit()

    def elsewhere():
        drawn.append((torch.rand(1).item(), random.random(), torch.equal(model(X), expected)))
        assert sys.getrecursionlimit() == limit

    def meanwhile(x):
        in_another_thread(elsewhere)
        return x

    flow = chain(nn.Dropout(), meanwhile, torch.randn_like, lambda x: x * x.sum().item())
    for _ in range(20):
        flow = chain(flow)
    state = torch.get_rng_state()
    inspect(flow, X)
    elsewhere()
    torch.set_rng_state(state)
    from_torch, from_python, are_right = zip(*drawn, strict=True)
    assert list(from_torch) == [torch.rand(1).item() for _ in drawn]
    assert len(set(from_python)) == len(drawn) > 1
    assert all(are_right)


def test_two_summaries_that_overlap_are_right_and_leave_no_trace(capfd):
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def pause(reached, until):
        return lambda x: reached.set() or (until.wait(60) and x)

    def first():
        report = summary(chain(pause(first_is_in, second_is_in), nn.Linear(4, 2)), X)
        first_is_out.set()
        return report

    def second():
        first_is_in.wait(60)
        wrong = nn.Linear(4, 1).double()
        return summary(
            chain(pause(second_is_in, first_is_out), nn.Linear(4, 4), wrong).to("meta"),
            X.to("meta"),
        )

    with ThreadPoolExecutor(2) as pool:
        a, b = (job.result() for job in [pool.submit(first), pool.submit(second)])
    assert (a.flops, b.rows["linear"].flops) == (48, 96)
    assert not _python_dispatch.is_in_torch_dispatch_mode()
    assert not _python_dispatch.is_in_any_mode_without_ignore_compile_internals()
    assert logging.getLogger("torch._subclasses.fake_tensor").filters == []
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
def test_a_compiled_function_is_followed_and_stays_compiled(inspect):
    torch.compiler.reset()
    runs = []

    def backend(graph, _):
        return lambda x: runs.append(type(x)) or graph(x)

    compiled = torch.compile(lambda x: x @ x.T, backend=backend, fullgraph=True)
    flow = chain(lambda x: compiled(x))
    flow(X)
    inspect(flow, X)
    assert shapes(flow, X)["lambda"].shape == (None, None)
    assert set(runs) == {torch.Tensor}
    runs.clear()
    flow(X)
    assert runs == [torch.Tensor]


# Autograd asks each new fake tensor for its device from C++ code that must not throw. This sends
# the signal at each of the questions in turn.
INTERRUPTED = """
import itertools, signal, torch, flowroute
from flowroute.flow.shapes import fakes

signal.signal(signal.SIGINT, signal.default_int_handler)
flow = flowroute.FlowBuilder(torch.nn.Linear(4, 4)).through(torch.nn.Tanh()).build()
x, answer = torch.ones(3, 4), fakes.asks_device_of_fake

for when in itertools.count():
    questions = itertools.count()

    def interrupting(*args):
        if (device := answer(*args)) is not None and next(questions) == when:
            signal.raise_signal(signal.SIGINT)
        return device

    fakes.asks_device_of_fake = interrupting
    try:
        flowroute.summary(flow, x)
        break
    except KeyboardInterrupt:
        flow(x).sum().backward()
print(when, next(questions))
"""


def test_ctrl_c_at_any_point_of_a_summary_is_a_keyboard_interrupt():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    interrupts, questions = map(int, done.stdout.split())
    assert interrupts == questions > 0


def trial_run(flow, x):
    return run_copy(flow, ((x,), {}))


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile, trial_run])
@pytest.mark.parametrize("step", ["_push_mode", "_pop_mode"])
def test_ctrl_c_at_the_edge_of_a_mode_leaves_no_mode_on(inspect, step, ctrl_c, monkeypatch):
    flow, push, pop = chain(nn.Dropout()), _python_dispatch._push_mode, _python_dispatch._pop_mode
    inspect(flow, X)
    once = functools.cache(ctrl_c)
    interrupted = {
        "_push_mode": lambda mode: (push(mode), once())[0],
        "_pop_mode": lambda *key: (once(), pop(*key))[1],
    }
    monkeypatch.setattr(_python_dispatch, step, interrupted[step])
    with pytest.raises(KeyboardInterrupt):
        inspect(flow, X)
    assert _python_dispatch._get_current_dispatch_mode_stack() == []
    assert nn.Linear(4, 1)(X).requires_grad


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile, trial_run])
def test_ctrl_c_stops_a_run_at_the_next_operator(inspect, ctrl_c):
    steps = []

    def long(x):
        ctrl_c()
        for step in range(3):
            steps.append(step)
            x = x + 1

    with pytest.raises(KeyboardInterrupt):
        inspect(chain(long), X)
    assert steps == [0]


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
def test_the_model_runs_in_the_callers_thread_which_may_hold_its_locks(inspect):
    threads = set()
    inspect(chain(lambda x: threads.add(threading.current_thread()) or x), X)
    assert threads == {threading.current_thread()}


def test_a_summary_keeps_the_callers_autocast_and_default_device_and_none_of_its_modes():
    flow = chain(nn.Linear(4, 4))
    with torch.autocast("cpu", torch.bfloat16), Operators() as seen:
        assert summary(flow, X).rows["linear"].output.dtype == torch.bfloat16
    assert "addmm" not in seen.counts
    with torch.device("meta"):
        report = summary(chain(lambda x: torch.empty(2)), X)
    assert report.rows["lambda"].output.device.type == "meta"


def test_only_the_nodes_that_draw_are_timed_under_a_dispatch_mode():
    class Notes(nn.Dropout):
        modes = {0.0: [], 0.5: []}  # noqa: RUF012

        def forward(self, x):
            self.modes[self.p].append(_python_dispatch._get_current_dispatch_mode() is not None)
            return super().forward(x)

    state = torch.get_rng_state()
    profile(chain(chain(Notes(0.0), Notes(0.5))), X)
    assert (Notes.modes[0.0][-5:], Notes.modes[0.5][-5:]) == ([False] * 5, [True] * 5)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
def test_a_closure_over_the_model_changes_none_of_its_tensors(inspect):
    class Net(Flow):
        def __init__(self):
            super().__init__(FlowBuilder(lambda x: self.norm(x)).through(lambda x: self.table(x)))
            self.norm = nn.BatchNorm1d(4)
            self.table = model_of(
                lambda own, x: x * own.gain.data.mul_(2), gain=nn.Parameter(X * 1)
            )

    net = Net()
    before = copy.deepcopy(net.state_dict())
    inspect(net, X)
    assert_close(net.state_dict(), before)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.is_ready = False

    def forward(self, x):
        self.mean, self.is_ready = 0.9 * self.mean + 0.1 * x.mean(0), True
        return x - self.mean


def through_a_global(module):
    return eval("lambda x: module(x)", {"module": module})


WAYS_TO_A_MODULE = {
    "closure": lambda module: lambda x: module(x),
    "default": lambda module: lambda x, inner=module: inner(x),
    "list": lambda module: (lambda modules: lambda x: modules[0](x))([module]),
    "method": lambda module: (lambda method: lambda x: method(x))(module.forward),
    "global": through_a_global,
}


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
@pytest.mark.parametrize("way", WAYS_TO_A_MODULE)
def test_a_module_that_a_function_refers_to_stays_as_it_was(inspect, way):
    tracker = Tracker()
    inspect(chain(WAYS_TO_A_MODULE[way](tracker)), X)
    assert (tracker.mean.tolist(), tracker.is_ready) == ([0] * 4, False)


def test_a_lazy_module_in_a_closure_stays_lazy_and_an_open_record_counts_nothing():
    lazy, moe = nn.LazyLinear(3), MoE(4, 2, 2)
    with record(moe) as rec:
        profile(build(lambda x: moe(x), X), X)
    flow = build(lambda x: lazy(x), X)
    run_copy(flow, ((X,), {}))
    assert (rec[""].counts.sum(), lazy.has_uninitialized_params()) == (0, True)
    assert flow(X).shape == (3, 3)


class Tagged(nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [nn.Parameter, Tagged])
@pytest.mark.parametrize("period", [1, 3])
@pytest.mark.parametrize("most_cloned", [0, 1 << 30])
def test_a_profile_changes_no_weight_whenever_it_is_written(kind, period, most_cloned, monkeypatch):
    def forward(self, x):
        assert (type(self.weight), self.weight.tag) == (kind, "kept")
        self.calls += 1
        if self.calls % period == 0:
            self.weight.data.zero_()
        return x * self.weight

    monkeypatch.setattr("flowroute.trials.running._MOST_BYTES_CLONED", most_cloned)
    layer = model_of(forward, weight=kind(torch.ones(4)), calls=0)
    layer.weight.tag = "kept"
    profile(chain(layer), X)
    assert layer.weight.tolist() == [1] * 4


def test_a_weight_that_wraps_other_tensors_is_copied():
    weight = nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)))
    run_copy(model_of(lambda own, x: own.weight.mul_(0), weight=weight), ((X,), {}))
    assert weight.a.tolist() == [1] * 4


State = collections.namedtuple("State", "total seen")


@pytest.mark.parametrize("inspect", [build, shapes, summary, profile])
def test_named_tuples_deques_arrays_and_slots_stay_as_they_were(inspect):
    class Remembers(nn.Module):
        __slots__ = ("log",)

        def forward(self, x):
            self.state.seen.append(x)
            self.log.append(x)
            for total in (self.state.total, self.queue[0], self.array):
                total += 1
            return x

    layer = Remembers()
    layer.state, layer.log = State(torch.zeros(1), []), []
    layer.queue, layer.array = collections.deque([torch.zeros(1)], 2), np.zeros(1)
    inspect(chain(layer), X)
    assert [x.item() for x in (layer.state.total, layer.queue[0], layer.array)] == [0] * 3
    assert layer.state.seen == layer.log == []


def test_a_write_that_cannot_be_kept_from_the_model_is_refused():
    norm = nn.BatchNorm1d(4)
    view = norm.running_mean[:2]
    with pytest.raises(FlowError, match="through a closure"):
        profile(chain(norm, lambda x: x + view.add_(1).sum()), X)
    assert norm.running_mean.tolist() == [0] * 4


class Trainer:
    def __init__(self):
        self.data, self.steps, self.lock = torch.ones(2), torch.zeros(()), threading.Lock()

    def __getstate__(self):
        raise AssertionError("A trainer's own way to be copied may do anything.")


def test_the_memory_of_weights_and_of_a_trainer_is_borrowed_until_it_is_written_to():
    def forward(self, writes):
        if writes:
            self.trainer.steps += 1
        return self.weight.data_ptr(), self.trainer.data.data_ptr()

    model = model_of(forward, weight=nn.Parameter(torch.ones(2)), trainer=Trainer())
    assert run_copy(model, ((False,), {})) == model(False)
    assert run_copy(model, ((True,), {}))[0] == model.weight.data_ptr()
    assert model.trainer.steps == 0


def test_a_copy_runs_its_own_train_and_its_hooks_and_raises_its_errors():
    class Merges(nn.Linear):
        def train(self, mode=True):
            self.weight.data.zero_()
            return super().train(mode)

        def note(self, module, args, output):
            self.last = output
            return output + 1

    layer = Merges(4, 1, bias=False)
    layer.register_forward_hook(layer.note)
    assert run_copy(layer, ((X,), {}), training=False).tolist() == [[1]] * 3
    assert (layer.training, layer.weight.all(), hasattr(layer, "last")) == (True, True, False)
    with pytest.raises(RuntimeError, match="does not require grad"):
        run_copy(chain(layer, lambda x: x.sum().backward()), ((X,), {}))


@pytest.mark.parametrize("inspect", [shapes, summary, profile])
def test_a_model_that_exhausts_the_stack_gets_a_flow_error(inspect):
    def deeper(x, levels=1000):
        return deeper(x, levels - 1) if levels else x

    with pytest.raises(FlowError, match="recursion limit"):
        inspect(chain(deeper), X)


def test_a_real_pass_that_exhausts_the_stack_gets_a_flow_error():
    def deeper(x):
        return deeper(x) if x.sum() > 0 else x

    with pytest.raises(FlowError, match="recursion limit"):
        summary(chain(deeper), X)
