"""Models whose ranks choose different branches. Each takes a batch and a routing, `to`."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from flowroute import (
    Cascade,
    FlowBuilder,
    GroupedMLP,
    Loop,
    MixtureOfDepths,
    MoE,
    Routing,
    SoftMoE,
    Switch,
)
from flowroute.routers import ArgmaxRouter, InputRouter, LearnedHalting, TopKRouter

from ..helpers import linears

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
    """Three rows have six slots, so each rank has an idle branch."""
    return around(TopKRouter(WIDTH, 7, k=2), linears(7), idle)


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


def layers(*modules):
    """A model that ignores `to`."""
    builder = FlowBuilder(nn.Linear(WIDTH, WIDTH)).input("to")
    for module in modules:
        builder.through(module)
    return builder.through(nn.Linear(WIDTH, 1)).build()


def moe(**options):
    return MoE(WIDTH, 3, 8, k=2, balance_coef=0.5, **options)


def mixtures(idle):
    return layers(moe(z_coef=0.1, shared=1), moe(score="sigmoid", bias_rate=0.05, bias=True))


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant=False):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x, to):
        return checkpoint(self.inner, x, to, use_reentrant=self.reentrant)


def checkpointed(build):
    return lambda idle: Checkpointed(build(idle))


def last_in_a_checkpoint(idle, reentrant=False):
    inner = FlowBuilder(Switch(InputRouter("to"), GroupedMLP(WIDTH, 3, 4), idle=idle))
    region = Checkpointed(inner.input("to").using("to").build(), reentrant)
    return FlowBuilder(nn.Linear(WIDTH, WIDTH)).input("to").through(region).using("to").build()


def reentrant(idle):
    return last_in_a_checkpoint(idle, reentrant=True)


def experts_first(idle):
    """Nothing before the experts has a gradient."""
    switch = Switch(InputRouter("to"), GroupedMLP(WIDTH, 3, 4), idle=idle)
    return FlowBuilder(switch).input("to").using("to").through(nn.Linear(WIDTH, 1)).build()


def own_activation(idle):
    return around(InputRouter("to"), GroupedMLP(WIDTH, 3, 4, activation=nn.PReLU()), idle)


def frozen_experts(idle):
    return layers(Switch(TopKRouter(WIDTH, 4, 2), GroupedMLP(WIDTH, 3, 4).requires_grad_(False)))


def tied_experts(idle):
    first, second = moe(), moe()
    second.branches.down_proj = first.branches.down_proj
    return layers(first, second)


def mixture_in_a_branch(idle):
    return around(InputRouter("to"), [*linears(2), moe(bias_rate=0.05)], idle)


def mixture_in_a_loop(idle):
    body = Step()
    body.linear = moe(bias_rate=0.05)
    return counted(
        Loop(body, while_=lambda x, to: ~is_due(x, to), max_steps=4, per_row=["to"], idle=idle)
    )


def sequences(*modules):
    """Each row becomes three tokens."""
    spread = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.Unflatten(1, (3, WIDTH)))
    return layers(spread, *modules)


def by_sequence(idle):
    return sequences(moe(balance="sequence"))


def soft_and_deep(idle):
    return sequences(SoftMoE(WIDTH, GroupedMLP(WIDTH, 3, 4)), MixtureOfDepths(WIDTH, moe(), 0.5))


class Scored(nn.Module):
    """A user's router that learns from its loss alone."""

    def __init__(self):
        super().__init__()
        self.scorer = nn.Linear(WIDTH, 3)

    def forward(self, x):
        scores = self.scorer(x).softmax(-1)
        return Routing(scores.argmax(-1), scores=scores)

    def losses(self, routing):
        return {"doubt": (torch.special.entr(routing.scores).sum(-1).mean(), 0.3)}


def own_router(idle):
    return around(Scored(), linears(3), idle)


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(total := x.clone())
        return total

    @staticmethod
    def backward(ctx, grad):
        return AllReduce.apply(grad)


class Centre(nn.Module):
    """Subtracts the mean of all ranks' rows, with a collective in both passes."""

    def forward(self, x):
        sums = torch.cat([x.sum(0), x.new_tensor([len(x)])])
        sums = AllReduce.apply(sums) if dist.is_initialized() else sums
        return (x - sums[:-1] / sums[-1].clamp(min=1)).tanh()


class SyncCentre(Centre, nn.SyncBatchNorm):
    """To a switch it is a `SyncBatchNorm`, which itself refuses the CPU."""

    def __init__(self, width):
        super().__init__(width, affine=False, track_running_stats=False)


def own_collectives(idle):
    """The gradients of branch 0 come after a collective, and so must its zeros."""
    inner = Switch(lambda x: 0, [Centre(), Centre()], idle="run")
    branches = [nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Tanh(), inner), nn.Linear(WIDTH, WIDTH)]
    return around(InputRouter("to"), branches, idle)


