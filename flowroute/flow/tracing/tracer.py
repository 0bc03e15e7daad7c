"""One run of `torch.fx` over a model, which notices what plain tracing would silently freeze.

fx records only the calls that an input reaches, and keeps the results of all others as constants.
Here every call of torch is recorded. One that needs no input, weight or random number also runs,
so that Python can still ask about its result.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property

from ..._paths import below
from ..._torch import (
    autocast_depth,
    in_function_forward,
    pytree,
    set_grad_enabled,
    view_base,
    without_function_modes,
)
from ..._traced import Method, name_of
from ..in_place import may_overwrite_input
from . import proxies, runtime, state
from .proxies import CannotFollowError
from .steps import Source, Step, Trace

# What a weight tells that no checkpoint changes; what `.to` changes; and what needs its data
_STRUCTURE = ("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__")
_PLACEMENT = (
    "dtype",
    "device",
    "is_cuda",
    "is_cpu",
    "is_meta",
    "is_floating_point",
    "requires_grad",
)
_DATA = ("__bool__", "__int__", "__float__", "__index__", "__array__", "tolist", "numpy", "__set__")


@dataclass
class Model:
    """What all traces of one model share."""

    root: nn.Module
    stays_whole: Callable[[nn.Module], bool]
    freezes_placement: bool = False  # the root's forward sees its weights' dtype and device as is
    constants: dict[str, Tensor] = field(default_factory=dict)  # tensors from outside the model


class Tracer(fx.Tracer):
    def __init__(self, model: Model, call: Callable[[Callable[[str], Any]], Any]) -> None:
        """`call(input)` calls the root's forward, with `input(name)` for each input to trace."""
        super().__init__()
        self._model, self._call = model, call
        self.modules = dict(model.root.named_modules())
        self._paths = {id(module): path for path, module in self.modules.items()}
        self._attributes = {path: dict(vars(module)) for path, module in self.modules.items()}
        self._weights: dict[int, str] = {}  # parameters and buffers
        self._others: dict[int, tuple[str, str]] = {}  # tensors that are plain attributes
        for path, module in self.modules.items():
            own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
            self._weights |= {id(x): name for name, x in own if id(x) not in self._weights}
            self._others |= {
                id(x): (path, k) for k, x in vars(module).items() if isinstance(x, Tensor)
            }
        self._made: dict[int, tuple[Tensor, fx.Proxy]] = {}  # by the calls that also ran
        self._outdated: dict[int, Any] = {}  # storages that a call which did not run writes to
        self._may_be_unused: set[Step] = set()
        self.stack = [""]  # the modules whose forward is running
        self._plain_stack = [True]  # whether each began outside any `with` of grad or autocast
        self._autocast_depth = autocast_depth()
        self.held_back: set[str] = set()  # modules that got a proxy where fx would give a value
        self.tests_types = False  # the root's own forward does
        self._readers: dict[str, None] = {}  # the latest last
        self._steps: dict[fx.Node, Any] = {}

    def run(self, training: bool) -> Trace:
        def read(module: nn.Module) -> bool | None:
            path = self._paths.get(id(module))
            if path is not None:
                self._readers[path] = self._readers.pop(path, None)
            return None if path is None else training

        def write(module: nn.Module) -> None:
            if id(module) in self._paths:
                raise self._cannot("it changes a module's mode")

        with state.watching_training(read, write), proxies.forgiving(), torch.enable_grad():
            graph = self.trace(self._model.root)
        steps = [step for step in self._steps.values() if isinstance(step, Step)]
        result = self._plain(next(iter(reversed(graph.nodes))).args[0])
        return Trace(steps, result, [*self._readers]).without_unused(self._may_be_unused)

    def create_args_for_root(self, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        def given(name: str) -> fx.Proxy:
            return self.proxy(self._source(Source("input", name)))

        def forward() -> Any:
            with _Lifting(self):
                return self._watching_randomness(lambda: self._call(given))

        return forward, []

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return proxies.Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val  # `lift` takes it up when it is used

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path = self._paths.get(id(m))
        if path is None:  # made on the spot, like nn.Softmax(-1)(x), or held outside the model
            if any(True for _ in (*m.parameters(recurse=False), *m.buffers(recurse=False))):
                raise self._cannot("it calls a module that is no child of it")
            return forward(*args, **kwargs)
        if self._model.stays_whole(m):
            before = self._attributes[path]
            if vars(m).keys() != before.keys() or any(
                x is not before[k] for k, x in vars(m).items()
            ):
                raise self._cannot(f"it changes an attribute of {path!r} before it calls that")
            return self.create_proxy("call_module", path, args, kwargs)
        self.stack.append(path)
        self._plain_stack.append(self._is_plain())
        result = self._watching_randomness(lambda: forward(*args, **kwargs))
        del self.stack[-1], self._plain_stack[-1]  # after an error, they say where it was
        return result

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        proxy = super().create_proxy(kind, target, args, kwargs)
        step = self._steps[proxy.node]
        for tensor in pytree.tree_leaves(kwargs.get("out", args[:1])) if step.inplace else ():
            if isinstance(tensor, Tensor):
                if str(id(tensor)) in self._model.constants:  # perhaps made anew, by torch.Tensor
                    raise self._cannot("it writes to a tensor whose origin is not known")
                with without_function_modes():
                    self._outdated[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if self._is_plain():
            return proxy
        # A graph has no `with` blocks. Only the root can't be kept whole instead.
        pairs = zip(self.stack[::-1], self._plain_stack[::-1], strict=True)
        owner = next(path for path, is_plain in pairs if is_plain)
        if in_function_forward():
            raise CannotFollowError(
                owner, "it calls an autograd.Function, whose backward would be lost"
            )
        if owner or autocast_depth() != self._autocast_depth or step.inplace:
            raise CannotFollowError(owner, "it uses autocast, or works in place without gradients")
        return super().create_proxy("call_function", runtime.detach, (proxy,), {})

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> fx.Node:
        if kind == "get_attr":
            raise self._cannot("it passes torch an object that a graph can't hold")
        # A name of our own: fx would make one from the target, which may have none.
        node = self.graph.create_node(kind, target, args, kwargs, name="step")
        if kind == "output":
            return node
        callee, inplace = target, proxies.is_inplace(target, kwargs)
        if kind == "call_module":
            callee, inplace = Source("member", target), may_overwrite_input(self.modules[target])
        elif kind == "call_method":
            callee = Method(target)
        latest = list(itertools.islice(reversed(self._readers), 64))
        reader = next((path for path in latest if path in self.stack), latest[0] if latest else "")
        given = self._plain(args), self._plain(kwargs)
        self._steps[node] = Step(callee, *given, self.stack[-1], reader, inplace)
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy) and a.tracer is not self:
            raise self._cannot("it keeps a value from one call to the next")
        if isinstance(a, Tensor):
            return self._tensor(a)
        if isinstance(a, torch.Generator):
            raise self._cannot("it draws random numbers from a generator of its own")
        if isinstance(a, nn.Module) and id(a) in self._paths:
            return self._source(Source("member", self._paths[id(a)]))
        if is_dataclass(a) and not isinstance(a, type):
            given = {field.name: getattr(a, field.name) for field in fields(a) if field.init}
            return self.create_node("call_function", type(a), (), self.create_arg(given))
        if isinstance(a, dict) and type(a).__module__.partition(".")[0] not in (
            "builtins",
            "torch",
        ):
            return self.create_node("call_function", type(a), (self.create_arg(dict(a)),), {})
        return super().create_arg(a)

    def _tensor(self, tensor: Tensor) -> fx.Node:
        if id(tensor) in self._made:
            return self._made[id(tensor)][1].node
        if id(tensor) in self._weights:
            return self._source(Source("member", self._weights[id(tensor)]))
        if id(tensor) in self._others:
            path, name = self._others[id(tensor)]
            if not self._model.stays_whole(self.modules[path]):
                return self._source(Source("member", below(path, name)))
            # Read in its turn, since a call of the module may renew it, as spectral_norm does.
            return self.create_node(
                "call_function", getattr, (self.create_arg(self.modules[path]), name), {}
            )
        with without_function_modes():
            if tensor.requires_grad:
                raise self._cannot("it trains a tensor that is not the model's")
        self._model.constants[str(id(tensor))] = tensor
        return self._source(Source("constant", str(id(tensor))))

    def lift(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Make a call of torch a step. Run it too, if it must give the same each time."""
        name = name_of(function.__self__ if name_of(function) == "__get__" else function)
        if function is set_grad_enabled and args[0] and torch.is_grad_enabled():
            raise self._cannot("it turns gradients on")
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_frozen = name in _PLACEMENT and self._model.freezes_placement and not self.stack[-1]
        if name in _STRUCTURE or is_frozen or any(isinstance(leaf, fx.Proxy) for leaf in leaves):
            return function(*args, **kwargs)
        target = kwargs.get("out", args[0] if args else None)
        varies = any(
            id(x) in self._weights or id(x.untyped_storage()) in self._outdated for x in tensors
        )
        if proxies.is_inplace(function, kwargs) and isinstance(target, Tensor):
            varies |= not self._is_own(target)
        if not varies:
            before = torch.get_rng_state()
            result = function(*args, **kwargs)
            if torch.equal(torch.get_rng_state(), before):
                return self._recorded(result, function, name, args, kwargs)
            torch.set_rng_state(before)
        if name in _DATA:
            raise self._cannot("it reads the data of a buffer or a parameter")
        self.held_back.add(self.stack[-1])
        return self._step(function, name, args, kwargs)

    def _is_own(self, tensor: Tensor) -> bool:
        """Whether its memory is that of a tensor that this forward made."""
        base = view_base(tensor)
        return id(tensor if base is None else base) in self._made

    def _recorded(self, result: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        if not any(isinstance(x, Tensor) for x in parts) and not proxies.is_inplace(
            function, kwargs
        ):
            return result
        first, outdated = len(self._steps), dict(self._outdated)
        try:
            proxy = self._step(function, name, args, kwargs)
        except NotImplementedError:  # of an array, say, which leaves its result a constant
            return result
        self._outdated = outdated  # it did run
        given = set(map(id, pytree.tree_leaves((args, kwargs))))
        for position, part in enumerate(parts):
            if isinstance(part, Tensor) and id(part) not in given:
                self._made[id(part)] = part, proxy if part is result else proxy[position]
        new = itertools.islice(reversed(self._steps.values()), len(self._steps) - first)
        self._may_be_unused.update(x for x in new if isinstance(x, Step) and not x.inplace)
        return result

    def _step(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name_of(function) == "__get__":
            return self.create_proxy("call_function", getattr, (args[0], name), {})
        if is_tensor_method_or_property(function):
            return self.create_proxy("call_method", name, args, kwargs)
        return self.create_proxy("call_function", function, args, kwargs)

    def note_type_test(self) -> None:
        if self.stack[-1]:
            raise self._cannot("it tests the type of a value")
        self.tests_types = True

    def is_same_tensor(self, old: Any, new: Any) -> bool:
        """Whether an attribute was only assigned itself, as in `self.count += 1`."""
        step = self._steps.get(new.node) if isinstance(new, fx.Proxy) else None
        path = self._weights.get(id(old)) or ".".join(self._others.get(id(old), ())).lstrip(".")
        return (
            isinstance(step, Step) and step.inplace and step.args[:1] == (Source("member", path),)
        )

    def _source(self, source: Source) -> fx.Node:
        node = self.graph.create_node("placeholder", "source")
        self._steps[node] = source
        return node

    def _watching_randomness(self, call: Callable[[], Any]) -> Any:
        before, result = state.random_state(), call()
        if state.random_state() != before:
            raise self._cannot("it draws random numbers that fx can't see")
        return result

    def _is_plain(self) -> bool:
        return torch.is_grad_enabled() and autocast_depth() == self._autocast_depth

    def _cannot(self, reason: str) -> CannotFollowError:
        return CannotFollowError(self.stack[-1], reason)

    def _plain(self, value: Any) -> Any:
        """fx's arguments, with our steps for its nodes and plain containers for its own."""
        if isinstance(value, fx.Node):
            return self._steps[value]
        if isinstance(value, (tuple, list)):
            return (tuple if isinstance(value, tuple) else list)(map(self._plain, value))
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*map(self._plain, (value.start, value.stop, value.step)))
        return value


class _Lifting(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.lift(func, args, kwargs or {})
