"""A record's figures without the model's weights, for the pickle of a record or of an entry."""

from typing import Any

import torch
from torch import nn

from ...interop.pytorch import HOOKS, children_of, shallow_copy, tensor_tables
from .log import CallLog
from .nesting import Nesting
from .padding import Padding
from .stats import Stats, has_stock_losses


def without_weights(switches: list[Stats]) -> tuple[list[Stats], Nesting]:
    """The same calls. A user's router stays whole if it has `losses`, which may read anything."""
    copies: dict[int, Any] = {}
    modules = {x.path: _weightless(x.module, copies) for x in switches}
    log = CallLog(modules.values(), any(x.log.wants_states for x in switches))
    nesting, stats = Nesting(modules, log), []
    for old, (path, module) in zip(switches, modules.items(), strict=True):
        log.calls[module] += [
            x._replace(router=_weightless(x.router, copies)) if has_stock_losses(x.router) else x
            for x in old.calls()
        ]
        log.chose_by_row |= {module} if old.module in old.log.chose_by_row else set()
        padding = old.padding and Padding(old.padding.mask, path, module, nesting)
        stats.append(Stats(path, module, log, padding))
    return stats, nesting


def _weightless(module: Any, copies: dict[int, Any]) -> Any:
    """Its tensors are on the meta device. Its functions go, since a method brings its model."""
    if not isinstance(module, nn.Module):
        return None if module is None else nn.Identity()
    if id(module) not in copies:
        copy = copies[id(module)] = shallow_copy(module)
        vars(copy).update({name: nn.Identity() for name, x in vars(copy).items() if callable(x)})
        vars(copy).update({name: x for name, x in vars(nn.Module()).items() if name in HOOKS})
        for name in ("_upstream", "_calibrated"):  # a cascade's, which hold weights too
            vars(copy).pop(name, None)
        for table in tensor_tables(copy):
            for name, x in table.items():
                if x is not None and not nn.parameter.is_lazy(x):
                    table[name] = torch.empty(x.shape, dtype=x.dtype, device="meta")
        children_of(copy).update({k: _weightless(x, copies) for k, x in children_of(copy).items()})
    return copies[id(module)]
