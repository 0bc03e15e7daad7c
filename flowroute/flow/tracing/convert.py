"""`from_module`."""

import functools
import inspect
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._callables import Function
from ..._torch import has_hooks, unwrap
from ..._traced import leaves_of
from ...errors import FlowError, first_line, kind_of, suggest
from ...routing.streams import map_tensors
from .. import nesting
from ..comparing import Outputs, as_example
from ..flow import Flow
from . import runtime
from .assembly import Assembly
from .runner import UntraceableError
from .steps import CannotFollowError, Source, Trace, suspects
from .tree_copy import is_users
from .variants import trace_all_variants

# A module that overrides one of these does more than its forward shows.
_BEHAVIOUR = (
    *("train", "eval", "_apply", "__call__", "_load_from_state_dict", "load_state_dict"),
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def from_module(
    model: nn.Module,
    *,
    keep: Iterable[type[nn.Module] | str] = (),
    inputs: Sequence[str] | None = None,
    example: Any = None,
) -> Flow:
    """A flow that computes what `model` does, with the same parameters at the same paths.

    Each of torch's layers, each flow and each switch becomes one node, named by its path. Other
    modules are traced, and each call that they make becomes a node. A submodule that a graph can't
    express stays one node. If the model's own `forward` can't be expressed, this raises FlowError.

    Args:
        keep: Classes and paths of further modules that are to be one node each.
        inputs: The arguments of `forward` that the flow takes. The others keep their defaults.
        example: An input, a tuple of inputs or a dict of keywords. The flow must give the model's
            outputs for it, in both modes and with gradients on and off.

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
    whole, defaults = _WholeModules(model, keep), _defaults(model, inputs)
    trace = _trace(model, whole, defaults)
    flow = Assembly(model, whole, defaults).flow(trace)
    name = type(model).__name__
    if example is None and trace.doubts:
        raise FlowError(
            f"A trace can't show that the flow equals {name}: {trace.doubts[0]}. Pass `example=`, "
            "so that a run can tell."
        )
    if example is not None:
        outputs = Outputs(_twice(model), as_example(example))
        try:
            outputs.require_same(_twice(flow))
        except FlowError as error:
            raise FlowError(
                f"The flow would differ from {name} on the example: {error}. If a part of the "
                "model decides by something that a trace can't see, name that part in `keep=`."
            ) from error
    return flow


def _twice(model: nn.Module) -> nn.Module:
    """It calls the model on the example and on another, since a call may leave state behind."""

    def call(own: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        other = map_tensors(lambda x: x / 2 if x.is_floating_point() else x.clone(), (args, kwargs))
        return {"first call": own(*args, **kwargs), "second call": own(*other[0], **other[1])}

    holder = Function(functools.partial(call, model))
    holder.model, holder.training = model, model.training
    return holder


class ShallowTrace:
    """A module's own forward, with all of its submodules whole."""

    def __init__(self, module: nn.Module) -> None:
        lists = (nn.ModuleList, nn.ModuleDict)
        parts = [path for path, x in module.named_modules() if path and not isinstance(x, lists)]
        self._module, self._whole = module, _WholeModules(module, parts)
        self._defaults = _defaults(module, None)
        self._trace = _trace(module, self._whole, self._defaults)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShallowTrace) and not suspects(self._trace, other._trace)

    def members(self) -> tuple[list[str], list[str]]:
        """The paths of the modules that it calls, and of the members that it uses as values."""
        called, values = [], [self._trace.result]
        for step in self._trace.steps:
            callee, args = step.callee, [step.args, step.kwargs]
            while callee in (runtime.only_if, runtime.no_grad):  # they end in the call they make
                *_, callee, inner, keywords = args[0]
                args = [inner, keywords]
            called.append(callee)
            values += args
        return _paths_in(called), _paths_in(values)

    def flow(self) -> Flow | None:
        """For a module that `is_replaceable`. None if only an example could show that it is."""
        if self._trace.doubts:
            return None
        try:
            return Assembly(self._module, self._whole, self._defaults).flow(self._trace)
        except FlowError:  # one of its names is a flow's own
            return None


def _paths_in(values: list[Any]) -> list[str]:
    return [x.name for x in leaves_of(values) if type(x) is Source and x.kind == "member"]


def is_replaceable(module: nn.Module) -> bool:
    """Whether a flow of its trace would lose nothing, and take all that its callers may pass."""
    return not must_stay_whole(module) and _has_traceable_form(module)


def _has_traceable_form(module: nn.Module) -> bool:
    """Its forward is the user's, and has no `*args` or `**kwargs`, which a trace leaves empty."""
    if not is_users(type(module).forward):
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    return not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def shallow_trace(module: nn.Module) -> ShallowTrace | None:
    """None if the module's forward is torch's or ours, or can't be traced."""
    try:
        return ShallowTrace(module) if _has_traceable_form(module) else None
    except FlowError:
        return None


def _trace(model: nn.Module, whole: "_WholeModules", defaults: dict[str, Any]) -> Trace:
    """Try again for as long as there is a module to blame, which then stays whole."""
    fixes_placement = False
    while True:
        try:
            return trace_all_variants(model, whole, defaults, fixes_placement)
        except CannotFollowError as error:
            if not any(map(whole.add, error.suspects)):
                raise FlowError(
                    f"{type(model).__name__} can't become a graph: {error}. Move that part of its "
                    "forward into a submodule, which then stays one node, or make all of it one "
                    f"node with FlowBuilder(model).{_advice_on_inputs(defaults)}"
                ) from None
        except UntraceableError as error:
            # A Sequential needs no tracing, so it converts whatever its layers are.
            layer = next((path for path in error.stack if not _is_sequential(model, path)), "")
            if whole.add(layer) or (error.was_held_back and whole.add(error.stack[-1])):
                continue
            if fixes_placement or not error.was_held_back:
                raise _explained(error, model, defaults) from error.__cause__
            fixes_placement = True


