"""Whether a ready rewrite may take a layer apart."""

import warnings

from torch import nn

from .sites import ModelGraphs


def is_shared(model: ModelGraphs, *modules: nn.Module) -> bool:
    """Whether the model uses the weights of these anywhere else."""
    holders = [
        x for one in modules for x in one.modules() if next(x.parameters(), None) is not None
    ]
    weights = [x for one in modules for x in one.parameters()]
    return any(model.uses[id(x)] > 1 for x in (*holders, *weights))


class Skipped:
    """What a rewrite has left as it was, for one warning per reason."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, place: str, reason: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def __bool__(self) -> bool:
        return bool(self._places)

    def warn(self, noun: str, verb: str) -> None:
        for reason, (first, *others) in self._places.items():
            more = f" and {len(others)} more" if others else ""
            warnings.warn(f"{noun} {first!r}{more} was not {verb}: {reason}.", stacklevel=3)
