"""Process groups: which ranks hold a module, and adding up vectors over them."""

import contextlib
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import FlowError, kind_of
from ..interop.pytorch import (
    children_of,
    fsdp_shards,
    is_device_mesh,
    is_distributed,
    is_dtensor,
    is_fsdp_unit,
)

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Ranks: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"
ProcessGroups = list["dist.ProcessGroup"]  # a sum over each in turn is a sum over all their ranks
K = TypeVar("K")


def process_group(group: Any) -> "dist.ProcessGroup | None":
    """The checked `group=` of a public function."""
    if is_device_mesh(group):
        if group.ndim != 1:
            raise FlowError(
                f"`group` is a mesh of shape {tuple(group.shape)}. Pass one of its dimensions, or "
                "torch.distributed.group.WORLD for all ranks."
            )
        return group.get_group()  # type: ignore[no-any-return]
    if group is not None and not (is_distributed() and isinstance(group, dist.ProcessGroup)):
        raise FlowError(
            f"`group` is {kind_of(group)}. Pass a process group that this rank is in, such as "
            "torch.distributed.group.WORLD, or a DeviceMesh of one dimension."
        )
    return group


def device_of(model: nn.Module) -> torch.device:
    """The accelerator that holds the model, or else the CPU."""
    devices = (x.device for x in model.parameters())
    return next((x for x in devices if x.type not in ("cpu", "meta")), torch.device("cpu"))


def collectives_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """NCCL sends from the current GPU, which is the first on every rank unless the user set it."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.accelerator.device_index(device.index)


def sum_over_ranks(
    vectors: Mapping[K, Tensor], group: "dist.ProcessGroup | None", device: torch.device
) -> dict[K, Tensor]:
    """The sum of each vector over the ranks, as float64 on the CPU. With no group, this rank's.

    The keys are plain data. Ranks may differ in them and in the lengths, since a switch inside an
    idle branch is not called: what a rank lacks counts as zeros. `device` is the model's.
    """
    own = _read(vectors)
    if group is None:
        return own
    with collectives_on(device):
        lengths = _common_lengths({key: len(x) for key, x in own.items()}, group)
    if not lengths:
        return {}
    flat = torch.zeros(sum(lengths.values()), dtype=torch.float64, device="cpu")
    parts = dict(zip(lengths, flat.split(list(lengths.values())), strict=True))
    for key, vector in own.items():
        parts[key][: len(vector)] = vector
    with collectives_on(device):
        flat.copy_(_all_reduce(flat, dist.ReduceOp.SUM, group))
    return parts


def _read(vectors: Mapping[K, Tensor]) -> dict[K, Tensor]:
    """One read for each device and type. Not every device has float64."""
    kinds: dict[Any, list[K]] = {}
    for key, vector in vectors.items():
        kinds.setdefault((vector.device, vector.dtype), []).append(key)
    found: dict[K, Tensor] = {}
    for keys in kinds.values():
        flat = torch.cat([vectors[key].detach() for key in keys]).cpu().double()
        found.update(zip(keys, flat.split([len(vectors[key]) for key in keys]), strict=True))
    return {key: found[key] for key in vectors}


def _common_lengths(lengths: dict[K, int], group: "dist.ProcessGroup") -> dict[K, int]:
    """The keys of all ranks, in one order. Gathering them grows with the ranks, so ask first."""
    checksum = zlib.crc32(repr(lengths).encode(errors="backslashreplace"))
    extremes = _all_reduce(
        torch.tensor([checksum, -checksum], device="cpu"), dist.ReduceOp.MAX, group
    )
    if extremes.tolist() == [checksum, -checksum]:
        return lengths
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, lengths, group)
    longest: dict[K, int] = {}
    for theirs in gathered:
        longest |= {key: max(length, longest.get(key, 0)) for key, length in theirs.items()}
    return longest


def _all_reduce(values: Tensor, op: Any, group: "dist.ProcessGroup") -> Tensor:
    if "cpu:" not in dist.get_backend_config(group):  # NCCL takes nothing but GPU tensors
        values = values.to(torch.accelerator.current_accelerator())
    dist.all_reduce(values, op, group)
    return values.cpu()


def holders_of(model: nn.Module) -> dict[nn.Module, ProcessGroups]:
    """Which ranks hold a copy of each module, as the nearest DDP or FSDP2 around it tells."""
    found: dict[nn.Module, ProcessGroups] = {}
    seen: set[nn.Module] = set()
    stack: list[tuple[nn.Module, ProcessGroups]] = [(model, [])]
    while stack:
        module, groups = stack.pop()
        if module is None or module in seen:
            continue
        seen.add(module)
        if groups := _own_groups(module) or groups:
            found[module] = groups
        stack += [(child, groups) for child in children_of(module).values()]
    return found


def _own_groups(module: Any) -> ProcessGroups:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [module.process_group]
    weights: list[Any] = []
    if is_fsdp_unit(module):
        weights = [shard for _, _, shard in fsdp_shards(module)]
    elif hasattr(module, "update_from_load"):  # its unit may be outside of the model that we got
        weights = list(module.parameters())
    meshes = [weight.device_mesh for weight in weights if is_dtensor(weight)]
    return meshes[0].get_all_groups() if meshes else []
