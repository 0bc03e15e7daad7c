"""`record` and `replay`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._modules import block, modules_by_path, opened
from ...errors import FlowError, MissingKeyError, kind_of, require_number, suggest
from ...interop.wrappers import inactive_copies
from ..ranks import Ranks, device_of, process_group
from ..routed import Routed
from ..router_traits import traits_of
from ..streams import flatten, unflatten
from . import stock
from .choices import choices_of, tapes_of
from .entries import LoopRecord, SwitchRecord, without_weights
from .generation import following_generate
from .log import OPEN_RECORDS, CallLog, routers_in, signing
from .nesting import Nesting
from .padding import Padding, Valid, masks_by_module
from .replay import Tape, playing
from .stats import RankReducer, Stats, add


class Record(Mapping[str, SwitchRecord]):
    """Maps the path of each switch to a `SwitchRecord`, and of each loop or cascade to a
    `LoopRecord`. The model itself has the path "".
    """

    def __init__(
        self,
        modules: list[Stats],
        reducer: RankReducer | None,
        nesting: Nesting,
        routers: dict[nn.Module, str],
        refusals: Mapping[str, str] | None = None,
    ) -> None:
        self._modules, self._reducer, self._nesting = modules, reducer, nesting
        self._routers = routers  # with their paths
        self._refusals = refusals or {}  # of the mixtures of `transformers` that it leaves out
        self._by_path = {stats.path: stats for stats in modules}

    @property
    def aux_loss(self) -> Tensor:
        """The sum of all routers' losses, each times its coefficient. Add it to your own loss.

        A mixture of `transformers` adds nothing, since the model has its own balance loss.
        """
        source: Any = Stats if self._reducer is None else self._reducer.so_far()
        ours = [stats for stats in self._modules if not isinstance(stats.module, stock.StandIn)]
        if torch.is_grad_enabled() and any(stats.has_gradients() for stats in ours):
            for stats in ours:
                if not stats.had_rows():  # as in an idle branch
                    traits_of(stats.module._deciding_part()).note_idle()
        trained = list(filter(source.has_gradients, ours)) or ours
        terms = [x for stats in trained for x in source.mean_losses(stats, weighted=True).values()]
        # A CPU scalar adds to a tensor on any device.
        return functools.reduce(add, terms) if terms else torch.zeros((), device="cpu")

    def attach_aux_loss(self, output: Any, *, scale: float) -> Any:
        """A copy of `output` whose backward pass also applies `scale * aux_loss`.

        Use it in a stage of a pipeline, where the schedule runs the backward pass and you have no
        loss to add to. `scale` is the factor that your own loss gets before that pass. It is 1
        under `torch.distributed.pipelining`, or `scaler.get_scale()` with a `GradScaler`.

        >>> from flowroute import MoE
        >>> layer = MoE(8, 16, n_experts=4, balance_coef=0.1)
        >>> with record(layer) as rec:
        ...     out = layer(torch.randn(16, 8))
        >>> rec.attach_aux_loss(out, scale=1.0).square().mean().backward()
        """
        return _attach(self.aux_loss * require_number(scale, "scale"), output)

    def choices(self) -> dict[str, Tensor]:
        """`{path: integers [*rows, k]}` on the CPU, to slice, save and pass to `replay`.

        The calls of a `generate` are joined along the sequence. Padding and unused slots hold -1,
        and a dropped slot of branch i holds -2 - i. A switch that got no rows has no key.

        >>> from flowroute import MoE
        >>> layer = MoE(8, 16, n_experts=4, k=2)
        >>> with record(layer) as rec:
        ...     _ = layer(torch.randn(3, 5, 8)), layer(torch.randn(3, 1, 8))
        >>> rec.choices()[""].shape, rec.choices()[""].dtype
        (torch.Size([3, 6, 2]), torch.int8)
        """
        found = {stats.path: choices_of(stats, self._nesting) for stats in self._modules}
        return {path: codes for path, codes in found.items() if codes is not None}

    def __getitem__(self, path: str) -> SwitchRecord:
        if (stats := self._by_path.get(path)) is None:
            if path in self._refusals:
                raise MissingKeyError(self._refusals[path])
            remedy = suggest(path, self._by_path) if self._by_path else "It holds no switch."
            raise MissingKeyError(f"The model has no switch at {path!r}. {remedy}")
        return (LoopRecord if stats.is_stepwise else SwitchRecord)(stats, self._reducer)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __len__(self) -> int:
        return len(self._by_path)

    def __copy__(self) -> "Record":
        return Record(self._modules, self._reducer, self._nesting, self._routers, self._refusals)

    def __getstate__(self) -> dict[str, Any]:
        modules, nesting = without_weights(self._modules)
        return {"_modules": modules, "_reducer": self._reducer, "_nesting": nesting}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Record.__init__(self, state["_modules"], state["_reducer"], state["_nesting"], {})

    def __repr__(self) -> str:
        return f"Record({dict(self)})"


@block
def record(
    model: nn.Module, *, valid: Valid = None, states: bool = False, group: Ranks = None
) -> Iterator[Record]:
    """Record what the switches, loops and cascades in `model` do in this block and this thread.

    The mixtures of a `transformers` model count as switches, with no conversion.

    Read the record inside the block or after it. Open a new record for each backward pass. With
    `states=True`, the record also keeps the stream after each step of a loop.

    `valid` is a mask that is false or 0 for padding, such as an attention mask. It keeps the
    padding out of the record's figures and losses, and does not change what the model computes. For
    a model with several sequences, pass `{module path: mask or None}`. The longest path applies.

    With a process `group`, such as `torch.distributed.group.WORLD`, the figures and losses cover
    the batches of all its ranks together. Every rank of the group must then open the record.

    >>> from flowroute import MoE
    >>> layer = MoE(8, 16, n_experts=4, k=2)
    >>> with record(layer) as rec:
    ...     out = layer(torch.randn(16, 8))
    >>> int(rec[""].counts.sum())
    32
    >>> (out.square().mean() + rec.aux_loss).backward()
    """
    everything = dict(modules_by_path(model))
    modules, refusals = _recorded_among(everything, "record")
    routers, copies = routers_in(everything), inactive_copies(model)
    for router in routers:
        traits_of(router).note_recorded()
    log = CallLog(modules.values(), states)
    _share_with_copies(log.calls, copies)
    masks, nesting = masks_by_module(model, valid), Nesting(modules, log)
    stats = []
    for path, module in modules.items():
        mask = masks.get(stock.in_model(module))
        padding = None if mask is None else Padding(mask, path, module, nesting)
        stats.append(Stats(path, module, log, padding))
    ranks = process_group(group)
    reducer = None if ranks is None else RankReducer(stats, ranks, device_of(model))
    with (
        opened(log, OPEN_RECORDS.logs),
        signing(routers, modules.values()),
        stock.watching(modules, copies),
        following_generate(everything.values(), [log] if modules else []),
    ):
        yield Record(stats, reducer, nesting, routers, refusals)
    if reducer is not None:
        reducer.close()


@contextlib.contextmanager
def replay(model: nn.Module, rec: Record | Mapping[str, Tensor | None]) -> Iterator[None]:
    """Make each switch, loop and cascade in `model` repeat the choices in `rec`, call by call.

    `rec` is a record, or a dict such as `Record.choices` gives. In a dict, a row of -1 is left to
    its router, and so is a switch that has None in place of a tensor.

    The routers still run, and the chosen branches get their weights from the routers' new scores.
    `model` may be a copy of the model that was recorded, and its mixtures may be those of
    `transformers`. With activation checkpointing, keep the backward pass inside the block.

    >>> from flowroute import MoE
    >>> layer, x = MoE(8, 16, n_experts=4, k=2), torch.randn(16, 8)
    >>> with record(layer) as before:
    ...     _ = layer(x)
    >>> layer.router.reset_parameters()
    >>> with replay(layer, before), record(layer) as after:
    ...     _ = layer(x)
    >>> torch.equal(after[""].routings[0].index, before[""].routings[0].index)
    True
    """
    tapes: dict[nn.Module, Tape]
    everything = dict(modules_by_path(model))
    modules, _ = _recorded_among(everything, "replay")
    if isinstance(rec, Record):
        tapes = {
            module: Tape(stats.path, list(stats.calls()), getattr(type(stats.module), "run", None))
            for module, stats in _paired(modules, rec)
        }
    elif isinstance(rec, Mapping):
        tapes = tapes_of(modules, rec)
    else:
        raise FlowError(
            f"The record is {kind_of(rec)}. Pass what `with record(model) as` gave, or a dict "
            "{path: integer tensor} such as its `choices()`."
        )
    copies, by_module = inactive_copies(model), {stock.in_model(k): x for k, x in tapes.items()}
    _share_with_copies(by_module, copies)
    with (
        playing(by_module),
        signing(routers_in(everything), modules.values()),
        stock.forcing(tapes, copies),
        following_generate(everything.values(), [x.feed for x in tapes.values() if x.feed]),
    ):
        yield


def _share_with_copies(by_module: dict[nn.Module, Any], copies: dict[nn.Module, nn.Module]) -> None:
    """The adapter may change inside the block, and peft then calls another copy of a switch."""
    by_module.update({copy: by_module[x] for copy, x in copies.items() if x in by_module})


def _recorded_among(
    modules: dict[str, nn.Module], step: str
) -> tuple[dict[str, Routed], dict[str, str]]:
    """And why a stock mixture is left out, which is an error only if nothing else is there."""
    stand_ins, refusals = stock.stand_ins(modules, step)
    found = {
        path: module
        for path, module in (modules | stand_ins).items()
        if isinstance(module, Routed) and module._control_flow != "gate"
    }
    if refusals and not found:
        raise FlowError(next(iter(refusals.values())))
    return found, refusals


def paired(model: nn.Module, rec: Record) -> list[tuple[Routed, Stats]]:
    """Each routed module of `model`, with what `rec` has at its path."""
    if not isinstance(rec, Record):
        raise FlowError(f"The record is {kind_of(rec)}. Pass what `with record(model) as` gave.")
    return _paired(_recorded_among(dict(modules_by_path(model)), "record")[0], rec)


def _paired(modules: dict[str, Routed], rec: Record) -> list[tuple[Routed, Stats]]:
    recorded = rec._by_path
    for path in [*modules, *recorded]:
        if path not in modules or path not in recorded:
            fault = f"only the {'model' if path in modules else 'record'} has a switch at {path!r}"
        elif len(modules[path]._branch_keys()) != len(recorded[path].keys):
            fault = f"they differ in the number of branches at {path!r}"
        else:
            continue
        raise FlowError(f"The record is not of this model: {fault}. Pass the model that it is of.")
    return [(module, recorded[path]) for path, module in modules.items()]


def joined(model: nn.Module, records: list[Record]) -> Record:
    """One closed record with the calls of all these in turn. Each call keeps its padding."""
    with record(model) as whole:
        for rec in records:
            for into, stats in zip(whole._modules, rec._modules, strict=True):
                into.log.calls[into.module] += stats.calls()
                into.log.chose_by_row |= stats.log.chose_by_row
    return whole


def _attach(loss: Tensor, output: Any) -> Any:
    if not loss.requires_grad or not torch.is_grad_enabled():
        return output
    leaves, structure = flatten(output)
    carriers = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
    if not carriers:
        raise FlowError(
            f"The output is {kind_of(output)} with no tensor that requires gradients, so no "
            "backward pass would reach the loss. Pass what the model returned."
        )
    for i, copy in zip(
        carriers, _AttachLoss.apply(loss, *[leaves[i] for i in carriers]), strict=True
    ):
        leaves[i] = copy
    return unflatten(leaves, structure)


class _AttachLoss(torch.autograd.Function):
    """Copies the tensors. A gradient for any of them gives the loss a gradient of 1, once."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.one = torch.ones_like(loss)
        return tuple(x.clone() for x in tensors)  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.one, *grads
