"""Remove a quarter of the experts of a real mixture-of-experts checkpoint, and measure the cost.

One half of a text decides which experts to remove, and the other half measures the perplexity. That
can hide a collapse on other work, so the model also answers some sums, before and after.

The script downloads 2.5 GB, and needs about 8 GB of memory in float32.
"""

import argparse
import math
import random
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, GraniteMoeConfig

from flowroute import patterns

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random Granite that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    experts: dict[str, Any] = {"num_local_experts": 32, "num_experts_per_tok": 8}
    config = GraniteMoeConfig(vocab_size=384, num_hidden_layers=2, **sizes, **experts)
    return ByT5Tokenizer(), AutoModelForCausalLM.from_config(config)


def read_paragraphs(path: Path | None) -> list[str]:
    """The distinct paragraphs. By default those of Python's manual, without code and headings."""
    text = "\n\n".join(topics.values()) if path is None else path.read_text(encoding="utf-8")
    parts = [part for part in text.split("\n\n") if part.strip()]
    if path is None:
        parts = [" ".join(x.split()) for x in parts if x[:1].isalpha() and x.endswith(".")]
    return list(dict.fromkeys(parts))


def as_batches(tokenizer: Any, paragraphs: list[str], n_rows: int, length: int) -> list[Tensor]:
    """Batches of up to four rows of tokens, with no padding."""
    ids: list[int] = []
    for paragraph in paragraphs:
        if len(ids) < n_rows * length:
            ids += tokenizer(paragraph + "\n\n", add_special_tokens=False)["input_ids"]
    if len(ids) < n_rows * length:
        raise SystemExit(
            f"Half of the text has {len(ids)} tokens, and {n_rows * length} are needed. Pass a "
            "longer text with blank lines between its paragraphs, or lower --rows."
        )
    return list(torch.tensor(ids[: n_rows * length]).view(n_rows, length).split(4))


@torch.no_grad()
def perplexity(model: Any, batches: list[Tensor]) -> float:
    total = 0.0
    for ids in tqdm(batches, desc="perplexity"):
        total += len(ids) * model(ids, labels=ids, use_cache=False).loss.item()
    return math.exp(total / sum(map(len, batches)))


def sums(tokenizer: Any, pairs: list[tuple[int, int]], *, solved: bool = False) -> Any:
    """One batch of questions, padded on the left, and perhaps with their answers."""
    texts = []
    for a, b in pairs:
        text = f"What is {a} + {b}? Answer with the number alone."
        if tokenizer.chat_template:
            chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        texts.append(text + str(a + b) * solved)
    options = {"padding": True, "padding_side": "left", "add_special_tokens": False}
    return tokenizer(texts, return_tensors="pt", **options)


def share_right(model: Any, tokenizer: Any, pairs: list[tuple[int, int]]) -> float:
    """An answer is right if the last number that the model generates is the sum."""
    n_right = 0
    for start in tqdm(range(0, len(pairs), 25), desc="sums"):
        batch = sums(tokenizer, part := pairs[start : start + 25]).to(model.device)
        tokens = model.generate(**batch, max_new_tokens=16, do_sample=False)
        for (a, b), answer in zip(part, tokens[:, batch.input_ids.shape[1] :], strict=True):
            text = tokenizer.decode(answer, skip_special_tokens=True)
            n_right += re.findall(r"\d+", text)[-1:] == [str(a + b)]
    return n_right / len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Granite MoE on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file; by default, Python's manual")
    parser.add_argument("--keep", type=int, default=24, help="experts in each layer")
    parser.add_argument("--rows", type=int, default=16, help="rows from each half of the text")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--sums", type=int, default=200, help="questions to answer")
    parser.add_argument("--solved", type=int, default=0, help="other sums to judge the experts on")
    parser.add_argument("--limit", type=float, default=1.15, help="highest ratio of perplexities")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    tokenizer, model = load(args.model, args.quick)
    model.to(args.device).eval()

    paragraphs = read_paragraphs(args.text)
    random.shuffle(paragraphs)
    seen, held_out = (
        [ids.to(args.device) for ids in as_batches(tokenizer, half, args.rows, args.length)]
        for half in (paragraphs[::2], paragraphs[1::2])
    )

    pairs = random.sample(
        [(a, b) for a in range(10, 100) for b in range(10, 100)], args.sums + args.solved
    )
    asked, solved = pairs[: args.sums], pairs[args.sums :]
    seen += [dict(sums(tokenizer, solved, solved=True).to(args.device))] if solved else []  # type: ignore[list-item]

    right_before = share_right(model, tokenizer, asked)
    n_before, before = model.num_parameters(), perplexity(model, held_out)
    kept = patterns.prune_experts(model, tqdm(seen, desc="pruning"), args.keep)
    n_after, after = model.num_parameters(), perplexity(model, held_out)
    right_after = share_right(model, tokenizer, asked)

    print(f"\n{len(kept)} mixtures keep {args.keep} experts each.")
    print(f"{'':<8}{'parameters':>16}{'perplexity':>12}{'sums right':>12}")
    print(f"{'before':<8}{n_before:>16,}{before:>12.2f}{right_before:>12.1%}")
    print(f"{'after':<8}{n_after:>16,}{after:>12.2f}{right_after:>12.1%}")
    n_tokens = args.rows * args.length
    print(f"That is {after / before:.3f} times the perplexity, on {n_tokens:,} held-out tokens.")
    if after > args.limit * before:
        raise SystemExit(f"The limit is {args.limit}. Keep more experts, or judge on more --rows.")


if __name__ == "__main__":
    main()
