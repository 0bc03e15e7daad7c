"""One micro-batch of a Trainer: a record of its forward passes, each with its own padding.

With `output_router_logits=True`, a model adds its own balance loss to a loss that is already
divided by the tokens of the whole step. So a Trainer counts it once for each micro-batch and rank.
Where the Trainer computes the loss from the logits, as with label smoothing, it is not counted.
"""

import bisect
import contextlib
import functools
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from .._callables import accepts, positional_names
from .._modules import modules_by_path
from ..errors import FlowError, shape_or_kind
from ..interop.mixtures import is_stock_mixture
from ..interop.pytorch import (
    class_of,
    current_node_number,
    in_backward,
    in_function_forward,
    never_compiled,
    next_node_number,
)
from ..patterns.contributions import up_to_last_label
from ..routers.scoring import LearnedRouter
from ..routers.unapplied import defaults_of, set_default
from ..routing.recording.entries import stats_of
from ..routing.recording.padding import mask_for_rows
from ..routing.recording.record import Record, joined, record
from ..routing.recording.stats import add
from ..routing.routed import Routed
from ..routing.router_traits import RouterTraits, traits_of
from .router_logits import _BalancedByModel

_MASKED_SCORE = -1e3  # an additive mask has -1e4, -inf or its type's lowest value


class MicroBatch:
    """Records `model` inside `watching()`.

    A layer takes the mask of the innermost `transformers` model that is running, so an encoder, a
    decoder and a vision tower each use their own. One record is open at a time, and a new one
    starts whenever that mask changes. A router that compares rows gets the mask as `valid`.
    """

    def __init__(self, model: nn.Module, batch: Any, *, trains: bool) -> None:
        self._model, self._trains = model, trains
        self._batch = dict(batch) if isinstance(batch, Mapping) else {}  # the Trainer pops labels
        self._masks: list[Tensor | None] = []  # of the calls in progress
        # When each mask took effect, by autograd's count, for a checkpoint that repeats a call
        self._history: list[tuple[int, Tensor | None]] = []
        self._repeated: list[Tensor | None] = []  # of the calls in progress in a backward pass
        self._compares_rows = False
        self._is_stock = not any(isinstance(x, Routed) for x in model.modules())  # so only logged
        self._open = contextlib.ExitStack()
        self._records: list[Record] = []
        self._own_losses: list[Tensor] = []
        self._is_watching = self._has_new_pass = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._stop)
            for module in _models_in(self._model):
                # Functions, and not methods: a deep copy of the model would copy `self` along.
                enter = never_compiled(lambda *call: self._enter(*call))
                leave = never_compiled(lambda module, _, output: self._leave(module, output))
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            # The Trainer sets the model's mode only after these hooks are in place.
            for router in self._model.modules():
                is_ours = isinstance(router, RouterTraits)
                if (
                    is_ours
                    and traits_of(router).compares_rows(self._trains)
                    and accepts(router, "valid")
                ):
                    give = never_compiled(lambda _, args, kwargs: self._with_mask(args, kwargs))
                    hooks.enter_context(router.register_forward_pre_hook(give, with_kwargs=True))
                    self._compares_rows = True
            self._is_watching = True
            # A subclass may call the layers itself. They then take the mask of the batch.
            mask = self._batch.get("attention_mask")
            is_plain = isinstance(mask, Tensor) and mask.ndim == 2
            self._masks = [real_tokens({"attention_mask": mask}, None) if is_plain else None]
            self._start_record()
            yield

    def take(self) -> tuple[Record, Tensor | None]:
        """What has run since the last `take`, and the balance loss that the model itself took."""
        records, self._records, own, self._own_losses = self._records, [], self._own_losses, []
        if self._is_watching:
            self._start_record()
        try:
            rec = joined(self._model, records)
        except FlowError as error:  # its remedy is an argument of `record`
            raise FlowError(
                "RoutingCallback can't tell from the attention mask which rows of a switch are "
                "padding. Train on batches without padding, such as packed ones, or write the loop "
                f"yourself, with `record`. It says: {error}"
            ) from None
        return rec, functools.reduce(add, own) / len(own) if own else None

    def _stop(self) -> None:
        self._is_watching = False
        self._open.close()

    def _pass_counts(self) -> bool:
        """In training, rollouts and reference passes don't. A reentrant checkpoint's passes do."""
        return not self._trains or torch.is_grad_enabled() or in_function_forward()

    def _start_record(self) -> None:
        self._open.close()
        self._history.append((next_node_number(), self._masks[-1]))
        if len(self._masks) == 1 or self._pass_counts():
            valid = self._masks[-1]
            self._records.append(self._open.enter_context(record(self._model, valid=valid)))

    def _with_mask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mask = self._masks[-1]
        if self._repeated:
            mask = self._repeated[-1]
        elif in_backward():
            at = bisect.bisect(self._history, current_node_number(), key=lambda entry: entry[0])
            mask = self._history[at - 1][1]
        if mask is None or not args or len(args) > 1 or kwargs.get("valid") is not None:
            return None
        valid = mask_for_rows(mask, tuple(args[0].shape[:-1]))
        return None if valid is None else (args, kwargs | {"valid": valid})

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_watching:
            return
        masks = self._repeated if in_backward() else self._masks
        masks.append(None)  # first, since `_leave` follows even if the next line raises
        counts = self._pass_counts() and not in_backward()
        if counts or self._compares_rows:
            names = _argument_names(class_of(module))
            arguments = dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
            masks[-1] = real_tokens(arguments, self._batch.get("labels"))
        if not in_backward():
            self._has_new_pass |= counts and not self._is_stock
            self._start_record()

    def _leave(self, module: nn.Module, output: Any) -> None:
        if not self._is_watching:
            return
        if in_backward():
            self._repeated.pop()
            return
        self._masks.pop()
        self._start_record()
        if self._has_new_pass and (own := take_own_loss(module, output)) is not None:
            self._own_losses.append(own)
            self._has_new_pass = False  # a wrapper around the model returns the same loss again


