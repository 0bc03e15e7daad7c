"""One run of `torch.fx` over a model, which notices what plain tracing would silently freeze."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode, is_tensor_method_or_property

from ..._callables import Method, name_of
from ..._torch import (
    in_function_forward,
    is_any_autocast_on,
    is_view,
    pytree,
    without_function_modes,
)
from ..in_place import AUGMENTED, may_overwrite_input
from . import runtime, state
from .steps import Source, Step, Trace

_RANDOM = (torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal)
# What a model's tensor tells without its data, which loading a checkpoint does not change
_STRUCTURE = ("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "__hash__")
_DATA = ("__bool__", "__int__", "__float__", "__index__", "__array__", "tolist", "numpy", "__set__")


class CannotFollowError(Exception):
    """The forward of the module at `path` does something that a graph can't say."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path


@dataclass
class Model:
    """What all traces of one model share."""

    root: nn.Module
    stays_whole: Callable[[nn.Module], bool]
    constants: dict[str, Tensor]

    def constant(self, tensor: Tensor) -> Source:
        for name, other in self.constants.items():
            same_kind = (other.dtype, other.device) == (tensor.dtype, tensor.device)
            if same_kind and not tensor.is_meta and torch.equal(other, tensor):
                return Source("constant", name)
        name = str(len(self.constants))
        self.constants[name] = tensor.detach().clone()
        return Source("constant", name)


class _Proxy(fx.Proxy):
    """fx's own turns `a += b` into `a = a + b`, which hides the change from a's other names."""

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})


