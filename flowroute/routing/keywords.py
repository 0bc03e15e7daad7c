"""Which parts of a switch, loop, cascade or gate get which keyword arguments."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._callables import accepts, callee_of, keywords_of
from .._torch import children_of, has_call_hooks
from ..errors import FlowError

if TYPE_CHECKING:
    from .switch import Switch

# By owner and keyword: the ids of the parts that were found not to name it
_checked: weakref.WeakKeyDictionary[nn.Module, dict[str, list[int]]] = weakref.WeakKeyDictionary()


def takes(part: Any, keyword: str) -> bool:
    """Whether `call` would give the keyword to the part, or to one of its layers."""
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
    """Those of an `nn.Sequential`, which itself passes no keyword on."""
    callee = callee_of(part)
    if isinstance(callee, nn.Sequential) and type(callee).forward is nn.Sequential.forward:
        return list(children_of(callee).values())
    return []


def gets_through(part: Any, keyword: str) -> bool:
    """Whether `call` would not refuse the keyword."""
    layers = [layer for layer in layers_of(part) if takes(layer, keyword)]
    return not layers or (not _is_sealed(part) and all(gets_through(x, keyword) for x in layers))


def _is_sealed(sequential: Any) -> bool:
    """Whether calling its layers one by one would leave something out."""
    return callee_of(sequential) is not sequential or has_call_hooks(sequential)


def call(
    part: Any, stream: Any, kwargs: Mapping[str, Any], invoke: Callable[..., Any] | None = None
) -> Any:
    """Call a part with the keywords that it takes, through `invoke(part, stream, kwargs)`."""
    taken = {name: x for name, x in kwargs.items() if takes(part, name)} if kwargs else {}
    if not taken or not (layers := layers_of(part)):
        return part(stream, **taken) if invoke is None else invoke(part, stream, taken)
    if _is_sealed(part):
        raise FlowError(
            f"A layer in this nn.Sequential takes the keyword {next(iter(taken))!r}, but the "
            "Sequential has hooks or a wrapper, and can't pass it on. Use a flow, or a module "
            "whose `forward` takes that keyword."
        )
    if "forward" in part.__dict__:  # someone has put another in its place
        return part(stream, **taken)
    return call_in_turn(layers, stream, taken, invoke)


def call_in_turn(
    layers: list[nn.Module], stream: Any, kwargs: Mapping[str, Any], invoke: Any = None
) -> Any:
    for layer in layers:
        stream = call(layer, stream, kwargs, invoke)
    return stream


def refuse_withheld(
    owner: nn.Module, unlisted: Mapping[str, Any], parts: list[nn.Module], taker: str, noun: str
) -> None:
    """A part that names a keyword must not go without it just because the router took it."""
    checked = {} if torch.compiler.is_compiling() else _checked.setdefault(owner, {})
    ids = [0] if torch.compiler.is_compiling() else list(map(id, parts))
    for name, value in unlisted.items():
        if value is None or checked.get(name) == ids:
            continue
        if any(names(part, name) for part in parts):
            raise FlowError(
                f"The keyword {name!r} goes to {taker} alone, but {noun} names it too. List it in "
                "`per_row` or `whole`, or rename one of the two."
            )
        checked[name] = ids


def check(switch: "Switch", given: Iterable[str]) -> None:
    for name in given:
        if is_used(switch, name):
            continue
        if any(takes(branch, name) for branch in switch._keys_and_branches()[1]):
            remedy = "A branch would: list it in `per_row` or `whole`."
        else:
            remedy = "Check its spelling, or add it to the signature of one of them."
        raise FlowError(f"Neither the router nor a branch gets the keyword {name!r}. {remedy}")


def is_used(switch: "Switch", name: str) -> bool:
    if takes(switch._child("router"), name):
        return True
    listed = name in switch.per_row or name in switch.whole
    if listed and any(takes(branch, name) for branch in switch._keys_and_branches()[1]):
        return True
    # A subclass may name a keyword of its own.
    signatures = [keywords_of(switch.route), keywords_of(switch.run)]
    return name != "routing" and any(s and name in s.named for s in signatures)
