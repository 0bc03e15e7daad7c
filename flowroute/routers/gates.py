"""Weights for a gate, which runs every branch."""

from torch import Tensor

from .._callables import only_reads
from .scoring import LinearScorer, without_padding


class SoftmaxGate(LinearScorer):
    """Weights [*rows, n_branches] that sum to 1, from a linear layer on the last dimension.

    >>> import torch
    >>> SoftmaxGate(8, 4)(torch.zeros(1, 8)).tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """

    @only_reads
    def forward(self, stream: Tensor) -> Tensor:
        return self._logits(without_padding(stream, None, self.dim)[0]).softmax(-1)


class SigmoidGate(LinearScorer):
    """Weights [*rows, n_branches], each from 0 to 1 on its own, from a linear layer.

    >>> import torch
    >>> SigmoidGate(8, 3)(torch.zeros(1, 8)).tolist()
    [[0.5, 0.5, 0.5]]
    """

    @only_reads
    def forward(self, stream: Tensor) -> Tensor:
        return self._logits(without_padding(stream, None, self.dim)[0]).sigmoid()
