"""Sizes and other numbers while a run is recorded.

Each has its real value. Arithmetic on one is a step, so the flow computes it anew for every call.
Where Python needs a plain answer, as in an `if` or a `range`, the answer becomes a premise.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from ..._traced import leaves_of, map_nested

_ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"pow": "**", "lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"},
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ROUNDINGS: dict[str, Any] = {"abs": abs, "round": round, "floor": math.floor, "ceil": math.ceil}
_CONVERSIONS: dict[str, Any] = {
    **{"bool": bool, "int": int, "index": operator.index, "float": float},
    **{"str": str, "format": format},  # the text may be a key, as of a ModuleDict
}


class Recording(Protocol):
    """`text` describes the call for messages, with a `{}` for each argument."""

    def compute(self, function: Callable[..., Any], args: tuple[Any, ...], text: str) -> Any: ...

    def decide(self, function: Callable[..., Any], args: tuple[Any, ...], text: str) -> Any: ...


class Symbolic:
    value: Any
    origin: Any  # what the recorder knows it by
    recording: Recording
    text: str

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def sqrt(self: Any) -> Any:
        """For `numpy.sqrt`."""
        return self**0.5

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    __str__ = __repr__
    __hash__ = None  # type: ignore[assignment]  # so that caches, such as einops', pass it by


# Torch's argument parser lets these two base classes through. None of their own methods is used.
class Int(Symbolic, torch.SymInt):  # type: ignore[misc]
    __init__ = object.__init__


class Float(Symbolic, torch.SymFloat):  # type: ignore[misc]
    __init__ = object.__init__


class Shape(Symbolic, tuple[Any, ...]):  # type: ignore[misc]
    """A `torch.Size`. Only code that counts or unpacks it depends on its length."""

    def __getitem__(self, index: Any) -> Any:
        return self.recording.compute(operator.getitem, (self, index), "{}[{}]")

    def __len__(self) -> int:
        return self.recording.decide(len, (self,), "len({})")  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Any]:
        return iter([self[dim] for dim in range(len(self))])

    def numel(self) -> Any:
        return self.recording.compute(math.prod, (self,), "{}.numel()")


def symbolic(value: Any, origin: Any, recording: Recording, text: str, sizes: Any = ()) -> Any:
    """`sizes` are the items of a shape, for C code that reads them directly."""
    number: Any = Shape(sizes) if type(value) is torch.Size else _CLASSES[type(value)]()
    vars(number).update(value=value, origin=origin, recording=recording, text=text)
    return number


def is_symbolic(value: Any) -> bool:
    return type(value) in (Int, Float, Shape)


def plain(value: Any) -> Any:
    """With real numbers. A container that holds no others stays the same object."""

    def real(x: Any) -> Any:
        if is_symbolic(x):
            return x.value
        return torch.Size(map(real, x)) if type(x) is torch.Size else x

    if not any(is_symbolic(x) or type(x) is torch.Size for x in leaves_of(value)):
        return value
    if type(value) is tuple:
        return tuple(map(plain, value))
    if type(value) is dict:
        return {key: plain(x) for key, x in value.items()}
    return map_nested(real, value)


def _operator(name: str, sign: str, *, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"{name}_" if name in ("and", "or") else name)

    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, tuple if type(self) is Shape else (int, float)):
            item = getattr(other, "item", None) if type(other).__module__ == "numpy" else None
            return NotImplemented if item is None or other.ndim else method(self, item())
        args = (other, self) if is_reflected else (self, other)
        if name in _COMPARISONS:
            return self.recording.decide(function, args, f"{{}} {sign} {{}}")
        return self.recording.compute(function, args, f"({{}} {sign} {{}})")

    return method


def _function(function: Callable[..., Any], how: str) -> Callable[..., Any]:
    text = f"{function.__name__}({{}})"
    return lambda self, *args: getattr(self.recording, how)(function, (self, *args), text)


_CLASSES = {int: Int, float: Float}
_METHODS = {
    **{name: _operator(name, sign) for name, sign in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"r{name}": _operator(name, sign, is_reflected=True) for name, sign in _ARITHMETIC.items()},
    **{name: _function(x, "compute") for name, x in _ROUNDINGS.items()},
    **{name: _function(getattr(operator, name), "compute") for name in ("neg", "pos")},
    **{name: _function(x, "decide") for name, x in _CONVERSIONS.items()},
    "divmod": lambda a, b: (a // b, a % b),
}
for _name, _method in _METHODS.items():
    for _cls in (Int, Float, Shape) if _name in ("add", "radd", "eq", "ne") else (Int, Float):
        setattr(_cls, f"__{_name}__", _method)
