"""The mixture that `upcycle` makes of one MLP, and why it starts as the same function.

Whole copies are equal, so any weights that sum to 1 give the MLP's output. With `split`, expert
`copy * split + piece` has one piece of the hidden units, and its output is multiplied by `split`.
A copy's pieces start with one row of the router, so they are chosen together and weighted alike.
A shared expert starts with zeros in its last layer.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import as_module
from ..errors import FlowError, first_line, kind_of, require_options, require_size
from ..experts.grouped import GroupedMLP
from ..experts.mlps import linear_like
from ..experts.moe import MoE
from ..experts.stacked import stacks_of
from ..interop.pytorch import without_autocast
from ..routers import TopKRouter
from ..routers.options import require_k, require_no_options
from ..routers.scoring import LinearScorer
from ..routing.switch import Switch
from ..trials.probing import on_the_cpu, widths_of
from ..trials.running import OwnGenerator, run_copy
from .grouping import stacked

_TRIAL_ROWS = 128


@dataclass(frozen=True)
class MixtureOptions:
    """The arguments of `upcycle` that say what mixture to make. It refuses bad ones at once."""

    n_copies: int
    k: int | None
    router: Callable[[int, int], Any] | None
    shared: int
    split: int
    options: dict[str, Any]

    def __post_init__(self) -> None:
        require_options(self.options, TopKRouter)
        require_size(self.n_copies, "n_experts", at_least=2)
        require_size(self.shared, "shared", at_least=0)
        require_size(self.split, "split")
        if self.k is not None and require_size(self.k, "k") > self.n_copies:
            raise FlowError(f"k is {self.k}, but n_experts is {self.n_copies}. Lower k.")
        if self.router is None:
            with on_the_cpu(gradients=False), OwnGenerator():
                trial = self._default_router(16, self.options | {"device": "cpu"})
            if self.split > 1 or self.options:  # a capacity is asked for, and acts only in training
                modes = (False, True) if self.split > 1 else (False,)
                _require_same_function(trial, 16, self.n_copies, self.split, modes)
        elif isinstance(self.router, nn.Module) or not callable(self.router):
            raise FlowError(
                f"`router` is {kind_of(self.router)}, but each mixture needs its own. Pass a "
                "function that makes one: lambda dim, n_experts: TopKRouter(dim, n_experts, k=2)."
            )
        else:
            require_no_options(self.options, TopKRouter)

    def mixture(self, mlp: nn.Module, width: int | None = None) -> Switch:
        """Without a `width`, `mlp` is an ordinary MLP of ours, which may be cut and stacked."""
        if width is not None and self.split > 1:
            raise FlowError(
                "It does more than its linear layers and their activation, so it can't be cut into "
                "narrower experts. Leave out `split`, or leave this MLP out with `where`."
            )
        weight = next(next(x for x in mlp.modules() if widths_of(x)).parameters())
        place: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
        dim = width or weight.shape[1]
        if self.router is None:
            router = self._default_router(dim, place | self.options)
        else:
            router = self._own_router(self.router, dim, place)
        copies = (_pieces(mlp, self.split) if self.split > 1 else [mlp]) * self.n_copies
        experts = stacked(copies) if width is None else None
        layer: Switch
        if experts is not None:
            layer = MoE(experts.dim, experts.hidden, len(experts), router=router, device="meta")
            layer.branches = experts.train(mlp.training)
            if self.shared:
                layer.shared = _silent_expert(experts, self.shared).train(mlp.training)
        elif self.shared:
            raise FlowError(
                "It changes the width, holds a dropout or does something else to its rows, so its "
                "copies can't be stacked in a MoE, which alone has shared experts. Leave out "
                "`shared`, set that dropout to 0, or leave this MLP out with `where`."
            )
        else:
            layer = Switch(router, [_copy_of(x) for x in copies], row_dims=-1)
        layer.training = layer.branches.training = mlp.training
        if isinstance(router, nn.Module):
            router.train(mlp.training)
        return layer

    def _default_router(self, dim: int, options: dict[str, Any]) -> Any:
        k = (2 if self.k is None else self.k) * self.split
        # A lone weight of p / p.detach() is 1, and still has a gradient.
        options = {"normalize": "detach" if k == 1 else True} | options
        router = TopKRouter(dim, self.n_copies * self.split, k, **options)
        _tie_pieces(router, self.split)
        return router

    def _own_router(self, make: Callable[[int, int], Any], dim: int, place: dict[str, Any]) -> Any:
        with torch.device("cpu"):  # so that it can be tried, even for a model on the meta device
            router = make(dim, self.n_copies * self.split)
        if not callable(router):
            raise FlowError(f"`router` returned {kind_of(router)}. Have it return a router.")
        require_k(router, self.k, self.split)
        if isinstance(router, LinearScorer):
            _tie_pieces(router, self.split)
        _require_same_function(router, dim, self.n_copies, self.split)
        return router.to(**place) if isinstance(router, nn.Module) else router


@torch.no_grad()
def _tie_pieces(router: LinearScorer, split: int) -> None:
    if split > 1 and router.n_branches % split == 0:  # the trial refuses another size
        router.weight.copy_(router.weight[::split].repeat_interleave(split, 0))


def _require_same_function(
    router: Any, dim: int, n_copies: int, split: int, modes: tuple[bool, ...] = (False, True)
) -> None:
    """Try the router on experts that return which piece they are: each piece needs 1 / split."""
    if split > 1 and isinstance(router, TopKRouter) and router.noise:
        raise FlowError(
            "The router's noise would part the pieces of a copy, and change the model's function. "
            "With `split`, use `jitter`, or set the router's `noise` later."
        )
    weights = as_module(router, "The router").parameters()
    like = next((x for x in weights if x.is_floating_point()), torch.empty(0, device="cpu"))
    if like.is_meta:
        raise FlowError(
            "The router is on the meta device, where it can't be tried. Leave out its `device`: "
            "it is moved to its MLP's."
        )
    marks = [functools.partial(_mark, piece, split) for piece in range(split)]
    switch = Switch(router, marks * n_copies, row_dims=-1, idle="skip")
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2, _TRIAL_ROWS // 2, dim, generator=generator, device="cpu").to(like)
    for training in modes:
        for x in (rows, rows[:1, :1].expand_as(rows)):  # equal rows fill any capacity
            try:
                with without_autocast(x.device.type):
                    sums = run_copy(switch, ((x,), {}), training=training) * split
            except Exception as error:
                raise FlowError(
                    f"The router does not run on rows of width {dim} and {n_copies * split} "
                    f"experts: {first_line(error)}. Pass one that needs nothing but the rows."
                ) from error
            errors = (sums - 1).abs().amax(-1)
            tolerance = max(1e-4, 2 * torch.finfo(like.dtype).eps)
            if (~(errors <= tolerance)).sum() > (split > 1):  # one row may tie by chance
                raise _changes_the_function(sums, split, training)


def _mark(piece: int, split: int, rows: Tensor) -> Tensor:
    return torch.eye(split, dtype=torch.float32, device=rows.device)[piece].repeat(len(rows), 1)


def _changes_the_function(sums: Tensor, split: int, training: bool) -> FlowError:
    totals, when = sums.mean(-1).flatten(), " in training" * training
    worst = float(totals[(totals - 1).abs().argmax()])
    if split > 1 and abs(worst - 1) < 1e-2:
        return FlowError(
            f"The router does not give the {split} pieces of a copy equal weights{when}, so the "
            f"model's function would change. Use a TopKRouter whose k is a multiple of {split}, "
            "and whose groups, if it has any, hold whole copies."
        )
    return FlowError(
        f"The router's weights for a row sum to {worst:.4g}{when}, so the model's function would "
        "change. Use a router whose weights sum to 1, such as a TopKRouter with normalize=True, "
        "or 'detach' if k is 1. Set any scale or capacity afterwards."
    )


@torch.no_grad()
def _pieces(mlp: nn.Module, split: int) -> list[nn.Module]:
    """MLPs of the same form, each with a part of the hidden units. Their mean is `mlp`."""
    *ups, down = _linears(mlp)
    if down.in_features % split:
        raise FlowError(
            f"Its {down.in_features} hidden units don't split into {split} equal experts. Choose a "
            "`split` that divides them."
        )
    size, pieces = down.in_features // split, []
    for start in range(0, down.in_features, size):
        units = slice(start, start + size)
        narrow = {
            id(up): linear_like(up, up.weight[units], None if up.bias is None else up.bias[units])
            for up in ups
        }
        narrow[id(down)] = linear_like(down, down.weight[:, units] * split, down.bias)
        pieces.append(copy.deepcopy(mlp, narrow))
    if _is_active_at_zero(mlp):
        _agree_at_zero(pieces)
    return pieces


def _is_active_at_zero(mlp: nn.Module) -> bool:
    """Whether a row of zeros may reach the hidden units, whatever the weights are."""
    *ups, _ = _linears(mlp)
    if any(up.bias is not None for up in ups):
        return True
    with on_the_cpu(gradients=False):
        return isinstance(mlp, nn.Sequential) and bool(mlp[1](torch.zeros(1, 1)).any())


def _agree_at_zero(pieces: list[nn.Module]) -> None:
    """A row of zeros ties all experts, and gets any of them. So share out the last bias to suit."""
    weight = _linears(pieces[0])[0].weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    zeros = weight.new_zeros(1, weight.shape[1], dtype=wide)
    with without_autocast(weight.device.type):
        outputs = torch.cat([copy.deepcopy(x).eval().to(wide)(zeros) for x in pieces])
    for piece, shift in zip(pieces, outputs.mean(0) - outputs, strict=True):
        down = _linears(piece)[-1]
        like, bias = (down.weight, shift) if down.bias is None else (down.bias, down.bias + shift)
        down.bias = nn.Parameter(bias.to(like.dtype, copy=True), like.requires_grad)


def _linears(mlp: nn.Module) -> list[Any]:
    """The gate if there is one, then up, then down."""
    return [x for x in mlp.modules() if isinstance(x, nn.Linear)]


def _copy_of(mlp: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(mlp)
    except TypeError as error:  # it holds a lock or an open file, say
        raise FlowError(
            f"It can't be copied: {first_line(error)}. Take that attribute out of it, or leave "
            "this MLP out with `where`."
        ) from error


@torch.no_grad()
def _silent_expert(experts: GroupedMLP, count: int) -> nn.Module:
    """What `MoE(shared=count)` makes, with an output of zero. Its random units all differ."""
    has_bias = any(name.endswith("_bias") for name in stacks_of(experts))
    like = stacks_of(experts)["down_proj"]
    (shared,) = GroupedMLP(
        experts.dim,
        experts.hidden * count,
        1,
        activation=experts.activation,
        gated=experts.gated,
        bias=has_bias,
        device=like.device,
        dtype=like.dtype,
    ).to_modules()
    for parameter in _linears(shared)[-1].parameters():
        parameter.zero_()
    return shared
