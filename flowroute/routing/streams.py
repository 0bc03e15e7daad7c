"""Streams: a tensor, or a container of tensors, whose leading dimensions count rows.

The containers are torch's pytrees and those of `objects.py`. `columns.py` has the other leaves
with rows. A stream of tensors in torch's containers never reaches either file.
"""

import math
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, count_of, kind_of
from ..interop.dynamo import can_list_attributes
from ..interop.pytorch import pytree, view_base
from . import columns, objects

Shape = tuple[int, ...]

USE_ROWS = "If each entry of a list or a tuple is one row, wrap it in flowroute.Rows."
_PLAIN = (Tensor, type(None), int, float)  # leaves that are neither containers nor in a column


def flatten(stream: Any) -> tuple[list[Any], Any]:
    """A stream's leaves, and the structure that `unflatten` puts them back in."""
    if isinstance(stream, Tensor):  # the usual stream, which need not pay for pytrees
        return [stream], None
    try:
        leaves, structure = pytree.tree_flatten(stream)
        for leaf in leaves:
            if not isinstance(leaf, _PLAIN):
                return pytree.tree_flatten(objects.opened(stream), objects.is_leaf)
        return leaves, structure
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
        pass
    try:
        return structure.flatten_up_to(objects.opened(stream))  # type: ignore[no-any-return]
    except ValueError:
        return None


def tensors_in(stream: Any) -> list[Tensor]:
    if isinstance(stream, Tensor):
        return [stream]
    # A `whole` keyword may be any object, and must not break a graph.
    leaves = flatten(stream)[0] if can_list_attributes() else pytree.tree_leaves(stream)
    tensors = []
    for leaf in leaves:  # a comprehension would be one more call
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
    return tensors


def is_flat_tuple(stream: Any) -> bool:
    """The next most usual stream after a tensor, which need not pay for pytrees either."""
    return type(stream) is tuple and all(isinstance(x, Tensor) for x in stream)


def map_tensors(
    function: Callable[[Tensor], Any], stream: Any, for_columns: Callable[[Any], Any] | None = None
) -> Any:
    """Other leaves stay as they are, and so do columns if there is no function for them."""
    if is_flat_tuple(stream):
        return tuple([function(x) for x in stream])
    leaves, structure = flatten(stream)
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[at] = function(leaf)
        elif leaf is not None and for_columns is not None and columns.is_column(leaf):
            leaves[at] = for_columns(leaf)
    return unflatten(leaves, structure)


def path_to(stream: Any, position: int) -> str:
    """Where a leaf lies in its stream, for a message: "['mask']", or "" for a bare tensor."""
    places = pytree.tree_flatten_with_path(objects.opened(stream), objects.is_leaf)[0]
    return pytree.keystr(places[position][0])


class _Text(str):
    __repr__ = str.__str__


def outline(stream: Any, text_of: Callable[[Any], str]) -> str:
    """The containers, with a text for each leaf. A user's `repr` might need the real leaves."""

    def is_leaf(value: Any) -> bool:
        return type(value) is objects.Opened or objects.is_leaf(value)

    def shown(value: Any) -> _Text:
        if type(value) is not objects.Opened:
            return _Text(text_of(value))
        parts = [
            (f"{label[1:]}=" if label else "") + repr(pytree.tree_map(shown, x, is_leaf=is_leaf))
            for label, x in zip(value.labels(), value.children, strict=True)
            if label or x
        ]
        parts += [f"{name}={x!r}" for name, x in value.shell.settings.items()]
        return _Text(f"{value.shell.cls.__name__}({', '.join(parts)})")

    return repr(pytree.tree_map(shown, objects.opened(stream), is_leaf=is_leaf))


def row_shape(stream: Any, row_dims: int, per_row: Mapping[str, Any]) -> Shape:
    """The leading dimensions that count rows, which every leaf must share."""
    if not per_row and isinstance(stream, Tensor) and stream.ndim >= abs(row_dims):
        return (stream.size(0),) if row_dims == 1 else tuple(stream.shape[:row_dims])
    shapes = _shapes_of_leaves(stream, "stream")
    # With row_dims=-1, features [B, T, D] decide, not the mask [B, T] that travels with them.
    longest: Shape | None = (0,) if type(stream) is list and not stream else None
    for found in shapes:
        if found is not None and (longest is None or len(found) > len(longest)):
            longest = found
    if longest is None:
        raise FlowError("The stream holds no tensor, so it has no rows. Pass at least one.")
    if len(longest) < abs(row_dims):
        raise FlowError(
            f"row_dims={row_dims} needs {count_of(abs(row_dims), 'dimension')}, but the stream "
            f"has shape {longest}. Add a dimension, or change row_dims."
        )
    shape = longest[:row_dims]
    if len(shapes) > 1:
        _require_rows(stream, "stream", shape, "Pass what has no rows as a `whole` keyword.")
    for name, value in per_row.items():
        _require_rows(value, name, shape, "Give it one entry per row, or list it in `whole`.")
    return shape


def apparent_rows(stream: Any) -> Shape:
    """The rows of a stream that is not split, and so may be anything."""
    if isinstance(stream, Tensor) and stream.ndim:
        return (stream.shape[0],)
    leaves = flatten(stream)[0]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.ndim:
            return (leaf.shape[0],)
    for leaf in leaves:
        if columns.is_column(leaf) and (shape := columns.shape_of(leaf)):
            return shape[:1]
    return (len(stream),) if type(stream) is list else (1,)


