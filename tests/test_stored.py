"""What users stored with a released version must open in every later one.

`stored/NAME_N.pt` was written by `write` when `storage.FORMAT` was N. Never write one again.
"""

import importlib
import pkgutil
import shutil
from operator import itemgetter
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import flowroute
from flowroute import (
    Cascade,
    Flow,
    FlowBuilder,
    FlowError,
    GroupedLinear,
    GroupedMLP,
    MixtureOfDepths,
    MoE,
    SoftMoE,
    Switch,
    from_module,
    hf,
    patterns,
    record,
    update_routers,
)
from flowroute.distributed import load_checkpoint, save_checkpoint
from flowroute.flow.shapes.fakes import _Opaque
from flowroute.graph import storage
from flowroute.hf.blocks import _Mark
from flowroute.lightning import RoutingMonitor
from flowroute.routers import (
    ArgmaxRouter,
    ExpertChoiceRouter,
    FixedRouter,
    GumbelRouter,
    HashRouter,
    InputRouter,
    LearnedHalting,
    SigmoidGate,
    SinkhornRouter,
    SoftmaxGate,
    ThresholdHalting,
    ThresholdRouter,
    TopKRouter,
)
from flowroute.routing.recording.stock import StandIn

from .distributed.training import one_mesh, state_of
from .helpers import model_of
from .hf.classifiers import batch_of, with_exits
from .hf.models import block_of, tiny
from .lightning.test_callbacks import dead_branches
from .test_docs import ROOT, python_blocks

FOLDER = Path(__file__).parent / "stored"


def one_of_everything():
    inner = FlowBuilder().switch(FixedRouter("b"), {"a": nn.Identity(), "b": nn.Linear(3, 3)})
    return (
        FlowBuilder()
        .input("x", shape=(None, 3), dtype=torch.float32)
        .input("task")
        .input("scale", default=torch.tensor(2.0))
        .input("state", default=None)
        .parameter("gain", torch.randn(3))
        .constant("shift", torch.randn(3))
        .constant("count", 3)
        .through(nn.GRU(3, 3), outputs=("seq", "state"))
        .using(hx="state")
        .tag("features")
        .switch(InputRouter("task"), {"flow": inner.build(), "tanh": torch.tanh}, name="adapt")
        .using("task")
        .switch(TopKRouter(3, 2, k=2), [nn.Linear(3, 3), nn.Linear(3, 3)], row_dims=-1, idle="zero")
        .switch(ArgmaxRouter(nn.Linear(3, 2)), [nn.ReLU(), nn.GELU()])
        .also(nn.LayerNorm(3), skip=nn.Linear(3, 3))
        .at("add", "features", "gain", "shift", "scale", "count")
        .merge("mul")
        .split(torch.sin, torch.cos)
        .merge("cat", dim=0)
        .output("y")
        .output("state", "gru:state")
        .build()
    )


def mixtures():
    options = {"score": "sigmoid", "bias_rate": 0.1, "z_coef": 0.1, "capacity_factor": 1.25}
    builder = FlowBuilder(MoE(3, 2, 4, shared=1, n_groups=2, k_groups=1, **options)).input("ids")
    for router in (GumbelRouter, SinkhornRouter, ThresholdRouter, ExpertChoiceRouter):
        builder.also(MoE(3, 2, 2, router=router(3, 2), gated=False, bias=True, activation="gelu"))
    builder.also(MoE(3, 2, 2, router=HashRouter(2, seed=5))).using("ids")
    builder.also(SoftMoE(3, GroupedMLP(3, 2, 2), slots=2))
    return builder.through(MixtureOfDepths(3, nn.Linear(3, 3), 0.5)).build().eval()


class Traceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3)])
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x, mask=None):
        x = self.layers[0](self.layers[0](x)) * self.scale
        x[0] = 0
        with torch.no_grad():
            pooled = nn.functional.max_pool1d(x, 3)
        if self.training:
            x = x + 1
        return nn.functional.dropout(x, 0.5, self.training), pooled if mask is None else x


def mlp():
    return nn.Sequential(nn.Linear(3, 2), nn.GELU(), nn.Linear(2, 3))


