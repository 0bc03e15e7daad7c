"""What a record tells of one switch."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._torch import unwrap
from ..errors import FlowError
from . import figures
from .calls import Call, Log, detached
from .choice import Key, Routing, real_rows
from .figures import Term

if TYPE_CHECKING:
    from .pool import Pool


class SwitchRecord:
    """What one switch did while a record was open. Padding counts nowhere."""

    def __init__(self, path: str, log: Log, keys: Sequence[Key]) -> None:
        self._path = path
        self._log = log
        self._keys = keys  # of the branches
        self._pool: Pool | None = None  # if the figures are those of all ranks

    @property
    def counts(self) -> Tensor:
        """Rows per branch over all calls, as int64 on the CPU. Dropped slots are left out."""
        return self._total("kept").long()

    @property
    def dropped(self) -> float:
        """The share of the slots that were dropped."""
        asked = int(self._total("asked").sum())
        return 1 - int(self.counts.sum()) / asked if asked else 0.0

    @property
    def imbalance(self) -> float:
        """The busiest branch's count over the mean: 1 if even, the number of branches at worst."""
        counts = self.counts.double()
        return float(counts.max() / counts.mean())

    @property
    def entropy(self) -> float:
        """The mean entropy of a row's scores, in nats. NaN if the router gives none."""
        entropy, rows = self._total("entropy")
        return float(entropy / rows)

    @property
    def routings(self) -> list[Routing]:
        """Each call's routing, detached. A whole-batch choice has an index of shape ()."""
        return [detached(call.routing) for call in self._log.calls()]

    @property
    def losses(self) -> dict[str, Tensor]:
        """The router's losses by name, without their coefficients, averaged over the calls."""
        if self._pool is not None:
            return self._pool.closed().mean_losses(self, weighted=False)
        return self._mean_losses(weighted=False)

    def _total(self, figure: str) -> Tensor:
        if self._pool is not None:
            return self._pool.closed().figure(self, figure)
        return self._own(figure, self._log.calls()).cpu()

    def _own(self, figure: str, calls: list[Call]) -> Tensor:
        """This rank's "kept" or "asked" slots, or its "entropy", on the device."""
        if figure == "entropy":
            return figures.entropy_and_rows(calls)
        counts = figures.slots_per_branch(calls, len(self._keys), with_dropped=figure == "asked")
        return counts if figure == "asked" else counts[:-1]

    def _load(self, calls: list[Call]) -> Tensor:
        """The slots that asked for each branch, which is what balancing evens out."""
        return self._own("asked", calls)[:-1]

    def _load_for_losses(self, call: Call) -> Tensor:
        """The same for a balance loss, which leaves a router's bias out."""
        if hasattr(call.router, "_for_balance"):
            call = call._replace(routing=call.router._for_balance(call.routing))
        return self._load([call])

    def _note_if_idle(self) -> None:
        """Tell a router that had no rows, as in an idle branch, that it had no loss to apply."""
        router = unwrap(self._log.switch._chooser())  # type: ignore[operator]
        had_rows = any(math.prod(call.row_shape) for call in self._log.calls())
        if hasattr(router, "_note_idle") and not had_rows:
            router._note_idle()

    def _n_rows(self) -> int:
        return sum(int(real_rows(call.routing, call.row_shape).sum()) for call in self._log.calls())

    def _training_calls(self) -> list[Call]:
        """The calls that train, or if none has gradients, those in training mode."""
        calls = [call for call in self._log.calls() if call.training]
        return [call for call in calls if call.has_gradients or call.is_cut] or calls

    def _main_calls(self) -> list[Call]:
        """An evaluation pass must not dilute the losses of the training passes beside it."""
        return self._training_calls() or self._log.calls()

    def _has_gradients(self) -> bool:
        return any(call.has_gradients or call.is_cut for call in self._log.calls())

    def _terms(self, call: Call, *, weighted: bool, load: Tensor | None = None) -> Iterator[Term]:
        for term in figures.loss_terms(call, self._path, load):
            if not weighted:
                yield term
            elif term.coefficient != 0:
                self._require_gradient(call, term.name)
                yield term._replace(value=term.value * term.coefficient)

    def _loss_sums(self, *, weighted: bool) -> dict[str, tuple[Tensor, Tensor]]:
        """By name: the sum over this rank's calls, and the number of them that had rows."""
        terms: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for call in self._main_calls():
            for term in self._terms(call, weighted=weighted):
                terms.setdefault(term.name, []).append((term.value, term.size > 0))
        columns = {name: zip(*pairs, strict=True) for name, pairs in terms.items()}
        return {
            name: (torch.stack(a).sum(), torch.stack(b).sum()) for name, (a, b) in columns.items()
        }

    def _mean_losses(self, *, weighted: bool) -> dict[str, Tensor]:
        sums = self._loss_sums(weighted=weighted)
        return {name: total / calls.clamp(min=1) for name, (total, calls) in sums.items()}

    def _require_gradient(self, call: Call, name: str) -> None:
        if call.is_cut and torch.is_grad_enabled():
            raise FlowError(
                f"Switch {self._path!r} ran with gradients off, as it does in a "
                f"reentrant checkpoint, which cuts its {name!r} loss from the gradient. Checkpoint "
                "with use_reentrant=False, and evaluate in .eval() mode."
            )

    def __repr__(self) -> str:
        is_open = self._pool is not None and self._pool.sums is None
        return f"{type(self).__name__}({'...' if is_open else f'counts={self.counts.tolist()}'})"
