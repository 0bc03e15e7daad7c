"""`MixtureOfDepths`: a block that only some of each sequence's tokens go through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import accepts
from .._torch import unwrap
from ..errors import FlowError, locate, shape_or_kind
from ..routers.capacity import capacity, require_ratio
from ..routers.scoring import LinearScorer
from ..routing import calls, streams
from ..routing.choice import Routing
from ..routing.dispatch import stable_order
from ..routing.switch import Switch


class MixtureOfDepths(Switch):
    """Runs `block` on the best-scored share of each sequence; the other tokens pass unchanged.

    A chosen token becomes `x + logit * block(x)`. The block sees `[B, k, D]` in the tokens' order,
    so it may be attention. The choice compares a token with later ones, so it sees the future.
    A record counts the tokens that ran as branch 0 and the others as branch 1.

    Args:
        dim: The width of the tokens.
        block: Maps `[B, k, D]` to the same. If it takes `valid`, it gets that mask as `[B, k]`.
        share: The share of each sequence's real tokens that run, rounded up.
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
        residual: bool = False,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        router = _DepthRouter(dim, share, device=device, dtype=dtype)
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
        calls.report(self, routing, rows)
        valid = torch.ones_like(routing.index, dtype=torch.bool)
        valid = valid if routing.valid is None else routing.valid
        chosen = (routing.index == 0) & valid
        # A sequence with fewer chosen tokens than k fills up with its padding, of which it always
        # has enough. Tokens that were passed over stay out of the block's sight.
        priority = torch.where(chosen, 0, torch.where(valid, 2, 1))
        picks = stable_order(priority)[:, : capacity(rows[1], self._child("router").share)]
        picks = picks.sort(dim=1).values  # [B, k]
        sequences = torch.arange(rows[0], device=x.device)[:, None]

        def pick(tensor: Tensor) -> Tensor:
            return tensor[sequences, picks]

        runs = pick(chosen)[..., None]
        kwargs = streams.map_tensors(pick, per_row) | whole
        if routing.valid is not None:
            kwargs["valid"] = runs[..., 0]
        before = pick(x)
        update = self._call_block(before.masked_fill(~runs, 0), kwargs)
        update = (update - before if self.residual else update).masked_fill(~runs, 0)
        after = before + (pick(routing.weight)[..., None] * update).to(x.dtype)
        return x.index_put((sequences, picks), after)

    def _call_block(self, tokens: Tensor, kwargs: dict[str, Any]) -> Tensor:
        block = self.branches.get_submodule("block")
        try:
            out = block(tokens, **{name: x for name, x in kwargs.items() if accepts(block, name)})
        except Exception as error:
            locate(error, "branch 'block'", f", which got shape {tuple(tokens.shape)}")
            raise
        if not isinstance(out, Tensor) or out.shape != tokens.shape:
            found = shape_or_kind(out)
            raise FlowError(
                f"The block got shape {tuple(tokens.shape)} and returned {found}. Return one "
                "tensor of the same shape."
            )
        return out


class _DepthRouter(LinearScorer):
    def __init__(self, dim: int, share: float, **place: Any) -> None:
        super().__init__(dim, 1, **place)
        self.share = require_ratio(share, "share", at_most=1)

    def forward(self, stream: Tensor, valid: Tensor | None = None) -> Routing:  # type: ignore[override]
        stream, valid = self._without_padding(stream, valid)
        if stream.ndim != 3:
            raise FlowError(f"MixtureOfDepths got shape {tuple(stream.shape)}. Pass [B, T, D].")
        scores = self._logits(stream)[..., 0]  # [B, T]
        ranked = scores if valid is None else scores.masked_fill(~valid, -torch.inf)
        ranks = stable_order(ranked, descending=True).argsort(dim=1)
        tokens = stream.shape[1] if valid is None else valid.sum(1, keepdim=True)
        skips = ranks >= capacity(tokens, self.share)
        logits = torch.stack([scores, torch.zeros_like(scores)], dim=-1)
        return Routing(skips.long(), scores, valid, logits=logits, valid=valid)

    def weigh(self, routing: Routing) -> Tensor:
        assert routing.logits is not None
        return routing.logits[..., 0]
