"""What the learned routers share: a linear score, padding, and the weights of a choice."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from .._modules import like_linear_
from ..errors import FlowError, kind_of, require_size
from ..interop.pytorch import (
    is_dtensor,
    is_func_transformed,
    require_on_device,
    shallow_copy,
    without_autocast,
)
from ..interop.transformers import ResetsMissing
from ..routing.choice import Routing
from ..routing.router_traits import PASS_A_ROUTER, BranchChange, RouterTraits
from .options import HasOptions

_NOT_A_MASK = (
    "`valid` holds other numbers than 0 and 1. Pass a mask that is true for real rows: for an "
    "additive mask, that is `mask == 0`."
)


class Float32Buffers(nn.Module):
    """Some buffers move with `.to` but stay float32, as bfloat16 would round their steps away."""

    _in_float32: tuple[str, ...]

    def _reset_buffers(self) -> None:
        for buffer in self._float_buffers().values():
            buffer.zero_()

    def _float_buffers(self) -> dict[str, Tensor]:
        return {name: x for name in self._in_float32 if (x := getattr(self, name)) is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self._float_buffers()
        super()._apply(fn, recurse)
        for name, after in self._float_buffers().items():
            if after.dtype != torch.float32:
                kept = after if before[name].is_meta else before[name]
                setattr(self, name, kept.to(after.device, torch.float32))
        if any(x.is_meta and not getattr(self, name).is_meta for name, x in before.items()):
            self._reset_buffers()  # a user's own initialiser knows only of the parameters
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._widen_buffers()  # assign=True takes the stored type

    def _widen_buffers(self) -> None:
        """Call it before a step: accelerate's loaders cast buffers without telling the module."""
        for name, buffer in self._float_buffers().items():
            if buffer.dtype != torch.float32:
                with torch.inference_mode(False):  # or no later step could change it
                    setattr(self, name, buffer.float())


class LinearScorer(HasOptions, ResetsMissing, RouterTraits):
    """Logits from one weight [n_branches, dim], in float32 or wider: in bfloat16, they tie."""

    _per_branch: tuple[str, ...] = ("weight",)  # the tensors that `for_branches` resizes

    def __init__(
        self,
        dim: int,
        n_branches: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.n_branches = require_size(dim, "dim"), require_size(n_branches, "n_branches")
        self.weight = nn.Parameter(torch.empty(n_branches, dim, device=device, dtype=dtype))
        LinearScorer.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draw the weight from the distribution that `nn.Linear` uses."""
        like_linear_(self.weight, self.dim)

    def forward(self, stream: Tensor) -> Tensor:
        return self._logits(stream)

    def _logits(self, stream: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if not stream.dtype == weight.dtype == torch.float32:
            dtype = self._wide(stream)
            stream, weight = stream.to(dtype), weight.to(dtype)
        with without_autocast(stream.device.type):
            return functional.linear(stream, weight)

    def _has_adapter(self) -> bool:
        """peft adds its adapter to the frozen weight for one call, and keeps the factors itself."""
        if not parametrize.is_parametrized(self, "weight") or is_func_transformed():
            return False
        return self.weight.requires_grad and not any(x.requires_grad for x in self.parameters())

    def _wide(self, stream: Tensor) -> torch.dtype:
        return (
            torch.float64 if torch.float64 in (stream.dtype, self.weight.dtype) else torch.float32
        )

    def for_branches(self, change: BranchChange) -> Self:
        if self.n_branches != len(change.keys) or not is_plain(self, self._per_branch):
            raise FlowError(
                f"Its {type(self).__name__} has other weights than one row for each branch, so it "
                f"can't follow. {PASS_A_ROUTER}"
            )
        router = shallow_copy(self)
        router.n_branches += -len(change.removed) if change.removed else 1
        weight = resized(self.weight.detach(), change)
        if not change.removed:
            like_linear_(weight[-1], self.dim)
        router.weight = nn.Parameter(weight, self.weight.requires_grad)
        router._require_fit("k", getattr(router, "k", 1))
        return router

    def _require_fit(self, name: str, value: Any) -> None:
        if name in ("k", "max_k") and value > self.n_branches:
            raise FlowError(f"k is {value}, but there are {self.n_branches} branches. Lower k.")

    def extra_repr(self) -> str:
        return f"dim={self.dim}, n_branches={self.n_branches}"


def without_padding(stream: Tensor, valid: Tensor | None, dim: int) -> tuple[Tensor, Tensor | None]:
    """The checked stream with zeros for its padding, which may hold NaN, and the bool mask."""
    if not isinstance(stream, Tensor):
        raise FlowError(
            f"A learned router scores one tensor, but the stream is {kind_of(stream)}. Pass "
            "the other tensors as `per_row` keywords, or override Switch.route to pick one."
        )
    if stream.ndim == 0 or stream.shape[-1] != dim or not stream.is_floating_point():
        raise FlowError(
            f"The router needs floats of shape [*rows, {dim}], but the stream is "
            f"{stream.dtype} of shape {tuple(stream.shape)}. Route features, and set `dim` to "
            "their width."
        )
    valid = checked_mask(valid, tuple(stream.shape[:-1]), stream.device)
    return stream if valid is None else stream.masked_fill(~valid[..., None], 0), valid


def is_plain(router: nn.Module, known: tuple[str, ...]) -> bool:
    """Whether it has no tensors but the `known` ones, as a subclass or a wrapper might add."""
    tensors = [*router.named_parameters(), *router.named_buffers()]
    return all(name in known and not is_dtensor(tensor) for name, tensor in tensors)


def resized(rows: Tensor, change: BranchChange) -> Tensor:
    """[n_branches, ...] without the rows of removed branches, or with zeros for a new one."""
    if not change.removed:
        return torch.cat([rows, torch.zeros_like(rows[:1])])
    return rows[change.kept()]


def checked_mask(
    valid: Tensor | None, rows: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if valid is None:
        return None
    if not isinstance(valid, Tensor) or valid.is_floating_point() or tuple(valid.shape) != rows:
        found = kind_of(valid)
        if isinstance(valid, Tensor):
            found = f"{valid.dtype} of shape {tuple(valid.shape)}"
        raise FlowError(
            f"`valid` is {found}. Pass a bool or integer mask of shape {rows}, true for real rows."
        )
    if valid.dtype != torch.bool and not is_func_transformed():  # vmap can neither read nor assert
        require_on_device(((valid == 0) | (valid == 1)).all(), _NOT_A_MASK)
    return valid.to(device, torch.bool)


def per_slot(valid: Tensor | None, index: Tensor) -> Tensor | None:
    """A mask [*rows] -> [*rows, k]."""
    return None if valid is None else valid[..., None].expand(index.shape)


def chosen_scores(routing: Routing) -> Tensor:
    """Each slot's score."""
    assert routing.scores is not None
    return routing.scores.gather(-1, routing.index)