def edited():
    heads = [nn.Linear(3, 3), nn.Tanh()]
    flow = (
        FlowBuilder(mlp())
        .gate(SoftmaxGate(3, 2), [nn.Linear(3, 3), torch.sin])
        .gate(SigmoidGate(3, 2), {"a": torch.cos, "b": torch.sin})
        .loop(nn.Linear(3, 3), until=LearnedHalting(3), max_steps=4)
        .loop(nn.Tanh(), times=2)
        .through(Cascade([nn.Linear(3, 3), nn.Tanh()], heads, ThresholdHalting(0.4)))
        .switch(FixedRouter("b"), {"a": mlp(), "b": mlp()})
        .through(
            from_module(Traceable(), example=(torch.ones(2, 3), torch.ones(2))),
            outputs=("y", "pooled"),
        )
        .build(name="edited", metadata={"version": 1})
    )
    with flow.edit() as g:
        g.order("gate", "cascade")
        g.add_output("pooled", "flow:pooled")
        g.add_output("y", "flow")
    assert (patterns.group_branches(flow), patterns.upcycle(flow, 2, k=1)) == (1, 1)
    return flow.eval()


def adapted():
    shared = hf._GatedExpert(nn.Linear(3, 3), nn.Linear(3, 1))  # as `from_block` makes for Qwen2
    builder = FlowBuilder(MoE(3, 2, 4, shared=shared, backend="torch"))
    return builder.through(MixtureOfDepths(3, nn.Linear(3, 3), 0.5)).build().eval()


def converted():
    return FlowBuilder(hf.from_block(block_of(tiny("mixtral")))).build().eval()


def exits():
    return (
        FlowBuilder(with_exits("distilbert", after=[2]))
        .through(itemgetter("logits"))
        .build()
        .eval()
    )


def scaled(x, pair, named):
    return x * pair[0] + pair[1] + named["shift"]


def contained():
    builder = FlowBuilder(nn.Linear(3, 3)).input("named", default={"shift": torch.ones(3)})
    builder.constant("pair", (torch.arange(3.0), 2)).through(scaled).using("pair", "named")
    builder.switch(TopKRouter(3, 2), {"skip": nn.Identity(), "layer": nn.Linear(3, 3)}, row_dims=2)
    return builder.through(MixtureOfDepths(3, nn.Linear(3, 3), 0.5)).build().eval()


def stacks():
    builder = FlowBuilder(MoE(3, 2, 2, zero_experts=2))
    builder.switch(TopKRouter(3, 3, 2), GroupedLinear(3, 5, 3, bias=True), row_dims=-1)
    adapters = GroupedMLP(5, 2, 3, out_dim=4, activation="identity", gated=False)
    return builder.switch(TopKRouter(5, 3), adapters, row_dims=-1).build().eval()


def everyday():
    inner = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3), nn.Softmax(1))
    fast = flowroute.early_exit(
        inner, [torch.randn(99, 3)], after=["1"], agreement=0.8, progress=False
    )
    builder = FlowBuilder().map(fast).gate({x: SoftmaxGate(3, 2) for x in "ab"}, [mlp(), mlp()])
    router = GumbelRouter(3, 2, costs=[0, 1], budget=0.25)
    return builder.merge("add").switch(router, [nn.Identity(), mlp()], row_dims=2).build().eval()


def reruns():
    return FlowBuilder(with_exits("mpnet", after=[2])).through(itemgetter("logits")).build().eval()


FIRST_FORMAT = {"flow": 1, "mixtures": 1, "edited": 2, "adapted": 2, "contained": 2, "converted": 3}
FIRST_FORMAT |= {"exits": 3, "stacks": 3, "everyday": 4, "reruns": 4}
MODELS = {
    "everyday": (everyday, lambda: (torch.randn(5, 4, 3),)),
    "reruns": (reruns, lambda: (batch_of("mpnet", 12)["input_ids"],)),
    "exits": (exits, lambda: (batch_of("distilbert", 12)["input_ids"],)),
    "stacks": (stacks, lambda: (torch.randn(2, 4, 3),)),
    "converted": (converted, lambda: (torch.randn(2, 4, 16),)),
    "contained": (contained, lambda: (torch.randn(2, 4, 3),)),
    "adapted": (adapted, lambda: (torch.randn(2, 4, 3),)),
    "edited": (edited, lambda: (torch.randn(6, 3),)),
    "flow": (one_of_everything, lambda: (torch.randn(4, 3), torch.tensor([0, 1, 1, 0]))),
    "mixtures": (mixtures, lambda: (torch.randn(2, 4, 3), torch.randint(99, (2, 4)))),
}


