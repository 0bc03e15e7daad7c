import math

import pytest
import torch
from torch import nn

from flowroute import FlowBuilder, FlowError, Routing, Switch
from flowroute.routers import ArgmaxRouter, FixedRouter, InputRouter

from ..helpers import Spy, routed

TWO = [nn.Identity(), nn.Identity()]
HALVES = torch.tensor([0, 0, 1, 1])


def refusal(routing, stream, kwargs=None, **options):
    """The message that a switch in a flow gives, having run no branch."""
    spies, kwargs = {"left": Spy(), "right": Spy()}, kwargs or {}
    builder = FlowBuilder().switch(lambda _, **__: routing, spies, name="pick", **options)
    for name in kwargs:
        builder.input(name).using(name)
    with pytest.raises(FlowError, match="In node 'pick'") as caught:
        builder.build()(stream, **kwargs)
    assert not any(spy.seen for spy in spies.values())
    return str(caught.value)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (math.nan, "index nan for {} is NaN"),
        (math.inf, "index inf for {} is infinite"),
        (-math.inf, "index -inf for {} is infinite"),
        (0.5, "index 0.5 for {} is fractional"),
        (-0.5, "index -0.5 for {} is fractional"),
        (-1, "index -1 for {} is negative"),
        (2, "index 2 for {} is too large for 2 branches"),
        (2**62, f"index {2**62} for {{}} is too large"),
        (1e30, "index 1e+30 for {} is too large"),
    ],
)
def test_a_bad_index_is_named_with_its_first_row(device, value, words):
    index, x = torch.tensor([0, 1, 0, value, value], device=device), torch.ones(5, device=device)
    assert words.format("row 3") in refusal(index, x)
    assert words.format("the whole batch (from row 0)") in refusal(index[3], x)


def test_a_bad_index_among_tokens_and_slots_is_placed_and_dropped_ones_are_passed_over():
    index = torch.zeros(2, 3, 2, dtype=torch.long)
    index[0, 0, 0], index[1, 1, 1] = -5, 9
    message = refusal(Routing(index, keep=index >= 0), torch.ones(2, 3, 4), row_dims=2)
    assert "index 9 for row 4 (at [1, 1]), slot 1" in message


def test_a_nearly_whole_float_is_not_shown_as_a_whole_one():
    index = torch.tensor([0, 1 - 1e-12], dtype=torch.float64)
    assert "index 0.999999999999 for row 1 is fractional" in refusal(index, torch.ones(2))


@pytest.mark.parametrize(
    ("routing", "words"),
    [
        (None, "no index (None)"),
        (torch.empty(0), "no index, of shape (0,), for 4 rows"),
        (Routing(torch.empty(4, 0)), "no index, of shape (4, 0), for 4 rows"),
        (torch.zeros(3, dtype=torch.long), "3 indices, of shape (3,), for 4 rows"),
        (torch.zeros(1, 4, dtype=torch.long), "4 indices, of shape (1, 4), for 4 rows"),
        (torch.zeros(4, 2), "scores or logits, take their argmax, or use a router"),
        (torch.full((4, 1), 0.3), "scores or logits, take their argmax, or use a router"),
        (torch.zeros(4, dtype=torch.complex64), "indices are torch.complex64"),
        (2, "index 2 for the whole batch"),
        (-1, "index -1 for the whole batch"),
        (1.0, "returned a float"),
        ({0, 1}, "returned a set"),
        ((HALVES, torch.ones(4)), "returned a tuple. Return an int, a branch's name, a Routing"),
        ([0, 1, 0], "3 indices, of shape (3,), for 4 rows"),
        ([0, 1, 0, 2], "index 2 for row 3 is too large"),
        ([0, 1, 0, 0.5], "index 0.5 for row 3 is fractional"),
        ([0, 1, 0, None], "holds None"),
        ([0, 1, 0, 2**70], "makes no tensor"),
        ([[0], [1], [0], [1, 0]], "makes no tensor"),
        (["left", "left", "rihgt", "left"], "'rihgt' at [2], but no branch has that name. Did you"),
        ("rihgt", "no branch has that name. Did you mean 'right'?"),
        (Routing([0, 1, 0, 1]), "Routing.index is a list"),
        (Routing(HALVES, 0.5), "Routing.weight is a float"),
        (Routing(HALVES, torch.ones(4, 2)), "Routing.weight has shape (4, 2)"),
        (Routing(HALVES, torch.ones(4) * 1j), "Pass real weights"),
        (Routing(HALVES, keep=torch.ones(3, dtype=torch.bool)), "Routing.keep has shape (3,)"),
        (Routing(HALVES, keep=torch.ones(4)), "Routing.keep is torch.float32"),
        (Routing(HALVES, scores=torch.ones(4, 3)), "4 rows and 2 branches need (4, 2)"),
    ],
)
def test_a_routing_of_the_wrong_form_is_refused(routing, words):
    assert words in refusal(routing, torch.ones(4, 3))


