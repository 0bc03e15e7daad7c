"""One trace of a model, with a refusal for all that the model does besides computing."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from ..._interrupts import deliver_interrupt
from ..._paths import below
from ..members import prefixes_of
from .model import ModelToTrace
from .steps import CannotFollowError, Case, Trace
from .tracer import Tracer


class UntraceableError(Exception):
    """The forward of the last module in `stack` raised an error, which is the cause."""

    def __init__(self, stack: list[str], was_held_back: bool) -> None:
        self.stack = stack
        self.was_held_back = was_held_back  # it got a proxy for a weight's dtype, say

    @property
    def is_about_proxies(self) -> bool:
        """If not, the model itself may refuse what it was given."""
        return isinstance(self.__cause__, fx.proxy.TraceError)


class Runner:
    def __init__(
        self,
        root: nn.Module,
        stays_whole: Callable[[nn.Module], bool],
        inputs: list[str],
        *,
        fixes_placement: bool,
        own_globals: bool = True,
    ) -> None:
        self._model = ModelToTrace(root, stays_whole, own_globals=own_globals)
        self.modules, self.moved = self._model.tree.originals, self._model.moved
        self.markers = self._model.tree.markers
        self._links = list(self._model.linked())
        self._inputs, self._fixes_placement = inputs, fixes_placement
        parameters = inspect.signature(root.forward).parameters.values()
        by_keyword = {p.name for p in parameters if p.kind != p.POSITIONAL_ONLY}
        if any(p.kind == p.VAR_POSITIONAL for p in parameters):
            by_keyword = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}
        else:
            by_keyword |= set(inputs) - {p.name for p in parameters}
        self._by_keyword = by_keyword

    def warm_up(self, case: Case) -> None:
        """The first call may fill a cache that is outside of the model."""
        self._model.tree.watch()
        self.trace(case, watch_randomness=True)
        self._model.tree.watch()

    def trace(self, case: Case, *, watch_randomness: bool = False) -> Trace:
        deliver_interrupt()
        model = self._model
        for path, module in model.tree.modules.items():
            vars(module)["training"] = path in case.training
        tracer = Tracer(model, case, self._fixes_placement, watch_randomness)

        def forward() -> Any:
            args = [tracer.input(name) for name in self._inputs if name not in self._by_keyword]
            kwargs = {name: tracer.input(name) for name in self._inputs if name in self._by_keyword}
            return model.tree.modules[""].forward(*args, **kwargs)

        try:
            trace = tracer.run(forward)
        except Exception as error:
            if tracer.refusal is not None:
                raise tracer.refusal from None
            raise UntraceableError(tracer.stack, tracer.stack[-1] in tracer.held_back) from error
        if tracer.refusal is not None:
            raise tracer.refusal
        self._refuse_changes(case, trace)
        if tracer.questions:
            raise tracer.questions[0]
        for path, whole in self._links:
            reason = f"{whole!r} refers to it, and may use its mode or its attributes"
            if path:
                raise CannotFollowError(reason, path)
            trace.doubts.append(reason)
        return trace

    def _refuse_changes(self, case: Case, trace: Trace) -> None:
        tree = self._model.tree
        changes = [
            (path, "training")
            for path, module in tree.modules.items()
            if vars(module)["training"] != (path in case.training)
        ]
        for path, name in (*changes, *tree.changes()):
            reason = f"it keeps state between calls, in {below(path, name)!r}"
            raise CannotFollowError(reason, *prefixes_of(path)[::-1])
        for name in tree.assigned_globals():
            scopes = [path for _, path in trace.returns]
            raise CannotFollowError(f"it assigns the global {name!r}", *scopes)
