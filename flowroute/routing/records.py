"""`record`: where the rows went, and the routers' losses."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from .._torch import children_of, unwrap
from ..errors import FlowError, kind_of, suggest
from .calls import OPEN, Call, Log, Losses
from .switch import Switch


class SwitchRecord:
    """What one switch did while a record was open."""

    def __init__(self, path: str, log: Log) -> None:
        self._path = path
        self._log = log

    @property
    def counts(self) -> Tensor:
        """Rows per branch over all calls, as int64 on the CPU. Dropped slots are left out."""
        return torch.tensor(self._log.counts, dtype=torch.int64, device="cpu")

    @property
    def losses(self) -> dict[str, Tensor]:
        """The router's losses by name, without their coefficients, averaged over the calls."""
        return self._mean_losses(weighted=False)

    def _mean_losses(self, *, weighted: bool) -> dict[str, Tensor]:
        calls = self._log.calls
        # An evaluation pass must not dilute the losses of the training passes beside it.
        calls = [call for call in calls if call.training or call.cut_from_gradient] or calls
        terms: dict[str, list[Tensor]] = {}
        for call in calls:
            for name, (value, coefficient) in self._losses_of(call).items():
                if weighted and coefficient != 0:
                    self._require_gradient(call, name)
                if not weighted or coefficient != 0:
                    terms.setdefault(name, []).append(value * coefficient if weighted else value)
        return {name: torch.stack(values).mean(0) for name, values in terms.items()}

    def _losses_of(self, call: Call) -> Losses:
        losses = call.losses(call.routing)
        if not isinstance(losses, Mapping) or not all(
            isinstance(term, tuple) and len(term) == 2 and _is_scalar(term[0])
            for term in losses.values()
        ):
            raise FlowError(
                f"The router of switch {self._path!r} gave its losses in the wrong form. Return "
                "{name: (value, coefficient)} from `losses`, each value a float tensor of shape ()."
            )
        return losses

    def _require_gradient(self, call: Call, name: str) -> None:
        if call.cut_from_gradient and torch.is_grad_enabled():
            raise FlowError(
                f"Switch {self._path!r} ran inside a reentrant checkpoint, which cuts its "
                f"{name!r} loss from the gradient. Checkpoint with use_reentrant=False."
            )

    def __repr__(self) -> str:
        return f"SwitchRecord(counts={self._log.counts})"


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


class _UnknownPathError(FlowError, KeyError):
    """A `KeyError` too, as a mapping's `get` and `in` expect."""

    __str__ = FlowError.__str__


class Record(Mapping[str, SwitchRecord]):
    """A `SwitchRecord` for each switch of a model, by module path. The model's own path is ""."""

    def __init__(self, switches: dict[str, SwitchRecord]) -> None:
        self._switches = switches

    @property
    def aux_loss(self) -> Tensor:
        """Each loss times its coefficient, summed over the switches. Zero if there are none."""
        total = torch.zeros((), device="cpu")  # a CPU scalar adds to a tensor on any device
        for switch in self._switches.values():
            for term in switch._mean_losses(weighted=True).values():
                total = total.to(term.device) + term
        return total

    def __getitem__(self, path: str) -> SwitchRecord:
        if path not in self._switches:
            remedy = suggest(path, self._switches) if self._switches else "It holds no switch."
            raise _UnknownPathError(f"The model has no switch at {path!r}. {remedy}")
        return self._switches[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._switches)

    def __len__(self) -> int:
        return len(self._switches)

    def __repr__(self) -> str:
        return f"Record({self._switches})"


@contextlib.contextmanager
def record(model: nn.Module) -> Iterator[Record]:
    """Record what the switches in `model` do, in this thread, until the block ends.

    Read the record inside the block or after it. Use one for each backward pass.

    >>> from flowroute.routers import TopKRouter
    >>> layer = Switch(TopKRouter(8, 4, k=2), [nn.Linear(8, 8) for _ in range(4)])
    >>> with record(layer) as rec:
    ...     out = layer(torch.randn(16, 8))
    >>> int(rec[""].counts.sum())
    32
    >>> (out.square().mean() + rec.aux_loss).backward()
    """
    if not isinstance(model, nn.Module):
        raise FlowError(f"record was given {kind_of(model)}. Pass the module that holds switches.")
    switches = dict(_switches_in(model))
    logs: dict[nn.Module, Log] = {switch: Log(len(switch.branches)) for switch in switches}
    records = OPEN.records
    records.append(logs)
    try:
        yield Record({path: SwitchRecord(path, logs[switch]) for switch, path in switches.items()})
    finally:
        records[:] = [other for other in records if other is not logs]


def _switches_in(model: nn.Module) -> Iterator[tuple[Switch, str]]:
    """Each switch with its first path, as `named_modules` gives it but for the wrappers."""
    seen: set[int] = set()
    stack = [(model, "")]
    while stack:
        module, path = stack.pop()
        module = unwrap(module)
        if module is None or id(module) in seen:
            continue
        seen.add(id(module))
        if isinstance(module, Switch):
            yield module, path
        prefix = f"{path}." if path else ""
        stack += [(child, prefix + name) for name, child in reversed(children_of(module).items())]
