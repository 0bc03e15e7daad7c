import copy
import dataclasses
import functools
import random
import types

import pytest
import torch
from einops.layers.torch import Rearrange
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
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
    capture,
    profile,
    shapes,
)
from flowroute.routers import (
    ArgmaxRouter,
    ExpertChoiceRouter,
    FixedRouter,
    GumbelRouter,
    HashRouter,
    InputRouter,
    LearnedHalting,
    SinkhornRouter,
    SoftmaxGate,
    ThresholdHalting,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import Spy, chain, linears, model_of


def rarely(x):
    return x.flatten(1)[:, 0] > 100


def result(flow, *example):
    spec = shapes(flow, *example)[flow.graph.outputs[None]]
    return spec and spec.shape


def test_every_port_has_a_shape_a_dtype_and_a_device(device):
    flow = (
        FlowBuilder()
        .input("ids", shape=(None, None), dtype=torch.int64)
        .input("state", default=None)
        .parameter("gain", torch.ones(6))
        .through(nn.Embedding(9, 4))
        .through(nn.LSTM(4, 6, batch_first=True), outputs=("seq", "state"))
        .using(hx="state")
        .tag("features")
        .through(chain(lambda x: x[:, -1], nn.Linear(6, 2)), name="head")
        .build()
        .to(device, torch.float64)
    )
    found = shapes(flow)
    assert (found["ids"].dtype, found["state"]) == (torch.int64, type(None))
    assert (found["features"].shape, found["gain"].shape) == ((None, None, 6), (6,))
    assert [x.shape for x in found["lstm:state"]] == [(1, None, 6)] * 2
    head = found["head.linear"]
    assert (head.shape, head.dtype, head.device) == ((None, 2), torch.float64, flow.gain.device)
    ids = torch.zeros(1, 5, dtype=torch.int64, device=device)
    assert shapes(flow, ids)["lstm"].shape == (None, 5, 6)


def test_nothing_is_computed_and_nothing_changes():
    outside, hooked = nn.BatchNorm1d(4), []
    counter = torch.zeros(())

    def closure(x):
        counter.add_(1)
        return outside(x)

    spy, norm = Spy(), nn.BatchNorm1d(4)
    norm.register_forward_hook(lambda *_: hooked.append(1))
    state = torch.get_rng_state()
    flow = chain(spy, closure, nn.Dropout(), norm, torch.randn_like, shape=(None, 4))
    huge = torch.zeros(1, 4).expand(10**12, 4)
    assert result(flow, huge) == (None, 4)
    assert (spy.seen, hooked, counter.item()) == ([], [], 0)
    for module in (norm, outside):
        assert_close(module.state_dict(), nn.BatchNorm1d(4).state_dict())
    assert torch.equal(torch.get_rng_state(), state)


LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Linear(4, 6),
    lambda: nn.LayerNorm(6),
    lambda: nn.Conv1d(3, 3, 3),
    lambda: nn.BatchNorm1d(3),
    lambda: nn.Flatten(),
    lambda: nn.Linear(12, 4),
    lambda: nn.Unflatten(-1, (2, 2)),
    lambda: MoE(4, 2, 3),
    lambda: Switch(rarely, [nn.Tanh(), nn.Linear(4, 4)], idle="run"),
    lambda: Loop(nn.Linear(4, 4), times=2),
    lambda: lambda x: x.transpose(0, -1),
]


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4),
    st.lists(st.booleans(), min_size=3, max_size=3),
    st.sampled_from([(2, 3, 4), (4, 3, 6), (6, 2, 6)]),
)
def test_shapes_agree_with_a_real_run_and_a_flow_that_runs_is_never_refused(makers, free, sizes):
    layers = [make() for make in makers]
    declared = [None if is_free else size for is_free, size in zip(free, sizes, strict=True)]
    flow, x = chain(*layers, shape=declared, check=False), torch.randn(sizes)
    try:
        with capture(flow, *flow.graph.nodes) as values:
            flow(x)
    except (RuntimeError, ValueError, IndexError):
        with pytest.raises(FlowError, match="don't fit"):
            shapes(flow, x)
        return
    for port, spec in shapes(flow).items():
        if spec is not None and port != "x":
            pairs = zip(spec.shape, values[port].shape, strict=True)
            assert all(size in (None, real) for size, real in pairs)


