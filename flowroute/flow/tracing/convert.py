"""`from_module`."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import has_hooks, unwrap
from ...errors import FlowError, first_line, kind_of, suggest
from .. import nesting
from ..flow import Flow
from .assembly import Assembly
from .proxies import CannotFollowError
from .tracer import Model
from .variants import UntraceableError, Variants, where

# A module that overrides one of these does more than its forward shows.
_BEHAVIOUR = ("train", "eval", "_apply", "__call__", "_load_from_state_dict", "load_state_dict")
_STORAGE = ("state_dict", "_save_to_state_dict", "get_extra_state")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def from_module(
    model: nn.Module,
    *,
    keep: Iterable[type[nn.Module] | str] = (),
    inputs: Sequence[str] | None = None,
) -> Flow:
    """A flow that computes what `model` does, with the same parameters at the same paths.

    Torch's layers, flows and switches each become one node, named by its path. Other modules are
    traced with `torch.fx`, and each call that they make becomes a node.

    Args:
        keep: Classes and paths of further modules that are to be one node each.
        inputs: The arguments of `forward` that the flow takes. The others keep their defaults.

    >>> class Block(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.linear = nn.Linear(4, 4)
    ...     def forward(self, x):
    ...         return x + self.linear(x).relu()
    >>> from_module(nn.Sequential(Block(), nn.LayerNorm(4))).graph.topological_order()
    ['0.linear', '0.relu', '0.add', '1']
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass an nn.Module.")
    if isinstance(model, Flow):
        return model
    nesting.require_inspectable(model)
    _check_root(model)
    whole, freezes_placement = _Whole(model, keep), False
    while True:
        traced = Model(model, whole, freezes_placement)
        variants = Variants(traced, inputs)
        try:
            trace = variants.trace()
            break
        except CannotFollowError as error:
            if not whole.add(error.path):
                raise FlowError(
                    f"{type(model).__name__} can't become a graph: {error}. Move that part of its "
                    "forward into a submodule, which then stays one node, or make all of it one "
                    "with FlowBuilder(model)."
                ) from None
        except UntraceableError as error:
            # A Sequential needs no tracing, so it converts whatever its layers are.
            layer = next((path for path in error.stack if not _is_sequential(model, path)), "")
            if whole.add(layer) or (error.is_ours and whole.add(error.stack[-1])):
                continue
            if freezes_placement or not error.is_ours:
                raise _explained(error, model, variants) from error.__cause__
            freezes_placement = True
    lost = sorted(variants.lost)
    lost += ["follows the dtype and device of its weights"] if freezes_placement else []
    for behaviour in (*lost, *_overrides(model, _BEHAVIOUR)):
        warnings.warn(f"{type(model).__name__} {behaviour}, and the flow does not.", stacklevel=2)
    return Assembly(traced, variants.defaults).flow(trace)


class _Whole:
    """Which modules stay one node."""

    def __init__(self, model: nn.Module, keep: Iterable[Any]) -> None:
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._ids = {id(module) for module in self._modules.values() if must_stay_whole(module)}
        for one in (
            [keep] if isinstance(keep, (str, type)) or not isinstance(keep, Iterable) else keep
        ):
            if isinstance(one, type):
                self._ids |= {id(x) for x in self._modules.values() if isinstance(x, one)}
            elif isinstance(one, str) and one and one in self._modules:
                self._ids.add(id(self._modules[one]))
            else:
                remedy = suggest(one, filter(None, self._modules)) if isinstance(one, str) else ""
                raise FlowError(
                    f"`keep` holds {one!r}, which is no class or submodule's path. {remedy}"
                )
        self._ids.discard(id(model))
        self._root = model

    def __call__(self, module: nn.Module) -> bool:
        return id(module) in self._ids

    def add(self, path: str) -> bool:
        """Keep a module if we can, and with it all of its class, to save tracing for each."""
        module = self._modules[path]
        if module is self._root or self(module):
            return False
        alike = [
            x for x in self._modules.values() if type(x) is type(module) and x is not self._root
        ]
        self._ids |= set(map(id, [module] if type(module) in _CONTAINERS else alike))
        return True


def must_stay_whole(module: nn.Module) -> bool:
    cls = type(module)
    is_layer = (
        cls.__module__.startswith(("torch.nn", "torch.ao.nn", "einops.")) and cls not in _CONTAINERS
    )
    is_opaque = isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin))
    does_more = has_hooks(module) or bool(_overrides(module, _BEHAVIOUR + _STORAGE))
    return is_layer or _is_ours(module) or is_opaque or does_more or unwrap(module) is not module


def _is_ours(module: nn.Module) -> bool:
    homes = [(sys.modules.get(cls.__module__), cls) for cls in type(module).__mro__]
    return any(
        cls.__module__.startswith("flowroute.") and getattr(home, cls.__name__, None) is cls
        for home, cls in homes
    )


def _overrides(module: nn.Module, methods: Sequence[str]) -> list[str]:
    cls = nn.Module if isinstance(module, torch.fx.GraphModule) else type(module)
    return [f"overrides {m}" for m in methods if getattr(cls, m) is not getattr(nn.Module, m)]


def _check_root(model: nn.Module) -> None:
    name = type(model).__name__
    if unwrap(model) is not model:
        raise FlowError(f"The model is inside {kind_of(model)}. Convert it first, then wrap it.")
    if _is_ours(model):
        raise FlowError(f"{name} is not traced. FlowBuilder(model).build() makes it one node.")
    if has_hooks(model):
        raise FlowError(
            f"{name} has hooks of its own, which tracing would leave out. Remove them, and "
            "register them on the flow."
        )
    for found in _overrides(model, _STORAGE):
        raise FlowError(
            f"{name} {found}, so the flow's keys would differ. Convert its submodules instead."
        )


def _is_sequential(model: nn.Module, path: str) -> bool:
    return type(model.get_submodule(path)).forward is nn.Sequential.forward


def _explained(error: UntraceableError, model: nn.Module, variants: Variants) -> FlowError:
    cause, path = error.__cause__, error.stack[-1]
    assert cause is not None
    name = type(model.get_submodule(path)).__name__
    said = first_line(cause)
    remedy = f"To keep that part as one node, pass keep=[{name}] or keep=[{path!r}]."
    if not path:
        remedy = (
            "To keep that part as one node, move it into a submodule and name that in `keep=`, or "
            "into a function under torch.fx.wrap."
        )
    if any(default is not ... for default in variants.defaults.values()):
        remedy += " To fix an argument at its default, list only the others in `inputs=`."
    place = f"{name} at {path!r}" if path else name
    return FlowError(
        f"torch.fx can't trace {place}. It stopped at {where(cause)} with "
        f"{type(cause).__name__}: {said}. {remedy}"
    )
