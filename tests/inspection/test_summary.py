import copy
from html.parser import HTMLParser

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from flowroute import Cascade, FlowBuilder, FlowError, Loop, MoE, Switch, profile, summary

from ..helpers import chain


def counted(flow, x):
    with FlopCounterMode(display=False) as counter:
        flow(x)
    return counter.get_total_flops()


def weights(n_in, n_out):
    return nn.Linear(n_in, n_out, bias=False)


def test_a_static_flow_agrees_with_torchs_counter_and_computes_nothing(device):
    shared = nn.Linear(8, 8)
    builder = FlowBuilder(nn.Conv1d(2, 4, 3)).through(nn.Flatten()).also(shared).also(shared)
    flow = builder.parameter("gain", torch.ones(3), trainable=False).build().to(device)
    x = torch.randn(5, 2, 4, device=device)
    report = summary(flow, x)
    assert report.flops == report.cheapest_flops == report.observed_flops == counted(flow, x)
    assert (report.parameters, report.active_parameters, report.trainable_parameters) == (
        103,
        103,
        100,
    )
    assert [row.parameters for row in report.rows.values()] == [28, 0, 72, 0, 72, 0]
    assert report.rows["flatten"].output.shape == (5, 8)
    assert report.graph_size == {"nodes": 6, "edges": 8, "inputs": 1, "outputs": 1}
    assert report.types == {"Linear": 2, "Merge": 2, "Conv1d": 1, "Flatten": 1}
    assert "(shared) 72" in str(report)
    assert summary(flow, x[:1].expand(10**12, 2, 4)).flops == report.flops // 5 * 10**12


def test_activation_memory_is_what_autograd_keeps():
    flow, x = chain(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 2), nn.Sigmoid()), torch.ones(10, 4)
    with torch.no_grad():
        report = summary(flow, x)
    assert [row.activation_bytes for row in report.rows.values()] == [160, 640, 640, 80]
    assert report.activation_bytes == 1520


def test_a_switch_has_a_cheapest_a_costliest_and_an_observed_cost():
    branches = {"cheap": weights(4, 4), "costly": nn.Sequential(weights(4, 10), weights(10, 4))}
    flow = chain(weights(4, 4), Switch(lambda x: torch.arange(len(x)) < 3, branches))
    report = summary(flow, torch.ones(10, 4))
    row = report.rows["switch"]
    assert (row.cheapest_flops, row.costliest_flops, row.flops) == (320, 1600, 7 * 32 + 3 * 160)
    assert report.flops == counted(flow, torch.ones(10, 4))
    assert (report.parameters, report.active_parameters) == (112, 96)
    costly = report.rows["switch.branches.costly"]
    assert (costly.cheapest_flops, costly.costliest_flops, costly.observed_flops) == (0, 1600, 480)


@pytest.mark.parametrize("stacked", [True, False])
def test_a_row_pays_for_k_experts(stacked):
    moe = MoE(4, 6, 8, k=2, shared=1)
    layer = moe if stacked else Switch(moe.router, moe.branches.to_modules(), row_dims=-1)
    report, expert, n = summary(chain(layer), torch.randn(2, 5, 4)), 3 * 4 * 6, 2 + stacked
    assert (report.parameters, report.active_parameters) == (32 + (6 + n) * expert, 32 + n * expert)
    assert report.flops == report.cheapest_flops == 10 * 2 * report.active_parameters


def test_dropped_slots_are_not_observed():
    moe = MoE(4, 6, 2, k=1, capacity_factor=1.0)
    report = summary(moe, torch.ones(8, 4))  # all choose one expert, which takes four
    assert report.rows["branches"].flops == 4 * 2 * 72
    assert report.rows["branches"].costliest_flops == 8 * 2 * 72


def test_loops_and_cascades_range_from_the_first_exit_to_the_last():
    def first_leaves(x):
        return torch.arange(len(x)) == 0

    x = torch.ones(3, 4)
    layers = {
        Loop(weights(4, 4), times=1000): (1000, 1000, 1000),
        Loop(weights(4, 4), until=first_leaves, max_steps=9): (1, 9, 2),
        Loop(weights(4, 4), while_=lambda x: ~first_leaves(x), max_steps=9): (0, 9, 1),
        Cascade([weights(4, 4)] * 4, [abs] * 4, first_leaves): (1, 4, 2),
    }
    for layer, steps in layers.items():
        report = summary(chain(layer), x)
        figures = report.cheapest_flops, report.costliest_flops, report.observed_flops
        assert figures == tuple(n * 3 * 32 for n in steps)


