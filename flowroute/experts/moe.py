"""`MoE`: a learned router over stacked experts."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from .._callables import may_work_in_place
from ..errors import FlowError, require_options, require_size, shape_or_kind
from ..interop.pytorch import autocast_dtype, children_of, first_dtype
from ..interop.wrappers import active_module
from ..routers import TopKRouter
from ..routers.options import (
    COEFFICIENTS,
    OPTIONS,
    has_option,
    is_ours,
    lacks_option,
    require_k,
    require_no_options,
)
from ..routing import keywords
from ..routing.choice import Routing, real_rows
from ..routing.routed import Keywords, call_part
from ..routing.switch import Switch
from .activations import Backend, Unary
from .grouped import GroupedMLP
from .stacked import NARROW, require_float

_FORWARDED = (*OPTIONS, "activation", "backend")
_FIXED = ("dim", "hidden", "n_experts", "zero_experts", "gated", "bias")
# A subclass may have attributes of its own under such everyday names as `scale` or `drop`.
_ALWAYS_THE_ROUTERS = ("k", *COEFFICIENTS, "bias_rate", "capacity_factor")

if TYPE_CHECKING:
    import typing_extensions

    Router = typing_extensions.TypeVar("Router", bound=Callable[..., Any], default=TopKRouter)
else:
    Router = TypeVar("Router")


class MoE(Switch, Generic[Router]):
    """A mixture-of-experts layer: a `Switch(TopKRouter, GroupedMLP, row_dims=-1)`.

    It maps `[..., dim]` to the same. A call may pass `valid`, a mask that is false for padding.
    The options of its router are also attributes of the layer, as in `moe.k = 1`.

    Args:
        dim, hidden, n_experts, activation, gated, bias, backend: As for `GroupedMLP`.
        k: How many experts the default router picks for each row. By default 2.
        router: Any router, in place of the default.
        shared: Shared experts, which run on every row and are added to the output. Pass their
            number, or a module. The module gets `valid` if its signature has that keyword.
        zero_experts: Further choices for the router, numbered from `n_experts`. They return the row
            as it came, and need no matrix product.
        **router_options: Further options of the default `TopKRouter`.

    >>> MoE(16, 32, n_experts=8, k=2, shared=1)(torch.randn(4, 10, 16)).shape
    torch.Size([4, 10, 16])
    """

    router: Router
    branches: GroupedMLP

    def __init__(
        self,
        dim: int,
        hidden: int,
        n_experts: int,
        k: int | None = None,
        *,
        router: Router | None = None,
        shared: int | nn.Module = 0,
        zero_experts: int = 0,
        activation: str | Unary = "silu",
        gated: bool = True,
        bias: bool = False,
        backend: Backend = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **router_options: Any,
    ) -> None:
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        kind: dict[str, Any] = {"activation": activation, "gated": gated, "bias": bias, **place}
        require_options(router_options, TopKRouter, via=MoE)
        require_float(dtype)  # before the router meets it
        n_choices = require_size(n_experts, "n_experts")
        n_choices += require_size(zero_experts, "zero_experts", at_least=0)
        chosen: Any = router
        if router is None:
            chosen = TopKRouter(dim, n_choices, 2 if k is None else k, **router_options, **place)
        else:
            require_no_options(router_options, TopKRouter)
            require_k(router, k)
        experts = GroupedMLP(
            dim, hidden, n_experts, zero_experts=zero_experts, backend=backend, **kind
        )
        super().__init__(chosen, experts, row_dims=-1)
        self.shared: nn.Module | None = None
        if isinstance(shared, nn.Module):
            self.shared = shared
        elif shared != 0:  # several experts that all get every row are one wider MLP
            width = hidden * require_size(shared, "shared")
            (self.shared,) = GroupedMLP(dim, width, 1, **kind).to_modules()
        self._check_nesting()

    def __setattr__(self, name: str, value: Any) -> None:
        part = self._part_with(name)
        if part is not None and (is_ours(self) or not isinstance(value, nn.Module)):
            vars(self).pop(name, None)
            return setattr(part, name, value)
        if name in OPTIONS and is_ours(self) and value:
            raise lacks_option(active_module(self.router), name)
        is_other_size = (
            name in _FIXED and is_ours(self) and value != getattr(self.branches, name, None)
        )
        if is_other_size or (name == "shared" and type(value) is int and is_ours(self)):
            raise FlowError(
                f"{name!r} decided which weights the layer has, and can't be assigned. Make a new "
                "MoE, or assign a module to its `branches` or `shared`."
            )
        return super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (part := self._part_with(name)) is None:
                raise
            return getattr(part, name)

    def _part_with(self, option: str) -> Any:
        if option not in _FORWARDED or not (option in _ALWAYS_THE_ROUTERS or is_ours(self)):
            return None
        part = active_module(children_of(self).get("router" if option in OPTIONS else "branches"))
        return part if has_option(part, option) else None

    def _run_branches(self, stream: Any, routing: Any, given: Keywords, is_plain: bool) -> Any:
        out: Tensor = super()._run_branches(stream, routing, given, is_plain)
        if self.shared is None:
            return out
        real, kwargs, n_rows = None, {}, math.prod(stream.shape[:-1])
        if isinstance(routing, Routing) and routing.valid is not None:
            real = real_rows(routing, tuple(stream.shape[:-1]))
            kwargs = {"valid": real} if keywords.names(self.shared, "valid") else {}
            stream = stream.masked_fill(~real[..., None], 0)
        elif may_work_in_place(self.shared):
            stream = stream.clone()
        if stream.dtype == torch.float32 and first_dtype(self._child("branches")) in NARROW:
            stream = _narrowed(stream, self.branches, self.shared)
        shared = call_part(self.shared, "`shared`", stream, kwargs, n_rows)
        if not isinstance(shared, Tensor) or shared.shape != out.shape:
            raise FlowError(
                f"`shared` returned {shape_or_kind(shared)}. Return a tensor of the input's shape, "
                f"{tuple(out.shape)}."
            )
        return out + (shared if real is None else shared.masked_fill(~real[..., None], 0))


def _narrowed(stream: Tensor, experts: nn.Module, shared: nn.Module) -> Tensor:
    """A shared expert of the routed experts' type gets a float32 input as they do."""
    dtype = first_dtype(experts)
    is_alike = first_dtype(shared) == dtype and autocast_dtype(stream.device.type) is None
    return stream.to(dtype) if is_alike else stream
