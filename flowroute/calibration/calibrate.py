"""`calibrate`: set a threshold for each exit of a cascade, from batches."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from .._callables import require_callable
from .._modules import evaluating
from ..errors import FlowError, count_of, kind_of, require_number, require_size
from ..interop.wrappers import active_module
from ..routers.halting import ThresholdHalting
from ..routing.cascade import Cascade, exit_stages
from .answers import answers_of, split
from .batches import Batches, collect
from .candidates import Answers, best_start, propose, try_out
from .exits import depths_of, set_report
from .heads import ExitHead, Form
from .report import Calibration, choose, require_goal, require_rows, require_share, warn_if_useless

_HELD = Fraction(2, 3)


def calibrate(
    cascade: nn.Module,
    batches: Iterable[Any],
    *,
    agreement: float | None = None,
    accuracy: float | None = None,
    budget: float | None = None,
    labels: Iterable[Any] | None = None,
    costs: Sequence[float] | None = None,
    confidence: float = 0.95,
    agrees: Callable[[Any, Any], Tensor] | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    seed: int = 0,
) -> Calibration:
    """Set a threshold for each exit, so that new rows keep an agreement, an accuracy or a budget.

    A random third of the rows proposes thresholds, and the others are held out to test them. If no
    thresholds can be shown to meet the target, it raises an error. It returns a report.

    Args:
        cascade: A `Cascade` whose `until` is a `ThresholdHalting`, or a model that holds one such
            cascade. It runs in evaluation mode, without gradients.
        batches: Each is an input, a tuple of inputs or a dict of keywords, with or without labels.
            They are read once. Use rows like those that the model will get, and none that the
            heads were trained on.
        agreement: The share of new rows that must get the last exit's answer. It is 0.99 if you
            ask for nothing else.
        accuracy: The share of new rows that must get their label.
        budget: The most that a row may cost on average, as a share of the last exit's cost.
        labels: One tensor for each batch, if the batches don't hold their labels.
        costs: For each exit, the whole cost of a row that leaves there, such as a time or a price.
            By default its FLOPs are counted.
        confidence: How sure the target must be. The rest is the chance that the rows misled.
        agrees: Gets an exit's output and the labels, or without labels the last exit's output. It
            returns one bool per row. By default outputs are logits, and their largest class counts.
        mask: Gets a batch, and returns a tensor [*rows] that is zero for padding.
        seed: For the choice of the rows that are held out.

    >>> stages = [nn.Identity(), lambda x: x + 0.3 * x.flip(1).sin()]
    >>> cascade = Cascade(stages, [nn.Identity()] * 2, ThresholdHalting(0.9))
    >>> batches = torch.randn(4000, 3).split(500)
    >>> report = calibrate(cascade, batches, agreement=0.98)
    >>> report.agreement > 0.98 and report.mean_depth < 1.5
    True
    >>> 0.37 < calibrate(cascade, batches, budget=0.4, costs=[1, 10]).cost_share < 0.4
    True
    """
    if agreement is None and accuracy is None and budget is None and labels is None:
        agreement = 0.99
    if labels is not None and accuracy is None and budget is None:
        raise FlowError("An agreement needs no labels. With `labels`, pass `accuracy` or `budget`.")
    goal, target = require_goal(agreement=agreement, accuracy=accuracy, budget=budget)
    confidence, seed = (
        require_share(confidence, "confidence"),
        require_size(seed, "seed", at_least=0),
    )
    for name, function in {"`agrees`": agrees, "`mask`": mask}.items():
        if function is not None:
            require_callable(function, name)
    model, cascade = cascade, _only_cascade(cascade)
    judge, depths = _judge_of(cascade, agrees), depths_of(cascade)
    given = None if costs is None else _checked_costs(costs, len(depths))

    with evaluating(model):
        read = Batches(model, batches, labels, needs_labels=goal == "accuracy")
        is_labelled = goal != "agreement" and read.first.labels is not None
        found = collect(model, cascade, read, judge, seed, mask, is_labelled, given is None)
    require_rows(len(set(found.fingerprints)), _HELD, goal, target, confidence)

    fitted, held, unseen = map(
        Answers(*found.judged).of_rows, split(found.fingerprints, _HELD, seed)
    )
    spent = found.flops if given is None else given
    sets = propose(fitted, depths if spent is None else spent.tolist())
    trials = try_out(sets, held, unseen)._replace(
        costs=spent,
        are_flops=given is None,
        is_labelled=is_labelled,
        start=best_start(sets, fitted) if is_labelled else 0,
    )
    report = choose(trials, depths, target, confidence, goal)
    set_report(model, cascade, report)
    warn_if_useless(report)
    return report


def _judge_of(cascade: Cascade, agrees: Any) -> Callable[[list[Any], Any], Answers]:
    """The heads of `early_exit` answer as their model does, perhaps with one number for a row."""
    scorer = _halting_of(cascade).scorer
    form = next((head.form for head in cascade.heads if isinstance(head, ExitHead)), Form())
    if agrees is not None or form == Form():
        return functools.partial(answers_of, scorer=scorer, agrees=agrees)
    return lambda outputs, labels: answers_of([*map(form.to_logits, outputs)], labels)


def _checked_costs(costs: Any, n_exits: int) -> Tensor:
    listed = [require_number(x, "A cost") for x in costs] if isinstance(costs, Iterable) else []
    if len(listed) != n_exits or any(a >= b for a, b in itertools.pairwise(listed)):
        raise FlowError(
            f"costs is {costs!r}. Pass {n_exits} rising numbers: for each exit, the whole cost of "
            "a row that leaves there, with the stages before it."
        )
    return torch.tensor(listed, dtype=torch.float64, device="cpu")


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
