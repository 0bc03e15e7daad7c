"""`upcycle`. It finds an MLP in a graph, as a module of its own, or among a module's layers."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._modules import below, is_plain
from .._traced import package_of
from ..errors import FlowError, kind_of, locate
from ..experts.reading import is_linear, linear_layers, projection_of
from ..flow.builder import FlowBuilder
from ..flow.flow import Flow
from ..flow.members import holder_of, member_at
from ..flow.tracing.convert import does_more_than_forward
from ..interop.mixtures import is_stock_mixture
from ..routers.scoring import LearnedRouter
from ..routing.routed import Routed
from ..routing.switch import Switch
from ..trials.probing import turn_off_fused_path, widths_of
from .made_up import layers_called_by, trace_on_made_up_inputs
from .matches import Match
from .mixtures import MixtureOptions
from .mlps import (
    MLP,
    as_dense,
    dense_copy,
    dense_mlp,
    mlp_widths,
    only_input,
    row_wise_width,
    split_mlps,
)
from .owners import REACHED, Owners
from .rewriting import Rewrite
from .sites import Skipped, is_shared

Change = Callable[[], None]

_SHARED = "its weights are used elsewhere, and would be untied"
_HOOKED = (
    "it has quantized weights, hooks, a parametrization, or methods that a mixture would not call"
)
_UNCLEAR = (
    "no trial run shows that its layers are an MLP of each row alone. Pass an `example=` that has "
    "every input, so that its forward is traced, or move the MLP into a submodule"
)
_NEEDS_EXAMPLE = (
    "code of your own may use its layers one by one. Pass `example=`, so that a run can tell"
)
_ROOT = "it is the model itself, which can't be replaced in place. Wrap it in an nn.Sequential"
_NESTED = (
    "in inference its nn.TransformerEncoder drops padding with nested tensors, which a mixture "
    "does not take. Build that with enable_nested_tensor=False"
)


def upcycle(
    flow: nn.Module,
    n_experts: int,
    k: int | None = None,
    *,
    where: Callable[[str], bool] | None = None,
    router: Callable[[int, int], Any] | None = None,
    shared: int = 0,
    split: int = 1,
    example: Any = None,
    **router_options: Any,
) -> int:
    """Turn each dense MLP into a mixture whose experts start as copies of it. Return how many.

    `flow` may be any module, such as a `transformers` model. It computes the same function until
    it trains, and a router option that would change that in evaluation is refused. A warning names
    each MLP that was left as it is, and says why. Existing mixtures stay whole.

    Args:
        n_experts: How many copies of each MLP to make.
        k: How many copies the default router picks for each row. By default 2.
        where: Gets the path of an MLP's first linear layer, and says whether to upcycle that MLP.
        router: Makes each router, in place of the default, from the width and the number of
            experts. A router whose weights for a row don't sum to 1 is refused.
        shared: How many shared experts to add, as for `MoE`. Their output starts at zero.
        split: Cut each copy into this many narrower experts. There are then `n_experts * split`
            experts, and the default router picks `k * split`.
        example: As for `rewrite`. The outputs are compared with dropout turned off, since each
            expert draws a mask of its own.
        **router_options: Further options of the default `TopKRouter`.

    >>> model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
    >>> upcycle(model, n_experts=4, k=2), type(model[0]).__name__
    (1, 'MoE')
    """
    options = MixtureOptions(n_experts, k, router, shared, split, router_options)
    if where is not None and not callable(where):
        raise FlowError(f"`where` is {kind_of(where)}. Pass a function from a path to a bool.")
    upcycler = _run(flow, options, where or (lambda path: True), example, is_stock_mixture)
    upcycler.left.warn("The MLP at", "upcycled")
    if upcycler.wanted and not any(upcycler.wanted.values()):
        warnings.warn(
            "`where` chose none of the MLPs. It gets the path of an MLP's first linear layer, "
            f"such as {next(iter(upcycler.wanted))!r}.",
            stacklevel=2,
        )
    if not upcycler.settled:
        warnings.warn(
            "No MLP was found: linear, activation, linear, or the gated form of that. For another "
            "form, write a pattern for `rewrite`. If the layers have adapters, merge those first. "
            "If a forward of your own calls them, pass an `example=` that has every input, or move "
            "them into a submodule.",
            stacklevel=2,
        )
    return upcycler.rewrite.count


def upcycle_as_saved(model: nn.Module, where: Callable[[str], bool]) -> None:
    """Make the places of a folder's mixtures. In format 1, they may be inside a stock mixture."""
    _run(model, MixtureOptions(2, None, None, 0, 1, {}), where, None, lambda _: False)


