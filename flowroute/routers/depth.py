"""The router of a `MixtureOfDepths`."""

from typing import Any

import torch
from torch import Tensor

from .._callables import only_reads
from ..errors import FlowError
from ..routing.choice import Routing
from ..routing.dispatch import stable_order
from .balancing import capacity, require_ratio
from .cutoffs import ComparesRows
from .scoring import without_padding


class DepthRouter(ComparesRows):
    """Chooses branch 0 for the best `share` of each sequence's tokens, and 1 for the others."""

    def __init__(self, dim: int, share: float, causal: bool, **place: Any) -> None:
        super().__init__(dim, 1, **place)
        self.share = require_ratio(share, "share", at_most=1)
        self.causal = causal

    @only_reads
    def forward(self, stream: Tensor, valid: Tensor | None = None) -> Routing:  # type: ignore[override]
        stream, valid = without_padding(stream, valid, self.dim)
        if stream.ndim != 3:
            raise FlowError(f"MixtureOfDepths got shape {tuple(stream.shape)}. Pass [B, T, D].")
        scores = self._logits(stream)[..., 0]  # [B, T]
        runs = self._by_cutoffs(scores[..., None], valid, self.share[0] / self.share[1])
        skips = self._outranked(scores, valid) if runs is None else ~runs[..., 0]
        logits = torch.stack([scores, torch.zeros_like(scores)], dim=-1)
        return Routing(skips.long(), scores, valid, logits=logits, valid=valid, _routers=(self,))

    def _outranked(self, scores: Tensor, valid: Tensor | None) -> Tensor:
        ranked = scores if valid is None else scores.masked_fill(~valid, -torch.inf)
        ranks = stable_order(ranked, descending=True).argsort(dim=1)
        tokens = scores.shape[1] if valid is None else valid.sum(1, keepdim=True)
        return ranks >= capacity(tokens, self.share)  # type: ignore[no-any-return]

    def weigh(self, routing: Routing) -> Tensor:
        assert routing.logits is not None
        return routing.logits[..., 0]

    def most_tokens(self, length: int) -> int | None:
        """How many tokens of such a sequence run at most. None under the causal rule."""
        return capacity(length, self.share) if self.compares_rows(self.training) else None
