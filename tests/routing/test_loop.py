import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowBuilder, FlowError, Loop, record, replay, update_routers
from flowroute.routers import LearnedHalting, ThresholdHalting

from ..helpers import Operators, Spy, gradients


class Countdown(nn.Module):
    """Transforms the features, and counts each row's budget down."""

    def __init__(self, device=None):
        super().__init__()
        self.linear = nn.Linear(3, 3, device=device)
        self.rows = []

    def forward(self, stream):
        x, budget = stream
        self.rows.append(len(x))
        return self.linear(x).tanh(), budget - 1


def is_spent(stream):
    return stream[1] <= 0


def has_budget(stream):
    return stream[1] > 0


@given(st.lists(st.integers(0, 6), max_size=7), st.integers(1, 5), st.booleans())
def test_a_loop_equals_one_python_loop_per_row(device, budgets, max_steps, tests_first):
    body, x = Countdown(device), torch.randn(len(budgets), 3, device=device, requires_grad=True)
    condition = {"while_": has_budget} if tests_first else {"until": is_spent}
    loop = Loop(body, max_steps=max_steps, **condition)
    with record(loop, states=True) as rec:
        out, left = loop((x, torch.tensor(budgets, device=device).long()))

    steps = [min(max(budget, 0 if tests_first else 1), max_steps) for budget in budgets]
    assert sum(body.rows) == sum(steps)
    assert rec[""].steps.tolist() == steps
    assert rec[""].counts.tolist() == [steps.count(n) for n in range(max_steps + 1)]
    assert left.tolist() == [budget - n for budget, n in zip(budgets, steps, strict=True)]

    def after(limit):
        rows = []
        for row, n in zip(x, steps, strict=True):
            for _ in range(min(n, limit)):
                row = body.linear(row).tanh()
            rows.append(row)
        return torch.stack(rows) if rows else x

    assert_close(out, after(max_steps))
    sources = [x, *body.parameters()]
    assert_close(gradients(out, sources), gradients(after(max_steps), sources))
    (states,) = rec[""].states
    assert not budgets or len(states) == max(steps)
    for step, (state, _) in enumerate(states, 1):
        assert_close(state, after(step))


def test_times_is_exactly_the_body_repeated():
    assert Loop(lambda n: n * 2, times=5)(1) == 32
    assert Loop(lambda n: n * 2, times=5, max_steps=3)(1) == 8
    assert Loop(torch.neg, times=0)("anything") == "anything"
    assert Loop(nn.AvgPool1d(2), times=3)(torch.ones(2, 1, 16)).shape == (2, 1, 2)


@pytest.mark.parametrize("form", [bool, torch.tensor, lambda b: torch.tensor([b])])
def test_one_bool_decides_for_the_whole_batch(form):
    loop = Loop(lambda x: x[1:], until=lambda x: form(len(x) <= 2), max_steps=9)
    with record(loop) as rec:
        assert loop(torch.arange(5)).tolist() == [3, 4]
    assert rec[""].steps.tolist() == [3] * 5


def test_tokens_halt_one_by_one_with_their_keywords():
    def body(x, rate, scale):
        assert x.ndim == 2
        return x + rate[:, None] * scale

    def until(x, goal):
        return x[:, 0] >= goal

    loop = Loop(body, until=until, max_steps=9, row_dims=-1, per_row=["rate"], whole=["scale"])
    with record(loop) as rec:
        out = loop(torch.zeros(2, 2, 1), rate=torch.tensor([[1, 2], [3, 6]]), scale=1.0, goal=5)
    assert out[..., 0].tolist() == [[5, 6], [6, 6]]
    assert rec[""].steps.tolist() == [[5, 3], [2, 1]]


def test_a_body_that_works_in_place_changes_neither_the_input_nor_a_finished_row():
    x = torch.tensor([0.0, 2.0, 5.0])
    loop = Loop(lambda x: x.add_(1), until=lambda x: x >= 3, max_steps=9)
    with record(loop, states=True) as rec:
        assert loop(x).tolist() == [3, 3, 6]
    assert x.tolist() == [0, 2, 5]
    assert [state.tolist() for state in rec[""].states[0]] == [[1, 3, 6], [2, 3, 6], [3, 3, 6]]


def test_the_verb_takes_keywords_through_using():
    builder = FlowBuilder().input("x").input("goal")
    builder.loop(lambda x: x + 1, until=lambda x, goal: x >= goal, max_steps=9, per_row=["goal"])
    flow = builder.using("goal").build()
    assert list(flow.graph.nodes) == ["loop"]
    assert flow(torch.zeros(2), torch.tensor([4, 1])).tolist() == [4, 1]


def test_threshold_halting_scores_the_stream_and_can_be_retuned():
    loop = Loop(lambda x: x + 1, until=ThresholdHalting(-2.5, lambda x: x[:, :1]), max_steps=9)
    x = torch.tensor([[-9.0], [0.0]])
    assert loop(x).flatten().tolist() == [-2, 1]
    loop.until.threshold = -7
    assert loop(x).flatten().tolist() == [-7, 1]


