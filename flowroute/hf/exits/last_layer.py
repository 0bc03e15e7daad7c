"""A classifier's own head reads only the first token, so its last layer need not finish the others.

They still take part in the attention. But they skip the MLP, which is two thirds of a layer's work.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...interop.pytorch import has_call_hooks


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
