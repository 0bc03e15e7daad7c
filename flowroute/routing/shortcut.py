"""A switch's call on one small tensor, where the general bookkeeping would cost more than the rows.

These are the steps of `Switch.run_branches` for a call that nothing watches, without containers,
weights or idle branches. `tests/routing/test_shortcut.py` holds the two equal in values, gradients
and errors.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..errors import count_of
from ..interop.dynamo import is_eager
from ..interop.pytorch import is_any_autocast_on
from . import dispatch
from .choice import Key, read_slots, refuse_first_bad_index, whole_batch_choice
from .ranks import is_distributed
from .recording.log import OPEN_RECORDS
from .recording.replay import is_pending
from .routed import Routed, locate_in_part
from .split_merge import check_rows, join
from .streams import contiguous_copy, free_to_change

# Up to here it is quicker to read the sorted indices than to count them with more operators.
_MOST_ROWS = 512
_RANKS = torch.arange(_MOST_ROWS, device="cpu")
_INDEX_TYPES = (torch.int64, torch.int32, torch.bool)


def applies(switch: Routed, x: Any, routing: Any) -> bool:
    """Whether a tensor with one row dimension goes to one branch, or by one index for each row."""
    kind = type(routing)
    if kind not in (Tensor, int, str) or type(x) is not Tensor or not is_eager():
        return False
    if OPEN_RECORDS.logs or is_pending(switch) or is_distributed():
        return False
    shape, row_dims = x.shape, switch.row_dims
    if not shape or row_dims not in (1, 1 - len(shape)) or switch.idle not in ("auto", "skip"):
        return False
    if kind is not Tensor:
        return shape[0] > 0
    is_index = routing.shape == (shape[0],) and routing.dtype in _INDEX_TYPES
    return is_index and 0 < shape[0] <= _MOST_ROWS and routing.is_cpu and x.is_cpu


def run(x: Tensor, routing: Any, keys: Sequence[Key], branches: list[nn.Module]) -> Any:
    if type(routing) is not Tensor or routing.numel() == 1:
        is_number = type(routing) is int and 0 <= routing < len(keys)
        number: Any = routing if is_number else whole_batch_choice(routing, keys)
        try:  # One index for one row may be a per-row router's, whose branches get a copy.
            if type(routing) is Tensor:
                return free_to_change(branches[number](contiguous_copy(x)))
            return branches[number](x)
        except Exception as error:
            _raise_from_branch(error, keys[number], x.shape[0])

    # Dispatch
    ordered, order = routing.sort(stable=True)
    numbers = ordered.tolist()
    if numbers[0] < 0 or numbers[-1] >= len(keys):
        refuse_first_bad_index(read_slots(routing, (len(numbers),), len(keys)), len(keys))
    busy, counts = _runs_in(numbers)
    # As in `dispatch.dispatch`, a branch is free to change these parts in place.
    parts = x.index_select(0, order).unsafe_split_with_sizes(counts)

    # Run
    outputs, are_tensors = [], True
    for number, count, part in zip(busy, counts, parts, strict=True):
        try:
            output = branches[number](part)
        except Exception as error:
            _raise_from_branch(error, keys[number], count)
        if type(output) is not Tensor or not (shape := output.shape) or shape[0] != count:
            check_rows(output, count, keys[number])
            are_tensors = False
        outputs.append(output)

    # Combine
    if len(busy) == 1:
        return free_to_change(output)
    positions = order.scatter(0, order, _RANKS)  # `inverse_permutation` in one operator
    if are_tensors and not is_any_autocast_on():
        try:
            return torch.cat(outputs).index_select(0, positions)
        except RuntimeError:
            pass  # `join` says how they differ
    by_key = {keys[number]: output for number, output in zip(busy, outputs, strict=True)}
    return join(by_key, dispatch.Plan(counts, order, order, positions, 1, False), None)


def _runs_in(ordered: list[int]) -> tuple[list[int], list[int]]:
    """The distinct numbers in a sorted list, and how often each is there."""
    numbers, counts, start = [], [], 0
    while start < len(ordered):
        stop = bisect_right(ordered, ordered[start], start)
        numbers.append(ordered[start])
        counts.append(stop - start)
        start = stop
    return numbers, counts


def _raise_from_branch(error: Exception, key: Key, n_rows: int) -> NoReturn:
    locate_in_part(error, f"branch {key!r}", f", which got {count_of(n_rows, 'row')}")
    raise error
