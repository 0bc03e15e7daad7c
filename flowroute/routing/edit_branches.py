"""Adding a branch to a switch or a gate, and removing one.

A router that can follow has a method `_for_branches(change)`. It returns a router for the new
branches, and leaves itself as it is, since another switch may share it.
"""

from typing import Any, NamedTuple

from torch import nn

from .._callables import require_callable
from .._torch import children_of, class_of, shallow_copy
from ..errors import FlowError, kind_of, suggest
from . import options
from .choice import Key
from .gate import Gate
from .switch import Switch

PASS_A_ROUTER = "Pass one for the new branches as `router=`."


class Change(NamedTuple):
    keys: list[Key]  # of the branches before
    removed: int | None  # the number of the one that goes, or None if one is added last

    def keep_numbers(self) -> None:
        """For a router whose numbers come from somewhere that we can't change."""
        if self.removed is not None and self.removed < len(self.keys) - 1:
            raise FlowError(
                f"The branches after {self.keys[self.removed]!r} would move up by one, and the "
                f"router's numbers would not. {PASS_A_ROUTER} If it chooses by name, that may be "
                "the same one."
            )


def with_branch(switch: Any, branch: nn.Module, name: str | None, router: Any) -> nn.Module:
    """A copy of the switch, which shares all else with it, hooks too."""
    children = _branches_of(switch)
    if isinstance(switch.branches, nn.ModuleList):
        if name is not None:
            raise FlowError("Its branches are a list, and have no names. Leave out `name`.")
        return _changed(switch, [*children.values(), branch], None, router)
    if name is None or (isinstance(name, str) and name in children):
        raise FlowError(f"Its branches are named {list(children)}. Pass a new `name`.")
    return _changed(switch, {**children, name: branch}, None, router)


def without_branch(switch: Any, branch: Key, router: Any) -> nn.Module:
    children = _branches_of(switch)
    names = list(children)
    if isinstance(branch, str) and branch in names:
        number = names.index(branch)
    elif type(branch) is int and 0 <= branch < len(names):
        number = branch
    else:
        remedy = suggest(branch, names) if isinstance(branch, str) else "Count from 0."
        raise FlowError(f"There is no branch {branch!r} among its {len(names)}. {remedy}")
    kept = {name: child for name, child in children.items() if name != names[number]}
    # A list with a gap would renumber its keys, so it becomes a dict with the numbers as names.
    is_list = isinstance(switch.branches, nn.ModuleList) and number == len(kept)
    return _changed(switch, list(kept.values()) if is_list else kept, number, router)


def _branches_of(switch: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(switch, (Switch, Gate)):
        raise FlowError(f"It is {kind_of(switch)}, which has no branches. Name a switch or a gate.")
    if not isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict)):
        raise FlowError(
            "Its experts are stacked. Replace it with a Switch over experts.to_modules(), whose "
            "branches can change."
        )
    return children_of(switch.branches)


def _changed(switch: Any, branches: Any, removed: int | None, router: Any) -> nn.Module:
    container = options.branch_container(branches)
    container.training = switch.branches.training
    change = Change(options.keys_of(switch.branches), removed)
    if router is not None:
        require_callable(router, "The router")
    elif hasattr(switch.router, "_for_branches"):
        router = switch.router._for_branches(change)
    elif isinstance(switch.router, nn.Module):
        name = class_of(switch.router).__name__
        raise FlowError(f"Its {name} can't follow a change of branches. {PASS_A_ROUTER}")
    else:
        change.keep_numbers()
        router = switch.router
    copy = shallow_copy(switch)
    del copy.router
    copy.router, copy.branches = router, container
    children = children_of(copy)  # the router first, as in a new switch, for the parameters' order
    children |= {name: children.pop(name) for name in list(children) if name != "router"}
    return copy  # type: ignore[no-any-return]
