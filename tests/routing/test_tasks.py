"""Several tasks or modalities in one batch: own losses, lists of objects, and jagged tensors."""

import copy
import dataclasses
import random
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from flowroute import Cascade, FlowError, Loop, Routing, Rows, Switch, record, replay, summary
from flowroute.routers import InputRouter


def by_task(branches, **options):
    return Switch(InputRouter("task"), branches, **options)


def seen_by_branches(switch_options=None):
    """A switch whose branches return what they got."""
    return by_task([lambda x, y=None: (x, y)] * 2, combine=False, **switch_options or {})


def images(n):
    return [torch.randn(3, 4 + row, 5 + row) for row in range(n)]


def are_these(entries, all_entries, rows):
    return [id(x) for x in entries] == [id(all_entries[row]) for row in rows]


def test_an_uncombined_branch_returns_its_own_loss_or_anything_else():
    head, x, y = nn.Linear(2, 2), torch.randn(4, 2), torch.randn(4, 2)
    branches = [lambda x, y: (head(x) - y).square().mean(), lambda x: object]
    results = by_task(branches, per_row=["y"], combine=False)(x, y=y, task=[0, 1, 1, 0])
    wanted = (head(x) - y)[[0, 3]].square().mean()
    assert_close(results[0][1], wanted)
    assert_close(*(torch.autograd.grad(loss, head.weight) for loss in (results[0][1], wanted)))
    assert results[1][1] is object


def test_the_heads_of_transformers_return_their_losses_and_idle_ones_get_zeros():
    classifiers = pytest.importorskip("tests.hf.classifiers")
    heads = [classifiers.classifier("bert", num_labels=n) for n in (2, 5, 3)]
    batch, labels = classifiers.batch_of("bert", 4), torch.tensor([1, 4, 0, 2])
    switch = by_task(heads, per_row=["attention_mask", "labels"], combine=False, idle="zero")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    results = switch(ids, attention_mask=mask, labels=labels, task=[0, 1, 0, 1])
    for number, (rows, out) in results.items():
        assert_close(out.loss, heads[number](ids[rows], mask[rows], labels=labels[rows]).loss)
    sum(out.loss for _, out in results.values()).backward()
    assert not heads[2].classifier.weight.grad.any()
    assert summary(switch, ids, labels=labels, task=torch.tensor([0, 1, 0, 1])).flops > 0


def test_a_loss_is_refused_where_it_would_be_wrong():
    switch, x = by_task([torch.mean] * 2, combine=False), torch.randn(3, 2)
    with pytest.raises(FlowError, match="a scalar.*a router that has no weights"):
        switch(x, task=Routing(torch.tensor([0, 1, 0]), torch.rand(3)))
    torch.compiler.reset()  # a graph would have a NaN for the branch without rows
    assert torch.compile(switch, backend="eager")(x, task=torch.zeros(3).long()).keys() == {0}


@dataclasses.dataclass
class Sample:
    pixels: torch.Tensor


ENTRIES = {
    "images": images,
    "some images": lambda n: [None if row % 3 == 1 else torch.ones(3, 4, 4) for row in range(n)],
    "heights": lambda n: [torch.ones(3, 4 + row, 4) for row in range(n)],
    "texts": lambda n: [None if row % 2 else "a cat" for row in range(n)],
    "targets": lambda n: [{"boxes": torch.ones(row, 4), "id": row} for row in range(n)],
    "sequences": lambda n: [torch.ones(row + 1, 8) for row in range(n)],
    "dataclasses": lambda n: [Sample(torch.ones(row)) for row in range(n)],
    "words": lambda n: [["a"] * (row + 1) for row in range(n)],
    "mixed": lambda n: [[object(), torch.ones(7), "text", 3.5][row % 4] for row in range(n)],
    "nothing": lambda n: [None] * n,
}


@pytest.mark.parametrize("kind", ENTRIES)
@pytest.mark.parametrize("n_rows", [1, 2, 3, 4, 7])
def test_a_list_has_any_one_object_for_each_row(kind, n_rows):
    entries, task = ENTRIES[kind](n_rows), [row % 2 for row in range(n_rows)]
    x, switch = torch.ones(n_rows, 2), seen_by_branches({"per_row": ["y"]})
    for rows, (got, _) in switch(entries, task=task).values():
        assert isinstance(got, list)
        assert are_these(got, entries, rows)
    for rows, (got, y) in switch({"x": x, "own": entries}, y=entries, task=task).values():
        assert are_these(got["own"], entries, rows)
        assert are_these(y, entries, rows)
    assert switch(entries, y=entries, task=1)[1][1][0] == entries


