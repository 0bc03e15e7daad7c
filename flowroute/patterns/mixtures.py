"""Ready rewrites that make mixtures of experts."""

import copy
import warnings
from typing import Any

from torch import nn

from .._paths import modules_by_path
from .._torch import children_of, has_hooks, shallow_copy
from ..errors import FlowError, require_options, require_size
from ..experts.grouped import GroupedMLP
from ..experts.moe import MoE
from ..flow.builder import FlowBuilder
from ..flow.flow import Flow
from ..flow.members import prefixes_of
from ..routers import TopKRouter
from ..routers.learned import LearnedRouter
from ..routing.switch import Switch
from .dense import MLP, dense_copy
from .language import op
from .matches import Match, find
from .rewriting import rewrite
from .sharing import Left, is_plain, is_shared
from .sites import shallow_trace


def upcycle(
    flow: nn.Module, n_experts: int, k: int = 2, *, example: Any = None, **router_options: Any
) -> int:
    """Turn each dense MLP into a mixture whose experts start as copies of it. Return how many.

    The model computes the same function until it trains, unless a router option, such as a
    capacity, changes that.
    It need not be a flow: an MLP that is a
    submodule of any model is found, and becomes a flow with a node `moe`.

    Args:
        n_experts, k, router_options: For each new `TopKRouter`.
        example: As for `rewrite`.

    >>> model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    >>> upcycle(model, n_experts=4, k=2), type(model[0]).__name__
    (1, 'MoE')
    """
    require_options(router_options, TopKRouter)
    require_size(n_experts, "n_experts", at_least=2)
    # A lone weight of p / p.detach() is 1, and still has a gradient.
    options: dict[str, Any] = {"normalize": "detach" if k == 1 else True} | router_options
    on_meta: dict[str, Any] = options | {"device": "meta"}
    TopKRouter(1, n_experts, k, **on_meta)  # refuse bad ones at once
    mixtures = {
        path
        for path, module in modules_by_path(flow)
        if isinstance(module, Switch) and isinstance(module.router, LearnedRouter)
    }

    left, seen = Left(), list[Match]()

    def mixture(match: Match) -> nn.Module | None:
        seen.append(match)
        if not mixtures.isdisjoint(["", *prefixes_of(match.nodes[0])]):  # it is an expert
            return None
        if is_shared(match, *match.modules):
            left.add(match.nodes[0], "its weights are used elsewhere, and would be untied")
            return None
        dense = dense_copy(match)
        return None if dense is None else _mixture_of(dense, n_experts, k, options)

    count = rewrite(flow, MLP, mixture, name="moe", example=example, trace=True)
    left.warn("The MLP at", "upcycled")
    if not seen and not mixtures:
        warnings.warn(
            "No MLP was found. Its layers must be in one flow or Sequential, or be called by one "
            "forward that can be traced. For another form, write a pattern for `rewrite`.",
            stacklevel=2,
        )
    return count


def _mixture_of(dense: nn.Module, n_experts: int, k: int, options: dict[str, Any]) -> nn.Module:
    weight = next(dense.parameters())
    place: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
    router = TopKRouter(weight.shape[1], n_experts, k, **place | options).train(dense.training)
    stacked = _stacked([dense] * n_experts)
    if stacked is None:  # it changes the width, say, or has a dropout inside
        return Switch(router, [copy.deepcopy(dense) for _ in range(n_experts)], row_dims=-1)
    layer = MoE(stacked.dim, stacked.hidden, n_experts, router=router, device="meta")
    layer.branches = stacked
    return layer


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
        if is_shared(match, switch.branches):
            return None
        stacked = _stacked([_as_mlp(branch) for branch in branches.values()])
        if stacked is None:
            return None
        if isinstance(switch.branches, nn.ModuleDict):
            stacked._branch_names = tuple(branches)
        new = shallow_copy(switch)
        new.branches = stacked
        return new  # type: ignore[no-any-return]

    return rewrite(flow, op(Switch, where=_may_be_stacked), grouped, example=example)


def _may_be_stacked(switch: Switch) -> bool:
    is_listed = isinstance(switch.branches, (nn.ModuleList, nn.ModuleDict))
    is_usual = type(switch)._run is Switch._run and type(switch).run is Switch.run
    return is_listed and is_usual and switch.combine and is_plain(switch.branches)


def _as_mlp(branch: nn.Module) -> nn.Module | None:
    """An ordinary MLP that computes the same, if the branch is one and nothing more."""
    is_chain = type(branch).forward in (nn.Sequential.forward, Flow.forward)
    graph = branch if is_chain else shallow_trace(branch)
    matches = [] if graph is None or has_hooks(branch) else find(graph, MLP, nested=False)
    if len(matches) != 1:
        return None
    match, wiring = matches[0], matches[0]._site.wiring
    is_all = len(match.nodes) == len(wiring.nodes) and len(wiring.inputs) == 1 and not wiring.values
    is_returned = not wiring.outputs and wiring.results == match._results
    return dense_copy(match) if is_all and is_returned else None


def _stacked(mlps: list[Any]) -> GroupedMLP | None:
    if None in mlps:
        return None
    try:
        return GroupedMLP.from_modules(mlps)
    except FlowError:
        return None
