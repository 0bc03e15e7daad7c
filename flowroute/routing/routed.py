"""`Routed`, the base of the modules that decide at run time which of their parts to call.

Records, shapes, summaries and pictures know such a module only through this class. A new one
implements `_called_parts`, `_branch_keys` and `_run_parts`, and calls its parts with `call_part`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, methodcaller
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, get_args

import torch
from torch import Tensor, nn

from .._callables import deep_copy
from .._traced import package_of
from ..errors import FlowError, kind_of, locate, require_one_of
from ..interop.dynamo import call_compiled, compiled_by_structure, compiles_parts
from ..interop.pytorch import children_of, is_surely
from ..interop.transformers import MARK, wrap_save_pretrained
from ..interop.wrappers import active_module
from . import keywords, no_rows
from .choice import Key
from .streams import tensors_in

Idle = Literal["auto", "skip", "zero", "run"]
ControlFlow = Literal["switch", "gate", "loop", "cascade"]

# Routed modules, one inside the other. A deep copy has room for two levels of modules in each.
MAX_NESTING = 64
_LEVELS_TO_BLAME = 32  # a RecursionError that has come up through this many is due to the nesting

# What messages call the deciding part, and any one of the called parts
_NOUNS = {
    "switch": ("the router", "a branch"),
    "gate": ("the router", "a branch"),
    "loop": ("the condition", "the body"),
    "cascade": ("the condition", "a stage or a head"),
}

_TOKEN_MIXERS = (
    *(nn.TransformerEncoderLayer, nn.TransformerEncoder, nn.TransformerDecoderLayer),
    *(nn.TransformerDecoder, nn.Transformer, nn.MultiheadAttention, nn.RNNBase),
)
_COMMONEST = {nn.Linear, nn.LayerNorm, nn.ReLU, nn.GELU, nn.SiLU, nn.Dropout}  # to pass quickly
_ADDING_A_DIMENSION = (nn.Unflatten, nn.Embedding)
# By module and keyword: the ids of the parts that were found not to name that keyword
_not_named: weakref.WeakKeyDictionary[nn.Module, dict[str, list[int]]] = weakref.WeakKeyDictionary()


class Keywords(NamedTuple):
    """The keyword arguments of one call, by who gets them. One may be in several of these."""

    deciding: dict[str, Any]  # for the router or the condition
    per_row: dict[str, Any]  # for the called parts, split with the rows
    whole: dict[str, Any]  # for the called parts, as they are
    unlisted: dict[str, Any]  # in neither `per_row` nor `whole`


NO_KEYWORDS = Keywords({}, {}, {}, {})  # shared, since no call changes its `Keywords`


class Routed(nn.Module):
    """A switch, gate, loop or cascade."""

    # "switch": each row goes through some of the called parts. "gate": it goes through all of
    # them, gets every keyword, and is not recorded. The others are as in `Loop` and `Cascade`.
    _control_flow: ControlFlow = "switch"
    row_dims: int = 1
    per_row: tuple[str, ...] = ()
    whole: tuple[str, ...] = ()
    idle: Idle = "auto"
    _nesting = 2  # levels of modules down to the innermost routed one. Each routed one counts two.

    def __init__(self) -> None:
        super().__init__()
        wrap_save_pretrained()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrap_save_pretrained()

    __deepcopy__ = deep_copy

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("per_row", "whole"):
            value = listed_names(value, name)
        elif name == "idle":
            require_one_of(value, name, get_args(Idle))
        elif name == "row_dims" and (type(value) is not int or value == 0):
            raise FlowError(
                f"row_dims is {value!r}. Use 1 to route samples, 2 for the tokens of [B, T, D], "
                "or -1 for all dimensions but the last."
            )
        elif package_of(type(self)) == "flowroute" and not hasattr(type(self), name):
            for key, child in vars(self).get("_modules", {}).items():
                if name in getattr(type(active_module(child)), "_own_options", ()):
                    raise FlowError(
                        f"{name!r} is an option of {kind_of(child)}, so here it would do nothing. "
                        f"Assign `.{key}.{name}`."
                    )
        super().__setattr__(name, value)

    def _called_parts(self) -> dict[str, nn.Module]:
        """The parts that compute, by path: not the router or the condition.

        This module does nothing with a part but call it, so an equal module may take its place.
        """
        raise NotImplementedError

    def _deciding_name(self) -> str:
        """The attribute that holds the router or the condition."""
        return "router"

    def _deciding_part(self) -> Any:
        """The router or the condition: a module, a function, or None."""
        return self._child(self._deciding_name())

    def _branch_keys(self) -> Sequence[Key]:
        """What a row can choose, and a record counts: numbers of steps, exits, or branches.

        Branches are in the order in which the module holds them.
        """
        raise NotImplementedError

    def _run_parts(self, stream: Any, keywords: Keywords) -> Any:
        """The work of one call, once its keywords have been checked."""
        raise NotImplementedError

    @compiled_by_structure
    def forward(self, stream: Any, **kwargs: Any) -> Any:
        return self._run_parts(stream, self._sort_keywords(kwargs, check_parts=True))

    def _sort_keywords(
        self, kwargs: dict[str, Any], *, check: bool = True, check_parts: bool = False
    ) -> Keywords:
        """Say who gets each keyword. With `check`, refuse a keyword that nobody gets.

        With `check_parts`, also refuse a keyword that a called part names and would not get.
        """
        given = Keywords({}, {}, {}, {})
        decider = self._child(self._deciding_name()) if kwargs else None
        for name, value in kwargs.items():
            try:
                if keywords.takes(decider, name):
                    given.deciding[name] = value
                elif check and not self._is_used_by_others(name):
                    self._refuse_unused(name)
            except RecursionError:
                raise NestingError from None
            if name in self.per_row:
                given.per_row[name] = value
            elif name in self.whole or self._control_flow == "gate":
                given.whole[name] = value
            else:
                given.unlisted[name] = value
        if check_parts and given.unlisted:
            self._refuse_withheld(given.unlisted, self._parts())
        return given

    def _set_row_options(
        self, row_dims: int, per_row: Iterable[str], whole: Iterable[str], idle: Idle
    ) -> None:
        """Check and keep the options that switches, loops and cascades share."""
        self.row_dims, self.idle, self.per_row, self.whole = row_dims, idle, per_row, whole  # type: ignore[assignment]
        if both := [name for name in self.per_row if name in self.whole]:
            raise FlowError(f"{both[0]!r} is in both `per_row` and `whole`. List it in only one.")

    def _check_nesting(self) -> None:
        """Call it last in `__init__`. It looks no further than the next routed modules down."""
        seen, stack = {id(self)}, [(child, 1) for child in children_of(self).values()]
        while stack:
            module, levels = stack.pop()
            if isinstance(module, Routed):
                vars(self)["_nesting"] = max(self._nesting, module._nesting + max(levels, 2))
            elif id(module) not in seen:
                seen.add(id(module))
                stack += [(child, levels + 1) for child in children_of(module).values()]
        if self._nesting > 2 * MAX_NESTING:
            raise NestingError

    def _accepts(self, keyword: str) -> bool:
        return keywords.takes(self._deciding_part(), keyword) or self._is_used_by_others(keyword)

    def _is_used_by_others(self, keyword: str) -> bool:
        """Whether anything but the deciding part gets the keyword."""
        if keyword in self.per_row or keyword in self.whole or self._control_flow == "gate":
            for part in self._parts():
                if keywords.takes(part, keyword):
                    return True
        return False

    def _refuse_unused(self, keyword: str) -> NoReturn:
        decider, part = _NOUNS[self._control_flow]
        remedy = "Check its spelling, or add it to the signature of one of them."
        if any(keywords.takes(x, keyword) for x in self._parts()):
            remedy = f"To pass it to {part}, list it in `per_row` or `whole`."
        raise FlowError(f"Neither {decider} nor {part} gets the keyword {keyword!r}. {remedy}")

    def _refuse_withheld(self, unlisted: dict[str, Any], parts: list[nn.Module]) -> None:
        """A part that names a keyword must not go without it just because the router took it."""
        compiling = torch.compiler.is_compiling()
        checked = {} if compiling else _not_named.get(self) or _not_named.setdefault(self, {})
        ids = [0] if compiling else list(map(id, parts))
        for name, value in unlisted.items():
            if value is None or checked.get(name) == ids:
                continue
            if any(keywords.names(part, name) for part in parts):
                decider, part = _NOUNS[self._control_flow]
                raise FlowError(
                    f"The keyword {name!r} goes to {decider} alone, but {part} names it too. List "
                    "it in `per_row` or `whole`, or rename one of the two."
                )
            checked[name] = ids

    def _parts(self) -> list[nn.Module]:
        return list(self._called_parts().values())

    def _child(self, name: str) -> Any:
        """`self.<name>`, without the failed lookup that nn.Module's attributes each begin with."""
        child = self._modules.get(name)
        return getattr(self, name) if child is None else child

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("row_dims", "per_row", "whole", "idle")}
        return ", ".join(f"{k}={x!r}" for k, x in options.items() if x != getattr(Routed, k))


