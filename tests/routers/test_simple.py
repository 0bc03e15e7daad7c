import pytest
import torch
from torch import nn

from flowroute import FlowError, Switch
from flowroute.routers import ArgmaxRouter, FixedRouter, InputRouter

SIGNS = {"keep": nn.Identity(), "flip": torch.neg}


@pytest.mark.parametrize(("index", "sign"), [(0, 1), (1, -1), ("flip", -1)])
def test_a_fixed_router_picks_by_number_or_name(device, index, sign):
    assert Switch(FixedRouter(index), SIGNS)(torch.ones(2, device=device)).eq(sign).all()


def test_an_input_router_says_how_to_pass_its_keyword():
    with pytest.raises(FlowError, match=r"needs the keyword 'task'.*\.using\('task'\)"):
        Switch(InputRouter("task"), SIGNS)(torch.ones(2))


def test_an_argmax_router_picks_the_best_score_and_the_first_in_a_tie(device):
    x = torch.tensor([[[2.0, 1.0], [1.0, 2.0], [3.0, 3.0]]], device=device)
    out = Switch(ArgmaxRouter(nn.Identity()), SIGNS, row_dims=2)(x)
    assert out.tolist() == [[[2, 1], [-1, -2], [3, 3]]]


def test_an_argmax_router_passes_on_the_keywords_of_its_scorer_and_no_others():
    switch = Switch(ArgmaxRouter(lambda x, bias: x + bias), SIGNS)
    assert switch(torch.ones(3, 2), bias=torch.tensor([0, 1])).eq(-1).all()
    with pytest.raises(FlowError, match="'bais'"):
        switch(torch.ones(3, 2), bais=0)


def test_nan_scores_are_refused(device):
    scores = torch.tensor([[1, 0], [1, torch.nan]], device=device)
    with pytest.raises(FlowError, match="scores for row 1 are NaN"):
        Switch(ArgmaxRouter(nn.Identity()), SIGNS)(scores)


def test_scores_for_the_whole_batch_pick_for_every_row():
    switch = Switch(ArgmaxRouter(lambda x: x.mean(0)), SIGNS)
    assert switch(torch.tensor([[1.0, 0.0], [0.0, 5.0]])).tolist() == [[-1, 0], [0, -5]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: FixedRouter(0.5), "index is 0.5"),
        (lambda: InputRouter(3), "keyword is 3"),
        (lambda: InputRouter("stream"), "keyword is 'stream'"),
        (lambda: ArgmaxRouter(None), "The scorer is None"),
        (lambda: ArgmaxRouter(lambda x: (x, x))(torch.ones(2)), "returned a tuple"),
        (lambda: ArgmaxRouter(torch.sum)(torch.ones(2)), r"returned shape \(\)"),
    ],
)
def test_bad_arguments_are_refused(make, words):
    with pytest.raises(FlowError, match=words):
        make()
