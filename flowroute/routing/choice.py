"""What a router returns, and how a switch reads it."""

import dataclasses
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from ..errors import FlowError, count_of, first_line, kind_of, suggest
from ..interop.dynamo import refuse_vmap
from ..interop.pytorch import is_instance, pytree
from .columns import is_array
from .streams import Shape, describe_rows, tensors_in

Key = int | str  # a branch's number in a list, or its name in a dict

_USE_ARGMAX = (
    "If these are scores or logits, take their argmax, or use a router such as ArgmaxRouter or "
    "TopKRouter."
)


@dataclass(frozen=True, eq=False)
class Routing:
    """A router's choice of one or more branches for each row.

    Each row has k slots, and each slot names one branch. The row's output is the sum of those
    branches' outputs, each times its slot's weight. To change a routing, use `dataclasses.replace`,
    which keeps its link to the router that made it.

    Attributes:
        index: `[*rows]` or `[*rows, k]`. The branch of each slot.
        weight: Shaped like `index`. Gradients flow through it to the router. By default 1.
        keep: Bool, shaped like `index`. False drops a slot: it is not run and adds zero, whatever
            its index and weight are.
        scores: `[*rows, n_branches]`. The router's `losses` use them. They don't change the output.
        logits: Shaped like `scores`. The scores before the softmax or sigmoid, for the losses.
        valid: Bool, shaped like `index`. False marks padding, or a slot that its row does not need.
            Such a slot is not run, and a record does not count it as dropped.
        load: `[n_branches]`. Routers don't set it. A record over several ranks sets it before it
            calls `losses`: how many slots chose each branch on all ranks, ignoring a balance bias.

    >>> from flowroute import Switch
    >>> both = Routing(torch.tensor([[0, 1]]), weight=torch.tensor([[0.75, 0.25]]))
    >>> Switch(lambda x: both, [torch.abs, torch.neg])(torch.tensor([4.0]))
    tensor([2.])
    """

    index: Tensor
    weight: Tensor | None = None
    keep: Tensor | None = None
    _: KW_ONLY
    scores: Tensor | None = None
    logits: Tensor | None = None
    valid: Tensor | None = None
    load: Tensor | None = None
    # The routers that it came out of, outermost first. Their losses and their bias follow it.
    _routers: tuple[Any, ...] = dataclasses.field(default=(), repr=False)

    # A subclass names the losses that the model adds to its own, and that `aux_loss` leaves out.
    _applied_by_model: ClassVar[tuple[str, ...]] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_routers": ()}


class _Layout(list[list[str]]):
    """The fields that are set, and the others. The routers have no part in equality or export."""

    routers: tuple[Any, ...] = ()


def register_routing(cls: type[Routing], name: str) -> None:
    """As a pytree, so that FSDP, checkpointing and export find its tensors."""
    names = ["index", "weight", "keep", "scores", "logits", "valid", "load"]

    def flatten(routing: Routing) -> tuple[list[Any], _Layout]:
        given = [x for x in names if getattr(routing, x) is not None]
        layout = _Layout([given, [x for x in names if x not in given]])
        layout.routers = routing._routers
        return [getattr(routing, x) for x in given], layout

    def with_keys(routing: Routing) -> tuple[list[Any], _Layout]:
        values, layout = flatten(routing)
        return list(zip(map(pytree.GetAttrKey, layout[0]), values, strict=True)), layout

    def unflatten(values: Any, layout: _Layout) -> Routing:
        given = dict(zip(layout[0], values, strict=True))
        return cls(**given, _routers=getattr(layout, "routers", ()))

    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


register_routing(Routing, "flowroute.Routing")


def real_rows(routing: Routing, rows: Shape) -> Tensor:
    """[*rows]: which rows are not padding."""
    if routing.valid is None or not routing.valid.numel():
        return routing.index.new_ones(rows, dtype=torch.bool)
    if routing.valid.numel() == 1:
        return routing.valid.reshape(()).expand(rows)
    return routing.valid.reshape(*rows, -1).any(-1)


