"""Keeping fake tensors and real ones apart, while a user's code mixes them."""

from typing import Any

import torch
from torch import Tensor

from ..._torch import TorchDispatchMode, is_fake, pytree, real_tensors, writes_to_arguments
from .specs import UnknowableError

_LARGEST_CONSTANT = 1 << 24  # elements
_ALWAYS_FAKE = ("empty", "empty_strided")


class Fencing(TorchDispatchMode):
    """Nothing real from before the pass is written to, as torch's own mode would do in an `add_`.

    A constant, such as a mask or a table of positions, is computed for real. Code often keeps those
    in a global cache, where a fake one would lie in wait for the next real call.
    """

    def __init__(self) -> None:
        super().__init__()
        # By id, and holding the storages so that their ids stay theirs
        self._made: dict[int, Any] = {}  # of the constants
        self._outdated: dict[int, Any] = {}  # of real tensors that missed a write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise UnknowableError("it talks to other ranks")
        kwargs, writes = kwargs or {}, writes_to_arguments(func)
        if args and is_fake(args[0]) and not writes and not self._outdated:
            return func(*args, **kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        real = [x for x in tensors if not is_fake(x) and x.layout == torch.strided]
        if len(real) == len(tensors) and self._is_constant(func, real, writes, args, kwargs):
            with real_tensors():
                result = func(*args, **kwargs)
            given = {
                id(x.untyped_storage())
                for x in real
                if func is not torch.ops.aten.lift_fresh.default
            }
            made = [
                x.untyped_storage() for x in pytree.tree_leaves(result) if isinstance(x, Tensor)
            ]
            self._made |= {id(storage): storage for storage in made if id(storage) not in given}
            return result
        for x in real if writes else ():
            self._outdated[id(x.untyped_storage())] = x.untyped_storage()
        args, kwargs = pytree.tree_map_only(Tensor, _faked, (args, kwargs))
        return func(*args, **kwargs)

    def _is_constant(
        self, func: Any, real: list[Tensor], writes: bool, args: Any, kwargs: Any
    ) -> bool:
        if (
            torch.Tag.nondeterministic_seeded in func.tags
            or func.overloadpacket.__name__ in _ALWAYS_FAKE
        ):
            return False
        storages = {id(x.untyped_storage()) for x in real}
        if any(x.requires_grad for x in real) or not storages.isdisjoint(self._outdated):
            return False
        if writes and not storages <= self._made.keys():
            return False
        if (
            torch.Tag.data_dependent_output in func.tags
            or torch.Tag.dynamic_output_shape in func.tags
        ):
            return storages <= self._made.keys()
        fake_args, fake_kwargs = pytree.tree_map_only(Tensor, _faked, (args, kwargs))
        if func is torch.ops.aten.lift_fresh.default:
            return True
        outputs = [
            x for x in pytree.tree_leaves(func(*fake_args, **fake_kwargs)) if isinstance(x, Tensor)
        ]
        return bool(outputs) and all(
            x.numel() <= _LARGEST_CONSTANT and x.layout == torch.strided for x in outputs
        )


def _faked(tensor: Tensor) -> Tensor:
    return tensor if is_fake(tensor) else fake_like(tensor)


def fake_like(tensor: Tensor) -> Tensor:
    """Call it in a fake pass."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
