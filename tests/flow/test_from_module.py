import argparse
import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
import math
import operator
import os
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest
import torch
from einops.layers.torch import Rearrange
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from flowroute import Flow, FlowError, MoE, capture, from_module, record, shapes, summary
from flowroute.flow.tracing.runner import Runner

from ..helpers import chain, gradients, model_of


class Residual(nn.Module):
    def __init__(self, narrow, wide):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(narrow, wide, 3, padding=1), nn.BatchNorm2d(wide)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = nn.Conv2d(wide, wide, 3, padding=1), nn.BatchNorm2d(wide)
        self.shortcut = None if narrow == wide else nn.Sequential(nn.Conv2d(narrow, wide, 1))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += x if self.shortcut is None else self.shortcut(x)
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Residual(2, 4), Residual(4, 4))
        self.fc, self.unused = nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, x):
        return self.fc(torch.flatten(functional.adaptive_avg_pool2d(self.layers(x), 1), 1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)
        self.register_buffer("causal", torch.ones(8, 8).tril())
        self.register_buffer("scale", torch.tensor(2.0), persistent=False)

    def forward(self, x, mask=None):
        _, length, width = x.shape
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.transpose(-2, -1) / math.sqrt(width) * (self.scale + 1)
        scores = scores.masked_fill(self.causal[:length, :length] == 0, -math.inf)
        if mask is not None:
            scores = scores + mask
        return functional.dropout(scores.softmax(-1), 0.5, self.training) @ v


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.mask = nn.Parameter(torch.randn(4))  # also the name of an input
        self.blocks = nn.ModuleList([Attention(), Attention()])
        self.again = nn.MultiheadAttention(4, 2, batch_first=True)
        self.moe = MoE(4, 4, 2)

    def forward(self, ids, mask=None, gain=1.5):
        x = self.embed(ids) + self.mask
        for block in self.blocks:
            x = x + block(x, mask)
        for _ in range(2):
            x, _ = self.again(x, x, x, need_weights=False)
        return {"logits": self.moe(x) @ self.embed.weight.T * gain, "pair": (x, None)}


def assert_same(model, flow, *args, **kwargs):
    for training in (True, False):
        results = []
        for module in (model, flow):
            torch.manual_seed(1)
            random.seed(1)
            results.append(module.train(training)(*copy.deepcopy(args), **kwargs))
        assert_close(*results, rtol=0, atol=0)
        assert type(results[0]) is type(results[1])
        if isinstance(results[0], torch.Tensor) and (weights := list(model.parameters())):
            assert_close(*(gradients(result, weights) for result in results))


IDS = torch.tensor([[1, 5, 2], [0, 8, 8]])
X = torch.linspace(-2, 2, 8).view(2, 4)


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (ResNet, [torch.randn(2, 2, 4, 4)]),
        (Transformer, [IDS]),
        (Transformer, [IDS, torch.randn(3, 3), 3.0]),
        (lambda: nn.Linear(4, 2), [X]),
        (lambda: nn.Sequential(), [X]),
        (lambda: nn.Sequential(a := nn.Linear(4, 4), nn.Dropout(), nn.Sequential(a), a), [X]),
    ],
)
def test_outputs_parameters_and_keys_are_the_models(make, args):
    model = make()
    flow = from_module(model)
    assert_same(model, flow, *args)
    named = [[(k, id(x)) for k, x in module.named_parameters()] for module in (model, flow)]
    assert named[0] == named[1]
    assert list(flow.state_dict()) == list(model.state_dict())

    other = make()
    for value in other.state_dict().values():
        value.mul_(2)
    for twin in (copy.deepcopy(flow), pickle.loads(pickle.dumps(flow))):
        twin.load_state_dict(other.state_dict())
        assert_close(twin.eval()(*args), other.eval()(*args))


def test_a_traced_flow_compiles_whole():
    model, x = (
        nn.Sequential(Attention(), nn.Unflatten(-1, (2, 2)), Residual(3, 3)),
        torch.ones(2, 3, 4),
    )
    compiled = torch.compile(from_module(model), backend="eager", fullgraph=True)
    assert_close(compiled.eval()(x), model.eval()(x))


