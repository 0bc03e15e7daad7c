import copy
import pickle

import pytest
import torch
import transformers
from accelerate import hooks
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import flowroute.hf
from flowroute import FlowError, GroupedMLP, MixtureOfDepths, MoE, Switch
from flowroute import patterns as P
from flowroute.experts.stacked import set_sharded_runner
from flowroute.patterns import contributions
from flowroute.routers import ExpertChoiceRouter, HashRouter, ThresholdRouter, TopKRouter

from ..helpers import linears, model_of
from .test_upcycle import T5, built


def stacked(router=None, n=6):
    return MoE(8, 12, n, router=router or TopKRouter(8, n, 2), bias=True, shared=1)


def listed(router=None, n=6):
    return Switch(router or TopKRouter(8, n, 2), linears(n, 8), row_dims=-1)


def experts_of(layer):
    is_stacked = isinstance(layer.branches, GroupedMLP)
    return layer.branches.to_modules() if is_stacked else list(layer.branches.children())


@torch.no_grad()
def slow_scores(layer, x):
    """Every expert on every row, times the weight that the router gave it there."""
    routing = copy.deepcopy(layer.router).eval()(x)
    weight = routing.weight if routing.keep is None else routing.weight * routing.keep
    weights = torch.zeros_like(routing.scores).scatter_add(-1, routing.index, weight)
    outputs = torch.stack([expert(x).float() for expert in experts_of(layer)], -2)
    return (weights * outputs.norm(dim=-1)).square().flatten(0, -2).sum(0).double()


def best(scores, keep):
    return sorted(scores.topk(keep).indices.tolist())


def scores_of(model, batches):
    return P.expert_scores(model, batches)


def masked(layer, call=lambda layer, x: layer(x)):
    return model_of(lambda self, x, attention_mask=None: call(self.layer, x), layer=layer)


ROUTERS = [
    lambda: TopKRouter(8, 6, 1),
    lambda: TopKRouter(8, 6, 3, noise=1.0, capacity_factor=0.5, scale=2.0),
    lambda: ThresholdRouter(8, 6, 0.6, max_k=5),
    lambda: ExpertChoiceRouter(8, 6, 2),
]


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("make", [stacked, listed])
def test_an_expert_is_judged_by_its_weighted_output_in_every_layer(make, router, monkeypatch):
    monkeypatch.setattr(contributions, "_SLOTS_AT_ONCE", 32)
    model, x = nn.Sequential(make(router()), make(router())), torch.randn(4, 15, 8)
    inputs = x, copy.deepcopy(model[0]).eval()(x)
    expected = {str(n): slow_scores(model[n], inputs[n]) for n in range(2)}
    assert_close(scores_of(model, x.split(3)), expected, rtol=1e-4, atol=1e-6)
    kept = P.prune_experts(model, (part for part in x.split(3)), 4)
    assert kept == {path: best(scores, 4) for path, scores in expected.items()}
    assert model(x).shape == x.shape


def test_a_rare_loud_expert_stays_and_a_frequent_quiet_one_goes():
    layer, x = MoE(8, 12, 3, k=1), torch.randn(200, 8)
    counts = layer.router(x).index.flatten().bincount()
    layer.branches.down_proj.data[counts.argmax()] *= 0.1
    assert P.prune_experts(layer, [x], 2) == {"": sorted(counts.argsort()[:2].tolist())}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [stacked, listed])
def test_the_pruned_layer_is_the_old_one_that_never_picks_the_others(make, dtype):
    layer, x = make(TopKRouter(8, 6, 2, bias_rate=0)).to(dtype), torch.randn(50, 8, dtype=dtype)
    layer.router.balance_bias.copy_(torch.randn(6) * 1e-6)
    old = copy.deepcopy(layer)
    (kept,) = P.prune_experts(layer, [x], 4).values()
    assert kept == best(slow_scores(old, x), 4)
    assert layer.router.balance_bias.equal(old.router.balance_bias[kept])
    old.router.balance_bias[[n for n in range(6) if n not in kept]] = -torch.inf
    assert_close(layer(x), old(x))
    fresh = make(TopKRouter(8, 4, 2, bias_rate=0), n=4).to(dtype)
    fresh.load_state_dict(layer.state_dict())
    assert repr(fresh) == repr(layer)
    assert_close(pickle.loads(pickle.dumps(layer))(x), fresh(x))


