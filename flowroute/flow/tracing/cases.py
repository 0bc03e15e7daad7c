"""Recording a model in the ways that it may be called, and merging those runs into one trace.

One run shows one way through the code. So the example is varied: in its sizes, its masks and its
optional inputs, and in torch's own switches. The variations that change the steps are then
combined. A call that is like none of the runs meets a premise.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._traced import leaves_of
from ...errors import FlowError, first_line
from ...interop.pytorch import Intercepting, autocast_dtype, children_of
from ...interop.transformers import stop_picking_kernels
from ...routing.streams import map_tensors, tensors_in
from ...trials.running import GuardedCopy, OwnGenerator, own_example
from ...trials.watching import State, WatchedCopy
from . import runtime
from .merging import merge, merge_by_answers, spelled_out
from .recorder import Recorder
from .steps import CannotFollowError, Either, Source, Step, Trace, first_difference, suspects

_MOST_CASES = 128  # in each mode
Forward = Callable[[nn.Module, dict[str, Any]], Any]  # calls a model with these arguments


@dataclass(frozen=True)
class Case:
    """One way to call a model."""

    arguments: dict[str, Any]
    gradients: bool = True
    inference: bool = False
    autocast: tuple[str, torch.dtype] | None = None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.gradients and not self.inference))
            for device in ("cpu", "cuda"):  # code may ask about a device that is not there
                stack.callback(
                    torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)
                )
                torch.set_autocast_enabled(device, self.autocast is not None)
            if self.autocast is not None:
                stack.enter_context(torch.autocast(*self.autocast))
            yield


class _Variation(NamedTuple):
    change: Callable[[Case], Case | None]  # None where there is nothing to change
    # For what Python can ask without a call that we see: a function, and the inputs that it takes
    question: tuple[Any, ...] = ()
    replaced: Mapping[Source, Any] | None = None
    is_of_mask: bool = False


class _Run(NamedTuple):
    case: Case
    training: Trace | None  # None if the model does not take the case in that mode
    evaluating: Trace | None

    @property
    def traces(self) -> tuple[Any, Any]:
        return self.training, self.evaluating


class Recorded(NamedTuple):
    trace: Trace
    required: set[str]  # the inputs for which the model does not take None


def record_cases(
    root: nn.Module,
    copy: GuardedCopy,
    stays_whole: Callable[[nn.Module], bool],
    forward: Forward,
    arguments: dict[str, Any],
) -> Recorded:
    """It raises `CannotFollowError` if another module has to stay whole."""
    with copy:
        return _Cases(WatchedCopy(root, copy.model, copy.copier), stays_whole, forward).of(
            arguments
        )


class _Cases:
    def __init__(
        self, model: WatchedCopy, stays_whole: Callable[[nn.Module], bool], forward: Forward
    ) -> None:
        self._model, self._forward = model, functools.partial(forward, model.modules[""])
        self._whole = {path for path, x in model.originals.items() if path and stays_whole(x)}
        self._errors: list[Exception] = []  # the model's own
        self._tried_calls: set[Any] = set()
        self._passing_devices: set[str] = set()
        for path, module in model.modules.items():
            if path not in self._whole:
                _require_plain_train(module, path)
                model.report_methods(path)
            if path:
                model.report_calls(path, of_forward=path in self._whole)

    def of(self, arguments: dict[str, Any]) -> Recorded:
        variations = list(_variations(arguments, list(self._model.modules[""].parameters())))
        runs: dict[tuple[int, ...], _Run | None] = {}  # by the numbers of their variations

        def run(*numbers: int) -> Any:
            if numbers not in runs:
                case: Any = Case(arguments)
                for number in numbers:
                    case = case and variations[number].change(case)
                modes = (self._record(case, x, tries_errors=not numbers) for x in (True, False))
                runs[numbers] = case and _Run(case, *modes)
            return runs[numbers]

        base, matter, required, masked = run(), [], set(), set()
        for number, variation in enumerate(variations):
            if (varied := run(number)) is None:
                continue
            if (turns := _turns(base, varied, variation.replaced)) is not None:
                matter.append(number)
                masked |= {x.scope for x in turns if variation.is_of_mask}
            if variation.question[:1] == (runtime.is_given,) and not any(varied.traces):
                required.add(variation.question[1])
        if not matter and not any(base.traces):
            error = self._errors[0]
            raise FlowError(
                f"The model does not run on the example: {type(error).__name__}: "
                f"{first_line(error)}. Pass an input, a tuple of inputs or a dict of keywords."
            ) from error
        subsets = (itertools.combinations(matter, n) for n in range(len(matter) + 1))
        combined = [run(*x) for x in itertools.islice(itertools.chain(*subsets), _MOST_CASES)]
        questions = [variations[n].question for n in matter if variations[n].question]
        merged = self._merged(list(filter(None, combined)), questions)
        merged = self._with_wide_premises(merged, masked)
        return Recorded(spelled_out(merged, self._model.originals), required)

    def _record(self, case: Case, training: bool | set[int], tries_errors: bool = False) -> Any:
        """The trace, or None if the model itself does not take this case.

        `training` may have the ids of the modules that train.
        """
        model = self._model
        if isinstance(training, bool):
            model.modules[""].train(training)
        else:
            for path, module in model.modules.items():
                module.training = id(model.originals[path]) in training
        with case.entered():
            recorder = Recorder(model, self._whole)
            try:
                trace = recorder.run(self._forward, own_example(case.arguments))
            except CannotFollowError:
                raise
            except Exception as error:
                if self._fails_by_itself(case):
                    return None
                reason = f"a recorded run stops with {type(error).__name__}: {first_line(error)}"
                raise CannotFollowError(reason, recorder.failed_in or "") from error
            self._passing_devices |= recorder.passing_devices
            for position in self._calls_to_fail(recorder) if tries_errors else ():
                try:
                    Recorder(model, self._whole, position).run(
                        self._forward, own_example(case.arguments)
                    )
                except CannotFollowError:
                    raise
                except Exception:  # it has come out, perhaps as another error
                    continue
        return trace

    def _fails_by_itself(self, case: Case) -> bool:
        try:
            with OwnGenerator():
                self._forward(own_example(case.arguments))
        except Exception as error:
            self._errors.append(error)
            return True
        return False

    def _calls_to_fail(self, recorder: Recorder) -> list[int]:
        """A `try` shows only when a call fails. A run for each call would take quadratic time.

        So modules of one class and with the same flags count as one, and of the rounds of a loop
        only the first and the last are tried.
        """
        positions: dict[Any, list[int]] = {}
        frames: dict[Any, int] = {}
        latest: dict[int, Any] = {}
        for position, (frame, callee) in enumerate(recorder.calls):
            module = self._model.originals[frame.path]
            flags = [
                x for k, x in vars(module).items() if type(x) in (bool, str) and k != "training"
            ]
            kind = type(module), *flags, latest.get(frame.number), callee
            latest[frame.number] = callee
            has_own_code = type(module).forward is not nn.Sequential.forward
            if has_own_code and frames.setdefault(kind, frame.number) == frame.number:
                positions.setdefault(kind, []).append(position)
        new = [x for kind, x in positions.items() if kind not in self._tried_calls]
        self._tried_calls.update(positions)
        return sorted({position for x in new for position in (x[0], x[-1])})

    def _merged(self, runs: list[_Run], questions: list[Any]) -> Trace:
        by_mode = []
        for mode in range(2):
            traces = [_asking(questions, x.case, x.traces[mode]) for x in runs if x.traces[mode]]
            by_mode.append(merge_by_answers(traces).without_unused() if traces else None)
        training, evaluating = by_mode
        if training is None or evaluating is None:
            (only,) = filter(None, by_mode)
            premise = Step(runtime.require, (Source("mode", ""), only is training, "self.training"))
            return replace(only, steps=[premise, *only.steps])
        if first_difference(training, evaluating) is None:
            return training
        for run in [run for run in runs if all(run.traces)][:1]:
            self._require_own_modes(run.case, *(x.without_unused() for x in run.traces))
        return merge(training, evaluating, lambda path: Source("mode", path))

    def _require_own_modes(self, case: Case, training: Trace, evaluating: Trace) -> None:
        """The merged trace asks each step's own module for the mode. Mixed modes test that.

        Any two modules differ in one of these mixtures, in either direction.
        """
        originals = self._model.originals
        ids = list(dict.fromkeys(map(id, originals.values())))
        for bit, value in itertools.product(range(len(ids).bit_length()), (0, 1)):
            some = {x for n, x in enumerate(ids) if (n >> bit) % 2 == value}
            if (mixed := self._record(case, some)) is None:
                continue
            paths = {path for path, x in originals.items() if id(x) in some}
            pair = _computing(merge(training, evaluating, paths.__contains__)), _computing(mixed)
            if (position := first_difference(*pair)) is not None:
                reason = "its steps depend on a submodule's mode"
                raise CannotFollowError(reason, *suspects(*pair, position))

    def _with_wide_premises(self, trace: Trace, masked: set[str]) -> Trace:
        """A submodule runs its own code if a premise would refuse other data, or other sizes.

        The `masked` modules decide by a mask, and have been recorded both ways.
        """
        steps = []
        for step in trace.steps:
            answer = step.args[1] if step.is_premise else None
            answers = leaves_of(answer.parts) if type(answer) is Either else []
            is_narrow = int in map(type, answers) or (step.reads_data and step.scope not in masked)
            if step.is_premise and step.scope and is_narrow:
                raise CannotFollowError(f"it decides by {step.args[2]}", step.scope)
            if type(answer) is not torch.device or step.scope not in self._passing_devices:
                steps.append(step)
        return replace(trace, steps=steps)


def _variations(arguments: dict[str, Any], weights: list[Any]) -> Iterator[_Variation]:
    yield _Variation(lambda x: replace(x, gradients=False), (runtime.has_gradients,))
    yield _Variation(lambda x: replace(x, inference=True), (runtime.is_inference,))
    device = next((x.device.type for x in (*weights, *tensors_in(arguments))), "cpu")
    if torch.amp.is_autocast_available(device):
        autocast = device, autocast_dtype(device) or torch.get_autocast_dtype(device)
        yield _Variation(lambda x: replace(x, autocast=autocast), (runtime.is_autocast,))
    yield _Variation(functools.partial(_with_arguments, halved))
    for dim in (0, 1):
        yield _Variation(functools.partial(_with_arguments, functools.partial(_resized, dim)))
    yield _Variation(functools.partial(_with_arguments, _enlarged))
    names = [name for name, x in arguments.items() if tensors_in(x)]
    for name in names:
        change = functools.partial(_with_input, name, lambda _: None)
        yield _Variation(change, (runtime.is_given, name), {Source("input", name): None})
    for name, real in itertools.product(names, (True, False)):
        change = functools.partial(_with_input, name, functools.partial(_other_mask, name, real))
        yield _Variation(change, is_of_mask=True)
    for name in (name for name, x in arguments.items() if type(x) in (int, float)):
        change = functools.partial(_with_input, name, functools.partial(_other_number, name))
        yield _Variation(change, (runtime.is_int, name))
    floats = {k: x for k, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}
    for a, b in itertools.combinations(floats, 2):
        if floats[a].shape == floats[b].shape:
            change = functools.partial(_with_input, b, operator.itemgetter(a))
            yield _Variation(change, (operator.is_, a, b), {Source("input", b): Source("input", a)})


def _with_arguments(change: Callable[[Any], Any], case: Case) -> Case | None:
    arguments = change(case.arguments)
    return None if arguments is None else replace(case, arguments=arguments)


def _with_input(name: str, make: Callable[[dict[str, Any]], Any], case: Case) -> Case | None:
    old, new = case.arguments[name], make(case.arguments)
    return None if new is old else replace(case, arguments=case.arguments | {name: new})


def halved(arguments: Any) -> Any:
    return map_tensors(lambda x: x / 2 if x.is_floating_point() else x.clone(), arguments)


def _resized(dim: int, arguments: dict[str, Any]) -> Any:
    """Code often treats a batch or a length of 1 apart. So make it 1, or if it is, make it 2."""
    first = next((x for x in tensors_in(arguments) if x.ndim), None)
    if first is None or first.ndim <= dim or not first.shape[dim]:
        return None

    def resized(x: Tensor) -> Tensor:
        if x.shape[: dim + 1] != first.shape[: dim + 1] or x.layout != torch.strided:
            return x
        return torch.cat([x, x], dim) if x.shape[dim] == 1 else x.narrow(dim, 0, 1).contiguous()

    return map_tensors(resized, arguments)


def _enlarged(arguments: dict[str, Any]) -> Any:
    """An image or a signal of other sizes, and odd ones."""
    first = next((x for x in tensors_in(arguments) if x.ndim), None)
    if first is None or first.ndim < 3 or not first.numel():
        return None

    def enlarged(x: Tensor) -> Tensor:
        if x.shape[2:] == first.shape[2:] and x.layout == torch.strided:
            for dim in range(2, x.ndim):
                x = torch.cat([x, x, x.narrow(dim, 0, 1)], dim)
        return x

    return map_tensors(enlarged, arguments)


def _other_number(name: str, arguments: dict[str, Any]) -> Any:
    """Code may read an int as a count, and a float as a share."""
    x = arguments[name]
    if type(x) is int:
        return float(x)
    return math.ceil(x) if math.isfinite(x) else x


def _other_mask(name: str, real: bool, arguments: dict[str, Any]) -> Any:
    """Code often skips a mask that has no padding. So add some, or take it away.

    `real` is the value for a real token. In torch's own masks of bools, it is false.
    """
    x = arguments[name]
    if not isinstance(x, Tensor) or x.is_meta or x.layout != torch.strided:
        return x
    is_mask = x.dtype == torch.bool or (real and ((x == 0) | (x == 1)).all())
    if not is_mask or not (x == real).any():
        return x
    other = torch.full_like(x, real, memory_format=torch.contiguous_format)
    other.view(-1)[-1] = real != bool((x == real).all())
    return other


def _turns(base: _Run, varied: _Run, replaced: Any) -> list[Step] | None:
    """The steps at which a variation takes another way, in each mode. None if it never does."""
    found: list[Step] | None = None
    for a, b in zip(base.traces, varied.traces, strict=True):
        if a is None or b is None:
            found = found if b is None else found or []
            continue
        a, b = a.without_unused(), b.without_unused()
        if (position := first_difference(a, b, replaced)) is not None:
            found = (found or []) + a.steps[position : position + 1]
    return found


def _computing(trace: Trace) -> Trace:
    """Without its premises."""
    return replace(trace, steps=[x for x in trace.steps if not x.is_premise]).without_unused()


def _asking(questions: list[Any], case: Case, trace: Trace) -> Trace:
    """The trace, behind a premise for each of these questions."""
    steps = []
    with case.entered():
        for function, *names in questions:
            steps.append(Step(function, tuple(Source("input", x) for x in names), is_pure=True))
            answer = function(*map(case.arguments.get, names))
            text = f"{function.__name__}({', '.join(names)})"
            steps.append(Step(runtime.require, (steps[-1], answer, text)))
    return dataclasses.replace(trace, steps=steps + trace.steps)


def _require_plain_train(module: nn.Module, path: str) -> None:
    """An own `train` or `eval` must do what the flow's will: set the mode, and pass it on."""
    cls, own = type(module), vars(module)
    if (cls.train, cls.eval) == (nn.Module.train, nn.Module.eval) and not {
        "train",
        "eval",
    } & own.keys():
        return
    stop_picking_kernels(module)
    children = {id(x): x for x in children_of(module).values() if x is not None}
    for mode, call in ((True, module.train), (False, module.eval)):
        for part in module.modules():
            part.training = mode
        seen: list[Any] = []
        with contextlib.ExitStack() as undo:
            for key, child in children.items():
                undo.callback(
                    vars(child).update, {k: x for k, x in vars(child).items() if k == "train"}
                )
                undo.callback(vars(child).pop, "train")
                vars(child)["train"] = lambda mode=True, key=key, seen=seen: seen.append(
                    (key, mode)
                )
            state = State(dict(module.named_modules()))
            module.training = not mode
            with Intercepting(functools.partial(_noted, seen)):
                call()
            if set(seen) != {(key, mode) for key in children} or any(state.changes()):
                raise CannotFollowError("its `train` does more than set the mode", path)


def _noted(seen: list[Any], function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    seen.append(function)
    return function(*args, **kwargs)
