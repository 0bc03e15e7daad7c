import copy
import functools
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from flowroute import FlowBuilder, Routing, Switch, record
from flowroute.routers import FixedRouter, InputRouter, TopKRouter

from ..helpers import Spy, gradients, linears, routed

SIGNS = [nn.Identity(), torch.neg]


class Pair(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor | None


@pytest.mark.parametrize(
    "choice", [1, True, "b", np.int64(1), torch.tensor(1), torch.tensor([[1.0]])], ids=repr
)
def test_a_whole_batch_choice_is_exactly_the_branch(device, choice):
    a, b, x = Spy(), Spy(), torch.randn(3, 4, device=device)
    assert routed(choice, {"a": a, "b": b})(x) is x
    assert (len(a.seen), len(b.seen)) == (0, 1)


def test_a_whole_batch_choice_asks_nothing_of_the_stream_or_the_output():
    assert routed(0, [torch.sum, torch.neg])(torch.ones(3)) == 3
    assert routed(1, [str.lower, str.upper])("text") == "TEXT"


@pytest.mark.parametrize(
    "dtype",
    [torch.bool, torch.uint8, torch.int8, torch.int32, torch.uint64, torch.bfloat16, torch.float64],
)
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_an_index_of_any_type_routes_rows(device, dtype, shape):
    index = torch.tensor([1, 0, 1]).to(dtype).reshape(shape).to(device)
    assert routed(index, SIGNS)(torch.ones(3, device=device)).tolist() == [-1, 1, -1]
    assert index.cpu().long().flatten().tolist() == [1, 0, 1]


def test_an_index_on_the_cpu_routes_rows_on_any_device(device):
    routing = Routing(torch.tensor([1, 0]), torch.tensor([2.0, 3.0]))
    assert routed(routing, SIGNS)(torch.ones(2, device=device)).tolist() == [-2, 3]


def test_a_routing_of_one_index_applies_to_every_row():
    routing = Routing(torch.tensor([1]), torch.tensor([2.0]))
    assert routed(routing, SIGNS)(torch.ones(3)).tolist() == [-2, -2, -2]


@pytest.mark.parametrize("index", [[0, 1, 0], [0, 0, 0], [0]], ids=["mixed", "agreed", "one row"])
def test_a_branch_that_works_in_place_never_changes_the_callers_tensors(device, index):
    def in_place(x, extra):
        return x.mul_(extra.add_(1))

    x = torch.ones(len(index), 2, device=device, requires_grad=True)
    stream, extra = x * 1, torch.ones(len(index), 1, device=device)
    switch = routed(torch.tensor(index, device=device), [in_place, in_place], per_row=["extra"])
    out = switch(stream, extra=extra)
    out.sum().backward()
    assert stream.eq(1).all()
    assert extra.eq(1).all()
    assert out.eq(2).all()
    assert x.grad.eq(2).all()


@pytest.mark.parametrize("idle", ["skip", "zero", "run"])
@pytest.mark.parametrize("index", [[[0], [0]], [[0], [1]], [[0, 1], [1, 0]]])
def test_the_output_can_be_changed_in_place(device, idle, index):
    x = torch.randn(2, 2, 4, device=device, requires_grad=True)
    switch = routed(Routing(torch.tensor(index, device=device)), linears(3, 4, device), idle=idle)
    assert_close(gradients(switch(x).relu_(), [x]), gradients(switch(x).relu(), [x]))


def test_integer_rows_reach_embeddings(device):
    tables = [nn.Embedding(10, 3, device=device) for _ in range(2)]
    ids = torch.tensor([[1, 2], [8, 9]], device=device)
    out = Switch(lambda ids: ids >= 5, tables, row_dims=2)(ids)
    assert torch.equal(out, torch.stack([tables[0](ids[0]), tables[1](ids[1])]))


@pytest.mark.parametrize("other", [torch.float32, torch.float16])
def test_branches_of_different_float_types_combine_under_autocast(device, other):
    linear, x = nn.Linear(4, 4, device=device), torch.randn(4, 4, device=device, requires_grad=True)
    switch = routed(torch.tensor([0, 1, 0, 1], device=device), [linear, lambda x: x.to(other)])
    with torch.autocast(device.type, torch.bfloat16):
        out, expected = switch(x), linear(x[::2])
    out.sum().backward()
    assert expected.dtype == torch.bfloat16
    assert torch.equal(out[::2], expected.float())
    assert torch.equal(out[1::2], x[1::2].to(other).float())
    assert x.grad[1::2].eq(1).all()


@pytest.mark.parametrize("index", [[0, 0], [0, 1], [[0, 1], [1, 0]]])
def test_float32_weights_do_not_widen_a_bfloat16_model(device, index):
    index = torch.tensor(index, device=device)
    x = torch.ones(2, 3, dtype=torch.bfloat16, device=device)
    assert routed(Routing(index, index + 0.5), SIGNS)(x).dtype == torch.bfloat16


def test_weights_on_integer_outputs_are_not_truncated():
    routing = Routing(torch.tensor([0, 1]), torch.tensor([0.5, 0.5]))
    assert routed(routing, SIGNS)(torch.tensor([1, 3])).tolist() == [0.5, -1.5]


@pytest.mark.parametrize("row_dims", [2, -1])
@pytest.mark.parametrize(
    "routing",
    [1, torch.ones(2, 3), torch.eye(2, 3), torch.eye(2, 3).flatten(), torch.eye(2, 3)[..., None]],
    ids=["whole", "agreed", "mixed", "flat", "trailing"],
)
def test_a_branch_sees_one_row_dimension_and_the_router_sees_them_all(device, row_dims, routing):
    x, shapes = torch.randn(3, 2, 4, device=device).transpose(0, 1), []

    def router(stream):
        shapes.append(stream.shape)
        return routing

    out = Switch(router, [lambda x: x[:, :2], lambda x: -x[:, :2]], row_dims=row_dims)(x)
    sign = 1 - 2 * torch.as_tensor(routing).flatten().expand(6).reshape(2, 3, 1).to(device)
    assert torch.equal(out, x[..., :2] * sign)
    assert shapes == [(2, 3, 4)]


def test_all_but_the_last_dimension_of_a_vector_is_one_row():
    switch, x = Switch(TopKRouter(4, 3, k=2), linears(3), row_dims=-1), torch.randn(4)
    assert_close(switch(x), switch(x[None])[0])


def test_the_leaf_with_the_most_dimensions_decides_what_all_but_the_last_means():
    stream = {"mask": torch.ones(2, 3), "x": torch.ones(2, 3, 4)}
    out = routed(torch.eye(2, 3), [nn.Identity(), nn.Identity()], row_dims=-1)(stream)
    assert_close(out, stream)


@pytest.mark.parametrize("index", [[0, 1, 0], [1, 1, 1]])
def test_containers_keep_their_structure_and_none_passes_through(device, index):
    def scaled(factor):
        return lambda s: {"pair": Pair(s["x"][0] * factor, s["none"]), "ids": [s["x"][1] + 0]}

    x, ids = torch.randn(3, 2, device=device), torch.arange(3, device=device)
    index = torch.tensor(index, device=device)
    out = routed(index, [scaled(2), scaled(3)])({"x": (x, ids), "none": None})
    assert isinstance(out["pair"], Pair)
    assert_close(out, {"pair": Pair(x * (index[:, None] + 2), None), "ids": [ids]})


def test_dict_outputs_are_matched_by_key_not_by_order():
    branches = [lambda x: {"a": x, "b": -x}, lambda x: {"b": -x, "a": x}]
    x = torch.arange(4.0)
    assert_close(routed(torch.tensor([0, 1, 1, 0]), branches)(x), {"a": x, "b": -x})


def test_each_callee_gets_the_keywords_that_it_accepts(device):
    def router(x, threshold):
        return x > threshold

    branches = [
        lambda x, *, mask: x * mask["m"],
        lambda x, offset, absent="unset": x + offset.sum() + (absent is None),
        torch.neg,
    ]
    switch = Switch(router, branches, per_row=["mask", "absent"], whole=["offset"])
    x = torch.tensor([1.0, 5.0, 2.0, 6.0], device=device)
    offset = torch.ones(10, device=device)
    out = switch(x, threshold=3, mask={"m": x * 10}, offset=offset, absent=None)
    assert out.tolist() == [10, 16, 40, 17]


def test_a_keyword_named_like_a_branchs_first_argument_is_not_given_to_it():
    switch = routed(torch.tensor([0, 1]), [lambda x: x, lambda y, x: y + x], whole=["x"])
    assert switch(torch.zeros(2), x=5).tolist() == [0, 5]


class Shift(nn.Module):
    def forward(self, x: torch.Tensor, by: float = 0.0):
        return x + by


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: functools.partial(m.forward),
        lambda m: lambda x, **kwargs: m(x, by=kwargs["by"]),
        lambda m: torch.compile(m, backend="eager"),
        lambda m: FlowBuilder(m).input("by").using("by").build(),
        lambda m: Switch(FixedRouter(0), [m, m], whole=["by"]),
        torch.jit.script,
    ],
    ids=["partial", "kwargs", "compiled", "flow", "switch", "script"],
)
def test_keywords_reach_a_branch_through_its_wrapper(wrap):
    branches = [wrap(Shift()), lambda x, other: x * other]
    switch = routed(torch.tensor([0, 1]), branches, whole=["by", "other"])
    assert switch(torch.ones(2), by=1.0, other=5).tolist() == [2, 5]


