"""`update_routers`: moving the routers by the load that they got."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._modules import modules_by_path
from ...errors import FlowError
from ...interop.pytorch import is_distributed
from ...interop.wrappers import active_module, trains_only_adapters
from ..ranks import ProcessGroups, Ranks, device_of, holders_of, process_group, sum_over_ranks
from ..router_traits import traits_of
from .log import RecordedCall, first_with, routers_in
from .record import Record, paired
from .stats import Stats, add
from .stock import StandIn


class Loads:
    """Each router's load since its last update. Adding to it reads nothing from the device."""

    def __init__(self) -> None:
        self._routers: dict[int, tuple[str, Any]] = {}  # by id, with the path of its first place
        self._loads: dict[str, Tensor] = {}  # by that path
        self._device = torch.device("cpu")

    def add(self, model: nn.Module, rec: Record) -> None:
        """`rec` may be of a copy of the model."""
        switches = [
            (switch, stats) for switch, stats in paired(model, rec) if not stats.is_stepwise
        ]
        modules = dict(modules_by_path(model))
        if is_distributed():
            self._device = device_of(model)
        # Also the routers that had no call here, since they may have had one on another rank.
        for switch, stats in switches:
            if self._path_of(switch._deciding_part(), stats.path) is not None:
                traits_of(switch._deciding_part()).note_applied("bias_rate")
        for place in routers_in(modules).values():
            self._path_of(modules[place], place)
        for switch, stats in switches:
            for router, calls in _calls_by_router(stats):
                if router is None:
                    router = switch._deciding_part()
                elif isinstance(router, nn.Module) and router in rec._routers:
                    router = modules.get(rec._routers[router])
                if (path := self._path_of(router, stats.path)) is not None:
                    load = stats.load(calls)
                    self._loads[path] = (
                        add(self._loads[path], load) if path in self._loads else load
                    )

    def _path_of(self, wrapper: Any, path: str) -> str | None:
        """The key of a router's load, which is `path` for a new one. None if it follows none."""
        router = active_module(wrapper)
        if id(router) not in self._routers and not _follows_load(router, wrapper, path):
            return None
        return self._routers.setdefault(id(router), (path, router))[0]

    @torch.no_grad()
    def update(self, groups_of: Callable[[str, Any], ProcessGroups]) -> None:
        """`groups_of(path, router)` gives the ranks whose load the router follows."""
        by_groups: dict[tuple[Any, ...], dict[str, Any]] = {}
        for path, router in self._routers.values():
            by_groups.setdefault(tuple(groups_of(path, router)), {})[path] = router
        for groups, routers in by_groups.items():
            loads = {path: self._loads[path] for path in routers if path in self._loads}
            for group in groups or [None]:
                loads = sum_over_ranks(loads, group, self._device)
            for path, router in routers.items():
                if path in loads:
                    router.update_from_load(loads[path].long())
                    traits_of(router).note_applied("bias_rate")


def _calls_by_router(stats: Stats) -> list[tuple[Any, list[RecordedCall]]]:
    """The training calls, by the router whose load they are. None stands for the switch's own."""
    own, found = active_module(stats.module._deciding_part()), dict[int, Any]()
    for call in stats.training_calls():
        if call.router is not None:
            router = first_with("update_from_load", call.routing._routers or (own,))
            found.setdefault(id(router), (None if router is own else router, []))[1].append(call)
    return list(found.values())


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
        loads.add(model, one)
        require_own_routers(one)
        if group is None and one._reducer is not None:
            ranks = one._reducer.group
    if group is None and ranks is None and is_distributed() and dist.get_world_size() > 1:
        loads.update(_from_wrappers(model, records))
    else:
        loads.update(lambda *_: [] if ranks is None else [ranks])


def require_own_routers(rec: Record) -> None:
    if rec._modules and all(isinstance(stats.module, StandIn) for stats in rec._modules):
        raise FlowError(
            "The model's routers are those of transformers, which follow no load. To update their "
            "biases, call flowroute.hf.convert(model) first."
        )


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
