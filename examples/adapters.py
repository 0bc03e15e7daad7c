"""Send each row of a batch to the adapter for its domain, on top of a frozen pretrained encoder.

The task is to predict masked tokens in three domains: Python's manual, the docstrings of its
standard library, and the code of that library. The script downloads a model of 90 MB.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm, trange
from transformers import AutoModel, AutoTokenizer

from flowroute import Flow, FlowBuilder, Switch, record
from flowroute.routers import InputRouter

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DOMAINS = ("manual", "docstrings", "code")
LENGTH, N_MASKED = 48, 8  # the number of tokens in a row, and how many of them are masked
N_CLASSES, RANK = 500, 64  # how many of the commonest tokens may be masked; an adapter's width


def adapter(dim: int, rank: int) -> nn.Module:
    up = nn.Linear(rank, dim, bias=False)
    nn.init.zeros_(up.weight)  # so that all variants start as the same function
    return nn.Sequential(nn.Linear(dim, rank), nn.GELU(), up)


def make_flow(dim: int, variant: str) -> Flow:
    """A flow that maps the encoder's states `[rows, N_MASKED, dim]` and the domains to logits."""
    head = nn.Linear(dim, N_CLASSES)
    builder = FlowBuilder(nn.LayerNorm(dim)).input("domain")
    if variant == "per domain":
        switch = Switch(InputRouter("domain"), {name: adapter(dim, RANK) for name in DOMAINS})
        builder.also(switch, name="adapters").using("domain")
    elif variant == "shared":  # the same compute per row as "per domain"
        builder.also(adapter(dim, RANK))
    elif variant == "shared, wide":  # the same number of parameters as "per domain"
        builder.also(adapter(dim, RANK * len(DOMAINS)))
    return builder.through(head).build()


def read_documents(n_modules: int | None) -> list[list[str]]:
    """For each domain, its documents: the topics of the manual, or the library's modules."""
    manual, docstrings, code = [], [], []
    seen: set[str] = set()  # Topics quote each other, which would leak the held-out ones.
    for topic in sorted(topics.values(), key=len):
        manual.append(" ".join(part for part in topic.split("\n\n") if part not in seen))
        seen.update(topic.split("\n\n"))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[:n_modules]:
        tree, texts = ast.parse(path.read_bytes()), []
        for node in ast.walk(tree):
            documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
            if isinstance(node, documented) and (text := ast.get_docstring(node)):
                texts.append(text)
                node.body = node.body[1:] or [ast.Pass()]
        docstrings.append(" ".join(texts))
        code.append(ast.unparse(tree))
    return [manual, docstrings, code]


def cut(tokenizer: Any, documents: list[str]) -> Tensor:
    """Cut the documents into shuffled rows of token ids `[rows, LENGTH]` that don't overlap."""
    lists = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    rows = torch.tensor([token for tokens in lists for token in tokens]).unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows))]


@torch.no_grad()
def encode(encoder: Any, tokenizer: Any, rows: list[Tensor], classes: Tensor) -> TensorDataset:
    """Mask some tokens. Return the encoder's states there, the labels, and each row's domain."""
    ids = torch.cat(rows)
    domain = torch.cat([torch.full((len(part),), n) for n, part in enumerate(rows)])
    eligible = torch.isin(ids, classes)
    enough = eligible.sum(1) >= N_MASKED
    ids, domain = ids[enough], domain[enough]
    places = torch.multinomial(eligible[enough].float(), N_MASKED)  # [rows, N_MASKED]
    masked = ids.scatter(1, places, tokenizer.mask_token_id)
    masked = nn.functional.pad(masked, (1, 1), value=tokenizer.sep_token_id)
    masked[:, 0] = tokenizer.cls_token_id
    states = [
        encoder(masked[batch]).last_hidden_state.take_along_dim(places[batch, :, None] + 1, 1)
        for batch in tqdm(torch.arange(len(ids)).split(32), desc="encoding", unit="batch")
    ]
    labels = torch.searchsorted(classes, ids.gather(1, places))
    return TensorDataset(torch.cat(states), labels, domain)


def train(flow: Flow, data: TensorDataset, epochs: int, seed: int, name: str) -> None:
    batches = DataLoader(data, 32, shuffle=True, generator=torch.Generator().manual_seed(seed))
    optimizer = torch.optim.AdamW(flow.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(batches))
    for _ in trange(epochs, desc=name, unit="epoch"):
        for states, labels, domain in batches:  # every batch mixes the domains
            optimizer.zero_grad()
            cross_entropy(flow(states, domain=domain).mT, labels).backward()
            optimizer.step()
            schedule.step()


def frequencies(data: TensorDataset) -> Tensor:
    """A baseline: logits `[domains, N_CLASSES]` from each domain's token frequencies alone."""
    _, labels, domain = data.tensors
    parts = (labels[domain == n].flatten() for n in range(len(DOMAINS)))
    return torch.stack([part.bincount(minlength=N_CLASSES) for part in parts]).log1p()


def report(name: str, logits: Tensor, labels: Tensor, domain: Tensor) -> None:
    losses = cross_entropy(logits.mT, labels, reduction="none")
    by_domain = "".join(f"{losses[domain == n].mean():>12.3f}" for n in range(len(DOMAINS)))
    accuracy = (logits.argmax(-1) == labels).float().mean()
    print(f"{name:<16}{by_domain}{losses.mean():>12.3f}{accuracy:>12.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a BERT on the hub, or a folder")
    parser.add_argument("--rows", type=int, default=1500, help="most training rows per domain")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="60 rows per domain, of 10 modules")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    n_rows, n_modules = (60, 10) if args.quick else (args.rows, None)

    torch.manual_seed(args.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    encoder: Any = AutoModel.from_pretrained(args.model).eval().requires_grad_(False)
    seen, unseen = [], []
    for documents in read_documents(n_modules):  # a fifth of the documents is held out
        random.Random(args.seed).shuffle(documents)
        unseen.append(cut(tokenizer, documents[: len(documents) // 5])[: n_rows // 4])
        seen.append(cut(tokenizer, documents[len(documents) // 5 :])[:n_rows])
    classes = torch.cat(seen).flatten().bincount().topk(N_CLASSES).indices.sort().values
    # The encoder is frozen and runs before the adapters, so each row is encoded only once.
    training, held_out = (encode(encoder, tokenizer, rows, classes) for rows in (seen, unseen))

    flows = {}
    for variant in ("no adapter", "shared", "shared, wide", "per domain"):
        torch.manual_seed(args.seed)
        flows[variant] = make_flow(encoder.config.hidden_size, variant)
        train(flows[variant], training, args.epochs, args.seed, variant)

    states, labels, domain = held_out.tensors
    print(f"\nTrained on {len(training)} rows. The loss in nats on {len(held_out)} held-out rows:")
    print(" " * 16 + "".join(f"{title:>12}" for title in (*DOMAINS, "all", "accuracy")))
    guesses = frequencies(training)[domain, None].expand(-1, N_MASKED, -1)
    report("frequencies", guesses, labels, domain)
    with torch.no_grad():
        with record(flows["per domain"]) as rec:
            for variant, flow in flows.items():
                report(variant, flow(states, domain=domain), labels, domain)
        wrong = (domain + 1) % len(DOMAINS)
        report("wrong domain", flows["per domain"](states, domain=wrong), labels, domain)
    print(f"Held-out rows per adapter: {rec['adapters'].counts.tolist()}")


if __name__ == "__main__":
    main()
