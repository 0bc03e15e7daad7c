"""A copy of a model that reports the calls of its modules, and what a run has changed in it."""

import collections
import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._modules import below
from .._traced import package_of
from ..interop.modes import fx_wrapped_in
from ..interop.pytorch import children_of, has_call_hooks, replace_call, unwrap, usual_call
from ..routing import columns
from ..routing.objects import attributes_of
from .model_copy import ModelCopy, is_generator

OnCall = Callable[[str, Callable[..., Any], Any, Any], Any]  # path, function, args and kwargs
_LIBRARIES = {"torch", "flowroute", "numpy", "einops", *sys.stdlib_module_names}
_DEPTH = 4  # of the containers and objects that `Contents` looks into
_LARGEST_ARRAY = 1 << 20  # bytes


class WatchedCopy:
    """`copy` is what `copier` made of `root`. Paths are the original's, with its wrappers."""

    def __init__(self, root: nn.Module, copy: nn.Module, copier: ModelCopy) -> None:
        self.original_of = copier.original_of
        self.originals: dict[str, nn.Module] = {}
        self.modules: dict[str, nn.Module] = {}
        self.paths: dict[int, str] = {}  # by the id of a copy
        self.tensor_paths: dict[int, str] = {}  # the same for parameters and buffers
        self.running = ""  # the path of the module whose method is running
        self._on_call: OnCall | None = None
        self._on_wrapped: Callable[..., Any] | None = None
        stack = [("", root, copy)]
        while stack:
            path, original, own = stack.pop()
            self.originals[path], self.modules[path], self.paths[id(own)] = original, own, path
            while unwrap(original) is not original:
                name, original = next(iter(children_of(original).items()))
                path = below(path, name)
            for name, x in (*own.named_parameters(path, False), *own.named_buffers(path, False)):
                self.tensor_paths.setdefault(id(x), name)
            children = [(name, x) for name, x in children_of(original).items() if x is not None]
            stack += [(below(path, k), x, children_of(own)[k]) for k, x in reversed(children)]

    def report_calls(self, path: str, *, of_forward: bool = False) -> None:
        """With `of_forward`, a direct call of `forward` counts too, if the module has no hooks."""
        module = self.modules[path]

        def reported(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._on_call is None:
                return function(*args, **kwargs)
            return self._on_call(path, function, args, kwargs)

        cls = type(module)
        if cls.__call__ is not nn.Module.__call__:
            members = {
                "__call__": lambda own, /, *args, **kw: reported(
                    cls.__call__.__get__(own), *args, **kw
                ),
                **{name: getattr(cls, name) for name in ("__module__", "__qualname__")},
            }
            object.__setattr__(module, "__class__", type(cls.__name__, (cls,), members))
            return
        replace_call(module, functools.partial(reported, usual_call(module)))
        if of_forward and not has_call_hooks(module):
            forward = module.forward
            vars(module)["forward"] = functools.wraps(forward)(functools.partial(reported, forward))
        if isinstance(module, nn.RNNBase):  # it only moves memory, after a look at the device
            vars(module)["flatten_parameters"] = lambda: None

    def report_methods(self, path: str) -> None:
        """Keep `running` up to date, and report these methods' calls under `torch.fx.wrap`."""
        module = self.modules[path]
        for name, function in _methods_of(type(self.originals[path])).items():
            if name not in vars(module):
                vars(module)[name] = MethodType(self._as_running(path, function), module)

    def _as_running(self, path: str, function: FunctionType) -> Callable[..., Any]:
        def wrapped(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._on_wrapped is None:
                return target(*args, **kwargs)
            return self._on_wrapped(target, args, kwargs)

        own, scope = function, function.__globals__
        if names := fx_wrapped_in(scope):
            scope = scope | {x: functools.partial(wrapped, scope[x]) for x in names if x in scope}
            own = FunctionType(own.__code__, scope, None, own.__defaults__, own.__closure__)
            own.__kwdefaults__ = function.__kwdefaults__

        @functools.wraps(function)
        def method(*args: Any, **kwargs: Any) -> Any:
            outer, self.running = self.running, path
            try:
                return own(*args, **kwargs)
            finally:
                self.running = outer

        return method

    @contextlib.contextmanager
    def watching(self, on_call: OnCall, on_wrapped: Any = None) -> Iterator[None]:
        self._on_call, self._on_wrapped = on_call, on_wrapped
        try:
            yield
        finally:
            self._on_call = self._on_wrapped = None


def is_users(function_or_class: Any) -> bool:
    return package_of(function_or_class) not in _LIBRARIES


def _methods_of(cls: type) -> dict[str, FunctionType]:
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    functions = {k: x for k, x in members.items() if type(x) is FunctionType and k[:2] != "__"}
    return {name: x for name, x in functions.items() if is_users(x)}


class Contents:
    """What a container or a plain object holds now, a few levels deep."""

    def __init__(self, value: Any) -> None:
        self._value, self._leaves = value, _leaves_in(value)

    def has_changed(self) -> bool:
        now = _leaves_in(self._value)
        return len(now) != len(self._leaves) or not all(map(_is_same, now, self._leaves))


class State:
    """What the attributes of these modules hold now. A tensor may change in place."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._names = {path: set(vars(module)) for path, module in modules.items()}
        self._values = [(path, *x) for path in modules for x in vars(modules[path]).items()]
        shared = {id(x): x for _, _, x in self._values if not _is_leaf(x)}
        self._contents = {key: Contents(x) for key, x in shared.items()}

    def changes(self) -> Iterator[tuple[str, str]]:
        """The path and the name of each attribute that has changed since."""
        for path, module in self._modules.items():
            yield from ((path, name) for name in vars(module).keys() - self._names[path])
        changed = {key for key, contents in self._contents.items() if contents.has_changed()}
        for path, name, value in self._values:
            if id(value) in changed or not _is_same(vars(self._modules[path]).get(name), value):
                yield path, name


def _leaves_in(value: Any, depth: int = _DEPTH) -> list[Any]:
    if not depth or _is_leaf(value):
        return [value]
    if isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, (tuple, list, set, collections.deque)):
        parts = list(value)
    elif is_generator(value):
        return [pickle.dumps(value)]
    elif columns.is_array(value):
        return [value.tobytes() if value.nbytes <= _LARGEST_ARRAY else value]
    else:
        is_plain = is_users(type(value)) or type(value).__module__ in ("types", "argparse")
        parts = list(attributes_of(value).values()) if is_plain else []
    return [leaf for part in parts for leaf in _leaves_in(part, depth - 1)]


def _is_leaf(value: Any) -> bool:
    return (
        value is None or isinstance(value, (int, float, str, Tensor, ModuleType)) or callable(value)
    )


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str, bytes) and a == b)


def random_state() -> tuple[Any, ...]:
    """Python's and NumPy's. A trial run can't give them generators of its own."""
    if "numpy.random" not in sys.modules:
        return (random.getstate(),)
    _, keys, *position = sys.modules["numpy.random"].get_state()
    return random.getstate(), keys.tobytes(), position
