"""The usual router of a mixture of experts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from ..errors import FlowError, require_size
from ..routing.choice import Routing
from ..routing.router_traits import PASS_A_ROUTER, BranchChange, Losses
from .balancing import balance_loss, capacity, require_ratio, within_capacity, z_loss
from .budgets import Budgeted, with_slots
from .scoring import chosen_scores, keep_in_float32, per_slot, resized

_TINY = 1e-30


class TopKRouter(Budgeted):
    """Scores the branches with a linear layer, and sends each row to the best k.

    Each chosen branch's output is multiplied by its score, which is how the router learns. The
    scores are float32 or wider, even under autocast or in a bfloat16 model.

    The losses take effect only if you add a record's `aux_loss` to your own loss, and the bias only
    if you call `update_routers`. If you pass a coefficient or a `bias_rate` and keep training
    without doing so, a backward pass raises a `FlowError`.

    Args:
        dim: The size of the stream's last dimension.
        n_branches: The number of the switch's branches.
        k: How many branches each row goes to.
        score: "softmax" or "sigmoid" of the logits.
        normalize: Whether to rescale a row's k weights to sum to 1. By default only when k > 1,
            since a lone weight of 1 gives the router no gradient. "detach" divides by the sum
            without its gradient, so that a lone weight is 1 and the router still learns.
        scale: Multiplies the weights after they are normalized.
        n_groups, k_groups: Split the branches into `n_groups` groups of neighbours. A row chooses
            only within its best `k_groups` groups.
        group_best: A group's score is the sum of its best `group_best` scores. By default
            k // k_groups.
        noise: In training, the standard deviation of Gaussian noise on the logits.
        jitter: In training, the router multiplies its copy of the input by random factors between
            1 - jitter and 1 + jitter.
        bias_rate: Balances the load without a loss. `balance_bias` is added to the scores when the
            branches are chosen, but not to the weights. Each `update_routers` moves the bias by
            this much toward an even load.
        balance_coef, z_coef: The coefficients of the "balance" and "z" losses in `aux_loss`.
            `balance_coef` is 0.01 by default.
        balance: Take the balance loss over the whole "batch", or per "sequence".
        capacity_factor: In training, a branch takes at most this times its even share of the slots.
        drop: Which rows a full branch keeps: the first by "position", or the best by "score".
        costs, budget: What each branch costs, and what a row should cost on average. The "budget"
            loss draws the router there, in place of the balance loss.
        budget_coef: The coefficient of that loss, by default 1.

    >>> routing = TopKRouter(16, 8, k=2)(torch.randn(4, 10, 16))
    >>> routing.index.shape, routing.scores.shape
    (torch.Size([4, 10, 2]), torch.Size([4, 10, 8]))
    """

    balance_bias: Tensor | None
    _per_branch = ("weight", "balance_bias")

    def __init__(
        self,
        dim: int,
        n_branches: int,
        k: int = 1,
        *,
        score: Literal["softmax", "sigmoid"] = "softmax",
        normalize: bool | Literal["detach"] | None = None,
        scale: float = 1.0,
        n_groups: int = 1,
        k_groups: int | None = None,
        group_best: int | None = None,
        noise: float = 0.0,
        jitter: float = 0.0,
        bias_rate: float | None = None,
        balance_coef: float | None = None,
        z_coef: float = 0.0,
        balance: Literal["batch", "sequence"] = "batch",
        capacity_factor: float | None = None,
        drop: Literal["position", "score"] = "position",
        costs: Sequence[float] | None = None,
        budget: float | None = None,
        budget_coef: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, n_branches, balance_coef, device=device, dtype=dtype)
        self.k, self.score, self.normalize, self.scale = k, score, normalize, scale
        self.n_groups, self.k_groups, self.group_best = self._groups(
            self.k, n_groups, k_groups, group_best
        )
        self.noise, self.jitter, self.z_coef, self.balance = noise, jitter, z_coef, balance
        self.capacity_factor, self.drop, self.bias_rate = capacity_factor, drop, bias_rate
        bias = torch.zeros(self.n_branches, dtype=torch.float32, device=device)
        self.register_buffer("balance_bias", None if bias_rate is None else bias)
        self._set_budget(costs, budget, budget_coef)

    def _groups(
        self, k: int, n_groups: int, k_groups: int | None, group_best: int | None
    ) -> tuple[int, ...]:
        if self.n_branches % require_size(n_groups, "n_groups"):
            raise FlowError(
                f"{self.n_branches} branches don't split into {n_groups} groups. Choose an "
                "n_groups that divides them."
            )
        if k_groups is None and n_groups > 1:
            raise FlowError("n_groups does nothing alone. Say how many to keep with k_groups.")
        size = self.n_branches // n_groups
        k_groups = 1 if k_groups is None else require_size(k_groups, "k_groups")
        if not k <= k_groups * size <= self.n_branches:
            raise FlowError(
                f"k_groups is {k_groups} of {n_groups} groups of {size}, for k={k}. Keep "
                "enough groups to hold k branches, and no more than there are."
            )
        best = (
            max(k // k_groups, 1) if group_best is None else require_size(group_best, "group_best")
        )
        if best > size:
            raise FlowError(f"group_best is {best}, but a group has {size} branches. Lower it.")
        return n_groups, k_groups, best

    def __setattr__(self, name: str, value: Any) -> None:
        was_lone = vars(self).get("k") == 1
        super().__setattr__(name, value)
        if name == "k" and was_lone != (self.k == 1):  # the same weights, and it goes on learning
            before, after = ("detach", True) if was_lone else (True, "detach")
            if vars(self).get("normalize") == before:
                super().__setattr__("normalize", after)

    def _require_fit(self, name: str, value: Any) -> None:
        super()._require_fit(name, value)
        sizes = {x: vars(self).get(x) for x in ("k", "n_groups", "k_groups", "group_best")}
        if name in sizes and None not in sizes.values():  # once the constructor has set them
            self._groups(**sizes | {name: value})  # type: ignore[arg-type]
        if name == "bias_rate" and value is not None and getattr(self, "balance_bias", 0) is None:
            raise FlowError(
                "The router was made without a bias to move. Pass bias_rate to its constructor: "
                "0 will do until you need it."
            )

    @property
    def capacity_factor(self) -> float | None:
        """The capacity in training, which you may assign. None drops no slot."""
        return None if self._capacity is None else self._capacity[0] / self._capacity[1]

    @capacity_factor.setter
    def capacity_factor(self, factor: float | None) -> None:
        self._capacity = None if factor is None else require_ratio(factor, "capacity_factor")

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.balance_bias is not None:
            self.balance_bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.balance_bias
        super()._apply(fn, recurse)
        keep_in_float32(self, "balance_bias", before)
        if before is not None and before.is_meta and self.balance_bias is not None:
            self.balance_bias.zero_()  # a user's own initialiser knows only of the parameters
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        keep_in_float32(self, "balance_bias")  # assign=True takes the stored type

    def _logits(self, stream: Tensor) -> Tensor:
        if self.training and self.jitter:
            stream = stream.to(self._wide(stream, self.weight))
            stream = stream * torch.empty_like(stream).uniform_(1 - self.jitter, 1 + self.jitter)
        return super()._logits(stream)

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        noisy = logits
        if self.training and self.noise:
            noisy = logits + self.noise * torch.randn_like(logits)
        scores = noisy.softmax(-1) if self.score == "softmax" else noisy.sigmoid()
        bias = self._buffers.get("balance_bias")  # an attribute begins with a failed lookup
        if bias is None and self.k_groups == self.n_groups:
            ranking = noisy.detach()  # the same order, without the ties of saturated scores
        else:
            ranking = scores.detach() + (0 if bias is None else bias)
            ranking = self._in_best_groups(ranking)
        index = ranking.topk(self.k, dim=-1).indices  # [*rows, k]
        keep = real = per_slot(valid, index)
        if self.training and self._capacity is not None:
            n_slots = index.numel() if real is None else real.sum()
            limit = capacity(n_slots, self._capacity, self.n_branches)
            by_score = scores.gather(-1, index) if self.drop == "score" else None
            keep = within_capacity(index, real, self.n_branches, limit, by_score)
        return Routing(index, keep=keep, scores=scores, logits=logits, valid=real)

    def _in_best_groups(self, ranking: Tensor) -> Tensor:
        if self.k_groups == self.n_groups:
            return ranking
        grouped: Tensor = ranking.unflatten(-1, (self.n_groups, self.n_branches // self.n_groups))
        totals = grouped.topk(self.group_best, dim=-1).values.sum(-1)  # [*rows, n_groups]
        best = totals.topk(self.k_groups, dim=-1).indices
        shut = torch.ones_like(totals, dtype=torch.bool).scatter(-1, best, False)
        return grouped.masked_fill(shut[..., None], -torch.inf).flatten(-2)

    def weigh(self, routing: Routing) -> Tensor:
        normalize = self.k > 1 if self.normalize is None else self.normalize
        if not normalize:
            weight = chosen_scores(routing)
        else:
            # A softmax's logits differ from its log scores by what the rescaling takes out.
            logs = routing.logits if self.score == "softmax" and not self.noise else None
            logs = (self._log_scores(routing) if logs is None else logs).gather(-1, routing.index)
            if normalize == "detach":
                weight = (logs - logs.detach().logsumexp(-1, keepdim=True)).exp()
            else:
                weight = logs.softmax(-1)
        return weight if self.scale == 1 else weight * self.scale

    def _log_scores(self, routing: Routing) -> Tensor:
        """Scores are rescaled in logarithms, where they can't underflow to 0 / 0."""
        scores, logits = routing.scores, routing.logits
        assert scores is not None
        if logits is not None:
            logs = (
                logits.log_softmax(-1) if self.score == "softmax" else functional.logsigmoid(logits)
            )
            if not self.noise:
                return logs
        # Only the scores have the noise, so the logits stand in for just those that are too small.
        from_scores = scores.clamp(min=_TINY).log()
        return from_scores if logits is None else torch.where(scores > _TINY, from_scores, logs)

    def compares_rows(self, training: bool) -> bool:
        return training and self._capacity is not None

    def for_balance(self, routing: Routing) -> Routing:
        # A bias must not hide from the balance loss what the scores prefer.
        if self.balance_bias is None or routing.scores is None:
            return super().for_balance(routing)
        return with_slots(routing, self._log_scores(routing).detach().topk(self.k, dim=-1).indices)

    def _has_noise(self) -> bool:
        return bool(self.noise)

    def _without_noise(self, routing: Routing) -> tuple[Tensor, Tensor]:
        logits = self._log_scores(routing) if routing.logits is None else routing.logits
        logs = logits.log_softmax(-1) if self.score == "softmax" else functional.logsigmoid(logits)
        ranking = logits if self.k_groups == self.n_groups else self._in_best_groups(logs.exp())
        return ranking.topk(self.k, dim=-1).indices, logs.softmax(-1)

    def _losses(self, routing: Routing) -> Losses:
        shares, per_sequence = self._log_scores(routing).softmax(-1), self.balance == "sequence"
        balance = balance_loss(self.for_balance(routing), shares, per_sequence=per_sequence)
        losses = {"balance": (balance, self.balance_coef)}
        if self.z_coef and routing.logits is not None:
            losses["z"] = (z_loss(routing), self.z_coef)
        return losses

    def losses_by_sequence(self) -> tuple[str, ...]:
        return ("balance",) if self.balance == "sequence" else ()

    def follows_load(self) -> bool:
        return (
            bool(self.bias_rate) or type(self).update_from_load is not TopKRouter.update_from_load
        )

    def update_from_load(self, load: Tensor) -> None:
        """Raise the bias of the branches below the mean load, and lower that of those above it."""
        self.note_applied("bias_rate")
        if self.balance_bias is not None and self.bias_rate:
            if self.balance_bias.is_meta and not load.is_meta:
                raise FlowError(
                    "The router's balance_bias is on the meta device, where it can't move. If the "
                    "model is offloaded, pass offload_buffers=False."
                )
            keep_in_float32(self, "balance_bias")
            direction = (load.sum() - load * self.n_branches).sign()
            self.balance_bias.add_(direction.to(self.balance_bias), alpha=self.bias_rate)

    def for_branches(self, change: BranchChange) -> Self:
        groups = [number * self.n_groups // self.n_branches for number in change.removed]
        is_even = bool(groups) and len({groups.count(x) for x in range(self.n_groups)}) == 1
        if self.n_groups > 1 and not is_even:
            raise FlowError(f"Its router's groups would no longer be equal. {PASS_A_ROUTER}")
        router = super().for_branches(change)
        if self.n_groups > 1:
            router._groups(self.k, self.n_groups, self.k_groups, self.group_best)
        else:  # the one group is always chosen, whatever its score
            router.group_best = min(self.group_best, router.n_branches)
        if self.balance_bias is not None:
            router.balance_bias = resized(self.balance_bias, change)
        return router

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, k={self.k}"
