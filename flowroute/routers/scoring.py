"""What the learned routers share: a linear score, padding, the weights of a choice, and a loss."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._callables import only_reads
from .._modules import like_linear_
from ..errors import FlowError, kind_of, require_size
from ..interop.pytorch import (
    is_any_autocast_on,
    is_dtensor,
    is_func_transformed,
    require_on_device,
    shallow_copy,
    without_autocast,
)
from ..interop.transformers import FillsMissing
from ..routing.choice import Routing
from ..routing.router_traits import PASS_A_ROUTER, BranchChange, Losses, RouterTraits
from . import unapplied
from .balancing import balance_loss
from .options import HasOptions

_NOT_A_MASK = (
    "`valid` holds other numbers than 0 and 1. Pass a mask that is true for real rows: for an "
    "additive mask, that is `mask == 0`."
)


def keep_in_float32(module: nn.Module, name: str, before: Tensor | None = None) -> None:
    """For a buffer whose steps bfloat16 would round away. `before` is what it was until a `.to`.

    Call it before a step too: accelerate's loaders cast buffers without telling the module.
    """
    now = getattr(module, name)
    if now is not None and now.dtype != torch.float32:
        with torch.inference_mode(False):  # or no later step could change it
            kept = now if before is None or before.is_meta else before
            setattr(module, name, kept.to(now.device, torch.float32))


class LinearScorer(HasOptions, FillsMissing, RouterTraits):
    """Logits from one weight [n_branches, dim], in float32 or wider: in bfloat16, they tie.

    A hook on the weight stops a run that never applies an option: see `unapplied.py`.
    """

    _per_branch: tuple[str, ...] = ("weight",)  # the tensors that `for_branches` resizes
    _unasked: tuple[str, ...] = ()  # options whose value is the library's, and not the user's
    _was_recorded = False

    def __init__(
        self,
        dim: int,
        n_branches: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._progress = unapplied.Progress()
        self.dim, self.n_branches = require_size(dim, "dim"), require_size(n_branches, "n_branches")
        self.weight = nn.Parameter(torch.empty(n_branches, dim, device=device, dtype=dtype))
        LinearScorer.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Draw the weight from the distribution that `nn.Linear` uses."""
        like_linear_(self.weight, self.dim)
        self._progress.restart()

    def forward(self, stream: Tensor) -> Tensor:
        return self._logits(stream)

    def _logits(self, stream: Tensor) -> Tensor:
        weight: Any = self._parameters.get("weight")
        weight = unapplied.watched_weight(self) if weight is None else weight
        if not stream.dtype == weight.dtype == torch.float32:
            dtype = self._wide(stream, weight)
            stream, weight = stream.to(dtype), weight.to(dtype)
        if not is_any_autocast_on():
            return functional.linear(stream, weight)
        with without_autocast(stream.device.type):
            return functional.linear(stream, weight)

    def _wide(self, *tensors: Tensor) -> torch.dtype:
        return torch.float64 if torch.float64 in [x.dtype for x in tensors] else torch.float32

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
        router._progress = unapplied.Progress(self._progress.applied)
        unapplied.watch(router)
        router._require_fit("k", getattr(router, "k", 1))
        return router

    def _require_fit(self, name: str, value: Any) -> None:
        if name in ("k", "max_k") and value > self.n_branches:
            raise FlowError(f"k is {value}, but there are {self.n_branches} branches. Lower k.")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in unapplied.OPTIONS:
            self._unasked = tuple(option for option in self._unasked if option != name)
        if name in unapplied.OPTIONS or name == "weight":  # FSDP assigns the one it has gathered
            unapplied.watch(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        unapplied.watch(self)  # `to_empty` makes another parameter
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._progress.restart()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_progress": sorted(self._progress.applied)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        progress = unapplied.Progress(state.get("_progress", ()))
        super().__setstate__(
            {"_unasked": unapplied.usual_in(state)} | state | {"_progress": progress}
        )
        unapplied.watch(self)

    def follows_load_under_adapter(self) -> bool:
        return "bias_rate" not in self._unasked  # else the base model stays as it was loaded

    def note_applied(self, *options: str) -> None:
        self._progress.applied = self._progress.applied | frozenset(options)

    def note_recorded(self) -> None:
        vars(self)["_was_recorded"] = True

    def note_idle(self) -> None:
        self._progress.restart()

    def watch_losses(self, losses: Losses) -> Losses:
        return unapplied.watch_losses(self, losses)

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
    if valid is not None:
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


class LearnedRouter(LinearScorer):
    """A subclass picks the slots in `_choose`, and may override `weigh` and `losses`."""

    balance_coef: float
    learns_from_output = True
    _has_budget = False

    def __init__(self, dim: int, n_branches: int, balance_coef: float | None, **place: Any) -> None:
        super().__init__(dim, n_branches, **place)
        unapplied.set_coefficient(self, "balance_coef", balance_coef)

    @only_reads
    def forward(self, stream: Tensor, valid: Tensor | None = None) -> Routing:  # type: ignore[override]
        """`valid` [*rows] is false for padding, which is not run and counts nowhere."""
        stream, valid = without_padding(stream, valid, self.dim)
        logits = self._logits(stream)
        if self._has_budget:
            logits = logits + self.budget_bias  # type: ignore[operator]
        routing = self._choose(logits, valid)
        if torch.compiler.is_compiling():
            return dataclasses.replace(routing, weight=self.weigh(routing), _routers=(self,))
        vars(routing).update(weight=self.weigh(routing), _routers=(self,))  # nobody else has it yet
        return routing

    def _choose(self, logits: Tensor, valid: Tensor | None) -> Routing:
        raise NotImplementedError

    def weigh(self, routing: Routing) -> Tensor:
        """The weights of `routing.index` under `routing.scores`. `replay` asks for them too."""
        return chosen_scores(routing)

    def losses(self, routing: Routing) -> Losses:
        """`{name: (value, coefficient)}` for one call. A record asks for them when it is read."""
        if routing.scores is None:  # someone else made this choice, and passed it to Switch.run
            return {}
        return self.watch_losses(self._losses(routing))

    def _losses(self, routing: Routing) -> Losses:
        assert routing.scores is not None
        return {"balance": (balance_loss(routing, routing.scores), self.balance_coef)}
