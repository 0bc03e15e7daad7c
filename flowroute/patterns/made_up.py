"""Tracing one module's own forward on made-up inputs, for `upcycle`.

Its submodules stay whole, so identities take their place, and only its own calls care about shapes.
The trace counts only if nothing in it depends on what was made up.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..flow.flow import Flow
from ..flow.tracing import runtime
from ..flow.tracing.convert import shallow_flow
from ..interop.pytorch import children_of
from ..trials.probing import made_up_copy, on_the_cpu
from ..trials.running import OwnGenerator

_MOST_OPTIONAL_INPUTS = 5  # each doubles the runs. It decides keys, so it is a stored format.


def trace_on_made_up_inputs(module: nn.Module, width: int) -> Flow | None:
    defaults = [x.default for x in inspect.signature(module.forward).parameters.values()]
    if sum(x is None for x in defaults) > _MOST_OPTIONAL_INPUTS:
        return None
    n_inputs = len(defaults)
    shapes = (4, 4, width), (4, 4, 4, width), (4, width, 4), (4, width, 4, 4)
    has_blocks = any(map(children_of, layers_called_by(module)))  # which may return tuples
    flows, ranks = [], set()
    with on_the_cpu(gradients=True):
        for stand_in in (_stubbed(module, x) for x in (False, True)[: 1 + has_blocks]):
            calls = [[_filled(*shape) for _ in range(n_inputs)] for shape in shapes]
            if any(_runs(stand_in, [call[:1], *call[1:]]) for call in calls):  # it takes a list
                return None
            calls = [call for call in calls if _runs(stand_in, call)]
            ranks |= {call[0].ndim for call in calls}
            flows += [shallow_flow(module, (tuple(call), {}), stand_in) for call in calls[:1]]
    if not flows or flows[0] is None or len(set(map(repr, flows))) > 1:
        return None
    unpacks_blocks = has_blocks and len(flows) == 1 and bool(calls)
    # Code that unpacks a shape or a tuple takes no other length, so that premise refuses nothing.
    harmless = {runtime.require_outline} if len(ranks) == 1 or unpacks_blocks else set()
    return flows[0] if runtime.premises_of(flows[0]) <= harmless else None


def layers_called_by(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_list = isinstance(child, (nn.ModuleList, nn.ModuleDict))
        yield from layers_called_by(child) if is_list else [child]


def _stubbed(module: nn.Module, blocks_give_tuples: bool) -> nn.Module:
    own = made_up_copy(module, _filled)
    for layer in layers_called_by(own):
        gives_tuple = blocks_give_tuples and bool(children_of(layer))
        vars(layer)["forward"] = functools.partial(_stub, gives_tuple)
    return own


def _stub(gives_tuple: bool, /, *args: Any, **kwargs: Any) -> Any:
    x = [*args, *kwargs.values()][0].clone()
    return (x, x.clone()) if gives_tuple else x


def _filled(*shape: int) -> Tensor:
    return torch.full(shape, 0.5, dtype=torch.float32, device="cpu")


def _runs(module: nn.Module, args: list[Any]) -> bool:
    try:
        with OwnGenerator():
            module(*args)
    except Exception:
        return False
    return True
