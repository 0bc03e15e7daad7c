"""`MixtureOfDepths`: a block that only some of each sequence's tokens go through.

The chosen tokens of a sequence are packed to the front of `[B, k, D]`. Where sequences have
different numbers of them, the shorter are filled up with zeros, but only for a block that takes a
mask or that looks at each token alone. Any other block is called once for each length.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import callee_of
from ..errors import FlowError, kind_of, require_size, shape_or_kind
from ..interop.dynamo import refuse_vmap
from ..interop.pytorch import (
    assert_on_device,
    check,
    class_of,
    is_fake,
    is_instance,
    require_on_device,
    unwrap,
)
from ..interop.transformers import refuse_cache
from ..interop.wrappers import active_module
from ..routers.balancing import require_ratio
from ..routers.depth import DepthRouter
from ..routing import dispatch, keywords, streams
from ..routing.choice import Routing, Slots, read_slots, refuse_first_bad_index, whole_batch_choice
from ..routing.idle import (
    attach_zero_grads,
    owed_to_router,
    parameters_of,
    runs_when_idle,
    skips_idle_branches,
)
from ..routing.recording import log
from ..routing.routed import Keywords, listed_names, locate_in_part, run_part
from ..routing.switch import Switch
from .mlps import GatedMLP

_TORCHS_MASK = "src_key_padding_mask"  # true for padding
_MASKS = ("valid", _TORCHS_MASK)
_BY_TOKEN = (
    *(nn.Identity, nn.Linear, nn.Dropout, nn.LayerNorm, nn.RMSNorm, nn.Sequential, GatedMLP),
    *(nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid),
)

_NEEDS_A_MASK = (
    "Sequences may run different numbers of tokens, and the block takes no mask, so it needs a "
    "call for each length. But {}. Let its `forward` take `valid`, which is [B, k] and false for "
    "the zeros that fill a sequence up, or {}."
)
_IN_A_GRAPH = "a graph has a fixed number of calls", "compile without fullgraph"
_ON_RANKS = "other ranks wait for each call", "shard the MixtureOfDepths in place of the block"
_SCALARS = int | float | str | None
_FIXED = Tensor | _SCALARS
_NO_TOKEN = (
    "The block gave NaN for a sequence in which no token runs, and that would reach its gradients. "
    "Attend with scaled_dot_product_attention, which gives zeros there, or train in training mode."
)
_BAD_INDEX = "MixtureOfDepths got another index than 0 or 1."
_NOT_OURS = "The routing runs another number of tokens than `share` does. Leave out its `logits`."


class Tokens:
    """One call's batch of sequences [B, T, D], with a routing in which 0 means to run.

    `most` is how many tokens run in a sequence with no padding, if that is known without a look.
    """

    def __init__(self, x: Tensor, slots: Slots, most: int | None) -> None:
        self.x, self._slots, self._most = x, slots, most
        bins = dispatch.bins_of(slots.index, slots.keep, 2).reshape(slots.row_shape)
        self._bins = bins if bins.device == x.device else bins.to(x.device)
        weight = x.new_ones(slots.row_shape) if slots.weight is None else slots.weight
        self.chosen, self.weight = self._bins == 0, weight.reshape(slots.row_shape)  # [B, T]
        self.counts = self.chosen.sum(1)  # [B]
        self.order = dispatch.stable_order((~self.chosen).long())  # [B, T]: the chosen first
        self.has_padding = slots.keep is not None
        # Whether sequences may differ in length. Unlike whether they do, all ranks agree on that.
        self.is_ragged = most is None or self.has_padding

    def lengths(self) -> list[int]:
        """The different counts, rising. This is the one read from the device."""
        is_bad = ((self._bins < 0) | (self._bins == 2)).any()
        try:
            has_bad, *counts = torch.cat([is_bad.long()[None], self.counts]).tolist()
        except RuntimeError:
            refuse_vmap(self.counts)
            raise
        if has_bad:
            refuse_first_bad_index(self._slots, 2)
        lengths = sorted(set(counts)) or [0]
        self.is_ragged |= len(lengths) > 1
        return lengths

    def width(self) -> int:
        """A length that holds every sequence, for a graph or for fake tensors."""
        if is_fake(self.x) and not torch.compiler.is_compiling():
            return self.x.shape[1] if self._most is None else self._most
        assert_on_device(((self._bins >= 0) & (self._bins != 2)).all(), _BAD_INDEX)
        if self._most is not None:
            fits = self.counts <= self._most if self.is_ragged else self.counts == self._most
            assert_on_device(fits.all(), _NOT_OURS)
            return self._most
        if self.x.shape[1] < 2:
            return self.x.shape[1]
        # At least 2, since many operators ask whether a size is 1, which a graph could not tell.
        longest: Any = torch.cat([self.counts, self.counts.new_full((1,), 2)]).max().item()
        check(longest >= 2)
        check(longest <= self.x.shape[1])
        return longest  # type: ignore[no-any-return]


def run_block(
    block: nn.Module,
    tokens: Tokens,
    per_row: dict[str, Any],
    per_pair: tuple[str, ...],
    whole: dict[str, Any],
    residual: bool,
) -> Tensor:
    """The sequences, with the block's output times its weight added to each chosen token.

    `per_pair` names those of the `whole` keywords that have an entry for each pair of tokens.
    """
    pairs: dict[str, Tensor | None] = {}
    if per_pair:
        pairs = {
            name: _checked_pairs(name, whole[name], tokens.x) for name in per_pair if name in whole
        }
        whole = {name: value for name, value in whole.items() if name not in pairs}
    x, everyone = tokens.x, torch.arange(tokens.x.shape[0], device=tokens.x.device)

    def run(sequences: Tensor, k: int, is_idle: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The place of each of these sequences' first k tokens, and its new value."""
        place = sequences[:, None], tokens.order[sequences].narrow(1, 0, k)
        runs, before = tokens.chosen[place], x[place]  # [b, k] and [b, k, D]
        kwargs = (
            streams.map_tensors(
                lambda value: value[place], per_row, lambda array: _at(array, place)
            )
            | whole
        )
        for name, value in pairs.items():
            kwargs[name] = None if value is None else _between(value, *place)
        if tokens.is_ragged:
            kwargs = kwargs | _masks(block, runs, kwargs.get(_TORCHS_MASK), tokens.has_padding)
        out = _call(block, before.masked_fill(~runs[..., None], 0), kwargs, is_idle)
        if tokens.is_ragged and out.requires_grad and not (_shows_a_filler(block) or is_idle):
            is_fine = runs.any(1) | ~out.isnan().any((1, 2))  # [b]
            out.register_hook(lambda _: require_on_device(is_fine.all(), _NO_TOKEN))
        change = (out - before if residual else out).masked_fill(~runs[..., None], 0)
        weight = tokens.weight[place].masked_fill(~runs, 0)[..., None]
        return place[0].expand_as(runs), place[1], before + (weight * change).to(x.dtype)

    is_waited_for, in_graph = runs_when_idle(block, "auto"), torch.compiler.is_compiling()
    if tokens.is_ragged and (in_graph or is_waited_for) and not _ignores_fillers(block):
        raise FlowError(_NEEDS_A_MASK.format(*_IN_A_GRAPH if in_graph else _ON_RANKS))
    if in_graph or is_fake(x):
        *place, after = run(everyone, tokens.width())
    elif not (lengths := tokens.lengths())[-1]:
        if not is_waited_for:
            unused = [tokens.weight, per_row, pairs, whole, *parameters_of(block)]
            return attach_zero_grads(x.clone(), unused if torch.is_grad_enabled() else [])  # type: ignore[no-any-return]
        *place, after = run(everyone, min(x.shape[1], 1), is_idle=True)
    elif len(lengths) == 1 or _ignores_fillers(block):
        *place, after = run(everyone, lengths[-1])
    else:
        _refuse_caches(block, whole)
        groups, may_have_rows = [], False
        for value in whole.values():
            may_have_rows |= not isinstance(value, _SCALARS)
        for k in filter(None, lengths):
            members = everyone[tokens.counts == k]
            # A `whole` keyword may have an entry for each sequence, so with one they all go along.
            found = (
                [part[members] for part in run(everyone, k)] if may_have_rows else run(members, k)
            )
            groups.append([part.flatten(0, 1) for part in found])
        *place, after = map(torch.cat, zip(*groups, strict=True))
    return x.index_put(tuple(place), after)


