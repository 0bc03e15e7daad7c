"""The copy of a model that is traced. Its modules report their calls to the tracer."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._paths import below
from ..._torch import has_hooks, replace_call
from .proxies import accept_proxy_sizes
from .tree_copy import TreeCopy, is_users

_MODULES_OWN = frozenset(vars(nn.Module()))
_CONTAINER_METHODS = ("__getitem__", "__len__", "__iter__", "__contains__")
_MOVES = ("to", "cpu", "cuda", "type", "float", "double", "half", "bfloat16")


class ModelToTrace:
    def __init__(
        self, root: nn.Module, stays_whole: Callable[[nn.Module], bool], *, own_globals: bool = True
    ) -> None:
        self.tracer: Any = None  # the one that is running
        self.tree = tree = TreeCopy(
            root, _alias, lambda reason: self.tracer.refuse(reason), own_globals=own_globals
        )
        self.whole = {path for path, x in tree.originals.items() if path and stays_whole(x)}
        # The whole modules that run code of the user's, which may change attributes and arguments
        self.opaque = {path for path in self.whole if _has_users_code(tree.originals[path])}
        self.paths: dict[int, str] = {}  # of the modules, and of their copies
        self.weights: dict[int, str] = {}  # the same for parameters and buffers
        self.tensors: dict[int, tuple[str, str]] = {}  # plain attributes: the module, and the name
        for path, own in tree.modules.items():
            original = tree.originals[path]
            for module in (original, own):
                self.paths[id(module)] = path
                attributes = {k: x for k, x in vars(module).items() if isinstance(x, Tensor)}
                self.tensors |= {id(x): (path, name) for name, x in attributes.items()}
            weights = [
                *original.named_parameters(path, False),
                *original.named_buffers(path, False),
            ]
            for name, x in weights:
                self.weights.setdefault(id(x), name)
                self.weights.setdefault(id(tree.value(x)), name)
            self._instrument(path, own, reports_reads=own_globals)
        # Of each whole module: its own path, and those of the modules inside it
        self.parts = {
            path: [self.paths[id(x)] for x in tree.originals[path].modules()] for path in self.whole
        }

    def is_member(self, value: Any) -> bool:
        return id(value) in self.weights or id(value) in self.tensors

    def linked(self) -> Iterator[tuple[str, str]]:
        """Each traced module whose state a whole module can reach, with that whole module."""
        links = sorted(self.tree.links)
        return (
            (to, source) for source, to in links if source in self.whole and to not in self.whole
        )

    @contextlib.contextmanager
    def moved(self) -> Iterator[None]:
        """As if `.to` had changed the dtype and device that a module notes, as Lightning's do."""
        others = {torch.dtype: torch.complex64, torch.device: torch.device("meta")}
        with contextlib.ExitStack() as undo:
            undo.callback(self.tree.watch)
            for path, original in self.tree.originals.items():
                state = vars(self.tree.modules[path])
                if any(getattr(type(original), x) is not getattr(nn.Module, x) for x in _MOVES):
                    noted = {name: x for name, x in state.items() if type(x) in others}
                    undo.callback(state.update, noted)
                    state.update({name: others[type(x)] for name, x in noted.items()})
            self.tree.watch()
            yield

    def _instrument(self, path: str, own: nn.Module, reports_reads: bool) -> None:
        state, cls = vars(own), type(own)
        if isinstance(own, nn.RNNBase):  # it only moves memory, after a look at the device
            state["flatten_parameters"] = lambda: None

        def call(*args: Any, **kwargs: Any) -> Any:
            return self.tracer.call_module(path, args, kwargs)

        replace_call(own, call)
        if path not in self.whole:
            return
        state["forward"] = call
        has_own_call = cls.__call__ is not nn.Module.__call__
        if has_hooks(self.tree.originals[path]) or has_own_call:
            reason = f"it calls the forward of {path!r} directly, past its hooks"
            state["forward"] = lambda *_, **__: self.tracer.refuse(reason)
        if has_own_call or (reports_reads and path in self.opaque):
            self._give_plain_class(path, own)

    def _give_plain_class(self, path: str, own: nn.Module) -> None:
        """The new class has no `__call__` of its own, since the flow will run the real one.

        It reports each read of a plain attribute, which the module's forward may change unseen.
        """
        cls, state = type(own), vars(own)
        names = [k for k, x in state.items() if not isinstance(x, Tensor) and not callable(x)]
        plain = {name: state.pop(name) for name in names if name not in _MODULES_OWN}

        def read(module: nn.Module, name: str) -> Any:
            with contextlib.suppress(AttributeError):
                return nn.Module.__getattr__(module, name)
            value = plain[name] if name in plain else inspect.getattr_static(cls, name, read)
            if name not in plain and hasattr(value, "__get__") and value is not read:
                return value.__get__(module, cls)
            if value is not read or name[0] != "_":
                self.tracer.doubt(f"it reads {below(path, name)!r}, which that module may change")
            if value is read:
                raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
            return value

        members = {name: getattr(cls, name) for name in _CONTAINER_METHODS if hasattr(cls, name)}
        members |= {"__getattr__": read, "__class__": cls, "__module__": cls.__module__}
        object.__setattr__(own, "__class__", type(cls.__name__, (nn.Module,), members))


def _has_users_code(module: nn.Module) -> bool:
    return has_hooks(module) or is_users(type(module).forward)


def _alias(tensor: Tensor) -> Tensor:
    """Another object over the same memory, which a trace never writes to."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_inference():
        return tensor
    alias = tensor.detach().requires_grad_(tensor.requires_grad)
    alias = nn.Parameter(alias, tensor.requires_grad) if type(tensor) is nn.Parameter else alias
    vars(alias).update(vars(tensor))
    accept_proxy_sizes(alias)
    return alias
