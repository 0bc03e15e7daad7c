import collections
import copy
import dataclasses
import math
import operator
import pickle
import random

import pytest
import torch
from einops.layers.torch import Rearrange
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flowroute import Flow, FlowError, MoE, capture, from_module, record, shapes, summary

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


TRICKY = [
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


BEYOND_A_GRAPH = [
    (does_not_cast, "autocast"),
    (lambda self, x: torch.Tensor([0.0] * 4).add_(x[0]), "origin is not known"),
    (enables_gradients, "gradients on"),
    (binarises, "assigns a tensor's 'data'"),
    (retunes_a_layer, "changes an attribute of '.*relu'"),
    (lambda self, x: self.linear.eval()(x), "mode"),
    (lambda self, x: x * self.random.random(), "random numbers of its own"),
    (lambda self, x: x * torch.rand(1, generator=torch.Generator()), "generator"),
    (remembers, "from one call to the next"),
    (counts_in_python, "keeps state"),
    (casts, "autocast"),
    (lambda self, x: Reversal.apply(self.linear(x)), "autograd.Function"),
    (lambda self, x: x * random.random(), "random numbers"),
    (lambda self, x: -x if self.count else x, "data of a buffer"),
]


@pytest.mark.parametrize(("forward", "message"), BEYOND_A_GRAPH)
def test_what_no_graph_can_say_is_refused_in_the_root_and_kept_whole_below_it(forward, message):
    part = tricky(forward)
    attributes = set(vars(part))
    with pytest.raises(FlowError, match=f"{message}.*submodule"):
        from_module(part)
    flow = from_module(model_of(lambda self, x: -self.part(x), part=part))
    assert (flow.graph.nodes["part"].module, set(vars(part))) == (part, attributes)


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
    with pytest.warns(UserWarning, match="overrides train"):
        from_module(Frozen(2, 2))


def test_a_value_that_the_root_only_stashes_is_left_out_with_a_warning():
    def forward(self, x):
        self.features = x + 1
        return self.features * 2

    with pytest.warns(UserWarning, match="assigns 'features'"):
        assert from_module(model_of(forward))(1) == 4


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


def test_a_forward_that_needs_its_weights_dtype_stays_whole_or_is_frozen_with_a_warning():
    part = tricky(lambda self, x: x + torch.finfo(self.count.dtype).eps)
    assert "part" in from_module(model_of(lambda self, x: self.part(x), part=part)).graph.nodes
    with pytest.warns(UserWarning, match="dtype and device"):
        assert_close(from_module(part)(X), part(X))


@pytest.mark.parametrize("test", [torch.is_tensor, lambda x: isinstance(x, torch.Tensor)])
def test_a_test_of_a_values_type_keeps_a_submodule_whole_and_warns_in_the_root(test):
    part = model_of(lambda self, x: -x if test(x) else x)
    assert_close(from_module(model_of(lambda self, x: self.part(x), part=part))(X), -X)
    with pytest.warns(UserWarning, match="tests the type"):
        from_module(part)


def test_a_size_that_torch_parses_is_no_test_of_a_type_and_an_einops_layer_stays_whole():
    part = model_of(
        lambda self, x: self.flip(x + torch.arange(x.size(1))), flip=Rearrange("a b -> b a")
    )
    flow = from_module(model_of(lambda self, x: self.part(x), part=part))
    assert list(flow.graph.nodes) == ["part.size", "part.arange", "part.add", "part.flip"]
