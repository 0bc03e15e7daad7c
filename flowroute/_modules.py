"""Helpers for any module: paths, first weights, and parameters that have been replaced."""

import contextlib
import copy
import functools
import math
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar

import torch
from torch import nn

from .errors import FlowError, Unfinished, UnfinishedError, kind_of
from .interop.pytorch import (
    children_of,
    has_hooks,
    is_dtensor,
    modules_in,
    parameters_in,
    tensor_tables,
    unwrap,
)
from .interop.wrappers import active_copy

T = TypeVar("T")
P = ParamSpec("P")


def below(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def modules_by_path(
    model: nn.Module, *, with_repeats: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but for the wrappers of DDP, `torch.compile` and checkpointing.

    Of the copies that peft's `modules_to_save` makes, the active one has the original's path.
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass the module that holds the switches.")
    seen: set[int] = set()
    stack = [("", model)]
    while stack:
        path, module = stack.pop()
        module = unwrap(module)
        if "original_module" in children_of(module):
            module = unwrap(active_copy(module))
        if module is None or (id(module) in seen and not with_repeats):
            continue
        seen.add(id(module))
        yield path, module
        stack += [(below(path, name), x) for name, x in reversed(children_of(module).items())]


@torch.no_grad()
def like_linear_(weight: Any, fan_in: int) -> None:
    """Draw `weight` from the distribution that `nn.Linear` uses.

    Ranks usually share their seed, and on the CPU torch then gives every shard the same numbers:
    experts would start as copies. So each shard has a generator of its own.
    """
    bound, generator = 1 / math.sqrt(fan_in), None
    if is_dtensor(weight) and not weight.is_meta:
        mesh, shard = weight.device_mesh, 0
        for dim, placement in enumerate(weight.placements):
            if not placement.is_replicate():
                shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        weight, seed = weight.to_local(), int(torch.randint(1 << 62, (), device="cpu"))
        generator = torch.Generator(weight.device).manual_seed(seed + shard)
    nn.init.uniform_(weight, -bound, bound, generator=generator)


class _Retired(nn.Parameter):
    """An optimizer that still held it would find no gradients, and go on without a word.

    Every optimizer reads `grad`, so that is where a retired parameter objects.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # a deep copy is an ordinary parameter

    def _refuse(self, *_: Any) -> NoReturn:
        raise FlowError(
            f"This parameter of shape {tuple(self.shape)} was replaced when the model was "
            "rewritten, pruned, edited or sharded, so an optimizer from before would not train the "
            "new layers. Make a new optimizer, or a new Trainer. To train another model that "
            "shares this parameter, use a deep copy of that model."
        )

    grad = property(_refuse, _refuse)


@contextlib.contextmanager
def retiring(model: nn.Module) -> Iterator[None]:
    """If the block gives `model` new parameters to train, retire those that it takes out."""
    # Weak references, so that each old stack is freed as soon as it has been replaced.
    places: list[tuple[Any, str, Any]] = [
        (weakref.ref(module), name, weakref.ref(x))
        for module in modules_in(model)
        for name, x in tensor_tables(module)[0].items()
        if x is not None
    ]
    yield
    current = {id(x): x for x in parameters_in(modules_in(model))}
    if not any(
        current[key].requires_grad for key in current.keys() - {id(x()) for *_, x in places}
    ):
        return
    twins: dict[int, nn.Parameter] = {}
    for holder, name, parameter in places:
        module, x = holder(), parameter()
        if x is None or id(x) in current or type(x) not in (nn.Parameter, _Retired):
            continue
        # Another model may use the old layer, as a teacher does. It keeps the same values.
        twin = twins.setdefault(id(x), nn.Parameter(x.data, x.requires_grad))
        if module is not None and tensor_tables(module)[0].get(name) is x:
            setattr(module, name, twin)
        x.__class__ = _Retired


@contextlib.contextmanager
def opened(item: T, among: list[T]) -> Iterator[None]:
    """For the lists of open `with` blocks. Threads may share one, so no `__eq__` in Python."""
    among.append(item)
    try:
        yield
    finally:
        among.remove(item)


class _Block(Unfinished, Generic[T]):
    def __init__(self, name: str, block: contextlib.AbstractContextManager[T]) -> None:
        self._description = f"a {name}(...) that was not opened by `with {name}(...) as result:`"
        self._block = block

    def __enter__(self) -> T:
        return self._block.__enter__()

    def __exit__(self, *error: Any) -> Any:
        return self._block.__exit__(*error)

    def _refuse(self, *_: Any) -> NoReturn:
        raise FlowError(self._message())

    def _message(self) -> str:
        return f"This is {self._description}. Call the model in that block, and read `result`."

    if not TYPE_CHECKING:
        __call__ = __getitem__ = __iter__ = _refuse

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(name) if name.startswith("_") else UnfinishedError(self._message())


def block(steps: Callable[P, Iterator[T]]) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """As `contextlib.contextmanager`, with a clear error for whoever forgets the `with`."""
    manager = contextlib.contextmanager(steps)

    @functools.wraps(steps)
    def made(*args: P.args, **kwargs: P.kwargs) -> _Block[T]:
        return _Block(steps.__name__, manager(*args, **kwargs))

    return made


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether it does just what one of these classes says, with ordinary weights."""
    weights = list(module.parameters())
    is_ordinary = all(type(x) is nn.Parameter for x in weights)
    is_hooked = any(has_hooks(part) or "forward" in vars(part) for part in module.modules())
    return (not classes or type(module) in classes) and is_ordinary and not is_hooked


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])  # a module's own `train` may do more than set the flag
        for module, training in modes.items():
            module.training = training


class _Link:
    """A method inside a wrapper. A copy or a pickle of the method's object gets the method."""

    def __init__(self, wrapper: Callable[..., Any], method: Any, is_own: bool) -> None:
        self.wrapper, self.method = wrapper, method
        self.is_own = is_own  # whether the method was the object's, and not its class's

    def as_method(self, like: Any) -> types.MethodType:
        """Code that was compiled for any other kind of callable would serve only that very one."""

        # A pickle looks this name up on what `__reduce__` gives.
        def __call__(link: _Link, /, *args: Any, **kwargs: Any) -> Any:
            return link.wrapper(link.method, *args, **kwargs)

        vars(__call__)["__wrapped__"] = like  # for `inspect.signature`
        return types.MethodType(__call__, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Link":
        return _Link(operator.call, copy.deepcopy(self.method, memo), self.is_own)

    def __reduce__(self) -> Any:
        return functools.partial, (self.method,)


_WRAPPING = threading.RLock()


@contextlib.contextmanager
def wrapping(target: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this block, this one object's method is `wrapper`, which gets the method first.

    Such blocks may end in any order.
    """
    own = vars(target)
    with _WRAPPING:
        link = _Link(wrapper, getattr(target, name), name in own)
        ours = own[name] = link.as_method(getattr(type(target), name, wrapper))
    try:
        yield
    finally:
        with _WRAPPING:
            link.wrapper = operator.call  # for whoever still holds it
            if own.get(name) is ours:
                own[name] = link.method
                if not link.is_own:
                    del own[name]
            outer = getattr(own.get(name), "__self__", None)
            while isinstance(outer, _Link):
                if outer.method is ours:
                    outer.method, outer.is_own = link.method, link.is_own
                outer = getattr(outer.method, "__self__", None)


def innermost(target: object, name: str) -> tuple[object, str]:
    """Where `wrapping` gets inside the wrappers that the method has already."""
    link = getattr(vars(target).get(name), "__self__", None)
    return innermost(link, "method") if isinstance(link, _Link) else (target, name)
