"""The first values of a weight, whether it is whole or sharded."""

import math
from typing import Any

import torch
from torch import nn

from ._torch import is_dtensor


@torch.no_grad()
def like_linear_(weight: Any, fan_in: int) -> None:
    """Draw `weight` from the distribution that `nn.Linear` uses.

    Ranks usually share their seed, and on the CPU torch then gives every shard the same numbers:
    experts would start as copies. So each shard has a generator of its own.
    """
    bound, generator = 1 / math.sqrt(fan_in), None
    if is_dtensor(weight) and not weight.is_meta:
        mesh, shard = weight.device_mesh, 0
        for dim, placement in enumerate(weight.placements):
            if not placement.is_replicate():
                shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        weight, seed = weight.to_local(), int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(weight.device).manual_seed(seed + shard)
    nn.init.uniform_(weight, -bound, bound, generator=generator)
