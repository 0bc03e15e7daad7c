"""The causal rule of a router that compares rows: how high a row must score to be chosen.

Training takes the best rows of a batch or a sequence. It also keeps running quantiles of their
scores, as BatchNorm keeps a mean. Evaluation takes each row that scores above the quantile for the
share that is wanted, so a row's fate depends on that row alone.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import FlowError
from ..interop.pytorch import (
    assert_on_device,
    in_backward,
    is_fake,
    is_func_transformed,
    shallow_copy,
)
from ..interop.transformers import MARK, FillsMissing
from ..interop.wrappers import HOOK, as_forward
from ..routing.router_traits import BranchChange
from .scoring import LinearScorer, keep_in_float32, resized
from .unapplied import has_adapter

# The shares that have a quantile are evenly spaced in log-odds, so that the rare ones are exact
# too. Both numbers are part of the stored format.
_N_QUANTILES, _MOST_LOG_ODDS = 65, 8
_MOMENTUM = 0.25  # with less, the cutoffs lag behind weights that are still moving
_MARGIN = 1e-4
_NEVER_LEARNED = -1  # `n_batches`, beside a weight that was trained without cutoffs

_NO_RULE = (
    "This router's weights were saved without the cutoffs that causal evaluation needs, or trained "
    "under torch.func. Run about 20 batches in training mode, with the router not frozen; "
    "torch.no_grad() will do. Or pass causal=False."
)


class Cutoffs(FillsMissing):
    """`quantiles` [n_scores, shares] falls along the shares. `n_batches` have gone into it."""

    quantiles: Tensor
    n_batches: Tensor
    may_be_unsaved = True

    def __init__(self, n_scores: int, usual_score: float, device: Any) -> None:
        super().__init__()
        self._usual_score = usual_score
        quantiles = torch.empty(n_scores, _N_QUANTILES, dtype=torch.float32, device=device)
        self.register_buffer("quantiles", quantiles)
        self.register_buffer("n_batches", torch.empty((), dtype=torch.int64, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """What a new router's scores are on inputs of unit variance: normal, of variance 1 / 3."""
        self.quantiles.copy_(self._usual_score - torch.special.ndtri(_shares("cpu")) / math.sqrt(3))
        self.n_batches.zero_()
        self._is_in_doubt = False  # whether `n_batches` is worth a read from the device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.quantiles
        super()._apply(fn, recurse)
        keep_in_float32(self, "quantiles", before)
        if before.is_meta and not self.quantiles.is_meta:
            Cutoffs.reset_parameters(self)  # a user's own initialiser knows only of the parameters
        return self

    def learn(self, scores: Tensor, valid: Tensor | None) -> None:
        """Move the quantiles toward those of `scores` [*rows, n_scores]."""
        if is_func_transformed():  # which may change no buffer
            self._is_in_doubt = True
            return
        if not torch.compiler.is_compiling() and in_backward():  # a checkpoint repeats the call
            return
        if self.quantiles.dtype != torch.float32:
            keep_in_float32(self, "quantiles")
        scores = scores.detach().float().reshape(-1, self.quantiles.shape[0])
        real = scores.isfinite().all(-1)  # a step that overflowed must leave no trace
        real = real if valid is None else real & valid.reshape(-1)
        batch = _quantiles_of(scores, real)
        n_batches = self.n_batches.clamp(min=0) + 1
        moved = self.quantiles.lerp(batch, (1 / n_batches.float()).clamp(min=_MOMENTUM))
        self.quantiles.copy_(torch.where(real.any(), moved, self.quantiles))
        self.n_batches.copy_(torch.where(real.any(), n_batches, self.n_batches))

    def passed(self, scores: Tensor, share: float) -> Tensor:
        """[*rows, n_scores]: which scores would have been among the best `share` in training."""
        if self._is_in_doubt:
            self._require_learned()
        if share >= 1:
            return torch.ones_like(scores, dtype=torch.bool)
        log_odds = max(-_MOST_LOG_ODDS, min(math.log(share / (1 - share)), _MOST_LOG_ODDS))
        place = (log_odds / _MOST_LOG_ODDS + 1) / 2 * (_N_QUANTILES - 1)
        below = min(int(place), _N_QUANTILES - 2)
        quantiles = self.quantiles.float()  # a loader may have cast them
        cutoff = quantiles[:, below].lerp(quantiles[:, below + 1], place - below)
        # A frequent token's score may be the cutoff itself, and rounding must not decide for it.
        cutoff = cutoff - _MARGIN * quantiles.abs().amax(1)
        return ~(scores < cutoff)  # NaN runs, so that it shows in the output

    def _require_learned(self) -> None:
        is_learned = self.n_batches > 0
        if torch.compiler.is_compiling():
            assert_on_device(is_learned, _NO_RULE)
        elif not is_fake(is_learned) and not is_learned.is_meta and not is_learned:
            raise FlowError(_NO_RULE)

    def forget(self) -> Self:
        self.n_batches.fill_(_NEVER_LEARNED)
        self._is_in_doubt = True
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        keep_in_float32(self, "quantiles")  # assign=True takes the stored type
        self.note_loaded()

    def note_loaded(self) -> None:
        self._is_in_doubt = not self.n_batches.is_meta and bool(self.n_batches == _NEVER_LEARNED)

    def for_branches(self, change: BranchChange) -> Self:
        """A new branch starts with the mean of the others' cutoffs."""
        copy = shallow_copy(self)
        copy.quantiles, copy.n_batches = resized(self.quantiles, change), self.n_batches.clone()
        if not change.removed:
            copy.quantiles[-1] = self.quantiles.mean(0)
        return copy


