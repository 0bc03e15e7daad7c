import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from flowroute import FlowBuilder, FlowError, GroupedMLP, MoE, Switch, from_module
from flowroute import patterns as P
from flowroute.routers import FixedRouter, InputRouter, TopKRouter

from ..helpers import chain, gradients, model_of
from .models import ResNet18, trained

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def test_all_twenty_batch_norms_of_a_resnet_fold_and_the_model_keeps_its_own(device):
    model, x = (
        trained(ResNet18()).to(device).double(),
        torch.randn(2, 3, 32, 32).to(device).double(),
    )
    flow, before = from_module(model, example=x), model(x)
    assert P.fold_batch_norm(flow) == 20
    assert (count(flow, NORMS), count(model, NORMS)) == (0, 20)
    assert_close([flow(x), model(x)], [before] * 2)
    assert "blocks.2.downsample.0.bias" in flow.state_dict()
    with pytest.warns(UserWarning, match="<match 'conv1', 'bn1'> is in the forward of ResNet18"):
        assert P.fold_batch_norm(model, trace=True, example=x) == 19


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
        (nn.Conv1d(4, 6, 2, bias=False), nn.BatchNorm1d(6, affine=False), (3, 4, 5)),
        (
            nn.Conv2d(4, 6, 3, groups=2, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(6),
            (1, 4, 3, 3),
        ),
        (nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.SyncBatchNorm(6), (1, 4, 2, 2)),
        (nn.Conv3d(4, 6, 1), nn.BatchNorm3d(6, eps=0.5), (1, 4, 2, 2, 2)),
    ],
)
def test_each_kind_of_layer_folds(layer, norm, shape):
    flow, x = trained(chain(layer, norm, shape=(None, *shape[1:]))), torch.randn(shape)
    before = flow(x)
    assert P.fold_batch_norm(flow) == 1
    assert list(map(type, flow.children())) == [type(layer)]
    assert_close(flow(x), before)


def hooked(module):
    module.register_forward_hook(lambda module, args, out: out + 1)
    return module


def tied():
    first, second = nn.Conv1d(3, 3, 1), nn.Conv1d(3, 3, 1)
    second.weight = first.weight
    return chain(first, nn.BatchNorm1d(3), second).eval()


def conv_norm(conv=None, **options):
    return chain(conv or nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, **options))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (conv_norm, "it is training"),
        (lambda: conv_norm(track_running_stats=False).eval(), "no running statistics"),
        (tied, "used elsewhere"),
        (lambda: chain(c := nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), c).eval(), "used elsewhere"),
        (lambda: conv_norm(nn.Linear(3, 3)).eval(), "not known to be 2-D"),
        (lambda: chain(nn.Linear(3, 3), nn.BatchNorm1d(3), shape=(None, 3, 3)).eval(), "2-D"),
        (lambda: chain(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), shape=(3, 3)).eval(), "no batch"),
        (lambda: conv_norm().eval(), "not known to be a batch"),
        (lambda: conv_norm(hooked(nn.Conv1d(3, 3, 1))).eval(), "hooks"),
        (
            lambda: conv_norm(nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 3, 1))).eval(),
            "class",
        ),
    ],
)
def test_a_fold_that_might_change_a_result_is_left_with_a_warning(make, reason):
    flow = make()
    modules = list(flow.modules())
    with pytest.warns(UserWarning, match=f"'batch_norm1d' was not folded: .*{reason}"):
        assert P.fold_batch_norm(flow) == 0
    assert list(flow.modules()) == modules


def test_a_linear_layer_must_get_two_dimensions_at_each_of_its_places():
    block = chain(nn.Linear(3, 3), nn.BatchNorm1d(3))
    flow = chain(block, lambda x: x.expand(3, 3, 3), block, shape=(3, 3)).eval()
    with pytest.warns(UserWarning, match="2-D"):
        assert P.fold_batch_norm(flow) == 0


class SwiGLU(nn.Module):
    def __init__(self, activation=functional.silu, bias=False):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(4, 6, bias), nn.Linear(4, 6, False), nn.Linear(6, 4)
        self.activation = activation

    def forward(self, x):
        return self.c(self.b(x) * self.activation(self.a(x)))


