"""What records, edits and checkpoints ask of the library's own routers, beyond their choice.

A user's router needs none of this: `traits_of` gives the defaults for it. The members here are for
the rest of the package, and are not public.
"""

from typing import Any, NamedTuple

from torch import Tensor

from ..errors import FlowError
from ..interop.pytorch import class_of
from ..interop.wrappers import active_module
from .choice import Key, Routing

Losses = dict[str, tuple[Tensor, float]]  # by name: the value and its coefficient

PASS_A_ROUTER = "Pass one for the new branches as `router=`."


class BranchChange(NamedTuple):
    """One branch is added to a switch, or some are removed from it."""

    keys: list[Key]  # of the branches before
    removed: tuple[int, ...]  # the numbers of those that go. With none, one is added last.

    def kept(self) -> list[int]:
        return [number for number in range(len(self.keys)) if number not in self.removed]

    def keep_numbers(self) -> None:
        """For a router whose numbers come from somewhere that we can't change."""
        if self.removed and min(self.removed) < max(self.kept()):
            raise FlowError(
                f"The branches after {self.keys[min(self.removed)]!r} would move up, and the "
                f"router's numbers would not. {PASS_A_ROUTER} If it chooses by name, that may be "
                "the same one."
            )


class RouterTraits:
    chooses_by_position = False  # it picks branches by number, though it has no weights to load
    passes_choice_on = False  # which a learned router elsewhere may have made
    learns_from_output = False  # so its zero gradients are real ones, and must not be dropped

    def for_branches(self, change: BranchChange) -> Any:
        """A router for the new branches. This one stays as it is, since switches may share it."""
        raise cannot_follow(self)

    def compares_rows(self, training: bool) -> bool:
        """Whether, in that mode, padding could take the place of a real row."""
        return False

    def for_balance(self, routing: Routing) -> Routing:
        """The choice that the router's balance loss counts."""
        return routing

    def losses_by_sequence(self) -> tuple[str, ...]:
        """The losses that are means over sequences. All others are means over rows."""
        return ()

    def follows_load(self) -> bool:
        """Whether `update_from_load`, if the router has it, would change anything."""
        return True

    def follows_load_under_adapter(self) -> bool:
        """Whether it does so even if only an adapter on the router is trained."""
        return True

    def watch_losses(self, losses: Losses) -> Losses:
        """Return `losses`, having arranged to notice a backward pass through them."""
        return losses

    def note_applied(self, *options: str) -> None:
        """The training loop has applied these options, such as "bias_rate"."""

    def note_recorded(self) -> None:
        """A record is being opened around the router, so the training loop knows of its options."""

    def note_idle(self) -> None:
        """The router had no rows, and so no loss to apply. Other ranks may have trained it."""


_DEFAULTS = RouterTraits()


def traits_of(router: Any) -> RouterTraits:
    router = active_module(router)
    # Not `isinstance`, since a user's wrapper may pass attributes on to one of our routers.
    return router if hasattr(router, "watch_losses") else _DEFAULTS


def cannot_follow(router: Any) -> FlowError:
    name = class_of(router).__name__
    return FlowError(f"Its {name} can't follow a change of branches. {PASS_A_ROUTER}")
