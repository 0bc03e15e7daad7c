"""Which keyword arguments a switch has a use for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .._callables import accepts, keywords_of
from ..errors import FlowError

if TYPE_CHECKING:
    from .switch import Switch


def check(switch: "Switch", names: Iterable[str]) -> None:
    for name in names:
        if is_used(switch, name):
            continue
        if any(accepts(branch, name) for branch in switch._keys_and_branches()[1]):
            remedy = "A branch would: list it in `per_row` or `whole`."
        else:
            remedy = "Check its spelling, or add it to the signature of one of them."
        raise FlowError(f"Neither the router nor a branch gets the keyword {name!r}. {remedy}")


def is_used(switch: "Switch", name: str) -> bool:
    if accepts(switch._child("router"), name):
        return True
    listed = name in switch.per_row or name in switch.whole
    if listed and any(accepts(branch, name) for branch in switch._keys_and_branches()[1]):
        return True
    # A subclass may name a keyword of its own.
    signatures = [keywords_of(switch.route), keywords_of(switch.run)]
    return name != "routing" and any(s and name in s.named for s in signatures)
