"""`calibrate`: set a threshold for each exit of a cascade, from unlabelled batches."""

import functools
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from .._callables import require_callable
from ..errors import FlowError, count_of, kind_of, require_size
from ..interop.wrappers import active_module
from ..routers.halting import ThresholdHalting
from ..routing.cascade import Cascade, exit_stages, note_calibrated, set_thresholds
from .answers import answers_of, collect, require_batches, same_class, split
from .candidates import propose, try_out
from .report import Calibration, choose, fewest_rows, require_levels, require_rows, warn_if_useless


def calibrate(
    cascade: nn.Module,
    batches: Iterable[Any],
    *,
    agreement: float = 0.99,
    confidence: float = 0.95,
    agrees: Callable[[Any, Any], Tensor] | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    seed: int = 0,
) -> Calibration:
    """Set a threshold for each exit, so that a share of new rows keeps the last exit's answer.

    A random third of the rows proposes thresholds, and the others are held out to test them. If
    there are too few rows to show the agreement, it raises an error. It returns a report.

    Args:
        cascade: A `Cascade` whose `until` is a `ThresholdHalting`, or a model that holds one such
            cascade. It runs in evaluation mode, without gradients.
        batches: Each is an input, a tuple of inputs or a dict of keywords. They are read once. Use
            rows like those that the model will get, and none that the heads were trained on.
        agreement: The share of new rows that must get the last exit's answer.
        confidence: How sure that must be. The rest is the chance that the rows were misleading.
        agrees: Gets an exit's output and the last exit's, and returns one bool per row. It judges
            the last exit too. By default both are logits, and agree if their largest class does.
        mask: Gets a batch, and returns a tensor [*rows] that is zero for padding.
        seed: For the choice of the rows that are held out.

    >>> import torch
    >>> stages = [nn.Identity(), lambda x: x + 0.3 * x.flip(1).sin()]
    >>> cascade = Cascade(stages, [nn.Identity()] * 2, ThresholdHalting(0.9))
    >>> report = calibrate(cascade, torch.randn(4000, 3).split(500), agreement=0.98)
    >>> report.agreement > 0.98 and report.mean_depth < 1.5
    True
    """
    agreement, confidence = require_levels(agreement, confidence)
    seed = require_size(seed, "seed", at_least=0)
    require_batches(batches)
    for name, function in {"`agrees`": agrees, "`mask`": mask}.items():
        if function is not None:
            require_callable(function, name)
    model, cascade = cascade, _only_cascade(cascade)
    halting = _halting_of(cascade)

    agrees = same_class if agrees is None else agrees
    judge = functools.partial(answers_of, scorer=halting.scorer, agrees=agrees)
    answers, fingerprints = collect(model, cascade, batches, judge, mask, seed)

    n_rows, needed = len(set(fingerprints)), math.ceil(1.5 * fewest_rows(agreement, confidence))
    require_rows(n_rows, needed, agreement, confidence, 2 * n_rows // 3)
    fitted, held, unseen = map(answers.of_rows, split(fingerprints, Fraction(2, 3), seed))
    depths = tuple(stage + 1 for stage in exit_stages(cascade))
    report = choose(try_out(propose(fitted, depths), held, unseen), depths, agreement, confidence)
    set_thresholds(cascade, report.thresholds)
    note_calibrated(cascade)
    warn_if_useless(report)
    return report


def _only_cascade(model: Any) -> Cascade:
    if isinstance(model, Cascade):
        return model
    if not isinstance(model, nn.Module):
        raise FlowError(f"`cascade` is {kind_of(model)}. Pass a Cascade, or a model with one.")
    found = [module for module in model.modules() if isinstance(module, Cascade)]
    if len(found) != 1:
        raise FlowError(
            f"This {type(model).__name__} holds {count_of(len(found), 'cascade')}. Pass one "
            "Cascade, and batches of its own inputs."
        )
    return found[0]


def _halting_of(cascade: Cascade) -> ThresholdHalting:
    halting = active_module(cascade.until)
    if not isinstance(halting, ThresholdHalting):
        raise FlowError(
            f"The cascade's `until` is {kind_of(halting)}, which has no thresholds to set. Use "
            "ThresholdHalting(0.9), with a `scorer` if the heads don't return logits."
        )
    if type(halting).forward is not ThresholdHalting.forward:
        raise FlowError(
            f"{type(halting).__name__} has its own `forward`, so its scores are unknown. Use a "
            "plain ThresholdHalting, and compute the scores in its `scorer`."
        )
    if len(exit_stages(cascade)) < 2:
        raise FlowError("The cascade has only its last exit. Give an earlier stage a head.")
    return halting
