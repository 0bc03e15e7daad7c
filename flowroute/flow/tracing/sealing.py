"""What a copy of a model can neither hold nor watch: iterators, `with` blocks, and the process.

A trace would use such a thing once, and the flow never again. So the copy has a `Sealed` in its
place, which reports any use.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from types import BuiltinMethodType, MethodType, MethodWrapperType
from typing import Any, NoReturn

import torch

from ..._traced import name_of, package_of

# The tracer sees what those of the first two lines do. The others change no result.
_KNOWN_BLOCKS = (
    *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode),
    *(torch.autocast, torch.device),
    *(contextlib.nullcontext, contextlib.ExitStack, warnings.catch_warnings),
    torch.profiler.record_function,
)
_SELDOM_BLOCKS = ("pathlib", "tqdm")  # packages whose classes allow a `with` that changes no result
_PROCESS_PACKAGES = (
    *("os", "posix", "nt", "io", "_io", "time", "datetime"),
    *("queue", "_queue", "secrets", "uuid"),
)
_RANK_QUESTIONS = ("is_initialized", "get_rank", "get_world_size")
_USES = (
    *("__call__", "__getattr__", "__next__", "__iter__", "__enter__", "__exit__"),
    *("__getitem__", "__setitem__", "__contains__", "__len__", "__instancecheck__"),
    *("__eq__", "__str__"),
)


def why_sealed(value: Any) -> str | None:
    """What a forward does by using this value, if a graph can't do the same."""
    is_bound = type(value) in (MethodType, BuiltinMethodType, MethodWrapperType)
    if is_bound and (reason := why_sealed(value.__self__)):
        return reason
    cls = value if isinstance(value, type) else type(value)
    if cls is not value and hasattr(cls, "__next__"):
        return "it reads from an iterator that outlives the call"
    if issubclass(cls, _KNOWN_BLOCKS) or package_of(cls) in _SELDOM_BLOCKS:
        return None
    is_function = inspect.isroutine(value)
    named = value if is_function else cls
    if hasattr(cls, "__enter__") or (is_function and _is_context_manager(value)):
        return f"it uses the context manager `{name_of(named)}`"
    is_rank = package_of(named) == "torch" and name_of(named) in _RANK_QUESTIONS
    if is_rank or package_of(named) in _PROCESS_PACKAGES:
        return f"it reads the state of the process, by `{name_of(named).strip('_').lower()}`"
    return None


def _is_context_manager(function: Any) -> bool:
    """`contextlib.contextmanager` makes a plain function of a generator."""
    is_generator = inspect.isgeneratorfunction
    return is_generator(inspect.unwrap(function)) and not is_generator(function)


class Sealed:
    def __init__(self, on_use: Callable[[], NoReturn]) -> None:
        self._on_use = on_use


for _name in _USES:
    setattr(Sealed, _name, lambda self, *_, **__: self._on_use())
