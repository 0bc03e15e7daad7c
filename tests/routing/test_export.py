"""An exported model routes each new input anew."""

import inspect
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import (
    Cascade,
    Flow,
    FlowBuilder,
    FlowError,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    export_onnx,
)
from flowroute.routers import ArgmaxRouter, ExpertChoiceRouter, InputRouter, TopKRouter
from flowroute.routing.dispatch import stable_order

from ..helpers import chain, gradients, linears, model_of

BATCH = {0: torch.export.Dim("batch")}


def is_positive(x):
    return x[:, 0] > 0


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


MODELS = {
    "whole batch": lambda: Switch(lambda x: x.sum() > 0, linears(2)),
    "per row": lambda: Switch(ArgmaxRouter(nn.Linear(4, 3)), linears(3), row_dims=-1),
    "top-k": lambda: Switch(TopKRouter(4, 3, k=2), linears(3), row_dims=-1),
    "capacity": lambda: Switch(TopKRouter(4, 3, k=2, capacity_factor=1.0), linears(3), row_dims=-1),
    "nested": lambda: Switch(lambda x: x[:, 0, 0] > 0, [attention(), MODELS["per row"]()]),
    "moe": lambda: MoE(4, 6, 3, shared=1, bias=True),
    "flow": lambda: chain(nn.Linear(4, 4), MoE(4, 6, 3), torch.tanh, shape=(None, 5, 4)),
    "loop": lambda: Loop(nn.Linear(4, 4), until=is_positive, max_steps=3, row_dims=2),
    "cascade": lambda: Cascade(linears(3), linears(3), is_positive, row_dims=2),
    "depths": lambda: MixtureOfDepths(4, nn.Linear(4, 4), 0.5),
    "depths of attention": lambda: MixtureOfDepths(4, attention(), 0.5),
    "depths that compare": lambda: MixtureOfDepths(4, attention(), 0.5, causal=False),
    "expert choice": lambda: MoE(4, 6, 3, router=ExpertChoiceRouter(4, 3)),
    "soft": lambda: SoftMoE(4, GroupedMLP(4, 6, 3)),
}


def inputs_that_route_differently():
    all_alike = torch.randn(4).repeat(6, 5, 1)
    return [torch.randn(7, 5, 4), all_alike, -all_alike, torch.randn(1, 5, 4)]


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


def in_onnxruntime(program):
    onnxruntime = pytest.importorskip("onnxruntime")
    exported = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])

    def run(*args):
        feeds = {x.name: arg.numpy() for x, arg in zip(session.get_inputs(), args, strict=True)}
        return torch.from_numpy(session.run(None, feeds)[0])

    return run


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_an_exported_model_takes_other_batches_and_routes_in_torch_and_onnxruntime(
    kind, with_gradients
):
    model = MODELS[kind]().eval()
    with torch.set_grad_enabled(with_gradients):
        program = torch.export.export(model, (torch.randn(3, 5, 4),), dynamic_shapes=(BATCH,))
    for run in (reloaded(program), in_onnxruntime(program)):
        for x in inputs_that_route_differently():
            assert_close(run(x), model(x))


@pytest.mark.parametrize("kind", ["top-k", "flow"])
def test_strict_export_works_too(kind):
    model = MODELS[kind]().eval()
    example = (torch.randn(3, 5, 4),)
    run = torch.export.export(model, example, dynamic_shapes=(BATCH,), strict=True).module()
    for x in inputs_that_route_differently():
        assert_close(run(x), model(x))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_an_exported_sort_keeps_ties_in_their_order(dtype, descending):
    model = model_of(lambda self, x: stable_order(x, descending=descending))
    values = torch.randint(-3, 4, (3, 200)).to(dtype)
    values[0] = 1
    assert_close(torch.export.export(model, (values,)).module()(values), model(values))


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), norm
        self.scale = torch.rand(4, 1, 1)  # neither a parameter nor a buffer

    def forward(self, x):
        x = x + self.norm(self.conv(x)).relu_() * self.scale
        pooled = nn.functional.adaptive_avg_pool2d(x, 1)
        return pooled.view(pooled.size(0), -1)  # which fails on zero rows


def cnn(norm):
    """The second switch comes after sizes that depend on the data, and its cascade is nested."""
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    first = Switch(
        lambda x: x[:, 0, 0, 0] > 0, [nn.Identity(), nn.Sequential(nn.Conv2d(4, 4, 1), norm())]
    )
    cascade = Cascade([nn.Identity()] * 2, [pooled, Block(norm())], is_positive)
    model = nn.Sequential(first, Switch(lambda x: x[:, 1, 0, 0] > 0, [cascade, Block(norm())]))
    model(torch.randn(64, 4, 3, 3))  # for BatchNorm's statistics
    return model.eval()


def images():
    return [torch.randn(9, 4, 3, 3), torch.ones(3, 4, 3, 3), -torch.ones(1, 4, 3, 3)]