class _WholeModules:
    """Which modules stay one node. So does all that is inside them."""

    def __init__(self, model: nn.Module, keep: Iterable[Any]) -> None:
        self._root, self._ids = model, set[int]()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._keep(filter(must_stay_whole, model.modules()))
        is_one = isinstance(keep, (str, type)) or not isinstance(keep, Iterable)
        for one in [keep] if is_one else keep:
            if isinstance(one, type):
                self._keep(x for x in model.modules() if isinstance(x, one))
            elif isinstance(one, str) and one and one in self._modules:
                self._keep([self._modules[one]])
            else:
                remedy = suggest(one, filter(None, self._modules)) if isinstance(one, str) else ""
                raise FlowError(
                    f"`keep` holds {one!r}, which is no class or submodule's path. {remedy}"
                )

    def __call__(self, module: nn.Module) -> bool:
        return id(module) in self._ids

    def add(self, path: str) -> bool:
        """Keep a module if we can, and with it all of its class, to save tracing for each."""
        module = self._modules[path]
        if module is self._root or self(module):
            return False
        alike = [x for x in self._modules.values() if type(x) is type(module)]
        self._keep([module] if type(module) in _CONTAINERS else alike)
        return True

    def _keep(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module is not self._root and not self(module):
                self._ids.update(map(id, module.modules()))


def must_stay_whole(module: nn.Module) -> bool:
    cls = type(module)
    is_layer = (
        cls.__module__.startswith(("torch.nn", "torch.ao.nn", "einops.")) and cls not in _CONTAINERS
    )
    is_opaque = isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin))
    does_more = has_hooks(module) or bool(_overrides(module)) or "forward" in vars(module)
    return is_layer or _is_ours(module) or is_opaque or does_more or unwrap(module) is not module


def _is_ours(module: nn.Module) -> bool:
    homes = [(sys.modules.get(cls.__module__), cls) for cls in type(module).__mro__]
    return any(
        cls.__module__.startswith("flowroute.") and getattr(home, cls.__name__, None) is cls
        for home, cls in homes
    )


def _overrides(module: nn.Module) -> list[str]:
    cls = nn.Module if isinstance(module, torch.fx.GraphModule) else type(module)
    return [
        x for x in _BEHAVIOUR if getattr(cls, x) is not getattr(nn.Module, x) or x in vars(module)
    ]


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
    for method in _overrides(model):
        raise FlowError(
            f"{name} overrides {method}, and the flow would not. Convert its submodules instead, "
            "or convert a class without that method."
        )


def _defaults(model: nn.Module, chosen: Sequence[str] | None) -> dict[str, Any]:
    """The flow's inputs, each with its default or Ellipsis."""
    parameters = inspect.signature(model.forward).parameters
    named = {k: p for k, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    is_open = len(named) < len(parameters)
    defaults = {k: ... if p.default is p.empty else p.default for k, p in named.items()}
    if chosen is None:
        if is_open and not named:
            raise FlowError("forward names no inputs. Name them in `inputs=`, as in inputs=['x'].")
        return defaults
    if not isinstance(chosen, (list, tuple)):
        raise FlowError(f"`inputs` is {chosen!r}. Pass a list of forward's arguments.")
    for name in chosen:
        if not isinstance(name, str) or (name not in named and not is_open):
            raise FlowError(f"forward has no argument {name!r}. {suggest(name, named)}")
    for name, default in defaults.items():
        if name not in chosen and default is ...:
            raise FlowError(f"forward needs {name!r}, which has no default. Add it to `inputs`.")
    extra = dict.fromkeys((name for name in chosen if name not in named), ...)
    return {name: x for name, x in defaults.items() if name in chosen} | extra


def _is_sequential(model: nn.Module, path: str) -> bool:
    return type(model.get_submodule(path)).forward is nn.Sequential.forward


def _explained(error: UntraceableError, model: nn.Module, defaults: dict[str, Any]) -> FlowError:
    cause, path = error.__cause__, error.stack[-1]
    assert cause is not None
    name = type(model.get_submodule(path)).__name__
    remedy = f"To keep that part as one node, pass keep=[{name}] or keep=[{path!r}]."
    if not path:
        remedy = (
            "To keep that part as one node, move it into a submodule and name that in `keep=`, or "
            "into a function under torch.fx.wrap."
        )
    place = f"{name} at {path!r}" if path else name
    return FlowError(
        f"{place} can't be traced. It stopped at {_where(cause)} with {type(cause).__name__}: "
        f"{first_line(cause)}. {remedy}{_advice_on_inputs(defaults)}"
    )


def _advice_on_inputs(defaults: dict[str, Any]) -> str:
    has_any = any(default is not ... for default in defaults.values())
    return " To fix an argument at its default, list only the others in `inputs=`." * has_any


def _where(error: BaseException) -> str:
    """The last line of the user's own that ran before `error`."""
    packages = (
        sys.modules[name] for name in ("torch", "einops", "flowroute") if name in sys.modules
    )
    homes = {Path(package.__path__[0]) for package in packages}
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [x for x in frames if homes.isdisjoint(Path(x.filename).parents)] or frames
    line = f" (`{frames[-1].line}`)" if frames[-1].line else ""
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}{line}"
