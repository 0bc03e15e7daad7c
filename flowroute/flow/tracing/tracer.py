"""One run of a model on proxies, as a list of steps.

Every call of torch is a step, also one that no input reaches. A call that needs no input, weight or
random number also runs, so that Python can ask about its result.
"""

import contextlib
import enum
import inspect
import operator
import random
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.overrides import is_tensor_method_or_property

from ..._paths import below
from ..._random import OwnGenerator
from ..._torch import (
    Intercepting,
    assert_in_graph,
    autocast_depth,
    global_settings,
    in_function_forward,
    pytree,
    real_tensors,
    saved_tensors_hooks,
    view_base,
    without_function_modes,
)
from ..._traced import Method, leaves_of, name_of
from ..in_place import may_overwrite_input
from . import runtime
from .model import ModelToTrace
from .namespace import CATCHES_ERRORS
from .proxies import TAKE_SIZES, Proxy, accept_proxy_sizes, is_inplace, is_proxy
from .steps import (
    ANY,
    TEXT,
    CannotFollowError,
    Case,
    InjectedAttributeError,
    InjectedError,
    Source,
    Step,
    Trace,
)

# What a weight tells that no checkpoint changes; what `.to` changes; and what needs its data
_STRUCTURE = ("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__")
_PLACEMENT = (
    *("dtype", "device", "is_cuda", "is_cpu", "is_meta"),
    *("is_floating_point", "requires_grad"),
)
_DATA = ("__bool__", "__int__", "__float__", "__index__", "__array__", "tolist", "numpy", "__set__")
_DICT_VIEWS = tuple(map(Method, ("keys", "values", "items")))
_CONSTANTS = (
    *(bool, int, float, complex, str, range, type(None), type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Tracer(fx.proxy.TracerBase):
    def __init__(
        self, model: ModelToTrace, case: Case, fixes_placement: bool, watch_randomness: bool
    ) -> None:
        """With `fixes_placement`, the root sees its weights' real dtype and device."""
        self._model, self._case, self._fixes_placement = model, case, fixes_placement
        self._replaced = case.replaced
        self._proxy_class = case.proxy_class or Proxy
        self._only_proxy = Proxy(ANY, self) if case.one_proxy else None
        self._inputs: dict[Source, Proxy] = {}
        self.steps: list[Step] = []
        self.stack = [""]  # the modules that are being called
        self.held_back: set[str] = set()  # modules that got a proxy though they gave only tensors
        self.refusal: CannotFollowError | None = None  # kept, since the model may catch it
        self.questions: list[CannotFollowError] = []
        self.texts: list[str] = []  # who has printed a proxy, other than in an assertion's message
        self._settled_questions = 0  # so many were asked before the latest step
        self.doubts: list[str] = []  # about the root, which only an example can settle
        self._seed = torch.initial_seed()
        self._returns: list[tuple[int, str]] = []
        self._calls: list[tuple[int, str, Any]] = []
        self._call_numbers = [0]  # of the modules of the stack
        self._contexts = [_context()]  # as each module of the stack began
        self._attributes = {path: dict(vars(model.tree.modules[path])) for path in model.whole}
        self._made: dict[int, tuple[Tensor, Step]] = {}  # by the calls that also ran
        self._outdated: dict[int, Any] = {}  # storages that a call which did not run writes to
        self._generator = OwnGenerator()
        self._random_states = _random_states if watch_randomness else dict

    def run(self, forward: Callable[[], Any]) -> Trace:
        self._model.tracer = self
        try:
            with self._generator, Intercepting(self._torch_call), self._watching_randomness():
                result = forward()
                self._check_return()
        finally:
            for tensor, _ in self._made.values():  # a cache may keep it
                for name in TAKE_SIZES:
                    vars(tensor).pop(name, None)
        return Trace(self.steps, self._argument(result), self._returns, self.doubts, self._calls)

    def input(self, name: str) -> Any:
        source = Source("input", name)
        source = self._replaced.get(source, source)
        if not isinstance(source, Source):
            return source
        if self._only_proxy is not None:
            return self._only_proxy
        return self._inputs.setdefault(source, self._proxy_class(source, self))

    def call_module(self, path: str, args: Any, kwargs: dict[str, Any]) -> Any:
        module = self._model.tree.modules[path]
        if path in self._model.whole:
            self._require_as_it_was(path)
            result = self.record(Source("member", path), args, kwargs)
            if path in self._model.opaque:
                self._doubt_containers(path, [*args, *kwargs.values()])
            return result
        self._note_call(Source("member", path))
        self.stack.append(path)
        self._call_numbers.append(len(self._calls))
        self._contexts.append(_context())
        with self._watching_randomness():
            result = module.forward(*args, **kwargs)
        self._check_return()
        # After an error these stay, and say where it was.
        del self.stack[-1], self._call_numbers[-1], self._contexts[-1]
        self._returns.append((len(self.steps), path))
        return result

    def _require_as_it_was(self, path: str) -> None:
        """In the flow, a whole module would miss a change that is undone after its call."""
        model = self._model
        for part in model.parts[path]:
            now, before = vars(model.tree.modules[part]), self._attributes[part]
            if now.keys() != before.keys() or any(x is not before[k] for k, x in now.items()):
                self.refuse(f"it changes the mode or an attribute of {part!r} before it calls that")
        for _, name in model.tree.changed_globals() if path in model.opaque else ():
            self.refuse(f"it changes {name!r} before it calls {path!r}, which may read that")

    @contextlib.contextmanager
    def _watching_randomness(self) -> Iterator[None]:
        before = self._random_states()
        yield
        after = self._random_states()
        for package in (package for package in before if before[package] != after[package]):
            # Another thread may have drawn, unless the model's own code names the package.
            if package in self._model.tree.packages - {"torch"} or threading.active_count() == 1:
                self.refuse(f"it uses the global random state of `{package}`")

    def record(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Add a step, and return what stands for its result."""
        self._note_call(callee)
        if callee is assert_in_graph and type(message := [*args, *kwargs.values()][-1]) is str:
            del self.texts[max(len(self.texts) - message.count(TEXT), 0) :]
        step = self._add(callee, args, kwargs)
        if len(self.steps) - 1 in self._replaced:
            return self._replaced[len(self.steps) - 1]
        if self._only_proxy is not None and callee is not getattr:
            return self._only_proxy
        return self._proxy_class(step, self)

    def _note_call(self, callee: Any) -> None:
        self._refuse_caught_error()
        self._calls.append((self._call_numbers[-1], self.stack[-1], callee))
        if len(self._calls) - 1 == self._case.failing_call:
            raise InjectedAttributeError if callee is getattr else InjectedError

    def _check_return(self) -> None:
        self._refuse_caught_error()
        if self.stack[-1] in self.texts:
            self.doubt("it turns a value into text, and may decide by that")

    def _refuse_caught_error(self) -> None:
        if self._case.failing_call is not None and len(self._calls) > self._case.failing_call:
            self.refuse(CATCHES_ERRORS)

    def read_attribute(self, value: Any, name: str) -> Any:
        result = self.record(getattr, (value, name), {})
        self.steps[-1].is_pure = True
        return result

    def to_bool(self, proxy: Any) -> NoReturn:
        self.stop("a traced value can't decide an `if`, a `while` or an `assert`")

    def iter(self, proxy: Any) -> NoReturn:
        self.stop("a traced value can't be looped over")

    def stop(self, reason: str) -> NoReturn:
        """The model may catch the error, and go on in a way that it would not for real values."""
        self.note_question(f"it catches the error that {reason}")
        raise fx.proxy.TraceError(reason)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        """fx's operators call this. It turns `a, b = x` into `x[0]` and `x[1]`."""
        if target is operator.getitem and is_proxy(args[0]) and self._has_no_items(args[0].node):
            self.doubt("it unpacks a generator, or the keys or values of a dict")
        return self.record(Method(target) if kind == "call_method" else target, args, kwargs)

    def _has_no_items(self, node: Step | Source) -> bool:
        callee = node.callee if isinstance(node, Step) else None
        if isinstance(callee, Source):
            callee = type(self._model.tree.originals[callee.name]).forward
        return callee in _DICT_VIEWS or inspect.isgeneratorfunction(callee)

    def refuse(self, reason: str, suspect: str | None = None) -> NoReturn:
        error = CannotFollowError(reason, self.stack[-1] if suspect is None else suspect)
        self.refusal = self.refusal or error
        raise error

    def doubt(self, reason: str) -> None:
        """A submodule then stays whole. For the root, an example must show that all is well."""
        if self.stack[-1]:
            self.refuse(reason)
        self.doubts.append(reason)

    def note_question(self, reason: str) -> None:
        """Python asked a proxy something. Unless torch did, the trace is refused at its end."""
        self.questions.append(CannotFollowError(reason, self.stack[-1]))

    def _doubt_containers(self, path: str, arguments: list[Any]) -> None:
        """The flow builds a list or dict anew for each call, so nobody sees what a module adds."""
        for x in (x for x in arguments if type(x) in (list, dict)):
            if not x:
                self.doubt(f"it hands {path!r} a {type(x).__name__}, which that module may fill")
            if self._case.empties_containers and not self._model.tree.holds(x):
                x.clear()

    def _add(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Step:
        if torch.initial_seed() != self._seed:
            self.refuse("it sets torch's seed")
        if isinstance(callee, Source):
            inplace = may_overwrite_input(self._model.tree.originals[callee.name])
        else:
            inplace = is_inplace(callee, kwargs)
        given = self._argument(tuple(args)), self._argument(dict(kwargs))
        step = Step(
            callee,
            *given,
            self.stack[-1],
            self._model.tree.running,
            inplace,
            self._is_without_gradients(),
        )
        for tensor in leaves_of(kwargs.get("out", args[:1])) if inplace else ():
            if not is_proxy(tensor) and isinstance(tensor, Tensor):
                if self._tensor(tensor) is tensor:  # perhaps made anew, by torch.Tensor
                    self.refuse("it writes to a tensor whose origin is not known")
                with without_function_modes():
                    self._outdated[id(tensor.untyped_storage())] = tensor.untyped_storage()
        self.steps.append(step)
        self._settled_questions = len(self.questions)
        return step

    def _is_without_gradients(self) -> bool:
        """A graph has no `with` blocks, so the module that opens one must stay whole.

        The root can't stay whole. If it only turns gradients off, each step does that itself.
        """
        now, usual = _context(), self._contexts[0]
        if now == usual:
            return False
        began = zip(self.stack[::-1], self._contexts[::-1], strict=True)
        opener = next(path for path, context in began if context == usual)
        if in_function_forward() and usual[0]:
            reason = "it calls an autograd.Function or a checkpoint, whose backward would be lost"
            self.refuse(reason, opener)
        if now[3] != usual[3]:
            self.refuse("it changes a setting of torch's, such as a choice of kernels", opener)
        if now[2] != usual[2]:
            self.refuse("it uses a checkpoint, or other hooks on saved tensors", opener)
        if now[1] != usual[1]:
            self.refuse("it uses autocast", opener)
        if now[0] or opener:
            self.refuse(f"it turns gradients {'on' if now[0] else 'off'}", opener)
        return True

    def _argument(self, value: Any) -> Any:
        """The value as a step holds it: constants, steps and sources, in plain containers."""
        kind = type(value)
        if is_proxy(value):
            if value.tracer is not self:
                self.refuse("it keeps a value from one call to the next")
            return value.node
        if kind in (Step, Source) or isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module) and id(value) in self._model.paths:
            return Source("member", self._model.paths[id(value)])
        if kind is slice:
            return slice(*map(self._argument, (value.start, value.stop, value.step)))
        if is_dataclass(value) and not isinstance(value, type):
            if hasattr(value, "__post_init__"):
                self.refuse("it passes on a dataclass whose __post_init__ would run twice")
            return self._add(
                kind, (), {x.name: getattr(value, x.name) for x in fields(value) if x.init}
            )
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._add(kind, value, {})
        if isinstance(value, (tuple, list)):
            return (tuple if isinstance(value, tuple) else list)(map(self._argument, value))
        if kind is dict:
            return {key: self._argument(item) for key, item in value.items()}
        if isinstance(value, dict):
            return self._add(kind, (dict(value),), {})
        if isinstance(value, torch.Generator):
            self.refuse("it draws random numbers from a generator of its own")
        raise NotImplementedError(f"a graph can't hold a value of type {kind.__name__}")

    def _tensor(self, tensor: Tensor) -> Any:
        model = self._model
        if id(tensor) in self._made:
            return self._made[id(tensor)][1]
        if id(tensor) in model.weights:
            return Source("member", model.weights[id(tensor)])
        if id(tensor) in model.tensors:
            path, name = model.tensors[id(tensor)]
            if path not in model.whole:
                return Source("member", below(path, name))
            # Read in its turn, since a call of the module may renew it, as spectral_norm does.
            return self._add(getattr, (Source("member", path), name), {})
        with without_function_modes():
            if tensor.requires_grad:
                self.refuse("it trains a tensor that is not the model's")
        return tensor

    def _torch_call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_property = name_of(function) == "__get__"
        name = name_of(function.__self__ if is_property else function)
        callee, given = function, args
        if is_property:
            callee, given = getattr, (args[0], name)
        elif is_tensor_method_or_property(function):
            callee = Method(name)
        leaves = pytree.tree_leaves((args, kwargs))
        has_proxies = any(map(is_proxy, leaves))
        if has_proxies:
            self._forget_torchs_questions(function, args, kwargs)
        elif name in _STRUCTURE:
            return function(*args, **kwargs)
        elif not self._varies(leaves, kwargs.get("out", args[:1]), is_inplace(function, kwargs)):
            draws = self._generator.draws
            result = function(*args, **kwargs)
            if self._generator.draws == draws:
                self._add_constant(result, callee, given, kwargs)
                return result
        elif name in _PLACEMENT and self._fixes_placement and not self.stack[-1]:
            result, now = function(*args, **kwargs), self._add(callee, given, kwargs)
            self._add(runtime.require_unchanged, (now, result, name), {}).inplace = True
            return result
        if not has_proxies:
            if name in _DATA:
                self.refuse("it reads the data of a buffer or a parameter")
            self.held_back.add(self.stack[-1])
        result = self.record(callee, given, kwargs)
        # `self.count += 1` assigns the result, which must leave the buffer as it is.
        is_member = bool(args) and self._model.is_member(args[0]) and "out" not in kwargs
        return args[0] if is_member and self.steps[-1].inplace else result

    def _forget_torchs_questions(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Torch tests the types of its arguments too. A second, empty call shows how many times."""
        asked = len(self.questions)
        if asked > self._settled_questions:
            with Intercepting(lambda *_: None):
                function(*args, **kwargs)
            by_torch = len(self.questions) - asked
            del self.questions[max(asked - by_torch, self._settled_questions) :]

    def _varies(self, leaves: list[Any], targets: Any, writes: bool) -> bool:
        """Whether a call without proxies could give another result, or change what others see."""
        for x in leaves_of(targets) if writes else ():
            if (
                isinstance(x, Tensor)
                and id(x if (base := view_base(x)) is None else base) not in self._made
            ):
                return True
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return any(
            self._model.is_member(x) or id(x.untyped_storage()) in self._outdated for x in tensors
        )

    def _add_constant(self, result: Any, callee: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Add the step of a call that has run, so that the flow makes its tensors anew."""
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        if not any(isinstance(x, Tensor) for x in parts) and not is_inplace(callee, kwargs):
            return
        outdated = dict(self._outdated)
        try:
            step = self._add(callee, args, kwargs)
        except NotImplementedError:  # of an array, say, which leaves its result a constant
            return
        self._outdated, step.is_pure = outdated, not step.inplace
        given = set(map(id, pytree.tree_leaves((args, kwargs))))
        for position, part in enumerate(parts):
            if isinstance(part, Tensor) and id(part) not in given:
                own = step if part is result else self._add(operator.getitem, (step, position), {})
                own.is_pure = not own.inplace
                self._made[id(part)] = part, own
                accept_proxy_sizes(part)


def _random_states() -> dict[str, Any]:
    with without_function_modes(), real_tensors():
        states = {
            "random": random.getstate(),
            "torch": torch.get_rng_state().view(torch.int64).tolist(),
        }
    if "numpy.random" in sys.modules:
        _, keys, *position = sys.modules["numpy.random"].get_state()
        states["numpy"] = keys.tobytes(), position
    return states


def _context() -> tuple[bool, int, Any, Any]:
    return torch.is_grad_enabled(), autocast_depth(), saved_tensors_hooks(), global_settings()
