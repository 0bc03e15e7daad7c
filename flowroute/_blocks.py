"""The lists of the `with` blocks that are open: records, replays and captures."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

_lock = threading.Lock()


@contextlib.contextmanager
def opened(item: T, among: list[T]) -> Iterator[None]:
    with _lock:  # some of these lists are shared by all threads
        among.append(item)
    try:
        yield
    finally:
        with _lock:
            among[:] = [other for other in among if other is not item]
