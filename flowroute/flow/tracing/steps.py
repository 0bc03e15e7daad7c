"""A trace as a list of steps, and whether two traces are equal."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..._traced import leaves_of


class CannotFollowError(Exception):
    """A forward does something that a graph can't express. It is that of one of the `suspects`."""

    def __init__(self, reason: str, *suspects: str) -> None:
        super().__init__(reason)
        self.suspects = suspects  # module paths, the likeliest first


class InjectedError(RuntimeError, ValueError, KeyError, IndexError, AssertionError):
    """A step raises it in a trace that is to show whether the model catches errors."""


class InjectedAttributeError(InjectedError, AttributeError):
    """The same, from a step that reads an attribute."""


@dataclass(frozen=True)
class Source:
    """A value that takes no step to compute."""

    kind: Literal["input", "member", "mode", "given", "any"]
    name: str = ""  # of an input, or the path of a member, or of the module that has the mode


ANY = Source("any")  # in a comparison, it equals every step and every source
TEXT = "<traced value>"  # how a proxy prints. A message that holds it equals every other.


@dataclass(eq=False)
class Step:
    """A call. Its arguments hold earlier steps, sources and plain values."""

    callee: Any  # a function, or the `Source` of a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""  # the innermost module that is being called
    owner: str = ""  # the module whose method made the call, which need not be `forward`
    inplace: bool = False
    without_gradients: bool = False
    is_pure: bool = False  # it can be left out if nothing uses it
    is_method: bool = False  # it reads an attribute that was then called


@dataclass
class Trace:
    steps: list[Step]
    result: Any
    returns: list[tuple[int, str]] = field(default_factory=list)  # when each traced module returned
    doubts: list[str] = field(default_factory=list)  # what only an example can settle
    # Each step on proxies and each call of a traced module, in turn: the number of the call that
    # made it, that call's path, and what it called
    calls: list[tuple[int, str, Any]] = field(default_factory=list)

    def without_unused(self) -> "Trace":
        needed, steps = set(steps_in(self.result)), []
        for step in reversed(self.steps):
            if step in needed or not step.is_pure:
                steps.append(step)
                needed.update(steps_in((step.args, step.kwargs)))
        return replace(self, steps=steps[::-1])


@dataclass(frozen=True)
class Case:
    """One way to call a model."""

    training: Container[str]  # the paths of the modules that are in training mode
    # What the model gets in the place of an input, or of the result of the step at a position
    replaced: Mapping[Source | int, Any] = field(default_factory=dict)
    one_proxy: bool = False  # all inputs and results are one object
    empties_containers: bool = False  # each list or dict, once a whole module has been given it
    proxy_class: type | None = None  # in the place of `Proxy`
    failing_call: int | None = None  # the position in `Trace.calls` that raises an error

    def with_value(self, place: Source | int, value: Any) -> "Case":
        return Case(self.training, {**self.replaced, place: value})


def steps_in(value: Any) -> list[Step]:
    return [leaf for leaf in leaves_of(value) if type(leaf) is Step]


def suspects(
    a: Trace, b: Trace, replaced: Mapping[Any, Any] | None = None, alike: tuple[Any, Any] = (0, 0)
) -> list[str]:
    """The modules that may have made two traces differ, the likeliest first. Empty if equal.

    `replaced` has the values that `b` was given in the place of some sources and steps of `a`.
    `alike` is a constant of `a`, and one of `b` that counts as equal to it.
    """
    replaced = replaced or {}
    counterparts = dict(zip(a.steps, b.steps, strict=False))

    def is_same(x: Any, y: Any) -> bool:
        if type(x) in (Step, Source):
            x = replaced[x] if x in replaced else counterparts.get(x, x)
            return y is ANY or is_same_constant(x, y)
        if type(x) is not type(y) or type(x) not in (tuple, list, dict, slice):
            return is_same_constant(x, y) or (x is alike[0] and y is alike[1])
        x, y = _items(x), _items(y)
        return len(x) == len(y) and all(map(is_same, x, y))

    position = 0
    for x, y in counterparts.items():
        if not is_same(*((step.callee, step.scope, step.args, step.kwargs) for step in (x, y))):
            break
        position += 1
    if position == len(a.steps) == len(b.steps) and is_same(a.result, b.result):
        return []
    # Control flow that parts here was decided here, or in a module that has just returned.
    here = [step.scope for trace in (a, b) for step in trace.steps[position : position + 1]]
    before = [path for at, path in reversed(a.returns) if at <= position]
    return [*sorted(here, key=len, reverse=True), *before, ""]


def _items(container: Any) -> list[Any]:
    if type(container) is slice:
        return [container.start, container.stop, container.step]
    return list(container.items() if type(container) is dict else container)


def is_same_constant(x: Any, y: Any) -> bool:
    if x is y or type(x) is not type(y):
        return x is y
    if type(x) is str and (TEXT in x or TEXT in y):
        return True
    if isinstance(x, Tensor):  # made anew in each trace, in a way that no step shows
        is_alike = (x.shape, x.dtype, x.device) == (y.shape, y.dtype, y.device)
        return is_alike and (x.is_meta or torch.allclose(x, y, 0, 0, equal_nan=True))
    return bool(x == y or (x != x and y != y))
