"""Streams: a tensor, or a container of tensors, whose leading dimensions count rows."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from ..errors import FlowError, count_of, kind_of

Shape = tuple[int, ...]


def flatten(stream: Any) -> tuple[list[Any], Any]:
    """A stream's leaves, and the structure that `unflatten` puts them back in."""
    if isinstance(stream, Tensor):  # the usual stream, which need not pay for pytrees
        return [stream], None
    try:
        return pytree.tree_flatten(stream)
    except RecursionError:
        raise FlowError(
            "A container holds itself, or is nested past Python's recursion limit. "
            "Pass a flatter one."
        ) from None


def unflatten(leaves: list[Any], structure: Any) -> Any:
    return leaves[0] if structure is None else pytree.tree_unflatten(leaves, structure)


def leaves_like(structure: Any, stream: Any) -> list[Any] | None:
    """What `stream` has at the leaves of `structure`, matching dicts by key. None if it differs."""
    if structure is None:
        return [stream]
    try:
        return structure.flatten_up_to(stream)  # type: ignore[no-any-return]
    except ValueError:
        return None


def tensors_in(stream: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(stream)[0] if isinstance(leaf, Tensor)]


def is_flat_tuple(stream: Any) -> bool:
    """The next most usual stream after a tensor, which need not pay for pytrees either."""
    return type(stream) is tuple and all(isinstance(x, Tensor) for x in stream)


def map_tensors(function: Callable[[Tensor], Any], stream: Any) -> Any:
    if is_flat_tuple(stream):
        return tuple([function(x) for x in stream])
    leaves, structure = flatten(stream)
    return unflatten([function(x) if isinstance(x, Tensor) else x for x in leaves], structure)


def path_to(stream: Any, position: int) -> str:
    """Where a leaf lies in its stream, for a message: "['mask']", or "" for a bare tensor."""
    return pytree.keystr(pytree.tree_flatten_with_path(stream)[0][position][0])


def row_shape(stream: Any, row_dims: int, per_row: Mapping[str, Any]) -> Shape:
    """The leading dimensions that count rows, which every leaf must share."""
    if not per_row and isinstance(stream, Tensor) and stream.ndim >= abs(row_dims):
        return (stream.size(0),) if row_dims == 1 else tuple(stream.shape[:row_dims])
    leaves = _checked_leaves(stream, "stream")
    ranks = [-1 if leaf is None else leaf.ndim for leaf in leaves]
    if max(ranks, default=-1) < 0:
        raise FlowError("The stream holds no tensor, so it has no rows. Pass at least one.")
    # With row_dims=-1, features [B, T, D] decide, not the mask [B, T] that travels with them.
    model = ranks.index(max(ranks))
    if ranks[model] < abs(row_dims):
        raise FlowError(
            f"row_dims={row_dims} needs {count_of(abs(row_dims), 'dimension')}, but the stream "
            f"has shape {tuple(leaves[model].shape)}. Add a dimension, or change row_dims."
        )
    shape = tuple(leaves[model].shape[:row_dims])
    if len(leaves) > 1:
        _require_rows(stream, "stream", shape, "Pass what has no rows as a `whole` keyword.")
    for name, value in per_row.items():
        _require_rows(value, name, shape, "Give it one entry per row, or list it in `whole`.")
    return shape


def apparent_rows(stream: Any) -> Shape:
    """The rows of a stream that is not split, and so may be anything."""
    if isinstance(stream, Tensor) and stream.ndim:
        return (stream.shape[0],)
    return next(((x.shape[0],) for x in tensors_in(stream) if x.ndim), (1,))


def rows_of_batch(stream: Any, row_dims: int, per_row: Mapping[str, Any]) -> Shape:
    """The rows of a stream that goes one way. Unless it must be reshaped, it may be anything."""
    if row_dims == 1 and not per_row:
        return apparent_rows(stream)
    return row_shape(stream, row_dims, per_row)


def _checked_leaves(stream: Any, name: str) -> list[Any]:
    leaves = flatten(stream)[0]
    for position, leaf in enumerate(leaves):
        if leaf is not None and not isinstance(leaf, Tensor):
            raise FlowError(
                f"{name}{path_to(stream, position)} is {kind_of(leaf)}, which can't be split by "
                "row. Make it a tensor, or pass it as a keyword listed in `whole`."
            )
    return leaves


def _require_rows(stream: Any, name: str, shape: Shape, remedy: str) -> None:
    for position, leaf in enumerate(_checked_leaves(stream, name)):
        if leaf is not None and tuple(leaf.shape[: len(shape)]) != shape:
            raise FlowError(
                f"The rows disagree: the stream has {describe_rows(shape)}, but "
                f"{name}{path_to(stream, position)} has shape {tuple(leaf.shape)}. {remedy}"
            )


def describe_rows(shape: Shape) -> str:
    rows = count_of(math.prod(shape), "row")
    return rows if len(shape) == 1 else f"{rows}, of shape {shape}"


def merge_row_dims(stream: Any, shape: Shape) -> Any:
    """[*rows, ...] -> [rows, ...] in every leaf."""
    if len(shape) == 1:
        return stream
    return map_tensors(lambda x: x.reshape((math.prod(shape), *x.shape[len(shape) :])), stream)


def restore_row_dims(stream: Any, shape: Shape) -> Any:
    """[rows, ...] -> [*rows, ...] in every leaf."""
    if len(shape) == 1:
        return stream
    return map_tensors(lambda x: x.reshape((*shape, *x.shape[1:])), stream)


def cloned(stream: Any) -> Any:
    """A copy for something that may work in place."""
    return stream.clone() if isinstance(stream, Tensor) else map_tensors(torch.clone, stream)


def cloned_among(kwargs: dict[str, Any], shared: Container[str]) -> dict[str, Any]:
    """`kwargs`, with copies of the tensors in those that another part gets too."""
    return {k: cloned(x) if k in shared and tensors_in(x) else x for k, x in kwargs.items()}


def contiguous_copy(stream: Any) -> Any:
    """A copy that is contiguous, as gathered rows are."""
    return map_tensors(lambda x: x.clone(memory_format=torch.contiguous_format), stream)


def without_rows(stream: Any) -> Any:
    """The same stream with zero rows. It is a copy, so that a branch may work in place on it."""
    return map_tensors(lambda x: (x[:0] if x.ndim else x).clone(), stream)
