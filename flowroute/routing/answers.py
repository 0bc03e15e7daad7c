"""A router or a condition may answer with a list or a NumPy array, which stands for a tensor."""

import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..errors import FlowError, first_line, kind_of
from ..interop.pytorch import is_instance
from .choice import Key, refuse_name
from .columns import is_array
from .streams import tensors_in


def as_routing(answer: Any, keys: Sequence[Key], stream: Any) -> Any:
    """Names become numbers. Any other kind of answer stays, for the switch to read or refuse."""
    if torch.compiler.is_compiling() and is_array(answer):  # Dynamo holds it as a tensor
        return torch.as_tensor(answer)
    if is_instance(answer, "numpy", "generic") or (is_array(answer) and not answer.ndim):
        value = answer.item()
        return (
            torch.tensor(value, dtype=torch.float64, device="cpu")
            if type(value) is float
            else value
        )
    if is_array(answer) and answer.dtype.kind in "UTO":  # strings or objects
        answer = answer.tolist()
    if isinstance(answer, (list, tuple)):
        if isinstance(answer, tuple) and answer and isinstance(answer[0], Tensor):
            return answer  # an index and a weight, perhaps
        numbers = {key: number for number, key in enumerate(keys) if isinstance(key, str)}
        answer = _numbered(answer, numbers, keys, "")
    return as_tensor(answer, stream)


def _numbered(entries: Any, numbers: dict[str, int], keys: Sequence[Key], path: str) -> list[Any]:
    found: list[Any] = []
    for at, entry in enumerate(entries):
        if isinstance(entry, str):
            if entry not in numbers:
                refuse_name(entry, keys, f" at {path}[{at}]")
            found.append(numbers[entry])
        elif isinstance(entry, (list, tuple)):
            found.append(_numbered(entry, numbers, keys, f"{path}[{at}]"))
        else:
            found.append(entry)
    return found


def as_tensor(answer: Any, stream: Any, floats: torch.dtype | None = None) -> Any:
    """For a list or an array of numbers, on the stream's device. Anything else stays as it is.

    Without a type for `floats`, they are indices. Whole ones become integers, as not every device
    has float64. Others stay on the CPU, for the switch to refuse.
    """
    if not isinstance(answer, (list, tuple)) and not is_array(answer):
        return answer
    tensor = _from_array(answer) if is_array(answer) else _from_list(answer)
    if tensor.is_floating_point():
        if floats is None and not tensor.long().double().equal(tensor):
            return tensor
        tensor = tensor.to(floats or torch.int64)
    return tensor.to(next((x.device for x in tensors_in(stream)), tensor.device))


def _from_list(answer: Any) -> Tensor:
    kinds: set[type] = set()
    numbers = _plain(answer, kinds)
    dtype = torch.float64 if float in kinds else torch.int64 if int in kinds else torch.bool
    try:
        return torch.tensor(numbers, dtype=dtype, device="cpu")
    except (ValueError, TypeError, RuntimeError) as error:
        raise FlowError(
            f"The list that was returned makes no tensor ({first_line(error)}). Return one entry "
            "for each row."
        ) from None


def _from_array(array: Any) -> Tensor:
    """A copy, since torch takes neither every dtype nor every layout of NumPy's."""
    dtype = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}.get(array.dtype.kind)
    if dtype is None:
        raise FlowError(f"The NumPy array that was returned holds {array.dtype}. Return numbers.")
    return torch.from_numpy(sys.modules["numpy"].array(array, dtype=dtype, order="C"))


def _plain(entry: Any, kinds: set[type]) -> Any:
    """With Python's own numbers, whose types are added to `kinds`."""
    if isinstance(entry, (list, tuple)):
        return [_plain(x, kinds) for x in entry]
    entry = entry.item() if is_instance(entry, "numpy", "generic") else entry
    if not isinstance(entry, Real):
        remedy = "Return one tensor, or a list of plain values."
        raise FlowError(f"The list that was returned holds {kind_of(entry)}. {remedy}")
    kind = bool if isinstance(entry, bool) else int if isinstance(entry, int) else float
    kinds.add(kind)
    return kind(entry)
