"""Our layers when accelerate offloads them, or loads them in another type."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import flowroute.hf
from flowroute import (
    Cascade,
    FlowBuilder,
    FlowError,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    capture,
    from_module,
    record,
    replay,
    update_routers,
)
from flowroute.routers import (
    ExpertChoiceRouter,
    LearnedHalting,
    SoftmaxGate,
    ThresholdHalting,
    TopKRouter,
)

from .models import block_of, language_model, tiny

accelerate = pytest.importorskip("accelerate")

CPU = torch.device("cpu")


class Scaled(nn.Linear):
    def forward(self, x, gain):
        return super().forward(x) * gain


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        branches = [nn.Sequential(nn.Linear(8, 8), Scaled(8, 8)), nn.Linear(8, 8), Scaled(8, 8)]
        self.switch = Switch(TopKRouter(8, 3), branches, row_dims=2, whole=["gain"], idle="run")

    def forward(self, x):
        return self.switch(x, gain=2.0, valid=x[..., 0] < 1)


class Reads(nn.Module):
    """Reads a parameter and a buffer of its own, and the weight of a layer."""

    def __init__(self):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.randn(8)), nn.Linear(8, 8)
        self.register_buffer("shift", torch.randn(8))

    def forward(self, x):
        return (self.linear(x) * self.gain + self.shift) @ self.linear.weight


def flow_with_values():
    builder = FlowBuilder(nn.Linear(8, 8)).parameter("gain", torch.randn(8))
    builder.constant("shift", torch.randn(8)).constant("table", {"a": torch.randn(8)})
    builder.through(lambda x, gain, shift, table: x * gain + shift + table["a"])
    return builder.using("gain", "shift", "table").build()


def linears(n):
    return [nn.Linear(8, 8) for _ in range(n)]


LAYERS = {
    "moe": lambda: MoE(8, 6, 4, shared=1, bias=True, bias_rate=0.1, z_coef=0.1),
    "choice": lambda: MoE(8, 6, 4, router=ExpertChoiceRouter(8, 4)),
    "keywords": Keywords,
    "depths": lambda: MixtureOfDepths(8, nn.Sequential(*linears(2)), 0.5),
    "soft": lambda: SoftMoE(8, GroupedMLP(8, 6, 4)),
    "loop": lambda: Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=4, row_dims=2),
    "cascade": lambda: Cascade(linears(2), linears(2), until=ThresholdHalting(0.2), row_dims=2),
    "gate": lambda: FlowBuilder().gate(SoftmaxGate(8, 2), linears(2)).build(),
    "flow": flow_with_values,
    "traced": lambda: from_module(
        nn.Sequential(Reads(), nn.Sequential(Reads())), example=torch.ones(3, 8)
    ),
}


def dispatched(model, folder):
    """Each child of the model on the disk."""
    places = {name: "disk" for name, _ in model.named_children()}
    return accelerate.dispatch_model(model, places, main_device="cpu", offload_dir=folder)


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "buffers": lambda model, _: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatch": dispatched,
}


def observed(model, x):
    with record(model) as rec:
        out = model(x)
    return getattr(out, "logits", out), rec.aux_loss, {path: rec[path].counts for path in rec}


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("kind", LAYERS)
def test_an_offloaded_layer_gives_the_same_output_and_record(kind, offload, tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), LAYERS[kind]()), torch.randn(3, 6, 8)
    offloaded = OFFLOADS[offload](copy.deepcopy(model), tmp_path)
    for training in (False, True):
        assert_close(observed(offloaded.train(training), x), observed(model.train(training), x))
        assert all(parameter.is_meta for parameter in offloaded.parameters())


@pytest.mark.parametrize("offload", ["cpu", "disk", "dispatch"])
@pytest.mark.parametrize("source", ["upcycle", "from_block"])
def test_an_offloaded_language_model_records_and_replays(source, offload, tmp_path):
    model, (ids, others) = language_model(source).eval(), torch.randint(1, 32, (2, 2, 7))
    offloaded = OFFLOADS[offload](copy.deepcopy(model), tmp_path)
    assert_close(observed(offloaded, ids), observed(model, ids))
    with record(offloaded) as rec:
        offloaded(others)
    with replay(offloaded, rec), replay(model, rec):
        assert_close(offloaded(ids).logits, model(ids).logits)


def test_a_capture_of_an_offloaded_flow_reads_its_parameters():
    flow, x = from_module(nn.Sequential(Reads()), example=torch.ones(3, 8)), torch.randn(3, 8)
    expected = flow(x)
    with capture(accelerate.cpu_offload(flow, CPU), "0.linear"):
        assert_close(flow(x), expected)


def test_an_offloaded_bias_is_not_updated_in_vain():
    model = accelerate.cpu_offload(MoE(8, 6, 4, bias_rate=0.1), CPU, offload_buffers=True)
    with record(model) as rec:
        model(torch.randn(9, 8))
    with pytest.raises(FlowError, match="offload_buffers=False"):
        update_routers(model, rec)


def loaded_in_bfloat16(build, state, folder):
    torch.save(state, folder / "weights.bin")
    with accelerate.init_empty_weights():
        model = build()
    path, places = str(folder / "weights.bin"), {"": "cpu"}
    accelerate.load_checkpoint_in_model(model, path, device_map=places, dtype=torch.bfloat16)
    return model


def test_small_steps_move_the_bias_after_a_load_in_bfloat16(tmp_path):
    state = MoE(8, 6, 4, bias_rate=1e-3).state_dict() | {"router.balance_bias": torch.ones(4)}
    router = loaded_in_bfloat16(lambda: MoE(8, 6, 4, bias_rate=1e-3), state, tmp_path).router
    with torch.inference_mode():
        router.update_from_load(torch.tensor([9, 1, 1, 1]))
    router.update_from_load(torch.tensor([9, 1, 1, 1]))
    assert_close(router.balance_bias, torch.tensor([0.998, 1.002, 1.002, 1.002]))


def test_cutoffs_apply_and_learn_in_float32_after_a_load_in_bfloat16(tmp_path):
    state, x = ExpertChoiceRouter(8, 4).state_dict(), torch.randn(64, 8).bfloat16()
    loaded = loaded_in_bfloat16(lambda: ExpertChoiceRouter(8, 4), state, tmp_path)
    twin = ExpertChoiceRouter(8, 4, dtype=torch.bfloat16)
    twin.load_state_dict(loaded.state_dict())
    for training in (False, True):
        assert torch.equal(loaded.train(training)(x).keep, twin.train(training)(x).keep)
    assert_close(loaded.cutoffs.quantiles, twin.cutoffs.quantiles, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("given", "held"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_registered_experts_take_another_type_as_grouped_mm_does(given, held):
    model = tiny("mixtral", intermediate_size=16).to(held)
    experts, x = block_of(model).experts, torch.randn(9, 16, dtype=given, requires_grad=True)
    weight, index = torch.rand(9, 5).topk(2)
    flowroute.hf.register()
    results = []
    for name in ("flowroute", "grouped_mm"):
        model.set_experts_implementation(name)
        out = experts(x, index, weight)
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, experts.down_proj])])
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, rtol=0, atol=0.02 * theirs.abs().max().item())