def test_attention_and_recurrent_layers_count_in_evaluation_too():
    x = torch.ones(2, 5, 8)
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    expected = 2 * 10 * (4 * 64 + 2 * 128) + 2 * 2 * 2 * 25 * 8
    assert summary(chain(attention), x).flops == profile(chain(attention), x).flops == expected
    lstm = chain(nn.LSTM(8, 3))
    assert summary(lstm, x).flops == profile(lstm, x).flops == 2 * 10 * 12 * (8 + 3)


def test_without_an_example_it_tells_what_the_declared_shapes_allow():
    layers = weights(4, 2), nn.BatchNorm1d(2)
    per_row = summary(chain(*layers, shape=(None, 4)))
    assert (per_row.flops, per_row.observed_flops) == (16, None)
    assert per_row.rows["linear"].output.shape == (None, 2)
    assert "one row" in str(per_row)
    for flow in (chain(*layers), chain(layers[0], shape=(None, None, 4))):
        assert summary(flow).flops is None
        assert "example" in str(summary(flow))


def test_a_real_pass_fills_in_what_fake_tensors_cannot_and_changes_nothing():
    flow = chain(
        nn.ReLU(True), nn.BatchNorm1d(4), nn.Dropout(), lambda x: x[x[:, 0] < 99], weights(4, 2)
    )
    x = torch.randn(6, 4)
    before = copy.deepcopy((flow.state_dict(), x, torch.get_rng_state()))
    report = profile(flow, x)
    assert_close((flow.state_dict(), x, torch.get_rng_state()), before)
    assert (report.flops, report.costliest_flops) == (96, None)
    assert report.rows["linear"].output.shape == (6, 2)
    assert "can't follow 'lambda'" in str(report)


def test_a_profile_has_each_nodes_time(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def takes(seconds):
        return lambda x: Ticker.tick(seconds) or x

    class Ticker:
        tick = staticmethod(lambda n: clock.__setitem__(0, clock[0] + n))

    flow = FlowBuilder().through(takes(1), name="a").loop(takes(2), times=3).build()
    report = profile(flow, torch.ones(1))
    assert [x.seconds for x in (report, *report.rows.values())] == [7, 1, 6, 6]
    assert "Time" in str(report)
    assert summary(flow, torch.ones(1)).seconds is None
    with pytest.raises(FlowError, match="no example"):
        profile(flow)


def test_names_stay_text_in_both_tables():
    name = '<b a="1">名\n\x1b[0m&amp;'
    report = summary(FlowBuilder().through(abs, name=name).build(name=name), torch.ones(1))
    shown = '<b a="1">名\\n\\x1b[0m&amp;'
    assert [line.startswith(shown) for line in str(report).splitlines()].count(True) == 2

    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert ("b" in tags, "table" in tags, texts.count(shown)) == (False, True, 2)


def test_a_model_that_writes_to_its_weights_or_needs_gradients_is_profiled_unharmed():
    class Odd(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(2)
            energy = super().forward(x.requires_grad_()).sum()
            return torch.autograd.grad(energy, x)[0]

    flow = chain(Odd(2, 2))
    before = copy.deepcopy(flow.state_dict())
    assert profile(flow, torch.ones(3, 2)).flops == 2 * 24
    assert_close(flow.state_dict(), before)


def test_a_branch_that_shares_what_always_runs_is_not_the_costliest():
    shared = nn.Linear(4, 4)
    flow = chain(shared, Switch(len, [shared, weights(4, 4)]))
    assert summary(flow).active_parameters == 20 + 16


def test_a_bilinear_layer_counts():
    flow = FlowBuilder().input("x").at("x", "x").merge(nn.Bilinear(8, 8, 4)).build()
    assert summary(flow, torch.ones(2, 8)).flops == 2 * 2 * 4 * 64


def test_a_higher_order_operator_runs_in_the_real_pass():
    flow = chain(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), weights(4, 2))
    x = torch.ones(3, 4)
    assert summary(flow, x).flops == 48
    assert_close(flow(x), flow.linear(x.sin()))
