"""The stand-in for a value while a model is traced."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor, fx

from ..._traced import Method, name_of
from ..in_place import AUGMENTED
from .steps import TEXT, Source, Step

if TYPE_CHECKING:
    from .tracer import Tracer


class Proxy(fx.Proxy):
    """fx's proxy, with a step as its node. It reports each question that it can't answer."""

    node: Any
    tracer: "Tracer"

    def __init__(self, node: Step | Source, tracer: "Tracer") -> None:
        vars(self).update(node=node, tracer=tracer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this before it says no, which for the real value may be wrong."""
        self.tracer.note_question("it tests the type of a value")
        return Proxy

    def __repr__(self) -> str:
        self.tracer.texts.append(self.tracer.stack[-1])
        return TEXT

    def __hash__(self) -> NoReturn:
        self.tracer.refuse("it looks a value up in a dict or a set")

    def __len__(self) -> NoReturn:
        self.tracer.stop("a traced value has no `len`; `.shape[0]` does work")

    def __int__(self) -> NoReturn:
        self.tracer.stop("a traced value is no Python number")

    __float__ = __int__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.tracer.read_attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        read = self.node
        if type(read) is not Step or read.callee is not getattr:
            return self.tracer.record(Method("__call__"), (self, *args), kwargs)
        read.is_method = True
        return self.tracer.record(Method(read.args[1]), (read.args[0], *args), kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        self.tracer.refuse(f"it assigns a tensor's {name!r}")

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.record(operator.setitem, (self, index, value), {})


@Sequence.register
class SequenceProxy(Proxy):
    """`match` asks a class, and never the value, whether it is a sequence."""


@Mapping.register
class MappingProxy(Proxy):
    """The same for a mapping."""


def is_proxy(value: Any) -> bool:
    """`isinstance` would count as a question of the model's."""
    return issubclass(type(value), Proxy)


def _augmented(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: a.tracer.record(function, (a, b), {})


# fx turns `a += b` into `a = a + b`, which would hide the change from a's other names.
for _function in AUGMENTED:
    setattr(Proxy, f"__{_function.__name__}__", _augmented(_function))


def is_inplace(function: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a function overwrites its first argument, or `out`."""
    name = name_of(function)
    if name.startswith("__"):
        return name[2:-2] in ("setitem", *(f.__name__ for f in AUGMENTED))
    is_operator = function in (*AUGMENTED, operator.setitem)
    is_torchs = name.endswith("_") and function not in (operator.and_, operator.or_, operator.is_)
    return is_operator or is_torchs or kwargs.get("inplace") is True or "out" in kwargs


# Torch takes `weight.expand(n, 3)` for a call with one argument too many if n is a proxy.
TAKE_SIZES = ("expand", "view", "reshape", "repeat", "tile", "new_zeros", "new_ones", "new_empty")


def accept_proxy_sizes(tensor: Tensor) -> None:
    """Give this one tensor its own methods of those names, which put the sizes in a tuple."""

    def packed(name: str, *sizes: Any, **kwargs: Any) -> Any:
        is_loose = len(sizes) > 1 and any(map(is_proxy, sizes))
        return getattr(Tensor, name)(tensor, *((sizes,) if is_loose else sizes), **kwargs)

    vars(tensor).update({name: functools.partial(packed, name) for name in TAKE_SIZES})