def test_nodes_are_named_by_their_paths_and_serve_every_tool():
    flow, x = from_module(ResNet()), torch.randn(2, 2, 4, 4)
    assert flow.graph.find(operator.iadd) == ["layers.0.add", "layers.1.add"]
    assert flow.graph.consumers("layers.0.relu_1") == ["layers.1.conv1", "layers.1.add"]
    assert flow.layers[1].conv1 is flow.graph.nodes["layers.1.conv1"].module
    assert "cloned" not in flow.code
    with capture(flow, "layers.0.relu_1") as values:
        out = flow(x)
    assert shapes(flow, x)["layers.0.relu_1"].shape == (None, 4, 4, 4)
    assert_close(flow.graph.cut("layers.0.relu_1", "fc")(values["layers.0.relu_1"]), out)
    assert summary(flow, x).rows["layers.1.conv2"].flops == 2 * 2 * 16 * 4 * 4 * 9


def test_an_edit_leaves_the_model_and_the_other_calls_of_a_module_alone():
    model = model_of(
        lambda self, x: self.net[0](self.net[0](x)), net=nn.Sequential(nn.Linear(4, 4))
    )
    flow, before, layer = from_module(model), model(X), model.net[0]
    assert summary(flow, X).flops == 2 * 2 * 2 * 16
    for name in ("net.0", "net.0_1"):
        for change in (
            lambda g, n: g.replace(n, nn.Identity()),
            lambda g, n: g.remove(n, bypass=True),
        ):
            twin = copy.copy(flow)
            with twin.edit() as g:
                change(g, name)
            assert_close(twin(X), layer(X))
            assert list(map(id, twin.parameters())) == list(map(id, layer.parameters()))
    assert_close([model(X), flow(X)], [before] * 2)


def test_switches_and_flows_stay_whole():
    inner = chain(nn.Linear(4, 4), torch.relu)
    flow = from_module(
        model_of(lambda self, x: self.moe(self.inner(x)), moe=MoE(4, 4, 2), inner=inner)
    )
    assert (flow.graph.topological_order(), flow.inner) == (["inner", "moe"], inner)
    with record(flow) as rec:
        flow(X)
    assert rec["moe"].counts.sum() == 4
    assert isinstance(flow, Flow)
    assert from_module(inner) is inner


@pytest.mark.parametrize("traced_in_training", [True, False])
def test_each_module_keeps_its_own_mode(traced_in_training):
    model = Transformer().train(traced_in_training)
    flow = from_module(model)
    assert flow.training == traced_in_training
    results = []
    for module in (model, flow):
        module.train().blocks[0].eval()
        torch.manual_seed(1)
        results.append(module(IDS))
    assert_close(*results)
    assert_close(flow.eval()(IDS), flow(IDS))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


Pair = collections.namedtuple("Pair", "a b")


def noisy_in_training(self, x):
    if self.training:
        x = self.linear(x) + torch.randn_like(x)
        return x, x.sum()
    return x.abs(), None


def overwrites_an_alias(self, x):
    h = self.linear(x)
    alias, view = h, h[:, :2]
    h += 1
    view.zero_()
    h[0] = 5
    return alias * 2


def reads_after_an_inplace_layer(self, x):
    h = self.linear(x)
    return h + self.relu(h)


def fills_a_constant(self, x):
    out = torch.zeros(2, 4)
    out[0] = x[1]
    out += self.linear(x)
    return out * 2


def turns_gradients_off(self, x):
    with torch.no_grad():
        h = self.linear(x)
    return h * self.linear(x)


def counts_in_a_buffer(self, x):
    self.count += 1
    return x + self.count * 0


def accumulates(self, x):
    total = torch.zeros(2, 4).to(x.device)
    total += self.linear(x)
    return total * 1


def reads_a_view_of_a_constant(self, x):
    total = torch.zeros(2, 4)
    row = total[0]
    total += self.linear(x)
    return row * int(torch.arange(4).sum())


def changes_through_attributes(self, x):
    h = self.linear(x)
    shape, transposed = h.shape, h.T
    transposed += 1
    return h.unsqueeze_(0).reshape(shape)


def scaled(x):
    return x / math.log(x.size(-1))


@functools.cache
def cached_range(n):
    return torch.arange(n)


def passes_a_weight_through_no_grad(self, x):
    with torch.no_grad():
        bias = self.linear.bias.contiguous()  # the parameter itself, which is still trained
    return x * bias


def uses_harmless_blocks(self, x):
    try:
        from a_faster_kernel import linear
    except ImportError:
        linear = self.linear
    with contextlib.nullcontext(), torch.profiler.record_function("linear"), torch.device("cpu"):
        return sum(linear(part) for part in iter([x, -x]))


FOLDER, SIZES = pathlib.Path("runs"), (4, 4)
DELAYS = datetime.timedelta(1), datetime.timedelta(1)


