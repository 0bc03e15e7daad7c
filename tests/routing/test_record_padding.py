"""`record(model, valid=mask)`, against the same model on the real rows alone."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import (
    Cascade,
    FlowError,
    Loop,
    MixtureOfDepths,
    MoE,
    Routing,
    Switch,
    record,
    replay,
    update_routers,
)
from flowroute.inspection.monitoring import Window
from flowroute.routers import FixedRouter, LearnedHalting, ThresholdRouter, TopKRouter

from . import rows_of_eight
from .rows_of_eight import is_positive, linears, recorded

x = rows_of_eight.x  # a fixture

MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])
REAL = MASK.bool()


def figures(rec):
    window = Window()
    window.add(rec, in_full=True)
    return window.read(None).metrics("train")


def assert_same(rec, expected, model):
    for path in expected:
        assert rec[path].counts.tolist() == expected[path].counts.tolist()
        assert rec[path].dropped == expected[path].dropped
        assert rec[path].entropy == pytest.approx(expected[path].entropy, nan_ok=True)
        assert_close(rec[path].losses, expected[path].losses)
    assert figures(rec) == pytest.approx(figures(expected), rel=1e-5)
    if expected.aux_loss.requires_grad:
        weights = list(model.parameters())
        ours, theirs = (
            torch.autograd.grad(r.aux_loss, weights, materialize_grads=True, retain_graph=True)
            for r in (rec, expected)
        )
        assert_close(ours, theirs)


LAYERS = {
    "moe": lambda: MoE(8, 8, 4, z_coef=0.1),
    "bias": lambda: MoE(8, 8, 4, score="sigmoid", bias_rate=0.1),
    "threshold": lambda: Switch(ThresholdRouter(8, 3), linears(), row_dims=-1),
    "function": lambda: Switch(lambda x: x[..., 0] > 0, linears(2), row_dims=-1),
    "whole batch": lambda: Switch(FixedRouter(1), linears(), row_dims=-1),
    "one index": lambda: Switch(lambda x: Routing(torch.tensor([1])), linears(), row_dims=-1),
    "loop": lambda: Loop(nn.Linear(8, 8), until=is_positive, max_steps=3, row_dims=-1),
    "halting": lambda: Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=4, row_dims=-1),
    "cascade": lambda: Cascade(linears(), linears(), until=is_positive, row_dims=-1),
    "in a fixed loop": lambda: Loop(MoE(8, 8, 4), times=2, row_dims=-1),
    "in a whole batch": lambda: Switch(FixedRouter(0), [MoE(8, 8, 4), nn.Tanh()], row_dims=-1),
    "in all exits": lambda: Cascade([MoE(8, 8, 4)], linears(1), is_positive, all_exits=True),
    "shared expert": lambda: MoE(8, 8, 4, shared=MoE(8, 8, 4)),
}


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_masked_record_is_that_of_the_real_rows_alone(x, kind, is_flat):
    model, given = LAYERS[kind](), x.flatten(0, 1) if is_flat else x
    with record(model, valid=MASK) as rec:
        out = model(given)
    assert_close(out, model(given), rtol=0, atol=0)
    assert_same(rec, recorded(model, x[REAL]), model)


def test_a_loss_by_sequence_is_that_of_a_router_that_got_the_mask(x):
    layer = MoE(8, 8, 4, balance="sequence")
    with record(layer) as expected:
        layer(x, valid=MASK)
    assert_same(recorded(layer, x, valid=MASK), expected, layer)


def test_a_row_is_padding_if_the_router_or_the_record_says_so(x):
    layer, own = MoE(8, 8, 4), (torch.arange(5) != 3).expand(3, 5)
    with record(layer, valid=MASK) as rec:
        layer(x, valid=own)
    assert_same(rec, recorded(layer, x[REAL & own]), layer)


def test_a_sample_is_padding_only_if_all_its_tokens_are(x):
    switch, mask = Switch(TopKRouter(8, 3), linears()), MASK * torch.tensor([[1], [1], [0]])
    assert_same(recorded(switch, x[:, 0], valid=mask), recorded(switch, x[:2, 0]), switch)


def test_a_mask_of_samples_covers_their_tokens(x):
    layer, mask = MoE(8, 8, 4), torch.tensor([True, False, True])
    assert_same(recorded(layer, x, valid=mask), recorded(layer, x[mask]), layer)


def test_the_biases_follow_the_load_of_the_real_rows(x):
    layer = MoE(8, 8, 4, k=1, bias_rate=0.5)
    x[~REAL] = 9 * layer.router.weight[1].detach()
    twin, unmasked = copy.deepcopy(layer), copy.deepcopy(layer)
    update_routers(layer, recorded(layer, x, valid=MASK))
    update_routers(twin, recorded(twin, x[REAL]))
    update_routers(unmasked, recorded(unmasked, x))
    assert layer.router.balance_bias.tolist() == twin.router.balance_bias.tolist()
    assert layer.router.balance_bias.tolist() != unmasked.router.balance_bias.tolist()


def test_a_batch_of_padding_alone_has_no_loss(x):
    rec = recorded(MoE(8, 8, 4), x, valid=torch.zeros_like(MASK))
    assert rec.aux_loss.item() == 0
    assert rec[""].counts.tolist() == [0] * 4


def test_the_caller_may_fill_the_mask_again(x):
    layer, mask = MoE(8, 8, 4), REAL.clone()
    rec = recorded(layer, x, valid=mask)
    mask.fill_(True)
    assert rec[""].counts.sum() == 20


def test_a_mask_applies_to_its_own_record_alone(x):
    layer = MoE(8, 8, 4)
    with record(layer, valid=MASK) as masked, record(layer) as plain:
        layer(x)
    assert (masked[""].counts.sum(), plain[""].counts.sum()) == (20, 30)


def test_a_masked_record_replays_its_padding_too(x):
    layer = MoE(8, 8, 4)
    with replay(layer, recorded(layer, x, valid=MASK)):
        out = layer(x)
    assert_close(out, layer(x))


def test_checkpointed_and_compiled_calls_are_masked_once(x):
    layer = MoE(8, 8, 4)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for run in (compiled, lambda x: checkpoint(layer, x, use_reentrant=False)):
        with record(layer, valid=MASK) as rec:
            run(x).sum().backward(retain_graph=True)
        assert_same(rec, recorded(layer, x[REAL]), layer)


@pytest.mark.parametrize("is_flat", [False, True])
def test_the_tokens_that_follow_a_prompt_are_real(x, is_flat):
    layer, new = MoE(8, 8, 4), torch.randn(2, 3, 1, 8)
    calls = [part.flatten(0, 1) if is_flat else part for part in (x, *new)]
    assert_same(recorded(layer, *calls, valid=MASK), recorded(layer, x[REAL], *new), layer)


@pytest.mark.parametrize("shapes", [[(3, 1)], [(5, 3)], [(3, 5), (3, 6)], [(6, 5)], [(14,)]])
def test_rows_that_the_mask_does_not_describe_are_refused(shapes):
    rec = recorded(MoE(8, 8, 4), *[torch.ones(*rows, 8) for rows in shapes], valid=MASK)
    for _ in range(2):
        with pytest.raises(FlowError, match=r"`valid` has shape \(3, 5\), but switch '' got"):
            _ = rec.aux_loss


def test_a_nested_switch_is_refused_even_where_its_rows_happen_to_fit(x):
    to_inner = torch.arange(15).reshape(3, 5) % 5 == 0  # three rows, as many as there are samples
    model = Switch(lambda x: to_inner, [nn.Tanh(), MoE(8, 8, 4)], row_dims=2)
    with pytest.raises(FlowError, match=r"'branches.1' gets only the rows that '' sends it"):
        _ = recorded(model, x, valid=MASK).aux_loss
    rec = recorded(model, x, valid={"": MASK, "branches.1": None})
    assert rec[""].counts.tolist() == [8, 2]
    assert rec["branches.1"].counts.sum() == 6


@pytest.mark.parametrize(
    "around",
    [
        lambda inner: Loop(inner, until=is_positive, max_steps=3, row_dims=-1),
        lambda inner: Cascade([nn.Tanh(), inner], linears(2), is_positive, row_dims=-1),
        lambda inner: MixtureOfDepths(8, inner, share=0.2),
    ],
)
def test_a_switch_that_rows_may_not_reach_is_refused(x, around):
    with pytest.raises(FlowError, match="gets only the rows that '' sends it"):
        _ = recorded(around(MoE(8, 8, 4)), x, valid=MASK).aux_loss


def test_the_longest_prefix_gives_the_mask(x):
    inner = nn.Sequential(MoE(8, 8, 4), MoE(8, 8, 4))
    model = nn.Sequential()
    for name, layer in {"a": inner, "ab": MoE(8, 8, 4), "c": MoE(8, 8, 4)}.items():
        model.add_module(name, layer)
    rec = recorded(model, x, valid={"": MASK, "a": ~REAL, "a.1": None})
    counts = {path: int(entry.counts.sum()) for path, entry in rec.items()}
    assert counts == {"a.0": 10, "a.1": 30, "ab": 20, "c": 20}


def test_a_switch_at_two_paths_takes_one_mask(x):
    model = nn.Sequential(*[MoE(8, 8, 4)] * 2)
    assert recorded(model, x, valid={"0": MASK, "1": MASK})["0"].counts.sum() == 40
    with pytest.raises(FlowError, match="'1' is also at another path"):
        recorded(model, valid={"0": MASK, "1": ~REAL})


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (MASK.float(), "a tensor of torch.float32"),
        (MASK.tolist(), "Pass a bool or integer mask"),
        (MASK * 2, "other numbers than 0 and 1"),
        (torch.tensor(True), "is a scalar"),
        ({"routr": MASK}, "no module at that path.*router"),
        ({0: MASK}, "no module at that path"),
        ({"": MASK.float()}, r"valid\[''\] is a tensor of"),
    ],
)
def test_a_bad_mask_is_refused_before_the_block(valid, message):
    with pytest.raises(FlowError, match=message):
        recorded(MoE(8, 8, 4), valid=valid)


def over_all_ranks():
    torch.manual_seed(0)
    layer, x = MoE(8, 8, 4), torch.randn(3, 5, 8)
    own = slice(1) if torch.distributed.get_rank() == 0 else slice(1, 3)
    rec = recorded(layer, x[own], valid=MASK[own], group=torch.distributed.group.WORLD)
    return [(r[""].counts.tolist(), r.aux_loss.item()) for r in (rec, recorded(layer, x[REAL]))]


def test_the_sums_over_ranks_leave_each_ranks_padding_out(two):
    for (counts, loss), expected in two.run(over_all_ranks):
        assert (counts, pytest.approx(loss)) == expected
