"""Which of our frames `torch.compile` compiles. Dynamo's private names are all here.

Dynamo keeps eight compiled versions per code object, and all switches share one `forward`. So
Dynamo never starts at a shared function of ours: where it would, it gets a copy of the code for
that structure of module. Where it comes from the caller's frame, it inlines the original. Which
copy a module gets only decides who shares a cache. Dynamo's own guards keep the results right.

`torch.compile` has options that lift the limit, but not in torch 2.11, and each user would have to
know of them by the ninth model.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..errors import FlowError
from .pytorch import is_func_transformed, is_jit_tracing, is_vmapped

F = TypeVar("F", bound=Callable[..., Any])

try:
    _frames = torch._C._dynamo.eval_frame
    # The callback is what Python hands each new frame to. It is None outside of compiled code.
    callback: Callable[[], Any] = _frames.get_eval_frame_callback
    _set_callback: Callable[[Any], Any] = _frames.set_eval_frame
    _set_strategy, _strategy = _frames.set_code_exec_strategy, _frames._FrameExecStrategy
    _SKIP, _DEFAULT = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
except AttributeError:  # then all switches share one compile cache, as other modules do
    callback = _set_callback = _set_strategy = _strategy = lambda *_: None  # type: ignore[assignment]
    _SKIP = _DEFAULT = None  # type: ignore[assignment]

_DYNAMO_READS_DICTS = torch.__version__ >= "2.13"

_serial = itertools.count(1)
# By the module's id, and then by name: a function and its copy. An entry goes when its module does.
_copies: dict[int, dict[str, tuple[Any, Any]]] = {}
_MOST_STRUCTURES = 256  # that are remembered for modules to come. A live module keeps its own copy.


class _Paused(threading.local):
    callback: Any = None  # Dynamo's, while a dispatch runs without it


_PAUSED = _Paused()


def never_a_start(function: F) -> F:
    """Dynamo may inline the function, and compile what it calls, but does not start there."""
    return _skipped(function, callees=_DEFAULT)


def _skipped(function: F, callees: Any) -> F:
    _set_strategy(function.__code__, _strategy(_SKIP, callees))
    return function


def constant_in_graphs(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without its slow import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def can_list_attributes() -> bool:
    """False while the Dynamo of an earlier torch traces, since it can't read a `__dict__`."""
    return _DYNAMO_READS_DICTS or not is_dynamo_compiling()


def untraced(**getters: Callable[[], Any]) -> Any:
    """An object whose attributes compiled code gets from these functions anew, on every call.

    Dynamo traces a property, but reads a Python module's attribute in its guards and at run time.
    """

    def get(name: str) -> Any:
        if name not in getters:
            raise AttributeError(name)
        return getters[name]()

    module = ModuleType("untraced")
    vars(module)["__getattr__"] = _skipped(get, callees=_SKIP)
    return module


def compiled_by_structure(forward: F) -> F:
    """For a `forward` that many different modules share."""

    @functools.wraps(forward)
    @never_a_start
    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or callback() is None:
            return forward(self, *args, **kwargs)
        return copy_for(self, forward)(self, *args, **kwargs)

    return cast(F, entry)


def whole_or_eager(method: F) -> F:
    """For a dispatch: if it does not fit into its caller's graph, only its parts are compiled.

    Dynamo would otherwise compile each of the many small functions on the way to the break.
    """

    @functools.wraps(method)
    @never_a_start
    def entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or callback() is None:
            return method(self, *args, **kwargs)
        outer, _PAUSED.callback = _PAUSED.callback, _set_callback(None)
        try:
            return method(self, *args, **kwargs)
        finally:
            _set_callback(_PAUSED.callback)
            _PAUSED.callback = outer

    return cast(F, entry)


def is_eager() -> bool:
    """Whether this call is just run: not compiled, exported, traced or transformed."""
    if is_compiling() or callback() is not None or _PAUSED.callback is not None:
        return False
    return not (is_jit_tracing() or is_func_transformed())


def compiles_parts() -> bool:
    """Whether this is a dispatch that runs eagerly within compiled code."""
    return not is_dynamo_compiling() and _PAUSED.callback is not None


