"""Matching and rewriting in a flow of 1,000 nodes and in one ten times as long."""

import argparse
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flowroute import Flow
from flowroute import patterns as P

from .flow import chain
from .graph import SIZES, print_scaling, residual_chain

TANH = P.op(nn.Tanh)


@P.graph
def block(x: Any) -> Any:
    normed = P.op(nn.LayerNorm)(x)
    return TANH(P.op(torch.add, commutative=True)(normed, P.op(nn.Linear)(normed)))


def rewrite_blocks(flow: Flow) -> int:
    return P.rewrite(copy.copy(flow), block, lambda match: nn.Identity())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    blocks = [residual_chain(n) for n in SIZES]
    uniform = [chain([nn.Tanh() for _ in range(n)]) for n in SIZES]

    def finding(pattern: Any) -> Callable[[Flow], object]:
        return functools.partial(P.find, pattern=pattern)

    nested = P.repeat(P.repeat(TANH))
    jobs = {
        "Find residual blocks": (blocks, finding(block)),
        "Find a repeat of a repeat of blocks": (blocks, finding(P.repeat(P.repeat(block)))),
        "Find a repeat of a repeat of one op": (uniform, finding(nested)),
        "The same, failing at the far end": (uniform, finding(P.seq(P.op(nn.ReLU), nested))),
        "Rewrite every block": (blocks, rewrite_blocks),
    }
    print_scaling(jobs, parser.parse_args().rounds)


if __name__ == "__main__":
    main()
