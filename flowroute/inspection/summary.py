"""`summary` and `profile`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..errors import FlowError, first_line
from ..flow.flow import Flow, wiring_of
from ..flow.names import kind_name
from ..flow.shapes.fakes import FakePass
from ..flow.shapes.inference import SECOND_SIZE, ShapeInference, merged
from ..flow.shapes.passes import Cost, Reading, measure
from ..flow.shapes.specs import UnknowableError
from ..interop.pytorch import is_lazy
from ..routing.recording.record import Record
from ..trials.running import why_not_real
from . import tables
from .outline import count_parameters, outline

_MOST_NOTES = 5


@dataclass(frozen=True, kw_only=True)
class Figures:
    """A figure that is not known is None. A multiply-add counts as 2 FLOPs."""

    parameters: int
    active_parameters: int  # the most that one row uses
    cheapest_flops: int | None
    costliest_flops: int | None
    observed_flops: int | None
    activation_bytes: int | None  # what the backward pass needs kept, on the costliest route
    seconds: float | None

    @property
    def flops(self) -> int | None:
        """`observed_flops` if that is known, and otherwise `costliest_flops`."""
        return self.costliest_flops if self.observed_flops is None else self.observed_flops


@dataclass(frozen=True, kw_only=True)
class Row(Figures):
    """The figures of one node, with its type and its output."""

    type: str
    output: Any  # as in `shapes`
    _name: str = field(repr=False)
    _depth: int = field(repr=False)
    _repeats_parameters: bool = field(repr=False)  # an earlier row has some of them


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary(Figures):
    """The figures of a whole model. `rows` has those of each node, by path. Prints as a table."""

    trainable_parameters: int
    rows: Mapping[str, Row]
    graph_size: Mapping[str, int]  # of "nodes", "edges", "inputs" and "outputs"
    types: Mapping[str, int]  # nodes by type
    _title: str
    _notes: list[str]
    _ports: Mapping[str, Any]
    _routes: Record | None

    def __repr__(self) -> str:
        return tables.as_text(self)

    def _repr_html_(self) -> str:
        return tables.as_html(self)


def summary(flow: nn.Module, /, *example: Any, **keywords: Any) -> Summary:
    """Shapes, parameters, FLOPs and memory per node, for an example call or the declared inputs.

    A copy of the flow runs on fake tensors, as in `shapes`. If the cost depends on the data, a copy
    also runs the example for real. The flow and torch's random state stay as they are.

    >>> import torch
    >>> from flowroute import FlowBuilder
    >>> flow = FlowBuilder(nn.Linear(4, 8)).through(nn.Linear(8, 2)).build()
    >>> report = summary(flow, torch.randn(10, 4))
    >>> report.parameters, report.flops, report.rows["linear"].flops
    (58, 960, 640)
    """
    return _Measurements(ShapeInference(flow, example, keywords), timed=False).summary()


def profile(flow: nn.Module, /, *example: Any, **keywords: Any) -> Summary:
    """A `summary` with the measured `seconds` of each node, in a forward pass without gradients.

    >>> import torch
    >>> from flowroute import FlowBuilder
    >>> profile(FlowBuilder(nn.Linear(4, 8)).build(), torch.randn(10, 4)).rows["linear"].seconds > 0
    True
    """
    inference = ShapeInference(flow, example, keywords)
    if obstacle := why_not_real(inference.model, inference.example):
        raise FlowError(f"The flow can't be timed: {obstacle}.")
    return _Measurements(inference, timed=True).summary()


class _Measurements:
    """The passes that a summary needs: fake ones, and a real one where those can't tell."""

    def __init__(self, inference: ShapeInference, timed: bool) -> None:
        self.example, self.root = inference.example, outline(inference.model)
        paths = {part.path for part, _ in self.root.walk()}
        self.notes: list[str] = []
        self.fake = inference.checked(paths)
        self.ports, self.outputs = self.fake.ports, _outputs(self.fake.readings)
        self.costs = _costs(self.fake)
        if inference.is_free:
            self._free_the_sizes(inference, paths)
        self.real, self.timed = None, timed
        total = self.fake.cost
        depends_on_data = not total.is_whole or total.cheapest != total.costliest
        if (
            self.example
            and (timed or depends_on_data)
            and not why_not_real(self.root.module, self.example)
        ):
            self.real = measure(self.root.module, self.example, paths, timed=timed)
            self.ports = self.real.ports | {k: x for k, x in self.ports.items() if x is not None}
            self.outputs = _outputs(self.real.readings) | self.outputs

    def _free_the_sizes(self, inference: ShapeInference, paths: set[str]) -> None:
        second = inference.run(FakePass(paths), SECOND_SIZE, SECOND_SIZE)
        self.ports = merged(self.ports, second.ports)
        self.outputs = merged(self.outputs, _outputs(second.readings))
        if inference.has_other_free_sizes:
            self.costs = {}
            self.notes.append("FLOPs and memory depend on the free dimensions. Pass an example.")
            return
        one_row = inference.run(FakePass(paths), batch=1)
        if not one_row.cost.is_whole:  # BatchNorm can't train on one row
            one_row = inference.run(FakePass(paths, evaluates_norms=True), batch=1)
        self.costs = _costs(one_row)
        self.notes.append("FLOPs and memory are for a batch of one row.")

    def summary(self) -> Summary:
        model, rows, seen = self.root.module, {}, set[int]()
        self._sizes = count_parameters(self.root, self.fake.slots)
        for part, depth in list(self.root.walk(-1))[1:]:
            own = self._sizes[part.path][0]
            rows[part.path] = Row(
                **self._figures(part.path),
                type=kind_name(part.module),
                output=self.outputs.get(part.path),
                _name=part.name,
                _depth=depth,
                _repeats_parameters=not seen.isdisjoint(own),
            )
            seen.update(() if part.parts else own)
        trainable = sum(x.numel() for x in model.parameters() if x.requires_grad and not is_lazy(x))
        return Summary(
            **self._figures(""),
            trainable_parameters=trainable,
            rows=rows,
            graph_size=self._counts(),
            types=dict(Counter(kind_name(part.module) for part in self.root.parts).most_common()),
            _title=model.graph.name if isinstance(model, Flow) else kind_name(model),
            _notes=[*self.notes, *self._why_unknown()],
            _ports=self.ports,
            _routes=None if self.real is None else self.real.routes,
        )

    def _figures(self, path: str) -> dict[str, Any]:
        cost = self.costs.get(path, Cost(is_whole=False))
        observed = None
        if self.real is not None:
            observed = self.real.readings.get(path, Reading()).cost.costliest
        elif self.example is not None and cost.is_whole and cost.cheapest == cost.costliest:
            observed = cost.costliest
        own, active = self._sizes[path]
        return {
            "parameters": sum(own.values()),
            "active_parameters": sum(active.values()),
            "cheapest_flops": cost.cheapest if cost.is_whole else None,
            "costliest_flops": cost.costliest if cost.is_whole else None,
            "observed_flops": observed,
            "activation_bytes": cost.memory if cost.is_whole else None,
            "seconds": self.real.seconds.get(path, 0.0) if self.real and self.timed else None,
        }

    def _counts(self) -> dict[str, int]:
        model = self.root.module
        if not isinstance(model, Flow):
            return {"nodes": len(self.root.parts)}
        wiring = wiring_of(model)
        return {
            "nodes": len(wiring.nodes),
            "edges": sum(len(node.waits_for) for node in wiring.order),
            "inputs": len(wiring.inputs),
            "outputs": len(wiring.results),
        }

    def _why_unknown(self) -> list[str]:
        notes = []
        for path, failure in list(self.fake.failures.items())[:_MOST_NOTES]:
            error = failure.error
            why = first_line(error)[:160]
            why = why if isinstance(error, UnknowableError) else f"{type(error).__name__}: {why}"
            notes.append(f"Fake tensors can't follow {path or 'the model'!r}: {why}.")
        if self.example is None and not self.fake.failures and not self.fake.cost.is_whole:
            notes.append("For shapes and FLOPs, pass an example or declare the inputs' shapes.")
        return notes


def _costs(run: FakePass) -> dict[str, Cost]:
    return {path: reading.cost for path, reading in run.readings.items()} | {"": run.cost}


def _outputs(readings: Mapping[str, Reading]) -> dict[str, Any]:
    return {path: x.output for path, x in readings.items() if x.output is not None}
