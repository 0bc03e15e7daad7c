"""Models whose ranks choose different branches, and the training that each process runs."""

import datetime
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from flowroute import Cascade, FlowBuilder, GroupedMLP, Loop, Routing, Switch, record
from flowroute.routers import ArgmaxRouter, InputRouter, LearnedHalting, TopKRouter

from ..helpers import linears

WORLD = 2
STEPS = 3
WIDTH = 4


def around(router, branches, idle, **options):
    builder = FlowBuilder(nn.Linear(WIDTH, WIDTH)).input("to")
    builder.switch(router, branches, idle=idle, **options)
    if isinstance(router, InputRouter):
        builder.using("to")
    return builder.through(nn.Linear(WIDTH, 1)).build()


def plain(idle):
    return around(InputRouter("to"), linears(4), idle)


def nested(idle):
    inner = Switch(InputRouter("to"), linears(3), idle=idle)
    return around(InputRouter("to"), [*linears(2), inner], idle, per_row=["to"])


def without_parameters(idle):
    switch = Switch(InputRouter("to"), [nn.Tanh(), *linears(2)], idle=idle)
    return FlowBuilder(switch).input("to").using("to").build()


def top_k(idle):
    return around(TopKRouter(WIDTH, 12, k=2), linears(12), idle)


def stacked(idle):
    return around(InputRouter("to"), GroupedMLP(WIDTH, 3, 4, bias=True), idle)


def argmax(idle):
    return around(ArgmaxRouter(nn.Linear(WIDTH, 6)), linears(6), idle)


def private_input(idle):
    """Only branch 2 uses the encoder."""
    builder = FlowBuilder().fork(nn.Linear(WIDTH, WIDTH), name="memory").input("to")
    branches = [*linears(2), lambda x, memory: x * memory]
    builder.switch(InputRouter("to"), branches, per_row=["memory"], idle=idle)
    return builder.using("to", "memory").build()


def unused_parameter(idle):
    model = plain(idle)
    model.switch.branches[0].spare = nn.Parameter(torch.ones(WIDTH, WIDTH))
    return model


class Heads(nn.Module):
    def __init__(self, idle):
        super().__init__()
        heads = [nn.Linear(WIDTH, n) for n in (2, 3, 5)]
        self.switch = Switch(InputRouter("to"), heads, combine=False, idle=idle)

    def forward(self, x, to):
        return torch.cat([out.flatten() for _, out in self.switch(x, to=to).values()])


class Borrowed(nn.Module):
    """Branches that are a method and a closure, and so have no parameters that a switch can see."""

    def __init__(self, idle):
        super().__init__()
        self.a, self.b, self.c = linears(3)
        self.switch = Switch(
            InputRouter("to"), [self.first, lambda x: self.b(x), self.c], idle=idle
        )

    def first(self, x):
        return self.a(x)

    def forward(self, x, to):
        return self.switch(x, to=to)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.unused = nn.Bilinear(WIDTH, WIDTH, 2), nn.Bilinear(WIDTH, WIDTH, 2)

    def forward(self, x):
        return self.main(x, x), self.unused(x, x)


def unused_output(idle):
    switch = Switch(InputRouter("to"), [TwoHeads(), TwoHeads()], idle=idle)
    return FlowBuilder().through(switch, outputs=("y", "unused")).input("to").using("to").build()


def is_due(x, to):
    return x[:, -1] >= to


