"""Whether a trace froze a decision: the model is traced again, and must take the same steps."""

import contextlib
import dataclasses
import enum
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ..._traced import Method, package_of
from .proxies import MappingProxy, SequenceProxy
from .runner import Runner, UntraceableError
from .steps import CannotFollowError, Case, Source, Step, Trace, steps_in, suspects
from .tree_copy import is_users

_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool)
_UNUSED_ATTRIBUTES: list[Any] = [
    None,
    True,
    False,
    *_DTYPES,
    torch.device("cpu"),
    torch.device("cuda"),
]
_LOOKUPS = (operator.getitem, getattr, Method("get"), Method("pop"))


@contextlib.contextmanager
def autocast_flags(enabled: bool = True) -> Iterator[None]:
    """Unlike `torch.autocast`, this needs no device. The flags belong to this thread."""
    with contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, enabled)
        yield


_CIRCUMSTANCES: dict[str, Callable[[], Any]] = {
    "from one call to the next": contextlib.nullcontext,
    "without gradients": torch.no_grad,
    "in inference mode": torch.inference_mode,
    "under autocast": autocast_flags,
}


def require_same_everywhere(runner: Runner, case: Case, trace: Trace) -> None:
    for when, circumstance in _CIRCUMSTANCES.items():
        with circumstance():
            _require_same(trace, when, runner, case)
    with runner.moved():
        _require_same(trace, "after `.to`, since it reads its own dtype or device", runner, case)


def require_same_identities(
    runner: Runner, case: Case, trace: Trace, values: Mapping[Source, list[Any]]
) -> None:
    """A proxy can't notice `is`. `values` has each input, with what it may be compared to."""
    for a, b in itertools.combinations(values, 2):
        _require_same(trace, f"if {a.name!r} is {b.name!r}", runner, case.with_value(b, a), {b: a})
    all_one = dataclasses.replace(case, one_proxy=True)
    _require_same(trace, "if one value `is` another", runner, all_one)
    for cls in (SequenceProxy, MappingProxy):
        other = dataclasses.replace(case, proxy_class=cls)
        _require_same(trace, "if a value fits a pattern of a `match`", runner, other)
    try:
        emptied = dataclasses.replace(case, empties_containers=True)
        _require_same(trace, "", runner, emptied)
    except CannotFollowError as error:
        reason = "it uses a list or dict again after a submodule, which may change it, has had it"
        if error.suspects[0]:
            raise CannotFollowError(reason, error.suspects[0]) from None
        trace.doubts.append(reason)
    places: list[Any] = [*values.items(), *_results_in_doubt(runner, trace)]
    for place, candidates in places:
        for value in {id(x): x for x in candidates}.values():
            if found := who_tests_for(value, place, runner, case, trace):
                what = f"the input {place.name!r}" if isinstance(place, Source) else "a value"
                raise CannotFollowError(f"it tests whether {what} is {value}", *found)


def require_errors_to_pass(runner: Runner, case: Case, trace: Trace) -> None:
    """No step fails on proxies, so a `try` does not show. It does if a step is made to fail.

    A trace for each step would take quadratic time. So modules of one class and with the same flags
    count as one, and of the rounds of a loop only the first few and the last are tried.
    """
    positions: dict[Any, dict[int, list[int]]] = {}  # by kind of step, and by call of its module
    latest: dict[int, Any] = {}
    for position, (number, path, callee) in enumerate(trace.calls):
        callee = re.sub(r"\d+", "", callee.name) if isinstance(callee, Source) else callee
        kind = _kind_of(runner.modules[path]), latest.get(number), callee
        positions.setdefault(kind, {}).setdefault(number, []).append(position)
        latest[number] = callee
    for first_call, *_ in map(dict.values, positions.values()):
        for position in {*first_call[:3], first_call[-1]}:
            with contextlib.suppress(UntraceableError):
                runner.trace(dataclasses.replace(case, failing_call=position))


