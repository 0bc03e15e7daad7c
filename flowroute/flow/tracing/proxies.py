"""The stand-ins for values while a model is traced, mended where fx's own lose something."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx, nn

from ..._traced import name_of
from ..in_place import AUGMENTED

# fx reads an attribute when its value is first used, by when the tensor may have changed.
_READ_AT_ONCE = ("shape", "data", "T", "mT", "real", "imag")
# Torch takes `weight.expand(n, 3)` for a call with one size too many if n is a proxy.
_TAKE_SIZES = ("expand", "view", "reshape", "repeat", "tile", "new_zeros", "new_ones", "new_empty")
_ASK_ABOUT_PROXIES = ("torch", "flowroute", *sys.stdlib_module_names)


class CannotFollowError(Exception):
    """The forward of the module at `path` does something that a graph can't say."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path


class Proxy(fx.Proxy):
    """fx's own turns `a += b` into `a = a + b`, which hides the change from a's other names."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this when the answer is no, which for a tensor would be wrong."""
        frame = sys._getframe(1)
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        # Torch's argument parser asks too, and has no frame of its own.
        is_users = package not in _ASK_ABOUT_PROXIES and "isinstance" in frame.f_code.co_names
        if is_users or frame.f_code.co_name == "is_tensor":
            self.tracer.note_type_test()  # type: ignore[attr-defined]
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name in _READ_AT_ONCE:
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            path = self.tracer.stack[-1]  # type: ignore[attr-defined]
            raise CannotFollowError(path, f"it assigns a tensor's {name!r}")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})


def _augmented(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: a.tracer.create_proxy("call_function", function, (a, b), {})


for _function in AUGMENTED:
    setattr(Proxy, f"__{_function.__name__}__", _augmented(_function))


def is_inplace(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a function, or the method of this name, overwrites its first argument or `out`."""
    name = function if isinstance(function, str) else name_of(function)
    if name.startswith("__"):
        return name[2:-2] in ("setitem", *(f.__name__ for f in AUGMENTED))
    is_operator = function in (*AUGMENTED, operator.setitem)
    is_torchs = name.endswith("_") and function not in (operator.and_, operator.or_, operator.is_)
    return is_operator or is_torchs or kwargs.get("inplace") is True or "out" in kwargs


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """Let weights, which stay tensors here, take what they would if they were proxies."""

    def packing(method: Any) -> Any:
        def packed(tensor: Tensor, *sizes: Any, **kwargs: Any) -> Any:
            is_loose = len(sizes) > 1 and any(isinstance(size, fx.Proxy) for size in sizes)
            return method(tensor, *((sizes,) if is_loose else sizes), **kwargs)

        return packed

    with contextlib.ExitStack() as undo:
        for name in _TAKE_SIZES:
            setattr(Tensor, name, packing(getattr(Tensor, name)))
            undo.callback(delattr, Tensor, name)
        # It only moves memory about, after a look at the weights' device.
        undo.callback(setattr, nn.RNNBase, "flatten_parameters", nn.RNNBase.flatten_parameters)
        nn.RNNBase.flatten_parameters = lambda self: None  # type: ignore[method-assign]
        yield
