"""The stages and heads of a classifier whose family we know.

Their stream is `(hidden, mask)`: [rows, tokens, dim], and bools [rows, tokens] or None.

A classifier's own head reads only the first token. In the last layer the others still take part in
the attention, but they skip the MLP, which is two thirds of a layer's work.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_bidirectional_mask

from ...calibration.heads import ExitHead as ExitHead  # stored pickles name it here
from ...interop.dynamo import is_eager
from ...interop.pytorch import has_call_hooks, is_fake, is_surely
from ...routing.streams import map_tensors

Stream = tuple[Tensor, Tensor | None]
_SPARE = 2  # rows. With one, the attention of torch 2.11 asks whether the batch has a single row.


class LayerStage(nn.Module):
    """One of the model's layers, with the attention mask for the rows that are still in."""

    is_last = False  # if true, only the first token of its output is read

    def __init__(self, layer: nn.Module, config: Any, is_last: bool) -> None:
        super().__init__()
        self.layer, self.config, self.is_last = layer, config, is_last

    def forward(self, stream: Stream) -> Stream:
        hidden, mask = stream
        # A layer that works in chunks of tokens needs their number to stay a multiple.
        may_trim = is_eager() and not is_fake(hidden) and not self.config.chunk_size_feed_forward
        if mask is not None and may_trim:
            hidden, mask = _trimmed(hidden, mask)
        if is_surely(hidden.shape[0] == 1) or is_surely(hidden.shape[0] > 1):
            return self._run(hidden, mask), mask
        # A graph goes on after the last row has left, and these layers fail on zero rows.
        return self._run(*map_tensors(_with_spare_rows, (hidden, mask)))[:-_SPARE], mask

    def _run(self, hidden: Tensor, mask: Tensor | None) -> Any:
        attention = create_bidirectional_mask(
            config=self.config, inputs_embeds=hidden, attention_mask=mask
        )
        if self.is_last and not self.config.chunk_size_feed_forward:
            return first_token(self.layer, hidden, attention)
        return self.layer(hidden, attention)


def _with_spare_rows(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_ones((_SPARE, *x.shape[1:]))])


def used_length(mask: Tensor) -> int:
    """Without the padding that only the rows which have left had called for."""
    used = mask.any(0).nonzero()
    return int(used[-1]) + 1 if len(used) else mask.shape[1]


def _trimmed(hidden: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if (length := used_length(mask)) == mask.shape[1]:
        return hidden, mask
    return hidden[:, :length].contiguous(), mask[:, :length]


class OwnHead(nn.Module):
    """The model's own modules after its last layer. They read only the first token."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*modules)

    def forward(self, stream: Stream) -> Tensor:
        return self.layers(stream[0][:, :1])  # type: ignore[no-any-return]


def _bert(layer: Any, hidden: Tensor, mask: Any) -> Any:
    return layer.feed_forward_chunk(layer.attention(hidden, mask)[0][:, :1].contiguous())


def _distilbert(layer: Any, hidden: Tensor, mask: Any) -> Any:
    first = layer.attention(hidden, attention_mask=mask)[0][:, :1] + hidden[:, :1]
    first = layer.sa_layer_norm(first)
    return layer.output_layer_norm(layer.ffn(first) + first)


def _vit(layer: Any, hidden: Tensor, mask: Any) -> Any:
    first = layer.attention(layer.layernorm_before(hidden), mask)[0][:, :1] + hidden[:, :1]
    return layer.mlp(layer.layernorm_after(first)) + first


_BY_CLASS: dict[str, Callable[[Any, Tensor, Any], Any]] = {
    "BertLayer": _bert,
    "RobertaLayer": _bert,
    "TransformerBlock": _distilbert,
    "ViTLayer": _vit,
}


def first_token(layer: nn.Module, hidden: Tensor, mask: Any) -> Any:
    """[rows, tokens, dim] -> [rows, 1, dim]. It calls the whole layer if that could do more."""
    cls = type(layer)
    is_known = cls.__module__.startswith("transformers.") and cls.__name__ in _BY_CLASS
    if not is_known or layer.training or has_call_hooks(layer) or "forward" in layer.__dict__:
        return layer(hidden, mask)[:, :1]
    return _BY_CLASS[cls.__name__](layer, hidden, mask)
