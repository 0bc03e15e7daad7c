"""Two ranks under a Trainer end where one process does that runs all their micro-batches."""

import functools
import os
from unittest import mock

import pytest
import torch.distributed as dist
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from .training import (
    RATE,
    assert_same,
    batches,
    by_tokens,
    classifier,
    llama,
    mixtral,
    plain_loop,
    trainer_for,
    with_classes,
    with_own_loss,
)

DATA = batches(10)  # each rank has a step of three micro-batches, and a short one of two


def train(make, folder, is_sharded=False, data=DATA, **options):
    rank = str(dist.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with mock.patch.dict(os.environ, launcher | {"OMP_NUM_THREADS": "1"}):
        try:
            model = make()
            trainer = trainer_for(model, data, folder, logging_steps=1, **options)
            assert trainer.args.world_size == 2
            if is_sharded:  # accelerate applies FSDP2 only on an accelerator
                for module in [*model.model.layers, model]:
                    fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
                trainer.accelerator.prepare_model = lambda model, **_: model
            trainer.train()
            figures = trainer.state.log_history[0] | trainer.evaluate(data[:4])
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
    state = model.state_dict()
    state = {key: x.full_tensor() if isinstance(x, DTensor) else x for key, x in state.items()}
    return state, {key: x for key, x in figures.items() if "routing/" in key}


@pytest.fixture
def ranks(two):
    if two.backend != "gloo":
        pytest.skip("these Trainers run on the CPU")
    return two


def by_tokens_of_the_rank(model, batch, group):
    rank = next(number for number, other in enumerate(group) if other is batch) % 2
    return by_tokens(model, batch, group[rank::2])


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (by_tokens, {"average_tokens_across_devices": True}),
        (by_tokens_of_the_rank, {"average_tokens_across_devices": False}),
        (by_tokens, {"gradient_checkpointing": True}),
        (by_tokens, {"is_sharded": True}),
    ],
    ids=["ddp", "ddp by rank", "ddp with checkpoints", "fsdp2"],
)
def test_the_losses_biases_and_figures_are_those_of_all_ranks(ranks, tmp_path, task, options):
    expected, path = llama(), "model.layers.0.mlp.moe"
    steps = plain_loop(expected, DATA, task, size=6)
    counts = sum(rec[path].counts for rec in steps[0])
    results = ranks.run(train, llama, tmp_path, **options)
    for state, figures in results:
        assert_same(state, expected)
        assert figures == results[0][1]
        loads = [figures[f"routing/{path}/load/{n}"] for n in range(4)]
        assert loads == pytest.approx((counts / counts.sum()).tolist())
        assert f"eval_routing/{path}/imbalance" in figures


def test_the_models_own_balance_loss_is_not_multiplied_by_the_ranks(ranks, tmp_path):
    make = functools.partial(mixtral, output_router_logits=True)
    expected = make()
    plain_loop(expected, DATA, with_own_loss, size=6)
    for state, _ in ranks.run(train, make, tmp_path):
        assert_same(state, expected)


def test_losses_that_the_trainer_sums_over_the_ranks_keep_their_balance(ranks, tmp_path):
    expected, data = classifier(), with_classes(DATA[:6])
    plain_loop(expected, data, lambda model, batch, _: model(**batch).loss, size=6)
    for state, _ in ranks.run(train, classifier, tmp_path, data=data, learning_rate=RATE / 6):
        assert_same(state, expected)
