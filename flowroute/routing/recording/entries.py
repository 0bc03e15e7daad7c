"""What a record tells of one routed module: `SwitchRecord` and `LoopRecord`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...errors import FlowError
from ...interop.pytorch import children_of, drop_hooks, shallow_copy, tensor_tables
from .. import columns, streams
from ..choice import Routing
from .log import CallLog, RecordedCall, detached
from .nesting import Nesting
from .padding import Padding
from .stats import Figure, RankReducer, Stats, has_stock_losses, steps_of


class SwitchRecord:
    """What one switch did while a record was open. No figure includes padding."""

    def __init__(self, stats: Stats, reducer: RankReducer | None) -> None:
        self._stats = stats
        self._reducer = reducer  # if the figures are those of all ranks

    @property
    def counts(self) -> Tensor:
        """How many rows each branch ran on, over all calls, as int64 on the CPU."""
        return self._total("kept").to(torch.int64, copy=True)

    @property
    def dropped(self) -> float:
        """The share of the slots that the router dropped, from 0 to 1."""
        asked = int(self._total("asked").sum())
        return 1 - int(self.counts.sum()) / asked if asked else 0.0

    @property
    def imbalance(self) -> float:
        """The largest count divided by the mean count. It is 1 for an even load."""
        counts = self.counts.double()
        return float(counts.max() / counts.mean())

    @property
    def entropy(self) -> float:
        """The mean entropy of a row's scores, in nats. NaN if the router gives no scores."""
        entropy, rows = self._total("entropy")
        return float(entropy / rows)

    @property
    def routings(self) -> list[Routing]:
        """Each call's routing, detached. A choice for the whole batch has an index of shape ()."""
        return self._stats.per_call(_detached_routing)

    @property
    def losses(self) -> dict[str, Tensor]:
        """The router's losses by name, without their coefficients, averaged over the calls."""
        if self._reducer is not None:
            return self._reducer.closed().mean_losses(self._stats, weighted=False)
        return self._stats.mean_losses(weighted=False)

    if TYPE_CHECKING:  # a path does not tell a type checker whether it is that of a loop

        @property
        def steps(self) -> Tensor: ...

        @property
        def states(self) -> list[list[Any]]: ...

    def _total(self, figure: Figure) -> Tensor:
        if self._reducer is not None:
            return self._reducer.closed().figure(self._stats, figure)
        return self._stats.total(figure).cpu()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stats": without_weights([self._stats])[0][0]}

    def __repr__(self) -> str:
        is_open = self._reducer is not None and self._reducer.sums is None
        return f"{type(self).__name__}({'...' if is_open else f'counts={self.counts.tolist()}'})"


class LoopRecord(SwitchRecord):
    """What one loop or cascade did while a record was open.

    For a loop, `counts[n]` is how many rows took n steps. For a cascade, it is how many rows left
    at exit n.
    """

    @property
    def steps(self) -> Tensor:
        """How many steps each row took, or at which exit it left, as int64 on the CPU.

        The calls are concatenated. The result has the shape [*rows] if the calls differ only in
        their first dimension. Otherwise it is flat.
        """
        parts = self._stats.per_call(steps_of)
        if len({part.shape[1:] for part in parts}) != 1 or not parts[0].ndim:
            parts = [torch.zeros(0, dtype=torch.int64, device="cpu"), *map(torch.flatten, parts)]
        return torch.cat(parts)

    @property
    def dropped(self) -> float:
        return 0.0

    @property
    def states(self) -> list[list[Any]]:
        """For each call, the stream after each step. A row that has left keeps its last value."""
        stats = self._stats
        if not stats.log.wants_states or stats.module._control_flow != "loop":
            raise FlowError(
                f"The record has no states for {stats.path!r}. A Loop gives them to "
                "record(model, states=True), and a Cascade has all_exits=True."
            )
        return [_states_of(call) for call in stats.calls()]


def stats_of(entry: SwitchRecord) -> Stats:
    """This rank's figures behind an entry, for the rest of the package."""
    return entry._stats


def _detached_routing(call: RecordedCall) -> Routing:
    return dataclasses.replace(detached(call.routing), _routers=())


def _states_of(call: RecordedCall) -> list[Any]:
    full: list[Any] = []
    for rows, state in call.states:
        if rows is not None:
            (leaves, structure), n_rows = streams.flatten(state), math.prod(call.row_shape)
            earlier = streams.leaves_like(structure, full[-1]) or [None] * len(leaves)
            pairs = zip(earlier, leaves, strict=True)
            state = streams.unflatten([_updated(a, rows, b, n_rows) for a, b in pairs], structure)
        full.append(state)
    return [streams.restore_row_dims(state, call.row_shape) for state in full[1:]]


def _updated(earlier: Any, rows: Tensor, later: Any, n: int) -> Any:
    if later is None:
        return None
    if not isinstance(later, Tensor):
        places = torch.arange(n).index_copy(0, rows.cpu(), n + torch.arange(len(rows)))
        return columns.taken(columns.joined([earlier, later]), places.tolist())
    if earlier is None or earlier.shape[1:] != later.shape[1:]:
        earlier = later.new_zeros((n, *later.shape[1:]))
    dtype = torch.promote_types(earlier.dtype, later.dtype)
    return earlier.to(dtype).index_copy(0, rows.to(later.device), later.to(dtype))


def without_weights(switches: list[Stats]) -> tuple[list[Stats], Nesting]:
    """The same calls. A user's router stays whole if it has `losses`, which may read anything."""
    copies: dict[int, Any] = {}
    modules = {x.path: _weightless(x.module, copies) for x in switches}
    log = CallLog(modules.values(), any(x.log.wants_states for x in switches))
    nesting, stats = Nesting(modules, log), []
    for old, (path, module) in zip(switches, modules.items(), strict=True):
        log.calls[module] += [
            x._replace(router=_weightless(x.router, copies)) if has_stock_losses(x.router) else x
            for x in old.calls()
        ]
        log.chose_by_row |= {module} if old.module in old.log.chose_by_row else set()
        padding = old.padding and Padding(old.padding.mask, path, module, nesting)
        stats.append(Stats(path, module, log, padding))
    return stats, nesting


def _weightless(module: Any, copies: dict[int, Any]) -> Any:
    """Its tensors are on the meta device. Its functions go, since a method brings its model."""
    if not isinstance(module, nn.Module):
        return None if module is None else nn.Identity()
    if id(module) not in copies:
        copy = copies[id(module)] = shallow_copy(module)
        vars(copy).update({name: nn.Identity() for name, x in vars(copy).items() if callable(x)})
        drop_hooks(copy)
        for name in ("_upstream", "_calibrated", "_mixture"):  # which hold weights too
            vars(copy).pop(name, None)
        for table in tensor_tables(copy):
            for name, x in table.items():
                if x is not None and not nn.parameter.is_lazy(x):
                    table[name] = torch.empty(x.shape, dtype=x.dtype, device="meta")
        children_of(copy).update({k: _weightless(x, copies) for k, x in children_of(copy).items()})
    return copies[id(module)]