def test_the_modules_stay_with_their_hooks_modes_gradients_and_frozen_weights():
    layer, norm, seen = stacked(), nn.BatchNorm1d(8), []
    depths = MixtureOfDepths(8, nn.Linear(8, 8))
    model = nn.Sequential(norm, layer, nn.Dropout(), nn.Unflatten(0, (2, -1)), depths)
    x = torch.randn(20, 8)
    model(x).sum().backward()
    layer.shared.eval()
    layer.branches.down_proj.requires_grad_(False)
    layer.branches.register_forward_hook(lambda _, args, out: seen.append((args[1].shape, out)))
    modules = [(module, module.training) for module in model.modules()]
    others = copy.deepcopy([norm.state_dict(), depths.state_dict(), norm.weight.grad])
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        assert list(P.prune_experts(model, [x], 3)) == ["1"]
    assert torch.get_rng_state().equal(random_state)
    assert [(module, module.training) for module in model.modules()] == modules
    assert_close([norm.state_dict(), depths.state_dict(), norm.weight.grad], others, rtol=0, atol=0)
    assert [(shape, out.shape) for shape, out in seen] == [((20, 2), (20, 8))]
    model(x).sum().backward()
    assert len(seen) == 2
    assert layer.branches.down_proj.grad is None
    assert layer.branches.gate_up_proj.grad.any()
    assert layer.router.weight.grad.any()


def test_a_pruned_router_still_notices_that_its_loss_is_never_applied():
    layer, x = stacked(TopKRouter(8, 6, 2, balance_coef=0.1)), torch.randn(20, 8)
    P.prune_experts(layer, [x], 3)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(3):
        layer(x).sum().backward()
        optimizer.step()
    with pytest.raises(FlowError, match="had no effect"):
        layer(x).sum().backward()


def train_one_step(model, optimizer, x):
    model.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("make", [stacked, listed])
