"""Two traces of one model as one trace, which decides between them when it runs."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ..._traced import leaves_of, map_nested
from . import runtime
from .steps import Source, Step, Trace, is_same_constant

Condition = Callable[[str], Source | bool]  # takes the path of the module that decides


def merge(a: Trace, b: Trace, condition: Condition) -> Trace:
    """A trace that does `a` where the condition holds, and else `b`.

    The root decides which steps run, and which values they get. The owner of a step decides its
    constants. A condition that gives a bool is settled at once.
    """
    merger = _Merger(condition)
    for x, y in _paired(a.steps, b.steps):
        merger.add(x, y)
    result = merger.either(a.result, b.result, Step(None, ()))
    return Trace(merger.steps, result, a.returns, [*dict.fromkeys(a.doubts + b.doubts)])


def _paired(a: list[Step], b: list[Step]) -> Iterator[tuple[Step | None, Step | None]]:
    """Any pairing that keeps both orders gives a right trace. More pairs give a shorter one.

    This pairs the calls of modules, and then the steps that lead up to them and away from them.
    """
    theirs, start_a, start_b = _module_calls(b), 0, 0
    anchors = [(at, theirs[call]) for call, at in _module_calls(a).items() if call in theirs]
    for end_a, end_b in [*anchors, (len(a), len(b))]:
        if end_b < start_b:
            continue
        xs, ys = a[start_a:end_a], b[start_b:end_b]
        head = _alike_at_start(xs, ys)
        tail = _alike_at_start(xs[head:][::-1], ys[head:][::-1])
        yield from zip(xs[:head], ys[:head], strict=True)
        yield from ((x, None) for x in xs[head : len(xs) - tail])
        yield from ((None, y) for y in ys[head : len(ys) - tail])
        yield from zip(a[end_a - tail : end_a + 1], b[end_b - tail : end_b + 1], strict=True)
        start_a, start_b = end_a + 1, end_b + 1


def _module_calls(steps: list[Step]) -> dict[Any, int]:
    """Their positions, by what they call and how many such calls came before."""
    calls, seen = {}, Counter[Any]()
    for position, step in enumerate(steps):
        if isinstance(step.callee, Source):
            seen[_form(step)] += 1
            calls[_form(step), seen[_form(step)]] = position
    return calls


def _alike_at_start(xs: list[Step], ys: list[Step]) -> int:
    unlike = (n for n, (x, y) in enumerate(zip(xs, ys, strict=False)) if _form(x) != _form(y))
    return next(unlike, min(len(xs), len(ys)))


def _form(step: Step) -> tuple[Any, ...]:
    return step.callee, step.scope, len(step.args), tuple(step.kwargs)


class _Merger:
    def __init__(self, condition: Condition) -> None:
        self.steps: list[Step] = []
        self._condition = condition
        self._merged: dict[Step, Step] = {}

    def add(self, x: Step | None, y: Step | None) -> None:
        step: Any = x or y
        if x is not None and y is not None:
            args, kwargs = self.either((x.args, x.kwargs), (y.args, y.kwargs), x)
            new = dataclasses.replace(x, args=args, kwargs=kwargs, inplace=x.inplace or y.inplace)
        else:
            condition, wanted = self._condition(""), step is x
            args, kwargs = self._moved((step.args, step.kwargs))
            if condition is (not wanted):
                return
            new = dataclasses.replace(step, args=args, kwargs=kwargs)
            if condition is not wanted:
                guarded = (condition, wanted, step.callee, args, kwargs)
                new = dataclasses.replace(step, callee=runtime.only_if, args=guarded, kwargs={})
        self.steps.append(new)
        self._merged |= {old: new for old in (x, y) if old is not None}

    def either(self, a: Any, b: Any, at: Step) -> Any:
        if type(a) is type(b) and type(a) in (tuple, list) and len(a) == len(b):
            return type(a)(self.either(x, y, at) for x, y in zip(a, b, strict=True))
        if type(a) is type(b) is dict and list(a) == list(b):
            return {key: self.either(a[key], b[key], at) for key in a}
        a, b = self._moved((a, b))
        if is_same_constant(a, b):
            return a
        has_values = any(isinstance(leaf, (Step, Source)) for leaf in leaves_of((a, b)))
        condition = self._condition("" if has_values else at.owner)
        if isinstance(condition, bool):
            return a if condition else b
        if a is True and b is False:
            return condition
        if b is None and condition.kind == "given" and a == Source("input", condition.name):
            return a
        self.steps.append(Step(runtime.choose, (condition, a, b), scope=at.scope))
        return self.steps[-1]

    def _moved(self, value: Any) -> Any:
        return map_nested(lambda x: self._merged.get(x) if isinstance(x, Step) else x, value)
