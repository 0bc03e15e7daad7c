"""Stages for a classifier that we know only by its structure: a list of layers that run in turn.

What a layer needs beside the hidden state, such as masks and positions, differs by family, and only
the model's own `forward` knows how to make it. So each stage calls that `forward` again, on a
shallow copy in which the layers before the stage return the hidden state that is already there. The
stage's last layer ends the call.

The stream is `(output, mask, inputs)`: a layer's output or None, bools [rows, tokens] or None, and
the model's keywords.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...errors import FlowError
from ...interop.pytorch import children_of, drop_hooks, never_compiled, shallow_copy
from ...routing.streams import map_tensors, tensors_in
from .parts import used_length

Stream = tuple[Any, Tensor | None, dict[str, Any]]


class Plan(NamedTuple):
    """What runs have shown of a model. It is part of the stored format."""

    skips: bool  # whether later stages may skip the modules before the layers, such as embeddings
    trims: bool  # whether a stage may leave out the padding that no row needs any more


PLANS = [Plan(skips, trims) for trims in (True, False) for skips in (True, False)]  # fastest first


def path_of_layers(model: nn.Module) -> str | None:
    """Of the list with the most weights."""
    lists = {path: x for path, x in model.named_modules() if isinstance(x, nn.ModuleList)}
    return max(
        lists, key=lambda path: sum(x.numel() for x in lists[path].parameters()), default=None
    )


def _paths_before(model: Any, layers: str) -> list[str]:
    paths = [f"{model.base_model_prefix}.{name}" for name, _ in model.base_model.named_children()]
    return paths[: next((n for n, x in enumerate(paths) if f"{layers}.".startswith(f"{x}.")), 0)]


class _Reached(BaseException):  # so that the model's own `except Exception` lets it pass
    """Its argument is the output of the stage's last layer."""


class Rerun(nn.Module):
    """Runs the layers from `start` to before `stop`. Without a `stop`, it gives the logits."""

    model: Any

    def __init__(self, model: Any, plan: Plan, start: int, stop: int | None) -> None:
        super().__init__()
        vars(self)["model"] = model  # the classifier around the cascade has it as a child
        self.layers, self.start, self.stop = str(path_of_layers(model)), start, stop
        self.skipped = _paths_before(model, self.layers) if plan.skips and start else []
        self.trims = plan.trims

    @never_compiled
    def forward(self, stream: Stream, options: dict[str, Any]) -> Any:
        output, mask, inputs = _trimmed(stream) if self.trims else stream
        model, layers = self.model, self.layers
        stand_ins: dict[str, Any] = {
            f"{layers}.{n}": lambda *_, **__: output for n in range(self.start)
        }
        stand_ins |= dict.fromkeys(self.skipped, lambda *_, **__: tensors_in(output)[0])
        if self.stop is not None:
            last = f"{layers}.{self.stop - 1}"
            stand_ins[last] = functools.partial(_ending, model.get_submodule(last))
        try:
            logits = _with_stand_ins(model, stand_ins)(
                **inputs | options | only_logits(model)
            ).logits
        except _Reached as reached:
            return reached.args[0], mask, inputs
        if self.stop is not None:
            raise FlowError(f"The model did not call {last!r}. Remove any hook or patch from it.")
        return logits

    def extra_repr(self) -> str:
        return f"{self.layers}[{self.start}:{self.stop or ''}]"


def only_logits(model: Any) -> dict[str, bool]:
    """Keywords that turn off what the configuration may ask for."""
    names = ("output_hidden_states", "output_attentions")
    return {x: False for x in names if getattr(model.config, x, False)} | {"return_dict": True}


def _ending(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise _Reached(layer(*args, **kwargs))


def _stand_in(module: nn.Module, call: Any) -> nn.Module:
    """The model may read a module's attributes, such as its kind of attention, before the call."""
    copy = shallow_copy(module)
    drop_hooks(copy)
    vars(copy)["forward"] = call
    return copy


def _with_stand_ins(model: nn.Module, calls: dict[str, Any]) -> Any:
    copies = {"": shallow_copy(model)}
    for path, call in calls.items():
        holder, (*scopes, name) = copies[""], path.split(".")
        for depth, scope in enumerate(scopes, 1):
            if (key := ".".join(scopes[:depth])) not in copies:
                copies[key] = children_of(holder)[scope] = shallow_copy(children_of(holder)[scope])
            holder = copies[key]
        children_of(holder)[name] = _stand_in(children_of(holder)[name], call)
    for copy in copies.values():
        vars(copy).pop("forward", None)  # such as accelerate's, which would call the original
    return copies[""]


def _trimmed(stream: Stream) -> Stream:
    if (mask := stream[1]) is None or (length := used_length(mask)) == mask.shape[1]:
        return stream
    return map_tensors(  # type: ignore[no-any-return]
        lambda x: x[:, :length].contiguous() if x.shape[:2] == mask.shape else x, stream
    )
