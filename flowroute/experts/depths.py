"""`MixtureOfDepths`: a block that only some of each sequence's tokens go through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._peft import active_module
from ..errors import FlowError
from ..routers.capacity import require_ratio
from ..routers.depth import DepthRouter
from ..routing import streams
from ..routing.choice import Routing, read_slots
from ..routing.recording import log
from ..routing.routed import Keywords
from ..routing.switch import Switch
from .packing import Tokens, run_block


class MixtureOfDepths(Switch):
    """Runs `block` on the best-scored share of each sequence; the other tokens pass unchanged.

    A chosen token becomes `x + logit * block(x)`. The block gets `[B, k, D]` in the tokens' order,
    so it may be attention.

    In training, the tokens of a sequence are ranked by their scores. In evaluation, a token runs if
    its score would have been high enough in training, so no token's routing depends on another.
    A record counts the tokens that ran as branch 0 and the others as branch 1.

    Args:
        dim: The width of the tokens.
        block: Maps `[B, k, D]` to the same. Sequences may run different numbers of tokens. If the
            block's signature has `valid` or `src_key_padding_mask`, it gets that mask as `[B, k]`.
            Otherwise it is called once for each number of tokens.
        share: The share of each sequence's real tokens that run, rounded up.
        causal: If false, as for an encoder, evaluation ranks the tokens as training does.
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
        router = DepthRouter(dim, share, causal, device=device, dtype=dtype)
        branches = {"block": block, "skip": nn.Identity()}
        super().__init__(router, branches, row_dims=2, per_row=per_row, whole=whole)
        self.residual = residual

    @property
    def share(self) -> float:
        """The share of the tokens that run. You may assign it at any time."""
        numerator, denominator = active_module(self.router).share
        return float(numerator / denominator)

    @share.setter
    def share(self, share: float) -> None:
        active_module(self.router).share = require_ratio(share, "share", at_most=1)

    @property
    def causal(self) -> bool:
        """Whether evaluation decides for each token alone. You may assign it at any time."""
        return bool(active_module(self.router).causal)

    @causal.setter
    def causal(self, causal: bool) -> None:
        active_module(self.router).causal = causal

    def run_branches(self, x: Any, routing: Any, keywords: Keywords) -> Any:
        rows = streams.row_shape(x, 2, keywords.per_row)
        if (
            not isinstance(routing, Routing)
            or routing.weight is None
            or routing.index.shape != rows
        ):
            raise FlowError(
                "MixtureOfDepths needs a Routing with an index (0 to run, 1 to skip) and a weight "
                f"for each token of {rows}. Use its own router."
            )
        slots, router = read_slots(routing, rows, 2), active_module(self.router)
        log.report(self, routing, rows)
        is_ours = isinstance(router, DepthRouter) and routing.logits is not None
        tokens = Tokens(x, slots, router.most_tokens(rows[1]) if is_ours else None)
        block = self.branches["block"]
        return run_block(block, tokens, keywords.per_row, keywords.whole, self.residual)


_DepthRouter = DepthRouter  # the name in stored pickles