def reports_its_progress(self, x):
    try:
        for _ in tqdm(range(2), disable=True):
            x = self.linear(x)
        return x * len(FOLDER.name)
    finally:
        print(SIZES, file=sys.stderr)


TRICKY = [
    uses_harmless_blocks,
    reports_its_progress,
    lambda self, x: x * np.sqrt(2),
    lambda self, x: x.softmax(-1, dtype=torch.float32).to(x.dtype).masked_fill(x == 0, 1),
    accumulates,
    reads_a_view_of_a_constant,
    changes_through_attributes,
    lambda self, x: self.linear.bias.expand(x.shape[0], -1) + x,
    lambda self, x: nn.Dropout(0.5)(x),
    lambda self, x: x * torch.zeros(4).normal_(),
    noisy_in_training,
    overwrites_an_alias,
    reads_after_an_inplace_layer,
    fills_a_constant,
    turns_gradients_off,
    counts_in_a_buffer,
    lambda self, x: functional.dropout(x, 0.5 if self.training else 0.1),
    lambda self, x: functional.dropout(x, training=self.training is False),
    lambda self, x: x + torch.randn(4),
    lambda self, x: x * sum(p.sum() for p in self.parameters()),
    lambda self, x: x.to(self.linear.weight.dtype)[:, : len(self.linear.weight) - 1],
    lambda self, x: nn.Softmax(-1)(x) + torch.arange(4),
    lambda self, x: Pair(x, [x + 1, 2]),
    lambda self, x: collections.OrderedDict(a=x, b=-x),
    lambda self, x: torch.arange(4.0).expand(x.shape[0], -1) + x,
    lambda self, x: x / math.sqrt(x.shape[1]) + scaled(x),
    lambda self, x: x + cached_range(4),
    lambda self, x: x * (x == 0) + (x.ndim < 3),
    passes_a_weight_through_no_grad,
    lambda self, x: x * isinstance(self.linear, type) + isinstance(nn.Linear, type),
    lambda self, x: (torch._assert(x.ndim == 2, f"got {x.shape}"), x * 2)[1],
]


def tricky(forward):
    members = {"linear": nn.Linear(4, 4), "relu": nn.ReLU(inplace=True), "count": torch.zeros(())}
    return model_of(forward, random=random.Random(0), **members)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("forward", TRICKY)
def test_nothing_is_frozen_or_dropped_that_plain_tracing_would(forward, nested):
    model = nn.Sequential(tricky(forward)) if nested else tricky(forward)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    flow = from_module(model)
    assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)
    with torch.no_grad():
        next(model.parameters()).mul_(2)
    assert_same(model, flow, X)
    with flow.edit() as g:
        g.prune()
    assert_same(model, flow, X)


def remembers(self, x):
    self.last = x + getattr(self, "last", 0)
    return self.last


