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
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from einops.layers.torch import Rearrange
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

from flowroute import Flow, FlowError, MoE, capture, from_module, record, shapes, summary
from flowroute.flow.tracing.recorder import Recorder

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
    flow = from_module(model, example=tuple(args))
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
    compiled = torch.compile(from_module(model, example=x), backend="eager", fullgraph=True)
    assert_close(compiled.eval()(x), model.eval()(x))


def test_nodes_are_named_by_their_paths_and_serve_every_tool():
    x = torch.randn(2, 2, 4, 4)
    flow = from_module(ResNet(), example=x)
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
    flow, before, layer = from_module(model, example=X), model(X), model.net[0]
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
        model_of(lambda self, x: self.moe(self.inner(x)), moe=MoE(4, 4, 2), inner=inner), example=X
    )
    assert (flow.graph.topological_order(), flow.inner) == (["inner", "moe"], inner)
    with record(flow) as rec:
        flow(X)
    assert rec["moe"].counts.sum() == 4
    assert isinstance(flow, Flow)
    assert from_module(inner, example=X) is inner


@pytest.mark.parametrize("traced_in_training", [True, False])
def test_each_module_keeps_its_own_mode(traced_in_training):
    model = Transformer().train(traced_in_training)
    flow = from_module(model, example=IDS)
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
    lambda self, x: torch.Tensor([0.0] * 4).add_(x[0]),
    lambda self, x: x * torch.from_numpy(np.arange(4)),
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
    flow = from_module(model, example=X)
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


class Helper:
    @staticmethod
    def with_seed(x):
        with torch.random.fork_rng():
            torch.manual_seed(7)
            return x + torch.rand(4)

    @staticmethod
    def or_else(layer, x):
        try:
            return layer(x)
        except RuntimeError:
            return x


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
        return torch.linalg.cholesky(x @ x.T + torch.eye(2))
    except torch.linalg.LinAlgError:
        return x


def catches_after_a_loop(self, x):
    for _ in range(9):
        x = self.linear(x)
    try:
        return self.linear(x)
    except:  # noqa: E722
        return x


def chooses_a_kernel(self, x):
    from torch.nn import attention

    with attention.sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(x, x, x)


def records_itself(self, x):
    with record(self) as rec:
        return self.linear(x), rec.aux_loss


def counts_in_a_class(self, x):
    Helper.calls = getattr(Helper, "calls", 0) + 1
    return x * Helper.calls


MANAGER, TOTAL = types.SimpleNamespace(losses=[]), torch.zeros(4)


def reports_to_a_global_object(self, x):
    MANAGER.losses.append(x.sum())
    return x


@dataclasses.dataclass
class Shifted:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value + 1


def test_a_result_is_built_anew_without_running_its_post_init_twice():
    flow = from_module(model_of(lambda self, x: Shifted(x)), example=X)
    assert_close(flow(X * 2).value, X * 2 + 1)


BEYOND_A_GRAPH = [
    (does_not_cast, "autocast"),
    (lambda self, x: x + TOTAL.add_(0), "origin is not known"),
    (enables_gradients, "gradients on"),
    (binarises, "assigns a tensor's 'data'"),
    (retunes_a_layer, "changes .* an attribute of '.*relu'"),
    (lambda self, x: self.linear.eval()(x), "mode"),
    (lambda self, x: x * self.random.random(), "keeps state between calls, in 'random'"),
    (lambda self, x: x * torch.rand(1, generator=torch.Generator()), "Generator"),
    (remembers, "keeps state between calls, in 'last'"),
    (counts_in_python, "keeps state"),
    (casts, "autocast"),
    (lambda self, x: Reversal.apply(self.linear(x)), "autograd.Function"),
    (lambda self, x: checkpoint(self.linear, x, use_reentrant=False), "checkpoint"),
    (lambda self, x: x * random.random(), "global random state"),
    (lambda self, x: x * np.random.rand(), "global random state"),
    (lambda self, x: -x if random.random() < 1e-9 else x, "global random state"),
    (lambda self, x: Helper.with_seed(x), "such as the seed"),
    (chooses_a_kernel, "a setting of torch's"),
    (lambda self, x: Helper.or_else(self.linear, x), "catches errors"),
    (retries, "catches errors"),
    (catches_after_a_loop, "catches errors"),
    (counts_in_a_class, "other steps from one call to the next"),
    (reports_to_a_global_object, "leaves a tensor outside of the model"),
    (stashes, "keeps state between calls, in 'features'"),
    (lambda self, x: torch.from_numpy(np.tanh(x.detach().numpy())), "from `numpy`"),
    (lambda self, x: x * {2: 1, 1: 3}[x.shape[0]], "a recorded run stops with TypeError"),
]