NORMS = {"batch": lambda: nn.BatchNorm2d(4), "group": lambda: nn.GroupNorm(2, 4)}


@pytest.mark.parametrize("norm", NORMS)
def test_a_cnn_runs_in_onnxruntime_only_where_it_has_rows(norm):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = cnn(NORMS[norm])
    program = export_onnx(model, (images()[0],), dynamic_shapes=(BATCH,), verbose=False)
    outermost = {node.op_type for node in program.model.graph}
    assert "If" in outermost
    assert "Conv" not in outermost
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for x in images():
        (out,) = session.run(None, {"input": x.numpy()})
        assert_close(torch.from_numpy(out), model(x), atol=1e-4, rtol=1e-4)


def with_a_literal(self, x):
    return self.conv(x - torch.tensor([0.1, 0.2, 0.3, 0.4]).view(4, 1, 1))


def with_an_assignment(self, x):
    out = self.conv(x)
    out[:, 0] = 0
    return out


def with_a_cached_table(self, x):
    if self.table is None:
        self.table = torch.arange(4.0).cos().view(4, 1, 1)
    return self.conv(x) * self.table


def with_a_counter(self, x):
    self.calls += 1
    return self.conv(x)


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.conv(x)


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "is_skipped"),
    [
        (with_a_literal, True),
        (with_an_assignment, True),
        (with_a_cached_table, False),
        (with_a_counter, False),
        (without_autocast, False),
    ],
)
def test_a_branch_for_images_of_any_size_is_stored_and_converted(forward, is_skipped):
    branches = [model_of(forward, conv=nn.Conv2d(4, 4, 3, stride=2, padding=1)) for _ in range(2)]
    for branch in branches:
        branch.table = None
        branch.register_buffer("calls", torch.tensor(0))
    model = nn.Sequential(Switch(lambda x: x[:, 0, 0, 0] > 0, branches)).eval()
    shapes = (dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC),)
    with torch.no_grad():
        program = torch.export.export(model, (torch.randn(3, 4, 8, 8),), dynamic_shapes=shapes)
    assert any(x.target is torch.ops.higher_order.cond for x in program.graph.nodes) == is_skipped
    torch.export.save(program, file := io.BytesIO())
    for run in (torch.export.load(file).module(), in_onnxruntime(program)):
        for x in (torch.randn(9, 4, 7, 10), torch.ones(2, 4, 6, 5)):
            assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_program_for_inference_skips_an_idle_branch():
    model = nn.Sequential(cnn(NORMS["batch"])[0], cnn(NORMS["batch"])[1].branches[0])
    with torch.no_grad():
        run = torch.export.export(model, (images()[0],), dynamic_shapes=(BATCH,)).module()
        for x in images():
            with torch.profiler.profile() as exported:
                out = run(x)
            with torch.profiler.profile() as eager:
                assert_close(out, model(x))
            counts = [sum(e.name == "aten::conv2d" for e in p.events()) for p in (exported, eager)]
            assert counts[0] == counts[1]


@pytest.mark.parametrize("norm", NORMS)
def test_a_program_that_is_exported_with_gradients_keeps_them(norm):
    model = cnn(NORMS[norm])
    program = torch.export.export(model, (images()[0],), dynamic_shapes=(BATCH,))
    run, converted = program.module(), in_onnxruntime(program)
    for x in images():
        assert_close(converted(x), model(x), atol=1e-4, rtol=1e-4)
        x.requires_grad_()
        got, expected = (
            gradients(m(x), [x, *(m.get_parameter(name) for name, _ in model.named_parameters())])
            for m in (run, model)
        )
        assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_an_exported_branch_gets_its_keywords_and_the_weights_of_a_closure():
    pytest.importorskip("onnxruntime")
    layer = nn.Linear(4, 4)
    branches = [lambda x, gain, shift: {"y": layer(x) * gain + shift, "none": None}] * 2
    switch = Switch(is_positive, branches, per_row=["gain"], whole=["shift"])

    def forward(self, x, gain, shift):
        return self.switch(x, gain=gain, shift=shift)["y"]

    model = model_of(forward, switch=switch, layer=layer)
    inputs = torch.randn(5, 4), torch.randn(5, 1), torch.randn(4)
    with torch.no_grad():
        program = torch.export.export(model, inputs, dynamic_shapes=(BATCH, BATCH, None))
    run = in_onnxruntime(program)
    for x in (inputs[0], inputs[0].abs()):
        assert_close(run(x, *inputs[1:]), model(x, *inputs[1:]))


def by_domain():
    builder = FlowBuilder().input("x").input("domain")
    return builder.switch(InputRouter("domain"), linears(3)).using("domain").build().eval()