def observe(flow, inputs):
    with record(flow) as rec:
        return flow(*inputs), rec.aux_loss, {path: switch.counts for path, switch in rec.items()}


def write(name):
    flow, inputs = (make() for make in MODELS[name])
    with torch.no_grad():
        stored = {"flow": flow, "state": flow.state_dict(), "inputs": inputs, "name": name}
        stored["observed"] = observe(flow, inputs)
    with (FOLDER / f"{name}_{storage.FORMAT}.pt").open("xb") as file:
        torch.save(stored, file)


@pytest.fixture(
    params=[
        f"{name}_{n}.pt"
        for name, first in FIRST_FORMAT.items()
        for n in range(first, storage.FORMAT + 1)
    ]
)
def stored(request):
    found = torch.load(FOLDER / request.param, weights_only=False)
    return found | {"format": int(Path(request.param).stem[-1])}


def assert_as_stored(flow, stored):
    if stored["name"] == "mixtures" and stored["format"] < 3:
        # Its bias is zero. Without one, the balance loss counts the choice within groups, as then.
        assert not flow.moe.router.balance_bias.any()
        flow.moe.router.balance_bias = None
    assert_close(observe(flow, stored["inputs"]), stored["observed"])


def comparing(flow):
    return [module for module in flow.modules() if hasattr(module, "cutoffs")]


def test_a_stored_flow_gives_its_stored_results(stored):
    assert_as_stored(stored["flow"], stored)


def test_a_stored_state_dict_loads_into_the_same_verbs(stored):
    flow = MODELS[stored["name"]][0]()
    flow.load_state_dict(stored["state"])
    if stored["format"] < 3 and comparing(flow):
        with pytest.raises(FlowError, match="saved without the cutoffs.*causal=False"):
            flow(*stored["inputs"])
        for router in comparing(flow):
            router.causal = False
    assert_as_stored(flow, stored)


def test_a_stored_flow_can_be_edited(stored):
    flow = stored["flow"]
    with flow.edit() as g:
        g.insert("nothing", nn.Identity(), after="x")
    assert_as_stored(flow, stored)


def test_every_class_of_module_is_in_a_stored_flow():
    names = [x.name for x in pkgutil.walk_packages(flowroute.__path__, "flowroute.")]
    files = [
        importlib.import_module(name)
        for name in names
        if not name.endswith((".launch", ".programs"))
    ]
    classes = {x for file in files for x in vars(file).values() if isinstance(x, type)}
    ours = {x for x in classes if issubclass(x, nn.Module) and "flowroute" in x.__module__}
    flows = [torch.load(path, weights_only=False)["flow"] for path in FOLDER.glob("*.pt")]
    kept = {cls for flow in flows for module in flow.modules() for cls in type(module).__mro__}
    # The first two live only during a trial run, and the last only in a record.
    assert ours - kept == {_Opaque, _Mark, StandIn}


def test_a_record_of_a_stock_mixture_is_read_as_it_was_stored():
    stored = torch.load(FOLDER / "records" / "stock_format_4.pt", weights_only=False)
    rec = stored["record"]
    assert_close(rec.choices(), stored["choices"])
    assert_close({path: entry.counts for path, entry in rec.items()}, stored["counts"])


def test_a_flow_from_a_later_version_is_refused():
    state = one_of_everything().__getstate__()
    state["_graph"]["format"] += 1
    with pytest.raises(FlowError, match="Upgrade flowroute"):
        Flow.__new__(Flow).__setstate__(state)