def pondered(loop, row):
    """One row's result, steps and remainder, by the definition."""
    mean, spent = 0, 0
    for step in range(1, loop.max_steps + 1):
        row = loop.body(row)
        chance = torch.sigmoid(loop.until.weight[0] @ row + loop.until.bias[0])
        if step == loop.max_steps or spent + chance >= 1 - loop.until.epsilon:
            return mean + (1 - spent) * row, step, 1 - spent
        mean, spent = mean + chance * row, spent + chance


def pondering_loop(max_steps=5, device=None, **options):
    body = nn.Sequential(nn.ReLU(inplace=False), nn.Linear(3, 3))
    loop = Loop(body, until=LearnedHalting(3, ponder_coef=0.5), max_steps=max_steps, **options)
    with torch.no_grad():
        loop.until.weight.mul_(6)
    return loop.to(device)


@given(st.integers(0, 99), st.integers(1, 6), st.integers(1, 8))
def test_learned_halting_equals_its_definition(device, seed, max_steps, n_rows):
    torch.manual_seed(seed)
    loop = pondering_loop(max_steps, device).double()
    x = torch.randn(n_rows, 3, device=device).double().requires_grad_()
    with record(loop) as rec:
        out = loop(x)
    rows, steps, remainders = zip(*(pondered(loop, row) for row in x), strict=True)
    ponder = (sum(steps) + sum(remainders) + out.new_zeros(())) / n_rows
    assert rec[""].steps.tolist() == list(steps)
    assert_close(rec[""].losses["ponder"].double(), ponder)
    actual, expected = out + rec.aux_loss, torch.stack(rows) + 0.5 * ponder
    assert_close(actual, expected)
    sources = [x, *loop.parameters()]
    assert_close(gradients(actual, sources), gradients(expected, sources))


@pytest.mark.parametrize("max_steps", [1, 5])
def test_learned_halting_copies_no_number_from_the_host(device, max_steps):
    loop, x = pondering_loop(max_steps, device), torch.randn(6, 3, device=device)
    nn.init.constant_(loop.until.bias, -50)  # so that all rows leave together, at the limit
    with record(loop) as rec, Operators() as ran:
        loop(x)
    assert rec[""].steps.tolist() == [max_steps] * 6
    assert ran.counts["lift_fresh"] == 0  # what makes a tensor of Python's data


def test_the_ponder_cost_teaches_a_loop_to_halt_sooner():
    loop, x = pondering_loop(8), torch.randn(64, 3)
    nn.init.constant_(loop.until.bias, -2)
    optimizer, means = torch.optim.Adam(loop.until.parameters(), lr=0.2), []
    for _ in range(30):
        with record(loop) as rec:
            loop(x)
        optimizer.zero_grad()
        rec.aux_loss.backward()
        optimizer.step()
        update_routers(loop, rec)
        means.append(rec[""].steps.double().mean())
    assert means[-1] < means[0] - 1


def test_learned_halting_keeps_the_bodys_type_and_suits_a_body_that_works_in_place():
    loop, x = pondering_loop(), torch.randn(6, 3)
    in_place = copy.deepcopy(loop)
    in_place.body[0].inplace = True
    for model in (loop, in_place):
        model(x).sum().backward()
    assert_close([p.grad for p in in_place.parameters()], [p.grad for p in loop.parameters()])
    assert loop.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("learned", [False, True])
def test_a_replay_takes_the_recorded_steps(learned):
    loop, x = pondering_loop(), torch.randn(16, 3) * 3
    if not learned:
        loop.until = ThresholdHalting(0.0, nn.Linear(3, 1))
    with record(loop) as before:
        loop(x)
    assert len(before[""].steps.unique()) > 1
    for parameter in loop.until.parameters():
        nn.init.constant_(parameter, -5)
    with record(loop) as changed:
        loop(x)
    with replay(loop, before), record(loop) as after:
        loop(x)
    assert after[""].steps.tolist() == before[""].steps.tolist() != changed[""].steps.tolist()


def test_a_checkpoint_recomputes_a_recorded_loop_after_the_record_has_closed():
    loop, x = pondering_loop(), torch.randn(8, 3, requires_grad=True)
    results = []
    for run in (loop, lambda x: checkpoint(loop, x, use_reentrant=False)):
        with record(loop, states=True) as rec:
            out = run(x)
        results.append(gradients(out + rec.aux_loss, [x, *loop.parameters()]))
    assert_close(*results)


def test_a_compiled_loop_gives_the_same():
    x = torch.randn(8, 3)
    fixed = Loop(nn.Linear(3, 3), times=3)
    assert_close(torch.compile(fixed, backend="aot_eager", fullgraph=True)(x), fixed(x))
    halting = pondering_loop()
    assert_close(torch.compile(halting, backend="aot_eager")(x), halting(x))