def _models_in(root: nn.Module) -> list[nn.Module]:
    """The root, and each `transformers` model in it that holds a routed layer."""
    return [
        module
        for path, module in modules_by_path(root)
        if not path
        or (
            isinstance(module, PreTrainedModel)
            and any(isinstance(x, Routed) or is_stock_mixture(x) for x in module.modules())
        )
    ]


@functools.cache
def _argument_names(cls: Any) -> list[str]:
    return positional_names(cls.forward)[1:]


def real_tokens(arguments: Mapping[str, Any], labels: Any) -> Tensor | None:
    """A bool mask [batch, tokens], or None if all tokens are real.

    `arguments` are the call's, by name. `labels` are those of the Trainer's batch.
    """
    mask = _mask_of(arguments, labels)
    return None if mask is None or mask.all() else mask  # None also fits rows that aren't tokens


def _mask_of(arguments: Mapping[str, Any], labels: Any) -> Tensor | None:
    has_two_stacks = "decoder_input_ids" in arguments  # its own layers come after the decoder
    side = "decoder_" if has_two_stacks else ""
    inputs = [arguments.get(side + name) for name in ("input_ids", "inputs_embeds")]
    shape = next((x.shape[:2] for x in inputs if isinstance(x, Tensor)), None)
    mask = _read(arguments.get(side + "attention_mask"))
    if mask is not None and shape is not None:
        end = mask.shape[1]  # a cache's tokens come first
        if any(isinstance(x, Cache) and x.is_compileable for x in arguments.values()):
            # A static cache's free places come last.
            end = max(int(mask.any(0).cumsum(0).argmax()) + 1, shape[1])
        return mask[:, :end][:, -shape[1] :].expand(shape[0], -1)
    if mask is not None:
        return mask
    # The collators give a decoder no mask. Its padding is what follows the last label.
    is_decoder = has_two_stacks or arguments.get("encoder_hidden_states") is not None
    if is_decoder and isinstance(labels, Tensor) and labels.shape == shape:
        return up_to_last_label(labels)
    return None


def _read(mask: Any) -> Tensor | None:
    if isinstance(mask, Mapping):  # one for each kind of attention, all with the same padding
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 3, 4):
        raise FlowError(
            f"RoutingCallback can't find the padding in the attention mask ({shape_or_kind(mask)})."
            " Pass a mask of shape [batch, tokens], or [batch, heads, queries, keys]."
        )
    if mask.ndim == 2:
        return mask != 0
    is_additive = mask.ndim == 4 and mask.is_floating_point()
    attends = mask > _MASKED_SCORE if is_additive else mask != 0
    return attends.flatten(1, -2).any(1)  # padding is a key that no query attends to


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
