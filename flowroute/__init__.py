"""Dynamic routing for PyTorch: dataflow graphs of modules, and a fast Switch."""

import importlib
from types import ModuleType

from . import routers
from .errors import FlowError
from .experts.depths import MixtureOfDepths
from .experts.grouped import GroupedMLP
from .experts.moe import MoE
from .experts.soft import SoftMoE
from .flow.builder import FlowBuilder
from .flow.flow import Flow
from .routing.choice import Routing
from .routing.records import record, replay, update_routers
from .routing.switch import Switch

__all__ = [
    "Flow",
    "FlowBuilder",
    "FlowError",
    "GroupedMLP",
    "MixtureOfDepths",
    "MoE",
    "Routing",
    "SoftMoE",
    "Switch",
    "record",
    "replay",
    "routers",
    "update_routers",
]


def __getattr__(name: str) -> ModuleType:
    """`flowroute.hf` works without an import of its own, but loads transformers only when used."""
    if name == "hf":
        return importlib.import_module(".hf", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
