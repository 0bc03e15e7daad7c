"""examples/prune.py. An empty folder as --model shows that quick mode downloads nothing."""

import re

import pytest
import torch

from flowroute import patterns

from .running import run_here
from .test_pretrained import names_in

SMALL = ("--quick", "--rows=2", "--length=32", "--sums=2")


def test_pruning_takes_out_a_quarter_of_the_experts(tmp_path):
    printed = run_here("prune.py", *SMALL, "--solved=2", f"--model={tmp_path}")
    assert "tiny random" in printed
    assert "2 mixtures keep 24 experts each" in printed
    before, after = (int(n.replace(",", "")) for n in re.findall(r"  (\d+,\d+) ", printed))
    assert before - after == 2 * 8 * (3 * 64 * 32 + 64)


def test_the_perplexity_is_measured_on_other_text_and_has_a_limit(tmp_path, monkeypatch):
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(letter * 99 for letter in "abab"))
    tokens = {"judged": set(), "measured": set()}

    def prune(model, batches, keep):
        tokens["judged"] = {n for ids in batches for n in ids.flatten().tolist()}
        model.register_forward_pre_hook(  # `generate` passes keywords
            lambda _, x: tokens["measured"].update(x[0][0].tolist() if x else ())
        )
        model.lm_head.weight.data *= 50
        return {}

    monkeypatch.setattr(patterns, "prune_experts", prune)
    with pytest.raises(SystemExit, match="The limit is 1.15"):
        run_here("prune.py", *SMALL, f"--text={text}")
    assert len(tokens["judged"]) == len(tokens["measured"]) == 1
    assert tokens["judged"] != tokens["measured"]
    with pytest.raises(SystemExit, match="has 101 tokens, and 4096 are needed"):
        run_here("prune.py", "--quick", f"--text={text}")


def test_a_sum_is_right_if_the_last_generated_number_is():
    example = names_in("prune.py")
    tokenizer, model = example["load"]("", quick=True)
    answers = tokenizer(["1 + 2 = 3", "7, or 8"], padding=True, return_tensors="pt").input_ids
    model.generate = lambda input_ids, **_: torch.cat([input_ids, answers], 1)
    assert example["share_right"](model, tokenizer, [(1, 2), (3, 4)]) == 0.5
