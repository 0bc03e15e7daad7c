"""What both kinds of `early_exit` share: fit the heads on half of the rows, test on the others."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from .._modules import wrapping
from ..errors import FlowError, require_size
from ..routing import keywords
from ..routing.calibrated import thresholds_of
from ..routing.cascade import (
    Cascade,
    exit_stages,
    is_calibration_current,
    note_calibrated,
    set_thresholds,
)
from ..routing.streams import cloned, tensors_in
from .answers import answers_of, split
from .batches import Batches, collect, select
from .candidates import propose, try_out
from .heads import ExitHead, Form, ridge_fit
from .report import Calibration, choose, require_rows, require_share, warn_if_useless

T = TypeVar("T")
_HELD = Fraction(1, 2)


class WithExits(nn.Module):
    """A classifier whose easy rows leave early. Call it as you would call the model.

    Attributes:
        model: The classifier that it was made from. The two share their modules and weights.
        cascade: Has an exit for each head. Its path in a record is `"cascade"`.
    """

    model: Any
    cascade: Cascade
    _calibration: Calibration | None = None

    @property
    def report(self) -> Calibration | None:
        """The calibration that set the thresholds. It is None once they or the weights change."""
        thresholds = thresholds_of(self.cascade.until)
        if self._calibration is None or thresholds is None:
            return None
        is_current = tuple(thresholds.tolist()) == self._calibration.thresholds
        return self._calibration if is_current and is_calibration_current(self.cascade) else None

    def set_agreement(self, agreement: float) -> Calibration:
        """Set the thresholds for another agreement, and return the new `report`. No layer runs."""
        if self.report is None:
            raise FlowError(
                "The weights or the thresholds have been changed or loaded since early_exit ran, "
                "so its measurements may not hold. Call early_exit on the model again."
            )
        report = self.report.at(agreement)
        set_report(self, self.cascade, report)
        warn_if_useless(report)
        return report

    def train(self, mode: bool = True) -> Self:
        self.model.train(mode)
        return super().train(mode)


def set_report(model: nn.Module, cascade: Cascade, report: Calibration) -> None:
    set_thresholds(cascade, report.thresholds)
    note_calibrated(cascade)
    if isinstance(model, WithExits):
        model._calibration = report


def depths_of(cascade: Cascade) -> tuple[int, ...]:
    return tuple(stage + 1 for stage in exit_stages(cascade))


class Options(NamedTuple):
    agreement: float
    confidence: float
    seed: int
    progress: bool

    def checked(self) -> "Options":
        shares = (
            require_share(self.agreement, "agreement"),
            require_share(self.confidence, "confidence"),
        )
        return Options(*shares, require_size(self.seed, "seed", at_least=0), self.progress)

    def counting(self, steps: Iterable[T], text: str, total: int) -> Iterator[T]:
        for number, step in enumerate(steps, 1):
            if self.progress:
                count = f"{number} of {total}" if total else number
                print(f"\r{text} {count}", end="", file=sys.stderr, flush=True)
            yield step
        if self.progress:
            print(file=sys.stderr)


def fit_exits(
    fast: WithExits, batches: Batches, options: Options, form: Form | None = None
) -> None:
    """Give the heads their weights, and the cascade its thresholds. The outputs show the `form`."""
    cascade, (agreement, confidence, seed, progress) = fast.cascade, options
    heads = [head for head in cascade.heads if isinstance(head, ExitHead)]
    with _returning_features(heads) as kinds:
        counted = options.counting(batches, "running the model on batch", batches.total)
        found = collect(fast.eval(), cascade, counted, _finite, seed)
    *features, outputs = found.judged
    require_rows(len(set(found.fingerprints)), _HELD, "agreement", agreement, confidence)
    seen, held, unseen = split(found.fingerprints, _HELD, seed)

    form = form or Form.of(outputs)
    if form != Form():
        vars(cascade.until)["scorer"] = form.score
    logits, left_out, on_all = form.to_logits(outputs), [], []
    for head, x in zip(options.counting(heads, "fitting head", len(heads)), features, strict=True):
        fit, (device, dtype) = ridge_fit(x[seen], logits[seen]), kinds[head]
        head.set_weights(fit.weight, fit.bias, device)
        head.form = form
        # Both are rounded as the head's own answers will be.
        left_out.append(form.to_logits(form.from_logits(fit.left_out.float()).to(dtype)))
        with torch.no_grad():
            on_all.append(form.to_logits(head.answer(x.to(device)).to(dtype)).cpu())

    depths, flops = depths_of(cascade), found.flops
    sets = propose(
        answers_of([*left_out, logits[seen]]), depths if flops is None else flops.tolist()
    )
    answers = answers_of([*on_all, logits])
    trials = try_out(sets, answers.of_rows(held), answers.of_rows(unseen))._replace(costs=flops)
    report = choose(trials, depths, agreement, confidence)
    set_report(fast, cascade, report)
    if progress:
        print(report, file=sys.stderr)
    warn_if_useless(report, stacklevel=4)


@contextlib.contextmanager
def _returning_features(heads: list[ExitHead]) -> Iterator[dict[ExitHead, Any]]:
    """Yields the device and the type of what each head has read."""
    kinds: dict[ExitHead, Any] = {}

    def features(forward: Any, stream: Any) -> Tensor:
        head, hidden = forward.__self__, tensors_in(stream[0])[0]
        found: Tensor = head.features(stream)
        kinds[head] = hidden.device, hidden.dtype
        if widths.setdefault(head, found.shape[1]) != found.shape[1]:
            raise FlowError(
                f"An exit has {found.shape[1]} features, and had {widths[head]} for the first "
                "batch. Put it after a layer whose width does not depend on the input's size."
            )
        return found

    widths: dict[ExitHead, int] = {}
    with contextlib.ExitStack() as stack:
        for head in heads:
            stack.enter_context(wrapping(head, "forward", features))
        yield kinds


def _finite(outputs: list[Tensor], _: Any) -> list[Tensor]:
    if not all(x.isfinite().all() for x in outputs):
        raise FlowError("The model gave NaN or infinity. Check the batch and the weights.")
    return [x.cpu() for x in outputs]


def gives(own: Tensor, cascade: Cascade, stream: Any, **kwargs: Any) -> bool:
    """Whether the last exit gives `own`: with all rows, as they leave one by one, and for one row.

    Other kernels serve other numbers of rows, so there the tolerance is wider.
    """
    for kept, tolerance in ((slice(None), 1e-3), (slice(1, None), 1e-2), (slice(-1, None), 1e-2)):
        x, wanted = cloned(stream), own
        for stage, head in zip(cascade.stages, cascade.heads, strict=True):
            x = keywords.call(stage, x, kwargs)
            if isinstance(head, ExitHead) and len(wanted) > 1:
                rows = torch.arange(len(wanted), device="cpu")[kept]
                x, wanted = select((x, wanted), rows)
        ours = cascade.heads[-1](x)
        most = max(tolerance, 8 * torch.finfo(own.dtype).eps) * wanted.float().norm()
        if ours.shape != wanted.shape or (ours - wanted).float().norm() > most:
            return False
    return True