def test_a_flows_dynamic_shapes_go_by_input_name_and_a_bad_index_still_fails():
    flow, x = by_domain(), torch.randn(4, 4)
    example, shapes = (torch.randn(3, 4), torch.arange(3)), {"x": BATCH, "domain": BATCH}
    program = torch.export.export(flow, example, dynamic_shapes=shapes)
    for run in (reloaded(program), in_onnxruntime(program)):
        assert_close(run(x, torch.tensor([2, 0, 2, 2])), flow(x, torch.tensor([2, 0, 2, 2])))
        for bad in (3, -1):
            with pytest.raises(Exception, match="Runtime assertion|ONNXRuntimeError"):
                run(x, torch.tensor([2, 0, bad, 2]))


def test_onnx_export_takes_the_model_itself(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    flow, path, x = MODELS["flow"]().eval(), tmp_path / "flow.onnx", torch.randn(9, 5, 4)
    torch.onnx.export(flow, (x[:3],), path, dynamic_shapes={"x": {0: "batch"}}, verbose=False)
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), flow(x))


def test_onnx_outputs_have_their_names_also_without_combining(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    heads = Switch(is_positive, {"a": nn.Linear(4, 2), "b": nn.Linear(4, 3)}, combine=False)
    flow = FlowBuilder().through(nn.Linear(4, 4), name="first").through(heads, name="pick").build()
    with flow.edit() as g:
        g.add_output("heads", "pick")
        g.add_output("x", "x")  # an input's name, and its value
        g.add_output("gt", "first")  # the name of a value inside the graph
        g.add_output("again", "first")  # the same value again
    path, x = tmp_path / "flow.onnx", torch.randn(9, 4)
    export_onnx(flow.eval(), (x[:3],), path, dynamic_shapes={"x": {0: "batch"}}, verbose=False)
    session, out = onnxruntime.InferenceSession(path), flow(x)
    expected = {"x_out": x, "gt": out["gt"], "again": out["gt"]}
    for name, (rows, output) in out["heads"].items():
        expected |= {f"heads.{name}.rows": rows, f"heads.{name}.output": output}
    assert len(session.get_outputs()) == len(expected) == 7
    found = map(torch.from_numpy, session.run(list(expected), {"x": x.numpy()}))
    assert_close(dict(zip(expected, found, strict=True)), expected)
    assert type(reloaded(torch.export.export(heads, (x,)))(x)["a"]) is tuple


@pytest.mark.parametrize(
    ("function", "names"), [(abs, ["output"]), (lambda x: (-x, None, [x + 1]), ["0", "2.0"])]
)
def test_onnx_outputs_with_no_key_go_by_position(function, names):
    pytest.importorskip("onnxscript")
    program = export_onnx(chain(function).eval(), (torch.ones(2),), verbose=False)
    assert [output.name for output in program.model.graph.outputs] == names


@pytest.mark.parametrize("option", ["output_names", "dynamo", "external_data"])
def test_an_onnx_option_that_could_not_act_is_refused(option):
    with pytest.raises(FlowError, match=option):
        export_onnx(chain(abs), (torch.ones(2),), **{option: False})


def test_a_saved_program_runs_without_flowroute(tmp_path):
    flow, x = MODELS["flow"]().eval(), torch.randn(6, 5, 4)
    program = torch.export.export(flow, (x[:3],), dynamic_shapes=(BATCH,))
    torch.export.save(program, tmp_path / "flow.pt2")
    torch.save((x, flow(x)), tmp_path / "expected.pt")
    script = (
        "import sys, torch; x, y = torch.load('expected.pt')\n"
        "torch.testing.assert_close(torch.export.load('flow.pt2').module()(x), y)\n"
        "assert 'flowroute' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_forward_shows_a_flows_inputs_and_can_still_be_replaced():
    flow = by_domain()
    assert str(inspect.signature(flow.forward)) == "(x, domain)"
    with flow.edit() as g:
        g.add_input("extra", default=None)
    assert str(inspect.signature(flow.forward)) == "(x, domain, extra=None)"
    flow.forward = lambda x: Flow.forward(flow, x, torch.tensor(1))
    assert_close(flow(torch.ones(2, 4)), flow.switch.branches[1](torch.ones(2, 4)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [*MODELS, "experts"])
def test_jit_trace_is_refused(kind):
    def forward(self, x):
        return self.experts(x[0], x[0, :, :1].gt(0).long(), None)

    model = MODELS.get(kind, lambda: model_of(forward, experts=GroupedMLP(4, 6, 2)))()
    with pytest.raises(FlowError, match="torch.jit.trace would record .* Use torch.export"):
        torch.jit.trace(model, torch.randn(3, 5, 4))


@pytest.mark.filterwarnings("ignore")
def test_a_flow_that_does_not_route_can_be_traced():
    flow, x = chain(Loop(nn.Linear(4, 4), times=2), torch.tanh), torch.randn(5, 4)
    assert_close(torch.jit.trace(flow, torch.randn(3, 4))(x), flow(x))