@dataclass(slots=True)
class Counts:
    """How many slots each branch got. Counting them is a call's one read from the device."""

    bins: Tensor  # [slots]: the branch, or for a dropped slot a number past every branch
    per_branch: list[int]  # kept slots
    dropped: int | None  # None when no slot can have been dropped
    order: Tensor | None = None  # the slots by branch, if counting has sorted them


@dataclass(slots=True)
class Slots:
    """A checked routing, with each field flattened to `[rows * k]`."""

    index: Tensor
    weight: Tensor | None
    keep: Tensor | None
    k: int
    row_shape: Shape
    scores: Tensor | None = None  # only to explain a bad index
    counts: Counts | None = None  # if they are known already, as after an exchange between ranks


def whole_batch_choice(routing: Any, keys: Sequence[Key]) -> int | None:
    """The number of the branch that gets the whole batch, or None if rows go their own ways."""
    if type(routing) is int and 0 <= routing < len(keys):
        return routing
    if isinstance(routing, Routing):
        return None
    if isinstance(routing, Tensor):
        # A compiled graph can't branch on a tensor's value, so there each row gets that value.
        if torch.compiler.is_compiling() or routing.numel() != 1:
            return None
        try:
            value = routing.item()
        except RuntimeError:
            refuse_vmap(routing)
            raise
    elif isinstance(routing, str):
        if routing in keys:
            return keys.index(routing)
        refuse_name(routing, keys, "")
    else:
        try:
            value = operator.index(routing)
        except TypeError:
            what = "no index (None)" if routing is None else kind_of(routing)
            raise FlowError(
                f"The router returned {what}. Return an int, a branch's name, a Routing, or a "
                "tensor, list or NumPy array with one entry per row."
            ) from None
    if isinstance(value, complex) or not 0 <= value < len(keys) or value != int(value):
        _refuse_value(value, "the whole batch (from row 0)", len(keys))
    return int(value)


def refuse_name(name: str, keys: Sequence[Key], place: str) -> NoReturn:
    if isinstance(keys[0], str):
        remedy = suggest(name, map(str, keys))
    else:
        remedy = "The branches are a list: return a number, or name them with a dict."
    raise FlowError(f"The router chose {name!r}{place}, but no branch has that name. {remedy}")


def read_slots(routing: Tensor | Routing, rows: Shape, n_branches: int) -> Slots:
    """Check the types and shapes in a per-row routing. Its values stay on the device."""
    index: Any = routing
    if (
        isinstance(routing, Tensor)
        and len(rows) == 1
        and index.shape == rows
        and not index.is_complex()
    ):
        return Slots(index, None, None, 1, rows)
    *fields, k = checked_fields(routing, rows, n_branches)
    index, weight, keep = [x if x is None or x.ndim == 1 else x.reshape(-1) for x in fields]
    return Slots(index, weight, keep, k, rows, getattr(routing, "scores", None))


def checked_fields(routing: Tensor | Routing, rows: Shape, n_branches: int) -> tuple[Any, ...]:
    """The index, the weight and the mask, each with k entries for every row, and then k."""
    if isinstance(routing, Tensor):
        index, weight, keep, scores = routing, None, None, None
    else:
        index, weight, keep, scores = routing.index, routing.weight, routing.keep, routing.scores
        _check_fields(routing)
        if routing.valid is not None and routing.valid is not keep:
            keep = routing.valid if keep is None else keep & routing.valid.reshape(keep.shape)
    if index.is_complex():
        raise FlowError(f"The router's indices are {index.dtype}. Return integers.")
    n_rows = math.prod(rows)
    shape = tuple(index.shape)
    if shape == rows or (shape == (n_rows,) and rows):
        k, led_by = 1, shape
    elif shape and (shape[:-1] == rows or shape[:-1] == (n_rows,)) and shape[-1] > 0:
        k, led_by = shape[-1], shape[:-1]
        if k > 1 and isinstance(routing, Tensor):
            raise FlowError(
                f"The router returned shape {shape}: {k} values for each row, not one index. "
                f"{_USE_ARGMAX} For several branches per row, return Routing(index, weight). "
                "To route tokens, set row_dims."
            )
    elif index.numel() == 1:
        weight, keep = [None if x is None else x.reshape(1).expand(n_rows) for x in (weight, keep)]
        if scores is not None:
            _check_scores(scores, tuple(scores.shape[:-1]), n_branches)
        return index.reshape(1).expand(n_rows), weight, keep, 1
    elif n_rows == 0 and index.numel() == 0:
        k, led_by = 1, rows
    else:
        _refuse_shape(index, rows)
    if scores is not None:
        _check_scores(scores, led_by, n_branches)
    return index, weight, keep, k


