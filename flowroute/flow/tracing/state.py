"""Watching what a traced `forward` does besides computing, and undoing it."""

import contextlib
import copy
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._torch import HOOKS, TABLES, without_function_modes
from ..shapes.model_copy import is_generator

_ABSENT = object()


class Attributes:
    """The attributes of some modules, and the contents of their lists and dicts, as they were."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._tables: list[tuple[str, str | None, Any, Any]] = []
        self._generators: list[tuple[str, Any, Any]] = []
        for path, module in modules.items():
            own = [x for x in vars(module).values() if is_generator(x)]
            self._generators += [(path, x, copy.deepcopy(x)) for x in own]
            self._tables.append((path, None, vars(module), dict(vars(module))))
            for name, value in vars(module).items():
                if name not in HOOKS and isinstance(value, (dict, list, set)):
                    self._tables.append(
                        (path, None if name in TABLES else name, value, _copy(value))
                    )

    def changes(self) -> Iterator[tuple[str, str, Any, Any]]:
        """The module's path, the attribute's name, and its old and new value."""
        for path, name, live, old in self._tables:
            if name is None and isinstance(live, dict):
                for key in {**old, **live}:
                    if old.get(key, _ABSENT) is not live.get(key, _ABSENT):
                        yield path, key, old.get(key), live.get(key)
            elif _identities(live) != _identities(old):
                yield path, name or "buffers", old, live

    def drawers(self) -> Iterator[str]:
        """The modules that have drawn from a generator of their own."""
        return (
            path for path, live, old in self._generators if pickle.dumps(live) != pickle.dumps(old)
        )

    def restore(self) -> None:
        for _, live, old in self._generators:
            if hasattr(live, "bit_generator"):
                live.bit_generator.state = old.bit_generator.state
            else:
                live.__setstate__(old.__getstate__())
        for _, _, live, old in self._tables:
            if _identities(live) != _identities(old):
                live.clear()
                (live.extend if isinstance(live, list) else live.update)(old)


def _copy(table: Any) -> Any:
    return dict(table) if isinstance(table, dict) else list(table)


def _identities(table: Any) -> list[int]:
    return list(map(id, [*table, *table.values()] if isinstance(table, dict) else table))


def random_state() -> Any:
    """Something that changes whenever a number is drawn from a global generator."""
    numpy = sys.modules.get("numpy.random")
    with without_function_modes():
        torchs = hash(tuple(torch.get_rng_state().view(torch.int64).tolist()))
    numpys = None if numpy is None else numpy.get_state()
    return torchs, hash(random.getstate()), numpys and (numpys[1].tobytes(), *numpys[2:])


@contextlib.contextmanager
def watching_training(
    on_read: Callable[[nn.Module], bool | None], on_write: Callable[[nn.Module], None]
) -> Iterator[None]:
    """In this thread, a module's `training` is what `on_read` says, unless that is None."""
    thread = threading.get_ident()

    def read(module: nn.Module) -> Any:
        mode = on_read(module) if threading.get_ident() == thread else None
        return vars(module)["training"] if mode is None else mode

    def write(module: nn.Module, value: bool) -> None:
        if threading.get_ident() == thread:
            on_write(module)
        vars(module)["training"] = value

    nn.Module.training = property(read, write)  # type: ignore[assignment]
    try:
        yield
    finally:
        del nn.Module.training
