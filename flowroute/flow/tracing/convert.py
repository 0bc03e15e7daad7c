"""`from_module`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._callables import Function
from ..._modules import below
from ...errors import FlowError, kind_of, suggest
from ...interop.pytorch import children_of, has_hooks, is_dtensor, is_lazy, unwrap
from ...routing.streams import map_tensors, tensors_in
from ...trials.comparing import Outputs, as_example
from ...trials.running import Example, on_copy, run_copy
from ...trials.watching import is_users, random_state
from .. import nesting
from ..flow import Flow
from . import runtime
from .assembly import Assembly
from .cases import Recorded, halved, record_cases
from .steps import CannotFollowError, Source, Step, Trace

# A module that overrides one of these does more than a run can show.
_UNSEEN = (
    *("_apply", "_load_from_state_dict", "load_state_dict"),
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
)
_SEEN = ("train", "eval", "__call__")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def from_module(
    model: nn.Module,
    *,
    keep: Iterable[type[nn.Module] | str] = (),
    inputs: Sequence[str] | None = None,
    example: Any = None,
) -> Flow:
    """A flow that computes what `model` does, with the same parameters at the same paths.

    A copy of the model runs on the example. Each of torch's layers, each flow and each switch
    becomes one node, named by its path. Other modules are traced: each call that they make becomes
    a node. A submodule that a graph can't express stays one node. If the model's own `forward`
    can't be expressed, this raises FlowError. So does a later call that the flow does not hold for.

    Args:
        example: An input, a tuple of inputs or a dict of keywords. Keep it small, since the model
            runs many times. Only an `nn.Sequential` of modules that stay whole needs none.
        keep: Classes and paths of further modules that are to be one node each.
        inputs: The arguments of `forward` that the flow takes. The others keep their defaults.

    >>> class Block(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.linear = nn.Linear(4, 4)
    ...     def forward(self, x):
    ...         return x + self.linear(x).relu()
    >>> model = nn.Sequential(Block(), nn.LayerNorm(4))
    >>> from_module(model, example=torch.randn(2, 4)).graph.topological_order()
    ['0.linear', '0.relu', '0.add', '1']
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass an nn.Module.")
    if isinstance(model, Flow):
        return model
    nesting.require_inspectable(model)
    _check_root(model)
    whole, signature = _WholeModules(model, keep), _Signature(model, inputs)
    if example is None:
        return Assembly(model, whole, signature.defaults).flow(_chain(model, whole))
    call = _with_data(model, as_example(example))
    flow = _convert(model, model, whole, signature, call)
    if not any(x.is_meta for x in (*model.parameters(), *model.buffers(), *tensors_in(call))):
        _require_same_outputs(model, flow, signature.call_of(signature.bind(call)))
    return flow


def shallow_flow(
    module: nn.Module, call: Example, stand_in: nn.Module | None = None
) -> Flow | None:
    """A module's own forward, with all of its submodules whole. None if no graph can say it.

    With a `stand_in`, which has other weights, that runs in the module's place.
    """
    runner = stand_in or module
    lists = (nn.ModuleList, nn.ModuleDict)
    parts = [path for path, x in module.named_modules() if path and not isinstance(x, lists)]
    try:
        return _convert(
            module, runner, _WholeModules(module, parts), _Signature(module, None), call
        )
    except FlowError:
        return None


def is_replaceable(module: nn.Module) -> bool:
    """Whether a flow of its trace would lose nothing, and take all that its callers may pass."""
    if does_more_than_forward(module) or not is_users(type(module).forward):
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    return not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def does_more_than_forward(module: nn.Module) -> bool:
    return _must_stay_whole(module) or bool(_overrides(module, _SEEN))


def _convert(
    model: nn.Module,
    runner: nn.Module,
    whole: "_WholeModules",
    signature: "_Signature",
    call: Example,
) -> Flow:
    """Record again for as long as there is a module to blame, which then stays whole."""
    # Each input gets a tensor of its own, or a step could not tell which one it was given.
    arguments = map_tensors(Tensor.detach, signature.bind(call))

    def record(copy: Any) -> Recorded:
        return record_cases(model, copy, whole, signature.forward, arguments)

    with contextlib.suppress(Exception):  # a first call may import modules, and fill global caches
        run_copy(runner, call)
    while True:
        try:
            trace, required = on_copy(runner, record)
            break
        except RecursionError as error:
            raise nesting.too_deep_to_inspect() from error
        except CannotFollowError as error:
            if not any(map(whole.add, error.suspects)):
                raise FlowError(
                    f"{type(model).__name__} can't become a graph: {error}. Move that part of its "
                    "forward into a submodule, which then stays one node, or make all of it one "
                    "node with FlowBuilder(model)."
                ) from error.__cause__
    values = signature.defaults | arguments
    fixed = {
        k: x
        for k, x in values.items()
        if x is None or isinstance(x, (bool, str)) or k not in arguments
    }
    fixed |= {k: float for k, x in arguments.items() if type(x) in (int, float)}
    if fixed:
        given = {name: Source("input", name) for name in fixed}
        trace.steps.insert(0, Step(runtime.require_inputs, (given, fixed, "")))
    defaults = signature.defaults | dict.fromkeys(required, ...)
    return Assembly(model, whole, defaults).flow(trace)


def _chain(model: nn.Module, whole: "_WholeModules") -> Trace:
    """The trace of Sequentials, which takes no run."""

    def add(module: nn.Module, path: str) -> None:
        if whole(module):
            scope = path.rpartition(".")[0]
            steps.append(Step(Source("member", path), (steps[-1],), scope=scope))
        elif type(module).forward is nn.Sequential.forward and not _overrides(module, _SEEN):
            for name, child in children_of(module).items():
                add(child, below(path, name))
        else:
            remedy = f" Or keep it as one node, with keep=[{path!r}]." if path else ""
            raise FlowError(
                f"{type(module).__name__} has a forward of its own, which is traced by running it. "
                f"Pass `example=`: an input, a tuple of inputs or a dict of keywords.{remedy}"
            )

    steps: list[Any] = [Source("input", "input")]
    add(model, "")
    return Trace(steps[1:], steps[-1])


def _with_data(model: nn.Module, call: Example) -> Example:
    """A model on the meta device runs there, unless hooks fetch its weights."""
    weights = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, weights)):
        raise FlowError(
            "A lazy module has no weights yet. Call the model once, and then convert it."
        )
    if any(map(is_dtensor, weights)):
        raise FlowError("The model is sharded. Convert it first, and then shard the flow.")
    is_blank = (
        weights
        and all(x.is_meta for x in weights)
        and not any("forward" in vars(x) for x in model.modules())
    )
    return map_tensors(lambda x: x.to("meta"), call) if is_blank else call


