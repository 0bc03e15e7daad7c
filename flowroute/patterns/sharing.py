"""Whether a ready rewrite may take a layer apart."""

import warnings

from torch import nn

from .._torch import has_hooks
from .sites import ModelGraphs


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether it does just what one of these classes says, with ordinary weights."""
    weights = list(module.parameters())
    is_ordinary = all(type(x) is nn.Parameter for x in weights)
    is_hooked = any(has_hooks(part) or "forward" in vars(part) for part in module.modules())
    return (not classes or type(module) in classes) and is_ordinary and not is_hooked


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