def _check_fields(routing: Routing) -> None:
    index = routing.index
    if not isinstance(index, Tensor):
        raise FlowError(f"Routing.index is {kind_of(index)}. Pass a tensor.")
    for name in ("weight", "keep", "valid", "scores", "logits"):
        field = getattr(routing, name)
        if field is None:
            continue
        if not isinstance(field, Tensor):
            raise FlowError(f"Routing.{name} is {kind_of(field)}. Pass a tensor.")
        if name in ("scores", "logits"):
            continue
        shape, wanted = field.shape, index.shape
        if shape != wanted and shape != (*wanted, 1) and (*shape, 1) != wanted:
            raise FlowError(
                f"Routing.{name} has shape {(*shape,)}, but Routing.index has shape {(*wanted,)}. "
                f"Give one {name} for each index."
            )
        if name == "weight" and field.is_complex():
            raise FlowError(f"Routing.weight is {field.dtype}. Pass real weights.")
        if name != "weight" and (field.dtype != torch.bool or field.device != index.device):
            raise FlowError(
                f"Routing.{name} is {field.dtype} on {field.device}. Pass torch.bool on the "
                f"index's device, {index.device}."
            )


def _check_scores(scores: Tensor, rows: Shape, n_branches: int) -> None:
    # This also catches a router that scored tokens for a switch that routes samples: its index
    # [B, T] would otherwise pass for T slots per row.
    if tuple(scores.shape) != (*rows, n_branches):
        raise FlowError(
            f"The router's scores have shape {tuple(scores.shape)}, but {describe_rows(rows)} and "
            f"{n_branches} branches need {(*rows, n_branches)}. Give the router one score per "
            "branch, and set row_dims to the dimensions that it scores."
        )


def _refuse_shape(index: Tensor, rows: Shape) -> NoReturn:
    given = count_of(index.numel(), "index", "indices") if index.numel() else "no index"
    scores = f" {_USE_ARGMAX}" if index.is_floating_point() and index.numel() else ""
    raise FlowError(
        f"The router returned {given}, of shape {tuple(index.shape)}, for {describe_rows(rows)}. "
        "Return one index per row or one for the whole batch, and check that row_dims counts the "
        f"dimensions that the router chooses for.{scores}"
    )


def refuse_first_bad_index(slots: Slots, n_branches: int) -> NoReturn:
    """Name the first kept slot that has no branch. Only a call that fails pays for the search."""
    index = slots.index.detach().cpu()
    values = index.double()
    bad = ~((values >= 0) & (values < n_branches) & (values == values.floor()))
    if slots.keep is not None:
        bad &= slots.keep.cpu()
    first = int(bad.nonzero()[0])
    row, slot = divmod(first, slots.k)
    place = f"row {row}"
    if len(slots.row_shape) > 1:
        position = torch.unravel_index(torch.tensor(row), slots.row_shape)
        place += f" (at {[int(i) for i in position]})"
    if slots.k > 1:
        place += f", slot {slot}"
    if slots.scores is not None and slots.scores.reshape(-1, n_branches)[row].isnan().any():
        raise FlowError(f"The router's scores for {place} are NaN. Check its input and weights.")
    _refuse_value(index[first].item(), place, n_branches)


def _refuse_value(value: complex, place: str, n_branches: int) -> NoReturn:
    remedy = f"Return whole numbers from 0 to {n_branches - 1}."
    if isinstance(value, complex):
        fault = "is complex"
    elif not math.isfinite(value):
        fault = "is NaN" if math.isnan(value) else "is infinite"
        remedy = f"Check the router's input and weights. {remedy}"
    elif value != int(value):
        fault, remedy = "is fractional", f"{remedy} {_USE_ARGMAX}"
    elif value < 0:
        fault, remedy = "is negative", f"{remedy} To leave rows out, use Routing's `keep`."
    else:
        fault = f"is too large for {n_branches} branches"
    shown = str(value)
    if isinstance(value, float) and not (fault == "is fractional" and round(value, 4).is_integer()):
        shown = f"{value:g}"  # 0.3, and not the 0.30000001192092896 that float32 makes of it
    raise FlowError(f"The router's index {shown} for {place} {fault}. {remedy}")


