"""A budget for the mean cost of a row, for the routers that take `costs` and `budget`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, require_number
from ..routing.choice import Routing, real_rows
from ..routing.router_traits import Losses
from . import unapplied
from .balancing import budget_loss, cost_variance
from .options import is_ours
from .scoring import LearnedRouter, per_slot

_OPTIONS = ("costs", "budget", "budget_coef")
_DOUBT = 0.25  # the weight of the variance. Much more fixes the choices before they are learned.


class Budgeted(LearnedRouter):
    """The loss counts the choices of evaluation, since noise in training spends differently. With
    noise it also makes the router sure of each row's cost. Otherwise later routers would meet other
    features in evaluation than in training, and miss their budgets.

    With a budget, the logits also get `budget_bias`. Without one, an input that is as likely as its
    negative would take either of two branches half of the time, whatever the weight.

    A router without a budget lacks these attributes, so that a subclass may use their names.
    """

    k: int
    costs: Sequence[float]
    budget: float
    budget_coef: float
    budget_bias: nn.Parameter

    def _set_budget(self, costs: Any, budget: float | None, coefficient: float | None) -> None:
        """Call it last in `__init__`."""
        if costs is None and budget is None and coefficient is None:
            return
        if costs is None or budget is None:
            raise FlowError(
                "A budget needs both `costs`, with a number for each branch, and `budget`, the "
                "mean cost of a row. Pass both, as in costs=[0, 1], budget=0.25."
            )
        self._has_budget = True
        self.costs, self.budget = costs, budget
        self.budget_coef = 1.0 if coefficient is None else coefficient
        self.budget_bias = nn.Parameter(self.weight.new_zeros(self.n_branches))
        self._require_fit("bias_rate", getattr(self, "bias_rate", None))
        if "balance_coef" in self._unasked:
            unapplied.set_default(self, "balance_coef", 0.0)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "costs" and self._has_budget:
            listed = value.tolist() if hasattr(value, "tolist") else value
            if not isinstance(listed, (list, tuple)) or len(listed) != self.n_branches:
                raise FlowError(
                    f"costs is {value!r}. Pass a number for each of the {self.n_branches} branches."
                )
            value = tuple(require_number(x, "A cost") for x in listed)
        super().__setattr__(name, value)

    def _require_fit(self, name: str, value: Any) -> None:
        super()._require_fit(name, value)
        if not self._has_budget:
            if name in _OPTIONS and is_ours(self):
                raise FlowError(
                    "The router was made without a budget. Pass `costs` and `budget` to its "
                    "constructor."
                )
        elif name == "bias_rate" and value is not None:
            raise FlowError("bias_rate evens out the load, against the budget. Leave one out.")
        elif name == "budget" or (name in ("costs", "k") and "budget" in vars(self)):
            now = vars(self) | {name: value}
            budget, k = require_number(now["budget"], "budget"), now.get("k", 1)
            least, most = sum(sorted(now["costs"])[:k]), sum(sorted(now["costs"])[-k:])
            if not least <= budget <= most or least == most:
                raise FlowError(
                    f"budget is {budget:g}, and with k={k} a row costs from {least:g} to {most:g}. "
                    "Pass costs that differ, and a mean cost within their range."
                )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._has_budget:
            nn.init.zeros_(self.budget_bias)

    def _without_noise(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """The slots [*rows, k] that evaluation chooses, and shares [*rows, n] that sum to 1."""
        raise NotImplementedError

    def _has_noise(self) -> bool:
        return True

    def for_balance(self, routing: Routing) -> Routing:
        if not self._has_budget or routing.scores is None:
            return routing
        with torch.no_grad():
            return with_slots(routing, self._without_noise(routing)[0])

    def losses(self, routing: Routing) -> Losses:
        losses = super().losses(routing)
        if not self._has_budget or routing.scores is None:
            return losses
        if not self.balance_coef:
            losses.pop("balance", None)
        index, shares = self._without_noise(routing)
        loss = budget_loss(with_slots(routing, index), shares, self.costs, self.budget / self.k)
        if self._has_noise():
            loss = loss + _DOUBT * cost_variance(routing, shares, self.costs)
        return losses | self.watch_losses({"budget": (loss, self.budget_coef)})

    def extra_repr(self) -> str:
        budget = f", costs={list(self.costs)}, budget={self.budget}" if self._has_budget else ""
        return super().extra_repr() + budget


def with_slots(routing: Routing, index: Tensor) -> Routing:
    """The same rows with other slots, none of which is dropped."""
    real = per_slot(real_rows(routing, tuple(index.shape[:-1])), index)
    return dataclasses.replace(routing, index=index, weight=None, keep=real, valid=real)