def _checked_pairs(name: str, value: Any, x: Tensor) -> Tensor | None:
    """[B or 1, ..., T, T] -> [B, ..., T, T]"""
    if value is None:
        return None
    n_sequences, length = x.shape[:2]
    fits = isinstance(value, Tensor) and value.ndim >= 3 and value.shape[-2:] == (length, length)
    if not fits or (value.shape[0] != 1 and value.shape[0] != n_sequences):
        raise FlowError(
            f"{name!r} is in `per_pair`, so it needs the shape [{n_sequences} or 1, ..., {length}, "
            f"{length}], but got {shape_or_kind(value)}. A mask that also covers the tokens in a "
            "cache can't be used: turn the cache off."
        )
    return value.expand(n_sequences, *value.shape[1:])  # type: ignore[no-any-return]


def _between(pairs: Tensor, sequences: Tensor, places: Tensor) -> Tensor:
    """[B, ..., T, T] -> [b, ..., k, k], for `sequences` [b, 1] and their `places` [b, k]."""
    chosen = pairs[sequences[..., None], ..., places[:, :, None], places[:, None, :]]
    return chosen.movedim((1, 2), (-2, -1))


def _at(array: Any, place: tuple[Tensor, Tensor]) -> Any:
    """As `tensor[place]`, for a NumPy array."""
    return array[place[0].cpu().numpy(), place[1].cpu().numpy()]