def test_a_transposed_token_index_is_refused():
    assert "row_dims" in refusal(torch.zeros(3, 2), torch.ones(2, 3, 4), row_dims=2)


def test_a_router_of_tokens_in_a_switch_of_samples_is_refused():
    with pytest.raises(FlowError, match="set row_dims"):
        Switch(ArgmaxRouter(nn.Linear(4, 2)), TWO)(torch.ones(2, 3, 4))


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        ({"x": torch.ones(4, 2), "m": torch.ones(3)}, "4 rows, but stream['m'] has shape (3,)"),
        ((torch.ones(4), torch.tensor(1.0)), "stream[1] has shape ()"),
        ((torch.ones(4), 7), "stream[1] is an int"),
        (torch.tensor(1.0), "row_dims=1 needs 1 dimension"),
        ([None], "holds no tensor"),
    ],
)
def test_a_stream_without_shared_rows_is_refused(stream, words):
    assert words in refusal(HALVES, stream)


def test_a_stream_that_holds_itself_is_refused():
    stream = [torch.ones(4)]
    stream.append(stream)
    assert "holds itself" in refusal(HALVES, stream)


@pytest.mark.parametrize("routing", [HALVES, 0])
def test_a_per_row_keyword_with_other_rows_is_refused(routing):
    message = refusal(routing, torch.ones(4), {"mask": torch.ones(5)}, per_row=["mask"])
    assert "4 rows, but mask has shape (5,)" in message


def test_wrong_row_counts_are_caught_even_when_they_cancel():
    switch = routed(HALVES, {"short": lambda x: x[:1], "long": lambda x: x[[0, 0, 1]]})
    with pytest.raises(FlowError, match="Branch 'short' got 2 rows and returned 1 row"):
        switch(torch.ones(4, 3))


@pytest.mark.parametrize(
    ("branch", "words"),
    [
        (torch.sum, "returned a scalar"),
        (lambda x: {"y": x, "z": x[:1]}, r"returned 1 row .* at output\['z'\]"),
        (lambda x: (x, 3), r"returned an int at output\[1\]"),
    ],
)
def test_an_output_without_rows_is_caught_when_all_rows_agree(branch, words):
    with pytest.raises(FlowError, match=f"Branch 0 got 4 rows and {words}"):
        routed(torch.zeros(4), [branch, branch])(torch.ones(4, 3))


@pytest.mark.parametrize("index", [HALVES, torch.zeros(4)])
def test_branches_that_return_nothing_are_caught(index):
    with pytest.raises(FlowError, match="Branch 0 got . rows and returned no tensor"):
        routed(index, [lambda x: None, lambda x: None])(torch.ones(4))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda x: x, lambda x: x[:, :1], "Tensor[rows, 3] and Tensor[rows, 1]"),
        (lambda x: x, lambda x: (x,), "Tensor[rows, 3] and (Tensor[rows, 3],)"),
        (lambda x: (x,), lambda x: x, "(Tensor[rows, 3],) and Tensor[rows, 3]"),
        (lambda x: (x,), lambda x: [x], "(Tensor[rows, 3],) and [Tensor[rows, 3]]"),
        (lambda x: {"p": x}, lambda x: {"q": x}, "{'p': Tensor[rows, 3]} and {'q':"),
        (lambda x: (x, None), lambda x: (x, x), "(Tensor[rows, 3], None) and"),
        (lambda x: x, lambda x: x.to("meta"), "on meta"),
    ],
)
def test_outputs_that_differ_name_both_branches(first, second, words):
    with pytest.raises(FlowError, match="Branches 'a' and 'b' .* combine=False") as caught:
        routed(HALVES, {"a": first, "b": second})(torch.ones(4, 3))
    assert words in str(caught.value)