@pytest.mark.parametrize(("forward", "message"), BEYOND_A_GRAPH)
def test_what_no_graph_can_say_is_refused_in_the_root_and_kept_whole_below_it(forward, message):
    part = tricky(forward)
    attributes = set(vars(part))
    with pytest.raises(FlowError, match=f"{message}.*submodule"):
        from_module(part, example=X)
    flow = from_module(model_of(lambda self, x: -self.part(x), part=part), example=X)
    assert (flow.graph.nodes["part"].module, set(vars(part))) == (part, attributes)


def unpacks_a_generator(self, x):
    a, b = (self.linear(x) * n for n in (1, 2))
    return a + b


# What Python may ask of a real tensor
QUESTIONS = [
    matches_a_sequence,
    matches_a_mapping,
    matches_a_class,
    unpacks_a_generator,
    lambda self, x: -x if torch.is_grad_enabled() else x,
    lambda self, x: -x if torch.is_inference_mode_enabled() else x,
    lambda self, x: -x if torch.is_autocast_enabled("cpu") else x,
    lambda self, x: -x if type(x) is torch.Tensor and not hasattr(x, "logits") else x,
    lambda self, x: x.view(-1 if isinstance(x.shape[0], int) else 1),
    lambda self, x: x * {torch.half: 2}.get(x.dtype, 1),
    lambda self, x: -x if x.grad is None and x.layout is torch.strided else x,
    lambda self, x: x.mean(0) if x.shape[0] > 1 else -x,
    lambda self, x: x.reshape(*x.shape[:-1], 2, 2).reshape(x.shape[:1] + (-1,)),  # noqa: RUF005
    lambda self, x: x.reshape(np.prod(x.shape)) * x.shape.numel() ** -0.5,
    lambda self, x: x / x.abs().max().item(),
    lambda self, x: torch.cat(x.split(1)[::-1]) if x.shape[0] < 0 else torch.stack(x.unbind(1)),
    lambda self, x: x / np.sqrt(x.shape[0]),
    lambda self, x: torch.distributions.Categorical(logits=self.linear(x)).entropy(),
]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("forward", QUESTIONS)
def test_what_python_asks_is_answered_as_in_the_model_at_any_size_and_in_any_setting(
    forward, nested
):
    model = nn.Sequential(tricky(forward)) if nested else tricky(forward)
    flow = from_module(model, example=X)
    settings = (
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
    )
    for setting, rows in itertools.product(settings, (1, 2, 5)):
        x = torch.randn(rows, 4)
        with setting():
            assert_close(flow(x), model(x), rtol=0, atol=0)


# What holds for the example alone, with a call that it does not hold for
PREMISES = [
    (lambda self, x: x if x.sum() > -99 else -x, X - 99, r"bool\(tensor\)"),
    (lambda self, x: x.view(len(x), -1), torch.ones(3, 4), r"len\(x\)"),
    (
        lambda self, x: sum(x[n] for n in range(x.size(0))),
        torch.ones(3, 4),
        r"index\(x.size\(0\)\)",
    ),
    (lambda self, x: sum(x), torch.ones(3, 4), "len"),
    (lambda self, x: torch.cat(parts := x.split(1)) / len(parts), torch.ones(3, 4), "len"),
    (lambda self, x: x * {"2": 2}.get(f"{x.shape[0]}", 1), torch.ones(3, 4), "format"),
    (lambda self, x: x[x > -9].mean() if x[x > -9].numel() else x.sum(), X - 99, "numel"),
]


@pytest.mark.parametrize(("forward", "other", "question"), PREMISES)
def test_a_premise_refuses_in_the_root_and_keeps_a_submodule_whole(forward, other, question):
    part = tricky(forward)
    flow = from_module(part, example=X)
    with flow.edit() as g:
        g.prune()
    assert_same(part, flow, X + 1)
    with pytest.raises(FlowError, match=f"decided by `.*{question}.*for the example"):
        flow(other)
    model = nn.Sequential(part)
    flow = from_module(model, example=X)
    assert list(flow.graph.nodes) == ["0"]
    assert_same(model, flow, other)


