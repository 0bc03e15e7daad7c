"""What is counted of one routed module's calls, on this rank and over all ranks.

Each figure is a sum over calls, and stays on the device. A read adds only the calls that have come
since the last read, so an open record may be read after every step.

Over all ranks, the figures and losses are those of one process that ran their joined batch. The
ranks' first calls of a switch count as one call, and so do their second. Its loss is the mean of
theirs by rows, where a loss that depends on the load was given the load of all ranks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..._traced import package_of
from ...errors import FlowError
from ...interop.pytorch import is_capturing, is_fake, is_transformed
from ..choice import Routing, read_slots, real_rows
from ..dispatch import count_slots
from ..ranks import sum_over_ranks
from ..routed import Routed
from ..router_traits import traits_of
from .log import CallLog, RecordedCall
from .padding import Padding, real_rows_of, without_padding
from .stock import StandIn, with_scores

# "kept"     [n]: the slots that ran, by branch; or the rows, by their number of steps or their exit
# "asked"    [n + 1]: the same with the dropped slots. The last are those that name no branch.
# "entropy"  [2]: the sum of the entropies of the rows that have scores, and their number
# "steps"    [2]: the sum of all rows' steps, and their number
Figure = Literal["kept", "asked", "entropy", "steps"]
LossSums = dict[str, tuple[Tensor, Tensor]]  # by name: the sum, and the calls that had rows

_FEW_CALLS = 4  # up to which each read computes all losses anew
_MOST_EMPTY_BINS = 1024  # `max_steps` may be a safety net far above any row

_FIGURES: tuple[Figure, ...] = ("kept", "asked", "entropy")


class Term(NamedTuple):
    """One loss of one call."""

    name: str
    value: Tensor  # zero if `size` is
    coefficient: float
    size: Tensor  # how many rows, or sequences, it is the mean of


class _LossesSoFar(NamedTuple):
    calls: list[RecordedCall]  # which may have grown since
    n_added: int
    sums: LossSums
    # By the id of each router: its latest call, its settings at the time, and that call's losses
    samples: dict[int, tuple[RecordedCall, list[Any], list[Term]]]


class Stats:
    """The figures of one routed module in one record."""

    def __init__(self, path: str, module: Routed, log: CallLog, padding: Padding | None) -> None:
        self.path, self.module, self.log, self.padding = path, module, log, padding
        self.keys = module._branch_keys()
        self.is_stepwise = module._control_flow in ("loop", "cascade")
        self._calls: list[RecordedCall] = []  # those that have been sorted into the next four
        self._main: list[RecordedCall] = []
        self._main_rank = 0
        self._has_gradients = self._had_rows = False
        self._totals: dict[Figure, tuple[int, Tensor]] = {}  # with the number of calls in each
        self._losses: dict[tuple[bool, ...], _LossesSoFar] = {}  # by the kind of read
        self._mapped: dict[Any, list[Any]] = {}

    def calls(self) -> list[RecordedCall]:
        for logged in self.log.calls_of(self.module)[len(self._calls) :]:
            call = logged if self.padding is None else self.padding.mark(logged)
            self._calls.append(call)
            trains = call.has_gradients or call.in_reentrant_checkpoint
            rank = 1 + trains if call.training else 0
            if rank > self._main_rank:
                self._main, self._main_rank = [], rank
            self._main += [call] if rank == self._main_rank else []
            self._has_gradients |= trains
            self._had_rows |= math.prod(call.row_shape) > 0
        return self._calls

    def main_calls(self) -> list[RecordedCall]:
        """The calls that train, or else those in training mode, or else all.

        An evaluation pass must not dilute the losses of the training passes beside it.
        """
        self.calls()
        return self._main

    def training_calls(self) -> list[RecordedCall]:
        return self._main if self.calls() and self._main_rank else []

    def has_gradients(self) -> bool:
        return len(self.calls()) > 0 and self._has_gradients

    def had_rows(self) -> bool:
        return len(self.calls()) > 0 and self._had_rows

    def n_rows(self) -> int:
        return sum(int(real_rows_of(call).sum()) for call in self.calls())

    def per_call(self, function: Callable[[RecordedCall], Any]) -> list[Any]:
        """`function` of each call, computed once. It must depend on nothing but the call."""
        done = self._mapped.setdefault(function, [])
        done += [function(call) for call in self.calls()[len(done) :]]
        return list(done)

    def total(self, figure: Figure) -> Tensor:
        """The figure over all calls. Don't change it in place."""
        calls = self.calls()
        n_added, total = self._totals.get(figure, (0, None))
        if total is None or n_added < len(calls):
            new = self.over(calls[n_added:], figure)
            if total is not None and total.shape != new.shape:  # a row has taken more steps
                total, new = pad_sequence([total, new], batch_first=True)
            total = new if total is None else add(total, new)
            self._totals[figure] = len(calls), total
        return total

    def over(self, calls: list[RecordedCall], figure: Figure) -> Tensor:
        """The figure over these calls."""
        n = len(self.keys)
        if figure == "entropy":
            if isinstance(self.module, StandIn):
                calls = [call._replace(routing=with_scores(call.routing)) for call in calls]
            scored = [call for call in calls if call.routing.scores is not None]
            sums = [_entropy_of(without_padding(call)) for call in scored]
            return functools.reduce(add, sums or [torch.zeros(2, device="cpu")])
        if figure == "steps":
            masked = [(call.routing.index, real_rows_of(call)) for call in calls]
            pairs = [torch.stack([(index * real).sum(), real.sum()]) for index, real in masked]
            return functools.reduce(add, pairs)
        if self.is_stepwise:
            steps = [torch.zeros(0, dtype=torch.int64, device="cpu")]
            steps += [_real_steps_of(call) for call in calls]
            return torch.cat(steps).bincount(minlength=min(n, _MOST_EMPTY_BINS))
        counts = [_slots_of(call, n, with_dropped=figure == "asked") for call in calls]
        total = functools.reduce(
            add, counts or [torch.zeros(n + 1, dtype=torch.long, device="cpu")]
        )
        return total if figure == "asked" else total[:-1]

    def load(self, calls: list[RecordedCall]) -> Tensor:
        """The slots that asked for each branch, which is what balancing evens out."""
        return self.over(calls, "asked") if self.is_stepwise else self.over(calls, "asked")[:-1]

    def terms(self, call: RecordedCall, weighted: bool, load: Tensor | None = None) -> list[Term]:
        """The call's losses. `load` is that of all ranks, if the losses are taken over them."""
        terms = list(_loss_terms(call, self.path, load))
        if not weighted:
            return terms
        terms = [term for term in terms if term.coefficient != 0]
        if terms and call.in_reentrant_checkpoint and torch.is_grad_enabled():
            raise FlowError(
                f"Switch {self.path!r} ran with gradients off, as it does in a reentrant "
                f"checkpoint, which cuts its {terms[0].name!r} loss from the gradient. Checkpoint "
                "with use_reentrant=False, and evaluate in .eval() mode."
            )
        return [term._replace(value=term.value * term.coefficient) for term in terms]

    def loss_sums(self, *, weighted: bool) -> LossSums:
        """It goes on from the last such read, unless a router's losses have changed since."""
        calls = self.main_calls()
        if len(calls) <= _FEW_CALLS or is_transformed():
            return _summed({}, [self.terms(call, weighted) for call in calls])
        key = weighted, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        last = self._losses.get(key)
        if last is None or last.calls is not calls or not self._still_holds(last, weighted):
            last = _LossesSoFar(calls, 0, {}, {})
        new = [(call, self.terms(call, weighted)) for call in calls[last.n_added :]]
        samples = last.samples | {
            id(call.router): (call, _settings_of(call.router), terms)
            for call, terms in new
            if math.prod(call.row_shape)
        }
        sums = _summed(last.sums, [terms for _, terms in new])
        self._losses[key] = _LossesSoFar(calls, len(calls), sums, samples)
        return sums

    def _still_holds(self, last: _LossesSoFar, weighted: bool) -> bool:
        """A user's `losses` may depend on anything. A stock one is asked about one call again."""
        for call, settings, before in last.samples.values():
            if not has_stock_losses(call.router):
                return False
            if not _can_be_read(call.routing.index) or settings != _settings_of(call.router):
                return False
            now = self.terms(call, weighted)
            if len(now) != len(before) or not all(map(_is_same_term, now, before)):
                return False
        return True

    def mean_losses(self, *, weighted: bool) -> dict[str, Tensor]:
        sums = self.loss_sums(weighted=weighted)
        return {name: total / calls.clamp(min=1) for name, (total, calls) in sums.items()}


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, on the accelerator if either is there. A whole batch is counted on the CPU."""
    if a.device == b.device:
        return a + b
    device = b.device if a.is_cpu else a.device
    return a.to(device, non_blocking=True) + b.to(device, non_blocking=True)


def steps_of(call: RecordedCall) -> Tensor:
    """[*rows], on the CPU: the step at which each row left."""
    return call.routing.index.cpu().expand(call.row_shape)


def _real_steps_of(call: RecordedCall) -> Tensor:
    steps = steps_of(call)
    return (steps if call.real is None else steps[call.real.cpu()]).flatten()


def _slots_of(call: RecordedCall, n: int, with_dropped: bool) -> Tensor:
    routing = call.routing
    if with_dropped:
        routing = Routing(routing.index, valid=routing.valid)
    slots = read_slots(routing, call.row_shape, n)
    keep = slots.keep
    if call.real is not None:
        real = call.real.reshape(-1, 1).expand(-1, slots.k).reshape(-1)
        keep = real if keep is None else keep & real
    return count_slots(slots.index.long().clamp(-1, n) % (n + 1), n + 1, keep)


def _entropy_of(routing: Routing) -> Tensor:
    assert routing.scores is not None
    scores = routing.scores.detach().to(torch.promote_types(routing.scores.dtype, torch.float32))
    real = real_rows(routing, tuple(scores.shape[:-1])).to(scores.device)
    scores = scores.masked_fill(~real[..., None], 0)
    # Scores with a negative one among them can only be logits.
    are_logits = (scores < 0).any()
    shares = torch.where(are_logits, scores.softmax(-1), scores / scores.sum(-1, keepdim=True))
    entropies = torch.special.entr(shares.nan_to_num()).sum(-1).masked_fill(~real, 0)
    widest = torch.float32 if scores.is_mps else torch.float64  # a whole epoch may be added up
    return torch.stack([entropies.sum(dtype=widest), real.sum(dtype=widest)])


def _loss_terms(call: RecordedCall, path: str, load: Tensor | None) -> Iterator[Term]:
    if not callable(getattr(call.router, "losses", None)) or not math.prod(call.row_shape):
        return
    routing, traits = without_padding(call), traits_of(call.router)
    if load is not None:
        routing = dataclasses.replace(routing, load=load.to(routing.index.device, torch.int64))
    losses = call.router.losses(routing)
    if not isinstance(losses, Mapping) or not all(map(_is_loss, losses.values())):
        raise FlowError(
            f"The router of switch {path!r} gave its losses in the wrong form. Return "
            "{name: (value, coefficient)} from `losses`, each value a float tensor of shape ()."
        )
    real, by_sequence = real_rows_of(call), traits.losses_by_sequence()
    # A subclass's own `losses` has not asked for them to be watched.
    for name, (value, coefficient) in traits.watch_losses(dict(losses)).items():
        size = (real.any(-1) if real.ndim and name in by_sequence else real).sum().to(value.device)
        coefficient = 0.0 if name in routing._applied_by_model else coefficient
        yield Term(name, torch.where(size > 0, value, 0), coefficient, size)


def _summed(start: LossSums, by_call: list[list[Term]]) -> LossSums:
    columns = {name: ([total], [n_calls]) for name, (total, n_calls) in start.items()}
    for term in (term for terms in by_call for term in terms):
        values, had_rows = columns.setdefault(term.name, ([], []))
        # In 16 bits, a sum that grows by one call at a time would soon stop growing.
        values.append(term.value.to(torch.promote_types(term.value.dtype, torch.float32)))
        had_rows.append(term.size > 0)
    return {k: (torch.stack(a).sum(), torch.stack(b).sum()) for k, (a, b) in columns.items()}


def _can_be_read(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_fake(tensor) or is_capturing(tensor))


def has_stock_losses(router: Any) -> bool:
    losses = getattr(router, "losses", None)
    return not callable(losses) or package_of(losses) == "flowroute"


def _settings_of(router: Any) -> list[Any]:
    return [x for x in getattr(router, "__dict__", {}).values() if type(x) in (bool, str)]


def _is_same_term(a: Term, b: Term) -> bool:
    """A call of padding alone has zeros whatever the router does, so it shows nothing."""
    is_alike = (a.name, a.coefficient) == (b.name, b.coefficient)
    return is_alike and a.value.equal(b.value) and bool(a.size)


def _is_loss(term: object) -> bool:
    if not isinstance(term, tuple) or len(term) != 2:
        return False
    return isinstance(term[0], Tensor) and term[0].ndim == 0 and term[0].is_floating_point()


class RankSums:
    """The sums over all ranks. Making one is a collective call. Reading it is not."""

    @torch.no_grad()
    def __init__(
        self, modules: Sequence[Stats], group: "dist.ProcessGroup", device: torch.device
    ) -> None:
        self._n_ranks = group.size()
        own: dict[Any, Tensor] = {}
        for stats in modules:
            path = stats.path
            own |= {(path, figure): stats.total(figure) for figure in _FIGURES}
            own[path, "trains"] = torch.tensor([stats.has_gradients()], device="cpu")
            for number, call in enumerate(stats.main_calls()):
                if hasattr(call.router, "losses"):
                    counted = traits_of(call.router).for_balance(call.routing)
                    own[path, "load", number] = stats.load([call._replace(routing=counted)])
        self._figures = sum_over_ranks(own, group, device)

        own = {}
        for stats in modules:
            for number, call in enumerate(stats.main_calls()):
                load = self._figures.get((stats.path, "load", number))
                for name, value, coefficient, size in stats.terms(call, weighted=False, load=load):
                    total = value.to(torch.promote_types(value.dtype, torch.float32)) * size
                    weighted = total * coefficient if coefficient else torch.zeros_like(total)
                    own[stats.path, name, number] = torch.stack([total, weighted, size.to(total)])
        # By path, name and call: the sum over the rows, that times the coefficient, and the rows
        self._losses: dict[str, dict[str, dict[int, list[float]]]] = {}
        for (path, name, number), sums in sum_over_ranks(own, group, device).items():
            self._losses.setdefault(path, {}).setdefault(name, {})[number] = sums.tolist()

    def figure(self, stats: Stats, name: str) -> Tensor:
        return self._figures[stats.path, name]

    def has_gradients(self, stats: Stats) -> bool:
        return bool(self.figure(stats, "trains"))

    def mean_losses(self, stats: Stats, *, weighted: bool) -> dict[str, Tensor]:
        """Each has the value of all ranks, and a gradient whose mean over the ranks is theirs."""
        by_name = self._losses.get(stats.path, {})
        shares: dict[str, Tensor] = {}
        for number, call in enumerate(stats.main_calls()):
            load = self._figures.get((stats.path, "load", number))
            for term in stats.terms(call, weighted=weighted, load=load):
                rows = max(by_name[term.name][number][2], 1)
                wide = term.value.to(torch.promote_types(term.value.dtype, torch.float32))
                share = wide * term.size * (self._n_ranks / rows)
                shares[term.name] = shares.get(term.name, 0) + share
        means = {}
        for name, calls in by_name.items():
            values = [(b if weighted else a) / rows for a, b, rows in calls.values() if rows]
            own = shares.get(name, torch.zeros((), device="cpu"))
            means[name] = (own - own.detach() + sum(values)) / max(len(values), 1)
        return means


class RankReducer:
    """Sums a record's figures when its block ends, so that one rank alone may read them."""

    def __init__(
        self, modules: Sequence[Stats], group: "dist.ProcessGroup", device: torch.device
    ) -> None:
        self.modules, self.group, self.device = modules, group, device
        self.sums: RankSums | None = None

    def close(self) -> None:
        self.sums = self.so_far()

    def so_far(self) -> RankSums:
        return self.sums or RankSums(self.modules, self.group, self.device)

    def closed(self) -> RankSums:
        if self.sums is None:
            raise FlowError(
                "A record with a `group` has the figures of all ranks once its block has ended. "
                "Read them after the block."
            )
        return self.sums
