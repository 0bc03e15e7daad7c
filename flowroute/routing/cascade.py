"""`Cascade`: stages in turn, which each row leaves as soon as its output is good enough."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import Layer, as_module, may_work_in_place
from .._modules import wrapping
from ..errors import FlowError, count_of, kind_of
from ..interop.dynamo import compiled_by_structure, refuse_jit_trace, whole_or_eager
from ..interop.transformers import refuse_cache
from ..interop.wrappers import active_module
from . import streams
from .calibrated import (
    N_SAMPLED,
    Calibrated,
    HasThreshold,
    require_thresholds_for,
    sample_of,
    thresholds_of,
    warn_of_closed_exits,
)
from .early_exit import Exits, SoftHalting, Stepwise, asks_condition
from .recording import replay
from .routed import HasDerivedKey, Idle, Keywords
from .streams import cloned


class Cascade(Stepwise, HasDerivedKey):
    """Runs stages in turn. Each row leaves with the first head's output that `until` accepts.

    Args:
        stages: Modules or functions. The first gets the stream, and each later one gets the output
            of the stage before it.
        heads: One module or function for each stage, which gets that stage's output. All heads
            return the same shape. Every row that reaches the last head leaves there. Any stage but
            the last may have `None`, and then has no exit. The exits are numbered from 0.
        until: A condition that is called on a head's output. It returns one bool, or one per row,
            and the rows for which it is true leave with that output. A `ThresholdHalting` may have
            a threshold for each exit.
        all_exits: For training: run every stage on every row, and return a list of all heads'
            outputs. A call may override this with its own `all_exits=`.
        row_dims, per_row, whole, idle: As for a `Switch`.

    >>> import torch
    >>> halve = [lambda x: x / 2] * 3
    >>> cascade = Cascade(halve, [nn.Identity()] * 3, until=lambda out: out < 1)
    >>> cascade(torch.tensor([1.0, 3.0, 80.0]))
    tensor([ 0.5000,  0.7500, 10.0000])
    >>> cascade(torch.tensor([1.0]), all_exits=True)
    [tensor([0.5000]), tensor([0.2500]), tensor([0.1250])]
    """

    _control_flow = "cascade"
    _derived_key = "exit_calibration"
    _calibrated: Calibrated | None = None
    _upstream: tuple[nn.Module, ...] = ()  # modules before the cascade, which were calibrated too

    def __init__(
        self,
        stages: Iterable[Any],
        heads: Iterable[Any],
        until: Layer,
        *,
        all_exits: bool = False,
        row_dims: int = 1,
        per_row: Iterable[str] = (),
        whole: Iterable[str] = (),
        idle: Idle = "auto",
    ) -> None:
        super().__init__()
        self._set_row_options(row_dims, per_row, whole, idle)
        self.stages, self.heads = _listed(stages, "Stage"), _listed(heads, "Head")
        if len(self.stages) != len(self.heads) or not self.stages:
            raise FlowError(
                f"The cascade has {count_of(len(self.stages), 'stage')} and "
                f"{count_of(len(self.heads), 'head')}. Pass stages, and a head or None for each."
            )
        if self.heads[-1] is None:
            raise FlowError("The last stage has no head. Give it one, for the rows that remain.")
        if isinstance(active_module(until), SoftHalting):
            raise FlowError("Learned halting is for a Loop. Use ThresholdHalting, or a function.")
        self.until = as_module(until, "`until`")
        require_thresholds_for(self.until, len(exit_stages(self)))
        self.all_exits = all_exits
        self._check_nesting()

    @compiled_by_structure
    def forward(self, stream: Any, *, all_exits: bool | None = None, **kwargs: Any) -> Any:
        """Return each row's output from the head at which it left."""
        keywords = self._sort_keywords(kwargs, check_parts=True)
        return self._run_parts(stream, keywords, self.all_exits if all_exits is None else all_exits)

    @whole_or_eager
    def _run_parts(self, stream: Any, keywords: Keywords, all_exits: bool = False) -> Any:
        exits, x, per_row = self._begin(stream, keywords.per_row)
        n_exits = len(exit_stages(self))
        is_current = is_calibration_current(self)  # in training too, to note new thresholds
        if all_exits:
            outputs = []
            for number in range(n_exits):
                x, out = self._step(number, x, per_row | keywords.whole, exits)
                outputs.append(streams.restore_row_dims(out, exits.row_shape))
            return outputs

        refuse_jit_trace("a cascade")
        refuse_cache(keywords.whole)
        if is_current is False:
            warn_of_closed_exits()
        require_thresholds_for(self._deciding_part(), n_exits)
        recorded = replay.replayed(self, stream, None)
        runs_on, idle_outputs = self._runs_when_idle(), []
        # Else a later stage that works in place would change them only if no row had left.
        x, per_row = cloned(x), cloned(per_row) if per_row else per_row
        for number in range(n_exits):
            x, out = self._step(number, x, per_row | keywords.whole, exits)
            idle_outputs += [streams.without_rows(out)] if runs_on else []  # if no row takes it
            if number == n_exits - 1:
                done: Any = True
            elif recorded is not None:
                ask = functools.partial(self._ask, out, per_row, keywords, exits.count, number)
                done = exits.replayed(recorded, number, ask)
            else:
                done = self._ask(out, per_row, keywords, exits.count, number)
                done = done if is_current is True else done & is_current
            _, x, per_row = exits.leave(done, number, (out, x, per_row))
            if exits.is_over:
                break
        self._report(exits)
        if runs_on:
            idle_outputs += self._run_idly(
                number, x, per_row, keywords, exits, asks_condition(recorded)
            )
        return self._with_zero_grads(exits.output(), idle_outputs, keywords)

    def _step(self, number: int, x: Any, kwargs: dict[str, Any], exits: Exits) -> Any:
        """Run the stages up to this exit, and its head."""
        call = functools.partial(self._call_step, exits=exits)
        ends = exit_stages(self)
        last = ends[number]
        for stage in range(ends[number - 1] + 1 if number else 0, last + 1):
            x = call(self.stages[stage], f"stage {stage}", x, kwargs)
        # The head and the next stage both read it, and either may work in place.
        copy = x if last == ends[-1] or not may_work_in_place(self.heads[last]) else cloned(x)
        return x, call(self.heads[last], f"head {last}", copy, kwargs)

    def _run_idly(
        self, last: int, x: Any, per_row: Any, keywords: Keywords, exits: Exits, asks: bool
    ) -> list[Any]:
        """The stages that other ranks may still run, on zero rows."""
        (x, per_row), outputs = streams.without_rows((x, per_row)), []
        n_exits = len(exit_stages(self))
        for number in range(last + 1, n_exits):
            x, out = self._step(number, x, per_row | keywords.whole, exits)
            outputs.append(out)
            if asks and number < n_exits - 1:
                self._ask_idly(out, per_row, keywords)
        return outputs

    @property
    def exit_calibration(self) -> Tensor | None:
        """For the `state_dict`: two flags, the thresholds, and a sample of the calibrated weights.

        It has one size however the thresholds were set, so that a loader always has room for it.
        """
        if not isinstance(active_module(self.until), HasThreshold):
            return None
        saved = torch.zeros(
            1 + len(exit_stages(self)) + N_SAMPLED, dtype=torch.float32, device="cpu"
        )
        thresholds = thresholds_of(self.until)
        if (
            thresholds is not None
            and not thresholds.is_meta
            and thresholds.shape == saved[2:-N_SAMPLED].shape
        ):
            is_calibration_current(self)  # which notes the thresholds of another agreement
            saved[0], saved[2:-N_SAMPLED] = 1, thresholds
            if self._calibrated and self._calibrated.thresholds.equal(saved[2:-N_SAMPLED]):
                saved[1], saved[-N_SAMPLED:] = 1, self._calibrated.sample
        return saved

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self._calibrated is not None:
            self._calibrated.forget_views()
        return super()._apply(*args, **kwargs)

    def _load_derived(self, saved: Tensor, path: str) -> None:
        if (own := self.exit_calibration) is None or own.shape != saved.shape:
            return  # the heads don't fit either, and say so
        thresholds, sample = saved[2:-N_SAMPLED], saved[-N_SAMPLED:]
        vars(self)["_calibrated"] = Calibrated(thresholds, sample) if saved[1] else None
        if saved[0]:
            set_thresholds(self, thresholds.tolist())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = state.get(prefix + self._derived_key)
        if (
            saved is not None
            and not saved.is_meta
            and saved[0]
            and isinstance(self.until, HasThreshold)
        ):
            # `dcp.load` fetches only the keys that a cascade with a single threshold has.
            state.setdefault(f"{prefix}until.threshold", saved[2:-N_SAMPLED].clone())
        super()._load_from_state_dict(state, prefix, *args)

    def _called_parts(self) -> dict[str, nn.Module]:
        stages = {f"stages.{n}": stage for n, stage in enumerate(self.stages)}
        return stages | {f"heads.{n}": self.heads[n] for n in exit_stages(self)}

    def _deciding_name(self) -> str:
        return "until"

    def _branch_keys(self) -> range:
        return range(len(exit_stages(self)))

    def _accepts(self, keyword: str) -> bool:
        return keyword == "all_exits" or super()._accepts(keyword)