def test_a_decision_by_the_device_is_a_premise_and_a_device_that_is_passed_on_is_not():
    deciding = from_module(model_of(lambda self, x: -x if x.device.type == "cpu" else x), example=X)
    with pytest.raises(FlowError, match="tensor.device"):
        deciding(X.to("meta"))
    passing = model_of(lambda self, x: x + torch.arange(x.shape[1], device=x.device))
    assert from_module(passing, example=X)(X.to("meta")).is_meta


def test_a_call_that_returns_its_argument_on_the_example_need_not_do_so_later():
    model = model_of(lambda self, x: self.drop(x) + x, drop=nn.Dropout()).eval()
    flow = from_module(model, example=X)
    results = []
    for module in (model, flow):
        module.drop.train()
        torch.manual_seed(0)
        results.append(module(X))
    assert_close(*results)


def test_the_parts_of_a_batch_are_looked_up_on_each_call():
    def forward(self, batch):
        return batch["x"] * batch["gain"] + (batch["pair"][1] if "pair" in batch else 0)

    model = model_of(forward)
    flow = from_module(model, example=({"x": X, "gain": 2, "pair": (X, -X)},))
    assert_same(model, flow, {"x": X + 1, "gain": 3, "pair": (X, X * 5)})
    with pytest.raises(FlowError, match=r"list\(batch\)"):
        flow({"x": X, "gain": 2})
    with pytest.raises(FlowError, match="changes its argument 'batch'"):
        from_module(model_of(lambda self, batch: batch.pop("x")), example=({"x": X},))


@pytest.mark.parametrize(
    ("forward", "example", "other"),
    [
        (lambda self, views: torch.stack(views).sum(0) / len(views), [X, X], [X, X, X]),
        (lambda self, skips: sum(skips, start=X), [], [X]),
        (lambda self, extra: X * extra.get("gain", 1), {"unused": X}, {"unused": X, "gain": X}),
        (lambda self, extra: X * (extra["mask"] is None), {"mask": X}, {"mask": None}),
        (
            lambda self, data: data.x * getattr(data, "weight", 1),
            types.SimpleNamespace(x=X),
            types.SimpleNamespace(x=X, weight=X),
        ),
        (lambda self, task: X * {"0": 1, "1": 2}[str(task)], 0, 1),
        (lambda self, task: X * {"h0": 1, "h1": 2}[f"h{task}"], torch.tensor(0), torch.tensor(1)),
    ],
)
def test_what_python_learns_of_an_input_without_a_call_is_a_premise(forward, example, other):
    model = model_of(forward)
    flow = from_module(model, example=(example,))
    assert_same(model, flow, example)
    with pytest.raises(FlowError, match="decided by"):
        flow(other)


def test_a_size_that_a_whole_module_stores_is_not_frozen():
    def flattens(self, x):
        self.height, self.width = x.shape[2:]
        return x.flatten(2)

    def restores(self, x):
        return self.part(x).unflatten(2, (self.part.height, self.part.width))

    model = nn.Sequential(model_of(restores, part=model_of(flattens)))
    assert_same(model, from_module(model, example=torch.randn(2, 3, 2, 4)), torch.randn(2, 3, 4, 2))


@pytest.mark.parametrize("padded", [False, True])
def test_a_mask_that_is_true_for_padding_goes_both_ways(padded):
    model = model_of(lambda self, x, padding: x.masked_fill(padding, 9) if padding.any() else -x)
    flow = from_module(model, example=(X, (X > 1) & padded))
    for padding in (X < 0, X > 9):
        assert_same(model, flow, X, padding)


@pytest.mark.parametrize("example", [2, 0.5])
def test_a_number_may_be_an_int_or_a_float(example):
    model = model_of(lambda self, x, k: x * (k if isinstance(k, int) else k * x.shape[1]))
    flow = from_module(model, example=(X, example))
    for k in (3, 0.25):
        assert_same(model, flow, X, k)


