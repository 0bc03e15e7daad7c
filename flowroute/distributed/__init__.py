"""Expert parallelism: each rank holds some of the experts, and rows travel to them."""

from .checkpoints import load_checkpoint, save_checkpoint
from .clipping import clip_grad_norm_
from .sharding import expert_parallel, expert_parameters

__all__ = [
    "clip_grad_norm_",
    "expert_parallel",
    "expert_parameters",
    "load_checkpoint",
    "save_checkpoint",
]
