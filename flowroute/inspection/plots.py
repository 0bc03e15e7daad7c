"""Plots of records, with matplotlib."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..errors import FlowError, kind_of, require_size, suggest
from ..routing.recording.entries import SwitchRecord, stats_of
from ..routing.recording.record import Record
from ..routing.routed import control_flow_of
from .tables import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 64
_MOST_LINES = 10  # as many as there are colours to tell apart; past it, a heat map
_MOST_LABELS = 16


def plot_load(rec: Record, path: str | None = None, *, ax: "Axes | None" = None) -> "Figure":
    """Plot a bar for the rows that each branch got. Without a `path`, each switch gets a panel."""
    if not isinstance(rec, Record):
        raise FlowError(f"The record is {kind_of(rec)}. Pass what `with record(model) as` gave.")
    paths = _paths(rec, path)
    figure, panels = panels_for(paths, ax)
    for key, panel in zip(paths, panels, strict=True):
        counts, (noun, names) = rec[key].counts, _labels(rec[key])
        panel.bar(range(len(counts)), counts.tolist(), color="#4878b8")
        if noun == "branch":
            panel.axhline(
                counts.double().mean().item(), color="#555555", linestyle="--", linewidth=1
            )
            panel.set_xlabel("branch (dashed: an even load)")
        else:
            panel.set_xlabel(noun)
        _label_ticks(panel.xaxis, names, len(counts), rotate=True)
        panel.set_ylabel("rows")
    return figure


def plot_load_over_time(
    history: Iterable[Record | Mapping[str, Tensor]],
    path: str | None = None,
    *,
    window: int = 1,
    ax: "Axes | None" = None,
) -> "Figure":
    """Plot each branch's share of the load at each step: as lines, or as a heat map past ten.

    `history` has a record for each step. A record holds every routing, so in a long run keep only
    `{path: rec[path].counts}`. `window` pools that many steps into each point, which evens out the
    noise of small batches.
    """
    window = require_size(window, "window")
    steps = list(history) if isinstance(history, Iterable) else []
    if not steps or not all(isinstance(step, Mapping) for step in steps):
        raise FlowError("The history is no list of records. Pass one record for each step.")
    paths = _paths(steps[0], path)
    loads = [_shares_over_time(steps, key, window) for key in paths]
    starts = range(0, len(steps), window)
    figure, panels = panels_for(paths, ax)
    for key, shares, panel in zip(paths, loads, panels, strict=True):
        noun, names = _labels(steps[0][key])
        n = shares.shape[1]
        if n <= _MOST_LINES:
            lines = panel.plot(starts, shares.tolist(), marker="." if len(starts) < 30 else None)
            legend = panel.legend(
                lines, "0" * n, title=noun, loc="upper left", bbox_to_anchor=(1, 1)
            )
            for number, text in enumerate(legend.get_texts()):  # legend would drop "_name"
                text.set(text=_name(names, number), parse_math=False)
            panel.set(ylabel="share of the load", ylim=(0, None))
        else:
            extent = (-0.5, len(starts) * window - 0.5, -0.5, n - 0.5)
            image = panel.imshow(
                shares.T.tolist(), aspect="auto", origin="lower", vmin=0, extent=extent
            )
            panel.set_xlim(-0.5, len(steps) - 0.5)  # the last window may be short
            figure.colorbar(image, ax=panel, label="share of the load")
            _label_ticks(panel.yaxis, names, n, rotate=False)
            panel.set_ylabel(noun)
        panel.set_xlabel("step")
        panel.xaxis.get_major_locator().set_params(integer=True)
    return figure


def _shares_over_time(steps: list[Any], path: str, window: int) -> Tensor:
    """[windows, branches]. A window with no rows is NaN, which leaves a gap."""
    counts = [getattr(step.get(path), "counts", step.get(path)) for step in steps]
    if not all(isinstance(x, Tensor) and x.ndim == 1 for x in counts):
        raise FlowError(f"Not every step has counts for {path!r}. Pass records of one model.")
    padded = torch.nn.utils.rnn.pad_sequence([x.cpu().double() for x in counts], batch_first=True)
    pooled = torch.stack([part.sum(0) for part in padded.split(window)])
    return pooled / pooled.sum(1, keepdim=True)


def _paths(step: Mapping[str, Any], path: str | None) -> list[str]:
    if path is not None and path not in step:
        raise FlowError(f"The record has no switch at {path!r}. {suggest(path, step)}")
    if not step:
        raise FlowError("The record holds no switch, loop or cascade. Record a model that has one.")
    return list(step) if path is None else [path]


def panels_for(paths: list[str], ax: Any) -> tuple["Figure", list[Any]]:
    if len(paths) > (MAX_PANELS if ax is None else 1):
        room = f"the limit is {MAX_PANELS} panels" if ax is None else "`ax` has room for one"
        raise FlowError(
            f"The record has {len(paths)} switches, and {room}. Choose one with `path`."
        )
    if ax is None:
        try:
            from matplotlib import pyplot
        except ImportError:
            raise FlowError(
                "Plots need matplotlib, which is the extra `plot`. Run `pip install matplotlib`."
            ) from None
        columns = min(len(paths), 3)
        rows = math.ceil(len(paths) / columns)
        figure = pyplot.figure(figsize=(4.8 * columns, 3.2 * rows), layout="constrained")
        panels = [figure.add_subplot(rows, columns, number + 1) for number in range(len(paths))]
    else:
        figure, panels = ax.figure, [ax]
    for path, panel in zip(paths, panels, strict=True):
        panel.set_title(shortened(path, 40), parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _labels(entry: Any) -> tuple[str, Sequence[Any]]:
    """What an entry counts by, and the names of its bins if it has any."""
    if not isinstance(entry, SwitchRecord):
        return "branch", ()
    stats = stats_of(entry)
    if stats.is_stepwise:
        return ("steps taken" if control_flow_of(stats.module) == "loop" else "exit"), ()
    return "branch", stats.keys


def _name(names: Sequence[Any], number: int) -> str:
    return shortened(str(names[number] if number < len(names) else number), 24)


def _label_ticks(axis: Any, names: Sequence[Any], count: int, *, rotate: bool) -> None:
    ticks = range(0, count, math.ceil(count / _MOST_LABELS))
    labels = [_name(names, tick) for tick in ticks]
    slanted = {"rotation": 30, "ha": "right"} if rotate and sum(map(len, labels)) > 40 else {}
    axis.set_ticks(ticks, labels, parse_math=False, **slanted)
