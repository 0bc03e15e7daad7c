"""Running a block on each sequence's chosen tokens, so that it never attends to a filler.

The chosen tokens of a sequence are packed to the front of `[B, k, D]`. Where sequences have
different numbers of them, the shorter are filled up with zeros, but only for a block that takes a
mask or that looks at each token alone. Any other block is called once for each length.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._callables import callee_of
from ..errors import FlowError, kind_of, shape_or_kind
from ..interop.dynamo import refuse_vmap
from ..interop.pytorch import assert_on_device, check, class_of, is_fake, require_on_device
from ..routing import dispatch, keywords, streams
from ..routing.choice import Slots, refuse_first_bad_index
from ..routing.idle import attach_zero_grads, parameters_of, runs_when_idle
from ..routing.routed import locate_in_part, run_part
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
