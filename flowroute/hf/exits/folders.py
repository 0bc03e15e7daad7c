"""The exits in a folder: a file beside the model's own, and an entry in its `config.json`."""

from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.utils.hub import cached_file

from ...calibration.candidates import Trials
from ...calibration.report import Calibration, choose, trials_of
from ...errors import FlowError, first_line
from ...routing.calibrated import require_thresholds_for, thresholds_of
from ...routing.cascade import exit_stages, is_calibration_current
from ...saving.folders import writing
from ...saving.pretrained import mark

FORMAT = 1
KEY = "flowroute_early_exit"
FILE = "early_exit.safetensors"


def save(fast: Any, folder: Any) -> None:
    model, cascade, report = fast.model, fast.cascade, fast.report
    _require_same_weights(fast)
    after = [stage + 1 for stage in exit_stages(cascade)[:-1]]
    require_thresholds_for(cascade.until, len(after) + 1)
    thresholds = thresholds_of(cascade.until)
    if thresholds is None:
        thresholds = torch.full((len(after),), float(cascade.until.threshold))
    elif not is_calibration_current(cascade):
        thresholds = torch.full_like(thresholds, torch.inf)
    tensors = _added_weights(fast) | {"thresholds": thresholds}
    entry: dict[str, Any] = {"format": FORMAT, "after": after}
    if report is not None:
        entry |= {"agreement": report.target, "confidence": report.confidence}
        tensors |= {f"trials.{name}": x for name, x in trials_of(report)._asdict().items()}

    if not model.should_save_on_this_rank(True):
        model.save_pretrained(folder)  # it writes nothing, but other ranks may wait for it
        return
    with writing(folder) as aside:
        model.save_pretrained(aside)
        save_file(
            {k: x.detach().cpu().contiguous() for k, x in tensors.items() if x is not None},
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
    if not isinstance(entry, dict) or entry.get("format") != FORMAT or "after" not in entry:
        raise FlowError(
            f"The {KEY!r} entry of config.json is not of format {FORMAT}. Upgrade flowroute, or "
            "restore the file."
        )
    return entry["after"]


def load(fast: Any, folder: Any, entry: dict[str, Any], hub: dict[str, Any]) -> Calibration | None:
    """Fill in the heads and the thresholds, and return the report if one was saved."""
    try:
        tensors = load_file(str(cached_file(folder, FILE, **hub)))
        depths = tuple(stage + 1 for stage in exit_stages(fast.cascade))
        fast.cascade.until.to(fast.device)
        wanted = {"thresholds": fast.cascade.until.threshold} | _added_weights(fast)
        for name, tensor in wanted.items():
            if tensors[name].shape != tensor.shape:
                raise ValueError(f"{name!r} has another shape")
            tensor.detach().copy_(tensors[name])
        if "agreement" not in entry:
            return None
        saved = {name: tensors.get(f"trials.{name}") for name in Trials._fields}
        trials = Trials(**{name: x.clone() for name, x in saved.items() if x is not None})
        return choose(trials, depths, entry["agreement"], entry["confidence"])
    except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
        raise FlowError(
            f"The {FILE} of {str(folder)!r} is missing, damaged or made for another model: "
            f"{first_line(error)}. Restore it, or save the model again."
        ) from error
