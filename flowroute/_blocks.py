"""The lists of the `with` blocks that are open: records, replays and captures."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def opened(item: T, among: list[T]) -> Iterator[None]:
    """Threads may share the list, so its items must have no `__eq__` written in Python."""
    among.append(item)
    try:
        yield
    finally:
        among.remove(item)
