"""Which router's `losses`, `weigh` and `update_from_load` apply to a call of a switch.

A `Routing` lists the routers that it came out of, so they may stand anywhere in the model. Ours
sign it themselves. A user's router is signed for by a hook, while a record or a replay is open.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..._callables import may_work_in_place
from ...interop.wrappers import active_module
from ..choice import Routing
from ..routed import Routed
from ..router_traits import RouterTraits

_METHODS = ("losses", "weigh", "update_from_load")


def routers_in(modules: dict[str, nn.Module]) -> dict[nn.Module, str]:
    """Each module with one of those methods, and the path of its outermost wrapper."""
    found: dict[nn.Module, str] = {}
    for path, module in modules.items():
        router = active_module(module)
        for name in _METHODS:
            if hasattr(type(router), name):
                found.setdefault(router, path)
    return found


@contextlib.contextmanager
def signing(routers: Iterable[nn.Module], switches: Iterable[Routed]) -> Iterator[None]:
    """A switch knows its own router, which needs no hook."""
    direct = {id(active_module(switch.deciding_part())) for switch in switches}
    with contextlib.ExitStack() as hooks:
        for router in routers:
            if id(router) not in direct and may_work_in_place(router):  # so it is not ours
                hooks.enter_context(router.register_forward_hook(_sign))
                if "forward" not in vars(router):  # compiled code notices this, but no new hook
                    vars(router)["forward"] = router.forward
                    hooks.callback(vars(router).pop, "forward")
        yield


def _sign(router: nn.Module, _: Any, output: Any) -> Any:
    if not isinstance(output, Routing):
        return None
    return dataclasses.replace(output, _routers=(router, *output._routers))


def routers_of(switch: Routed, routing: Routing) -> tuple[Any, ...]:
    """Outermost first. A routing that nobody signed counts as that of the switch's own router."""
    own = active_module(switch.deciding_part())
    if routing._routers and isinstance(own, RouterTraits) and not may_work_in_place(own):
        return routing._routers
    return (own, *routing._routers)


def first_with(method: str, routers: tuple[Any, ...]) -> Any:
    """A module around a router overrides the methods that it has, as a subclass would."""
    for router in routers:
        if hasattr(router, method):
            return router
    return routers[0]