def counts_in_python(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def casts(self, x):
    with torch.autocast("cpu"):
        return self.linear(x)


def does_not_cast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.linear(x)


def enables_gradients(self, x):
    with torch.enable_grad():
        return self.linear(x)


def binarises(self, x):
    h = self.linear(x)
    h.data = h.data.sign()
    return h


def retunes_a_layer(self, x):
    self.relu.inplace = False
    out = self.relu(x)
    self.relu.inplace = True
    return out


def stashes(self, x):
    self.features = x + 1
    return self.features * 2


CALLS = 0


def counts_in_a_global(self, x):
    global CALLS
    CALLS += 1
    return -x


def swallows_the_refusal(self, x):
    try:
        return x * int(self.count)
    except Exception:
        return x


def falls_back_on_an_error(self, x):
    try:
        return x * len(x)
    except ValueError:
        return x


def forks(self, x):
    with torch.random.fork_rng():
        return x + torch.rand(4)


class Helper:
    """The functions of a class see their real globals."""

    @staticmethod
    def with_seed(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return x + torch.rand(4)

    @staticmethod
    def with_one_kernel(x):
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(x, x, x)

    @staticmethod
    def or_else(layer, x):
        try:
            return layer(x)
        except RuntimeError:
            return x

    @staticmethod
    def logits(x):
        return x.logits if hasattr(x, "logits") else x

    @staticmethod
    def is_tensor(x):
        return type(x) is torch.Tensor


def matches_a_sequence(self, x):
    match x:
        case [first, _]:
            return first
    return x


def matches_a_mapping(self, x):
    match self.linear(x):
        case {}:
            return -x
    return x


def matches_a_class(self, x):
    match x:
        case torch.Tensor():
            return -x
    return x


def retries(self, x):
    try:
        return torch.linalg.cholesky(x)
    except torch.linalg.LinAlgError:
        return x


def catches_after_a_loop(self, x):
    for _ in range(9):
        x = self.linear(x)
    try:
        return self.linear(x)
    except:  # noqa: E722
        return x


def catches_a_complaint_about_the_proxy(self, x):
    rank = x.ndim
    try:
        scale = [1, 2, 3][rank]
    except TypeError:
        scale = 0
    return x * scale


def chooses_a_kernel(self, x):
    from torch.nn import attention

    with attention.sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(x, x, x)


def records_itself(self, x):
    with record(self) as rec:
        return self.linear(x), rec.aux_loss


def assigns_in_another_module(self, x):
    sys.modules[__name__].CALLS += 1
    return x


def counts_in_a_class(self, x):
    Helper.calls = getattr(Helper, "calls", 0) + 1
    return x


def counts_in_options(self, x):
    OPTIONS.step += 1
    return x


def counts_in_an_array(self, x):
    TABLE[0] += 1
    return x


SCHEDULE, OPTIONS, TABLE = itertools.repeat(1.0), argparse.Namespace(step=0), np.zeros(1)
ABSENT = object()


MANAGER = types.SimpleNamespace(losses=[])


def reports_to_a_global_object(self, x):
    MANAGER.losses.append(x.sum())
    return x


@dataclasses.dataclass
class Shifted:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value + 1


def test_a_result_whose_post_init_would_run_twice_is_refused():
    with pytest.raises(FlowError, match="__post_init__"):
        from_module(model_of(lambda self, x: Shifted(x)))


BEYOND_A_GRAPH = [
    (does_not_cast, "autocast"),
    (lambda self, x: torch.Tensor([0.0] * 4).add_(x[0]), "origin is not known"),
    (enables_gradients, "gradients on"),
    (binarises, "assigns a tensor's 'data'"),
    (retunes_a_layer, "changes .* an attribute of '.*relu'"),
    (lambda self, x: self.linear.eval()(x), "mode"),
    (lambda self, x: x * self.random.random(), "keeps state between calls, in 'random'"),
    (lambda self, x: x * torch.rand(1, generator=torch.Generator()), "generator"),
    (remembers, "keeps state between calls, in 'last'"),
    (counts_in_python, "keeps state"),
    (casts, "autocast"),
    (lambda self, x: Reversal.apply(self.linear(x)), "autograd.Function"),
    (lambda self, x: x * random.random(), "global random state"),
    (lambda self, x: -x if self.count else x, "data of a buffer"),
    (lambda self, x: -x if random.random() < 1e-9 else x, "global random state"),
    (falls_back_on_an_error, "catches the error"),
    (lambda self, x: Helper.with_seed(x), "sets torch's seed"),
    (lambda self, x: Helper.with_one_kernel(x), "a setting of torch's"),
    (lambda self, x: Helper.or_else(self.linear, x), "catches errors"),
    (lambda self, x: Helper.logits(x), "catches errors"),
    (matches_a_sequence, "`match`"),
    (matches_a_mapping, "`match`"),
    (matches_a_class, "tests the type"),
    (retries, "catches errors"),
    (catches_after_a_loop, "catches errors"),
    (catches_a_complaint_about_the_proxy, "catches errors"),
    (forks, "context manager `fork_rng`"),
    (chooses_a_kernel, "context manager `sdpa_kernel`"),
    (records_itself, "context manager `record`"),
    (lambda self, x: x * next(SCHEDULE), "iterator"),
    (lambda self, x: -x if os.environ.get("FLIP") else x, "state of the process"),
    (lambda self, x: -x if time.time() < 0 else x, "state of the process"),
    (lambda self, x: -x if torch.distributed.is_initialized() else x, "state of the process"),
    (lambda self, x: -x if DELAYS[0] == DELAYS[1] else x, "state of the process"),
    (lambda self, x: -x if "day" in f"{DELAYS[0]}" else x, "state of the process"),
    (counts_in_a_class, "keeps state between calls, in '.*Helper'"),
    (counts_in_options, "keeps state between calls, in '.*OPTIONS'"),
    (counts_in_an_array, "keeps state between calls, in '.*TABLE'"),
    (lambda self, x: -x if x.layout is torch.strided else x, "is torch.strided"),
    (lambda self, x: -x if x.dtype is torch.int16 else x, "is torch.int16"),
    (lambda self, x: 0 if x is ABSENT else x, "'x' is <object"),
    (assigns_in_another_module, "assigns the global '.*CALLS'"),
    (reports_to_a_global_object, "keeps state between calls, in '.*MANAGER'"),
    (stashes, "keeps state between calls, in 'features'"),
    (counts_in_a_global, "assigns the global 'CALLS'"),
    (swallows_the_refusal, "data of a buffer"),
    (lambda self, x: checkpoint(self.linear, x, use_reentrant=False), "checkpoint"),
    (lambda self, x: -x if torch.is_grad_enabled() else x, "without gradients"),
    (lambda self, x: -x if torch.is_inference_mode_enabled() else x, "inference mode"),
    (lambda self, x: -x if torch.is_autocast_enabled("cpu") else x, "under autocast"),
    (lambda self, x: -x if torch.is_tensor(x) else x, "tests the type"),
    (lambda self, x: x[0] if isinstance(x, tuple) else x, "tests the type"),
    (lambda self, x: x.view(-1 if isinstance(x.ndim, int) else 1), "tests the type"),
    (lambda self, x: -x if type(x) is torch.Tensor else x, "with `type`"),
    (lambda self, x: -x if hasattr(x, "logits") else x, "with `hasattr`"),
    (lambda self, x: getattr(x, "logits", x), "with `getattr`"),
    (lambda self, x: -x if "cuda" in str(x.device) else x, "is cuda"),
    (lambda self, x: x * {torch.half: 2}.get(x.dtype, 1), "in a dict"),
    (lambda self, x: -x if x.dtype is torch.half else x, "is torch.float16"),
    (lambda self, x: -x if x.grad is None else x, "is None"),
    (lambda self, x: -x if x.get("mask") is None else x, "is None"),
    (lambda self, x: -x if x.contiguous() is x else x, "`is` another"),
    (lambda self, x: -x if x is True else x, "'x' is True"),
]


@pytest.mark.parametrize(("forward", "message"), BEYOND_A_GRAPH)
def test_what_no_graph_can_say_is_refused_in_the_root_and_kept_whole_below_it(forward, message):
    part = tricky(forward)
    attributes = set(vars(part))
    with pytest.raises(FlowError, match=f"{message}.*submodule"):
        from_module(part)
    flow = from_module(model_of(lambda self, x: -self.part(x), part=part))
    assert (flow.graph.nodes["part"].module, set(vars(part))) == (part, attributes)
    assert (CALLS, MANAGER.losses) == (0, [])


def test_an_iterator_is_not_used_up_by_a_conversion():
    part = model_of(lambda self, x: x * next(self.rates), rates=(n for n in [1, 1, 2]))
    flow = from_module(model_of(lambda self, x: self.part(x), part=part))
    assert [flow(1) for _ in range(3)] == [1, 1, 2]


def test_an_owner_that_catches_the_errors_of_a_later_block_stays_whole():
    def forward(self, x):
        return Helper.or_else(self.blocks[1], self.blocks[0](x))

    owner = model_of(forward, blocks=nn.ModuleList([Attention(), Attention()]))
    assert list(from_module(nn.Sequential(owner)).graph.nodes) == ["0"]


def pauses_an_inner_layer(self, x):
    self.encoder.dropout.eval()
    x = self.encoder(x)
    self.encoder.dropout.train(self.training)
    return x


def sets_an_option_for_a_call(self, x):
    OPTIONS.step = 1
    x = self.part(x)
    OPTIONS.step = 0
    return x


def unpacks_values(self, x):
    a, b = x.values()
    return a + b


def unpacks_a_generator(self, x):
    a, b = self.yields(x)
    return a + b


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (pauses_an_inner_layer, "mode or an attribute of 'encoder.dropout'"),
        (sets_an_option_for_a_call, "changes 'OPTIONS' before it calls 'part'"),
        (unpacks_values, "unpacks"),
        (unpacks_a_generator, "unpacks"),
    ],
)
def test_what_would_not_pass_to_or_from_a_whole_module_is_refused(forward, message):
    parts = {"part": Branchy(), "yields": model_of(lambda self, x: (yield from (x, x)))}
    model = model_of(forward, encoder=nn.TransformerEncoderLayer(4, 1, 4), **parts)
    with pytest.raises(FlowError, match=message):
        from_module(model, keep=list(parts))