@never_a_start
def call_compiled(part: Any, stream: Any, kwargs: dict[str, Any], dynamic: list[Tensor]) -> Any:
    """Call a part of such a dispatch. The rows of the `dynamic` tensors depend on the routing."""
    paused, _PAUSED.callback = _PAUSED.callback, None
    try:
        for x in dynamic:
            if x.ndim:
                torch._dynamo.maybe_mark_dynamic(x, 0)
        call = copy_for(part, _call) if isinstance(part, nn.Module) else _call
        _set_callback(paused)
        return call(part, stream, kwargs)
    finally:
        _set_callback(None)
        _PAUSED.callback = paused


def _call(part: Any, stream: Any, kwargs: dict[str, Any]) -> Any:
    return part(stream, **kwargs)


@never_a_start
def copy_for(module: nn.Module, function: F) -> F:
    """The function, with the code object that modules of this structure share."""
    active = _set_callback(None)
    try:
        if id(module) not in _copies:
            _copies[id(module)] = {}
            weakref.finalize(module, _copies.pop, id(module), None)
        copies, name = _copies[id(module)], function.__name__
        if name not in copies or copies[name][0] is not function:  # an edit gives a flow another
            code = _code_for(function.__code__, _structure_of(module))
            copies[name] = function, with_code(function, code)
        return cast(F, copies[name][1])
    finally:
        _set_callback(active)


@never_a_start
def with_code(function: Any, code: CodeType) -> FunctionType:
    """Another function object, with the same globals, defaults and closure."""
    defaults, closure = function.__defaults__, function.__closure__
    copy = FunctionType(code, function.__globals__, code.co_name, defaults, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(_MOST_STRUCTURES)
def _code_for(code: CodeType, structure: int) -> CodeType:
    # Dynamo remembers by name which sizes it has seen change.
    return code.replace(co_name=f"{code.co_name}_{next(_serial)}")


def _structure_of(module: nn.Module) -> int:
    parts = [
        (path, type(part), _outline({**vars(part), "training": None}, depth=4))
        for path, part in module.named_modules()
    ]
    return hash(tuple(parts))


def _outline(value: Any, depth: int) -> Any:
    """Roughly what Dynamo would guard on, in a form that can be hashed."""
    if isinstance(value, Tensor):
        lazy = nn.parameter.is_lazy(value)
        return None if lazy else (tuple(value.shape), value.dtype, value.device)
    if value is None or type(value) in (bool, int, float, str, BuiltinFunctionType):
        return value
    if type(value) is CodeType:
        return value.co_filename, value.co_firstlineno, value.co_code
    members: Any = ()
    if isinstance(value, (tuple, list, dict)):
        members = value.values() if isinstance(value, dict) else value
    elif isinstance(value, FunctionType):
        cells = [cell for cell in value.__closure__ or () if cell != CellType()]  # not empty
        members = [value.__code__, value.__defaults__, *(cell.cell_contents for cell in cells)]
    elif isinstance(value, MethodType):
        members = [value.__func__]
    elif isinstance(value, functools.partial):
        members = [value.func, value.args, value.keywords]
    elif hasattr(type(value), "__dataclass_fields__"):
        members = [getattr(value, name, None) for name in value.__dataclass_fields__]
    inner = [_outline(x, depth - 1) for x in itertools.islice(members, 64 if depth else 0)]
    return type(value), *inner


def refuse_vmap(choice: Tensor) -> None:
    """Call it when reading `choice` has failed, so that a call that succeeds pays nothing."""
    if is_vmapped(choice):
        raise FlowError(
            "torch.vmap can't map over a routing that depends on the mapped input, since each "
            "input would send other rows to each branch. Pass the inputs as one batch, and set "
            "row_dims if they have rows of their own. For per-sample gradients, use a Python loop."
        ) from None


def refuse_jit_trace(what: str) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined]
        raise FlowError(
            f"torch.jit.trace would record the route that {what} takes for this input, and use it "
            "for every other. Use torch.export.export, or torch.onnx.export with dynamo=True."
        )
