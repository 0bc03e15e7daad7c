"""Copies of routed modules without their branches' weights, for the pickle of a record."""

import torch
from torch import nn

from ..._torch import HOOKS, children_of, shallow_copy, tensor_tables
from ..routed import Routed


def weightless(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """Its tensors are on the meta device. Routers stay whole, since they compute the losses."""
    if module not in copies:
        copy = copies[module] = shallow_copy(module)
        vars(copy).update({name: x for name, x in vars(nn.Module()).items() if name in HOOKS})
        for table in tensor_tables(copy):
            for name, x in table.items():
                if x is not None and not nn.parameter.is_lazy(x):
                    table[name] = torch.empty(x.shape, dtype=x.dtype, device="meta")
        router = module.deciding_part() if isinstance(module, Routed) else None
        for name, child in children_of(module).items():
            if child is not None and child is not router:
                children_of(copy)[name] = weightless(child, copies)
    return copies[module]
