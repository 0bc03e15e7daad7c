"""A routed module's calls as one integer tensor [*rows, k], for `Record.choices` and `replay`.

A slot that ran holds its branch. An empty slot, which `Routing.valid` leaves out, holds -1. A
dropped slot of branch i holds -2 - i: the weights of its row's other slots may depend on i.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...errors import FlowError, count_of, kind_of, suggest
from ...interop.wrappers import active_module
from ..choice import Routing, read_slots, real_rows, whole_batch_choice
from ..routed import Routed
from ..router_traits import RouterTraits
from ..streams import Shape, describe_rows, row_shape, rows_of_batch, tensors_in
from .log import Generation, RecordedCall, detached
from .nesting import Nesting
from .replay import Tape, weights_for
from .stats import Stats
from .stock import StandIn

Codes = TypeVar("Codes", int, Tensor)

EMPTY = -1

_USE_THE_RECORD = "pass the record itself to `replay`"


def toggle_dropped(codes: Codes) -> Codes:
    """A branch as a dropped slot, and a dropped slot as its branch."""
    return -2 - codes


def narrowed(codes: Tensor, n_branches: int) -> Tensor:
    """A copy in the smallest signed type that holds every branch, and these dropped slots."""
    lowest = int(codes.min()) if codes.numel() else 0
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        if torch.iinfo(dtype).min <= lowest and n_branches - 1 <= torch.iinfo(dtype).max:
            break
    return codes.to(dtype, copy=True, memory_format=torch.contiguous_format)


def choices_of(stats: Stats, nesting: Nesting) -> Tensor | None:
    """None if the module has chosen nothing."""
    calls = [call for call in stats.calls() if math.prod(call.row_shape)]
    if not calls or stats.module._deciding_part() is None:
        return None
    if (holder := nesting.split_by(stats.module)) is not None:
        raise FlowError(
            f"Switch {stats.path!r} gets only the rows that {holder!r} sends it, so its choices "
            f"don't line up with the batch. In place of its choices, {_USE_THE_RECORD}."
        )
    for call in calls:
        _require_in_order(call.generation)
    shapes = _shapes(stats, calls)
    parts = [
        _encoded(call, len(stats.keys)).reshape(*shape, -1)
        for call, shape in zip(calls, shapes, strict=True)
    ]
    if len({part.shape[-1] for part in parts}) > 1:
        raise FlowError(
            f"The calls of switch {stats.path!r} differ in their slots per row, so they don't fit "
            f"into one tensor. In place of its choices, {_USE_THE_RECORD}."
        )
    parts = [part.to(parts[0].device) for part in parts]
    return narrowed((torch.cat(parts, -2) if parts[1:] else parts[0]).cpu(), len(stats.keys))


def _require_in_order(generation: Generation | None) -> None:
    if generation is not None and generation.reordered_by:
        raise FlowError(
            f"With {generation.reordered_by}, `generate` runs other tokens than it returns, so "
            "choices can't line up with those. Record one forward pass over the returned tokens, "
            f"or {_USE_THE_RECORD}."
        )


def _shapes(stats: Stats, calls: list[RecordedCall]) -> list[Shape]:
    """The calls' rows, unflattened. They must be a prompt and then one token per sequence."""
    first, *later = rows = [call.row_shape for call in calls]
    prompt = None if stats.padding is None else stats.padding.prompt
    if prompt is not None and first == (math.prod(prompt),):
        first, n = prompt, math.prod(prompt[:-1])
        later = [(*prompt[:-1], x[0] // n) if len(x) == 1 and not x[0] % n else x for x in later]
    if later and len(first) < 2:
        raise FlowError(
            f"Switch {stats.path!r} was called {len(rows)} times on rows that show no sequence to "
            "join the calls along. If the model flattens its tokens, pass the prompt's mask to "
            f"`record` as `valid`. Otherwise open a record for each pass, or {_USE_THE_RECORD}."
        )
    generation = calls[0].generation
    chunk = None if generation is None else generation.chunk
    for before, shape, call in zip([first, *later], later, calls[1:], strict=False):
        is_chunk = call.generation is generation and before[-1] == chunk and shape[-1] <= chunk
        if shape[:-1] != first[:-1] or (shape[-1] != 1 and not is_chunk):
            raise FlowError(
                f"Switch {stats.path!r} got rows of shape {first} and later {shape}, but calls are "
                "joined only if each adds one token to every sequence, as in `generate` with its "
                f"cache. Open a record for each pass, or {_USE_THE_RECORD}."
            )
    return [first, *later]


def _encoded(call: RecordedCall, n_branches: int) -> Tensor:
    """[rows, k]"""
    routing, rows = call.routing, call.row_shape
    slots = read_slots(Routing(routing.index, keep=routing.keep), rows, n_branches)
    codes = slots.index.long()
    if slots.keep is not None:  # a dropped slot may have any index
        codes = torch.where(slots.keep, codes, toggle_dropped(codes.clamp(0, n_branches - 1)))
    if routing.valid is not None:
        codes = codes.masked_fill(~routing.valid.reshape(-1), EMPTY)
    codes = codes.reshape(-1, slots.k)
    return codes if call.real is None else codes.masked_fill(~call.real.reshape(-1, 1), EMPTY)


def tapes_of(modules: dict[str, Routed], choices: Mapping[Any, Any]) -> dict[nn.Module, Tape]:
    choosers = {path: x for path, x in modules.items() if x._deciding_part() is not None}
    for path in choices:
        if path not in choosers:
            remedy = suggest(path, choosers) if choosers else "Pass the model that they are of."
            raise FlowError(
                f"The choices have the key {path!r}, but the model has nothing that chooses at "
                f"that path. {remedy}"
            )
    return {
        module: Tape(
            path,
            [],
            feed=_Feed(path, _checked(choices[path], path, module) if path in choices else None),
        )
        for path, module in choosers.items()
        if path not in choices or choices[path] is not None
    }


class _Feed:
    """One tensor [*rows, k]. A first call may take a prompt's worth, and each later one a token."""

    def __init__(self, path: str, codes: Tensor | None) -> None:
        self.path = path
        self._codes = codes  # None if the path is missing, which is fine until the switch runs
        self._taken = 0  # tokens of each sequence. Rows with no sequence are taken as one token.
        self._generation: Generation | None = None

    def follow(self, generation: Generation | None) -> None:
        self._generation = generation

    def next_call(self, switch: Any, stream: Any, current: Any) -> RecordedCall:
        if isinstance(switch, StandIn):  # which merges the codes with its router's choice itself
            rows = tuple(stream.shape[:-1])
            codes = self._next_codes(rows) if math.prod(rows) else torch.empty(0, device="cpu")
            routing = Routing(codes.reshape(*rows, codes.shape[-1]))
            return RecordedCall(None, routing, rows, None, False, False, False, None, True)
        is_whole = current is None or whole_batch_choice(current, switch._branch_keys()) is not None
        rows = (rows_of_batch if is_whole else row_shape)(stream, switch.row_dims, {})
        chosen: Any = Routing(torch.empty(0, device="cpu"))
        if math.prod(rows):
            chosen = self._chosen(self._next_codes(rows).long(), rows, switch, stream, current)
        if isinstance(chosen, int):
            choice, routing = chosen, Routing(torch.tensor(chosen, device="cpu"))
        else:
            choice, routing = None, detached(dataclasses.replace(chosen, scores=None, logits=None))
        return RecordedCall(None, routing, rows, choice, False, False, False, None, True)

    def advance(self, call: RecordedCall) -> None:
        if self._codes is not None and (n_rows := math.prod(call.row_shape)):
            self._taken += n_rows // len(_by_sequence(self._codes))

    def check_end(self) -> None:
        """Else a batch that was cut shorter than its choices would pass for a prompt."""
        if self._codes is None or not self._taken:
            return
        if (_by_sequence(self._codes)[:, self._taken :] != EMPTY).any():
            raise FlowError(
                f"The choices for switch {self.path!r} have shape {tuple(self._codes.shape)}, but "
                f"it ran only {count_of(self._taken, 'token')} of each sequence. Slice the choices "
                "as you slice the batch."
            )

    def _next_codes(self, rows: Shape) -> Tensor:
        """[rows, k]"""
        if self._codes is None:
            raise FlowError(
                f"Switch {self.path!r} is called, but the choices have no such key. Add its "
                f"tensor, or add {{{self.path!r}: None}} to leave it to its router."
            )
        _require_in_order(self._generation)
        given, codes = tuple(self._codes.shape[:-1]), _by_sequence(self._codes)
        n_sequences, length, k = codes.shape
        n_tokens, rest = divmod(math.prod(rows), max(n_sequences, 1))
        is_part = len(given) > 1 and (rows[:-1] == given[:-1] or len(rows) == 1)
        if rest or not n_sequences or not (rows == given or is_part):
            self._refuse_shape(rows, "Pass [*rows, k], and slice it as you slice the batch.")
        chunk = 1 if self._generation is None else self._generation.chunk or 1
        if self._taken and (n_tokens > chunk or len(given) < 2):
            raise FlowError(
                f"Switch {self.path!r} is called again, on {describe_rows(rows)}, but its choices "
                "are for one pass, or one `generate` with its cache. Open `replay` again for each."
            )
        if not self._taken and n_tokens == length + 1 and len(given) > 1:
            # `generate` returns one token that it never ran.
            codes = functional.pad(codes, (0, 0, 0, 1), value=EMPTY)
        elif self._taken + n_tokens > length:
            self._refuse_shape(
                rows,
                f"That makes {self._taken + n_tokens} tokens for each sequence. Pad the choices "
                "with -1 for the tokens that have no route.",
            )
        return codes[:, self._taken : self._taken + n_tokens].reshape(-1, k)

    def _refuse_shape(self, rows: Shape, remedy: str) -> NoReturn:
        assert self._codes is not None
        raise FlowError(
            f"Switch {self.path!r} has {describe_rows(rows)}, but its choices have shape "
            f"{tuple(self._codes.shape)}. {remedy}"
        )

    def _chosen(self, codes: Tensor, rows: Shape, switch: Any, stream: Any, current: Any) -> Any:
        """The `codes`, and the router's `current` choice for the rows that have none."""
        keys = switch._branch_keys()
        device = next((x.device for x in tensors_in(stream)), codes.device)
        if switch._control_flow != "switch":  # a loop or a cascade asks its condition as it goes
            self._require_slots(codes, 1)
            steps = codes.to(device).reshape(rows)
            return Routing(steps, valid=steps != EMPTY)
        if (choice := whole_batch_choice(current, keys)) is not None:
            self._require_slots(codes, 1)
            chosen = codes.masked_fill(codes == EMPTY, choice).unique()
            if len(chosen) == 1 and chosen >= 0:
                return int(chosen)
            current = torch.full(rows, choice, device=device)
        self._require_slots(codes, read_slots(current, rows, len(keys)).k)
        current = current if isinstance(current, Routing) else Routing(current)
        if current.index.numel() < codes.numel():  # one index for all rows
            given, codes = (
                codes,
                codes.masked_fill(codes == EMPTY, int(current.index)).unique()[:, None],
            )
            if len(codes) > 1 and (current.weight is not None or current.scores is not None):
                raise FlowError(
                    f"The router of switch {self.path!r} scores the batch as a whole, but the "
                    "choices differ from row to row. Replay the rows of one batch at a time."
                )
            if len(codes) > 1:
                return self._chosen(given, rows, switch, stream, _for_each_row(current, rows))
        return self._routing(codes.to(current.index.device), current, switch)

    def _require_slots(self, codes: Tensor, k: int) -> None:
        if codes.shape[-1] != k:
            raise FlowError(
                f"The choices for switch {self.path!r} have {count_of(codes.shape[-1], 'slot')} "
                f"for each row, but its router fills {k}. Pass [*rows, {k}]."
            )

    def _routing(self, codes: Tensor, current: Routing, switch: Any) -> Routing:
        """`current`, with the `codes` [rows, k] in the rows that have any and are no padding."""
        is_given = (codes != EMPTY).any(-1) & real_rows(current, (len(codes),))
        if not is_given.any():
            return current
        is_given = is_given[:, None].expand(codes.shape).reshape(current.index.shape)
        codes = codes.reshape(current.index.shape)

        def merged(given: Tensor, own: Tensor | None) -> Tensor | None:
            mask = torch.where(is_given, given, True if own is None else own.reshape(codes.shape))
            return None if own is None and mask.all() else mask

        branches = torch.where(codes < EMPTY, toggle_dropped(codes), codes.clamp(min=0))
        routing = dataclasses.replace(
            current,
            index=torch.where(is_given, branches, current.index.long()),
            keep=merged(codes >= 0, current.keep),
            valid=merged(codes != EMPTY, current.valid),
        )
        is_empty = is_given & (codes == EMPTY)
        # They stand for branch 0, so see whether another would do as well.
        if current.weight is not None and is_empty.any():
            weight = weights_for(self.path, switch, current, routing)
            index = routing.index.masked_fill(is_empty, len(switch._branch_keys()) - 1)
            other = dataclasses.replace(routing, index=index)
            differs = ~weights_for(self.path, switch, current, other).isclose(weight)
            if (differs.reshape(codes.shape) & is_given & (codes >= 0)).any():
                raise FlowError(
                    f"The choices for switch {self.path!r} have -1 in only some slots of a row, "
                    "but its router weighs a row's slots against each other. Name a branch in "
                    "each slot, or put -1 in all of them to leave the row to the router."
                )
        return routing


def _by_sequence(codes: Tensor) -> Tensor:
    """[*rows, k] -> [sequences, tokens, k]"""
    return codes.flatten(0, -3) if codes.ndim > 2 else codes.reshape(-1, 1, codes.shape[-1])


def _for_each_row(routing: Routing, rows: Shape) -> Routing:
    fields: dict[str, Any] = {name: getattr(routing, name) for name in ("index", "keep", "valid")}
    fields = {name: x.reshape(()).expand(rows) for name, x in fields.items() if x is not None}
    return dataclasses.replace(routing, **fields)


def _checked(given: Any, path: str, module: Routed) -> Tensor:
    """A copy, since the caller may fill theirs again before a checkpoint recomputes."""
    name, n = f"The choices for switch {path!r}", len(module._branch_keys())
    if getattr(getattr(given, "dtype", None), "kind", None) in ("i", "u"):  # NumPy's integers
        given = torch.as_tensor(given.astype(given.dtype.newbyteorder("="), order="C"))
    if not isinstance(given, Tensor):
        raise FlowError(f"{name} are {kind_of(given)}. Pass an integer tensor [*rows, k].")
    is_integer = not (given.is_floating_point() or given.is_complex() or given.dtype == torch.bool)
    if not is_integer or not given.ndim or not given.shape[-1]:
        raise FlowError(
            f"{name} are {given.dtype} of shape {tuple(given.shape)}. Pass integers [*rows, k]."
        )
    codes = given.long()
    first = int(module._control_flow == "loop" and module._deciding_name() == "until")
    lowest = toggle_dropped(n - 1) if module._control_flow == "switch" else EMPTY
    is_bad = (codes >= n) | (codes < (lowest if given.is_signed() else 0))
    is_bad |= (codes >= 0) & (codes < first)  # such a loop takes a step before it asks
    if is_bad.any():
        place = is_bad.nonzero()[0].tolist()
        raise FlowError(
            f"{name} hold {given[tuple(place)].item()} at {place}. Pass numbers from {first} to "
            f"{n - 1}, or -1 in a signed type to leave a row to its router."
        )
    router = active_module(module._deciding_part())
    is_ours = isinstance(router, RouterTraits) and hasattr(router, "weigh")
    if is_ours or isinstance(module, StandIn):  # a user's own router may repeat a branch
        branches = torch.where(codes < EMPTY, toggle_dropped(codes), codes).sort(-1).values
        repeats = ((branches[..., 1:] == branches[..., :-1]) & (branches[..., 1:] >= 0)).any(-1)
        if repeats.any():
            place = repeats.nonzero()[0].tolist()
            raise FlowError(
                f"{name} name a branch twice in row {place}, {codes[tuple(place)].tolist()}, which "
                "its router never does. Fill the rows that have no route with -1."
            )
    return narrowed(codes, n)
