"""The balance loss that a model computes itself, with `output_router_logits=True`.

The model adds it to a loss that is already divided by the tokens of the whole step, so a Trainer
counts it once for each micro-batch and rank. Where the Trainer computes the loss from the logits,
as with label smoothing, it does not count at all.
"""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError
from ..routers.scoring import LearnedRouter
from ..routers.unapplied import defaults_of, set_default
from ..routing.recording.entries import stats_of
from ..routing.recording.record import Record
from .router_logits import _BalancedByModel


def take_own_loss(model: nn.Module, output: Any) -> Tensor | None:
    """Return that loss times its coefficient. In `output["loss"]` it keeps only its value."""
    coefficient = getattr(model, "router_aux_loss_coef", None)
    loss = output.get("aux_loss") if isinstance(output, MutableMapping) else None
    if not coefficient or not isinstance(loss, Tensor) or not torch.is_grad_enabled():
        return None
    output["aux_loss"], in_total, ours = _OursUnlessUsed.apply(loss)
    if (total := output.get("loss")) is not None:
        output["loss"] = total + coefficient * (in_total - loss).to(total.device)
    return coefficient * ours  # type: ignore[no-any-return]


def require_none_left_to_model(rec: Record) -> None:
    """For a pass that returned no balance loss of the model's own."""
    for path, entry in rec.items():
        for call in stats_of(entry).main_calls():
            is_left = isinstance(call.routing, _BalancedByModel)
            if is_left and getattr(call.router, "balance_coef", None):
                raise FlowError(
                    f"With output_router_logits=True, the layer at {path!r} leaves its balance "
                    "loss to the model. But this pass returned no weighted `aux_loss` by name, so "
                    "nothing would balance the experts. Set output_router_logits=False, and "
                    "RoutingCallback adds the layers' own losses."
                )


@contextlib.contextmanager
def trainers_coefficient(trainer: Any) -> Iterator[None]:
    """TRL's `router_aux_loss_coef=0.0` turns off each balance loss that the user has not set."""
    is_off = getattr(trainer.args, "router_aux_loss_coef", None) == 0
    with contextlib.ExitStack() as undo:
        for router in trainer.model.modules() if is_off else ():
            if isinstance(router, LearnedRouter) and "balance_coef" in defaults_of(router):
                undo.callback(set_default, router, "balance_coef", vars(router)["balance_coef"])
                set_default(router, "balance_coef", 0.0)
        yield


class _OursUnlessUsed(torch.autograd.Function):
    """Three copies of the loss: to return, to stand in the model's total, and for the callback.

    Some subclasses of the Trainer, such as TRL's, weigh `outputs.aux_loss` themselves. If the
    first copy gets a gradient, all is as it would be without the callback.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return loss.clone(), loss.clone(), loss.clone()

    @staticmethod
    def backward(ctx: Any, returned: Tensor, in_total: Tensor, ours: Tensor) -> Tensor:
        return torch.where(returned != 0, returned + in_total, ours)
