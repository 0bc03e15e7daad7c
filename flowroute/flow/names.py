"""The rules for names. Default names become `state_dict` keys, so they are a stored format."""

import functools
import keyword
import re
import unicodedata
from typing import Any

from torch import nn

from .._callables import Function
from .._torch import class_of
from ..errors import FlowError

# Nodes, parameters and constants are attributes of the flow.
TAKEN = frozenset(dir(nn.Module())) | {"graph", "code", "edit", "_graph", "_program", "_copying"}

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


def default_name(module: nn.Module) -> str:
    """The name of the module's class, or of the function that it wraps, in snake case."""
    if not isinstance(module, Function):
        return snake_case(class_of(module).__name__) or "node"
    function: Any = module.function
    while isinstance(function, functools.partial):
        function = function.func
    return snake_case(str(getattr(function, "__name__", type(function).__name__))) or "node"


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