# What the other subpackages may ask of a routed module
control_flow_of: Callable[[Routed], ControlFlow] = attrgetter("_control_flow")
called_parts_of: Callable[[Routed], dict[str, nn.Module]] = methodcaller("_called_parts")
deciding_name_of: Callable[[Routed], str] = methodcaller("_deciding_name")
deciding_part_of: Callable[[Routed], Any] = methodcaller("_deciding_part")
branch_keys_of: Callable[[Routed], Sequence[Key]] = methodcaller("_branch_keys")


def listed_names(names: Iterable[str], option: str) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    for name in listed:
        if not isinstance(name, str):
            raise FlowError(f"`{option}` holds {kind_of(name)}. List the keywords' names.")
    return tuple(dict.fromkeys(listed))


def call_part(
    part: Any, role: str, stream: Any, kwargs: dict[str, Any], n_rows: int, detail: str = ""
) -> Any:
    """Call a part with the keywords that it takes. An error names the part by its `role`."""
    try:
        dynamic = tensors_in(stream) if compiles_parts() else None
        return run_part(part, stream, kwargs, n_rows, dynamic)
    except Exception as error:
        locate_in_part(error, role, detail)
        raise


def refuse_token_mixer(part: Any, stream: Any) -> None:
    """For rows that were flattened. These layers would take [rows, D] for a single sequence."""
    layers = [part]
    while layers:
        if type(layer := layers.pop()) in _COMMONEST:
            continue
        layer = active_module(layer)
        if inner := keywords.layers_of(layer):
            layers += reversed(inner)
        elif hasattr(type(layer), "_layers_on_input") and (inner := layer._layers_on_input()):
            layers += reversed(inner)  # of a flow
        elif isinstance(layer, Routed) and package_of(type(layer)) == "flowroute":
            layers += reversed(layer._parts())
        elif package_of(getattr(type(layer), "forward", None)) != "torch" or isinstance(
            layer, _ADDING_A_DIMENSION
        ):
            return
        elif isinstance(layer, _TOKEN_MIXERS) and isinstance(stream, Tensor) and stream.ndim == 2:
            raise FlowError(
                f"Its {type(layer).__name__} would get the tokens of all samples as one sequence, "
                "so samples would leak into each other. Route whole samples with row_dims=1, or "
                "use MixtureOfDepths to choose tokens within each sequence."
            )


