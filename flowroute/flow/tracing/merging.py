"""Several traces of one model as one trace, which decides between them when it runs."""

import dataclasses
import difflib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ..._traced import leaves_of, map_nested
from ...interop.pytorch import children_of
from ..in_place import returns_new_tensor
from . import runtime
from .steps import (
    CannotFollowError,
    Either,
    Source,
    Step,
    Trace,
    are_same,
    first_difference,
    suspects,
)

Condition = Callable[[str], Any]  # takes the path of the module that decides


def merge_by_answers(traces: list[Trace]) -> Trace:
    """Where the runs first got different answers to a question, the flow asks that question.

    Up to there they must have taken the same steps, or something else has decided.
    """
    first = traces[0]
    places = [first_difference(first, other) for other in traces]
    if all(place is None for place in places):
        return first
    position = min(place for place in places if place is not None)
    alike = [x for x, place in zip(traces, places, strict=True) if place != position]
    others = [x for x, place in zip(traces, places, strict=True) if place == position]
    for other in others:
        questions = [x.steps[position : position + 1] for x in (first, other)]
        if (
            not all(x and x[0].is_premise for x in questions)
            or len({_form(x[0]) for x in questions}) > 1
        ):
            reason = "it takes other steps from one call to the next"
            raise CannotFollowError(reason, *suspects(first, other, position))
    question = first.steps[position]
    value, answer, text = question.args
    if type(answer) is not bool or type(others[0].steps[position].args[1]) is not bool:
        if question.scope:
            raise CannotFollowError(f"it holds for one value of {text}", question.scope)
        return merge_by_answers(alike)  # the premise stays
    a, b = (merge_by_answers(x).without_unused(position + 1) for x in (alike, others))
    merger = _Merger(lambda _: value)
    merger.steps = a.steps[:position]
    merger.merged = dict(zip(b.steps[:position], merger.steps, strict=True))
    sides = [dataclasses.replace(x, steps=x.steps[position + 1 :]) for x in (a, b)]
    return merger.merge(*sides if answer else sides[::-1])


def merge(a: Trace, b: Trace, condition: Condition) -> Trace:
    """A trace that does `a` where the condition holds, and else `b`.

    The root decides which steps run, and which values they get. The owner of a step decides its
    constants. A condition that gives a bool is settled at once.
    """
    return _Merger(condition).merge(a, b)


class _Merger:
    def __init__(self, condition: Condition) -> None:
        self.steps: list[Step] = []
        self.merged: dict[Step, Step] = {}
        self._condition = condition
        self._n_choices = 0

    def merge(self, a: Trace, b: Trace) -> Trace:
        repeats, in_premises = set(), 0  # premises that ask the same again, as each layer may
        for x, y in _paired(a.steps, b.steps):
            before = self._n_choices
            self._add(x, y)
            if (x or y).is_premise:
                in_premises += self._n_choices - before
                if (
                    x
                    and y
                    and type(x.args[1]) is type(y.args[1]) is bool
                    and x.args[1] != y.args[1]
                ):
                    repeats.add(self.steps[-1])
        result = self._either(a.result, b.result, "")
        if self._n_choices == in_premises:  # the answer makes no difference
            self.steps = [step for step in self.steps if step not in repeats]
        return Trace(self.steps, result, a.last)

    def _add(self, x: Any, y: Any) -> None:
        if x is not None and y is not None:
            args, kwargs = self._either((x.args, x.kwargs), (y.args, y.kwargs), x.owner)
            new = dataclasses.replace(
                x, args=args, kwargs=kwargs, result_of=x.result_of & y.result_of
            )
            new.when, new.inplace = self._either(x.when, y.when, ""), x.inplace or y.inplace
        else:
            step = x or y
            when = self._either(x.when if x else False, y.when if y else False, "")
            if when is False:
                return
            args, kwargs = self._moved((step.args, step.kwargs))
            new = dataclasses.replace(
                step, args=args, kwargs=kwargs, when=when, result_of=frozenset()
            )
        self.steps.append(new)
        self.merged |= {old: new for old in (x, y) if old is not None}

    def _either(self, a: Any, b: Any, owner: str) -> Any:
        return self._choice(self._moved(a), self._moved(b), owner)

    def _choice(self, a: Any, b: Any, owner: str) -> Any:
        if are_same(a, b):
            return a
        if type(a) is type(b) and type(a) in (tuple, list) and len(a) == len(b):
            return type(a)(self._choice(x, y, owner) for x, y in zip(a, b, strict=True))
        if type(a) is type(b) is dict and list(a) == list(b):
            return {key: self._choice(a[key], b[key], owner) for key in a}
        if type(a) is type(b) is Either and are_same(a.condition, b.condition):
            return Either(*self._choice(a.parts, b.parts, owner))
        self._n_choices += 1
        has_values = any(type(leaf) in (Step, Source) for leaf in leaves_of((a, b)))
        condition = self._condition("" if has_values else owner)
        if type(condition) is bool:
            return a if condition else b
        return condition if a is True and b is False else Either(condition, a, b)

    def _moved(self, value: Any) -> Any:
        def moved(x: Any) -> Any:
            if type(x) is Either:
                return Either(*self._moved(x.parts))
            return self.merged.get(x, x) if type(x) is Step else x

        return map_nested(moved, value)


