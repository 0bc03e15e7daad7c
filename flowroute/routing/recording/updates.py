"""`update_routers`: moving the routers by the load that they got."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._peft import active_module, trains_only_adapters
from ...errors import FlowError
from ..ranks import ProcessGroups, Ranks, holders_of, is_distributed, process_group, sum_over_ranks
from ..routed import Routed
from ..router_traits import traits_of
from .record import Record, paired
from .stats import Stats, add


class Loads:
    """Each router's load since its last update. Adding to it reads nothing from the device."""

    def __init__(self) -> None:
        self._routers: dict[int, tuple[str, Any]] = {}  # by id, since switches may share one
        self._loads: dict[str, Tensor] = {}  # by the path of a router's first switch

    def add(self, switches: list[tuple[Routed, Stats]]) -> None:
        for switch, stats in switches:
            router = active_module(switch.deciding_part())
            if stats.is_stepwise or not _follows_load(router, switch.deciding_part(), stats.path):
                continue
            path, _ = self._routers.setdefault(id(router), (stats.path, router))
            if trained := stats.training_calls():
                load = stats.load(trained)
                self._loads[path] = add(self._loads[path], load) if path in self._loads else load

    @torch.no_grad()
    def update(self, groups_of: Callable[[str, Any], ProcessGroups]) -> None:
        """`groups_of(path, router)` gives the ranks whose load the router follows."""
        by_groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for path, router in self._routers.values():
            by_groups.setdefault(tuple(groups_of(path, router)), {})[path] = router
        for groups, routers in by_groups.items():
            loads = {path: self._loads[path] for path in routers if path in self._loads}
            for group in groups or [None]:
                loads = sum_over_ranks(loads, group)
            for path, router in routers.items():
                traits_of(router).note_applied("bias_rate")
                if path in loads:
                    router.update_from_load(loads[path].long())


def _follows_load(router: Any, wrapper: Any, path: str) -> bool:
    """A router with parameters that are all frozen stays as it is, its bias too."""
    if not hasattr(router, "update_from_load") or not traits_of(router).follows_load():
        return False
    if not isinstance(router, nn.Module):
        return True
    if trains_only_adapters(wrapper):
        if traits_of(router).follows_load_under_adapter():
            raise FlowError(
                f"The router at {path!r} has an adapter, and a bias that follows the load. peft "
                "would save the adapter without that bias. List the router in `modules_to_save` "
                "in place of giving it an adapter, or set its bias_rate to 0."
            )
        return False
    parameters = list(router.parameters())
    return not parameters or any(parameter.requires_grad for parameter in parameters)


def update_routers(
    model: nn.Module, rec: Record, *more: Record, group: "Ranks | Literal['local']" = None
) -> None:
    """Move each router's balance bias toward an even load. Call it after each optimizer step.

    This calls `update_from_load(load)` on each router that has that method, unless the router is
    frozen. `load` counts the slots that chose each branch in training mode, dropped ones included.
    Under gradient accumulation, pass the record of every micro-batch.

    Under DDP or FSDP2, the load is summed over all ranks that hold the router, and each of those
    ranks must make this call. To name the ranks yourself, pass a process `group` here or to
    `record`. `group="local"` uses only this rank's load.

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
        if group is None and one._reducer is not None:
            ranks = one._reducer.group
    if group is None and ranks is None and is_distributed() and dist.get_world_size() > 1:
        loads.update(_from_wrappers(model, records))
    else:
        loads.update(lambda *_: [] if ranks is None else [ranks])


def _from_wrappers(
    model: nn.Module, records: tuple[Record, ...]
) -> Callable[[str, Any], ProcessGroups]:
    holders, switches = holders_of(model), {stats.path: x for x, stats in paired(model, records[0])}
    logs = [stats.log for rec in records for stats in rec._modules]
    around_calls = [log.ddp_group for log in logs if log.ddp_group is not None][:1]

    def groups_of(path: str, router: Any) -> ProcessGroups:
        holder = router if isinstance(router, nn.Module) else switches[path]
        if groups := holders.get(holder, around_calls):
            return groups
        raise FlowError(
            f"The router at {path!r} is under neither DDP nor FSDP2, so it is unknown which of the "
            f"{dist.get_world_size()} ranks hold it. Pass them as `group`, such as "
            "torch.distributed.group.WORLD, or pass group='local' if no other rank does."
        )

    return groups_of
