"""Stopping a run that trains a router but never applies the loss or the bias that it asked for.

A router can't see the optimizer. It sees its weight, after each backward pass: if that has moved
since the last one, a step was taken. A hook on the weight also works under `torch.compile`, and is
not called by `autograd.grad`, which is what gradient checks use.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import FlowError
from ..interop.pytorch import after_gradient, is_capturing, is_func_transformed
from ..routing.router_traits import Losses
from .options import COEFFICIENTS

if TYPE_CHECKING:
    from .scoring import LinearScorer

# In optimizer steps. A loop that opens records may be warming up, or searching for a learning rate.
_PATIENCE_WITHOUT_RECORD, _PATIENCE = 3, 1000
_USUAL_COEFFICIENT = 0.01
OPTIONS = (*COEFFICIENTS, "bias_rate")


class Progress:
    """What has happened to one router."""

    def __init__(self, applied: Iterable[str] = ()) -> None:
        self.applied = frozenset(applied)  # options
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.weight: Tensor | None = None  # as it was before the next step

    def __deepcopy__(self, memo: dict[int, Any]) -> "Progress":
        return Progress(self.applied)


def _unapplied_options(router: "LinearScorer") -> list[str]:
    """The options that the user has set, and that nobody has applied yet."""
    settled = (*router._unasked, *router._progress.applied)
    options = OPTIONS if router.learns_from_output else ()
    return [name for name in options if name not in settled and getattr(router, name, None)]


def watch(router: "LinearScorer") -> None:
    """Put the hook on the router's weight, if it has such options."""
    weight = getattr(router, "_parameters", {}).get("weight")
    if weight is None and parametrize.is_parametrized(router, "weight"):
        trained = [x for x in router.parameters() if x.requires_grad]
        weight = trained[-1] if trained else None
    if type(weight) is nn.Parameter and _unapplied_options(router):
        after_gradient(weight, _StepCounter(weakref.ref(router)))


def watched_weight(router: "LinearScorer") -> Any:
    """A weight that is no parameter. Nothing tells a module that it has been parametrized."""
    weight = router.weight
    if torch.compiler.is_compiling():
        return weight
    watch(router)
    if _unapplied_options(router) and has_adapter(router, weight):
        count, value = _StepCounter(weakref.ref(router)), weight.detach()
        weight.register_hook(lambda _: count(value))
    return weight


def has_adapter(router: nn.Module, weight: Tensor) -> bool:
    """peft adds its adapter to the frozen weight for one call, and keeps the factors itself."""
    if not parametrize.is_parametrized(router, "weight") or is_func_transformed():
        return False
    return weight.requires_grad and not any(x.requires_grad for x in router.parameters())


def watch_losses(router: "LinearScorer", losses: Losses) -> Losses:
    """A loss counts as applied once a backward pass has gone through it."""
    for name, (value, _) in losses.items():
        # A subclass's own loss may use any of the coefficients.
        options = [f"{name}_coef"] if f"{name}_coef" in COEFFICIENTS else list(COEFFICIENTS)
        if torch.compiler.is_compiling():  # a graph can't hold such a hook
            router.note_applied(*options if value.requires_grad else ())
        elif value.requires_grad and not router._progress.applied.issuperset(options):
            value.register_hook(lambda _, options=options: router.note_applied(*options))
    return losses


def set_coefficient(router: "LinearScorer", name: str, value: float | None) -> None:
    if value is None:
        set_default(router, name, _USUAL_COEFFICIENT)
    else:
        setattr(router, name, value)


def usual_in(state: dict[str, Any]) -> tuple[str, ...]:
    """Formats 1 and 2 don't say who chose a coefficient."""
    return tuple(x for x in ("balance_coef", "ponder_coef") if state.get(x) == _USUAL_COEFFICIENT)


def set_default(router: "LinearScorer", name: str, value: float) -> None:
    """Set an option that the user did not ask for, so that no run is stopped for ignoring it."""
    vars(router).update({name: value, "_unasked": tuple({*router._unasked, name})})


def defaults_of(router: "LinearScorer") -> tuple[str, ...]:
    """The options that `set_default` has set."""
    return router._unasked


@dataclass(frozen=True)
class _StepCounter:
    router: "weakref.ref[LinearScorer]"

    @torch.no_grad()
    def __call__(self, weight: Tensor) -> None:
        router = None if torch.compiler.is_compiling() else self.router()
        if router is None or weight.is_meta or is_capturing(weight):
            return
        progress, unapplied = router._progress, _unapplied_options(router)
        if not unapplied:
            progress.restart()
        elif progress.weight is None or _kind(progress.weight) != _kind(weight):
            progress.weight = weight.detach().clone()
        elif _has_moved(progress.weight, weight):
            progress.steps, progress.weight = progress.steps + 1, weight.detach().clone()
        if progress.steps >= (_PATIENCE if router._was_recorded else _PATIENCE_WITHOUT_RECORD):
            raise _refusal(router, unapplied)


def _kind(weight: Tensor) -> tuple[Any, ...]:
    return weight.shape, weight.dtype, weight.device


def _has_moved(before: Tensor, now: Tensor) -> bool:
    """By more than the rounding that is left when a gradient check has put a weight back."""
    rounding = 4 * torch.finfo(torch.promote_types(now.dtype, torch.float32)).eps
    return bool((now - before).abs().max() > rounding * before.abs().max())


def _refusal(router: "LinearScorer", unapplied: list[str]) -> FlowError:
    given = " and ".join(f"{name}={getattr(router, name):g}" for name in unapplied)
    zeros = " and ".join(f"{name}=0" for name in unapplied)
    return FlowError(
        f"A {type(router).__name__} with {given} has been trained for {router._progress.steps:,} "
        "steps, in which that had no effect. To apply it, run the model in `with record(model) as "
        "rec:`. Then a loss needs `rec.aux_loss` added to your own (in a pipeline, "
        "`rec.attach_aux_loss`), and a bias needs `update_routers(model, rec)` after each "
        "optimizer step. In a `transformers` Trainer, `flowroute.hf.RoutingCallback()` does all of "
        f"that. To train without it, set {zeros}. If your loop does all that, the router's Routing "
        "does not reach a switch: pass it on as it is, or change it with dataclasses.replace."
    )