@pytest.mark.parametrize(("idle", "zeros"), [("auto", False), ("zero", True), ("run", True)])
def test_a_body_that_never_ran_gets_what_idle_says(idle, zeros):
    body = nn.Sequential(nn.Linear(1, 1), spy := Spy())
    loop = Loop(body, while_=lambda x: x > 9, max_steps=3, idle=idle)
    loop(torch.zeros(2, 1, requires_grad=True)).sum().backward()
    assert (body[0].weight.grad == 0) if zeros else body[0].weight.grad is None
    assert [len(x) for x in spy.seen] == ([0, 0, 0] if idle == "run" else [])


def test_a_high_max_steps_costs_nothing():
    loop = Loop(lambda x: x + 1, until=lambda x: x > 1, max_steps=10**12)
    with record(loop) as rec:
        loop(torch.zeros(2))
    assert rec[""].counts[:4].tolist() == [0, 0, 2, 0]


def until(condition, body=torch.abs, **options):
    return Loop(body, until=condition, max_steps=3, **options)


def first_leaves(x):
    return torch.arange(len(x)) == 0


X = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Loop(abs, until=bool), "might never end. Pass `max_steps`"),
        (lambda: Loop(abs, while_=bool), "might never end"),
        (lambda: FlowBuilder().loop(abs, until=bool), "In node 'loop'.*max_steps"),
        (lambda: FlowBuilder().loop(abs, times=2, rows=1), "no option 'rows'"),
        (lambda: Loop(abs), "exactly one of"),
        (lambda: Loop(abs, until=bool, while_=bool, max_steps=2), "exactly one of"),
        (lambda: Loop(abs, times=-1), "times is -1"),
        (lambda: Loop(abs, until=bool, max_steps=0), "max_steps is 0"),
        (lambda: Loop(nn.ReLU, times=1), "Pass an instance"),
        (lambda: Loop(abs, while_=LearnedHalting(2), max_steps=2), "as `until`"),
        (lambda: until(lambda x: x.sum(1))(X), "In `until`: It returned torch.float32"),
        (lambda: until(lambda x: x > 0)(X), r"shape \(3, 2\) for the 3 rows"),
        (lambda: until(lambda x: None)(X), "returned None"),
        (lambda: until(first_leaves, lambda x: x.repeat(1, 2))(X), "steps 1 and 2.*differ"),
        (lambda: until(lambda _: first_leaves(X), lambda x: x[:2])(X), "3 rows.*holds 2 rows"),
        (lambda: until(bool, lambda x, y: x)(X, y=1), "list it in `per_row`"),
        (lambda: until(first_leaves)(X, y=1), "keyword 'y'"),
        (lambda: until(LearnedHalting(2))(torch.ones(3, 4, 2)), "row_dims=-1"),
        (lambda: until(ThresholdHalting(0.5))(torch.ones(3, 1)), "two or more classes"),
        (lambda: ThresholdHalting(90), "at most 1"),
        (lambda: ThresholdHalting("high"), "threshold is 'high'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()


def test_states_must_be_asked_for():
    loop = Loop(abs, times=1)
    with record(loop) as rec:
        loop(X)
    with pytest.raises(FlowError, match="states=True"):
        _ = rec[""].states


def test_an_error_in_the_body_names_the_step():
    with pytest.raises(ZeroDivisionError) as caught:
        Loop(lambda n: n - 1 + 0 / n, times=9)(2)
    assert caught.value.__notes__ == ["Raised in the body, at step 3."]


def test_a_condition_that_works_in_place_leaves_the_stream_alone():
    loop = Loop(lambda x: x - 1, until=lambda x: x.relu_() > 9, max_steps=3)
    assert loop(torch.zeros(2)).tolist() == [-3, -3]


def test_a_mask_in_the_stream_of_learned_halting_stays_a_mask():
    class OnFeatures(LearnedHalting):
        def forward(self, stream):
            return super().forward(stream[0])

    loop = Loop(lambda stream: (stream[0].sin(), stream[1]), until=OnFeatures(2), max_steps=4)
    mask = torch.tensor([0, -torch.inf]).expand(3, 2)
    out, carried = loop((torch.randn(3, 2), mask))
    assert_close(carried, mask)
    out[:, 0].add(carried.exp().sum()).sum().backward()
    assert loop.until.weight.grad.isfinite().all()


def test_a_replay_of_learned_halting_keeps_its_weights_a_mean():
    loop, x = Loop(lambda x: x + 1, until=LearnedHalting(1), max_steps=6), torch.zeros(1, 1)
    nn.init.zeros_(loop.until.weight), nn.init.constant_(loop.until.bias, -9)
    with record(loop) as rec:
        loop(x)
    nn.init.zeros_(loop.until.bias)
    with replay(loop, rec):
        assert loop(x).item() == 1.5
