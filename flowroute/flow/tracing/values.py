"""Where each value of a recorded run came from, and so how a step refers to it."""

import copy
import enum
import functools
import gc
import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import kind_of
from ...interop.pytorch import view_base
from ...routing import columns
from ...routing.objects import attributes_of
from ...routing.streams import map_tensors, tensors_in
from ...trials.watching import Contents, WatchedCopy
from . import runtime
from .numbers import Recording, is_symbolic, symbolic
from .steps import Source, Step

_CONSTANTS = (
    *(numbers.Number, str, bytes, range, type(None), type(...), enum.Enum, type),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(FunctionType, BuiltinFunctionType),
)
_LONGEST_TEXT = 80


class Steps(Recording, Protocol):
    def add(self, callee: Any, args: Any, kwargs: Any = None, **flags: Any) -> Step: ...

    def require(self, value: Any, answer: Any, text: str, check: Any = ...) -> None: ...

    def refuse(self, reason: str, suspect: str | None = None) -> NoReturn: ...

    def stays_whole(self, path: str) -> bool: ...


@dataclass(eq=False)
class _Part:
    """An item or an attribute of a recorded value. It gets a step when it is first used."""

    holder: Any
    getter: Callable[[Any, Any], Any]
    key: Any
    check: Callable[[], None] | None = None  # adds the premise on the length of a shape
    step: Step | None = None


