"""`group_branches`."""

from typing import Any

from torch import nn

from .._modules import is_plain
from ..errors import FlowError
from ..experts.grouped import GroupedMLP
from ..flow.builder import FlowBuilder
from ..flow.flow import Flow
from ..interop.pytorch import children_of, shallow_copy
from ..routing.switch import Switch, has_standard_run
from .language import op
from .matches import Match, find
from .mlps import MLP, as_dense, dense_copy, only_input
from .rewriting import Rewrite
from .sites import is_shared


def group_branches(flow: nn.Module, *, example: Any = None) -> int:
    """Stack the branches of each switch over MLPs of one shape as a `GroupedMLP`. Return how many.

    The branches keep their names, and their weights are copied.

    >>> from flowroute.routers import TopKRouter
    >>> mlps = [nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(4)]
    >>> group_branches(Switch(TopKRouter(8, 4), mlps))
    1
    """
    if isinstance(flow, Switch):  # nothing holds it, so it changes in place
        holder = FlowBuilder().through(flow, name="switch").build()
        count = group_branches(holder, example=example)
        flow.branches = children_of(holder)["switch"].branches
        return count

    def grouped(match: Match) -> nn.Module | None:
        switch: Any = match.modules[0]
        branches = children_of(switch.branches)
        if is_shared(rewrite.model, switch.branches):
            return None
        experts = stacked([_as_mlp(branch) for branch in branches.values()])
        if experts is None:
            return None
        if isinstance(switch.branches, nn.ModuleDict):
            experts.name_branches(branches)
        new = shallow_copy(switch)
        new.branches = experts.train(switch.training)
        return new  # type: ignore[no-any-return]

    with Rewrite(flow, example) as rewrite:
        rewrite.replace_matches(op(Switch, where=_may_be_stacked), grouped)
    return rewrite.count


def _may_be_stacked(switch: Switch) -> bool:
    is_listed = isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict))
    is_usual = has_standard_run(switch)
    return is_listed and is_usual and switch.combine and is_plain(switch.branches)


def _as_mlp(branch: nn.Module) -> nn.Module | None:
    """An ordinary MLP that computes the same, if the branch is one and nothing more."""
    if not is_plain(branch):
        return None
    if type(branch).forward not in (nn.Sequential.forward, Flow.forward):
        dense = as_dense(branch) if only_input(branch) else None
        return dense[0] if dense and dense[1] is None else None
    matches = find(branch, MLP, nested=False)
    if len(matches) != 1 or len(matches[0].inputs) != 1:
        return None
    match, wiring = matches[0], matches[0]._site.wiring
    is_all = len(match.nodes) == len(wiring.nodes) and len(wiring.inputs) == 1 and not wiring.values
    is_returned = not wiring.outputs and wiring.results == match._results
    return dense_copy(match) if is_all and is_returned else None


def stacked(mlps: list[Any]) -> GroupedMLP | None:
    """MLPs that change the width stay apart, since stored state dicts have their keys."""
    if None in mlps:
        return None
    try:
        experts = GroupedMLP.from_modules(mlps)
    except FlowError:
        return None
    return experts if experts.out_dim == experts.dim else None
