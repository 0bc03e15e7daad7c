"""`Record.choices`, and `replay` of plain tensors."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import pad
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
)
from flowroute.routers import (
    ExpertChoiceRouter,
    FixedRouter,
    InputRouter,
    LearnedHalting,
    SinkhornRouter,
    ThresholdRouter,
    TopKRouter,
)

from ..helpers import gradients
from . import rows_of_eight
from .rows_of_eight import is_positive, linears, recorded

x = rows_of_eight.x  # a fixture


def replayed(model, choices, x, **kwargs):
    with replay(model, choices):
        return model(x, **kwargs)


def retrained(model):
    model = copy.deepcopy(model)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.4)
    return model


class OwnRun(Switch):
    def run(self, x, routing):
        outputs = torch.stack([branch(x) for branch in self.branches], -2)
        return outputs.take_along_dim(routing.index[..., None], -2).sum(-2)


class Doubling(Switch):
    def run(self, x, routing):
        return 2 * super().run(x, routing)


class Unweighted(nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(-1)


BY_ROW = {
    "moe": lambda: MoE(8, 8, 4, shared=1),
    "threshold": lambda: MoE(8, 8, 4, router=ThresholdRouter(8, 4, 0.6)),
    "bare index": lambda: Switch(Unweighted(8, 3), linears(), row_dims=-1),
    "samples": lambda: Switch(
        nn.Sequential(nn.Flatten(), Unweighted(40, 3)), linears(), row_dims=1
    ),
    "own run": lambda: OwnRun(TopKRouter(8, 3), linears(), row_dims=-1),
    "extended run": lambda: Doubling(TopKRouter(8, 3, 2), linears(), row_dims=-1),
    "until": lambda: Loop(nn.Linear(8, 8), until=is_positive, max_steps=3, row_dims=-1),
    "while": lambda: Loop(nn.Linear(8, 8), while_=is_positive, max_steps=3, row_dims=-1),
    "halting": lambda: Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=4, row_dims=-1),
    "cascade": lambda: Cascade(linears(), linears(), until=is_positive, row_dims=-1),
    "depths": lambda: MixtureOfDepths(8, nn.Linear(8, 8), share=0.4),
}
BY_BATCH = {
    "capacity": lambda: MoE(8, 8, 4, capacity_factor=0.5),
    "expert choice": lambda: MoE(8, 8, 4, router=ExpertChoiceRouter(8, 4, 0.7)),
    "sinkhorn": lambda: MoE(8, 8, 4, router=SinkhornRouter(8, 4, 2)),
}


@pytest.mark.parametrize("kind", BY_ROW | BY_BATCH)
def test_choices_replay_as_their_record_does(x, kind):
    old = (BY_ROW | BY_BATCH)[kind]()
    rec, new = recorded(old, x), retrained(old)
    with record(new) as again:
        actual = replayed(new, rec.choices(), x)
    expected = replayed(new, rec, x)
    assert_close(actual, expected)
    assert_close(*(gradients(y, list(new.parameters())) for y in (actual, expected)))
    assert_close(again.choices(), rec.choices())
    assert again[""].dropped == rec[""].dropped
    assert not torch.allclose(new(x), expected)


@pytest.mark.parametrize("kind", BY_ROW)
def test_a_slice_of_the_choices_replays_that_minibatch(x, kind):
    old, rows = BY_ROW[kind](), torch.tensor([2, 0])
    rec, new = recorded(old, x), retrained(old)
    assert_close(replayed(new, {"": rec.choices()[""][rows]}, x[rows]), replayed(new, rec, x)[rows])


@pytest.mark.parametrize("kind", BY_ROW)
def test_minus_one_leaves_a_row_to_its_router(x, kind):
    old = BY_ROW[kind]()
    rec, new = recorded(old, x), retrained(old)
    choices, expected = rec.choices(), replayed(new, rec, x).detach()
    choices[""][1], expected[1] = -1, new(x)[1]
    assert_close(replayed(new, choices, x), expected)


def test_the_weights_are_todays_scores_of_the_given_branches(x):
    layer, index = MoE(8, 8, 4), torch.rand(3, 5, 4).topk(2).indices
    weight = (x @ layer.router.weight.T).gather(-1, index).softmax(-1)
    expected = layer.branches(*(t.flatten(0, 1) for t in (x, index, weight))).reshape(x.shape)
    actual = replayed(layer, {"": index}, x)
    assert_close(actual, expected)
    assert_close(*(gradients(y, list(layer.parameters())) for y in (actual, expected)))


def test_empty_and_dropped_slots_have_numbers_of_their_own():
    routing = Routing(
        torch.tensor([[0, 2], [1, 2], [2, 0]]),
        keep=torch.tensor([[True, False], [True, True], [True, True]]),
        valid=torch.tensor([[True, True], [True, False], [True, True]]),
    )
    switch = Switch(lambda x: routing, linears())
    rec = recorded(switch, torch.ones(3, 8), valid=torch.tensor([1, 1, 0]))
    assert rec.choices()[""].tolist() == [[0, -4], [1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("n", "is_kept", "dtype"),
    [(128, True, torch.int8), (129, True, torch.int16), (128, False, torch.int16)],
)
def test_the_type_is_the_smallest_that_fits(n, is_kept, dtype):
    routing = Routing(torch.tensor([0, n - 1]), keep=torch.tensor([True, is_kept]))
    choices = recorded(Switch(lambda x: routing, [nn.Tanh()] * n), torch.ones(2)).choices()[""]
    assert choices.dtype == dtype
    assert choices.tolist() == [[0], [n - 1 if is_kept else -1 - n]]


def test_a_row_that_is_padding_now_stays_padding(x):
    layer, valid = MoE(8, 8, 4), torch.rand(3, 5) < 0.6
    out = replayed(layer, recorded(layer, x).choices(), x, valid=valid)
    assert_close(out, layer(x, valid=valid))


def test_a_choice_for_the_whole_batch_is_that_of_each_row():
    switch, x = Switch(InputRouter("to"), {"sum": torch.sum, "neg": torch.neg}), torch.ones(3)
    with record(switch) as rec:
        switch(x, to="sum")
    assert rec.choices()[""].tolist() == [[0]] * 3
    assert replayed(switch, rec.choices(), x, to="neg").tolist() == 3


@pytest.mark.parametrize("router", [FixedRouter(1), lambda x: Routing(torch.tensor([1]))])
def test_rows_of_several_whole_batches_go_their_own_ways(router):
    switch, x = Switch(router, [torch.exp, torch.neg]), torch.tensor([0.0, 2.0, 3.0])
    assert replayed(switch, {"": torch.tensor([[0], [1], [-1]])}, x).tolist() == [1, -2, -3]


def test_one_weight_for_the_batch_cannot_serve_rows_that_differ():
    def router(x):
        scores = torch.tensor([[0.25, 0.75]])
        return Routing(torch.tensor([1]), scores[:, 1], scores=scores)

    switch, x = Switch(router, [torch.abs, torch.neg]), torch.full((2,), 4.0)
    assert replayed(switch, {"": torch.tensor([[0], [0]])}, x).tolist() == [1, 1]
    with pytest.raises(FlowError, match="scores the batch as a whole"):
        replayed(switch, {"": torch.tensor([[0], [1]])}, x)


def test_what_chose_nothing_has_no_key_and_needs_none(x):
    branches = [MoE(8, 8, 4), MoE(8, 8, 4), Loop(nn.Tanh(), times=2)]
    model = nn.Sequential(Switch(FixedRouter(1), branches[:2], idle="run"), branches[2])
    choices = recorded(model, x).choices()
    assert list(choices) == ["0", "0.branches.1"]
    assert_close(replayed(model, choices, x), model(x))


def test_a_switch_is_left_to_its_router_only_on_request(x):
    model = nn.Sequential(MoE(8, 8, 4), MoE(8, 8, 4))
    choices = {"0": recorded(retrained(model), x).choices()["0"]}
    with pytest.raises(FlowError, match="'1' is called, but the choices have no such key"):
        replayed(model, choices, x)
    expected = model[1](replayed(model[0], {"": choices["0"]}, x))
    assert_close(replayed(model, choices | {"1": None}, x), expected)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_prompt_and_its_tokens_are_joined_and_taken_apart_again(x, is_flat):
    old, parts = MoE(8, 8, 4), x.split([3, 1, 1], dim=1)
    parts, new = [part.flatten(0, 1) if is_flat else part for part in parts], retrained(old)
    choices = recorded(old, *parts, valid=torch.ones(3, 3, dtype=torch.bool)).choices()
    assert_close(choices, recorded(old, x).choices())
    with replay(new, {"": pad(choices[""], (0, 0, 0, 2), value=-1)}):
        outputs = [new(part).reshape(3, -1, 8) for part in parts]
    assert_close(torch.cat(outputs, 1), replayed(new, choices, x))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 5), (3, 5)], "each adds one token"),
        ([(3, 5), (3, 6)], "each adds one token"),
        ([(3, 5), (2, 1)], "each adds one token"),
        ([(15,), (3,)], "pass the prompt's mask"),
    ],
)
def test_calls_that_are_not_one_sequence_are_not_joined(shapes, message):
    with pytest.raises(FlowError, match=message):
        recorded(MoE(8, 8, 4), *[torch.ones(*rows, 8) for rows in shapes]).choices()


def test_a_switch_with_some_of_the_rows_has_no_choices_to_slice(x):
    model = Switch(Unweighted(8, 2), [MoE(8, 8, 4), nn.Tanh()], row_dims=2)
    with pytest.raises(FlowError, match="don't line up with the batch"):
        recorded(model, x).choices()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 5)], "slice it as you slice the batch"),
        ([(5, 3)], "slice it as you slice the batch"),
        ([(14,)], "slice it as you slice the batch"),
        ([(3, 7)], "Pad the choices with -1"),
        ([(3, 5), (3, 1)], "Pad the choices with -1"),
        ([(3, 4)], "ran only 4 tokens of each sequence"),
        ([(3, 5), (3, 5)], "Open `replay` again"),
    ],
)
def test_passes_that_do_not_fit_the_choices_are_refused(x, shapes, message):
    layer = MoE(8, 8, 4)
    with pytest.raises(FlowError, match=message), replay(layer, recorded(layer, x).choices()):
        [layer(torch.ones(*rows, 8)) for rows in shapes]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"": torch.tensor([[0, 4]])}, r"hold 4 at \[0, 1\]. Pass numbers from 0 to 3"),
        ({"": torch.tensor([[0, -100]])}, "hold -100"),
        ({"": torch.tensor([[255, 255]], dtype=torch.uint8)}, "-1 in a signed type"),
        ({"": torch.tensor([[0, 0]])}, r"name a branch twice in row \[0\]"),
        ({"": torch.tensor([[2, -1]])}, "-1 in only some slots"),
        ({"": torch.tensor([[0, 1, 2]])}, "3 slots for each row, but its router fills 2"),
        ({"": torch.tensor([[0.0, 1.0]])}, "torch.float32"),
        ({"": [[0, 1]]}, "Pass an integer tensor"),
        ({"mlp": torch.tensor([[0, 1]])}, "the key 'mlp'"),
        (torch.tensor([[0, 1]]), "or a dict"),
    ],
)
def test_bad_choices_are_refused(x, choices, message):
    with pytest.raises(FlowError, match=message):
        replayed(MoE(8, 8, 4), choices, x[0, :1])


@pytest.mark.parametrize("steps", [0, -2, 4])
def test_steps_that_a_loop_cannot_take_are_refused(x, steps):
    with pytest.raises(FlowError, match="Pass numbers from 1 to 3"):
        replayed(BY_ROW["until"](), {"": torch.full((3, 5, 1), steps)}, x)


def test_a_router_of_your_own_may_name_a_branch_twice():
    switch = Switch(lambda x: Routing(torch.tensor([[0, 1]])), [torch.abs, torch.neg])
    assert replayed(switch, {"": torch.tensor([[1, 1]])}, torch.ones(1)).tolist() == [-2]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint64", "int32", ">i2"])
def test_routes_may_come_in_any_integer_type(x, dtype):
    pytest.importorskip("numpy")
    old = MoE(8, 8, 4)
    rec, new = recorded(old, x), retrained(old)
    array = rec.choices()[""].numpy().astype(dtype)[..., ::-1]
    assert_close(replayed(new, {"": array}, x), replayed(new, rec, x))


def test_choices_on_the_cpu_serve_a_model_on_any_device(x, device):
    layer, x = MoE(8, 8, 4).to(device), x.to(device)
    with torch.inference_mode():
        choices = recorded(layer, x).choices()
    assert choices[""].is_cpu
    outputs = replayed(layer, choices, x), layer(x)
    assert_close(*(gradients(y, list(layer.parameters())) for y in outputs))


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("kind", ["moe", "own run", "until"])
def test_a_checkpoint_recomputes_the_choices_that_the_block_began_with(x, kind, is_reentrant):
    old = BY_ROW[kind]()
    rec, new = recorded(old, x.requires_grad_()), retrained(old)
    choices = rec.choices()
    with replay(new, choices):
        parts = [checkpoint(new, p, use_reentrant=is_reentrant) for p in x.split([3, 1, 1], 1)]
        choices[""].fill_(-1)
        torch.cat(parts, 1).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(replayed(new, rec, x).square().sum(), x)[0])


def test_a_recomputation_after_the_block_is_refused(x):
    layer = MoE(8, 8, 4)
    with replay(layer, recorded(layer, x).choices()):
        out = checkpoint(layer, x, use_reentrant=False)
    with pytest.raises(FlowError, match="Keep the backward pass inside"):
        out.sum().backward()


def test_a_compiled_model_gives_and_takes_choices(x):
    old = MoE(8, 8, 4)
    rec, new = recorded(torch.compile(old, backend="eager"), x), retrained(old)
    actual = replayed(torch.compile(new, backend="eager"), rec.choices(), x)
    assert_close(actual, replayed(new, recorded(old, x), x))


def test_saved_choices_are_small_and_need_no_code_to_load(x):
    choices, file = recorded(MoE(8, 512, 4), x).choices(), io.BytesIO()
    torch.save(choices, file)
    assert file.tell() < 2000
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), choices)
    safetensors = pytest.importorskip("safetensors.torch")
    assert_close(safetensors.load(safetensors.save(choices)), choices)


@torch.no_grad()
def test_a_model_that_has_kept_its_record_can_be_saved_and_copied(x):
    model = MoE(8, 8, 4)
    model.last = recorded(model, x)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_close(twin.last.choices(), model.last.choices())


def test_a_saved_record_has_no_weights_of_branches_and_still_reads_and_replays(x):
    inner = MoE(8, 4096, 4, shared=1)
    loop = Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=3, row_dims=2)
    outer = Switch(TopKRouter(8, 2), [MoE(8, 4096, 4), nn.Tanh()], row_dims=2)
    model, file = nn.Sequential(inner, loop, outer), io.BytesIO()
    rec = recorded(model, x, valid={"0": x[..., 0] > 0}, states=True)
    torch.save(rec, file)
    assert file.tell() < 50_000  # one stack has 500 kB
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close([loaded[path].counts for path in rec], [entry.counts for entry in rec.values()])
    assert_close((loaded.aux_loss, loaded["1"].states), (rec.aux_loss, rec["1"].states))
    with pytest.raises(FlowError, match="gets only the rows that '2' sends it"):
        loaded.choices()
    assert_close(replayed(model, loaded, x), model(x))


def test_a_call_that_passes_by_both_forward_and_run_is_not_silently_left_out_of_a_record():
    class Dense(Switch):
        def forward(self, x):
            return x + (self.run(x, self.route(x)) if self.passes_by else super().forward(x))

        def run(self, x, routing):
            return x * routing.weight

    switch, x = Dense(TopKRouter(4, 2), [nn.ReLU(), nn.Tanh()]), torch.randn(5, 4)
    switch.passes_by = False
    with record(switch) as rec:
        switch(x)
    assert rec[""].counts.sum() == 5
    switch.passes_by = True
    with record(switch) as rec:
        switch(x)
    with pytest.raises(FlowError, match=r"Dense called its router.*super\(\).forward"):
        _ = rec.aux_loss


def test_a_route_that_the_caller_hands_to_an_own_run_is_not_silently_left_out_of_a_record():
    class Dense(Switch):
        def run(self, x, routing):
            return x * routing.weight

    switch, x = Dense(TopKRouter(4, 2), [nn.ReLU(), nn.Tanh()]), torch.randn(5, 4)
    with record(switch) as rec:
        switch.run(x, switch.route(x))
    with pytest.raises(FlowError, match="Dense called its router.*Call the switch"):
        _ = rec.aux_loss
