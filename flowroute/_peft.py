"""The modules that peft puts in the place of others. peft itself is never imported.

Unlike those that `unwrap` removes, these wrappers change what a module computes. So ask the module
inside for its options, its signature and its methods, but call the wrapper, and don't take the
inner weights for the ones in effect.
"""

import sys
from typing import Any

from torch import nn

from ._torch import WRAPPED_AS, children_of, is_instance, modules_in, unwrap

_INNER = ("base_layer", "original_module", *WRAPPED_AS)


def active_module(target: Any) -> Any:
    """The module that a call of `target` reaches now, inside any wrappers of peft's or torch's."""
    children = getattr(target, "_modules", None)
    if not children or not isinstance(target, nn.Module):
        return target
    for name in _INNER:
        if name in children:
            inner = children[name] if _is_adapter(target) else unwrap(active_copy(target))
            return target if inner is target else active_module(inner)
    return target


def active_copy(module: Any) -> Any:
    """Under `modules_to_save`, the active adapter's copy or the original. Else `module` itself."""
    if "original_module" not in children_of(module) or not _holds_copies(module):
        return module
    names, copies = module.active_adapters, module.modules_to_save
    if module.disable_adapters or not names or names[0] not in copies:
        return module.original_module
    return copies[names[0]]


def inactive_copies(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Maps each module that another choice of adapter would call to the one that is called now."""
    found: dict[nn.Module, nn.Module] = {}
    modules: list[Any] = modules_in(model) if "peft" in sys.modules else []
    for wrapper in filter(_holds_copies, modules):
        active = dict(active_copy(wrapper).named_modules())
        for copy in (wrapper.original_module, *wrapper.modules_to_save.values()):
            for path, module in copy.named_modules():
                if active.get(path, module) is not module:
                    found[module] = active[path]
    return found


def trains_only_adapters(module: nn.Module) -> bool:
    """Whether it has parameters that train, and all of those are of LoRA or its kin."""
    trained = {x for x in module.parameters() if x.requires_grad}
    adapters: list[Any] = list(filter(_is_adapter, module.modules()))
    added = {x for layer in adapters for x in layer.parameters()}
    added -= {x for layer in adapters for x in layer.get_base_layer().parameters()}
    return bool(trained) and trained <= added


def _is_adapter(module: nn.Module) -> bool:
    """A layer of LoRA or its kin, which passes its arguments on to `base_layer`."""
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _holds_copies(module: nn.Module) -> bool:
    return is_instance(module, "peft.utils.other", "ModulesToSaveWrapper")
