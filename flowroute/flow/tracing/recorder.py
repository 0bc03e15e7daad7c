"""One run of a model's copy on real tensors, as a list of steps.

Each call of torch is a step, and so is each call of a module that stays whole. What Python learns
from a step, and could decide by, becomes a premise.
"""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import is_tensor_method_or_property

from ..._traced import Method, leaves_of, name_of, package_of
from ...errors import kind_of
from ...interop.modes import global_settings, saved_tensors_hooks
from ...interop.pytorch import (
    Intercepting,
    autocast_depth,
    children_of,
    has_call_hooks,
    in_function_forward,
    version_of,
    view_base,
)
from ...routing.streams import tensors_in
from ...trials.running import OwnGenerator
from ...trials.watching import State, WatchedCopy, random_state
from ..in_place import may_overwrite_input
from . import runtime
from .numbers import Float, is_symbolic, plain
from .steps import CannotFollowError, Source, Step, Trace
from .values import Values

# Torch reports `a + b` as `a.add(b)`. The operator is quicker to call, and takes plain numbers too.
_OPERATORS: dict[str, Any] = {
    **{x: getattr(operator, x) for x in ("add", "sub", "mul", "matmul")},
    **{f"{x}_": getattr(operator, f"i{x}") for x in ("add", "sub", "mul")},
    **{"div": operator.truediv, "div_": operator.itruediv, "__getitem__": operator.getitem},
}
_PLAIN_ANSWERS: dict[str, Any] = {
    **{"__bool__": bool, "__len__": len, "__int__": int, "__float__": float},
    **{"__index__": operator.index, "__format__": format},
}
_ABOUT_SIZES = ("shape", "size", "dim", "ndim", "numel", "nelement", "__len__")
_ABOUT_KIND = ("is_floating_point", "is_complex", "is_contiguous", "stride", "element_size", "type")
_SIZED_BY_DATA = (
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "unique_consecutive",
    "bincount",
)
_UNRECORDED = ("__repr__", "__hash__", "__dir__")


class InjectedError(torch.linalg.LinAlgError, ValueError, LookupError, AssertionError):  # type: ignore[misc,name-defined]
    """A call raises it in a run that is to show whether the model catches errors."""


class _Context(NamedTuple):
    """What a `with` block may change."""

    gradients: bool
    autocast: int
    hooks: Any
    settings: Any


class _Frame(NamedTuple):
    """A call of a traced module."""

    path: str
    context: _Context
    number: int  # how many calls came before it