def exit_stages(cascade: Cascade) -> list[int]:
    """The number of the stage that each exit follows."""
    return [number for number, head in enumerate(cascade.heads) if head is not None]


def set_thresholds(cascade: Cascade, thresholds: Iterable[float]) -> None:
    halting = active_module(cascade.until)
    halting.threshold = list(thresholds)
    if (weight := next(cascade.parameters(), None)) is not None and not weight.is_meta:
        halting.threshold = halting.threshold.to(weight.device)


def note_calibrated(cascade: Cascade) -> None:
    """Its thresholds hold for the weights as they are now."""
    thresholds, sample = thresholds_of(cascade.until), sample_of((cascade, *cascade._upstream))
    assert thresholds is not None
    vars(cascade)["_calibrated"] = None if sample is None else Calibrated(thresholds, sample)


def watch_too(cascade: Cascade, *upstream: nn.Module) -> None:
    vars(cascade)["_upstream"] = upstream


def is_calibration_current(cascade: Cascade) -> bool | Tensor:
    """False if its weights have changed since they were calibrated. A graph gets a tensor."""
    calibrated = cascade._calibrated
    if calibrated is None or (thresholds := thresholds_of(cascade.until)) is None:
        return True
    return calibrated.holds((cascade, *cascade._upstream), thresholds)