def _kind_of(module: torch.nn.Module) -> tuple[Any, ...]:
    """Modules that agree in this are taken to run the same lines of code."""
    return type(module), *(x for x in vars(module).values() if x is None or type(x) in (bool, str))


def _require_same(
    trace: Trace, when: str, runner: Runner, case: Case, replaced: Any = None
) -> None:
    try:
        found = suspects(trace, runner.trace(case), replaced)
    except UntraceableError as error:
        found = error.stack[-1:]
    if found:
        raise CannotFollowError(f"it takes other steps {when}", *found)


def markers_like(default: Any, runner: Runner) -> list[Any]:
    """What `is` may compare an input to, besides None."""
    named = runner.markers.values()
    if isinstance(default, enum.Enum):
        return [*type(default), *named]
    return [*(_DTYPES if isinstance(default, torch.dtype) else (True, False)), *named]


def who_tests_for(
    value: Any, place: Source | int, runner: Runner, case: Case, trace: Trace
) -> list[str]:
    """The suspects, if the model takes other steps when an input or a result is this object."""
    try:
        with_value = runner.trace(case.with_value(place, value))
    except UntraceableError as error:
        return error.stack[-1:] if error.is_about_proxies else []
    found = suspects(
        trace, with_value, {trace.steps[place] if type(place) is int else place: value}
    )
    # Python may just have computed with the value, as in `mask == 0`.
    if found:
        lookalike = int(value) if type(value) is bool else ...  # only `is` tells the two apart
        with contextlib.suppress(UntraceableError):
            other = runner.trace(case.with_value(place, lookalike))
            return found if suspects(with_value, other, alike=(value, lookalike)) else []
    return found


def _results_in_doubt(runner: Runner, trace: Trace) -> Iterator[tuple[int, list[Any]]]:
    """The positions of the steps that may give no tensor, each with what it may give.

    A trace for each would take quadratic time. So of the steps that seem to come from one line of
    code, as in a loop over blocks, only the first and the last are given.
    """
    used = set(steps_in([trace.result, *((x.args, x.kwargs) for x in trace.steps)]))
    origins = _origins(trace)
    lines: dict[Any, list[tuple[int, list[Any]]]] = {}
    for position, step in enumerate(trace.steps):
        line, values = origins.get(step), [None] if step in origins else []
        if isinstance(step.callee, Source):
            is_layer = package_of(type(runner.modules[step.callee.name])) == "torch"
            values = [] if is_layer else values
        elif step.callee is getattr and step not in used and not step.is_method:
            line = line, step.args[1]  # as in `x.dtype is torch.half`
            values = [*_UNUSED_ATTRIBUTES, *runner.markers.values()]
        module = runner.modules[step.scope]
        if values and is_users(type(module).forward):
            lines.setdefault((_kind_of(module), line), []).append((position, values))
    for found in lines.values():
        yield from found[:1] + found[1:][-1:]


def _origins(trace: Trace) -> dict[Any, Any]:
    """For each result of a module, and each item of one or of an input: how the code got it."""
    origins: dict[Any, Any] = {}
    calls = Counter[str]()
    for step in trace.steps:
        if isinstance(step.callee, Source):
            calls[step.callee.name] += 1
            origins[step] = re.sub(r"\d+", "", step.callee.name), min(calls[step.callee.name], 4)
        elif (
            step.callee in _LOOKUPS and not step.is_method and type(step.args[0]) in (Step, Source)
        ):
            holder, *key = (x for x in step.args if type(x) in (Step, Source, int, str))
            is_input = type(holder) is Source and holder.kind == "input"
            is_tensors = step.callee is getattr and hasattr(torch.Tensor, key[0])
            if (is_input or holder in origins) and not is_tensors:
                origins[step] = (
                    origins.get(holder, holder),
                    *(x for x in key if type(x) is not Step),
                )
    return origins