def test_an_optimizer_from_before_the_pruning_refuses_to_step(make):
    model, x = nn.Sequential(nn.Linear(8, 8), make()), torch.randn(20, 8)
    stale, of_trunk = torch.optim.AdamW(model.parameters()), torch.optim.SGD(model[0].parameters())
    train_one_step(model, stale, x)
    P.prune_experts(model, [x], 4)
    P.prune_experts(model, [x], 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(FlowError, match="was replaced .*Make a new optimizer"):
        train_one_step(model, stale, x)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    train_one_step(model, of_trunk, x)
    train_one_step(model, torch.optim.AdamW(model.parameters()), x)
    assert not model[1].router.weight.equal(before["1.router.weight"])


def test_an_optimizer_that_was_given_the_pruned_weights_goes_on():
    layer, x = stacked(), torch.randn(20, 8)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    P.prune_experts(layer, [x], 3)
    optimizer.param_groups[0]["params"] = list(layer.parameters())
    before = layer.router.weight.clone()
    train_one_step(layer, optimizer, x)
    assert not layer.router.weight.equal(before)


def test_each_expert_runs_once_on_each_of_its_rows():
    rows = []
    layer = MoE(8, 12, 6, k=2, activation=lambda x: rows.append(len(x)) or x.tanh())
    P.prune_experts(layer, [torch.randn(30, 8)], 3)
    assert sum(rows) == 60


def test_a_compiled_layer_is_measured_too():
    layer, x = stacked().eval(), torch.randn(20, 8)
    model = nn.Sequential(torch.compile(masked(layer), backend="eager"))
    with torch.no_grad():
        model(x)
        expected = best(slow_scores(layer, x), 3)
        assert P.prune_experts(model, [x], 3) == {"0.layer": expected}
        assert_close(model(x), layer(x))


def test_accelerates_hooks_go_on_calling_the_pruned_parts():
    layer, x = stacked(), torch.randn(20, 8)
    plain = copy.deepcopy(layer)
    for part in (layer.router, layer.branches):
        hooks.add_hook_to_module(part, hooks.AlignDevicesHook("cpu"))
    forward = layer.branches.forward
    assert P.prune_experts(layer, [x], 3) == P.prune_experts(plain, [x], 3)
    assert layer.branches.forward is forward
    assert_close(layer(x), plain(x))


def flattened(layer, x):
    return layer(x.flatten(0, 1))


@pytest.mark.parametrize("call", [lambda layer, x: layer(x), flattened])
@pytest.mark.parametrize("make", [stacked, listed])
def test_padding_counts_for_nothing(make, call):
    model, x = masked(make(), call), torch.randn(3, 10, 8)
    mask = torch.arange(10) < torch.tensor([[10], [4], [1]])
    padded = x.masked_fill(~mask[..., None], torch.nan)
    batch = transformers.BatchEncoding({"x": padded, "attention_mask": mask.long()})
    expected = slow_scores(model.layer, x[mask])
    assert_close(scores_of(model, [batch])["layer"], expected, rtol=1e-4, atol=1e-6)


def test_a_mask_that_fits_no_rows_is_refused_unless_it_hides_none_of_them():
    x, mask = torch.randn(3, 10, 8), torch.ones(3, 10)
    shorter = masked(stacked(), lambda layer, x: layer(x[:, 1:]))
    assert P.prune_experts(shorter, [{"x": x, "attention_mask": mask}], 5)
    mask[0, -1] = 0
    with pytest.raises(FlowError, match=r"batch 0.*'layer'.*\(3, 9\).*without padding"):
        P.prune_experts(shorter, [{"x": x, "attention_mask": mask}], 4)
    with pytest.raises(FlowError, match="not a tensor of 0 and 1"):
        P.prune_experts(shorter, [{"x": x, "attention_mask": mask.log()}], 4)
    pooled = masked(stacked(), lambda layer, x: layer(x[:, 0]))
    assert P.prune_experts(pooled, [{"x": x, "attention_mask": mask}], 4)


def test_a_decoder_goes_by_its_own_mask():
    model, ids = built("t5", **T5, num_hidden_layers=1), torch.randint(1, 20, (1, 6))
    P.upcycle(model, 4)
    padded = {"input_ids": ids, "attention_mask": (torch.arange(6) < 2)[None].long()}
    padded |= {"decoder_input_ids": ids, "decoder_attention_mask": (torch.arange(6) < 5)[None]}
    bare = {"input_ids": ids[:, :2], "decoder_input_ids": ids[:, :5]}
    assert_close(scores_of(model, [padded]), scores_of(model, [bare]), rtol=1e-4, atol=1e-6)


def test_a_decoder_without_a_mask_goes_by_its_labels():
    model, ids = built("t5", **T5, num_hidden_layers=1), torch.randint(1, 20, (1, 6))
    P.upcycle(model, 4)
    padded = {"input_ids": ids, "decoder_input_ids": ids}
    padded["labels"] = ids.masked_fill(torch.arange(6) >= 3, -100)
    bare = {"input_ids": ids, "decoder_input_ids": ids[:, :3]}
    assert_close(scores_of(model, [padded]), scores_of(model, [bare]), rtol=1e-4, atol=1e-6)


def test_a_mask_in_a_tuple_counts_as_the_keyword_does():
    model, x = masked(stacked(), lambda layer, x: layer(x)), torch.randn(3, 10, 8)
    mask = torch.arange(10) < torch.tensor([[10], [4], [1]])
    expected = slow_scores(model.layer, x[mask])
    assert_close(scores_of(model, [(x, mask)])["layer"], expected, rtol=1e-4, atol=1e-6)


def test_each_group_keeps_equally_many():
    layer, x = stacked(TopKRouter(8, 8, 2, n_groups=2, k_groups=1), n=8), torch.randn(99, 8)
    layer.branches.down_proj.data[:4] *= 100
    first, second = slow_scores(layer, x).chunk(2)
    for keep in (2, 5):
        with pytest.raises(FlowError, match="multiple of 2, and 4 or more"):
            P.prune_experts(layer, [x], keep)
    assert P.prune_experts(layer, [x], 4) == {"": best(first, 2) + [4 + n for n in best(second, 2)]}
    assert {(0, 1), (2, 3)} == set(map(tuple, layer.router(x).index.sort().values.tolist()))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_named_experts_keep_their_names(is_stacked):
    experts = dict(zip("abcd", GroupedMLP(8, 12, 4).to_modules(), strict=True))
    experts["b"].down_proj.weight.data *= 0.01
    layer = Switch(TopKRouter(8, 4, 2), experts)
    if is_stacked:
        assert P.group_branches(layer) == 1
    assert P.prune_experts(layer, [torch.randn(50, 8)], 3) == {"": ["a", "c", "d"]}
    assert layer._branch_keys() == ["a", "c", "d"]


def test_a_layer_that_runs_twice_is_judged_on_both_calls():
    layer, x = stacked(), torch.randn(30, 8)
    expected = slow_scores(layer, x) + slow_scores(layer, layer(x))
    assert P.prune_experts(nn.Sequential(layer, layer), [x], 3) == {"0": best(expected, 3)}


def test_a_mixture_inside_an_expert_that_goes_needs_no_rows():
    outer = Switch(TopKRouter(8, 3, bias_rate=0), [stacked() for _ in range(3)])
    outer.router.balance_bias[0] = -9
    kept = P.prune_experts(outer, [torch.randn(50, 8)], 2)
    assert (list(kept), kept[""]) == (["", "branches.1", "branches.2"], [1, 2])
    assert [len(inner.branches) for inner in outer.branches] == [2, 2]


def test_small_mixtures_and_those_that_where_leaves_out_stay():
    model, x = nn.Sequential(stacked(n=3), stacked(), stacked()), torch.randn(30, 8)
    assert P.prune_experts(model, [x], 6) == {}
    assert list(P.prune_experts(model, [x], 4, where=lambda path: path != "1")) == ["2"]
    assert [len(layer.branches) for layer in model] == [3, 6, 4]


def test_a_split_mixture_is_pruned_piece_by_piece():
    model, x = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)), torch.randn(99, 8)
    P.upcycle(model, 4, split=2, shared=1)
    expected = best(slow_scores(model[0], x), 6)
    assert P.prune_experts(model, [x], 6) == {"0": expected}


