"""Edits, summaries and pictures of a flow of 1,000 nodes and of one ten times as long."""

import argparse
import functools
import statistics
from collections.abc import Callable, Mapping

import torch
from torch import nn

from flowroute import Flow, FlowBuilder, draw, summary

from .timing import describe, interleave, ratio

CPU = torch.device("cpu")
SIZES = (1_000, 10_000)

Job = tuple[list[Flow], Callable[[Flow], object]]  # a flow of each size, and what to time


def residual_chain(n_nodes: int, shape: tuple[None, int] | None = None) -> Flow:
    builder = FlowBuilder().input("x", shape=shape)
    for _ in range(n_nodes // 4):
        builder.through(nn.LayerNorm(8)).also(nn.Linear(8, 8)).through(nn.Tanh())
    return builder.build(check=False)


def swap_one(flow: Flow) -> None:
    """Under a new name each time, so that the code is new and has to be compiled."""
    (name,) = flow.graph.consumers("add")
    with flow.edit() as g:
        g.insert(f"tanh{hash(flow.code) & 0xFFFFFFF}", nn.Tanh(), after=name)
        g.remove(name, bypass=True)


def swap_a_quarter(flow: Flow) -> None:
    with flow.edit() as g:
        for name in flow.graph.find(nn.Tanh):
            g.insert(name[:-1] if name.endswith("'") else f"{name}'", nn.Tanh(), after=name)
            g.remove(name, bypass=True)


def print_scaling(jobs: Mapping[str, Job], rounds: int) -> None:
    print(describe(CPU), end="\n\n")
    print("| | 1,000 nodes | 10,000 nodes | ratio |\n| --- | --- | --- | --- |")
    for name, (flows, job) in jobs.items():
        runs = {str(n): functools.partial(job, flow) for n, flow in zip(SIZES, flows, strict=True)}
        times = interleave(runs, 0, CPU, fewest=rounds)
        cells = [f"{statistics.median(taken):.3g} s" for taken in times.values()]
        print(f"| {name} | {' | '.join(cells)} | {ratio(times, '10000', '1000'):.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    x = torch.randn(2, 8)
    plain = [residual_chain(n) for n in SIZES]
    declared = [residual_chain(n, (None, 8)) for n in SIZES]
    jobs: dict[str, Job] = {
        "Edit one node": (plain, swap_one),
        "Edit a quarter of the nodes": (plain, swap_a_quarter),
        "Edit one node, with declared shapes": (declared, swap_one),
        "Summary, printed": (plain, lambda flow: str(summary(flow, x))),
        "DOT": (plain, lambda flow: draw(flow).dot),
        "DOT, with shapes": (declared, lambda flow: draw(flow).dot),
    }
    print_scaling(jobs, rounds)


if __name__ == "__main__":
    main()
