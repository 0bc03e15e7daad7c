"""`EarlyExitClassifier`: a classifier's own modules, arranged as a cascade."""

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput, SequenceClassifierOutput

from ...calibration.report import Calibration, warn_if_useless
from ...errors import FlowError, kind_of, shape_or_kind
from ...routers.halting import ThresholdHalting
from ...routing.calibrated import thresholds_of
from ...routing.cascade import (
    Cascade,
    is_calibration_current,
    note_calibrated,
    set_thresholds,
    watch_too,
)
from . import folders
from .families import family_of, layers_of
from .parts import ExitHead, LayerStage, OwnHead, Stream


class EarlyExitClassifier(nn.Module):
    """What `flowroute.hf.early_exit` returns. Call it as you would call the model.

    Attributes:
        model: The classifier that it was made from. The two share their modules and weights.
        cascade: Has a stage for each layer. Its path in a record is `"cascade"`.
    """

    model: Any
    cascade: Cascade
    accepts_loss_kwargs = False  # or `Trainer` would take `**refused` for an invitation

    def __init__(self, model: Any, after: Sequence[int]) -> None:
        super().__init__()
        config, layers = model.config, layers_of(model)
        heads = [
            ExitHead(config.hidden_size, config.num_labels, model.device) if n in after else None
            for n in range(1, len(layers))
        ]
        self.embeddings = model.base_model.embeddings
        self.cascade = Cascade(
            [LayerStage(layer, config, n == len(layers)) for n, layer in enumerate(layers, 1)],
            [*heads, OwnHead(family_of(model).head(model))],
            ThresholdHalting([math.inf] * len(after)),
        )
        watch_too(self.cascade, self.embeddings)
        vars(self)["model"] = model  # as a child, it would give each weight a second key
        self._calibration: Calibration | None = None

    def forward(
        self,
        first: Tensor | None = None,
        /,
        attention_mask: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        interpolate_pos_encoding: bool | None = None,
        labels: Tensor | None = None,
        **refused: Any,
    ) -> Any:
        """Return the model's kind of output, with `logits`, and with `loss` if there are `labels`.

        Each row has the logits of the exit at which it left. `first` stands for `input_ids` or
        `pixel_values`.
        """
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "token_type_ids": token_type_ids,
            "pixel_values": pixel_values,
            "interpolate_pos_encoding": interpolate_pos_encoding,
        }
        require_one_class(labels)
        logits: Any = self.cascade(embed(self, first, inputs | refused))
        loss: Any = (
            None if labels is None else nn.functional.cross_entropy(logits, labels.flatten())
        )
        is_text = "input_ids" in family_of(self.model).inputs
        return (SequenceClassifierOutput if is_text else ImageClassifierOutput)(loss, logits)

    @property
    def report(self) -> Calibration | None:
        """The calibration that set the thresholds. It is None once they or the weights change."""
        thresholds = thresholds_of(self.cascade.until)
        if self._calibration is None or thresholds is None:
            return None
        is_current = tuple(thresholds.tolist()) == self._calibration.thresholds
        return self._calibration if is_current and is_calibration_current(self.cascade) else None

    def set_agreement(self, agreement: float) -> Calibration:
        """Set the thresholds for another agreement, and return the new `report`. No layer runs."""
        if self.report is None:
            raise FlowError(
                "The weights or the thresholds have been changed or loaded since early_exit ran, "
                "so its measurements may not hold. Call flowroute.hf.early_exit on the model again."
            )
        report = self.report.at(agreement)
        adopt(self, report)
        warn_if_useless(report)
        return report

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the model with its exits and its report, for `flowroute.hf.from_pretrained`."""
        folders.save(self, folder)

    @property
    def config(self) -> Any:
        """The model's configuration."""
        return self.model.config

    @property
    def device(self) -> torch.device:
        """The model's device."""
        return self.model.device  # type: ignore[no-any-return]

    @property
    def dtype(self) -> torch.dtype:
        """The model's type."""
        return self.model.dtype  # type: ignore[no-any-return]

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return super().train(mode)


def adopt(fast: EarlyExitClassifier, report: Calibration) -> None:
    set_thresholds(fast.cascade, report.thresholds)
    note_calibrated(fast.cascade)
    fast._calibration = report


def require_one_class(labels: Any) -> None:
    """A model whose `problem_type` is not set learns it from its first labels."""
    if isinstance(labels, Tensor) and math.prod(labels.shape[1:]) > 1:
        raise FlowError(
            f"`labels` has {shape_or_kind(labels)}, as for several labels at once, but early exit "
            "keeps only each row's largest class. If the model does pick one class, pass its "
            "number for each row, or no labels."
        )


def embed(fast: EarlyExitClassifier, first: Any, inputs: dict[str, Any]) -> Stream:
    """The cascade's stream for the arguments of a call."""
    family = family_of(fast.model)
    main, given = family.inputs[0], {name: x for name, x in inputs.items() if x is not None}
    if first is not None:
        if main in given:
            raise FlowError(f"`{main}` is given both by position and by name. Pass it once.")
        given[main] = first
    for name, value in given.items():
        if name not in family.inputs:
            raise FlowError(
                f"With early exit, {kind_of(fast.model)} takes {', '.join(family.inputs)} and "
                f"labels, but not {name!r}. Leave it out, or call the model without early exit."
            )
        if not isinstance(value, Tensor) and name != "interpolate_pos_encoding":
            raise FlowError(
                f"`{name}` is {kind_of(value)}. Pass tensors by name, as in model(**batch), and "
                "call the tokenizer or the processor with return_tensors='pt'."
            )
    rank, form = (2, "tokens") if main == "input_ids" else (4, "channels, height, width")
    if main not in given or given[main].ndim != rank:
        raise FlowError(f"`{main}` is {shape_or_kind(given.get(main))}. Pass [rows, {form}].")
    for name in ("attention_mask", "token_type_ids"):
        if name in given and given[name].shape != given[main].shape:
            raise FlowError(
                f"`{name}` has {shape_or_kind(given[name])}, and `{main}` has "
                f"{shape_or_kind(given[main])}. Pass one number for each token."
            )
    mask = given.get("attention_mask")
    if main == "pixel_values":
        given[main] = given[main].to(fast.dtype)
    hidden = fast.embeddings(**{name: given[name] for name in family.embedded if name in given})
    return hidden, None if mask is None else mask.bool()
