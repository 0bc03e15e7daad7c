"""`record`, and what a record is for: `replay` and `update_routers`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch import unwrap
from ..errors import FlowError, kind_of, suggest
from . import calls, replays
from .switch import Switch
from .switch_record import SwitchRecord

T = TypeVar("T")


class _UnknownPathError(FlowError, KeyError):
    """A `KeyError` too, as a mapping's `get` and `in` expect."""

    __str__ = FlowError.__str__


class Record(Mapping[str, SwitchRecord]):
    """A `SwitchRecord` for each switch of a model, by module path. The model's own path is ""."""

    def __init__(self, switches: dict[str, SwitchRecord]) -> None:
        self._switches = switches

    @property
    def aux_loss(self) -> Tensor:
        """Each loss times its coefficient, summed over the switches. Zero if there are none."""
        total = torch.zeros((), device="cpu")  # a CPU scalar adds to a tensor on any device
        switches = list(self._switches.values())
        for switch in [s for s in switches if s._has_gradients()] or switches:
            for term in switch._mean_losses(weighted=True).values():
                total = total.to(term.device) + term
        return total

    def __getitem__(self, path: str) -> SwitchRecord:
        if path not in self._switches:
            remedy = suggest(path, self._switches) if self._switches else "It holds no switch."
            raise _UnknownPathError(f"The model has no switch at {path!r}. {remedy}")
        return self._switches[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._switches)

    def __len__(self) -> int:
        return len(self._switches)

    def __repr__(self) -> str:
        return f"Record({self._switches})"


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Record]:
    """Record what the switches in `model` do, in this thread, until the block ends.

    Read the record inside the block or after it. Use one for each backward pass.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> with record(layer) as rec:
    ...     out = layer(torch.randn(16, 8))
    >>> int(rec[""].counts.sum())
    32
    >>> (out.square().mean() + rec.aux_loss).backward()
    """
    switches = _switches_in(model)
    logs: dict[nn.Module, calls.Log] = {switch: calls.Log() for switch in switches.values()}
    entries = {p: SwitchRecord(p, logs[s], _n_branches(s)) for p, s in switches.items()}
    with _opened(logs, calls.OPEN.records):
        yield Record(entries)


@contextlib.contextmanager
def replay(model: nn.Module, rec: Record) -> Iterator[None]:
    """Have each switch make the choices in `rec` again, call by call, weighted by today's scores.

    `model` may be another copy of the recorded one. With activation checkpointing, keep the
    backward pass inside the block.

    >>> from flowroute import MoE
    >>> layer, x = MoE(8, 16, n_experts=4, k=2), torch.randn(16, 8)
    >>> with record(layer) as before:
    ...     _ = layer(x)
    >>> layer.router.reset_parameters()
    >>> with replay(layer, before), record(layer) as after:
    ...     _ = layer(x)
    >>> torch.equal(after[""].routings[0].index, before[""].routings[0].index)
    True
    """
    tapes: dict[nn.Module, replays.Tape] = {
        switch: replays.Tape(entry._path, entry._log.calls())
        for switch, entry in _paired(model, rec)
    }
    with _opened(tapes, replays.OPEN):
        yield


@torch.no_grad()
def update_routers(model: nn.Module, rec: Record, *more: Record) -> None:
    """Move the routers' loss-free biases by the load in the records. Call it once per step.

    It calls `update_from_load(load)` on each router that has it, with the slots that asked for
    each branch in training mode, dropped ones included. Under gradient accumulation, pass the
    record of every micro-batch.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=2, k=1, bias_rate=0.5)
    >>> with record(layer) as rec:
    ...     _ = layer(torch.ones(4, 8))
    >>> update_routers(layer, rec)
    >>> sorted(layer.router.balance_bias.tolist())
    [-0.5, 0.5]
    """
    loads: dict[int, tuple[Any, Tensor]] = {}  # one update for a router that switches share
    for one in (rec, *more):
        for switch, entry in _paired(model, one):
            router, trained = unwrap(switch.router), entry._training_calls()
            if trained and hasattr(router, "update_from_load"):
                load = entry._count(trained, with_dropped=True)[:-1]
                loads[id(router)] = (router, load + loads.get(id(router), (router, 0))[1])
    for router, load in loads.values():
        router.update_from_load(load)


def _switches_in(model: nn.Module) -> dict[str, Switch]:
    return {path: m for path, m in calls.modules_by_path(model) if isinstance(m, Switch)}


def _n_branches(switch: Switch) -> int:
    return len(unwrap(switch.branches))


def _paired(model: nn.Module, rec: Record) -> list[tuple[Switch, SwitchRecord]]:
    if not isinstance(rec, Record):
        raise FlowError(f"The record is {kind_of(rec)}. Pass what `with record(model) as` gave.")
    switches = _switches_in(model)
    for path in [*switches, *rec]:
        if path not in switches or path not in rec:
            fault = f"only the {'model' if path in switches else 'record'} has a switch at {path!r}"
        elif _n_branches(switches[path]) != rec[path]._n_branches:
            fault = f"they differ in the number of branches at {path!r}"
        else:
            continue
        raise FlowError(f"The record is not of this model: {fault}. Pass the model that it is of.")
    return [(switch, rec[path]) for path, switch in switches.items()]


@contextlib.contextmanager
def _opened(item: T, among: list[T]) -> Iterator[None]:
    among.append(item)
    try:
        yield
    finally:
        among[:] = [other for other in among if other is not item]