def run_part(
    part: Any, stream: Any, kwargs: dict[str, Any], n_rows: int, dynamic: list[Tensor] | None
) -> Any:
    """`dynamic` has the tensors whose rows depend on the routing. With None, nothing compiles."""
    if not is_surely(n_rows > 0):
        return no_rows.call_without_rows(
            lambda x, given: keywords.call(part, x, given), part, stream, kwargs, n_rows
        )
    if dynamic is not None and compiles_parts():
        compiled = functools.partial(call_compiled, dynamic=dynamic)
        return keywords.call(part, stream, kwargs, compiled)
    return keywords.call(part, stream, kwargs) if kwargs else part(stream)


def locate_in_part(error: Exception, role: str, detail: str) -> None:
    """Say which part `error` came from, unless the nesting itself is its cause."""
    if isinstance(error, RecursionError):
        levels = vars(error)["routed_levels"] = vars(error).get("routed_levels", 0) + 1
        if levels >= _LEVELS_TO_BLAME:
            raise NestingError from None
    if not isinstance(error, NestingError):
        locate(error, role, detail)


class NestingError(FlowError):
    def __str__(self) -> str:
        return (
            f"Switches, gates, loops or cascades are nested too deeply: over {MAX_NESTING} levels, "
            f"over {2 * MAX_NESTING} with all the modules between them, or more than Python's "
            "recursion limit lets a call pass. Use one switch with many branches, or a Loop, and "
            "check that none of them contains itself."
        )


class HasDerivedKey(Routed):
    """It has a key in the `state_dict` that is computed on saving, and acted on when it is loaded.

    Most loaders fill only the buffers that a model has, so the key is registered as one. But that
    buffer is None, and a subclass's property of the name `_derived_key` gives its value, or None.
    So it can't go stale after an edit or `to_empty`, and DDP has nothing to broadcast.
    """

    _derived_key: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self._buffers[self._derived_key] = None

    def _load_derived(self, saved: Tensor, path: str) -> None:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers[self._derived_key] = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name != self._derived_key:
            super().__setattr__(name, value)
        elif hasattr(value, MARK):  # `from_pretrained` loads by assignment, and marks what it found
            self._load_derived(value, type(self).__name__)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (value := getattr(self, self._derived_key)) is not None:
            destination[prefix + self._derived_key] = value

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._buffers[self._derived_key] = None  # accelerate's loaders fill it
        saved = state.pop(prefix + self._derived_key, None)  # formats 1 to 3 lack it
        if saved is not None and not saved.is_meta:
            self._load_derived(saved, prefix[:-1])
        super()._load_from_state_dict(state, prefix, *args)


def is_derived_key(holder: Any, key: str) -> bool:
    """`holder` is the module that `key` is of."""
    return isinstance(holder, HasDerivedKey) and key.rpartition(".")[2] == holder._derived_key
