"""The learned router of a mixture of experts."""

import math
from typing import SupportsFloat

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._torch import without_autocast
from ..errors import FlowError, kind_of
from ..routing.choice import Routing
from .losses import balance_loss


class TopKRouter(nn.Module):
    """Scores the branches with a linear layer and a softmax, and sends each row to the best k.

    The chosen scores weight the branches' outputs, which is how the router learns. They are
    computed in float32 or wider, under autocast too: in bfloat16, close scores tie.

    Args:
        dim: The size of the stream's last dimension.
        n_branches: The number of the switch's branches.
        k: How many branches each row goes to.
        normalize: Whether to rescale a row's k weights to sum to 1. By default only when k > 1,
            since a lone weight of 1 gives the router no gradient.
        balance_coef: The coefficient of the "balance" loss in a record's `aux_loss`.

    >>> routing = TopKRouter(16, 8, k=2)(torch.randn(4, 10, 16))
    >>> routing.index.shape, routing.scores.shape
    (torch.Size([4, 10, 2]), torch.Size([4, 10, 8]))
    """

    def __init__(
        self,
        dim: int,
        n_branches: int,
        k: int = 1,
        *,
        normalize: bool | None = None,
        balance_coef: float = 0.01,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("dim", dim), ("n_branches", n_branches), ("k", k)):
            if not hasattr(size, "__index__") or isinstance(size, bool) or size < 1:
                raise FlowError(f"TopKRouter's {name} is {size!r}. Pass an int of 1 or more.")
        if k > n_branches:
            raise FlowError(f"k is {k}, but there are {n_branches} branches. Lower k.")
        if not isinstance(balance_coef, SupportsFloat) or not 0 <= balance_coef < math.inf:
            raise FlowError(f"balance_coef is {balance_coef!r}. Pass a finite number, 0 or more.")
        self.dim, self.n_branches, self.k = int(dim), int(n_branches), int(k)
        self.normalize = normalize
        self.balance_coef = balance_coef
        self.weight = nn.Parameter(torch.empty(n_branches, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight from the distribution that `nn.Linear` uses."""
        bound = 1 / math.sqrt(self.dim)
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, stream: Tensor) -> Routing:
        self._check(stream)
        wide = torch.float64 in (stream.dtype, self.weight.dtype)
        dtype = torch.float64 if wide else torch.float32
        with without_autocast(stream.device.type):
            scores = functional.linear(stream.to(dtype), self.weight.to(dtype)).softmax(-1)
            weight, index = scores.topk(self.k, dim=-1)  # [*rows, k]
            if self.k > 1 if self.normalize is None else self.normalize:
                weight = weight / weight.sum(-1, keepdim=True)
        return Routing(index, weight, scores=scores)

    def losses(self, routing: Routing) -> dict[str, tuple[Tensor, float]]:
        """`{name: (value, coefficient)}` for one call. A record asks for them when it is read."""
        if routing.scores is None:  # someone else made this choice, and passed it to Switch.run
            return {}
        return {"balance": (balance_loss(routing.index, routing.scores), self.balance_coef)}

    def _check(self, stream: object) -> None:
        if not isinstance(stream, Tensor):
            raise FlowError(
                f"TopKRouter scores one tensor, but the stream is {kind_of(stream)}. Pass the "
                "other tensors as `per_row` keywords, or override Switch.route to pick one."
            )
        if stream.ndim == 0 or stream.shape[-1] != self.dim or not stream.is_floating_point():
            raise FlowError(
                f"TopKRouter needs floats of shape [*rows, {self.dim}], but the stream is "
                f"{stream.dtype} of shape {tuple(stream.shape)}. Route features, and set `dim` to "
                "their width."
            )

    def extra_repr(self) -> str:
        return f"dim={self.dim}, n_branches={self.n_branches}, k={self.k}"
