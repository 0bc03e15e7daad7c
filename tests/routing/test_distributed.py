"""Two gloo processes, with no flags, against one process on both their batches."""

import pytest
import torch
from torch.testing import assert_close

from . import ranks

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="no distributed")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(ranks.main, (folder,), nprocs=ranks.WORLD, daemon=True)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks.WORLD)]


@pytest.mark.parametrize(("case", "wrapper"), ranks.RUNS)
def test_gradients_and_weights_equal_those_of_one_process(results, case, wrapper):
    idle = "run" if case == "methods and closures" else "zero"  # "zero" can't see their parameters
    gradients, weights, paths = ranks.train(case, range(ranks.WORLD), idle)
    for result in results:
        assert_close(result[case, wrapper][:2], (gradients, weights))
        assert result[case, wrapper][2] == paths


def test_skipping_idle_branches_under_fsdp_is_wrong_which_is_why_auto_does_not(results):
    gradients, _, _ = ranks.train("all rows agree", range(ranks.WORLD), "zero")
    with pytest.raises(AssertionError, match="not close"):
        assert_close(results[0]["skip"][0][0], gradients[0])
