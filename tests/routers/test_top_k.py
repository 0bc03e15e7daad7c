import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from flowroute import FlowError, Switch, record
from flowroute.routers import TopKRouter

from ..helpers import linears


@pytest.mark.parametrize(
    ("k", "normalize", "sums_to_one"),
    [(1, None, False), (2, None, True), (1, True, True), (3, False, False)],
)
def test_weights_are_the_best_k_softmax_scores(device, k, normalize, sums_to_one):
    router = TopKRouter(4, 5, k, normalize=normalize, device=device)
    x = torch.randn(2, 3, 4, device=device)
    scores = (x @ router.weight.T).softmax(-1)
    best, index = (part[..., :k] for part in scores.sort(descending=True))
    routing = router(x)
    assert_close(routing.scores, scores)
    assert_close(routing.index, index)
    assert_close(routing.weight, best / best.sum(-1, keepdim=True) if sums_to_one else best)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_the_balance_loss_is_one_at_uniform_load_whatever_k_is(device, k):
    router = TopKRouter(4, 4, k, device=device)
    nn.init.eye_(router.weight)
    x = torch.stack([torch.arange(4.0, device=device).roll(shift) for shift in range(4)])
    value, coefficient = router.losses(router(x))["balance"]
    assert value.item() == pytest.approx(1)
    assert coefficient == 0.01


def test_the_balance_loss_follows_its_formula(device):
    router = TopKRouter(4, 5, k=2, device=device)
    routing = router(torch.randn(3, 7, 4, device=device) + 2)
    shares = [routing.index.eq(i).float().mean() for i in range(5)]
    expected = 5 * sum(share * routing.scores[..., i].mean() for i, share in enumerate(shares))
    assert_close(router.losses(routing)["balance"][0], expected)


def test_gradients_of_the_output_and_the_loss_are_right_to_second_order(device):
    switch = Switch(TopKRouter(4, 3, k=2), linears(3)).to(device, torch.float64)
    x = torch.randn(6, 4, dtype=torch.float64, device=device, requires_grad=True)

    def run(x, weight):
        with record(switch) as rec:
            out = torch.func.functional_call(switch, {"router.weight": weight}, x)
        return out, rec.aux_loss

    assert gradcheck(run, (x, switch.router.weight))
    assert gradgradcheck(run, (x, switch.router.weight))


def test_a_top_1_router_learns_which_branch_fits_a_row(device):
    x = torch.randn(256, 4, device=device)
    wanted = (x[:, 0] > 0).long()
    switch = Switch(TopKRouter(4, 2), [nn.Identity(), torch.neg]).to(device)
    optimizer = torch.optim.Adam(switch.parameters(), lr=0.1)
    for _ in range(100):
        optimizer.zero_grad()
        (switch(x) - x * (1 - 2 * wanted[:, None])).square().mean().backward()
        optimizer.step()
    assert (switch.router(x).index[:, 0] == wanted).float().mean() > 0.95


def test_the_balance_loss_undoes_a_collapse(device):
    switch = Switch(TopKRouter(4, 4, balance_coef=1), [nn.Identity()] * 4).to(device)
    x, counts = torch.randn(400, 4, device=device) + 2, []
    nn.init.ones_(switch.router.weight[0])
    optimizer = torch.optim.Adam(switch.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        with record(switch) as rec:
            switch(x)
        rec.aux_loss.backward()
        optimizer.step()
        counts.append(int(rec[""].counts.max()))
    assert counts[0] > 390
    assert counts[-1] < 140


def test_scores_stay_in_float32_under_autocast_and_in_a_bfloat16_model(device):
    switch = Switch(TopKRouter(4, 3, k=2), linears(3)).to(device)
    x = torch.randn(8, 4, device=device)
    expected = switch.router(x).scores
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(switch.router(x).scores, expected)
        assert switch(x).dtype == torch.bfloat16
    switch.bfloat16()
    assert switch.router(x.bfloat16()).scores.dtype == torch.float32
    assert switch(x.bfloat16()).dtype == torch.bfloat16


def test_the_weight_starts_as_a_linear_layers_would_also_from_the_meta_device():
    router = TopKRouter(16, 8, device="meta", dtype=torch.float64).to_empty(device="cpu")
    torch.manual_seed(1)
    router.reset_parameters()
    torch.manual_seed(1)
    assert_close(router.weight, nn.Linear(16, 8, bias=False, dtype=torch.float64).weight)


def test_a_choice_made_by_someone_else_has_no_balance_loss():
    switch = Switch(TopKRouter(4, 2), linears(2))
    with record(switch) as rec:
        switch.run(torch.ones(3, 4), 1)
    assert rec[""].losses == {}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: TopKRouter(4, 2, k=3), "k is 3, but there are 2 branches"),
        (lambda: TopKRouter(4, 2, k=0), "k is 0"),
        (lambda: TopKRouter(4.0, 2), "dim is 4.0"),
        (lambda: TopKRouter(4, 2, balance_coef=-1), "balance_coef is -1"),
        (lambda: TopKRouter(4, 2)(torch.ones(2, 5)), r"\[\*rows, 4\].*\(2, 5\)"),
        (lambda: TopKRouter(4, 2)(torch.ones(2, 4).long()), "torch.int64"),
        (lambda: TopKRouter(4, 2)((torch.ones(2, 4),)), "the stream is a tuple"),
        (lambda: Switch(TopKRouter(4, 2), linears(3))(torch.ones(5, 4)), "3 branches need"),
        (lambda: Switch(TopKRouter(4, 2), linears(2))(torch.ones(5, 3, 4)), "row_dims"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(FlowError, match=words):
        make()
