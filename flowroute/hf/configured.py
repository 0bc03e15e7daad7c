"""Keeping converted layers, their configuration and the model's own balance loss in agreement.

Nothing tells a layer that its configuration was edited, and nothing tells a model that a router
was. So a layer compares a few numbers before each call, and has them reconciled if one has changed.
"""

import weakref
from collections.abc import Collection, Iterator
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
    configs_in,
    entry_of,
    stock_mixtures,
)
from ..interop.pytorch import never_compiled
from ..interop.wrappers import active_module
from ..routers.options import has_option, is_ours
from ..routers.unapplied import defaults_of, set_default
from ..routing.routed import branch_keys_of

_MODELS: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # a layer has no link to its model


class State(NamedTuple):
    configured_k: int | None
    coefficient: float | None
    k: int | None
    n_experts: int


def state_of(layer: Any) -> State:
    return State(
        getattr(layer.config, layer.k_entry, None),
        getattr(layer.config, COEFFICIENT, None),
        getattr(active_module(layer.router), "k", None),
        len(branch_keys_of(layer)),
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


def reconcile(model: nn.Module, cls: Any, edited: Collection[str] | None) -> None:
    """For the layers of class `cls`. `edited` is for a new model: the entries that must act."""
    modules = dict(modules_by_path(model))
    groups: dict[int, tuple[Any, dict[str, Any]]] = {}
    for path, module in modules.items():
        if isinstance(module, cls):
            around = [modules[x] for x in ("", *prefixes_of(path)[:-1]) if path]
            models = [x for x in around if isinstance(x, PreTrainedModel)]
            if models and models[0] not in _MODELS:
                models[0].register_load_state_dict_pre_hook(_Enrolment(models[0]))
            configs = [x.config for x in models if entry_of(x.config, K_NAMES)]
            if (config := configs[-1] if configs else getattr(module, "config", None)) is not None:
                groups.setdefault(id(config), (config, {}))[1][path] = module
    stock = [x.config() for x in stock_mixtures(modules).values()]
    for config, layers in groups.values():
        n_stock = sum(x is config for x in stock)
        for path, layer in layers.items():
            link(layer, config, len(layers) + n_stock)
            try:
                is_edited = _take_edits(layer, edited)
            except FlowError as error:
                locate(error, f"the mixture at {path!r}, which follows the configuration")
                raise
        if not n_stock:
            _publish(config, list(layers.values()), cls)
        if count := entry_of(config, COUNT_NAMES):
            for layer in layers.values():
                layer.experts_in_model_loss = layer.experts_in_model_loss and getattr(config, count)
        for holder in _holders(modules, config):
            entries = {
                "num_experts": entry_of(config, COUNT_NAMES),
                "num_experts_per_tok": entry_of(config, K_NAMES),
                COEFFICIENT: COEFFICIENT if is_edited else None,  # the user may have set its own
            }
            for name, entry in entries.items():
                if name in vars(holder) and entry is not None:  # it read them when it was built
                    setattr(holder, name, getattr(config, entry))


def _holders(modules: dict[str, nn.Module], config: Any) -> Iterator[nn.Module]:
    for module in modules.values():
        if isinstance(module, PreTrainedModel) and any(
            x is config for x in configs_in(module.config)
        ):
            yield module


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


def _publish(config: Any, layers: list[Any], cls: Any) -> None:
    """Write into the configuration what it can express of these layers."""
    states = [state_of(layer) for layer in layers]
    if len({x.k for x in states}) == 1 and states[0].k not in (None, states[0].configured_k):
        setattr(config, layers[0].k_entry or K_NAMES[0], states[0].k)
        # Another model may have been built from the same object. To it, this is no edit.
        for layer in [*layers, *(x for model in _MODELS for x in model.modules())]:
            if isinstance(layer, cls) and layer.config is config and layer.agreed is not None:
                layer.agreed = (states[0].k, *layer.agreed[1:])
    if entry := entry_of(config, COUNT_NAMES):
        setattr(config, entry, max(x.n_experts for x in states))


class _Enrolment:
    """A converted model's hook on loading. Through it, a copy or a pickle joins `_MODELS` too."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        _MODELS.add(model)

    def __reduce__(self) -> Any:
        return _Enrolment, (self._model(),)

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """A `Trainer` resumes with strict=False, and would go on with the experts that it had."""
        stock = {key for key in state if key.startswith(prefix) and ".experts." in key}
        if stock and (stock := stock - model.state_dict(prefix=prefix).keys()):
            raise FlowError(
                f"These weights are of the model before it was converted, and {min(stock)!r} has "
                "no place in it now. Load or resume first and convert afterwards, with a new "
                "optimizer."
            )
