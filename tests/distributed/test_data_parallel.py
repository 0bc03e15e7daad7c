"""DDP and FSDP2, with no flags, against one process on the joined batch."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from .models import CASES
from .training import (
    assert_trains_as_one_process,
    ddp,
    fsdp,
    fsdp_units,
    hybrid,
    static_graph,
    train,
)

ONLY_UNDER = {
    # DDP refuses a parameter that no input would use, with or without a switch.
    "an unused output": [fsdp, fsdp_units],
    "an unused parameter": [fsdp],
    "like SyncBatchNorm": [fsdp, fsdp_units],  # DDP refuses one on the CPU
    "tied experts": [ddp, static_graph, fsdp],  # FSDP wants tied weights in one unit
}
WRAPPERS = [ddp, static_graph, fsdp, fsdp_units]
RUNS = [(case, wrap) for case in CASES for wrap in ONLY_UNDER.get(case, WRAPPERS)]
SOME = ["nested", "a loop", "mixtures", "a mixture in an idle branch"]


@pytest.mark.parametrize(("case", "wrap"), RUNS)
def test_gradients_and_weights_equal_those_of_one_process(two, case, wrap):
    if case == "SyncBatchNorm" and two.backend != "nccl":
        pytest.skip("SyncBatchNorm needs GPUs")
    assert_trains_as_one_process(two, case, wrap)


@pytest.mark.parametrize("wrap", [ddp, fsdp, fsdp_units])
@pytest.mark.parametrize("case", SOME)
def test_gradients_accumulate_without_syncing(two, case, wrap):
    assert_trains_as_one_process(two, case, wrap, micro_batches=2)


@pytest.mark.parametrize("case", SOME)
def test_sharded_in_pairs_and_replicated(four, case):
    assert_trains_as_one_process(four, case, hybrid)


def test_skipping_idle_branches_under_fsdp_is_wrong_which_is_why_auto_does_not(two):
    expected = train("all rows agree", n_ranks=2, idle="zero")["steps"][0]
    skipped = two.run(train, "all rows agree", fsdp, idle="skip")[0]["steps"][0]
    with pytest.raises(AssertionError, match="not close"):
        assert_close(skipped["gradients"], expected["gradients"])


def compiled_in_ddp(model):
    torch.compiler.reset()
    return DistributedDataParallel(torch.compile(model, backend="aot_eager"))


def one_graph_in_fsdp(model):
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    return fsdp(model)


@pytest.mark.parametrize("wrap", [compiled_in_ddp, one_graph_in_fsdp])
@pytest.mark.parametrize("case", ["nested", "top-k"])
def test_a_compiled_model_trains_as_one_eager_process(two, case, wrap):
    assert_trains_as_one_process(two, case, wrap)
