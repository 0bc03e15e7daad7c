"""The routers' options. An assignment is checked as the constructor's argument is."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._traced import package_of
from ..errors import FlowError, require_number, require_one_of, require_size
from ..interop.pytorch import class_of
from ..interop.wrappers import active_module


def _require_normalize(value: Any, name: str) -> Any:
    if value not in (None, True, False, "detach"):
        raise FlowError(f"{name} is {value!r}. Pass None, a bool or 'detach'.")
    return value


COEFFICIENTS = ("balance_coef", "z_coef", "entropy_coef", "ponder_coef", "budget_coef")
OPTIONS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys((*COEFFICIENTS, "noise"), require_number),
    **dict.fromkeys(("k", "max_k", "iterations"), require_size),
    **dict.fromkeys(("n_groups", "k_groups", "group_best"), require_size),
    **dict.fromkeys(("scale", "temperature"), partial(require_number, above=0)),
    **dict.fromkeys(("jitter", "epsilon"), partial(require_number, at_most=1)),
    **dict.fromkeys(("capacity_factor", "causal", "costs", "budget"), lambda value, _: value),
    "bias_rate": lambda value, name: None if value is None else require_number(value, name),
    "threshold": partial(require_number, above=0, at_most=1),
    "score": partial(require_one_of, allowed=("softmax", "sigmoid")),
    "balance": partial(require_one_of, allowed=("batch", "sequence")),
    "drop": partial(require_one_of, allowed=("position", "score")),
    "normalize": _require_normalize,
}


class HasOptions(nn.Module):
    _own_options: frozenset[str] = frozenset()  # those that the constructor of our class takes

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if package_of(cls) == "flowroute":
            cls._own_options = frozenset(OPTIONS.keys() & inspect.signature(cls).parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._own_options:
            checked = OPTIONS[name](value, name)
            self._require_fit(name, checked)
            value = value if isinstance(value, Tensor) and value.is_floating_point() else checked
        # A subclass may mean something else by the name. To turn an option off is no mistake.
        elif name in OPTIONS and is_ours(self) and value and value != getattr(self, name, None):
            raise lacks_option(self, name)
        super().__setattr__(name, value)

    def _require_fit(self, name: str, value: Any) -> None:
        """Refuse a value that the other options leave no room for."""


def is_ours(module: nn.Module) -> bool:
    return package_of(class_of(module)) == "flowroute"


def has_option(router: Any, name: str) -> bool:
    router = active_module(router)
    if isinstance(router, HasOptions) and is_ours(router):
        return name in router._own_options and hasattr(router, name)
    return hasattr(router, name)


def lacks_option(router: Any, name: str) -> FlowError:
    return FlowError(
        f"A {type(router).__name__} has no option {name!r}, so the assignment would do nothing. "
        "Use a router that has it."
    )


def require_k(router: Any, k: int | None, pieces: int = 1) -> None:
    """For a layer that was given a `router`, and whose experts are each cut into `pieces`."""
    if k is not None and getattr(active_module(router), "k", None) != k * pieces:
        raise FlowError(
            f"k is {k!r}, but `router` was given, and picks its own number of experts. Set k on "
            "that router, and leave it out here."
        )


def require_no_options(options: dict[str, Any], default_router: type) -> None:
    """For a layer that was given a `router`. A configuration file passes every default too."""
    defaults = vars(default_router)["__init__"].__kwdefaults__
    for name, value in options.items():
        if value != defaults[name]:
            raise FlowError(
                f"{name!r} is an option of the default router, but `router` was given. Set it on "
                "that router."
            )