def _run(
    model: nn.Module,
    options: MixtureOptions,
    where: Callable[[str], bool],
    example: Any,
    stays_whole: Callable[[nn.Module], bool],
) -> "_Upcycler":
    with Rewrite(model, example, trace=_traced, trusted="transformers", dropout=False) as rewrite:
        upcycler = _Upcycler(rewrite, options.mixture, where)
        whole = filter(stays_whole, rewrite.model.owners.modules)
        upcycler.settled.update(id(part) for module in whole for part in module.modules())
        rewrite.remedy = (
            "Leave out router options that drop or scale rows, or some MLPs by `where`."
        )
        upcycler.in_graphs()
        upcycler.in_modules()
    return upcycler


class _Upcycler:
    def __init__(
        self, rewrite: Rewrite, mixture: Callable[..., Switch], where: Callable[[str], bool]
    ) -> None:
        self.rewrite, self._mixture, self._where = rewrite, mixture, where
        self.left = Skipped()
        self.wanted: dict[str, bool] = {}  # what `where` said of each MLP
        self.settled = {  # the layers that need no second look, to begin with those of experts
            id(part)
            for module in rewrite.model.owners.modules
            if isinstance(module, Switch) and isinstance(module.router, LearnedRouter)
            for part in module.modules()
        }

    def in_graphs(self) -> None:
        """In flows, in Sequentials, and in the modules whose forward can be traced."""

        def make(match: Match) -> nn.Module | None:
            if len(match.inputs) != 1 or not self._take(_linears_of(match)):
                return None
            mixture = self._mixture(dense_copy(match))
            self.settled.update(map(id, mixture.modules()))
            return mixture

        self.rewrite.replace_matches(MLP, make, "moe")
        for match in self.rewrite.model.reached:
            self._take(_linears_of(match), REACHED)

    def in_modules(self) -> None:
        """In the other modules, by running them."""
        owners = self.rewrite.look_again().owners
        modules = [x for x in reversed(owners.modules) if _has_own_forward(x)]  # inner ones first
        changes = []  # made last, since `owners` knows the model as it was
        for module in modules:
            changes += self._as_a_whole(module, owners) or self._among_its_layers(module, owners)
        for change in changes:
            change()
        self.rewrite.count += len(changes)
        self.settled.update(id(x) for match in self.rewrite.out_of_reach for x in match.modules)
        for module in filter(_looks_like_an_mlp, modules):
            obstacle = _UNCLEAR if owners.holders[id(module)] else _ROOT
            self._take(_below(owners.paths[id(module)], linear_layers(module)), obstacle)

    def _as_a_whole(self, module: nn.Module, owners: Owners) -> list[Change]:
        """A switch over copies of a module is exact, whatever that module does to each row."""
        layers = _below(owners.paths[id(module)], linear_layers(module))
        if not owners.holders[id(module)] or not self._are_open(layers.values()):
            return []
        width = row_wise_width(module)
        if width is None:
            return []
        obstacle = None
        if does_more_than_forward(module) or not is_plain(module):
            obstacle = _HOOKED
        elif owners.reach_into(module, module.children()):
            obstacle = REACHED
        if not self._take(layers, obstacle):
            return []
        dense = as_dense(module)
        with _locating(layers):
            mixture = self._mixture(module, width) if dense is None else self._mixture(dense[0])
        builder = FlowBuilder().input(only_input(module) or "x").through(mixture, name="moe")
        if dense is not None and (dropout := dense[1]) is not None:
            builder.through(module.get_submodule(dropout), name=dropout)
        return [functools.partial(self.rewrite.replace_by_flow, module, builder.build())]

    def _among_its_layers(self, module: nn.Module, owners: Owners) -> list[Change]:
        """The mixture takes the place of the first layer, and identities take the others'."""
        layers = [x for x in linear_layers(module, depth=2).values() if self._are_open([x])]
        changes: list[Change] = []
        for paths in split_mlps(module, layers):
            up, activation, *dropouts, down = parts = [member_at(module, x) for x in paths]
            linears = _below(owners.paths[id(module)], {paths[0]: up, paths[-1]: down})
            if self._take(linears, self._obstacle_to_joining(module, parts, owners)):
                dropout = dropouts[0] if dropouts else None
                mlp = dense_mlp([projection_of(up)], activation, dropout, projection_of(down))
                with _locating(linears):
                    mixture = self._mixture(mlp)
                changes.append(functools.partial(self._join, module, paths, mixture))
        return changes

    def _obstacle_to_joining(
        self, module: nn.Module, parts: list[Any], owners: Owners
    ) -> str | None:
        layers = [part for part in parts if isinstance(part, nn.Module)]
        if not (is_linear(parts[0]) and is_linear(parts[-1]) and all(map(is_plain, layers))):
            return _HOOKED
        if any(getattr(x, "use_nested_tensor", False) for x in owners.around(module)):
            return _NESTED
        if owners.reach_into(module, layers):
            return REACHED
        # The trial run took one path through the code, and another path might use a layer alone.
        is_unknown = owners.has_own_code(module) or owners.unknown_around(module) is not None
        return _NEEDS_EXAMPLE if is_unknown and self.rewrite.model.example is None else None

    def _join(self, module: nn.Module, paths: list[str], mixture: Switch) -> None:
        for path in paths:
            new = mixture if path == paths[0] else nn.Identity().train(mixture.training)
            self.rewrite.assign(*holder_of(module, path), new)
        for part in module.modules():
            if isinstance(part, nn.TransformerEncoderLayer):
                turn_off_fused_path(part, self.rewrite.assign)

    def _are_open(self, linears: Iterable[nn.Module]) -> bool:
        return self.settled.isdisjoint(map(id, linears))

    def _take(self, linears: dict[str, nn.Module], obstacle: str | None = None) -> bool:
        """Whether to upcycle the MLP with these layers, by path. If not, the user may hear why."""
        path, layers = next(iter(linears)), list(linears.values())
        is_open = self._are_open(layers)
        self.settled.update(map(id, layers))
        if not is_open:
            return False
        self.wanted[path] = bool(self._where(path))
        if not self.wanted[path]:
            return False
        if not all(map(is_plain, layers)):
            obstacle = _HOOKED
        elif is_shared(self.rewrite.model, *layers):
            obstacle = _SHARED
        if obstacle is not None:
            self.left.add(path, obstacle)
        return obstacle is None