def test_the_list_of_a_data_loader_stays_a_container_at_any_size():
    switch = seen_by_branches()
    for n_rows in (2, 3):
        x, labels, own = torch.randn(n_rows, 4), torch.arange(n_rows), images(n_rows)
        for batch in ([x, labels], [x, own], [x, labels, own]):
            got = seen_by_branches()(batch, task=[0, 1, 1][:n_rows])[0][1][0]
            assert (type(got), len(got[-1])) == (list, 1)
            assert got[0].equal(x[:1])
    for n_rows in (5, 2):  # the last batch of an epoch has as many rows as the list has tensors
        h, c = torch.randn(2, n_rows, 4)
        assert_close(switch([h, c], task=[0] + [1] * (n_rows - 1))[0][1][0], [h[:1], c[:1]])


def test_a_list_that_fits_both_ways_is_read_as_before_or_else_refused():
    boxes, switch = list(torch.randn(2, 2, 4)), seen_by_branches()
    with pytest.raises(FlowError, match="stream is a list of 2 entries.*flowroute.Rows.*a tuple"):
        switch(boxes, task=[0, 1])
    assert are_these(switch(Rows(boxes), task=[0, 1])[1][1][0], boxes, [1])
    switch([torch.ones(5, 4), torch.ones(2, 4)], task=[0, 1])
    assert are_these(switch(boxes, task=[0, 1])[1][1][0], boxes, [1])
    assert are_these(copy.deepcopy(switch)(boxes, task=[0, 1])[1][1][0], boxes, [1])
    with record(switch) as rec:
        switch(boxes[:1], task=[1])
    assert rec[""].counts.tolist() == [0, 1]


def test_a_nested_switch_needs_no_second_look():
    same_size, task = list(torch.randn(5, 3, 4, 4)), torch.tensor([0, 1, 0, 1, 0])
    inner = Switch(lambda x: [0, 1, 0], [lambda x: torch.stack(x)] * 2)
    assert_close(by_task([inner, torch.stack])(same_size, task=task), torch.stack(same_size))


@pytest.mark.parametrize("task", [[0, 1, 0, 0], [0, 1, 0, 1, 0, 1], [1, 1, 1]])
def test_lists_of_results_come_back_in_the_order_of_the_rows(task):
    own = images(len(task))
    switch = by_task([lambda x: [y + 1 for y in x], lambda x: [y - 1 for y in x]])
    assert_close(
        list(switch(own, task=task)), [x + 1 - 2 * n for x, n in zip(own, task, strict=True)]
    )
    switch = by_task([lambda x: ["text"] * len(x), lambda x: [{"n": 1}] * len(x)])
    assert switch(torch.ones(len(task)), task=task) == [{"n": 1} if n else "text" for n in task]


def test_a_list_of_results_that_fits_both_ways_is_read_as_other_branches_show_or_else_refused():
    def called(switch, task):
        return switch(torch.arange(len(task)), meta=Rows(range(len(task))), task=task)

    switch = by_task([lambda x, meta: [x + 1, 10 * x]] * 2, per_row=["meta"])
    with pytest.raises(FlowError, match="output is a list of 2 entries"):
        called(switch, [0, 1, 0, 1])
    for task in ([0, 0], [0, 1, 0, 1, 1], [0, 1, 0, 1]):
        x = torch.arange(len(task))
        assert_close(called(switch, task), [x + 1, 10 * x])
    same_size = torch.randn(5, 3, 2, 2)
    out = by_task([list] * 2)(list(same_size), task=[0, 1, 0, 1, 0])
    assert_close(torch.stack(out), same_size)


def test_a_list_of_tensors_is_not_weighted_in_silence():
    with pytest.raises(FlowError, match="only whole tensors can be weighted"):
        by_task([nn.Identity()] * 2)(images(2), task=Routing(torch.tensor([0, 1]), torch.rand(2)))


def test_lists_are_recorded_replayed_and_compiled():
    own, task = images(4), torch.tensor([0, 1, 1, 0])
    switch = by_task([lambda x, n=n: torch.stack([n * y.sum() for y in x]) for n in (1, 2)])
    with record(switch) as rec:
        out = switch(own, task=task)
    with replay(switch, rec):
        assert_close(switch(own, task=1 - task), out)
    torch.compiler.reset()
    compiled = torch.compile(switch, backend="eager")
    assert_close(compiled(own[:3], task=task[:3]), out[:3])
    assert_close(compiled(own, task=task), out)


