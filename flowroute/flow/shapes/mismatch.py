"""Whether a failure in a fake pass shows that the flow can't run, or only that we can't tell.

No error's text is read. A failure counts if it comes again in lenient passes at other sizes, and,
where torch raised it, if the same call also fails on real tensors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._interrupts import deferring_interrupts
from ..._random import OwnGenerator
from ..._torch import is_fake_limitation, only_computes, pytree, real_tensors
from ...errors import FlowError, first_line
from ...routing.streams import flatten, tensors_in
from .fakes import Failure, FakePass, TorchCall
from .model_copy import ModelCopy
from .specs import TensorSpec, UnknowableError, describe, has_unknown, with_free_dimensions

_MOST_ELEMENTS_TRIED = 1 << 30  # in the arguments of a real call. Their memory is not filled.


def is_suspect(failure: Failure) -> bool:
    """Errors that a user's own code raises don't count: it may just dislike fake tensors."""
    error, call = failure.error, failure.call
    if is_fake_limitation(error) or isinstance(error, (UnknowableError, RecursionError)):
        return False
    if call is not None:
        return not has_unknown(call[1:])
    is_a_check = isinstance(error, FlowError) or type(error).__module__.startswith("einops")
    # A check may just as well object to an unknown input, or to a default that callers replace.
    return is_a_check and all(isinstance(x, TensorSpec) for x in _specs_fed(failure))


def fails_again(path: str, failure: Failure, passes: list[FakePass], *, from_dim: int) -> bool:
    """Whether the first of these passes fails alike at `path`, as do the others that get there.

    The node's inputs must have the sizes that they had, from dimension `from_dim` on.
    """

    def outline(failure: Failure) -> Any:
        sizes = [x.shape[from_dim:] for x in _specs_fed(failure) if isinstance(x, TensorSpec)]
        return sizes, failure.call and failure.call.function

    others = [x.failures.get(path) for x in passes if x is passes[0] or path in x.reached]
    return all(x is not None and is_suspect(x) and outline(x) == outline(failure) for x in others)


def _specs_fed(failure: Failure) -> list[Any]:
    return flatten([feed.spec for feed in failure.feeds])[0]


def fails_for_real(call: TorchCall) -> bool:
    """Whether the call fails on the CPU too, with real and with complex numbers of these shapes."""
    function, is_layer = call.function, isinstance(call.function, nn.Module)
    tensors = [*tensors_in(call[1:]), *(function.parameters() if is_layer else ())]
    if not (is_layer or only_computes(function)) or not all(map(_is_told_by_shape, tensors)):
        return False
    if not 0 < sum(x.numel() for x in tensors) <= _MOST_ELEMENTS_TRIED:
        return False
    error = _error_of(call, torch.float32)
    if error is None or isinstance(error, NotImplementedError):
        return False
    return _error_of(call, torch.complex64) is not None


def _is_told_by_shape(x: Tensor) -> bool:
    """Integers may be lengths or indices, so their values can decide whether a call fails."""
    is_data = x.is_floating_point() or x.is_complex() or x.dtype == torch.bool
    return is_data and x.layout == torch.strided and not x.is_nested


def _error_of(call: TorchCall, dtype: torch.dtype) -> Exception | None:
    def blank(like: Tensor, _: bool = False) -> Tensor:
        if like.is_floating_point():
            return torch.empty(like.shape, dtype=dtype, device="cpu")
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu")

    with deferring_interrupts(), real_tensors(), OwnGenerator():
        function, (args, kwargs) = call.function, pytree.tree_map_only(Tensor, blank, call[1:])
        if isinstance(function, nn.Module):
            function = ModelCopy(blank).module(function).forward
        try:
            function(*args, **{name: x for name, x in kwargs.items() if name != "device"})
        except Exception as error:
            return error
    return None


def mismatch_error(path: str, failure: Failure, at_other_size: Failure) -> FlowError:
    feeds = [
        f"{port!r} gives {target!r} {describe(with_free_dimensions(spec, other.spec) or spec)}"
        for (target, port, spec), other in zip(failure.feeds, at_other_size.feeds, strict=True)
    ]
    cause = first_line(failure.error)
    if (call := failure.call) is not None:
        name = getattr(call.function, "__name__", type(call.function).__name__)
        sizes = [str(list(x.shape)) for x in tensors_in(call.args)[:4]]
        cause = f"{name} failed on {', '.join(sizes)}: {cause}" if sizes else cause
    return FlowError(
        f"The shapes don't fit at {path!r}{', where ' if feeds else ''}{' and '.join(feeds)}. "
        f"{cause}. Change one of them to match. If the flow does run, declare the size that it "
        "needs, or pass check=False to build or edit."
    )
