"""Draw which experts a real mixture-of-experts checkpoint uses, per layer, on prose and on code.

The script downloads 2.5 GB, and needs about 8 GB of memory in float32.
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer, ByT5Tokenizer, GraniteMoeConfig

from flowroute import record

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def load(name: str, quick: bool) -> tuple[Any, Any]:
    if not quick:
        model = AutoModel.from_pretrained(name, dtype=torch.float32)
        return AutoTokenizer.from_pretrained(name), model
    print("Quick mode: a tiny random Granite that reads bytes, and not the checkpoint.")
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4}
    config = GraniteMoeConfig(vocab_size=384, num_hidden_layers=3, **sizes)
    return ByT5Tokenizer(), AutoModel.from_config(config)


def read_prose() -> list[str]:
    """The plain paragraphs of Python's manual, without its listings, tables and headings."""
    parts = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    return [" ".join(part.split()) for part in parts if part[:1].isalpha() and part.endswith(".")]


def read_code(n_modules: int) -> list[str]:
    """Functions of Python's library, without their comments and docstrings, which are prose."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    functions = []
    for path in random.sample(paths, n_modules):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                node.body = node.body[1:] if ast.get_docstring(node) else node.body
                functions.append(node)
    return [ast.unparse(node) for node in functions if node.body]


@torch.no_grad()
def usage(model: Any, tokenizer: Any, texts: list[str], n_rows: int, length: int) -> Tensor:
    """The percentage of a row's tokens that use each expert: `[rows, layers, experts]`."""
    ids: list[int] = []
    for text in random.sample(texts, len(texts)):
        if len(ids) < n_rows * length:
            ids += tokenizer(text + "\n\n", add_special_tokens=False)["input_ids"]
    counts = []
    for row in tqdm(torch.tensor(ids).unfold(0, length, length)[:n_rows], unit="row"):
        with record(model) as rec:
            model(row[None].to(model.device), use_cache=False)
        counts.append(torch.stack([layer.counts for layer in rec.values()]))
    return 100 * torch.stack(counts) / length


def moved(one: Tensor, other: Tensor) -> Tensor:
    """Per layer, the percentage of the load that must move to turn one usage into the other."""
    return 50 * (one - other).abs().sum(-1) / one.sum(-1)


def draw(prose: Tensor, code: Tensor, distances: dict[str, Tensor], title: str) -> Figure:
    """`prose` and `code` are `[layers, experts]`."""
    order = (code - prose).argsort()  # the order of experts is arbitrary, so sort each layer
    prose, code = prose.gather(1, order), code.gather(1, order)
    figure = Figure(figsize=(12, 5), layout=ConstrainedLayoutEngine(w_pad=0.08, h_pad=0.08))
    figure.suptitle(title, fontsize=13, fontweight="bold")
    *maps, lines = figure.subplots(1, 4, sharey=True, width_ratios=[4, 4, 4, 3])
    across = "experts, sorted by code minus prose"
    for ax, shares, name in zip(maps, (prose, code), ("Prose", "Code"), strict=False):
        image = ax.imshow(shares, cmap="Purples", vmin=0, vmax=100, aspect="auto")
        ax.set(title=name, xticks=[], xlabel=across)
    label = f"tokens that use the expert, % (even use is {prose.mean():.0f})"
    figure.colorbar(image, ax=maps[:2], location="bottom", label=label, aspect=50)
    limit = float((code - prose).abs().max())
    image = maps[2].imshow(code - prose, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    maps[2].set(title="Code minus prose", xticks=[], xlabel=across)
    figure.colorbar(image, ax=maps[2], location="bottom", label="percentage points", aspect=24)
    maps[0].set(ylabel="layer", yticks=range(0, len(prose), 2), ylim=(-0.5, len(prose) - 0.5))
    for (name, distance), colour in zip(distances.items(), ("k", "C0", "C3"), strict=True):
        lines.plot(distance, range(len(distance)), ".-", color=colour, label=name)
    lines.set(title="Two samples", xlabel="load that moves, %", xlim=(0, None))
    legend = lines.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), frameon=False)
    legend.set_in_layout(False)  # beside the colour bars, not above them
    lines.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a Granite MoE on the hub, or a folder")
    parser.add_argument("--rows", type=int, default=16, help="rows of each kind of text; 2 or more")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--output", type=Path, default="granite_usage.png")
    parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.rows < 2:
        parser.error("--rows must be 2 or more, to compare two halves")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    tokenizer, model = load(args.model, args.quick)
    model.to(args.device).eval()

    texts = read_prose(), read_code(5 if args.quick else 60)
    prose, code = (usage(model, tokenizer, kind, args.rows, args.length) for kind in texts)
    # Two halves of one kind of text show how much of a difference is chance.
    prose_a, prose_b, code_a, code_b = (h.mean(0) for x in (prose, code) for h in x.chunk(2))
    distances = {
        "prose and code": (moved(prose_a, code_a) + moved(prose_b, code_b)) / 2,
        "prose and prose": moved(prose_a, prose_b),
        "code and code": moved(code_a, code_b),
    }
    k, n_experts = prose[0, 0].sum() / 100, prose.shape[-1]
    name = "A tiny random Granite" if args.quick else args.model
    title = f"{name}: each token uses {k:.0f} of {n_experts} experts in each layer"
    draw(prose.mean(0), code.mean(0), distances, title).savefig(args.output, dpi=130)

    print(f"{title}.\nThe load that moves between two samples, in %:")
    print("layer" + "".join(f"{pair:>18}" for pair in distances))
    for number, cells in enumerate(zip(*distances.values(), strict=True)):
        print(f"{number:>5}" + "".join(f"{cell:>18.1f}" for cell in cells))
    print(f"Wrote {args.output}.")


if __name__ == "__main__":
    main()
