"""How much of a product one program takes on.

The sizes are fixed, since autotuning would wait for the device and could change the order of sums
between runs. They follow from each GPU's shared memory and registers, and have not been timed.
"""

from typing import NamedTuple

import torch

# Up to this depth, storing a tile takes about as long as computing it.
_SHALLOW = 1024


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int  # of one step along the dimension that is summed over
    warps: int
    stages: int  # of the loop's pipeline, if the shared memory has room for them


WIDE = Tile(128, 256, 64, 8, 4)  # takes 192 KiB of shared memory
# Fits the 99 KiB of the smallest GPUs. Hopper has room for two of these on each multiprocessor,
# so that one can multiply while the other stores.
SQUARE = Tile(128, 128, 64, 8, 3)
FLOAT32 = Tile(64, 64, 32, 4, 3)


def choose(columns: int, depth: int, like: torch.Tensor) -> Tile:
    """The tile for a product of `columns` columns, each a sum of about `depth` terms."""
    if like.dtype == torch.float32:
        return FLOAT32
    return WIDE if is_hopper(like.device) and columns > 128 and depth > _SHALLOW else SQUARE


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def shared_memory(device: torch.device) -> int:
    """The most bytes that one program may ask for."""
    return int(torch.cuda.get_device_properties(device).shared_memory_per_block_optin)  # type: ignore[attr-defined]
