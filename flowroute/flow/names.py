"""The rules for names. Default names become `state_dict` keys, so they are a stored format."""

import keyword
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from .._callables import function_of
from .._traced import name_of
from ..errors import FlowError, kind_of
from ..interop.pytorch import class_of

# Nodes, parameters and constants are attributes of the flow.
_OWN = ("graph", "code", "edit", "_graph", "_program", "_copying", "_edit_lock")
TAKEN = frozenset([*dir(nn.Module()), *_OWN])

_MIXED_CASE_WORDS = "[PR]?ReLU|SiLU|GeLU|(?:Swi|Ge|Re)GLU|MoE|MoD|LoRA|RoPE|ViT"
_WORD = re.compile(
    rf"""(?:{_MIXED_CASE_WORDS})(?![a-z])\d*
    | (?:[A-Z]+?(?={_MIXED_CASE_WORDS}|[A-Z][a-z])|[A-Z]+(?![a-z])|[A-Z]?[^\WA-Z\d_]+|(?=\d))
      (?:\d+(?:D(?![a-z])|[^\WA-Z\d_]*))*""",
    re.VERBOSE,
)


def snake_case(name: str) -> str:
    """
    >>> [snake_case(name) for name in ("LayerNorm", "LeakyReLU", "RMSNorm", "BatchNorm2d")]
    ['layer_norm', 'leaky_relu', 'rms_norm', 'batch_norm2d']
    """
    return "_".join(_WORD.findall(name)).lower()


def kind_name(module: nn.Module) -> str:
    """The name of the module's class, or of the function that it stands for."""
    function = function_of(module)
    return class_of(module).__name__ if function is None else name_of(function)


def default_name(module: nn.Module) -> str:
    return snake_case(kind_name(module)) or "node"


def free(base: str, is_taken: Callable[[str], bool], suffixes: dict[str, int]) -> str:
    """`base`, or else the first of `base_1`, `base_2`, ... that is free.

    `suffixes` remembers the first that is worth trying, by base name.
    """
    suffix = suffixes.get(base, 0)
    while is_taken(name := f"{base}_{suffix}" if suffix else base):
        suffix += 1
    suffixes[base] = suffix
    return name


def text(name: object, role: str) -> str:
    """A name as a plain `str`, whose `repr` is safe to put in code, as a subclass's may not be."""
    if not isinstance(name, str) or not name:
        raise FlowError(f"{name!r} can't name {role}. Use a string that is not empty.")
    return str.__str__(name)


def port_name(name: object, role: str) -> str:
    checked = text(name, role)
    if "." in checked or ":" in checked:
        raise FlowError(
            f"{checked!r} can't name {role}: '.' marks a module path and ':' a port. Use neither."
        )
    return checked


def output_names(outputs: Sequence[str] | None) -> tuple[str, ...] | None:
    if outputs is None:
        return None
    if not isinstance(outputs, (tuple, list)) or not outputs:
        raise FlowError(f"`outputs` is {outputs!r}. Pass a tuple of names: ('seq', 'state').")
    checked = tuple(port_name(name, "a node's output") for name in outputs)
    if len(set(checked)) < len(checked):
        raise FlowError(f"A name is used twice in `outputs`, {checked}. Give each part its own.")
    return checked


def labels(name: object, metadata: object) -> tuple[str | None, dict[str, Any]]:
    """A graph's name and metadata, checked."""
    if metadata is not None and not isinstance(metadata, Mapping):
        raise FlowError(f"The metadata is {kind_of(metadata)}. Pass a dict.")
    return None if name is None else text(name, "a graph"), dict(metadata or {})


def input_name(name: object) -> str:
    checked = text(name, "an input")
    if (
        not checked.isidentifier()
        or keyword.iskeyword(checked)
        or checked in ("self", "__debug__")
        or unicodedata.normalize("NFKC", checked) != checked  # Python would read another name
    ):
        raise FlowError(
            f"{checked!r} can't name an input, which is an argument of the flow's forward. Use a "
            "Python identifier other than 'self'."
        )
    return checked
