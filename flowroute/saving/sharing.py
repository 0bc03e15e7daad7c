"""Modules and parameters that stand in several places. safetensors holds each of them once."""

from typing import Any

from torch import Tensor, nn

from .._modules import below, modules_by_path
from ..interop.pytorch import children_of, unwrap


def shared_in(model: Any, layers: list[str]) -> dict[str, str]:
    """Maps each further place to the first, for what is in or around the `layers` at these paths.

    It leaves out what the model itself declares as tied.
    """
    modules = dict(modules_by_path(model))
    first, shared = {id(module): path for path, module in modules.items()}, {}
    tied = [key for pair in getattr(model, "all_tied_weights_keys", {}).items() for key in pair]
    for path, module in modules.items():
        children = [(name, unwrap(x)) for name, x in children_of(module).items() if x is not None]
        for name, x in (*module.named_parameters(recurse=False, remove_duplicate=False), *children):
            place = below(path, name)
            source = first.setdefault(id(x), place)
            if source == place or (isinstance(x, nn.Module) and not x.state_dict()):
                continue
            if (_overlaps(place, layers) or _overlaps(source, layers)) and not (
                _overlaps(place, tied)
            ):
                shared[place] = source
    return shared


def _overlaps(path: str, others: list[str]) -> bool:
    return any(f"{path}.".startswith(f"{x}.") or x.startswith(f"{path}.") for x in others)


def without_repeats(state: dict[str, Tensor], shared: dict[str, str]) -> dict[str, Tensor]:
    places = tuple(f"{place}." for place in shared)
    return {
        k: x for k, x in state.items() if not f"{k}.".replace("._orig_mod.", ".").startswith(places)
    }


def vacate(model: nn.Module, shared: dict[str, str]) -> None:
    """Empty the further places, so that a loader looks for no weights there."""
    for place, source in shared.items():  # a flow wants a forward, and a switch a length
        _put(model, place, nn.Sequential() if isinstance(_at(model, source), nn.Module) else None)


def share(model: nn.Module, shared: dict[str, str]) -> None:
    for place, source in shared.items():
        _put(model, place, _at(model, source))


def _at(model: nn.Module, path: str) -> Any:
    holder, _, name = path.rpartition(".")
    return getattr(model.get_submodule(holder), name)


def _put(model: nn.Module, path: str, value: Any) -> None:
    holder, _, name = path.rpartition(".")
    setattr(model.get_submodule(holder), name, value)