def _paired(a: list[Step], b: list[Step]) -> Iterator[tuple[Any, Any]]:
    """Any pairing that keeps both orders gives a right trace. More pairs give a shorter one."""
    forms = [list(map(_form, steps)) for steps in (a, b)]
    if forms[0] == forms[1]:
        yield from zip(a, b, strict=True)
        return
    for kind, i, j, k, m in difflib.SequenceMatcher(
        None, forms[0], forms[1], autojunk=False
    ).get_opcodes():
        if kind == "equal":
            yield from zip(a[i:j], b[k:m], strict=True)
        else:
            yield from ((x, None) for x in a[i:j])
            yield from ((None, y) for y in b[k:m])


def _form(step: Step) -> tuple[Any, ...]:
    name = step.args[-1] if step.is_premise or step.callee is getattr else len(step.args)
    return step.callee, step.scope, name, tuple(step.kwargs), bool(step.without_gradients)


def spelled_out(trace: Trace, modules: dict[str, nn.Module]) -> Trace:
    """With a plain call for each choice, each condition and each step without gradients."""
    steps: list[Step] = []
    new: dict[Step, Step] = {}
    choices: dict[Any, list[Step]] = {}  # by condition, so that equal ones are made once

    def spelled(value: Any, scope: str) -> Any:
        def leaf(x: Any) -> Any:
            if type(x) is not Either:
                return new[x] if type(x) is Step else x
            parts = spelled(x.parts, scope)
            made = choices.setdefault(parts[0], [])
            found = next((step for step in made if are_same(step.args, parts)), None)
            if found is None:
                made.append(found := Step(runtime.choose, parts, scope=scope))
                steps.append(found)
            return found

        return map_nested(leaf, value)

    for old in trace.without_unused().steps:
        args, kwargs, when = spelled((old.args, old.kwargs, old.when), old.scope)
        call = old.callee, args, kwargs
        layer: Any = modules[old.callee.name] if type(old.callee) is Source else None
        is_detached = returns_new_tensor(layer) and not children_of(layer)  # so it stays a node
        if old.is_premise:
            call = old.callee, args if when is True else (*args, when), {}
        else:
            if old.without_gradients and not is_detached:
                call = runtime.no_grad, call, {}
            if when is not True:
                call = runtime.only_if, (when, True, *call), {}
        steps.append(dataclasses.replace(old, callee=call[0], args=call[1], kwargs=call[2]))
        if old.without_gradients and is_detached:
            steps.append(Step(runtime.detach, (steps[-1],), scope=old.scope))
        new[old] = steps[-1]
    result = spelled(trace.result, "")
    return Trace(steps, result)
