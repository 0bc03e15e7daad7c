"""Holding Ctrl-C back until a trial run can stop cleanly.

Python raises `KeyboardInterrupt` between any two instructions. While torch enters or leaves a mode,
that leaves the mode on for good. While autograd asks a fake tensor for its device, it aborts the
process. Python runs signal handlers on the main thread alone, so no other thread notices this file.
"""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType


class _Waiting(threading.local):
    interrupt: Callable[[], object] | None = None  # the call of the previous handler that is due


_WAITING = _Waiting()


@dataclass
class _DeferringHandler:
    previous: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        interrupt = functools.partial(self.previous, number, frame)
        is_second, _WAITING.interrupt = _WAITING.interrupt is not None, interrupt
        if is_second:
            signal.signal(signal.SIGINT, self.previous)  # it may cut the block's own exit short
            deliver_interrupt()


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Make Ctrl-C wait for `deliver_interrupt`, or for the end of the outermost such block.

    A second Ctrl-C does not wait. Enter this block before any of torch's modes.
    """
    previous = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(previous) or isinstance(previous, _DeferringHandler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, _DeferringHandler(previous))
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, previous)
        finally:
            deliver_interrupt()


def deliver_interrupt() -> None:
    """Hand a waiting Ctrl-C to its handler. Call this wherever an ordinary error could arise."""
    if (interrupt := _WAITING.interrupt) is not None:
        _WAITING.interrupt = None
        interrupt()