def test_an_inherited_forward_is_traced_and_checked_like_any_other():
    class Base(nn.Module):
        def forward(self, x):
            return -x if self.asks and type(x) is torch.Tensor else x / math.sqrt(x.shape[-1])

    class Derived(Base):
        asks = False

        def forward(self, x):
            return super().forward(x) + 1

    assert_same(Derived(), from_module(Derived()), X)
    Derived.asks = True
    with pytest.raises(FlowError, match="with `type`"):
        from_module(Derived())


def test_hooks_and_overrides_keep_a_submodule_whole():
    class Frozen(Residual):
        def train(self, mode=True):
            return super().train(False)

    hooked = Residual(2, 2)
    hooked.register_forward_hook(lambda module, args, out: -out)
    flow = from_module(nn.Sequential(hooked, Frozen(2, 2)))
    assert list(flow.graph.nodes) == ["0", "1"]
    with pytest.raises(FlowError, match="hooks of its own"):
        from_module(hooked)
    with pytest.raises(FlowError, match="overrides train"):
        from_module(Frozen(2, 2))


class Branchy(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_an_untraceable_part_is_named_with_the_way_to_keep_it():
    model = model_of(lambda self, x: self.parts(x) * 2, parts=nn.Sequential(nn.Tanh(), Branchy()))
    said = r"Branchy at 'parts.1'.*test_from_module.py:\d+ \(`return x if.*keep=\[Branchy\]"
    with pytest.raises(FlowError, match=said):
        from_module(model)
    for keep in ([Branchy], ["parts.1"]):
        flow = from_module(model, keep=keep)
        assert flow.graph.topological_order() == ["parts.0", "parts.1", "mul"]
        assert_same(model, flow, X - 1)
    assert_same(model.parts, from_module(model.parts), X - 1)


@dataclasses.dataclass
class Output:
    value: torch.Tensor


def test_inputs_fixes_the_other_arguments():
    model = model_of(lambda self, x, wrap=True, **unused: Output(x + 1) if wrap else x)
    with pytest.raises(FlowError, match="inputs="):
        from_module(model)
    assert from_module(model, inputs=["x"])(1) == Output(2)
    assert from_module(model_of(lambda self, *xs: xs[0] - xs[1]), inputs=["a", "b"])(5, b=3) == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (abs, {}, "Pass an nn.Module"),
        (MoE(4, 4, 2), {}, "FlowBuilder"),
        (ResNet(), {"keep": ["layer.0"]}, "Did you mean 'layers.0'"),
        (ResNet(), {"inputs": ["y"]}, "no argument 'y'"),
        (ResNet(), {"inputs": []}, "needs 'x'"),
        (model_of(lambda self, x: x, code=nn.ReLU()), {}, "member 'code'"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(FlowError, match=message):
        from_module(model, **options)


def test_a_tensor_that_forward_makes_is_made_on_every_call_in_its_own_type():
    model = model_of(lambda self, x: (x * torch.arange(1001, 1005).float(), torch.zeros(())))
    flow = from_module(model).bfloat16()
    flow(X)[1].add_(1)
    assert_close(flow(X), model(X), rtol=0, atol=0)


def test_a_weight_that_a_hook_renews_is_read_after_the_call():
    layer = nn.utils.spectral_norm(nn.Linear(4, 4))
    model = model_of(lambda self, x: self.layer(x) @ self.layer.weight, layer=layer).eval()
    flow = from_module(model)
    nn.init.normal_(layer.weight_orig)
    assert_close(flow(X), model(X))


def test_common_idioms_convert_and_pickle_also_under_the_callers_autocast():
    def forward(self, x):
        self.rnn.flatten_parameters()
        pooled = functional.max_pool1d(self.layers[1:](self.rnn(x)[0]), 2)
        return torch.ops.aten.neg.default(pooled)

    model = model_of(forward, rnn=nn.LSTM(4, 4), layers=nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
    with torch.autocast("cpu"):
        flow = from_module(model)
    assert_close(pickle.loads(pickle.dumps(flow))(X), model(X))


def test_a_forward_that_needs_its_weights_dtype_stays_whole_or_refuses_another_dtype():
    part = tricky(lambda self, x: x + torch.finfo(self.count.dtype).eps)
    assert "part" in from_module(model_of(lambda self, x: self.part(x), part=part)).graph.nodes
    flow = from_module(part)
    with flow.edit() as g:
        g.prune()
    assert_close(flow(X), part(X))
    with pytest.raises(FlowError, match="dtype, which was torch.float32.*now torch.float16"):
        flow.half()(X)


def test_a_size_that_torch_parses_is_no_test_of_a_type_and_an_einops_layer_stays_whole():
    part = model_of(
        lambda self, x: self.flip(x + torch.arange(x.size(1))), flip=Rearrange("a b -> b a")
    )
    flow = from_module(model_of(lambda self, x: self.part(x), part=part))
    assert list(flow.graph.nodes) == ["part.size", "part.arange", "part.add", "part.flip"]


def test_an_input_that_is_tested_for_none_needs_no_default_and_one_that_is_compared_stays_simple():
    model = model_of(lambda self, x, mask: -x if mask is None else x * mask)
    for mask in (None, X):
        assert_same(model, from_module(model), X, mask)
    masked = model_of(lambda self, x, mask: x.masked_fill(mask == 0, 1))
    assert list(from_module(masked).graph.nodes) == ["eq", "masked_fill"]


def test_an_input_that_only_training_needs_may_be_left_out_in_evaluation():
    def forward(self, x, target=None):
        if self.training:
            return x - target.mean()
        return -x if target is None else x

    flow = from_module(model_of(forward))
    assert_close([flow(X, X), flow.eval()(X), flow(X, X)], [X - X.mean(), -X, X])


def test_inputs_that_are_tested_for_being_one_object_are_refused():
    with pytest.raises(FlowError, match="if 'q' is 'k'"):
        from_module(model_of(lambda self, q, k, v: q if q is k else v))


class Dropping(nn.Module):
    def forward(self, x, training=None):
        return functional.dropout(x, 0.5, self.training if training is None else training)

    def step(self, x):
        return functional.dropout(x, 0.5, self.training)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.part(x, self.training),
        lambda self, x: self.part.step(x),
        lambda self, x: self.part.forward(x),
        lambda self, x: self.closure(x),
    ],
)
@pytest.mark.parametrize("root_trains", [True, False])
def test_a_step_follows_the_mode_of_the_module_that_decided_it(forward, root_trains):
    part = Dropping()
    model = model_of(forward, part=part, closure=lambda x: part(x))
    results = []
    for module in (model, from_module(model)):
        module.train(root_trains).part.train(not root_trains)
        torch.manual_seed(1)
        results.append(module(X))
    assert_close(*results)


def test_a_module_with_its_own_call_runs_that_once():
    class Doubling(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x * 2)

    model = model_of(lambda self, x: self.a(x) * isinstance(self.a, Doubling), a=Doubling())
    assert_same(model, from_module(model), X)


def sign_of(x):
    return 1 if x.sum() > 0 else -1


torch.fx.wrap("sign_of")


def doubled(x):
    return x * 2


torch.fx.wrap("doubled")


def test_a_function_under_fx_wrap_is_one_node():
    assert list(from_module(model_of(lambda self, x: doubled(x))).graph.nodes) == ["doubled"]
    flow = from_module(model_of(lambda self, x: x * sign_of(x)))
    assert (list(flow.graph.nodes), flow(-torch.ones(1)).item()) == (["sign_of", "mul"], 1)


@pytest.mark.parametrize("only_in_training", [False, True])
def test_an_example_shows_what_no_trace_can(only_in_training):
    def forward(self, x):
        is_tensor = Helper.is_tensor(x)
        return -x if is_tensor and (self.training or not only_in_training) else x

    model = model_of(lambda self, x: self.part(x) + 1, part=model_of(forward)).eval()
    with pytest.raises(FlowError, match="would differ.*moved by.*`keep=`"):
        from_module(model, example=X)
    assert_same(model, from_module(model, keep=["part"], example=X), X)


def test_tracing_changes_no_class_and_disturbs_no_other_thread():
    def snapshot():
        return [dict(vars(x)) for x in (nn.Module, torch.Tensor, nn.RNNBase, math)], dict(globals())

    before, drawn, barrier = snapshot(), [], threading.Barrier(2, timeout=30)

    class Pause:  # with no attributes, so that the trace does not copy it
        def __call__(self):
            if not drawn:
                barrier.wait()
                barrier.wait()

    pause = Pause()
    model = model_of(lambda self, x: pause() or self.a(x) + torch.rand(4), a=nn.Linear(4, 4))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        converted = pool.submit(from_module, model)
        barrier.wait()
        try:
            assert snapshot() == before
            assert_close(from_module(ResNet()).fc(X).shape, model.a(X)[:, :3].shape)
            drawn += [random.random(), torch.rand(1).item()]
        finally:
            barrier.wait()
        assert_same(model, converted.result(), X)


def test_a_conversion_that_is_interrupted_leaves_torch_as_it_was():
    def forward(self, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        from_module(model_of(forward))
    assert nn.Linear(4, 2)(X).requires_grad
    assert not torch.overrides.has_torch_function([X])


def test_a_hook_or_an_attribute_that_would_have_no_effect_is_refused():
    block = model_of(lambda self, x: self.linear(x) * self.scale, linear=nn.Linear(4, 4), scale=2)
    flow = from_module(model_of(lambda self, x: self.block(x) + self.shift, block=block, shift=1))
    for module, name in ((flow, "shift"), (flow.block, "scale"), (flow, "block")):
        with pytest.raises(FlowError, match=f"read '{name}' has become a graph"):
            setattr(module, name, nn.ReLU() if name == "block" else 5)
    with pytest.raises(FlowError, match="hook on it would not run"):
        flow.block.register_forward_hook(print)
    flow.note, flow.block.linear = "new attributes and layers are fine", nn.Identity()
    assert_close(flow.eval()(X), X * 2 + 1)


class Keeps(nn.Module):
    """It stays whole, and leaves something for its owner."""

    def __init__(self):
        super().__init__()
        self.width, self.aux, self.seen = 4, 0.0, 0

    def forward(self, x, notes=None):
        self.aux, self.seen = x.sum(), self.seen + 1
        if isinstance(notes, list):
            notes.append(x * 2)
        return x


def reads_a_list_again(self, x):
    notes = [x]
    return self.part(x, notes) + notes[-1]


def shares_an_empty_list(self, x):
    notes = []
    return sum(notes, start=self.part(x, notes))


@pytest.mark.parametrize(
    ("forward", "is_right"),
    [
        (lambda self, x: self.part(x) * self.part.width, True),
        (lambda self, x: self.part(x) + self.part.aux, False),
        (lambda self, x: self.part.seen * self.part(x), False),
        (reads_a_list_again, False),
        (shares_an_empty_list, False),
        (lambda self, x: x * (str(x.shape) != "torch.Size([2, 4])"), False),
        (lambda self, x: x * bool(f"got {x.shape}"), True),
    ],
)
def test_what_only_a_run_can_show_needs_an_example_or_keeps_its_owner_whole(forward, is_right):
    model, x = model_of(forward, part=Keeps()), X + 1
    assert list(from_module(nn.Sequential(model)).graph.nodes) == ["0"]
    with pytest.raises(FlowError, match="Pass `example=`"):
        from_module(model)
    with contextlib.nullcontext() if is_right else pytest.raises(FlowError, match="would differ"):
        assert_same(model, from_module(model, example=x), x)


def test_features_that_a_hook_hands_to_the_model_are_not_frozen():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.features = nn.Linear(4, 4).requires_grad_(False), {}
            self.linear.register_forward_hook(self.keep)

        def keep(self, module, args, output):
            self.features["linear"] = output

        def forward(self, x):
            return self.linear(x) + sum(self.features.values())

    model = Net()
    model(X)
    with pytest.raises(FlowError, match="'linear' refers to it"):
        from_module(model)
    with pytest.raises(FlowError, match="would differ.*second call"):
        from_module(model, example=X)


def test_a_model_that_follows_to_with_its_own_dtype_is_refused():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.dtype = torch.float32

        def double(self):
            self.dtype = torch.float64
            return super().double()

        def forward(self, x):
            return x.to(self.dtype)

    with pytest.raises(FlowError, match="reads its own dtype"):
        from_module(Net())


class Optional(nn.Module):
    def __init__(self, tests):
        super().__init__()
        self.tests, self.inner = tests, Branchy()

    def forward(self, x):
        y = self.inner(x)
        return x if self.tests and y is None else y


def test_blocks_of_one_class_are_each_checked_if_their_flags_differ_and_else_only_twice():
    flow = from_module(nn.Sequential(Optional(False), Optional(True)), keep=[Branchy])
    assert list(flow.graph.nodes) == ["0", "1"]

    def count_calls(n):
        layers = (layer for _ in range(n) for layer in (Optional(False), nn.Dropout()))
        with mock.patch.object(Runner, "trace", autospec=True, side_effect=Runner.trace) as trace:
            from_module(nn.Sequential(*layers), keep=[Branchy])
        return trace.call_count

    assert count_calls(3) == count_calls(30)


def test_a_longer_loop_takes_no_more_traces():
    def count_calls(n):
        model = model_of(lambda self, x: functools.reduce(lambda h, _: -h + x, range(n), x))
        with mock.patch.object(Runner, "trace", autospec=True, side_effect=Runner.trace) as trace:
            from_module(model)
        return trace.call_count

    assert count_calls(6) == count_calls(30)


def test_the_first_conversion_of_a_process_is_like_any_other():
    program = """if True:
        import torch, flowroute
        class Net(torch.nn.Module):
            def forward(self, x):
                return x + torch.arange(8)
        print(*flowroute.from_module(Net()).graph.nodes)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "arange add\n"
