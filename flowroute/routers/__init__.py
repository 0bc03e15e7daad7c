"""Ready-made routers, gates and halting rules. Any module or function of the stream can be one."""

from .gates import SigmoidGate, SoftmaxGate
from .halting import LearnedHalting, ThresholdHalting
from .hashing import HashRouter
from .simple import ArgmaxRouter, FixedRouter, InputRouter
from .top_k import TopKRouter
from .variants import ExpertChoiceRouter, GumbelRouter, SinkhornRouter, ThresholdRouter

__all__ = [
    "ArgmaxRouter",
    "ExpertChoiceRouter",
    "FixedRouter",
    "GumbelRouter",
    "HashRouter",
    "InputRouter",
    "LearnedHalting",
    "SigmoidGate",
    "SinkhornRouter",
    "SoftmaxGate",
    "ThresholdHalting",
    "ThresholdRouter",
    "TopKRouter",
]
