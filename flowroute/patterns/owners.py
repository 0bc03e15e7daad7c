"""Who holds each module of a model, and what they do with it besides calling it.

A rewrite of several layers keeps what they compute together, but not what each computes alone. So
it is safe only if no module around them uses one directly, as in `self.features[:4](x)`.
"""

from collections.abc import Iterable, Iterator

from torch import nn

from .._paths import below
from .._torch import children_of, unwrap
from .._traced import leaves_of, package_of
from ..errors import FlowError
from ..flow.flow import Flow, wiring_of
from ..flow.members import member_at
from ..flow.tracing.convert import ShallowTrace, shallow_trace

REACHED = "a module around it uses one of its layers directly"


class Owners:
    def __init__(self, root: nn.Module, nested: bool, trusted: str | None) -> None:
        """Torch's modules, ours and those of the `trusted` package call a child as a whole."""
        self._trusted = "torch", "flowroute", "builtins", trusted
        self.paths: dict[int, str] = {id(root): ""}  # the first of each module
        self.modules = [root]  # each before those inside it, and without wrappers
        # The places where each module is a child, by its id. A wrapper counts as a holder.
        self.holders: dict[int, list[tuple[nn.Module, str]]] = {id(root): []}
        self._parents: dict[int, list[nn.Module]] = {id(root): []}
        self._traces: dict[nn.Module, ShallowTrace | None] = {}
        self._used: dict[nn.Module, set[int]] = {}
        self._asked: dict[nn.Module, None] = {}  # the owners whose traces were relied on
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

    def trace_of(self, module: nn.Module) -> ShallowTrace | None:
        if module not in self._traces:
            self._traces[module] = shallow_trace(module)
        return self._traces[module]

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
        return any(not parts.isdisjoint(self._used_by(owner)) for owner in self.around(module))

    def untraceable_around(self, module: nn.Module) -> nn.Module | None:
        """An owner that might reach into the module, for all we know."""
        owners = filter(self.has_own_code, self.around(module))
        return next((owner for owner in owners if self.trace_of(owner) is None), None)

    def has_own_code(self, module: nn.Module) -> bool:
        cls = type(module)
        if cls.forward is nn.Module.forward:  # a mere holder, unless it has methods of its own
            own = [base for base in cls.__mro__ if package_of(base) not in self._trusted]
            return any(callable(x) and k[:2] != "__" for base in own for k, x in vars(base).items())
        return not isinstance(module, Flow) and package_of(cls.forward) not in self._trusted

    def require_unchanged(self, rewritten: Iterable[nn.Module]) -> None:
        """An owner may have read a layer's attribute, which a trace shows only by its outcome."""
        for owner in self._asked.keys() - set(rewritten):
            if self.trace_of(owner) != shallow_trace(owner):
                raise FlowError(
                    f"The forward of {type(owner).__name__} depends on the class or an attribute "
                    "of a module that would be replaced. Read that in its __init__ instead."
                )

    def _used_by(self, owner: nn.Module) -> set[int]:
        if owner not in self._used:
            called: Iterable[str] = ()
            values: Iterable[str] = ()
            if isinstance(owner, Flow):
                wiring = wiring_of(owner)
                called, values = [node.path for node in wiring.order], wiring.values.values()
            elif self.has_own_code(owner) and (trace := self.trace_of(owner)) is not None:
                (called, values), self._asked[owner] = trace.members(), None
            used = self._used[owner] = {id(member_at(owner, path)) for path in (*called, *values)}
            for value in (member_at(owner, path) for path in values):
                if isinstance(value, nn.Module):  # whoever gets it may do anything with it
                    used.update(map(id, value.modules()))
        return self._used[owner]
