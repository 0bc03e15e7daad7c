"""What a record tells of one switch."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import FlowError
from .calls import Call, Log, detached
from .choice import Key, Routing, read_slots, real_rows
from .dispatch import count_slots


class SwitchRecord:
    """What one switch did while a record was open. Padding counts nowhere."""

    def __init__(self, path: str, log: Log, keys: Sequence[Key]) -> None:
        self._path = path
        self._log = log
        self._keys = keys  # of the branches

    @property
    def counts(self) -> Tensor:
        """Rows per branch over all calls, as int64 on the CPU. Dropped slots are left out."""
        return self._count(self._log.calls(), with_dropped=False)[:-1]

    @property
    def dropped(self) -> float:
        """The share of the slots that were dropped."""
        asked = int(self._count(self._log.calls(), with_dropped=True).sum())
        return 1 - int(self.counts.sum()) / asked if asked else 0.0

    @property
    def imbalance(self) -> float:
        """The busiest branch's count over the mean: 1 if even, the number of branches at worst."""
        counts = self.counts.double()
        return float(counts.max() / counts.mean())

    @property
    def entropy(self) -> float:
        """The mean entropy of a row's scores, in nats. NaN if the router gives none."""
        entropies = [
            _entropies(c.routing) for c in self._log.calls() if c.routing.scores is not None
        ]
        return float(torch.cat(entropies).mean()) if entropies else math.nan

    @property
    def routings(self) -> list[Routing]:
        """Each call's routing, detached. A whole-batch choice has an index of shape ()."""
        return [detached(call.routing) for call in self._log.calls()]

    @property
    def losses(self) -> dict[str, Tensor]:
        """The router's losses by name, without their coefficients, averaged over the calls."""
        return self._mean_losses(weighted=False)

    def _count(self, calls: Iterable[Call], *, with_dropped: bool) -> Tensor:
        """Slots per branch, and last the dropped ones that name no branch."""
        n = len(self._keys)
        totals: dict[torch.device, Tensor] = {}
        for call in calls:
            routing = call.routing
            if with_dropped:
                routing = Routing(routing.index, valid=routing.valid)
            slots = read_slots(routing, call.row_shape, n)
            index = slots.index.long()
            counts = count_slots(index.masked_fill((index < 0) | (index > n), n), n + 1, slots.keep)
            totals[counts.device] = totals.get(counts.device, 0) + counts  # one read per device
        return sum((x.cpu() for x in totals.values()), torch.zeros(n + 1, device="cpu").long())

    def _n_rows(self) -> int:
        return sum(int(real_rows(call.routing, call.row_shape).sum()) for call in self._log.calls())

    def _training_calls(self) -> list[Call]:
        """The calls that train, or if none has gradients, those in training mode."""
        calls = [call for call in self._log.calls() if call.training]
        return [call for call in calls if call.has_gradients or call.is_cut] or calls

    def _mean_losses(self, *, weighted: bool) -> dict[str, Tensor]:
        terms: dict[str, list[tuple[Tensor, Tensor]]] = {}
        # An evaluation pass must not dilute the losses of the training passes beside it.
        for call in self._training_calls() or self._log.calls():
            for name, (value, coefficient) in self._losses_of(call).items():
                if weighted and coefficient == 0:
                    continue
                if weighted:
                    self._require_gradient(call, name)
                has_rows = real_rows(call.routing, call.row_shape).any().to(value.device)
                term = torch.where(has_rows, value * coefficient if weighted else value, 0)
                terms.setdefault(name, []).append((term, has_rows))
        means = {}
        for name, pairs in terms.items():
            total, calls = (torch.stack(column).sum() for column in zip(*pairs, strict=True))
            means[name] = total / calls.clamp(min=1)
        return means

    def _has_gradients(self) -> bool:
        return any(call.has_gradients or call.is_cut for call in self._log.calls())

    def _losses_of(self, call: Call) -> Mapping[str, tuple[Tensor, float]]:
        if not callable(getattr(call.router, "losses", None)) or not math.prod(call.row_shape):
            return {}
        losses = call.router.losses(call.routing)
        if not isinstance(losses, Mapping) or not all(map(_is_loss, losses.values())):
            raise FlowError(
                f"The router of switch {self._path!r} gave its losses in the wrong form. Return "
                "{name: (value, coefficient)} from `losses`, each value a float tensor of shape ()."
            )
        return losses

    def _require_gradient(self, call: Call, name: str) -> None:
        if call.is_cut and torch.is_grad_enabled():
            raise FlowError(
                f"Switch {self._path!r} ran with gradients off, as it does in a "
                f"reentrant checkpoint, which cuts its {name!r} loss from the gradient. Checkpoint "
                "with use_reentrant=False, and evaluate in .eval() mode."
            )

    def __repr__(self) -> str:
        return f"SwitchRecord(counts={self.counts.tolist()})"


def _is_loss(term: object) -> bool:
    if not isinstance(term, tuple) or len(term) != 2:
        return False
    return isinstance(term[0], Tensor) and term[0].ndim == 0 and term[0].is_floating_point()


def _entropies(routing: Routing) -> Tensor:
    assert routing.scores is not None
    real = real_rows(routing, tuple(routing.scores.shape[:-1]))
    scores = routing.scores.detach()[real].cpu().double()
    # Scores with a negative one among them can only be logits.
    shares = scores.softmax(-1) if (scores < 0).any() else scores / scores.sum(-1, keepdim=True)
    return torch.special.entr(shares.nan_to_num()).sum(-1)  # type: ignore[no-any-return]