def _require_same_outputs(model: nn.Module, flow: Flow, call: Example) -> None:
    """Unless the model differs from itself, as it may if a whole module uses Python's `random`."""
    before, outputs = random_state(), Outputs(_twice(model), call)
    try:
        if random_state() == before:
            outputs.require_same(_twice(flow))
    except FlowError as error:
        try:
            outputs.require_same(_twice(model))
        except FlowError:
            return
        raise FlowError(
            f"The flow would differ from {type(model).__name__} on the example: {error}. If a part "
            "of the model decides by something that a trace can't see, name that part in `keep=`."
        ) from error


def _twice(model: nn.Module) -> nn.Module:
    """It calls the model on the example and on another, since a call may leave state behind."""

    def call(own: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        other = halved((args, kwargs))
        return {"first call": own(*args, **kwargs), "second call": own(*other[0], **other[1])}

    holder = Function(functools.partial(call, model))
    holder.training = model.training
    return holder


class _Signature:
    """The flow's inputs, and how they reach the model's `forward`."""

    def __init__(self, model: nn.Module, chosen: Sequence[str] | None) -> None:
        self._signature, self._is_chosen = inspect.signature(model.forward), chosen is not None
        parameters = self._signature.parameters
        named = {
            k: p for k, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        # Each input's default, or Ellipsis
        self.defaults = {k: ... if p.default is p.empty else p.default for k, p in named.items()}
        if chosen is not None:
            self._choose(chosen, is_open=len(named) < len(parameters))
        self._extra = [name for name in self.defaults if name not in named]
        has_args = any(p.kind == p.VAR_POSITIONAL for p in parameters.values())
        last = (
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if has_args
            else inspect.Parameter.POSITIONAL_ONLY
        )
        self._positional = [k for k, p in named.items() if p.kind <= last] + self._extra * has_args

    def _choose(self, chosen: Sequence[str], is_open: bool) -> None:
        named = self.defaults
        if not isinstance(chosen, (list, tuple)):
            raise FlowError(f"`inputs` is {chosen!r}. Pass a list of forward's arguments.")
        for name in chosen:
            if not isinstance(name, str) or (name not in named and not is_open):
                raise FlowError(f"forward has no argument {name!r}. {suggest(name, named)}")
        for name, default in named.items():
            if name not in chosen and default is ...:
                raise FlowError(
                    f"forward needs {name!r}, which has no default. Add it to `inputs`."
                )
        extra = dict.fromkeys((name for name in chosen if name not in named), ...)
        self.defaults = {name: x for name, x in named.items() if name in chosen} | extra

    def bind(self, call: Example) -> dict[str, Any]:
        """The example by name, with the defaults that are numbers or tensors."""
        try:
            bound = self._signature.bind(*call[0], **call[1]).arguments
        except TypeError as error:
            raise FlowError(
                f"The example does not suit forward: {error}. Pass an input, a tuple of inputs or "
                "a dict of keywords."
            ) from None
        given: dict[str, Any] = {}
        for name, value in bound.items():
            kind = self._signature.parameters[name].kind
            if kind == inspect.Parameter.VAR_POSITIONAL and len(value) > len(self._extra):
                raise FlowError(f"forward takes *{name}. Name those inputs, as in inputs=['x'].")
            if kind == inspect.Parameter.VAR_POSITIONAL:
                given |= dict(zip(self._extra, value, strict=False))
            else:
                given |= value if kind == inspect.Parameter.VAR_KEYWORD else {name: value}
        for name in given.keys() - self.defaults.keys() if self._is_chosen else ():
            raise FlowError(f"The example has {name!r}, and `inputs` does not. Add it to `inputs`.")
        self.defaults |= {name: ... for name in given if name not in self.defaults}
        for name in (name for name, x in self.defaults.items() if x is ... and name not in given):
            raise FlowError(f"The example lacks the input {name!r}. Add it.")
        usual = {
            k: x
            for k, x in self.defaults.items()
            if type(x) in (int, float) or isinstance(x, Tensor)
        }
        return {k: (usual | given)[k] for k in self.defaults if k in usual or k in given}

    def call_of(self, arguments: dict[str, Any]) -> Example:
        args = tuple(arguments[name] for name in self._positional if name in arguments)
        return args, {k: x for k, x in arguments.items() if k not in self._positional}

    def forward(self, model: nn.Module, arguments: dict[str, Any]) -> Any:
        args, kwargs = self.call_of(arguments)
        return model(*args, **kwargs)


class _WholeModules:
    """Which modules stay one node. So does all that is inside them."""

    def __init__(self, model: nn.Module, keep: Iterable[Any]) -> None:
        self._root, self._ids = model, set[int]()
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._keep(filter(_must_stay_whole, model.modules()))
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
        """Keep a module if we can, and with it all of its class, to save recording for each."""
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


def _must_stay_whole(module: nn.Module) -> bool:
    cls = type(module)
    is_layer = cls.__module__.startswith(("torch.nn", "torch.ao.nn", "einops."))
    is_layer = is_layer and cls not in _CONTAINERS
    is_opaque = isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin))
    does_more = has_hooks(module) or bool(_overrides(module, _UNSEEN)) or "forward" in vars(module)
    return is_layer or _is_ours(module) or is_opaque or does_more or unwrap(module) is not module