def test_a_distribution_is_returned():
    model = model_of(lambda self, x: torch.distributions.Normal(x, 1.0))
    assert_close(from_module(model, example=X)(X[:1]).log_prob(X), model(X[:1]).log_prob(X))


def test_a_flow_that_compares_a_size_compiles_for_any_size():
    def forward(self, x):
        assert x.shape[0] <= 16
        return x.cos() if x.shape[0] > 1 else -x

    flow = from_module(model := model_of(forward), example=X)
    compiled = torch.compile(flow, fullgraph=True, dynamic=True, backend="eager")
    for x in (torch.randn(rows, 4) for rows in (3, 5, 1)):
        assert_close(compiled(x), model(x))


def test_an_input_that_the_example_lacks_is_refused_and_never_ignored():
    flow = from_module(Transformer(), example=IDS)
    with pytest.raises(FlowError, match="recorded with None for 'mask'"):
        flow(IDS, torch.zeros(3, 3))


def test_a_forward_of_the_users_needs_an_example_and_a_sequential_of_layers_does_not():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), Branchy())
    with pytest.raises(FlowError, match=r"Branchy has a forward.*`example=`.*keep=\['1'\]"):
        from_module(model)
    flow = from_module(model, keep=[Branchy])
    assert list(flow.graph.nodes) == ["0.0", "0.1", "1"]
    assert_same(model, flow, X)


def test_an_owner_that_catches_the_errors_of_a_later_block_stays_whole():
    def forward(self, x):
        return Helper.or_else(self.blocks[1], self.blocks[0](x))

    owner = model_of(forward, blocks=nn.ModuleList([Attention(), Attention()]))
    assert list(from_module(nn.Sequential(owner), example=X[None]).graph.nodes) == ["0"]


def pauses_an_inner_layer(self, x):
    self.encoder.dropout.eval()
    x = self.encoder(x)
    self.encoder.dropout.train(self.training)
    return x


def test_a_mode_that_is_set_for_one_call_of_a_whole_module_is_refused():
    model = model_of(pauses_an_inner_layer, encoder=nn.TransformerEncoderLayer(4, 1, 4))
    with pytest.raises(FlowError, match="mode or an attribute of 'encoder.dropout'"):
        from_module(model, example=X)


def test_hooks_and_overrides_keep_a_submodule_whole():
    class Frozen(Residual):
        def train(self, mode=True):
            return super().train(False)

    hooked = Residual(2, 2)
    hooked.register_forward_hook(lambda module, args, out: -out)
    x = torch.randn(2, 2, 4, 4)
    flow = from_module(nn.Sequential(hooked, Frozen(2, 2)), example=x)
    assert list(flow.graph.nodes) == ["0", "1"]
    with pytest.raises(FlowError, match="hooks of its own"):
        from_module(hooked, example=X)
    with pytest.raises(FlowError, match="its `train` does more than set the mode"):
        from_module(Frozen(2, 2), example=x)


def test_a_train_override_that_only_passes_the_mode_on_is_no_obstacle():
    class Polite(Residual):
        def train(self, mode=True):
            return super().train(mode)

    class Freezing(Residual):
        def train(self, mode=True):
            super().train(mode)
            self.bn1.eval()
            return self

    model, x = nn.Sequential(Polite(2, 2), Freezing(2, 2)), torch.randn(2, 2, 4, 4)
    flow = from_module(model, example=x)
    assert {"0.conv1", "1"} <= set(flow.graph.nodes)
    assert_same(model, flow, x)


class Branchy(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@dataclasses.dataclass
class Output:
    value: torch.Tensor


def test_inputs_fixes_the_other_arguments():
    model = model_of(lambda self, x, wrap=True, **unused: Output(x + 1) if wrap else x)
    with pytest.raises(FlowError, match="recorded with True for 'wrap'"):
        from_module(model, example=X)(X, False)
    flow = from_module(model, inputs=["x"], example=X)
    assert (list(flow.graph.inputs), flow(1)) == (["x"], Output(2))
    model = model_of(lambda self, *xs: xs[0] - xs[1])
    with pytest.raises(FlowError, match="inputs="):
        from_module(model, example=(X, X))
    assert from_module(model, inputs=["a", "b"], example=(X, X))(5, b=3) == 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (abs, {}, "Pass an nn.Module"),
        (MoE(4, 4, 2), {}, "FlowBuilder"),
        (ResNet(), {"keep": ["layer.0"]}, "Did you mean 'layers.0'"),
        (ResNet(), {"inputs": ["y"]}, "no argument 'y'"),
        (ResNet(), {"inputs": []}, "needs 'x'"),
        (model_of(lambda self, x: x, code=nn.ReLU()), {"example": X}, "member 'code'"),
        (ResNet(), {"example": X}, "does not run on the example: RuntimeError"),
        (ResNet(), {"example": (X, X)}, "does not suit forward"),
        (nn.Sequential(nn.LazyLinear(2)), {"example": X}, "Call the model once"),
    ],
)
def test_a_mistake_is_named(model, options, message):
    with pytest.raises(FlowError, match=message):
        from_module(model, **options)


