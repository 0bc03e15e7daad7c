"""`quantize_experts`: which weights of a model are quantized, and how they are put in place."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._modules import below
from ..errors import FlowError, kind_of
from ..experts import stock
from ..experts.quantized.codes import GROUP, bits_of
from ..experts.quantized.weight import QuantizedWeight, hold, quantized
from ..experts.stacked import StackedExperts, is_sharded, stacks_of
from ..interop.mixtures import is_stock_mixture
from ..interop.pytorch import children_of, class_of, is_fsdp_managed, tensor_tables
from ..interop.wrappers import HOOK, active_module, added_by_peft, set_forward
from ..routing.routed import Routed

M = TypeVar("M", bound=nn.Module)

_DECIDERS = ("router", "gate", "router_gate", "until")  # what a routed layer calls its router


class Place(NamedTuple):
    """Where a model has a weight. One that is tied has several."""

    key: str
    module: Any
    name: str

    def weight(self) -> Any:
        return tensor_tables(self.module)[0][self.name]

    def is_flipped(self) -> bool:
        """Whether the inputs come before the outputs."""
        return stock.is_known(self.module) and self.module.is_transposed


def quantize_experts(model: M, bits: int = 8, *, linear: bool = False) -> M:
    """Store the stacked experts in 8 or 4 bits, in place, and free their floats. Returns `model`.

    It serves flowroute's layers and the stock mixtures of `transformers`, and needs no data. The
    quantized weights are frozen. Gradients pass through them, so the rest still trains.

    Args:
        model: Any module that holds stacked experts.
        bits: 8 or 4.
        linear: Also store each `nn.Linear` with at least 64 inputs and outputs, always in 8 bits,
            with any embedding that is tied to it. Routers and peft's adapters stay as they are.

    >>> from flowroute import MoE
    >>> layer = quantize_experts(MoE(64, 128, n_experts=4), bits=4)
    >>> layer.branches.down_proj
    QuantizedWeight(shape=(4, 64, 128), bits=4, dtype=torch.float32)
    """
    for places, own_bits in plan(model, bits, linear):
        put(places, quantized(places[0].weight(), own_bits, places[0].is_flipped()))
    return model


def require_options(bits: object, linear: object) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise FlowError(f"`bits` is {bits!r}. Pass 8 or 4.")
    if not isinstance(linear, bool):
        raise FlowError(f"`linear` is {kind_of(linear)}. Pass True or False.")


def plan(model: nn.Module, bits: int, linear: bool) -> list[tuple[list[Place], int]]:
    """The places of each weight that is still to be quantized, and its bits. It changes nothing."""
    if not isinstance(model, nn.Module):
        raise FlowError(f"`model` is {kind_of(model)}. Pass a module that holds stacked experts.")
    require_options(bits, linear)
    modules, added = dict(model.named_modules()), added_by_peft(model)
    spared = {x for module in modules.values() for x in _routers_in(module)} | added
    wanted: dict[int, int] = {}
    for path, module in modules.items():
        if module not in added and (stacks := _stacks_in(path, module)):
            wanted |= {id(stack): bits for stack in stacks}
        elif linear and type(module) is nn.Linear and min(module.weight.shape) >= GROUP:
            wanted[id(module.weight)] = 8
    found = [
        (places, wanted[number])
        for number, places in places_by_weight(model).items()
        if number in wanted and not any(x.module in spared for x in places)
    ]
    if not found:
        raise FlowError(
            "The model has no stacked experts that flowroute can run"
            + (
                ", and no wide Linear layer. "
                if linear
                else ". For its Linear layers, pass linear=True. "
            )
            + "To stack a switch's branches, call group_branches."
        )
    return [(places, own) for places, own in found if _is_to_do(places, own)]


def places_by_weight(model: nn.Module) -> dict[int, list[Place]]:
    """By the weight's `id`, so that nothing here keeps it alive."""
    found: dict[int, list[Place]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            found.setdefault(id(weight), []).append(Place(below(path, name), module, name))
    return found


def put(places: list[Place], weight: nn.Parameter) -> None:
    for _, module, name in places:
        hold(module, name, weight)
        if stock.is_known(module):  # none of transformers' implementations reads the codes
            set_forward(module, functools.partial(stock.forward, "auto"))


def _routers_in(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, Routed) or is_stock_mixture(module):
        for name, child in children_of(module).items():
            if name in _DECIDERS and child is not None:
                yield from child.modules()


def _stacks_in(path: str, module: Any) -> list[Tensor]:
    if is_stock_mixture(module):
        experts = active_module(children_of(module).get("experts", module))
        if not (stock.is_known(experts) or any(type(x) is nn.Linear for x in experts.modules())):
            raise FlowError(
                f"`quantize_experts` can't serve the {class_of(module).__name__} at {path!r}, "
                "because its experts run in a way of their own. Use another quantizer for it."
            )
    if not (isinstance(module, StackedExperts) or stock.is_known(module)):
        return []
    why = None
    if parametrize.is_parametrized(module):
        why = "are parametrized. Merge that in with remove_parametrizations first."
    elif is_sharded(module) or getattr(module, "_is_expert_parallel", False):
        why = "are divided among the ranks. Quantize a whole model, in one process."
    elif getattr(module, "backend", None) == "triton":
        why = "have backend='triton', which has no kernel for codes. Set it to 'auto'."
    if why:
        raise FlowError(f"The experts at {path!r} {why}")
    if isinstance(module, StackedExperts):
        return [stack for stack in stacks_of(module).values() if stack.ndim == 3]
    return [getattr(module, name) for name in stock.projections(module)]


def _is_to_do(places: list[Place], bits: int) -> bool:
    (key, module, _), weight = places[0], places[0].weight()
    if isinstance(weight, QuantizedWeight):
        if (has := bits_of(weight.stored)) == bits:
            return False
        why = f"has {has} bits already. Quantize the float model, or it would be rounded twice."
    elif getattr(vars(module).get(HOOK), "offload", False):
        why = "is offloaded. Quantize as you load, with flowroute.hf.QuantizationConfig."
    elif is_fsdp_managed(module):
        why = "is sharded. Quantize a whole model, in one process."
    elif type(weight) is nn.Parameter and weight.is_floating_point() and weight.itemsize > 1:
        return True
    else:
        why = f"is a {type(weight).__name__} of {weight.dtype}. Quantize a model of plain floats."
    raise FlowError(f"The weight {key!r} {why}")
