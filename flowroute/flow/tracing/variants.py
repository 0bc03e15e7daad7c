"""Tracing a model in every way that it may be called: in both modes, and with each input or not.

A trace freezes whatever Python decided on the way. So each decision that can go another way is
traced both ways, and the two are merged into one graph that decides when it runs.
"""

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._paths import below
from ...errors import FlowError, suggest
from ..shapes.passes import same_random_state
from .proxies import CannotFollowError
from .state import Attributes
from .steps import Source, Trace, are_equal, first_difference, merge
from .tracer import Model, Tracer

MAX_OPTIONAL = 5  # inputs that default to None. Each doubles the traces.

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


class UntraceableError(Exception):
    """fx stopped in the forward of the last module in `stack`. Its error is the cause."""

    def __init__(self, stack: list[str], is_ours: bool) -> None:
        self.stack = stack
        self.is_ours = is_ours  # it may have stopped at something that plain fx would freeze


class Variants:
    def __init__(self, model: Model, inputs: Sequence[str] | None) -> None:
        self._model = model
        self._parameters = inspect.signature(model.root.forward).parameters
        self.defaults = self._inputs(inputs)  # by the inputs' names, and Ellipsis for none
        self.lost: set[str] = set()  # what the root does, and the flow won't

    def trace(self) -> Trace:
        optional = [name for name, default in self.defaults.items() if default is None]
        if len(optional) > MAX_OPTIONAL:
            raise FlowError(
                f"forward has {len(optional)} inputs that default to None, and the limit is "
                f"{MAX_OPTIONAL}. Name those that you use in `inputs=`."
            )
        return self._with_or_without(optional, ())

    def _with_or_without(self, undecided: list[str], left_out: tuple[str, ...]) -> Trace:
        if not undecided:
            return self._in_both_modes(left_out)
        name, *others = undecided
        given = self._with_or_without(others, left_out)
        try:
            absent = self._with_or_without(others, (*left_out, name))
        except UntraceableError as error:
            if isinstance(error.__cause__, torch.fx.proxy.TraceError):
                raise
            return given  # the model can't do without it either
        return merge(given, absent, lambda _: Source("given", name))

    def _in_both_modes(self, left_out: tuple[str, ...]) -> Trace:
        mode = self._model.root.training
        first = self._once(mode, left_out)
        if not first.readers:
            return first
        try:
            second = self._once(not mode, left_out)
        except UntraceableError as error:
            if error.stack[-1]:
                raise CannotFollowError(error.stack[-1], "it traces in one mode only") from error
            raise
        training, evaluating = (first, second) if mode else (second, first)
        position = first_difference(training, evaluating)
        if position is not None:
            # Steps that only one mode takes can follow the root's mode, and no other.
            near = [trace.steps[position : position + 1] for trace in (training, evaluating)]
            readers = [step.reader for steps in near for step in steps]
            for path in filter(None, [*readers, *training.readers, *evaluating.readers]):
                raise CannotFollowError(path, "it takes other steps in training")
        return merge(training, evaluating, lambda reader: Source("mode", reader))

    def _once(self, training: bool, left_out: tuple[str, ...]) -> Trace:
        attributes = Attributes(dict(self._model.root.named_modules()))
        try:
            with same_random_state(set()):
                tracer, trace = self._run(training, left_out)
                for path in attributes.drawers():
                    raise CannotFollowError(path, "it draws random numbers of its own")
                changes = [x for x in attributes.changes() if not tracer.is_same_tensor(*x[2:])]
                for path, name, _, _ in changes:
                    if path and not self._model.stays_whole(tracer.modules[path]):
                        raise CannotFollowError(path, f"it assigns its attribute {name!r}")
                assigned = {below(path, name) for path, name, _, _ in changes}
                if assigned and not are_equal(trace, self._run(training, left_out)[1]):
                    raise CannotFollowError(
                        "", f"it keeps state between calls, in {sorted(assigned)}"
                    )
                self.lost |= {f"assigns {name!r}" for name in assigned}
                self.lost |= {"tests the type of a value"} if tracer.tests_types else set()
                return trace
        finally:
            attributes.restore()

    def _run(self, training: bool, left_out: tuple[str, ...]) -> tuple[Tracer, Trace]:
        def call(traced: Callable[[str], Any]) -> Any:
            given = {name: None if name in left_out else traced(name) for name in self.defaults}
            kinds = {name: getattr(self._parameters.get(name), "kind", None) for name in given}
            is_starred = any(p.kind == p.VAR_POSITIONAL for p in self._parameters.values())
            positional: list[Any] = [inspect.Parameter.POSITIONAL_ONLY]
            positional += [inspect.Parameter.POSITIONAL_OR_KEYWORD, None] if is_starred else []
            args = [given.pop(name) for name, kind in kinds.items() if kind in positional]
            return self._model.root.forward(*args, **given)

        tracer = Tracer(self._model, call)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a forward would repeat its own for each trace
                return tracer, tracer.run(training)
        except CannotFollowError:
            raise
        except Exception as error:
            raise UntraceableError(tracer.stack, tracer.stack[-1] in tracer.held_back) from error

    def _inputs(self, chosen: Sequence[str] | None) -> dict[str, Any]:
        named = {name: p for name, p in self._parameters.items() if p.kind not in _VARIADIC}
        is_open = len(named) < len(self._parameters)
        if chosen is None and is_open and not named:
            raise FlowError("forward names no inputs. Name them in `inputs=`, as in inputs=['x'].")
        if chosen is not None and not isinstance(chosen, (list, tuple)):
            raise FlowError(f"`inputs` is {chosen!r}. Pass a list of forward's arguments.")
        for name in chosen or ():
            if not isinstance(name, str) or (name not in named and not is_open):
                raise FlowError(f"forward has no argument {name!r}. {suggest(name, named)}")
        for name, parameter in named.items():
            if chosen is not None and name not in chosen and parameter.default is parameter.empty:
                raise FlowError(
                    f"forward needs {name!r}, which has no default. Add it to `inputs`."
                )
        defaults = {k: ... if p.default is p.empty else p.default for k, p in named.items()}
        if chosen is None:
            return defaults
        extra = dict.fromkeys((name for name in chosen if name not in named), ...)
        return {name: x for name, x in defaults.items() if name in chosen} | extra


def where(error: BaseException) -> str:
    """The last line of the user's own that ran before `error`."""
    homes = {Path(torch.__file__).parent, Path(__file__).parents[2]}
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [x for x in frames if homes.isdisjoint(Path(x.filename).parents)] or frames
    line = f" (`{frames[-1].line}`)" if frames[-1].line else ""
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}{line}"
