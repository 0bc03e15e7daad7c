"""What is known of a value without its data."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ...errors import printable
from ...interop.pytorch import is_lazy
from ...routing.choice import Routing
from ...routing.objects import StandIn
from ...routing.streams import flatten, leaves_like, outline, unflatten


@dataclass(frozen=True, repr=False)
class TensorSpec(StandIn):
    """A tensor's shape, with None for a free dimension, and its dtype and device."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device

    def __repr__(self) -> str:
        sizes = ", ".join("*" if size is None else str(size) for size in self.shape)
        place = "" if self.device.type == "cpu" else f" on {self.device}"
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]{place}"


class UnknowableError(Exception):
    """A fake pass has met something that it can't do without real data."""


class _Unknown(StandIn):
    """Takes the place of a value that a fake pass could not compute."""

    def __bool__(self) -> NoReturn:
        raise UnknowableError("it depends on a value that is not known")


UNKNOWN: Any = _Unknown()


def has_unknown(value: Any) -> bool:
    return any(leaf is UNKNOWN for leaf in flatten(value)[0])


def spec_of(value: Any) -> Any:
    """The same containers, with a `TensorSpec`, None for the unknown, or else a type as leaves."""
    if isinstance(value, torch.Size):
        return torch.Size
    leaves, structure = flatten(value)
    specs = list(map(_spec_of_leaf, leaves))
    try:
        return unflatten(specs, structure)
    except Exception:  # a container that checks what it is given
        return type(value)


def _spec_of_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not leaf.is_nested and not is_lazy(leaf):
        return TensorSpec(tuple(leaf.shape), leaf.dtype, leaf.device)
    return None if leaf is UNKNOWN else type(leaf)


def are_same(spec: Any, other: Any) -> bool:
    """As `==`, which a user's container need not define."""
    leaves, structure = flatten(spec)
    return leaves == leaves_like(structure, other)


def with_free_dimensions(spec: Any, other: Any) -> Any:
    """`spec`, free wherever it differs from what the same port had at other sizes. Or else None."""
    leaves, structure = flatten(spec)
    others = leaves_like(structure, other)
    if others is None:
        return None
    merged = [_merged(a, b) for a, b in zip(leaves, others, strict=True)]
    return unflatten(merged, structure)


def _merged(a: Any, b: Any) -> Any:
    if not isinstance(a, TensorSpec) or not isinstance(b, TensorSpec):
        return a if a == b else None
    if len(a.shape) != len(b.shape):
        return None
    shape = tuple(x if x == y else None for x, y in zip(a.shape, b.shape, strict=True))
    return TensorSpec(shape, a.dtype, a.device)


def describe(spec: Any) -> str:
    """One line, such as "(float32[*, 8], int)"."""
    if isinstance(spec, Routing):
        return f"Routing {describe(spec.index)}"
    return printable(outline(spec, _describe_leaf))


def _describe_leaf(leaf: Any) -> str:
    if isinstance(leaf, type):
        return "None" if leaf is type(None) else leaf.__name__
    return "?" if leaf is None else repr(leaf)
