"""`update_routers`: moving the routers by the load that they got."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch import is_fsdp_managed, unwrap
from .figures import add
from .ranks import Ranks, process_group, sum_over_ranks
from .records import Record, paired


class Loads:
    """Each router's load since its last update. Adding to it reads nothing from the device."""

    def __init__(self) -> None:
        self._routers: dict[int, tuple[str, Any]] = {}  # by id, since switches may share one
        self._loads: dict[str, Tensor] = {}  # by the path of a router's first switch

    def add(self, switches: list[tuple[nn.Module, Any]]) -> None:
        for switch, entry in switches:
            router = unwrap(getattr(switch, "router", None))
            if not hasattr(router, "update_from_load"):
                continue
            path, _ = self._routers.setdefault(id(router), (entry._path, router))
            if trained := entry._training_calls():
                load = entry._load(trained)
                self._loads[path] = add(self._loads[path], load) if path in self._loads else load

    @torch.no_grad()
    def update(self, group: "dist.ProcessGroup | None") -> None:
        loads = sum_over_ranks(self._loads, group) if self._routers else {}
        for path, router in self._routers.values():
            if path not in loads:
                continue
            router.update_from_load(loads[path].long())
            if group is None and is_fsdp_managed(router) and getattr(router, "bias_rate", None):
                warnings.warn(
                    "Under FSDP, a router that is updated from one rank's load gets another bias "
                    "on every rank, and a checkpoint keeps only one. Pass "
                    "group=torch.distributed.group.WORLD to update_routers.",
                    stacklevel=4,
                )


def update_routers(model: nn.Module, rec: Record, *more: Record, group: Ranks = None) -> None:
    """Move the routers' loss-free biases by the load in the records. Call it once per step.

    It calls `update_from_load(load)` on each router that has it, with the slots that asked for
    each branch in training mode, dropped ones included. Under gradient accumulation, pass the
    record of every micro-batch.

    With a process `group`, here or in `record`, the load is that of all its ranks. Each of them
    must then make this call.

    >>> from flowroute import MoE, record
    >>> layer = MoE(8, 16, n_experts=2, k=1, bias_rate=0.5)
    >>> with record(layer) as rec:
    ...     _ = layer(torch.ones(4, 8))
    >>> update_routers(layer, rec)
    >>> sorted(layer.router.balance_bias.tolist())
    [-0.5, 0.5]
    """
    loads, ranks = Loads(), process_group(group)
    for one in (rec, *more):
        loads.add(paired(model, one))
        if ranks is None and one._pool is not None:
            ranks = one._pool.group
    loads.update(ranks)
