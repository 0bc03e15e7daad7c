"""`MixtureOfDepths`: a block that only some of each sequence's tokens go through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import only_reads
from .._torch import unwrap
from ..errors import FlowError
from ..routers.capacity import capacity, require_ratio
from ..routers.cutoffs import ComparesRows
from ..routing import calls, streams
from ..routing.choice import Routing, read_slots
from ..routing.dispatch import stable_order
from ..routing.switch import Switch
from .packing import Tokens, run_block


class MixtureOfDepths(Switch):
    """Runs `block` on the best-scored share of each sequence; the other tokens pass unchanged.

    A chosen token becomes `x + logit * block(x)`. The block sees `[B, k, D]` in the tokens' order,
    so it may be attention. Training compares the tokens of a sequence. Evaluation runs each token
    that scores as well as those did, so its choice depends on no other token.
    A record counts the tokens that ran as branch 0 and the others as branch 1.

    Args:
        dim: The width of the tokens.
        block: Maps `[B, k, D]` to the same. Where sequences run different numbers of tokens, a
            block that names `valid` or `src_key_padding_mask` gets that mask as `[B, k]`. Any other
            is called once for each length.
        share: The share of each sequence's real tokens that run, rounded up.
        causal: If false, as for an encoder, evaluation compares the tokens too.
        residual: Whether the block adds its own input, which is then not added twice.
        per_row: Keywords of shape `[B, T, ...]`, such as positions. The block gets `[B, k, ...]`.
        whole: Keywords that the block gets as they are.

    >>> block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    >>> MixtureOfDepths(16, block, share=0.25, residual=True)(torch.randn(3, 8, 16)).shape
    torch.Size([3, 8, 16])
    """

    def __init__(
        self,
        dim: int,
        block: Callable[..., Tensor],
        share: float = 0.125,
        *,
        causal: bool = True,
        residual: bool = False,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        router = _DepthRouter(dim, share, causal, device=device, dtype=dtype)
        branches = {"block": block, "skip": nn.Identity()}
        super().__init__(router, branches, row_dims=2, per_row=per_row, whole=whole)
        self.residual = residual

    @property
    def share(self) -> float:
        """Assign it to run more or fewer tokens."""
        numerator, denominator = self._child("router").share
        return float(numerator / denominator)

    @share.setter
    def share(self, share: float) -> None:
        unwrap(self.router).share = require_ratio(share, "share", at_most=1)

    @property
    def causal(self) -> bool:
        """Assign it to change the rule for evaluation."""
        return bool(self._child("router").causal)

    @causal.setter
    def causal(self, causal: bool) -> None:
        unwrap(self.router).causal = causal

    def _run(self, x: Any, routing: Any, per_row: dict[str, Any], whole: dict[str, Any]) -> Any:
        rows = streams.row_shape(x, 2, per_row)
        if (
            not isinstance(routing, Routing)
            or routing.weight is None
            or routing.index.shape != rows
        ):
            raise FlowError(
                "MixtureOfDepths needs a Routing with an index (0 to run, 1 to skip) and a weight "
                f"for each token of {rows}. Use its own router."
            )
        slots, router = read_slots(routing, rows, 2), unwrap(self._child("router"))
        calls.report(self, routing, rows)
        # The routing of our own router has logits, and if it compares, a known most per sequence.
        is_bounded = isinstance(router, _DepthRouter) and router._compares()
        is_bounded = is_bounded and routing.logits is not None
        tokens = Tokens(x, slots, capacity(rows[1], router.share) if is_bounded else None)
        return run_block(self.branches["block"], tokens, per_row, whole, self.residual)


class _DepthRouter(ComparesRows):
    def __init__(self, dim: int, share: float, causal: bool, **place: Any) -> None:
        super().__init__(dim, 1, **place)
        self.share = require_ratio(share, "share", at_most=1)
        self.causal = causal

    @only_reads
    def forward(self, stream: Tensor, valid: Tensor | None = None) -> Routing:  # type: ignore[override]
        stream, valid = self._without_padding(stream, valid)
        if stream.ndim != 3:
            raise FlowError(f"MixtureOfDepths got shape {tuple(stream.shape)}. Pass [B, T, D].")
        scores = self._logits(stream)[..., 0]  # [B, T]
        runs = self._by_cutoffs(scores[..., None], valid, self.share[0] / self.share[1])
        skips = self._outranked(scores, valid) if runs is None else ~runs[..., 0]
        logits = torch.stack([scores, torch.zeros_like(scores)], dim=-1)
        return Routing(skips.long(), scores, valid, logits=logits, valid=valid)

    def _outranked(self, scores: Tensor, valid: Tensor | None) -> Tensor:
        ranked = scores if valid is None else scores.masked_fill(~valid, -torch.inf)
        ranks = stable_order(ranked, descending=True).argsort(dim=1)
        tokens = scores.shape[1] if valid is None else valid.sum(1, keepdim=True)
        return ranks >= capacity(tokens, self.share)  # type: ignore[no-any-return]

    def weigh(self, routing: Routing) -> Tensor:
        assert routing.logits is not None
        return routing.logits[..., 0]