def test_a_cascade_takes_objects_and_marked_tensors():
    def sizes(entries):
        return torch.tensor(
            [len(x or "") if not torch.is_tensor(x) else x.shape[1] for x in entries]
        )

    cascade = Cascade([nn.Identity()] * 2, [sizes, lambda x: -sizes(x)], lambda out: out < 5)
    assert cascade(["a cat", None, "dog"]).tolist() == [-5, 0, 3]
    assert cascade(Rows(images(4))).tolist() == [4, -5, -6, -7]
    with pytest.raises(FlowError, match="wrap it in flowroute.Rows"):
        cascade(images(4))


def nested(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


@pytest.mark.parametrize("seed", range(20))
def test_a_jagged_tensor_gives_what_a_loop_over_its_rows_gives(seed):
    rng = random.Random(seed)
    n_rows, k = rng.randint(1, 6), rng.randint(1, 2)
    rows = [torch.randn(rng.randint(0, 4) + (n == 0), 3, requires_grad=True) for n in range(n_rows)]
    branches, index = [nn.Linear(3, 3) for _ in range(3)], torch.randint(3, (n_rows, k))
    weight = torch.rand(n_rows, k, requires_grad=True)
    keep = torch.rand(n_rows, k) < rng.choice([0.6, 1])
    x = nested(rows)
    out = x + by_task(branches)(x, task=Routing(index, weight, keep))  # so it has x's offsets
    wanted = [
        row + sum(w * on * branches[n](row) for n, w, on in zip(*slots, strict=True))
        for row, *slots in zip(rows, index, weight, keep, strict=True)
    ]
    assert_close(list(out.unbind()), wanted)
    assert out.to_padded_tensor(0).shape[1] == max(map(len, rows))
    losses = out.values().square().sum(), torch.cat(wanted).square().sum()
    assert_close(*(torch.autograd.grad(loss, [*rows, weight]) for loss in losses))


def test_jagged_tensors_keep_their_shared_offsets_their_gaps_and_their_layout():
    x, task = nested([torch.randn(n, 2, 4) for n in (2, 5, 1)]), [0, 1, 0]
    switch = by_task([lambda x, y: x * y] * 2, per_row=["y"], idle="run")
    for given in (x, x.transpose(1, 2)):
        for choice in (task, [1, 1, 1]):
            out = switch(given, y=given + 1, task=choice)
            assert_close(out.unbind(), (given * (given + 1)).unbind())
    padded, lengths = torch.randn(3, 6, 4), torch.tensor([2, 5, 1])
    gappy = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    pooled = by_task([lambda x: x.sum(1)] * 2)(gappy, task=task)
    assert_close(
        pooled, torch.stack([row[:n].sum(0) for row, n in zip(padded, lengths, strict=True)])
    )


def test_a_jagged_tensor_goes_through_a_loop_and_a_compiled_switch():
    x = nested([torch.ones(n, 2) for n in (2, 5, 1)])
    out = Loop(lambda x: 2 * x, until=lambda x: x.sum(1)[:, 0] > 7, max_steps=5)(x)
    assert (out - x).values()[:, 0].tolist() == [3] * 2 + [1] * 5 + [7]
    torch.compiler.reset()
    switch = torch.compile(by_task([torch.neg, torch.abs]), backend="eager")
    assert switch(x, task=torch.tensor([0, 1, 0])).values()[:, 0].tolist() == [-1] * 2 + [1] * 5 + [
        -1
    ]


def test_what_a_jagged_tensor_cannot_do_is_named():
    x = nested([torch.randn(n, 4) for n in (2, 5)])
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        strided = torch.nested.nested_tensor(list(x.unbind()))
    with pytest.raises(FlowError, match="layout=torch.jagged"):
        by_task([abs] * 2)(strided, task=torch.tensor([0, 1]))
    with pytest.raises(FlowError, match=r"pass its \.values\(\)"):
        by_task([abs] * 2, row_dims=-1)(x, task=torch.zeros(7))
    with pytest.raises(FlowError, match=r"Tensor\[rows, \*, 4\] and Tensor\[rows, 4\]"):
        by_task([abs, lambda x: x.sum(1)])(x, task=[0, 1])
    shorter = by_task([abs, lambda x: nested([row[:1] for row in x.unbind()])])
    assert [len(row) for row in shorter(x, task=[0, 1]).unbind()] == [2, 1]
    with pytest.raises(FlowError, match="different lengths"):
        shorter(x, task=Routing(torch.tensor([[0, 1]] * 2)))
