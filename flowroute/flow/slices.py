"""The node that applies one module to each slice of the stream."""

from typing import Any

from torch import Tensor, nn

from .._callables import Layer, as_module
from ..errors import FlowError, shape_or_kind
from ..routing import streams
from ..routing.split_merge import row_fault


class Map(nn.Module):
    """`torch.stack([module(x) for x in stream.unbind(dim)], dim)`, in one call of `module`.

    The slices are joined along their first dimension, which is their batch.
    """

    def __init__(self, module: Layer, dim: int) -> None:
        super().__init__()
        if type(dim) is not int:
            raise FlowError(f"dim is {dim!r}. Pass an int.")
        self.module, self.dim = as_module(module, "The argument of .map()"), dim

    def forward(self, stream: Any) -> Any:
        leaves, structure = streams.flatten(stream)
        moved = [None if x is None else self._slices_forward(x) for x in leaves]
        sizes = [tuple(x.shape[:2]) for x in moved if x is not None]
        if not sizes or any(size != sizes[0] for size in sizes):
            raise FlowError(
                f"The stream's tensors have the rows and slices {sizes}. Pass tensors that agree "
                f"in their batch and along dimension {self.dim}."
            )
        joined = [None if x is None else x.flatten(0, 1) for x in moved]
        output = self.module(streams.unflatten(joined, structure))
        n_rows = sizes[0][0] * sizes[0][1]
        if fault := row_fault(output, n_rows):
            raise FlowError(
                f"The module got {n_rows} rows from all slices, and returned {fault}. Return "
                "tensors with one row for each."
            )
        return streams.map_tensors(
            lambda x: self._slices_back(x.unflatten(0, sizes[0])), output, self._slices_back
        )

    def _slices_forward(self, x: Any) -> Tensor:
        """-> [rows, slices, ...], or [slices, rows, ...] if the slices came first."""
        self._require_dim(x, "The stream")
        return x.movedim(self.dim, 1) if self.dim else x  # type: ignore[no-any-return]

    def _slices_back(self, x: Any) -> Tensor:
        self._require_dim(x, "The result")
        return x.movedim(1, self.dim) if self.dim else x  # type: ignore[no-any-return]

    def _require_dim(self, x: Any, name: str) -> None:
        if not isinstance(x, Tensor) or x.ndim < 2 or not -x.ndim < self.dim < x.ndim:
            raise FlowError(
                f"{name} holds {shape_or_kind(x)}, but dim={self.dim} needs tensors with that "
                "dimension and a batch. Change `dim`, or reshape them."
            )

    def extra_repr(self) -> str:
        return f"dim={self.dim}"
