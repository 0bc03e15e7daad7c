"""Calling one part of a routed module: a branch, a loop's body, a stage, a head or a condition."""

import functools
from typing import Any

from torch import Tensor

from .._frames import call_compiled, compiles_parts
from .._torch import is_surely
from ..errors import locate
from . import keywords, no_rows
from .streams import tensors_in


def call(
    part: Any,
    role: str,
    stream: Any,
    kwargs: dict[str, Any],
    n_rows: int,
    *,
    why_empty: str = "",
) -> Any:
    """Call a part with the keywords that it takes. An error says which part, by its `role`."""
    try:
        return run(part, stream, kwargs, n_rows, tensors_in(stream) if compiles_parts() else [])
    except Exception as error:
        locate(error, role, why_empty)
        raise


def run(
    part: Any, stream: Any, kwargs: dict[str, Any], n_rows: int, split: list[Tensor] | None
) -> Any:
    """`split` has the tensors whose size depends on the routing. With None it is not compiled."""
    if not is_surely(n_rows > 0):
        return no_rows.call(lambda given: keywords.call(part, stream, given), part, kwargs, n_rows)
    if split is not None and compiles_parts():
        return keywords.call(part, stream, kwargs, functools.partial(call_compiled, split=split))
    return keywords.call(part, stream, kwargs)
