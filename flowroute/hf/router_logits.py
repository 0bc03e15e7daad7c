"""A `MoE` in the place of a stock block, which hands its logits to `output_router_logits`."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.utils.output_capturing import _active_collector

from ..errors import FlowError
from ..experts.moe import MoE
from ..interop.dynamo import untraced
from ..interop.pytorch import in_function_forward
from ..routing.choice import Routing, register_routing
from ..routing.routed import Keywords
from .configured import after_change, reconcile, state_of


@dataclass(frozen=True, eq=False)
class _BalancedByModel(Routing):
    _applied_by_model = ("balance",)


register_routing(_BalancedByModel, "flowroute.hf.BalancedByModel")


def _collected() -> Any:
    """The list that the running model will return as `router_logits`, if it was asked for one."""
    return (_active_collector.get() or {}).get("router_logits")


_NOW = untraced(collected=_collected, in_reentrant_checkpoint=in_function_forward)


def _collecting() -> Any:
    """Dynamo can't read a context variable. In a compiled model, theirs is a plain attribute."""
    is_traceable = _active_collector.compiling or not torch.compiler.is_compiling()
    return _collected() if is_traceable else _NOW.collected


class ConvertedMoE(MoE):
    """What `from_block` returns. It is a `MoE` that follows its model's configuration."""

    # How many experts the model's own balance loss expects. None if the model has no such loss.
    experts_in_model_loss: int | None = None
    jitter_noise = 0.0  # in training, on the input of the router and of the experts
    # See `configured.py`
    config: Any = None
    agreed: tuple[Any, ...] | None = None

    @classmethod
    def reconcile_all(cls, model: nn.Module, edited: Collection[str] | None = None) -> None:
        reconcile(model, ConvertedMoE, edited)

    def forward(self, stream: Any, **kwargs: Any) -> Any:
        if self.config is not None and (state := tuple(state_of(self))) != self.agreed:
            # Reconciling breaks a graph. A new `k` of the router acts without that.
            has_edit = self.agreed is None or state[:2] != self.agreed[:2]
            if not torch.compiler.is_compiling() or has_edit or _collecting() is not None:
                after_change(self)
        if self.jitter_noise and self.training:
            noise = self.jitter_noise
            stream = stream * torch.empty_like(stream).uniform_(1 - noise, 1 + noise)
        return super().forward(stream, **kwargs)

    def _run_branches(self, stream: Any, routing: Any, given: Keywords, is_plain: bool) -> Any:
        collected = _collecting()
        if collected is not None:
            if not isinstance(routing, Routing) or routing.logits is None:
                raise FlowError(
                    "The model was asked for its router_logits, but this layer's router gives no "
                    "logits. Set output_router_logits=False, and take the losses from a record."
                )
            logits = routing.logits.flatten(0, -2)
            if self.experts_in_model_loss is not None:
                if self.training and not torch.is_grad_enabled() and _NOW.in_reentrant_checkpoint:
                    raise FlowError(
                        "This layer runs in a reentrant checkpoint, which cuts the model's own "
                        "`aux_loss` from the gradient, so nothing would balance the experts. "
                        "Checkpoint with use_reentrant=False."
                    )
                n_pruned = max(self.experts_in_model_loss - logits.shape[1], 0)
                logits = functional.pad(logits, (0, n_pruned), value=-torch.inf)
                own = fields(routing)  # torch 2.11 can't compile `vars` of it
                routing = _BalancedByModel(**{x.name: getattr(routing, x.name) for x in own})
            collected.append(logits)
        return super()._run_branches(stream, routing, given, is_plain)
