"""The base of the routers that learn, and have a balance loss."""

import dataclasses
from typing import Any

from torch import Tensor

from .._callables import only_reads
from ..routing.choice import Routing
from ..routing.router_traits import Losses
from .losses import balance_loss
from .scoring import chosen_scores, without_padding
from .unapplied import WatchedScorer


class LearnedRouter(WatchedScorer):
    """A subclass picks the slots in `_choose`, and may override `weigh` and `losses`."""

    balance_coef: float

    def __init__(self, dim: int, n_branches: int, balance_coef: float | None, **place: Any) -> None:
        super().__init__(dim, n_branches, **place)
        self._set_coefficient("balance_coef", balance_coef)

    @only_reads
    def forward(self, stream: Tensor, valid: Tensor | None = None) -> Routing:  # type: ignore[override]
        """`valid` [*rows] is false for padding, which is not run and counts nowhere."""
        stream, valid = without_padding(stream, valid, self.dim)
        routing = self._choose(self._logits(stream), valid)
        return dataclasses.replace(routing, weight=self.weigh(routing), _routers=(self,))

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        raise NotImplementedError

    def weigh(self, routing: Routing) -> Tensor:
        """The weights of `routing.index` under `routing.scores`. `replay` asks for them too."""
        return chosen_scores(routing)

    def losses(self, routing: Routing) -> Losses:
        """`{name: (value, coefficient)}` for one call. A record asks for them when it is read."""
        if routing.scores is None:  # someone else made this choice, and passed it to Switch.run
            return {}
        return self.watch_losses(self._losses(routing))

    def _losses(self, routing: Routing) -> Losses:
        assert routing.scores is not None
        return {"balance": (balance_loss(routing, routing.scores), self.balance_coef)}
