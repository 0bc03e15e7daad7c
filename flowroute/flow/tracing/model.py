"""The copy of a model that is traced. Its modules report their calls to the tracer."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..._torch import has_hooks, replace_call
from .namespace import Namespace
from .proxies import accept_proxy_sizes
from .tree_copy import Globals, TreeCopy, is_users


class ModelToTrace:
    def __init__(
        self, root: nn.Module, stays_whole: Callable[[nn.Module], bool], *, own_globals: bool = True
    ) -> None:
        self.tracer: Any = None  # the one that is running
        self.packages: set[str] = set()  # those that the user's functions have looked up
        self.namespaces: dict[int, Namespace] = {}
        self.tree = tree = TreeCopy(root, _alias, self._namespace if own_globals else None)
        self.whole = {path for path, x in tree.originals.items() if path and stays_whole(x)}
        self.paths: dict[int, str] = {}  # of the modules, and of their copies
        self.weights: dict[int, str] = {}  # the same for parameters and buffers
        self.tensors: dict[int, tuple[str, str]] = {}  # plain attributes: the module, and the name
        for path, own in tree.modules.items():
            for module in (tree.originals[path], own):
                self.paths[id(module)] = path
                attributes = {k: x for k, x in vars(module).items() if isinstance(x, Tensor)}
                self.tensors |= {id(x): (path, name) for name, x in attributes.items()}
            original = tree.originals[path]
            for name, x in (
                *original.named_parameters(path, False),
                *original.named_buffers(path, False),
            ):
                self.weights.setdefault(id(x), name)
                self.weights.setdefault(id(tree.value(x)), name)
        methods = functools.cache(_methods_of)
        for path, own in tree.modules.items():
            self._instrument(path, own, methods(type(own)))  # type: ignore[arg-type]

    def _namespace(self, tree: TreeCopy, real: Globals) -> Globals:
        if id(real) not in self.namespaces:
            self.namespaces[id(real)] = Namespace(tree, real, self.packages)
        return self.namespaces[id(real)]

    def _instrument(self, path: str, own: nn.Module, methods: dict[str, Any]) -> None:
        state, cls = vars(own), type(own)
        for name, method in methods.items():
            if name not in state:
                state[name] = self._owned_by(path, own, method)
        if isinstance(own, nn.RNNBase):  # it only moves memory, after a look at the device
            state["flatten_parameters"] = lambda: None

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.tracer.call_module(path, args, kwargs)

        replace_call(own, call)
        if path in self.whole:
            state["forward"] = call
            if has_hooks(self.tree.originals[path]) or cls.__call__ is not nn.Module.__call__:
                reason = f"it calls the forward of {path!r} directly, past its hooks"
                state["forward"] = lambda *_, **__: self.tracer.refuse(reason)
            if cls.__call__ is not nn.Module.__call__:  # the flow runs that, so the trace must not
                looks = {"__class__": cls, "__module__": cls.__module__}  # for `isinstance`
                object.__setattr__(own, "__class__", type(cls.__name__, (nn.Module,), looks))

    def _owned_by(self, path: str, own: nn.Module, method: Any) -> Any:
        if isinstance(method, staticmethod):
            return self.tree.value(method.__func__)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            with self.tracer.owned_by(path):
                return self.tree.value(method)(module, *args, **kwargs)

        return MethodType(functools.update_wrapper(call, method), own)


def _methods_of(cls: type) -> dict[str, Any]:
    """Those that the user wrote."""
    names = {name for base in cls.__mro__ if is_users(base) for name in vars(base)}
    found = {name: inspect.getattr_static(cls, name) for name in names if name[:2] != "__"}
    return {name: x for name, x in found.items() if type(x) in (FunctionType, staticmethod)}


def _alias(tensor: Tensor) -> Tensor:
    """Another object over the same memory, which a trace never writes to."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_inference():
        return tensor
    alias = tensor.detach().requires_grad_(tensor.requires_grad)
    alias = nn.Parameter(alias, tensor.requires_grad) if type(tensor) is nn.Parameter else alias
    vars(alias).update(vars(tensor))
    accept_proxy_sizes(alias)
    return alias
