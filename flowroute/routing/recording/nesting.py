"""Which recorded modules got only some of the batch's rows, since another one holds them."""

import functools

from torch import nn

from ...interop.pytorch import modules_in
from ..routed import Routed
from .log import CallLog
from .stock import StandIn


class Nesting:
    """The shape of such a module's rows says nothing about which of the batch's rows they are."""

    def __init__(self, modules: dict[str, Routed], log: CallLog) -> None:
        self._modules, self._log = modules, log

    def split_by(self, module: Routed) -> str | None:
        """The path of a switch, loop or cascade around `module` that may have split the rows."""
        for path in self._holders.get(module, ()):
            holder = self._modules[path]
            # A cascade that runs all exits reports nothing. Of such a switch, nothing is known.
            is_unknown = not self._log.calls_of(holder) and holder._control_flow == "switch"
            if is_unknown or holder in self._log.chose_by_row:
                return path
        return None

    @functools.cached_property
    def _holders(self) -> dict[nn.Module, list[str]]:
        holders: dict[nn.Module, list[str]] = {}
        stock = [x for x in self._modules.values() if isinstance(x, StandIn)]
        for path, holder in self._modules.items():
            if isinstance(holder, StandIn):
                continue
            for stand_in in stock:  # which is in no model
                if not path or stand_in.path.startswith(f"{path}."):
                    holders.setdefault(stand_in, []).append(path)
            # A switch's router sees all rows, but a loop's condition only those that are still in.
            is_switch = holder._control_flow == "switch"
            for part in holder._called_parts().values() if is_switch else holder.children():
                for module in modules_in(part):
                    if isinstance(module, Routed):
                        holders.setdefault(module, []).append(path)
        return holders
