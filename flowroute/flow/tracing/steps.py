"""A trace as a list of steps, and two traces of one model as one that does either."""

import dataclasses
import difflib
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._traced import map_nested
from . import runtime


@dataclass(frozen=True)
class Source:
    """A value that takes no step to compute."""

    kind: Literal["input", "member", "constant", "mode", "given"]
    name: str  # of an input or a constant, or the path of a member, or of the module with the mode


@dataclass(eq=False)
class Step:
    """A call. Its arguments hold earlier steps, sources and plain values."""

    callee: Any  # a function, or the `Source` of a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    scope: str = ""  # the module whose forward made the call
    reader: str = ""  # the module whose `training` was read last
    inplace: bool = False

    def key(self) -> tuple[Any, ...]:
        return self.callee, self.scope, len(self.args), tuple(self.kwargs)


@dataclass
class Trace:
    steps: list[Step]
    result: Any
    readers: list[str] = field(default_factory=list)  # the modules whose `training` was read

    def without_unused(self, candidates: Container[Step]) -> "Trace":
        used: list[Any] = []
        map_nested(used.append, self.result)
        needed, steps = {x for x in used if isinstance(x, Step)}, []
        for step in reversed(self.steps):
            if step in needed or step not in candidates:
                steps.append(step)
                map_nested(
                    lambda x: needed.add(x) if isinstance(x, Step) else x, (step.args, step.kwargs)
                )
        return Trace(steps[::-1], self.result, self.readers)


def first_difference(a: Trace, b: Trace) -> int | None:
    """The position of the first step that calls something else in the other trace."""
    pairs = enumerate(zip(a.steps, b.steps, strict=False))
    shorter = None if len(a.steps) == len(b.steps) else min(len(a.steps), len(b.steps))
    return next((position for position, (x, y) in pairs if x.key() != y.key()), shorter)


def merge(a: Trace, b: Trace, condition: Callable[[str], Source]) -> Trace:
    """A trace that does `a` where the condition holds, and else `b`. It goes by a step's reader."""
    return _Merger(condition).merge(a, b)


def are_equal(a: Trace, b: Trace) -> bool:
    merger = _Merger(lambda _: Source("mode", ""))
    merger.merge(a, b)
    return not merger.has_choices


class _Merger:
    def __init__(self, condition: Callable[[str], Source]) -> None:
        self._condition = condition
        self._steps: list[Step] = []
        self._new: dict[Step, Step] = {}
        self.has_choices = False

    def merge(self, a: Trace, b: Trace) -> Trace:
        blocks: Any = [("equal", 0, len(a.steps), 0, len(b.steps))]
        if first_difference(a, b) is not None:
            a_keys, b_keys = ([step.key() for step in trace.steps] for trace in (a, b))
            blocks = difflib.SequenceMatcher(None, a_keys, b_keys).get_opcodes()
        for tag, a_from, a_to, b_from, b_to in blocks:
            ours, theirs = a.steps[a_from:a_to], b.steps[b_from:b_to]
            if tag == "equal":
                for x, y in zip(ours, theirs, strict=True):
                    self._new[x] = self._new[y] = self._in_both(x, y)
            else:
                self._new |= {x: self._in_one(x, True) for x in ours}
                self._new |= {y: self._in_one(y, False) for y in theirs}
        last = Step(None, (), reader=a.readers[-1] if a.readers else "")
        return Trace(self._steps, self._either(self._moved(a.result), self._moved(b.result), last))

    def _in_both(self, x: Step, y: Step) -> Step:
        both = [self._moved((step.args, step.kwargs)) for step in (x, y)]
        args, kwargs = self._either(both[0], both[1], x)
        inplace = x.inplace or y.inplace
        return self._add(dataclasses.replace(x, args=args, kwargs=kwargs, inplace=inplace))

    def _in_one(self, step: Step, wanted: bool) -> Step:
        self.has_choices = True
        args, kwargs = self._moved((step.args, step.kwargs))
        guarded = (self._condition(""), wanted, step.callee, args, kwargs)
        self._new[step] = Step(runtime.only_if, guarded, scope=step.scope, inplace=step.inplace)
        return self._add(self._new[step])

    def _either(self, a: Any, b: Any, at: Step) -> Any:
        if type(a) is type(b):
            if type(a) in (tuple, list) and len(a) == len(b):
                return type(a)(self._either(x, y, at) for x, y in zip(a, b, strict=True))
            if type(a) is dict and list(a) == list(b):
                return {key: self._either(a[key], b[key], at) for key in a}
            if a is b or a == b or (a != a and b != b):
                return a
        self.has_choices = True
        condition = self._condition(at.reader)
        if a is True and b is False:
            return condition
        if b is None and condition.kind == "given" and a == Source("input", condition.name):
            return a
        return self._add(Step(runtime.choose, (condition, a, b), scope=at.scope))

    def _moved(self, value: Any) -> Any:
        return map_nested(lambda x: self._new[x] if isinstance(x, Step) else x, value)

    def _add(self, step: Step) -> Step:
        self._steps.append(step)
        return step
