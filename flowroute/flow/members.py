"""A flow's modules, parameters and constants, by path.

Only a traced model has paths with dots. Changes are made to a shallow copy of the flow, and of each
module on the way to the member, so nothing shows until the copy's tables become the flow's.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import FlowError
from ..interop.pytorch import TABLES, children_of, is_persistent, shallow_copy
from ..interop.transformers import MARK, RestoresMissing

MISSING: Any = object()
_ALWAYS_LIVE = frozenset([*dir(nn.Module()), MARK])


class Scope(RestoresMissing):
    """Stands where a traced model had a module, and holds its members. Its calls became nodes."""

    def __getitem__(self, key: int | str) -> nn.Module:
        """`flow.layers[0]`, as it was in the model."""
        children = children_of(self)
        if isinstance(key, int):
            key = [name for name in children if name.isdigit()][key]
        return children[key]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[nn.Module]:
        return (child for name, child in children_of(self).items() if name.isdigit())

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_frozen(self, name, value)
        super().__setattr__(name, value)

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FlowError(
            "This module was traced, so the flow never calls it, and a hook on it would not run. "
            "Hook a layer inside it, or name it in from_module's `keep=`."
        )

    register_forward_hook = register_forward_pre_hook = _refuse_hook
    register_backward_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook


def freeze_attributes(stand_in: nn.Module, module: nn.Module) -> None:
    """Note the module's Python attributes, which its flow or scope will never read."""
    own = [base for base in type(module).__mro__ if base not in nn.Module.__mro__]
    values = {name: x for base in own for name, x in vars(base).items()} | vars(module)
    plain = {name for name, x in values.items() if not isinstance(x, Tensor)}
    scopes = {name for name, x in children_of(stand_in).items() if isinstance(x, Scope)}
    vars(stand_in)["_frozen_by_tracing"] = frozenset((plain - _ALWAYS_LIVE) | scopes)


def refuse_frozen(stand_in: nn.Module, name: str, value: Any) -> None:
    state = vars(stand_in)
    if name in state.get("_frozen_by_tracing", ()) and state.get(name, MISSING) is not value:
        raise FlowError(
            f"The code that read {name!r} has become a graph, so a new value would have no effect. "
            "Assign it before you convert or upcycle the model, or name its module in `keep=`."
        )


def module_at(children: Mapping[str, Any], path: str) -> Any:
    """The module at `path` below a flow with these children, or None."""
    first, *rest = path.split(".")
    module: Any = children.get(first)
    for name in rest:
        module = children_of(module).get(name)
    return module


def holder_of(root: nn.Module, path: str) -> tuple[Any, str]:
    """The module that has the member, or None, and the member's name in it."""
    scope, _, name = path.rpartition(".")
    return module_at(children_of(root), scope) if scope else root, name


def member_at(root: nn.Module, path: str) -> Any:
    holder, name = holder_of(root, path)
    if holder is None:
        return MISSING
    return (
        children_of(holder)[name] if name in children_of(holder) else getattr(holder, name, MISSING)
    )


def prefixes_of(path: str) -> list[str]:
    """The paths on the way to this one, and last itself."""
    return [path[:end] for end, letter in enumerate(path + ".") if letter == "."]


class Staging:
    """A stand-in for a module, whose members can be changed while the module's own stay."""

    def __init__(self, module: nn.Module) -> None:
        self.root = shallow_copy(module)
        self._original = module
        self._before = {name: dict(vars(module)[name]) for name in TABLES[:3]}
        self._own = {id(self.root): self.root}
        self._changed: set[str] = set()  # names in the root

    def put(self, path: str, member: Any, *, persistent: bool = True) -> None:
        holder, name = self._own_holder(path)
        state = vars(holder)
        table = state["_modules"] if isinstance(member, nn.Module) else state
        if isinstance(member, Tensor):
            table = state["_parameters" if isinstance(member, nn.Parameter) else "_buffers"]
        if name not in table:  # else it keeps its place, and an optimizer's state its order
            self.drop(path)
        table[name] = member
        if not persistent:
            state["_non_persistent_buffers_set"].add(name)

    def share(self, paths: Iterable[str], source: nn.Module) -> None:
        """Put here the members that `source` has at these paths."""
        wanted = dict.fromkeys(paths)
        for path in wanted:
            if not any(
                prefix in wanted for prefix in prefixes_of(path)[:-1]
            ):  # else it comes along
                holder, name = holder_of(source, path)
                if parametrize.is_parametrized(holder, name):
                    raise FlowError(
                        f"{path!r} is parametrized, so a new flow can't share it. Remove the "
                        "parametrization, or give that port as an input."
                    )
                member = getattr(holder, name)
                if name in vars(holder):  # a plain attribute stays one, even a tensor
                    own, _ = self._own_holder(path)
                    vars(own)[name] = member
                    continue
                is_kept = not isinstance(member, Tensor) or is_persistent(holder, name)
                self.put(path, member, persistent=is_kept)

    def drop_if_loose(self, path: str) -> None:
        """Drop a member, unless it is part of a module that has its own use for it."""
        holder = holder_of(self.root, path)[0]
        if holder is self.root or isinstance(holder, Scope):
            self.drop(path)

    def drop(self, path: str) -> None:
        holder, name = self._own_holder(path)
        state = vars(holder)
        for table in (state, state["_modules"], state["_parameters"], state["_buffers"]):
            table.pop(name, None)
        state["_non_persistent_buffers_set"].discard(name)

    def is_stale(self) -> bool:
        """Whether the module's own members have changed since this was made."""
        state = vars(self._original)
        pairs = [(table, state[name]) for name, table in self._before.items()]
        return any(a.keys() != b.keys() or any(a[k] is not b[k] for k in a) for a, b in pairs)

    def commit(self, **attributes: Any) -> None:
        """Make it so in the module, in one step as other threads see it."""
        staged, state = vars(self.root), vars(self._original)
        changed = [*TABLES, *(name for name in self._changed if name in staged)]
        state.update({name: staged[name] for name in changed} | attributes)
        for name in self._changed - staged.keys():
            state.pop(name, None)

    def _own_holder(self, path: str) -> tuple[nn.Module, str]:
        *scopes, name = path.split(".")
        self._changed.add(scopes[0] if scopes else name)
        holder = self.root
        for scope in scopes:
            children = children_of(holder)
            if id(children.get(scope)) not in self._own:
                made = shallow_copy(children[scope]) if scope in children else None
                children[scope] = Scope().train(holder.training) if made is None else made
                self._own[id(children[scope])] = children[scope]
            holder = children[scope]
        return holder, name
