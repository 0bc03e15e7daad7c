"""Whether a ready rewrite may take a layer apart."""

import warnings
import weakref
from collections import Counter

from torch import nn

from .._torch import children_of, has_hooks
from ..flow.members import member_at
from .matches import Match
from .sites import Model


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether it does just what one of these classes says, with ordinary weights."""
    weights = list(module.parameters())
    is_ordinary = all(type(x) is nn.Parameter for x in weights)
    is_hooked = any(has_hooks(part) or "forward" in vars(part) for part in module.modules())
    return (not classes or type(module) in classes) and is_ordinary and not is_hooked


def is_shared(match: Match, *modules: nn.Module) -> bool:
    """Whether the model that the match is in uses the weights of these anywhere else."""
    model = match._site.model
    if model not in _counted:
        _counted[model] = _Sharing(model)
    return any(map(_counted[model].is_shared, modules))


class Left:
    """What a rewrite has left as it was, for one warning per reason."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, place: str, reason: str) -> None:
        self._places.setdefault(reason, []).append(place)

    def warn(self, noun: str, verb: str) -> None:
        for reason, (first, *others) in self._places.items():
            more = f" and {len(others)} more" if others else ""
            warnings.warn(f"{noun} {first!r}{more} was not {verb}: {reason}.", stacklevel=3)


_counted: "weakref.WeakKeyDictionary[Model, _Sharing]" = weakref.WeakKeyDictionary()


class _Sharing:
    """How often a model refers to each module and parameter."""

    def __init__(self, model: Model) -> None:
        self._uses: Counter[int] = Counter()
        for module in model.root.modules():
            self._uses.update(map(id, [*children_of(module).values(), *module.parameters(False)]))
        for site in model.sites:  # a traced model's second calls, and its reads of weights
            paths = [node.alias_of for node in site.wiring.order if node.alias_of]
            paths += site.wiring.values.values()
            self._uses.update(id(member_at(site.flow, path)) for path in paths)

    def is_shared(self, module: nn.Module) -> bool:
        holders = [part for part in module.modules() if next(part.parameters(), None) is not None]
        return any(self._uses[id(x)] > 1 for x in (*holders, *module.parameters()))
