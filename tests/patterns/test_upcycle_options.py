"""`router=`, `shared=` and `split=`: the function stays, and all that is new can learn."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import FlowError, MoE, Routing, Switch, record
from flowroute import patterns as P
from flowroute.routers import (
    ExpertChoiceRouter,
    GumbelRouter,
    HashRouter,
    SinkhornRouter,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import gradients, model_of
from .test_upcycle import built, dense, mixtures, untraceable

pytestmark = pytest.mark.filterwarnings("error:.*MLP")


def plain(activation=nn.GELU, biases=(True, True), out=8):
    return nn.Sequential(nn.Linear(8, 24, biases[0]), activation(), nn.Linear(24, out, biases[1]))


def gated(bias=True):
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))

    ups = {name: nn.Linear(8, 24, bias) for name in ("gate", "up")}
    return nn.Sequential(model_of(forward, **ups, act=nn.SiLU(), down=nn.Linear(24, 8, bias)))


def top(k, **options):
    return lambda dim, n: TopKRouter(dim, n, k, **options)


def rows():
    x = torch.randn(3, 20, 8)
    x[0, 0] = 0  # which ties all experts
    return x


OPTIONS = [
    {"shared": 2},
    {"split": 3},
    {"split": 4, "k": 1, "shared": 1},
    {"split": 2, "n_groups": 2, "k_groups": 1, "bias_rate": 0, "jitter": 0.1},
    {"router": GumbelRouter},
    {"router": top(6, score="sigmoid"), "split": 3, "shared": 1},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("make", [plain, gated])
def test_the_function_stays_in_both_modes(make, options, dtype):
    model, x = make().to(dtype), rows().to(dtype).requires_grad_()
    before = model(x)
    expected = gradients(before, [x])[0][1:]
    assert P.upcycle(model, 4, **options) == 1
    tolerance = {"atol": 2e-6 if dtype == torch.float32 else 2e-2, "rtol": 0}
    assert {p.dtype for p in model.parameters()} == {dtype}
    for training in (True, False):
        assert_close(model.train(training)(x), before, **tolerance)
    if options.get("router") is not GumbelRouter:  # whose straight-through gradient comes on top
        assert_close(gradients(model(x), [x])[0][1:], expected, **tolerance)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: plain(biases=(True, False)), MoE),
        (lambda: plain(biases=(False, True)), MoE),
        (lambda: plain(nn.Softplus, biases=(False, False)), MoE),
        (lambda: plain(out=5), Switch),
        (lambda: plain().insert(2, nn.Dropout()), Switch),
    ],
)
def test_any_ordinary_mlp_can_be_split(make, kind):
    model, x = make().eval(), rows()
    before = model(x)
    assert P.upcycle(model, 4, split=4, example=x) == 1
    assert (type(model[0]), len(model[0].branches)) == (kind, 16)
    assert not any(module.training for module in model.modules())
    assert_close(model(x), before)


def test_split_multiplies_the_experts_and_the_slots_but_not_the_weights():
    model, asked = gated(bias=False), []
    P.upcycle(model, 4, k=2, split=3, shared=2)
    usual = MoE(8, 8, 12, k=6, shared=2)
    layer = model[0].moe
    assert repr(layer) == repr(usual)
    usual.load_state_dict(layer.state_dict())
    x = rows()
    with record(layer) as rec:
        assert_close(layer(x), usual(x))
    assert rec[""].counts.sum() == 60 * 6
    P.upcycle(plain(), 4, split=3, router=lambda *args: asked.append(args) or TopKRouter(*args, 3))
    assert asked == [(8, 12)]


@pytest.mark.parametrize("options", [OPTIONS[0], OPTIONS[2], OPTIONS[5]])
def test_all_that_is_new_learns_and_equal_parts_come_apart(options):
    model, x = gated(), torch.randn(256, 8)
    P.upcycle(model, 4, **options)
    layer, start = model[0].moe, copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(4):
        optimizer.zero_grad()
        (model(x) - x.sin()).square().mean().backward()
        optimizer.step()
    assert [key for key, value in model.state_dict().items() if value.equal(start[key])] == []
    for weight in (layer.router.weight, layer.branches.down_proj, layer.shared.down_proj.weight.T):
        assert torch.pdist(weight.flatten(1)).min() > 1e-6


def test_a_frozen_mlp_gives_frozen_experts_but_its_router_and_shared_expert_learn():
    model = plain().requires_grad_(False)
    P.upcycle(model, 2, split=2, shared=1)
    trained = {name.split(".")[1] for name, p in model.named_parameters() if p.requires_grad}
    assert trained == {"router", "shared"}


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_transformer_computes_the_same_and_has_the_same_keys_on_the_meta_device(family):
    options = {"router": top(4, bias_rate=0), "split": 2, "shared": 1}
    model, ids = built(family, num_hidden_layers=1).eval(), torch.randint(1, 20, (2, 5))
    before = model(ids)[0]
    assert P.upcycle(model, 3, **options) == 1
    assert_close(model(ids)[0], before)
    with torch.device("meta"):
        blank = built(family, num_hidden_layers=1).eval()
        assert P.upcycle(blank, 3, **options) == 1
    assert all(x.is_meta for x in blank.state_dict().values())
    shapes = [[(key, x.shape) for key, x in m.state_dict().items()] for m in (model, blank)]
    assert shapes[0] == shapes[1]


class Deep(nn.Module):
    """A user's router, with an MLP of its own."""

    def __init__(self, dim, n):
        super().__init__()
        self.scorer = nn.Sequential(nn.Linear(dim, 16), nn.ReLU(), nn.Linear(16, n))

    def forward(self, x):
        best = self.scorer(x).topk(2)
        return Routing(best.indices, best.values.softmax(-1))


