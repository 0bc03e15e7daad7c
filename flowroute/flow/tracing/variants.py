"""Tracing a model in every way that it may be called: in both modes, and with each input or not.

A trace freezes whatever Python decided on the way. These decisions are traced both ways, and the
two traces are merged into one graph that decides when it runs.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._interrupts import deferring_interrupts
from ..._torch import children_of
from ..._traced import map_nested
from ...errors import FlowError
from ..in_place import returns_new_tensor
from . import checks, runtime
from .merging import merge
from .runner import Runner, UntraceableError
from .steps import CannotFollowError, Case, Source, Step, Trace, suspects
from .tree_copy import is_users

MAX_OPTIONAL = 5  # inputs that may be None. Each doubles the traces.


def trace_all_variants(
    root: nn.Module,
    stays_whole: Callable[[nn.Module], bool],
    defaults: dict[str, Any],
    fixes_placement: bool,
) -> Trace:
    """`defaults` has the default of each input, or Ellipsis."""
    with (
        deferring_interrupts(),
        torch.inference_mode(False),
        torch.enable_grad(),
        checks.autocast_flags(False),
    ):
        runner = functools.partial(
            Runner, root, stays_whole, list(defaults), fixes_placement=fixes_placement
        )
        return _Variants(runner(), runner(own_globals=False), defaults).trace(root.training)


class _Variants:
    def __init__(self, runner: Runner, with_real_globals: Runner, defaults: dict[str, Any]) -> None:
        self._runner, self._with_real_globals = runner, with_real_globals
        self._defaults = {Source("input", name): x for name, x in defaults.items()}
        self._optional: list[Source] = []

    def trace(self, is_training: bool) -> Trace:
        paths = list(self._runner.modules)
        modes = [Case(set(paths)), Case(())]
        self._runner.warm_up(modes[not is_training])
        try:
            self._find_optional_inputs(modes)
        except UntraceableError as error:
            if error.stack[-1]:
                raise CannotFollowError("it traces in one mode only", error.stack[-1]) from error
            raise
        training, evaluating = (self._with_or_without(self._optional, x, True) for x in modes)
        if not suspects(training, evaluating):
            return dataclasses.replace(training, doubts=training.doubts + evaluating.doubts)
        # The merged graph asks each step's own module for the mode. Mixed modes show whether that
        # is right. Any two modules differ in one of these mixtures, in either direction.
        for bit, value in itertools.product(range(len(paths).bit_length()), (0, 1)):
            some = {path for n, path in enumerate(paths) if (n >> bit) % 2 == value}
            mixed = self._with_or_without(self._optional, Case(some), False)
            if found := suspects(merge(training, evaluating, some.__contains__), mixed):
                raise CannotFollowError("its steps depend on a submodule's mode", *found)
        return merge(training, evaluating, lambda path: Source("mode", path))

    def _find_optional_inputs(self, modes: list[Case]) -> None:
        traces = [(case, self._runner.trace(case)) for case in modes]
        for source, default in self._defaults.items():
            tests = (checks.who_tests_for(None, source, self._runner, *pair) for pair in traces)
            self._optional += [source] if default is None or any(tests) else []
        if len(self._optional) > MAX_OPTIONAL:
            raise FlowError(
                f"forward has {len(self._optional)} inputs that may be None, and the limit is "
                f"{MAX_OPTIONAL}. Name those that you use in `inputs=`."
            )

    def _with_or_without(self, undecided: list[Source], case: Case, check: bool) -> Trace:
        if not undecided:
            trace = self._runner.trace(case, watch_randomness=check)
            if check:
                self._check(case, trace)
            return self._with_gradients_spelled_out(trace.without_unused())
        source, *others = undecided
        given = self._with_or_without(others, case, check)
        try:
            absent = self._with_or_without(others, case.with_value(source, None), check)
        except UntraceableError as error:
            if error.is_about_proxies:
                raise
            return given  # the model can't do without it either
        return merge(given, absent, lambda _: Source("given", source.name))

    def _check(self, case: Case, trace: Trace) -> None:
        checks.require_same_everywhere(self._runner, case, trace)
        if len(case.replaced) not in (0, len(self._optional)):
            return  # the rest takes many traces, and is done with all optional inputs and with none
        values = {
            source: checks.markers_like(default, self._runner)
            + [None] * (source not in self._optional)
            for source, default in self._defaults.items()
            if source not in case.replaced
        }
        checks.require_same_identities(self._runner, case, trace, values)
        checks.require_errors_to_pass(self._runner, case, trace)
        # A copy of a function is not that function to `is`. The real ones may fail, for `math`.
        if any(inspect.isfunction(x.callee) and is_users(x.callee) for x in trace.steps):
            # They would not stop at a function under `torch.fx.wrap` either.
            return
        found = []
        with contextlib.suppress(UntraceableError, CannotFollowError):
            self._with_real_globals.warm_up(case)
            found = suspects(trace, self._with_real_globals.trace(case))
        if found:
            raise CannotFollowError("it compares a function or an object with `is`", *found)

    def _with_gradients_spelled_out(self, trace: Trace) -> Trace:
        """Each step that ran under `no_grad` becomes steps that do the same outside of it."""
        steps: list[Step] = []
        new: dict[Step, Step] = {}

        def moved(value: Any) -> Any:
            return map_nested(lambda x: new[x] if isinstance(x, Step) else x, value)

        for old in trace.steps:
            step = dataclasses.replace(old, args=moved(old.args), kwargs=moved(old.kwargs))
            layer: Any = (
                self._runner.modules[old.callee.name] if type(old.callee) is Source else None
            )
            if old.without_gradients and returns_new_tensor(layer) and not children_of(layer):
                steps.append(step)  # so that the layer stays a node
                step = Step(runtime.detach, (step,), scope=old.scope)
            elif old.without_gradients:
                call = (step.callee, step.args, step.kwargs)
                step = dataclasses.replace(step, callee=runtime.no_grad, args=call, kwargs={})
            steps.append(step)
            new[old] = step
        return dataclasses.replace(trace, steps=steps, result=moved(trace.result))
