"""Which keyword arguments a part takes, and calling it with just those."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._callables import accepts, callee_of, keywords_of
from ..errors import FlowError
from ..interop.pytorch import children_of, has_call_hooks
from ..interop.wrappers import active_copy, as_forward, has_only_its_hook


def takes(part: Any, keyword: str) -> bool:
    """Whether `call` would give the keyword to the part, or to one of its layers."""
    if part is None:
        return False
    return accepts(part, keyword) or any(takes(layer, keyword) for layer in layers_of(part))


def names(part: Any, keyword: str) -> bool:
    """Whether the part takes the keyword by its name, and not just through `**kwargs`."""
    if layers := layers_of(part):
        return any(names(layer, keyword) for layer in layers)
    function = getattr(part, "function", part)
    if isinstance(function, functools.partial) and keyword in function.keywords:
        return False  # it has been given a value of its own
    callee = callee_of(part)
    signature = keywords_of(callee.forward if isinstance(callee, nn.Module) else callee)
    is_in_signature = signature is not None and keyword in signature.named
    return is_in_signature or (accepts(part, keyword) and not accepts(part, ""))


def layers_of(part: Any) -> list[nn.Module]:
    """The layers of an `nn.Sequential`, which passes no keyword on. Other parts have none."""
    callee = callee_of(part)
    if isinstance(callee, nn.Sequential) and type(callee).forward is nn.Sequential.forward:
        return list(children_of(callee).values())
    return []


def gets_through(part: Any, keyword: str) -> bool:
    """False if a layer takes the keyword, but its Sequential has hooks or a wrapper."""
    layers = [layer for layer in layers_of(part) if takes(layer, keyword)]
    return not layers or (
        not _must_be_called_whole(part) and all(gets_through(x, keyword) for x in layers)
    )


def _must_be_called_whole(sequential: Any) -> bool:
    """Whether calling its layers one by one would leave something out."""
    callee = callee_of(sequential)
    if callee is not sequential and (
        callee is not active_copy(sequential) or has_call_hooks(callee)
    ):
        return True
    return has_call_hooks(sequential)


def call(
    part: Any, stream: Any, kwargs: Mapping[str, Any], invoke: Callable[..., Any] | None = None
) -> Any:
    """Call a part with the keywords that it takes, through `invoke(part, stream, kwargs)`."""
    taken = {name: x for name, x in kwargs.items() if takes(part, name)} if kwargs else {}
    return call_with(part, stream, taken, invoke)


def call_with(
    part: Any, stream: Any, taken: Mapping[str, Any], invoke: Callable[..., Any] | None = None
) -> Any:
    """The same for keywords that the part is known to take."""
    if not taken or not (layers := layers_of(part)):
        return part(stream, **taken) if invoke is None else invoke(part, stream, taken)
    if _must_be_called_whole(part):
        raise FlowError(
            f"A layer in this nn.Sequential takes the keyword {next(iter(taken))!r}, but the "
            "Sequential has hooks or a wrapper, and can't pass it on. Use a flow, or a module "
            "whose `forward` takes that keyword."
        )
    sequential = part if isinstance(part, nn.Sequential) else active_copy(part)
    if "forward" not in sequential.__dict__:
        return call_in_turn(layers, stream, taken, invoke)
    if has_only_its_hook(sequential):
        in_turn = functools.partial(call_in_turn, layers, invoke=invoke)
        return as_forward(sequential, in_turn, stream, taken)
    return part(stream, **taken)  # the instance has a `forward` of its own


def call_in_turn(
    layers: list[nn.Module], stream: Any, kwargs: Mapping[str, Any], invoke: Any = None
) -> Any:
    for layer in layers:
        stream = call(layer, stream, kwargs, invoke)
    return stream
