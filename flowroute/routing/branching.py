"""Adding a branch to a switch or a gate, and removing one.

A router that can follow has a method `_for_branches(change)`. It returns a router for the new
branches, and leaves itself as it is, since another switch may share it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import nn

from .._callables import require_callable
from .._torch import children_of, class_of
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


@dataclass(frozen=True)
class Branching:
    """A router and branches that a switch is to have."""

    switch: Any
    router: Any
    branches: nn.Module

    @classmethod
    def of(cls, switch: nn.Module) -> Self:
        if not isinstance(switch, (Switch, Gate)):
            raise FlowError(f"It is {kind_of(switch)}, which has no branches. Name a switch.")
        if not isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict)):
            raise FlowError(
                "Its experts are stacked. Replace it with a Switch over experts.to_modules(), "
                "whose branches can change."
            )
        return cls(switch, switch.router, switch.branches)

    def with_branch(self, branch: nn.Module, name: str | None, router: Any) -> "Branching":
        children = children_of(self.branches)
        if isinstance(self.branches, nn.ModuleList):
            if name is not None:
                raise FlowError("Its branches are a list, and have no names. Leave out `name`.")
            return self._changed([*children.values(), branch], None, router)
        if name is None or (isinstance(name, str) and name in children):
            raise FlowError(f"Its branches are named {list(children)}. Pass a new `name`.")
        return self._changed({**children, name: branch}, None, router)

    def without_branch(self, branch: Key, router: Any) -> "Branching":
        names = list(children_of(self.branches))
        if isinstance(branch, str) and branch in names:
            number = names.index(branch)
        elif type(branch) is int and 0 <= branch < len(names):
            number = branch
        else:
            remedy = suggest(branch, names) if isinstance(branch, str) else "Count from 0."
            raise FlowError(f"There is no branch {branch!r} among its {len(names)}. {remedy}")
        kept = {k: child for k, child in children_of(self.branches).items() if k != names[number]}
        # A list with a gap would renumber its keys, so it becomes a dict with the numbers as names.
        is_list = isinstance(self.branches, nn.ModuleList) and number == len(kept)
        return self._changed(list(kept.values()) if is_list else kept, number, router)

    def _changed(self, branches: Any, removed: int | None, router: Any) -> "Branching":
        container = options.branch_container(branches)
        container.training = self.branches.training
        change = Change(options.keys_of(self.branches), removed)
        if router is not None:
            require_callable(router, "The router")
        elif hasattr(self.router, "_for_branches"):
            router = self.router._for_branches(change)
        elif isinstance(self.router, nn.Module):
            name = class_of(self.router).__name__
            raise FlowError(f"Its {name} can't follow a change of branches. {PASS_A_ROUTER}")
        else:
            change.keep_numbers()
            router = self.router
        return Branching(self.switch, router, container)

    def install(self) -> "Branching":
        """Give them to the switch, and return what it had."""
        switch = self.switch
        before = Branching(switch, switch.router, switch.branches)
        children = children_of(switch)
        if not isinstance(self.router, nn.Module):
            children.pop("router", None)
        switch.router, switch.branches = self.router, self.branches
        if "router" in children:  # first, as in a new switch, for the order of the parameters
            children |= {name: children.pop(name) for name in list(children) if name != "router"}
        return before
