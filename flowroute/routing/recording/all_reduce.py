"""A record over all ranks: the figures and losses of one process that ran their joined batch.

The ranks' first calls of a switch count as one call, and so do their second. Its loss is the mean
of theirs by rows, where a loss that depends on the load was given the load of all ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...errors import FlowError
from ..ranks import sum_over_ranks
from ..router_traits import traits_of
from .stats import Figure, Stats

_FIGURES: tuple[Figure, ...] = ("kept", "asked", "entropy")


class RankSums:
    """The sums over all ranks. Making one is a collective call. Reading it is not."""

    @torch.no_grad()
    def __init__(
        self, modules: Sequence[Stats], group: "dist.ProcessGroup", device: torch.device
    ) -> None:
        self._n_ranks = group.size()
        own: dict[Any, Tensor] = {}
        for stats in modules:
            path = stats.path
            own |= {(path, figure): stats.total(figure) for figure in _FIGURES}
            own[path, "trains"] = torch.tensor([stats.has_gradients()], device="cpu")
            for number, call in enumerate(stats.main_calls()):
                if hasattr(call.router, "losses"):
                    counted = traits_of(call.router).for_balance(call.routing)
                    own[path, "load", number] = stats.load([call._replace(routing=counted)])
        self._figures = sum_over_ranks(own, group, device)

        own = {}
        for stats in modules:
            for number, call in enumerate(stats.main_calls()):
                load = self._figures.get((stats.path, "load", number))
                for name, value, coefficient, size in stats.terms(call, weighted=False, load=load):
                    total = value.to(torch.promote_types(value.dtype, torch.float32)) * size
                    weighted = total * coefficient if coefficient else torch.zeros_like(total)
                    own[stats.path, name, number] = torch.stack([total, weighted, size.to(total)])
        # By path, name and call: the sum over the rows, that times the coefficient, and the rows
        self._losses: dict[str, dict[str, dict[int, list[float]]]] = {}
        for (path, name, number), sums in sum_over_ranks(own, group, device).items():
            self._losses.setdefault(path, {}).setdefault(name, {})[number] = sums.tolist()

    def figure(self, stats: Stats, name: str) -> Tensor:
        return self._figures[stats.path, name]

    def has_gradients(self, stats: Stats) -> bool:
        return bool(self.figure(stats, "trains"))

    def mean_losses(self, stats: Stats, *, weighted: bool) -> dict[str, Tensor]:
        """Each has the value of all ranks, and a gradient whose mean over the ranks is theirs."""
        by_name = self._losses.get(stats.path, {})
        shares: dict[str, Tensor] = {}
        for number, call in enumerate(stats.main_calls()):
            load = self._figures.get((stats.path, "load", number))
            for term in stats.terms(call, weighted=weighted, load=load):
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


class RankReducer:
    """Sums a record's figures when its block ends, so that one rank alone may read them."""

    def __init__(
        self, modules: Sequence[Stats], group: "dist.ProcessGroup", device: torch.device
    ) -> None:
        self.modules, self.group, self.device = modules, group, device
        self.sums: RankSums | None = None

    def close(self) -> None:
        self.sums = self.so_far()

    def so_far(self) -> RankSums:
        return self.sums or RankSums(self.modules, self.group, self.device)

    def closed(self) -> RankSums:
        if self.sums is None:
            raise FlowError(
                "A record with a `group` has the figures of all ranks once its block has ended. "
                "Read them after the block."
            )
        return self.sums
