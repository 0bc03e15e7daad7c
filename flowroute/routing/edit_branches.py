"""Adding a branch to a switch or a gate, and removing one."""

from typing import Any

from torch import nn

from .._callables import require_callable
from ..errors import FlowError, kind_of, suggest
from ..interop.pytorch import children_of, shallow_copy
from ..interop.wrappers import active_copy
from .branches import HasBranches, StackedBranches, branch_container
from .choice import Key
from .router_traits import BranchChange, cannot_follow


def with_branch(switch: Any, branch: nn.Module, name: str | None, router: Any) -> nn.Module:
    """A copy of the switch with one more branch. It shares the other branches and the hooks."""
    _require_branches(switch)
    if not is_listed(switch):
        raise FlowError(
            "Its experts are stacked, and a stack can't hold a module. Replace it with a Switch "
            "over experts.to_modules(), add the branch, and stack them again with group_branches."
        )
    children = children_of(switch.branches)
    if isinstance(switch.branches, nn.ModuleList):
        if name is not None:
            raise FlowError("Its branches are a list, and have no names. Leave out `name`.")
        return _changed(switch, [*children.values(), branch], (), router)
    if name is None or (isinstance(name, str) and name in children):
        raise FlowError(f"Its branches are named {list(children)}. Pass a new `name`.")
    return _changed(switch, {**children, name: branch}, (), router)


def without_branch(switch: Any, branch: Key, router: Any) -> nn.Module:
    _require_branches(switch)
    names = [str(key) for key in switch.branch_keys()]
    if isinstance(branch, str) and branch in names:
        number = names.index(branch)
    elif type(branch) is int and 0 <= branch < len(names):
        number = branch
    else:
        remedy = suggest(branch, names) if isinstance(branch, str) else "Count from 0."
        raise FlowError(f"There is no branch {branch!r} among its {len(names)}. {remedy}")
    if not is_listed(switch):
        experts = resizable_stack(switch)
        if "forward" in vars(experts):  # a copy would go on calling the original
            raise FlowError(
                "The `forward` of its experts has been replaced, as accelerate's hooks do. Remove "
                "those first."
            )
        others = [other for other in range(len(names)) if other != number]
        return _changed(switch, experts.only(others), (number,), router)
    kept = {name: x for name, x in children_of(switch.branches).items() if name != names[number]}
    # A list with a gap would renumber its keys, so it becomes a dict with the numbers as names.
    is_list = isinstance(switch.branches, nn.ModuleList) and number == len(kept)
    return _changed(switch, list(kept.values()) if is_list else kept, (number,), router)


def is_listed(switch: HasBranches) -> bool:
    """Whether each branch is a module of its own."""
    return isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict))


def resizable_stack(switch: HasBranches) -> StackedBranches:
    if not isinstance(switch.branches, StackedBranches):
        raise FlowError(
            f"Its experts are wrapped in {kind_of(switch.branches)}. Merge or remove that first."
        )
    switch.branches.require_resizable()
    return switch.branches


def _require_branches(switch: nn.Module) -> None:
    if not isinstance(switch, HasBranches):
        raise FlowError(f"It is {kind_of(switch)}, which has no branches. Name a switch or a gate.")


def _changed(switch: Any, branches: Any, removed: tuple[int, ...], router: Any) -> nn.Module:
    container = branch_container(branches)
    container.training = switch.branches.training
    change = BranchChange(switch.branch_keys(), removed)
    if router is not None:
        require_callable(router, "The router")
    elif hasattr(switch.router, "for_branches") and active_copy(switch.router) is switch.router:
        router = switch.router.for_branches(change)
    elif isinstance(switch.router, nn.Module):
        raise cannot_follow(switch.router)
    else:
        change.keep_numbers()
        router = switch.router
    copy = shallow_copy(switch)
    del copy.router
    copy.router, copy.branches = router, container
    children = children_of(copy)  # the router first, as in a new switch, for the parameters' order
    children |= {name: children.pop(name) for name in list(children) if name != "router"}
    return copy  # type: ignore[no-any-return]
