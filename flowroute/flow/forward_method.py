"""`flow.forward` shows the flow's own inputs, by which `torch.export` matches dynamic shapes."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, cast

from ..interop.dynamo import F, never_a_start, with_code


def with_the_flows_signature(forward: F) -> F:
    return cast(F, _Signed(forward))


class _Signed:
    """Binds as a function does. Unlike a property, it lets an instance have its own `forward`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    # Dynamo follows `super().forward` only into what passes for a function.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @never_a_start
    def __get__(self, flow: Any, owner: type | None = None) -> Any:
        if flow is None:
            return self.function
        program = flow.__dict__.get("_program")
        if program is None:
            return MethodType(self.function, flow)
        if program.signed is None:
            signed: Any = with_code(self.function, self.function.__code__)
            signed.__wrapped__ = program.function
            program.signed = signed
        return MethodType(program.signed, flow)
