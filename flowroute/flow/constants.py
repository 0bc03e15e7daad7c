"""What a flow takes and owns: inputs with their checks, parameters, and constants.

Each tensor of a constant or a default is a buffer, also inside a container.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import FlowError, kind_of
from ..graph.wiring import Input
from ..interop.pytorch import autocast_dtype, pytree
from ..interop.transformers import RestoresMissing
from ..interop.wrappers import HOOK, fetched


class Container(RestoresMissing):
    """Stands for a tuple, list or dict with tensors. Its buffers are named after their places."""

    _is_blank = False  # its tensors have been on the meta device, and were not loaded since

    def __init__(self, value: Any) -> None:
        super().__init__()
        places, structure = pytree.tree_flatten_with_path(value)
        leaves = [leaf for _, leaf in places]
        self._names: dict[int, str] = {}  # by leaf
        # Sorted, so that the order of a dict does not decide between two names that are alike.
        for number, (path, leaf) in sorted(enumerate(places), key=lambda x: pytree.keystr(x[1][0])):
            if isinstance(leaf, Tensor):
                name = "_".join(["item", *re.findall(r"\w+", pytree.keystr(path))])
                while name in self._names.values():
                    name += "_"
                self.register_buffer(name, owned(leaf, name))
                self._names[number], leaves[number] = name, None
        self._shell = pytree.tree_unflatten(leaves, structure)

    def value(self) -> Any:
        leaves, structure = pytree.tree_flatten(self._shell)
        for number, name in self._names.items():
            leaves[number] = fetched(self, name) if HOOK in self.__dict__ else getattr(self, name)
        return pytree.tree_unflatten(leaves, structure)

    def __getattr__(self, name: str) -> Any:
        fields = getattr(self.__dict__.get("_shell"), "_fields", ())
        if name in fields or name in ("get", "items", "keys", "values"):
            return getattr(self.value(), name)
        return super().__getattr__(name)

    def __getitem__(self, key: Any) -> Any:
        return self.value()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.value()

    def __len__(self) -> int:
        return len(self._shell)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` keeps the values too, since no `reset_parameters` could bring them back."""
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, after in self.named_buffers():
            self._is_blank |= before[name].is_meta
            if after is not before[name] and not before[name].is_meta:
                after.copy_(before[name])
        return self

    @property
    def may_be_unsaved(self) -> bool:
        """Formats 1 and 2 left these tensors to the program that builds the flow."""
        return not self._is_blank

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        is_saved = any(prefix + name in state for name in self._names.values())
        if is_saved or not self.may_be_unsaved:
            super()._load_from_state_dict(state, prefix, *args)
        self._is_blank &= not is_saved


