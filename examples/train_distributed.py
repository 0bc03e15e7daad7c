"""Train a byte-level mixture of experts on Python's own manual, on several processes.

    torchrun --nproc-per-node 2 examples/train_distributed.py --parallel experts

Each process uses its own GPU if the machine has GPUs, and the CPU otherwise. With --checkpoint, a
second run resumes from the weights that the first run saved. The second run may use another number
of processes and another --parallel.
"""

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm, trange

from flowroute import Flow, FlowBuilder, GroupedMLP, MoE, record, update_routers
from flowroute.distributed import (
    clip_grad_norm_,
    expert_parallel,
    expert_parameters,
    load_checkpoint,
    save_checkpoint,
)

CONTEXT, DIM, N_EXPERTS = 8, 128, 8


def build() -> Flow:
    """A flow that maps the last CONTEXT bytes to the logits of the next byte."""
    builder = FlowBuilder(nn.Embedding(256, DIM // CONTEXT)).through(nn.Flatten())
    for name in ("first", "second"):
        experts = MoE(DIM, 2 * DIM, N_EXPERTS, k=2, bias_rate=1e-3)
        builder.also(FlowBuilder(nn.RMSNorm(DIM)).through(experts).build(), name=name)
    return builder.through(nn.RMSNorm(DIM)).through(nn.Linear(DIM, 256)).build()


def spread(model: nn.Module, how: str, expert_ranks: int, device: torch.device) -> nn.Module:
    world = dist.get_world_size()
    if how == "ddp":
        return DistributedDataParallel(model.to(device))
    everyone = init_device_mesh(device.type, (world,))
    if how == "fsdp":
        fully_shard(model, mesh=everyone)
    elif expert_ranks in (0, world):
        expert_parallel(model, everyone)
        fully_shard(model, mesh=everyone, ignored_params=expert_parameters(model))
    else:
        shape = (world // expert_ranks, expert_ranks)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("data", "experts"))
        expert_parallel(model, mesh["experts"])
        for module in model.modules():
            if isinstance(module, GroupedMLP):
                fully_shard(module, mesh=mesh["data"])
        fully_shard(model, mesh=everyone)
    return model


def own_rows(windows: Tensor, n_rows: int, generator: torch.Generator) -> Tensor:
    """This rank's share of a global batch. The global batch is the same for any world size."""
    picks = torch.randint(len(windows), (n_rows,), generator=generator)
    return windows[picks.tensor_split(dist.get_world_size())[dist.get_rank()]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parallel", choices=["experts", "fsdp", "ddp"], default="experts")
    parser.add_argument("--expert-ranks", type=int, default=0, help="per expert group; 0 is all")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--quick", dest="steps", action="store_const", const=15, help="15 steps")
    parser.add_argument("--batch", type=int, default=512, help="rows over all ranks")
    parser.add_argument("--checkpoint", type=Path, help="a folder to load from and save to")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first, world = dist.get_rank() == 0, dist.get_world_size()

    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, CONTEXT + 1, 1)
    generator = torch.manual_seed(args.seed).clone_state()
    model = spread(build(), args.parallel, args.expert_ranks, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if args.checkpoint and (args.checkpoint / ".metadata").exists():
        load_checkpoint(args.checkpoint, model, optimizer)

    for step in trange(args.steps, disable=not is_first):
        batch = own_rows(windows, args.batch, generator).to(device)
        with record(model, group=dist.group.WORLD) as rec:
            logits = model(batch[:, :-1])
        # Gradients are averaged over the ranks, so this scaling gives the mean over the global
        # batch, even if the ranks have different numbers of rows.
        loss = (
            nn.functional.cross_entropy(logits, batch[:, -1], reduction="sum") * world / args.batch
        )
        optimizer.zero_grad()
        (loss + rec.aux_loss).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        update_routers(model, rec)
        if step in (0, args.steps - 1):
            dist.all_reduce(mean := loss.detach() / world)
            if is_first:
                load = rec["first.moe"].counts.tolist()
                tqdm.write(f"step {step + 1}: loss {mean:.4f}, rows per expert {load}")

    if args.checkpoint:
        save_checkpoint(args.checkpoint, model, optimizer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # A thread of gloo's may still be freeing a tensor, and aborts the process if Python shuts down
    # meanwhile. torch's caches of sharded tensors keep that thread alive, so skip the shutdown.
    sys.stdout.flush()
    os._exit(0)