class Recorder:
    """`failing_call` is the position in `calls` that is to raise an error."""

    def __init__(
        self, model: WatchedCopy, whole: set[str], failing_call: int | None = None
    ) -> None:
        self._model, self._whole, self._failing_call = model, whole, failing_call
        self._values, self._generator = Values(self, model), OwnGenerator()
        self._steps: list[Step] = []
        self._premises: set[tuple[Any, Any]] = set()
        self._stack = [_Frame("", _context(), 0)]
        self._last = ""  # the traced module that returned last
        self._is_paused = False  # in a whole module, and in the recorder's own work
        self._refusal: CannotFollowError | None = None  # kept, since the model may catch it
        self._random_state = random_state()
        self._attributes = {path: dict(vars(model.modules[path])) for path in whole}
        self.calls: list[tuple[_Frame, Any]] = []  # those that could raise an error
        self.failed_in: str | None = None  # the module in which an error arose
        self.passing_devices: set[str] = set()  # the modules that gave a device to a call

    def run(self, forward: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Trace:
        model, values = self._model, self._values
        state = State({path: x for path, x in model.modules.items() if path not in self._whole})
        given = {name: self._input(name, x) for name, x in arguments.items()}
        try:
            with model.watching(self._call_module, self._call_wrapped), self._generator:
                with Intercepting(self._call_torch):
                    result = forward(given)
                self._check_scope()
                result = values.argument(result)
        except Exception:
            if self._refusal is None:
                self.failed_in = self.failed_in or ""
                raise
        finally:
            self._is_paused = True
        if self._refusal is not None:
            raise self._refusal
        for path, name in state.changes():
            self.refuse(f"it keeps state between calls, in {name!r}", path)
        for name in (name for name, x in given.items() if values.has_changed(x)):
            self.refuse(f"it changes its argument {name!r}")
        self._note_devices(result)
        # With gradients, autograd holds on to tensors too.
        if not torch.is_grad_enabled() and (kept := values.outliving()) is not None:
            self.refuse("it leaves a tensor outside of the model, as in a global list", kept.scope)
        return Trace(self._steps, result, self._last)

    def _input(self, name: str, value: Any) -> Any:
        """Any other kind of input is checked once, for all runs."""
        if value is None or isinstance(value, (bool, str)):
            return value
        return self._values.bind(value, Source("input", name), name)

    def _call_module(self, path: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_paused:
            return call(*args, **kwargs)
        module = self._model.modules[path]
        if path in self._whole:
            with self._paused():
                parts = {self._model.paths[id(x)]: x for x in module.modules()}
                self._require_as_they_were(parts)
                result = self._call_whole(Source("member", path), module, call, args, kwargs)
                self._attributes |= {path: dict(vars(x)) for path, x in parts.items()}
                return result
        self._note_call(Source("member", path))
        self._check_scope()
        with self._paused():
            self._stack.append(_Frame(path, _context(), len(self.calls)))
        try:
            result = call(*args, **kwargs)
            self._check_scope()
            with self._paused():
                self._note_result(path, result)
        except Exception:
            self.failed_in = self.failed_in or path
            raise
        finally:
            self._stack.pop()
        self._last = path
        return result

    def _call_wrapped(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """For a function under `torch.fx.wrap`."""
        if self._is_paused:
            return function(*args, **kwargs)
        with self._paused():
            return self._call_whole(function, None, function, args, kwargs)

    def _call_whole(self, callee: Any, module: Any, call: Any, args: Any, kwargs: Any) -> Any:
        self._check_scope()
        values, given = self._values, [*args, *kwargs.values()]
        is_layer = package_of(type(module)) == "torch" and not has_call_hooks(module)
        refer = values.argument if is_layer else values.shared
        step = self.add(callee, tuple(map(refer, args)), {k: refer(x) for k, x in kwargs.items()})
        step.reads_data, step.inplace = True, may_overwrite_input(module)
        for x in () if is_layer else tensors_in(given):  # which it may keep
            values.hidden[x] = values.hidden[x if view_base(x) is None else view_base(x)] = True
        result = self._run_step(step, call, args, kwargs)
        step.inplace |= sum(map(values.note_filled, given)) > 0
        self._random_state = random_state()
        result = self._tracked(result, step, "its result", may_vary=not is_layer)
        for x in tensors_in(result) if is_layer else ():
            values.hidden.pop(x, None)
        return result

    def _call_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            result = function(*plain(args), **plain(kwargs))
            for x in leaves_of(result):
                if isinstance(x, Tensor):
                    self._values.hidden[x] = True
            return result
        is_property = name_of(function) in ("__get__", "__set__")
        name = name_of(
            getattr(function.__self__, "fget", function.__self__) if is_property else function
        )
        if name_of(function) == "__set__":
            self.refuse(f"it assigns a tensor's {name!r}")
        is_weight = bool(args) and id(args[0]) in self._model.tensor_paths
        is_for_a_log = name == "__format__" and (args[0].ndim or args[0].is_floating_point())
        if name in _UNRECORDED or is_for_a_log or (is_weight and name in _ABOUT_SIZES):
            return function(*plain(args), **kwargs)
        with self._paused():
            if not any(isinstance(x, Tensor) or is_symbolic(x) for x in leaves_of((args, kwargs))):
                return self._call_factory(function, args, kwargs)
            if (
                function is torch.ops.aten.lift_fresh.default
            ):  # from NumPy, or `torch.Tensor([1.0])`
                step = self.add(torch.clone, (args[0].clone(),), is_pure=True)
                return self._values.bind(args[0], step, "a tensor")
            callee, given = function, args
            if is_property:
                callee, given = getattr, (args[0], name)
            elif name in _PLAIN_ANSWERS:
                callee = _PLAIN_ANSWERS[name]
            elif is_tensor_method_or_property(function):
                callee = _OPERATORS.get(name) if len(args) == 2 and not kwargs else None
                callee = operator.setitem if name == "__setitem__" else callee or Method(name)
            step = self.add(callee, *self._values.argument((tuple(given), kwargs)))
            step.inplace = _writes(name, kwargs)
            step.is_sized_by_data |= _is_sized_by_data(name, args)
            result = self._run_step(step, function, args, kwargs)
            if tensors_in(result):
                return self._tracked(result, step, f"the result of {name}")
            return self._answered(result, step, name, is_property)

    def _call_factory(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A call that gets no recorded value. If it gives no tensor either, it is a setting."""
        draws, result = self._generator.draws, function(*plain(args), **plain(kwargs))
        if not tensors_in(result):
            return result
        step = self.add(function, *self._values.argument((tuple(args), kwargs)))
        step.reads_data |= self._generator.draws != draws
        step.is_pure = not step.reads_data
        return self._values.bind(result, step, "a tensor", may_vary=False)

    def _run_step(self, step: Step, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        versions, draws = list(map(version_of, tensors)), self._generator.draws
        self._note_call(step.callee)
        try:
            result = function(*plain(tuple(args)), **plain(kwargs))
        except Exception:
            self.failed_in = self._stack[-1].path
            raise
        step.reads_data |= self._generator.draws != draws
        # Torch's distributions turn gradients on too, but to no effect.
        is_turned_on = torch.is_grad_enabled() and not self._stack[0].context.gradients
        if is_turned_on and any(x.requires_grad for x in tensors_in(result)):
            self.refuse("it turns gradients on", self._opener())
        written = [x for x, was in zip(tensors, versions, strict=True) if version_of(x) != was]
        if not isinstance(step.callee, Source) and step.inplace:
            written += tensors_in(kwargs.get("out", args[0]))
        for x in written:
            step.inplace = True
            if isinstance(before := self._values.argument(x), Tensor):
                self.refuse("it writes to a tensor whose origin is not known")
            if type(before) is Step:
                before.reads_data |= step.reads_data
        return result

    def _tracked(self, result: Any, step: Step, text: str, may_vary: bool = True) -> Any:
        if step.inplace and isinstance(result, Tensor) and self._values.is_known(result):
            self._values.overwritten(result, step)
            return result
        return self._values.bind(self._values.distinct(result), step, text, may_vary=may_vary)

    def _answered(self, result: Any, step: Step, name: str, is_property: bool) -> Any:
        """For a call that gave no tensor: a size, a bool, a dtype, or nothing."""
        if result is NotImplemented:  # Python tries the other operand
            step.is_pure = True
            return result
        if result is None and not is_property:
            step.inplace = True  # it is there for its effect
            return None
        if is_property or name in _ABOUT_SIZES or name in _ABOUT_KIND:
            step.reads_data = step.is_sized_by_data and name in _ABOUT_SIZES
        step.is_pure, step.is_sized_by_data = True, False
        first = step.args[0] if step.args else None
        holder = first.name if type(first) is Source else "tensor"
        given = ", ".join(repr(x) for x in step.args[1:] if type(x) is int)
        text = f"{holder}.{name}" if is_property else f"{holder}.{name}({given})"
        if name in _PLAIN_ANSWERS:
            self.require(step, result, f"{name.strip('_')}({holder})")
        elif type(result) is torch.device:
            self._values.devices[id(result)] = result, step
        elif result is None or isinstance(result, (bool, str, torch.dtype, torch.layout)):
            self.require(step, result, text)
        elif isinstance(result, (int, float, tuple, list)):
            return self._values.bind(result, step, text)
        else:
            self.refuse(f"it gets {kind_of(result)} from `{name}`")
        return result

    def compute(self, function: Callable[..., Any], args: tuple[Any, ...], text: str) -> Any:
        """Arithmetic on numbers. A shape gives a number or another shape."""
        result = function(*plain(args))
        if self._is_paused:
            return result
        with self._paused():
            step = self.add(function, self._values.argument(args), is_pure=True)
            step.is_sized_by_data = False
            result = torch.Size(result) if type(result) is tuple else result
            return self._values.number(result, step, _described(text, args))

    def decide(self, function: Callable[..., Any], args: tuple[Any, ...], text: str) -> Any:
        """A question to numbers, whose answer Python gets as it is."""
        answer = function(*plain(args))
        if self._is_paused:
            return answer
        with self._paused():
            if function is len:
                self.require(
                    self._values.argument(args[0]), answer, args[0].text, runtime.require_outline
                )
            else:
                step = self.add(function, self._values.argument(args), is_pure=True)
                self.require(step, answer, _described(text, args))
        return answer

    def require(self, value: Any, answer: Any, text: str, check: Any = runtime.require) -> None:
        if (check, value) in self._premises:
            return
        self._premises.add((check, value))
        step, path = self.add(check, (value, answer, text)), self._stack[-1].path
        if check is runtime.require_outline or answer is None:  # these are no matter of values
            step.reads_data = getattr(value, "is_sized_by_data", False)
        # Such a module is a layer of its own, and whole it goes on working after `.to`.
        if path and type(answer) is torch.dtype and not children_of(self._model.modules[path]):
            self.refuse("it reads a dtype")

    def _note_devices(self, result: Any) -> None:
        """We can't see what Python asks of a device, but only whether it passes the device on."""
        used = {id(x) for x in leaves_of([result, *((x.args, x.kwargs) for x in self._steps)])}
        reads = list(self._values.devices.values())
        self.passing_devices = {step.scope for _, step in reads if id(step) in used}
        for scope, (device, step) in {x[1].scope: x for x in reversed(reads)}.items():
            self._steps.append(Step(runtime.require, (step, device, "tensor.device"), scope=scope))

    def add(self, callee: Any, args: Any, kwargs: Any = None, **flags: Any) -> Step:
        step = Step(callee, args, kwargs or {}, self._stack[-1].path, self._model.running, **flags)
        step.follows, step.without_gradients = self._last, self._is_without_gradients()
        for x in leaves_of((args, kwargs)):
            if type(x) is Source:
                step.reads_data = True
            elif type(x) is Step:
                step.reads_data |= x.reads_data
                step.is_sized_by_data |= x.is_sized_by_data
        self._steps.append(step)
        return step

    def stays_whole(self, path: str) -> bool:
        return path in self._whole

    def refuse(self, reason: str, suspect: str | None = None) -> NoReturn:
        error = CannotFollowError(reason, self._stack[-1].path if suspect is None else suspect)
        self._refusal = self._refusal or error
        raise error

    def _note_result(self, path: str, result: Any) -> None:
        for x in tensors_in(result)[:1]:
            if self._values.is_known(x) and type(step := self._values.argument(x)) is Step:
                step.result_of |= {path}

    def _note_call(self, callee: Any) -> None:
        self._refuse_caught_error()
        callee = re.sub(r"\d+", "", callee.name) if type(callee) is Source else callee
        self.calls.append((self._stack[-1], callee))
        if len(self.calls) - 1 == self._failing_call:
            self.failed_in = self._stack[-1].path
            raise InjectedError

    def _refuse_caught_error(self) -> None:
        if self.failed_in is not None:
            self.refuse("it catches errors, which may depend on the values")

    def _check_scope(self) -> None:
        """Call it whenever another module takes over."""
        self._refuse_caught_error()
        if random_state() != self._random_state:
            self.refuse("it draws from the global random state of Python or NumPy")

    def _require_as_they_were(self, parts: dict[str, nn.Module]) -> None:
        """In the flow, a whole module would miss a change that is made for the sake of its call."""
        for path, part in parts.items():
            now, before = vars(part), self._attributes[path]
            if now.keys() != before.keys() or any(x is not before[k] for k, x in now.items()):
                self.refuse(f"it changes the mode or an attribute of {path!r} before it calls that")

    def _is_without_gradients(self) -> bool | None:
        """A graph has no `with` blocks, so the module that opens one must stay whole.

        The root can't stay whole. If it only turns gradients off, each step does that itself.
        """
        now, usual = _context(), self._stack[0].context
        if now == usual:
            return False if usual.gradients else None
        opener = self._opener()
        if (usual.gradients and in_function_forward()) or now.hooks != usual.hooks:
            self.refuse("it uses an autograd.Function, a checkpoint or saved-tensor hooks", opener)
        if now.settings != usual.settings:
            self.refuse("it changes a setting of torch's, such as the seed or a kernel", opener)
        if now.autocast != usual.autocast:
            self.refuse("it uses autocast", opener)
        if opener and not now.gradients:
            self.refuse("it turns gradients off", opener)
        return None if now.gradients else True

    def _opener(self) -> str:
        """The module that has opened a `with` block."""
        usual = [x.path for x in self._stack if x.context == self._stack[0].context]
        return usual[-1]

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False


def _context() -> _Context:
    settings = global_settings(), torch.initial_seed(), torch.get_default_device()
    return _Context(torch.is_grad_enabled(), autocast_depth(), saved_tensors_hooks(), settings)


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    """By its name, since inference tensors have no version to tell by."""
    if name.startswith("__"):
        return name == "__setitem__" or (name[2] == "i" and hasattr(operator, f"__{name[3:]}"))
    return name.endswith("_") or kwargs.get("inplace") is True or kwargs.get("out") is not None


def _is_sized_by_data(name: str, args: Any) -> bool:
    leaves = leaves_of(args[1:])
    if name == "__getitem__" and any(getattr(x, "dtype", None) == torch.bool for x in leaves):
        return True
    sizes = [x.origin for x in leaves_of(args) if is_symbolic(x) and type(x) is not Float]
    is_counted = any(type(x) is Step and x.reads_data for x in sizes)
    return is_counted or name in _SIZED_BY_DATA or (name == "where" and len(args) == 1)


def _described(text: str, args: tuple[Any, ...]) -> str:
    def shown(x: Any) -> str:
        if type(x) is slice:
            return ":".join("" if end is None else shown(end) for end in (x.start, x.stop))
        if type(x) in (tuple, torch.Size):
            return f"({', '.join(map(shown, x))})"
        return x.text if is_symbolic(x) else repr(x)

    return text.format(*map(shown, args))