def _ignores_fillers(block: nn.Module) -> bool:
    if layers := keywords.layers_of(block):
        are_passed = all(keywords.gets_through(block, name) for name in _MASKS)
        return are_passed and all(map(_ignores_fillers, layers))
    if any(keywords.names(block, name) for name in _MASKS):
        return True
    callee = callee_of(block)
    return isinstance(callee, nn.Module) and all(
        class_of(module) in _BY_TOKEN and len(getattr(module, "normalized_shape", "1")) == 1
        for module in callee.modules()
    )


def _shows_a_filler(block: nn.Module) -> bool:
    """Whether a sequence with no token shows the block its first filler, as if it were one.

    Attention to no token at all is NaN, which would reach the gradients. But in evaluation the
    block may keep what it sees in a cache, so there a backward pass through a NaN is refused. A
    graph can't hold that check.
    """
    return torch.is_grad_enabled() and (block.training or torch.compiler.is_compiling())


def _refuse_caches(block: nn.Module, whole: dict[str, Any]) -> None:
    """Several calls, each with fillers, would all write to a keyword that can change."""
    for name, value in whole.items():
        items = value if isinstance(value, tuple) else (value,)
        if keywords.takes(block, name) and not all(isinstance(x, _FIXED) for x in items):
            why = f"{name!r} is {kind_of(value)}, which every call might write to"
            raise FlowError(_NEEDS_A_MASK.format(why, "pass only tensors and plain values"))


def _masks(block: nn.Module, runs: Tensor, own: Any, has_padding: bool) -> dict[str, Tensor]:
    """`own` is the user's mask of torch's kind. `**kwargs` gets `valid` only if the layer did."""
    if _shows_a_filler(block):
        runs = runs | (torch.arange(runs.shape[1], device=runs.device) == 0)
    masks = {"valid": runs} if has_padding or keywords.names(block, "valid") else {}
    if keywords.names(block, _TORCHS_MASK) and runs.shape[0] != 0:  # torch fails on an empty one
        hidden = True if own is None or own.dtype == torch.bool else -torch.inf
        masks[_TORCHS_MASK] = ~runs if own is None else own.masked_fill(~runs, hidden)
    return {name: mask for name, mask in masks.items() if keywords.gets_through(block, name)}


def _call(block: nn.Module, tokens: Tensor, kwargs: dict[str, Any], is_idle: bool) -> Tensor:
    try:
        out = run_part(block, tokens, kwargs, int(not is_idle), [])
    except Exception as error:
        locate_in_part(error, "branch 'block'", f", which got shape {tuple(tokens.shape)}")
        raise
    if not isinstance(out, Tensor) or out.shape != tokens.shape:
        raise FlowError(
            f"The block got shape {tuple(tokens.shape)} and returned {shape_or_kind(out)}. Return "
            "one tensor of the same shape."
        )
    return out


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