def as_routing(answer: Any, keys: Sequence[Key], stream: Any) -> Any:
    """Names become numbers. Any other kind of answer stays, for the switch to read or refuse."""
    if torch.compiler.is_compiling() and is_array(answer):  # Dynamo holds it as a tensor
        return torch.as_tensor(answer)
    if is_instance(answer, "numpy", "generic") or (is_array(answer) and not answer.ndim):
        value = answer.item()
        return (
            torch.tensor(value, dtype=torch.float64, device="cpu")
            if type(value) is float
            else value
        )
    if is_array(answer) and answer.dtype.kind in "UTO":  # strings or objects
        answer = answer.tolist()
    if isinstance(answer, (list, tuple)):
        if isinstance(answer, tuple) and answer and isinstance(answer[0], Tensor):
            return answer  # an index and a weight, perhaps
        numbers = {key: number for number, key in enumerate(keys) if isinstance(key, str)}
        answer = _numbered(answer, numbers, keys, "")
    return as_tensor(answer, stream)


def _numbered(entries: Any, numbers: dict[str, int], keys: Sequence[Key], path: str) -> list[Any]:
    found: list[Any] = []
    for at, entry in enumerate(entries):
        if isinstance(entry, str):
            if entry not in numbers:
                refuse_name(entry, keys, f" at {path}[{at}]")
            found.append(numbers[entry])
        elif isinstance(entry, (list, tuple)):
            found.append(_numbered(entry, numbers, keys, f"{path}[{at}]"))
        else:
            found.append(entry)
    return found


def as_tensor(answer: Any, stream: Any, floats: torch.dtype | None = None) -> Any:
    """For a list or an array of numbers, on the stream's device. Anything else stays as it is.

    Without a type for `floats`, they are indices. Whole ones become integers, as not every device
    has float64. Others stay on the CPU, for the switch to refuse.
    """
    if not isinstance(answer, (list, tuple)) and not is_array(answer):
        return answer
    tensor = _from_array(answer) if is_array(answer) else _from_list(answer)
    if tensor.is_floating_point():
        if floats is None and not tensor.long().double().equal(tensor):
            return tensor
        tensor = tensor.to(floats or torch.int64)
    return tensor.to(next((x.device for x in tensors_in(stream)), tensor.device))


def _from_list(answer: Any) -> Tensor:
    kinds: set[type] = set()
    numbers = _plain(answer, kinds)
    dtype = torch.float64 if float in kinds else torch.int64 if int in kinds else torch.bool
    try:
        return torch.tensor(numbers, dtype=dtype, device="cpu")
    except (ValueError, TypeError, RuntimeError) as error:
        raise FlowError(
            f"The list that was returned makes no tensor ({first_line(error)}). Return one entry "
            "for each row."
        ) from None


def _from_array(array: Any) -> Tensor:
    """A copy, since torch takes neither every dtype nor every layout of NumPy's."""
    dtype = {"b": "bool", "i": "int64", "u": "int64", "f": "float64"}.get(array.dtype.kind)
    if dtype is None:
        raise FlowError(f"The NumPy array that was returned holds {array.dtype}. Return numbers.")
    return torch.from_numpy(sys.modules["numpy"].array(array, dtype=dtype, order="C"))


def _plain(entry: Any, kinds: set[type]) -> Any:
    """With Python's own numbers, whose types are added to `kinds`."""
    if isinstance(entry, (list, tuple)):
        return [_plain(x, kinds) for x in entry]
    entry = entry.item() if is_instance(entry, "numpy", "generic") else entry
    if not isinstance(entry, Real):
        remedy = "Return one tensor, or a list of plain values."
        raise FlowError(f"The list that was returned holds {kind_of(entry)}. {remedy}")
    kind = bool if isinstance(entry, bool) else int if isinstance(entry, int) else float
    kinds.add(kind)
    return kind(entry)