def test_nested_switches_route_by_their_own_keywords(device):
    inner = Switch(InputRouter("fine"), [lambda x: x + 1, lambda x: x + 2])
    outer = Switch(InputRouter("coarse"), {"inner": inner, "flat": torch.neg}, per_row="fine")
    coarse, fine = torch.tensor([[0, 1, 0, 0], [1, 7, 0, 1]], device=device)
    out = outer(torch.full((4,), 10, device=device), coarse=coarse, fine=fine)
    assert out.tolist() == [12, -10, 11, 12]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4)])
def test_with_no_rows_the_first_branch_gives_the_output_its_shape(device, shape):
    spy, x = Spy(), torch.empty(shape, device=device)
    index = torch.empty(shape[:-1], device=device)
    out = routed(index, [nn.Linear(4, 7, device=device), spy], row_dims=-1)(x)
    assert out.shape == (*shape[:-1], 7)
    assert not spy.seen


def test_with_no_slot_kept_the_output_is_zeros(device):
    index, spy = torch.ones(3, 2, dtype=torch.long, device=device), Spy()
    switch = routed(Routing(index, keep=index < 0), [nn.Linear(4, 7, device=device), spy])
    assert torch.equal(switch(torch.ones(3, 4, device=device)), torch.zeros(3, 7, device=device))
    assert not spy.seen


