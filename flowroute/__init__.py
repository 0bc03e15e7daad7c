"""Dynamic routing for PyTorch: dataflow graphs of modules, and a fast Switch."""

import importlib
from typing import TYPE_CHECKING, Any

from . import routers
from .errors import FlowError
from .experts.depths import MixtureOfDepths
from .experts.grouped import GroupedMLP
from .experts.linear import GroupedLinear
from .experts.moe import MoE
from .experts.soft import SoftMoE
from .flow.builder import FlowBuilder
from .flow.capture import capture
from .flow.flow import Flow
from .routing.cascade import Cascade
from .routing.choice import Routing
from .routing.columns import Rows
from .routing.loop import Loop
from .routing.recording.record import record, replay
from .routing.recording.updates import update_routers
from .routing.switch import Switch

if TYPE_CHECKING:
    from . import patterns
    from .calibration.any_model import early_exit
    from .calibration.calibrate import calibrate
    from .flow.shapes.inference import shapes
    from .flow.tracing.convert import from_module
    from .inspection.drawing import draw
    from .inspection.plots import plot_load, plot_load_over_time
    from .inspection.summary import profile, summary
    from .saving.onnx import export_onnx

__all__ = [
    "Cascade",
    "Flow",
    "FlowBuilder",
    "FlowError",
    "GroupedLinear",
    "GroupedMLP",
    "Loop",
    "MixtureOfDepths",
    "MoE",
    "Routing",
    "Rows",
    "SoftMoE",
    "Switch",
    "calibrate",
    "capture",
    "draw",
    "early_exit",
    "export_onnx",
    "from_module",
    "patterns",
    "plot_load",
    "plot_load_over_time",
    "profile",
    "record",
    "replay",
    "routers",
    "shapes",
    "summary",
    "update_routers",
]

# What a model does not need in order to run is imported when it is first used.
_FUNCTIONS = {
    "calibrate": ".calibration.calibrate",
    "draw": ".inspection.drawing",
    "early_exit": ".calibration.any_model",
    "export_onnx": ".saving.onnx",
    "from_module": ".flow.tracing.convert",
    "plot_load": ".inspection.plots",
    "plot_load_over_time": ".inspection.plots",
    "profile": ".inspection.summary",
    "shapes": ".flow.shapes.inference",
    "summary": ".inspection.summary",
}
_MODULES = ("distributed", "hf", "lightning", "patterns")


def __getattr__(name: str) -> Any:
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(_FUNCTIONS[name], __name__), name)
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