def normed(norm):
    def build(idle):
        return around(InputRouter("to"), [nn.Sequential(x, norm(WIDTH)) for x in linears(3)], idle)

    return build


def rows(*index):
    return torch.tensor(index, dtype=torch.long)


def slots(*index):
    index = torch.tensor(index)
    return Routing(index, index / 7 + 0.5, keep=index >= 0)


# name: (the model for a given `idle`, a routing for each rank). The ranks pass them on every step.
SWITCHES = {
    "per row": (plain, [rows(0, 1, 0), rows(2, 1, 2, 2)]),
    "all rows agree": (plain, [rows(0, 0), rows(2, 2, 2)]),
    "whole batch": (plain, [0, 2]),
    "one rank uses every branch": (plain, [rows(0, 1, 2, 3), rows(1, 1)]),
    "a rank with no rows": (plain, [rows(), rows(2, 1)]),
    "a rank that keeps no slot": (plain, [Routing(rows(1, 1), keep=rows(0, 0) > 0), rows(2, 1)]),
    "nested": (nested, [rows(0, 1), rows(2, 2, 0)]),
    "a branch without parameters": (without_parameters, [rows(0, 0), rows(1, 2)]),
    "top-k": (top_k, [rows(0, 0), rows(0, 0, 0)]),
    "argmax": (argmax, [rows(0, 0), rows(0, 0, 0)]),
    "a router with only a loss": (own_router, [rows(), rows(0, 0, 0)]),
    "an input of one branch": (private_input, [rows(0, 1), rows(2, 1)]),
    "a loop": (loop, [rows(0, 0), rows(1, 3, 0)]),
    "a loop with no rows": (loop, [rows(), rows(1, 3, 0)]),
    "a cascade": (cascade, [rows(0, 0), rows(4, 3)]),
    "learned halting": (pondering, [rows(0), rows(0, 0, 0, 0, 0, 0)]),
    "uncombined": (Heads, [rows(0, 1), rows(2, 2)]),
    "methods and closures": (Borrowed, [rows(0, 2), rows(1, 2)]),
    "an unused output": (unused_output, [rows(0, 1), rows(1, 1)]),
    "an unused parameter": (unused_parameter, [rows(0, 1, 2, 3), rows(1, 2)]),
    "a checkpoint": (checkpointed(nested), [rows(0, 1), rows(2, 2, 0)]),
    "a checkpoint of a loop": (checkpointed(loop), [rows(0, 0), rows(1, 3, 0)]),
    "collectives of the user's": (own_collectives, [rows(1, 2, 1), rows(0, 1, 0), rows(0, 2)]),
    "like SyncBatchNorm": (normed(SyncCentre), [rows(0, 0, 1), rows(1, 1)]),
    "SyncBatchNorm": (normed(nn.SyncBatchNorm), [rows(0, 0, 1, 0), rows(1, 1, 2, 2, 2)]),
}
EXPERTS = {
    "a rank that sends no rows": (stacked, [rows(), rows(2, 1), rows(3, 3, 0)]),
    "a rank that gets no rows": (stacked, [rows(0, 1, 0), rows(1), rows(0, 0)]),
    "no rows on any rank": (stacked, [rows(), rows()]),
    "all rows cross over": (stacked, [rows(2, 3, 3), rows(0, 1)]),
    "one expert for the whole batch": (stacked, [3, 0]),
    "ranks with different k": (stacked, [slots([0, 3, 1], [2, -1, 2], [-1, -1, -1]), rows(1, 2)]),
    "mixtures": (mixtures, [rows(*[0] * 7), rows(0, 0), rows()]),
    "mixtures in a checkpoint": (checkpointed(mixtures), [rows(*[0] * 7), rows()]),
    "experts last in a checkpoint": (last_in_a_checkpoint, [rows(0, 1), rows()]),
    "a reentrant checkpoint": (reentrant, [rows(0, 1), rows(), rows(3)]),
    "experts first": (experts_first, [rows(0, 1), rows(1)]),
    "an activation that learns": (own_activation, [rows(0, 1), rows(1)]),
    "frozen experts": (frozen_experts, [rows(0, 0, 0), rows()]),
    "tied experts": (tied_experts, [rows(0, 0, 0), rows(0)]),
    "a mixture in an idle branch": (mixture_in_a_branch, [rows(0, 1), rows(2, 2, 0, 2)]),
    "a mixture in a loop": (mixture_in_a_loop, [rows(0, 0), rows(1, 3, 0, 2), rows(1)]),
    "balance by sequence": (by_sequence, [rows(0), rows(0, 0, 0)]),
    "soft mixture and depths": (soft_and_deep, [rows(0), rows(0, 0, 0)]),
}
CASES = SWITCHES | EXPERTS
