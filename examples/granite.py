"""Run a real mixture-of-experts checkpoint with its stock experts and with flowroute's.

The script downloads 2.5 GB, and needs about 8 GB of memory in float32.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, GraniteMoeConfig

import flowroute.hf

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
IMPLEMENTATIONS = ("eager", "grouped_mm", "flowroute")
REQUEST = """\
Summarise this in one sentence.

A railway switch lets a train leave one track for another. Two tapered rails, the points, slide
sideways between the outer rails and guide the flanges of the wheels to the left or to the right.
Where the inner rails cross, a casting called the frog leaves a gap for the flanges, and guard rails
opposite it keep the wheels from taking the wrong side. Early switches were moved by hand with a
lever. Later, rods led from a signal box to every switch in a station, and a mechanical interlocking
made it impossible to clear a signal while the points lay wrongly. Today an electric motor does the
work, and heaters keep the points free of ice."""


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random Granite that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    # With the default initializer_range, the experts would barely affect the generated tokens.
    config = GraniteMoeConfig(vocab_size=384, num_hidden_layers=2, initializer_range=0.3, **sizes)
    tokenizer = ByT5Tokenizer(chat_template="{{ messages[0].content[:200] }}")
    return tokenizer, AutoModelForCausalLM.from_config(config)


@torch.inference_mode()
def generate(model: Any, prompt: Tensor, n_tokens: int) -> tuple[list[int], float, float]:
    """Decode greedily. Return the tokens, the seconds of prefill, and the seconds per token."""
    tokens: list[int] = []
    ids, cache, clock = prompt, None, [time.perf_counter()]
    for _ in range(n_tokens):
        out = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = out.logits.argmax(-1), out.past_key_values
        tokens.append(int(ids))
        clock.append(time.perf_counter())
    return tokens, clock[1] - clock[0], (clock[-1] - clock[1]) / (n_tokens - 1)


def speed_up(runs: dict[str, list[Any]], column: int) -> Any:
    """The median over the rounds of flowroute's speed-up, against the faster stock experts."""
    return min(
        statistics.median(
            theirs[column] / ours[column]
            for theirs, ours in zip(results, runs["flowroute"], strict=True)
        )
        for name, results in runs.items()
        if name != "flowroute"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate; 2 or more")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0, help="for the weights of --quick")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    tokenizer, model = load(args.model, args.quick)
    model.to(args.device).eval()
    flowroute.hf.register()

    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": REQUEST}], add_generation_prompt=True, return_tensors="pt"
    )
    prompt = chat["input_ids"].to(args.device)
    runs: dict[str, list[tuple[list[int], float, float]]] = {name: [] for name in IMPLEMENTATIONS}
    # The implementations take turns, so that a busy machine slows all of them alike.
    for _ in trange(args.rounds, desc="rounds"):
        for name in IMPLEMENTATIONS:
            model.set_experts_implementation(name)
            runs[name].append(generate(model, prompt, args.tokens))

    print(f"\n{prompt.shape[1]} tokens of prompt. {tokenizer.decode(runs['flowroute'][0][0])!r}\n")
    print(f"{'':<12}{'prefill, tokens/s':>20}{'decoding, tokens/s':>21}")
    for name, results in runs.items():
        prefill = statistics.median(seconds for _, seconds, _ in results)
        decoding = statistics.median(seconds for _, _, seconds in results)
        print(f"{name:<12}{prompt.shape[1] / prefill:>20.1f}{1 / decoding:>21.2f}")
    print(f"{'speed-up':<12}{speed_up(runs, 1):>20.2f}{speed_up(runs, 2):>21.2f}")
    if len({tuple(tokens) for results in runs.values() for tokens, _, _ in results}) > 1:
        raise SystemExit("The implementations gave different tokens.")
    print("\nAll gave the same tokens.")


if __name__ == "__main__":
    main()
