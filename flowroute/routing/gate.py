"""`Gate`: every branch runs, and the router's weights mix their outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._callables import may_work_in_place, require_callable
from ..errors import FlowError, shape_or_kind
from . import streams
from .branches import Branches, HasBranches, StackedBranches, branch_container
from .choice import Routing
from .dispatch import narrow_to
from .routed import Keywords, call_part
from .streams import cloned, cloned_among


class Gate(HasBranches):
    """Runs every branch on the whole stream, and mixes them by the router's weights [*rows, n].

    The router and each branch get the keywords that they accept.
    """

    control_flow = "gate"

    def __init__(self, router: Callable[..., Any], branches: Branches) -> None:
        super().__init__()
        require_callable(router, "The router")
        if isinstance(branches, StackedBranches):
            raise FlowError("A gate runs its branches one by one. Pass experts.to_modules().")
        self.router = router
        self.branches = branch_container(branches)
        self.check_nesting()

    def run_parts(self, stream: Any, keywords: Keywords) -> Any:
        router, keys = self.deciding_part(), self.branch_keys()
        (n_rows,), asked = streams.apparent_rows(stream), (stream, keywords.deciding)
        # Each part gets a copy, since one that works in place would change what the others see.
        if may_work_in_place(router):
            asked = cloned(stream), cloned_among(keywords.deciding, keywords.whole)
        weights = _checked(call_part(router, "the router", *asked, n_rows), len(keys))
        outputs = {
            key: call_part(branch, f"branch {key!r}", cloned(stream), keywords.whole, n_rows)
            for key, branch in zip(keys, self._parts(), strict=True)
        }
        return mix(outputs, weights)


def _checked(weights: Any, n_branches: int) -> Tensor:
    if isinstance(weights, Routing):
        raise FlowError(
            "The router chose branches, as a switch's does. Use .switch(), or a router that "
            "weighs them all, such as SoftmaxGate."
        )
    if not isinstance(weights, Tensor) or weights.shape[-1:] != (n_branches,):
        raise FlowError(
            f"The router returned {shape_or_kind(weights)}. Return weights of shape "
            f"[*rows, {n_branches}], one for each branch."
        )
    return weights


def mix(outputs: dict[Any, Any], weights: Tensor) -> Any:
    (first_key, first), rows = next(iter(outputs.items())), weights.shape[:-1]
    leaves, structure = streams.flatten(first)
    if not all(
        x is None or (isinstance(x, Tensor) and x.shape[: len(rows)] == rows) for x in leaves
    ):
        raise FlowError(
            f"The router's weights are for {streams.describe_rows(tuple(rows))}, but branch "
            f"{first_key!r} returned {_sketch(first)}. Return tensors that begin with those rows."
        )
    columns = []
    for key, output in outputs.items():
        others = streams.leaves_like(structure, output)
        if others is None or list(map(_sketch, others)) != list(map(_sketch, leaves)):
            raise FlowError(
                f"Branches {first_key!r} and {key!r} return outputs that differ in shape or "
                f"structure: {_sketch(first)} and {_sketch(output)}. Make them agree."
            )
        columns.append(others)
    mixed = [
        None if parts[0] is None else _mix(parts, weights) for parts in zip(*columns, strict=True)
    ]
    return streams.unflatten(mixed, structure)


def _mix(parts: tuple[Tensor, ...], weights: Tensor) -> Tensor:
    spread = (..., *[None] * (parts[0].ndim - weights.ndim + 1))
    shares = weights.to(parts[0].device).unbind(-1)
    total, dtype = parts[0] * shares[0][spread], parts[0].dtype
    for part, share in zip(parts[1:], shares[1:], strict=True):
        total, dtype = total + part * share[spread], torch.promote_types(dtype, part.dtype)
    return narrow_to(total, dtype)


def _sketch(output: Any) -> Any:
    return streams.map_tensors(lambda x: list(x.shape), output)
