"""Tiny random classifiers, and batches for them."""

import torch
import transformers

from flowroute import hf

_SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "num_labels": 3}
_TEXT = {"vocab_size": 32, "max_position_embeddings": 16, "intermediate_size": 8}
FAMILIES = {
    "bert": _TEXT,
    "distilbert": {"vocab_size": 32, "max_position_embeddings": 16, "hidden_dim": 8},
    "roberta": _TEXT | {"type_vocab_size": 2},
    "vit": {"image_size": 4, "patch_size": 2, "intermediate_size": 8},
}


def classifier(family, **options):
    """Its classes are about equally common."""
    options = _SIZES | {"initializer_range": 0.2} | FAMILIES[family] | options
    config = transformers.AutoConfig.for_model(family, **options)
    task = "Image" if family == "vit" else "Sequence"
    model = getattr(transformers, f"AutoModelFor{task}Classification").from_config(config).eval()
    with torch.no_grad():
        last = getattr(model.classifier, "out_proj", model.classifier)
        last.bias -= model(**batch_of(family, 99)).logits.mean(0)
    return model


def batch_of(family, n_rows):
    if family == "vit":
        return {"pixel_values": torch.randn(n_rows, 3, 4, 4)}
    mask = torch.arange(12) < torch.randint(5, 13, (n_rows, 1))
    ids = torch.randint(2, 32, (n_rows, 12)).where(mask, int(family == "roberta"))
    types = {} if family == "distilbert" else {"token_type_ids": torch.randint(2, (n_rows, 12))}
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), **types})


def with_exits(family, model=None, n_rows=1000, **options):
    batches = (batch_of(family, n_rows // 2) for _ in range(2))
    model = classifier(family) if model is None else model
    return hf.early_exit(model, batches, **{"agreement": 0.95, "progress": False} | options)