class Values:
    def __init__(self, steps: Steps, model: WatchedCopy) -> None:
        self._steps, self._model = steps, model
        self._tensors: Any = WeakIdKeyDictionary()  # so that memory is freed as in any run
        self.hidden: Any = WeakIdKeyDictionary()  # those that a whole module has made or been given
        self._objects: dict[int, tuple[Any, Any, Contents]] = {}  # containers that have a step
        self.devices: dict[int, tuple[torch.device, Step]] = {}  # each read gives a new object

    def bind(self, value: Any, origin: Any, text: str, *, may_vary: bool = True) -> Any:
        """Note the origin of a value and of its parts. Return what Python is to go on with.

        If the value `may_vary` from call to call, its plain parts become premises.
        """
        if isinstance(value, Tensor):
            if not self.is_known(value):
                self._tensors[value] = origin
            return value
        if type(value) in (int, float, torch.Size):
            return self.number(value, origin, text)
        if id(value) in self._objects and not self.has_changed(value):
            return value
        parts = self._parts_of(value, origin, text, may_vary)
        if parts is None:
            if may_vary:
                self._steps.require(self.resolved(origin), self.argument(value), text)
            return value
        self._objects[id(value)] = value, origin, Contents(value)
        bound = []
        for part, item in parts:
            name = f"{text}.{part.key}" if part.getter is getattr else f"{text}[{part.key!r}]"
            if type(item) in (int, float, torch.Size) and type(value) not in (tuple, list, dict):
                self._steps.require(self.resolved(part), item, name)  # it can't be replaced there
            else:
                bound.append(self.bind(item, part, name, may_vary=may_vary))
        if type(value) in (tuple, list, dict):
            value = (
                dict(zip(value, bound, strict=True)) if type(value) is dict else type(value)(bound)
            )
            self._objects[id(value)] = value, origin, Contents(value)
        return value

    def number(self, value: Any, origin: Any, text: str) -> Any:
        text = text if len(text) <= _LONGEST_TEXT else "a size"
        sizes = []
        if type(value) is torch.Size:
            check = functools.partial(self._require_outline, value, origin, text)
            parts = (_Part(origin, operator.getitem, dim, check) for dim in range(len(value)))
            sizes = [self.number(value[part.key], part, text) for part in parts]
        return symbolic(value, origin, self._steps, text, sizes)

    def _parts_of(
        self, value: Any, origin: Any, text: str, may_vary: bool
    ) -> list[tuple[_Part, Any]] | None:
        """None for a plain value."""
        if isinstance(value, (*_CONSTANTS, nn.Module)) or columns.is_strings(value):
            return None
        if columns.is_array(value):
            self._steps.refuse("it takes a NumPy array from an input or from another module")
        parts = [(_Part(origin, getattr, name), x) for name, x in attributes_of(value).items()]
        if isinstance(value, (tuple, list, dict)):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            parts = [(_Part(origin, operator.getitem, key), x) for key, x in items] + parts
        elif not parts:
            return None
        # We can't see Python count the parts, or ask for one that is missing.
        if may_vary and not (isinstance(value, tuple) and hasattr(type(value), "__match_args__")):
            self._require_outline(value, origin, text)
        return parts

    def _require_outline(self, value: Any, origin: Any, text: str) -> None:
        outline = runtime.outline(value)
        self._steps.require(self.resolved(origin), outline, text, runtime.require_outline)

    def resolved(self, origin: Any) -> Any:
        if type(origin) is not _Part:
            return origin
        if origin.step is None:
            holder = self.resolved(origin.holder)
            if origin.check is not None:
                origin.check()
            origin.step = self._steps.add(origin.getter, (holder, origin.key), is_pure=True)
            origin.step.scope = getattr(holder, "scope", "")
        return origin.step

    def is_known(self, tensor: Tensor) -> bool:
        return tensor in self._tensors or id(tensor) in self._model.tensor_paths

    def overwritten(self, tensor: Tensor, step: Step) -> None:
        """From now on the tensor is this step's result. A buffer stays what it is."""
        if tensor in self._tensors:
            self._tensors[tensor] = step

    def distinct(self, result: Any) -> Any:
        """A call may return its argument, as `.to` may. On another call it would not."""

        def alias(x: Tensor) -> Any:
            return torch.ops.aten.alias(x) if self.is_known(x) and x.layout == torch.strided else x

        is_aliased = id(result) not in self._objects and any(map(self.is_known, tensors_in(result)))
        return map_tensors(alias, result) if is_aliased else result

    def shared(self, value: Any) -> Any:
        """As `argument`, for a whole module, which may fill a list or a cache that it is given."""
        reference = self.argument(value)
        if type(reference) in (list, dict):
            reference = self._steps.add(runtime.pack, (reference,), is_pure=True)
        if type(reference) is Step and not (isinstance(value, Tensor) or is_symbolic(value)):
            self._objects[id(value)] = value, reference, Contents(value)
        return reference

    def note_filled(self, value: Any) -> bool:
        """Whether a whole module has changed this argument. The flow's own will change alike."""
        if is_filled := self.has_changed(value):
            self.bind(value, self._objects[id(value)][1], "its argument")
        return is_filled

    def has_changed(self, value: Any) -> bool:
        return id(value) in self._objects and self._objects[id(value)][2].has_changed()

    def argument(self, value: Any) -> Any:
        """The value as a step holds it: constants, steps and sources, in plain containers."""
        kind = type(value)
        if is_symbolic(value):
            return self.resolved(value.origin) if value.recording is self._steps else value.value
        if isinstance(value, Tensor):
            return self._tensor(value)
        if id(value) in self.devices:
            return self.devices[id(value)][1]
        if id(value) in self._objects and not self.has_changed(value):
            return self.resolved(self._objects[id(value)][1])
        if kind is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if kind is torch.Size and not any(map(is_symbolic, value)):
            return value
        if kind in (tuple, list, torch.Size):
            return (list if kind is list else tuple)(map(self.argument, value))
        if kind is dict:
            return {key: self.argument(item) for key, item in value.items()}
        if id(value) in self._model.paths:
            if not self._steps.stays_whole(path := self._model.paths[id(value)]):
                self._steps.refuse("it is passed on as a value", path)
            return Source("member", path)
        original = self._model.original_of(value)
        if original is not value or isinstance(value, _CONSTANTS) or kind is object:
            return original
        return self._made_anew(value)

    def _made_anew(self, value: Any) -> Step:
        """A step that builds such an object on every call."""
        kind = type(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._steps.add(kind, self.argument(tuple(value)), is_pure=True)
        if is_dataclass(value) and not hasattr(value, "__post_init__"):
            given = {x.name: getattr(value, x.name) for x in fields(value) if x.init}
            if given.keys() == attributes_of(value).keys():
                return self._steps.add(kind, (), self.argument(given), is_pure=True)
        if isinstance(value, (nn.Module, torch.Generator)) or callable(value):
            self._steps.refuse(f"it passes on {kind_of(value)} that it has made")
        make, args, state, items, entries = (*value.__reduce_ex__(4), None, None, None)[:5]
        recipe = make, args, copy.copy(state), list(items or ()), list(entries or ())
        return self._steps.add(runtime.rebuild, self.argument(recipe), is_pure=True)

    def _tensor(self, tensor: Tensor) -> Any:
        if tensor in self._tensors:
            return self.resolved(self._tensors[tensor])
        if id(tensor) in self._model.tensor_paths:
            return Source("member", self._model.tensor_paths[id(tensor)])
        for path, module in self._model.modules.items():
            for name in (name for name, x in vars(module).items() if x is tensor):
                if not self._steps.stays_whole(path):
                    return Source("member", f"{path}.{name}" if path else name)
                # Read in its turn, since a call of the module may renew it, as spectral_norm does.
                return self._steps.add(getattr, (Source("member", path), name), is_pure=True)
        base = view_base(tensor)
        if (
            tensor in self.hidden
            or tensor.requires_grad
            or (base is not None and self.is_known(base))
        ):
            self._steps.refuse("it uses a tensor that is neither a member nor the result of a call")
        return self._model.original_of(tensor)

    def outliving(self) -> Step | None:
        """A step whose tensor something still holds, now that the run is over."""

        def first() -> Step | None:
            found = (x for tensor, x in self._tensors.items() if tensor not in self.hidden)
            return next((x for x in found if type(x) is Step and x.reads_data), None)

        self._objects.clear()
        return first() and (gc.collect(), first())[1]
