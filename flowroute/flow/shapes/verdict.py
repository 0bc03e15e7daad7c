"""Whether a failure in a fake pass shows that the flow can't run, or only that we can't tell.

A pass gives each free dimension some size, and a flow may need another: `Flatten`, then `Linear`,
takes images of just one. So a failure counts only if it comes at every size that we try, and the
call that failed goes on failing when its free sizes are set to those that it seems to ask for.
"""

import itertools
import math
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._torch import is_fake_limitation, pytree
from ...errors import FlowError, first_line
from .fakes import Attempt, Failure, FakePass
from .specs import describe, with_free_dimensions

_ABOUT_SHAPES = re.compile(
    r"shape|size|dim|broadcast|channel|elements|features|`outputs`|\dD\b", re.I
)
# Types and devices may yet be converted, and a fake tensor's strides are not always the real ones.
_ABOUT_MORE = re.compile(r"dtype|device|stride|fake|\bmeta\b| on (cuda|mps|xpu)", re.I)
_MOST_COMBINATIONS = 256

Sizes = dict[tuple[int, int], int]  # by the position of a leaf of the arguments, and its dimension


def is_about_shapes(failure: Failure) -> bool:
    """Errors that a user's own code raises don't count: it may just dislike fake tensors."""
    error = failure.error
    if failure.follows_hook or is_fake_limitation(error) or isinstance(error, RecursionError):
        return False
    if not isinstance(error, (RuntimeError, ValueError, IndexError, AssertionError)):
        return False
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    home = frame.f_globals.get("__name__", "")
    is_ours = isinstance(error, FlowError)
    if not (is_ours or failure.is_torchs or home.startswith(("torch.nn.", "einops."))):
        return False
    message = re.sub(r"""(?<!\w)(['"]).*?(?<!\\)\1""", "", str(error))  # names say nothing
    return bool(_ABOUT_SHAPES.search(message)) and not _ABOUT_MORE.search(message)


def require_fit(path: str, runs: list[FakePass], *, sizes_are_free: bool) -> None:
    """Refuse a flow that fails at `path` in the first of these passes, unless it might run."""
    failure = runs[0].failures.get(path)
    if failure is None or not is_about_shapes(failure):
        return
    if any(path in run.reached and path not in run.failures for run in runs):
        return
    sizes_are_free &= "`outputs`" not in str(failure.error)  # no size changes what it returns
    others = [run.failures[path] for run in runs[1:] if path in run.failures]
    others = [other for other in others if _are_alike(failure, other)]
    if sizes_are_free and (not others or _passes_at_other_sizes(runs[0], failure, others)):
        return
    raise _mismatch(path, failure, others[0] if others else failure) from failure.error


def _are_alike(a: Failure, b: Failure) -> bool:
    if a.innermost is None or b.innermost is None or not is_about_shapes(b):
        return False
    names = [getattr(x.innermost[0], "__qualname__", None) for x in (a, b) if x.innermost]
    return names[0] == names[1] and _sizes(a.innermost).keys() == _sizes(b.innermost).keys()


def _sizes(attempt: Attempt) -> Sizes:
    """A tensor's dimensions count from its last, which is -1. A plain int is at 0."""
    sizes: Sizes = {}
    for position, leaf in enumerate(_leaves(attempt)[0]):
        if isinstance(leaf, Tensor):
            sizes |= {(position, dim): leaf.shape[dim] for dim in range(-leaf.ndim, 0)}
        elif type(leaf) is int:
            sizes[position, 0] = leaf
    return sizes


def _leaves(attempt: Attempt) -> tuple[list[Any], Any]:
    plain = pytree.tree_map_only(torch.Size, tuple, attempt[1:])
    return pytree.tree_flatten(plain)


