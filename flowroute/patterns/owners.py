"""Who holds each module of a model, and what they do with it besides calling it.

A rewrite of several layers keeps what they compute together, but not what each computes alone. So
it is safe only if no module around them uses one directly, as in `self.features[:4](x)`.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .._modules import below
from .._traced import leaves_of, package_of
from ..flow.flow import Flow, wiring_of
from ..flow.members import member_at, prefixes_of
from ..flow.tracing.convert import is_replaceable, shallow_flow
from ..flow.tracing.runtime import premises_of, require_outline
from ..interop.pytorch import Intercepting, children_of, unwrap
from ..routing.streams import tensors_in
from ..trials.running import Example, GuardedCopy, OwnGenerator, on_copy, own_example, why_not_real
from ..trials.watching import WatchedCopy

REACHED = "a module around it uses one of its layers directly"


class Owners:
    def __init__(
        self, root: nn.Module, example: Example | None, nested: bool, trusted: str | None
    ) -> None:
        """Torch's modules, ours and those of the `trusted` package call a child as a whole."""
        self._root, self._example = root, example
        self._trusted = "torch", "flowroute", "builtins", trusted
        self.paths: dict[int, str] = {id(root): ""}  # the first of each module
        self.modules = [root]  # each before those inside it, and without wrappers
        # The places where each module is a child, by its id. A wrapper counts as a holder.
        self.holders: dict[int, list[tuple[nn.Module, str]]] = {id(root): []}
        self._parents: dict[int, list[nn.Module]] = {id(root): []}
        self._used: dict[Flow, set[int]] = {}
        if nested:
            self._add_children(root)
        for module in filter(self.has_own_code, self.modules):  # it may hold others in a list
            held = [
                x
                for name, x in vars(module).items()
                if type(x) in (list, tuple, dict) and name != "_modules"
            ]
            for other in leaves_of(held):
                if id(other) in self._parents:
                    self._parents[id(other)].append(module)

    def _add_children(self, module: nn.Module) -> None:
        for name, child in children_of(module).items():
            if child is None:
                continue
            holder, key = module, name
            while unwrap(child) is not child:
                holder, (key, child) = child, next(iter(children_of(child).items()))
            self.holders.setdefault(id(child), []).append((holder, key))
            self._parents.setdefault(id(child), []).append(module)
            if id(child) not in self.paths:
                self.paths[id(child)] = below(self.paths[id(module)], name)
                self.modules.append(child)
                self._add_children(child)

    def trace_of(self, module: nn.Module) -> Flow | None:
        """A flow of the module's own forward, unless it holds only for calls like the example's."""
        call = self._uses.first_calls.get(id(module))
        flow = None if call is None else shallow_flow(module, call)
        return flow if flow is not None and premises_of(flow) <= {require_outline} else None

    def around(self, module: nn.Module) -> Iterator[nn.Module]:
        """The modules that hold this one, at any depth."""
        found, seen = list(self._parents[id(module)]), set()
        for owner in found:
            if id(owner) not in seen:
                seen.add(id(owner))
                found += self._parents[id(owner)]
                yield owner

    def reach_into(self, module: nn.Module, layers: Iterable[nn.Module]) -> bool:
        """Whether a module around `module` is known to call one of its layers, or read a weight."""
        parts = {
            id(x) for one in layers for x in (*one.modules(), *one.parameters(), *one.buffers())
        }
        for flow in (x for x in self.around(module) if isinstance(x, Flow)):
            if not parts.isdisjoint(self._used_by(flow)):
                return True
        is_watched = self.unknown_around(module) is not None
        return is_watched and any((id(module), x) in self._uses.direct for x in parts)

    def unknown_around(self, module: nn.Module) -> nn.Module | None:
        """An owner whose code might reach into the module. Only a run can tell."""
        return next(filter(self.has_own_code, self.around(module)), None)

    def has_own_code(self, module: nn.Module) -> bool:
        cls = type(module)
        if cls.forward is nn.Module.forward:  # a mere holder, unless it has methods of its own
            own = [base for base in cls.__mro__ if package_of(base) not in self._trusted]
            return any(callable(x) and k[:2] != "__" for base in own for k, x in vars(base).items())
        return not isinstance(module, Flow) and package_of(cls.forward) not in self._trusted

    def _used_by(self, flow: Flow) -> set[int]:
        if flow not in self._used:
            wiring = wiring_of(flow)
            used = self._used[flow] = {id(member_at(flow, node.path)) for node in wiring.order}
            for value in (member_at(flow, path) for path in wiring.values.values()):
                is_module = isinstance(value, nn.Module)  # whoever gets it may do anything with it
                used.update(map(id, value.modules() if is_module else [value]))
        return self._used[flow]

    @functools.cached_property
    def _uses(self) -> "_Uses":
        uses = _Uses(self)
        if self._example is not None and not why_not_real(self._root, self._example):
            on_copy(self._root, functools.partial(uses.watch, self._root, self._example))
        return uses


class _Uses:
    """What a run on the example shows, in both modes. Modules and weights go by their ids."""

    def __init__(self, owners: Owners) -> None:
        self.first_calls: dict[int, Example] = {}  # of the modules that a flow could replace
        self.direct: set[tuple[int, int]] = set()  # a module, and a part that was used without it
        self._owners, self._stack = owners, [""]

    def watch(self, root: nn.Module, example: Example, copy: GuardedCopy) -> None:
        self._model = model = WatchedCopy(root, copy.model, copy.copier)
        for path in model.modules:
            model.report_calls(path, of_forward=True)
        for training in (False, True):
            args, kwargs = own_example(example)
            with contextlib.suppress(Exception), OwnGenerator(), copy, model.watching(self._call):
                copy.model.train(training)
                with Intercepting(self._call_torch):
                    copy.model(*args, **kwargs)

    def _call(self, path: str, call: Any, args: Any, kwargs: Any) -> Any:
        module = self._model.originals[path]
        self._note(path, module)
        if id(module) not in self.first_calls and children_of(module) and is_replaceable(module):
            self.first_calls[id(module)] = own_example((args, kwargs))
        self._stack.append(path)
        try:
            return call(*args, **kwargs)
        finally:
            self._stack.pop()

    def _call_torch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        for x in leaves_of((args, kwargs)):
            if id(x) in self._model.tensor_paths and tensors_in(result):
                self._note(self._model.tensor_paths[id(x)], self._model.original_of(x))
        return result

    def _note(self, path: str, part: Any) -> None:
        originals = self._model.originals
        if self._owners.has_own_code(originals[self._stack[-1]]):
            passed = (x for x in prefixes_of(path)[:-1] if x in originals and x not in self._stack)
            self.direct |= {(id(unwrap(originals[x])), id(part)) for x in passed}
