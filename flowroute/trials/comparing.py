"""Whether two results are the same up to rounding, and whether a model's outputs have changed."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import FlowError, first_line, kind_of
from ..interop.pytorch import Intercepting
from ..routing import columns
from ..routing.objects import attributes_of
from ..routing.streams import flatten, leaves_like, map_tensors, path_to
from .running import Example, run_copy, why_not_real

# Rewrites reorder sums, so equal does not mean identical.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DEEPEST_OBJECT = 4
_MODES = {None: "", True: " in training mode", False: " in evaluation mode"}


def errors_of(new: Tensor, old: Tensor, size: Tensor | float | None = None) -> Tensor:
    """How far each element has moved, as a share of its own size plus `size`.

    By default `size` is the mean size in the element's row.
    """
    size = old.abs().mean(-1, keepdim=True) if size is None else size
    errors = ((new - old).abs() / (old.abs() + size)).nan_to_num(torch.inf, torch.inf)
    return errors.masked_fill((new == old) | (new.isnan() & old.isnan()), 0)


def are_close(new: Tensor, old: Tensor, tolerance: float = 2e-5, size: float | None = None) -> bool:
    return new.shape == old.shape and bool((errors_of(new, old, size) <= tolerance).all())


def as_example(example: Any) -> Example:
    """A tuple is the arguments of a call, a dict its keywords, and anything else its one input."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (example if type(example) is tuple else (example,)), {}


class Outputs:
    """What a model gives for an example: in each mode, and with gradients off and on."""

    def __init__(
        self, model: nn.Module, example: Example, *, training: bool = True, dropout: bool = True
    ) -> None:
        """Without `training`, that mode is left out. Without `dropout`, nothing is dropped."""
        if obstacle := why_not_real(model, example):
            raise FlowError(f"The outputs can't be compared: {obstacle}.")
        self._example, self._dropout = example, dropout
        present = {module.training for module in model.modules()}
        modes = [None, *(x for x in {training, False} if present != {x})]
        self._outputs: dict[tuple[bool | None, bool], Any] = {}
        errors = []
        for setting in itertools.product(modes, (False, True)):
            try:
                self._outputs[setting] = self._run(model, *setting)
            except Exception as error:  # as for a BatchNorm that trains on one row
                errors.append(error)
        if not any(mode is None for mode, _ in self._outputs):
            cause = errors[0]
            raise FlowError(
                f"The model does not run on the example: {type(cause).__name__}: "
                f"{first_line(cause)}. Pass an input, a tuple of inputs or a dict of keywords."
            ) from cause

    def require_same(self, model: nn.Module, tolerance: float | None = None) -> None:
        """The message of its FlowError is the start of a sentence, for the caller to finish."""
        for (mode, gradients), before in self._outputs.items():
            when = _MODES[mode] + " with gradients on" * gradients
            try:
                after = self._run(model, mode, gradients)
            except Exception as error:
                raise FlowError(
                    f"it raises {type(error).__name__}{when} ({first_line(error)})"
                ) from error
            for fault in _faults(before, after, tolerance, "output", _DEEPEST_OBJECT):
                raise FlowError(fault + when)

    def _run(self, model: nn.Module, mode: bool | None, gradients: bool) -> Any:
        with contextlib.nullcontext() if self._dropout else Intercepting(_without_dropout):
            output = run_copy(model, self._example, training=mode, gradients=gradients)
        return map_tensors(Tensor.detach, output)


def _without_dropout(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if function is functional.dropout else function(*args, **kwargs)


def _faults(
    before: Any, after: Any, tolerance: float | None, name: str, depth: int
) -> Iterator[str]:
    leaves, structure = flatten(before)
    others = leaves_like(structure, after)
    if others is None:
        yield f"{name} has another structure"
    for position, (old, new) in enumerate(zip(leaves, others or [], strict=False)):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            fault = _difference(old.detach(), new.detach(), tolerance)
        elif type(old) is not type(new) or (isinstance(old, (int, float, str)) and old != new):
            fault = f"was {kind_of(old)}, and is another"
        elif columns.is_strings(old) or columns.is_table(old):
            fault = None if _texts(old) == _texts(new) else "has other strings"
        else:  # an object may hold tensors
            where = f"{name}{path_to(before, position)}"
            inner = [{} if callable(x) else attributes_of(x) for x in (old, new)]
            yield from _faults(inner[0], inner[1], tolerance, where, depth - 1) if depth else ()
            continue
        if fault:
            yield f"{name}{path_to(before, position)} {fault}"


def _texts(entries: Any) -> list[Any]:
    """A tokenizer's `Encoding`s, which may stand among strings, can't be compared."""
    return [x for x in entries if isinstance(x, (str, list, tuple))]


def _difference(old: Tensor, new: Tensor, tolerance: float | None) -> str | None:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return f"was {old.dtype} {list(old.shape)}, and is {new.dtype} {list(new.shape)}"
    if not (old.is_floating_point() or old.is_complex()):
        return None if torch.equal(old, new) else "has other values"
    share, size = _TOLERANCES.get(old.real.dtype, 0) if tolerance is None else tolerance, _size(old)
    if are_close(new, old, share, size):
        return None
    return f"moved by {float((new - old).abs().max()):.3g}, among values of up to {size:.3g}"


def _size(values: Tensor) -> float:
    """The largest of them, but for those far above the rest, such as the -1e9 of a mask."""
    sizes = values.abs().flatten().cpu().double()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    if not len(sizes):
        return 0.0
    quartile = sizes.kthvalue(len(sizes) // 4 + 1).values
    return float(sizes[sizes <= 1e3 * quartile].max())