def test_a_tensor_that_forward_makes_is_made_on_every_call_in_its_own_type():
    model = model_of(lambda self, x: (x * torch.arange(1001, 1005).float(), torch.zeros(())))
    flow = from_module(model, example=X).bfloat16()
    flow(X)[1].add_(1)
    assert_close(flow(X), model(X), rtol=0, atol=0)


def test_a_weight_that_a_hook_renews_is_read_after_the_call():
    layer = nn.utils.spectral_norm(nn.Linear(4, 4))
    model = model_of(lambda self, x: self.layer(x) @ self.layer.weight, layer=layer).eval()
    flow = from_module(model, example=X)
    nn.init.normal_(layer.weight_orig)
    assert_close(flow(X), model(X))


def test_common_idioms_convert_and_pickle_also_under_the_callers_autocast():
    def forward(self, x):
        self.rnn.flatten_parameters()
        pooled = functional.max_pool1d(self.layers[1:](self.rnn(x)[0]), 2)
        return torch.ops.aten.neg.default(pooled)

    model = model_of(forward, rnn=nn.LSTM(4, 4), layers=nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
    with torch.autocast("cpu"):
        flow = from_module(model, example=X)
    assert_close(pickle.loads(pickle.dumps(flow))(X), model(X))


def test_a_forward_that_needs_its_weights_dtype_stays_whole_or_refuses_another_dtype():
    part = model_of(lambda self, x: x + torch.finfo(self.count.dtype).eps, count=torch.ones(()))
    assert (
        "part"
        in from_module(model_of(lambda self, x: self.part(x), part=part), example=X).graph.nodes
    )
    flow = from_module(part, example=X)
    with flow.edit() as g:
        g.prune()
    assert_close(flow(X), part(X))
    with pytest.raises(FlowError, match="dtype`, which was torch.float32.*now torch.float16"):
        flow.half()(X)


def test_a_size_that_torch_parses_is_no_test_of_a_type_and_an_einops_layer_stays_whole():
    part = model_of(
        lambda self, x: self.flip(x + torch.arange(x.size(1))), flip=Rearrange("a b -> b a")
    )
    flow = from_module(model_of(lambda self, x: self.part(x), part=part), example=X)
    assert list(flow.graph.nodes) == ["part.size", "part.arange", "part.add", "part.flip"]


def test_an_input_that_is_tested_for_none_needs_no_default_and_one_that_is_compared_stays_simple():
    model = model_of(lambda self, x, mask: -x if mask is None else x * mask)
    for mask in (None, X):
        assert_same(model, from_module(model, example=(X, X)), X, mask)
    masked = model_of(lambda self, x, mask: x.masked_fill(mask == 0, 1))
    assert list(from_module(masked, example=(X, X)).graph.nodes) == ["eq", "masked_fill"]


def test_an_input_that_only_training_needs_may_be_left_out_in_evaluation():
    def forward(self, x, target=None):
        if self.training:
            return x - target.mean()
        return -x if target is None else x

    flow = from_module(model_of(forward), example=(X, X))
    assert_close([flow(X, X), flow.eval()(X), flow(X, X)], [X - X.mean(), -X, X])


def test_inputs_that_are_tested_for_being_one_object_go_both_ways():
    flow = from_module(model_of(lambda self, q, k: -q if q is k else q + k), example=(X, X))
    assert_close([flow(X, X), flow(X, X + 1)], [-X, X * 2 + 1])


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
    for module in (model, from_module(model, example=X)):
        module.train(root_trains).part.train(not root_trains)
        torch.manual_seed(1)
        results.append(module(X))
    assert_close(*results)


def test_a_module_with_its_own_call_runs_that_once():
    class Doubling(nn.Tanh):
        def __call__(self, x):
            return super().__call__(x * 2)

    model = model_of(lambda self, x: self.a(x) * isinstance(self.a, Doubling), a=Doubling())
    assert_same(model, from_module(model, example=X), X)


def sign_of(x):
    return 1 if x.sum() > 0 else -1


torch.fx.wrap("sign_of")


def doubled(x):
    return x * 2


torch.fx.wrap("doubled")


def test_a_function_under_fx_wrap_is_one_node():
    assert list(from_module(model_of(lambda self, x: doubled(x)), example=X).graph.nodes) == [
        "doubled"
    ]
    flow = from_module(model_of(lambda self, x: x * sign_of(x)), example=X)
    assert (list(flow.graph.nodes), flow(-torch.ones(1)).item()) == (["sign_of", "mul"], 1)


def test_the_flow_is_run_beside_the_model_for_what_no_recording_shows():
    model = model_of(
        lambda self, x: self.part(x) + 1,
        part=model_of(lambda self, x: -x if x.contiguous() is x else x),
    )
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
        converted = pool.submit(from_module, model, example=X)
        barrier.wait()
        try:
            assert snapshot() == before
            assert_close(
                from_module(ResNet(), example=torch.ones(2, 2, 4, 4)).fc(X).shape,
                model.a(X)[:, :3].shape,
            )
            drawn += [torch.rand(1).item()]
        finally:
            barrier.wait()
        assert_same(model, converted.result(), X)


def test_a_conversion_that_is_interrupted_leaves_torch_as_it_was():
    def forward(self, x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        from_module(model_of(forward), example=X)
    assert nn.Linear(4, 2)(X).requires_grad
    assert not torch.overrides.has_torch_function([X])


def test_a_hook_or_an_attribute_that_would_have_no_effect_is_refused():
    block = model_of(lambda self, x: self.linear(x) * self.scale, linear=nn.Linear(4, 4), scale=2)
    flow = from_module(
        model_of(lambda self, x: self.block(x) + self.shift, block=block, shift=1), example=X
    )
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
    ("forward", "is_traced"),
    [
        (lambda self, x: self.part(x) * self.part.width, True),
        (lambda self, x: self.part(x) + self.part.aux, True),
        (lambda self, x: self.part.seen * self.part(x), False),
        (reads_a_list_again, True),
        (shares_an_empty_list, True),
        (lambda self, x: (self.part(x, notes := []), notes)[1], True),
        (lambda self, x: x * bool(f"got {x.shape}"), True),
    ],
)
def test_what_a_whole_module_leaves_for_its_owner_is_not_frozen(forward, is_traced):
    model = nn.Sequential(model_of(forward, part=Keeps()))
    twin, flow = copy.deepcopy(model), from_module(model, example=X)
    assert ("0" not in flow.graph.nodes) == is_traced
    for x in (X + 1, X * 3):
        assert_close(flow(x), twin(x))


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
    with pytest.raises(FlowError, match="Net can't become a graph"):
        from_module(model, example=X)


def count_runs(model):
    with mock.patch.object(Recorder, "run", autospec=True, side_effect=Recorder.run) as run:
        from_module(model, example=X)
    return run.call_count


def test_more_blocks_or_a_longer_loop_take_no_more_runs():
    block = model_of(lambda self, x: x + self.linear(x).relu(), linear=nn.Linear(4, 4))
    stacks = (nn.Sequential(*(copy.deepcopy(block) for _ in range(n))) for n in (3, 30))
    assert len(set(map(count_runs, stacks))) == 1

    def loop(n):
        return model_of(lambda self, x: functools.reduce(lambda h, _: -h + x, range(n), x))

    assert count_runs(loop(6)) == count_runs(loop(30))


def test_the_first_conversion_of_a_process_is_like_any_other():
    program = """if True:
        import torch, flowroute
        class Net(torch.nn.Module):
            def forward(self, x):
                return x + torch.arange(8)
        print(*flowroute.from_module(Net(), example=torch.ones(8)).graph.nodes)
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "arange add\n"
