"""A record over all ranks: the figures and losses of one process that ran their joined batch.

The ranks' first calls of a switch count as one call, and so do their second. Its loss is the mean
of theirs by rows, where a loss that depends on the load was given the load of all ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import FlowError
from .ranks import sum_over_ranks
from .switch_record import SwitchRecord


class Sums:
    """Making one is a collective call. Reading it is not."""

    @torch.no_grad()
    def __init__(self, entries: Sequence[SwitchRecord], group: "dist.ProcessGroup") -> None:
        self._n_ranks = group.size()
        own: dict[Any, Tensor] = {}
        for entry in entries:
            path, calls = entry._path, entry._log.calls()
            own |= {(path, x): entry._own(x, calls) for x in ("kept", "asked", "entropy")}
            own[path, "trains"] = torch.tensor([entry._has_gradients()], device="cpu")
            for number, call in enumerate(entry._main_calls()):
                if hasattr(call.router, "losses"):
                    own[path, "load", number] = entry._load_for_losses(call)
        self._figures = sum_over_ranks(own, group)

        own = {}
        for entry in entries:
            for number, call in enumerate(entry._main_calls()):
                load = self._figures.get((entry._path, "load", number))
                for name, value, coefficient, size in entry._terms(call, weighted=False, load=load):
                    total = value.to(torch.promote_types(value.dtype, torch.float32)) * size
                    weighted = total * coefficient if coefficient else torch.zeros_like(total)
                    own[entry._path, name, number] = torch.stack([total, weighted, size.to(total)])
        # By path, name and call: the sum over the rows, that times the coefficient, and the rows
        self._losses: dict[str, dict[str, dict[int, list[float]]]] = {}
        for (path, name, number), sums in sum_over_ranks(own, group).items():
            self._losses.setdefault(path, {}).setdefault(name, {})[number] = sums.tolist()

    def figure(self, entry: SwitchRecord, name: str) -> Tensor:
        return self._figures[entry._path, name]

    def has_gradients(self, entry: SwitchRecord) -> bool:
        return bool(self.figure(entry, "trains"))

    def mean_losses(self, entry: SwitchRecord, *, weighted: bool) -> dict[str, Tensor]:
        """Each has the value of all ranks, and a gradient whose mean over the ranks is theirs."""
        by_name = self._losses.get(entry._path, {})
        shares: dict[str, Tensor] = {}
        for number, call in enumerate(entry._main_calls()):
            load = self._figures.get((entry._path, "load", number))
            for term in entry._terms(call, weighted=weighted, load=load):
                rows = max(by_name[term.name][number][2], 1)
                wide = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                share = wide * term.size * (self._n_ranks / rows)
                shares[term.name] = shares.get(term.name, 0) + share
        means = {}
        for name, calls in by_name.items():
            values = [(b if weighted else a) / rows for a, b, rows in calls.values() if rows]
            own = shares.get(name, torch.zeros((), device="cpu"))
            means[name] = (own - own.detach() + sum(values)) / max(len(values), 1)
        return means


class Pool:
    """Sums a record's entries when its block ends, so that one rank alone may read them."""

    def __init__(self, entries: Sequence[SwitchRecord], group: "dist.ProcessGroup") -> None:
        self.entries, self.group = entries, group
        self.sums: Sums | None = None
        for entry in entries:
            entry._pool = self

    def close(self) -> None:
        self.sums = self.so_far()

    def so_far(self) -> Sums:
        return self.sums or Sums(self.entries, self.group)

    def closed(self) -> Sums:
        if self.sums is None:
            raise FlowError(
                "A record with a `group` has the figures of all ranks once its block has ended. "
                "Read them after the block."
            )
        return self.sums