def owned(value: Any, name: str) -> Any:
    """The member for a constant or a default. Its tensors are out of the caller's reach."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return Container(value) if has_tensors(value, name) else value


def reassigned(value: Any, name: str) -> Any:
    """What takes the place of a `Container` on assignment."""
    if isinstance(value, nn.Module | nn.Parameter):
        return value
    has_tensors(value, name)  # for its refusals
    return Container(value)


def value_of(holder: Any, name: str) -> Any:
    """What a node gets of this member."""
    member = fetched(holder, name) if HOOK in holder.__dict__ else getattr(holder, name)
    return member.value() if type(member) is Container else member


def has_tensors(value: Any, name: str) -> bool:
    """Refuses a value with any that could not be saved, moved or trained where they are."""
    leaves = pytree.tree_leaves(value)
    for leaf in leaves:
        if isinstance(leaf, (nn.Parameter, nn.Module)) and leaf is not value:
            raise FlowError(
                f"{name!r} holds {kind_of(leaf)}, which would not be trained there. Add a "
                "parameter with .parameter() and a module as a node, or pass plain tensors."
            )
        if any(isinstance(x, Tensor) for x in pytree.tree_leaves(_fields_of(leaf))):
            raise FlowError(
                f"{name!r} holds tensors in {kind_of(leaf)}, where they would not be saved or "
                "moved with the flow. Use a tuple, a named tuple, a list or a dict."
            )
    return any(isinstance(leaf, Tensor) for leaf in leaves)


def _fields_of(leaf: Any) -> list[Any]:
    if isinstance(leaf, nn.Module | type):
        return []
    if dataclasses.is_dataclass(leaf):
        return [getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)]
    if isinstance(leaf, SimpleNamespace):
        return list(vars(leaf).values())
    if isinstance(leaf, Mapping):
        return list(leaf.values())
    return list(leaf) if isinstance(leaf, tuple | list | set | frozenset) else []


def declare(
    name: str, shape: Sequence[int | None] | None, dtype: torch.dtype | None, default: Any
) -> Input:
    if shape is not None and not (isinstance(shape, (tuple, list)) and all(map(_is_size, shape))):
        raise FlowError(
            f"The shape of input {name!r} is {shape!r}. Pass a tuple of sizes, with None for a "
            "free dimension: (None, 64)."
        )
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise FlowError(f"The dtype of input {name!r} is {dtype!r}. Pass one like torch.float32.")
    if isinstance(default, nn.Parameter):
        raise FlowError(
            f"The default of input {name!r} is a Parameter, which would not be trained. Add it "
            "with .parameter(), or pass a plain tensor."
        )
    sizes = None if shape is None else tuple(shape)
    if has_tensors(default, name):
        declared = Input(name, sizes, dtype, default_buffer=f"_default_{name}")
    else:
        declared = Input(name, sizes, dtype, default)
    if default is not ... and is_constrained(declared):
        check_input(default, declared)
    return declared


def as_parameter(name: str, tensor: Tensor, trainable: bool) -> nn.Parameter:
    if not isinstance(tensor, Tensor):
        raise FlowError(
            f"Parameter {name!r} is {kind_of(tensor)}. Pass a tensor, or make it a constant."
        )
    if isinstance(tensor, nn.Parameter):
        if tensor.requires_grad and not trainable:
            raise FlowError(
                f"Parameter {name!r} requires gradients, and others may share it. Freeze it "
                "with requires_grad_(False), or pass tensor.detach() for a frozen copy."
            )
        return tensor
    if trainable and not (tensor.is_floating_point() or tensor.is_complex()):
        raise FlowError(
            f"Parameter {name!r} is {tensor.dtype}, which can't be trained. Pass floats, or "
            "trainable=False."
        )
    return nn.Parameter(owned(tensor, name), requires_grad=trainable)


def _is_size(size: object) -> bool:
    return size is None or (isinstance(size, int) and not isinstance(size, bool) and size >= 0)


def is_constrained(declared: Input) -> bool:
    return declared.shape is not None or declared.dtype is not None


def check_input(value: Any, declared: Input) -> None:
    name, shape, dtype = declared.name, declared.shape, declared.dtype
    if not isinstance(value, Tensor):
        if value is None and declared.default is None:
            return
        raise FlowError(
            f"Input {name!r} declares a shape or dtype, but got {kind_of(value)}. Pass a tensor."
        )
    if shape is not None and not _has_shape(value, shape):
        raise FlowError(
            f"Input {name!r} has shape {tuple(value.shape)}, but declares {shape}. Reshape it, or "
            "declare a free dimension with None."
        )
    if dtype is not None and value.dtype != dtype and not _is_autocast(value, dtype):
        raise FlowError(
            f"Input {name!r} is {value.dtype}, but declares {dtype}. Convert it with .to({dtype})."
        )


def _has_shape(value: Tensor, shape: tuple[int | None, ...]) -> bool:
    return value.ndim == len(shape) and all(
        wanted is None or size == wanted for size, wanted in zip(value.shape, shape, strict=True)
    )


def _is_autocast(value: Tensor, declared: torch.dtype) -> bool:
    """Whether `value` is what autocast makes of float32, as a nested flow gets from a layer."""
    return declared == torch.float32 and value.dtype == autocast_dtype(value.device.type)


def require(value: Any, name: str) -> None:
    """Python's own error, for a required input that follows an optional one."""
    if value is ...:
        raise TypeError(f"forward() missing 1 required positional argument: {name!r}")
