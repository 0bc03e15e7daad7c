"""Module paths, as users see them."""

from collections.abc import Iterator

from torch import nn

from ._peft import active_copy
from ._torch import children_of, unwrap
from .errors import FlowError, kind_of


def below(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def modules_by_path(
    model: nn.Module, *, with_repeats: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, but for the wrappers of DDP, `torch.compile` and checkpointing.

    Of the copies that peft's `modules_to_save` makes, the active one has the original's path.
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"The model is {kind_of(model)}. Pass the module that holds the switches.")
    seen: set[int] = set()
    stack = [("", model)]
    while stack:
        path, module = stack.pop()
        module = unwrap(module)
        if "original_module" in children_of(module):
            module = unwrap(active_copy(module))
        if module is None or (id(module) in seen and not with_repeats):
            continue
        seen.add(id(module))
        yield path, module
        stack += [(below(path, name), x) for name, x in reversed(children_of(module).items())]