@pytest.mark.parametrize(
    "layer",
    [
        MoE(4, 2, 3, shared=1, capacity_factor=1.0),
        *(MoE(4, 2, 3, router=router(4, 3)) for router in (GumbelRouter, SinkhornRouter)),
        *(MoE(4, 2, 3, router=router(4, 3)) for router in (ThresholdRouter, ExpertChoiceRouter)),
        SoftMoE(4, GroupedMLP(4, 2, 2)),
        MixtureOfDepths(4, nn.Linear(4, 4), 0.5),
        Switch(ArgmaxRouter(nn.Linear(4, 2)), linears(2), row_dims=-1),
        Switch(lambda x: int(x.sum() > 0), linears(2)),
        Switch(FixedRouter(1), [nn.Flatten(), nn.Tanh()]),
        Switch(rarely, [nn.Tanh(), lambda x: x * x.sum().item()]),
        Loop(nn.Linear(4, 4), until=LearnedHalting(4), max_steps=10**6, row_dims=-1),
        Loop(nn.Linear(4, 4), while_=lambda x: x.max().item() < 1, max_steps=3),
        Cascade(linears(3), linears(3), ThresholdHalting(0.9), row_dims=2),
        FlowBuilder().gate(SoftmaxGate(4, 2), linears(2)).build(),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        torch.compile(nn.Linear(4, 4), backend="eager"),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_routed_layers_are_followed(layer):
    assert result(chain(layer, shape=(None, 5, 4))) == (None, 5, 4)


def test_a_mismatch_names_both_ports_and_their_shapes():
    builder = FlowBuilder().input("x", shape=(None, 4)).through(nn.Linear(4, 8), name="stem")
    builder.through(nn.Linear(9, 2), name="head")
    with pytest.raises(FlowError, match=r"'stem' gives 'head:0' float32\[\*, 8\].*in_features=9"):
        builder.build()
    residual = FlowBuilder().input("x", shape=(None, 4)).also(nn.Linear(4, 8), name="stem")
    with pytest.raises(FlowError, match=r"'add:0' float32\[\*, 8\] and 'x' gives 'add:1'.*4\]"):
        residual.build()


@pytest.mark.parametrize(
    ("layer", "place"),
    [
        (Switch(rarely, [nn.Tanh(), nn.Linear(5, 4)]), "it.branches.1"),
        (Switch(rarely, {"a": nn.Tanh(), "b": nn.Linear(4, 5)}), "Branches 'a' and 'b'"),
        (Switch(rarely, [abs, chain(abs, nn.LayerNorm(3))]), "it.branches.1.layer_norm"),
        (Switch(lambda x: int(x.sum() > 0), [abs, nn.Linear(5, 4)]), "it.branches.1"),
        (Switch(TopKRouter(5, 2), linears(2), row_dims=-1), "it.router"),
        (Switch(TopKRouter(4, 3), linears(2), row_dims=-1), "one score per branch"),
        (Switch(rarely, {"fake": nn.Tanh(), "device": nn.Linear(4, 5)}), "Branches 'fake'"),
        (MoE(5, 2, 2), "it.router"),
        (Loop(nn.Linear(4, 5), times=2), "it.body"),
        (Loop(nn.AvgPool1d(2), until=rarely, max_steps=2), "Steps 1 and 2"),
        (Cascade([abs, abs], [abs, nn.Linear(4, 2)], rarely), "Heads 0 and 1"),
        (chain(abs, shape=(None, 3, 5)), r"declares \(None, 3, 5\)"),
        (nn.Sequential(nn.ReLU(), nn.Conv1d(2, 2, 1)), "'it'"),
        (nn.BatchNorm1d(2), "'it'"),
        (nn.BatchNorm2d(3), "'it'"),
        (nn.GRU(5, 5), "'it'"),
        (nn.TransformerEncoderLayer(6, 2, batch_first=True), "'it'"),
    ],
)
def test_a_mismatch_in_any_branch_shows_at_build_and_in_an_edit(layer, place):
    builder = FlowBuilder().input("x", shape=(None, 3, 4)).through(layer, name="it")
    with pytest.raises(FlowError, match=f"don't fit.*{place}"):
        builder.build()
    with pytest.raises(FlowError, match=f"don't fit.*{place}"):
        shapes(builder.build(check=False), torch.ones(2, 3, 4))
    flow = FlowBuilder().input("x", shape=(None, 3, 4)).through(abs, name="it").build()
    with pytest.raises(FlowError, match=place), flow.edit() as g:
        g.replace("it", layer)
    with flow.edit(check=False) as g:
        g.replace("it", layer)


def test_branches_are_checked_where_the_routing_input_declares_nothing():
    def build(branch):
        builder = FlowBuilder().input("x", shape=(None, 4)).input("task")
        return builder.switch(InputRouter("task"), [abs, branch]).using("task").build()

    assert result(build(nn.Linear(4, 4))) == (None, 4)
    assert result(build(nn.Linear(4, 2))) is None  # it may choose for the whole batch
    with pytest.raises(FlowError, match="switch.branches.1"):
        build(nn.Linear(3, 4))


@torch.library.custom_op("flowroute_tests::no_fake_kernel", mutates_args=())
def no_fake_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(1, 2)


def widened_by_a_hook():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, out: out.repeat(1, 2))
    return layer


def insists_on_real_tensors(x):
    assert type(x) is torch.Tensor, "wrong shape of tensor"
    return x.repeat(1, 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x.repeat(1, 2) if x.sum() < 99 else x,
        lambda: lambda x: x[x[:, 0] < 99].repeat(1, 2),
        lambda: lambda x: torch.from_numpy(x.numpy()).repeat(1, 2),
        lambda: lambda x: x.repeat(1, 2).apply_(abs),
        lambda: no_fake_kernel,
        lambda: insists_on_real_tensors,
        lambda: nn.LazyLinear(8),
        lambda: torch.jit.script(nn.Linear(4, 8)),
        lambda: Switch(lambda x: int(x.sum() < 99), [abs, nn.Linear(4, 8)]),
        lambda: Loop(lambda x: x.repeat(1, 2), until=lambda x: x.shape[1] == 8, max_steps=99),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_fake_tensors_cannot_follow_is_unknown_and_still_runs(make, capfd):
    flow = chain(nn.Tanh(), make(), nn.Linear(8, 2), shape=(None, 4))
    assert [spec and spec.shape for spec in shapes(flow).values()] == [(None, 4)] * 2 + [None] * 2
    assert flow(torch.ones(3, 4)).shape == (3, 2)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("layers", "declared", "real"),
    [
        ([nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(70, 1)], (None, 1, None, None), (2, 1, 7, 9)),
        ([nn.Sequential(nn.Flatten(), nn.Linear(70, 1))], (None, None, 7), (2, 10, 7)),
        ([nn.Linear(5, 1)], (None, None), (2, 5)),
        ([lambda x: x.view(-1, 7)], (None, 3), (7, 3)),
        ([lambda x: x + torch.ones(5, 3)], (None, 3), (5, 3)),
        ([lambda x: torch.cat([x, torch.ones(2, 3, 5, 1)], -1)], (None,) * 4, (2, 3, 5, 7)),
        ([nn.MaxPool1d(200, ceil_mode=True), nn.Linear(3, 1)], (1, None), (1, 600)),
        ([lambda x: x[:, :5], nn.Linear(3, 1)], (1, None), (1, 3)),
        ([chain(abs, shape=(2, 3, 5, 7))], (None,) * 4, (2, 3, 5, 7)),
        ([Switch(rarely, [abs, lambda x: x[:, :3]])], (None, None), (2, 3)),
        ([widened_by_a_hook(), nn.Linear(8, 1)], (None, 4), (2, 4)),
        ([nn.BatchNorm1d(4)], (1, 4), (1, 4)),
        ([lambda x: x.view(len(x), x.shape[1] // 7, 7)], (None, None), (2, 14)),
        ([Loop(nn.MaxPool1d(4), while_=lambda x: x.shape[1] > 4, max_steps=9)], (None, 2), (1, 2)),
    ],
)
def test_a_flow_that_runs_at_some_size_is_not_refused(layers, declared, real):
    assert chain(*layers, shape=declared).eval()(torch.ones(real)).isfinite().all()


@pytest.mark.parametrize(
    ("layers", "declared", "real"),
    [
        ([lambda x: x.mT, nn.Linear(5, 1)], (None, 3), (5, 3)),
        ([lambda x: x.flatten(0, 1), nn.Unflatten(0, (11, 11))], (None, None, 2), (1, 121, 2)),
        ([lambda x: x.register_hook(print) and x], (None, 4), (2, 4)),
        ([lambda x: torch.autograd.grad(x.sum(), x)[0]], (None, 4), (2, 4)),
        ([lambda x: torch.view_as_real(x + 0j), lambda x: x.to_sparse().values()], (3,), (3,)),
        ([lambda x: x.mT[..., None].squeeze(-1).contiguous().view(-1)], (2, 3), (2, 3)),
        (
            [lambda x: pack_padded_sequence(x, x[0, :, 0].long().tolist()).data],
            (3, 2, 4),
            (3, 2, 4),
        ),
        ([lambda x: pack_padded_sequence(x, x[0, :, 0].long()).data], (3, 2, 4), (3, 2, 4)),
    ],
)
def test_a_failure_that_a_real_call_may_not_share_is_no_reason_to_refuse(layers, declared, real):
    x = torch.ones(real, requires_grad=True)
    assert chain(*layers, shape=declared)(x).isfinite().all()


@pytest.mark.parametrize(
    ("layers", "rows"),
    [
        ([lambda x: x.view(-1, 128, 4)], 256),
        ([lambda x: x.view(-1, 11, 4)], 11),
        ([lambda x: x.split([3, 8])[0]], 11),
        ([lambda x: x.topk(8000, 0).values], 8000),
        ([lambda x: torch.cat([x, torch.ones(5, 1)], 1)], 5),
        ([lambda x: torch.cdist(x.T, torch.ones(3, 7))], 7),
        ([Rearrange("(a b) c -> a b c", b=9)], 9),
        ([chain(abs, shape=(5, 4))], 5),
    ],
)
def test_a_flow_that_needs_a_certain_batch_size_is_not_refused(layers, rows, capfd, caplog):
    assert chain(*layers, shape=(None, 4))(torch.ones(rows, 4)).isfinite().all()
    assert capfd.readouterr().err == ""
    assert [x for x in caplog.records if x.levelname != "DEBUG"] == []


@pytest.mark.parametrize(
    ("layers", "declared"),
    [
        ([nn.Linear(9, 2)], (None, None, 8)),
        ([nn.Linear(9, 2, bias=False)], (None, None, 8)),
        ([nn.LayerNorm(9)], (None, None, 8)),
        ([nn.LSTM(9, 2)], (None, None, 8)),
        ([Rearrange("b t (h d) -> b h t d", h=3)], (None, None, 8)),
        ([lambda x: x.mean(1), nn.Linear(9, 2)], (None, None, 8)),
        ([nn.Conv2d(3, 4, 3), nn.Conv2d(5, 2, 3)], (None, 3, None, None)),
    ],
)
def test_with_other_free_sizes_than_the_batch_only_an_example_shows_a_mismatch(layers, declared):
    flow = chain(*layers, shape=declared)
    assert result(flow) is None
    with pytest.raises(FlowError, match="don't fit"):
        shapes(flow, torch.ones([size or 5 for size in declared]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x.view(x.shape[0], 11),
        lambda x: torch.cat([x, x.mT]),
        Rearrange("b (h p) d -> b h (p d)", p=2),
    ],
)
def test_an_example_shows_what_fails_in_any_other_code(layer):
    flow = FlowBuilder().input("x", shape=(None, 3, 4)).through(layer, name="it").build()
    with pytest.raises(FlowError, match="don't fit at 'it'"):
        shapes(flow, torch.ones(2, 3, 4))


def test_a_layer_that_may_want_integers_is_no_reason_to_refuse():
    builder = FlowBuilder().input("x", shape=(None, 4)).input("target", shape=(None,))
    loss = builder.through(nn.CrossEntropyLoss()).using("target").build()
    assert loss(torch.ones(2, 4), torch.zeros(2, dtype=torch.long)) > 0
    for layer in (nn.EmbeddingBag(3, 2), Switch(HashRouter(2), [abs, abs], row_dims=2)):
        assert len(chain(layer, shape=(None, 4))(torch.ones(5, 4, dtype=torch.long))) == 5


def test_an_example_shows_a_mismatch_that_a_free_size_could_cure():
    flow = chain(nn.Linear(9, 2, bias=False), shape=(None, None, None))
    assert result(flow) is None
    with pytest.raises(FlowError, match="don't fit"):
        shapes(flow, torch.ones(2, 3, 8))


def test_what_a_later_conversion_cures_is_no_reason_to_refuse():
    inner = FlowBuilder().input("x", dtype=torch.float16).through(abs).build()
    experts = MoE(4, 2, 2)
    experts.branches.half()
    for layer in (inner, experts, nn.GRU(4, 4).half(), nn.Linear(4, 4).half()):
        builder = FlowBuilder().input("x", shape=(None, 4), dtype=torch.float32)
        flow = builder.through(nn.Linear(4, 4)).through(layer).through(lambda x: x[0]).build()
        assert flow.double()(torch.ones(2, 4).double()).dtype == torch.float64


def test_a_choice_that_comes_only_with_the_call_is_no_reason_to_refuse():
    settings, x = {"task": None}, torch.ones(2, 4)
    by_setting = chain(Switch(lambda _: settings["task"], [abs, torch.neg]), shape=(None, 4))
    settings["task"] = 1
    builder = FlowBuilder().input("x", shape=(None, 4)).input("task", default=None)
    by_input = builder.switch(InputRouter("task"), [abs, torch.neg]).using("task").build()
    assert_close([by_setting(x), by_input(x, task=1)], [-x, -x])


def test_each_of_several_inputs_of_one_node_gets_the_dtype_that_it_needs():
    def forward(self, a, b, c):
        return self.table(c) + self.table(b) + self.table(a)

    builder = FlowBuilder()
    for name in "abc":
        builder.input(name, shape=(None, 3))
    flow = builder.through(model_of(forward, table=nn.Embedding(2, 4))).using("b", "c").build()
    assert result(flow) == (None, 3, 4)


def test_an_undeclared_dtype_or_a_device_to_come_is_no_reason_to_refuse():
    builder = FlowBuilder().input("x", shape=(None, 4)).input("valid", shape=(None,))
    assert result(builder.through(MoE(4, 2, 2)).using("valid").build()) == (None, 4)
    mixed = chain(nn.Linear(4, 4, device="meta"), nn.Linear(4, 4).double(), shape=(None, 4))
    assert shapes(mixed)["linear"].device.type == "meta"


def test_a_subclass_takes_an_example_through_its_own_forward():
    class Net(Flow):
        def forward(self, image):
            return super().forward(image.flatten(1))

    net = Net(FlowBuilder().input("x", shape=(None, 6)).through(nn.Linear(6, 2)))
    assert result(net) == result(net, torch.ones(1, 2, 3)) == (None, 2)


def test_an_example_that_does_not_suit_the_flow_is_refused():
    flow = chain(abs, shape=(None, 4))
    with pytest.raises(FlowError, match="does not suit"):
        shapes(flow, y=torch.ones(1))
    with pytest.raises(FlowError, match="declares"):
        shapes(flow, torch.ones(1))


def test_a_flow_that_doubles_at_each_level_builds_at_once_and_is_not_inspected():
    flow = chain(abs)
    for _ in range(40):
        flow = chain(flow, flow)
    with pytest.raises(FlowError, match="limit for inspecting"):
        shapes(chain(flow, shape=(1,)))


def test_a_global_cache_gets_real_constants_and_a_fake_that_escapes_says_so():
    @functools.cache
    def table(n):
        out = torch.zeros(n)
        out[1:] = torch.tensor([5.0]) + torch.arange(n - 1)
        return out

    assert chain(lambda x: x + table(3), shape=(None, 3))(torch.zeros(1, 3)).tolist() == [[0, 5, 6]]

    class Hoarder(nn.Module):
        first = ()

        def forward(self, x):
            Hoarder.first = Hoarder.first or (x,)
            return x + Hoarder.first[0]

    flow = chain(Hoarder(), shape=(1,))
    with pytest.raises(FlowError, match="fake tensor.*check=False"):
        flow(torch.ones(1))


class Cache:
    def __init__(self):
        self.layers = [types.SimpleNamespace(keys=torch.ones(1))]


def test_objects_and_generators_in_the_flow_and_the_example_stay_as_they_were():
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.random = Cache(), random.Random(0)

        def forward(self, x, cache):
            for one in (cache, self.own):
                one.layers[0].keys = torch.cat([one.layers[0].keys, x * self.random.random()])
            return cache.layers[0].keys

    flow, cache = FlowBuilder(Remembers()).input("cache").using("cache").build(), Cache()
    assert result(flow, torch.ones(2), cache) == (None,)
    assert profile(flow, torch.ones(2), cache).rows["remembers"].output.shape == (3,)
    assert [one.layers[0].keys.tolist() for one in (cache, flow.remembers.own)] == [[1]] * 2
    assert flow.remembers.random.random() == random.Random(0).random()


def test_a_hook_casts_doubt_only_on_what_follows_from_it_and_global_hooks_do_not_fire():
    builder = FlowBuilder().input("x", shape=(None, 4)).fork(widened_by_a_hook())
    fired = []
    handle = nn.modules.module.register_module_forward_hook(lambda *_: fired.append(1))
    with handle, pytest.raises(FlowError, match="don't fit at 'linear'"):
        builder.through(nn.Linear(8, 1)).build()
    assert fired == []


def test_the_batch_is_found_among_an_examples_dimensions():
    rnn = FlowBuilder().through(nn.GRU(8, 4, batch_first=True), outputs=("seq", "state"))
    flow = rnn.input("hx").using("hx").build()
    assert result(flow, torch.ones(3, 5, 8), torch.ones(1, 3, 4)) == (None, 5, 4)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    builder = FlowBuilder().input("x", shape=(None, None, 8)).through(layer)
    masked = copy.copy(builder).input("src_mask").using("src_mask").build()
    assert result(masked, torch.ones(4, 4, 8), torch.ones(4, 4)) == (None, 4, 8)
    per_head = builder.input("src_mask", shape=(None, None, None)).using("src_mask").build()
    assert per_head(torch.ones(1, 3, 8), torch.ones(2, 3, 3)).shape == (1, 3, 8)


def test_the_wrong_number_of_outputs_shows_at_build():
    builder = FlowBuilder().input("x", shape=(None, 4))
    with pytest.raises(FlowError, match="result has length 2"):
        builder.through(nn.GRU(4, 4), outputs=("a", "b", "c")).build()


@dataclasses.dataclass(slots=True)
class Slotted:
    last: object = None


class Table(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


@pytest.mark.parametrize("make", [Slotted, Table, types.SimpleNamespace])
def test_no_kind_of_holder_keeps_a_fake_tensor(make):
    def forward(self, x):
        self.cache.last = x
        return x

    layer = model_of(forward, cache=make())
    assert result(chain(layer, shape=(None, 4))) == (None, 4)
    assert getattr(layer.cache, "last", None) is None


@dataclasses.dataclass(frozen=True)
class Config:
    sizes: tuple = (1, 2)


DEFAULT = Config()


def test_a_config_is_still_itself_and_a_key_still_finds_its_entry():
    def forward(self, x):
        return x.flatten(1) if self.config is DEFAULT and self.key in self.table else x

    layer = model_of(forward, config=DEFAULT, key=(key := Cache()), table={key: 1})
    assert result(chain(layer, nn.Linear(6, 1), shape=(None, 2, 3))) == (None, 1)
