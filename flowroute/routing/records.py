"""`record` and `replay`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks import opened
from .._paths import modules_by_path
from ..errors import FlowError, MissingKeyError, kind_of, require_number, suggest
from . import calls, replays
from .attach import attach
from .choice import Key
from .loop import Loop
from .loop_record import LoopRecord
from .options import keys_of
from .pool import Pool
from .ranks import Ranks, process_group
from .stepwise import Stepwise
from .switch import Switch
from .switch_record import SwitchRecord


class Record(Mapping[str, Any]):
    """A `SwitchRecord` or a `LoopRecord` by module path. The model's own path is ""."""

    def __init__(self, switches: dict[str, SwitchRecord], pool: Pool | None = None) -> None:
        self._switches = switches
        self._pool = pool

    @property
    def aux_loss(self) -> Tensor:
        """Each loss times its coefficient, summed over the switches. Zero if there are none."""
        has_gradients: Any = SwitchRecord._has_gradients
        mean_losses: Any = SwitchRecord._mean_losses
        if self._pool is not None:
            sums = self._pool.so_far()
            has_gradients, mean_losses = sums.has_gradients, sums.mean_losses
        total = torch.zeros((), device="cpu")  # a CPU scalar adds to a tensor on any device
        switches = list(self._switches.values())
        if torch.is_grad_enabled() and any(s._has_gradients() for s in switches):
            for switch in switches:
                switch._note_if_idle()
        for switch in [s for s in switches if has_gradients(s)] or switches:
            for term in mean_losses(switch, weighted=True).values():
                total = (total if term.is_cpu else total.to(term.device)) + term
        return total

    def attach_aux_loss(self, output: Any, *, scale: float) -> Any:
        """A copy of `output` whose backward pass also applies `scale * aux_loss`.

        It is for a stage of a pipeline, whose schedule runs the backward pass. `scale` is whatever
        multiplies your own loss before that pass: 1 under `torch.distributed.pipelining`, times
        `scaler.get_scale()` with a `GradScaler`.

        >>> from flowroute import MoE
        >>> layer = MoE(8, 16, n_experts=4, balance_coef=0.1)
        >>> with record(layer) as rec:
        ...     out = layer(torch.randn(16, 8))
        >>> rec.attach_aux_loss(out, scale=1.0).square().mean().backward()
        """
        return attach(self.aux_loss * require_number(scale, "scale"), output)

    def __getitem__(self, path: str) -> Any:
        if path not in self._switches:
            remedy = suggest(path, self._switches) if self._switches else "It holds no switch."
            raise MissingKeyError(f"The model has no switch at {path!r}. {remedy}")
        return self._switches[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._switches)

    def __len__(self) -> int:
        return len(self._switches)

    def __repr__(self) -> str:
        return f"Record({self._switches})"


@contextlib.contextmanager
def record(model: nn.Module, *, states: bool = False, group: Ranks = None) -> Iterator[Record]:
    """Record what the switches, loops and cascades in `model` do in this block and this thread.

    Read the record inside the block or after it. Use one for each backward pass. With `states`, it
    also keeps the stream after each step of a loop.

    With a process `group`, such as `torch.distributed.group.WORLD`, the figures and losses are
    those of the ranks' joined batch. Every rank of the group must then open the record.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> with record(layer) as rec:
    ...     out = layer(torch.randn(16, 8))
    >>> int(rec[""].counts.sum())
    32
    >>> (out.square().mean() + rec.aux_loss).backward()
    """
    switches = _switches_in(model)
    book = calls.Book(switches.values(), states)
    entries = {path: _entry(path, calls.Log(book, switch)) for path, switch in switches.items()}
    ranks = process_group(group)
    pool = None if ranks is None else Pool(list(entries.values()), ranks)
    with opened(book, calls.OPEN.records):
        yield Record(entries, pool)
    if pool is not None:
        pool.close()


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
        switch: replays.Tape(
            entry._path, entry._log.calls(), getattr(type(entry._log.switch), "run", None)
        )
        for switch, entry in paired(model, rec)
    }
    with replays.playing(tapes):
        yield


def _switches_in(model: nn.Module) -> dict[str, nn.Module]:
    return {p: m for p, m in modules_by_path(model) if isinstance(m, (Switch, Stepwise))}


def _entry(path: str, log: calls.Log) -> SwitchRecord:
    switch = log.switch
    if isinstance(switch, Switch):
        return SwitchRecord(path, log, _keys_of(switch))
    return LoopRecord(path, log, _keys_of(switch), is_loop=isinstance(switch, Loop))


def _keys_of(switch: Any) -> Sequence[Key]:
    return keys_of(switch.branches) if isinstance(switch, Switch) else range(switch._n_exits())


def paired(model: nn.Module, rec: Record) -> list[tuple[nn.Module, SwitchRecord]]:
    if not isinstance(rec, Record):
        raise FlowError(f"The record is {kind_of(rec)}. Pass what `with record(model) as` gave.")
    switches = _switches_in(model)
    for path in [*switches, *rec]:
        if path not in switches or path not in rec:
            fault = f"only the {'model' if path in switches else 'record'} has a switch at {path!r}"
        elif len(_keys_of(switches[path])) != len(rec[path]._keys):
            fault = f"they differ in the number of branches at {path!r}"
        else:
            continue
        raise FlowError(f"The record is not of this model: {fault}. Pass the model that it is of.")
    return [(switch, rec[path]) for path, switch in switches.items()]
