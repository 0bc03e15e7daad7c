"""Keeping converted layers, their configuration and the model's own balance loss in agreement.

Nothing tells a layer that its configuration was edited, and nothing tells a model that a router
was. So a layer compares a few numbers before each call, and has them reconciled if one has changed.
"""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from .._modules import modules_by_path
from ..errors import FlowError, locate
from ..flow.members import prefixes_of
from ..interop.mixtures import (
    COEFFICIENT,
    COUNT_NAMES,
    K_NAMES,
    StockMixture,
    config_to_change,
    configs_in,
    entry_of,
    is_stock_mixture,
)
from ..interop.pytorch import children_of, never_compiled
from ..interop.wrappers import active_module
from ..routers.options import has_option, is_ours
from ..routers.unapplied import defaults_of, set_default
from ..routing.routed import branch_keys_of

_MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # a layer has no link to its model


class State(NamedTuple):
    configured_k: int | None
    coefficient: float | None
    k: int | None


def state_of(layer: Any) -> State:
    return State(
        getattr(layer.config, layer.k_entry, None),
        getattr(layer.config, COEFFICIENT, None),
        getattr(active_module(children_of(layer).get("router")), "k", None),
    )


def link(layer: Any, config: Any, n_layers: int) -> None:
    """`n_layers` is the number of mixtures that share the configuration's balance loss."""
    vars(layer).update(config=config, k_entry=entry_of(config, K_NAMES) or "", n_layers=n_layers)


def share_coefficient(layer: Any) -> None:
    """Their one loss is k at an even load. Each of our layers has a loss that is 1 there."""
    state = state_of(layer)
    share = (state.coefficient or 0.0) * (state.k or 1) / max(layer.n_layers, 1)
    set_default(active_module(layer.router), "balance_coef", float(share))


@never_compiled
def after_change(layer: Any) -> None:
    for model in list(_MODELS):
        if any(module is layer for module in model.modules()):
            layer.reconcile_all(model)
    if layer.agreed != state_of(layer):  # `from_block` made it, so no model is known
        _take_edits(layer, None)


def reconcile(model: nn.Module, cls: type, edited: Collection[str] | None) -> None:
    """For the layers of class `cls`. `edited` is for a new model: the entries that must act."""
    modules: dict[str, Any] = dict(modules_by_path(model))
    models = {path for path, module in modules.items() if _config_with_k(module) is not None}
    groups: dict[tuple[str, str], dict[str, Any]] = {}  # by the outermost and the innermost model
    for path, module in modules.items():
        if isinstance(module, cls) and (
            around := [x for x in ("", *prefixes_of(path)) if x in models]
        ):
            groups.setdefault((around[0], around[-1]), {})[path] = module
    for (outer, inner), layers in groups.items():
        config = _config_with_k(modules[inner])  # anew, since an earlier group may have copied it
        _reconcile_group(modules[outer], config, layers, edited, is_root=not outer)


def _config_with_k(module: nn.Module) -> Any:
    configs = configs_in(module.config) if isinstance(module, PreTrainedModel) else ()
    return next((x for x in configs if entry_of(x, K_NAMES)), None)


def _reconcile_group(
    model: Any, config: Any, layers: dict[str, Any], edited: Collection[str] | None, is_root: bool
) -> None:
    if model not in _MODELS:
        model.register_load_state_dict_pre_hook(_Enrolment(model))
    n_stock = sum(
        is_stock_mixture(x) and StockMixture(x).config() is config for x in model.modules()
    )
    for path, layer in layers.items():
        link(layer, config, len(layers) + n_stock)
        try:
            has_new_coefficient = _take_edits(layer, edited)
        except FlowError as error:
            locate(error, f"the mixture at {path!r}, which follows the configuration")
            raise
    if not n_stock and (changes := _expressible(config, list(layers.values()))):
        config = config_to_change(model, config, is_root=is_root)
        config.update(changes)
    k, n = (getattr(config, entry_of(config, x) or "", None) for x in (K_NAMES, COUNT_NAMES))
    for layer in layers.values():
        layer.agreed = tuple(state_of(layer))
        layer.experts_in_model_loss = layer.experts_in_model_loss and n
    # A head reads these when it is built. The user may have given it a coefficient of its own.
    read = {"num_experts": n, "num_experts_per_tok": k}
    read |= {COEFFICIENT: getattr(config, COEFFICIENT, None)} if has_new_coefficient else {}
    for head in model.modules():
        if isinstance(head, PreTrainedModel) and any(x is config for x in configs_in(head.config)):
            vars(head).update({k: x for k, x in read.items() if k in vars(head) and x is not None})


def _take_edits(layer: Any, edited: Collection[str] | None) -> bool:
    """Give the router what has changed in the configuration. Return whether the coefficient has."""
    now, router = state_of(layer), active_module(layer.router)
    before = now if edited is not None or layer.agreed is None else State(*layer.agreed)
    if now.configured_k != before.configured_k or set(K_NAMES) & set(edited or ()):
        if now.k is None:
            raise FlowError(
                f"{layer.k_entry} is now {now.configured_k}, but a {type(router).__name__} has no "
                f"`k`. Set it back to {before.configured_k}, or assign a router that has one."
            )
        router.k = now.configured_k
    is_edited = now.coefficient != before.coefficient or COEFFICIENT in (edited or ())
    if is_ours(router) and has_option(router, "balance_coef"):
        is_stale = "balance_coef" in defaults_of(router) and state_of(layer).k != before.k
        if is_edited or (is_stale and now.coefficient is not None):
            share_coefficient(layer)
    layer.agreed = tuple(state_of(layer))
    return is_edited


def _expressible(config: Any, layers: list[Any]) -> dict[str, int]:
    """The entries that must change for the configuration to say what it can of these layers."""
    k, *others = {state_of(layer).k for layer in layers}
    entries = {
        entry_of(config, K_NAMES): None if others else k,
        entry_of(config, COUNT_NAMES): max(len(branch_keys_of(layer)) for layer in layers),
    }
    return {name: x for name, x in entries.items() if name and x and x != getattr(config, name)}


class _Enrolment:
    """A converted model's hook on loading. Through it, a copy or a pickle joins `_MODELS` too."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        _MODELS.add(model)

    def __reduce__(self) -> Any:
        return _Enrolment, (self._model(),)

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """A `Trainer` resumes with strict=False, and would go on with the experts that it had."""
        own = model.state_dict(prefix=prefix)
        layers = tuple({key.partition(".branches.")[0] + "." for key in own if ".branches." in key})
        others = [key for key in state if key.startswith(prefix) and key not in own]
        # A family's files may have other names than its modules, for the block or for the stacks.
        stacks = [x for x in others if x.startswith(layers) and getattr(state[x], "ndim", 0) == 3]
        if stock := [x for x in others if ".experts." in x] or [
            x for x in stacks if ".branches." not in x
        ]:
            raise FlowError(
                f"These weights are of the model before it was converted, and {min(stock)!r} has "
                "no place in it now. Load or resume first and convert afterwards, with a new "
                "optimizer."
            )
