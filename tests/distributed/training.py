"""The ways to spread a model over ranks, and a few steps of training, there or in one process."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from flowroute import GroupedMLP, MoE, Routing, record, update_routers
from flowroute.distributed import clip_grad_norm_, expert_parallel, expert_parameters
from flowroute.routers import LearnedHalting, TopKRouter

from .models import CASES, WIDTH, Scored, TwoHeads
from .ranks import own_device

STEPS = 3


@functools.cache
def line():
    return init_device_mesh(own_device().type, (dist.get_world_size(),))


@functools.cache
def grid():
    return init_device_mesh(own_device().type, (2, 2), mesh_dim_names=("data", "experts"))


def ddp(model):
    """With a bucket for each parameter, as in a large model, where their order matters."""
    return DistributedDataParallel(model, bucket_cap_mb=1e-6)


def static_graph(model):
    return DistributedDataParallel(model, static_graph=True)


def fsdp(model):
    return fully_shard(model, mesh=line())


def fsdp_units(model, ignored=None):
    """Each layer is a unit of its own, so that idle branches hold collectives."""
    kinds = (nn.Linear, TopKRouter, LearnedHalting, TwoHeads, Scored, MoE)
    kinds += () if ignored else (GroupedMLP,)
    for module in reversed(list(model.modules())):
        if isinstance(module, kinds) or module is model:
            fully_shard(module, mesh=line(), ignored_params=ignored)
    return model


def hybrid(model):
    return fully_shard(model, mesh=grid())


def one_mesh(model):
    expert_parallel(model, line())
    return fully_shard(model, mesh=line(), ignored_params=expert_parameters(model))


def one_mesh_units(model):
    return fsdp_units(expert_parallel(model, line()), expert_parameters(model))


def two_meshes(model):
    expert_parallel(model, grid()["experts"])
    for module in model.modules():
        if isinstance(module, GroupedMLP):
            for activation in module.children():  # one that learns is no expert's own
                fully_shard(activation, mesh=line())
            fully_shard(module, mesh=grid()["data"])
    return fully_shard(model, mesh=line())


def batch(case, rank, step):
    routings = CASES[case][1]
    to = routings[(rank + step) % len(routings)]
    n_rows = 3 if isinstance(to, int) else len(to.index if isinstance(to, Routing) else to)
    generator = torch.Generator().manual_seed(100 * step + rank)
    x = torch.randn(n_rows, WIDTH, dtype=torch.float64, generator=generator)
    return tree_map_only(torch.Tensor, lambda t: t.to(own_device()), (x, to))


def joined(batches):
    x = torch.cat([x for x, _ in batches])
    routings = [torch.full((len(x),), to) if isinstance(to, int) else to for x, to in batches]
    if not any(isinstance(to, Routing) for to in routings):
        return x, torch.cat(routings)
    by_slot = [_three_slots(to if isinstance(to, Routing) else Routing(to)) for to in routings]
    return x, Routing(*map(torch.cat, zip(*by_slot, strict=True)))


def _three_slots(to):
    weight = torch.ones(to.index.shape) if to.weight is None else to.weight
    keep = torch.ones(to.index.shape, dtype=torch.bool) if to.keep is None else to.keep
    fields = [x if x.ndim == 2 else x[:, None] for x in (to.index, weight, keep)]
    return [nn.functional.pad(x, (0, 3 - x.shape[1])) for x in fields]


def build(case, idle="auto"):
    torch.manual_seed(0)
    return CASES[case][0](idle).double().to(own_device())


@contextlib.contextmanager
def unsynced(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    elif dist.is_initialized():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        yield


def take_step(case, model, optimizer, step, n_ranks, micro_batches=1):
    """In one process, `n_ranks` is how many batches to join. Returns what is to be compared."""
    optimizer.zero_grad()
    records, figures = [], []
    for part in range(step * micro_batches, (step + 1) * micro_batches):
        if dist.is_initialized():
            x, to, share = *batch(case, dist.get_rank(), part), 1
        else:
            x, to, share = *joined([batch(case, r, part) for r in range(n_ranks)]), 1 / n_ranks
        is_last = (part + 1) % micro_batches == 0
        with contextlib.nullcontext() if is_last else unsynced(model):
            with record(model, group=dist.group.WORLD) as rec:
                out = model(x, to)
            (out.square().sum() * share + rec.aux_loss).backward()
        records.append(rec)
        counts = {path: entry.counts for path, entry in rec.items()}
        figures.append((counts, rec.aux_loss.detach().double()))
    norm = clip_grad_norm_(model.parameters(), max_norm=2.0)
    gradients = [whole(p, p.grad) for p in model.parameters()]
    optimizer.step()
    update_routers(model, *records)
    return {"gradients": gradients, "norm": norm.double(), "records": figures}


def train(case, wrap=None, *, n_ranks=None, idle="auto", micro_batches=1):
    model = build(case, idle)
    model = model if wrap is None else wrap(model)
    # Decay tells a zero gradient from None. What no loss ever uses may have either.
    decay = 0 if "unused" in case else 0.1
    optimizer = torch.optim.SGD(
        model.parameters(), lr=0.02, momentum=0.9, weight_decay=decay, foreach=False
    )
    steps = [take_step(case, model, optimizer, n, n_ranks, micro_batches) for n in range(STEPS)]
    return {"steps": steps, "state": state_of(model)}


def state_of(model):
    """Cutoffs describe a rank's own batches, as the statistics of a BatchNorm do."""
    state = {key: x for key, x in model.state_dict().items() if ".cutoffs." not in key}
    return [whole(x, x) for x in state.values() if x.is_floating_point()]


def whole(parameter, tensor):
    tensor = torch.zeros_like(parameter) if tensor is None else tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def assert_trains_as_one_process(ranks, case, wrap, **options):
    idle = "run" if case == "methods and closures" else "zero"  # "zero" can't see their parameters
    expected = train(case, n_ranks=ranks.size, idle=idle, **options)
    for result in ranks.run(train, case, wrap, **options):
        assert_close(result, expected)
