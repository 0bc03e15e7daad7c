"""`record(valid=...)`: which rows of a recorded call are padding, where no router was told.

A mask is laid over the calls when they are read, so it can't change what the model computes.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._modules import modules_by_path
from ...errors import FlowError, kind_of, suggest
from ...interop.mixtures import is_stock_mixture
from ...interop.pytorch import require_on_device
from ..choice import Routing, real_rows
from ..routed import Routed
from ..streams import Shape, describe_rows
from .log import Generation, RecordedCall
from .nesting import Nesting

Valid = Tensor | Mapping[str, Tensor | None] | None


class Padding:
    """The mask of one routed module, for each of its calls in turn."""

    prompt: Shape | None = None  # of the first mask that had an entry for each row of its call
    _generation: Generation | None = None  # of the last call
    _prompts: Tensor  # the mask, with the copies that this generation made
    _chunks: Sequence[Tensor] = ()  # of those prompts, that it has yet to run

    def __init__(self, mask: Tensor, path: str, module: Routed, nesting: Nesting) -> None:
        self.mask = mask
        self._path, self._module, self._nesting = path, module, nesting

    def mark(self, call: RecordedCall) -> RecordedCall:
        if (holder := self._nesting.split_by(self._module)) is not None:
            raise FlowError(
                f"Switch {self._path!r} gets only the rows that {holder!r} sends it, so `valid` "
                f"can't say which of them are padding. Pass valid={{'': mask, {self._path!r}: "
                f"None}}, and give the mask to the router of {holder!r}, or to this one as a "
                "`per_row` keyword."
            )
        if not math.prod(call.row_shape):
            return call
        real = self._over(self._mask_for(call), call.row_shape)
        return call._replace(real=real.to(call.routing.index.device))

    def _mask_for(self, call: RecordedCall) -> Tensor:
        generation, mask = call.generation, self.mask
        if generation is None or mask.ndim != 2:
            return mask
        if generation is not self._generation:
            chunk = generation.chunk or mask.shape[1]
            n_rows, n = math.prod(call.row_shape), len(mask) * generation.copies
            if call.row_shape[:1] in ((n,), (n * mask[0, :chunk].numel(),)):  # flattened or not
                mask = mask.repeat_interleave(generation.copies, 0)
            is_whole = n_rows == mask.numel()  # an encoder's prompt is never cut
            self._generation, self._prompts = generation, mask
            self._chunks = () if is_whole else mask.split(chunk, 1)
        if not self._chunks:
            return self._prompts
        first, *self._chunks = self._chunks
        return first

    def _over(self, mask: Tensor, rows: Shape) -> Tensor:
        shape = tuple(mask.shape)
        if (real := mask_for_rows(mask, rows)) is not None:
            if self.prompt is None and real.numel() == mask.numel():
                self.prompt = shape
            return real
        has_had_prompt = self.prompt is not None and not self._chunks
        is_new_token = has_had_prompt and len(shape) > 1 and rows == (*shape[:-1], 1)
        if is_new_token or rows == shape[: len(rows)]:  # real unless its whole sequence is padding
            return mask.reshape(*rows, -1).any(-1)
        raise FlowError(
            f"`valid` has shape {shape}, but switch {self._path!r} got {describe_rows(rows)}. Pass "
            "a mask with one entry for each of these rows, and open a record for each batch. For "
            "`generate`, pass the prompt's mask, keep the cache on, and use no draft. If "
            "the model has several sequences, pass a dict such as {'encoder': mask, 'decoder': "
            "None}."
        )


def mask_for_rows(mask: Tensor, rows: Shape) -> Tensor | None:
    """[*rows], if these are the mask's own tokens, perhaps flattened or with several rows each."""
    if rows == (mask.numel(),):
        return mask.reshape(rows)
    if rows[: mask.ndim] == mask.shape:
        return mask.reshape(*mask.shape, *[1] * (len(rows) - mask.ndim)).expand(rows)
    return None


def masks_by_module(model: nn.Module, valid: Valid) -> dict[nn.Module, Tensor | None]:
    """A copy of the mask with the longest prefix, for each routed module."""
    if valid is None:
        return {}
    if not isinstance(valid, Mapping):
        mask = _checked(valid, "`valid`")
        return {module: mask for _, module in modules_by_path(model)}
    places = dict(modules_by_path(model, with_repeats=True))
    for prefix in valid:
        if prefix not in places:
            raise FlowError(
                f"`valid` has the key {prefix!r}, but the model has no module at that path. "
                f"{suggest(prefix, places)}"
            )
    copies = {id(x): _checked(x, f"valid[{key!r}]") for key, x in valid.items() if x is not None}
    masks: dict[nn.Module, Tensor | None] = {}
    for path, module in places.items():
        is_recorded = isinstance(module, Routed) and module._control_flow != "gate"
        if is_recorded or is_stock_mixture(module):
            prefix = path
            while prefix and prefix not in valid:
                prefix = prefix.rpartition(".")[0]
            own = copies.get(id(valid.get(prefix)))
            if masks.setdefault(module, own) is not own:
                raise FlowError(
                    f"Switch {path!r} is also at another path, for which `valid` has another mask, "
                    "and a record can't tell their calls apart. Give both paths None, and pass "
                    "each mask to the switch itself."
                )
    return masks


def _checked(mask: object, name: str) -> Tensor:
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.is_complex():
        found = f"a tensor of {mask.dtype}" if isinstance(mask, Tensor) else kind_of(mask)
        raise FlowError(f"{name} is {found}. Pass a bool or integer mask, true for real rows.")
    if not mask.ndim:
        raise FlowError(f"{name} is a scalar. Pass a mask with one entry for each row.")
    if mask.dtype != torch.bool:
        require_on_device(
            ((mask == 0) | (mask == 1)).all(),
            f"{name} holds other numbers than 0 and 1. Pass a mask that is true for real rows, "
            "such as `mask != 0`.",
        )
    return mask.to(torch.bool, copy=True)  # the caller may fill it again


def real_rows_of(call: RecordedCall) -> Tensor:
    """[*rows]: which rows neither the router nor the record knows as padding."""
    real = real_rows(call.routing, call.row_shape)
    return real if call.real is None else real & call.real


def without_padding(call: RecordedCall) -> Routing:
    """The call's routing, with the record's padding marked as a router would have marked it."""
    routing, real = call.routing, call.real
    if real is None:
        return routing
    if routing.index.numel() == 1:  # one choice for all rows
        real = real.any()
    real = real.reshape(-1, 1).expand(-1, routing.index.numel() // real.numel())
    keep, valid = (
        None if mask is None else mask & real.reshape(mask.shape)
        for mask in (routing.keep, routing.valid)
    )
    valid = real.reshape(routing.index.shape) if valid is None else valid
    return dataclasses.replace(routing, keep=valid if keep is None else keep, valid=valid)
