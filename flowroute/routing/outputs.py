"""What the branches return: checking that it fits together, and joining it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import FlowError, count_of, kind_of
from .choice import Key
from .dispatch import Plan, combine, narrow_to, scale
from .streams import flatten, is_flat_tuple, leaves_like, map_tensors, path_to, unflatten

_COMBINE_FALSE = "Make them agree, or pass combine=False to get each branch's output apart."


def check_rows(output: Any, n_rows: int, key: Key) -> None:
    """Refuse an output that does not have one row for each row that its branch got."""
    if isinstance(output, Tensor) and output.ndim and output.size(0) == n_rows:
        return
    fault = row_fault(output, n_rows)
    if fault:
        raise FlowError(
            f"Branch {key!r} got {count_of(n_rows, 'row')} and returned {fault}. A branch must "
            "return tensors with one row for each row that it gets, alone or in a tuple, list or "
            "dict."
        )


def row_fault(output: Any, n_rows: int) -> str | None:
    """What `output` has in place of tensors with that many rows, or None."""
    leaves = output if is_flat_tuple(output) else flatten(output)[0]
    if all(leaf is None for leaf in leaves):
        return "no tensor"
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            if leaf.ndim and leaf.size(0) == n_rows:
                continue
            found = count_of(leaf.size(0), "row") if leaf.ndim else "a scalar"
            found += f" (shape {tuple(leaf.shape)})"
        elif leaf is None:
            continue
        else:
            found = kind_of(leaf)
        path = path_to(output, position)
        return f"{found} at output{path}" if path else found
    return None


def weigh(output: Any, weight: Tensor | None) -> Any:
    """One branch's output, with each row times its weight."""
    if weight is None:
        return output
    return map_tensors(lambda x: narrow_to(scale(x, weight), x.dtype), output)


def join(outputs: Mapping[Key, Any], plan: Plan, weight: Tensor | None) -> Any:
    """The outputs of the branches that ran, in order, as one stream in the rows' order."""
    parts = list(outputs.values())
    if _are_like_tensors(parts):
        return combine(parts, plan, weight)
    (first_key, first), *others = outputs.items()
    leaves, structure = flatten(first)
    columns = [[leaf] for leaf in leaves]
    for key, output in others:
        other_leaves = leaves_like(structure, output)
        if other_leaves is None or not all(map(_fit, leaves, other_leaves)):
            raise FlowError(
                f"Branches {first_key!r} and {key!r} return outputs that differ in shape, "
                f"structure or device: {difference(first, output)}. {_COMBINE_FALSE}"
            )
        for column, leaf in zip(columns, other_leaves, strict=True):
            column.append(leaf)
    joined = [None if column[0] is None else combine(column, plan, weight) for column in columns]
    return unflatten(joined, structure)


def difference(a: Any, b: Any) -> str | None:
    """Both outputs in outline, if they differ in more than their rows and their types."""
    leaves, structure = flatten(a)
    others = leaves_like(structure, b)
    fits = others is not None and all(map(_fit, leaves, others))
    return None if fits else f"{_sketch(a)} and {_sketch(b)}"


def _are_like_tensors(parts: list[Any]) -> bool:
    """Whether all are tensors that differ in nothing but their rows and their type."""
    first = parts[0]
    if not isinstance(first, Tensor):
        return False
    features, device = first.shape[1:], first.device
    for part in parts[1:]:
        if not isinstance(part, Tensor) or part.shape[1:] != features or part.device != device:
            return False
    return True


def _fit(leaf: Any, other: Any) -> bool:
    return (leaf is None and other is None) or _are_like_tensors([leaf, other])


class _Outline:
    """Stands for a tensor in the `repr` of a container."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __repr__(self) -> str:
        sizes = ", ".join(["rows", *map(str, self.tensor.shape[1:])])
        return f"Tensor[{sizes}]" + ("" if self.tensor.is_cpu else f" on {self.tensor.device}")


def _sketch(output: Any) -> str:
    return repr(map_tensors(_Outline, output))
