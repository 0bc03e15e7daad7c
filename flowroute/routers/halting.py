"""Conditions for the `until` of a loop or a cascade."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import require_callable
from ..errors import FlowError, require_number, shape_or_kind
from ..routing.calibrated import HasThreshold, is_per_exit, thresholds_of
from ..routing.choice import Routing, real_rows
from ..routing.early_exit import SoftHalting
from ..routing.router_traits import Losses
from .scoring import LinearScorer, without_padding
from .unapplied import set_coefficient


class ThresholdHalting(HasThreshold):
    """A row is done once its score is at least `threshold`, which you may assign at any time.

    `scorer` maps the stream to one score per row. Without a scorer, the stream must be logits
    [rows, classes], and a row's score is its largest softmax probability.

    For a `Cascade`, `threshold` may be a list with a number for each exit but the last. The list
    becomes a float32 buffer, which is in the `state_dict`. `math.inf` closes an exit.

    >>> ThresholdHalting(0.9)(torch.tensor([[0.0, 5.0], [0.0, 1.0]]))
    tensor([ True, False])
    """

    def __init__(
        self, threshold: float | Sequence[float], scorer: Callable[..., Tensor] | None = None
    ) -> None:
        super().__init__()
        if scorer is not None:
            require_callable(scorer, "The scorer")
        if is_per_exit(threshold):
            self.threshold = threshold.clone() if isinstance(threshold, Tensor) else threshold
            numbers = [x for x in self.threshold.tolist() if x != math.inf]
        elif (
            not hasattr(threshold, "__float__")
            or isinstance(threshold, Tensor)
            or math.isnan(threshold)
        ):
            raise FlowError(f"threshold is {threshold!r}. Pass a number.")
        else:
            self.threshold, numbers = float(threshold), [threshold]
        for number in numbers if scorer is None else ():
            require_number(number, "A threshold for a probability", at_most=1)
        self.scorer = scorer

    def forward(self, stream: Any) -> Tensor:
        scores = scores_of(stream, self.scorer)
        if (thresholds := thresholds_of(self)) is not None:
            return scores[..., None] >= thresholds.to(scores.device)  # [rows, exits - 1]
        return scores >= self.threshold  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        thresholds = thresholds_of(self)
        if thresholds is None or thresholds.is_meta:
            return f"threshold={self.threshold}"
        return f"threshold=[{', '.join(f'{x:.6g}' for x in thresholds.tolist())}]"


def scores_of(stream: Any, scorer: Callable[..., Tensor] | None) -> Tensor:
    """What a `ThresholdHalting` compares with its threshold."""
    if scorer is not None:
        scores = scorer(stream)
        if not isinstance(scores, Tensor):
            found = shape_or_kind(scores)
            raise FlowError(f"The scorer returned {found}. Return one score per row.")
        return scores
    if not isinstance(stream, Tensor) or stream.ndim < 2 or stream.shape[-1] < 2:
        raise FlowError(
            f"ThresholdHalting got {shape_or_kind(stream)}. Give it logits [rows, classes] of "
            "two or more classes, or a `scorer`."
        )
    logits = stream.detach().to(torch.promote_types(stream.dtype, torch.float32))
    return logits.softmax(-1).amax(-1)


class LearnedHalting(LinearScorer, SoftHalting):
    """Adaptive computation time: a linear layer gives each step a probability of being the last.

    A row halts once its probabilities sum to `1 - epsilon`. Its last step gets the remainder, so
    that the sum is 1. The loop returns the steps' results weighted by these probabilities, which is
    how this layer learns.

    The "ponder" loss is a row's number of steps plus its remainder. `ponder_coef` is that loss's
    coefficient in a record's `aux_loss`, by default 0.01. If you pass `ponder_coef` and keep
    training without adding `aux_loss`, a backward pass raises a `FlowError`.

    If the stream is not one tensor [rows, dim], override `forward` to pick the tensor to score.

    >>> from flowroute import Loop
    >>> Loop(nn.Linear(8, 8), until=LearnedHalting(8), max_steps=6)(torch.randn(3, 8)).shape
    torch.Size([3, 8])
    """

    ponder_coef: float

    learns_from_output = True

    def __init__(
        self,
        dim: int,
        *,
        ponder_coef: float | None = None,
        epsilon: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, 1, device=device, dtype=dtype)
        set_coefficient(self, "ponder_coef", ponder_coef)
        self.epsilon = epsilon
        self.bias = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    def forward(self, stream: Tensor) -> Tensor:
        """[rows, dim] -> [rows]"""
        logits = self._logits(without_padding(stream, None, self.dim)[0])
        return (logits + self.bias)[..., 0].sigmoid()

    def losses(self, routing: Routing) -> Losses:
        """`routing.index` has each row's steps, and `routing.scores` the weights from step 0."""
        assert routing.scores is not None
        remainder = routing.scores.gather(-1, routing.index[..., None])[..., 0]
        real = real_rows(routing, tuple(routing.index.shape))
        ponder = (routing.index + remainder).masked_fill(~real, 0).sum() / real.sum().clamp(min=1)
        return self.watch_losses({"ponder": (ponder, self.ponder_coef)})

    def extra_repr(self) -> str:
        return f"dim={self.dim}, ponder_coef={self.ponder_coef}"
