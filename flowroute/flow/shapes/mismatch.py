"""Whether a failure in a fake pass shows that the flow can't run, or only that we can't tell.

A failure counts if it comes again in lenient passes at other sizes. Where torch raised it, the same
call must also fail on real tensors, and with an unknown in the place of each free size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FlowError, first_line
from ...interop.modes import FakeMode, is_fake_limitation, only_computes, real_tensors
from ...interop.pytorch import pytree
from ...routing.streams import flatten, tensors_in
from ...trials.interrupts import deferring_interrupts
from ...trials.model_copy import ModelCopy
from ...trials.running import OwnGenerator
from .fakes import Failure, FakePass, TorchCall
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


def fails_at_any_size(
    path: str, failure: Failure, by_batch: list[FakePass], by_others: list[FakePass]
) -> bool:
    """Whether the failure at `path` is independent of the free sizes, which these passes vary."""
    batch, others = _repeats(path, failure, by_batch), _repeats(path, failure, by_others)
    if batch is None or others is None:
        return False
    if failure.call is not None:
        calls = [x.call for x in (failure, *others, *batch) if x.call is not None]
        small = [call for call in calls if _n_elements(call) <= _MOST_ELEMENTS_TRIED]
        return any(map(_fails_for_real, small[:1])) and _fails_with_unknowns(calls, 1 + len(others))
    if isinstance(failure.error, FlowError):  # our own checks take any number of rows
        return _have_same_sizes([failure, *batch], 1) and _have_same_sizes([failure, *others], 0)
    # einops names the sizes that it objects to. So a free one would change its first objection.
    return len({str(x.error.__context__ or x.error) for x in (failure, *batch, *others)}) == 1


def _repeats(path: str, failure: Failure, passes: list[FakePass]) -> list[Failure] | None:
    """The same failure in the first of these passes, and in all others that get there. Or None."""
    found = [x.failures.get(path) for x in passes if x is passes[0] or path in x.reached]
    function = failure.call and failure.call.function
    alike = [x for x in found if x and is_suspect(x) and (x.call and x.call.function) == function]
    return alike if len(alike) == len(found) else None


def _have_same_sizes(failures: list[Failure], from_dim: int) -> bool:
    """Of the inputs of the node that failed."""
    fed = [[x for x in _specs_fed(failure) if isinstance(x, TensorSpec)] for failure in failures]
    return len({tuple(x.shape[from_dim:] for x in specs) for specs in fed}) == 1


def _specs_fed(failure: Failure) -> list[Any]:
    return flatten([feed.spec for feed in failure.feeds])[0]


def _fails_for_real(call: TorchCall) -> bool:
    """Whether the call fails on the CPU too, with real and with complex numbers of these shapes."""
    if not (isinstance(call.function, nn.Module) or only_computes(call.function)):
        return False
    if not _n_elements(call) or not all(map(_is_told_by_shape, _tensors_of(call))):
        return False
    with deferring_interrupts(), real_tensors(), OwnGenerator():
        error = _error_of(call, torch.float32)
        if error is None or isinstance(error, NotImplementedError):
            return False
        return _error_of(call, torch.complex64) is not None


def _fails_with_unknowns(calls: list[TorchCall], n_of_one_batch: int) -> bool:
    """Whether a call fails whatever stands in for the sizes in which these repeats of it differ.

    The first `n_of_one_batch` of them were made at the same batch size.
    """
    mode, arguments = FakeMode(has_unknown_sizes=True), tuple(call[1:] for call in calls)
    unknowns: dict[object, Any] = {}

    def unknown(sizes: tuple[int, ...]) -> Any:
        # The batch is the same wherever it shows. Other free sizes may be equal by chance.
        key = sizes if len(set(sizes[:n_of_one_batch])) == 1 else object()
        return unknowns.setdefault(key, mode.unknown_size())

    def fails(merged: Any) -> bool:
        error = _error_of(TorchCall(calls[0].function, *merged), torch.float32)
        return error is not None and not is_fake_limitation(error)

    def fails_at(size: int) -> bool:
        return fails(_merged(arguments, lambda _: size))

    # An operator that can't take an unknown raises a plain error, so likely sizes are tried too.
    likely = {size for x in tensors_in(arguments[0]) for size in x.shape if size}
    with deferring_interrupts(), torch.no_grad(), mode.opened():
        try:
            merged = _merged(arguments, unknown)
        except UnknowableError:
            return False
        return not unknowns or (fails(merged) and all(map(fails_at, likely)))


def _merged(values: tuple[Any, ...], stand_in: Callable[[tuple[int, ...]], Any]) -> Any:
    """The first of these arguments, with a stand-in for each size in which they differ."""
    first = values[0]
    if any(type(x) is not type(first) for x in values if not isinstance(x, Tensor)):
        raise UnknowableError("its arguments depend on a free size")
    if isinstance(first, Tensor):
        shape = _merged(tuple(x.shape for x in values), stand_in)
        return torch.empty(shape, dtype=first.dtype, device="cpu")
    if isinstance(first, dict):
        return dict(_merged(tuple(list(x.items()) for x in values), stand_in))
    if isinstance(first, (tuple, list)) and len(set(map(len, values))) == 1:
        items = [_merged(x, stand_in) for x in zip(*values, strict=True)]
        return items if isinstance(first, list) else tuple(items)
    if type(first) is int and len(set(values)) > 1:
        return stand_in(values)
    if isinstance(first, (tuple, list, slice)) and len(set(map(repr, values))) > 1:
        raise UnknowableError("its arguments depend on a free size")
    return first


def _tensors_of(call: TorchCall) -> list[Tensor]:
    weights = call.function.parameters() if isinstance(call.function, nn.Module) else ()
    return [*tensors_in(call[1:]), *weights]


def _n_elements(call: TorchCall) -> int:
    return sum(x.numel() for x in _tensors_of(call))


def _is_told_by_shape(x: Tensor) -> bool:
    """Integers may be lengths or indices, so their values can decide whether a call fails."""
    is_data = x.is_floating_point() or x.is_complex() or x.dtype == torch.bool
    return is_data and x.layout == torch.strided and not x.is_nested


def _error_of(call: TorchCall, dtype: torch.dtype) -> Exception | None:
    def blank(like: Tensor, _: bool = False) -> Tensor:
        if like.is_floating_point():
            return torch.empty(like.shape, dtype=dtype, device="cpu")
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu")

    function, (args, kwargs) = call.function, pytree.tree_map_only(Tensor, blank, call[1:])
    if isinstance(function, nn.Module):
        function = ModelCopy(blank).module(function).forward
    try:
        function(*args, **{name: x for name, x in kwargs.items() if name != "device"})
    except Exception as error:
        return error
    return None


def mismatch_error(path: str, failure: Failure, at_other_sizes: list[Failure]) -> FlowError:
    feeds = []
    for number, (target, port, spec) in enumerate(failure.feeds):
        for other in at_other_sizes:
            spec = with_free_dimensions(spec, other.feeds[number].spec) or spec
        feeds.append(f"{port!r} gives {target!r} {describe(spec)}")
    cause = first_line(failure.error)
    if (call := failure.call) is not None:
        name = getattr(call.function, "__name__", type(call.function).__name__)
        sizes = [str(list(x.shape)) for x in tensors_in(call.args)[:4]]
        cause = f"{name} failed on {', '.join(sizes)}: {cause}" if sizes else cause
    return FlowError(
        f"The shapes don't fit at {path!r}{', where ' if feeds else ''}{' and '.join(feeds)}. "
        f"{cause}. Change one of them to match. If the flow does run, pass check=False to "
        "build or edit."
    )
