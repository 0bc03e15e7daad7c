"""Which plain lists have an entry for each row. They become `Rows`, and the others are containers.

`[pixels, mask]` and `[image, image]` are both lists of tensors, so only sizes tell them apart.
Where they allow both readings, a switch keeps to the one that it has seen in that place before. A
loop or a cascade has no routing to go by, and so doesn't decide by sizes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError
from ..interop.pytorch import is_exporting, pytree
from . import columns, objects, streams
from .choice import Key, Routing
from .columns import Rows

Inputs = tuple[Any, dict[str, Any]]  # a stream, and its per-row keywords
Readings = dict[str, bool]  # by a list's place in a call: whether it had an entry for each row


def for_switch(switch: nn.Module, stream: Any, per_row: dict[str, Any], routing: Any) -> Inputs:
    if not _may_hold_lists((stream, per_row)) or is_exporting():
        return stream, per_row
    in_graph = torch.compiler.is_compiling()
    known = {} if in_graph else vars(switch).setdefault("_readings", {})
    index = routing.index if isinstance(routing, Routing) else routing
    if not isinstance(index, Tensor) or not index.ndim or index.numel() == 1:  # nothing is split
        is_one_row = isinstance(index, Tensor) and index.ndim > 0
        return _in_call(stream, per_row, lambda at, x: known.get(at, is_one_row and len(x) == 1))
    n_rows = index.shape[0]
    return _in_call(stream, per_row, functools.partial(_is_by_row, known, not in_graph, n_rows))


def _is_by_row(known: Readings, is_strict: bool, n_rows: int, at: str, entries: list[Any]) -> bool:
    if len(entries) != n_rows or not _may_be_parts(entries, n_rows):
        known[at] = len(entries) == n_rows
    if at in known:
        return known[at]
    if n_rows == 1 or _are_images(entries) or all(x is None for x in entries):
        return True
    if not is_strict or not _are_alike(entries):
        return False
    raise FlowError(
        f"{at} is a list of {n_rows} entries with {n_rows} rows each, so each entry might be a row "
        "or a column. If each is a row, make it flowroute.Rows(entries). Otherwise make it a tuple."
    )


def for_steps(stream: Any, per_row: dict[str, Any]) -> Inputs:
    """For a loop or a cascade."""
    if not _may_hold_lists((stream, per_row)) or torch.compiler.is_compiling():
        return stream, per_row
    return _in_call(stream, per_row, lambda _, entries: _are_plain_objects(entries))


def may_be_in(output: Any) -> bool:
    return not torch.compiler.is_compiling() and _may_hold_lists(output)


def for_outputs(
    switch: nn.Module,
    outputs: Mapping[Key, Any],
    counts: Mapping[Key, int],
    inputs: Inputs,
    is_strict: bool,
) -> dict[Key, Any]:
    """Branches that got `Rows` may answer in kind. `is_strict` refuses a list that is in doubt."""

    def read(is_by_row: Callable[[int, str, list[Any]], bool]) -> dict[Key, Any]:
        return {
            key: _marked(output, "output", functools.partial(is_by_row, counts[key]))
            for key, output in outputs.items()
        }

    if not any(type(x) is Rows for x in streams.flatten(inputs)[0]):
        return read(lambda n_rows, _, x: len(x) == n_rows and _are_plain_objects(x))
    known = vars(switch).setdefault("_readings", {})
    lenient = read(functools.partial(_is_by_row, known, False))  # learns from all branches
    return read(functools.partial(_is_by_row, known, True)) if is_strict else lenient


def are_among(inputs: Inputs) -> bool:
    """Whether any list is still to be read as a container."""
    return _may_hold_lists(inputs) and any(map(_is_list, _outermost(inputs)))


def _in_call(stream: Any, per_row: dict[str, Any], is_by_row: Callable[..., bool]) -> Inputs:
    keywords = {name: _marked(value, name, is_by_row) for name, value in per_row.items()}
    return _marked(stream, "stream", is_by_row), keywords


def _marked(tree: Any, place: str, is_by_row: Callable[[str, list[Any]], bool]) -> Any:
    """`tree` itself, unless one of its lists becomes `Rows`."""
    if not _may_hold_lists(tree):
        return tree
    if _is_list(tree) and is_by_row(place, tree):
        return Rows(tree)
    if type(tree) in (list, tuple, dict):
        keys = list(tree) if type(tree) is dict else range(len(tree))
        new = [_marked(tree[key], f"{place}[{key!r}]", is_by_row) for key in keys]
        if all(x is tree[key] for key, x in zip(keys, new, strict=True)):
            return tree
        return type(tree)(zip(keys, new, strict=True) if type(tree) is dict else new)
    places, structure = pytree.tree_flatten_with_path(objects.opened(tree, _is_end), _is_end)
    new = [
        _marked(x, place + pytree.keystr(path), is_by_row) if _is_list(x) else x
        for path, x in places
    ]
    is_same = all(x is old for x, (_, old) in zip(new, places, strict=True))
    return tree if is_same else pytree.tree_unflatten(new, structure)


def _outermost(tree: Any) -> list[Any]:
    """The leaves, with each list as one leaf."""
    if tree is None or isinstance(tree, Tensor):
        return [tree]
    return pytree.tree_leaves(objects.opened(tree, _is_end), _is_end)


def _is_end(value: Any) -> bool:
    return type(value) is list or objects.is_leaf(value)


def _is_list(value: Any) -> bool:
    if type(value) is not list or not value:
        return False
    return isinstance(value[0], Tensor) or not columns.is_strings(value)


def _may_hold_lists(tree: Any, depth: int = 4) -> bool:
    """A quick look, which spares tensors in tuples and dicts all the rest."""
    if type(tree) not in (tuple, dict) or not depth:
        if type(tree) is list:
            return _is_list(tree)
        return not (tree is None or isinstance(tree, Tensor) or columns.is_column(tree))
    for item in tree.values() if type(tree) is dict else tree:
        if type(item) is not Tensor and _may_hold_lists(item, depth - 1):
            return True
    return False


def _may_be_parts(entries: list[Any], n_rows: int) -> bool:
    """Whether each of them has that many rows."""

    def has_rows(leaf: Any) -> bool:
        if leaf is None or isinstance(leaf, Tensor):
            return leaf is None or leaf.shape[:1] == (n_rows,)
        if columns.is_column(leaf):
            return columns.shape_of(leaf)[:1] == (n_rows,)
        return type(leaf) is list and (len(leaf) == n_rows or _may_be_parts(leaf, n_rows))

    return all(has_rows(leaf) for entry in entries for leaf in _outermost(entry))


def _are_plain_objects(entries: list[Any]) -> bool:
    """Whether nothing in them has rows of its own, so that the list can't be a container."""
    leaves = [x for x in streams.flatten(tuple(entries))[0] if x is not None]
    return bool(leaves) and not any(isinstance(x, Tensor) or objects.is_leaf(x) for x in leaves)


def _are_alike(entries: list[Any]) -> bool:
    """As rows usually are, and the columns of a batch often are not."""

    def kind(entry: Any) -> Any:
        if type(entry) is list and entry:
            return list, kind(entry[0])
        return type(entry), getattr(entry, "dtype", None), getattr(entry, "ndim", None)

    kinds = [kind(x) for x in entries if x is not None]
    return all(x == kinds[0] for x in kinds)


def _are_images(entries: list[Any]) -> bool:
    """Three colour images [3, height, width] that differ in size, or of which some are None."""
    shapes = [getattr(x, "shape", ()) for x in entries if x is not None]
    if len(entries) != 3 or any(len(shape) != 3 for shape in shapes):
        return False
    return (len(shapes) < 3 or any(x != shapes[0] for x in shapes)) and _are_alike(entries)
