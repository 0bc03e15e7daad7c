"""A mixture as JSON, and an equal mixture without weights from that JSON.

A description names a class and never imports one. The class is either in `_CLASSES`, or it is that
of a module which the model has built by itself, and which is then copied.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._modules import below
from ..errors import FlowError
from ..experts.grouped import GroupedMLP
from ..experts.linear import GroupedLinear
from ..experts.mlps import GatedMLP
from ..experts.moe import MoE
from ..experts.stacked import StackedExperts
from ..flow.flow import Flow
from ..interop.pytorch import children_of, class_of, shallow_copy, unwrap
from ..routers import (
    ExpertChoiceRouter,
    GumbelRouter,
    LearnedHalting,
    SinkhornRouter,
    ThresholdRouter,
    TopKRouter,
)
from ..routers.scoring import LearnedRouter
from ..routers.simple import FixedRouter
from ..routers.unapplied import defaults_of, set_default
from ..routing.branches import keys_of
from ..routing.calibrated import HasThreshold
from ..routing.switch import Switch

Description = dict[str, Any]

_ROUTERS = TopKRouter, GumbelRouter, SinkhornRouter, ThresholdRouter, ExpertChoiceRouter
_LAYERS = nn.Linear, nn.Dropout, nn.Identity, nn.SiLU, nn.GELU, nn.ReLU
_STACKS = GroupedMLP, GroupedLinear
_HOLDERS = Switch, MoE, GatedMLP, nn.Sequential, nn.ModuleList, nn.ModuleDict
_CLASSES: dict[str, Any] = {
    cls.__name__: cls for cls in (*_ROUTERS, FixedRouter, *_STACKS, *_LAYERS, *_HOLDERS)
}
_SWITCH_OPTIONS = ("row_dims", "per_row", "whole", "idle", "combine")


class UnknownPartError(FlowError):
    """The description is sound, but only the user's code can make one of its parts."""


def describe(module: Any, dtype: torch.dtype) -> Description:
    """It never fails, since a failure would cost the weights. `dtype` is the model's."""
    if not isinstance(module, nn.Module):
        return {"copy_of": "function", "settings": str(getattr(module, "__name__", ""))}
    module, cls = unwrap(module), class_of(module)
    children = {name: x for name, x in children_of(module).items() if x is not None}
    description: Description
    if _CLASSES.get(cls.__name__) is cls:
        options, children = ({}, children) if cls in _HOLDERS else (_options_of(module, cls), {})
        children |= {name: options.pop(name) for name in list(options) if callable(options[name])}
        description = {"class": cls.__name__, "options": options}
    else:
        description = {"copy_of": cls.__name__, "settings": _settings_of(module)}
        if isinstance(module, HasThreshold):  # calibration changes them, and they are saved
            del description["settings"]
        if base := next((x for x in cls.__mro__ if x in (*_ROUTERS, *_STACKS)), None):
            inherited = _options_of(module, base).items()  # to check a `rebuild` by
            description["options"] = {name: x for name, x in inherited if not callable(x)}
    if isinstance(module, Switch):
        description["options"] = {name: _plain(getattr(module, name)) for name in _SWITCH_OPTIONS}
        children = {"router": module.router} | children
    if isinstance(module, (LearnedRouter, LearnedHalting)):
        description["defaults"] = sorted(defaults_of(module))
    if isinstance(module, StackedExperts) and isinstance(keys_of(module)[0], str):
        description["names"] = keys_of(module)
    own = {x.dtype for x in module.parameters(recurse=False) if x.is_floating_point()}
    if len(own) == 1 and own != {dtype}:
        description["dtype"] = str(*own).removeprefix("torch.")
    if children:  # a list, since their order matters and JSON files are often sorted
        description["parts"] = [{"name": k, **describe(x, dtype)} for k, x in children.items()]
    return description


def _options_of(module: Any, cls: type) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters.values()
    names = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    options: dict[str, Any] = {name: getattr(module, name, None) for name in names}
    if "bias" in options:
        options["bias"] = getattr(module, "down_proj_bias", options["bias"]) is not None
    if getattr(module, "balance_bias", None) is not None:
        options["bias_rate"] = options["bias_rate"] or 0.0
    if options.get("n_groups") == 1:  # it has no effect there, and pruning may have outrun it
        options["group_best"] = min(options["group_best"], options["n_branches"])
    return {k: _plain(x) for k, x in options.items() if k not in ("device", "dtype")}


def _plain(value: Any) -> Any:
    """A schedule may have assigned an option as a tensor or a NumPy number."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _settings_of(module: nn.Module) -> str:
    return "" if isinstance(module, Switch) else module.extra_repr()


def build(description: Description, path: str, nearby: Callable[[], list[nn.Module]]) -> nn.Module:
    """The module, on the default device. `nearby` lists the modules that it may be a copy of."""
    parts = {
        part["name"]: build(part, below(path, part["name"]), nearby)
        for part in description.get("parts", ())
    }
    options = description.get("options", {})
    if "class" in description:
        module = _construct(_CLASSES[description["class"]], options, parts)
    else:
        module = _copy(description["copy_of"], description.get("settings"), path, nearby())
    for name, part in parts.items():
        setattr(module, name, part)
    if isinstance(module, Switch):
        *row_options, module.combine = (options[name] for name in _SWITCH_OPTIONS)
        module._set_row_options(*row_options)
    for name in description.get("defaults", ()):
        if name in options:
            set_default(module, name, options[name])
    if "names" in description:
        module.name_branches(description["names"])
    if "dtype" in description:
        dtype = vars(torch)[description["dtype"]]
        for parameter in module.parameters(recurse=False):
            parameter.data = parameter.data.to(dtype)
    return module  # type: ignore[no-any-return]


def _construct(cls: Any, options: dict[str, Any], parts: dict[str, Any]) -> Any:
    if cls is Switch:
        return Switch(parts["router"], parts["branches"])
    if cls is MoE:
        return MoE(1, 1, 2, router=parts["router"])  # its experts are replaced
    if cls is GatedMLP:
        return cls(*(parts[name] for name in ("gate_proj", "up_proj", "down_proj", "act_fn")))
    if "activation" in parts and cls is GroupedMLP:
        return cls(**options, activation=parts["activation"])
    return cls(**options)


def _copy(name: str, settings: str | None, path: str, nearby: list[nn.Module]) -> Any:
    """A copy of the first such module, without its children."""
    like = (x for x in nearby if type(x).__name__ == name and settings in (None, _settings_of(x)))
    if (original := next(like, None)) is None or isinstance(original, Flow):
        raise UnknownPartError(f"{path!r} is a {name}, which only your own code can make")
    module = shallow_copy(original)
    for child in list(children_of(module)):
        delattr(module, child)
        setattr(module, child, None)
    for key, x in module.named_parameters():
        setattr(module, key, nn.Parameter(torch.empty_like(x), x.requires_grad))
    for key, buffer in module.named_buffers():
        setattr(module, key, buffer.clone())
    return module
