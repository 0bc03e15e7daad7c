"""`MixtureOfDepths`: a block that only some of each sequence's tokens go through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, require_size, shape_or_kind
from ..interop.pytorch import is_instance, unwrap
from ..interop.transformers import refuse_cache
from ..interop.wrappers import active_module
from ..routers.balancing import require_ratio
from ..routers.depth import DepthRouter
from ..routing import streams
from ..routing.choice import Routing, read_slots, whole_batch_choice
from ..routing.idle import attach_zero_grads, owed_to_router, skips_idle_branches
from ..routing.recording import log
from ..routing.routed import Keywords, listed_names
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
        share: The share of each sequence's real tokens that run, rounded up. By default 0.125.
        causal: If false, as for an encoder, evaluation ranks the tokens as training does. By
            default true.
        router: Any router that picks one of the branches "block" and "skip" for each token, in
            place of the default. Its weight takes the place of the logit, and is 1 if it has none.
        residual: Whether the block adds its own input, which is then not added twice.
        per_row: Keywords of shape `[B, T, ...]`, such as positions. The block gets `[B, k, ...]`.
            A first dimension of 1 stands for every sequence.
        per_pair: Keywords of shape `[B, ..., T, T]`, such as an attention mask. The block gets
            `[B, ..., k, k]`. Here too, B may be 1.
        whole: Keywords that the block gets as they are.

    >>> block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    >>> MixtureOfDepths(16, block, share=0.25, residual=True)(torch.randn(3, 8, 16)).shape
    torch.Size([3, 8, 16])
    """

    # Earlier pickles have neither.
    dim: int | None = None
    per_pair: tuple[str, ...] = ()
    branch_order = None  # it is always the same, and so is not saved

    def __init__(
        self,
        dim: int,
        block: Callable[..., Tensor],
        share: float | None = None,
        *,
        causal: bool | None = None,
        router: Callable[..., Any] | None = None,
        residual: bool = False,
        per_row: Iterable[str] = (),
        per_pair: Iterable[str] = (),
        whole: Iterable[str] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"share": share, "causal": causal, "device": device, "dtype": dtype}
        if router is None:
            share, causal = 0.125 if share is None else share, causal is None or causal
            router = DepthRouter(dim, share, causal, device=device, dtype=dtype)
        elif given := [name for name, value in options.items() if value is not None]:
            raise FlowError(
                f"{given[0]!r} is an option of the default router, but `router` was given. Leave "
                "one of the two out."
            )
        branches = {"block": block, "skip": nn.Identity()}
        super().__init__(router, branches, row_dims=2, per_row=per_row, whole=whole)
        self.dim, self.residual = require_size(dim, "dim"), residual
        self.per_pair = listed_names(per_pair, "per_pair")
        if both := [name for name in self.per_pair if name in self.per_row + self.whole]:
            other = "per_row" if both[0] in self.per_row else "whole"
            raise FlowError(
                f"{both[0]!r} is in both `per_pair` and `{other}`. List it in only one."
            )
        self.whole += self.per_pair  # they are whole until the tokens are chosen

    @property
    def share(self) -> float:
        """The share of the tokens that run. You may assign it at any time."""
        numerator, denominator = _router_with(self, "share").share
        return float(numerator / denominator)

    @share.setter
    def share(self, share: float) -> None:
        _router_with(self, "share").share = require_ratio(share, "share", at_most=1)

    @property
    def causal(self) -> bool:
        """Whether evaluation decides for each token alone. You may assign it at any time."""
        return bool(_router_with(self, "causal").causal)

    @causal.setter
    def causal(self, causal: bool) -> None:
        _router_with(self, "causal").causal = causal

    def _run_branches(self, x: Any, routing: Any, keywords: Keywords, is_plain: bool) -> Any:
        if not isinstance(x, Tensor) or x.ndim != 3 or self.dim not in (None, x.shape[2]):
            raise FlowError(
                f"MixtureOfDepths got {shape_or_kind(x)}. Pass [B, T, {self.dim or 'D'}]."
            )
        rows, per_row = (x.shape[0], x.shape[1]), keywords.per_row
        for name, value in per_row.items():
            if not isinstance(value, Tensor) or value.shape[:2] != rows:
                per_row = per_row | {name: _for_each_sequence(value, rows[0])}
                streams.row_shape(x, 2, {name: per_row[name]})
        choice = (
            None
            if isinstance(routing, Routing)
            else whole_batch_choice(routing, self._branch_keys())
        )
        by_token = routing if choice is None else torch.full(rows, choice, device=x.device)
        slots, router = read_slots(by_token, rows, 2), active_module(self.router)
        if slots.k != 1:
            raise FlowError(
                f"The router chose {slots.k} branches for each token, but a token either runs or "
                "skips. Give the router k=1."
            )
        log.report(self, routing, rows, choice)
        is_ours = isinstance(router, DepthRouter) and getattr(routing, "logits", None) is not None
        tokens = Tokens(x, slots, router.most_tokens(rows[1]) if is_ours else None)
        block = self.branches["block"]
        # A block of the user's may keep a cache of its own, of just the chosen tokens.
        if is_instance(unwrap(block), "transformers.modeling_layers", "GradientCheckpointingLayer"):
            refuse_cache(keywords.whole)
        out = run_block(block, tokens, per_row, self.per_pair, keywords.whole, self.residual)
        if slots.weight is not None and slots.weight.requires_grad:
            return out
        if not torch.is_grad_enabled() or skips_idle_branches(self.idle):
            return out
        return attach_zero_grads(out, owed_to_router(self.router, routing, slots.weight))


def _router_with(layer: MixtureOfDepths, option: str) -> Any:
    router = active_module(layer.router)
    if not isinstance(router, DepthRouter):
        raise FlowError(
            f"{option!r} is an option of the default router, but this layer was given a `router`. "
            "Use the options of that router."
        )
    return router


def _for_each_sequence(value: Any, n_sequences: int) -> Any:
    """[1, T, ...] -> [B, T, ...], as for the positions that all sequences share."""

    def expanded(x: Tensor) -> Tensor:
        return x.expand(n_sequences, *x.shape[1:]) if x.ndim > 1 and x.shape[0] == 1 else x

    return streams.map_tensors(expanded, value)


_DepthRouter = DepthRouter  # the name in stored pickles
