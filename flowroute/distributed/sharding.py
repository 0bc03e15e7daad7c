"""`expert_parallel`: splitting a model's stacked experts among the ranks."""

import itertools
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from .._modules import modules_by_path, retiring
from ..errors import FlowError, count_of, kind_of
from ..experts.quantized.weight import QuantizedWeight
from ..experts.stacked import StackedExperts, set_sharded_runner, stacks_of
from ..interop.pytorch import is_fsdp_managed, never_compiled
from ..routing.ranks import collectives_on, device_of
from . import guards
from .exchange import run_sharded

M = TypeVar("M", bound=nn.Module)

_layer_numbers = itertools.count()


def expert_parallel(model: M, mesh: DeviceMesh, *, check: bool = True) -> M:
    """Shard each `GroupedMLP` and `GroupedLinear` in `model` over a 1-D `mesh`. Return the model.

    With n experts on w ranks, the first rank keeps the first n / w experts, and so on. The values
    come from the first rank's model. The experts' parameters become DTensors under the same names,
    so make the optimizer afterwards. A model on the meta device stays there.

    The other parameters still need data parallelism:

        expert_parallel(model, mesh)
        fully_shard(model, mesh=mesh, ignored_params=expert_parameters(model))

    Without that, a backward pass is refused. If you average their gradients yourself, pass
    `check=False`.
    """
    _check_mesh(mesh)
    layers = _layers_to_shard(model, mesh)
    with collectives_on(device_of(model)):
        numbers = _agree_on(layers, mesh)

    # Tied weights stay tied. A whole stack is freed once its last layer has let go of it.
    sharded: WeakIdKeyDictionary = WeakIdKeyDictionary()
    averaging = guards.AveragingCheck(model) if check else None
    with retiring(model):
        for experts, number in zip(layers.values(), numbers, strict=True):
            for name, whole in stacks_of(experts).items():
                if whole not in sharded:
                    part = distribute_tensor(whole.detach(), mesh, [Shard(0)])
                    sharded[whole] = nn.Parameter(part, whole.requires_grad)
                setattr(experts, name, sharded[whole])
            set_sharded_runner(experts, _Runner(number, averaging))
    model.register_load_state_dict_pre_hook(guards.before_loading)
    guards.refuse_wrapping_in_ddp(model)
    return model


def expert_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that `expert_parallel` has sharded, for FSDP's `ignored_params`."""
    layers = guards.sharded_layers(model).values()
    if not layers:
        raise FlowError("The model has no sharded experts. Call expert_parallel on it first.")
    return {stack for experts in layers for stack in stacks_of(experts).values()}


class _Runner:
    """What sharded experts call to run on the ranks that hold them."""

    def __init__(self, layer: int, averaging: guards.AveragingCheck | None) -> None:
        self._layer, self._averaging = layer, averaging

    @never_compiled
    def __call__(self, *arguments: Any) -> Tensor:
        guards.refuse_running_ddp()
        output = run_sharded(*arguments, layer=self._layer)  # type: ignore[misc]
        if self._averaging is not None:
            self._averaging.guard(output)
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Runner":
        return _Runner(self._layer, self._averaging and self._averaging.for_copy(memo))

    def __reduce__(self) -> NoReturn:
        raise FlowError(
            "A pickle of sharded experts would hold those of one rank alone. Use "
            "flowroute.distributed.save_checkpoint."
        )


def _check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise FlowError(
            f"The mesh is {kind_of(mesh)}. Pass a DeviceMesh, such as "
            "init_device_mesh('cuda', (world_size,))."
        )
    if mesh.ndim != 1:
        last = (mesh.mesh_dim_names or ["experts"])[-1]
        raise FlowError(
            f"The mesh has shape {tuple(mesh.shape)}, but experts are split along one dimension. "
            f"Pass that one, as in mesh[{last!r}]."
        )
    if mesh.get_coordinate() is None:
        raise FlowError(f"Rank {dist.get_rank()} is not in the mesh. Pass one that holds it.")


def _layers_to_shard(model: nn.Module, mesh: DeviceMesh) -> dict[str, StackedExperts]:
    modules = dict(modules_by_path(model))
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise guards.no_ddp()
    layers = {
        path: module for path, module in modules.items() if isinstance(module, StackedExperts)
    }
    if not layers:
        raise FlowError(
            "The model holds no GroupedMLP or GroupedLinear, and only those are sharded. Stack a "
            "switch's branches with patterns.group_branches, or convert a transformers block with "
            "hf.from_block."
        )
    others = {
        id(parameter): path
        for path, module in modules.items()
        if path not in layers
        for parameter in module.parameters(recurse=False)
    }
    for path, experts in layers.items():
        if fault := _fault(experts, mesh.size(), others):
            raise FlowError(f"The experts at {path!r} {fault}")
    return layers


def _fault(experts: StackedExperts, n_ranks: int, others: dict[int, str]) -> str | None:
    if parametrize.is_parametrized(experts):
        return "are parametrized. Merge that in with remove_parametrizations first."
    stacks = stacks_of(experts).values()
    if is_fsdp_managed(experts) or any(isinstance(stack, DTensor) for stack in stacks):
        return "are sharded already. Call expert_parallel once, and before fully_shard."
    if any(isinstance(stack, QuantizedWeight) for stack in stacks):
        return "are quantized, and can't be divided. Shard the float model."
    if not all(isinstance(stack, nn.Parameter) for stack in stacks):
        return "have weights that are not parameters. Make them parameters again."
    if experts.n_experts % n_ranks:
        return (
            f"don't divide among the ranks: there are {count_of(experts.n_experts, 'expert')} for "
            f"{n_ranks} ranks. Use a multiple of {n_ranks} experts, or a smaller mesh."
        )
    for stack in stacks:
        if id(stack) in others:
            return f"share a weight with {others[id(stack)]!r}. Give that module a copy."
    return None


def _agree_on(layers: dict[str, StackedExperts], mesh: DeviceMesh) -> list[int]:
    """A number for each layer, once it is certain that all ranks have the same layers."""
    outline = [
        (path, name, tuple(stack.shape), stack.dtype, "meta" if stack.is_meta else "real")
        for path, experts in layers.items()
        for name, stack in stacks_of(experts).items()
    ]
    gathered: list[Any] = [None] * mesh.size()
    numbers = [next(_layer_numbers) for _ in layers]
    dist.all_gather_object(gathered, (outline, numbers), mesh.get_group())
    first, numbers = gathered[0]
    for theirs, _ in gathered:
        for a, b in itertools.zip_longest(first, theirs, fillvalue="nothing"):
            if a != b:
                raise FlowError(
                    f"The ranks have different experts: one has {a}, and another {b}. Build the "
                    "same model on every rank."
                )
    return list(numbers)
