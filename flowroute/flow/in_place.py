"""Telling which modules may overwrite their input, so that a residual still adds the original."""

from typing import Any

from torch import nn

from .._torch import children_of

# These can return their input, or a view of it, to the next layer of a Sequential.
_PASS_THROUGH = (
    nn.Identity,
    nn.Flatten,
    nn.Unflatten,
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


def may_overwrite_input(module: Any) -> bool:
    """Whether the input may reach a layer that has `inplace=True`."""
    seen: set[int] = set()
    stack = [module]
    while stack:
        module = stack.pop()
        if not isinstance(module, nn.Module) or id(module) in seen:
            continue
        seen.add(id(module))
        if vars(module).get("inplace"):
            return True
        for child in children_of(module).values():
            stack.append(child)
            if type(module) is nn.Sequential and _returns_new_tensor(child):
                break  # later layers never see the input
    return False


def _returns_new_tensor(layer: Any) -> bool:
    """True of torch's own layers, but for a few. Of any other module we can't know."""
    return (
        type(layer).__module__.startswith("torch.nn.modules.")
        and not isinstance(layer, _PASS_THROUGH)
        and not isinstance(layer, nn.Sequential)
    )