@pytest.mark.parametrize(
    "router", [Deep, lambda dim, n: SinkhornRouter(dim, n, 2), lambda *_: lambda x: x[..., 0] > 0]
)
def test_any_router_whose_weights_sum_to_one_will_do(router):
    model, x = nn.Sequential(*plain(), *plain()).double(), rows().double()
    before = model(x)
    assert P.upcycle(model, 4, router=router) == 2
    assert model[0].router is not model[3].router
    assert_close(model(x), before, atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"router": TopKRouter}, r"sum to 0\.\d+, .*'detach'"),
        ({"router": top(2, scale=2.5)}, "sum to 2.5"),
        ({"router": top(2, capacity_factor=1.5)}, "sum to 0 in training"),
        ({"router": ThresholdRouter}, "sum to"),
        ({"router": ExpertChoiceRouter}, "sum to"),
        ({"router": lambda dim, n: HashRouter(n)}, "does not run.*integer ids"),
        ({"router": lambda dim, n: TopKRouter(dim, n + 1, 2)}, "does not run.* 4 experts"),
        ({"router": top(2, device="meta")}, "Leave out its `device`"),
        ({"router": lambda dim, n: None}, "returned None"),
        ({"router": TopKRouter(8, 4, 2)}, "Pass a function"),
        ({"router": top(2), "k": 1}, "Set k on that router"),
        ({"router": top(2), "z_coef": 0.1}, "'z_coef' is an option of the default"),
        ({"router": top(3), "split": 2}, "k is a multiple of 2"),
        ({"router": Deep, "split": 2}, "equal weights"),
        ({"split": 2, "noise": 1e-3}, "noise would part"),
        ({"split": 2, "normalize": False}, "sum to"),
        ({"normalize": False}, "sum to"),
        ({"score": "sigmoid", "scale": 2.5}, "sum to 2.5"),
        ({"split": 3, "n_groups": 6, "k_groups": 3}, "hold whole copies"),
        ({"split": 5}, "24 hidden units don't split into 5"),
        ({"split": 0}, "split is 0"),
        ({"split": 2, "k": 5}, "k is 5"),
        ({"shared": -1}, "shared is -1"),
    ],
)
def test_what_would_change_the_function_or_have_no_effect_is_refused(options, message):
    model = plain()
    layers = list(model)
    with pytest.raises(FlowError, match=message):
        P.upcycle(model, 4, **options)
    assert list(model) == layers


@pytest.mark.parametrize(
    ("options", "message"), [({"split": 2}, "can't be cut"), ({"shared": 1}, "can't be stacked")]
)
def test_an_mlp_that_an_option_does_not_fit_is_named_and_nothing_changes(options, message):
    odd = untraceable(lambda self, x: dense(self, x).clamp(-1000, 1000))
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4), odd)
    with pytest.raises(FlowError, match=f"the MLP at '3.up'.*{message}.*`where`"):
        P.upcycle(model, 2, **options)
    assert not mixtures(model)
    assert P.upcycle(model, 2, where=lambda path: path != "3.up", **options) == 1


def test_a_where_that_chooses_nothing_hears_what_the_paths_look_like():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
    with pytest.warns(UserWarning, match="`where` chose none of the MLPs.*such as '0'"):
        assert P.upcycle(model, 2, where=lambda path: path.endswith("mlp")) == 0
