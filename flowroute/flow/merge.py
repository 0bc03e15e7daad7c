"""The node that joins parallel paths."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of, suggest

WAYS = ("add", "mean", "mul", "cat", "stack")


class Merge(nn.Module):
    """Joins tensors in one of `WAYS`, with torch's rules for broadcasting and types."""

    def __init__(self, how: str, dim: int = -1) -> None:
        super().__init__()
        if how not in WAYS:
            raise FlowError(f"There is no merge called {how!r}. {suggest(how, WAYS)}")
        if not isinstance(dim, int):
            raise FlowError(f"The merge's dim is {dim!r}. Pass an int.")
        self.how = how
        self.dim = dim

    def forward(self, *paths: Any) -> Any:
        for number, path in enumerate(paths):
            # On tuples and lists, + and * would concatenate and repeat without a word.
            if not isinstance(path, (Tensor, int, float)):
                raise FlowError(
                    f"Path {number} is {kind_of(path)}, but {self.how!r} joins tensors. Pick one "
                    "with .through(..., outputs=...), or merge with a function."
                )
        if self.how == "cat":
            return torch.cat(paths, self.dim)
        if self.how == "stack":
            return torch.stack(paths, self.dim)
        total = functools.reduce(operator.mul if self.how == "mul" else operator.add, paths)
        return total / len(paths) if self.how == "mean" else total

    @property
    def _operation(self) -> str | None:
        """The torch function that it stands for. "mean" is not `torch.mean`."""
        return None if self.how == "mean" else self.how

    @property
    def is_commutative(self) -> bool:
        return self.how not in ("cat", "stack")

    def extra_repr(self) -> str:
        return repr(self.how) if self.is_commutative else f"{self.how!r}, dim={self.dim}"
