"""Columns: NumPy arrays, lists of strings and `Rows`, which have rows as a tensor does.

NumPy is never imported here. If the user has not imported it, no value is an array.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, kind_of
from ..interop.pytorch import is_instance, pytree

_MAKE_IT_A_TENSOR = "Make it a tensor, or leave it out of the result."


class Rows(list[Any]):
    """A list with one entry for each row, whatever the entries are.

    A switch usually sees by its length that a plain list is one. This says so for any length, and
    also to a loop or a cascade. The entries are handed on as they are, and are not copied.

    >>> from flowroute import Switch
    >>> switch = Switch(lambda texts: [x is None for x in texts], [list, lambda x: ["?"] * len(x)])
    >>> switch(Rows(["a cat", None, "a dog"]))
    ['a cat', '?', 'a dog']
    """


def is_array(value: Any) -> bool:
    """Not every subclass counts: joining masked arrays would lose their masks."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) in (numpy.ndarray, numpy.memmap)


def is_strings(value: Any) -> bool:
    """A `DataLoader` gives a list or a tuple. A `BatchEncoding` has a list of `Encoding`s."""
    if type(value) not in (list, tuple) or not value:
        return False
    return all(isinstance(x, str) or is_instance(x, "tokenizers", "Encoding") for x in value)


def is_column(value: Any) -> bool:
    return type(value) is Rows or is_strings(value) or is_array(value)


def holds_tensors(column: Any) -> bool:
    return type(column) is Rows and any(
        isinstance(x, Tensor) for x in pytree.tree_leaves([*column])
    )


def is_table(value: Any) -> bool:
    """A list of lists of strings. Nothing says whether each inner list is a row or a column."""
    return type(value) is list and len(value) > 0 and all(map(is_strings, value))


def shape_of(leaf: Any) -> tuple[int, ...]:
    """Of a column or a tensor."""
    return (len(leaf),) if isinstance(leaf, (list, tuple)) else tuple(leaf.shape)


def copied(column: Any) -> Any:
    return column.copy() if is_array(column) else type(column)(column)


def emptied(column: Any) -> Any:
    return taken(column, []) if shape_of(column) else copied(column)


def with_rows(column: Any, rows: tuple[int, ...]) -> Any:
    """[rows, ...] -> [*rows, ...]"""
    if not is_array(column):
        raise FlowError(
            f"The rows have shape {rows}, which a list can't have. Return a "
            "NumPy array in its place."
        )
    return column.reshape((*rows, *column.shape[1:]))


def taken(column: Any, rows: Sequence[int]) -> Any:
    """A copy of these rows."""
    return column[list(rows)] if is_array(column) else type(column)([column[row] for row in rows])


def joined(parts: Sequence[Any]) -> Any:
    if is_array(parts[0]):
        return sys.modules["numpy"].concatenate(parts)
    kind = Rows if Rows in map(type, parts) else type(parts[0])
    return kind([entry for part in parts for entry in part])


def fit(a: Any, b: Any) -> bool:
    """Whether both are columns that can be joined, without making strings of numbers."""
    if is_array(a) and is_array(b):
        are_numbers = a.dtype.kind in "biufc" and b.dtype.kind in "biufc"
        return bool(a.shape[1:] == b.shape[1:] and (are_numbers or a.dtype.kind == b.dtype.kind))
    return all(is_column(x) and not is_array(x) for x in (a, b))


def are_equal(a: Any, b: Any) -> bool:
    if not (is_array(a) and is_array(b)):
        return fit(a, b) and all(map(_is_same_entry, a, b)) and len(a) == len(b)
    if a.shape != b.shape:
        return False
    if a.dtype.kind == "O":  # whose entries may be arrays themselves
        equal = sys.modules["numpy"].array_equal
        return all(x is y or equal(x, y) for x, y in zip(a.flat, b.flat, strict=True))
    return bool(((a == b) | ((a != a) & (b != b))).all())


def _is_same_entry(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, (str, int)) and type(a) is type(b) and a == b)


def as_labels(column: Any) -> Any:
    """For a result that is weighted or summed. Labels go along as they are, but floats can't."""
    if type(column) is Rows and any(map(_is_quantity, pytree.tree_leaves([*column]))):
        raise FlowError(
            "The result holds a list with floats or tensors for each row, but only whole tensors "
            "can be weighted or summed. Return a tensor, which may be jagged, or route with no "
            "weights."
        )
    if is_array(column) and column.dtype.kind in "fc":
        raise FlowError(
            f"The result holds a NumPy array of {column.dtype}, but only tensors can be weighted "
            f"or summed. {_MAKE_IT_A_TENSOR}"
        )
    return column


def _is_quantity(value: Any) -> bool:
    return isinstance(value, (Tensor, float)) or is_array(value)


def agreed(columns: Sequence[Any]) -> Any:
    """What several branches have returned for the same rows."""
    first, *others = columns
    if not all(are_equal(first, other) for other in others):
        raise FlowError(
            f"Several branches ran on one row, and returned {kind_of(first)} whose entries for "
            f"that row differ. Only tensors can be summed. {_MAKE_IT_A_TENSOR}"
        )
    return as_labels(first)


def split(column: Any, rows: Tensor, counts: list[int]) -> list[Any]:
    """As `dispatch.dispatch`, with the `rows` and the `counts` of a plan."""
    _refuse_graph()
    return [taken(column, part.tolist()) for part in rows.split_with_sizes(counts)]


def combine(parts: list[Any], positions: Tensor, is_weighted: bool) -> Any:
    """As `dispatch.combine`, with a plan's `positions` as [rows, k]. A row's slots must agree."""
    _refuse_graph()
    entries, first = joined(parts), positions.amin(1)
    if (dropped := len(entries)) in (found := first.tolist()):
        raise FlowError(
            f"No branch ran on row {found.index(dropped)}. A tensor gets zeros there, but the "
            f"result holds {kind_of(entries)}, which has no such value. {_MAKE_IT_A_TENSOR}"
        )
    if positions.shape[1] == 1 and not is_weighted:
        return taken(entries, found)
    by_slot = torch.where(positions == dropped, first[:, None], positions).T.tolist()
    return agreed([taken(entries, slot) for slot in by_slot])


def _refuse_graph() -> None:
    if torch.compiler.is_compiling():
        raise FlowError(
            "A graph can't route a NumPy array or a list by row. Pass tensors, or "
            "compile without fullgraph."
        )
