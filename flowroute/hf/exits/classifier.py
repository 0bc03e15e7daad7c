"""`EarlyExitClassifier`: a classifier's own modules, arranged as a cascade."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput, SequenceClassifierOutput

from ..._callables import keywords_of
from ...calibration.exits import WithExits
from ...errors import FlowError, kind_of, shape_or_kind
from ...routers.halting import ThresholdHalting
from ...routing.cascade import Cascade, watch_too
from . import folders
from .families import family_of, layers_of
from .parts import ExitHead, LayerStage, OwnHead
from .reruns import Plan, Rerun

_OPTIONS = ("interpolate_pos_encoding",)  # inputs that are no tensors


class EarlyExitClassifier(WithExits):
    """What `flowroute.hf.early_exit` returns. Call it as you would call the model.

    Attributes:
        model: The classifier that it was made from. The two share their modules and weights.
        cascade: Has a stage for each layer. Its path in a record is `"cascade"`.
    """

    accepts_loss_kwargs = False  # or `Trainer` would take `**others` for an invitation
    _plan: Plan | None = None

    def __init__(self, model: Any, after: Sequence[int], plan: Plan | None = None) -> None:
        """A model that has no `Family` needs a `plan`."""
        super().__init__()
        layers, family = layers_of(model), family_of(model)
        heads: list[Any] = [ExitHead() if n in after else None for n in range(1, len(layers))]
        stages: list[nn.Module]
        if family is not None:
            self.embeddings = upstream = model.base_model.embeddings
            vars(self)["model"] = model  # as a child, it would give each weight a second key
            stages = [
                LayerStage(x, model.config, n == len(layers)) for n, x in enumerate(layers, 1)
            ]
            heads.append(OwnHead(family.head(model)))
        else:
            assert plan is not None
            self.model, upstream, self._plan = model, model, plan
            stages = [nn.Identity() for _ in layers]  # the stage of an exit runs those before it
            for start, stop in zip([0, *after], [*after, None], strict=True):
                stages[(stop or 0) - 1] = Rerun(model, plan, start, stop)
            heads.append(nn.Identity())
        self.cascade = Cascade(
            stages,
            heads,
            ThresholdHalting([math.inf] * len(after)),
            whole=["options"] if plan else [],
        )
        watch_too(self.cascade, upstream)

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
        **others: Any,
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
        stream, options = stream_of(self, first, inputs | others)
        logits: Any = self.cascade(stream, **options)
        loss: Any = (
            None if labels is None else nn.functional.cross_entropy(logits, labels.flatten())
        )
        is_image = self.model.main_input_name == "pixel_values"
        return (ImageClassifierOutput if is_image else SequenceClassifierOutput)(loss, logits)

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


def require_one_class(labels: Any) -> None:
    """A model whose `problem_type` is not set learns it from its first labels."""
    if isinstance(labels, Tensor) and math.prod(labels.shape[1:]) > 1:
        raise FlowError(
            f"`labels` has {shape_or_kind(labels)}, as for several labels at once, but early exit "
            "keeps only each row's largest class. If the model does pick one class, pass its "
            "number for each row, or no labels."
        )


def stream_of(
    fast: EarlyExitClassifier, first: Any, inputs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The cascade's stream and keywords for the arguments of a call."""
    family, main = family_of(fast.model), fast.model.main_input_name
    taken = _inputs_of(fast.model) if family is None else family.inputs
    given = {name: x for name, x in inputs.items() if x is not None}
    if first is not None:
        if main in given:
            raise FlowError(f"`{main}` is given both by position and by name. Pass it once.")
        given[main] = first
    for name, value in given.items():
        if name not in taken:
            raise FlowError(
                f"With early exit, {kind_of(fast.model)} takes {', '.join(taken)} and "
                f"labels, but not {name!r}. Leave it out, or call the model without early exit."
            )
        if not isinstance(value, Tensor) and name not in _OPTIONS:
            raise FlowError(
                f"`{name}` is {kind_of(value)}. Pass tensors by name, as in model(**batch), and "
                "call the tokenizer or the processor with return_tensors='pt'."
            )
    rank, form = (2, "tokens") if main == "input_ids" else (4, "channels, height, width")
    is_known = main in ("input_ids", "pixel_values") and (family is not None or rank == 2)
    if main not in given or (is_known and given[main].ndim != rank):
        raise FlowError(f"`{main}` is {shape_or_kind(given.get(main))}. Pass [rows, {form}].")
    for name in ("attention_mask", "token_type_ids"):
        if name in given and given[name].shape != given[main].shape:
            raise FlowError(
                f"`{name}` has {shape_or_kind(given[name])}, and `{main}` has "
                f"{shape_or_kind(given[main])}. Pass one number for each token."
            )
    mask = given["attention_mask"].bool() if "attention_mask" in given else None
    if given[main].is_floating_point():
        given[main] = given[main].to(fast.dtype)
    if family is None:
        options = {name: given.pop(name) for name in _OPTIONS if name in given}
        return (None, mask, given), {"options": options}
    hidden = fast.embeddings(**{name: given[name] for name in family.embedded if name in given})
    return (hidden, mask), {}


def _inputs_of(model: Any) -> list[str]:
    """A tokenizer may return token types, which a model that has none takes and drops."""
    signature = keywords_of(model.forward)
    names = [] if signature is None else [*signature.named]
    names += (
        ["token_type_ids"] if signature and signature.variadic and "attention_mask" in names else []
    )
    others = (
        x for x in names if x not in ("labels", "return_dict") and not x.startswith("output_")
    )
    return list(dict.fromkeys([model.main_input_name, *others]))