class ComparesRows(LinearScorer):
    """A router that takes the best rows in training, and those above its cutoffs in evaluation."""

    _per_branch = ("weight", "cutoffs.quantiles", "cutoffs.n_batches")
    learns_from_output = True
    causal: bool

    def __init__(self, dim: int, n_branches: int, **place: Any) -> None:
        super().__init__(dim, n_branches, **place)
        self.cutoffs = self._new_cutoffs(self.weight.device)

    def _usual_score(self) -> float:
        return 0.0

    def _new_cutoffs(self, device: torch.device) -> Cutoffs:
        return Cutoffs(self.n_branches, self._usual_score(), device).train(self.training)

    def compares_rows(self, training: bool) -> bool:
        return training or not self.causal

    def _by_cutoffs(self, scores: Tensor, valid: Tensor | None, share: float) -> Tensor | None:
        """Which of `scores` [*rows, n_branches] are chosen, or None if rows are to be compared."""
        cutoffs = self.cutoffs
        learn, passed = cutoffs.learn, cutoffs.passed
        if HOOK in cutoffs.__dict__:  # its buffers may be offloaded
            learn, passed = (
                partial(as_forward, cutoffs, learn),
                partial(as_forward, cutoffs, passed),
            )
        if self.training:
            self._require_saved_cutoffs()
            # A frozen router is not saved with an adapter, so it must stay as it was loaded.
            if self.weight.requires_grad or any(x.requires_grad for x in self.parameters()):
                learn(scores, valid)
        if self.compares_rows(self.training):
            return None
        chosen = passed(scores, share)
        return chosen if valid is None else chosen & valid[..., None]

    def _require_saved_cutoffs(self) -> None:
        if self.causal and "weight" not in self._parameters and has_adapter(self, self.weight):
            raise FlowError(
                f"This {type(self).__name__} has an adapter, and learns cutoffs for causal "
                "evaluation. peft would save the adapter without them. List the router in "
                "`modules_to_save` in place of giving it an adapter, or pass causal=False."
            )

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.cutoffs.reset_parameters()

    def _fill_missing(self, missing: dict[str, Tensor]) -> None:
        super()._fill_missing(missing)
        cutoffs = self.cutoffs
        if hasattr(self.weight, MARK) and not hasattr(cutoffs.quantiles, MARK):
            cutoffs.forget()  # as `load_state_dict` does: new cutoffs don't fit a trained weight
        cutoffs.note_loaded()

    def for_branches(self, change: BranchChange) -> Self:
        router = super().for_branches(change)
        router.cutoffs = self.cutoffs.for_branches(change)
        return router

    # Formats 1 and 2 have no cutoffs. A pickle knows its rule, and a state dict does not.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "causal" not in state:
            self.causal, self.cutoffs = False, self._new_cutoffs(self.weight.device).forget()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        weight = state.get(f"{prefix}weight")
        if isinstance(weight, Tensor) and f"{prefix}cutoffs.quantiles" not in state:
            blank = self._new_cutoffs(weight.device).forget()
            state.update(blank.state_dict(prefix=f"{prefix}cutoffs."))
        super()._load_from_state_dict(state, prefix, *args)


def _shares(device: Any) -> Tensor:
    ends = (-_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    return torch.linspace(*ends, _N_QUANTILES, dtype=torch.float32, device=device).sigmoid()


def _quantiles_of(scores: Tensor, real: Tensor) -> Tensor:
    """[rows, n_scores] -> [n_scores, shares], over the `real` rows, with no read."""
    spare = scores.new_full((1, scores.shape[1]), -torch.inf)  # for a batch with no rows
    scores = torch.cat([scores.masked_fill(~real[:, None], -torch.inf), spare])
    ordered, n = scores.T.sort(descending=True).values, real.sum()
    last = (n - 1).clamp(min=0)
    # A new score beats the i-th best of n with a chance of i / (n + 1).
    place = (_shares(scores.device) * (n + 1) - 1).clamp(min=0)
    below, above = place.long().minimum(last), (place.long() + 1).minimum(last)
    return ordered[:, below].lerp(ordered[:, above], place.frac())
