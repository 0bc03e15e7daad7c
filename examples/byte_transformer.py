"""Compare a dense byte-level transformer with five routed ones at equal FLOPs, on held-out text."""

import argparse
import statistics
import sysconfig
import zlib
from math import log
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from tqdm import tqdm

from flowroute import GroupedMLP, MixtureOfDepths, MoE, record, summary, update_routers
from flowroute.routers import ExpertChoiceRouter, HashRouter

VARIANTS = ("dense", "top-k", "loss-free", "hash", "expert-choice", "mixture-of-depths")
DIM, HIDDEN, HEADS, LAYERS, CONTEXT, BATCH = 64, 192, 4, 4, 64, 16
QUICK_STEPS, QUICK_BATCHES = 20, 4
COUNTED_BATCHES = 16  # how many batches the FLOPs are counted on
PROMPT, SAMPLED_BYTES, QUICK_BYTES = b"The value of the ", 160, 8


def load_text() -> tuple[bytes, bytes]:
    """Split Python's help topics and modules, document by document, into training and held-out."""
    documents = {name: text.encode() for name, text in topics.items()}
    modules = Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")
    documents |= {path.name: path.read_bytes() for path in modules}
    train: list[bytes] = []
    held_out: list[bytes] = []
    for name, text in sorted(documents.items()):
        side = held_out if zlib.crc32(name.encode()) % 10 == 0 else train
        side.extend(text.splitlines(keepends=True))
    # Topics quote one another and modules share code, so drop held-out lines seen in training.
    seen = {line.strip() for line in train if len(line.strip()) >= 30}
    return b"".join(train), b"".join(line for line in held_out if line.strip() not in seen)


def make_batches(text: bytes, count: int, seed: int) -> Tensor:
    """Shuffled windows of text `[count, BATCH, CONTEXT + 1]`. All are used before any repeats."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    return windows[order[torch.arange(count * BATCH) % len(order)]].view(count, BATCH, -1).long()


def make_mlp(variant: str, layer: int) -> nn.Module:
    """A mixture has four times the weights of the dense MLP, and a byte uses a quarter of them."""
    match variant:
        case "top-k":
            return MoE(DIM, HIDDEN // 2, 8, k=2)
        case "loss-free":
            return MoE(DIM, HIDDEN // 2, 8, k=2, score="sigmoid", bias_rate=1e-3, balance_coef=0.0)
        case "hash":
            return MoE(DIM, HIDDEN, 4, router=HashRouter(4, seed=layer))
        case "expert-choice":
            return MoE(DIM, HIDDEN // 2, 8, router=ExpertChoiceRouter(DIM, 8, capacity_factor=2))
        case _:  # a dense MLP with the architecture of one expert
            return GroupedMLP(DIM, HIDDEN, 1).to_modules()[0]


class Block(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.mlp = mlp

    def forward(self, x: Tensor, **routing: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [batch, heads, bytes, DIM / heads]
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(self.mlp_norm(x), **routing)
        return out


class Transformer(nn.Module):
    def __init__(self, variant: str) -> None:
        super().__init__()
        self.variant = variant
        self.embedding = nn.Embedding(256, DIM)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, DIM))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 256))
        self.blocks = nn.ModuleList(Block(make_mlp(variant, layer)) for layer in range(LAYERS))
        if variant == "mixture-of-depths":  # two blocks on half of the bytes cost about one block
            self.blocks.append(Block(make_mlp(variant, LAYERS)))
            for layer in (1, 3):
                self.blocks[layer] = MixtureOfDepths(DIM, self.blocks[layer], 0.5, residual=True)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, ids=ids) if self.variant == "hash" else block(x)
        logits: Tensor = self.head(x)  # [batch, bytes, 256]
        return logits


def next_byte_loss(model: nn.Module, batch: Tensor) -> Tensor:
    return cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def train(model: nn.Module, batches: Tensor, label: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    steps = len(batches)
    for step, batch in enumerate(tqdm(batches, desc=label, unit="step", leave=False)):
        # The learning rate rises over the first tenth of the steps, and then falls to zero.
        optimizer.param_groups[0]["lr"] = 6e-3 * min(10 * (step + 1), (steps - step) / 0.9) / steps
        with record(model) as rec:
            loss = next_byte_loss(model, batch)
        optimizer.zero_grad()
        (loss + rec.aux_loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        update_routers(model, rec)  # moves the biases of the loss-free routers


@torch.no_grad()
def bits_per_byte(model: nn.Module, batches: Tensor) -> float:
    model.eval()
    return statistics.mean(next_byte_loss(model, batch).item() for batch in batches) / log(2)


@torch.no_grad()
def sample(model: nn.Module, prompt: bytes, count: int, seed: int) -> bytes:
    """Continue the prompt. In evaluation no router looks at later bytes, which don't exist yet."""
    model.eval()
    text, generator = list(prompt), torch.Generator().manual_seed(seed)
    for _ in range(count):
        logits = model(torch.tensor([text[-CONTEXT:]]))[0, -1]
        text.append(int(torch.multinomial((logits / 0.7).softmax(-1), 1, generator=generator)))
    return bytes(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=900, help="training steps of each model")
    parser.add_argument("--quick", action="store_true", help="one seed, and only a few batches")
    args = parser.parse_args()
    seeds, steps = (args.seeds[:1], QUICK_STEPS) if args.quick else (args.seeds, args.steps)

    train_text, held_out_text = load_text()
    print(f"{len(train_text):,} bytes to train on, and {len(held_out_text):,} held out.")
    count = QUICK_BATCHES if args.quick else (len(held_out_text) - 1) // (BATCH * CONTEXT)
    held_out = make_batches(held_out_text, count, seed=0)
    example = held_out[:COUNTED_BATCHES, :, :-1].flatten(0, 1)

    scores: dict[str, list[float]] = {variant: [] for variant in args.variants}
    costs = {}
    for seed in seeds:
        batches = make_batches(train_text, steps, seed)
        for variant in scores:
            torch.manual_seed(seed)
            model, label = Transformer(variant), f"{variant}, seed {seed}"
            train(model, batches, label)
            scores[variant].append(bits_per_byte(model, held_out))
            print(f"{label}: {scores[variant][-1]:.4f} bits per byte", flush=True)
            text = sample(model, PROMPT, QUICK_BYTES if args.quick else SAMPLED_BYTES, seed)
            print(f"{label} writes {text!r}", flush=True)
            # Expert choice and mixture of depths route differently in evaluation, so count both.
            costs[variant] = summary(model.train(), example), summary(model.eval(), example)

    line = "{:<20}{:>12}{:>12}{:>12}{:>11}{:>8}".format
    print("\n" + line("", "parameters", "FLOPs/byte", "held out", "bits/byte", "std"))
    for variant, bits in scores.items():
        flops = [f"{(cost.flops or 0) // example.numel():,}" for cost in costs[variant]]
        spread = f"{statistics.stdev(bits):.3f}" if len(bits) > 1 else "-"
        parameters = f"{costs[variant][0].parameters:,}"
        print(line(variant, parameters, *flops, f"{statistics.mean(bits):.3f}", spread))


if __name__ == "__main__":
    main()
