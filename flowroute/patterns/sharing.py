"""Whether a ready rewrite may take a layer apart."""

from collections import Counter

from torch import nn

from .._torch import children_of, has_hooks, is_lazy
from ..flow.flow import Flow
from ..flow.members import member_at


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether it does just what one of these classes says, with ordinary weights."""
    weights = list(module.parameters())
    is_ordinary = all(type(x) is nn.Parameter and not is_lazy(x) for x in weights)
    is_hooked = any(has_hooks(part) or "forward" in vars(part) for part in module.modules())
    return (not classes or type(module) in classes) and is_ordinary and not is_hooked


class Sharing:
    """How often a model refers to each module and parameter."""

    def __init__(self, model: nn.Module) -> None:
        self._uses: Counter[int] = Counter()
        for module in model.modules() if isinstance(model, nn.Module) else ():
            members = [*children_of(module).values(), *module.parameters(recurse=False)]
            if isinstance(module, Flow):  # a traced model's second calls, and its reads of weights
                paths = [node.alias_of for node in module._graph.order if node.alias_of]
                members += [member_at(module, x) for x in (*paths, *module._graph.values.values())]
            self._uses.update(map(id, members))

    def is_shared(self, module: nn.Module) -> bool:
        """Whether its weights are used anywhere else."""
        holders = [part for part in module.modules() if next(part.parameters(), None) is not None]
        return any(self._uses[id(x)] > 1 for x in (*holders, *module.parameters()))
