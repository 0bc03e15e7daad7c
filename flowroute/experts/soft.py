"""`SoftMoE`: experts that get mixtures of tokens."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, require_size
from ..interop.dynamo import compiled_by_structure
from ..interop.wrappers import active_module
from ..routers.scoring import LinearScorer, without_padding
from ..routing.branches import Branches
from ..routing.router_traits import RouterTraits
from ..routing.switch import Switch


class SoftMoE(nn.Module):
    """Each expert runs on weighted means of a sequence's tokens, and each token mixes the results.

    Nothing is dropped and nothing needs balancing. Every token's result depends on all tokens of
    its sequence, later ones too, so this does not suit a causal model.

    Args:
        dim: The width of the tokens.
        branches: The experts: a `GroupedMLP`, or any branches of a `Switch`.
        slots: How many mixtures each expert gets from a sequence.

    >>> from flowroute import GroupedMLP
    >>> SoftMoE(16, GroupedMLP(16, 32, n_experts=4), slots=2)(torch.randn(3, 10, 16)).shape
    torch.Size([3, 10, 16])
    """

    def __init__(
        self,
        dim: int,
        branches: Branches,
        slots: int = 1,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.slots = require_size(slots, "slots")
        self.experts = Switch(_Owners(self.slots), branches, row_dims=-1)
        n_slots = len(self.experts.branches) * self.slots
        self.scorer = LinearScorer(dim, n_slots, device=device, dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "slots" and value != vars(self).get(name, value):
            raise FlowError("`slots` decided which weights the layer has. Make a new SoftMoE.")
        super().__setattr__(name, value)

    @compiled_by_structure
    def forward(self, x: Tensor, valid: Tensor | None = None) -> Tensor:
        """[..., tokens, dim] -> the same. `valid` [..., tokens] is false for padding."""
        x, valid = without_padding(x, valid, active_module(self.scorer).dim)
        if x.ndim < 2:
            raise FlowError(f"SoftMoE got shape {tuple(x.shape)}. Pass [..., tokens, dim].")
        logits: Tensor = self.scorer(x)  # [..., tokens, slots]
        gather, spread = logits, logits.softmax(-1)
        if valid is not None:  # not -inf, which makes NaN of a sequence that is all padding
            gather = logits.masked_fill(~valid[..., None], torch.finfo(logits.dtype).min)
            spread = spread * valid[..., None]
        outputs: Tensor = self.experts(gather.softmax(-2).mT.to(x.dtype) @ x)  # [..., slots, dim]
        return spread.to(outputs.dtype) @ outputs


class _Owners(nn.Module, RouterTraits):
    """Routes each slot to the expert that owns it."""

    chooses_by_position = True

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = slots

    def forward(self, mixtures: Tensor) -> Tensor:
        owners = torch.arange(mixtures.shape[-2], device=mixtures.device) // self.slots
        return owners.expand(mixtures.shape[:-1])