@pytest.mark.parametrize("idle", ["skip", "zero", "run"])
def test_uncombined_outputs_come_with_their_rows(device, idle):
    heads = {name: nn.Linear(4, n, device=device) for name, n in (("a", 2), ("b", 3), ("c", 5))}
    x = torch.randn(4, 4, device=device)
    out = routed(torch.tensor([2, 0, 2, 2], device=device), heads, combine=False, idle=idle)(x)
    assert {name: rows.tolist() for name, (rows, _) in out.items()} == {"a": [1], "c": [0, 2, 3]}
    for name, (rows, output) in out.items():
        assert_close(output, heads[name](x[rows]))


@pytest.mark.parametrize("routing", [1, torch.ones(3)])
def test_one_uncombined_output_has_every_row(routing):
    out = routed(routing, SIGNS, combine=False)(torch.ones(3))
    assert_close(out, {1: (torch.arange(3), -torch.ones(3))})


def test_uncombined_outputs_are_weighted_and_add_up_to_the_combined_one(device):
    index, branches = torch.randint(3, (6, 2), device=device), linears(3, 4, device)
    routing = Routing(index, torch.rand(6, 2, device=device), torch.rand(6, 2, device=device) < 0.7)
    x, total = torch.randn(6, 4, device=device), torch.zeros(6, 4, device=device)
    for rows, output in routed(routing, branches, combine=False)(x).values():
        total = total.index_add(0, rows, output)
    assert_close(total, routed(routing, branches)(x))


def test_a_subclass_may_override_route_with_keywords_of_its_own():
    class Named(Switch):
        def route(self, stream, *, flip):
            return flip

    class Open(Switch):
        def route(self, stream, **kwargs):
            return kwargs["flip"]

    for cls in (Named, Open):
        assert cls(FixedRouter(0), SIGNS)(torch.ones(2), flip=torch.eye(2)[0]).tolist() == [-1, 1]


