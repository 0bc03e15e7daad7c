"""The learned routers other than top-k: Gumbel, Sinkhorn, threshold and expert choice."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ..routing.choice import Routing
from ..routing.router_traits import BranchChange, Losses
from .balancing import capacity, entropy_loss, require_ratio, within_capacity
from .budgets import Budgeted
from .cutoffs import ComparesRows
from .scoring import LearnedRouter, chosen_scores, per_slot


class GumbelRouter(Budgeted):
    """Samples one branch per row in training, and takes the best in evaluation.

    The weight is exactly 1, and its gradient is that of the branch's Gumbel-softmax score (the
    straight-through estimator). `temperature` shapes only that gradient; assign it to anneal it.
    `costs`, `budget` and `budget_coef` are as for a `TopKRouter`.

    >>> GumbelRouter(8, 4)(torch.randn(3, 8)).weight.flatten().tolist()
    [1.0, 1.0, 1.0]
    """

    k = 1

    def __init__(
        self,
        dim: int,
        n_branches: int,
        *,
        temperature: float = 1.0,
        balance_coef: float | None = None,
        costs: Sequence[float] | None = None,
        budget: float | None = None,
        budget_coef: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_branches, balance_coef, device=device, dtype=dtype)
        self.temperature = temperature
        self._set_budget(costs, budget, budget_coef)

    def _without_noise(self, routing: Routing) -> tuple[Tensor, Tensor]:
        assert routing.scores is not None
        return routing.scores.argmax(-1, keepdim=True), routing.scores

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        noisy = logits
        if self.training:
            exponential = torch.empty_like(logits).exponential_()
            noisy = logits - exponential.clamp(min=torch.finfo(logits.dtype).tiny).log()
        index = noisy.argmax(-1, keepdim=True)
        real = per_slot(valid, index)
        return Routing(index, keep=real, scores=logits.softmax(-1), logits=noisy, valid=real)

    def weigh(self, routing: Routing) -> Tensor:
        assert routing.logits is not None
        soft = (routing.logits / self.temperature).softmax(-1).gather(-1, routing.index)
        return soft - soft.detach() + 1


class SinkhornRouter(LearnedRouter):
    """In training, takes the best k after rescaling the scores so that branches get equal mass.

    The choice then depends on the other rows of the batch. In evaluation it is plain top-k. The
    weights are the softmax scores, normalised when k > 1.

    >>> SinkhornRouter(8, 4, k=2)(torch.randn(32, 8)).index.shape
    torch.Size([32, 2])
    """

    def __init__(
        self,
        dim: int,
        n_branches: int,
        k: int = 1,
        *,
        iterations: int = 20,
        balance_coef: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_branches, balance_coef, device=device, dtype=dtype)
        self.k, self.iterations = k, iterations

    def compares_rows(self, training: bool) -> bool:
        return training

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        ranking = logits.detach()
        if self.training:
            ranking = ranking + self._branch_offsets(ranking.reshape(-1, self.n_branches), valid)
        index = ranking.topk(self.k, dim=-1).indices
        real = per_slot(valid, index)
        return Routing(index, keep=real, scores=logits.softmax(-1), logits=logits, valid=real)

    def _branch_offsets(self, logits: Tensor, valid: Tensor | None) -> Tensor:
        """Normalise rows and columns in turn, in logarithms so that nothing overflows."""
        offsets = logits.new_zeros(self.n_branches)
        for _ in range(self.iterations):
            plan = (logits + offsets).log_softmax(-1)
            if valid is not None:
                plan = plan.masked_fill(~valid.reshape(-1, 1), -torch.inf)
            offsets = offsets - plan.logsumexp(0).nan_to_num(neginf=0).log_softmax(0)
        return offsets

    def weigh(self, routing: Routing) -> Tensor:
        if self.k == 1:
            return chosen_scores(routing)
        assert routing.logits is not None
        return routing.logits.gather(-1, routing.index).softmax(-1)  # the scores may underflow


class ThresholdRouter(LearnedRouter):
    """Sends each row to the fewest branches whose softmax scores add up to `threshold`.

    A row with one high score takes one branch, and a row with even scores takes more, up to
    `max_k`. The weights are the scores. `entropy_coef` is the coefficient of the "entropy" loss,
    which pushes rows toward fewer branches.

    >>> routing = ThresholdRouter(8, 4, threshold=0.6)(torch.zeros(1, 8))
    >>> routing.keep
    tensor([[ True,  True,  True, False]])
    """

    def __init__(
        self,
        dim: int,
        n_branches: int,
        threshold: float = 0.5,
        *,
        max_k: int | None = None,
        balance_coef: float | None = None,
        entropy_coef: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_branches, balance_coef, device=device, dtype=dtype)
        self.threshold, self.entropy_coef = threshold, entropy_coef
        self.max_k = n_branches if max_k is None else max_k

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        scores = logits.softmax(-1)
        best, index = scores.detach().topk(self.max_k, dim=-1)
        reached = (best.cumsum(-1) >= self.threshold)[..., :-1]
        keep = torch.cat([torch.ones_like(index[..., :1], dtype=torch.bool), ~reached], dim=-1)
        keep = keep if valid is None else keep & valid[..., None]
        return Routing(index, keep=keep, scores=scores, logits=logits, valid=keep)

    def for_branches(self, change: BranchChange) -> Self:
        router = super().for_branches(change)
        if self.max_k == self.n_branches or self.max_k > router.n_branches:  # so no limit
            router.max_k = router.n_branches
        return router

    def _losses(self, routing: Routing) -> Losses:
        losses = super()._losses(routing)
        if self.entropy_coef and routing.logits is not None:
            losses["entropy"] = (entropy_loss(routing), self.entropy_coef)
        return losses


class ExpertChoiceRouter(LearnedRouter, ComparesRows):
    """Each branch takes the rows that score best for it, so the load is even and needs no loss.

    In training, a branch takes `capacity_factor * rows / n_branches` rows of the batch, rounded up.
    In evaluation, a branch takes each row whose score would have been high enough in training, so
    no row's routing depends on another row. A row may get several branches or none.

    With `causal=False`, as for an encoder, evaluation compares the rows of the batch too.

    >>> ExpertChoiceRouter(8, 4, capacity_factor=2)(torch.randn(10, 8)).keep.sum(0)
    tensor([5, 5, 5, 5])
    """

    def __init__(
        self,
        dim: int,
        n_branches: int,
        capacity_factor: float = 1.0,
        *,
        causal: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_branches, 0.0, device=device, dtype=dtype)
        self.capacity_factor = capacity_factor
        self.causal = causal

    @property
    def capacity_factor(self) -> float:
        """The mean number of branches per row."""
        return self._capacity[0] / self._capacity[1]

    @capacity_factor.setter
    def capacity_factor(self, factor: float) -> None:
        self._capacity = require_ratio(factor, "capacity_factor")

    def _usual_score(self) -> float:
        """The mean logarithm of a softmax, over logits of variance 1 / 3."""
        return -math.log(self.n_branches) - 1 / 6

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        scores = logits.softmax(-1)
        index = torch.arange(self.n_branches, device=logits.device).expand(logits.shape)
        share = self.capacity_factor / self.n_branches
        keep = self._by_cutoffs(logits.detach().log_softmax(-1), valid, share)
        if keep is None:
            n_rows = logits.numel() // self.n_branches if valid is None else valid.sum()
            limit = capacity(n_rows, self._capacity, self.n_branches)
            keep = within_capacity(index, per_slot(valid, index), self.n_branches, limit, scores)
        # A row that nobody took counts as dropped, by the branch that it scored best for.
        unchosen = ~keep.any(-1, keepdim=True) & (index == scores.argmax(-1, keepdim=True))
        real = keep | unchosen if valid is None else (keep | unchosen) & valid[..., None]
        return Routing(index, keep=keep, scores=scores, logits=logits, valid=real)

    def _losses(self, routing: Routing) -> Losses:
        return {}
