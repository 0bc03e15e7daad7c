"""Expert parallelism and DDP, on processes that it starts on this machine.

python -m benchmarks.distributed [--only memory traffic idle steps]

It uses a GPU for each process where there are enough, and else gloo on the CPU.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from flowroute import GroupedMLP, MoE, Switch
from flowroute.distributed import expert_parallel, expert_parameters
from flowroute.routers import InputRouter

from .timing import describe, interleave, ratio


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def mesh_on(device: torch.device) -> Any:
    return init_device_mesh(device.type, (dist.get_world_size(),))


def memory(device: torch.device) -> None:
    """What a rank holds after an AdamW step, for experts that were built on the meta device."""
    experts = expert_parallel(GroupedMLP(512, 1024, 32, device="meta"), mesh_on(device))
    experts.to_empty(device=device).reset_parameters()
    optimizer = torch.optim.AdamW(experts.parameters())
    index = torch.randint(32, (256, 2), device=device)
    experts(torch.randn(256, 512, device=device), index, None).sum().backward()
    optimizer.step()
    held: list[Any] = [
        tensor
        for weight in experts.parameters()
        for tensor in (weight, weight.grad, *optimizer.state[weight].values())
        if tensor is not None and tensor.ndim
    ]
    own = sum(tensor.to_local().untyped_storage().nbytes() for tensor in held)
    share = own / sum(tensor.numel() * tensor.itemsize for tensor in held)
    say(f"memory, {dist.get_world_size()} ranks: {own / 2**20:.0f} MiB each, {share:.3f} of all")


def traffic(device: torch.device) -> None:
    """Bytes that leave a rank in both passes, beside a row's trips to the ranks that it needs."""
    rank, world, tokens, dim = dist.get_rank(), dist.get_world_size(), 4096, 1024
    for n_experts, k in [(8, 2), (64, 8)]:
        experts = GroupedMLP(dim, 8, n_experts, device=device, dtype=torch.bfloat16)
        expert_parallel(experts, mesh_on(device))
        x = torch.randn(tokens, dim, device=device, dtype=torch.bfloat16, requires_grad=True)
        weight, index = torch.rand(tokens, n_experts, device=device, requires_grad=True).topk(k)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            experts(x, index, weight).sum().backward()
        sent = 0
        for _, rows, *splits in (call.args for call in spy.call_args_list):
            stays = splits[1][rank] if splits else len(rows) // world
            sent += (len(rows) - stays) * rows.shape[1] * rows.itemsize
        owners = index // (n_experts // world)
        trips = sum((owners == other).any(1).sum() for other in range(world) if other != rank)
        row = 4 * dim * x.itemsize  # there and back, in each pass
        sums = torch.tensor([sent, trips * row, (owners != rank).sum() * row], device=device)
        dist.all_reduce(sums)
        ours, least, per_slot = (sums / (tokens * world)).tolist()
        say(
            f"bytes per token, {world} ranks, {k} of {n_experts}: {ours:.0f}, minimum {least:.0f} "
            f"({ours / least:.3f}), a copy per slot {per_slot:.0f}"
        )


def backward(model: nn.Module, x: Tensor, **kwargs: Any) -> None:
    model(x, **kwargs).square().mean().backward()


def compare(steps: dict[str, Any], device: torch.device, rounds: int) -> dict[str, list[float]]:
    """A fixed number of rounds, so that the ranks stay in step."""

    def reset() -> None:
        for step in steps.values():
            step.args[0].zero_grad()
        dist.barrier()

    return interleave(steps, 0, device, reset, fewest=rounds)


def idle(device: torch.device) -> None:
    """A DDP step with zeros for idle branches, over the fastest one that does without."""
    for rows, width, hidden, n in [(128, 64, 128, 4), (4096, 256, 1024, 8), (8192, 256, 256, 64)]:
        layers = [(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(n)]
        branches = [nn.Sequential(*parts).to(device) for parts in layers]
        x = torch.randn(rows, width, device=device, requires_grad=True)
        found = []
        for n_busy in (n, n // 2):
            to = (torch.arange(rows, device=device) % n_busy * (n // n_busy) + dist.get_rank()) % n
            steps = {}
            for how in ("auto", "skip"):
                switch = Switch(InputRouter("to"), copy.deepcopy(branches), idle=how)
                must_search = how == "skip" and n_busy < n
                model = DistributedDataParallel(switch, find_unused_parameters=must_search)
                steps[how] = functools.partial(backward, model, x, to=to)
            found.append(ratio(compare(steps, device, 300 if rows < 1000 else 25), "auto", "skip"))
        say(f"idle, {rows, width, hidden, n}: none idle {found[0]:.3f}, half idle {found[1]:.3f}")


def steps(device: torch.device) -> None:
    """Forward and backward through a `MoE`, in each way of spreading it."""
    mesh, (dim, hidden, n_experts, k) = mesh_on(device), (128, 256, 16, 2)
    layer = MoE(dim, hidden, n_experts, k, device=device)
    sharded = expert_parallel(copy.deepcopy(layer), mesh)
    models: dict[str, Any] = {
        "experts": fully_shard(sharded, mesh=mesh, ignored_params=expert_parameters(sharded)),
        "fsdp": fully_shard(copy.deepcopy(layer), mesh=mesh, reshard_after_forward=True),
        "ddp": DistributedDataParallel(layer),
    }
    for tokens in (128, 1024, 4096, 16384):
        x = torch.randn(tokens, dim, device=device, requires_grad=True)
        contenders = {name: functools.partial(backward, model, x) for name, model in models.items()}
        times = compare(contenders, device, 11)
        say(
            f"step, {tokens} tokens a rank: {statistics.median(times['experts']) * 1e3:.0f} ms; "
            f"FSDP takes {ratio(times, 'fsdp', 'experts'):.2f} times as long, "
            f"DDP {ratio(times, 'ddp', 'experts'):.2f}"
        )


# With the numbers of ranks. Those that are timed have no more than a small machine has cores.
SECTIONS: dict[Callable[[torch.device], None], tuple[int, ...]] = {
    memory: (1, 2, 4),
    traffic: (2, 4),
    idle: (2,),
    steps: (2,),
}


def on_rank(rank: int, world: int, store: str, names: list[str]) -> None:
    device = (
        torch.device("cuda", rank) if torch.cuda.device_count() >= world else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(max(torch.get_num_threads() // world, 1))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store, None, world, rank)
    say(f"{world} ranks: {describe(device)}")
    for section, worlds in SECTIONS.items():
        if world in worlds and section.__name__ in names:
            torch.manual_seed(rank)
            section(device)
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # for the reason, see examples/train_distributed.py


def main() -> None:
    names = [section.__name__ for section in SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    only = parser.parse_args().only
    for world in sorted({n for key, ns in SECTIONS.items() if key.__name__ in only for n in ns}):
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            torch.multiprocessing.spawn(on_rank, (world, store, only), nprocs=world)  # type: ignore[attr-defined]


if __name__ == "__main__":
    main()