def _is_ours(module: nn.Module) -> bool:
    homes = [(sys.modules.get(cls.__module__), cls) for cls in type(module).__mro__]
    return any(
        cls.__module__.startswith("flowroute.") and getattr(home, cls.__name__, None) is cls
        for home, cls in homes
    )


def _overrides(module: nn.Module, methods: tuple[str, ...]) -> list[str]:
    cls = nn.Module if isinstance(module, torch.fx.GraphModule) else type(module)
    return [x for x in methods if getattr(cls, x) is not getattr(nn.Module, x) or x in vars(module)]


def _check_root(model: nn.Module) -> None:
    name = type(model).__name__
    if unwrap(model) is not model:
        raise FlowError(f"The model is inside {kind_of(model)}. Convert it first, then wrap it.")
    if _is_ours(model) or isinstance(model, torch.jit.ScriptModule):
        raise FlowError(f"{name} is not traced. FlowBuilder(model).build() makes it one node.")
    if has_hooks(model):
        raise FlowError(
            f"{name} has hooks of its own, which tracing would leave out. Remove them, and "
            "register them on the flow."
        )
    for method in _overrides(model, _UNSEEN):
        raise FlowError(
            f"{name} overrides {method}, and the flow would not. Convert its submodules instead, "
            "or convert a class without that method."
        )
