"""What a record, a replay and scoring the experts add to a stock model of `transformers`.

python -m benchmarks.stock
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from flowroute import patterns, record, replay

from .timing import describe, interleave, ratio

# family, dim, hidden, experts, k
MODELS = [("qwen3_moe", 128, 64, 16, 2), ("granitemoe", 1024, 512, 32, 8)]
TOKENS = (1, 512)
N_LAYERS = 4


def contenders(model: Any, ids: torch.Tensor) -> dict[str, Callable[[], object]]:
    def plain(**options: Any) -> object:
        return model(ids, use_cache=False, **options)

    def recorded() -> Any:
        with record(model) as rec:
            plain()
        return rec.choices()

    def replayed() -> object:
        with replay(model, choices):
            return plain()

    choices = recorded()
    return {
        "plain": plain,
        "`output_router_logits`": lambda: plain(output_router_logits=True),
        "`record`": recorded,
        "`replay`": replayed,
        "`expert_scores`": lambda: patterns.expert_scores(model, [ids]),
    }


@torch.no_grad()
def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(describe(device))
    for family, dim, hidden, n_experts, k in MODELS:
        config = AutoConfig.for_model(
            family,
            **{"vocab_size": 1000, "hidden_size": dim, "num_hidden_layers": N_LAYERS},
            **{"intermediate_size": hidden, "moe_intermediate_size": hidden},
            **{"num_local_experts": n_experts, "num_experts_per_tok": k},
            **{"num_attention_heads": dim // 64, "num_key_value_heads": dim // 64},
        )
        model = AutoModel.from_config(config).to(device).eval()
        for n_tokens in TOKENS:
            ids = torch.randint(1000, (1, n_tokens), device=device)
            times = interleave(contenders(model, ids), 5, device)
            cells = [f"{name} {ratio(times, name, 'plain'):.2f}" for name in list(times)[1:]]
            print(f"{family}, dim {dim}, {n_tokens} tokens: {', '.join(cells)}")


if __name__ == "__main__":
    main()
