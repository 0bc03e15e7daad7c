"""Catching the uses of sharded experts that would be wrong without an error of their own."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .._modules import below, modules_by_path
from ..errors import FlowError, count_of
from ..experts.stacked import StackedExperts, is_sharded
from ..interop.pytorch import (
    fsdp_shards,
    is_distributed,
    is_fsdp_managed,
    is_fsdp_unit,
    running_ddp,
    set_ignored_by_ddp,
)
from ..routing.ranks import collectives_on, device_of

_SAMPLED = 16  # values of each parameter
_RECIPE = "fully_shard(model, mesh=mesh, ignored_params=expert_parameters(model))"


def sharded_layers(model: nn.Module) -> dict[str, StackedExperts]:
    return {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, StackedExperts) and is_sharded(module)
    }


class AveragingCheck:
    """Refuses a backward pass with gradients that nothing will average over the ranks."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Callable[[], nn.Module | None] = weakref.ref(model)

    def for_copy(self, memo: dict[int, Any]) -> "AveragingCheck | None":
        model = memo.get(id(self._model()))
        return None if model is None else memo.setdefault(id(self), AveragingCheck(model))

    def guard(self, output: Tensor) -> None:
        """A forward pass alone is right, so it is the backward pass of `output` that fails."""
        if (model := self._model()) is None or not output.requires_grad:
            return
        ranks_by_name = _averaging_ranks(model)
        everyone = frozenset().union(*ranks_by_name.values())
        short = [name for name, ranks in ranks_by_name.items() if ranks != everyone]
        if not short:
            self._model = lambda: None
            return
        more = f" and {len(short) - 1} more" if len(short) > 1 else ""
        actual = count_of(len(ranks_by_name[short[0]]), "rank")
        message = (
            f"The gradients of {short[0]!r}{more} are not averaged over all {len(everyone)} ranks, "
            f"but over {actual}, so the ranks' copies would drift apart. "
            f"expert_parallel shards the experts alone. On one mesh, go on with {_RECIPE}. "
            "On two, shard the experts over the other dimension, and the model over all ranks. "
            "If you average them yourself, pass check=False to expert_parallel."
        )

        def refuse(grad: Tensor) -> None:
            raise FlowError(message)

        output.register_hook(refuse)


def _averaging_ranks(model: nn.Module) -> dict[str, frozenset[int]]:
    """The ranks that each parameter's gradient is taken over. FSDP's own is a DTensor's mesh."""
    shards = {
        (module, name): shard
        for unit in filter(is_fsdp_unit, model.modules())
        for module, name, shard in fsdp_shards(unit)
    }
    in_units = {
        module for unit in filter(is_fsdp_unit, model.modules()) for module in unit.modules()
    }
    ranks_by_name = {}
    for path, module in model.named_modules():
        # FSDP has it, in a unit around the model, which we can't see. Trust that one.
        is_unseen = is_fsdp_managed(module) and module not in in_units
        for name, parameter in module.named_parameters(recurse=False):
            held = shards.get((module, name), parameter)
            if is_unseen:
                ranks = list(range(dist.get_world_size()))
            elif isinstance(held, DTensor):
                ranks = held.device_mesh.mesh.flatten().tolist()
            else:
                ranks = [dist.get_rank()]
            if parameter.requires_grad or len(ranks) > 1:  # a frozen one still shows who takes part
                ranks_by_name[f"{path}.{name}".lstrip(".")] = frozenset(ranks)
    return ranks_by_name


def no_ddp() -> FlowError:
    return FlowError(
        "DistributedDataParallel can't hold sharded experts: it would average different experts, "
        f"and a checkpoint from one rank would lose the others'. Use {_RECIPE}."
    )


def refuse_wrapping_in_ddp(model: nn.Module) -> None:
    """Have DDP's constructor fail on each module in `model` that holds sharded experts.

    It asks the module that it wraps for one thing, the names to ignore, before it communicates.
    """
    for path in sharded_layers(model):
        names = path.split(".") if path else []
        for depth in range(len(names) + 1):
            holder = model.get_submodule(".".join(names[:depth]))
            set_ignored_by_ddp(holder, _RefusesDDP())


class _RefusesDDP:
    def __iter__(self) -> NoReturn:
        raise no_ddp()


def refuse_running_ddp() -> None:
    """At a call of sharded experts, for a DDP around a module that was made around them later."""
    wrapper = running_ddp()
    if wrapper is not None and any(map(is_sharded, wrapper.modules())):
        raise no_ddp()


def before_loading(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Check the experts in a state dict before anything is copied, and split any that are whole."""
    for path, experts in sharded_layers(model).items():
        for name, own in experts.named_parameters(recurse=False):
            key = prefix + f"{path}.{name}".lstrip(".")
            stored = state.get(key)
            if not isinstance(stored, Tensor) or not isinstance(own, DTensor):
                continue
            require_shape(key, tuple(stored.shape), own, is_experts=True)
            if not isinstance(stored, DTensor):
                state[key] = distribute_tensor(
                    stored.detach(), own.device_mesh, own.placements, src_data_rank=None
                )
            elif _position(stored) != _position(own):
                raise FlowError(
                    f"The state dict holds another rank's part of {key!r}, and none of this "
                    "rank's experts. Save and load with flowroute.distributed.save_checkpoint "
                    "and load_checkpoint."
                )


def require_one_model(model: nn.Module, state: dict[str, Any]) -> None:
    """A checkpoint keeps one of the ranks' tensors that have the same key and the same place."""
    if not is_distributed():
        return
    samples = {}
    for path, module in modules_by_path(model):
        for name, _ in module.named_parameters(recurse=False):
            x = state.get(key := below(path, name))
            place, own = (_position(x), x.to_local()) if isinstance(x, DTensor) else (None, x)
            if type(own) is Tensor:  # a subclass may be sharded or packed in a way of its own
                samples[key, place] = own.flatten()[:_SAMPLED].tolist()
    gathered: list[Any] = [None] * dist.get_world_size()
    with collectives_on(device_of(model)):
        dist.all_gather_object(gathered, samples)
    firsts: dict[Any, tuple[int, list[float]]] = {}
    for rank, theirs in enumerate(gathered):
        for (key, place), values in theirs.items():
            first, expected = firsts.setdefault((key, place), (rank, values))
            if values != expected and _are_far_apart(values, expected):
                raise FlowError(
                    f"Ranks {first} and {rank} have different values for {key!r}, and a "
                    "checkpoint would lose one. Give every rank the same model, or give the stages "
                    "of a pipeline keys that differ, as in nn.ModuleDict({'stage_1': stage})."
                )


def _are_far_apart(a: list[float], b: list[float]) -> bool:
    """By more than copies that have been rounded differently for a whole run."""
    gap = sum(abs(x - y) for x, y in zip(a, b, strict=False))
    return len(a) != len(b) or gap > 0.05 * sum(map(abs, a + b))


def _position(tensor: DTensor) -> tuple[Any, ...]:
    return tuple(tensor.device_mesh.shape), tuple(tensor.device_mesh.get_coordinate() or ())


def require_shape(key: str, stored: tuple[int, ...], own: Tensor, *, is_experts: bool) -> None:
    if stored == tuple(own.shape):
        return
    found = f"shape {stored} at {key!r}, but the model has {tuple(own.shape)}"
    if is_experts and stored[1:] == tuple(own.shape[1:]):
        found = f"{count_of(stored[0], 'expert')} at {key!r}, but the model has {own.shape[0]}"
    raise FlowError(f"The checkpoint has {found}. Build the model as it was when it was saved.")
