"""The exits in a folder: a file beside the model's own, and an entry in its `config.json`."""

from typing import Any, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils.hub import cached_file

from ...calibration.candidates import Trials
from ...calibration.exits import depths_of
from ...calibration.report import Calibration, Goal, choose, trials_of
from ...errors import FlowError, first_line
from ...routing.calibrated import require_thresholds_for, thresholds_of
from ...routing.cascade import is_calibration_current
from ...saving.folders import writing
from ...saving.pretrained import mark
from .reruns import Plan

FORMATS = 1, 2  # the second has a plan, and is for the models that need one
KEY = "flowroute_early_exit"
FILE = "early_exit.safetensors"


def save(fast: Any, folder: Any) -> None:
    model, cascade, report = fast.model, fast.cascade, fast.report
    _require_same_weights(fast)
    after = list(depths_of(cascade)[:-1])
    require_thresholds_for(cascade.until, len(after) + 1)
    thresholds = thresholds_of(cascade.until)
    if thresholds is None:
        thresholds = torch.full((len(after),), float(cascade.until.threshold))
    elif not is_calibration_current(cascade):
        thresholds = torch.full_like(thresholds, torch.inf)
    tensors = _added_weights(fast) | {"thresholds": thresholds}
    entry: dict[str, Any] = {"format": 1, "after": after}
    if fast._plan is not None:
        entry |= {"format": 2, "plan": fast._plan._asdict()}
    if report is not None:
        trials = trials_of(report)._asdict()
        entry |= {report.goal: report.target, "confidence": report.confidence}
        entry["trials"] = {name: x for name, x in trials.items() if isinstance(x, int)}
        tensors |= {f"trials.{name}": x for name, x in trials.items()}

    if not model.should_save_on_this_rank(True):
        model.save_pretrained(folder)  # it writes nothing, but other ranks may wait for it
        return
    with writing(folder) as aside:
        model.save_pretrained(aside)
        save_file(
            {k: x.detach().cpu().contiguous() for k, x in tensors.items() if torch.is_tensor(x)},
            aside / FILE,
        )
        mark(aside, KEY, entry)


def _added_weights(fast: Any) -> dict[str, nn.Parameter]:
    heads = enumerate(list(fast.cascade.heads)[:-1], start=1)
    return {
        f"after_{n}.{name}": weight
        for n, head in heads
        if head is not None
        for name, weight in head.named_parameters()
    }


def _require_same_weights(fast: Any) -> None:
    saved = [*fast.model.parameters(), *_added_weights(fast).values()]
    if set(map(id, saved)) != set(map(id, fast.parameters())):
        raise FlowError(
            "A module has been replaced since early_exit ran, so the folder would not hold the "
            "model that runs. Change the model first and call early_exit on it, or use torch.save."
        )


def layers_with_exits(entry: Any) -> Any:
    if not isinstance(entry, dict) or entry.get("format") not in FORMATS or "after" not in entry:
        raise FlowError(
            f"The {KEY!r} entry of config.json is not of format 1 or 2. Upgrade flowroute, or "
            "restore the file."
        )
    return entry["after"]


def plan_in(entry: dict[str, Any]) -> Plan:
    try:
        return Plan(**entry["plan"])
    except (KeyError, TypeError):
        raise FlowError(
            f"The {KEY!r} entry of config.json has no plan for this class of model. Load it as the "
            "class that was saved, or restore the file."
        ) from None


def load(fast: Any, folder: Any, entry: dict[str, Any], hub: dict[str, Any]) -> Calibration | None:
    """Fill in the heads and the thresholds, and return the report if one was saved."""
    try:
        tensors = load_file(str(cached_file(folder, FILE, **hub)))
        depths, thresholds = depths_of(fast.cascade), fast.cascade.until.to(fast.device).threshold
        if tensors["thresholds"].shape != thresholds.shape:
            raise ValueError("'thresholds' has another shape")
        thresholds.copy_(tensors["thresholds"])
        for n in depths[:-1]:
            weight, bias = tensors[f"after_{n}.weight"], tensors[f"after_{n}.bias"]
            if not weight.shape[:-1] == bias.shape == (fast.config.num_labels,):
                raise ValueError(f"the head after layer {n} has another shape")
            fast.cascade.heads[n - 1].set_weights(weight, bias, fast.device)
        if (goal := next((x for x in get_args(Goal) if x in entry), None)) is None:
            return None
        saved: dict[str, Any] = {name: tensors.get(f"trials.{name}") for name in Trials._fields}
        trials = Trials(**{name: x.clone() for name, x in saved.items() if x is not None})
        trials = trials._replace(**entry.get("trials", {}))
        return choose(trials, depths, entry[goal], entry["confidence"], goal)
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise FlowError(
            f"The {FILE} of {str(folder)!r} is missing, damaged or made for another model: "
            f"{first_line(error)}. Restore it, or save the model again."
        ) from error
