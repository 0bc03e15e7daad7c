"""Ready-made routers for a `Switch`. Any module or function of the stream can be one too."""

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
    "SinkhornRouter",
    "ThresholdRouter",
    "TopKRouter",
]