def test_a_subclass_may_override_run_with_keywords_of_its_own():
    class Residual(Switch):
        def run(self, stream, routing, gain=1, **kwargs):
            return stream + gain * super().run(stream, routing, **kwargs)

    switch = Residual(InputRouter("to"), SIGNS)
    assert switch(torch.ones(2), to=torch.tensor([0, 1]), gain=3).tolist() == [4, -2]


def test_state_dict_keys_name_the_router_and_the_branches():
    listed = Switch(TopKRouter(4, 2), [nn.Linear(4, 4, bias=False), torch.relu])
    named = Switch(FixedRouter(0), {"fast": nn.Linear(4, 4, bias=False), "slow": nn.ReLU()})
    assert list(listed.state_dict()) == ["router.weight", "branches.0.weight"]
    assert list(named.state_dict()) == ["branches.fast.weight"]


def test_a_swapped_branch_or_router_is_used_with_its_own_keywords():
    switch = Switch(FixedRouter(0), [nn.Identity(), Shift()], whole=["by"])
    assert switch(torch.zeros(1), by=2.0) == 0
    switch.branches[0] = Shift()
    assert switch(torch.zeros(1), by=2.0) == 2
    switch.branches[1], switch.router = nn.Sigmoid(), InputRouter("to")
    assert switch(torch.zeros(1), by=2.0, to=1) == 0.5


def test_hooks_fire_on_the_router_and_on_the_branches_that_run():
    switch, fired = Switch(FixedRouter(1), SIGNS), []
    for name, module in switch.named_modules():
        module.register_forward_hook(lambda *_, name=name: fired.append(name))
    switch(torch.ones(2))
    assert fired == ["router", "branches.1", ""]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_switch_can_be_copied_after_a_forward_pass(clone):
    switch, x = Switch(TopKRouter(4, 3, k=2), [*linears(2), torch.relu]), torch.randn(5, 4)
    expected = switch(x)
    assert torch.equal(clone(switch)(x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(device, reentrant):
    switch = Switch(TopKRouter(4, 3, k=2), linears(3), idle="zero").to(device)
    twin, x = copy.deepcopy(switch), torch.randn(9, 4, device=device, requires_grad=True)
    switch(x).square().sum().backward()
    checkpoint(twin, x, use_reentrant=reentrant).square().sum().backward()
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in switch.parameters()])


def test_inference_mode_gives_the_same_values(device):
    switch = Switch(TopKRouter(4, 3, k=2), linears(3)).to(device)
    x = torch.randn(9, 4, device=device)
    expected = switch(x)
    with torch.inference_mode():
        assert torch.equal(switch(x), expected)


def test_printing_shows_a_function_router_and_the_options_that_were_set():
    text = repr(Switch(torch.signbit, SIGNS, row_dims=2))
    assert "router=signbit, row_dims=2\n" in text
    assert "Function(neg)" in text


@pytest.mark.parametrize("index", [[0, 1, 0], [0, 0, 0]])
def test_a_branch_gets_contiguous_rows_however_they_fell(index):
    spy = Spy()
    routed(torch.tensor(index), [spy, spy])(torch.randn(3, 4, 5).transpose(1, 2))
    assert spy.seen[0].is_contiguous()


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
@pytest.mark.parametrize(("rows", "n_used"), [(1, 4), (2, 4), (7, 1), (40, 4), (512, 4), (513, 4)])
def test_a_record_changes_no_value_and_no_gradient(rows, n_used, dtype):
    torch.manual_seed(rows)
    branches = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)) for _ in range(4)]
    index, x = torch.randint(n_used, (rows,)).to(dtype), torch.randn(rows, 3, requires_grad=True)
    switch = routed(index, branches)
    plain = switch(x * 1)
    with record(switch):
        recorded = switch(x * 1)
    expected = torch.stack([branches[n](row * 1) for n, row in zip(index.tolist(), x, strict=True)])
    for out in (plain, recorded):
        assert_close(out, expected)
    assert_close(*(gradients(out, [x, *switch.parameters()]) for out in (plain, recorded)))