def mlp(*middle, out=4):
    return nn.Sequential(nn.Linear(4, 6), *(middle or [nn.GELU()]), nn.Linear(6, out))


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    ("make", "is_stacked"),
    [
        (lambda: chain(*mlp()), True),
        (lambda: FlowBuilder().also(mlp(nn.ReLU(inplace=True))).build(), True),
        (lambda: chain(nn.Linear(4, 6), torch.tanh, nn.Linear(6, 4)), True),
        (lambda: from_module(SwiGLU(), example=torch.ones(2, 4)), True),
        (lambda: chain(SwiGLU(nn.Mish())), True),
        (lambda: chain(SwiGLU(bias=True)), False),
        (lambda: mlp(nn.Hardtanh(0, 256), nn.Dropout(0.0), nn.Identity()), True),
        (lambda: mlp(out=3), False),
        (lambda: mlp(nn.SiLU(), nn.Dropout(0.1)).eval(), False),
    ],
)
def test_an_upcycled_model_computes_the_same_and_can_learn(device, make, is_stacked, k):
    model, x = make().to(device).double(), torch.randn(2, 5, 4, device=device).double()
    before = model(x)
    assert P.upcycle(model, 3, k) == 1
    assert (count(model, Switch), count(model, MoE)) == (1, is_stacked)
    assert {module.training for module in model.modules()} == {model.training}
    assert_close(pickle.loads(pickle.dumps(model))(x), before)
    assert P.upcycle(model, 3, k) == 0

    (layer,) = (module for module in model.modules() if isinstance(module, Switch))
    optimizer = torch.optim.SGD(layer.branches.parameters(), lr=0.1)
    for _ in range(k):  # with k > 1, the experts must differ before the router's choice matters
        model.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    assert layer.router.weight.grad.abs().max() > 1e-4


@pytest.mark.parametrize(
    "middle", [nn.Softmax(-1), nn.LayerNorm(6), nn.Dropout(), nn.PReLU(), nn.RReLU()]
)
def test_what_is_no_activation_makes_no_mlp(middle):
    with pytest.warns(UserWarning, match="No MLP was found"):
        assert P.upcycle(mlp(middle).eval(), 2) == 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: P.upcycle(mlp(), 1), "n_experts is 1"),
        (lambda: P.upcycle(nn.ReLU(), 2, 3), "k is 3"),
        (lambda: P.upcycle(mlp(), 2, noize=1), "Did you mean 'noise'"),
        (lambda: P.upcycle(SwiGLU(), 2), "from_module"),
        (lambda: P.upcycle(mlp(), 4, example=torch.ones(9, 4), capacity_factor=0.5), "changed"),
    ],
)
def test_a_bad_upcycle_is_named(mistake, message):
    with pytest.raises(FlowError, match=message):
        mistake()


@pytest.mark.parametrize(
    "make",
    [mlp, SwiGLU, lambda: chain(*mlp(nn.Tanh())), lambda: GroupedMLP(4, 6, 1).to_modules()[0]],
)
def test_grouped_branches_give_the_same_and_keep_their_names(make):
    builder = FlowBuilder().input("x").input("task")
    flow = builder.switch(InputRouter("task"), {"a": make(), "b": make()}).using("task").build()
    calls, x = [], torch.randn(3, 5, 4, requires_grad=True)
    flow.switch.register_forward_hook(lambda *_: calls.append(1))
    old = copy.deepcopy(flow)
    assert P.group_branches(flow) == 1
    assert isinstance(flow.switch.branches, GroupedMLP)
    for task in ("b", torch.tensor([0, 1, 0])):
        new, expected = copy.deepcopy(flow)(x, task), old(x, task)
        assert_close((new, gradients(new, [x])), (expected, gradients(expected, [x])))
    assert len(calls) == 4


def test_a_switch_is_grouped_in_any_module_and_by_itself():
    switches = [Switch(TopKRouter(4, 2, k=2), [mlp(), mlp()]) for _ in range(2)]
    holder = nn.ModuleDict({"layer": switches[0]})
    assert P.group_branches(holder) == P.group_branches(switches[1], example=torch.ones(2, 4)) == 1
    assert count(holder, GroupedMLP) == count(switches[1], GroupedMLP) == 1


@pytest.mark.parametrize(
    "branches",
    [
        [mlp(), mlp(nn.ReLU())],
        [mlp(), nn.Sequential(*mlp(), nn.Tanh())],
        [mlp(), hooked(mlp())],
        [mlp(), nn.Identity()],
        [mlp()] * 2,
    ],
)
def test_branches_that_stacking_would_change_are_left(branches):
    assert P.group_branches(chain(Switch(len, branches))) == 0


def test_identities_go_but_for_a_hooked_one_a_branch_and_a_slot():
    switch = Switch(len, [nn.Identity(), nn.Sequential(nn.Identity(), nn.ReLU())])
    builder = FlowBuilder(nn.Identity()).tag("t").split(nn.Identity(), hooked(nn.Identity()))
    flow = builder.merge("add").through(switch).through(nn.Identity()).build()
    assert P.remove_identities(flow, example=torch.ones(1)) == 3
    assert (list(flow.graph.nodes), flow.graph.tags) == (
        ["identity_2", "add", "switch"],
        {"t": "x"},
    )
    assert count(flow, nn.Identity) == 3


