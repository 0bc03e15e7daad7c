"""The base class of the modules that decide at run time which of their parts to call."""

from torch import nn


class Routed(nn.Module):
    """A switch, gate, loop or cascade."""

    def called_parts(self) -> dict[str, nn.Module]:
        """The parts that compute, by path: not the router or the condition.

        This module does nothing with a part but call it, so an equal module may take its place.
        """
        raise NotImplementedError
