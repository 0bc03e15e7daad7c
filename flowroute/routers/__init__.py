"""Ready-made routers for a `Switch`. Any module or function of the stream can be one too."""

from .simple import ArgmaxRouter, FixedRouter, InputRouter
from .top_k import TopKRouter

__all__ = ["ArgmaxRouter", "FixedRouter", "InputRouter", "TopKRouter"]
