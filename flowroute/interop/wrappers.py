"""What peft and accelerate put around a module. Neither library is ever imported.

Unlike those that `unwrap` removes, peft's wrappers change what a module computes. So ask the module
inside for its options, its signature and its methods, but call the wrapper, and don't take the
inner weights for the ones in effect.

accelerate replaces a module's `forward` with one that fetches the module's own tensors and moves
its inputs. Code that uses a module without calling it has to run that hook itself.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .pytorch import WRAPPED_AS, children_of, is_instance, modules_in, unwrap

_INNER = ("base_layer", "original_module", *WRAPPED_AS)

HOOK = "_hf_hook"  # in the `__dict__` of such a module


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


def added_by_peft(model: nn.Module) -> set[nn.Module]:
    """The modules of its adapters, and the copies that `modules_to_save` has made."""
    found: set[nn.Module] = set()
    for wrapper in model.modules():
        if _is_adapter(wrapper) or _holds_copies(wrapper):
            own = (x for name, x in wrapper.named_children() if name not in _INNER)
            found.update(module for child in own for module in child.modules())
    return found


def _is_adapter(module: nn.Module) -> bool:
    """A layer of LoRA or its kin, which passes its arguments on to `base_layer`."""
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _holds_copies(module: nn.Module) -> bool:
    return is_instance(module, "peft.utils.other", "ModulesToSaveWrapper")


def has_only_its_hook(module: nn.Module) -> bool:
    """Whether the instance's `forward` is accelerate's, around that of the module's class."""
    inner = module.__dict__.get("_old_forward")
    return HOOK in module.__dict__ and getattr(inner, "__func__", None) is type(module).forward


class _Method:
    """A function that is bound to a module and does not keep it alive. Pickles name this class."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return _Method, (self.function, self.module())


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """For this one module, and inside its hook if it has one. `forward` gets the module first."""
    vars(module)["_old_forward" if HOOK in vars(module) else "forward"] = _Method(forward, module)


def as_forward(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Call `function` in place of the `forward` of a module that has the hook."""
    hook = module.__dict__[HOOK]
    args, kw = hook.pre_forward(module, *args, **kw)
    return hook.post_forward(module, function(*args, **kw))


def fetched(module: nn.Module, name: str) -> Any:
    """An attribute of a module that has the hook, with its values even if it is offloaded."""
    member = getattr(module, name)
    if isinstance(member, Tensor) and member.is_meta:
        return as_forward(module, lambda: getattr(module, name))
    return member
