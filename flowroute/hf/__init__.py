"""flowroute's experts inside `transformers` models, and their blocks as a `MoE`.

>>> import torch
>>> from transformers import MixtralConfig, MixtralForCausalLM
>>> config = MixtralConfig(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
>>> model = MixtralForCausalLM(config)
>>> register()
>>> model.set_experts_implementation("flowroute")
>>> model(torch.tensor([[1, 2, 3]])).logits.shape
torch.Size([1, 3, 9])
"""

try:
    import transformers.integrations.moe  # noqa: F401
except ImportError as error:
    raise ImportError(
        'flowroute.hf needs transformers 5. In a clone of flowroute, run: pip install ".[hf]"'
    ) from error

from ..interop.transformers import wrap_save_pretrained
from .blocks import _GatedExpert, convert, from_block  # noqa: F401  (pickles name the class here)
from .exits.build import early_exit
from .experts import register, route_lora
from .loading import from_pretrained
from .native import to_native
from .quantizing import QuantizationConfig
from .training import RoutingCallback

__all__ = [
    "QuantizationConfig",
    "RoutingCallback",
    "convert",
    "early_exit",
    "from_block",
    "from_pretrained",
    "register",
    "route_lora",
    "to_native",
]

wrap_save_pretrained()
