"""Which classifiers `early_exit` serves, and where four common ones keep their parts.

Those four run their layers directly, which is faster than `reruns.py`, and can be compiled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers
from torch import nn

from ...errors import FlowError, kind_of
from .reruns import path_of_layers

_TOKENS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class Family:
    layers: str  # the path of their list, in the base model
    head: Callable[[Any], list[nn.Module]]  # from the first token [rows, 1, dim] to the logits
    inputs: tuple[str, ...]  # the keywords of a call, with the main input first
    embedded: tuple[str, ...]  # those of them that go to the embeddings


_FAMILIES = {
    "BertForSequenceClassification": Family(
        "encoder.layer",
        lambda model: [model.bert.pooler, model.dropout, model.classifier],
        _TOKENS,
        ("input_ids", "token_type_ids"),
    ),
    "DistilBertForSequenceClassification": Family(
        "transformer.layer",
        lambda model: [
            nn.Flatten(),
            model.pre_classifier,
            nn.ReLU(),
            model.dropout,
            model.classifier,
        ],
        _TOKENS,  # its tokenizer may return token types, which the model itself takes and drops
        ("input_ids",),
    ),
    "RobertaForSequenceClassification": Family(
        "encoder.layer",
        lambda model: [model.classifier],
        _TOKENS,
        ("input_ids", "token_type_ids"),
    ),
    "ViTForImageClassification": Family(
        "layers",
        lambda model: [model.vit.layernorm, nn.Flatten(), model.classifier],
        ("pixel_values", "interpolate_pos_encoding"),
        ("pixel_values", "interpolate_pos_encoding"),
    ),
}


def family_of(model: Any) -> Family | None:
    """A subclass has none, since its `forward` may do anything."""
    name = type(model).__name__
    return (
        _FAMILIES[name]
        if name in _FAMILIES and type(model) is getattr(transformers, name)
        else None
    )


def layers_of(model: Any) -> list[nn.Module]:
    if (family := family_of(model)) is not None:
        return list(model.base_model.get_submodule(family.layers))
    return [] if (path := path_of_layers(model)) is None else list(model.get_submodule(path))


def require_served(model: Any) -> None:
    name = type(model).__name__
    is_theirs = isinstance(model, transformers.PreTrainedModel)
    if not is_theirs or model.base_model is model or model.can_generate():
        raise FlowError(
            f"hf.early_exit does not serve {kind_of(model)}. Pass a classifier of transformers, "
            "such as a BertForSequenceClassification, with no wrapper. For any other classifier, "
            "use flowroute.early_exit."
        )
    config = model.config
    if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
        raise FlowError(
            f"This {name} does not pick one of several classes: num_labels is {config.num_labels}, "
            f"and problem_type is {config.problem_type!r}. Build a Cascade, and tell "
            "flowroute.calibrate with agrees= which answers count as equal."
        )
    for flag in ("is_decoder", "is_encoder_decoder"):
        if getattr(config, flag, False):
            raise FlowError(f"This {name} has {flag}=True. Pass an encoder.")
    devices = {str(weight.device) for weight in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise FlowError(
            f"This {name} has its weights on {' and '.join(sorted(devices))}. Load it onto one "
            "device, with nothing offloaded."
        )
    if len(layers_of(model)) < 2:
        raise FlowError(
            f"This {name} has no layer that a row could skip. Pass a model that holds several "
            "layers in a list."
        )
