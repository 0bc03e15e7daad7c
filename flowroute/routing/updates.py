"""`update_routers`: moving the routers by the load that they got."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._torch import unwrap
from ..errors import FlowError
from .figures import add
from .holders import Groups, holders_of
from .ranks import Ranks, is_distributed, process_group, sum_over_ranks
from .records import Record, paired


class Loads:
    """Each router's load since its last update. Adding to it reads nothing from the device."""

    def __init__(self) -> None:
        self._routers: dict[int, tuple[str, Any]] = {}  # by id, since switches may share one
        self._loads: dict[str, Tensor] = {}  # by the path of a router's first switch

    def add(self, switches: list[tuple[nn.Module, Any]]) -> None:
        for switch, entry in switches:
            router = unwrap(getattr(switch, "router", None))
            if not _follows_load(router):
                continue
            path, _ = self._routers.setdefault(id(router), (entry._path, router))
            if trained := entry._training_calls():
                load = entry._load(trained)
                self._loads[path] = add(self._loads[path], load) if path in self._loads else load

    @torch.no_grad()
    def update(self, groups_of: Callable[[str, Any], Groups]) -> None:
        """`groups_of(path, router)` gives the ranks whose load the router follows."""
        by_groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for path, router in self._routers.values():
            by_groups.setdefault(tuple(groups_of(path, router)), {})[path] = router
        for groups, routers in by_groups.items():
            loads = {path: self._loads[path] for path in routers if path in self._loads}
            for group in groups or [None]:
                loads = sum_over_ranks(loads, group)
            for path, router in routers.items():
                if hasattr(router, "_note_applied"):
                    router._note_applied("bias_rate")
                if path in loads:
                    router.update_from_load(loads[path].long())


def _follows_load(router: Any) -> bool:
    """A router with parameters that are all frozen stays as it is, its bias too."""
    if not hasattr(router, "update_from_load") or not getattr(router, "_follows_load", True):
        return False
    parameters = list(router.parameters()) if isinstance(router, nn.Module) else []
    return not parameters or any(parameter.requires_grad for parameter in parameters)


def update_routers(
    model: nn.Module, rec: Record, *more: Record, group: "Ranks | Literal['local']" = None
) -> None:
    """Move the routers' loss-free biases by the load in the records. Call it once per step.

    It calls `update_from_load(load)` on each router that has it, with the slots that asked for
    each branch in training mode, dropped ones included. Under gradient accumulation, pass the
    record of every micro-batch.

    The load is that of all ranks that hold the router under DDP or FSDP2, and each of them must
    make this call. A process `group`, here or in `record`, names the ranks instead. "local" is this
    rank alone. A frozen router is left as it is.

    >>> from flowroute import MoE, record
    >>> layer = MoE(8, 16, n_experts=2, k=1, bias_rate=0.5)
    >>> with record(layer) as rec:
    ...     _ = layer(torch.ones(4, 8))
    >>> update_routers(layer, rec)
    >>> sorted(layer.router.balance_bias.tolist())
    [-0.5, 0.5]
    """
    loads, records = Loads(), (rec, *more)
    ranks = None if isinstance(group, str) and group == "local" else process_group(group)
    for one in records:
        loads.add(paired(model, one))
        if group is None and one._pool is not None:
            ranks = one._pool.group
    if group is None and ranks is None and is_distributed() and dist.get_world_size() > 1:
        loads.update(_from_wrappers(model, records))
    else:
        loads.update(lambda *_: [] if ranks is None else [ranks])


def _from_wrappers(model: nn.Module, records: tuple[Record, ...]) -> Callable[[str, Any], Groups]:
    holders, switches = holders_of(model), {e._path: x for x, e in paired(model, records[0])}
    books = [entry._log.book for rec in records for entry in rec.values()]
    around_calls = [book.ddp_group for book in books if book.ddp_group is not None][:1]

    def groups_of(path: str, router: Any) -> Groups:
        holder = router if isinstance(router, nn.Module) else switches[path]
        if groups := holders.get(holder, around_calls):
            return groups
        raise FlowError(
            f"The router at {path!r} is under neither DDP nor FSDP2, so it is unknown which of the "
            f"{dist.get_world_size()} ranks hold it. Pass them as `group`, such as "
            "torch.distributed.group.WORLD, or pass group='local' if no other rank does."
        )

    return groups_of
