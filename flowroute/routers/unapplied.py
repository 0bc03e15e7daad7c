"""Stopping a run that trains a router but never applies the loss or the bias that it asked for.

A router can't see the optimizer. It sees its weight, after each backward pass: if that has moved
since the last one, a step was taken. A hook on the weight also works under `torch.compile`, and is
not called by `autograd.grad`, which is what gradient checks use.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import FlowError
from ..interop.pytorch import after_gradient, is_capturing
from ..routing.router_traits import BranchChange, Losses
from .options import COEFFICIENTS
from .scoring import LinearScorer

# In optimizer steps. A loop that opens records may be warming up, or searching for a learning rate.
_PATIENCE_WITHOUT_RECORD, _PATIENCE = 3, 1000
_USUAL_COEFFICIENT = 0.01
_OPTIONS = (*COEFFICIENTS, "bias_rate")


class _Progress:
    """What has happened to one router."""

    def __init__(self, applied: Iterable[str] = ()) -> None:
        self.applied = frozenset(applied)  # options
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.weight: Tensor | None = None  # as it was before the next step

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Progress":
        return _Progress(self.applied)


class WatchedScorer(LinearScorer):
    """A scorer with options that act only if the training loop applies them."""

    learns_from_output = True
    _unasked: tuple[str, ...] = ()  # options whose value is the library's, and not the user's
    _was_recorded = False

    def __init__(self, dim: int, n_branches: int, **place: Any) -> None:
        super().__init__(dim, n_branches, **place)
        self._progress = _Progress()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _OPTIONS:
            self._unasked = tuple(option for option in self._unasked if option != name)
        if name in _OPTIONS or name == "weight":  # FSDP assigns the weight that it has gathered
            self._watch()

    def _set_coefficient(self, name: str, value: float | None) -> None:
        if value is None:
            set_default(self, name, _USUAL_COEFFICIENT)
        else:
            setattr(self, name, value)

    def _unapplied_options(self) -> list[str]:
        """The options that the user has set, and that nobody has applied yet."""
        settled = (*self._unasked, *self._progress.applied)
        return [name for name in _OPTIONS if name not in settled and getattr(self, name, None)]

    def _watch(self) -> None:
        weight = getattr(self, "_parameters", {}).get("weight")
        if weight is None and parametrize.is_parametrized(self, "weight"):
            trained = [x for x in self.parameters() if x.requires_grad]
            weight = trained[-1] if trained else None
        if (
            type(weight) is nn.Parameter
            and hasattr(self, "_progress")
            and self._unapplied_options()
        ):
            after_gradient(weight, _StepCounter(weakref.ref(self)))

    def _logits(self, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling() and "weight" not in self._parameters:
            self._watch()  # nothing tells a module that it has been parametrized
            with parametrize.cached():  # so that the logits come from this very tensor
                if self._unapplied_options() and self._has_adapter():
                    count, value = _StepCounter(weakref.ref(self)), self.weight.detach()
                    self.weight.register_hook(lambda _: count(value))
                return super()._logits(*args, **kwargs)
        return super()._logits(*args, **kwargs)

    def follows_load_under_adapter(self) -> bool:
        return "bias_rate" not in self._unasked  # else the base model stays as it was loaded

    def note_applied(self, *options: str) -> None:
        self._progress.applied = self._progress.applied | frozenset(options)

    def note_recorded(self) -> None:
        vars(self)["_was_recorded"] = True

    def note_idle(self) -> None:
        self._progress.restart()

    def watch_losses(self, losses: Losses) -> Losses:
        # A loss counts as applied once a backward pass has gone through it.
        for name, (value, _) in losses.items():
            # A subclass's own loss may use any of the coefficients.
            options = [f"{name}_coef"] if f"{name}_coef" in COEFFICIENTS else list(COEFFICIENTS)
            if torch.compiler.is_compiling():  # a graph can't hold such a hook
                self.note_applied(*options if value.requires_grad else ())
            elif value.requires_grad and not self._progress.applied.issuperset(options):
                value.register_hook(lambda _, options=options: self.note_applied(*options))
        return losses

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._progress.restart()

    def for_branches(self, change: BranchChange) -> Self:
        router = super().for_branches(change)
        router._progress = _Progress(self._progress.applied)
        router._watch()
        return router

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._watch()  # `to_empty` makes another parameter
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._progress.restart()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_progress": sorted(self._progress.applied)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Formats 1 and 2 don't say who chose a coefficient.
        usual = tuple(
            x for x in ("balance_coef", "ponder_coef") if state.get(x) == _USUAL_COEFFICIENT
        )
        progress = _Progress(state.get("_progress", ()))
        super().__setstate__({"_unasked": usual} | state | {"_progress": progress})
        self._watch()


def set_default(router: WatchedScorer, name: str, value: float) -> None:
    """Set an option that the user did not ask for, so that no run is stopped for ignoring it."""
    vars(router).update({name: value, "_unasked": tuple({*router._unasked, name})})


def defaults_of(router: WatchedScorer) -> tuple[str, ...]:
    """The options that `set_default` has set."""
    return router._unasked


@dataclass(frozen=True)
class _StepCounter:
    router: "weakref.ref[WatchedScorer]"

    @torch.no_grad()
    def __call__(self, weight: Tensor) -> None:
        router = None if torch.compiler.is_compiling() else self.router()
        if router is None or weight.is_meta or is_capturing(weight):
            return
        progress, unapplied = router._progress, router._unapplied_options()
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


def _refusal(router: WatchedScorer, unapplied: list[str]) -> FlowError:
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