# `stored/sharded_1/` is a distributed checkpoint that `write_sharded` wrote on two ranks, and
# `stored/lightning_1.ckpt` a checkpoint of the run in `write_lightning`. Both with torch 2.11.


def trained(model, optimizer):
    """One step on a batch that is the same on every rank."""
    optimizer.zero_grad()
    with record(model) as rec:
        model(torch.linspace(-1, 1, 18).reshape(6, 3).sin()).square().mean().backward()
    optimizer.step()
    update_routers(model, rec, group=torch.distributed.group.WORLD)
    return state_of(model)


def small_moe(spread=lambda model: model):
    model = spread(MoE(3, 2, 4, bias=True, bias_rate=0.1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def write_sharded(folder):
    model, optimizer = small_moe(one_mesh)
    trained(model, optimizer)
    save_checkpoint(folder, model, optimizer)
    return trained(model, optimizer)  # kept as `next_step.pt`


def test_a_stored_distributed_checkpoint_takes_the_same_next_step():
    model, optimizer = small_moe()
    load_checkpoint(FOLDER / "sharded_1", model, optimizer)
    assert_close(trained(model, optimizer), torch.load(FOLDER / "sharded_1" / "next_step.pt"))


def write_contained(folder):
    """`stored/contained_N/`, in one process. Pass a relative path, since the index keeps it."""
    save_checkpoint(folder, torch.load(FOLDER / f"{folder.name}.pt", weights_only=False)["flow"])


@pytest.mark.parametrize("number", range(2, storage.FORMAT + 1))
def test_a_stored_distributed_checkpoint_gives_its_stored_results(number):
    flow, stored = contained(), torch.load(FOLDER / f"contained_{number}.pt", weights_only=False)
    load_checkpoint(FOLDER / f"contained_{number}", flow)
    if number < 3:
        with pytest.raises(FlowError, match="saved without the cutoffs"):
            flow(*stored["inputs"])
        flow.mixture_of_depths.causal = False
    assert_close(observe(flow, stored["inputs"]), stored["observed"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_changelogs_migration_gives_a_folder_the_keys_that_torch_asks_for(tmp_path):
    names, flow = {}, contained()
    exec(python_blocks(ROOT / "CHANGELOG.md")[0], names)
    old = shutil.copytree(FOLDER / "contained_2", tmp_path / "old")
    (old / "meta.pt").write_text("Lightning's own")
    names["upgrade"](old, tmp_path / "new", contained(), [torch.randn(2, 4, 3)])
    dcp.load({"state_dict": flow.state_dict()}, checkpoint_id=tmp_path / "new")
    stored = torch.load(FOLDER / "contained_2.pt", weights_only=False)
    assert_close({key: flow.state_dict()[key] for key in stored["state"]}, stored["state"])
    assert flow.mixture_of_depths.router.cutoffs.n_batches == 1
    assert (tmp_path / "new" / "meta.pt").read_text() == "Lightning's own"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_that_migration_serves_format_3_too(tmp_path):
    names, flow = {}, contained()
    exec(python_blocks(ROOT / "CHANGELOG.md")[0], names)
    names["upgrade"](FOLDER / "contained_3", tmp_path / "new", contained())
    dcp.load({"state_dict": (state := flow.state_dict())}, checkpoint_id=tmp_path / "new")
    flow.load_state_dict(state)
    stored = torch.load(FOLDER / "contained_3.pt", weights_only=False)
    assert_close(observe(flow, stored["inputs"]), stored["observed"])


def to_adapt():
    torch.manual_seed(0)
    switch = Switch(TopKRouter(3, 2), {name: nn.Linear(3, 3) for name in "ab"})
    cascade = Cascade([nn.Linear(3, 3), nn.Tanh()], [nn.Identity()] * 2, ThresholdHalting(0.4))
    return nn.Sequential(nn.Linear(3, 3), switch, cascade).eval()


def test_the_changelogs_migration_gives_an_adapter_the_keys_that_peft_asks_for(tmp_path):
    """`stored/adapter_3/` has the last two layers in full, and `io.pt` an input and its output."""
    names = {}
    exec("".join(python_blocks(ROOT / "CHANGELOG.md")[:2]), names)
    names["upgrade_adapter"](FOLDER / "adapter_3", tmp_path / "new", to_adapt())
    base, x, out = torch.load(tmp_path / "new" / "io.pt")
    (model := to_adapt()).load_state_dict(base)
    assert not model(x).allclose(out)
    assert_close(peft.PeftModel.from_pretrained(model, tmp_path / "new")(x), out)


def with_blocks_of_its_own():
    """Format 3 put the first mixture at `0.fc1`, and the second at `1.moe`."""

    def unpacks(self, x):
        return self.fc2(self.act(self.fc1(x[0] if isinstance(x, tuple) else x))) * 2

    def casts(self, x):
        return x + self.fc2(self.act(self.fc1(x))) + torch.ones(4, dtype=x.dtype)

    model = nn.Sequential()
    for forward in (unpacks, casts):
        layers = {"fc1": nn.Linear(4, 8), "act": nn.GELU(), "fc2": nn.Linear(8, 4)}
        model.append(model_of(forward, **layers, unused=nn.Linear(4, 4)))
    assert patterns.upcycle(model, 3, example=torch.ones(2, 4)) == 2
    return model


def test_the_changelogs_migration_moves_a_mixture_to_where_upcycle_now_puts_it():
    """`stored/blocks_3.state` has a state dict, an input and its output."""
    names, model = {}, with_blocks_of_its_own()
    exec(python_blocks(ROOT / "CHANGELOG.md")[2], names)
    state, x, out = torch.load(FOLDER / "blocks_3.state")
    assert state.keys() != model.state_dict().keys()
    model.load_state_dict(names["upgrade_upcycled"](state, model))
    assert_close(model(x), out)


def test_a_stored_model_of_transformers_saves_and_a_stored_record_is_read(tmp_path):
    """`stored/upcycled_3.pickle` has a model, an input and the record of that call."""
    model, ids, rec = torch.load(FOLDER / "upcycled_3.pickle", weights_only=False)
    model.save_pretrained(tmp_path)
    with record(loaded := hf.from_pretrained(tmp_path)) as again:
        loaded(ids)
    assert_close((rec.aux_loss, rec.choices()), (again.aux_loss, again.choices()))


def write_lightning(path):
    dead_branches(RoutingMonitor(12), max_epochs=1)[0].save_checkpoint(path)


def test_a_stored_lightning_checkpoint_remembers_how_long_a_branch_was_idle():
    path = FOLDER / "lightning_1.ckpt"
    (warning,) = dead_branches(RoutingMonitor(12), path, max_epochs=2)[1]
    assert "no row for 12 steps: 'b'" in warning


# `stored/pretrained/NAME_N` was written by `save_pretrained` when `saving.pretrained.FORMAT` was N.
# N is 0 for a release that wrote no description. Beside each are an input and its logits.


@pytest.mark.parametrize(
    ("name", "rebuild"),
    [
        ("upcycled_0", lambda model: patterns.upcycle(model, 3)),
        ("converted_0", hf.convert),
        ("upcycled_1", None),
        ("converted_1", None),
        ("exits_1", None),
        ("exits_2", None),
    ],
)
def test_a_stored_folder_gives_its_stored_logits(name, rebuild):
    ids, logits = torch.load(FOLDER / "pretrained" / f"{name}.logits")
    model = hf.from_pretrained(FOLDER / "pretrained" / name, rebuild=rebuild)
    assert_close(model(ids).logits, logits, rtol=1e-4, atol=1e-4)


def test_quantized_weights_of_format_1_open():
    """A pickle of two layers, and a folder of a stock model, each with an input and its output."""
    stored = torch.load(FOLDER / "quantized_1.pickle", weights_only=False)
    for layer, expected in zip(stored["layers"], stored["outputs"], strict=True):
        assert (layer(stored["x"]) - expected).norm() < 0.03 * expected.norm()
        assert not all(x.is_floating_point() for x in layer.state_dict().values())
    logits = hf.from_pretrained(FOLDER / "quantized_1")(stored["ids"]).logits
    assert (logits - stored["logits"]).norm() < 0.03 * stored["logits"].norm()
