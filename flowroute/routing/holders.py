"""Which ranks hold a copy of a router, as far as DDP and FSDP2 tell."""

from typing import Any

import torch.distributed as dist
from torch import nn

from .._torch import children_of, fsdp_shards, is_dtensor, is_fsdp_unit

Groups = list["dist.ProcessGroup"]  # a sum over each in turn is a sum over all the holders


def holders_of(model: nn.Module) -> dict[nn.Module, Groups]:
    """By module, from the nearest wrapper around it. One that nothing wraps is left out."""
    found: dict[nn.Module, Groups] = {}
    seen: set[nn.Module] = set()
    stack: list[tuple[nn.Module, Groups]] = [(model, [])]
    while stack:
        module, groups = stack.pop()
        if module is None or module in seen:
            continue
        seen.add(module)
        if groups := _own_groups(module) or groups:
            found[module] = groups
        stack += [(child, groups) for child in children_of(module).values()]
    return found


def _own_groups(module: Any) -> Groups:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [module.process_group]
    weights: list[Any] = []
    if is_fsdp_unit(module):
        weights = [shard for _, _, shard in fsdp_shards(module)]
    elif hasattr(module, "update_from_load"):  # its unit may be outside of the model that we got
        weights = list(module.parameters())
    meshes = [weight.device_mesh for weight in weights if is_dtensor(weight)]
    return meshes[0].get_all_groups() if meshes else []
