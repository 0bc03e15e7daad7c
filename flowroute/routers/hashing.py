"""Routing by a fixed hash of each token's id."""

import operator
from typing import Any

from torch import Tensor

from .._callables import only_reads
from ..errors import FlowError, kind_of, require_size
from ..routing.choice import Routing
from ..routing.router_traits import RouterTraits
from .options import HasOptions
from .scoring import checked_mask

_32_BITS = (1 << 32) - 1


class HashRouter(HasOptions, RouterTraits):
    """Sends each row to the branch that a hash of its id names. It has nothing to learn.

    Pass the ids as the keyword `ids`. Without it, the stream itself must be the ids. The hash is
    the same on every device and in every version. Give each layer its own `seed`.

    >>> import torch
    >>> HashRouter(4)(torch.randn(3, 8), ids=torch.tensor([7, 3, 7])).index.flatten()
    tensor([0, 3, 0])
    """

    k = 1
    chooses_by_position = True

    def __init__(self, n_branches: int, *, seed: int = 0) -> None:
        super().__init__()
        self.n_branches = require_size(n_branches, "n_branches")
        if not hasattr(seed, "__index__"):
            raise FlowError(f"HashRouter's seed is {seed!r}. Pass an int.")
        self.seed = operator.index(seed)

    @only_reads
    def forward(
        self, stream: Any, ids: Tensor | None = None, valid: Tensor | None = None
    ) -> Routing:
        given = stream if ids is None else ids
        if not isinstance(given, Tensor) or given.is_floating_point() or given.is_complex():
            found = given.dtype if isinstance(given, Tensor) else kind_of(given)
            raise FlowError(
                f"HashRouter needs integer ids, but got {found}. Pass the tokens' ids as `ids=`."
            )
        if isinstance(stream, Tensor) and given.shape != stream.shape[: given.ndim]:
            raise FlowError(
                f"`ids` has shape {tuple(given.shape)}, but the stream has {tuple(stream.shape)}. "
                "Pass one id for each row."
            )
        valid = checked_mask(valid, tuple(given.shape), given.device)
        given = given.long()
        salt = _mix((self.seed + 1) & _32_BITS)
        hashed = _mix(_mix((given & _32_BITS) ^ salt) ^ ((given >> 32) & _32_BITS))
        index = (hashed % self.n_branches)[..., None]
        real = None if valid is None else valid[..., None]
        # Even scores tell the switch how many branches this router expects, and for which rows.
        scores = (
            index.new_ones(()).float().div(self.n_branches).expand(*given.shape, self.n_branches)
        )
        return Routing(index, keep=real, scores=scores, valid=real)

    def extra_repr(self) -> str:
        return f"n_branches={self.n_branches}, seed={self.seed}"


def _mix(x: Any) -> Any:
    """Scramble 32 bits. The products fit in int64, so ints and tensors give the same."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _32_BITS
    return x ^ (x >> 16)
