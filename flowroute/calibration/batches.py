"""Running a model on batches as people have them, to see what each exit makes of each row."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from .._callables import keywords_of
from ..errors import FlowError, count_of, kind_of, locate, shape_or_kind
from ..interop.modes import FlopCounter, unfused
from ..routing import columns, lists, streams
from ..routing.cascade import Cascade, after_each_exit, keeping_all_exits
from ..routing.choice import as_tensor
from ..trials.comparing import as_example
from ..trials.interrupts import deferring_interrupts
from ..trials.running import Example, OwnGenerator
from .answers import fingerprints_of, is_all_by_sample

_LABEL_KEYS = ("labels", "label")
_LABEL_PARAMETERS = (*_LABEL_KEYS, "targets", "target", "y")
_NO_LABEL = -100  # as in torch's losses
_COUNTED_EVERY = 8  # batches. Counting takes a run of its own, since it changes some kernels.
_MISSING: Any = object()


class Batch(NamedTuple):
    given: Any
    call: Example
    labels: Any  # None if there are none


class Batches:
    """Reads `batches` once. The first shows by a run how they all are to be given to `model`.

    With `needs_labels`, a batch has its labels last or under a key, unless `labels` has them.
    Otherwise it may have them there, if the model does not take it as it is, or takes them as
    labels and does without. A caller that knows the model passes `prepare`, which gives the
    keywords for a batch.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Any,
        labels: Any = None,
        needs_labels: bool = False,
        prepare: Callable[[Any], dict[str, Any]] | None = None,
    ) -> None:
        if not _is_series(batches):
            raise FlowError(f"`batches` is {kind_of(batches)}. Pass a list of batches: [batch].")
        if labels is not None and not _is_series(labels):
            raise FlowError(
                f"`labels` is {kind_of(labels)}. Pass a list with a tensor for each batch."
            )
        if labels is not None and _shuffles(getattr(batches, "sampler", None)):
            raise FlowError(
                "The DataLoader shuffles its rows, so `labels` can't be in their order. Put the "
                "labels into its data set, or don't shuffle."
            )
        self._prepare, self._labels = prepare, None if labels is None else iter(labels)
        devices = {x.device for x in model.parameters()}
        moves = isinstance(batches, DataLoader) and len(devices) == 1
        self._device = devices.pop() if moves else None
        self._rest = iter(batches)
        self.total = operator.length_hint(self._rest)  # 0 if it is unknown
        if (first := next(self._rest, _MISSING)) is _MISSING:
            raise FlowError(
                "`batches` is empty, or a generator that is used up. Pass some batches."
            )
        with located(0, first):
            if prepare is None:
                self._reading = self._try_out(model, first, needs_labels and labels is None)
            self.first = self._read(first)

    def __iter__(self) -> Iterator[Batch]:
        yield self.first
        for number, batch in enumerate(self._rest, 1):
            with located(number, batch):
                read = self._read(batch)
            yield read
        if self._labels is not None and next(self._labels, _MISSING) is not _MISSING:
            raise FlowError("`labels` is longer than `batches`. Pass one tensor for each batch.")

    def _try_out(self, model: nn.Module, batch: Any, needs_labels: bool) -> tuple[bool, int]:
        """Whether labels are taken out of a batch, and which of its `_calls` is made."""
        inputs, labels = without_labels(batch)
        if needs_labels and labels is None:
            raise FlowError(
                "An accuracy needs labels. Pass `labels`, or batches that end with theirs or have "
                "them under the key 'labels'."
            )
        ways = {} if needs_labels else {(False, n): x for n, x in enumerate(_calls(batch))}
        # A mask that the model has choked on must not pass for labels.
        if needs_labels or (
            labels is not None and math.prod(getattr(labels, "shape", ())[1:]) == 1
        ):
            stripped = {(True, n): x for n, x in enumerate(_calls(inputs))}
            ways = stripped | ways if _has_label_parameter(model, batch) else ways | stripped
        if len(ways) == 1:
            return next(iter(ways))
        errors = []
        for reading, call in ways.items():
            if (error := self._error_of(model, call)) is not None:
                errors.append(error)
                continue
            # A tuple is a model's inputs, but a `DataLoader`'s list may end with either.
            is_spread = type(batch) is list and reading == (False, 1) and self._labels is None
            if is_spread and (True, 0) in ways and self._error_of(model, ways[True, 0]) is None:
                raise FlowError(
                    "The model runs with and without its last item, which may be labels or an "
                    "input. Pass dicts that name the inputs, with any labels under 'labels'."
                )
            return reading
        # An error from deeper inside the model says more than one about its arguments.
        raise next((x for x in errors if not isinstance(x, (TypeError, AttributeError))), errors[0])

    def _error_of(self, model: nn.Module, call: Example) -> Exception | None:
        try:
            run(model, streams.cloned(self._moved(call)))
        except Exception as error:
            return error
        return None

    def _read(self, batch: Any) -> Batch:
        if self._prepare is not None:
            return Batch(batch, ((), self._prepare(batch)), None)
        is_labelled, way = self._reading
        inputs, labels = without_labels(batch) if is_labelled else (batch, None)
        if self._labels is not None and (labels := next(self._labels, None)) is None:
            raise FlowError("`labels` has ended. Pass one tensor for each batch.")
        if is_labelled and labels is None:
            raise FlowError("It has no labels, and the first batch has. Pass batches of one kind.")
        calls = _calls(inputs)
        return Batch(batch, self._moved(calls[min(way, len(calls) - 1)]), labels)

    def _moved(self, call: Example) -> Any:
        device = self._device
        return call if device is None else streams.map_tensors(lambda x: x.to(device), call)