class Step(nn.Module):
    """A layer on all features but the last, which counts the steps."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return torch.cat([self.linear(x[:, :-1]).tanh(), x[:, -1:] + 1], dim=1)


def counted(layer):
    builder = FlowBuilder(nn.Linear(WIDTH, WIDTH)).through(nn.ZeroPad1d((0, 1))).input("to")
    return builder.through(layer).using("to").build()


def loop(idle):
    return counted(
        Loop(Step(), while_=lambda x, to: ~is_due(x, to), max_steps=4, per_row=["to"], idle=idle)
    )


def cascade(idle):
    stages, heads = ([Step() for _ in range(3)] for _ in range(2))
    return counted(Cascade(stages, heads, is_due, per_row=["to"], idle=idle))


def pondering(idle):
    builder = FlowBuilder().input("x").input("to")
    layer = nn.Linear(WIDTH, WIDTH)
    return builder.loop(layer, until=LearnedHalting(WIDTH), max_steps=5, idle=idle).build()


def rows(*index):
    return torch.tensor(index, dtype=torch.long)


# name: (the model for a given `idle`, each rank's routing). The ranks swap routings every step.
CASES = {
    "per row": (plain, [rows(0, 1, 0), rows(2, 1, 2, 2)]),
    "all rows agree": (plain, [rows(0, 0), rows(2, 2, 2)]),
    "whole batch": (plain, [0, 2]),
    "one rank uses every branch": (plain, [rows(0, 1, 2, 3), rows(1, 1)]),
    "a rank with no rows": (plain, [rows(), rows(2, 1)]),
    "a rank that keeps no slot": (plain, [Routing(rows(1, 1), keep=rows(0, 0) > 0), rows(2, 1)]),
    "nested": (nested, [rows(0, 1), rows(2, 2, 0)]),
    "a branch without parameters": (without_parameters, [rows(0, 0), rows(1, 2)]),
    "top-k": (top_k, [rows(0, 0), rows(0, 0, 0)]),
    "stacked experts": (stacked, [rows(), rows(2, 1)]),
    "argmax": (argmax, [rows(0, 0), rows(0, 0, 0)]),
    "an input of one branch": (private_input, [rows(0, 1), rows(2, 1)]),
    "a loop": (loop, [rows(0, 0), rows(1, 3, 0)]),
    "a cascade": (cascade, [rows(0, 0), rows(4, 3)]),
    "learned halting": (pondering, [rows(0), rows(0, 0, 0, 0, 0, 0)]),
    "uncombined": (Heads, [rows(0, 1), rows(2, 2)]),
    "methods and closures": (Borrowed, [rows(0, 2), rows(1, 2)]),
    "an unused output": (unused_output, [rows(0, 1), rows(1, 1)]),
    "an unused parameter": (unused_parameter, [rows(0, 1, 2, 3), rows(1, 2)]),
}


def ddp(model):
    return DistributedDataParallel(model)


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (WORLD,)))


def fsdp_units(model):
    """Each layer is a unit of its own, so that idle branches hold collectives."""
    for module in model.modules():
        if isinstance(module, (nn.Linear, TopKRouter, LearnedHalting, TwoHeads, GroupedMLP)):
            fsdp(module)
    return fsdp(model)


WRAPPERS = {wrap.__name__: wrap for wrap in (ddp, fsdp, fsdp_units)}
# DDP refuses a parameter that no input would use, with or without a switch.
ONLY_UNDER = {"an unused output": ["fsdp", "fsdp_units"], "an unused parameter": ["fsdp"]}
RUNS = [(case, wrapper) for case in CASES for wrapper in ONLY_UNDER.get(case, WRAPPERS)]


def batch(case, rank, step):
    to = CASES[case][1][(rank + step) % WORLD]
    n_rows = 3 if isinstance(to, int) else len(to.index if isinstance(to, Routing) else to)
    generator = torch.Generator().manual_seed(step * WORLD + rank)
    return torch.randn(n_rows, WIDTH, dtype=torch.float64, generator=generator), to


def train(case, ranks, idle, wrap=lambda model: model):
    """Every step's gradients, the last weights, and the record's paths."""
    torch.manual_seed(0)
    model = wrap(CASES[case][0](idle).double())
    # Decay tells a zero gradient from None. A head that no loss uses may have either.
    decay = 0 if case == "an unused output" else 0.1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=decay)
    history = []
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in ranks:
            with record(model) as rec:
                out = model(*batch(case, rank, step))
            ((out.square().sum() + rec.aux_loss) / len(ranks)).backward()
        history.append([whole(p, p.grad) for p in model.parameters()])
        optimizer.step()
    return history, [whole(p, p) for p in model.parameters()], list(rec)


def whole(parameter, tensor):
    tensor = torch.zeros_like(parameter) if tensor is None else tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def main(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=WORLD,
        timeout=datetime.timedelta(seconds=30),  # a hang is a failure
    )
    results = {}
    for case, wrapper in RUNS:
        print(f"rank {rank}: {case}, {wrapper}", flush=True)
        results[case, wrapper] = train(case, [rank], "auto", WRAPPERS[wrapper])
    results["skip"] = train("all rows agree", [rank], "skip", fsdp)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