def test_the_blocks_that_from_block_makes_are_pruned():
    model, ids = built("mixtral", num_key_value_heads=2).eval(), torch.randint(1, 20, (2, 9))
    for layer in model.layers:
        layer.mlp = flowroute.hf.from_block(layer.mlp)
    assert list(P.prune_experts(model, [{"input_ids": ids}], 4)) == ["layers.0.mlp", "layers.1.mlp"]
    assert model(ids)[0].isfinite().all()


def tie(name):
    def change(model):
        holder, _, member = name.rpartition(".")
        first, second = (layer.get_submodule(holder) for layer in model)
        setattr(second, member, getattr(first, member))

    return change


def second(layer):
    return lambda model: model.__setitem__(1, layer())


def parametrized(part, name):
    def change(model):
        parametrize.register_parametrization(getattr(model[1], part), name, nn.Tanh())

    return change


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (None, {"keep": 1}, "keep is 1"),
        (None, {"keep": 0.5}, "keep is 0.5"),
        (None, {"keep": 7}, "no mixture has more than 6"),
        (None, {"batches": iter(())}, "`batches` is empty"),
        (None, {"batches": torch.ones(2, 8)}, r"\[batch\]"),
        (None, {"batches": {"input": torch.ones(2, 8)}}, r"\[batch\]"),
        (None, {"batches": [torch.ones(2, 8), torch.ones(2, 7)]}, "In batch 1"),
        (None, {"batches": [torch.ones(0, 8)]}, "got no rows"),
        (None, {"where": lambda path: False}, "No mixture was found"),
        (None, {"where": "1"}, "`where` is a str"),
        (second(lambda: stacked(TopKRouter(8, 6, 4))), {}, "'1': keep is 3.*goes to 4"),
        (second(lambda: stacked(HashRouter(6))), {}, "'1'.*HashRouter.*`where=`"),
        (second(lambda: model_of(lambda _, x: x, idle=listed())), {}, "'1.idle'.*got no rows"),
        (second(lambda: Switch(TopKRouter(8, 6), linears(6), combine=False)), {}, "combine=False"),
        (lambda model: model[1].branches.down_proj.data.fill_(torch.nan), {}, "'1'.*NaN"),
        (lambda model: model[1].to("meta"), {}, "meta device"),
        (lambda model: set_sharded_runner(model[1].branches, print), {}, "'1'.*sharded"),
        (tie("router"), {}, "used elsewhere"),
        (tie("branches"), {}, "used elsewhere"),
        (tie("router.weight"), {}, "used elsewhere"),
        (tie("branches.down_proj"), {}, "used elsewhere"),
        (parametrized("router", "weight"), {}, "other weights.*`where=`"),
        (parametrized("branches", "down_proj"), {}, "parametrization"),
    ],
)
def test_a_refusal_leaves_every_mixture_as_it_was(change, arguments, message):
    model = nn.Sequential(stacked(), stacked())
    if change is not None:
        change(model)

    def state():
        modules = [(x, x.training, sorted(vars(x))) for x in model.modules()]
        return modules, list(map(id, model.parameters()))

    before = state()
    with pytest.raises(FlowError, match=message):
        P.prune_experts(model, **{"batches": [torch.randn(20, 8)], "keep": 3} | arguments)
    assert state() == before