def _is_series(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, (Tensor, Mapping, str))


def _shuffles(sampler: Any) -> bool:
    is_random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
    return is_random or getattr(sampler, "shuffle", False) is True  # as a DistributedSampler says


def without_labels(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping):
        key = next((key for key in _LABEL_KEYS if key in batch), None)
        return {k: x for k, x in batch.items() if k != key}, None if key is None else batch[key]
    if isinstance(batch, (list, tuple)) and len(batch) > 1 and not isinstance(batch[-1], str):
        return tuple(batch[:-1]), batch[-1]
    return batch, None


def _has_label_parameter(model: nn.Module, batch: Any) -> bool:
    """With labels, such a model returns a loss, or answers as it never will for new rows."""
    names = () if (signature := keywords_of(model.forward)) is None else signature.named
    if isinstance(batch, Mapping):
        return any(key in batch and key in names for key in _LABEL_KEYS)
    return any(name in _LABEL_PARAMETERS for name in names[len(batch) - 2 : len(batch) - 1])


def _calls(inputs: Any) -> list[Example]:
    """The calls that they might stand for. A `DataLoader` turns tuples into lists."""
    calls = [as_example(inputs)]
    if type(inputs) is list and not columns.is_strings(inputs):
        calls.append((tuple(inputs), {}))
    elif type(inputs) is tuple or isinstance(inputs, Mapping):
        calls.append(((inputs,), {}))
    if type(inputs) in (list, tuple) and len(inputs) == 1 and isinstance(inputs[0], Mapping):
        calls.append(as_example(inputs[0]))
    return calls