def _augmented(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: a.tracer.create_proxy("call_function", function, (a, b), {})


for _function in AUGMENTED:
    setattr(_Proxy, f"__{_function.__name__}__", _augmented(_function))


class Tracer(fx.Tracer):
    def __init__(self, model: Model, call: Callable[[Callable[[str], Any]], Any]) -> None:
        """`call(input)` calls the root's forward, with `input(name)` for each input to trace."""
        super().__init__()
        self._model, self._call = model, call
        self.modules = dict(model.root.named_modules())
        self._paths = {id(module): path for path, module in self.modules.items()}
        self._members: dict[int, str] = {}  # tensors in the state_dict or among the buffers
        self._attributes: dict[int, str] = {}  # other tensors
        for path, module in self.modules.items():
            own = [*module.named_parameters(path, False), *module.named_buffers(path, False)]
            self._members |= {id(x): name for name, x in own if id(x) not in self._members}
            plain = {name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
            self._attributes |= {id(x): f"{path}.{name}".lstrip(".") for name, x in plain.items()}
        self._live: dict[int, tuple[Tensor, Any]] = {}  # constants that traced values went into
        self.stack = [""]  # the modules whose forward is running
        self._plain_stack = [True]  # whether each began with gradients on and autocast off
        self._readers: dict[str, None] = {}  # the latest last
        self._steps: dict[fx.Node, Any] = {}

    def run(self, training: bool) -> Trace:
        with state.training_as(training, self._note_reader), torch.enable_grad():
            graph = self.trace(self._model.root)
        steps = [step for step in self._steps.values() if isinstance(step, Step)]
        return Trace(
            steps, self._plain(next(iter(reversed(graph.nodes))).args[0]), [*self._readers]
        )

    def create_args_for_root(self, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        def forward() -> Any:
            with _Lifting(self):
                return self._watching_randomness(lambda: self._call(self._input))

        return forward, []

    def _input(self, name: str) -> fx.Proxy:
        return self.proxy(self._source(Source("input", name)))

    def _source(self, source: Source) -> fx.Node:
        node = self.graph.create_node("placeholder", "source")
        self._steps[node] = source
        return node

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: Any) -> Any:
        return attr_val  # `_Lifting` takes it up when it is used

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        path = self._paths.get(id(m))
        if path is None:  # made on the spot, like nn.Softmax(-1)(x), or held outside the model
            if any(True for _ in (*m.parameters(), *m.buffers())):
                raise CannotFollowError(self.stack[-1], "it calls a module that is no child of it")
            return forward(*args, **kwargs)
        if self._model.stays_whole(m):
            return self.create_proxy("call_module", path, args, kwargs)
        self.stack.append(path)
        self._plain_stack.append(_is_plain())
        result = self._watching_randomness(lambda: forward(*args, **kwargs))
        del self.stack[-1], self._plain_stack[-1]  # after an error, they say where it was
        return result

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **kw: Any
    ) -> Any:
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **kw)
        if _is_plain():
            return proxy
        # A graph has no `with` blocks. Only the root can't be kept whole instead.
        owner = next(
            p for p, plain in zip(self.stack[::-1], self._plain_stack[::-1], strict=True) if plain
        )
        if in_function_forward():
            raise CannotFollowError(
                owner, "it calls an autograd.Function, whose backward would be lost"
            )
        if owner or is_any_autocast_on() or self._steps[proxy.node].inplace:
            raise CannotFollowError(owner, "it switches gradients or autocast on or off")
        return super().create_proxy("call_function", runtime.detach, (proxy,), {})

    def create_node(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> fx.Node:
        # A name of our own: fx would make one from the target, which may have none.
        node = self.graph.create_node(kind, target, args, kwargs, name="step")
        if kind.startswith("call_"):
            callee = {"call_method": Method, "call_module": lambda path: Source("member", path)}
            reader = next((path for path in reversed(self._readers) if path in self.stack), None)
            self._steps[node] = Step(
                callee.get(kind, lambda function: function)(target),
                self._plain(args),
                self._plain(kwargs),
                self.stack[-1],
                next(reversed(self._readers), "") if reader is None else reader,
                may_overwrite_input(self.modules[target])
                if kind == "call_module"
                else _is_inplace(target, kwargs),
            )
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, fx.Proxy) and a.tracer is not self:
            raise CannotFollowError(self.stack[-1], "it keeps a value from one call to the next")
        if isinstance(a, Tensor):
            return self._tensor(a)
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
        if id(tensor) in self._live:
            return self._live[id(tensor)][1].node  # type: ignore[no-any-return]
        path = self._members.get(id(tensor)) or self._attributes.get(id(tensor))
        if path is not None:
            return self._source(Source("member", path))
        with without_function_modes():
            if tensor.requires_grad:
                raise CannotFollowError(
                    self.stack[-1], "it trains a tensor that is not the model's"
                )
            return self._source(self._model.constant(tensor))

    def lift(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch function. It becomes a step if its result might differ at the next call."""
        name = name_of(function.__self__ if name_of(function) == "__get__" else function)
        leaves = pytree.tree_leaves((args, kwargs))
        has_proxy = any(isinstance(leaf, fx.Proxy) for leaf in leaves)
        varies = any(id(leaf) in self._members or id(leaf) in self._live for leaf in leaves)
        target = kwargs.get("out", args[0] if args else None)
        if _is_inplace(function, kwargs) and isinstance(target, Tensor):
            varies |= id(target) in self._attributes
            if has_proxy or varies:
                self._make_live(target)
        varies |= function in _RANDOM and not self.stack[-1]  # a submodule is kept whole instead
        if name in _STRUCTURE or not varies:
            return function(*args, **kwargs)
        if name in _DATA:
            raise CannotFollowError(self.stack[-1], "it reads the data of a buffer or a parameter")
        if name_of(function) == "__get__":
            return self.create_proxy("call_function", getattr, (args[0], name), {})
        if is_tensor_method_or_property(function):
            return self.create_proxy("call_method", name, args, kwargs)
        return self.create_proxy("call_function", function, args, kwargs)

    def _make_live(self, tensor: Tensor) -> None:
        """A tensor that forward made is about to be overwritten, so each call needs its own."""
        if not any(id(tensor) in known for known in (self._members, self._attributes, self._live)):
            if is_view(tensor):
                raise CannotFollowError(self.stack[-1], "it writes into a view of a constant")
            copy = self.create_proxy("call_function", torch.clone, (tensor,), {})
            self._live[id(tensor)] = tensor, copy

    def is_same_tensor(self, old: Any, new: Any) -> bool:
        """Whether an attribute was only assigned itself, as in `self.count += 1`."""
        step = self._steps.get(new.node) if isinstance(new, fx.Proxy) else None
        path = self._members.get(id(old)) or self._attributes.get(id(old))
        return (
            isinstance(step, Step)
            and step.inplace
            and step.args[:1] == (Source("member", path or ""),)
        )

    def _watching_randomness(self, call: Callable[[], Any]) -> Any:
        before, result = state.random_state(), call()
        if state.random_state() != before:
            raise CannotFollowError(self.stack[-1], "it draws random numbers that fx can't see")
        return result

    def _note_reader(self, module: nn.Module) -> None:
        path = self._paths.get(id(module), self.stack[-1])
        self._readers.pop(path, None)
        self._readers[path] = None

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
    """fx follows only what touches an input. This adds what touches the model's own tensors."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.lift(func, args, kwargs or {})


def _is_plain() -> bool:
    return torch.is_grad_enabled() and not is_any_autocast_on()


def _is_inplace(function: Any, kwargs: dict[str, Any]) -> bool:
    name = function if isinstance(function, str) else name_of(function)
    if name.startswith("__"):
        return name[2:-2] in ("setitem", *(f.__name__ for f in AUGMENTED))
    is_operator = function in (*AUGMENTED, operator.setitem)
    is_torchs = name.endswith("_") and function not in (operator.and_, operator.or_, operator.is_)
    return is_operator or is_torchs or bool(kwargs.get("inplace") is True or "out" in kwargs)
