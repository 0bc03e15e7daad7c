"""The real tensors that turn up in a fake pass: constants, and those in closures and globals."""

from typing import Any

import torch
from torch import Tag, Tensor

from ...interop.modes import (
    FakeMode,
    TorchDispatchMode,
    asks_device_of_fake,
    real_tensors,
    tensors_written_by,
)
from ...interop.pytorch import is_fake, pytree
from ...routing.streams import tensors_in
from .specs import UnknowableError

_LARGEST_CONSTANT = 1 << 24  # elements


class ConstantFolder(TorchDispatchMode):
    """Computes constants for real, and never writes to a tensor from before the pass.

    Code often keeps a mask or a table of positions in a global cache. A fake one would stay there,
    and break the next real call.
    """

    def __init__(self, mode: FakeMode) -> None:
        super().__init__()
        self._mode = mode
        self._constants: set[Any] = set()  # the storages that this pass has made
        self._outdated: set[Any] = set()  # the real storages that have missed a write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (device := asks_device_of_fake(func, args)) is not None:
            return device
        if "c10d" in func.namespace:
            raise UnknowableError("it talks to other ranks")
        kwargs = kwargs or {}
        written = _storages(tensors_written_by(func, args, kwargs))
        if args and is_fake(args[0]) and not written and not self._outdated:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        given = _storages(tensors)
        is_constant = (
            not any(is_fake(x) or x.requires_grad or x.layout != torch.strided for x in tensors)
            and given.isdisjoint(self._outdated)
            and written <= self._constants
            and Tag.nondeterministic_seeded not in func.tags
            and func.overloadpacket.__name__ not in ("empty", "empty_strided")
        )
        if is_constant and func is torch.ops.aten.lift_fresh.default:  # from `torch.tensor`
            self._constants |= given
            return args[0]
        needs_values = (
            Tag.data_dependent_output in func.tags or Tag.dynamic_output_shape in func.tags
        )
        if not (is_constant and needs_values and given <= self._constants):
            fake_args, fake_kwargs = pytree.tree_map_only(Tensor, self._faked, (args, kwargs))
            result = func(*fake_args, **fake_kwargs)
            if not is_constant or not _is_small(tensors_in(result)):
                self._outdated |= written
                return result
        with real_tensors():
            result = func(*args, **kwargs)
        self._constants |= _storages(tensors_in(result)) - given
        return result

    def _faked(self, x: Tensor) -> Tensor:
        return x if is_fake(x) else self._mode.like(x, x.dtype, x.device)


def _storages(tensors: list[Tensor]) -> set[Any]:
    return {x.untyped_storage() for x in tensors if not is_fake(x) and x.layout == torch.strided}


def _is_small(tensors: list[Tensor]) -> bool:
    fits = [x.layout == torch.strided and x.numel() <= _LARGEST_CONSTANT for x in tensors]
    return bool(fits) and all(fits)