@contextlib.contextmanager
def located(number: int, batch: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        detail = ". A batch is one input, a tuple of inputs or a dict of keywords"
        locate(error, f"batch {number}", f", which is {kind_of(batch)}{detail}")
        raise


def run(model: nn.Module, call: Example) -> Any:
    # The generator's mode also runs compiled modules eagerly, so that they are seen.
    with torch.no_grad(), deferring_interrupts(), OwnGenerator():
        return model(*call[0], **call[1])


class Collected(NamedTuple):
    judged: list[Tensor]  # what the judge returned, joined over the batches
    fingerprints: list[bytes]
    flops: Tensor | None  # [exits], for a row. None unless they rise from exit to exit.


def collect(
    model: nn.Module,
    cascade: Cascade,
    batches: Iterable[Batch],
    judge: Callable[[list[Any], Any], Sequence[Tensor]],
    seed: int,
    mask: Callable[[Any], Tensor] | None = None,
    uses_labels: bool = False,
    counts_flops: bool = True,
) -> Collected:
    """`judge` gets the exits' outputs and the labels, for one row of each sample.

    The rows of a sample are not independent, so they can't count as several.
    """
    generator, found = torch.Generator().manual_seed(seed), []
    fingerprints: list[bytes] = []
    flops, n_counted = torch.zeros((), device="cpu"), 0
    with keeping_all_exits(cascade) as calls:
        for number, (batch, call, labels) in enumerate(batches):
            with located(number, batch):
                run(model, call)
                if len(calls) != 1:
                    raise FlowError(
                        f"The model called its cascade {count_of(len(calls), 'time')}. Pass the "
                        "cascade itself, and batches of its own inputs."
                    )
                stream, outputs = calls.pop()
                stream = lists.for_steps(stream, {})[0]
                shape = streams.rows_of_batch(stream, cascade.row_dims, {})
                real = None if mask is None else _checked_mask(mask(batch), shape)
                labels = _checked_labels(labels, shape) if uses_labels else None
                rows = _one_row_each(shape, real, labels, generator)
                own = _fingerprints(call, stream, shape[0], real)
                fingerprints += [own[row // math.prod(shape[1:])] for row in rows.tolist()]
                found.append(judge(*select(streams.merge_row_dims((outputs, labels), shape), rows)))
                if counts_flops and number % _COUNTED_EVERY == 0:
                    flops = flops + _flops_by_exit(model, cascade, call)
                    n_counted += math.prod(shape)
                    calls.clear()
    judged = [torch.cat(parts) for parts in zip(*found, strict=True)]
    is_rising = n_counted and (flops.diff() > 0).all()
    return Collected(judged, fingerprints, flops / n_counted if is_rising else None)


def _flops_by_exit(model: nn.Module, cascade: Cascade, call: Example) -> Tensor:
    """[exits]. Every row also pays for what the model does before and after its cascade."""
    counted: list[int] = []
    totals: list[int] = []
    with (
        after_each_exit(cascade, lambda: totals.append(sum(counted))),
        FlopCounter(counted.append, needs_known_operators=True),
        unfused(),
    ):
        run(model, call)
    return torch.tensor(totals, dtype=torch.float64, device="cpu") + (sum(counted) - totals[-1])


def _fingerprints(call: Example, stream: Any, n_samples: int, real: Tensor | None) -> list[bytes]:
    """The model's own inputs are exact, where the stream has been through its rounding."""
    args, kwargs = lists.for_steps(call[0], dict(sorted(call[1].items())))
    own, padding = None, kwargs.get("attention_mask") if real is None else real
    if is_all_by_sample((args, kwargs), n_samples):
        own = fingerprints_of((args, kwargs), n_samples, padding)
    return own or fingerprints_of(stream, n_samples, real) or []


def _checked_mask(mask: Any, shape: streams.Shape) -> Tensor:
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise FlowError(
            f"`mask` returned {shape_or_kind(mask)}, and the cascade got rows of shape {shape}. "
            "Return a tensor of that shape, which is zero for padding."
        )
    return mask.cpu().bool()


def _checked_labels(labels: Any, shape: streams.Shape) -> Any:
    with contextlib.suppress(FlowError):  # others, such as texts, are for `agrees` to read
        labels = as_tensor(labels, None)
    labels = columns.Rows(labels) if type(labels) is list else labels
    for leaf in streams.flatten(labels)[0]:
        has_shape = isinstance(leaf, Tensor) or columns.is_column(leaf)
        if not has_shape or columns.shape_of(leaf)[: len(shape)] != shape:
            raise FlowError(
                f"Its labels are {shape_or_kind(leaf)}, and the cascade got "
                f"{streams.describe_rows(shape)}. Pass a label for each row."
            )
    return labels


def _one_row_each(
    shape: streams.Shape, mask: Tensor | None, labels: Any, generator: torch.Generator
) -> Tensor:
    """The number of a random real row, for each sample that has one."""
    real = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask
    if isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.shape == shape:
        real = real & (labels.cpu() != _NO_LABEL)
    real = real[..., None].flatten(1)  # [samples, rows of a sample]
    samples = real.any(1).nonzero()[:, 0]
    if not len(samples):
        return samples
    drawn = torch.multinomial(real[samples].float(), 1, generator=generator)[:, 0]
    return samples * real.shape[1] + drawn


def select(stream: Any, rows: Tensor) -> Any:
    return streams.map_tensors(
        lambda x: x[rows.to(x.device)], stream, lambda x: columns.taken(x, rows.tolist())
    )
