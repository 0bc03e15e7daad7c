"""Modules that accelerate has placed or offloaded. accelerate itself is never imported.

It replaces a module's `forward` with one that fetches the module's own tensors and moves its
inputs. Code that uses a module without calling it has to run that hook itself.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

HOOK = "_hf_hook"  # in the `__dict__` of such a module


def has_only_its_hook(module: nn.Module) -> bool:
    """Whether the instance's `forward` is accelerate's, around that of the module's class."""
    inner = module.__dict__.get("_old_forward")
    return HOOK in module.__dict__ and getattr(inner, "__func__", None) is type(module).forward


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
