"""`Gate`: every branch runs, and the router's weights mix their outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import as_module, may_work_in_place, only_reads, require_callable
from ..errors import FlowError, shape_or_kind
from ..interop.pytorch import is_any_autocast_on
from . import columns, keywords, streams
from .branches import Branches, HasBranches, StackedBranches, branch_container, check_name
from .choice import Routing, as_tensor
from .dispatch import narrow_to
from .routed import Keywords, call_part
from .streams import cloned, cloned_among


class Gate(HasBranches):
    """Runs every branch on the whole stream, and mixes them by the router's weights [*rows, n].

    The router and each branch get the keywords that they accept. Several routers in a dict share
    one run of the branches, and the result is a dict of their mixes.
    """

    _control_flow = "gate"

    def __init__(self, router: Callable[..., Any] | Mapping[str, Any], branches: Branches) -> None:
        super().__init__()
        if isinstance(router, (Mapping, nn.ModuleDict)):
            router = Routers(router)
        require_callable(router, "The router")
        if isinstance(branches, StackedBranches):
            raise FlowError("A gate runs its branches one by one. Pass experts.to_modules().")
        self.router = router
        self.branches = branch_container(branches)
        self._check_nesting()

    def _run_parts(self, stream: Any, keywords: Keywords) -> Any:
        router, keys = self._deciding_part(), self._branch_keys()
        (n_rows,) = streams.apparent_rows(stream)
        weights = _ask(router, "the router", stream, keywords.deciding, keywords.whole)
        is_several = isinstance(weights, dict)
        if is_several:
            weights = {name: _checked(x, len(keys), stream) for name, x in weights.items()}
        else:
            weights = _checked(weights, len(keys), stream)
        outputs = {
            key: call_part(branch, f"branch {key!r}", cloned(stream), keywords.whole, n_rows)
            for key, branch in zip(keys, self._parts(), strict=True)
        }
        return _mix_each(outputs, weights) if is_several else mix(outputs, weights)


class Routers(nn.Module):
    """A gate's routers by name. It returns their weights in a dict."""

    def __init__(self, routers: Mapping[str, Any] | nn.ModuleDict) -> None:
        super().__init__()
        if not routers:
            raise FlowError("The dict of routers is empty. Pass one for each task.")
        for name, router in routers.items():
            check_name(name, self, "router")
            self.add_module(name, as_module(router, f"Router {name!r}"))

    @only_reads
    def forward(self, stream: Any, **kwargs: Any) -> dict[str, Any]:
        routers = self._modules.items()
        return {name: _ask(x, f"router {name!r}", stream, kwargs, kwargs) for name, x in routers}

    def _accepts(self, keyword: str) -> bool:
        return any(keywords.takes(router, keyword) for router in self.children())


def _ask(router: Any, role: str, stream: Any, kwargs: dict[str, Any], shared: Any) -> Any:
    """Each part gets a copy, since one that works in place would change what the others see."""
    if may_work_in_place(router):
        stream, kwargs = cloned(stream), cloned_among(kwargs, shared)
    return call_part(router, role, stream, kwargs, streams.apparent_rows(stream)[0])


def _mix_each(outputs: dict[Any, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Where it can, in one product that reads each output once."""
    parts, shares = list(outputs.values()), list(weights.values())
    first, rows = parts[0], shares[0].shape[:-1]
    if not (
        all(isinstance(x, Tensor) and x.shape == first.shape for x in parts)
        and all(x.shape[:-1] == rows == first.shape[: len(rows)] for x in shares)
        and len({(x.dtype, x.device) for x in (*parts, *shares)}) == 1
        and first.is_floating_point()
        and not is_any_autocast_on()
    ):
        return {name: mix(outputs, x) for name, x in weights.items()}
    stacked = torch.stack(parts, len(rows))[..., None].flatten(len(rows) + 1)  # [*rows, n, size]
    mixed = torch.stack(shares, -2) @ stacked  # [*rows, routers, size]
    return {
        k: x.reshape(first.shape).clone() for k, x in zip(weights, mixed.unbind(-2), strict=True)
    }


def _checked(weights: Any, n_branches: int, stream: Any) -> Tensor:
    if not isinstance(weights, Tensor):
        weights = as_tensor(weights, stream, floats=_widest_float(stream))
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


def _widest_float(stream: Any) -> torch.dtype:
    """Python's and NumPy's floats are float64, which would widen every product."""
    is_double = any(x.dtype == torch.float64 for x in streams.tensors_in(stream))
    return torch.float64 if is_double else torch.float32


def mix(outputs: dict[Any, Any], weights: Tensor) -> Any:
    (first_key, first), rows = next(iter(outputs.items())), tuple(weights.shape[:-1])
    leaves, structure = streams.flatten(first)
    shapes = list(map(_shape, leaves))
    for leaf, shape in zip(leaves, shapes, strict=True):
        if leaf is not None and (shape is None or shape[: len(rows)] != rows):
            raise FlowError(
                f"The router's weights are for {streams.describe_rows(rows)}, but branch "
                f"{first_key!r} returned {_sketch(first)}. Return tensors that begin with those "
                "rows."
            )
    by_branch = []
    for key, output in outputs.items():
        others = streams.leaves_like(structure, output)
        if others is None or not all(map(_are_alike, leaves, others)):
            raise FlowError(
                f"Branches {first_key!r} and {key!r} return outputs that differ in shape or "
                f"structure: {_sketch(first)} and {_sketch(output)}. Make them agree."
            )
        by_branch.append(others)
    mixed: list[Any] = []
    for parts in zip(*by_branch, strict=True):
        if isinstance(parts[0], Tensor):
            mixed.append(_mix(parts, weights))
        else:
            mixed.append(None if parts[0] is None else columns.agreed(parts))
    return streams.unflatten(mixed, structure)


def _shape(leaf: Any) -> streams.Shape | None:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)
    return columns.shape_of(leaf) if leaf is not None and columns.is_column(leaf) else None


def _are_alike(leaf: Any, other: Any) -> bool:
    if isinstance(leaf, Tensor):
        return isinstance(other, Tensor) and leaf.shape == other.shape
    return other is None if leaf is None else columns.fit(leaf, other)


def _mix(parts: tuple[Tensor, ...], weights: Tensor) -> Tensor:
    spread = (..., *[None] * (parts[0].ndim - weights.ndim + 1))
    shares = weights.to(parts[0].device).unbind(-1)
    total, dtype = parts[0] * shares[0][spread], parts[0].dtype
    for part, share in zip(parts[1:], shares[1:], strict=True):
        total, dtype = total + part * share[spread], torch.promote_types(dtype, part.dtype)
    return narrow_to(total, dtype)


def _sketch(output: Any) -> str:
    return streams.outline(output, lambda x: repr(x if (s := _shape(x)) is None else list(s)))
