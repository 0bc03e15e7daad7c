"""Dynamic routing for PyTorch: dataflow graphs of modules, and a fast Switch."""

from . import routers
from .errors import FlowError
from .flow.builder import FlowBuilder
from .flow.flow import Flow
from .routing.choice import Routing
from .routing.records import record
from .routing.switch import Switch

__all__ = ["Flow", "FlowBuilder", "FlowError", "Routing", "Switch", "record", "routers"]
