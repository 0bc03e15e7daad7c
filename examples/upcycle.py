"""Turn every MLP of a real language model into a mixture of experts, and train it for a few steps.

The script downloads 270 MB, and needs about 6 GB of memory.
"""

import argparse
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import flowroute
from flowroute import patterns

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """\
A mixture of experts replaces one large feed-forward layer by many smaller ones. For each token, a
router scores the experts and picks the best few. Only those experts run, and their outputs are
added with the router's weights. The model can therefore have far more parameters than it uses for
any one token. Left alone, a router tends to favour a few experts, which then learn faster and are
favoured even more. A balance loss works against that by rewarding an even load. At scale, the
experts live on different devices, and the tokens travel to them and back in every layer. The cost
of that traffic often decides how many experts are worth having."""


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random Llama that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=384, num_hidden_layers=2, **sizes)
    return ByT5Tokenizer(), AutoModelForCausalLM.from_config(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--k", type=int, default=1, help="experts per token")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    tokenizer, model = load(args.model, args.quick)
    model.to(args.device).eval()
    ids = tokenizer(TEXT, return_tensors="pt")["input_ids"][:, :128].to(args.device)

    with torch.no_grad():
        dense, n_dense = model(ids).logits, model.num_parameters()
        count = patterns.upcycle(model, args.experts, args.k)
        routed = model(ids).logits
    print(f"{count} MLPs upcycled: {n_dense:,} parameters became {model.num_parameters():,}.")
    print(f"Logits of up to {dense.abs().max():.1f} differ by {(routed - dense).abs().max():.1e}.")
    torch.testing.assert_close(routed, dense, rtol=0, atol=1e-2)

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for step in tqdm(range(args.steps), desc="steps"):
        with flowroute.record(model) as rec:
            loss = model(ids, labels=ids).loss
        (loss + rec.aux_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        path, first = next(iter(rec.items()))
        tqdm.write(f"Step {step}: loss {loss.item():.3f}, {path} got {first.counts.tolist()}")


if __name__ == "__main__":
    main()