def rows_of_batch(stream: Any, row_dims: int, per_row: Mapping[str, Any]) -> Shape:
    """The rows of a stream that goes one way. Unless it must be reshaped, it may be anything."""
    if row_dims == 1 and not per_row:
        return apparent_rows(stream)
    return row_shape(stream, row_dims, per_row)


def _shapes_of_leaves(stream: Any, name: str) -> list[Shape | None]:
    shapes: list[Shape | None] = []
    for position, leaf in enumerate(flatten(stream)[0]):
        if leaf is None or isinstance(leaf, Tensor):
            shapes.append(None if leaf is None else tuple(leaf.shape))
        elif columns.is_column(leaf):
            shapes.append(columns.shape_of(leaf))
        elif columns.is_table(leaf):
            raise FlowError(
                f"{name}{path_to(stream, position)} is a list of lists of strings, and each inner "
                "list might be a row or a column. Pass rows as flowroute.Rows(entries), or "
                "columns in a tuple or a dict."
            )
        else:
            raise FlowError(
                f"{name}{path_to(stream, position)} is {kind_of(leaf)}, which can't be split by "
                "row. Make it a tensor, a NumPy array, a list with an entry for each row, or a "
                "dataclass or a dict of these. Or pass it as a keyword listed in `whole`. "
                + USE_ROWS
            )
    return shapes


def _require_rows(stream: Any, name: str, shape: Shape, remedy: str) -> None:
    for position, found in enumerate(_shapes_of_leaves(stream, name)):
        if found is not None and found[: len(shape)] != shape:
            path = path_to(stream, position)
            if path.endswith("._encodings"):
                remedy = "A tokenizer keeps one for each text. Leave them out with dict(batch)."
            elif re.search(r"\[\d+\]", path):
                remedy += f" {USE_ROWS}"
            raise FlowError(
                f"The rows disagree: the stream has {describe_rows(shape)}, but {name}{path} has "
                f"shape {found}. {remedy}"
            )


def describe_rows(shape: Shape) -> str:
    rows = count_of(math.prod(shape), "row")
    return rows if len(shape) == 1 else f"{rows}, of shape {shape}"


def merge_row_dims(stream: Any, shape: Shape) -> Any:
    """[*rows, ...] -> [rows, ...] in every leaf."""
    if len(shape) == 1:
        return stream

    def merged(x: Any) -> Any:
        if getattr(x, "is_nested", False):
            raise FlowError(
                "A jagged tensor is routed by sample, with row_dims=1. To route its tokens, pass "
                "its .values()."
            )
        return x.reshape((math.prod(shape), *x.shape[len(shape) :]))

    return map_tensors(merged, stream, merged)  # only an array has these rows, and no list


def restore_row_dims(stream: Any, shape: Shape) -> Any:
    """[rows, ...] -> [*rows, ...] in every leaf."""
    if len(shape) == 1:
        return stream
    return map_tensors(
        lambda x: x.reshape((*shape, *x.shape[1:])), stream, lambda x: columns.with_rows(x, shape)
    )


def cloned(stream: Any) -> Any:
    """A copy for something that may work in place."""
    if isinstance(stream, Tensor):
        return stream.clone()
    return map_tensors(torch.clone, stream, columns.copied)


def cloned_among(
    kwargs: dict[str, Any], whole: Container[str], per_row: Container[str] = ()
) -> dict[str, Any]:
    """`kwargs`, with copies of those that another part gets too. `whole` ones need a tensor."""
    return {
        name: cloned(x) if name in per_row or (name in whole and tensors_in(x)) else x
        for name, x in kwargs.items()
    }


def contiguous_copy(stream: Any) -> Any:
    """A copy that is contiguous, as gathered rows are."""
    if isinstance(stream, Tensor):
        return stream.clone(memory_format=torch.contiguous_format)
    return map_tensors(contiguous_copy, stream, columns.copied)


def free_to_change(output: Any) -> Any:
    """For a part that got all rows. Gathered rows can be changed in place, and so must these."""
    if not isinstance(output, Tensor):
        return map_tensors(free_to_change, output) if tensors_in(output) else output
    return output.clone() if output.requires_grad or view_base(output) is not None else output


def ragged_dim(x: Tensor) -> int:
    """The dimension of a jagged tensor whose size differs between rows."""
    if torch.compiler.is_compiling():
        raise FlowError(
            "A graph can't route a jagged tensor. Pad it, or compile without fullgraph."
        )
    return next(at for at, size in enumerate(x.shape) if not isinstance(size, int))


def without_rows(stream: Any) -> Any:
    """The same stream with zero rows. It is a copy, so that a branch may work in place on it."""

    offsets: dict[int, Tensor] = {}  # jagged tensors that shared theirs still do

    def emptied(x: Any) -> Any:
        if not x.is_nested:
            return (x[:0] if x.ndim else x).clone()
        dim = ragged_dim(x)
        own = offsets.setdefault(id(x.offsets()), x.offsets()[:1] * 0)
        values = x.values().narrow(dim - 1, 0, 0).clone()
        return torch.nested.nested_tensor_from_jagged(values, own, None, dim, 0, 0)

    return map_tensors(emptied, stream, columns.emptied)
