"""A recorded run as a list of steps, and where two such traces differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..._traced import leaves_of
from . import runtime


class CannotFollowError(Exception):
    """A forward does something that a graph can't express. It is that of one of the `suspects`."""

    def __init__(self, reason: str, *suspects: str) -> None:
        super().__init__(reason)
        self.suspects = suspects  # module paths, the likeliest first


@dataclass(frozen=True)
class Source:
    """A value that takes no step to compute."""

    kind: Literal["input", "member", "mode"]
    name: str  # of an input, or the path of a member, or of the module that has the mode


@dataclass(frozen=True, eq=False)
class Either:
    """A value in which two merged traces differ."""

    condition: Any
    if_true: Any
    if_false: Any

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.condition, self.if_true, self.if_false


@dataclass(eq=False)
class Step:
    """A call. Its arguments hold earlier steps, sources and plain values.

    A premise is a step with the arguments `(value, recorded answer, description)`.
    """

    callee: Any  # a function, or the `Source` of a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""  # the innermost module that is being called
    owner: str = ""  # the module whose method made the call, which need not be `forward`
    follows: str = ""  # the traced module that returned last
    result_of: frozenset[str] = frozenset()  # the traced modules that return its value
    inplace: bool = False
    without_gradients: bool | None = False  # None if they were off for the whole run
    is_pure: bool = False  # it can be left out if nothing uses it
    reads_data: bool = False  # and not just sizes and constants
    is_sized_by_data: bool = False  # as the result of `nonzero` is
    when: Any = True  # in a merged trace, the condition under which it runs

    @property
    def is_premise(self) -> bool:
        return self.callee in runtime.PREMISES


@dataclass
class Trace:
    steps: list[Step]
    result: Any
    last: str = ""  # the traced module that returned last

    def without_unused(self, start: int = 0) -> "Trace":
        """The steps before `start` all stay."""
        needed, steps = set(_steps_in(self.result)), []
        for step in reversed(self.steps[start:]):
            if step in needed or not step.is_pure:
                steps.append(step)
                needed.update(_steps_in((step.args, step.kwargs, step.when)))
        return replace(self, steps=self.steps[:start] + steps[::-1])


def _steps_in(value: Any) -> list[Step]:
    found = leaves_of(value)
    for leaf in found:
        found += leaves_of(leaf.parts) if type(leaf) is Either else ()
    return [leaf for leaf in found if type(leaf) is Step]


def first_difference(a: Trace, b: Trace, replaced: Mapping[Any, Any] | None = None) -> int | None:
    """The position of the first step that differs. Past the last step, it is the result.

    `replaced` has what `b` was given in the place of some sources of `a`.
    """
    known: dict[Any, Any] = dict(zip(a.steps, b.steps, strict=False)) | dict(replaced or {})

    def in_b(x: Any) -> Any:
        return known.get(x, x)

    for position, (x, y) in enumerate(zip(a.steps, b.steps, strict=False)):
        end = 2 if x.is_premise else None
        calls = [(z.callee, z.scope, z.args[:end], z.kwargs, z.when) for z in (x, y)]
        modes = {x.without_gradients, y.without_gradients}
        if modes == {True, False} or not are_same(calls[0], calls[1], in_b):
            return position
    if len(a.steps) == len(b.steps) and are_same(a.result, b.result, in_b):
        return None
    return min(len(a.steps), len(b.steps))


def suspects(a: Trace, b: Trace, position: int) -> list[str]:
    """Control flow that parts here was decided here, or in a module that has just returned."""
    steps = [step for trace in (a, b) for step in trace.steps[position : position + 1]]
    here = sorted((step.scope for step in steps), key=len, reverse=True)
    return [*here, *([step.follows for step in steps] or [a.last])]


def are_same(x: Any, y: Any, counterpart: Callable[[Any], Any] = lambda x: x) -> bool:
    kind = type(x)
    if kind is Step or kind is Source:
        x = counterpart(x)
        return type(x) is type(y) and bool(x == y)
    if x is y or kind is not type(y):
        return x is y
    if kind in (tuple, list, dict, slice, Either):
        xs, ys = _items(x), _items(y)
        return len(xs) == len(ys) and all(map(are_same, xs, ys, [counterpart] * len(xs)))
    if isinstance(x, Tensor):  # made anew in each run, in a way that no step shows
        is_alike = (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
        return is_alike and (x.is_meta or torch.allclose(x, y, 0, 0, equal_nan=True))
    return bool(x == y or (x != x and y != y))


def _items(value: Any) -> list[Any]:
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    if type(value) is Either:
        return list(value.parts)
    return list(value.items() if type(value) is dict else value)
