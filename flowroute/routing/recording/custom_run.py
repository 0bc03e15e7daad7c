"""Keeping a subclass whose `run` does not call ours in records and replay."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ...errors import FlowError
from ...interop.dynamo import never_a_start
from .. import streams
from ..choice import read_slots, whole_batch_choice
from . import log, replay


def recorded(run: Callable[..., Any]) -> Callable[..., Any]:
    """The routing that `run` was given is recorded, unless `Switch.run` reports what it ran."""
    parameters = tuple(inspect.signature(run).parameters)[1:3]  # the stream and the routing

    @functools.wraps(run)
    @never_a_start
    def entry(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        replay.refuse_late_recomputation(self)
        is_outermost = type(self).run is entry  # and not a `super().run` of a further subclass
        if not is_outermost or not (replay.OPEN_REPLAYS or log.logs_for(self)):
            return run(self, *args, **kwargs)
        for name in parameters[len(args) :]:
            args += (kwargs.pop(name),) if name in kwargs else ()
        if len(args) < 2:
            return run(self, *args, **kwargs)
        stream, routing, *rest = args

        def run_and_report(routing: Any) -> Any:
            log.report_start(self)
            read = _read(self, stream, routing)
            output = run(self, stream, routing, *rest, **kwargs)
            if read is not None:
                log.report(self, routing, *read, is_fallback=True)
            return output

        if not replay.OPEN_REPLAYS:
            return run_and_report(routing)
        is_readable = _read(self, stream, routing) is not None
        return replay.around_custom_run(self, stream, routing, run_and_report, is_readable)

    vars(entry)["is_recorded"] = True
    return entry


def _read(switch: Any, stream: Any, routing: Any) -> tuple[streams.Shape, int | None] | None:
    """The rows and the whole batch's branch. None for what only the subclass can make sense of."""
    keys = switch.branch_keys()
    try:
        choice = whole_batch_choice(routing, keys)
        if choice is not None and switch.row_dims == 1:
            return streams.apparent_rows(stream), choice
        rows = streams.row_shape(stream, switch.row_dims, {})
        if choice is None:
            read_slots(routing, rows, len(keys))
    except FlowError:
        return None
    return rows, choice