@contextlib.contextmanager
def _locating(linears: dict[str, nn.Module]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        locate(error, f"the MLP at {next(iter(linears))!r}")
        raise


def _linears_of(match: Match) -> dict[str, nn.Module]:
    return {k: x for k, x in zip(match.nodes, match.modules, strict=True) if widths_of(x)}


def _below(path: str, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
    return {below(path, name): layer for name, layer in layers.items()}


def _looks_like_an_mlp(module: nn.Module) -> bool:
    """Attention may have the shapes of an MLP too, but one of its layers is square."""
    widths = filter(None, map(widths_of, module.children()))
    return bool(mlp_widths(module)) and all(n_in != n_out for n_in, n_out in widths)


def _traced(module: nn.Module, owners: Owners) -> Flow | None:
    """A module of `transformers` needs no example, and neither does one that is just an MLP."""
    widths = [x for layer in layers_called_by(module) if (x := widths_of(layer))]
    if len(widths) < 2:
        return None
    if package_of(type(module).forward) == "transformers" or row_wise_width(module) is not None:
        return trace_on_made_up_inputs(module, widths[0][0])
    return owners.trace_of(module)


def _has_own_forward(module: nn.Module) -> bool:
    is_plain_chain = type(module).forward in (nn.Module.forward, nn.Sequential.forward)
    return not is_plain_chain and not isinstance(module, (Flow, Routed, torch.jit.ScriptModule))
