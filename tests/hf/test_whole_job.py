"""From a stock model to a stock folder, through every step of the manual's page."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from flowroute import hf, patterns

from .models import IDS, MATCHED, mixtures_in, two_layers

FOUR_IN_TWO_GROUPS = {"n_group": 2, "topk_group": 1}


@pytest.mark.parametrize("family", [*MATCHED, "llama", "mistral", "qwen2", "qwen3", "granite"])
def test_a_model_is_trained_pruned_saved_and_shared(family, tmp_path):
    has_groups = "n_group" in MATCHED.get(family, ())
    model = two_layers(family, **FOUR_IN_TWO_GROUPS if has_groups else {})
    assert (hf.convert(model) if family in MATCHED else patterns.upcycle(model, 8, k=2)) == 2
    before = model(IDS, labels=IDS).loss

    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "save_strategy": "no"}
    args = TrainingArguments(tmp_path, max_steps=3, learning_rate=0.02, **quiet)
    data = [{"input_ids": row, "labels": row} for row in IDS]
    Trainer(model, args, train_dataset=data, callbacks=[hf.RoutingCallback()]).train()
    assert model.eval()(IDS, labels=IDS).loss < before

    patterns.prune_experts(model, [{"input_ids": IDS}], keep=4)
    assert [len(layer.branches) for layer in mixtures_in(model)] == [4, 4]
    expected = model(IDS, output_router_logits=family in MATCHED)
    model.save_pretrained(tmp_path / "ours")
    model = hf.from_pretrained(tmp_path / "ours")
    for parameter in model.parameters():  # BLAS rounds by alignment, which a mapped file lacks
        parameter.data = parameter.data.clone()
    assert torch.equal(model(IDS).logits, expected.logits)

    hf.to_native(model).save_pretrained(tmp_path / "shared")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "shared")
    actual = stock(IDS, output_router_logits=True)
    assert_close(actual.logits, expected.logits, rtol=1e-4, atol=1e-4)
    if getattr(expected, "aux_loss", None) is not None:
        assert_close(actual.aux_loss, expected.aux_loss)