def _listed(layers: Iterable[Any], role: str) -> nn.ModuleList:
    if not isinstance(layers, Iterable) or isinstance(layers, (Mapping, nn.ModuleDict, set, str)):
        raise FlowError(f"`{role.lower()}s` is {kind_of(layers)}. Pass a list.")
    modules: list[Any] = [
        None if layer is None and role == "Head" else as_module(layer, f"{role} {i}")
        for i, layer in enumerate(layers)
    ]
    return nn.ModuleList(modules)


@contextlib.contextmanager
def keeping_all_exits(cascade: Cascade) -> Iterator[list[tuple[Any, list[Any]]]]:
    """Yields each call's stream and outputs. The cascade's caller gets the last exit's output."""
    calls: list[tuple[Any, list[Any]]] = []

    def keep(run: Any, stream: Any, keywords: Any, all_exits: bool = False) -> Any:
        outputs = run(stream, keywords, True)
        calls.append((stream, streams.cloned(outputs)))  # the caller may work in place
        return outputs if all_exits else outputs[-1]

    with wrapping(cascade, "_run_parts", keep):
        yield calls


def after_each_exit(cascade: Cascade, note: Callable[[], object]) -> Any:
    """A block in which `note` is called whenever a head has run."""

    def step(run: Any, *args: Any) -> Any:
        result = run(*args)
        note()
        return result

    return wrapping(cascade, "_step", step)
