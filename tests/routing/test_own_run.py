"""A subclass that overrides `run` stays in records, replays and updates."""

import pytest
import torch
from torch.testing import assert_close

from flowroute import Switch, record, replay, update_routers
from flowroute.routers import TopKRouter

from ..helpers import linears


class Dense(Switch):
    """Runs every branch, and never calls ours."""

    def run(self, stream, routing, **kwargs):
        outputs = torch.stack([branch(stream) for branch in self.branches], 1)
        chosen = outputs.gather(1, routing.index[..., None].expand(-1, -1, 4))
        return (chosen * routing.weight[..., None]).sum(1)


class Passing(Switch):
    def run(self, stream, routing, **kwargs):
        return super().run(stream, routing, **kwargs)


class Further(Dense):
    def run(self, stream, routing, **kwargs):
        return super().run(routing=routing, stream=stream)


def observe(kind, compiled=False):
    torch.manual_seed(0)
    switch, x = kind(TopKRouter(4, 3, k=2, bias_rate=0.1), linears(3)), torch.randn(20, 4)
    call = torch.compile(switch, fullgraph=True, backend="aot_eager") if compiled else switch
    with record(switch) as rec:
        outputs = [call(x), call(-x)]
    update_routers(switch, rec)
    switch.router.weight.data.neg_()
    with replay(switch, rec), record(switch) as again:
        outputs += [switch(x), switch(-x)]
    assert torch.equal(again[""].counts, rec[""].counts)
    return outputs, rec[""].counts, len(rec[""].routings), rec.aux_loss, switch.router.balance_bias


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [Dense, Passing, Further])
def test_it_is_recorded_once_updated_and_replayed_as_a_plain_switch_is(kind, compiled):
    assert_close(observe(kind, compiled), observe(Switch, compiled))


def test_the_record_has_what_ran_if_the_subclass_changes_the_routing():
    class First(Switch):
        def run(self, stream, routing):
            return super().run(stream, 0)

    switch = First(TopKRouter(4, 3), linears(3))
    with record(switch) as rec:
        switch(torch.randn(20, 4))
    assert rec[""].counts.tolist() == [20, 0, 0]


def test_a_subclasss_run_stays_the_function_that_it_wrote():
    def run(self, x, choice):
        return x

    switch = type("Own", (Switch,), {"run": run})(lambda x: torch.tensor([2, 0]), linears(3))
    with record(switch) as rec:
        switch(torch.ones(2, 4))
    assert (type(switch).run, rec[""].counts.tolist()) == (run, [1, 0, 1])
