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
_IMAGE = {"embedding_size": 8, "hidden_sizes": [8, 16, 16], "depths": [1, 1, 1]}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
_IDS = dict.fromkeys(
    ["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0
)
BY_STRUCTURE = {
    "xlm-roberta": FAMILIES["roberta"],
    "electra": _TEXT | {"embedding_size": 8},
    "mpnet": _TEXT,
    "deberta-v2": _TEXT | _RELATIVE | {"conv_kernel_size": 3, "pooler_hidden_size": 16},
    "modernbert": _TEXT | _IDS | {"local_attention": 4, "classifier_pooling": "mean"},
    "eurobert": _TEXT | _IDS | {"num_key_value_heads": 2, "mask_token_id": 1},  # slices its layers
    "resnet": _IMAGE,
    "convnext": _IMAGE | {"num_stages": 3, "patch_size": 2},
}
_OF_IMAGES = {"vit": 4, "resnet": 16, "convnext": 16}  # with their sizes


def classifier(family, **options):
    """Its classes are about equally common."""
    options = _SIZES | {"initializer_range": 0.2} | (FAMILIES | BY_STRUCTURE)[family] | options
    config = transformers.AutoConfig.for_model(family, **options)
    task = "Image" if family in _OF_IMAGES else "Sequence"
    model = getattr(transformers, f"AutoModelFor{task}Classification").from_config(config).eval()
    with torch.no_grad():
        last = [x for x in model.classifier.modules() if isinstance(x, torch.nn.Linear)][-1]
        last.bias -= model(**batch_of(family, 99)).logits.mean(0)
    return model


def batch_of(family, n_rows):
    if size := _OF_IMAGES.get(family):
        return {"pixel_values": torch.randn(n_rows, 3, size, size)}
    mask = torch.arange(12) < torch.randint(5, 13, (n_rows, 1))
    ids = torch.randint(2, 32, (n_rows, 12)).where(
        mask, int(family in ("roberta", "xlm-roberta", "mpnet"))
    )
    types = {} if family == "distilbert" else {"token_type_ids": torch.randint(2, (n_rows, 12))}
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), **types})


def with_exits(family, model=None, n_rows=1000, **options):
    batches = (batch_of(family, n_rows // 2) for _ in range(2))
    model = classifier(family) if model is None else model
    return hf.early_exit(model, batches, **{"agreement": 0.95, "progress": False} | options)