def test_fixed_switches_give_way_to_their_branch():
    inner = Switch(FixedRouter("b"), {"a": abs, "b": lambda x, gain: x * gain}, whole=["gain"])
    builder = FlowBuilder().input("x").input("gain").input("shift")
    branches = [lambda x, shift: x + shift, inner]
    builder.switch(FixedRouter(1), branches, whole=["gain", "shift"]).using("gain", "shift")
    flow = builder.switch(FixedRouter(0), [lambda x: x.cumsum(0), abs], row_dims=2).build()
    assert P.remove_fixed_switches(flow, example=(torch.ones(2, 2), 3, 5)) == 2
    assert count(flow, Switch) == 1  # its branch sees the tokens in one dimension


def conv_bn():
    return {"conv": nn.Conv2d(3, 3, 1), "norm": nn.BatchNorm2d(3)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of(lambda self, x: self.net[:1](x), net=nn.Sequential(*conv_bn().values())),
        lambda: model_of(
            lambda self, x: sum(layer(x) for layer in self.net),
            net=nn.Sequential(*conv_bn().values()),
        ),
        lambda: model_of(
            lambda self, x: self.norm(self.conv(x)) * self.conv.weight.sum(), **conv_bn()
        ),
        lambda: model_of(lambda self, x: self.conv(self.norm(self.conv(x))), **conv_bn()),
        lambda: model_of(
            lambda self, x: self.tap(self.net, x),
            net=nn.Sequential(*conv_bn().values()),
            tap=model_of(lambda self, net, x: net[0](x)),
        ),
        lambda: model_of(
            lambda self, x: self.net(x) + (self.net[0][0](x) if self.training else 0),
            net=nn.Sequential(nn.Sequential(*conv_bn().values())),
        ),
        lambda: model_of(
            lambda self, x: self.net(x) + self.net.conv2d(x), net=chain(*conv_bn().values())
        ),
    ],
)
def test_layers_that_their_owner_reaches_for_are_not_folded(make):
    model, x = nn.Sequential(make()).eval(), torch.randn(2, 3, 2, 2)
    with pytest.warns(UserWarning, match="not folded"):
        assert P.fold_batch_norm(model, example=x, trace=True) == 0
    with pytest.raises(FlowError, match="trace=True runs the forward of Model.*`example=`"):
        P.fold_batch_norm(model, trace=True)


def test_an_owner_still_reads_the_attributes_of_an_upcycled_part():
    model = model_of(lambda self, x: self.part(x) / self.part.width, part=SwiGLU())
    model.part.width = 4
    assert P.upcycle(model, 2, example=torch.ones(1, 4)) == 1


def test_tied_weights_are_not_untied_and_a_dropout_keeps_its_mode():
    model = nn.Sequential(nn.Embedding(4, 6), nn.Linear(6, 4), *mlp(), mlp(nn.ReLU(), nn.Dropout()))
    model[4].weight = model[0].weight
    model[5][2].eval()
    with pytest.warns(UserWarning, match="'2' was not upcycled.*untied"):
        assert P.upcycle(model, 2, example=torch.arange(4)) == 1


def test_the_check_draws_the_same_dropout_before_and_after_a_router_is_made():
    assert P.upcycle(nn.Sequential(*mlp(), nn.Dropout()), 4, example=torch.randn(9, 4)) == 1


@pytest.mark.parametrize("reaches_in", [False, True])
def test_under_an_owner_with_its_own_forward_only_an_example_can_tell(reaches_in):
    def forward(self, x):
        assert x.ndim == 4
        return self.net(x) + (self.net[0](x) if reaches_in else 0)

    model = trained(model_of(forward, net=nn.Sequential(*conv_bn().values())))
    x = torch.randn(2, 3, 2, 2)
    before = model(x)
    with pytest.raises(FlowError, match="Model has a forward of its own.*`example=`"):
        P.fold_batch_norm(model)
    with pytest.warns(UserWarning, match="directly") if reaches_in else contextlib.nullcontext():
        assert P.fold_batch_norm(model, example=x) == (not reaches_in)
    assert_close(model(x), before)


def test_an_owner_that_asks_what_a_layer_is_gets_the_same_answer_or_a_refusal():
    model = model_of(lambda self, x: self.net(x) * isinstance(self.net[0], nn.Linear), net=mlp())
    with pytest.raises(FlowError, match="The outputs changed"):
        P.upcycle(model, 2, example=torch.ones(2, 4))
    assert type(model.net[0]) is nn.Linear


def test_keywords_and_a_siblings_reference_may_hide_a_use_of_a_layer():
    net = nn.Sequential(*conv_bn().values())
    by_keyword = model_of(lambda self, x, **kw: self.net[: kw.get("depth")](x), net=net)
    sibling = model_of(lambda self, x: self.hidden[0][0](x), hidden=[net])
    for model in (by_keyword, nn.ModuleList([net, sibling])):
        with pytest.raises(FlowError, match="has a forward of its own"):
            P.fold_batch_norm(model.eval())
