"""`.map`, `.cascade`, several gates, and the two steps that are easily forgotten."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import (
    Cascade,
    FlowBuilder,
    FlowError,
    MoE,
    Switch,
    capture,
    draw,
    record,
    replay,
    summary,
    update_routers,
)
from flowroute.routers import SigmoidGate, SoftmaxGate, ThresholdHalting


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("dim", [0, 1, 2, -2, -3])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_map_is_a_loop_over_the_slices_in_one_call(dim, rows):
    x, linear = torch.randn(rows or 2, 2, 4, 5)[: rows or None], nn.Linear(5, 6)
    x = x if rows or not dim else x[:0]
    wanted, calls = torch.stack([linear(part) for part in x.unbind(dim)], dim), calls_of(linear)
    out = FlowBuilder().map(linear, dim=dim).build()(x)
    assert len(calls) == 1
    assert_close(out, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), linear.weight) for y in (out, wanted)))


def test_map_takes_containers_and_works_with_the_other_tools():
    frames, mask = torch.randn(2, 3, 1, 4, 4), torch.rand(2, 3)
    flow = FlowBuilder().map(lambda s: {"y": s[0].sum((1, 2, 3)) * s[1]}).build()
    assert_close(flow((frames, mask)), {"y": frames.sum((2, 3, 4)) * mask})
    encoder = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten())
    flow = FlowBuilder().input("x", shape=(None, 3, 1, 4, 4)).map(encoder, name="each").build()
    assert list(flow.state_dict()) == ["each.module.0.weight", "each.module.0.bias"]
    assert summary(flow, frames).flops == 6 * 8 * 9 * 2
    torch.compiler.reset()
    assert_close(torch.compile(flow, backend="eager", fullgraph=True)(frames), flow(frames))


@pytest.mark.parametrize(
    ("module", "dim", "stream", "words"),
    [
        (abs, 2, torch.ones(2, 3), r"The stream holds shape \(2, 3\), but dim=2"),
        (abs, 1, (torch.ones(2, 3), torch.ones(3, 2)), "Pass tensors that agree"),
        (abs, 1, ["a", "b"], "The stream holds a list"),
        (torch.sum, 1, torch.ones(2, 3), "got 6 rows from all slices, and returned a scalar"),
        (lambda x: x.sum(1), 2, torch.ones(2, 3, 4), "The result holds"),
    ],
)
def test_map_names_what_does_not_fit(module, dim, stream, words):
    with pytest.raises(FlowError, match=words):
        FlowBuilder().map(module, dim=dim).build()(stream)


def test_the_cascade_verb_adds_a_cascade():
    parts = [nn.Linear(3, 3), nn.Tanh()], [nn.Linear(3, 2), nn.Linear(3, 2)], ThresholdHalting(0.6)
    x = torch.randn(9, 3)
    assert_close(FlowBuilder().cascade(*parts).build()(x), Cascade(*parts)(x))
    assert len(FlowBuilder().cascade(*parts, all_exits=True, name="c").build().c(x)) == 2
    with pytest.raises(FlowError, match="In node 'cascade': Cascade has no option 'per_rows'"):
        FlowBuilder().cascade(*parts, per_rows=["mask"])


def with_gates(routers, experts):
    builder = FlowBuilder().gate(routers, experts)
    for name in routers:
        builder.at(f"gate:{name}").through(nn.ReLU(inplace=True)).output(name)
    return builder.build()


@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 3), (0, 3)])
@pytest.mark.parametrize("second", ["by row", "by batch"])
def test_several_gates_share_one_run_of_their_experts(shape, second):
    experts, x = [nn.Linear(3, 2) for _ in range(4)], torch.randn(shape)
    other = SigmoidGate(3, 4) if second == "by row" else lambda x: x.mul_(0).sum() + torch.ones(4)
    routers = {"click": SoftmaxGate(3, 4), "buy": other}
    wanted = {k: FlowBuilder().gate(r, experts).build()(x).relu() for k, r in routers.items()}
    flow, calls = with_gates(routers, experts), calls_of(experts[0])
    out = flow(x)
    assert len(calls) == 1
    assert_close(out, wanted)
    totals = [(y["click"] + 2 * y["buy"]).sum() for y in (out, wanted)]
    assert_close(*(torch.autograd.grad(total, list(flow.parameters())) for total in totals))


def test_several_gates_take_keywords_and_work_with_the_other_tools():
    experts, x = [nn.Linear(3, 2) for _ in range(2)], torch.randn(5, 3)
    routers = {"a": SoftmaxGate(3, 2), "b": lambda x, user: user.softmax(1)}
    builder = FlowBuilder().input("x").input("user").gate(routers, experts).using("user")
    flow, user = builder.merge("cat").build(), torch.tensor([[0, 99.0]] * 5)
    assert_close(flow(x, user)[:, 2:], experts[1](x))
    assert "gate.router.a.weight" in flow.state_dict()
    assert summary(flow, x, user).flops == 3 * 60 + 80
    assert "gate" in draw(flow).dot
    torch.compiler.reset()
    assert_close(torch.compile(flow, backend="eager", fullgraph=True)(x, user), flow(x, user))
    with pytest.raises(FlowError, match="router name 'eval' is taken"):
        FlowBuilder().gate({"eval": abs}, experts)
    with pytest.raises(FlowError, match="dict of routers is empty"):
        FlowBuilder().gate({}, experts)


@pytest.mark.parametrize(
    "use",
    [
        lambda builder: builder(torch.ones(2)),
        lambda builder: builder.parameters(),
        lambda builder: builder.to("cpu"),
        lambda builder: builder.graph,
        lambda builder: FlowBuilder(builder),
        lambda builder: Switch(abs, [builder, abs]),
        lambda builder: summary(builder, torch.ones(2)),
        lambda builder: record(builder).__enter__(),
        draw,
    ],
)
def test_a_forgotten_build_is_named(use):
    with pytest.raises(FlowError, match=r"FlowBuilder.*\.build\(\)"):
        use(FlowBuilder(nn.Tanh()))
    assert not hasattr(FlowBuilder(), "forward")


@pytest.mark.parametrize(
    "use",
    [
        lambda _, rec: rec.aux_loss,
        lambda _, rec: rec[""],
        lambda _, rec: dict(rec),
        lambda model, rec: replay(model, rec).__enter__(),
        update_routers,
    ],
)
def test_a_record_that_was_never_entered_is_named(use):
    model = MoE(4, 4, 2)
    with pytest.raises(FlowError, match=r"not opened by `with record\(...\) as"):
        use(model, record(model))


def test_a_capture_that_was_never_entered_is_named():
    with pytest.raises(FlowError, match="not opened by `with capture"):
        capture(FlowBuilder(nn.Tanh()).build(), "tanh")["tanh"]