def _passes_at_other_sizes(run: FakePass, failure: Failure, others: list[Failure]) -> bool:
    assert failure.innermost is not None
    sizes = _sizes(failure.innermost)
    elsewhere = [_sizes(other.innermost) for other in others if other.innermost]
    courses = {at: (size, *(other[at] for other in elsewhere)) for at, size in sizes.items()}
    free = {at: course for at, course in courses.items() if len(set(course)) > 1}
    fixed = {at: size for at, size in sizes.items() if at not in free and size > 0}
    # Sizes that went up and down together, in the same dimension, are one variable.
    variables: dict[Any, list[tuple[int, int]]] = {}
    for at in sorted(free, key=lambda at: at[1] == 0):
        key = (at[1], free[at]) if at[1] else next((k for k in variables if k[1] == free[at]), None)
        if key is None:  # an int that was computed from a free size, in a way that we can't redo
            return True
        variables.setdefault(key, []).append(at)
    message, trials = str(failure.error), []
    for values in _assignments(list(variables), fixed, message) if variables else ():
        pairs = zip(variables.values(), values, strict=True)
        trials.append({at: value for places, value in pairs for at in places})
    # Two inputs' free sizes may also differ, as a mask's first does from the batch.
    apart = [at for places in variables.values() for at in places if at[1] and len(places) > 1]
    trials += [{at: size} for at in apart for size in _numbers_in(message)]
    with run.modes():
        return any(_passes(run, failure.innermost, sizes | trial) for trial in trials)


def _numbers_in(message: str) -> list[int]:
    return sorted({int(number) for number in re.findall(r"\b[1-9]\d{0,6}\b", message)})


def _assignments(variables: list[Any], fixed: Sizes, message: str) -> Iterator[tuple[int, ...]]:
    """Sizes worth trying: those that the call's other arguments and its error name."""
    shapes = [
        re.findall(r"\w+", found) for found in re.findall(r"[(\[]([\dNone, ]+)[)\]]", message)
    ]
    by_dim = [{i - len(s): int(x) for i, x in enumerate(s) if x.isdigit()} for s in shapes]
    for _, group in itertools.groupby(fixed.items(), lambda item: item[0][0]):
        by_dim.append({dim: size for (_, dim), size in group})
    named = _numbers_in(message)
    products = {math.prod(shape.values()) for shape in by_dim}
    plain = math.prod(size for (_, dim), size in fixed.items() if dim == 0)
    candidates = sorted({1, plain, *named, *fixed.values(), *products} - {0})

    tried = tuple(course[0] for _, course in variables)
    for shape in by_dim:
        yield tuple(shape.get(dim, size) for (dim, _), size in zip(variables, tried, strict=True))
    yield from ((size,) * len(variables) for size in candidates)
    if len(candidates) ** len(variables) <= _MOST_COMBINATIONS:
        yield from itertools.product(candidates, repeat=len(variables))
    else:
        for at, size in itertools.product(range(len(variables)), candidates):
            yield (*tried[:at], size, *tried[at + 1 :])


def _passes(run: FakePass, attempt: Attempt, sizes: Sizes) -> bool:
    """Whether the call gets through at these sizes, or at least stops for another reason."""
    leaves, structure = _leaves(attempt)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            shape = [sizes[position, dim] for dim in range(-leaf.ndim, 0)]
            if math.prod(shape) >= 1 << 56:  # past what a tensor can count
                return False
            leaves[position] = torch.empty(shape, dtype=leaf.dtype, device=leaf.device)
        elif type(leaf) is int:
            leaves[position] = sizes[position, 0]
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    before, run.failures = run.failures, {}
    run.attempt("", lambda: attempt[0](*args, **kwargs))
    failures, run.failures = run.failures, before
    own = failures.get("")
    return own is None or not (is_about_shapes(own) or isinstance(own.error, FlowError))


def _mismatch(path: str, failure: Failure, other: Failure) -> FlowError:
    feeds = [
        f"{source!r} gives {target!r} {describe(with_free_dimensions(spec, also) or spec)}"
        for (target, source, spec), (_, _, also) in zip(failure.feeds, other.feeds, strict=False)
    ]
    function, args, _ = failure.innermost or (None, (), {})
    got = [str(list(x.shape)) for x in pytree.tree_leaves(args) if isinstance(x, Tensor)]
    call = f"{getattr(function, '__name__', 'It')} failed on {', '.join(got[:4])}: "
    cause = first_line(failure.error)
    return FlowError(
        f"The shapes don't fit at {path!r}{', where ' if feeds else ''}{' and '.join(feeds)}. "
        f"{call if failure.is_torchs and got else ''}{cause}. Change one of them to match. If the "
        "flow does run, pass check=False to build or edit."
    )
