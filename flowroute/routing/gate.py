"""`Gate`: the dense twin of a switch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._callables import may_work_in_place, require_callable
from .._frames import compiled_by_structure
from .._torch import children_of
from ..errors import FlowError, shape_or_kind
from . import keywords, options, parts, streams
from .branch_order import HasBranches
from .choice import Routing
from .dispatch import narrow_to
from .stacked import StackedBranches
from .streams import cloned, cloned_among


class Gate(HasBranches):
    """Runs every branch on the whole stream, and mixes them by the router's weights [*rows, n].

    The router and each branch get the keywords that they accept.
    """

    def __init__(self, router: Callable[..., Any], branches: options.Branches) -> None:
        super().__init__()
        require_callable(router, "The router")
        if isinstance(branches, StackedBranches):
            raise FlowError("A gate runs its branches one by one. Pass experts.to_modules().")
        self.router = router
        self.branches = options.branch_container(branches)

    @compiled_by_structure
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        for name in kwargs:
            if not self._accepts(name):
                raise FlowError(
                    f"Neither the router nor a branch gets the keyword {name!r}. Check its "
                    "spelling, or add it to the signature of one of them."
                )
        keys, branches = options.keys_of(self.branches), children_of(self.branches).values()
        (n_rows,), own = streams.apparent_rows(stream), (stream, kwargs)
        # Each gets a copy, since one that works in place would change what the others see.
        if may_work_in_place(self.router):
            own = cloned(stream), cloned_among(kwargs, kwargs)
        weights = _checked(parts.call(self.router, "the router", *own, n_rows), len(keys))
        outputs = {
            key: parts.call(branch, f"branch {key!r}", cloned(stream), kwargs, n_rows)
            for key, branch in zip(keys, branches, strict=True)
        }
        return mix(outputs, weights)

    def _accepts(self, keyword: str) -> bool:
        takers = [self.router, *children_of(self.branches).values()]
        return any(keywords.takes(part, keyword) for part in takers)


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
