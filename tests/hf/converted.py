"""Tiny language models that hold our layers."""

import transformers

import flowroute.hf
from flowroute.patterns import upcycle

from .test_experts import SMALL, tiny


def language_model(source):
    """`source` is "upcycle" or "from_block"."""
    if source == "upcycle":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
        assert upcycle(model, 4, k=2) == 1
    else:
        model = tiny("mixtral")
        model.model.layers[0].mlp = flowroute.hf.from_block(model.model.layers[0].mlp)
    return model
