"""What the nodes of a traced model call, besides the model's own functions. Pickles name these."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...errors import FlowError
from ...routing.streams import map_tensors


class Training(nn.Module):
    """Gives the mode of the module that holds it, which tracing would have frozen."""

    def forward(self) -> bool:
        return self.training


def is_given(value: Any) -> bool:
    return value is not None


def choose(condition: bool, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def only_if(condition: bool, wanted: bool, callee: Callable[..., Any], args: Any, kw: Any) -> Any:
    return callee(*args, **kw) if condition == wanted else None


def no_grad(callee: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        return callee(*args, **kwargs)


def require_unchanged(now: Any, traced: Any, name: str) -> None:
    if now != traced:
        raise FlowError(
            f"The model's forward decided on a weight's {name}, which was {traced} when it became "
            f"a flow, and is now {now}. Change the model first, and then call from_module."
        )


def pack(value: Any) -> Any:
    """Its `Call` builds the tuple, list or dict."""
    return value


def detach(value: Any) -> Any:
    return value if isinstance(value, torch.Size) else map_tensors(torch.Tensor.detach, value)
