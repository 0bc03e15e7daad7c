"""Adaptive computation time: a loop whose result is the mean of its steps, by learned weights."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, count_of, shape_or_kind
from . import columns, streams
from .choice import Routing
from .dispatch import scale
from .early_exit import Exits, has_one_per_row
from .split_merge import difference, row_fault
from .streams import cloned


class WeightedSteps:
    """One call of a loop whose `until` gives each row a probability of halting."""

    def __init__(
        self, until: Callable[[Any, Any], Any], epsilon: float, exits: Exits, limit: int
    ) -> None:
        self._until = until  # of the stream and the per-row keywords
        self._epsilon, self._exits, self._limit = epsilon, exits, limit
        # For the rows that are still in: the sum of their weights, and of their weighted steps
        self._spent: Tensor | None = None
        self._mean: Any = None
        self._weights: list[tuple[Tensor | None, Tensor]] = []  # by step, with the rows

    def add(
        self, step: int, x: Any, per_row: Any, recorded: int | Routing | None
    ) -> tuple[Any, Any]:
        """Add this step to the mean and let rows leave. Only a replay passes `recorded`."""
        if not step:
            return x, per_row
        exits = self._exits
        self._check_step(x, step)
        if step == self._limit:
            chance = torch.zeros(exits.count, device=self._device(x))
        else:
            chance = self._chance(x, per_row)
        spent = torch.zeros_like(chance) if self._spent is None else self._spent
        done: bool | Tensor = True
        if step < self._limit:
            halts = spent + chance >= 1 - self._epsilon
            done = halts if recorded is None else exits.replayed(recorded, step, lambda: halts)
        # The last step gets what is left, so that the weights sum to 1.
        weight = torch.where(_on(spent.device, done), 1 - spent, chance.minimum(1 - spent))
        self._weights.append((exits.rows, weight))
        mean = _add_weighted(self._mean, x, weight)
        # The mean's backward pass needs x as it is, and the body may work in place.
        carried = (_like(mean, x), mean, spent + weight, cloned(x), per_row)
        _, self._mean, self._spent, x, per_row = exits.leave(done, step, carried)
        return x, per_row

    def routing(self) -> Routing:
        """`index` has each row's number of steps, and `scores` the weight of each step from 0."""
        shape, first = self._exits.row_shape, self._weights[0][1]
        blank = first.new_zeros(math.prod(shape))
        columns = [
            weight.to(blank) if rows is None else blank.index_copy(0, rows, weight.to(blank))
            for rows, weight in self._weights
        ]
        scores = torch.stack([blank, *columns], dim=-1).reshape(*shape, len(columns) + 1)
        index = _on(first.device, self._exits.steps()).expand(shape)
        return Routing(index, scores=scores)

    def _device(self, x: Any) -> torch.device:
        tensors = streams.tensors_in(x) if self._spent is None else [self._spent]
        return tensors[0].device if tensors else torch.device("cpu")

    def _chance(self, x: Any, per_row: Any) -> Tensor:
        count = self._exits.count
        chance = self._until(x, per_row)
        fits = isinstance(chance, Tensor) and has_one_per_row(chance, count)
        if not fits or not chance.is_floating_point():
            raise FlowError(
                f"Learned halting returned {shape_or_kind(chance)} for {count_of(count, 'row')}. "
                "Return one probability per row. To halt the samples of [B, T, D], pool their "
                "tokens in the rule's `forward`. To halt each token, set row_dims=-1, but only "
                "if the body treats each token alone, as attention does not."
            )
        return chance.reshape(count).to(torch.promote_types(chance.dtype, torch.float32))  # type: ignore[no-any-return]

    def _check_step(self, x: Any, step: int) -> None:
        fault = row_fault(x, self._exits.count)
        fault = fault or (None if self._mean is None else difference(self._mean, x))
        if fault:
            raise FlowError(
                f"Learned halting takes a mean of the steps, but step {step} does not fit: it has "
                f"{fault}. Return the same rows and shapes from every step."
            )


def _on(device: torch.device, value: int | Tensor) -> Tensor:
    """A number is filled in on the device, since a copy from the host would wait for it."""
    return value.to(device) if isinstance(value, Tensor) else torch.full((), value, device=device)


def _add_weighted(mean: Any, x: Any, weight: Tensor) -> Any:
    """A leaf that is no float, such as a counter, has no mean: it takes its latest value."""
    leaves, structure = streams.flatten(x)
    sums = [0] * len(leaves) if mean is None else streams.leaves_like(structure, mean)
    assert sums is not None
    added = [
        total + _weighted(leaf, weight) if _has_mean(leaf) else leaf
        for total, leaf in zip(sums, leaves, strict=True)
    ]
    return streams.unflatten(added, structure)


def _weighted(leaf: Tensor, weight: Tensor) -> Tensor:
    if leaf.requires_grad or not weight.requires_grad:
        return scale(leaf, weight)
    # It may be a mask that travels along, whose -inf would make the weight's gradient NaN.
    is_finite = leaf.isfinite()
    return torch.where(is_finite, scale(torch.where(is_finite, leaf, 0), weight), leaf)


def _like(mean: Any, x: Any) -> Any:
    """The mean is summed in float32 or wider, and returned in the body's type."""
    (sums, structure), leaves = streams.flatten(mean), streams.flatten(x)[0]
    pairs = zip(sums, leaves, strict=True)
    return streams.unflatten(
        [a.to(b.dtype) if isinstance(a, Tensor) else a for a, b in pairs], structure
    )


def _has_mean(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_floating_point() or leaf.is_complex()
    if leaf is not None:
        columns.as_labels(leaf)  # refuses NumPy's floats, which should have a mean and can't
    return False
