"""Which tokens in a call of a `transformers` model are real, and which are padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache

from ..errors import FlowError, shape_or_kind
from ..patterns.contributions import up_to_last_label

_MASKED_SCORE = -1e3  # an additive mask has -1e4, -inf or its type's lowest value


def real_tokens(arguments: Mapping[str, Any], labels: Any) -> Tensor | None:
    """A bool mask [batch, tokens], or None if all tokens are real.

    `arguments` are the call's, by name. `labels` are those of the Trainer's batch.
    """
    mask = _mask_of(arguments, labels)
    return None if mask is None or mask.all() else mask  # None also fits rows that aren't tokens


def _mask_of(arguments: Mapping[str, Any], labels: Any) -> Tensor | None:
    has_two_stacks = "decoder_input_ids" in arguments  # its own layers come after the decoder
    side = "decoder_" if has_two_stacks else ""
    inputs = [arguments.get(side + name) for name in ("input_ids", "inputs_embeds")]
    shape = next((x.shape[:2] for x in inputs if isinstance(x, Tensor)), None)
    mask = _read(arguments.get(side + "attention_mask"))
    if mask is not None and shape is not None:
        end = mask.shape[1]  # a cache's tokens come first
        if any(isinstance(x, Cache) and x.is_compileable for x in arguments.values()):
            # A static cache's free places come last.
            end = max(int(mask.any(0).cumsum(0).argmax()) + 1, shape[1])
        return mask[:, :end][:, -shape[1] :].expand(shape[0], -1)
    if mask is not None:
        return mask
    # The collators give a decoder no mask. Its padding is what follows the last label.
    is_decoder = has_two_stacks or arguments.get("encoder_hidden_states") is not None
    if is_decoder and isinstance(labels, Tensor) and labels.shape == shape:
        return up_to_last_label(labels)
    return None


def _read(mask: Any) -> Tensor | None:
    if isinstance(mask, Mapping):  # one for each kind of attention, all with the same padding
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3, 4):
        raise FlowError(
            f"RoutingCallback can't find the padding in the attention mask ({shape_or_kind(mask)})."
            " Pass a mask of shape [batch, tokens], or [batch, heads, queries, keys]."
        )
    if mask.ndim == 2:
        return mask != 0
    is_additive = mask.ndim == 4 and mask.is_floating_point()
    attends = mask > _MASKED_SCORE if is_additive else mask != 0
    return attends.flatten(1, -2).any(1)  # padding is a key that no query attends to
