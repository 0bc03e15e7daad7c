"""What the nodes of a traced model call, besides the model's own functions. Pickles name these."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..._traced import Call
from ...errors import FlowError, shape_or_kind
from ...interop.pytorch import is_any_autocast_on
from ...routing.objects import attributes_of
from ...routing.streams import map_tensors

_BOOLS = (bool, torch.SymBool)


class Training(nn.Module):
    """Gives the mode of the module that holds it, which tracing would have frozen."""

    def forward(self) -> bool:
        return self.training


def is_given(value: Any) -> bool:
    return value is not None


def is_int(number: Any) -> bool:
    return isinstance(number, int)


def has_gradients() -> bool:
    return torch.is_grad_enabled()


def is_inference() -> bool:
    return not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()


def is_autocast() -> bool:
    return is_any_autocast_on()


def choose(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def only_if(condition: bool, wanted: bool, callee: Callable[..., Any], args: Any, kw: Any) -> Any:
    return None if _differs(condition, wanted) else callee(*args, **kw)


def no_grad(callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        return callee(*args, **kwargs)


def require(now: Any, recorded: Any, text: str, when: Any = True) -> None:
    """A premise: Python decided by this value when the model was recorded."""
    if when and _differs(now, recorded):
        is_size = text.startswith(("len(", "float(")) and type(recorded) in (int, float)
        hint = " For a tensor's size, `x.shape[0]` and `n ** 0.5` stay free." * is_size
        raise FlowError(
            f"The model's forward decided by `{text}`, which was {recorded!r} for the example, and "
            f"is now {_shown(now)}. Call from_module with a model and an example that are as they "
            f"are here, or name the module that decides in `keep=`.{hint}"
        )


def require_outline(now: Any, recorded: Any, text: str, when: Any = True) -> None:
    if when:
        require(outline(now), recorded, f"{'len' if type(recorded) is int else 'list'}({text})")


def require_inputs(now: dict[str, Any], recorded: dict[str, Any], _: str) -> None:
    """For the inputs that held no tensor in the example. `float` stands for any number."""
    for name, value in recorded.items():
        is_number = value is float and isinstance(now[name], (int, float))
        if not is_number and _differs(now[name], value):
            raise FlowError(
                f"The flow was recorded with {'a number' if value is float else repr(value)} for "
                f"{name!r}, and is now given {_shown(now[name])}. Convert the model with an "
                "example that has such a value."
            )


def _differs(now: Any, recorded: Any) -> bool:
    if isinstance(now, _BOOLS) and isinstance(recorded, _BOOLS):  # symbolic ones can't be compared
        return not recorded if now else bool(recorded)
    return now is not recorded and (isinstance(now, torch.Tensor) or now != recorded)


def require_unchanged(now: Any, traced: Any, name: str) -> None:
    """Stored formats 2 and 3 name it."""
    require(now, traced, f"weight.{name}")


PREMISES = (require, require_outline, require_inputs, require_unchanged)


def is_premise(module: Any) -> bool:
    return type(module) is Call and module.function in PREMISES


def premises_of(flow: nn.Module) -> set[Any]:
    return {x.function for x in flow.modules() if is_premise(x)}


def outline(container: Any) -> Any:
    """The length of a sequence, or the keys or attributes of another value, and which are None."""
    if isinstance(container, (tuple, list)):
        return len(container)
    if container is None or isinstance(container, torch.Tensor):
        return container
    parts = container if isinstance(container, Mapping) else attributes_of(container)
    return [f"{key}=None" if x is None else key for key, x in parts.items()]


def _shown(value: Any) -> str:
    return f"a tensor of {shape_or_kind(value)}" if isinstance(value, torch.Tensor) else repr(value)


def rebuild(make: Any, args: Any, state: Any, items: list[Any], entries: list[Any]) -> Any:
    """An object from what its `__reduce_ex__` gave, as a copy or a pickle makes one."""
    return copy.copy(_Recipe(make, args, state, iter(items), iter(entries)))


class _Recipe:
    def __init__(self, *parts: Any) -> None:
        self._parts = parts

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._parts


def pack(value: Any) -> Any:
    """Its `Call` builds the tuple, list or dict."""
    return value


def detach(value: Any) -> Any:
    return value if isinstance(value, torch.Size) else map_tensors(torch.Tensor.detach, value)
