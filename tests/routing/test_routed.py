"""What `Routed` does for every routed module: keywords, nesting, and a place in the tools."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import (
    Cascade,
    FlowError,
    Loop,
    MoE,
    Switch,
    draw,
    record,
    replay,
    shapes,
    summary,
)
from flowroute.routers import FixedRouter, InputRouter
from flowroute.routing import choice, routed
from flowroute.routing.gate import Gate
from flowroute.routing.recording import log
from flowroute.routing.recording.replay import replayed
from flowroute.routing.routed import MAX_NESTING, Routed, call_part
from flowroute.routing.switch import has_standard_run

from ..helpers import chain, python_calls


class Fallback(Routed):
    """A new kind: the rows that `is_hard` picks take `large`, and the others `small`."""

    def __init__(self, is_hard, small, large):
        super().__init__()
        self.is_hard, self.small, self.large = is_hard, small, large
        self._check_nesting()

    def _deciding_name(self):
        return "is_hard"

    def _called_parts(self):
        return {"small": self.small, "large": self.large}

    def _branch_keys(self):
        return ["small", "large"]

    def _run_parts(self, x, keywords):
        hard = call_part(self.is_hard, "`is_hard`", x, keywords.deciding, len(x))
        hard = replayed(self, x, hard)
        hard = hard.index if isinstance(hard, choice.Routing) else hard
        log.report(self, hard, (len(x),))
        out = x.new_zeros(len(x), 2)
        for rows, (name, part) in zip((~hard, hard), self._called_parts().items(), strict=True):
            out[rows] = call_part(part, f"`{name}`", x[rows], {}, int(rows.sum()))
        return out


X = torch.tensor([1.0, -1, -1, -1])[:, None].repeat(1, 4)


@pytest.fixture
def fallback():
    large = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 2, bias=False))
    return Fallback(lambda x, limit=0: x[:, 0] > limit, nn.Linear(4, 2, bias=False), large)


def test_a_new_routed_module_is_recorded_and_replayed(fallback):
    with record(fallback) as rec:
        expected = fallback(X)
    assert rec[""].counts.tolist() == [3, 1]
    with replay(fallback, rec):
        assert_close(fallback(X, limit=5), expected)


def test_a_new_routed_module_takes_just_the_keywords_that_its_parts_use(fallback):
    outer = Switch(FixedRouter(0), [fallback, abs], whole=["limit", "typo"])
    assert_close(outer(X, limit=5), fallback.small(X))
    for model in (fallback, outer):
        with pytest.raises(FlowError, match="gets the keyword 'typo'"):
            model(X, typo=1)


def test_a_new_routed_module_has_shapes_and_a_summary(fallback):
    flow = chain(fallback, shape=(None, 4))
    assert shapes(flow)["fallback"].shape == (None, 2)
    report = summary(flow, X)
    assert (report.parameters, report.active_parameters) == (8 + 48, 48)
    assert (report.cheapest_flops, report.costliest_flops) == (4 * 16, 4 * 96)
    assert report.observed_flops == 3 * 16 + 96


def test_a_new_routed_module_is_drawn_with_its_shares(fallback):
    flow = chain(fallback)
    with record(flow) as rec:
        flow(X)
    picture = draw(flow, record=rec).dot
    assert [
        word for word in ("is_hard", "small", "large", "75%", "25%") if word not in picture
    ] == []


def by_limit(x, limit):
    return x[:, 0] > limit


def scaled(x, gain):
    return x * gain


def even(x, limit):
    return torch.full((len(x), 2), 0.5)


WITH_KEYWORDS = {
    "switch": lambda: Switch(by_limit, [scaled, abs], whole=["gain"]),
    "gate": lambda: Gate(even, [scaled, abs]),
    "loop": lambda: Loop(scaled, until=by_limit, max_steps=3, whole=["gain"]),
    "cascade": lambda: Cascade([scaled] * 2, [abs] * 2, by_limit, whole=["gain"]),
}


@pytest.mark.parametrize("kind", WITH_KEYWORDS)
def test_each_keyword_is_checked_once_in_a_call(kind):
    model = WITH_KEYWORDS[kind]()
    with python_calls() as calls:
        model(X, limit=0, gain=2)
    assert calls[Routed._sort_keywords.__code__] == 1
    assert calls[Routed._is_used_by_others.__code__] == 1  # for `gain`


def test_route_alone_refuses_a_keyword_that_nobody_gets():
    with pytest.raises(FlowError, match="gets the keyword 'typo'"):
        WITH_KEYWORDS["switch"]().route(X, limit=0, typo=1)


def test_a_route_that_is_assigned_to_one_switch_is_used():
    switch = Switch(InputRouter("to"), [torch.neg, abs])
    switch.route = lambda stream: 1
    assert_close(switch(X), X.abs())


def test_a_patch_of_route_or_run_on_the_class_is_used():
    switch = Switch(FixedRouter(0), [torch.neg, abs])
    with mock.patch.object(Switch, "route", return_value=1):
        assert_close(switch(X), X.abs())
    with mock.patch.object(Switch, "run", return_value="patched"):
        assert switch(X) == "patched"


@pytest.mark.parametrize("base", [Switch, MoE, Loop, Cascade])
def test_a_subclass_may_give_its_members_any_public_name(base):
    names = ("run_parts", "run_branches", "branch_keys", "control_flow", "called_parts")
    mine = type("Mine", (base,), dict.fromkeys(names))
    arguments = {
        Switch: (FixedRouter(0), [abs, abs]),
        MoE: (X.shape[-1], 2, 2),
        Loop: (abs,),
        Cascade: ([abs], [abs], lambda out: True),
    }
    model = mine(*arguments[base], **({"times": 2} if base is Loop else {}))
    with record(model) as rec:
        assert model(X).shape == X.shape
    assert rec[""].counts.sum() >= len(X)


def test_a_subclass_keeps_its_own_members_also_when_it_is_compiled():
    class Mine(Switch):
        _calls = 0

        def route(self, stream):
            self._calls += 1
            return 1

    class Further(Mine):
        _calls = 10

    switch = Further(FixedRouter(0), [torch.neg, abs])
    assert_close(torch.compile(switch, fullgraph=True, backend="eager")(X), X.abs())
    assert switch._calls == 11


def test_a_mixture_reads_its_slots_once_and_its_experts_hooks_get_tensors():
    moe, seen = MoE(4, 5, 3), []
    moe.branches.register_forward_pre_hook(lambda _, args: seen.append([x.shape for x in args]))
    with python_calls() as calls:
        moe(torch.randn(2, 3, 4), valid=torch.rand(2, 3) > 0.5)
    assert calls[choice.checked_fields.__code__] == 1
    assert seen == [[(6, 4), (6, 2), (6, 2), (6, 2)]]


def test_a_subclass_has_the_standard_run_unless_it_changes_how_branches_run():
    class OwnRoute(Switch):
        def route(self, stream):
            return 0

    class OwnRun(Switch):
        def run(self, stream, routing):
            return stream

    switches = [cls(FixedRouter(0), [abs, abs]) for cls in (Switch, OwnRoute, OwnRun)]
    assert list(map(has_standard_run, [*switches, MoE(4, 4, 2)])) == [True, True, False, False]


NESTED = {
    "switch": lambda inner: Switch(FixedRouter(0), [inner, abs], whole=["gain"]),
    "gate": lambda inner: Gate(lambda x: torch.full((len(x), 2), 0.5), [inner, abs]),
    "loop": lambda inner: Loop(inner, times=1, whole=["gain"]),
    "cascade": lambda inner: Cascade([inner], [abs], abs, whole=["gain"]),
    "between layers": lambda inner: Loop(nn.Sequential(inner), times=1, whole=["gain"]),
}


def nested(kind, depth):
    model = nn.Identity()
    for _ in range(depth):
        model = NESTED[kind](model)
    return model


@pytest.mark.parametrize("kind", NESTED)
def test_nesting_past_the_limit_is_refused_when_it_is_built(kind):
    with pytest.raises(FlowError, match="nested too deeply"):
        nested(kind, 1000)
    assert nested(kind, 40)(X).shape == X.shape


@pytest.mark.parametrize("kind", ["switch", "loop", "cascade", "between layers"])
def test_the_deepest_nesting_can_be_called_copied_pickled_and_inspected(kind):
    model = nested(kind, MAX_NESTING)
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same(X).shape == X.shape
    with pytest.raises(FlowError, match="nested too deeply: over 64 levels"):
        NESTED[kind](model)
    assert summary(model, X).flops == 0


def test_the_modules_between_switches_count_towards_the_limit():
    model = nn.Identity()
    with pytest.raises(FlowError, match="nested too deeply"):  # noqa: PT012
        for _ in range(MAX_NESTING):
            model = NESTED["switch"](nn.Sequential(nn.Sequential(model)))
    assert copy.deepcopy(model)(X).shape == X.shape


@pytest.mark.parametrize("kind", NESTED)
def test_the_check_of_the_nesting_takes_linear_work(kind):
    work = []
    for depth in (MAX_NESTING // 2, MAX_NESTING):
        with python_calls() as calls:
            nested(kind, depth)
        work.append(calls[routed.children_of.__code__])
    assert 0 < work[1] <= 2 * work[0] + 2


@pytest.mark.parametrize("kwargs", [{}, {"gain": 2}])
def test_nesting_that_is_assigned_later_is_refused_in_the_call(kwargs):
    outer = inner = NESTED["switch"](scaled)
    for _ in range(1000):
        inner.branches[0] = inner = NESTED["switch"](scaled)
    with pytest.raises(FlowError, match="^Switches, .* nested too deeply"):
        outer(X, **kwargs)


def test_a_branchs_own_endless_recursion_keeps_its_type():
    def endless(x):
        return endless(x)

    with pytest.raises(RecursionError):
        NESTED["switch"](endless)(X)


def loops(depth, times=3):
    model = nn.Linear(4, 4, bias=False)
    for _ in range(depth):
        model = Loop(model, times=times)
    return chain(model)


@pytest.mark.parametrize("depth", [1, 4, 12])
def test_a_summary_of_nested_loops_runs_the_body_once_more_for_each_level(depth):
    with python_calls() as calls:
        report = summary(loops(depth), X)
    assert report.flops == 3**depth * 4 * 32
    assert 0 < calls[nn.Linear.forward.__code__] <= depth + 1


def test_nested_loops_have_the_activation_memory_of_one_loop_of_as_many_steps():
    nested, flat = summary(loops(3), X), summary(loops(1, times=27), X)
    assert nested.activation_bytes == flat.activation_bytes > 0


def test_a_summary_gives_up_on_nested_loops_whose_shapes_never_settle(monkeypatch):
    monkeypatch.setattr("flowroute.flow.shapes.control._MOST_STEPS", 8)
    model = Loop(torch.t, times=3)
    for _ in range(12):
        model = Loop(model, times=3)
    with python_calls() as calls:
        report = summary(chain(model, shape=(2, 3)))
    assert report.flops is None
    assert 0 < calls[Routed.forward.__wrapped__.__code__] < 200
