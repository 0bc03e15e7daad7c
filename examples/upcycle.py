"""Upcycle a pretrained language model, train it, prune it, and save it for use without flowroute.

The script downloads 270 MB. It needs about 8 GB of memory, and 2.5 GB of disk for its two folders.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ByT5Tokenizer,
    DataCollatorForLanguageModeling,
    LlamaConfig,
    Trainer,
    TrainingArguments,
)

import flowroute.hf
from flowroute import patterns, record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What someone without flowroute runs. It gets the folder, and a file with an input and its logits.
RECEIVER = """
import sys
sys.modules["flowroute"] = None  # any import of it fails
import torch
from transformers import AutoModelForCausalLM
model, (ids, logits) = AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.load(sys.argv[2])
print(f"{type(model).__name__}'s logits differ by {(model(ids).logits - logits).abs().max():.1e}.")
torch.testing.assert_close(model(ids).logits, logits, rtol=0, atol=1e-2)
"""


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random Llama that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=384, num_hidden_layers=3, **sizes)
    return ByT5Tokenizer(), AutoModelForCausalLM.from_config(config)


def read_rows(tokenizer: Any, length: int) -> list[Any]:
    """The plain paragraphs of Python's manual, shuffled and tokenized."""
    parts = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
    texts = [text for text in dict.fromkeys(parts) if len(text) > 150 and text.endswith(".")]
    random.shuffle(texts)
    return [tokenizer(text, truncation=True, max_length=length) for text in texts]


@torch.no_grad()
def report(stage: str, model: Any, batch: Any) -> None:
    loss = model.eval()(**batch).loss
    print(f"{stage}: {model.num_parameters():,} parameters, held-out loss {loss:.3f}")


@torch.no_grad()
def logits_of(model: Any, batch: Any) -> Any:
    return model.eval()(batch["input_ids"][:1].to(model.device)).logits.cpu()


def run(args: argparse.Namespace, output: Path) -> None:
    tokenizer, model = load(args.model, args.quick)
    model.to(args.device)
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = read_rows(tokenizer, length=64)
    held_out, training_rows = collate(rows[:16]).to(args.device), rows[16:]
    report("Dense", model, held_out)

    dense = logits_of(model, held_out)
    count = patterns.upcycle(model, args.experts, args.k, where=lambda path: args.where in path)
    change = (logits_of(model, held_out) - dense).abs().max()
    print(f"{count} MLPs upcycled. Logits of up to {dense.abs().max():.1f} differ by {change:.1e}.")

    settings = TrainingArguments(
        str(output),
        max_steps=args.steps,
        learning_rate=1e-3 if args.quick else 1e-4,
        per_device_train_batch_size=4,
        logging_steps=5,
        save_strategy="no",
        use_cpu=args.device == "cpu",
        seed=args.seed,
    )
    callback = flowroute.hf.RoutingCallback()
    Trainer(model, settings, collate, training_rows, callbacks=[callback]).train()
    with record(model, valid=held_out["attention_mask"]) as rec:
        report("Trained", model, held_out)
    for path, entry in rec.items():
        print(f"  {path} got {entry.counts.tolist()}")

    batches = [collate(training_rows[n : n + 8]).to(args.device) for n in range(0, 32, 8)]
    patterns.prune_experts(model, batches, keep=args.keep or max(args.experts * 3 // 4, 2))
    report("Pruned", model, held_out)

    expected = logits_of(model, held_out)
    model.save_pretrained(output / "mixture")
    model = flowroute.hf.from_pretrained(output / "mixture").to(args.device)
    print(f"Reloaded, the logits differ by {(logits_of(model, held_out) - expected).abs().max()}.")

    flowroute.hf.to_native(model).save_pretrained(output / "shared")
    tokenizer.save_pretrained(output / "shared")
    torch.save((held_out["input_ids"][:1].cpu(), expected), output / "probe.pt")
    command = [sys.executable, "-c", RECEIVER, str(output / "shared"), str(output / "probe.pt")]
    received = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"In a process without flowroute, {received}", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument(
        "--where", default="layers.2", help="upcycle the MLPs with this in their path"
    )
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--k", type=int, default=2, help="experts per token")
    parser.add_argument("--keep", type=int, help="experts after pruning; by default three in four")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", type=Path, help="where to keep the two saved folders")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    with tempfile.TemporaryDirectory() as scratch:
        run(args, args.output or Path(scratch))


if __name__ == "__main__":
    main()