@pytest.mark.parametrize("value", [1, None])
def test_a_keyword_that_nobody_accepts_is_refused(value):
    spy = Spy()
    switch = Switch(InputRouter("to"), [spy, spy], whole=["listed"])
    for keyword in ("typo", "listed"):
        with pytest.raises(FlowError, match=f"nor a branch gets the keyword '{keyword}'"):
            switch(torch.ones(2), to=0, **{keyword: value})
    with pytest.raises(FlowError, match="'typo'"):
        switch.run(torch.ones(2), 0, typo=value)
    assert not spy.seen


def test_a_subclass_that_passes_its_keywords_on_still_refuses_a_typo():
    class Logged(Switch):
        def route(self, stream, **kwargs):
            return super().route(stream, **kwargs)

    class Twice(Logged):
        def run(self, stream, routing, **kwargs):
            return super().run(stream, routing, **kwargs)

    for cls in (Logged, Twice):
        with pytest.raises(FlowError, match="'typo'"):
            cls(FixedRouter(0), TWO)(torch.ones(2), typo=1)


def test_a_branchs_keyword_that_is_not_listed_gets_the_remedy():
    with pytest.raises(FlowError, match="list it in `per_row` or `whole`"):
        routed(0, [lambda x, mask: x, torch.neg])(torch.ones(2), mask=None)


def test_the_keyword_that_run_takes_is_refused():
    with pytest.raises(FlowError, match="'routing' is taken"):
        routed(0, TWO)(torch.ones(2), routing=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"branches": [nn.ReLU()]}, "at least two branches, but got 1"),
        ({"branches": {}}, "at least two branches, but got 0"),
        ({"branches": nn.Sequential(*TWO)}, "`branches` is a Sequential"),
        ({"branches": [nn.ReLU, nn.GELU]}, r"Branch 0 is the class ReLU. Pass an instance"),
        ({"branches": [nn.ReLU(), None]}, "Branch 1 is None"),
        ({"branches": dict(enumerate(TWO))}, "0 can't name a branch"),
        ({"branches": {"a.b": abs, "c": abs}}, "'a.b' can't name a branch"),
        ({"branches": {"train": abs, "test": abs}}, "'train' is taken"),
        ({"router": 0}, "The router is an int"),
        ({"row_dims": 0}, "row_dims is 0"),
        ({"row_dims": 1.0}, "row_dims is 1.0"),
        ({"idle": "zeros"}, "idle is 'zeros'"),
        ({"per_row": ["m"], "whole": ["m"]}, "'m' is in both"),
        ({"per_row": [torch.ones(2)]}, "`per_row` holds a Tensor"),
    ],
)
def test_a_switch_that_could_never_run_is_refused_and_named(arguments, words):
    with pytest.raises(FlowError, match=f"In node 'switch': .*{words}"):
        FlowBuilder().switch(**{"router": FixedRouter(0), "branches": TWO} | arguments)


def test_a_branchs_own_error_keeps_its_type_and_names_the_branch_and_its_rows():
    switch = routed(torch.tensor([0, 0, 1]), {"plain": nn.Identity(), "norm": nn.BatchNorm1d(3)})
    with pytest.raises(ValueError, match="more than 1 value per channel") as caught:
        FlowBuilder(switch).build()(torch.ones(3, 3))
    assert not isinstance(caught.value, FlowError)
    assert caught.value.__notes__ == [
        "Raised in branch 'norm', which got 1 row.",
        "Raised in node 'switch'.",
    ]


@pytest.mark.parametrize(
    ("routing", "idle", "why"),
    [(Routing(HALVES, keep=HALVES < 0), "skip", "no slot was kept"), (1, "run", "it is idle")],
)
def test_a_branch_that_refuses_zero_rows_is_told_why_it_got_none(routing, idle, why):
    switch = routed(routing, [lambda x: x.view(len(x), -1), nn.Identity()], idle=idle)
    with pytest.raises(RuntimeError, match=f"branch 0, which got 0 rows: .*{why}"):
        switch(torch.ones(4, 3))


def test_an_error_in_a_nested_switch_gives_the_way_to_it():
    outer = routed("deep", {"flat": nn.Identity(), "deep": routed(5, TWO)})
    with pytest.raises(
        FlowError, match="^In node 'switch': In branch 'deep': The router's index 5"
    ):
        FlowBuilder(outer).build()(torch.ones(2))
